"""From matches to the arms' means, with the bias correction of Abadie and Imbens (2011).

A row that is given matches is a focal row, and the rows that it is given are its donors.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from causalgraph.data.block import BLOCK_ROWS, Block, Floats, Ints
from causalgraph.estimators.matching.distance import Pool, Space
from causalgraph.estimators.matching.neighbours import Links, Search, require_room
from causalgraph.models.basis import Basis, Design, whitener
from causalgraph.parallel import cached_property

_AMPLE_DONORS = 200  # for each coefficient: then none has a noticeable pull on its own residual


@dataclass(frozen=True, eq=False)
class Matches:
    """Every row at a focal point is matched with every row at the donor points linked to it.

    A focal row's donors share it in proportion to their weights. Values by row, given and returned,
    are for the whole sample.
    """

    focal: Pool
    donors: Pool
    links: Links
    weight: Floats

    @staticmethod
    def nearest(focal: Pool, donors: Pool, k: int, weight: Floats) -> Matches:
        """Match with replacement."""
        links = Search(donors.space, donors.counts).nearest(focal.space, k)
        return Matches(focal, donors, links, weight)

    @staticmethod
    def paired(space: Space, row: Ints, donor: Ints, weight: Floats) -> Matches:
        """The matches that these pairs of rows make, where no donor comes twice."""

        def alone(rows: Ints) -> Pool:
            return Pool(space.take(rows), rows, np.arange(len(rows)), np.ones(len(rows), int))

        rows, query = np.unique(row, return_inverse=True)
        links = Links(query, np.arange(len(donor)), space.distances(row, space, donor))
        return Matches(alone(rows), alone(donor), links, weight)

    @cached_property
    def sizes(self) -> Floats:
        """How many donors each row has."""
        return self._by_row(self.focal, self._over_donors(self.donors.counts))

    @cached_property
    def usage(self) -> Floats:
        """The weight that each row takes on as a donor: Abadie and Imbens's K."""
        return self.usage_power(1)

    def average(self, values: Floats) -> Floats:
        """Each row's mean of its donors' values; 0 if it has none."""
        sums = self._over_donors(self.donors.total(values * self.weight))
        return self._by_row(self.focal, sums / self._mass)

    def usage_power(self, power: int) -> Floats:
        """For each row, the sum of a power of the weights that it takes on from focal rows."""
        weight = self.weight if power == 1 else self.weight**power
        each = self.focal.total(weight) / self._mass**power
        taken = np.bincount(self.links.point, each[self.links.query], len(self.donors.counts))
        return self._by_row(self.donors, taken) * weight

    def listed(self) -> tuple[Ints, Ints, Floats, Floats]:
        """Every pair's focal row, donor, distance, and the donor's share of the focal row."""
        query, point, distance = self.links
        across = self.donors.counts[point]
        sizes = self.focal.counts[query] * across
        require_room(sizes.sum())
        link = np.arange(len(sizes)).repeat(sizes)
        down, along = np.divmod(np.arange(len(link)) - _starts(sizes)[link], across[link])
        row = self.focal.rows[_starts(self.focal.counts)[query[link]] + down]
        donor = self.donors.rows[_starts(self.donors.counts)[point[link]] + along]
        return row, donor, distance[link], self.weight[donor] / self._mass[query[link]]

    @cached_property
    def _mass(self) -> Floats:
        mass = self._over_donors(self.donors.total(self.weight))
        return np.where(mass > 0, mass, 1)

    def _over_donors(self, values: Floats | Ints) -> Floats:
        return np.bincount(self.links.query, values[self.links.point], len(self.focal.counts))  # type: ignore[return-value]

    def _by_row(self, pool: Pool, values: Floats | Ints) -> Floats:
        result = np.zeros(len(self.weight))
        result[pool.rows] = values[pool.point]
        return result


def _starts(sizes: Ints) -> Ints:
    return np.cumsum(sizes) - sizes


@dataclass(frozen=True, eq=False)
class ArmMean:
    """One arm's mean over the target: its own rows' outcomes, and its donors' for the others."""

    block: Block
    target: Floats  # each row's weight in the target
    own: Floats  # the same for the rows of this arm, and 0 for the rest
    matches: Matches | None  # None if the arm is the whole target
    basis: Basis | None  # of the bias correction

    @cached_property
    def weights(self) -> Floats:
        """Each row's weight in the mean, before any correction."""
        return self.own if self.matches is None else self.own + self.matches.usage

    @cached_property
    def value(self) -> float:
        """The estimate."""
        correction = self._regression[1] if self._regression else 0.0
        return float((self.weights @ self.block.y + correction) / self.target.sum())

    @property
    def predicted(self) -> Floats:
        """What the correction's regression predicts for each row."""
        return self._fitted[0]  # type: ignore[no-any-return]

    @cached_property
    def implied(self) -> Floats:
        """The weights that give the corrected mean from the outcomes as they are."""
        if self._regression is None:
            return self.weights
        return self.weights + (self.weights - self.own) * self._fitted[1]  # type: ignore[no-any-return]

    @property
    def donors_per_coefficient(self) -> float:
        """The effective number of donors for each coefficient of the bias correction."""
        if self._regression is None:
            return np.inf
        usage = self.weights - self.own
        return float(usage.sum() ** 2 / (usage @ usage) / len(self._regression[2]))

    @cached_property
    def residual_share(self) -> Floats | float:
        """The share of each donor's variance that is left in its residual from `predicted`."""
        if not (self._regression and self.basis) or self.donors_per_coefficient > _AMPLE_DONORS:
            return 1.0
        usage, inverse = self.weights - self.own, self._regression[2]
        used, shares = np.flatnonzero(usage > 0), np.ones(len(usage))
        design, usage = self.basis.design(self.block.take(used)), usage[used]
        noise = inverse @ design.gram(usage**2) @ inverse
        shares[used] += design.quadratic(noise) - 2 * usage * design.quadratic(inverse)
        return np.maximum(shares, 0.2)

    @cached_property
    def _regression(self) -> tuple[Floats, float, Floats] | None:
        """Least squares on the donors, weighted by their usage.

        It gives the coefficients of the outcome and of a donor's share in the correction, the
        correction itself, and the inverse of the Gram matrix.
        """
        if self.matches is None or self.basis is None:
            return None
        usage, y = self.matches.usage, self.block.y
        values = np.array([usage * (y - usage @ y / usage.sum()), self.target - self.weights])
        gram, sums = np.zeros((self.basis.width,) * 2), np.zeros((2, self.basis.width))
        for rows, design in _designs(self.basis, self.block):
            used = np.flatnonzero(usage[rows] > 0)
            gram += design.take(used).gram(usage[rows][used])
            sums += design.sums(values[:, rows])
        axes = whitener(gram)
        coef = sums @ axes @ axes.T
        return coef, coef[0] @ sums[1], axes @ axes.T

    @cached_property
    def _fitted(self) -> Floats:
        if self._regression is None or self.basis is None:
            return np.broadcast_to(0.0, (2, len(self.block)))
        coef = self._regression[0]
        return np.hstack([design.times(coef) for _, design in _designs(self.basis, self.block)])


def _designs(basis: Basis, block: Block) -> Iterator[tuple[slice, Design]]:
    step = max(2 * BLOCK_ROWS, basis.width**2 // 4)  # each part holds a whole Gram matrix
    for at in range(0, len(block), step):
        rows = slice(at, at + step)
        yield rows, basis.design(block.take(rows))
