"""Least squares on an indicator for every level of some categories, without the indicators.

The normal equations need only each level's weight and the weight that two levels share, so they
come from sums over blocks. The widest category's equations are diagonal and are eliminated, and
conjugate gradients solve the rest, as in Abowd, Creecy and Kramarz (2002).
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import reduce
from itertools import combinations
from typing import Any

import numpy as np

from causalgraph.data.block import Block, Floats, Ints, sums_by
from causalgraph.errors import MethodError, listing

_TOLERANCE = 1e-22  # on the gradient's square, as a share of a column's sum of squares
_MOST_STEPS = 20_000
_MOST_LOOSE_PAIRS = 2_000_000


class ByLevel:
    """Sums within each of `count` levels. Rows wait until they are worth a table of that size.

    >>> one = ByLevel(np.array([2, 0, 2]), np.array([[1.0, 2.0, 3.0]]), 3)
    >>> (one + one).sums()
    array([[4., 0., 8.]])
    """

    def __init__(self, codes: Ints, values: Floats, count: int) -> None:
        self._count, self._waiting = count, [(codes, values)]
        self._table: Floats | float = 0.0

    def __add__(self, other: ByLevel) -> ByLevel:
        both = object.__new__(ByLevel)
        both._count, both._waiting = self._count, self._waiting + other._waiting
        both._table = self._table + other._table if np.ndim(other._table) else self._table
        if sum(len(codes) for codes, _ in both._waiting) > 2 * self._count:
            both._table, both._waiting = both.sums(), []
        return both

    def sums(self) -> Floats:
        """A column of sums for each level."""
        if not self._waiting:
            return np.asarray(self._table)
        codes, values = (np.concatenate(each, axis=-1) for each in zip(*self._waiting, strict=True))
        return self._table + sums_by(codes.astype(np.intp, copy=False), values, self._count)


class Crossing:
    """The weight that each level of one category shares with each level of another."""

    def __init__(self, parts: list[tuple[Floats, Ints, Ints]], shape: tuple[int, int]) -> None:
        self._parts, self._shape = parts, shape

    def __add__(self, other: Crossing) -> Crossing:
        both = Crossing(self._parts + other._parts, self._shape)
        sizes = [len(part[0]) for part in both._parts]
        # Merging only when the pairs have doubled keeps the whole reduction linear.
        if sum(sizes) > max(2 * sizes[0], _MOST_LOOSE_PAIRS):
            merged = both.matrix()
            merged.sum_duplicates()
            merged = merged.tocoo()
            both._parts = [(merged.data, merged.row, merged.col)]
        return both

    def matrix(self) -> Any:
        """The sparse matrix of those weights, in which a pair may have several entries."""
        from scipy.sparse import coo_array

        weight, first, second = map(np.concatenate, zip(*self._parts, strict=True))
        pairs = coo_array((weight, (first, second)), self._shape)
        pairs.has_canonical_format = True  # spares a sort: products add up repeats anyway
        found = pairs.tocsr()
        found.eliminate_zeros()
        return found


def crossings(block: Block, sizes: Mapping[str, int], weight: Floats) -> tuple[Crossing, ...]:
    """A block's part of the crossing of each pair of categories, which have so many levels."""
    codes = {name: block.columns[name].astype(np.int32) for name in sizes}
    return tuple(
        Crossing([(weight, codes[a], codes[b])], (sizes[a], sizes[b]))
        for a, b in combinations(sizes, 2)
    )


@dataclass(frozen=True, eq=False)
class FixedEffects:
    """The normal equations of the indicators of some categories, the widest first."""

    weights: Mapping[str, Floats]  # of each level
    shared: Mapping[tuple[str, str], Any]  # a sparse matrix for each pair, in that order

    def solve(self, sums: Mapping[str, Floats], squares: Floats) -> dict[str, Floats]:
        """Each level's effect on some columns, from their sums by level and sums of squares."""
        from scipy.sparse import block_array, diags_array, hstack

        first, *rest = self.weights
        own = sums[first].T * (inverse := _inverse(self.weights[first]))
        if not rest:
            return {first: own.T}
        cross = reduce(lambda a, b: hstack([a, b], "csr"), (self.shared[first, n] for n in rest))
        blocks = {**self.shared, **{(b, a): each.T for (a, b), each in self.shared.items()}}
        blocks |= {(name, name): diags_array(self.weights[name]) for name in rest}
        others = block_array([[blocks[a, b] for b in rest] for a in rest], format="csr")
        scale = _inverse(others.diagonal())

        gradient = np.vstack([sums[name].T for name in rest]) - cross.T @ own
        found, direction = np.zeros_like(gradient), gradient * scale
        size = (gradient * direction).sum(axis=0)
        for _ in range(_MOST_STEPS):
            if not len(active := np.flatnonzero(size > _TOLERANCE * squares)):
                parts = np.split(found.T, np.cumsum([len(self.weights[n]) for n in rest]), axis=1)
                return {first: (own - cross @ found * inverse).T} | dict(
                    zip(rest, parts[:-1], strict=True)
                )
            along = direction[:, active]
            moved = others @ along - cross.T @ (cross @ along * inverse)
            step = size[active] / (along * moved).sum(axis=0)
            found[:, active] += step * along
            gradient[:, active] = left = gradient[:, active] - step * moved
            smaller = (left * left * scale).sum(axis=0)
            direction[:, active] = left * scale + smaller / size[active] * along
            size[active] = smaller
        raise MethodError(
            f"The fixed effects of {listing(self.weights)} did not converge: too few rows link "
            "their levels. Group the levels of one of them."
        )

    def rank(self, names: Collection[str]) -> int:
        """How many independent indicators these categories have.

        A category loses one for each group of levels that its rows link with a wider category's.
        That is exact for two categories, and at worst too many for more.
        """
        ordered = [name for name in self.weights if name in names]
        return sum(
            int(np.count_nonzero(self.weights[name]))
            - max((self._linked_groups(wider, name) for wider in ordered[:at]), default=0)
            for at, name in enumerate(ordered)
        )

    def _linked_groups(self, a: str, b: str) -> int:
        from scipy.sparse import csr_array
        from scipy.sparse.csgraph import connected_components

        shared = self.shared[a, b]
        wide, count = shared.shape[0], sum(shared.shape)
        starts = np.pad(shared.indptr, (0, count - wide), "edge")
        graph = csr_array((shared.data, shared.indices + wide, starts), (count, count))
        unused = sum(np.count_nonzero(self.weights[name] == 0) for name in (a, b))
        return int(connected_components(graph, directed=False)[0] - unused)


def _inverse(weights: Floats) -> Floats:
    return np.divide(1, weights, np.zeros(len(weights)), where=weights > 0)[:, None]
