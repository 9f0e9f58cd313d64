"""Simulated studies of matching."""

import numpy as np
import pandas as pd

import causalgraph as cg
from tests.simulations.studies import estimand_for, expit


def varied(rng, rows, *, bent=False, shift=-0.6, clusters=0, idle=0):
    """A study with four covariates and an effect that varies, and each row's effect and score."""
    x = np.vstack([rng.normal(size=(3, rows)), rng.integers(0, 2, rows)])
    site = rng.integers(0, clusters or 1, rows)
    shared = rng.normal(size=(2, clusters or 1))[:, site] * 0.7 * bool(clusters)
    index = shift + 0.5 * x[0] - 0.4 * x[1] + 0.3 * x[2] + 0.4 * (x[3] - 0.5)
    y = x[0] + x[1] + 0.5 * x[2] + x[3] + rng.normal(size=rows) + shared[0]
    if bent:
        index += 0.5 * (abs(x[0]) - 0.8) + 0.3 * np.tanh(x[1] * x[2])
        y += 0.7 * x[0] ** 2 + 0.5 * x[1] * x[2]
    score, effect = expit(index), 1 + x[0] + 0.5 * x[3] + shared[1]
    t = (rng.random(rows) < score).astype(int)
    data = pd.DataFrame(dict(zip("abcd", x, strict=True)) | {"t": t, "y": y + t * effect})
    noise = {f"n{i}": column for i, column in enumerate(rng.normal(size=(idle, rows)))}
    return data.assign(site=site, **noise), effect, score


def coverage(options, target, studies, rows=1000, **design):
    """The share of intervals that cover, and the mean error and the bias over the real spread."""
    rng = np.random.default_rng(0)
    estimand = estimand_for([*"abcd", *(f"n{i}" for i in range(design.get("idle", 0)))])
    _, effect, score = varied(rng, 400_000, **design | {"clusters": 0, "idle": 0})
    truth = np.average(effect, weights=score if target == "att" else None)
    cluster, found = "site" if design.get("clusters") else None, []
    for _ in range(studies):
        data = varied(rng, rows, **design)[0]
        try:
            e = cg.estimate(estimand, data, cg.Matching(**options), target=target, cluster=cluster)
        except cg.OverlapError:
            continue
        found.append((e.value, e.se, e.ci[0] <= truth <= e.ci[1]))
    value, se, covered = np.array(found).T
    return covered.mean(), se.mean() / value.std(), (value.mean() - truth) / value.std()
