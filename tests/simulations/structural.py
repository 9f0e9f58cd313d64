"""Simulated studies of a structural model."""

import numpy as np

import causalgraph as cg
from causalgraph.structural import Additive, Bernoulli, Categorical
from tests.simulations.studies import expit

TRUE = cg.StructuralModel(
    cg.Graph("x -> {g t m y}; g -> {t y}; t -> {m y}; m -> y -> c"),
    {
        "x": lambda noise: noise,
        "g": Categorical({"north": 1, "south": lambda x: np.exp(x / 2), "west": 0.7}),
        "t": Bernoulli(lambda x, g: expit(0.6 * x - 0.5 * (g == "west"))),
        "m": Additive(lambda x, t: t + 0.5 * x, sd=lambda t: 0.6 + 0.4 * t),
        "y": lambda x, g, t, m, noise: t + t * x + m + x**2 / 2 + (g == "south") + noise,
        "c": Bernoulli(lambda y: expit(y - 2)),
    },
)
