"""A response to predict, its family, and what a fitted nuisance model offers to the estimators.

Arrays have data rows along their last axis, and one row for each predictor or prediction.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from causalgraph.data.block import Array, Block, Floats, Mask, ones, times
from causalgraph.data.sample import Sample

_LARGEST_EXPONENT = 300.0


@dataclass(frozen=True)
class Family:
    """Least squares; the other families override it."""

    predictors: int = 1

    def encode(self, values: Array) -> Floats:
        """The response, with one row for each predictor."""
        return np.atleast_2d(np.asarray(values, float))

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
        """The size of the loss's second derivative by predictors i and j: negative unless i = j."""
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
        odds_against = -eta
        if odds_against.max(initial=0) > _LARGEST_EXPONENT:
            odds_against.clip(max=_LARGEST_EXPONENT, out=odds_against)
        np.exp(odds_against, out=odds_against)
        return 1 / (1 + odds_against)

    def link(self, predicted: Floats) -> Floats:
        # The floor keeps a learner's chances of exactly 0 and 1 finite.
        return np.log((predicted + 1e-3) / (1 - predicted.sum(axis=0) + 1e-3))  # type: ignore[no-any-return]

    def loss(self, eta: Floats, predicted: Floats, y: Floats) -> Floats:
        log_chance = np.log(predicted[0])
        if eta.min(initial=0) < -_LARGEST_EXPONENT:
            log_chance += np.minimum(eta[0] + _LARGEST_EXPONENT, 0)
        return (1 - y[0]) * eta[0] - log_chance  # type: ignore[no-any-return]

    def curvature(self, predicted: Floats, y: Floats, i: int, j: int) -> Floats:
        # The floor keeps every feature in sight where the classes are told apart perfectly.
        chance: Floats = predicted[i]
        return chance * (1 - chance) + 1e-15 if i == j else chance * predicted[j]

    def pull(self, predicted: Floats, derivative: Floats) -> Floats:
        return derivative * (predicted * (1 - predicted))


@dataclass(frozen=True)
class Multinomial(Logistic):
    """The chances of the codes 1 to `predictors`; code 0 has the rest."""

    def encode(self, values: Array) -> Floats:
        return (values == np.arange(1, self.predictors + 1)[:, None]).astype(float)  # type: ignore[no-any-return]

    def predict(self, eta: Floats) -> Floats:
        return np.exp(eta - _log_total(eta))

    def loss(self, eta: Floats, predicted: Floats, y: Floats) -> Floats:
        return _log_total(eta) - (y * eta).sum(axis=0)  # type: ignore[no-any-return]

    def pull(self, predicted: Floats, derivative: Floats) -> Floats:
        return predicted * (derivative - (derivative * predicted).sum(axis=-2, keepdims=True))  # type: ignore[no-any-return]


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


Rows = Callable[[Block], Mask]


@dataclass(frozen=True, eq=False)
class Response:
    """Something to predict from the covariates."""

    name: str  # as messages call it
    family: Family
    values: Callable[[Block], Array]
    rows: Rows | None = None  # those that take part; all by default
    weight: Callable[[Block], Floats] = lambda block: block.w

    def weight_in_fit(self, block: Block) -> Floats:
        """Each row's weight, which is 0 for a row that takes no part."""
        weight = self.weight(block)
        return weight if self.rows is None else times(self.rows(block).astype(float), weight)


class Summary(NamedTuple):
    """A fitted model as `effect.models` shows it: a row of that table."""

    response: str
    terms: str
    metric: str = ""  # "RMSE" for a number, "log loss" for classes
    error: float = np.nan  # on held-out rows
    baseline: float = np.nan  # the error of predicting the mean for every row


class Fitted:
    """A fitted nuisance model. Unless a subclass says otherwise, its predictions count as known."""

    def predict(self, block: Block) -> Floats:
        """One row of predictions for each of the family's predictors."""
        raise NotImplementedError

    def slope(self, block: Block, derivative: Floats) -> Floats:
        """The gradient of some estimates in the coefficients, summed over the block's rows.

        `derivative[estimate, predictor, row]` is their gradient in the predictions.
        """
        return np.zeros((len(derivative), 0))

    def predict_changed(self, block: Block, column: str, changed: Block) -> Floats:
        """`predict` for a block with one column `changed`, which may reuse work on the block."""
        return self.predict(changed)

    def slope_changed(
        self, block: Block, column: str, changed: Block, derivative: Floats
    ) -> Floats:
        """`slope`, in the same way."""
        return self.slope(changed, derivative)

    def influence(self, slope: Floats) -> Callable[[Block], Floats | float]:
        """The first-stage term of the influence function of estimates with this total `slope`."""
        return lambda block: 0.0

    def leverage(self, block: Block) -> Floats:
        """Each row's hat value, capped at 0.8.

        It is 0 where no correction is due: for cross-fitted predictions, for a model whose terms
        the user gave, and where the rows far outnumber the coefficients.
        """
        return np.zeros(len(block))

    def hc2_factor(self, block: Block) -> Floats:
        """The HC2 factor of each residual."""
        return ones(len(block))

    def held_out(self) -> Fitted:
        """The fit whose prediction for each of the sample's own rows does not use that row."""
        return self

    def frozen(self) -> Any:
        """The model that a refit on similar rows uses: it keeps whatever this fit chose.

        It serves every response that was fitted together with this one. It is None for
        predictions that no model made.
        """
        return None

    def summary(self, sample: Sample) -> Summary:
        """The model's terms in words, and its error on held-out rows of the sample."""
        return Summary("", "given")

    def self_influence(self, block: Block, derivative: Callable[[], Floats]) -> Floats | float:
        """The part of `influence` that comes from a row's pull on its own prediction.

        Leaving the row out would take that prediction away too. It is 0 unless the model corrects
        for leverage.
        """
        return 0.0


@dataclass(frozen=True, eq=False)
class Given(Fitted):
    """Predictions without coefficients, such as known scores."""

    values: Callable[[Block], Floats]
    column: str | None = None  # of known scores, if that is where the values come from

    def predict(self, block: Block) -> Floats:
        return np.atleast_2d(self.values(block))

    def frozen(self) -> Any:
        return self.column

    def summary(self, sample: Sample) -> Summary:
        return Summary("the treatment", f"the column {self.column}" if self.column else "given")


@dataclass(frozen=True, eq=False)
class HeldAt(Fitted):
    """A fit's counterfactual predictions, with one column set to the same value in every row."""

    fit: Fitted
    column: str
    value: float

    def predict(self, block: Block) -> Floats:
        return self.fit.predict_changed(block, self.column, self._set(block))

    def slope(self, block: Block, derivative: Floats) -> Floats:
        return self.fit.slope_changed(block, self.column, self._set(block), derivative)

    def influence(self, slope: Floats) -> Callable[[Block], Floats | float]:
        return self.fit.influence(slope)

    def leverage(self, block: Block) -> Floats:
        return self.fit.leverage(block)

    def hc2_factor(self, block: Block) -> Floats:
        return self.fit.hc2_factor(block)

    def held_out(self) -> Fitted:
        return replace(self, fit=self.fit.held_out())

    def frozen(self) -> Any:
        return self.fit.frozen()

    def summary(self, sample: Sample) -> Summary:
        return self.fit.summary(sample)

    def _set(self, block: Block) -> Block:
        values = np.full(len(block), self.value)
        return block.remembered(self, lambda: block.with_column(self.column, values))


def summarise(fit: Fitted, response: Response, terms: str, sample: Sample) -> Summary:
    """The summary of a fit, with its held-out error on the sample's pilot."""
    held_out, family = fit.held_out(), response.family
    rows = sample.pilot.gather(
        lambda block: np.vstack(
            [
                response.weight_in_fit(block),
                family.encode(response.values(block)),
                held_out.predict(block),
            ]
        )
    )
    weight, (y, predicted) = rows[0], np.split(rows[1:], 2)

    def error(predicted: Floats) -> float:
        if not isinstance(family, Logistic):
            return float(np.average((y - predicted)[0] ** 2, weights=weight) ** 0.5)
        own = (y * predicted).sum(axis=0) + (1 - y.sum(axis=0)) * (1 - predicted.sum(axis=0))
        return float(np.average(-np.log(np.maximum(own, 1e-15)), weights=weight))

    metric = "log loss" if isinstance(family, Logistic) else "RMSE"
    mean = np.average(y, axis=1, weights=weight, keepdims=True)
    return Summary(response.name, terms, metric, error(predicted), error(mean))
