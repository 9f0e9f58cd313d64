"""The user's data, whatever their kind: a frame of some library, a query or a file."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol

import pandas as pd
import pyarrow as pa

from causalgraph.data.block import Mask
from causalgraph.data.queries import Query, is_query
from causalgraph.data.strata import SamplingDesign
from causalgraph.data.streams import Stream, dask_stream, is_large, parquet_stream
from causalgraph.data.table import Table, present
from causalgraph.errors import DataError
from causalgraph.io.cells import ColumnInfo, Rule, filled, normalise
from causalgraph.io.file import DataFileError, File, Stored, from_arrow, reading
from causalgraph.io.formats import read_columns
from causalgraph.io.layout import Wanted
from causalgraph.io.parquet import is_parquet, parquet_files
from causalgraph.parallel import cached_property

Names = Sequence[str]


class Source(Protocol):
    """Data that give the same columns whenever they are asked, during an estimate or after."""

    def table(
        self, columns: Names, optional: Names = (), identifiers: Names = (), local: Names = ()
    ) -> Table:
        """These columns and the optional ones that exist, normalised.

        `identifiers` keep their spelling, and `local` times stay on their own clock.
        """

    def narrowed(self, columns: Names) -> Source:
        """A source that holds only those of the named columns that exist."""

    def with_rows(self, frame: pd.DataFrame) -> Source:
        """A source for a frame made from this one's tables, which keeps their notes and labels."""

    def design(self, strata: str | None, cluster: str | None) -> SamplingDesign:
        """The strata and clusters of all the user's rows, whichever of them this source keeps."""


def open_source(
    data: object, rules: Mapping[str, Rule] | None = None, expected: Names | None = None
) -> Source:
    """The source for what a user passed as `data`, with what the user says of some columns.

    A query fetches only the `expected` columns, if they are given, until others are asked for.
    """
    if isinstance(data, Subgroup):
        return replace(data, source=open_source(data.source, rules))
    source = data if isinstance(data, _Data) else _Data(_store(data, expected))
    return source if rules is None else replace(source, rules=rules, designs={})


@dataclass(frozen=True, eq=False)
class Subgroup:
    """The rows of a source that `keep` marks, from their values in one column."""

    source: Source
    column: str
    keep: Callable[[pd.DataFrame], Mask]
    words: str = ""  # of an eligibility criterion, such as "age is at least 40"
    level: Any = None  # of a subgroup of `by`

    @cached_property
    def counts(self) -> tuple[int, int, int]:
        """How many rows are kept, how many are not, and how many of those are blank."""
        column, keep = self.column, self.keep

        def part(frame: pd.DataFrame, _: object) -> tuple[int, int, int]:
            kept = int(keep(frame).sum())
            return kept, len(frame) - kept, int(frame[column].isna().sum())

        return self.source.table([column]).sum(part) or (0, 0, 0)

    @cached_property
    def _kept(self) -> Mask | None:
        """The rows, if they are in memory. The column may be asked for later in another role."""
        frame = self.source.table([self.column]).frame
        return None if frame is None else self.keep(frame)

    def table(
        self, columns: Names, optional: Names = (), identifiers: Names = (), local: Names = ()
    ) -> Table:
        if (kept := self._kept) is not None and len(columns):
            return self.source.table(columns, optional, identifiers, local).where(lambda _: kept)
        columns = [*columns, self.column]
        return self.source.table(columns, optional, identifiers, local).where(self.keep)

    def narrowed(self, columns: Names) -> Source:
        return replace(self, source=self.source.narrowed([*columns, self.column]))

    def with_rows(self, frame: pd.DataFrame) -> Source:
        return self.source.with_rows(frame)

    def design(self, strata: str | None, cluster: str | None) -> SamplingDesign:
        return self.source.design(strata, cluster)


@dataclass(frozen=True, eq=False)
class Completed:
    """A source in memory with some columns replaced: one imputation of their blanks."""

    source: Source
    columns: Mapping[str, pd.Series[Any]]
    blanks: tuple[str, ...] = ()  # in words, such as "income (62 blanks)"

    def table(
        self, columns: Names, optional: Names = (), identifiers: Names = (), local: Names = ()
    ) -> Table:
        table = self.source.table(columns, optional, identifiers, local)
        assert table.frame is not None
        values = {name: self.columns.get(name, table.frame[name]) for name in table.columns}
        return replace(table, frame=pd.DataFrame(values, copy=False))

    def narrowed(self, columns: Names) -> Source:
        return replace(self, source=self.source.narrowed(columns))

    def with_rows(self, frame: pd.DataFrame) -> Source:
        return self.source.with_rows(frame)

    def design(self, strata: str | None, cluster: str | None) -> SamplingDesign:
        return self.source.design(strata, cluster)


def everyone(source: Source) -> Source:
    """The source before any rows were chosen from it."""
    return everyone(source.source) if isinstance(source, Subgroup) else source


def as_given(source: Source) -> Source:
    """The source with its blanks, as it was before any imputation."""
    if isinstance(source, Subgroup) and (inner := as_given(source.source)) is not source.source:
        return replace(source, source=inner)
    return source.source if isinstance(source, Completed) else source


def criteria_of(source: Source) -> list[Subgroup]:
    """The eligibility criteria that a source applies, in their order."""
    if not isinstance(source, Subgroup):
        return criteria_of(source.source) if isinstance(source, Completed) else []
    return criteria_of(source.source) + [source] * bool(source.words)


@dataclass(frozen=True, eq=False)
class _Data:
    """A store of columns behind the normaliser, which sees each of them once."""

    store: _Store
    rules: Mapping[str, Rule] = field(default_factory=dict)
    # By name and rule, a column or a stream's recoding of it; None if the column is absent.
    cache: dict[tuple[str, Rule], tuple[Any, ColumnInfo] | None] = field(default_factory=dict)
    normalised: Mapping[str, ColumnInfo] = field(default_factory=dict)  # already so in the store
    designs: dict[object, SamplingDesign] = field(default_factory=dict)

    def table(
        self, columns: Names, optional: Names = (), identifiers: Names = (), local: Names = ()
    ) -> Table:
        # Columns with a rule must exist, so that a misspelt name cannot pass unnoticed.
        required = list(dict.fromkeys([*columns, *self.rules]))
        rules = {name: self.rules.get(name, Rule()) for name in [*required, *optional]}
        rules |= {name: replace(rules[name], kind="local") for name in local}
        rules |= {n: replace(rules[n], kind="identifiers") for n in identifiers if n in rules}
        codes = [name for name, rule in rules.items() if rule.kind in ("codes", "identifiers")]
        wanted = Wanted(required, [name for name in rules if name not in required], codes)
        with self.store.naming_errors():
            stream = self.store.stream(wanted)
            unread = {
                name: rule
                for name, rule in rules.items()
                if not self.cache.get((name, rule))
                and (name in required or (name, rule) not in self.cache)
            }
            if unread:
                read = stream.recodings(unread) if stream else self._read(wanted, unread)
                self.cache.update({(name, rule): read.get(name) for name, rule in unread.items()})
        found = {n: each for n in [*columns, *optional] if (each := self.cache[n, rules[n]])}
        values = {name: each[0] for name, each in found.items()}
        info = {name: each[1] for name, each in found.items()}
        if stream:
            return Table(tuple(found), None, stream.recoded(values), info)
        # Arrays spare pandas the aligning of equal indexes, which is slow for a small frame.
        index = next((each.index for each in values.values()), None)
        arrays = {name: v if v.dtype == object else v.array for name, v in values.items()}
        frame = pd.DataFrame(arrays, index, copy=False)
        return Table(tuple(found), frame, None, info, isinstance(self.store, _Frame))

    def narrowed(self, columns: Names) -> Source:
        return _Data(
            self.store.narrowed(columns),
            {name: rule for name, rule in self.rules.items() if name in columns},
            {key: read for key, read in self.cache.items() if key[0] in columns},
            {name: info for name, info in self.normalised.items() if name in columns},
            self.designs,
        )

    def with_rows(self, frame: pd.DataFrame) -> Source:
        known = {name: read[1] for (name, _), read in self.cache.items() if read}
        return _Data(_Frame(frame), normalised={**self.normalised, **known}, designs=self.designs)

    def design(self, strata: str | None, cluster: str | None) -> SamplingDesign:
        names = list(filter(None, [strata, cluster]))
        if (strata, cluster) not in self.designs:
            table = self.table(names, identifiers=names)
            self.designs[strata, cluster] = SamplingDesign.of(table, strata, cluster)
        return self.designs[strata, cluster]

    def _read(self, wanted: Wanted, rules: Mapping[str, Rule]) -> dict[str, Any]:
        stored = self.store.load(wanted)
        read = {
            name: (stored[name].values, self.normalised[name])
            if name in self.normalised
            else _normalised(name, stored.pop(name), rule)
            for name, rule in rules.items()
            if name in stored
        }
        if isinstance(self.store, _File):
            pa.default_memory_pool().release_unused()  # or numpy could not reuse it
        return read


def _normalised(name: str, stored: Stored, rule: Rule) -> tuple[pd.Series[Any], ColumnInfo]:
    values, info = normalise(name, stored, rule)
    return filled(name, stored, values, rule, info), info


def _store(data: Any, expected: Names | None) -> _Store:
    if isinstance(data, pd.DataFrame):
        # pandas copies on write, so this costs nothing and no later edit reaches it.
        frame = data.copy(deep=False)
        if frame.columns.dtype.kind in "iu":  # a graph's names are text
            frame.columns = frame.columns.astype(str)
        for name in set(filter(None, data.index.names)).difference(frame.columns):
            frame[name] = data.index.get_level_values(name)  # type: ignore[arg-type]
        return _Frame(frame)
    if isinstance(data, str | os.PathLike | File):
        file = data if isinstance(data, File) else File(Path(data))
        with reading(file.location):
            is_streamed = file.location.exists() and is_parquet(file.location) and is_large(file)
            return _File(file, _stamp(file), is_streamed)
    if is_query(data):
        return _Query(Query(data, expected))
    if hasattr(data, "to_delayed") and hasattr(data, "columns"):
        is_indexed = data.index.name is not None and data.index.name not in data.columns
        return _Dask(data.reset_index() if is_indexed else data.copy())
    if hasattr(data, "__arrow_c_stream__"):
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
        return _Frame(table)
    raise DataError(
        "The data must be a pandas, Polars, Arrow or Dask frame, a DuckDB relation, an Arrow "
        f"stream or the path of a file, not a {type(data).__name__}."
    )


class _Store:
    """Where columns are kept: they are either streamed, or loaded."""

    def stream(self, wanted: Wanted) -> Stream | None:
        return None

    def load(self, wanted: Wanted) -> dict[str, Stored]:
        raise NotImplementedError

    def narrowed(self, columns: Names) -> _Store:
        return self

    def naming_errors(self) -> AbstractContextManager[None]:
        return nullcontext()


@dataclass(frozen=True, eq=False)
class _Frame(_Store):
    data: Any  # a pandas frame or an Arrow table

    def load(self, wanted: Wanted) -> dict[str, Stored]:
        if isinstance(self.data, pd.DataFrame):
            names = present(self.data.columns.tolist(), wanted.columns, wanted.optional)
            return {name: Stored(self.data[name]) for name in names}
        names = present(self.data.column_names, wanted.columns, wanted.optional)
        rows = pd.RangeIndex(len(self.data))
        return {name: Stored(from_arrow(self.data[name], rows)) for name in names}

    def narrowed(self, columns: Names) -> _Store:
        if isinstance(self.data, pd.DataFrame):
            return _Frame(self.data.loc[:, self.data.columns.isin(columns)])
        return _Frame(self.data.select(present(self.data.column_names, (), columns)))


@dataclass(frozen=True, eq=False)
class _Query(_Store):
    query: Query

    def load(self, wanted: Wanted) -> dict[str, Stored]:
        return _Frame(self.query.table(wanted.columns, wanted.optional)).load(wanted)

    def narrowed(self, columns: Names) -> _Store:
        return _Frame(self.query.table((), columns)).narrowed(columns)


@dataclass(frozen=True, eq=False)
class _Dask(_Store):
    data: Any

    def stream(self, wanted: Wanted) -> Stream:
        names = present(list(self.data.columns), wanted.columns, wanted.optional)
        return dask_stream(self.data[names])

    def narrowed(self, columns: Names) -> _Store:
        return _Dask(self.data[present(list(self.data.columns), (), columns)])


@dataclass(frozen=True, eq=False)
class _File(_Store):
    file: File
    stamp: object
    is_streamed: bool

    def stream(self, wanted: Wanted) -> Stream | None:
        if not self.is_streamed:
            return None
        self._require_unchanged()
        return parquet_stream(self.file, wanted, self._require_unchanged)

    def load(self, wanted: Wanted) -> dict[str, Stored]:
        self._require_unchanged()
        return read_columns(self.file, wanted)

    def naming_errors(self) -> AbstractContextManager[None]:
        return reading(self.file.location)

    def _require_unchanged(self) -> None:
        if _stamp(self.file) != self.stamp:
            raise DataFileError(f"{self.file.path} has changed since the estimate. Estimate again.")


def _stamp(file: File) -> object:
    paths = parquet_files(file.location)
    return [(each.stat().st_size, each.stat().st_mtime_ns) for each in paths if each.exists()]
