"""Generalised linear models: their predictions and influence functions, and how they are fitted.

Each step of Newton's method is one sum over the blocks of a sample.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations_with_replacement
from typing import Any

import numpy as np

from causalgraph.data.block import Block, Floats, Ints
from causalgraph.data.sample import Sample
from causalgraph.errors import MethodError
from causalgraph.models.basis import Basis, Design, whitener
from causalgraph.models.fitted import Family, Fitted, Given, Logistic, Response, Summary, summarise
from causalgraph.parallel import cached_property

Moments = tuple[float, Floats, Floats | None]

_ROWS_PER_FEATURE_WITHOUT_LEVERAGE = 200
_MOST_LEVERAGE = 0.8
_SEARCH_DF = 3  # that choosing a term uses, besides fitting it (Friedman 1991)
PSEUDO_ROWS = 0.1  # enough to keep coefficients finite; too little to hide a lack of overlap
_MOST_STEPS = 100
# On the mean squared change of the linear predictor in the last step; what is left is its square.
_TOLERANCE = 1e-10
REFIT_TOLERANCE = 1e-4


@dataclass(frozen=True, eq=False)
class Glm(Fitted):
    """A generalised linear model with its coefficients, which `fit_glms` has estimated."""

    basis: Basis
    response: Response
    coef: Floats  # predictors by features
    sample_rows: int
    rows: int  # how many of them took part
    mean: Floats  # of the encoded response
    shrink: float = 0.0  # how far a class response is moved towards that mean
    corrects: bool = False  # whether residuals get the HC2 correction for leverage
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
            return (along * (self.residual(block) * self.hc2_factor(block))).sum(axis=1)  # type: ignore[no-any-return]

        return of

    def leverage(self, block: Block) -> Floats:
        return self._hat(block) if self._is_corrected else super().leverage(block)

    def _hat(self, block: Block) -> Floats:
        hat = (self._variance_of_predictors(block) * self.curvature(block)).sum(axis=0)
        return np.minimum(hat, _MOST_LEVERAGE)  # type: ignore[no-any-return]

    def held_out(self) -> Fitted:
        """The one-step approximation to leaving each row out (Pregibon 1981)."""

        def left_out(block: Block) -> Floats:
            moved = (
                self._variance_of_predictors(block) * self.residual(block) / (1 - self._hat(block))
            )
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
        moved = self._variance_of_predictors(block) * self.residual(block) * self.hc2_factor(block)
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

    def _variance_of_predictors(self, block: Block) -> Floats:
        """x' H^-1 x: how far a unit residual in a row moves that row's own linear predictors."""
        design, width = self.basis.design(block), self.basis.width
        places = [slice(at, at + width) for at in range(0, len(self.inverse), width)]
        factor = 1 + _SEARCH_DF * self.basis.searched / max(self.rank, 1)
        return block.remembered(
            (self, "variance"),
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
        """Raise if the residuals are too few to measure the noise, even corrected for leverage."""
        if self.rows <= self.rank:
            raise MethodError(
                f"The model of {self.response.name} has as many coefficients as its {self.rows} "
                f"rows, so it fits them exactly and no error can be measured. {way_out}"
            )
        if self.corrects and self.rank > _MOST_LEVERAGE * self.rows:
            raise MethodError(
                f"The model of {self.response.name} has {self.rank} coefficients for its "
                f"{self.rows} rows, too many for its error to be measured. {way_out}"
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


class NotConverged(MethodError):
    """Newton's method found no minimum."""


def fit_glms(
    sample: Sample,
    basis: Basis,
    responses: Sequence[Response],
    starts: Sequence[Floats] | None = None,
    *,
    pseudo_rows: float = 0.0,
    corrects: bool = False,
    like: Sequence[Glm] = (),
    drafts: Sequence[Glm] = (),
    tolerance: float = _TOLERANCE,
) -> list[Glm]:
    """Fit several responses on one basis, in shared passes.

    `pseudo_rows` rows at the mean response are spread over the data of a class response. They
    keep its coefficients finite where the classes can be told apart perfectly. `like` holds fits
    on much the same rows, whose Hessians serve a check's draws in place of their own. `drafts`
    holds fits on the pilot, whose Hessians serve the first step alone.
    """
    solvers = []
    for i, (rows, weight, sums) in enumerate(sample.sum(lambda b: _totals(responses, b))):
        response = responses[i]
        if not rows:
            raise MethodError(f"No rows are left to fit the model of {response.name}.")
        coef = np.zeros((response.family.predictors, basis.width))
        coef[:, 0] = response.family.start(sums / weight)
        shrink = min(pseudo_rows / rows, 0.005) if isinstance(response.family, Logistic) else 0.0
        start = coef if starts is None else starts[i]
        glm = Glm(basis, response, start, sample.n, rows, sums / weight, shrink, corrects)
        borrowed = None
        if like and isinstance(response.family, Logistic):
            glm, borrowed = replace(glm, rank=like[i].rank), like[i].inverse * (like[i].rows / rows)
        elif drafts and isinstance(response.family, Logistic) and not basis.wide:
            borrowed = drafts[i].inverse  # the pilot's weights add up to the sample's
        least_gain = tolerance * weight * max(glm.rarest, 1e-3)
        solvers.append(_Newton(glm, least_gain, borrowed, borrows_once=bool(drafts)))
    for _ in range(_MOST_STEPS):
        if not (active := [solver for solver in solvers if solver.result is None]):
            return [solver.result for solver in solvers if solver.result]
        for solver, moments in zip(active, _moments(sample, active), strict=True):
            solver.advance(*moments)
    if isinstance(responses[0].family, Logistic) and (starts is not None or not pseudo_rows):
        # Rounding has stalled it on the way to a minimum at infinity.
        return fit_glms(sample, basis, responses, pseudo_rows=PSEUDO_ROWS, corrects=corrects)
    raise NotConverged(
        f"The model of {active[0].at.response.name} did not converge in {_MOST_STEPS} steps. "
        "Give it fewer terms, or look for extreme values in its columns."
    )


def _totals(responses: Sequence[Response], block: Block) -> tuple[tuple[int, float, Floats], ...]:
    found = []
    for response in responses:
        weight, rows = response.weight(block), len(block)
        if response.rows is not None:
            taking_part = response.rows(block)
            weight, rows = weight * taking_part, int(np.count_nonzero(taking_part))
        y = response.family.encode(response.values(block))
        found.append((rows, weight.sum(), (y * weight).sum(axis=1)))
    return tuple(found)


def _moments(sample: Sample, solvers: list[_Newton]) -> tuple[Moments, ...]:
    asked = [(solver.at, solver.borrowed is None) for solver in solvers]
    return sample.sum(lambda block: tuple(glm.moments(block, fresh) for glm, fresh in asked))


class _Newton:
    """Newton's method for one response, with each step halved until the loss falls.

    It steps by the `borrowed` inverse Hessian of a fit on similar rows, as long as that works well.
    """

    def __init__(
        self, start: Glm, tolerance: float, borrowed: Floats | None, *, borrows_once: bool = False
    ) -> None:
        self._borrows_once = borrows_once
        self.at, self.tolerance, self.borrowed = start, tolerance, borrowed
        self.result: Glm | None = None
        self._best, self._gain = start, np.inf
        self._axes: Floats | None = None

    def advance(self, loss: float, gradient: Floats, hessian: Floats | None) -> None:
        at, best = self.at, self._best
        if at.basis.ridge:  # on each class's distance from the mean of all, so none is special
            mix = 2 * (np.eye(len(at.coef)) - 1 / (len(at.coef) + 1))
            pull = (mix @ at.coef * at.basis.penalty).ravel()
            loss, gradient = loss + float(pull @ at.coef.ravel()) / 2, gradient - pull
            if hessian is not None:
                hessian = hessian + np.kron(mix, np.diag(at.basis.penalty))
        if not loss <= best.loss + 1e-12 * abs(best.loss):
            self.at, self.borrowed = replace(at, coef=(at.coef + best.coef) / 2), None
            if self._gain < min(1e4 * self.tolerance, 1e-3):  # rounding now hides what is left
                self.result = replace(best, is_separated=True)
            return
        inverse = self.borrowed if hessian is None else self._inverse(hessian)
        assert inverse is not None
        step = inverse @ gradient
        gain = float(gradient @ step)
        # A negative gain is rounding, which has swamped a curvature near 0.
        if is_slow := not -self.tolerance <= gain <= self._gain / 10:
            self.borrowed = None
        self._best, self._gain = replace(at, loss=loss, inverse=inverse), gain
        if hessian is not None and self._axes is not None:
            self._best = replace(self._best, hessian=hessian, rank=self._axes.shape[1])
        self.at = replace(
            self._best, coef=at.coef + step.reshape(at.coef.shape), loss=loss - gain / 2
        )
        if hessian is None and self._borrows_once:
            # Newton's own steps start here, and their progress is not judged by this one.
            self.borrowed, self._gain = None, np.inf
        elif type(at.response.family) is Family or gain < self.tolerance:
            # Slow progress means a minimum at infinity, where an untried step can land anywhere.
            self.result = replace(self._best, is_separated=True) if is_slow else self.at

    def _inverse(self, hessian: Floats) -> Floats:
        if (axes := self._axes) is None:
            # Redundant features are found once, before vanishing curvature can pass for them.
            count, width = self.at.coef.shape
            axes = whitener(hessian[:width, :width])
            axes = axes[:, axes.any(axis=0)]
            self._axes = axes = np.kron(np.eye(count), axes).astype(float) if count > 1 else axes
        curvature = axes.T @ hessian @ axes
        curvature.flat[:: len(curvature) + 1] += 1e-13 * curvature.max() + 1e-100
        return axes @ np.linalg.inv(curvature) @ axes.T
