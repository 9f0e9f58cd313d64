"""One side of a cutoff, sorted by distance, and the polynomials fitted to its nearest rows."""

from __future__ import annotations

from dataclasses import dataclass, replace
from math import comb

import numpy as np

from causalgraph.data.block import Floats, Ints, Keyed
from causalgraph.errors import DataError
from causalgraph.parallel import cached_property

NEIGHBOURS = 3
ROUNDING = 1e-9  # distances this alike are equal, so that the units never break a tie


@dataclass(frozen=True, eq=False)
class Side:
    """Rows in order of their distance from the cutoff. A window is then a prefix of them."""

    distance: Floats
    values: Floats  # the outcome, then the treatment if the design is fuzzy
    weight: Floats
    cluster: Ints | None = None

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
        return self.take(slice(self.within(distance, "uniform")))

    def combined(self, coefficients: Floats) -> Side:
        """The side with one combination of its values in their place."""
        return replace(self, values=(coefficients @ self.values)[None])

    def split(self, at: float, ties_first: bool = False) -> tuple[Side, Side]:
        """The rows nearer and further than a distance, as the sides of a cutoff there."""
        count = int(np.searchsorted(self.distance, at, "right" if ties_first else "left"))
        near, far = (
            self.take(slice(count)).take(slice(None, None, -1)),
            self.take(slice(count, None)),
        )
        return replace(near, distance=at - near.distance), replace(far, distance=far.distance - at)

    def within(self, bandwidth: float, kernel: str) -> int:
        """How many rows have weight."""
        slack = ROUNDING if kernel == "uniform" else -ROUNDING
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
        starts = self.starts[: self.distinct(rows)]
        edges, values = np.append(starts, rows), self.values[:, :rows]
        at = np.concatenate([[-np.inf], self.distance[starts], [np.inf]])
        here, sizes = at[1:-1], np.diff(edges)
        # The neighbours of a distinct value are a run of them, from `low` up to `high`.
        low = np.arange(len(starts))
        high, slack = low + 1, ROUNDING * here[-1] / len(here) + 1e-15 * here[-1]
        for _ in range(NEIGHBOURS):
            is_short = edges[high] - edges[low] <= min(NEIGHBOURS, rows - 1)
            below, above = here - at[low], at[high + 1] - here
            low = low - (is_short & (below <= above + slack))
            high = high + (is_short & (above <= below + slack))
        first, last = np.repeat(edges[low], sizes), np.repeat(edges[high], sizes)
        values = values - values[:, :1]
        totals = np.zeros((len(values), rows + 1))
        np.cumsum(values, axis=1, out=totals[:, 1:])
        count = last - first
        means = (totals.take(last, axis=1) - totals.take(first, axis=1)) / count
        return (values - means) * np.sqrt(count / (count - 1))  # type: ignore[no-any-return]

    def summed(self, influence: Floats) -> Floats:
        """The nearest rows' influences, added up within clusters if there are any."""
        if self.cluster is None:
            return influence
        return Keyed(self.cluster[: influence.shape[1]], influence).sums()[1]


class LocalFit:
    """A polynomial in the distance, by kernel-weighted least squares on a side."""

    def __init__(self, side: Side, bandwidth: float, degree: int, kernel: str) -> None:
        self.side, self.degree = side, degree
        self.rows = side.within(bandwidth, kernel)
        self.distance, self.values = side.distance[: self.rows], side.values[:, : self.rows]
        self.weight = side.weight[: self.rows]
        if kernel == "triangular":
            self.weight = self.weight * (1 - self.distance / bandwidth)
        # Powers of a variable that runs from -1 to 1 are far from collinear.
        self._middle = (self.distance[-1] + self.distance[0]) / 2
        self._half = (self.distance[-1] - self.distance[0]) / 2 or 1.0
        self._powers = self._powers_at(self.distance)
        self._weighted = self._powers * self.weight
        gram = self._weighted @ self._powers.T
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
        return (row @ self._inverse) @ self._weighted  # type: ignore[no-any-return]

    def predict(self, distance: Floats) -> Floats:
        """The fitted values at some distances."""
        return self.values @ self._weighted.T @ self._inverse @ self._powers_at(distance)

    def residuals(self) -> Floats:
        """Nearest-neighbour residuals; the fit's own with clusters, which neighbours may share."""
        if self.side.cluster is None:
            return self.side.neighbour_residuals(self.rows)
        return self.values - self.predict(self.distance)

    def leverages(self) -> Floats:
        """How far each row pulls the fit towards itself."""
        return np.einsum("ij,ij->j", self._inverse @ self._powers, self._weighted)  # type: ignore[no-any-return]

    def _powers_at(self, distance: Floats) -> Floats:
        powers = np.ones((self.degree + 1, len(distance)))
        scaled = (distance - self._middle) / self._half
        for j in range(self.degree):
            np.multiply(powers[j], scaled, out=powers[j + 1])
        return powers


Sides = tuple[Side, Side]  # below the cutoff, and above it; rows at it belong to one of them
