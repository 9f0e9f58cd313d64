"""A block of rows as plain arrays, and how the results for several blocks add up."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from math import ceil
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from causalgraph.parallel import cached_property

Floats = NDArray[np.float64]
Ints = NDArray[np.integer[Any]]
Mask = NDArray[np.bool_]
Array = NDArray[Any]
T = TypeVar("T")

BLOCK_ROWS = 8192  # short enough for the processor's cache, long enough to hide Python's overhead
_FEW_COLUMNS = 20  # with so few, a block can be four times as long
_MEMO_SIZE = 12
_LOOSE_VALUES = 1 << 18  # fewer are not worth a merge
_FEW_ROWS = 3  # BLAS multiplies by so few vectors quicker one by one than as a matrix
_ONES = np.ones(4 * BLOCK_ROWS)
_ONES.flags.writeable = False

# Freeing one large array makes glibc keep the memory of a block's temporaries for the next block,
# rather than hand it back and fault it in again, which can take as long as the arithmetic.
np.empty(2**21)


class Roles(NamedTuple):
    """The names of the columns that serve as the treatment and the outcome; empty if none does."""

    treatment: str = ""
    outcome: str = ""


@dataclass(frozen=True, eq=False)
class Block:
    """Some rows of a sample. The arrays are shared between blocks, so never write to one."""

    columns: Mapping[str, Array]  # floats for numbers, whole codes for categories
    w: Floats  # the sampling weight, 1 on average
    r: Floats  # the response weight: 0 where the outcome is missing, else 1 / P(observed)
    cluster: Ints  # equal within a cluster; the row's own position if there are no clusters
    row: Ints  # the position in the user's data
    roles: Roles = Roles()  # noqa: RUF009
    memo: dict[object, Any] = field(default_factory=dict, repr=False)

    @staticmethod
    def of(columns: Mapping[str, Array], count: int, roles: Roles = Roles()) -> Block:  # noqa: B008
        """A block of `count` independent, equally weighted rows."""
        rows = np.arange(count)
        return Block(columns, ones(count), ones(count), rows, rows, roles)

    def __len__(self) -> int:
        return len(self.row)

    def __reduce__(self) -> tuple[Any, ...]:
        return Block, (self.columns, self.w, self.r, self.cluster, self.row, self.roles)  # no memo

    @property
    def t(self) -> Array:
        """The treatment: the arm (0 control, 1 treated, then any other levels), or the dose."""
        return self.columns[self.roles.treatment] if self.roles.treatment else ones(len(self))

    @property
    def y(self) -> Floats:
        """The outcome, with 0 where it is missing."""
        return self.columns[self.roles.outcome] if self.roles.outcome else ones(len(self))

    @cached_property
    def _in_arms(self) -> dict[int, Floats]:
        """Where `in_arm` keeps its results, which last only as long as the treatment does."""
        return {}

    def take(self, rows: slice | Ints | Mask) -> Block:
        """The chosen rows."""
        if not isinstance(rows, slice) and rows.dtype == bool:
            rows = np.flatnonzero(rows)
        columns = {name: values[rows] for name, values in self.columns.items()}
        row = self.row[rows]
        w, r = (ones(len(row)) if is_ones(each) else each[rows] for each in (self.w, self.r))
        cluster = row if self.cluster is self.row else self.cluster[rows]
        return Block(columns, w, r, cluster, row, self.roles)

    def split(self) -> Iterator[Block]:
        """The same rows in blocks that fit the cache; none if there are no rows."""
        if len(self) > 2 * BLOCK_ROWS:
            longest = BLOCK_ROWS * (4 if len(self.columns) <= _FEW_COLUMNS else 1)
            count = 2 * ceil(len(self) / (2 * longest))  # even, so that two threads share them
            step = ceil(len(self) / count)
            yield from (self.take(slice(i, i + step)) for i in range(0, len(self), step))
        elif len(self):
            yield self

    def afresh(self) -> Block:
        """The same rows, with nothing remembered."""
        return Block(self.columns, self.w, self.r, self.cluster, self.row, self.roles)

    def changed(self, **values: Array) -> Block:
        """The block with another `t`, `y`, `w` or `r`, keeping what is remembered.

        That is sound while the treatment and the outcome are not among a model's covariates.
        """
        names = {"t": self.roles.treatment, "y": self.roles.outcome}
        columns = {**self.columns, **{names[k]: values[k] for k in names if k in values}}
        return replace(self, columns=columns, w=values.get("w", self.w), r=values.get("r", self.r))

    def with_column(self, name: str, values: Array) -> Block:
        """The block with one more column, or other values in one."""
        kept: dict[object, Any] = {("apart from", name): self.apart_from(name)}
        return replace(self, columns={**self.columns, name: values}, memo=kept)

    def apart_from(self, name: str) -> Block:
        """The rows for work that never reads this column, and so is remembered when it changes."""

        def twin() -> Block:
            # Remembered blocks are not handed on: they would keep each other alive in a chain.
            known = {k: v for k, v in self.memo.copy().items() if not isinstance(v, Block)}
            return replace(self, memo=known)

        return self.remembered(("apart from", name), twin)

    def cells(self, names: Sequence[str]) -> Ints:
        """A code for each combination of the columns' values that occurs, in their order."""
        cells: Ints = np.zeros(len(self), int)
        for name in names:
            codes, distinct = pd.factorize(self.columns[name], sort=True)
            cells = pd.factorize(cells * len(distinct) + codes, sort=True)[0]
        return cells

    def shared_by_clusters(self, columns: Mapping[str, Array]) -> tuple[int, tuple[str, ...]]:
        """The number of clusters, and which of the columns take one value in each."""
        _, first, cluster = np.unique(self.cluster, return_index=True, return_inverse=True)
        leader = first[cluster]
        return len(first), tuple(name for name, v in columns.items() if (v == v[leader]).all())

    def remembered(self, key: object, compute: Callable[[], T]) -> T:
        """`compute()`, done once for each key. It may depend on `columns` and `row` alone."""
        value: T | None = self.memo.pop(key, None)  # each step is atomic, for threads that share it
        self.memo[key] = value = compute() if value is None else value
        for stale in list(self.memo)[:-_MEMO_SIZE]:
            self.memo.pop(stale, None)
        return value

    @staticmethod
    def join(blocks: Sequence[Block]) -> Block:
        """Several blocks as one."""
        if len(blocks) == 1:
            return blocks[0]
        columns = {
            name: np.concatenate([block.columns[name] for block in blocks])
            for name in blocks[0].columns
        }
        fields = ((block.w, block.r, block.cluster, block.row) for block in blocks)
        w, r, cluster, row = (
            ones(sum(map(len, parts))) if all(map(is_ones, parts)) else np.concatenate(parts)
            for parts in zip(*fields, strict=True)
        )
        return Block(columns, w, r, cluster, row, blocks[0].roles)  # type: ignore[arg-type]


ByRow = Callable[[Block], Floats]  # values with the block's rows along the last axis


def in_arm(block: Block, count: int) -> Floats:
    """1 where a row is in the arm and 0 elsewhere, for each of the first `count` arms."""
    if (found := block._in_arms.get(count)) is None:
        found = block._in_arms[count] = (block.t == np.arange(count)[:, None]).astype(float)
        found.flags.writeable = False
    return found


def ones(count: int) -> Floats:
    """A read-only array of ones that takes no memory of its own."""
    return _ONES[:count] if count <= len(_ONES) else np.ndarray(count, float, _ONES, strides=(0,))


def is_ones(values: Array) -> bool:
    """Whether an array came from `ones`, so that multiplying by it can be spared."""
    return values.base is _ONES


def times(values: Floats, weight: Floats) -> Floats:
    """`values * weight`, which may be either array itself."""
    if is_ones(weight):
        return values
    return weight if is_ones(values) else values * weight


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
    if not 0 < len(left) <= _FEW_ROWS:
        return np.dot(left, right.T)  # type: ignore[no-any-return]
    return np.array([np.dot(right, row) for row in left])


def own_products(values: Floats) -> Floats:
    """`values @ values.T`. BLAS is quickest on rows in fours, so any others go one by one."""
    odd = len(values) % 4
    result = np.empty((len(values), len(values)))
    result[odd:, odd:] = np.dot(values[odd:], values[odd:].T)
    for at in range(odd):
        result[at, at:] = result[at:, at] = np.dot(values[at:], values[at])
    return result


def combinations_of(coef: Floats, values: Floats) -> Floats:
    """`coef @ values`, for values with data rows along their last axis."""
    if len(coef) > _FEW_ROWS:
        return np.dot(coef, values)  # type: ignore[no-any-return]
    result = np.empty((len(coef), values.shape[1]))
    for row, out in zip(coef, result, strict=True):
        if np.count_nonzero(row):
            np.dot(row, values, out=out)
        else:
            out.fill(0)
    return result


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
