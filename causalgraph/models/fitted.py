"""A response to predict, and what a fitted nuisance model offers to the estimators."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from causalgraph.data.block import Array, Block, Floats, Mask, ones
from causalgraph.data.sample import Sample
from causalgraph.models.families import Family, Logistic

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
        return self.weight(block) if self.rows is None else self.weight(block) * self.rows(block)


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
        hat = self.leverage(block)
        return (1 - hat) ** -0.5 if hat.any() else ones(len(block))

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
        return self.fit.predict(self._set(block))

    def slope(self, block: Block, derivative: Floats) -> Floats:
        return self.fit.slope(self._set(block), derivative)

    def influence(self, slope: Floats) -> Callable[[Block], Floats | float]:
        return self.fit.influence(slope)

    def leverage(self, block: Block) -> Floats:
        return self.fit.leverage(block)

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
