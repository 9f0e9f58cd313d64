"""The MSE-optimal bandwidths, and the check that a window holds enough rows to fit."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from causalgraph.designs.discontinuity.sides import LocalFit, Sides
from causalgraph.display.text import number
from causalgraph.errors import DataError

PILOT_FACTORS = {"triangular": 2.576, "uniform": 1.843}
FEWEST_ROWS = 10
_PILOT_VALUES = 9
_FARTHEST = 100  # in spreads of the running variable
SIDE_NAMES = ("below", "above")


@dataclass(frozen=True)
class Window:
    """The bandwidths, degree and kernel of the local polynomials."""

    bandwidth: float
    bias_bandwidth: float
    degree: int
    kernel: str

    def rows(self, sides: Sides) -> tuple[int, int]:
        """How many rows lie within the bandwidth, below the cutoff and above it."""
        below, above = (side.within(self.bandwidth, self.kernel) for side in sides)
        return below, above


def pilot_bandwidth(sides: Sides, degree: int, kernel: str) -> float:
    """The rule-of-thumb bandwidth; a DataError if a side has too few rows to choose one."""
    for side, name in zip(sides, SIDE_NAMES, strict=True):
        if len(side) < FEWEST_ROWS or len(side.starts) < degree + 4:
            raise DataError(
                f"Too few points lie {name} the cutoff to choose a bandwidth: {len(side):,} rows "
                f"at {len(side.starts):,} distinct values of the running variable, where it takes "
                f"{FEWEST_ROWS} rows at {degree + 4}. Measure it more finely or add rows; with "
                f"{degree + 2} distinct values you can give LocalPolynomial a bandwidth."
            )
    distinct = sum(len(side.starts) for side in sides)
    pilot = PILOT_FACTORS[kernel] * spread(sides) * distinct**-0.2
    return _bounded(pilot, sides, max(_PILOT_VALUES, degree + 4))


def spread(sides: Sides) -> float:
    """The running variable's standard deviation, or less if its quartiles say so."""
    x = np.concatenate([-sides[0].distance[::-1], sides[1].distance])
    low, high = (
        (x[(len(x) * quarters - 1) // 4] + x[len(x) * quarters // 4]) / 2 for quarters in (1, 3)
    )
    return float(min(x.std(ddof=1), (high - low) / 1.349 or np.inf))


def choose_window(sides: Sides, degree: int, kernel: str, rows: int = 1) -> Window:
    """The MSE-optimal bandwidths of a jump and of its bias, with at least `rows` a side."""
    pilot = pilot_bandwidth(sides, degree, kernel)
    # A stray value far away would decide the first fit, which spans each whole side.
    farthest = _FARTHEST * max(pilot, spread(sides))
    left, right = (side.up_to(farthest) for side in sides)
    sides = left, right

    def rule(order: int, power: int, widths: list[float], regularised: bool) -> float:
        """The MSE-optimal bandwidth for the coefficient of one power in a fit of this order."""
        variance = bias = penalty = 0.0
        for side, width, sign in zip(sides, widths, (-((-1) ** power), 1), strict=True):
            near, wide = (
                LocalFit(side, pilot, order, kernel),
                LocalFit(side, width, order + 1, kernel),
            )
            weights, top = near.weights(power) * pilot**power, wide.weights(order + 1)
            top *= pilot ** (order + 1)
            constant = weights @ (near.distance / pilot) ** (order + 1)
            variance += (side.summed(weights * near.residuals()) ** 2).sum()
            bias += sign * constant * (top @ wide.values[0])
            if regularised:  # a bias that is small by chance must not make the window huge
                penalty += 3 * constant**2 * (side.summed(top * wide.residuals()) ** 2).sum()
        cost = 2 * (order + 1 - power) * (bias**2 + penalty)
        if not (cost and variance):  # the outcome is flat near the cutoff, so stay there
            return pilot
        return pilot * float(((2 * power + 1) * variance / cost) ** (1 / (2 * order + 3)))

    ranges = [side.reach(len(side)) for side in sides]
    highest = _bounded(rule(degree + 2, degree + 2, ranges, False), sides, _PILOT_VALUES)
    bias = _bounded(rule(degree + 1, degree + 1, [highest] * 2, True), sides, degree + 2, rows)
    main = _bounded(rule(degree, 0, [bias] * 2, True), sides, degree + 2, rows)
    return Window(main, bias, degree, kernel)


def require_points(sides: Sides, window: Window) -> None:
    """Raise unless each side of the window has enough values, and nearness to the cutoff."""
    width, needed = min(window.bandwidth, window.bias_bandwidth), window.degree + 2
    for side, name in zip(sides, SIDE_NAMES, strict=True):
        rows = side.within(width, window.kernel)
        if side.distinct(rows) < needed:
            raise DataError(
                f"Too few points lie {name} the cutoff within the bandwidth of {number(width)}: "
                f"{rows:,} rows at {side.distinct(rows):,} distinct values of the running "
                f"variable, where a fit of degree {window.degree} and its bias take "
                f"{needed} values. Widen the bandwidth, lower the degree, or add rows."
            )
        if side.distance[0] > window.bandwidth / 2:
            raise DataError(
                f"Too few points lie near the cutoff: the nearest {name} it is "
                f"{number(side.distance[0])} away, over half of the bandwidth of "
                f"{number(window.bandwidth)}, so the jump would be a guess. Check the cutoff."
            )


def _bounded(bandwidth: float, sides: Sides, distinct: int, rows: int = FEWEST_ROWS) -> float:
    """No wider than the data, and widened if a side has too few distinct values or rows in it."""
    bandwidth = min(bandwidth, max(float(side.distance[-1]) for side in sides))
    held = [(side, side.within(bandwidth, "triangular")) for side in sides]
    short = [side for side, count in held if count < rows or side.distinct(count) < distinct]
    return max([bandwidth, *(side.reach(distinct, rows) for side in short)])
