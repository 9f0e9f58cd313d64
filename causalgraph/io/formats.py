"""The choice of a file's reader, and the readers of typed formats: Parquet, Stata, SPSS and SAS.

A reader is made from a file and the wanted columns. It has a `header`, a `load` method, and the
`options` of `File` that it takes.
"""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pandas as pd
import pyarrow as pa

from causalgraph.errors import DataError, suggestion
from causalgraph.io import File, Wanted, encoding_of, reading
from causalgraph.io.cells import Stored, from_arrow
from causalgraph.parallel import threads

_WORKBOOKS = {".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"}
# Each extension, with the name that pyreadstat has for its format.
_STATISTICAL = {".dta": "dta", ".sav": "sav", ".zsav": "sav", ".xpt": "xport"}
_STATISTICAL |= {".sas7bdat": "sas7bdat"}
_PARQUET = {".parquet", ".parq", ".pq"}
_FOREIGN = ".7z .arrow .feather .json .jsonl .pickle .pkl .rda .rdata .rds .xz .zip"
_XPORT_RECORD = 80
_FOLDER = {b"from": b"folder"}  # marks a column that folders stand for, whose values are untyped
# In these tables a log says which of the files are current.
_LOGS = {
    "_delta_log": "Delta Lake",
    ".hoodie": "Hudi",
    "_spark_metadata": "Spark streaming",
    "metadata/*.metadata.json": "Iceberg",
}


def read_columns(file: File, wanted: Wanted) -> dict[str, Stored]:
    """The wanted columns as the file stores them, under the names asked for."""
    with reading(file.location, pa.ArrowException):
        columns: dict[str, Stored] = _reader(file)(file, wanted).load()
        return columns


def column_names(file: File, wanted: Sequence[str] = ()) -> list[str]:
    """The names in the file's header, which any `wanted` names help to find."""
    with reading(file.location, pa.ArrowException):
        return [name.strip() for name in _reader(file)(file, Wanted(wanted)).header if name.strip()]


def _reader(file: File) -> Any:
    path, suffix = file.location, file.location.suffix.lower()
    if not path.exists():
        beside = [each.name for each in path.parent.glob("*")]
        raise DataError(f"There is no such file.{suggestion(path.name, beside)}")
    if suffix in _FOREIGN.split():
        raise DataError(
            f"{suffix} files are not read. Save it as CSV, Excel, Parquet, Stata, SPSS or SAS."
        )
    reader: Any = Parquet if is_parquet(path) else Statistical if suffix in _STATISTICAL else None
    if reader is None:
        from causalgraph.io.sheets import Delimited, Workbook

        reader = Workbook if suffix in _WORKBOOKS else Delimited
    for option in ("encoding", "decimal", "sheet"):
        if getattr(file, option) is not None and option not in reader.options:
            raise DataError(f"{option} has no meaning for this kind of file. Leave it out.")
    return reader


class Statistical:
    """A Stata, SPSS or SAS file, whose codes may carry labels."""

    options = ("encoding",)

    def __init__(self, file: File, wanted: Wanted) -> None:
        self.file, self.wanted = file, wanted
        self.header = self._read(metadataonly=True)[1].column_names

    def load(self) -> dict[str, Stored]:
        """The wanted variables. Values that the file declares missing are missing."""
        found = self.wanted.match(self.header)
        frame, meta = self._read(usecols=list(set(found.values())))
        if found and frame.empty:
            raise DataError("There are no rows.")
        frame.index = pd.RangeIndex(1, len(frame) + 1)
        return {
            name: Stored(frame[variable], labels=meta.variable_value_labels.get(variable, {}))
            for name, variable in found.items()
        }

    def _read(self, **options: Any) -> Any:
        import pyreadstat

        path, suffix = self.file.location, self.file.location.suffix.lower()
        # A transport file has no count of its rows, so only its length shows that it is whole.
        if suffix == ".xpt" and path.stat().st_size % _XPORT_RECORD:
            raise OSError(f"it is not made of {_XPORT_RECORD}-byte records")
        encoding = self.file.encoding and encoding_of(b"", self.file.encoding)
        read = getattr(pyreadstat, f"read_{_STATISTICAL[suffix]}")
        with reading(path, pyreadstat.ReadstatError, pyreadstat.PyreadstatError):
            return read(str(path), encoding=encoding, **options)


class Parquet:
    """A Parquet file, or a folder of parts whose `key=value` subfolders are columns too."""

    options = ()

    def __init__(self, file: File, wanted: Wanted) -> None:
        self.wanted = wanted
        self.parts = {part: _folders(file.location, part) for part in parquet_files(file.location)}
        self.keys = dict.fromkeys(chain(*self.parts.values()))

    @property
    def header(self) -> list[str]:
        """The columns of the first part."""
        with _opened(next(iter(self.parts))) as source:
            return self._names(source)

    def load(self) -> dict[str, Stored]:
        """The wanted columns of every part."""
        tables = list(self.batches())
        # A column that is a category in some parts and plain in others is plain in all.
        fields = {field for table in tables for field in table.schema if field.type != pa.null()}
        plain = {field.name for field in fields if not pa.types.is_dictionary(field.type)}
        tables = [each.cast(pa.schema(_decoded(f, plain) for f in each.schema)) for each in tables]
        try:
            return stored_columns(pa.concat_tables(tables, promote_options="permissive"), 0)
        except pa.ArrowException as error:
            raise DataError(f"The parts disagree on a column's type ({error}).") from None

    def batches(self, rows: int | None = None) -> Iterator[pa.Table]:
        """The wanted columns, so many rows or a whole part at a time. Every part gives a table."""
        for part, folders in self.parts.items():
            with reading(part, pa.ArrowException), _opened(part) as source:
                yield from self._batches_of(source, folders, rows)

    def _batches_of(self, source: Any, folders: Any, rows: int | None) -> Iterator[pa.Table]:
        stored, index = set(source.schema_arrow.names), _range_index(source)
        found = self.wanted.match(self._names(source))
        read = [name for name in found.values() if name in stored]
        described = (source.schema_arrow.pandas_metadata or {}).get("columns", [])
        categories = {each["name"] for each in described if each["pandas_type"] == "categorical"}
        if rows and source.metadata.num_rows:
            pieces = source.iter_batches(rows, columns=read, use_threads=threads() > 1)
        else:
            pieces = [source.read(read, use_threads=threads() > 1)]
        start = 0
        for piece in pieces:
            fields, columns = [], []
            for name, spelled in found.items():
                mark = None
                if spelled in stored:
                    # Arrow gives back pandas' categories only where they are text.
                    cells = piece[spelled]
                    cells = cells.dictionary_encode() if spelled in categories else cells
                elif spelled in index:
                    cells = pa.array(index[spelled][start : start + len(piece)], pa.int64())
                else:
                    value, mark = pa.scalar(folders.get(spelled), pa.string()), _FOLDER
                    cells = pa.repeat(value, len(piece))
                fields.append(pa.field(name, cells.type, metadata=mark))
                columns.append(cells)
            start += len(piece)
            yield pa.table(columns, schema=pa.schema(fields))

    def _names(self, source: Any) -> list[str]:
        stored = source.schema_arrow.names
        return [*stored, *(key for key in self.keys | _range_index(source) if key not in stored)]


def stored_columns(table: pa.Table, start: int) -> dict[str, Stored]:
    """The columns of a Parquet batch that has `start` rows before it."""
    rows = pd.RangeIndex(start + 1, start + len(table) + 1)

    def stored(field: pa.Field, cells: pa.ChunkedArray) -> Stored:
        if cells.type not in (pa.string(), pa.large_string()):
            return Stored(from_arrow(cells, rows))
        # Text stays in Arrow, where it is normalised.
        text = pd.Series(pd.arrays.ArrowExtensionArray(cells), rows, copy=False)
        return Stored(text, is_typed=field.metadata != _FOLDER)

    return dict(zip(table.column_names, map(stored, table.schema, table.columns), strict=True))


def row_count(part: Path) -> int:
    """The number of rows in a Parquet part, from its metadata."""
    with reading(part, pa.ArrowException), _opened(part) as source:
        return int(source.metadata.num_rows)


def is_parquet(path: Path) -> bool:
    """Whether a path is to be read as Parquet: by its extension, or because it is a folder.

    >>> is_parquet(Path("visits.parquet.gzip")), is_parquet(Path("visits.csv"))
    (True, False)
    """
    name = path.name.lower().removesuffix(".gzip").removesuffix(".snappy").removesuffix(".zstd")
    return Path(name).suffix in _PARQUET or path.is_dir()


def parquet_files(root: Path) -> list[Path]:
    """The file itself, or a folder's parts in order, less bookkeeping such as `_SUCCESS`."""
    if not root.is_dir():
        return [root]
    for folder in chain([root], root.resolve().parents):
        _refuse_log(folder)
        if "=" not in folder.name and folder != root:
            break
    if not (parts := sorted(_parts(root, set()))):
        raise DataError("The folder holds no Parquet files. Name a data file instead.")
    return parts


def _refuse_log(folder: Path) -> None:
    for log, kind in _LOGS.items():
        if any(folder.glob(log)):
            raise DataError(
                f"{folder} is a {kind} table, whose folder also keeps rows that were removed "
                f"(see {log}). Load it with its own reader and pass the frame, or export it."
            )


def _parts(folder: Path, seen: set[str]) -> Iterator[Path]:
    """The parts in a folder and those below it, following links."""
    for path in sorted(folder.iterdir()):
        if path.name[0] in "._" and "=" not in path.name:
            continue
        if not path.exists():
            raise DataError(f"The link {path} leads nowhere. Mend or remove it.")
        if (real := os.path.realpath(path)) in seen:
            raise DataError(f"A link leads to {path} twice, so its rows would be. Remove the link.")
        seen.add(real)
        if path.is_dir():
            _refuse_log(path)
            yield from _parts(path, seen)
        elif path.is_file() and _is_part(path):
            yield path


def _is_part(path: Path) -> bool:
    """Whether a file is named as a part or begins as one, unlike a README beside them."""
    if not path.suffix or _PARQUET & {*path.suffixes} or path.name.startswith("part-"):
        return True
    with path.open("rb") as file:
        return is_parquet(path) or file.read(4) == b"PAR1"


def _opened(part: Path) -> Any:
    from pyarrow.parquet import ParquetFile

    # Buffered, so that a huge row group is never held whole.
    return ParquetFile(part, buffer_size=2**18, pre_buffer=False, page_checksum_verification=True)


def _folders(root: Path, part: Path) -> dict[str, str | None]:
    """The values that a part's `key=value` folders stand for."""
    folders = part.relative_to(root).parts[:-1]
    pairs = (map(unquote, folder.split("=", 1)) for folder in folders if "=" in folder)
    return {key: None if value == "__HIVE_DEFAULT_PARTITION__" else value for key, value in pairs}


def _range_index(source: Any) -> dict[str, range]:
    """A named index of evenly spaced numbers, which pandas saves only as its ends and step."""
    levels = (source.schema_arrow.pandas_metadata or {}).get("index_columns", [])
    ranges = {
        str(level["name"]): range(level["start"], level["stop"], level["step"])
        for level in levels
        if isinstance(level, dict) and level["name"] is not None
    }
    return {name: rows for name, rows in ranges.items() if len(rows) == source.metadata.num_rows}


def _decoded(field: pa.Field, plain: set[str]) -> pa.Field:
    is_coded = field.name in plain and pa.types.is_dictionary(field.type)
    return field.with_type(field.type.value_type) if is_coded else field
