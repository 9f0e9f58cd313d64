"""The user's data, whatever their kind: a pandas, Polars, Arrow or Dask frame, or a file."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol

import pandas as pd

from causalgraph.data.block import Mask
from causalgraph.data.streams import dask_table, is_large, parquet_table
from causalgraph.data.table import Table, present
from causalgraph.errors import DataError
from causalgraph.io import File, is_parquet, parquet_files, read_table
from causalgraph.io.names import Wanted

Names = Sequence[str]


class Source(Protocol):
    """Data that give the same columns whenever they are asked, during an estimate or after."""

    def table(self, columns: Names, optional: Names = (), identifiers: Names = ()) -> Table:
        """These columns, and the optional ones that exist. `identifiers` are never tidied."""

    def narrowed(self, columns: Names) -> Source:
        """A source that holds only those of the named columns that exist."""


def open_source(data: object) -> Source:
    """The source for what a user passed as `data`."""
    if isinstance(data, _Frame | _Dask | _File | Subgroup):
        return data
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
        return _File(file, _stamp(file))
    if hasattr(data, "to_delayed") and hasattr(data, "columns"):
        return _Dask(data.copy())  # type: ignore[attr-defined]
    if hasattr(data, "__arrow_c_stream__"):
        import pyarrow

        try:
            return _Frame(pyarrow.table(data))
        except pyarrow.ArrowException as error:
            raise DataError(
                f"This {type(data).__name__} cannot be read as a table ({error}). Pass a frame of "
                "just the columns that the study needs."
            ) from error
    raise DataError(
        "The data must be a pandas, Polars, Arrow or Dask frame, or the path of a file, "
        f"not a {type(data).__name__}." + " Call .collect() on it first." * hasattr(data, "collect")
    )


@dataclass(frozen=True, eq=False)
class Subgroup:
    """The rows of a source that `keep` marks, from their values in one column."""

    source: Source
    column: str
    keep: Callable[[pd.DataFrame], Mask]

    def table(self, columns: Names, optional: Names = (), identifiers: Names = ()) -> Table:
        return self.source.table([*columns, self.column], optional, identifiers).where(self.keep)

    def narrowed(self, columns: Names) -> Source:
        return replace(self, source=self.source.narrowed([*columns, self.column]))


@dataclass(frozen=True, eq=False)
class _Frame:
    data: Any  # a pandas frame or an Arrow table

    def table(self, columns: Names, optional: Names = (), identifiers: Names = ()) -> Table:
        if isinstance(self.data, pd.DataFrame):
            return Table.of(
                self.data, present(self.data.columns.tolist(), columns, optional), is_shared=True
            )
        chosen = present(self.data.column_names, columns, optional)
        frame = self.data.select(chosen).to_pandas(
            date_as_object=False, split_blocks=True, ignore_metadata=True
        )
        return Table.of(frame, chosen, is_shared=True)

    def narrowed(self, columns: Names) -> Source:
        if isinstance(self.data, pd.DataFrame):
            return _Frame(self.data.loc[:, self.data.columns.isin(columns)])
        return _Frame(self.data.select(present(self.data.column_names, (), columns)))


@dataclass(frozen=True, eq=False)
class _Dask:
    data: Any

    def table(self, columns: Names, optional: Names = (), identifiers: Names = ()) -> Table:
        return dask_table(self.data, present(list(self.data.columns), columns, optional))

    def narrowed(self, columns: Names) -> Source:
        return _Dask(self.data[present(list(self.data.columns), (), columns)])


@dataclass(frozen=True, eq=False)
class _File:
    file: File
    stamp: object
    # The columns read so far, by name and by whether as identifiers; None for one that is absent.
    read: dict[tuple[str, bool], pd.Series[Any] | None] = field(default_factory=dict)

    def table(self, columns: Names, optional: Names = (), identifiers: Names = ()) -> Table:
        keys = {name: (name, name in identifiers) for name in [*columns, *optional]}
        known = all(key in self.read for key in keys.values())
        if not known or any(self.read[keys[name]] is None for name in columns):
            self._require_unchanged()
            columns, path = list(dict.fromkeys(columns)), self.file.location
            optional = [name for name in keys if name not in columns]
            if is_parquet(path) and path.exists() and is_large(self.file):
                wanted = Wanted(columns, optional)
                return parquet_table(self.file, wanted, identifiers, self._require_unchanged)
            frame = read_table(self.file, columns, optional=optional, identifiers=identifiers)
            self.read.update({key: frame.get(name) for name, key in keys.items()})
        found = {name: self.read[key] for name, key in keys.items() if self.read[key] is not None}
        return Table.of(pd.DataFrame(found, copy=False), list(found))

    def narrowed(self, columns: Names) -> Source:
        return replace(self, read={k: v for k, v in self.read.items() if k[0] in columns})

    def _require_unchanged(self) -> None:
        if _stamp(self.file) != self.stamp:
            raise DataError(f"{self.file.path} has changed since the estimate. Estimate again.")


def _stamp(file: File) -> object:
    paths = parquet_files(file.location)
    return [(each.stat().st_size, each.stat().st_mtime_ns) for each in paths if each.exists()]
