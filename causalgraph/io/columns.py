"""From a column as its file stores it to numbers, dates, flags or text."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from .dates import spelled_dates
from .numbers import plain_numbers, spelled_numbers
from .text import merge_case, share, tidy_text


@dataclass(frozen=True)
class Stored:
    """Columns as a reader found them, and the number by which a user would look up each row."""

    columns: dict[str, pa.ChunkedArray]
    rows: NDArray[np.int64]
    typed: bool = True
    """Whether the format knows numbers from text, so that text is never read as numbers."""
    usual_decimal: str | None = "."

    def into_frame(self, identifiers: Sequence[str], decimal: str | None) -> pd.DataFrame:
        """The columns as a frame. Each is given up as it is converted, to keep memory down."""
        converted = {}
        for name in list(self.columns):
            cells = self.columns.pop(name)
            if pa.types.is_dictionary(cells.type):
                cells = cells.cast(cells.type.value_type)
            if pa.types.is_decimal(cells.type):
                cells = cells.cast(pa.string() if name in identifiers else pa.float64())
            if cells.type in (pa.string(), pa.large_string(), pa.string_view()):
                cells = _labels(cells) if name in identifiers else self._read(name, cells, decimal)
            converted[name] = _series(cells, exact=name in identifiers).array
        return pd.DataFrame(converted, index=pd.Index(self.rows, name="row"), copy=False)

    def _read(self, name: str, cells: pa.ChunkedArray, stated: str | None) -> pa.Array:
        decimal = stated or self.usual_decimal
        if not self.typed and (numbers := plain_numbers(cells, decimal)) is not None:
            return numbers
        cells = tidy_text(cells)
        locate = partial(self._locate, name, cells)
        if not self.typed and (numbers := plain_numbers(cells, decimal)) is not None:
            return numbers
        if (dates := spelled_dates(cells, locate)) is not None:
            return dates
        if self.typed:
            return merge_case(cells)
        if (numbers := spelled_numbers(cells, stated, self.usual_decimal, locate)) is not None:
            return numbers
        cells = merge_case(cells)
        flags = pc.is_in(pc.utf8_lower(pc.unique(cells).drop_null()), pa.array(["true", "false"]))
        return cells.cast(pa.bool_()) if share(flags) == 1 else cells

    def _locate(self, name: str, cells: pa.Array, mask: pa.Array) -> str:
        first = pc.index(mask, True).as_py()
        return f"{cells[first].as_py()!r} (column {name!r}, row {self.rows[first]})"


def _labels(cells: pa.ChunkedArray) -> pa.Array:
    """Labels as whole numbers if that loses nothing, and otherwise as text."""
    text = tidy_text(cells)
    with suppress(pa.ArrowInvalid):
        numbers = text.cast(pa.int64())
        if numbers.cast(text.type).equals(text):
            return numbers
    return text


def _series(cells: pa.Array | pa.ChunkedArray, exact: bool) -> "pd.Series[float]":
    nullable = {pa.bool_(): pd.BooleanDtype()} | ({pa.int64(): pd.Int64Dtype()} if exact else {})
    series: pd.Series[float] = cells.to_pandas(
        date_as_object=False, types_mapper=nullable.get if cells.null_count else None
    )
    return series
