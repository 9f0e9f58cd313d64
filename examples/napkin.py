"""Pearl's napkin graph has no back door and no front door, but a formula. The true effect is 1."""

import numpy as np
import pandas as pd

import causalgraph as cg

rng = np.random.default_rng(0)
first, second, *noise = rng.normal(size=(6, 20_000))
w = first + second + noise[0] > 0
z = w + noise[1] > 0.5
t = z + first + noise[2] > 0.5
data = pd.DataFrame({"w": w, "z": z, "t": t, "y": t + 2 * second + noise[3]})

graph = cg.Graph("w -> z -> t -> y; w <-> t; w <-> y")
estimand = cg.identify(graph, "t", "y", strategy="general")
print(estimand.explain(), cg.estimate(estimand, data), sep="\n\n")
