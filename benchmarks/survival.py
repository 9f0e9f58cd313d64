"""Coverage of effects on the time to an event.

python -m benchmarks.survival [--rows 1000] [--runs 400] [--method weighting] [DESIGN ...]
"""

import argparse
import warnings

import numpy as np

import causalgraph as cg
from causalgraph.estimators.estimate import conclude
from tests.simulations.survival import DESIGNS, ESTIMAND, KEYWORDS, study, truth


def effects(data, method):
    """The effect on three scales. The fit of the restricted mean holds the risks too."""
    mean, ratio = (
        cg.estimate(ESTIMAND, data, method, scale=scale, **KEYWORDS)
        for scale in ("rmst", "hazard_ratio")
    )
    return conclude(mean.request.with_options(scale="difference"), mean.fit), mean, ratio


def coverage(design, rows, runs, method, first):
    found = []
    for seed in range(first, first + runs):
        try:
            three = effects(study(design, rows, seed), method)
        except cg.CausalGraphError:
            continue
        found.append([(each.value, *each.ci, each.se) for each in three])
    line = f"{design:10} refused {runs - len(found)}"
    for scale, (value, low, high, se) in zip(
        ("difference", "rmst", "hazard_ratio"), np.transpose(found, (1, 2, 0)), strict=True
    ):
        true = truth(design)[scale]
        error = np.log(value / true) if scale == "hazard_ratio" else value - true
        line += (
            f" | {scale} covers {np.mean((low <= true) & (true <= high)):.1%}, bias/sd "
            f"{error.mean() / error.std():+.2f}, se/sd {se.mean() / error.std():.2f}"
        )
    print(line, flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("designs", nargs="*", default=list(DESIGNS))
    parser.add_argument("--rows", type=int, default=1000)
    parser.add_argument("--runs", type=int, default=400)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--method")
    given = parser.parse_intermixed_args()
    warnings.simplefilter("ignore", cg.CausalGraphWarning)
    for design in given.designs:
        coverage(design, given.rows, given.runs, given.method, given.first)
