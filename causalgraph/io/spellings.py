"""How people spell missing values, levels, numbers and dates.

The functions take a column's distinct cells as an Arrow array of text.
"""

from __future__ import annotations

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable
from datetime import timedelta
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from causalgraph.errors import DataError

Locate = Callable[[pa.Array], str]  # describes the first cell that a mask marks, for a message

NUMBER = r"^[-+]?[.,]?\d[\d.,]*([eE][-+]?\d+)?$"
# The only words whose meaning is inferred, each pair as off and on.
_BINARY_WORDS = [
    ("no", "yes"),
    ("n", "y"),
    ("false", "true"),
    ("control", "treated"),
    ("control", "treatment"),
    ("untreated", "treated"),
]

_MISSING = ["", ".", "#n/a", "#na", "#null!", "<na>", "n.a.", "n/a", "nan", "null"]
# Among words these can be real levels, such as a dose of "None" or a test result of "-".
_DOUBTFUL = ["-", "--", "\N{EN DASH}", "\N{EM DASH}", "..", "?", "missing", "nat", "none"]
MISSING_AMONG_NUMBERS = pa.array([*_MISSING, *_DOUBTFUL, "na"])

_INVISIBLE = "".join(filter(str.isspace, map(chr, range(0x3001)))) + "\0\u200b\ufeff"
_STRAY_SHARE, _STRAY_ROWS = 0.05, 10
_MOST_RESPELLED = 200  # among more names than this, such as villages, near twins may both be real

# Numbers
_STYLES = {
    ".": r"^[-+]?([1-9]\d{0,2}(,\d{3})+(\.\d*)?|(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?)$",
    ",": r"^[-+]?([1-9]\d{0,2}(\.\d{3})+(,\d*)?|(\d+,?\d*|,\d+)([eE][-+]?\d+)?)$",
}
_GROUPED = r"^[-+]?[1-9]\d{0,2}\.\d{3}$"
_OTHER = {".": ",", ",": "."}
_UNIT = r" ?(?P<unit>[\pL°][\pL°²³/.]*)$"
_MOST_LEVELS = 12  # "10 mg" and "20 mg" may be levels; more values than this are amounts
# A number with any currency or unit, or with its digits in other groups; or a time on a clock.
_MEASURE = (
    r"^(\p{Sc} ?)?[-+]?\d+(,\d{2,3})*([.,]\d+)?( ?(%|\p{Sc}|\p{Ll}{2,})| \p{Ll})?$"
    r"|^\d\d?:\d\d(:\d\d)?(?i: ?[ap]m)?$"
)
_MOST_MEASURED_LEVELS = 50  # the half hours of a day may be levels
_RESPELLINGS = [
    (r'^="(.*)"$', r"\1"),
    (r"[\p{Pd}\x{2212}]", "-"),
    (r"^([\d., ]*\d)-$", r"-\1"),
    (r"^\((\p{Sc}?[\d., ]+\p{Sc}?)\)$", r"-\1"),
    (r"[ '\x{2019}](\d{3})\b", r"\1"),
]

# Dates and durations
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


def as_text(cell: object, decimal: str | None = None) -> str:
    """A cell of a column that may mix types, spelled so that it reads back as it is."""
    if isinstance(cell, float):
        digits = repr(float(cell)).removesuffix(".0")
        # A fourth decimal keeps a stored 1.234 from looking as ambiguous as a typed one.
        return (digits + "0" * (digits[-4:-3] == ".")).replace(".", decimal or ".")
    return str(pd.Timedelta(cell) if isinstance(cell, timedelta) else cell)


def trimmed(cells: pa.Array) -> pa.Array:
    """The cells without stray spaces, in one Unicode form."""
    if pc.all(pc.string_is_ascii(cells)).as_py() is False:
        # Not Arrow's own NFC, which in its older versions splits the accents off.
        distinct = pc.unique(cells).drop_null()
        composed = [unicodedata.normalize("NFC", cell) for cell in distinct.to_pylist()]
        cells = pa.array(composed, cells.type).take(pc.index_in(cells, distinct))
    return pc.utf8_trim(cells, _INVISIBLE)


def spell_missing(levels: pa.Array) -> pa.Array:
    """Which of a column's distinct cells stand for missing. That may depend on the others.

    >>> spell_missing(pa.array(["low", "None", "NA"])).to_pylist()
    [False, False, True]
    >>> spell_missing(pa.array(["FR", "NA"])).to_pylist()
    [False, False]
    """
    lower = pc.utf8_lower(levels)
    possible = pc.is_in(lower, MISSING_AMONG_NUMBERS)
    if not share(possible):
        return possible
    others = levels.filter(pc.invert(possible))
    is_flag = share(pc.is_in(pc.utf8_lower(others), pa.array(["yes", "no", "true", "false"]))) == 1
    if is_flag or share(matches(others, NUMBER + r"|^\d{4}-\d\d-\d\d|^-?\d+ days ")) > 0.5:
        return possible
    # Among codes such as FR or EMEA, NA is Namibia or North America.
    has_codes = share(matches(others, "^[A-Z]{2,5}$")) > 0.5 and share(
        matches(others, "^[A-Z]{2}$")
    )
    return pc.is_in(lower, pa.array(_MISSING if has_codes else [*_MISSING, "na"]))


def usual_spellings(levels: pa.Array, counts: NDArray[Any]) -> pa.Array:
    """Each level in the usual spelling of its column, where it differs only as a slip would.

    A spelling is a slip if only case, spaces or a final period set it off from a commoner one.

    >>> usual_spellings(pa.array(["North", "north", "South"]), np.array([99, 1, 50])).to_pylist()
    ['North', 'North', 'South']
    >>> usual_spellings(pa.array(["AA", "Aa", "aa"]), np.array([990, 9, 1])).to_pylist()
    ['AA', 'Aa', 'aa']
    """
    if len(levels) > _MOST_RESPELLED:
        return levels
    spellings: dict[str, Counter[str]] = defaultdict(Counter)
    for level, count in zip(given := levels.to_pylist(), counts.tolist(), strict=True):
        if level is not None:
            words = unicodedata.normalize("NFKC", level).casefold().rstrip(".").split()
            spellings[" ".join(words)][level] += count
    is_binary = binary_words(spellings) is not None
    if len(spellings) == 1 and not is_binary:  # case is all that tells the levels apart
        return levels
    usual: dict[str, str] = {}
    for rows in spellings.values():
        commonest = max(sorted(rows), key=rows.__getitem__)
        strays = rows.total() - rows[commonest]
        if is_binary or strays <= max(_STRAY_SHARE * rows.total(), _STRAY_ROWS):
            usual |= dict.fromkeys(rows, commonest)
    return pa.array([usual.get(level, level) for level in given], levels.type)


def binary_words(levels: Collection[Any]) -> dict[Any, int] | None:
    """1 or 0 for each level, if all of them are words of one pair such as no and yes."""
    words = {level: str(level).casefold().rstrip(".") for level in levels}
    for pair in _BINARY_WORDS:
        if all(word in pair for word in words.values()):
            return {level: pair.index(word) for level, word in words.items()}
    return None


def matches(cells: pa.Array, pattern: str) -> pa.Array:
    """Whether each cell matches a regular expression; null where it is null."""
    return pc.match_substring_regex(cells, pattern)


def share(mask: pa.Array) -> float:
    """The share of true among the values that are not null, or 0 if there are none."""
    return float(pc.mean(mask).as_py() or 0)


def plain_numbers(cells: pa.Array, decimal: str | None, is_stated: bool = True) -> pa.Array | None:
    """The cells as floats, if each is just digits with this decimal mark, and can be no other."""
    if decimal != "." and share(pc.match_substring(cells, ".")):
        return None
    digits = pc.replace_substring(cells, ",", ".") if decimal == "," else cells
    try:
        digits[:16].cast(pa.float64())  # A cast that fails is slow, so fail on a few cells.
        numbers = digits.cast(pa.float64())
    except pa.ArrowInvalid:
        return None
    sizes = np.abs(numbers.drop_null().to_numpy())
    if (sizes == np.floor(sizes)).all() and has_leading_zeros(cells):
        return None
    in_hundreds = not is_stated and 100 <= np.fmax.reduce(sizes, initial=0) < 1000
    return None if in_hundreds and _may_be_thousands(digits) else numbers


def plain_codes(cells: pa.Array) -> pa.Array | None:
    """The cells as floats, if they are whole numbers of which that loses no digit."""
    is_plain = pc.all(matches(cells, r"^(0|-?[1-9]\d{0,14})$"), min_count=0).as_py()
    return cells.cast(pa.float64()) if is_plain else None


def has_leading_zeros(cells: pa.Array) -> bool:
    """Whether a cell is a whole number with a leading zero, as codes are and amounts are not."""
    padded = pc.and_(pc.starts_with(cells, "0"), pc.greater(pc.binary_length(cells), 1))
    return padded.true_count > 0 and share(matches(cells.filter(padded), r"^\d+$")) > 0


def narrowest(numbers: NDArray[np.float64]) -> NDArray[Any]:
    """The numbers as integers if all are whole, which keeps codes such as 2 from showing as 2.0."""
    if not len(numbers) or numbers[0] % 1 or not -(2**53) < numbers.min() <= numbers.max() < 2**53:
        return numbers
    size = max(-int(numbers.min()), int(numbers.max()))
    whole = numbers.astype(np.min_scalar_type(-size - 1))
    return whole if np.array_equal(whole, numbers) else numbers


def _may_be_thousands(digits: pa.Array) -> bool:
    """Whether these are like 850 and 1.759: some in the hundreds, and all points before three."""
    pointed = digits.filter(pc.match_substring(digits, "."))
    return (
        all(share(matches(each, _GROUPED)) == 1 for each in (pointed[:16], pointed))
        and share(matches(digits, r"^[-+]?\d{3}$")) > 0
    )


def decimal_marks(rows: Iterable[Iterable[object]]) -> set[str]:
    """The marks that some text cell can only be using as its decimal mark."""
    text = [cell.strip() for row in rows for cell in row if isinstance(cell, str)]
    cells = pa.array(text, pa.string())
    fits = {mark: matches(cells, style) for mark, style in _STYLES.items()}
    return {mark for mark in fits if share(pc.and_not(fits[mark], fits[_OTHER[mark]]))}


def spelled_numbers(
    cells: pa.Array, decimal: str | None, is_stated: bool, locate: Locate
) -> pa.Array | None:
    """A column's distinct cells as numbers, however spelled; None if most are not numbers.

    The decimal mark is the stated one, else the one that the column shows, else the file's. If a
    few cells are not numbers the result is text, those cells as they were and the rest spelled
    plainly.
    """
    stated, usual = decimal if is_stated else None, decimal
    bare = pc.replace_substring_regex(cells, r"(\d)" + _UNIT, r"\1") if unit_of(cells) else cells
    if share(matches(bare, r"^[^\pL]*\pN[^\pL]*([eE][-+]?\d+)?$")) <= 0.5:
        return None
    digits = pc.utf8_normalize(bare, "NFKC")
    for pattern, replacement in _RESPELLINGS:
        digits = pc.replace_substring_regex(digits, pattern, replacement)
    if len(pc.unique(pc.extract_regex(digits, r"(?P<sign>\p{Sc})").drop_null().field(0))) == 1:
        digits = pc.replace_substring_regex(digits, r" ?\p{Sc} ?", "")
    percent = share(pc.ends_with(digits, "%")) == 1
    if percent:
        digits = pc.utf8_rtrim(digits, " %")

    fits = {mark: matches(digits, style) for mark, style in _STYLES.items()}
    mark = stated or max(fits, key=lambda each: (share(fits[each]), each == usual))
    if share(fits[mark]) <= 0.5:
        if share(pc.or_(*fits.values())) > 0.5:
            raise DataError(
                f"{locate(pc.invert(fits[mark]))} is not a number with {mark!r} as its decimal "
                "mark. Use one mark throughout, and check the decimal option."
            )
        return None
    is_unsettled = not stated and share(fits["."]) == share(fits[","])
    # The file's mark settles 1.759, but not beside 850, whose decimals would be written too.
    is_usual = usual and not share(matches(digits, r"^[-+]?\d{3}$"))
    unsure = pc.and_(fits[mark], matches(digits, f"[{_OTHER[mark] if is_usual else '.,'}]"))
    if is_unsettled and share(unsure):
        raise DataError(
            f"{locate(unsure)} is ambiguous: its mark may stand before decimals or between "
            'thousands. Name the decimal mark, with decimal="." or decimal="," in cg.File or the '
            "study file; in a frame, store the column as numbers."
        )
    digits = pc.replace_substring(pc.replace_substring(digits, _OTHER[mark], ""), mark, ".")
    if percent:
        digits = pc.replace_substring_regex(digits, "^(.+)$", r"\1e-2")
    plain = pc.if_else(fits[mark], digits, cells)
    return plain.cast(pa.float64()) if share(fits[mark]) == 1 else plain


def refuse_measures(cells: pa.Array, locate: Locate) -> None:
    """Raise if many distinct cells that could not be read look like amounts, and not like levels.

    As levels most would be rare, and adjusting for them would leave their confounding in place.
    """
    if len(cells) > _MOST_MEASURED_LEVELS and share(found := matches(cells, _MEASURE)) > 0.5:
        raise DataError(
            f"{locate(found)} and {len(cells) - 1:,} other values look like amounts, but share no "
            "unit or form that can be read. Write them in one unit, as plain numbers or as times "
            "such as 14:30:00; for levels, list the column in categorical."
        )


def unit_of(cells: pa.Array) -> str | None:
    """The unit of a column's distinct cells, if most are a number with one, always the same."""
    if len(cells) <= _MOST_LEVELS:
        return None
    units = pc.extract_regex(cells, r"^[^\pL]*\d" + _UNIT).drop_null().field(0)
    if len(units) <= max(_MOST_LEVELS, len(cells) / 2) or len(pc.unique(units)) > 1:
        return None
    return str(units[0].as_py())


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
    if len(cells) <= _MOST_LEVELS and not share(matches(cells, "day")):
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
