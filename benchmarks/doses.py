"""Bias and coverage for several levels and for doses.

python -m benchmarks.doses [studies] [rows] [design ...]
"""

import sys
import warnings

import numpy as np

import causalgraph as cg
from tests.simulations.doses import DESIGNS, UNSEEN, Levels


def coverage(studies=200, rows=1000, *names):
    print("| design | refused | one more unit | contrast | low dose | middle | high dose |")
    print("|---" * 7 + "|")
    for name, design in (DESIGNS | UNSEEN | {"three levels": Levels()}).items():
        if names and not name.startswith(names):
            continue
        found, truth = [], design.truth()
        for seed in range(int(studies)):
            try:
                found.append(design.estimates(design.draw(int(rows), seed)))
            except cg.OverlapError:
                continue
        value, low, high = np.transpose(found, (2, 0, 1))
        covered = ((low <= truth) & (truth <= high)).mean(axis=0)
        bias = (value.mean(axis=0) - truth) / value.std(axis=0)
        cells = " | ".join(f"{c:.1%} ({b:+.2f})" for c, b in zip(covered, bias, strict=True))
        print(f"| {name} | {int(studies) - len(found)} | {cells} |", flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore", cg.CausalGraphWarning)
    coverage(*sys.argv[1:])
