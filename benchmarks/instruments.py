"""Instruments and the front door: coverage, the checks' error rates, and speed beside peers.

python -m benchmarks.instruments [threshold] [coverage] [flexible] [frontdoor] [checks] [bends]
    [peers]
"""

from functools import partial

import numpy as np

import causalgraph as cg
from benchmarks.tables import BESIDE_PEERS, beside_peers, covered, main, table
from causalgraph.refutation.check import Trial
from tests.simulations.instruments import (
    EFFECT,
    conditional_study,
    frontdoor_study,
    instrument_study,
    offer_study,
)

LINEAR = cg.TwoStage(cg.Linear())


def threshold(draws=200_000):
    """The least coverage, over all strengths, of switching to the usual interval at a given F."""
    from scipy.stats import chi2

    rng = np.random.default_rng(0)

    def least(count, rho, switch):
        v, other = rng.normal(size=(2, count, draws // count))
        u, worst = rho * v + np.sqrt(1 - rho**2) * other, 1.0
        is_accepted = (u**2).sum(axis=0) <= chi2.ppf(0.95, count)
        for strength in switch * np.geomspace(0.05, 4, 25):
            first = np.sqrt(strength) + v
            square = (first**2).sum(axis=0)
            error = (first * u).sum(axis=0) / square
            is_covered = error**2 * square <= 1.96**2 * (1 - 2 * rho * error + error**2)
            worst = min(worst, np.where(square / count < switch, is_accepted, is_covered).mean())
        return f"{worst:.1%}"

    switches = (10, 20, 50, 100, 200, 400)
    cases = [(1, 0.5), (1, 0.95), (5, 0.95), (20, 0.95)]
    table(
        ["instruments", "correlation of errors", *(f"F = {each}" for each in switches)],
        ([*case, *(least(*case, each) for each in switches)] for case in cases),
    )


def coverage(draws=1000):
    """Coverage of TwoStage beside that of the estimate plus or minus 1.96 standard errors."""
    designs = {f"F about {f + 1}": {"strength": f} for f in (0, 3, 10, 30, 100, 200, 1000)} | {
        "F about 4, 100 rows": {"strength": 3, "rows": 100},
        "F about 11, uneven noise": {"strength": 10, "uneven": True},
        "F about 11, instrument 1 in 2% of rows": {"strength": 10, "rare": 0.02},
        "5 instruments, F about 3": {"strength": 2, "count": 5},
        "20 instruments, F about 11": {"strength": 10, "count": 20},
        "10 clusters, F about 11": {"strength": 10, "clusters": 10},
        "10 clusters, F about 400": {"strength": 400, "clusters": 10},
        "50 clusters, F about 11": {"strength": 10, "clusters": 50},
    }

    def row(name, design):
        rng, cluster = np.random.default_rng(1), "g" if "clusters" in design else None
        studies = (instrument_study(rng, **design) for _ in range(draws))
        found = [cg.estimate(estimand, data, LINEAR, cluster=cluster) for data, estimand in studies]
        usual = [(e.value - 1.96 * e.se, e.value + 1.96 * e.se) for e in found]
        unbounded = f"{np.mean([np.isinf(e.ci).any() for e in found]):.0%}"
        in_set = np.mean([any(a <= EFFECT <= b for a, b in e.confidence_set) for e in found])
        ours = covered([e.ci for e in found], EFFECT)
        return name, covered(usual, EFFECT), ours, f"{in_set:.1%}", unbounded

    header = ["design", "usual interval", "`ci`", "`confidence_set`", "unbounded"]
    table(header, (row(*each) for each in designs.items()))


def flexible(draws=300):
    """Coverage of the default and of straight lines, where the covariates bend."""

    def bent(bend):
        return lambda rng: (*conditional_study(rng, bend), EFFECT)

    designs = {
        "number instrument, 0.3 x²": bent(lambda x, w: 0.3 * x**2),
        "number instrument, a wave and a product": bent(lambda x, w: np.sin(2 * x) + 0.3 * x * w),
        "0/1 offer": offer_study,
        "0/1 offer, one-sided, 600 rows": partial(offer_study, rows=600, one_sided=True),
        "0/1 offer, weak": partial(offer_study, uptake=0.12),
        "0/1 offer, 30 clusters": partial(offer_study, clusters=30),
    }

    def row(name, study):
        rng, cluster, hits = np.random.default_rng(5), "g" if "clusters" in name else None, []
        for _ in range(draws):
            data, estimand, truth = study(rng)
            found = [cg.estimate(estimand, data, m, cluster=cluster) for m in (None, LINEAR)]
            hits.append([each.ci[0] <= truth <= each.ci[1] for each in found])
        return name, *(f"{share:.1%}" for share in np.mean(hits, axis=0))

    table(["design", "Auto", "Linear"], (row(*each) for each in designs.items()))


def frontdoor(draws=500):
    """Bias, coverage and the standard error of Frontdoor."""
    kinds = ["three levels", "number, interacting", "number, squared", "number, bent covariate"]
    kinds += ["two mediators", "0/1 outcome", "dose", "30 clusters"]

    def row(kind, rows):
        rng, found = np.random.default_rng(2), []
        for _ in range(draws):
            data, estimand, truth = frontdoor_study(rng, kind, rows)
            effect = cg.estimate(estimand, data, cluster="g" if "clusters" in kind else None)
            found.append((effect.value, effect.se, *effect.ci))
        values, errors, *ends = np.array(found).T
        bias, ratio = (values.mean() - truth) / values.std(), errors.mean() / values.std()
        return (
            kind,
            f"{rows:,}",
            f"{bias:.2f}",
            f"{ratio:.2f}",
            covered(zip(*ends, strict=True), truth),
        )

    cases = [*((kind, 2000) for kind in kinds), (kinds[0], 300), (kinds[1], 300), (kinds[3], 300)]
    table(["design", "rows", "bias / spread", "se / spread", "coverage"], (row(*c) for c in cases))


def bends(draws=200):
    """How often StraightCovariates fails, at an error rate of 5%."""
    shapes = {
        "nothing more": lambda x, w: 0,
        "0.1 x²": lambda x, w: 0.1 * x**2,
        "0.3 x²": lambda x, w: 0.3 * x**2,
        "0.3 x w": lambda x, w: 0.3 * x * w,
    }

    def row(name, bend):
        rng, check = np.random.default_rng(4), cg.checks.StraightCovariates()
        studies = (conditional_study(rng, bend) for _ in range(draws))
        found = [cg.estimate(estimand, data, LINEAR) for data, estimand in studies]
        failed = np.mean([check.run(e, Trial(0, 0.05)).status == "failed" for e in found])
        return name, covered([e.ci for e in found], EFFECT), f"{failed:.1%}"

    header = ["instrument and outcome also follow", "coverage", "StraightCovariates"]
    table(header, (row(*each) for each in shapes.items()))


def checks(draws=500):
    """How often each check fails, at an error rate of 5%."""
    designs = {
        "sound, 3 instruments": {"count": 3},
        "sound, uneven noise": {"count": 3, "uneven": True},
        "sound, 20 clusters": {"count": 3, "clusters": 20},
        "sound, F about 21": {"count": 3, "strength": 20},
        "weak: F about 4": {"count": 3, "strength": 3},
        "one instrument has a direct effect of 0.1": {"count": 3, "leak": 0.1},
        "one instrument has a direct effect of 0.2": {"count": 3, "leak": 0.2},
    }
    tried = [cg.checks.FirstStage(), cg.checks.OverIdentification()]

    def row(name, design):
        rng, cluster, failed = np.random.default_rng(3), "g" if "clusters" in design else None, []
        for _ in range(draws):
            data, estimand = instrument_study(rng, rows=2000, **design)
            effect = cg.estimate(estimand, data, LINEAR, cluster=cluster)
            failed.append([c.run(effect, Trial(0, 0.05)).status == "failed" for c in tried])
        return name, *(f"{share:.1%}" for share in np.mean(failed, axis=0))

    table(["design", "FirstStage", "OverIdentification"], (row(*each) for each in designs.items()))


def _linearmodels(data, estimand):
    from linearmodels.iv import IV2SLS

    held, instruments = data[list(estimand.adjustment)].assign(one=1.0), list(estimand.instruments)
    errors = {"cov_type": "clustered", "clusters": data["g"]}
    fit = IV2SLS(data["y"], held, data["t"], data[instruments]).fit(debiased=True, **errors)
    return fit.params["t"], fit.std_errors["t"]


def _pyfixest(data, estimand):
    from pyfixest import feols

    formula = f"y ~ {' + '.join(estimand.adjustment)} | t ~ {' + '.join(estimand.instruments)}"
    fit = feols(formula, data, vcov={"CRV1": "g"})
    return fit.coef()["t"], fit.se()["t"]


def peers(sizes=(3000, 1_000_000)):
    """CPU seconds from the frame to the clustered error, with 12 covariates and 2 instruments."""

    def require_agreement(effect, found):
        np.testing.assert_allclose(found, (effect.value, effect.se), rtol=1e-5)

    def row(rows):
        rng = np.random.default_rng(4)
        data, estimand = instrument_study(rng, rows, rows / 100, count=2, covariates=12)
        data["g"] = rng.integers(200, size=rows)
        ours = partial(cg.estimate, estimand, data, LINEAR, cluster="g")
        theirs = {
            "linearmodels": partial(_linearmodels, data, estimand),
            "pyfixest": partial(_pyfixest, data, estimand),
        }
        name = f"two-stage least squares, clustered, {rows:,} rows"
        return beside_peers(name, ours, theirs, require_agreement)

    table(BESIDE_PEERS, map(row, sizes))


if __name__ == "__main__":
    main(threshold, coverage, flexible, frontdoor, checks, bends, peers)
