"""Simulated studies of sound and flawed kinds, for the checks."""

import numpy as np
import pandas as pd

import causalgraph as cg
from tests.simulations.studies import expit

# z moves only the treatment, c only the outcome, and side is an outcome that t cannot affect.
GRAPH = cg.Graph("{a b group} -> {t y}; z -> t; c -> y; {a b} -> side; t -> y")
ESTIMAND = cg.identify(GRAPH, "t", "y")
CLASSIC = ("placebo_treatment", "random_common_cause", "subset")


def study(rows, seed, *traits):
    """Data for GRAPH with an effect near 1, and with these traits, some of which break it."""
    rng = np.random.default_rng(seed)
    a, b, c, z, hidden, noise, side = rng.normal(size=(7, rows))
    group, cluster = rng.integers(0, 3, rows), rng.integers(0, 40, rows)
    if "categories" in traits:
        a, b, c, z = np.sign([a, b, c, z])
    if "clusters" in traits:
        noise, side, z, c = (0.8 * x + rng.normal(0, 0.6, 40)[cluster] for x in (noise, side, z, c))
    if "uneven" in traits:
        noise, side = noise * np.exp(0.5 * a), side * np.exp(0.5 * a)
    index = 0.5 * a - 0.4 * b + 0.25 * (group - 1) + 0.5 * z - 0.4
    y = a - 0.5 * b + 0.5 * c + 0.5 * (group == 2) + noise
    side = side + 0.7 * a + 0.5 * b
    if "bent" in traits:
        index = 0.7 * index + 0.7 * (np.abs(b) - 0.8)
        y, side = y + 0.6 * b**2 + np.sin(1.5 * a), side + np.abs(b) + np.sin(1.5 * a)
    if "steps" in traits:
        index, y, side = index - (a > 0.5), y + 3 * (a > 0.5), side + 3 * (a > 0.5)
    if "corner" in traits:
        corner = (a > 0) & (b > 0)
        index, y, side = index - 1.5 * corner, y + 6 * corner, side + 6 * corner
    if "correlated outcomes" in traits:
        side = side + noise
    if "hidden" in traits:
        index, y = index + 0.6 * hidden, y + 0.6 * hidden
        side = side + 0.6 * hidden * ("side" in traits)
    if "missing edge" in traits:
        y = y + 0.25 * z
    if "poor overlap" in traits:
        index = index + 1.7 * a
    t = 1 * (rng.random(rows) < expit(index))
    if "whole clusters" in traits:
        t = 1 * (rng.random(40) < 0.5)[cluster]
    if "dose" in traits:
        t = index + rng.normal(size=rows)
    y = y + t * (1 + 0.3 * a)
    columns = {"a": a, "b": b, "c": c, "z": z, "side": side, "t": t, "cluster": cluster}
    data = pd.DataFrame(columns | {"y": 1 * (y > 1) if "binary" in traits else y})
    data["group"], data["weight"] = (
        np.array(["north", "east", "west"])[group],
        rng.gamma(3, 1, rows),
    )
    if "categories" in traits:
        data[["a", "z"]] = np.where(data[["a", "z"]] > 0, "high", "low")
    return data


def confounded(rows, seed):
    """An effect of 1 with bent confounding by x, and linear confounding by u. Its noise is 1."""
    rng = np.random.default_rng(seed)
    x, u = rng.uniform(-2, 2, rows), rng.normal(size=rows)
    score = expit(0.5 * x**2 - 1 + 0.5 * u)
    t = 1 * (rng.random(rows) < score)
    y = 4 + t + x**2 + 0.5 * u + rng.normal(size=rows)
    columns = {"x": x, "u": u, "t": t, "y": y, "score": score}
    return pd.DataFrame(columns | {"weight": rng.uniform(0.5, 1.5, rows)})
