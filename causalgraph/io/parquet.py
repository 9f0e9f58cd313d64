"""A Parquet file, or a folder of them."""

import os
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pandas as pd
import pyarrow as pa

from causalgraph.errors import DataError

from .file import File, Stored, from_arrow, reading
from .layout import Wanted

OPTIONS = ()
FAILURES = (pa.ArrowException,)

BATCH_ROWS = 2**17

_SUFFIXES = {".parquet", ".parq", ".pq"}
_FOLDER = {b"from": b"folder"}  # marks a column that folders stand for, whose values are untyped
# In these tables a log says which of the files are current.
_LOGS = {
    "_delta_log": "Delta Lake",
    ".hoodie": "Hudi",
    "_spark_metadata": "Spark streaming",
    "metadata/*.metadata.json": "Iceberg",
}


def is_parquet(path: Path) -> bool:
    """Whether a path is to be read as Parquet: by its extension, or because it is a folder.

    >>> is_parquet(Path("visits.parquet.gzip")), is_parquet(Path("visits.csv"))
    (True, False)
    """
    suffixes = path.name.lower().removesuffix(".gzip").removesuffix(".snappy").removesuffix(".zstd")
    return Path(suffixes).suffix in _SUFFIXES or path.is_dir()


def parquet_files(root: Path) -> list[Path]:
    """The file itself, or a folder's parts in order, less bookkeeping such as `_SUCCESS`."""
    if not root.is_dir():
        return [root]
    for folder in chain([root], root.resolve().parents):
        _refuse_log(folder)
        if "=" not in folder.name and folder != root:
            break
    parts = sorted(_parts(root, set()))
    if not parts:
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
    if not path.suffix or _SUFFIXES & {*path.suffixes} or path.name.startswith("part-"):
        return True
    with path.open("rb") as file:
        return is_parquet(path) or file.read(4) == b"PAR1"


def header(file: File, wanted: Wanted) -> Sequence[str]:
    """The columns of the first part."""
    from pyarrow.parquet import ParquetFile

    first = parquet_files(file.location)[0]
    with ParquetFile(first) as source:
        names = [*source.schema_arrow.names, *_range_index(source), *_folders(file, first)]
    return list(dict.fromkeys(names))


def load(file: File, wanted: Wanted) -> dict[str, Stored]:
    """The wanted columns of every part."""
    tables = list(batches(file, wanted))
    # A column that is a category in some parts and plain in others is plain in all.
    fields = {field for table in tables for field in table.schema}
    plain = {f.name for f in fields if not pa.types.is_dictionary(f.type) and f.type != pa.null()}
    tables = [table.cast(pa.schema(_decoded(f, plain) for f in table.schema)) for table in tables]
    try:
        return stored_columns(pa.concat_tables(tables, promote_options="permissive"), 0)
    except pa.ArrowException as error:
        raise DataError(f"The parts disagree on a column's type ({error}).") from None


def stored_columns(table: pa.Table, start: int) -> dict[str, Stored]:
    """The columns of a batch that has `start` rows before it."""
    rows = pd.RangeIndex(start + 1, start + len(table) + 1)
    return {
        field.name: Stored(from_arrow(cells, rows), is_typed=field.metadata != _FOLDER)
        for field, cells in zip(table.schema, table.columns, strict=True)
    }


def row_counts(file: File) -> list[int]:
    """The number of rows in each part."""
    from pyarrow.parquet import read_metadata

    counts = []
    for part in parquet_files(file.location):
        with reading(part, *FAILURES):
            counts.append(read_metadata(part).num_rows)
    return counts


def batches(file: File, wanted: Wanted) -> Iterator[pa.Table]:
    """The wanted columns, `BATCH_ROWS` rows at a time. Every part gives at least one table."""
    from pyarrow.parquet import ParquetFile

    parts = {part: _folders(file, part) for part in parquet_files(file.location)}
    keys = dict.fromkeys(chain(*parts.values()))
    for part, folders in parts.items():
        with (
            reading(part, *FAILURES),
            # Buffered, so that a huge row group is never held whole.
            ParquetFile(
                part, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True
            ) as source,
        ):
            stored, index = source.schema_arrow.names, _range_index(source)
            found = wanted.match([*stored, *(key for key in keys | index if key not in stored)])
            read = [name for name in found.values() if name in stored] or stored[:1]
            described = (source.schema_arrow.pandas_metadata or {}).get("columns", [])
            categories = {c["name"] for c in described if c["pandas_type"] == "categorical"}
            pieces, start = source.iter_batches(BATCH_ROWS, columns=read, use_threads=False), 0
            for piece in pieces if source.metadata.num_rows else [source.read(read)]:
                rows, table = slice(start, start := start + len(piece)), piece.select([])
                for name, spelled in found.items():
                    if spelled in stored:
                        cells = piece[spelled]
                        # Arrow gives back pandas' categories only where they are text.
                        cells = cells.dictionary_encode() if spelled in categories else cells
                    elif spelled in index:
                        cells = pa.array(index[spelled][rows], pa.int64())
                    else:
                        cells = pa.repeat(pa.scalar(folders.get(spelled), pa.string()), len(piece))
                        name = pa.field(name, cells.type, metadata=_FOLDER)
                    table = table.append_column(name, cells)
                yield pa.table(table)


def _folders(file: File, part: Path) -> dict[str, str | None]:
    """The values that a part's `key=value` folders stand for."""
    folders = part.relative_to(file.location).parts[:-1]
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
