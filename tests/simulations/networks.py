"""Simulated studies of units in a network."""

import networkx as nx
import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from tests.simulations.studies import estimand_for, expit

DIRECT, SPILLOVER = 2.0, 1.0
ESTIMAND = estimand_for(["x", "flag"])


def draw_ties(kind, x, rng, degree=5):
    """Pairs of positions. Hubs have a power-law degree; homophily ties units close in x."""
    n, count = len(x), len(x) * degree // 2
    if kind == "households":
        first, second = np.triu_indices(degree, 1)
        starts = np.arange(0, n - degree + 1, degree)[:, None]
        return np.array([(starts + first).ravel(), (starts + second).ravel()])
    if kind == "attachment":
        return np.array(nx.barabasi_albert_graph(n, degree // 2, int(rng.integers(1e9))).edges).T
    first, second = rng.integers(0, n, (2, count))
    if "hubs" in kind:
        first = (n * rng.random(count) ** 2.5).astype(int)
    if "homophily" in kind:
        order = np.argsort(x + 0.3 * rng.normal(size=n))
        near = np.argsort(order)[first] + rng.normal(0, n / 30, count).round().astype(int)
        second = order[np.minimum(np.abs(near), 2 * (n - 1) - np.abs(near))]
    return np.array([first, second])


def study(kind, n, seed, *, exposure="any", spillover=SPILLOVER, shared=1.0, degree=5, rate=0.25):
    """Data and ties. Degree and the neighbours' x cause both the treatment and the outcome.

    `shared` is the size of the noise that each unit passes to its neighbours.
    """
    rng = np.random.default_rng(seed)
    x, flag = rng.normal(size=n), rng.integers(0, 2, n)
    ends = draw_ties(kind, x, rng, degree)
    tied = csr_array((ends[0] != ends[1], tuple(ends)), shape=(n, n))
    tied = (tied + tied.T).astype(float)
    count = tied.sum(axis=1)
    around, size = tied @ x / np.maximum(count, 1), np.log((1 + count) / (1 + degree))
    odds = np.log(rate / (1 - rate)) + 0.5 * x + 0.4 * (flag - 0.5) + 0.3 * around + 0.3 * size
    t = 1 * (rng.random(n) < expit(odds))
    exposed = tied @ t >= np.maximum(1, 0 if exposure == "any" else exposure * count)
    shock = rng.normal(size=n)
    noise = 0.7 * rng.normal(size=n) + shared * (shock + tied @ shock) / np.sqrt(1 + count)
    base = x + 0.5 * flag + around + 0.3 * around**2 + 0.5 * size + 0.02 * count
    y = base + DIRECT * t + spillover * exposed + noise
    data = pd.DataFrame({"id": np.arange(n), "x": x, "flag": flag, "t": t, "y": y})
    return data, pd.DataFrame({"from": ends[0], "to": ends[1]})
