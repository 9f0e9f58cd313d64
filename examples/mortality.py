"""Does quitting smoking change the risk of death? The NHEFS smokers, followed for ten years."""

from pathlib import Path

import pandas as pd

import causalgraph as cg

data = pd.read_csv(Path(__file__).parent / "nhefs" / "followup.csv")
graph = cg.Graph(
    "{sex race age education smokeintensity smokeyrs wt71} -> {qsmk death}; qsmk -> death"
)
estimand = cg.identify(graph, "qsmk", "death")

keywords = {"duration": "months", "horizon": 120, "categorical": ["education"]}
effect = cg.estimate(estimand, data, **keywords)
print(effect, effect.arms, sep="\n\n", end="\n\n")

# Those who quit were older, so the plain curves make quitting look harmful.
print(f"Unadjusted, the difference is {100 * effect.unadjusted.value:.1f} points.", end="\n\n")

for scale in ("rmst", "hazard_ratio"):
    print(cg.estimate(estimand, data, scale=scale, **keywords).sentence(), end="\n\n")

print(effect.curves.query("time in [12, 60, 120]"), end="\n\n")
print(cg.sensitivity(effect))
