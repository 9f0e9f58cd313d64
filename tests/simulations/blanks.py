"""Simulated studies whose covariates are blank by the outcome, so that dropping rows biases."""

from functools import cache

import numpy as np
import pandas as pd

import causalgraph as cg
from tests.simulations.studies import expit

ESTIMAND = cg.identify(cg.Graph("{x z g} -> {t y}; t -> y"), "t", "y")
HORIZON = 3.0


# Each design gives the log odds of treatment, and the outcome under either arm.
def linear(rng, x, z, g):
    y = x + 0.5 * z + 0.5 * (g == 1) + rng.normal(size=len(x))
    return 0.7 * x - 0.4 * z, [y, y + 1 + 0.5 * x]


def nonlinear(rng, x, z, g):
    bend = np.minimum(x**2, 4) - 1
    y = bend + np.sin(2 * z) + 0.5 * x * z + 0.8 * (g == 2) + rng.normal(size=len(x))
    return 0.6 * bend + 0.3 * z - 0.5 * (g == 1), [y, y + 1]


def binary(rng, x, z, g):
    risk = np.abs(x) - 1 + 0.6 * z * (g > 0) + 0.6 * x
    lot = rng.random(len(x))
    return 0.8 * np.abs(x) + 0.4 * x - 0.7, [1.0 * (lot < expit(risk + k)) for k in (0, 0.7)]


def skewed(rng, x, z, g):
    y = np.exp(0.5 * np.tanh(x) + 0.25 * z + 0.3 * (g == 1) + 0.6 * rng.normal(size=len(x)))
    return 0.8 * np.tanh(x) + 0.3 * z, [y, 1.4 * y]


def survival(rng, x, z, g):
    bend = np.minimum(x**2, 4) - 1
    time = rng.exponential(size=len(x)) / (0.2 * np.exp(0.5 * bend + 0.4 * z + 0.4 * (g == 1)))
    return 0.6 * bend + 0.3 * z, [time, 1.5 * time]


DESIGNS = {each.__name__: each for each in (linear, nonlinear, binary, skewed, survival)}


def keywords(design):
    return {"duration": "years", "horizon": HORIZON} if design == "survival" else {}


def _complete(design, rows, rng):
    z, g = rng.normal(size=rows), rng.choice(3, rows, p=[0.5, 0.3, 0.2])
    x = 0.4 * z + 0.3 * (g == 1) + 0.9 * rng.normal(size=rows)
    return x, z, g, *DESIGNS[design](rng, x, z, g)


@cache
def truth(design):
    outcomes = np.array(_complete(design, 1_000_000, np.random.default_rng(2**31))[-1])
    return np.diff((outcomes <= HORIZON if design == "survival" else outcomes).mean(axis=1)).item()


def study(design, rows, seed, blanks=True):
    """About a third of x and a fifth of g are blank, by the outcome, the treatment and z."""
    rng = np.random.default_rng(seed)
    x, z, g, odds, outcomes = _complete(design, rows, rng)
    t = rng.binomial(1, expit(odds))
    y = np.choose(t, outcomes)
    data = pd.DataFrame({"x": x, "z": z, "g": np.array(list("abc"))[g], "t": t, "y": y})
    if design == "survival":
        censored = rng.exponential(8 * np.exp(-0.3 * z))
        data["years"], data["y"] = np.minimum(y, censored), 1 * (y <= censored)
    high = ((data.y - data.y.mean()) / data.y.std()).clip(-2, 2)
    if blanks:
        data["x"] = data.x.mask(
            rng.random(rows) < expit(-1 + 1.2 * high * t - 0.4 * high + 0.4 * z)
        )
        data["g"] = data.g.mask(rng.random(rows) < expit(-1.5 + 0.5 * high))
    return data
