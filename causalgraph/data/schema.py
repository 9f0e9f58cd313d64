"""One look at every cell: what is missing, what is text, and which levels there are."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from numbers import Number, Real
from typing import Any, cast

import numpy as np
import pandas as pd

from causalgraph.data.block import Array, Floats, Ints, Mask
from causalgraph.errors import DataError, listing

MOST_LEVELS = 2000


@dataclass(frozen=True)
class Tally:
    """What one column holds. All but `missing` and `infinite` is about the complete rows."""

    missing: int = 0
    infinite: int = 0
    total: float = 0.0  # of the cells that are numbers, or text that spells one
    numbers: int = 0  # how many such cells there are
    is_text: bool = False
    is_category: bool = False
    has_amounts: bool = False  # a fraction, or among text a cell that is itself a number
    word: tuple[object, object] | None = None  # a cell that is no number, and its row
    levels: frozenset[Any] | None = field(default_factory=frozenset)  # None if too many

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
            None if levels is None or len(levels) > MOST_LEVELS else levels,
        )


class Cells:
    """One partition of one column: plain numbers, or codes for its distinct values."""

    def __init__(self, column: pd.Series[Any]) -> None:
        self.column = column = _native(column)
        self.is_text = column.dtype.kind not in "biufMm"
        self.values: Array
        self.missing: Mask | None
        if self.is_text:
            self.values, self.distinct = self._coded
            blank = np.array([*(value == "" for value in self.distinct), True])
            self.missing = blank[self.values]
        else:
            self.values = _floats(column)
            with np.errstate(invalid="ignore", over="ignore"):
                self.sum = float(self.values.sum())
            self.missing = None if np.isfinite(self.sum) else np.isnan(self.values)

    def numbers(self) -> Floats:
        """The cells as numbers, with NaN where one is missing or is other text."""
        if not self.is_text:
            return self.values
        spelled = pd.to_numeric(pd.Series(self.distinct, dtype=object), errors="coerce")
        return np.append(spelled.to_numpy(float, na_value=np.nan), np.nan)[self.values]

    def mapped(self, value_of: Mapping[Any, Any], absent: Any) -> Array:
        """Each cell's entry in `value_of`; `absent` for the others."""
        codes, distinct = self.coded()
        return np.array([*(value_of.get(value, absent) for value in distinct), absent])[codes]

    def coded(self) -> tuple[Ints, list[Any]]:
        """Each cell's code, -1 if it is missing, and the value that each code stands for."""
        return self._coded

    @cached_property
    def _coded(self) -> tuple[Ints, list[Any]]:
        return _factorized(self.column)

    def tally(self, complete: Mask | None, with_levels: bool) -> Tally:
        """Count the cells. Levels are listed for text, and for numbers `with_levels`."""
        missing = 0 if self.missing is None else int(self.missing.sum())
        rows = slice(None) if complete is None else complete
        levels = self._levels(rows) if with_levels or self.is_text else frozenset()
        if self.missing is None and complete is None:
            has_amounts = with_levels and self._has_amounts(self.values)
            return Tally(
                total=self.sum, numbers=len(self.values), has_amounts=has_amounts, levels=levels
            )
        numbers = self.numbers()
        finite = np.isfinite(numbers)
        counted = numbers[finite if complete is None else finite & complete]
        words = np.isnan(numbers) & ~self.missing if self.missing is not None else ~finite
        first = np.flatnonzero(words if complete is None else words & complete)[:1]
        return Tally(
            missing,
            int(np.isinf(numbers).sum()),
            float(counted.sum()),
            len(counted),
            self.is_text and missing < len(numbers),
            isinstance(self.column.dtype, pd.CategoricalDtype),
            (with_levels or self.is_text) and self._has_amounts(counted),
            next(iter(zip(self.column.iloc[first], self.column.index[first], strict=True)), None),
            levels,
        )

    def _has_amounts(self, numbers: Floats) -> bool:
        if self.is_text and any(isinstance(value, Number) for value in self.distinct):
            return True
        return self.column.dtype.kind not in "biu" and bool((numbers != numbers.round()).any())

    def _levels(self, rows: slice | Mask) -> frozenset[Any] | None:
        if not self.is_text:
            head = self.values[rows][: 2 * MOST_LEVELS]
            if len(pd.unique(head)) > MOST_LEVELS:  # spares a long dose the full count
                return None
        codes, distinct = self.coded()
        is_whole = isinstance(rows, slice)
        used = (
            range(len(distinct)) if is_whole else np.flatnonzero(np.bincount(codes[rows] + 1)[1:])
        )
        return None if len(used) > MOST_LEVELS else frozenset(distinct[i] for i in used) - {""}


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
        raise DataError(f"There are missing values in {listing(gaps, 20)}. {way_out}")


def in_order(levels: Collection[Any]) -> tuple[Any, ...]:
    """Levels sorted: numbers by size, then the rest as text."""
    return tuple(
        sorted(levels, key=lambda v: (0, v, "") if isinstance(v, Real) else (1, 0, str(v)))
    )


def _native(column: pd.Series[Any]) -> pd.Series[Any]:
    """The column in a type of numpy's, where it holds Arrow's dates or Python's objects."""
    if isinstance(column.dtype, pd.ArrowDtype) and column.dtype.kind in "Mm":
        kind = "datetime64[us]" if column.dtype.kind == "M" else "timedelta64[us]"
        return pd.Series(
            np.asarray(cast("Any", column.array).__arrow_array__()).astype(kind),
            column.index,
            name=column.name,
        )
    if column.dtype != object:
        return column
    if pd.api.types.infer_dtype(column) in ("date", "datetime"):
        return pd.to_datetime(column, utc=True).dt.tz_localize(None)
    return column.infer_objects()


def _factorized(column: pd.Series[Any]) -> tuple[Ints, list[Hashable]]:
    plain = isinstance(column.dtype, np.dtype) and column.dtype.kind in "biuf"
    try:
        codes, distinct = pd.factorize(column.to_numpy() if plain else column)
    except (TypeError, NotImplementedError) as error:
        raise DataError(
            f"The cells of {column.name!r} hold lists or other compound values. "
            "Give each cell one number or one word."
        ) from error
    return codes, [
        value.strip() if isinstance(value, str) else value for value in distinct.tolist()
    ]


def _floats(column: pd.Series[Any]) -> Floats:
    if column.dtype.kind == "M":
        column = column - pd.Timestamp(0, tz=column.dt.tz)
    if column.dtype.kind == "m":
        column = column.dt.total_seconds()
    if isinstance(column.dtype, np.dtype):
        return np.asarray(column.to_numpy(), dtype=float)
    return column.to_numpy(float, na_value=np.nan)
