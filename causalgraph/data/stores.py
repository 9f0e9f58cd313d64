"""Data other than a pandas frame: Arrow tables, queries and files, and streams of partitions."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from causalgraph.data.block import total
from causalgraph.display.progress import progress
from causalgraph.errors import DataError, listing
from causalgraph.io import DataFileError, File, Wanted, formats, reading
from causalgraph.io.cells import (
    ColumnInfo,
    Rule,
    Stored,
    distinct_text,
    from_arrow,
    is_text,
    normalise,
)
from causalgraph.parallel import in_parallel

Names = Sequence[str]
Rules = Mapping[str, Rule]
Columns = dict[str, tuple[Any, ColumnInfo]]
Part = Callable[[Mapping[str, Stored], int], Any]

MOST_LOADED_ROWS = 1_000_000  # a Parquet file up to this long is loaded, so every method takes it
BATCH_ROWS = 2**16
_MOST_DISTINCT = 100_000
_FAN_IN = 16


class Store:
    """Where the user's columns are kept."""

    header: Sequence[Any] | None = None  # None for a file, whose reader looks for the names
    is_shared = False  # its arrays may be the user's own
    is_counted = True  # the key of a stream's partition is its first position

    def read(self, rules: Rules, required: Names, optional: Names) -> Columns:
        """The columns that have `rules`, normalised, of a table with these other names too."""
        raise NotImplementedError

    def scan(self, names: Names) -> Callable[[Part], Any] | None:
        """For a stream, what adds up `part(columns, key)` over the partitions of these columns."""
        return None

    def narrowed(self, columns: Names) -> Store:
        """A store that holds no other columns in memory."""
        return self


def open_store(data: Any, expected: Names | None) -> Store:
    """The store for what a user passed as `data`."""
    if isinstance(data, str | os.PathLike | File):
        file = data if isinstance(data, File) else File(Path(data))
        with reading(path := file.location):
            is_parquet = path.exists() and formats.is_parquet(path)
            sizes = list(map(formats.row_count, formats.parquet_files(path))) if is_parquet else []
            return _ParquetStream(file, sizes) if sum(sizes) > MOST_LOADED_ROWS else _File(file)
    for methods in [("collect_schema", "collect"), ("sql_query", "project")]:
        if all(hasattr(type(data), name) for name in methods):
            return _Query(data, expected)
    if hasattr(data, "to_delayed") and hasattr(data, "columns"):
        is_indexed = data.index.name is not None and data.index.name not in data.columns
        return _DaskStream(data.reset_index() if is_indexed else data.copy())
    if not hasattr(data, "__arrow_c_stream__"):
        raise DataError(
            "The data must be a pandas, Polars, Arrow or Dask frame, a DuckDB relation, an Arrow "
            f"stream or the path of a file, not a {type(data).__name__}."
        )
    try:
        table = pa.table(data)
    except pa.ArrowException as error:
        raise DataError(
            f"This {type(data).__name__} cannot be read as a table ({error}). Pass a frame of "
            "just the columns that the study needs."
        ) from error
    if not (len(table) or hasattr(data, "__len__")):
        raise DataError(
            "This stream gave no rows. If it was read before, open it again; or read it once "
            "with pyarrow.table(stream), and pass that each time."
        )
    return _Arrow(table)


class _Arrow(Store):
    is_shared = True

    def __init__(self, table: pa.Table) -> None:
        self.table, self.header = table, table.column_names

    def read(self, rules: Rules, *_: Names) -> Columns:
        rows = pd.RangeIndex(len(self.table))
        return {n: normalise(n, Stored(from_arrow(self.table[n], rows)), rules[n]) for n in rules}

    def narrowed(self, columns: Names) -> Store:
        names = self.table.column_names
        return _Arrow(self.table.select([at for at, name in enumerate(names) if name in columns]))


class _Query(Store):
    """A Polars `LazyFrame` or DuckDB relation, whose rows stay the same although a run's may not.

    Its first run fetches the `expected` columns too, or all if none are. A column that is asked for
    later takes another run, which must bring the same rows, in any order.
    """

    header: list[str]

    def __init__(self, query: Any, expected: Names | None) -> None:
        self.query, self.is_polars = query, hasattr(type(query), "collect_schema")
        self.header = query.collect_schema().names() if self.is_polars else query.columns
        self.expected = self.header if expected is None else expected
        self.held: pa.Table | None = None

    def read(self, rules: Rules, *_: Names) -> Columns:
        return self._fetched(list(rules)).read(rules)

    def narrowed(self, columns: Names) -> Store:
        return self._fetched(columns).narrowed(columns)

    def _fetched(self, columns: Names) -> _Arrow:
        """The rows, with those of these columns that exist and any that were fetched before."""
        names = [name for name in dict.fromkeys([*columns, *self.expected]) if name in self.header]
        if (held := self.held) is None:
            self.held = self._run(names)
        elif added := [name for name in names if name not in held.column_names]:
            again = self._run([*held.column_names, *added])
            before, after = _row_hashes(held), _row_hashes(again.select(held.column_names))
            if not np.array_equal(np.sort(before), np.sort(after)):
                raise DataError(
                    f"The query was run again for {listing(added)}, and gave other rows than the "
                    "estimate used. Put the column in the graph, so that it is fetched with the "
                    "rest, or pass the query's result as a frame."
                )
            ranks = np.argsort(np.argsort(before, kind="stable"))
            self.held = again.take(np.argsort(after, kind="stable")[ranks])
        return _Arrow(self.held)

    def _run(self, names: Names) -> pa.Table:
        # Columns are chosen by position, since a name could be read as a pattern or as SQL.
        places = [self.header.index(name) for name in names]
        if self.is_polars:
            import polars

            return self.query.select(polars.nth(places)).collect().to_arrow()
        chosen = self.query.project(", ".join(f"#{place + 1}" for place in places))
        return pa.table(chosen).rename_columns(names)


def _row_hashes(table: pa.Table) -> Any:
    rows = pd.RangeIndex(len(table))
    frame = pd.concat([from_arrow(column, rows) for column in table.columns], axis=1)
    return pd.util.hash_pandas_object(frame, index=False).to_numpy()


class _File(Store):
    """A file that is loaded, and must not change for as long as more of it may be asked for."""

    def __init__(self, file: File) -> None:
        self.file, self.stamp = file, _stamp(file)

    def read(self, rules: Rules, required: Names, optional: Names) -> Columns:
        codes = [name for name, rule in rules.items() if rule.kind in ("codes", "identifiers")]
        wanted = Wanted(required, optional, codes, {*required, *optional} - rules.keys())
        with reading(self.file.location):
            self.require_unchanged()
            stored = formats.read_columns(self.file, wanted)
            read = {n: normalise(n, stored.pop(n), rules[n]) for n in rules if n in stored}
        pa.default_memory_pool().release_unused()  # or numpy could not reuse it
        return read

    def require_unchanged(self) -> None:
        if _stamp(self.file) != self.stamp:
            raise DataFileError(f"{self.file.path} has changed since the estimate. Estimate again.")


def _stamp(file: File) -> object:
    paths = formats.parquet_files(file.location)
    return [(each.stat().st_size, each.stat().st_mtime_ns) for each in paths if each.exists()]


class _Stream(Store):
    """Partitions that are read again on each pass. In place of a column, it gives a `_Recoding`."""

    def scan(self, names: Names) -> Callable[[Part], Any]:
        raise NotImplementedError

    def recodings(self, rules: Rules, example: Mapping[str, Stored]) -> Columns:
        """How to normalise each column, and what that changes.

        That takes one pass over the columns of text and those with missing codes or a fill.
        """
        alone = {name: _Recoding(name, rule) for name, rule in rules.items() if name in example}
        text = [name for name in alone if is_text(example[name].values)]
        ruled = [name for name in alone if rules[name].missing or rules[name].fill is not None]
        seen = self._totals({n: alone[n].changes for n in ruled} | dict.fromkeys(text, _Counts.of))
        seen |= self._totals({n: alone[n].changes for n in text if seen[n].are_too_many})
        return {
            name: each.of_counts(example[name], seen[name])
            if isinstance(seen.get(name), _Counts)
            else (each, seen.get(name, ColumnInfo()))
            for name, each in alone.items()
        }

    def _totals(self, parts: Mapping[str, Callable[[Stored], Any]]) -> dict[str, Any]:
        """For each column, the sum of its own function over the partitions."""
        if not parts:
            return {}
        sums = self.scan(list(parts))(lambda stored, _: tuple(parts[n](stored[n]) for n in parts))
        return dict(zip(parts, sums, strict=True))


@dataclass(frozen=True, eq=False)
class _Recoding:
    """Normalises a partition's column: as the whole column's distinct `cells` were, or alone."""

    name: str
    rule: Rule
    cells: pa.Array | None = None
    values: Any = None  # a pandas array, with a value for each of the cells

    def __call__(self, stored: Stored) -> pd.Series[Any]:
        if self.cells is None:
            return normalise(self.name, stored, self.rule)[0]
        codes, distinct = distinct_text(stored.values)
        distinct = pa.concat_arrays([distinct, pa.nulls(1, distinct.type)])  # for the code -1
        places = pc.index_in(distinct, self.cells).fill_null(-1).to_numpy()
        values = self.values.take(places[codes], allow_fill=True)
        return pd.Series(values, stored.values.index, name=self.name, copy=False)

    def changes(self, stored: Stored) -> ColumnInfo:
        """What normalising a partition alone changes."""
        return normalise(self.name, stored, self.rule)[1]

    def of_counts(self, example: Stored, seen: _Counts) -> tuple[_Recoding, ColumnInfo]:
        """The recoding of a column whose distinct cells are known, and what it changes."""
        text, counts = seen.counts.index.tolist(), seen.counts.to_numpy()
        kind = pd.CategoricalDtype(text, seen.is_ordered) if seen.is_category else "string"
        if seen.blanks:
            text, counts = [*text, None], np.append(counts, seen.blanks)
        stored = replace(example, values=pd.Series(text, dtype=kind))
        values, info = normalise(self.name, stored, self.rule, counts)
        return replace(self, cells=pa.array(text, pa.string()), values=values.array), info


@dataclass(frozen=True)
class _Counts:
    """How often each distinct cell of a text column occurs, until they are too many to list."""

    counts: pd.Series[int]
    blanks: int
    is_category: bool
    is_ordered: bool

    @staticmethod
    def of(stored: Stored) -> _Counts:
        (codes, cells), kind = distinct_text(stored.values), stored.values.dtype
        counts = np.bincount(np.add(codes, 1, dtype=np.intp), None, len(cells) + 1)
        is_category = isinstance(kind, pd.CategoricalDtype) or not len(cells)
        is_ordered = bool(getattr(kind, "ordered", False))
        found = pd.Series(counts[1:], cells.to_pandas())[: _MOST_DISTINCT + 1]
        return _Counts(found, counts[0], is_category, is_ordered)

    @property
    def are_too_many(self) -> bool:
        return len(self.counts) > _MOST_DISTINCT

    def __add__(self, other: _Counts) -> _Counts:
        if self.are_too_many:
            return self
        return _Counts(
            pd.concat([self.counts, other.counts]).groupby(level=0, sort=False).sum(),
            self.blanks + other.blanks,
            self.is_category and other.is_category,
            self.is_ordered or other.is_ordered,
        )


class _ParquetStream(_Stream, _File):
    """A large Parquet file or folder, whose batches are decoded in turn and worked on at once."""

    def __init__(self, file: File, sizes: Sequence[int]) -> None:
        super().__init__(file)
        self.steps = sum(max(1, -(-rows // BATCH_ROWS)) for rows in sizes)

    def read(self, rules: Rules, required: Names, optional: Names) -> Columns:
        with reading(self.file.location):
            first, _ = next(self._batches(Wanted(required, optional), 1), (pa.table({}), 0))
            return self.recodings(rules, formats.stored_columns(first, 0))

    def scan(self, names: Names) -> Callable[[Part], Any]:
        def add_up(part: Part) -> Any:
            batches = self._batches(Wanted(names), BATCH_ROWS)
            sums = in_parallel(lambda each: part(formats.stored_columns(*each), each[1]), batches)
            return total(progress(sums, f"Reading {self.file.location.name}", self.steps))

        return add_up

    def _batches(self, wanted: Wanted, rows: int) -> Iterator[tuple[pa.Table, int]]:
        """Each batch that has rows, with its first position."""
        self.require_unchanged()
        start = 0
        for batch in filter(len, formats.Parquet(self.file, wanted).batches(rows)):
            yield batch, start
            start += len(batch)


class _DaskStream(_Stream):
    """A Dask frame, whose passes run on the active scheduler and bring back only their sum."""

    is_counted = False

    def __init__(self, data: Any) -> None:
        self.data, self.header = data, list(data.columns)

    def read(self, rules: Rules, *_: Names) -> Columns:
        kinds = self.data.dtypes
        return self.recodings(rules, {name: Stored(pd.Series(dtype=kinds[name])) for name in rules})

    def narrowed(self, columns: Names) -> Store:
        return _DaskStream(self.data[[name for name in self.data.columns if name in columns]])

    def scan(self, names: Names) -> Callable[[Part], Any]:
        return partial(_dask_total, self.data[list(names)].to_delayed())


def _dask_total(partitions: Sequence[Any], part: Part) -> Any:
    import dask

    delayed: Any = dask.delayed  # type: ignore[attr-defined]
    apply = delayed(lambda frame, key: part({name: Stored(frame[name]) for name in frame}, key))
    sums = [apply(partition, key) for key, partition in enumerate(partitions)]
    while len(sums) > 1:
        sums = [delayed(total)(sums[i : i + _FAN_IN]) for i in range(0, len(sums), _FAN_IN)]
    try:
        return sums[0].compute()
    except (OSError, pa.ArrowException) as error:
        raise DataError(
            f"A partition of the Dask frame cannot be read ({error}). Mend or replace its file; "
            "pass the path of a Parquet folder as the data to have the file named."
        ) from error
