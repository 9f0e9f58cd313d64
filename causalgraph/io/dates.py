"""Dates as they are typed."""

from collections.abc import Callable

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from causalgraph.errors import DataError

from .text import matches, share

_NAME = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DAY = r"\d\d?(st|nd|rd|th|\.)?"
_YEAR_LAST = r"(\d\d?[-./]\d\d?[-./]\d{4}|\d\d?/\d\d?/\d\d|\d\d\.\d\d\.\d\d)"
_TIME = r"(,?[ t]\d\d?:\d\d.*)?$"
_DATE = (
    rf"(?i)^([a-z]{{3,9}}, )?(\d{{4}}[-./]\d\d?[-./]\d\d?|{_YEAR_LAST}"
    rf"|{_DAY}[- ]?{_NAME}[- ,]*\d\d(\d\d)?|{_NAME} {_DAY},? \d{{4}}){_TIME}"
)
_MONTH = rf"(?i)^(\d{{4}}[-/](0[1-9]|1[0-2])|(0?[1-9]|1[0-2])/\d{{4}}|{_NAME}[- ]\d{{4}})$"
_FIRST_TWO = r"^(\d\d?)[-./](\d\d?)[-./]"


def spelled_dates(cells: pa.Array, locate: Callable[[pa.Array], str]) -> pa.Array | None:
    """The cells as timestamps, in UTC if they name a zone; None if most are not dates.

    `locate` describes the first cell of a mask.
    """
    distinct = pc.unique(cells).drop_null()
    dated = matches(distinct, _DATE)
    # Seasons such as 2010-11 look like months, but not all of them do.
    if share(dated) <= 0.5 and share(matches(distinct, _MONTH)) < 1:
        return None
    spelled = distinct
    if share(matches(distinct, _FIRST_TWO)):
        order = r"\2/\1/" if _day_comes_first(cells, locate) else r"\1/\2/"
        spelled = pc.replace_substring_regex(distinct, _FIRST_TWO, order)
    spelled = pc.if_else(pc.or_(dated, matches(distinct, _MONTH)), spelled, None)
    parsed = pd.to_datetime(spelled.to_pandas(), format="mixed", errors="coerce", utc=True)
    dates = pa.array(parsed.dt.tz_localize(None)).take(pc.index_in(cells, distinct))
    if dates.null_count > cells.null_count:
        unread = pc.and_(dates.is_null(), cells.is_valid())
        raise DataError(f"{locate(unread)} is not a date, as the others are. Mend or empty it.")
    return dates


def _day_comes_first(cells: pa.Array, locate: Callable[[pa.Array], str]) -> bool:
    day_first = matches(cells, r"^(1[3-9]|[23]\d)[-./]\d\d?[-./]")
    month_first = matches(cells, r"^\d\d?[-./](1[3-9]|[23]\d)[-./]")
    advice = "Write the dates as year-month-day, such as 2024-01-31."
    if share(day_first) and share(month_first):
        raise DataError(
            f"{locate(day_first)} has the day first, unlike {locate(month_first)}. {advice}"
        )
    if share(day_first) or share(month_first):
        return share(day_first) > 0
    # Nobody puts the month first between dots.
    if share(matches(cells, r"^\d\d?\.\d\d?\.")):
        return True
    swapped = pc.replace_substring_regex(cells, _FIRST_TWO, r"\2/\1/")
    unsure = pc.not_equal(swapped, pc.replace_substring_regex(cells, _FIRST_TWO, r"\1/\2/"))
    if share(unsure):
        raise DataError(f"{locate(unsure)} is ambiguous: day or month may come first. {advice}")
    return False
