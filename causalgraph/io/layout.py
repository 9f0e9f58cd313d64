"""The layout of a table: its header, the wanted columns in it, and rows that are not data."""

import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from causalgraph.errors import DataError, listing, suggestion

HEADER_ROWS = 100

_TOTALS = {"total", "totals", "grand total", "sum", "summe", "gesamt", "totaal", "totale"}


@dataclass(frozen=True)
class Wanted:
    """The columns that a study must have, and those that it uses if they are there."""

    columns: Sequence[str]
    optional: Sequence[str] = ()
    codes: Collection[str] = ()  # those whose spelling matters, so that 1.10 is not 1.1

    def match(self, header: Sequence[str]) -> dict[str, str]:
        """Each asked name's spelling in the header, whatever its case, spaces or Unicode form.

        >>> Wanted(["age"], optional=["sex", "income"]).match(["Age ", "SEX"])
        {'age': 'Age ', 'sex': 'SEX'}
        """
        spellings = defaultdict(list)
        for cell in header:
            spellings[_folded(cell)].append(cell)
        asked = dict.fromkeys([*self.columns, *self.optional])
        found: dict[str, str] = {}
        for name in asked:
            # With nodes x and X, a lone column X must not stand in for x.
            fits = [cell for cell in spellings[_folded(name)] if cell == name or cell not in asked]
            fits = [cell for cell in fits if cell.strip() == name] or fits
            if fits.count(name) == 1:
                fits = [name]
            if len(fits) > 1:
                raise DataError(
                    f"More than one column could be {name!r}: {listing(map(repr, fits))}. "
                    "Rename or remove all but one."
                )
            if fits:
                found[name] = fits[0]
        if absent := [name for name in dict.fromkeys(self.columns) if name not in found]:
            names = [cell.strip() for cell in header if cell.strip()]
            unused = [cell.strip() for cell in header if cell not in found.values()]
            raise DataError(
                f"There is no column {listing(map(repr, absent))}.{suggestion(absent[0], unused)} "
                + (f"The columns are {listing(map(repr, names), 20)}." if names else "It is empty.")
            )
        return found

    def found_in(self, row: Sequence[str]) -> int:
        """How many of the required names a row holds."""
        cells = set(map(_folded, row))
        return sum(_folded(name) in cells for name in self.columns)

    def all_in(self, row: Sequence[str]) -> bool:
        return 0 < len(self.columns) == self.found_in(row)

    def likeness(self, row: Sequence[str]) -> tuple[int, int]:
        """How much a row looks like the header: by the names, and failing those by its words."""
        words = sum(cell.strip()[:1].isalpha() for cell in row)
        unnamed_index = words > 0 and not row[0]
        return self.found_in(row), words + unnamed_index

    def header_among(self, rows: Iterable[Sequence[str]]) -> tuple[int, Sequence[str]]:
        """The position and cells of the first row that holds the names, or else the likeliest."""
        seen = []
        for position, row in enumerate(islice(rows, HEADER_ROWS)):
            if self.all_in(row):
                return position, row
            seen.append((position, row))
        return max(seen, key=lambda each: self.likeness(each[1]), default=(0, []))


def filled_rows(cells: pa.Table) -> NDArray[np.bool_]:
    """Which rows hold anything. One with cells only in unwanted columns is data, with gaps."""
    filled = np.zeros(len(cells), bool)
    for column in cells.columns:
        filled |= ~pc.utf8_is_space(column).fill_null(True).to_numpy()
        if filled.all():
            break
    return filled


def refuse_totals(cells: pa.Table, last_row: int) -> None:
    """Raise if the last row is labelled as a total, which would pass for one very large unit."""
    for column in cells.columns:
        label = column[-1].as_py() or ""
        if label.strip(" :").casefold() in _TOTALS and label not in column[:-1].to_pylist():
            raise DataError(
                f"Row {last_row} is labelled {label!r}, so it seems to hold totals. Remove it, "
                "or move it up if it is data."
            )


def _folded(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())
