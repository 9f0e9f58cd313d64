"""Discontinuities: coverage, the checks' error rates, and speed beside rdrobust.

python -m benchmarks.discontinuity [coverage] [checks] [peers]
"""

from functools import partial

import numpy as np

import causalgraph as cg
from benchmarks.tables import BESIDE_PEERS, beside_peers, covered, main, table
from causalgraph.refutation.check import Trial
from tests.simulations.discontinuity import EFFECT, study

SOUND = {
    "straight": {"curve": "straight"},
    "bent": {},
    "sharply bent": {"curve": "sharply bent"},
    "300 rows": {"rows": 300},
    "20,000 rows": {"rows": 20_000},
    "skewed running variable": {"skewed": True, "curve": "straight"},
    "0/1 outcome": {"binary": True},
    "grid of 100 values": {"step": 0.02},
    "households of 4": {"households": 4},
    "sampling weights": {"weights": True},
    "15 clusters": {"clusters": 15},
    "100 clusters, bands of the running variable": {"clusters": 100, "banded": True},
    "fuzzy, take-up jumps 0.7": {"take_up": 0.7},
}


def coverage(draws=1000):
    """Coverage of the interval beside that of the estimate plus or minus 1.96 standard errors."""
    rare = {"0/1 outcome, 3% without treatment": {"rare": True}}
    weak = {f"fuzzy, take-up jumps {jump}": {"take_up": jump} for jump in (0.4, 0.2, 0)}

    def row(name, design):
        rng, found = np.random.default_rng(1), []
        for _ in range(draws):
            data, estimand, options = study(rng, **design)
            effect = cg.estimate(estimand, data, **options)
            found.append((effect.value, effect.se, effect.ci))
        usual = [(value - 1.96 * se, value + 1.96 * se) for value, se, _ in found]
        intervals = [ci for *_, ci in found]
        unbounded = f"{np.isinf(intervals).any(axis=1).mean():.0%}"
        return name, covered(usual, EFFECT), covered(intervals, EFFECT), unbounded

    header = ["design", "usual interval", "`ci`", "unbounded"]
    table(header, (row(*each) for each in (SOUND | rare | weak).items()))


def checks(draws=400):
    """How often each check fails, at an error rate of 5%."""
    flawed = {
        "flawed: 30% of those just below move above": {"sorting": 0.3},
        "flawed: 50% of those just below move above": {"sorting": 0.5},
        "flawed: a second jump, as large as the effect": {"second": EFFECT},
        "flawed: a second jump, twice as large": {"second": 2 * EFFECT},
        "flawed: a wide bandwidth on a steep, smooth rise": {"curve": "steep", "bandwidth": 0.8},
    }
    tried = [cg.checks.Bunching(), cg.checks.PlaceboCutoffs(), cg.checks.BandwidthSensitivity()]

    def row(name, design):
        rng, failed, method = (
            np.random.default_rng(2),
            [],
            cg.LocalPolynomial(design.get("bandwidth")),
        )
        for _ in range(draws):
            data, estimand, options = study(rng, **design)
            effect = cg.estimate(estimand, data, method, **options)
            found = [check.run(effect, Trial(0, 0.05)) for check in tried]
            in_run = not cg.refute(effect).passed
            failed.append([*(each.status == "failed" for each in found), in_run])
        return name, *(f"{share:.1%}" for share in np.mean(failed, axis=0))

    header = ["design", *(type(check).__name__ for check in tried), "`refute`"]
    table(header, (row(*each) for each in (SOUND | flawed).items()))


def _rdrobust(data):
    from rdrobust import rdrobust

    return rdrobust(data["y"], data["x"]).ci.iloc[-1]


def peers(sizes=(1000, 1_000_000)):
    """CPU seconds from the frame to the interval, with the bandwidth chosen from the data."""

    def require_agreement(effect, ci):
        np.testing.assert_allclose(ci, effect.ci, atol=0.01 * effect.se)

    def row(rows):
        data, estimand, _ = study(np.random.default_rng(3), rows)
        ours, theirs = partial(cg.estimate, estimand, data), {"rdrobust": partial(_rdrobust, data)}
        return beside_peers(f"discontinuity, {rows:,} rows", ours, theirs, require_agreement)

    table(BESIDE_PEERS, map(row, sizes))


if __name__ == "__main__":
    main(coverage, checks, peers)
