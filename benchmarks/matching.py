"""Coverage of each kind of matching: python -m benchmarks.matching [studies]"""

import sys
import warnings
from itertools import product

import causalgraph as cg
from tests.simulations.matching import coverage

SCORE = {"distance": "propensity", "propensity": cg.Logit()}
GREEDY = {"replace": False}
FULL = {"distance": "logit", "full": True}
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
    print_coverage(int(sys.argv[1]) if sys.argv[1:] else 200)
