"""Timings and coverage of matching: `python -m benchmarks.matching [times|coverage] [studies]`."""

import sys
import warnings
from functools import partial
from itertools import product

import numpy as np
import pandas as pd

import causalgraph as cg
from benchmarks.timing import seconds
from tests.simulations.matching import coverage
from tests.simulations.studies import estimand_for, standard


def tied(rows):
    estimand, data = standard(rows, covariates=4)
    return estimand, data.assign(**{name: data[name].round() for name in estimand.adjustment})


def with_sites(rows):
    estimand, data = standard(rows)
    site = pd.Categorical(np.random.default_rng(1).integers(0, 500, rows))
    return estimand_for([*estimand.adjustment, "site"]), data.assign(site=site)


def two_covariates(rows):
    return standard(rows, covariates=2)


def rare(rows):
    return standard(rows, treated=0.01)


SCORE = {"distance": "propensity", "propensity": cg.Logit()}
GREEDY, OPTIMAL = {"replace": False}, {"replace": False, "optimal": True}
FULL = {"distance": "logit", "full": True}
JOBS = [
    ("score", standard, SCORE, (10_000, 1_000_000)),
    ("score, k=4", standard, SCORE | {"k": 4}, (10_000, 1_000_000)),
    (
        "score, exact and caliper",
        standard,
        SCORE | {"exact": ["x3"], "caliper": 0.01},
        (10_000, 1_000_000),
    ),
    ("score, column caliper", standard, SCORE | {"caliper": {"x0": 0.1}}, (10_000, 1_000_000)),
    ("score, 1% treated", rare, SCORE, (10_000, 1_000_000)),
    ("score, 500-level category", with_sites, SCORE, (100_000,)),
    ("Mahalanobis", standard, {}, (10_000, 100_000)),
    ("Mahalanobis, column caliper", standard, {"caliper": {"x0": 0.1}}, (10_000, 100_000)),
    ("Mahalanobis, 2 covariates", two_covariates, {}, (10_000, 1_000_000)),
    ("Mahalanobis, heavy ties", tied, {}, (10_000, 1_000_000)),
    ("Mahalanobis, 1% treated", rare, {}, (10_000, 100_000)),
    ("Mahalanobis, 500-level category", with_sites, {}, (100_000,)),
    ("greedy score", standard, SCORE | GREEDY, (100_000, 1_000_000)),
    ("greedy Mahalanobis", standard, GREEDY, (10_000, 100_000)),
    ("greedy Mahalanobis, 2 covariates", two_covariates, GREEDY, (10_000, 100_000)),
    ("greedy Mahalanobis, heavy ties", tied, GREEDY, (10_000, 1_000_000)),
    ("optimal score", standard, SCORE | OPTIMAL, (10_000, 50_000)),
    ("optimal Mahalanobis", standard, OPTIMAL, (2_000, 10_000)),
    ("full logit", standard, SCORE | FULL, (10_000, 1_000_000)),
    ("full Mahalanobis", standard, {"full": True}, (2_000, 10_000)),
]


def print_times(jobs=JOBS):
    print("| matching on the treated | rows | seconds | rows | seconds |\n|---|--:|--:|--:|--:|")
    for name, make, options, sizes in jobs:
        job = partial(cg.estimate, method=cg.Matching(**options), target="att")
        cells = [f"{n:,} | {seconds(partial(job, *make(n))):.3f}" for n in sizes]
        print(f"| {name} | {' | '.join([' | '] * (2 - len(cells)) + cells)} |", flush=True)


FITTED = {"distance": "propensity"}
DESIGNS = [
    *(
        (name, options, target, {"bent": bent})
        for (name, options), bent, target in product(
            [("Mahalanobis", {}), ("score", FITTED)], [False, True], ["ate", "att"]
        )
    ),
    ("score, Logit, uncorrected", SCORE | {"bias_correction": False}, "ate", {}),
    ("score, Logit, uncorrected", SCORE | {"bias_correction": False}, "att", {}),
    ("greedy Mahalanobis", GREEDY, "att", {}),
    ("greedy score", FITTED | GREEDY, "att", {}),
    ("greedy Logit, uncorrected", SCORE | GREEDY | {"bias_correction": False}, "att", {}),
    ("full logit", FULL, "ate", {"bent": True}),
    ("full Logit, uncorrected", SCORE | FULL | {"bias_correction": False}, "att", {}),
    ("full Mahalanobis", {"full": True}, "ate", {}),
    ("Mahalanobis, 16 covariates, 300 rows", {}, "ate", {"rows": 300, "idle": 12, "shift": -1.2}),
    ("Mahalanobis, 3% treated", {}, "att", {"shift": -3.7}),
    ("Mahalanobis, 15 clusters", {}, "ate", {"clusters": 15}),
]


def print_coverage(studies, designs=DESIGNS):
    print("| matching | confounding | target | covers | error / spread | bias / spread |")
    print("|---|---|---|--:|--:|--:|")
    for name, options, target, design in designs:
        covers, ratio, bias = coverage(options, target, studies, **design)
        shape = "bent" if design.get("bent") else "straight"
        print(
            f"| {name} | {shape} | {target} | {covers:.1%} | {ratio:.2f} | {bias:.2f} |", flush=True
        )


if __name__ == "__main__":
    warnings.simplefilter("ignore", cg.CausalGraphWarning)
    if "coverage" not in sys.argv:
        print_times()
    if "times" not in sys.argv:
        print_coverage(int(sys.argv[-1]) if sys.argv[-1].isdigit() else 400)
