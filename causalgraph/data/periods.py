"""The order of a panel's times, which is never taken from the order of text."""

from __future__ import annotations

import re
from collections.abc import Sequence
from datetime import date, timedelta
from typing import Any

import numpy as np
import pandas as pd

from causalgraph.data.block import Floats
from causalgraph.errors import DataError, listing

_QUARTER = re.compile(r"(?i)(?:q([1-4])[- /]?)?(\d{4})(?(1)|[- /]?q([1-4]))")

# Month names, and times that end in their year, such as 31/01/2020 or Q4 2019.
_CALENDAR = re.compile(r"(?i)\b(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)|\d\D+\d{4}")


def moments(column: pd.Series[Any], times: Sequence[Any]) -> Floats:
    """Where each of a column's distinct times lies on a line.

    >>> moments(pd.Series(name="when"), ["2020Q1", "Q4 2019"]).tolist()
    [2020.0, 2019.75]
    """
    if all(isinstance(time, pd.Period) for time in times):
        times = [time.start_time for time in times]
    if all(isinstance(time, date) for time in times):
        times = list(pd.to_datetime(list(times), utc=True) - pd.Timestamp(0, tz="UTC"))
    if all(isinstance(time, timedelta) for time in times):
        return np.array([time.total_seconds() for time in times])
    texts = [str(time) for time in times]
    if (declared := _declared(column)) is not None:
        return np.array([declared[text] for text in texts], dtype=float)
    numbers = pd.to_numeric(pd.Series(times, dtype=object), errors="coerce").to_numpy(float)
    # As numbers, the months 2020.1 and 2020.10 would be one.
    if np.isfinite(numbers).all() and len(set(numbers)) == len(set(texts)):
        return numbers
    quarters = [match for text in texts if (match := _QUARTER.fullmatch(text))]
    if len(quarters) == len(texts):
        return np.array([int(match[2]) + (int(match[1] or match[3]) - 1) / 4 for match in quarters])
    if (dates := _dates(str(column.name), texts)) is not None:
        return moments(column, dates)
    odd = [text for text, number in zip(texts, numbers, strict=True) if not np.isfinite(number)]
    raise DataError(
        f"The times in {column.name!r}, such as {listing(map(repr, sorted(odd or texts)[:3]))}, "
        "have no sure order. Give numbers or dates, or state the order with "
        "pd.Categorical(times, categories=[first, second, ...], ordered=True)."
    )


def _declared(column: pd.Series[Any]) -> dict[str, int] | None:
    """Each level's place in an ordered category, unless pandas may have just sorted the text."""
    if not (isinstance(column.dtype, pd.CategoricalDtype) and column.dtype.ordered):
        return None
    levels = [str(level).strip() for level in column.cat.categories]
    padded = [re.sub(r"\d+", lambda digits: digits[0].zfill(20), level) for level in levels]
    is_doubtful = padded != sorted(padded) or any(map(_CALENDAR.search, levels))
    if is_doubtful and levels == sorted(levels):
        return None
    return {level: place for place, level in enumerate(levels)}


def _dates(name: str, texts: list[str]) -> list[date] | None:
    import pyarrow

    from causalgraph.io.dates import spelled_dates

    cells = pyarrow.array(texts)
    dates = spelled_dates(cells, lambda mask: f"{cells.filter(mask)[0].as_py()!r} in {name!r}")
    return None if dates is None else list(dates.to_pandas())
