"""Tables too large for memory: Parquet read in batches, and Dask frames computed where they lie."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from causalgraph.data.block import Ints
from causalgraph.data.sums import total
from causalgraph.data.table import Table
from causalgraph.display.progress import progress
from causalgraph.errors import DataError
from causalgraph.io import File, is_parquet
from causalgraph.io.columns import Stored
from causalgraph.io.names import Wanted
from causalgraph.io.parquet import BATCH_ROWS, batches, row_counts

Part = Callable[[pd.DataFrame, Ints], Any]

MOST_LOADED_ROWS = 1_000_000  # a Parquet file up to this long is loaded, so every method takes it
_MOST_TIDIED = 100_000
_FAN_IN = 16


def is_large(file: File) -> bool:
    """Whether a Parquet file or folder is streamed."""
    return sum(row_counts(file)) > MOST_LOADED_ROWS


def parquet_table(
    file: File, wanted: Wanted, identifiers: Sequence[str], unchanged: Callable[[], None]
) -> Table:
    """A table that reads a Parquet file or folder in batches, calling `unchanged` on each scan."""
    first = next(batches(file, wanted))
    steps = sum(max(1, -(-rows // BATCH_ROWS)) for rows in row_counts(file))
    tidied = _tidied_text(
        file, [name for name in first.column_names if _is_text(first[name])], identifiers
    )

    def partitions() -> Iterator[tuple[pd.DataFrame, Ints]]:
        start = 0
        for batch in progress(batches(file, wanted), f"Reading {file.location.name}", steps):
            rows = np.arange(start, start := start + len(batch))
            plain = {name: batch[name] for name in batch.column_names if name not in tidied}
            frame = Stored(plain, rows + 1).into_frame(identifiers, None)
            for name, (cells, values) in tidied.items():
                frame[name] = values.take(pc.index_in(_text(batch[name]), cells).to_numpy())
            yield frame, rows

    def scan(part: Part) -> Any:
        unchanged()
        return total(part(frame, rows) for frame, rows in partitions())

    return Table(tuple(first.column_names), scan)


def _tidied_text(
    file: File, names: list[str], identifiers: Sequence[str]
) -> dict[str, tuple[Any, Any]]:
    """Each text column's distinct cells and their tidied values, which depend on all of them."""
    distinct = dict.fromkeys(names, pa.nulls(1, pa.large_string()))
    for batch in batches(file, Wanted(names)) if names else ():
        for name, cells in list(distinct.items()):
            distinct[name] = pc.unique(pa.chunked_array([cells, *_text(batch[name]).chunks]))
            if len(distinct[name]) > _MOST_TIDIED:  # labels, which can be tidied batch by batch
                del distinct[name]
    found = {}
    for name, cells in distinct.items():
        stored = Stored({name: pa.chunked_array([cells])}, np.arange(len(cells)))
        found[name] = cells, stored.into_frame(identifiers, None)[name].array
    return found


def _is_text(cells: Any) -> bool:
    kind = cells.type.value_type if pa.types.is_dictionary(cells.type) else cells.type
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def _text(cells: Any) -> Any:
    return cells.cast(pa.large_string())


def dask_table(data: Any, columns: Sequence[str]) -> Table:
    """A table whose scans run on Dask's active scheduler, and bring back only their sum."""
    import dask

    delayed: Any = dask.delayed  # type: ignore[attr-defined]
    partitions = data[list(columns)].to_delayed()
    lengths = delayed([delayed(len)(each) for each in partitions])
    starts = [0, *accumulate(_computed(lengths, data, columns))]

    def scan(part: Part) -> Any:
        apply = delayed(lambda frame, start: part(frame, np.arange(start, start + len(frame))))
        sums = list(map(apply, partitions, starts))
        while len(sums) > 1:
            sums = [delayed(total)(sums[i : i + _FAN_IN]) for i in range(0, len(sums), _FAN_IN)]
        return _computed(sums[0], data, columns)

    return Table(tuple(columns), scan)


def _computed(task: Any, data: Any, columns: Sequence[str]) -> Any:
    try:
        return task.compute()
    except (OSError, pa.ArrowException) as error:
        # Dask does not say which file is damaged, and reading its files here does.
        for step in data.expr.walk():
            path = dict(zip(step._parameters, step.operands, strict=False)).get("path")
            for each in path if isinstance(path, list) else [path]:
                if isinstance(each, str) and Path(each).exists() and is_parquet(each):
                    deque(batches(File(each), Wanted((), columns)), maxlen=0)
        raise DataError(
            f"A partition of the Dask frame cannot be read ({error}). Mend or replace its file."
        ) from error
