"""Coverage, the checks' error rates, and speed beside peers, for the panel methods.

python -m benchmarks.panels [coverage] [synthetic] [checks] [peers]
"""

import contextlib
import io
from functools import partial

import numpy as np

import causalgraph as cg
from benchmarks.tables import BESIDE_PEERS, beside_peers, main, table
from causalgraph.refutation.check import Trial
from tests.simulations.panels import (
    DESIGN,
    SYNTHETIC,
    WITH_X,
    factors,
    parallel,
    surveys,
    truth,
)


def covered(make, draws, design=DESIGN, method=None, **options):
    """How often the interval covers, its width over the ideal, and how often it is refused."""
    found = []
    for seed in range(draws):
        data = make(seed)
        with contextlib.suppress(cg.OverlapError, cg.DataError):
            effect = cg.estimate(design, data, method, **options)
            found.append((effect.value - truth(data), *(np.array(effect.ci) - truth(data))))
    error, low, high = np.transpose(found)
    width = np.median(high - low) / 2 / np.quantile(np.abs(error), 0.95)
    return [f"{np.mean(low * high <= 0):.1%}", f"{width:.2f}", str(draws - len(found))]


COVERAGE = ["study", "interval covers", "width over the ideal", "refused"]
CLUSTERED = {"cluster": "cluster"}
LONGER = {"periods": 13, "starts": (8,)}
STUDIES = {
    "100 treated in 3 cohorts, 100 untreated": ({}, {}),
    "the same, a covariate drives trends": ({"covariate": 0.5}, {"design": WITH_X}),
    "the same, 15% of rows absent": ({"gaps": 0.15}, {}),
    "15 treated, 30 untreated, a covariate": (
        {"treated": 15, "untreated": 30, "covariate": 0.5},
        {"design": WITH_X},
    ),
    **{
        f"{n} treated, 30 untreated": ({"treated": n, "untreated": 30}, {})
        for n in (1, 2, 3, 5, 10)
    },
    "1 treated, 30 untreated, a covariate": (
        {"treated": 1, "untreated": 30, "covariate": 0.5},
        {"design": WITH_X},
    ),
    "1 treated, 8 earlier periods": ({"treated": 1, "untreated": 30, **LONGER}, {}),
    "the same, twice as noisy": ({"treated": 1, "untreated": 30, "louder": 2, **LONGER}, {}),
    "1 treated, 5 untreated": ({"treated": 1, "untreated": 5}, {}),
    "1 treated, heavy tails": ({"treated": 1, "untreated": 30, "heavy": True}, {}),
    "1 treated, twice as noisy": ({"treated": 1, "untreated": 30, "louder": 2}, {}),
    "5 treated, twice as noisy": ({"treated": 5, "untreated": 30, "louder": 2}, {}),
    "30 treated, 1 untreated": ({"treated": 30, "untreated": 1}, {}),
    "7 units, all treated in turn": ({"treated": 7, "untreated": 0, "starts": range(1, 8)}, {}),
    "6 of 20 clusters of 2 to 20 units": (
        {"treated": 6, "untreated": 14, "sizes": (2, 20, 5, 10)},
        CLUSTERED,
    ),
    "1 small cluster of 20": ({"treated": 1, "untreated": 19, "sizes": (2, 20, 5, 10)}, CLUSTERED),
}


SURVEYS = {
    "cross-sections, 15 of 30 groups": ({}, {}),
    "the same, a covariate shifts and drives trends": ({"covariate": 0.5}, {"design": WITH_X}),
    "cross-sections, 1 of 26 groups": ({"treated": 1, "untreated": 25}, {}),
    "cross-sections, 2 groups with no shocks": ({"treated": 1, "untreated": 1, "shock": 0}, {}),
}


def coverage(draws=600):
    table(
        COVERAGE,
        (
            [name, *covered(partial(make, **shape), draws, **options)]
            for make, studies in ((parallel, STUDIES), (surveys, SURVEYS))
            for name, (shape, options) in studies.items()
        ),
    )


POOLS = {
    "1 treated, 30 donors": {},
    "1 treated, 19 donors, a growing effect": {"donors": 19, "growth": 1},
    "1 treated, three times as noisy": {"louder": 3},
    "1 treated, a third as noisy": {"louder": 1 / 3},
    "1 treated, 30 donors, 5 earlier periods": {"before": 5},
    "1 treated, heavy tails": {"heavy": True},
    "3 treated in turn, 20 donors": {"treated": 3, "donors": 20, "stagger": 2},
}


def synthetic(draws=200):
    table(
        ["method", *COVERAGE],
        (
            [method.name, name, *covered(partial(factors, **shape), draws, method=method)]
            for method in SYNTHETIC
            for name, shape in POOLS.items()
        ),
    )


def failed(make, method, checks, draws):
    """How often each check fails, at an error rate of 5% each."""
    effects = (cg.estimate(DESIGN, make(seed), method) for seed in range(draws))
    found = [[c.run(effect, Trial(0, 0.05)).status for c in checks] for effect in effects]
    return [f"{share:.1%}" for share in (np.array(found) == "failed").mean(axis=0)]


def checks(draws=300):
    def trends(treated, drift):
        def make(seed):
            return parallel(seed, treated, 100, 10, (5, 6, 8), drift=drift)

        return failed(make, None, [cg.checks.EarlierTrends()], draws)

    drifts = (0, 0.1, 0.3, 1)
    table(
        ["EarlierTrends fails, with", *(f"drift {drift}" for drift in drifts)],
        ([f"{n} treated", *(trends(n, d)[0] for d in drifts)] for n in (1, 5, 100)),
    )
    suite = [cg.checks.FitBefore(), cg.checks.PlaceboInTime(), cg.checks.LeaveOneOut()]
    table(
        ["method", "flaw", *(type(check).__name__ for check in suite)],
        (
            [
                method.name,
                flaw or "none",
                *failed(
                    lambda s, f=flaw: factors(s, flaw=f),
                    method,
                    suite,
                    draws // (1 + 2 * bool(flaw)),
                ),
            ]
            for method in SYNTHETIC
            for flaw in (None, "own trend", "anticipation", "shocked donor")
        ),
    )


def quietly(peer, *arguments):
    """Run a peer that prints as it goes."""
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        peer(*arguments)


def with_cohort(data):
    return data.assign(time=data.time + 1, g=(data.start + 1) * (data.start <= data.time.max()))


def by_pyfixest(data, design):
    import pyfixest

    fit = pyfixest.event_study(with_cohort(data), "y", "unit", "time", "g", estimator="saturated")
    return fit.aggregate()


def by_csdid(data, design):
    from csdid.att_gt import ATTgt

    formula = "y ~ " + (" + ".join(design.covariates) or "1")
    options = {"control_group": "notyettreated", "xformla": formula}
    cells = ATTgt("y", "time", "unit", "g", with_cohort(data), **options)
    cells.fit(est_method="dr", bstrap=False)
    return cells.aggte("simple", bstrap=False), cells.aggte("dynamic", bstrap=False, cband=False)


def by_pysyncon(data, design, placebos):
    """Its quickest route: matrices of earlier outcomes, with no search for predictor weights."""
    from pysyncon import Synth

    wide = data.pivot(index="time", columns="unit", values="y").iloc[: data.start.min()]
    for unit in wide.columns if placebos else [0]:
        donors, own = wide.drop(columns=[0, unit]), wide[unit]
        Synth().fit(X0=donors, X1=own, Z0=donors, Z1=own, custom_V=np.ones(len(wide)))


def peers():
    """CPU seconds from the frame to the interval. Ours always holds all the placebos."""
    small = parallel(0, 200, 300, 6, (2, 3, 5))
    large = parallel(0, 10_000, 10_000, 12, (3, 5, 7, 9))
    pool, did = factors(0, donors=38), "difference in differences"
    both = {"pyfixest": by_pyfixest, "csdid": by_csdid}
    ranked, alone = ({"pysyncon": partial(by_pysyncon, placebos=each)} for each in (True, False))
    jobs = [
        *((did, None, DESIGN, data, both) for data in (small, large)),
        *((f"{did}, a covariate", None, WITH_X, d, {"csdid": by_csdid}) for d in (small, large)),
        ("synthetic control", SYNTHETIC[0], DESIGN, pool, ranked),
        ("synthetic control, the peer without placebos", SYNTHETIC[0], DESIGN, pool, alone),
    ]

    def row(name, method, design, data, others):
        size = f"{data.unit.nunique():,} units by {data.time.nunique()} periods"
        theirs = {package: partial(quietly, job, data, design) for package, job in others.items()}
        return beside_peers(f"{name}, {size}", partial(cg.estimate, design, data, method), theirs)

    table(BESIDE_PEERS, (row(*job) for job in jobs))


if __name__ == "__main__":
    main(coverage, synthetic, checks, peers)
