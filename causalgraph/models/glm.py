"""Generalised linear models: their predictions and influence functions, and how they are fitted.

Each step of Newton's method is one sum over the blocks of a sample.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import combinations_with_replacement
from typing import Any

import numpy as np

from causalgraph.data.block import Block, Floats, Largest, is_ones, ones, times
from causalgraph.data.sample import Sample
from causalgraph.errors import MethodError
from causalgraph.models.basis import Basis, assembled, whitener
from causalgraph.models.fitted import Family, Fitted, Given, Logistic, Response, Summary, summarise
from causalgraph.parallel import cached_property

Totals = tuple[int, float, Floats]  # the rows that take part, their weight, and the response's sum
Grams = tuple[tuple[Floats, ...], ...]  # the Hessian in parts, for each pair of predictors
Moments = tuple[Totals, float, Floats, Grams | None]  # with the loss and minus its gradient

_ROWS_PER_FEATURE_WITHOUT_LEVERAGE = 200
_MOST_LEVERAGE = 0.8
_SEARCH_DF = 3  # that choosing a term uses, besides fitting it (Friedman 1991)
PSEUDO_ROWS = 0.1  # enough to keep coefficients finite; too little to hide a lack of overlap
_MOST_STEPS = 100
# On the mean squared change of the linear predictor in the last step; what is left is its square.
_TOLERANCE = 1e-10
REFIT_TOLERANCE = 1e-4
# From a fit on the pilot, steps end when those that are left would add up to under so many standard
# errors. A flexible model is only an approximation, and one step serves it (Le Cam 1956).
_ERRORS_LEFT, _FLEXIBLE_ERRORS_LEFT = 5e-4, 0.7
# Nor may the last step move any row's linear predictor further than this. The Hessian, and so the
# standard error, dates from before it, and the loss is nearly quadratic within the larger one.
_LAST_MOVE, _FLEXIBLE_LAST_MOVE = 0.005, 0.5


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
    rank: int = 0
    loss: float = np.inf
    hessian: Floats = field(default_factory=lambda: np.empty((0, 0)))
    inverse: Floats = field(default_factory=lambda: np.empty((0, 0)))
    is_separated: bool = False  # its minimum is at infinity, so it is no start for another fit
    refit: Any = None  # what `frozen` gives

    def predict(self, block: Block) -> Floats:
        family = self.response.family
        return block.remembered(
            self, lambda: family.predict(self.basis.design(block).times(self.coef))
        )

    def slope(self, block: Block, derivative: Floats) -> Floats:
        pulled = self.response.family.pull(self.predict(block), derivative)
        sums = self.basis.design(block).sums(pulled.reshape(-1, len(block)))
        return sums.reshape(len(pulled), -1)

    def predict_changed(self, block: Block, column: str, changed: Block) -> Floats:
        if column not in block.columns:
            return self.predict(changed)
        part, places = self.basis.reading(column)

        def of_the_rest() -> Floats:
            coef = self.coef.copy()
            coef[:, places] = 0
            return self.basis.design(block).times(coef)

        def predicted() -> Floats:
            eta = part.design(changed).times(self.coef[:, places])
            return self.response.family.predict(eta + block.remembered((self, part), of_the_rest))

        return changed.remembered(self, predicted)

    def slope_changed(
        self, block: Block, column: str, changed: Block, derivative: Floats
    ) -> Floats:
        part, places = self.basis.reading(column)
        predicted = self.predict_changed(block, column, changed)
        pulled = self.response.family.pull(predicted, derivative).reshape(-1, len(block))
        sums = self.basis.design(block).sums(pulled)
        sums[:, places] = part.design(changed).sums(pulled)
        return sums.reshape(len(derivative), -1)

    def influence(self, slope: Floats) -> Callable[[Block], Floats]:
        direction = (slope @ self.inverse).reshape(-1, self.basis.width)

        def of(block: Block) -> Floats:
            along = self.basis.design(block).times(direction).reshape(len(slope), -1, len(block))
            along *= times(self.residual(block), self.hc2_factor(block))
            return reduce(np.add, along.swapaxes(0, 1))

        return of

    def leverage(self, block: Block) -> Floats:
        return self._hat(block) if self._is_corrected else super().leverage(block)

    def hc2_factor(self, block: Block) -> Floats:
        return (1 - self._hat(block)) ** -0.5 if self._is_corrected else ones(len(block))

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

    @cached_property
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
        residual = self.response.family.residual(self.predict(block), self._y(block))
        return times(residual, self.weight(block))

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
        """The block's sums for a step of Newton's method from these coefficients."""
        family, design = self.response.family, self.basis.design(block)
        y, weight = family.encode(self.response.values(block)), self.response.weight(block)
        if self.response.rows and not (takes_part := self.response.rows(block)).all():
            rows = np.flatnonzero(takes_part)
            design, y = design.take(rows), y.take(rows, axis=1)
            weight = ones(len(rows)) if is_ones(weight) else weight[rows]
        totals, y = _totals(y, weight), self._shrunk(y)
        eta = design.times(self.coef)
        predicted = family.predict(eta)
        loss = float(np.dot(weight, family.loss(eta, predicted, y)))
        gradient = design.sums(times(family.residual(predicted, y), weight)).ravel()
        if not with_hessian:
            return totals, loss, gradient, None
        pairs = combinations_with_replacement(range(family.predictors), 2)
        curvatures = (times(family.curvature(predicted, y, i, j), weight) for i, j in pairs)
        return totals, loss, gradient, tuple(map(design.gram_parts, curvatures))

    def _y(self, block: Block) -> Floats:
        return self._shrunk(self.response.family.encode(self.response.values(block)))

    def _shrunk(self, y: Floats) -> Floats:
        return y * (1 - self.shrink) + self.shrink * self.mean[:, None] if self.shrink else y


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
    tolerance: float = _TOLERANCE,
) -> list[Glm]:
    """Fit several responses on one basis, in shared passes.

    `pseudo_rows` rows at the mean response are spread over the data of a class response. They
    keep its coefficients finite where the classes can be told apart perfectly. `like` holds fits
    on much the same rows, whose Hessians serve a check's draws in place of their own.
    """
    solvers = []
    for i, (rows, weight, sums) in enumerate(_all_totals(sample, responses)):
        response = responses[i]
        if not rows:
            raise MethodError(f"No rows are left to fit the model of {response.name}.")
        if starts is None:
            start = np.zeros((response.family.predictors, basis.width))
            start[:, 0] = response.family.start(sums / weight)
        else:
            start = starts[i]
        is_classes = isinstance(response.family, Logistic)
        shrink = min(pseudo_rows / rows, 0.005) if is_classes else 0.0
        rank, borrowed = 0, None
        if like and is_classes:
            rank, borrowed = like[i].rank, like[i].inverse * (like[i].rows / rows)
        glm = Glm(basis, response, start, sample.n, rows, sums / weight, shrink, corrects, rank)
        solvers.append(_Newton(glm, tolerance, borrowed))
    if fits := _solved(sample, solvers):
        return fits
    if isinstance(responses[0].family, Logistic) and (starts is not None or not pseudo_rows):
        # Rounding has stalled it on the way to a minimum at infinity.
        return fit_glms(sample, basis, responses, pseudo_rows=PSEUDO_ROWS, corrects=corrects)
    stalled = next(solver.at.response.name for solver in solvers if not solver.result)
    raise NotConverged(
        f"The model of {stalled} did not converge in {_MOST_STEPS} steps. "
        "Give it fewer terms, or look for extreme values in its columns."
    )


def finish_glms(sample: Sample, drafts: Sequence[Glm]) -> list[Glm]:
    """Carry fits on the sample's pilot over to all rows, in one or two passes that they share."""
    solvers = []
    for draft in drafts:
        scale = sample.n / draft.sample_rows
        # Only a flexible model keeps its pseudo-rows. Any other is by maximum likelihood.
        start = replace(
            draft,
            sample_rows=sample.n,
            rows=round(draft.rows * scale),
            shrink=draft.shrink / scale if draft.corrects else 0.0,
            loss=np.inf,
            is_separated=False,
        )
        # The pilot's weights add up to the sample's, so its Hessian makes a first step cheap.
        is_twice = isinstance(draft.response.family, Logistic) and not draft.corrects
        borrowed = draft.inverse if is_twice and not draft.basis.wide else None
        solvers.append(_Newton(start, _TOLERANCE, borrowed, sample.pilot))
    return _solved(sample, solvers) or [
        fit_glms(sample, d.basis, [d.response], pseudo_rows=PSEUDO_ROWS, corrects=d.corrects)[0]
        for d in drafts
    ]


def _solved(sample: Sample, solvers: list[_Newton]) -> list[Glm]:
    """Each solver's result; none unless all converge."""
    for _ in range(_MOST_STEPS):
        if not (active := [solver for solver in solvers if solver.result is None]):
            return [solver.result for solver in solvers if solver.result]
        for solver, moments in zip(active, _moments(sample, active), strict=True):
            solver.advance(*moments)
    return []


def _all_totals(sample: Sample, responses: Sequence[Response]) -> Sequence[Totals]:
    def of(response: Response, block: Block) -> Totals:
        y, weight = response.family.encode(response.values(block)), response.weight_in_fit(block)
        rows = len(block) if response.rows is None else np.count_nonzero(response.rows(block))
        return int(rows), *_totals(y, weight)[1:]

    return sample.sum(lambda block: tuple(of(response, block) for response in responses))


def _totals(y: Floats, weight: Floats) -> Totals:
    return len(weight), len(weight) if is_ones(weight) else weight.sum(), np.dot(y, weight)


def _moments(sample: Sample, solvers: list[_Newton]) -> tuple[Moments, ...]:
    asked = [(solver.at, solver.borrowed is None) for solver in solvers]
    return sample.sum(lambda block: tuple(glm.moments(block, fresh) for glm, fresh in asked))


class _Newton:
    """Newton's method for one response, with each step shortened until the loss falls.

    It steps by the `borrowed` inverse Hessian of a fit on similar rows, as long as that works well.
    If it starts from a fit on the `pilot`, it borrows for one step at most, and stops sooner.
    """

    def __init__(
        self, start: Glm, tolerance: float, borrowed: Floats | None, pilot: Sample | None = None
    ) -> None:
        self.at, self.tolerance, self.borrowed = start, tolerance, borrowed
        self.result: Glm | None = None
        self._best, self._gain = start, np.inf
        self._inverter: _Inverter | None = None
        self._pilot, self._first_rank = pilot, start.rank

    def advance(self, totals: Totals, loss: float, gradient: Floats, grams: Grams | None) -> None:
        hessian = None if grams is None else _hessian(grams, self.at.basis, len(self.at.coef))
        at, best, (rows, weight, sums) = self.at, self._best, totals
        information = weight * max(at.rarest, 1e-3)
        least_gain = self.tolerance * information
        if at.basis.ridge:  # on each class's distance from the mean of all, so none is special
            mix = 2 * (np.eye(len(at.coef)) - 1 / (len(at.coef) + 1))
            pull = (mix @ at.coef * at.basis.penalty).ravel()
            loss, gradient = loss + float(pull @ at.coef.ravel()) / 2, gradient - pull
            if hessian is not None:
                own = np.einsum("iaja->ija", hessian.reshape(*at.coef.shape * 2))  # a view
                own += mix[..., None] * at.basis.penalty
        if not loss <= best.loss + 1e-12 * abs(best.loss):
            # Where classes all but part, a step can be a million times too long for halving.
            kept = 0.1 if loss - best.loss > 10 * abs(best.loss) else 0.5
            self.at = replace(at, coef=best.coef + kept * (at.coef - best.coef))
            self.borrowed = None
            if self._gain < min(1e4 * least_gain, 1e-3):  # rounding now hides what is left
                self.result = replace(best, is_separated=True)
            return
        found: dict[str, Any] = {"loss": loss, "inverse": self.borrowed}
        if hessian is not None:
            # Redundant features are found once, before vanishing curvature can pass for them.
            self._inverter = invert = self._inverter or _Inverter(hessian, at.basis)
            found |= {"hessian": hessian, "inverse": invert(hessian), "rank": invert.rank}
        step = found["inverse"] @ gradient
        gain = float(gradient @ step)
        # A negative gain is rounding, which has swamped a curvature near 0.
        if is_slow := not -least_gain <= gain <= self._gain / 10:
            self.borrowed = None
        step, self._gain = step.reshape(at.coef.shape), gain
        stepped: dict[str, Any] = found | {"coef": at.coef + step, "loss": loss - gain / 2}
        if hessian is None and self._pilot:
            # Newton's own steps start here, and their progress is not judged by this one.
            self.borrowed, self._gain = None, np.inf
        elif is_slow and gain < least_gain:
            # Slow progress means a minimum at infinity, where an untried step can land anywhere.
            self.result = replace(at, **found, is_separated=True)
        elif (
            type(at.response.family) is Family
            or gain < least_gain
            or self._is_last(step, (gain / 2) ** 2 / information)
        ):
            self.result = replace(at, **stepped, rows=rows, mean=sums / weight)
        if self.result is None:
            self._best, self.at = replace(at, **found), replace(at, **stepped)

    def _is_last(self, step: Floats, gain_left: float) -> bool:
        """Whether a step is so short that its square, which is left, does not matter.

        The pilot must show every feature, for a rare one can take a long step at little gain.
        """
        enough = _FLEXIBLE_ERRORS_LEFT if self.at.corrects else _ERRORS_LEFT
        if not (self._pilot and self._inverter) or gain_left > enough**2:
            return False
        if self._first_rank < self._inverter.rank:
            return False
        design = self.at.basis.design
        moved = self._pilot.sum(lambda block: Largest(abs(design(block).times(step)).max()))
        return bool(moved.value < (_FLEXIBLE_LAST_MOVE if self.at.corrects else _LAST_MOVE))


def _hessian(grams: Grams, basis: Basis, count: int) -> Floats:
    if count == 1:
        return assembled(grams[0], basis.places)
    hessian = np.empty((count, basis.width) * 2)
    for (i, j), parts in zip(combinations_with_replacement(range(count), 2), grams, strict=True):
        hessian[i, :, j] = hessian[j, :, i] = assembled(parts, basis.places) * (1 if i == j else -1)
    return hessian.reshape(count * basis.width, -1)


class _Inverter:
    """The pseudo-inverse of Hessians with the same redundant features as a first one.

    No row is in two levels of a category. So the widest one is eliminated level by level, and the
    work grows with the square of its size rather than the cube.
    """

    def __init__(self, first: Floats, basis: Basis) -> None:
        gram, self._count = first[: basis.width, : basis.width], len(first) // basis.width
        widest = max(basis.places, key=lambda place: place.stop - place.start, default=slice(0))
        self._levels = np.arange(basis.width)[widest][np.diag(gram)[widest] > 0]
        if len(self._levels) > 1:
            axes = self._eliminate(gram)
        else:
            axes, self._levels = whitener(gram), self._levels[:0]
            axes = axes[:, axes.any(axis=0)]
        self._axes = self._for_each_predictor(axes)
        self.rank = self._count * (axes.shape[1] + len(self._levels))

    def _for_each_predictor(self, matrix: Floats) -> Floats:
        return matrix if self._count == 1 else np.kron(np.eye(self._count), matrix).astype(float)

    def _eliminate(self, gram: Floats) -> Floats:
        """The axes of the other features, less any that the levels make redundant."""
        levels, squares = self._levels, np.diag(gram)
        variance = squares - gram[0] ** 2 / gram[0, 0]
        variance *= variance > 1e-12 * squares
        others = np.setdiff1d(np.flatnonzero(variance), levels)
        axes = np.zeros((len(gram), 1 + len(others)))
        axes[[0, *others], range(axes.shape[1])] = np.append(gram[0, 0], variance[others]) ** -0.5
        within = axes.copy()
        within[levels] = -(gram @ axes)[levels] / squares[levels, None]
        values, vectors = np.linalg.eigh(within.T @ gram @ within)
        kept = values > 1e-11
        # Of all equally good coefficients, these give the least in standard units, as `whitener`.
        idle = within @ vectors[:, ~kept]
        shares = np.linalg.pinv(idle.T * variance @ idle, hermitian=True) @ (idle.T * variance)
        self._idle, self._shares = map(self._for_each_predictor, (idle, shares))
        self._floor = 1e-13 * squares[levels, None, None] * np.eye(self._count)
        return axes @ (vectors[:, kept] / np.sqrt(values[kept]))  # type: ignore[no-any-return]

    def __call__(self, hessian: Floats) -> Floats:
        if not len(levels := self._levels):
            return _inverse_along(self._axes, hessian)
        shape, own = (self._count, len(hessian) // self._count) * 2, np.s_[:, levels, :, levels]
        inverse = np.zeros(hessian.shape)
        inverse.reshape(shape)[own] = np.linalg.inv(hessian.reshape(shape)[own] + self._floor)
        inverse += _inverse_along(self._axes - inverse @ (hessian @ self._axes), hessian)
        inverse -= self._idle @ (self._shares @ inverse)
        inverse -= inverse @ self._shares.T @ self._idle.T
        return inverse


def _inverse_along(axes: Floats, hessian: Floats) -> Floats:
    curvature = axes.T @ hessian @ axes
    curvature.flat[:: len(curvature) + 1] += 1e-13 * curvature.max(initial=0) + 1e-100
    return axes @ np.linalg.inv(curvature) @ axes.T
