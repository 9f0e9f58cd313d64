"""Simulated studies with known answers, shared by the benchmarks and the tests."""

import numpy as np
import pandas as pd

import causalgraph as cg


def expit(values):
    return 1 / (1 + np.exp(-values))


def estimand_for(covariates):
    """The effect of t on y, where every covariate causes both."""
    edges = [(name, end) for name in covariates for end in "ty"]
    return cg.identify(cg.Graph([*edges, ("t", "y")]), "t", "y")


def standard(rows, covariates=12, treated=0.3, seed=0):
    """The timing study: a quarter of the covariates 0/1, straight confounding, an effect of 2."""
    rng = np.random.default_rng(seed)
    data, index = {}, np.zeros(rows)
    y = rng.normal(size=rows)
    for i in range(covariates):
        x = rng.integers(0, 2, rows).astype(float) if i % 4 == 3 else rng.normal(size=rows)
        data[f"x{i}"] = x
        centred = x - 0.5 * (i % 4 == 3)
        index += centred * (-1) ** i * 0.8 / covariates**0.5
        y += centred * (1 + i % 3) / covariates**0.5
    t = (rng.random(rows) < expit(index + np.log(treated / (1 - treated)) - 0.1)).astype(int)
    return estimand_for(data), pd.DataFrame({**data, "t": t, "y": y + 2 * t})


def simulated(
    rows, seed, *, bent=False, discrete=False, treated=0.35, risk=None, clusters=0, by_cluster=False
):
    """A study whose effect varies between rows, and whose noise is uneven.

    The column `effect` holds each row's true effect. `risk` makes the outcome 0/1, at about that
    rate. With `clusters`, rows share noise and effects; with `by_cluster`, their treatment too.
    """
    rng = np.random.default_rng(seed)
    a, b, c = rng.normal(size=(3, rows))
    flag, group = rng.integers(0, 2, rows), rng.integers(0, 3, rows)
    if discrete:
        a, b, c = np.sign(a), np.sign(b), np.zeros(rows)
    index = 0.5 * a - 0.4 * b + 0.4 * (flag - 0.5) + 0.25 * (group - 1)
    base = a - 0.5 * b + 0.5 * c + flag + 0.5 * (group == 2)
    if bent:
        index = 0.6 * index + 0.7 * (np.abs(b) - 0.8) + 0.4 * np.tanh(a * c)
        base = base + 0.6 * b**2 + 0.6 * a * c + np.sin(1.5 * a)
    effect = 1 + 0.5 * a + 0.5 * (flag - 0.5)
    t = rng.random(rows) < expit(index + np.log(treated / (1 - treated)))
    cluster = rng.integers(0, clusters or 1, rows)
    noise = rng.normal(size=rows) * (0.7 + 0.6 * flag)
    if clusters:
        noise += rng.normal(0, 0.5, clusters)[cluster]
        noise += rng.normal(0, 0.3, clusters)[cluster] * t * (not by_cluster)
    if by_cluster:
        t = (np.arange(clusters) < treated * clusters)[cluster]
    y = base + effect * t + noise
    if risk:
        odds = 0.5 * (base - 0.7) + np.log(risk / (1 - risk)) - 0.3
        y = (rng.random(rows) < expit(odds + 0.4 * effect * t)).astype(int)
        effect = expit(odds + 0.4 * effect) - expit(odds)
    columns = {"a": a, "b": b, "c": c, "flag": flag, "group": pd.Categorical(group)}
    return pd.DataFrame({**columns, "t": t * 1, "y": y, "effect": effect, "cluster": cluster})


SIMULATED = estimand_for(["a", "b", "c", "flag", "group"])


def kang_schafer(rows, seed):
    """Kang and Schafer's (2007) design: the true confounders are seen only through distortions."""
    rng = np.random.default_rng(seed)
    z = rng.normal(size=(4, rows))
    t = rng.random(rows) < expit(np.array([-1, 0.5, -0.25, -0.1]) @ z)
    y = 210 + np.array([27.4, 13.7, 13.7, 13.7]) @ z + rng.normal(size=rows) + 10 * t
    seen = {
        "a": np.exp(z[0] / 2),
        "b": z[1] / (1 + np.exp(z[0])) + 10,
        "c": (z[0] * z[2] / 25 + 0.6) ** 3,
        "flag": (z[1] + z[3] + 20) ** 2,
    }
    return pd.DataFrame({**seen, "group": 0, "t": t * 1, "y": y, "effect": 10.0})
