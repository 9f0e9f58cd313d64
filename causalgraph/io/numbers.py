"""Numbers as they are typed: either decimal mark, thousands separators, and signs or units."""

from collections.abc import Callable, Iterable
from contextlib import suppress

import pyarrow as pa
import pyarrow.compute as pc

from causalgraph.errors import DataError

from .text import matches, share

_STYLES = {
    ".": r"^[-+]?([1-9]\d{0,2}(,\d{3})+(\.\d*)?|(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?)$",
    ",": r"^[-+]?([1-9]\d{0,2}(\.\d{3})+(,\d*)?|(\d+,?\d*|,\d+)([eE][-+]?\d+)?)$",
}
_OTHER = {".": ",", ",": "."}
_UNIT = r" ?(?P<unit>[\pL°][\pL°²³/.]*)$"
_MOST_LEVELS = 12  # "10 mg" and "20 mg" may be levels; more values than this are amounts
_RESPELLINGS = [
    (r'^="(.*)"$', r"\1"),
    (r"[\p{Pd}\x{2212}]", "-"),
    (r"^([\d., ]*\d)-$", r"-\1"),
    (r"^\((\p{Sc}?[\d., ]+\p{Sc}?)\)$", r"-\1"),
    (r"[ '\x{2019}](\d{3})\b", r"\1"),
]


def plain_numbers(cells: pa.Array | pa.ChunkedArray, decimal: str | None) -> pa.Array | None:
    """The cells as numbers, if each is just digits with this decimal mark."""
    if decimal != "." and share(pc.match_substring(cells, ".")):
        return None
    if decimal == ",":
        cells = pc.replace_substring(cells, ",", ".")
    for kind in (pa.int64(), pa.float64()):
        with suppress(pa.ArrowInvalid):
            pc.cast(cells[:16], kind)  # A cast that fails is slow, so fail on a few cells.
            return pc.cast(cells, kind)
    return None


def decimal_marks(rows: Iterable[Iterable[object]]) -> set[str]:
    """The marks that some text cell can only be using as its decimal mark."""
    text = [cell.strip() for row in rows for cell in row if isinstance(cell, str)]
    cells = pa.array(text, pa.string())
    fits = {mark: matches(cells, style) for mark, style in _STYLES.items()}
    return {mark for mark in fits if share(pc.and_not(fits[mark], fits[_OTHER[mark]]))}


def spelled_numbers(
    cells: pa.Array, stated: str | None, usual: str | None, locate: Callable[[pa.Array], str]
) -> pa.Array | None:
    """The cells as numbers, however spelled; None if most are not numbers.

    The decimal mark is the `stated` one, else the one that the column shows, else the file's
    `usual` one. If a few cells are not numbers the result is text, those cells as they were and
    the rest spelled plainly. `locate` describes the first cell of a mask.
    """
    bare = _without_unit(cells)
    if share(matches(pc.unique(bare), r"^[^\pL]*\pN[^\pL]*([eE][-+]?\d+)?$")) <= 0.5:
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
    if not stated and share(fits["."]) == share(fits[","]):
        unsure = pc.and_(fits[mark], matches(digits, f"[{_OTHER[usual] if usual else '.,'}]"))
        if share(unsure):
            raise DataError(
                f"{locate(unsure)} is ambiguous: its mark may stand before decimals or between "
                'thousands. Name the decimal mark, with decimal="." or decimal="," in cg.File '
                "or the study file."
            )
    digits = pc.replace_substring(pc.replace_substring(digits, _OTHER[mark], ""), mark, ".")
    if percent:
        digits = pc.replace_substring_regex(digits, "^(.+)$", r"\1e-2")
    plain = pc.if_else(fits[mark], digits, cells)
    numbers = plain_numbers(plain, ".") if share(fits[mark]) == 1 else None
    return plain if numbers is None else numbers


def _without_unit(cells: pa.Array) -> pa.Array:
    """The cells less their unit, if most are a number with one, and it is always the same."""
    distinct = pc.unique(cells)
    units = pc.extract_regex(distinct, r"^[^\pL]*\d" + _UNIT).drop_null().field(0)
    if len(units) <= max(_MOST_LEVELS, len(distinct) / 2) or len(pc.unique(units)) > 1:
        return cells
    return pc.replace_substring_regex(cells, r"(\d)" + _UNIT, r"\1")
