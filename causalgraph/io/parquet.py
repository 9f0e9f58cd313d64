"""A Parquet file, or a folder of them."""

from collections.abc import Iterator, Sequence
from os import PathLike
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from causalgraph.errors import DataError

from .columns import Stored
from .file import File, reading
from .names import Wanted
from .numbers import plain_numbers

OPTIONS = ()
FAILURES = (pa.ArrowException,)

BATCH_ROWS = 2**17

_SUFFIXES = (".parquet", ".parq", ".pq")


def is_parquet(path: str | PathLike[str]) -> bool:
    """Whether a path is to be read as Parquet: by its extension, or because it is a folder.

    >>> is_parquet("visits.parquet"), is_parquet("visits.csv")
    (True, False)
    """
    return Path(path).suffix.lower() in _SUFFIXES or Path(path).expanduser().is_dir()


def parquet_files(path: str | PathLike[str]) -> list[Path]:
    """The file itself, or a folder's parts in order, less bookkeeping such as `_SUCCESS`."""
    root = Path(path).expanduser()
    if not root.is_dir():
        return [root]
    parts = sorted(
        part
        for part in root.rglob("*")
        if part.suffix.lower() in (*_SUFFIXES, "")
        and part.is_file()
        and not any(step[0] in "._" and "=" not in step for step in part.relative_to(root).parts)
    )
    if not parts:
        raise DataError(f"The folder {root} holds no Parquet files. Name a data file instead.")
    return parts


def partition_values(path: str | PathLike[str], part: Path) -> dict[str, str | None]:
    """The columns that a part's folders stand for.

    >>> partition_values("visits", Path("visits/year=2024/0.parquet"))
    {'year': '2024'}
    """
    folders = part.relative_to(Path(path).expanduser()).parts[:-1]
    pairs = (map(unquote, folder.split("=", 1)) for folder in folders if "=" in folder)
    return {key: None if value == "__HIVE_DEFAULT_PARTITION__" else value for key, value in pairs}


def header(file: File, wanted: Wanted) -> Sequence[str]:
    """The columns of the first part."""
    from pyarrow.parquet import read_schema

    first = parquet_files(file.path)[0]
    return list(dict.fromkeys([*read_schema(first).names, *partition_values(file.path, first)]))


def load(file: File, wanted: Wanted) -> Stored:
    """The wanted columns of every part."""
    try:
        whole = pa.concat_tables(batches(file, wanted), promote_options="permissive")
    except pa.ArrowException as error:
        raise DataError(f"The parts disagree on a column's type ({error}).") from None
    return Stored({name: whole[name] for name in whole.column_names}, np.arange(1, len(whole) + 1))


def row_counts(file: File) -> list[int]:
    """The number of rows in each part."""
    from pyarrow.parquet import read_metadata

    counts = []
    for part in parquet_files(file.path):
        with reading(part, *FAILURES):
            counts.append(read_metadata(part).num_rows)
    return counts


def batches(file: File, wanted: Wanted) -> Iterator[pa.Table]:
    """The wanted columns, `BATCH_ROWS` rows at a time. Every part gives at least one table."""
    from pyarrow.parquet import ParquetFile

    parts = parquet_files(file.path)
    folders = _folder_columns(file, parts)
    for place, part in enumerate(parts):
        with (
            reading(part, *FAILURES),
            # Buffered, so that a huge row group is never held whole.
            ParquetFile(
                part, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True
            ) as source,
        ):
            stored = source.schema_arrow.names
            found = wanted.match([*stored, *(key for key in folders if key not in stored)])
            read = [name for name in found.values() if name in stored] or stored[:1]
            pieces = source.iter_batches(BATCH_ROWS, columns=read, use_threads=False)
            for piece in pieces if source.metadata.num_rows else [source.read(read)]:
                yield pa.table(
                    {
                        name: piece[spelled]
                        if spelled in stored
                        else pa.repeat(folders[spelled][place], len(piece))
                        for name, spelled in found.items()
                    }
                )


def _folder_columns(file: File, parts: Sequence[Path]) -> dict[str, pa.Array]:
    """Each part's value of the columns that folders stand for, as numbers if all spell one."""
    values = [partition_values(file.path, part) for part in parts]
    columns = {}
    for key in dict.fromkeys(key for each in values for key in each):
        text = pa.array([each.get(key) for each in values], pa.string())
        numbers = plain_numbers(text, ".")
        columns[key] = text if numbers is None else numbers
    return columns
