"""Local polynomials on each side of a cutoff (Calonico, Cattaneo and Titiunik 2014)."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import partial
from math import comb

import numpy as np
import pandas as pd

from causalgraph.data.block import Floats, Ints, Keyed, products, sums_by
from causalgraph.display.text import number
from causalgraph.errors import DataError
from causalgraph.inference.intervals import Interval, newcombe, wald
from causalgraph.parallel import cached_property, in_parallel

SIDE_NAMES = ("below", "above")
PILOT_FACTORS = {"triangular": 2.576, "uniform": 1.843}  # by kernel, as in rdrobust
FEWEST_ROWS = 10
_FEWEST_CLUSTERS = 4
_PILOT_VALUES = 9
_FARTHEST = 100  # in spreads of the running variable; further rows do not choose the bandwidth
_DENSITY_ROWS, _FEWEST_BINS = 30, 25  # on each side, for a density
_LONGEST = 3  # in spreads, the range of its bins
_NEIGHBOURS = 3
_ROUNDING = 1e-9  # distances this alike are equal, so that the units never break a tie


@dataclass(frozen=True, eq=False)
class Side:
    """Rows in order of their distance from the cutoff. A window is then a prefix of them."""

    distance: Floats
    values: Floats  # the outcome, then the treatment if the design is fuzzy
    weight: Floats
    cluster: Ints | None = None
    _residuals: dict[int, Floats] = field(default_factory=dict, init=False)  # by window's rows

    def __len__(self) -> int:
        return len(self.distance)

    @cached_property
    def starts(self) -> Ints:
        """The first row at each distinct distance."""
        return np.flatnonzero(np.diff(self.distance, prepend=-np.inf) > 0)

    def take(self, rows: slice) -> Side:
        """A run of the rows."""
        cluster = None if self.cluster is None else self.cluster[rows]
        return Side(self.distance[rows], self.values[:, rows], self.weight[rows], cluster)

    def up_to(self, distance: float) -> Side:
        """The rows no further than a distance."""
        rows = self.within(distance, "uniform")
        return self if rows == len(self) else self.take(slice(rows))

    def combined(self, coefficients: Floats) -> Side:
        """The side with one combination of its values in their place."""
        return replace(self, values=(coefficients @ self.values)[None])

    def split(self, at: float, ties_first: bool = False) -> tuple[Side, Side]:
        """The rows nearer and further than a distance, as the sides of a cutoff there."""
        count = int(np.searchsorted(self.distance, at, "right" if ties_first else "left"))
        near = self.take(slice(count)).take(slice(None, None, -1))
        far = self.take(slice(count, None))
        return replace(near, distance=at - near.distance), replace(far, distance=far.distance - at)

    def within(self, bandwidth: float, kernel: str) -> int:
        """How many rows have weight."""
        slack = _ROUNDING if kernel == "uniform" else -_ROUNDING
        return int(np.searchsorted(self.distance, bandwidth * (1 + slack)))

    def distinct(self, rows: int) -> int:
        """How many distinct values the nearest rows have."""
        return int(np.searchsorted(self.starts, rows))

    def reach(self, distinct: int, rows: int = 1) -> float:
        """A bandwidth that gives weight to so many distinct values and rows, or to all."""
        following = max(distinct, self.distinct(rows))
        if following < len(self.starts):
            return float(self.distance[self.starts[following]])
        return float(self.distance[-1]) * (1 + 1e-6)

    def neighbour_residuals(self, rows: int) -> Floats:
        """Each of the nearest rows' values less the mean of its neighbours among them."""
        if rows in self._residuals:
            return self._residuals[rows]
        starts = self.starts[: self.distinct(rows)]
        edges, values = np.append(starts, rows), self.values[:, :rows]
        at = np.concatenate([[-np.inf], self.distance[starts], [np.inf]])
        here, sizes = at[1:-1], np.diff(edges)
        # The neighbours of a distinct value are a run of them, from `low` up to `high`.
        low = np.arange(len(starts))
        high, slack = low + 1, _ROUNDING * here[-1] / len(here) + 1e-15 * here[-1]
        for _ in range(_NEIGHBOURS):
            is_short = edges.take(high) - edges.take(low) <= min(_NEIGHBOURS, rows - 1)
            below, above = here - at.take(low), at[1:].take(high) - here
            low -= is_short & (below <= above + slack)
            high += is_short & (above <= below + slack)
        first, last = np.repeat(edges.take(low), sizes), np.repeat(edges.take(high), sizes)
        values = values - values[:, :1]
        totals = np.zeros((len(values), rows + 1))
        np.cumsum(values, axis=1, out=totals[:, 1:])
        count = last - first
        means = (totals.take(last, axis=1) - totals.take(first, axis=1)) / count
        return self._residuals.setdefault(rows, (values - means) * np.sqrt(count / (count - 1)))

    def variance(self, influence: Floats) -> float:
        """The sum of the nearest rows' squared influences, or of their clusters'."""
        if self.cluster is not None:
            influence = Keyed(self.cluster[: len(influence)], influence[None]).sums()[1][0]
        return float(influence @ influence)


class LocalFit:
    """A polynomial in the distance, by kernel-weighted least squares on a side."""

    def __init__(self, side: Side, bandwidth: float, degree: int, kernel: str) -> None:
        self.side, self.degree = side, degree
        self.rows = side.within(bandwidth, kernel)
        self.distance, self.values = side.distance[: self.rows], side.values[:, : self.rows]
        closeness = 1 - self.distance / bandwidth if kernel == "triangular" else 1
        self._root = np.sqrt(side.weight[: self.rows] * closeness)
        # Powers of a variable that runs from -1 to 1 are far from collinear.
        self._middle = (self.distance[-1] + self.distance[0]) / 2
        self._half = (self.distance[-1] - self.distance[0]) / 2 or 1.0
        self._design = self._powers(self.distance, self._root)
        gram = products(self._design, self._design)
        sizes = np.linalg.eigvalsh(gram)
        if sizes[0] < 1e-14 * sizes[-1]:
            raise DataError(
                "The running variable's values are too unevenly spread to fit a polynomial to. "
                "Look for stray values, or give a narrower bandwidth or a lower degree."
            )
        self._inverse = np.linalg.inv(gram)

    def weights(self, power: int) -> Floats:
        """The rows' weights in the coefficient of the distance to this power."""
        row = [
            comb(j, power) * (-self._middle) ** max(j - power, 0) / self._half**j
            for j in range(self.degree + 1)
        ]
        return np.dot(row @ self._inverse, self._design) * self._root  # type: ignore[no-any-return]

    def predict(self, distance: Floats) -> Floats:
        """The fitted values at some distances."""
        coefficients = products(self.values * self._root, self._design) @ self._inverse
        return coefficients @ self._powers(distance)

    def residuals(self) -> Floats:
        """Nearest-neighbour residuals; the fit's own with clusters, which neighbours may share."""
        if self.side.cluster is None:
            return self.side.neighbour_residuals(self.rows)
        return self.values - self.predict(self.distance)

    def leverages(self) -> Floats:
        """How far each row pulls the fit towards itself."""
        return np.einsum("ij,ij->j", self._inverse @ self._design, self._design)  # type: ignore[no-any-return]

    def _powers(self, distance: Floats, factor: Floats | float = 1.0) -> Floats:
        powers = np.empty((self.degree + 1, len(distance)))
        powers[0], scaled = factor, (distance - self._middle) / self._half
        for j in range(self.degree):
            np.multiply(powers[j], scaled, out=powers[j + 1])
        return powers


Sides = tuple[Side, Side]  # below the cutoff, and above it; rows at it belong to one of them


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
    pilot = PILOT_FACTORS[kernel] * _spread(sides) * distinct**-0.2
    return _bounded(pilot, sides, max(_PILOT_VALUES, degree + 4))


def _spread(sides: Sides) -> float:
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
    farthest = _FARTHEST * max(pilot, _spread(sides))
    sides = sides[0].up_to(farthest), sides[1].up_to(farthest)

    def terms(order: int, power: int, width: float | None, side: Side) -> tuple[float, ...]:
        """A side's variance, its bias from a fit of this width, and the bias's own variance."""
        near = LocalFit(side, pilot, order, kernel)
        wide = LocalFit(side, width or side.reach(len(side)), order + 1, kernel)
        weights = near.weights(power) * pilot**power
        bias = wide.weights(order + 1) * (weights @ (near.distance / pilot) ** (order + 1))
        bias *= pilot ** (order + 1)
        noise = side.variance(bias * wide.residuals()[0]) if width else 0.0
        return side.variance(weights * near.residuals()[0]), bias @ wide.values[0], noise

    def rule(order: int, power: int, width: float | None = None) -> float:
        """The MSE-optimal bandwidth for the coefficient of one power in a fit of this order."""
        below, above = in_parallel(partial(terms, order, power, width), sides, len(sides[0]))
        variance, bias, noise = np.multiply(below, [1, -((-1) ** power), 1]) + above
        # The noise regularises: a bias that is small by chance must not make the window huge.
        cost = 2 * (order + 1 - power) * (bias**2 + 3 * noise)
        if not (cost and variance):  # the outcome is flat near the cutoff, so stay there
            return pilot
        return pilot * float(((2 * power + 1) * variance / cost) ** (1 / (2 * order + 3)))

    highest = _bounded(rule(degree + 2, degree + 2), sides, _PILOT_VALUES)
    bias = _bounded(rule(degree + 1, degree + 1, highest), sides, degree + 2, rows)
    main = _bounded(rule(degree, 0, bias), sides, degree + 2, rows)
    return Window(main, bias, degree, kernel)


def _require_points(sides: Sides, window: Window) -> None:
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


@dataclass(frozen=True, eq=False)
class Jump:
    """Right less left, for each of the sides' values.

    An influence has a row for each value, and a column for each cluster or data row.
    """

    fitted: Floats
    corrected: Floats
    fitted_influence: Floats
    corrected_influence: Floats
    units: pd.Index[int]  # the columns' labels, which mean the same in any window
    df: float
    limits: Floats  # for each side: the outcome's corrected limit, its variance, its effective rows

    def robust(self, gradient: Floats, level: float, centre: float = 0.0) -> Interval:
        """`centre` plus a combination of the corrected jumps, with its interval."""
        se = float(np.linalg.norm(gradient @ self.corrected_influence))
        return wald(centre + float(gradient @ self.corrected), se, level, self.df)

    def of_risks(self, usual: Interval, sign: float, baseline: float, level: float) -> Interval:
        """The interval of a jump in a 0/1 outcome: Newcombe's with few events, else `usual`."""
        risks, variances, sizes = self.limits[:: int(sign)].T
        shared = (variances.sum() - usual.se**2) / 2  # through clusters that span the cutoff
        covariance = np.where(np.eye(2), variances, shared)
        return newcombe(usual, np.clip(baseline + risks, 0, 1), covariance, sizes, level)


def _intercept_weights(side: Side, window: Window) -> tuple[Floats, LocalFit]:
    """Rows' weights in a side's fitted and corrected intercepts, and the wider of the two fits."""
    degree = window.degree
    main = LocalFit(side, window.bandwidth, degree, window.kernel)
    bias = LocalFit(side, window.bias_bandwidth, degree + 1, window.kernel)
    weights = np.zeros((2, max(main.rows, bias.rows)))
    weights[:, : main.rows] = own = main.weights(0)
    weights[1, : bias.rows] -= (own @ main.distance ** (degree + 1)) * bias.weights(degree + 1)
    return weights, bias if bias.rows >= main.rows else main


def jump_at(sides: Sides, window: Window) -> Jump:
    """The jump in a window; a DataError if it holds too little."""
    _require_points(sides, window)
    jumps, influence, dfs, limits = [], [], [], []
    units: list[Ints] = []
    for side, sign, name in zip(sides, (-1, 1), SIDE_NAMES, strict=True):
        weights, wider = _intercept_weights(side, window)
        jumps.append(sign * weights @ wider.values.T)
        both = sign * weights[:, None] * wider.residuals()
        if side.cluster is None:
            units.append(sign * np.arange(1, wider.rows + 1))
        else:
            units.append(side.cluster[: wider.rows])
            dfs.append(_allow_for_clusters(both, weights[1], wider, name))
        influence.append(both.reshape(-1, wider.rows))
        variance = side.variance(both[1, 0])
        limits.append([sign * jumps[-1][1, 0], variance, 1 / (weights[1] @ weights[1])])
    labels, joined, df = np.concatenate(units), np.hstack(influence), np.inf
    if dfs:
        labels, joined = Keyed(labels, joined).sums()
        variances = np.array([variance for variance, _ in dfs])
        df = min(variances.sum() ** 2 / (variances**2 / [d for _, d in dfs]).sum(), len(labels) - 1)
    fitted, corrected = jumps[0] + jumps[1]
    of_fitted, of_corrected = np.split(joined, 2)
    return Jump(fitted, corrected, of_fitted, of_corrected, pd.Index(labels), df, np.array(limits))


def _allow_for_clusters(
    influence: Floats, weights: Floats, fit: LocalFit, name: str
) -> tuple[float, float]:
    """Correct each cluster's influence for its leverage, in place.

    Returns the side's variance, up to a factor, and its degrees of freedom (Bell and McCaffrey).
    """
    assert fit.side.cluster is not None
    codes, labels = pd.factorize(fit.side.cluster[: fit.rows])
    if len(labels) < _FEWEST_CLUSTERS:
        raise DataError(
            f"The rows just {name} the cutoff lie in {len(labels)} clusters, and their variation "
            f"cannot be measured from fewer than {_FEWEST_CLUSTERS}. Cluster at a finer level, or "
            "widen the bandwidth."
        )
    seen = np.maximum(1 - np.bincount(codes, fit.leverages()), 0.1)
    influence /= np.sqrt(seen)[codes]
    variances = np.bincount(codes, weights) ** 2 + np.bincount(codes, weights**2)
    return float(variances.sum()), max(float(variances.sum() ** 2 / (variances @ variances)), 1)


def density_jump(sides: Sides) -> tuple[float, float]:
    """The density just above the cutoff less just below, in standard errors, and their df.

    This is McCrary's (2008) test: a discontinuity whose outcome is a bin's count, with the
    bandwidth and the bias correction of the estimate itself.
    """
    if not sides[0].distance[0]:  # the bins are laid out for rows at the cutoff that count as above
        z, df = density_jump((sides[1], sides[0]))
        return -z, df
    rows = sum(map(len, sides))
    shortest = min(float(side.distance[-1]) for side in sides)
    if not shortest or min(map(len, sides)) < _DENSITY_ROWS:
        raise DataError("A side of the cutoff is too short for a density.")
    # Both sides get one length, or the empty tail of a skewed variable would choose the bandwidth.
    scale = _spread(sides)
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
    _require_points(counts, window)
    gap, variance, excess = 0.0, 0.0, []
    for side, sign in zip((left, right), (-1, 1), strict=True):
        weights, wider = _intercept_weights(side, window)
        count, noise = wider.values
        gap += sign * weights[1] @ count
        variance += weights[1] ** 2 @ noise
        excess.append(wider.residuals()[0] ** 2 / max(noise.mean(), 1e-300))
    if not variance:
        raise DataError("No rows lie near the cutoff.")
    # Households and round numbers make counts noisier than chance. The bins next to the cutoff are
    # left out of that measure, or a heap there would excuse itself.
    ratios = np.concatenate([each[_NEIGHBOURS:] for each in excess])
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
