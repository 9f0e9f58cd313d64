"""Simulated studies that no constant of the package was chosen on. Keep it that way.

Each gives a frame with covariates x0, x1, ..., the columns t and y, and each row's true `effect`.
"""

import numpy as np
import pandas as pd

from tests.simulations.studies import expit


def _frame(rng, x, score, base, effect, noise, **more):
    t = 1 * (rng.random(len(base)) < score)
    columns = {f"x{i}": each for i, each in enumerate(x)}
    return pd.DataFrame(
        {**columns, "t": t, "y": base + effect * t + noise, "effect": effect, **more}
    )


def hard_nuisance(rows, seed):
    """After Nie and Wager's (2021) setup A: Friedman's function, and a score that waves."""
    rng = np.random.default_rng(seed)
    x = rng.random((5, rows))
    wave, effect = np.sin(np.pi * x[0] * x[1]), (x[0] + x[1]) / 2
    base = wave + 2 * (x[2] - 0.5) ** 2 + x[3] + x[4] / 2 - effect / 2
    return _frame(rng, x, wave.clip(0.1, 0.9), base, effect, rng.normal(size=rows))


def easy_score(rows, seed):
    """After their setup C: a logit score, and a baseline that bends with it."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(4, rows))
    base = 2 * np.logaddexp(0, x[:3].sum(axis=0))
    return _frame(rng, x, expit(-0.6 * (x[1] + x[2])), base, np.ones(rows), rng.normal(size=rows))


def costs(rows, seed):
    """A skewed outcome whose noise grows with its mean, on skewed and counted covariates."""
    rng = np.random.default_rng(seed)
    x = [rng.gamma(4, 0.25, rows), rng.poisson(2, rows), rng.integers(2, size=rows)]
    mean = np.exp(0.5 * x[0] + 0.1 * x[1] + 0.3 * x[2])
    score = expit(-1.8 + 0.6 * x[0] + 0.2 * x[1])
    return _frame(rng, x, score, mean, 0.3 * mean, mean * (rng.gamma(2, 0.5, rows) - 1))


def survey(rows, seed):
    """Sampling weights that vary twentyfold, and noise with heavy tails."""
    rng = np.random.default_rng(seed)
    x, w = rng.normal(size=(3, rows)), np.exp(rng.uniform(0, 3, rows))
    score = expit(0.5 * x[0] - 0.3 * x[1])
    return _frame(rng, x, score, x[0] + x[2], 1 + x[1] / 2, rng.standard_t(4, rows), w=w)


def clinics(rows, seed):
    """Fifteen clusters of very unequal size, each with its own level and its own effect."""
    rng = np.random.default_rng(seed)
    sizes = 1.2 ** np.arange(15)
    clinic = rng.choice(15, rows, p=sizes / sizes.sum())
    x, (level, gain) = rng.normal(size=(2, rows)), rng.normal(0, 0.4, (2, 15))[:, clinic]
    noise = level + rng.normal(size=rows)
    data = _frame(rng, x, expit(0.6 * x[0]), x[0] - x[1], 1 + gain, noise, clinic=clinic)
    return data.assign(effect=1.0)


def schools(rows, seed):
    """Twenty clusters treated whole, with a confounder that each of them shares."""
    rng = np.random.default_rng(seed)
    school, (funds, level) = rng.integers(20, size=rows), rng.normal(size=(2, 20))
    t = np.argsort(np.argsort(funds / 2 + rng.logistic(size=20))) >= 11
    x = [funds[school], rng.normal(size=rows)]
    noise = 0.5 * level[school] + rng.normal(size=rows)
    return _frame(rng, x, t[school], x[0] + x[1], np.ones(rows), noise, school=school)


# Each: the rows, the study, and the keywords of `estimate`.
UNTUNED = {
    "hard nuisance, 500": (500, hard_nuisance, {}),
    "easy score, 500, on the treated": (500, easy_score, {"target": "att"}),
    "skewed costs, 400": (400, costs, {}),
    "survey weights, 400": (400, survey, {"weights": "w"}),
    "15 unequal clusters, 600": (600, clinics, {"cluster": "clinic"}),
    "20 clusters treated whole, 600": (600, schools, {"cluster": "school"}),
}
