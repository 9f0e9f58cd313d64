"""Tables too large for memory: Parquet read in batches, and Dask frames computed where they lie."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from causalgraph.data.block import Ints, total
from causalgraph.data.table import Scan
from causalgraph.display.progress import progress
from causalgraph.errors import DataError
from causalgraph.io.cells import ColumnInfo, Rule, distinct_text, filled, is_text, normalise
from causalgraph.io.file import File, Stored
from causalgraph.io.layout import Wanted
from causalgraph.io.parquet import BATCH_ROWS, batches, row_counts, stored_columns

Part = Callable[[Mapping[str, Stored], Ints], Any]

MOST_LOADED_ROWS = 1_000_000  # a Parquet file up to this long is loaded, so every method takes it
_MOST_DISTINCT = 100_000
_FAN_IN = 16


@dataclass(frozen=True, eq=False)
class Stream:
    """Partitions of stored columns."""

    example: Mapping[str, Stored]  # shows each column's type
    sum: Callable[[Part], Any]  # adds up `part(columns, positions)` over the partitions

    def recodings(self, rules: Mapping[str, Rule]) -> dict[str, tuple[Recoding, ColumnInfo]]:
        """How to normalise each of these columns that exists, and what that changes in all."""
        found = {n: (Recoding(n, rules[n]), ColumnInfo()) for n in rules if n in self.example}
        text = [name for name in found if is_text(self.example[name].values)]
        local = [name for name in found if rules[name].missing and name not in text]
        counted = self.sum(lambda part, _: tuple(_Counts.of(part[n]) for n in text)) if text else ()
        for name, seen in zip(text, counted, strict=True):
            if seen.counts is None:
                local.append(name)
                continue
            cells: Any = pd.Series(seen.counts.index, dtype="str")
            if seen.is_category:
                cells = cells.astype(pd.CategoricalDtype(pd.Index(cells), seen.is_ordered))
            stored = replace(self.example[name], values=cells)
            values, info = normalise(name, stored, rules[name], seen.counts.to_numpy())
            found[name] = Recoding(name, rules[name], pa.array(seen.counts.index), values), info
        if local:
            changes = self.sum(
                lambda part, _: tuple(normalise(n, part[n], rules[n])[1] for n in local)
            )
            found |= {n: (found[n][0], info) for n, info in zip(local, changes, strict=True)}
        for name in [name for name in found if rules[name].fill is not None]:
            recoding, info = found[name]
            aliases = normalise(name, self.example[name], rules[name])[1].aliases | info.aliases
            recoding = replace(recoding, aliases=aliases)
            found[name] = recoding, info + self.sum(recoding.fills)
        return found

    def recoded(self, recodings: Mapping[str, Recoding]) -> Scan:
        """A scan of the normalised partitions."""

        def frame(part: Mapping[str, Stored]) -> pd.DataFrame:
            return pd.DataFrame({n: each(part[n]) for n, each in recodings.items()}, copy=False)

        return lambda apply: self.sum(lambda part, rows: apply(frame(part), rows))


@dataclass(frozen=True, eq=False)
class Recoding:
    """Normalises a partition's column: as the whole column's distinct cells were, or on its own."""

    name: str
    rule: Rule
    cells: pa.Array | None = None
    values: pd.Series[Any] | None = None
    aliases: dict[Any, Any] = field(default_factory=dict)  # by which a fill may name a level

    def __call__(self, stored: Stored, info: ColumnInfo | None = None) -> pd.Series[Any]:
        info = info or ColumnInfo(aliases=self.aliases)
        return filled(self.name, stored, self._normalised(stored), self.rule, info)

    def fills(self, part: Mapping[str, Stored], _: Ints) -> ColumnInfo:
        """The count of a partition's blanks that are filled."""
        self(part[self.name], info := ColumnInfo(aliases=self.aliases))
        return info

    def _normalised(self, stored: Stored) -> pd.Series[Any]:
        if self.cells is None or self.values is None:
            return normalise(self.name, stored, self.rule)[0]
        codes, distinct = distinct_text(stored.values)
        places = pc.index_in(distinct, self.cells.cast(distinct.type)).fill_null(-1).to_numpy()
        values = self.values.array.take(np.append(places, -1)[codes], allow_fill=True)
        return pd.Series(values, stored.values.index)


@dataclass(frozen=True)
class _Counts:
    """How often each distinct cell of a text column occurs; None if they are too many."""

    counts: pd.Series[int] | None
    is_category: bool
    is_ordered: bool

    @staticmethod
    def of(stored: Stored) -> _Counts:
        codes, cells = distinct_text(stored.values)
        counts = np.bincount(codes[codes >= 0], minlength=len(cells))
        kind = stored.values.dtype
        return _Counts(
            pd.Series(counts, pd.Index(cells, dtype="str"))
            if len(cells) <= _MOST_DISTINCT
            else None,
            isinstance(kind, pd.CategoricalDtype) or not len(cells),
            bool(getattr(kind, "ordered", False)),
        )

    def __add__(self, other: _Counts) -> _Counts:
        counts = None
        if self.counts is not None and other.counts is not None:
            counts = pd.concat([self.counts, other.counts]).groupby(level=0, sort=False).sum()
        return _Counts(
            None if counts is None or len(counts) > _MOST_DISTINCT else counts,
            self.is_category and other.is_category,
            self.is_ordered or other.is_ordered,
        )


def is_large(file: File) -> bool:
    """Whether a Parquet file or folder is streamed."""
    return sum(row_counts(file)) > MOST_LOADED_ROWS


def parquet_stream(file: File, wanted: Wanted, unchanged: Callable[[], None]) -> Stream:
    """A Parquet file or folder in batches. Each pass first calls `unchanged`."""
    steps = sum(max(1, -(-rows // BATCH_ROWS)) for rows in row_counts(file))

    def parts(part: Part) -> Iterator[Any]:
        unchanged()
        start = 0
        for batch in progress(batches(file, wanted), f"Reading {file.location.name}", steps):
            yield part(stored_columns(batch, start), np.arange(start, start := start + len(batch)))

    first = next(batch for batch in batches(file, wanted) if len(batch))
    return Stream(stored_columns(first.take([0]), 0), lambda part: total(parts(part)))


def dask_stream(data: Any) -> Stream:
    """A Dask frame, whose passes run on the active scheduler and bring back only their sum."""
    import dask

    delayed: Any = dask.delayed  # type: ignore[attr-defined]
    partitions = data.to_delayed()
    starts = [0, *accumulate(_computed(delayed([delayed(len)(each) for each in partitions])))]

    def scan(part: Part) -> Any:
        apply = delayed(lambda frame, at: part(_stored(frame), np.arange(at, at + len(frame))))
        sums = list(map(apply, partitions, starts))
        while len(sums) > 1:
            sums = [delayed(total)(sums[i : i + _FAN_IN]) for i in range(0, len(sums), _FAN_IN)]
        return _computed(sums[0])

    return Stream({n: Stored(pd.Series(dtype=kind)) for n, kind in data.dtypes.items()}, scan)


def _stored(frame: pd.DataFrame) -> dict[str, Stored]:
    return {str(name): Stored(column) for name, column in frame.items()}


def _computed(task: Any) -> Any:
    try:
        return task.compute()
    except (OSError, pa.ArrowException) as error:
        raise DataError(
            f"A partition of the Dask frame cannot be read ({error}). Mend or replace its file; "
            "pass the path of a Parquet folder as the data to have the file named."
        ) from error
