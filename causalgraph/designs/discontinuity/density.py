"""The jump in the running variable's density: a discontinuity whose outcome is a bin's count.

This is McCrary's (2008) test, with the bandwidth and the bias correction of the estimate itself.
"""

from __future__ import annotations

import numpy as np

from causalgraph.data.block import Floats, sums_by
from causalgraph.designs.discontinuity.bandwidth import (
    FEWEST_ROWS,
    choose_window,
    require_points,
    spread,
)
from causalgraph.designs.discontinuity.jump import intercept_weights
from causalgraph.designs.discontinuity.sides import NEIGHBOURS, Side, Sides
from causalgraph.errors import DataError

_FEWEST_BINS = 25
_LONGEST = 3  # in spreads of the running variable
_FEWEST_ROWS = 30


def density_jump(sides: Sides) -> tuple[float, float]:
    """The density just above the cutoff less just below, in standard errors, and their df."""
    if not sides[0].distance[0]:  # the bins are laid out for rows at the cutoff that count as above
        z, df = density_jump((sides[1], sides[0]))
        return -z, df
    rows = sum(map(len, sides))
    shortest = min(float(side.distance[-1]) for side in sides)
    if not shortest or min(map(len, sides)) < _FEWEST_ROWS:
        raise DataError("A side of the cutoff is too short for a density.")
    # Both sides get one length, or the empty tail of a skewed variable would choose the bandwidth.
    scale = spread(sides)
    length = min(shortest, _LONGEST * scale)
    width = min(2 * scale / np.sqrt(rows), length / _FEWEST_BINS)
    # On a grid, every bin must hold the same number of its points.
    step = _grid_step(sides)
    width = step * np.ceil(width / step - 1e-6) if step else width
    # The edge between the sides then lies half a step before the first point at or above.
    edge = (sides[1].distance[0] + 1e-3 * step) % step - 0.501 * step if step else 0.0
    left = _binned(sides[0], -edge, width, length + step / 2)
    right = _binned(sides[1], edge, width, length + step / 2)
    counts = left.combined(np.array([1, 0])), right.combined(np.array([1, 0]))
    window = choose_window(counts, 1, "triangular", FEWEST_ROWS)
    require_points(counts, window)
    gap, variance, excess = 0.0, 0.0, []
    for side, sign in zip((left, right), (-1, 1), strict=True):
        weights, wider = intercept_weights(side, window)
        count, noise = wider.values
        gap += sign * weights[1] @ count
        variance += weights[1] ** 2 @ noise
        excess.append(wider.residuals()[0] ** 2 / max(noise.mean(), 1e-300))
    if not variance:
        raise DataError("No rows lie near the cutoff.")
    # Households and round numbers make counts noisier than chance. The bins next to the cutoff are
    # left out of that measure, or a heap there would excuse itself.
    ratios = np.concatenate([each[NEIGHBOURS:] for each in excess])
    df = len(ratios) / 2 if ratios.mean() > 1 else np.inf
    return float(gap / np.sqrt(variance * max(1.0, ratios.mean()))), df


def _grid_step(sides: Sides) -> float:
    """The usual gap between values, if they lie on a grid; otherwise 0."""
    gaps = np.concatenate([np.diff(side.distance[side.starts]) for side in sides])
    step = float(np.median(gaps)) if len(gaps) else 0.0
    return step if step and np.mean(np.abs(gaps / step - 1) < 1e-3) > 0.3 else 0.0


def _binned(side: Side, origin: float, width: float, end: float) -> Side:
    """The whole bins of a side, whose values are each one's total weight and its variance."""
    place: Floats = (side.distance - origin) / width
    count = int((end - origin) / width + 0.01)
    bins = np.clip(place, 0, count).astype(int)
    values = sums_by(bins, np.array([side.weight, side.weight**2]), count + 1)[:, :count]
    return Side((np.arange(count) + 0.5) * width, values, np.ones(count))
