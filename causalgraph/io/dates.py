"""Dates and durations as they are typed."""

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from causalgraph.errors import DataError

from .numbers import MOST_LEVELS
from .text import Locate, matches, share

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
_SHORT_YEAR = rf"(?i)^((?:\pL+, )?(?:\d\d?[-./]\d\d?[-./]|\d\d?\D*[a-z][-., ]*))(\d\d{_TIME})"
_ZONE = r"(?:Z|GMT|UTC)?(?:(?P<sign>[-+])(?P<hours>\d\d?):?(?P<minutes>\d\d)?)?"
_ZONED = rf"(?i)^(?P<clock>[^:]*:\d\d(?::\d\d(?:[.,]\d+)?)?(?: ?[ap]\.?m\.?)?) ?(?P<zone>{_ZONE})$"
_DURATION = r"^(-?\d+ days?,? \+?)?\d+:\d\d:\d\d(\.\d+)?$"
_ADVICE = "Write the dates as year-month-day, such as 2024-01-31."


def spelled_dates(cells: pa.Array, locate: Locate, local: bool = False) -> pa.Array | None:
    """A column's distinct cells as timestamps; None if most are not dates.

    Those that name a zone are put in UTC, or with `local` are left on their own clock.
    """
    dated = matches(cells, _DATE)
    # Seasons such as 2010-11 look like months, but not all of them do.
    if share(dated) <= 0.5 and share(matches(cells, _MONTH)) < 1:
        return None
    spelled = _with_century(cells, locate)
    if share(matches(cells, _FIRST_TWO)):
        order = r"\2/\1/" if _day_comes_first(cells, locate) else r"\1/\2/"
        spelled = pc.replace_substring_regex(spelled, _FIRST_TWO, order)
    spelled = pc.if_else(pc.or_(dated, matches(cells, _MONTH)), spelled, None)
    clock, zone, sign, hours, minutes = pc.extract_regex(spelled, _ZONED).flatten()
    # A time that ends in anything else names a zone such as EST, which could be one of several.
    spelled = pc.if_else(matches(spelled, ":"), clock, spelled)
    dates = pa.array(pd.to_datetime(spelled.to_pandas(), format="mixed", errors="coerce"))
    if dates.null_count > cells.null_count:
        raise DataError(
            f"{locate(pc.and_(dates.is_null(), cells.is_valid()))} is not a date, as the others "
            "are. Mend it or name it in missing_codes; for levels, list the column in categorical."
        )
    if local or not share(pc.not_equal(zone, "")):
        return dates
    hours, minutes = (pc.utf8_lpad(n.fill_null(""), 1, "0").cast("int64") for n in (hours, minutes))
    ahead = pc.add(pc.multiply(hours, 3600), pc.multiply(minutes, 60))
    ahead = pc.if_else(pc.equal(sign, "-").fill_null(False), pc.negate(ahead), ahead)
    return pc.assume_timezone(pc.subtract(dates, ahead.cast(pa.duration("s"))), "UTC")


def spelled_durations(cells: pa.Array) -> pa.Array | None:
    """A column's distinct cells as durations, if all are. A few times of day stay levels."""
    if share(matches(cells, _DURATION)) < 1:
        return None
    if len(cells) <= MOST_LEVELS and not share(matches(cells, "day")):
        return None
    durations = pa.array(pd.to_timedelta(cells.to_pandas(), errors="coerce"))
    return durations if durations.null_count == cells.null_count else None


def _with_century(cells: pa.Array, locate: Locate) -> pa.Array:
    """Two-digit years as 1969 to 2039. Those in between show a column that may span centuries."""
    if not share(matches(cells, _SHORT_YEAR)):
        return cells
    marked = pc.replace_substring_regex(cells, _SHORT_YEAR, r"\1@\2")
    if share(unsure := matches(marked, r"@([45]\d|6[0-8])")):
        raise DataError(f"{locate(unsure)} is ambiguous: its year has no century. {_ADVICE}")
    return pc.replace_substring(pc.replace_substring_regex(marked, "@([6-9])", r"19\1"), "@", "20")


def _day_comes_first(cells: pa.Array, locate: Locate) -> bool:
    day_first = matches(cells, r"^(1[3-9]|[23]\d)[-./]\d\d?[-./]")
    month_first = matches(cells, r"^\d\d?[-./](1[3-9]|[23]\d)[-./]")
    if share(day_first) and share(month_first):
        raise DataError(
            f"{locate(day_first)} has the day first, unlike {locate(month_first)}. {_ADVICE}"
        )
    if share(day_first) or share(month_first):
        return share(day_first) > 0
    # Nobody puts the month first between dots.
    if share(matches(cells, r"^\d\d?\.\d\d?\.")):
        return True
    swapped = pc.replace_substring_regex(cells, _FIRST_TWO, r"\2/\1/")
    unsure = pc.not_equal(swapped, pc.replace_substring_regex(cells, _FIRST_TWO, r"\1/\2/"))
    if share(unsure):
        raise DataError(f"{locate(unsure)} is ambiguous: day or month may come first. {_ADVICE}")
    return False
