"""The families of generalised linear models: each has an inverse link and a loss.

Arrays have data rows along their last axis, and one row for each predictor or prediction.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from causalgraph.data.block import Array, Floats, ones

_LARGEST_EXPONENT = 300.0


@dataclass(frozen=True)
class Family:
    """Least squares; the other families override it."""

    predictors: int = 1

    def encode(self, values: Array) -> Floats:
        """The response, with one row for each predictor."""
        return np.atleast_2d(values)

    def start(self, mean: Floats) -> Floats:
        """Intercepts to start from, given the mean of the encoded response."""
        return mean

    def predict(self, eta: Floats) -> Floats:
        """The predictions."""
        return eta

    def link(self, predicted: Floats) -> Floats:
        """The linear predictors that give these predictions."""
        return predicted

    def loss(self, eta: Floats, predicted: Floats, y: Floats) -> Floats:
        """Each row's part of what is minimised."""
        return (y[0] - eta[0]) ** 2 / 2  # type: ignore[no-any-return]

    def residual(self, predicted: Floats, y: Floats) -> Floats:
        """Minus the derivative of the loss by each predictor."""
        return y - predicted

    def curvature(self, predicted: Floats, y: Floats, i: int, j: int) -> Floats:
        """The second derivative of the loss by predictors i and j."""
        return ones(predicted.shape[1])

    def pull(self, predicted: Floats, derivative: Floats) -> Floats:
        """The chain rule, from derivatives by the predictions to ones by the linear predictors."""
        return derivative


@dataclass(frozen=True)
class Logistic(Family):
    """The chance that a 0/1 response is 1."""

    def start(self, mean: Floats) -> Floats:
        return np.log(np.maximum(mean, 1e-15) / max(1 - mean.sum(), 1e-15))

    def predict(self, eta: Floats) -> Floats:
        return 1 / (1 + np.exp(np.minimum(-eta, _LARGEST_EXPONENT)))  # type: ignore[no-any-return]

    def link(self, predicted: Floats) -> Floats:
        # The floor keeps a learner's chances of exactly 0 and 1 finite.
        return np.log((predicted + 1e-3) / (1 - predicted.sum(axis=0) + 1e-3))  # type: ignore[no-any-return]

    def loss(self, eta: Floats, predicted: Floats, y: Floats) -> Floats:
        log_chance = np.log(predicted[0]) + np.minimum(eta[0] + _LARGEST_EXPONENT, 0)
        return (1 - y[0]) * eta[0] - log_chance  # type: ignore[no-any-return]

    def curvature(self, predicted: Floats, y: Floats, i: int, j: int) -> Floats:
        # The floor keeps every feature in sight where the classes are told apart perfectly.
        return predicted[i] * ((i == j) - predicted[j]) + 1e-15 * (i == j)  # type: ignore[no-any-return]

    def pull(self, predicted: Floats, derivative: Floats) -> Floats:
        return predicted * (derivative - (derivative * predicted).sum(axis=-2, keepdims=True))  # type: ignore[no-any-return]


@dataclass(frozen=True)
class Multinomial(Logistic):
    """The chances of the codes 1 to `predictors`; code 0 has the rest."""

    def encode(self, values: Array) -> Floats:
        return (values == np.arange(1, self.predictors + 1)[:, None]).astype(float)  # type: ignore[no-any-return]

    def predict(self, eta: Floats) -> Floats:
        return np.exp(eta - _log_total(eta))

    def loss(self, eta: Floats, predicted: Floats, y: Floats) -> Floats:
        return _log_total(eta) - (y * eta).sum(axis=0)  # type: ignore[no-any-return]


@dataclass(frozen=True)
class Tilt(Family):
    """Weights exp(predictor) that give one group of rows the feature totals of another.

    The response has two rows: each data row's weight in the group to match, and in the group
    that is reweighted.
    """

    def start(self, mean: Floats) -> Floats:
        return np.log(mean[:1] / mean[1])  # type: ignore[no-any-return]

    def predict(self, eta: Floats) -> Floats:
        return np.exp(np.minimum(eta, _LARGEST_EXPONENT))

    def loss(self, eta: Floats, predicted: Floats, y: Floats) -> Floats:
        return y[1] * predicted[0] - y[0] * eta[0]  # type: ignore[no-any-return]

    def residual(self, predicted: Floats, y: Floats) -> Floats:
        return y[:1] - y[1] * predicted  # type: ignore[no-any-return]

    def curvature(self, predicted: Floats, y: Floats, i: int, j: int) -> Floats:
        return y[1] * predicted[0]  # type: ignore[no-any-return]

    def pull(self, predicted: Floats, derivative: Floats) -> Floats:
        return predicted * derivative


def classes(count: int) -> Logistic:
    """The family for a response with this many classes."""
    return Logistic() if count == 2 else Multinomial(count - 1)


def _log_total(eta: Floats) -> Floats:
    top = eta.max(axis=0, initial=0)
    return top + np.log(np.exp(-top) + np.exp(eta - top).sum(axis=0))  # type: ignore[no-any-return]
