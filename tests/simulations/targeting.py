"""Simulated studies in which each row's effect is known, as the column `effect`."""

import numpy as np
import pandas as pd
from scipy.special import expit

import causalgraph as cg

ESTIMAND = cg.identify(cg.Graph("{a b c region} -> {t y}; t -> y"), "t", "y")

SHAPES = {
    "even": lambda d: np.ones(len(d)),
    "line": lambda d: 1 + 0.5 * d.a,
    "weak": lambda d: 1 + 0.1 * (d.a + d.b - d.c),
    "corner": lambda d: 2.0 * ((d.a > 0) & (d.region != "north")),
    "wave": lambda d: 1 + np.sin(2 * d.a) + 0.5 * d.b * d.c,
}


def study(shape, n=2000, seed=0, *, binary=False, clusters=0, weighted=False):
    """A confounded study. With `clusters`, whole clusters are treated, and share a and a shock."""
    rng = np.random.default_rng(seed)
    site = np.arange(n) % (clusters or n)
    data = pd.DataFrame(rng.normal(size=(n, 3)), columns=list("abc")).assign(site=site)
    data["a"] = data.a.to_numpy()[site]
    data["region"] = rng.choice(["north", "south", "west"], n)
    data["t"] = (rng.random(n)[site] < expit(0.6 * data.a - 0.4 * data.b * (not clusters))) * 1
    data["effect"] = SHAPES[shape](data) * (0.1 if binary else 1)
    data["w"] = rng.lognormal(0, 0.6, n) if weighted else 1.0
    base = data.a + np.abs(data.b) + 0.5 * (data.region == "west")
    if binary:
        chance = 0.15 + 0.4 * expit(base - 1) + data.t * data.effect
        return data.assign(y=(rng.random(n) < chance) * 1)
    noise = rng.normal(size=n) * (0.7 + 0.6 * (data.c > 0))
    shock = rng.normal(size=n)[site] * 0.7 * bool(clusters)
    return data.assign(y=base + data.t * data.effect + noise + shock)


def true_gain(policy, rows, cost):
    """What a policy gains on some rows, net of the cost."""
    return float((policy.assign(rows) * (rows.effect - cost)).mean())
