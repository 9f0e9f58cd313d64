"""A treatment given at two visits, where ordinary adjustment finds an effect that is not there.

The counts are hypothetical, from Table 20.1 of Hernán and Robins, Causal Inference: What If (2020).
"""

import numpy as np
import pandas as pd

import causalgraph as cg

cells = pd.DataFrame(np.indices((2, 2, 2)).reshape(3, -1).T, columns=["first", "ill", "second"])
cells["cd4"] = [84, 84, 52, 52, 76, 76, 44, 44]
data = cells.loc[cells.index.repeat([2400, 1600, 2400, 9600, 4800, 3200, 1600, 6400])]

graph = cg.Graph("first -> {ill second cd4}; ill -> second -> cd4; ill <-> cd4")
estimand = cg.identify(graph, ["first", "second"], "cd4")
print(estimand.explain(), cg.estimate(estimand, data), sep="\n\n")

means = data.groupby(["first", "second", "ill"]).cd4.mean()
print(f"\nWith ill held fixed, the effect would seem to be {(means[1, 1] - means[0, 0]).mean():g}.")
