"""Fitting generalised linear models by Newton's method: each step is one sum over blocks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from causalgraph.data.block import Block, Floats
from causalgraph.data.sample import Sample
from causalgraph.errors import MethodError
from causalgraph.models.basis import Basis
from causalgraph.models.design import whitener
from causalgraph.models.families import Family, Logistic
from causalgraph.models.fitted import Response
from causalgraph.models.glm import Glm, Moments

PSEUDO_ROWS = 0.1  # enough to keep coefficients finite; too little to hide a lack of overlap
_MOST_STEPS = 100
# On the mean squared change of the linear predictor in the last step; what is left is its square.
_TOLERANCE = 1e-10
REFIT_TOLERANCE = 1e-4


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
    searches = []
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
        searches.append(_Search(glm, tolerance * weight * max(glm.rarest, 1e-3), borrowed))
    for _ in range(_MOST_STEPS):
        if not (active := [search for search in searches if search.result is None]):
            return [search.result for search in searches if search.result]
        for search, moments in zip(active, _moments(sample, active), strict=True):
            search.advance(*moments)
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


def _moments(sample: Sample, searches: list[_Search]) -> tuple[Moments, ...]:
    asked = [(search.at, search.borrowed is None) for search in searches]
    return sample.sum(lambda block: tuple(glm.moments(block, fresh) for glm, fresh in asked))


class _Search:
    """One model's way down: Newton's steps, each halved until the loss falls.

    It steps by the `borrowed` inverse Hessian of a fit on like rows, as long as that works well.
    """

    def __init__(self, start: Glm, tolerance: float, borrowed: Floats | None) -> None:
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
        if type(at.response.family) is Family or gain < self.tolerance:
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
