"""What each column holds, from one pass: missing cells, text, levels and extreme values."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from math import isqrt
from numbers import Number, Real
from typing import Any

import numpy as np
import pandas as pd

from causalgraph.data.block import Array, Floats, Ints, Mask
from causalgraph.data.source import Partition, Table
from causalgraph.errors import DataError, listing
from causalgraph.io.cells import native
from causalgraph.parallel import cached_property, in_parallel

MOST_LEVELS = 2000
_EXTREMES = 16
COLUMNS_IN_BLOCK = 10  # so a column must be this many times as long to be worth a thread
_FEW = 8  # so few distinct numbers are found quicker one by one than by sorting or hashing
_ENDS = np.r_[:_EXTREMES, -_EXTREMES:0]


@dataclass(frozen=True, eq=False)
class Extremes:
    """A column's lowest and highest distinct numbers, in order, and how often each occurs."""

    values: Floats = field(default_factory=lambda: np.empty(0))
    counts: Ints = field(default_factory=lambda: np.empty(0, int))
    is_complete: bool = True  # there are no other numbers between them

    @staticmethod
    def of(numbers: Floats) -> Extremes:
        """The extremes of the finite numbers."""
        # Only numbers as far out as the extremes of a few of them can matter.
        if (step := isqrt(len(numbers)) // 8) > 8:
            seen = _counted(numbers[::step])[0]
            if len(seen) > 2 * _EXTREMES:
                is_far = numbers <= seen[_EXTREMES]
                is_far |= numbers >= seen[-_EXTREMES]
                numbers = numbers.compress(is_far)
            elif len(seen) <= _FEW:
                counts = np.array([np.count_nonzero(numbers == value) for value in seen])
                if counts.sum() == len(numbers):
                    return Extremes(seen.astype(float), counts)
        values, counts = _counted(numbers)
        return Extremes._outer(values.astype(float), counts, True)

    def __add__(self, other: Extremes) -> Extremes:
        if not len(self.values):
            return other
        values, places = np.unique(np.append(self.values, other.values), return_inverse=True)
        counts = np.bincount(places, np.append(self.counts, other.counts)).astype(int)
        return Extremes._outer(values, counts, self.is_complete and other.is_complete)

    @property
    def is_untied(self) -> bool:
        """Whether each of the extremes occurs once, as those of measurements do."""
        return not self.is_complete and bool(self.counts.max() == 1)

    def without(self, values: Collection[float]) -> Extremes:
        """The same, less some values."""
        if not values:
            return self
        kept = np.array([value not in values for value in self.values.tolist()], bool)
        return Extremes(self.values[kept], self.counts[kept], self.is_complete)

    @staticmethod
    def _outer(values: Floats, counts: Ints, is_complete: bool) -> Extremes:
        if len(values) <= 2 * _EXTREMES:
            return Extremes(values, counts, is_complete)
        return Extremes(values[_ENDS], counts[_ENDS], False)


def _counted(numbers: Floats) -> tuple[Floats, Ints]:
    """The distinct finite numbers in order, and their counts."""
    values, counts = np.unique(numbers, return_counts=True)
    finite = np.isfinite(values)
    return values[finite], counts[finite]


@dataclass(frozen=True)
class Tally:
    """What one column holds. All but `missing`, `infinite` and `extremes` are of complete rows."""

    missing: int = 0
    infinite: int = 0
    total: float = 0.0  # of the cells that are numbers, or text that spells one
    numbers: int = 0  # how many such cells there are
    is_text: bool = False
    is_category: bool = False
    has_amounts: bool = False  # a fraction, or among text a cell that is itself a number
    word: tuple[object, object] | None = None  # a cell that is no number, and its row
    levels: frozenset[Any] | None = field(default_factory=frozenset)  # None if too many
    order: tuple[Any, ...] = ()  # the categories, if they are ordered
    kind: str = ""  # "M" for dates and "m" for durations, whose numbers are seconds
    extremes: Extremes = field(default_factory=Extremes)
    most: float = MOST_LEVELS  # how many levels are too many to list
    ends: tuple[float, float] = (np.inf, -np.inf)  # the lowest and the highest number
    counts: Counter[Any] = field(default_factory=Counter)  # of the levels, if they are few

    def ordered_levels(self) -> tuple[Any, ...]:
        """The levels in the order of their categories, or else numbers by size and then text."""
        levels = self.levels or frozenset()
        return (*(each for each in self.order if each in levels), *in_order(levels - {*self.order}))

    def __add__(self, other: Tally) -> Tally:
        levels = None if self.levels is None or other.levels is None else self.levels | other.levels
        return Tally(
            self.missing + other.missing,
            self.infinite + other.infinite,
            self.total + other.total,
            self.numbers + other.numbers,
            self.is_text or other.is_text,
            self.is_category or other.is_category,
            self.has_amounts or other.has_amounts,
            self.word or other.word,
            None if levels is None or len(levels) > self.most else levels,
            tuple(dict.fromkeys(self.order + other.order)),
            self.kind or other.kind,
            self.extremes + other.extremes,
            self.most,
            (min(self.ends[0], other.ends[0]), max(self.ends[1], other.ends[1])),
            self.counts + other.counts,
        )


class Cells:
    """One partition of one column: plain numbers, or codes for its distinct values."""

    def __init__(self, column: pd.Series[Any]) -> None:
        self.column = column = native(column)
        self.is_text = column.dtype.kind not in "biufMm"
        self.values: Array
        self.missing: Mask | None
        if self.is_text:
            self.values, self.distinct = self._coded
            blank = np.array([*(value == "" for value in self.distinct), True])
            self.missing = blank[self.values]
        else:
            self.values = _numbers(column)
            with np.errstate(invalid="ignore", over="ignore"):
                self.sum = float(np.einsum("i->", self.values, dtype=float))  # quicker than sum
            self.missing = None if np.isfinite(self.sum) else np.isnan(self.values)

    def numbers(self) -> Floats:
        """The cells as numbers, with NaN where one is missing or is other text."""
        if not self.is_text:
            return np.asarray(self.values, float)
        spelled = pd.to_numeric(pd.Series(self.distinct, dtype=object), errors="coerce")
        return np.append(spelled.to_numpy(float, na_value=np.nan), np.nan)[self.values]

    def mapped(self, value_of: Mapping[Any, Any], absent: Any) -> Array:
        """Each cell's entry in `value_of`; `absent` for the others."""
        codes, distinct = self.coded()
        return np.array([*(value_of.get(value, absent) for value in distinct), absent]).take(codes)

    def coded(self) -> tuple[Ints, list[Any]]:
        """Each cell's code, -1 if it is missing, and the value that each code stands for."""
        return self._coded

    @cached_property
    def _coded(self) -> tuple[Ints, list[Any]]:
        is_plain = self.column.dtype in (np.int64, np.float64) and self.missing is None
        # A float holds such whole numbers exactly, so the extremes are the values themselves.
        if is_plain and len(few := self._extremes.values) <= _FEW and (abs(few) < 2**53).all():
            codes, few = np.zeros(len(self.values), np.int8), few.astype(self.values.dtype)
            for value in few[1:]:
                codes += self.values >= value
            return codes, few.tolist()
        return _factorized(self.column)

    @cached_property
    def _extremes(self) -> Extremes:
        return Extremes.of(self.numbers() if self.is_text else self.values)

    def tally(self, complete: Mask | None, with_levels: bool, most: float = MOST_LEVELS) -> Tally:
        """Count the cells. Levels are listed for text, and for numbers `with_levels`."""
        missing = 0 if self.missing is None else int(self.missing.sum())
        rows = slice(None) if complete is None else complete
        with_levels = with_levels or self.is_text
        levels = self._levels(rows, most) if with_levels else frozenset()
        dtype, extremes = self.column.dtype, self._extremes
        numbers = self.numbers() if self.is_text else self.values
        infinite, word = 0, None
        if self.missing is None and complete is None:
            counted, ends, total = numbers, extremes.values, self.sum
        else:
            infinite = int(np.isinf(numbers).sum())
            counted = ends = (kept := numbers[rows])[np.isfinite(kept)]
            total = float(counted.sum())
            if self.is_text and self.missing is not None:
                words = np.isnan(numbers) & ~self.missing & (True if complete is None else complete)
                if words.any():
                    word = self.column.iloc[first := int(words.argmax())], self.column.index[first]
        return Tally(
            missing,
            infinite,
            total,
            len(counted),
            is_text=self.is_text and missing < len(numbers),
            is_category=isinstance(dtype, pd.CategoricalDtype),
            has_amounts=with_levels and self._has_amounts(counted),
            word=word,
            levels=levels,
            order=tuple(self.column.cat.categories.tolist())
            if getattr(dtype, "ordered", False)
            else (),
            kind=dtype.kind if dtype.kind in "Mm" else "",
            extremes=extremes,
            most=most,
            ends=(float(ends.min()), float(ends.max())) if len(ends) else Tally.ends,
            counts=self._counts(rows) if levels else Counter(),
        )

    def _counts(self, rows: slice | Mask) -> Counter[Any]:
        codes, distinct = self.coded()
        counts: Counter[Any] = Counter()
        for code, level in enumerate(distinct if len(distinct) <= _FEW else ()):
            counts[level] += int(np.count_nonzero(codes[rows] == code))
        return counts

    def _has_amounts(self, numbers: Floats) -> bool:
        if self.is_text and any(isinstance(value, Number) for value in self.distinct):
            return True
        return self.column.dtype.kind not in "biu" and bool((numbers != numbers.round()).any())

    def _levels(self, rows: slice | Mask, most: float) -> frozenset[Any] | None:
        if not self.is_text:
            head = self.values[rows][: 2 * MOST_LEVELS]
            if len(pd.unique(head)) > most:  # spares a long dose the full count
                return None
        codes, distinct = self.coded()
        found = range(len(distinct)) if isinstance(rows, slice) else pd.unique(codes[rows]).tolist()
        used = [code for code in found if code >= 0]
        return None if len(used) > most else frozenset(distinct[i] for i in used) - {""}


Reader = Callable[[Partition], Mapping[str, Cells]]


def cells_reader(table: Table, names: Sequence[str]) -> Reader:
    """What gives a partition's cells. A frame in memory is read only once."""

    def read(frame: Partition) -> dict[str, Cells]:
        columns = [frame[name] for name in names]
        return dict(
            zip(names, in_parallel(Cells, columns, len(frame) / COLUMNS_IN_BLOCK), strict=True)
        )

    if table.held is None:
        return read
    cells = read(table.held)
    return lambda _: cells


def survey(
    table: Table,
    names: Sequence[str],
    with_levels: Collection[str],
    gappy: Sequence[str] = (),
    read: Reader | None = None,
    wide: Collection[str] = (),
) -> tuple[int, int, dict[str, Tally]]:
    """The number of rows, the number complete but for `gappy` columns, and each column's tally.

    The levels of `wide` columns are listed however many they are.
    """
    cells_of = read or cells_reader(table, names)
    most = {name: np.inf if name in wide else MOST_LEVELS for name in names}

    def part(frame: Partition) -> tuple[int, int, tuple[Tally, ...]]:
        cells = cells_of(frame)
        complete = complete_rows(cells, gappy)

        def tally(name: str) -> Tally:
            return cells[name].tally(complete, name in with_levels, most[name])

        tallies = tuple(in_parallel(tally, names, len(frame) / COLUMNS_IN_BLOCK))
        return len(frame), len(frame) if complete is None else int(complete.sum()), tallies

    n_given, n, tallies = table.total(part)
    return n_given, n, dict(zip(names, tallies, strict=True))


def require_numbers(name: str, tally: Tally, way_out: str = "") -> None:
    """Raise if a cell of the column is text that spells no number."""
    if tally.word:
        cell, row = tally.word
        raise DataError(
            f"The column {name!r} should hold numbers, but row {row} has {cell!r}. Correct such "
            f"cells, or pass missing_codes={ {name: [cell]} } with missing='drop'.{way_out}"
        )


def complete_rows(cells: Mapping[str, Cells], optional: Collection[str] = ()) -> Mask | None:
    """Which rows have every column but the optional ones; None if all do."""
    gaps = [c.missing for n, c in cells.items() if c.missing is not None and n not in optional]
    if not any(gap.any() for gap in gaps):
        return None
    complete: Mask = ~np.logical_or.reduce(gaps)
    return complete


def refuse_gaps(tallies: Mapping[str, Tally], allowed: Collection[str], way_out: str) -> None:
    """Raise if a column has infinite values, or missing ones without being `allowed` them."""
    if infinite := [f"{name} ({t.infinite:,})" for name, t in tallies.items() if t.infinite]:
        raise DataError(
            f"There are infinite values in {listing(infinite)}. Correct them, or make them "
            "missing and pass missing='drop'."
        )
    for name, tally in tallies.items():
        if tally.total and not 1e-60 < abs(tally.total) < 1e60:  # squared cubes would overflow
            raise DataError(f"The values of {name!r} are too far from 1 in size. Change its units.")
    gaps = [f"{n} ({t.missing:,})" for n, t in tallies.items() if t.missing and n not in allowed]
    if gaps:
        error = DataError(f"There are missing values in {listing(gaps, 20)}. {way_out}")
        error.blank = tuple(name for name, tally in tallies.items() if tally.missing)
        raise error


def in_order(levels: Collection[Any]) -> tuple[Any, ...]:
    """Levels sorted: numbers by size, then the rest as text."""
    if (kinds := {*map(type, levels)}) <= {int, float} or kinds == {str}:
        return tuple(sorted(levels))
    return tuple(
        sorted(levels, key=lambda v: (0, v, "") if isinstance(v, Real) else (1, 0, str(v)))
    )


def _factorized(column: pd.Series[Any]) -> tuple[Ints, list[Hashable]]:
    plain = isinstance(column.dtype, np.dtype) and column.dtype.kind in "biuf"
    try:
        codes, distinct = pd.factorize(column.to_numpy() if plain else column)
    except (TypeError, NotImplementedError) as error:
        raise DataError(
            f"The cells of {column.name!r} hold lists or other compound values. "
            "Give each cell one number or one word."
        ) from error
    return codes.astype(np.min_scalar_type(-len(distinct) - 1)), [
        value.strip() if isinstance(value, str) else value for value in distinct.tolist()
    ]


def _numbers(column: pd.Series[Any]) -> Array:
    if column.dtype.kind == "M":
        column = column - pd.Timestamp(0, unit="s", tz=column.dt.tz).as_unit("s")
    if column.dtype.kind == "m":
        column = column.dt.total_seconds()
    if isinstance(column.dtype, np.dtype):
        return np.asarray(column.to_numpy(), None if column.dtype.kind in "iu" else float)
    return column.to_numpy(float, na_value=np.nan)
