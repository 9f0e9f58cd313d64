"""Simulated studies of doses and of treatments with several levels."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

import causalgraph as cg
from causalgraph.estimators.estimate import conclude
from tests.simulations.studies import estimand_for, expit

ESTIMAND = estimand_for(["x", "z", "g"])


def covariates(rng, rows):
    return rng.normal(size=rows), rng.uniform(-1, 1, rows), rng.integers(0, 2, rows)


@dataclass
class Design:
    """A study whose dose and mean outcome are known functions of x, z and g."""

    dose: Callable
    mean: Callable
    at: tuple = (-1, 0, 1)
    binary: bool = False
    clusters: int = 0
    by_cluster: bool = False  # whether a cluster's rows all get one dose
    shares_x: bool = False  # and one value of x
    options: dict = field(default_factory=dict)

    def draw(self, rows, seed):
        rng = np.random.default_rng(seed)
        x, z, g = covariates(rng, rows)
        cluster = np.arange(rows) % (self.clusters or rows)
        x = x[cluster] if self.shares_x else x
        t, noise = self.dose(rng, x, z, g), rng.normal(size=rows)
        if self.clusters:
            t = 0.4 * x + 0.7 * (t - 0.4 * x + rng.normal(size=rows)[cluster])
            t = t[cluster] if self.by_cluster else t
            noise += rng.normal(size=rows)[cluster]
        mean = self.mean(t, x, z, g)
        y = 1.0 * (rng.random(rows) < mean) if self.binary else mean + noise
        return pd.DataFrame({"x": x, "z": z, "g": g, "t": t, "y": y, "cluster": cluster})

    def truth(self, rows=500_000):
        """The mean slope, the contrast of the outer doses, and the mean at each dose."""
        data = replace(self, clusters=self.clusters and rows).draw(rows, 12345)
        t, *rest = (data[name].to_numpy() for name in "txzg")
        slope = (self.mean(t + 1e-5, *rest) - self.mean(t - 1e-5, *rest)).mean() / 2e-5
        means = [self.mean(dose, *rest).mean() for dose in self.at]
        return np.array([slope, means[-1] - means[0], *means])

    def estimates(self, data):
        """Rows of value, low and high, in the order of `truth`."""
        options = self.options | ({"cluster": "cluster"} if self.clusters else {})
        low, middle, high = self.at
        curve = cg.dose_response(ESTIMAND, data, [low, high, middle], **options)
        effects = [cg.estimate(ESTIMAND, data, **options), conclude(curve.request, curve.fit)]
        return np.vstack(
            [
                [(e.value, *e.ci) for e in effects],
                curve.table.iloc[[0, 2, 1]][["value", "low", "high"]],
            ]
        )


def normal(rng, x, z, g):
    return 0.4 * x + 0.3 * z + rng.normal(size=len(x))


def unequal(rng, x, z, g):
    return 0.4 * x + (0.7 + 0.8 * g) * rng.normal(size=len(x))


PRICES = np.log([1.19, 1.49, 1.5, 1.89, 2.49, 2.99])


def prices(rng, x, z, g):
    """Log prices, most of them from a short list."""
    listed = PRICES[rng.binomial(5, expit(0.3 * x + 0.3 * g - 0.2))]
    return np.where(rng.random(len(x)) < 0.85, listed, np.log(rng.uniform(1, 3, len(x)).round(2)))


def rounded(doses, step):
    return step * np.round(doses / step)


def bent(t, x, z, g):
    return t + 0.5 * t**2 + t * g + x + 0.5 * x**2 + z


LINES = {"method": cg.DoublyRobust(propensity=cg.Linear(), outcome=cg.Linear())}
DESIGNS = {
    "straight": Design(normal, lambda t, x, z, g: 2 * t + x + z + g),
    "bent, unequal spread": Design(unequal, bent),
    "wave": Design(normal, lambda t, x, z, g: np.sin(3 * t) + x + z, at=(-0.5, 0, 1.5)),
    "skewed dose": Design(
        lambda rng, x, z, g: np.exp(0.2 * x + 0.5 * rng.normal(size=len(x))),
        lambda t, x, z, g: 2 * np.log(t) + x + z,
        at=(0.7, 1, 1.8),
    ),
    "very skewed dose": Design(
        lambda rng, x, z, g: np.exp(0.3 * x + rng.normal(size=len(x))),
        lambda t, x, z, g: 2 * np.log(t) + x + z,
        at=(0.25, 1, 4),
    ),
    "corner at the middle": Design(normal, lambda t, x, z, g: 2 * abs(t) + x + z),
    "bounded dose": Design(
        lambda rng, x, z, g: z + rng.uniform(-3, 3, len(x)), bent, at=(-1.5, 0, 1.5)
    ),
    "counts": Design(
        lambda rng, x, z, g: rng.poisson(np.exp(1.4 + 0.2 * x)),
        lambda t, x, z, g: t - 0.05 * t**2 + x,
        at=(2, 4, 6),
    ),
    "0/1 outcome": Design(normal, lambda t, x, z, g: expit(0.7 * t + 0.6 * x - 1), binary=True),
    "40 clusters": Design(normal, bent, clusters=40),
    "one dose in each of 40": Design(normal, bent, (-0.5, 0, 0.5), clusters=40, by_cluster=True),
    "list prices": Design(prices, lambda t, x, z, g: x + z**2 - 2 * t, at=tuple(PRICES[::2])),
    "wrong outcome model": Design(unequal, bent, options=LINES),
    "wrong dose model": Design(
        lambda rng, x, z, g: 2 * z**2 - 0.7 + rng.normal(size=len(x)),
        lambda t, x, z, g: t + x + 3 * z**2,
        options={"method": cg.DoublyRobust(cg.Linear(), cg.Linear(["x", "z", "z*z"]))},
    ),
    "Regression": Design(unequal, bent, options={"method": cg.Regression()}),
    "a ceiling": Design(
        unequal,
        lambda t, x, z, g: 1.5 * np.minimum(t, 0.6) + np.sin(2 * x) + g,
        at=(-0.5, 0.6, 1.2),
    ),
    "a slight corner": Design(
        normal, lambda t, x, z, g: np.maximum(t + 0.4, 0) + x * z, at=(-1, -0.4, 0.5)
    ),
    "a threshold": Design(
        normal, lambda t, x, z, g: 1.5 * expit(12 * (t - 0.3)) + x + (z > 0.5), at=(-0.5, 0.1, 0.5)
    ),
    "none for 40%": Design(
        lambda rng, x, z, g: rng.gamma(2, 1, len(x)) * (rng.random(len(x)) < expit(0.4 + 0.6 * x)),
        lambda t, x, z, g: 0.5 * t + x + x**2 / 2 + g,
        at=(0, 1, 3),
    ),
    "one dose and x in each of 25": Design(
        normal, lambda t, x, z, g: t + x + z, (-0.5, 0, 0.5), False, 25, True, shares_x=True
    ),
    "one dose in each of 100, a corner": Design(
        normal, lambda t, x, z, g: 2 * abs(t) + x, (-0.8, 0, 0.8), False, 100, True, shares_x=True
    ),
}
# Designs that no rule or constant was chosen on.
UNSEEN = {
    "heavy-tailed dose, a floor": Design(
        lambda rng, x, z, g: 0.3 * x - 0.4 * g + rng.standard_t(5, len(x)),
        lambda t, x, z, g: np.maximum(-0.5, t) * (1 + z / 2) + abs(x) + g,
        at=(-1, -0.5, 0.7),
    ),
    "a corner beside the dose": Design(
        normal, lambda t, x, z, g: 1.5 * abs(t - 0.2) + x * g + z, at=(-0.6, 0, 0.5)
    ),
    "heaped on fives": Design(
        lambda rng, x, z, g: rounded(20 + 2 * x + 6 * rng.normal(size=len(x)), 1 + 4 * g),
        lambda t, x, z, g: t / 10 + np.tanh(2 * x) + g,
        at=(15, 18, 25),
    ),
    "one dose and x in each of 60": Design(
        normal, lambda t, x, z, g: np.tanh(t) + x + g, (-0.7, 0, 0.7), False, 60, True, True
    ),
}


class Levels:
    """Three levels, whose effects differ between the rows that get each."""

    def truth(self):
        """c against a, b against a, and the three means."""
        return np.array([2.5, 1.0, 0.5, 1.5, 3.0])

    def draw(self, rows, seed):
        rng = np.random.default_rng(seed)
        x, z, g = covariates(rng, rows)
        odds = np.array([0 * x, 0.4 * x + 0.4 * z, g - 0.5 - 0.5 * x])
        t = np.argmax(odds + rng.gumbel(size=(3, rows)), axis=0)
        y = x + z + g + (t == 1) * (1 + x) + (t == 2) * (2 + g) + rng.normal(size=rows)
        return pd.DataFrame({"x": x, "z": z, "g": g, "t": np.array(list("abc"))[t], "y": y})

    def estimates(self, data):
        effects = [cg.estimate(ESTIMAND, data, treated=level, control="a") for level in "cb"]
        means = cg.dose_response(ESTIMAND, data).table
        return np.vstack([[(e.value, *e.ci) for e in effects], means[["value", "low", "high"]]])
