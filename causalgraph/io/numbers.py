"""Numbers as they are typed: either decimal mark, thousands separators, and signs or units."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from causalgraph.errors import DataError

from .text import Locate, matches, share

_STYLES = {
    ".": r"^[-+]?([1-9]\d{0,2}(,\d{3})+(\.\d*)?|(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?)$",
    ",": r"^[-+]?([1-9]\d{0,2}(\.\d{3})+(,\d*)?|(\d+,?\d*|,\d+)([eE][-+]?\d+)?)$",
}
_GROUPED = r"^[-+]?[1-9]\d{0,2}\.\d{3}$"
_OTHER = {".": ",", ",": "."}
_UNIT = r" ?(?P<unit>[\pL°][\pL°²³/.]*)$"
MOST_LEVELS = 12  # "10 mg" and "20 mg" may be levels; more values than this are amounts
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
    if pc.floor(numbers).equals(numbers) and has_leading_zeros(cells):
        return None
    return numbers if is_stated or not _may_be_thousands(digits, numbers) else None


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


def _may_be_thousands(digits: pa.Array, numbers: pa.Array) -> bool:
    """Whether these are like 850 and 1.759: some in the hundreds, and all points before three."""
    if not 100 <= (pc.max(pc.abs(numbers)).as_py() or 0) < 1000:
        return False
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
    if len(cells) <= MOST_LEVELS:
        return None
    units = pc.extract_regex(cells, r"^[^\pL]*\d" + _UNIT).drop_null().field(0)
    if len(units) <= max(MOST_LEVELS, len(cells) / 2) or len(pc.unique(units)) > 1:
        return None
    return str(units[0].as_py())
