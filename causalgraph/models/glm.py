"""A generalised linear model: its predictions, and each row's influence through it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import combinations_with_replacement
from typing import Any

import numpy as np

from causalgraph.data.block import Block, Floats, Ints
from causalgraph.data.sample import Sample
from causalgraph.errors import MethodError
from causalgraph.models.basis import Basis
from causalgraph.models.design import Design
from causalgraph.models.families import Family, Logistic
from causalgraph.models.fitted import Fitted, Given, Response, Summary, summarise

Moments = tuple[float, Floats, Floats | None]

_ROWS_PER_FEATURE_WITHOUT_LEVERAGE = 200
_MOST_LEVERAGE = 0.8
_SEARCH_DF = 3  # that choosing a term uses, besides fitting it (Friedman 1991)


@dataclass(frozen=True, eq=False)
class Glm(Fitted):
    """A model at some coefficients: at the minimum once `fit_glms` returns it."""

    basis: Basis
    response: Response
    coef: Floats  # predictors by features
    sample_rows: int
    rows: int  # how many of them took part
    mean: Floats  # of the encoded response
    shrink: float = 0.0  # how far a class response is moved towards that mean
    corrects: bool = False  # residuals for their leverage
    loss: float = np.inf
    hessian: Floats = field(default_factory=lambda: np.empty((0, 0)))
    inverse: Floats = field(default_factory=lambda: np.empty((0, 0)))
    rank: int = 0
    is_separated: bool = False  # its minimum is at infinity, so it is no start for another fit
    refit: Any = None  # what `frozen` gives

    def predict(self, block: Block) -> Floats:
        family = self.response.family
        return block.remembered(
            self, lambda: family.predict(self.basis.design(block).times(self.coef))
        )

    def slope(self, block: Block, derivative: Floats) -> Floats:
        pulled = self.response.family.pull(self.predict(block), derivative)
        return (
            self.basis.design(block).sums(pulled.reshape(-1, len(block))).reshape(len(pulled), -1)
        )

    def influence(self, slope: Floats) -> Callable[[Block], Floats]:
        direction = (slope @ self.inverse).reshape(-1, self.basis.width)

        def of(block: Block) -> Floats:
            along = self.basis.design(block).times(direction).reshape(len(slope), -1, len(block))
            return (along * (self.residual(block) * self.inflation(block))).sum(axis=1)  # type: ignore[no-any-return]

        return of

    def leverage(self, block: Block) -> Floats:
        return self._hat(block) if self._is_corrected else super().leverage(block)

    def _hat(self, block: Block) -> Floats:
        hat = (self._reach(block) * self.curvature(block)).sum(axis=0)
        return np.minimum(hat, _MOST_LEVERAGE)  # type: ignore[no-any-return]

    def held_out(self) -> Fitted:
        """The one-step approximation to leaving each row out (Pregibon 1981)."""

        def left_out(block: Block) -> Floats:
            moved = self._reach(block) * self.residual(block) / (1 - self._hat(block))
            return self.response.family.predict(self.basis.design(block).times(self.coef) - moved)

        return Given(left_out)

    def frozen(self) -> Any:
        return self.refit

    def summary(self, sample: Sample) -> Summary:
        return summarise(self, self.response, self.basis.describe(), sample)

    def self_influence(self, block: Block, derivative: Callable[[], Floats]) -> Floats | float:
        if not self._is_corrected:
            return 0.0
        pulled = self.response.family.pull(self.predict(block), derivative())
        moved = self._reach(block) * self.residual(block) * self.inflation(block)
        return (pulled * moved).sum(axis=1)  # type: ignore[no-any-return]

    @property
    def _is_corrected(self) -> bool:
        """Whether the rows are few enough for their leverage to be corrected for."""
        return (
            self.corrects
            and self.rows * self.rarest < _ROWS_PER_FEATURE_WITHOUT_LEVERAGE * self.rank
        )

    @property
    def rarest(self) -> float:
        """The share of the rarest class; 1 if the response has no classes."""
        is_classes = isinstance(self.response.family, Logistic)
        return float(min(*self.mean, 1 - self.mean.sum())) if is_classes else 1.0

    def _reach(self, block: Block) -> Floats:
        """How far a unit residual in a row moves that row's own predictors."""
        design, width = self.basis.design(block), self.basis.width
        places = [slice(at, at + width) for at in range(0, len(self.inverse), width)]
        factor = 1 + _SEARCH_DF * self.basis.searched / max(self.rank, 1)
        return block.remembered(
            (self, "reach"),
            lambda: factor * np.array([design.quadratic(self.inverse[p, p]) for p in places]),
        )

    def residual(self, block: Block) -> Floats:
        """Each row's weighted residuals; 0 for rows that took no part."""
        return self.response.family.residual(self.predict(block), self._y(block)) * self.weight(
            block
        )

    def curvature(self, block: Block) -> Floats:
        """Each row's weight in the information about each predictor."""
        family, predicted, y = self.response.family, self.predict(block), self._y(block)
        own = [family.curvature(predicted, y, i, i) for i in range(family.predictors)]
        return np.array(own) * self.weight(block)

    def weight(self, block: Block) -> Floats:
        """Each row's weight in the fit."""
        return self.response.weight_in_fit(block)

    @cached_property
    def deviance(self) -> float:
        """Minus twice the log-likelihood, up to a constant."""
        if type(self.response.family) is Family:
            return self.rows * float(np.log(max(self.loss, 1e-300)))
        return 2 * self.loss

    def require_spare_rows(self, way_out: str) -> None:
        """Raise if the fit is exact, so that its residuals say nothing of the noise."""
        if self.rows <= self.rank:
            raise MethodError(
                f"The model of {self.response.name} has as many coefficients as its {self.rows} "
                f"rows, so it fits them exactly and no error can be measured. {way_out}"
            )

    def moments(self, block: Block, with_hessian: bool) -> Moments:
        """The block's loss, and minus its gradient, and its Hessian, at these coefficients."""
        family, design = self.response.family, self.basis.design(block)
        y, weight = self._y(block), self.response.weight(block)
        if self.response.rows is not None:
            design, y, weight = _only(np.flatnonzero(self.response.rows(block)), design, y, weight)
        eta = design.times(self.coef)
        predicted = family.predict(eta)
        loss = float(weight @ family.loss(eta, predicted, y))
        gradient = design.sums(weight * family.residual(predicted, y)).ravel()
        if not with_hessian:
            return loss, gradient, None
        hessian = np.empty((family.predictors, design.width) * 2)
        for i, j in combinations_with_replacement(range(family.predictors), 2):
            sign = 1 if i == j else -1  # two classes' chances pull against each other
            gram = design.gram(sign * weight * family.curvature(predicted, y, i, j))
            hessian[i, :, j] = hessian[j, :, i] = sign * gram
        return loss, gradient, hessian.reshape(len(gradient), -1)

    def _y(self, block: Block) -> Floats:
        y = self.response.family.encode(self.response.values(block))
        return y + self.shrink * (self.mean[:, None] - y) if self.shrink else y


def _only(rows: Ints, design: Design, y: Floats, weight: Floats) -> tuple[Design, Floats, Floats]:
    return design.take(rows), y.take(rows, axis=1), weight[rows]
