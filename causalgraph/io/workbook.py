"""Excel and OpenDocument workbooks."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
from python_calamine import CalamineError, CalamineWorkbook, MergedCellsNotSupported, SheetTypeEnum

from causalgraph.errors import DataError, listing, suggestion

from .file import File, Stored, from_arrow
from .layout import HEADER_ROWS, Wanted, filled_rows, refuse_totals
from .numbers import decimal_marks
from .text import as_text

OPTIONS = ("decimal", "sheet")
FAILURES = (CalamineError,)

_Table = tuple[int, Sequence[str], Sequence[Sequence[object]]]


def header(file: File, wanted: Wanted) -> Sequence[str]:
    """The cells of the header."""
    return _find_table(file, wanted)[1]


def load(file: File, wanted: Wanted) -> dict[str, Stored]:
    """The wanted columns as text, since a column may mix numbers with numbers typed as text."""
    position, names, body = _find_table(file, wanted)
    found = {name: names.index(cell) for name, cell in wanted.match(names).items()}
    text = [[as_text(row[at], file.decimal) or None for row in body] for at in range(len(names))]
    cells = pa.table({str(at): pa.array(each, pa.string()) for at, each in enumerate(text)})
    filled = filled_rows(cells)
    cells, rows = cells.filter(filled), pd.Index(position + 2 + np.flatnonzero(filled))
    if not len(rows):
        raise DataError("There are no rows below the header.")
    refuse_totals(cells, rows[-1])
    marks = decimal_marks(body[:HEADER_ROWS])
    decimal = file.decimal or (marks.pop() if len(marks) == 1 else None)
    return {
        name: Stored(from_arrow(cells[at], rows), False, decimal, bool(file.decimal))
        for name, at in found.items()
    }


def _find_table(file: File, wanted: Wanted) -> _Table:
    """The header's position, the header and the rows below, on the sheet that has the names."""
    with CalamineWorkbook.from_path(file.location) as book:
        sheets = [each.name for each in book.sheets_metadata if each.typ == SheetTypeEnum.WorkSheet]
        if file.sheet is not None and file.sheet not in sheets:
            raise DataError(
                f"There is no sheet named {file.sheet!r}.{suggestion(file.sheet, sheets)} "
                f"The sheets are {listing(map(repr, sheets))}."
            )
        chosen = sheets if file.sheet is None else [file.sheet]
        tables = {sheet: _table(book, sheet, wanted) for sheet in chosen}
    complete = [sheet for sheet, table in tables.items() if wanted.all_in(table[1])]
    if len(complete) > 1:
        raise DataError(
            f"The sheets {listing(map(repr, complete))} all have the columns. Choose one, as with "
            f'sheet="{complete[0]}" in cg.File or the study file.'
        )
    return max(tables.values(), key=lambda table: wanted.likeness(table[1]), default=(0, [], []))


def _table(book: CalamineWorkbook, name: str, wanted: Wanted) -> _Table:
    try:
        sheet = book.get_sheet_by_name(name, load_merged_cells=True)
        merged = sheet.merged_cell_ranges
    except MergedCellsNotSupported:
        sheet, merged = book.get_sheet_by_name(name, load_merged_cells=False), []
    rows = sheet.to_python(skip_empty_area=False)
    position, names = wanted.header_among([as_text(cell) for cell in row] for row in rows)
    # A cell that is merged over several rows is the value of each.
    for (top, left), (bottom, _) in merged:
        if top > position and left < len(names):
            for row in rows[top + 1 : bottom + 1]:
                row[left] = rows[top][left]
    return position, names, rows[position + 1 :]
