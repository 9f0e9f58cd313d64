"""Each row's influence on the matched means, for the standard error."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from causalgraph.data.block import Array, Block, Floats, Ints, Mask
from causalgraph.data.sample import Sample
from causalgraph.data.sums import Keyed
from causalgraph.errors import MethodError
from causalgraph.estimators.matching.comparison import Side
from causalgraph.estimators.matching.matches import Matches
from causalgraph.estimators.matching.space import Pool, Space
from causalgraph.inference.stacking import Parts
from causalgraph.models import Spline
from causalgraph.models.families import Family
from causalgraph.models.fitted import Fitted, Response
from causalgraph.models.fitting import fit_models

_NEIGHBOURS = 2
_CLEAR = 4  # standard errors
_ENOUGH_FOR_A_CURVE = 2000  # matched rows; with fewer, the arm's unmatched ones are used too


class Lookup:
    """Finds a block's rows in arrays that are about a whole sample."""

    def __init__(self, whole: Block) -> None:
        self._rows = whole.row

    def __call__(self, values: Array, block: Block) -> Array:
        return values.take(self._positions[block.row], axis=-1)

    @cached_property
    def _positions(self) -> Ints:
        positions = np.zeros(self._rows.max() + 1, int)
        positions[self._rows] = np.arange(len(self._rows))
        return positions


def by_neighbours(sides: Sequence[Side], space: Space) -> Parts:
    """Influences whose squares add up to the variance of Abadie and Imbens (2006).

    That is the spread of the matched differences, plus what the reuse of donors adds to it.
    """
    target = sides[0].target
    spread, reuse = np.zeros((2, 2, len(target)))
    for arm, side in enumerate(sides):
        outcome = side.block.y
        if (matches := side.matches) is not None:
            rest = outcome - side.trend
            outcome = np.where(side.own > 0, outcome, side.trend + matches.average(rest))
            excess = side.weights**2 - side.own**2 - matches.passed_on(2)
            if len(reused := np.flatnonzero(excess > 1e-9 * side.weights**2)):
                reuse[arm, reused] = np.sqrt(excess[reused]) * _noise(rest, reused, matches, space)
        spread[arm] = target * (outcome - side.mean)
    count = np.count_nonzero(target)
    spread *= np.sqrt(count / (count - 1))
    if all(side.matches for side in sides):
        # A row may be both seeker and donor. Turned at right angles, its parts add as squares.
        axes, turns = np.linalg.qr(np.vstack([spread, reuse]).T)
        reuse = axes.T[2:] * np.copysign(np.linalg.norm(reuse, axis=1), np.diag(turns)[2:])[:, None]
    return Parts((spread + reuse) / target.sum(), np.zeros_like(spread))


def _noise(values: Floats, rows: Ints, matches: Matches, space: Space) -> Floats:
    """The standard deviation over each row and its nearest in its arm, signed as the row lies."""
    free = replace(space, gates=(), caliper=np.inf)
    arm = Pool.of(free, matches.donors.rows)
    near = Matches.nearest(Pool.of(free, rows), arm, 1 + _NEIGHBOURS, np.ones(len(values)))
    values = values - values[arm.rows].mean()
    mean, square, size = (
        v[rows] for v in (near.average(values), near.average(values**2), near.sizes)
    )
    variance = np.maximum(square - mean**2, 0) * size / np.maximum(size - 1, 1)
    # A row alone in its exact group is taken to be as noisy as the others.
    variance[size < 2] = variance[size > 1].mean() if size.max() > 1 else values[arm.rows].var()
    return np.sqrt(variance) * np.where(values[rows] - mean < -1e-9 * np.sqrt(square), -1, 1)


class Curve(NamedTuple):
    """A spline regression on what the bias correction leaves of an arm's outcomes."""

    fit: Fitted
    used: Sample  # the rows that it was fitted on
    rows: Mask  # which those are
    bend: Floats  # its prediction for every row
    residual: Floats  # corrected for its leverage

    @staticmethod
    def of(side: Side, arm: int, sample: Sample, lookup: Lookup) -> Curve:
        """The curve on the covariates of `sample`."""
        rest, rows = side.block.y - side.trend, side.weights > 0
        if np.count_nonzero(rows) < _ENOUGH_FOR_A_CURVE:
            rows = (side.block.t == arm) & (side.block.r > 0)
        response = Response("the outcome", Family(), partial(lookup, rest))
        used = sample.with_rows(sample.whole("Matching").take(rows))
        (fit,) = fit_models(Spline(), used, [response], "outcome")
        bend = sample.gather(fit.predict)[0]
        residual = np.zeros(len(rest))
        residual[rows] = (rest - bend)[rows] * (1 - used.gather(fit.leverage)) ** -0.5
        return Curve(fit, used, rows, bend, residual)


def by_curves(sides: Sequence[Side], curves: Mapping[int, Curve]) -> Parts:
    """Each row's own influence, as clusters and a fitted score need it (Otsu and Rai 2017)."""
    target = sides[0].target / sides[0].target.sum()
    residual, covariate = np.zeros((2, 2, len(target)))
    for arm, side in enumerate(sides):
        if (curve := curves.get(arm)) is None:
            residual[arm] = target * (side.block.y - side.mean)
            continue
        weights = side.implied / side.target.sum()
        noise, expected = curve.residual / np.sqrt(side.shrinking), side.trend + curve.bend
        residual[arm] = weights * (noise - weights @ noise)
        covariate[arm] = target * (expected - target @ expected)
    return Parts(residual, covariate)


def remaining_bias(
    side: Side, curve: Curve, sample: Sample, lookup: Lookup
) -> tuple[float, Floats]:
    """How far the matches miss the target's mean of the curve, and its rows' influence on that."""
    gap = (side.implied - side.target) / side.target.sum()
    slope = sample.sum(lambda block: curve.fit.slope(block, lookup(gap, block)[None, None]))
    influence = curve.fit.influence(slope)
    return float(gap @ curve.bend), curve.used.gather(lambda b: np.ravel(influence(b)))


def require_ignorable_weights(block: Block, curve: Curve, variance: float) -> None:
    """Raise if the sampling weights say enough of the outcome, beyond the covariates, to matter.

    The curve's residuals average 0 under the weights, and without them only if they say nothing.
    """
    rows = curve.rows
    terms = (1 - block.w[rows] / block.w[rows].mean()) * curve.residual[rows] / rows.sum()
    (by_cluster,) = Keyed(block.cluster[rows], terms[None]).sums()[1]
    if terms.sum() ** 2 > max(_CLEAR**2 * by_cluster @ by_cluster, variance, 1e-20 * block.y.var()):
        raise MethodError(
            "weights cannot be used with Matching here: they predict the outcome even among rows "
            "with the same covariates, and a nearest match cannot undo that. Use DoublyRobust or "
            "Weighting."
        )
