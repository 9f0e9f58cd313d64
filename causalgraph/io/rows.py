"""Rows of a sheet that are not data: empty ones, and totals."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from causalgraph.errors import DataError

_TOTALS = {"total", "totals", "grand total", "sum", "summe", "gesamt", "totaal", "totale"}


def filled_rows(cells: pa.RecordBatch) -> NDArray[np.bool_]:
    """Which rows hold anything. One with cells only in unwanted columns is data, with gaps."""
    filled = np.zeros(len(cells), bool)
    for column in cells.columns:
        blank = pc.utf8_is_space(column).fill_null(True)
        filled |= ~blank.to_numpy(zero_copy_only=False)
        if filled.all():
            break
    return filled


def refuse_totals(cells: pa.RecordBatch, last_row: int) -> None:
    """Stop at a last row labelled as a total, which would pass for one very large unit."""
    for column in cells.columns:
        label = column[-1].as_py() or ""
        if label.strip(" :").casefold() in _TOTALS and label not in column[:-1].to_pylist():
            raise DataError(
                f"Row {last_row} is labelled {label!r}, so it seems to hold totals. Remove it, "
                "or move it up if it is data."
            )
