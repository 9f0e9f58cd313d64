"""Least squares on an indicator for every level of some categories, without the indicators.

The normal equations need only each level's weight and the weight that two levels share, so they
come from one sum over blocks. The widest category's equations are diagonal and are eliminated, and
conjugate gradients solve the rest, as in Abowd, Creecy and Kramarz (2002).
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from causalgraph.data.block import Array, Floats, Ints, total
from causalgraph.errors import MethodError, listing

_TOLERANCE = 1e-11  # on the gradient, as a share of a column's norm
_MOST_STEPS = 20_000
_CELLS_PER_ROW = 2  # a cross table with more is sparse


@dataclass(frozen=True, eq=False)
class Tally:
    """A table of sums, as a part of a sum over blocks.

    Rows wait until they are as many as the table is large, which keeps the whole sum linear.

    >>> one = Tally.by_level(np.array([1, 0, 1]), np.array([[1.0], [2.0], [3.0]]), 2)
    >>> (one + one).table().tolist()
    [[4.0], [8.0]]
    """

    tabulate: Callable[..., Any]
    size: int
    waiting: list[tuple[Array, ...]]
    done: Any = None

    @staticmethod
    def by_level(codes: Ints, values: Floats, count: int) -> Tally:
        """The sums of each column of `values` within each of `count` levels."""
        return Tally(partial(_level_sums, count), count, [(codes, values)])._settled()

    @staticmethod
    def by_pair(a: Ints, b: Ints, weight: Floats, shape: tuple[int, int], rows: int) -> Tally:
        """The weight in each pair of levels of two categories, for a sample of so many `rows`."""
        if (cells := shape[0] * shape[1]) > _CELLS_PER_ROW * rows:
            pairs = a.astype(np.int32), b.astype(np.int32), weight
            return Tally(partial(_sparse_table, shape), 2**21, [pairs])
        return Tally(partial(_dense_table, shape), cells, [(a * np.intp(shape[1]) + b, weight)])

    def __add__(self, other: Tally) -> Tally:
        done = total([self.done, other.done])
        return Tally(self.tabulate, self.size, self.waiting + other.waiting, done)._settled()

    def table(self) -> Any:
        """The sums of all rows."""
        if len(self.waiting) < 2:
            return total([self.done, *(self.tabulate(*rows) for rows in self.waiting)])
        rows = (np.concatenate(each) for each in zip(*self.waiting, strict=True))
        return total([self.done, self.tabulate(*rows)])

    def _settled(self) -> Tally:
        if sum(len(rows[0]) for rows in self.waiting) <= self.size:
            return self
        table = self.table()
        return Tally(self.tabulate, max(self.size, getattr(table, "nnz", 0)), [], table)


def _indicators(codes: Ints, count: int) -> Any:
    """A sparse matrix with a row for each level and a column for each code."""
    from scipy.sparse import csc_array

    return csc_array((np.ones(len(codes)), codes, np.arange(len(codes) + 1)), (count, len(codes)))


def _level_sums(count: int, codes: Ints, values: Floats) -> Any:
    return _indicators(codes, count) @ values


def _dense_table(shape: tuple[int, int], cells: Ints, weight: Floats) -> Array:
    return np.bincount(cells, weight, shape[0] * shape[1]).reshape(shape)


def _sparse_table(shape: tuple[int, int], a: Ints, b: Ints, weight: Floats) -> Any:
    from scipy.sparse import coo_array

    pairs = coo_array((weight, (a, b)), shape)
    pairs.has_canonical_format = True  # spares a sort: products add up repeats anyway
    table = pairs.tocsr()
    table.eliminate_zeros()
    return table


@dataclass(frozen=True, eq=False)
class FixedEffects:
    """The normal equations of the indicators of some categories, the widest first."""

    weights: Mapping[str, Floats]  # of each level
    shared: Mapping[tuple[str, str], Any]  # the cross table of each pair, in that order

    def solve(self, sums: Mapping[str, Floats], squares: Floats) -> dict[str, Floats]:
        """The effects, [level, column], from the columns' sums by level and sums of squares."""
        if len(sums) < 2:
            return {name: sums[name] * reciprocal(self.weights[name])[:, None] for name in sums}
        from scipy.sparse.linalg import LinearOperator, cg

        first, *rest = self.weights
        tables = {**self.shared, **{(b, a): each.T for (a, b), each in self.shared.items()}}
        weight = np.concatenate([self.weights[name] for name in rest])[:, None]
        starts = np.cumsum([len(self.weights[name]) for name in rest[:-1]], dtype=int)
        # All columns are solved for as one vector, scaled to a unit diagonal and to unit norms.
        root, norms = np.sqrt(reciprocal(weight)), np.sqrt(squares)
        inverse = reciprocal(self.weights[first])[:, None]

        def of_others(name: str, effects: Mapping[str, Floats]) -> Any:
            """The sums of the other categories' effects within each level of one."""
            return sum(tables[name, other] @ effects[other] for other in effects if other != name)

        def effects_at(vector: Floats) -> dict[str, Floats]:
            """The effects of the rest, with those of the first that make up for them."""
            effects = dict(
                zip(rest, np.split(vector.reshape(len(root), -1) * root, starts), strict=True)
            )
            return {first: -inverse * of_others(first, effects), **effects}

        def times(vector: Floats) -> Floats:
            effects = effects_at(vector)
            spilled: Floats = root * np.vstack([of_others(name, effects) for name in rest])
            return vector + spilled.ravel()

        alone = {first: inverse * sums[first]}
        left = np.vstack([sums[name] - of_others(name, alone) for name in rest])
        target = (left * root * reciprocal(norms)).ravel()
        system = LinearOperator((len(target), len(target)), times, dtype=float)
        vector, failed = cg(system, target, rtol=0, atol=_TOLERANCE, maxiter=_MOST_STEPS)
        if failed:
            raise MethodError(
                f"The fixed effects of {listing(self.weights)} did not converge: too few rows link "
                "their levels. Group the levels of one of them."
            )
        return {n: each * norms + alone.get(n, 0) for n, each in effects_at(vector).items()}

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

    def _linked_groups(self, wider: str, name: str) -> int:
        from scipy.sparse import csr_array
        from scipy.sparse.csgraph import connected_components

        # Each wider level links all the levels that it meets with one of them.
        table = self.shared[wider, name]
        if isinstance(table, np.ndarray):
            chosen = table.argmax(axis=1)
        else:
            chosen = table.indices.take(table.indptr[:-1], mode="clip")
        links = _indicators(chosen, table.shape[1]).tocsr() @ table
        unused = np.count_nonzero(self.weights[name] == 0)
        return int(connected_components(csr_array(links), directed=False)[0] - unused)


def reciprocal(values: Floats) -> Floats:
    """One over each value, or 0 where that is 0."""
    return np.divide(1, values, np.zeros(values.shape), where=values > 0)
