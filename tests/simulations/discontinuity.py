"""Simulated studies of a discontinuity."""

import numpy as np
import pandas as pd

import causalgraph as cg

EFFECT = 0.5
CURVES = {
    "straight": lambda x: x,
    "bent": lambda x: np.sin(2.5 * x) + np.where(x < 0, 1, -1) * x**2,
    "sharply bent": lambda x: np.where(x < 0, 3, -3) * x**2 + 3 * x**3 + np.sin(4 * x),
    "steep": lambda x: 2 * np.tanh(10 * x),
}


def study(rng, rows=2000, curve="bent", take_up=None, **twists):
    """A study with a cutoff at 0: its data, its estimand and the keywords of `estimate`.

    `take_up` is the jump in the share treated. The twists are `step` (a grid), `households` (rows
    at each value), `clusters`, `banded` (clusters are bands of the running variable), `weights`,
    `skewed`, `binary`, `rare` (an event that the untreated seldom have), `sorting` (the share just
    below who move above) and `second` (a jump elsewhere).
    """
    size, count = twists.get("households", 1), twists.get("clusters", 0)
    x = np.repeat(2 * rng.beta(2, 3, rows // size) - 1, size)
    if twists.get("skewed"):
        x = (rng.lognormal(size=rows) - 1) / 4
    if step := twists.get("step"):
        x = np.round(x / step) * step
    x = np.where((x > -0.1) & (x < 0) & (rng.random(rows) < twists.get("sorting", 0)), -x, x)
    keen, noise, options = rng.random(rows), rng.normal(size=rows), {}
    group = np.minimum((x + 1) / 2 * count, count - 1).astype(int)
    if count:
        group = group if twists.get("banded") else rng.integers(count, size=rows)
        own = rng.normal(size=(2, count))[:, group]
        noise, options = noise + 0.5 * own[0] + 0.5 * own[1] * (x >= 0), {"cluster": "g"}
    t = 1.0 * (x >= 0)
    if take_up is not None:
        t = 1.0 * (keen < 0.2 + take_up * t)
        noise = 0.6 * noise + 2.8 * (0.5 - keen)
    y = EFFECT * t + CURVES[curve](x) + 0.5 * noise
    y += twists.get("second", 0) * (x >= np.median(x[x < 0]))
    if twists.get("binary"):
        y = 1.0 * (rng.random(rows) < 0.2 + 0.15 * np.sin(2.5 * x) + EFFECT * t)
    if twists.get("rare"):
        y = 1.0 * (rng.random(rows) < 0.03 + 0.02 * x + EFFECT * t)
    if twists.get("weights"):
        options["weights"] = "w"
    data = pd.DataFrame({"x": x, "t": t, "y": y, "g": group, "w": rng.lognormal(0, 0.7, rows)})
    return data, cg.Discontinuity("x", 0, "y", None if take_up is None else "t"), options
