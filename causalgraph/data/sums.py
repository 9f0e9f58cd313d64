"""Adding up what blocks return, wherever they were computed."""

from __future__ import annotations

from collections.abc import Iterable
from functools import reduce
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from causalgraph.data.block import Floats, Ints

T = TypeVar("T")

_LOOSE_VALUES = 1 << 18  # fewer are not worth a merge
_FEW_ROWS = 3  # BLAS multiplies by so few vectors quicker one by one than as a matrix


def total(parts: Iterable[T | None]) -> T | None:
    """Add the parts: tuples item by item, anything else with `+`. None stands for nothing.

    >>> total([(1, ["a"]), None, (2, ["b"])])
    (3, ['a', 'b'])
    """
    result: T | None = reduce(_add, parts, None)
    return result


def _add(a: Any, b: Any) -> Any:
    if a is None or b is None:
        return b if a is None else a
    return tuple(map(_add, a, b)) if isinstance(a, tuple) else a + b


def sums_by(codes: Ints, values: Floats, count: int) -> Floats:
    """For each row of `values`, its sum within each of `count` codes."""
    sums = [np.bincount(codes, row, count) for row in values]
    return np.array(sums, float) if sums else np.empty((0, count or int(codes.max(initial=-1)) + 1))


def products(left: Floats, right: Floats) -> Floats:
    """`left @ right.T`, for arrays with data rows along their last axis."""
    return (right @ left[..., None])[..., 0] if len(left) <= _FEW_ROWS else left @ right.T


def combinations_of(coef: Floats, values: Floats) -> Floats:
    """`coef @ values`, for values with data rows along their last axis."""
    return (coef[:, None] @ values)[:, 0] if len(coef) <= _FEW_ROWS else coef @ values


class Keyed:
    """Sums by an open-ended whole-number key, such as a cluster or a cell.

    >>> one = Keyed(np.array([7, 3, 7]), np.array([[1.0, 2.0, 3.0]]))
    >>> (one + one).sums()
    (array([3, 7]), array([[4., 8.]]))
    """

    def __init__(self, keys: Ints, values: Floats) -> None:
        self._parts = [(keys, values)]

    def __add__(self, other: Keyed) -> Keyed:
        both = object.__new__(Keyed)
        both._parts = self._parts + other._parts
        # Merging only when the keys have doubled keeps the whole reduction linear.
        sizes = [values.size for _, values in both._parts]
        if sum(sizes) > max(2 * sizes[0], _LOOSE_VALUES):
            both._merge()
        return both

    def sums(self) -> tuple[Ints, Floats]:
        """The keys in order, and a column of sums for each."""
        self._merge(sort=True)
        return self._parts[0]

    def _merge(self, sort: bool = False) -> None:
        keys, values = (np.concatenate(part, axis=-1) for part in zip(*self._parts, strict=True))
        codes, distinct = pd.factorize(keys, sort=sort)
        self._parts = [(distinct, sums_by(codes, values, len(distinct)))]


class Largest:
    """A part that adds up to the largest value, item by item."""

    def __init__(self, value: Floats) -> None:
        self.value = value

    def __add__(self, other: Largest) -> Largest:
        return Largest(np.maximum(self.value, other.value))
