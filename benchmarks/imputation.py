"""Coverage of effects with imputed covariates.

python -m benchmarks.imputation [--rows 1000] [--runs 200] [--imputations 20] [DESIGN ...]
"""

import argparse
import warnings

import numpy as np

import causalgraph as cg
from tests.simulations.blanks import DESIGNS, ESTIMAND, keywords, study, truth


def coverage(design, rows, seeds, imputations):
    """Beside the imputed effect, the bias of dropping incomplete rows, from the first 20 runs."""
    found, own = [], keywords(design)
    for seed in seeds:
        data = study(design, rows, seed)
        effect = cg.estimate(ESTIMAND, data, missing="impute", imputations=imputations, **own)
        dropped = cg.estimate(ESTIMAND, data, missing="drop", **own) if len(found) < 20 else None
        found.append((effect.value, *effect.ci, effect.se, dropped.value if dropped else np.nan))
    (value, low, high, se, dropped), true = np.transpose(found), truth(design)
    print(
        f"{design:10} {len(value)} runs, covered {np.mean((low < true) & (true < high)):.1%}, bias "
        f"{(value.mean() - true) / value.std():+.2f} SD (dropping: "
        f"{(np.nanmean(dropped) - true) / value.std():+.1f}), se/SD {se.mean() / value.std():.2f}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("designs", nargs="*", default=list(DESIGNS))
    for name, default in {"rows": 1000, "runs": 200, "first": 0, "imputations": 20}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    given = parser.parse_intermixed_args()
    warnings.simplefilter("ignore", cg.CausalGraphWarning)
    seeds = range(given.first, given.first + given.runs)
    for design in given.designs:
        coverage(design, given.rows, seeds, given.imputations)
