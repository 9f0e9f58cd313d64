"""Bias, coverage and time for several levels and for doses.

python -m benchmarks.doses [coverage|time] [studies] [rows] [design ...]
"""

import sys
import warnings
from functools import partial

import numpy as np

import causalgraph as cg
from benchmarks.timing import seconds
from tests.simulations.doses import DESIGNS, UNSEEN, Levels
from tests.simulations.studies import standard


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


def timings():
    print("| rows | three levels | one more unit | two doses | curve |\n" + "|---" * 5 + "|")
    for rows in (1000, 10_000, 100_000):
        estimand, data = standard(rows)
        dose = 0.4 * (data["x0"] - data["x1"]) + np.random.default_rng(1).normal(size=rows)
        doses = data.assign(t=dose, y=data["y"] + dose)
        levels = doses.assign(t=np.digitize(dose, [-0.5, 0.5]))
        cells = []
        for call, frame, options in [
            (cg.dose_response, levels, {}),
            (cg.estimate, doses, {}),
            (cg.estimate, doses, {"treated": 1, "control": 0}),
            (cg.dose_response, doses, {}),
        ]:
            cells.append(f"{seconds(partial(call, estimand, frame, **options)):.2g} s")
        print(f"| {rows:,} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore", cg.CausalGraphWarning)
    if sys.argv[1:2] != ["time"]:
        coverage(*sys.argv[2:])
    if sys.argv[1:2] != ["coverage"]:
        timings()
