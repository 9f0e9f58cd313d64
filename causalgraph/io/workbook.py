"""Excel and OpenDocument workbooks."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum

from causalgraph.errors import DataError, listing, suggestion

from .columns import Stored
from .file import File
from .names import HEADER_ROWS, Wanted
from .numbers import decimal_marks
from .rows import filled_rows, refuse_totals

OPTIONS = ("decimal", "sheet")
FAILURES = (CalamineError,)


def header(file: File, wanted: Wanted) -> Sequence[str]:
    """The cells of the header."""
    return _find_table(file, wanted)[1]


def load(file: File, wanted: Wanted) -> Stored:
    """The wanted columns as text, since a column may mix numbers with numbers typed as text."""
    position, names, body = _find_table(file, wanted)
    found = {name: names.index(cell) for name, cell in wanted.match(names).items()}
    text = [[_text(row[at], file.decimal) or None for row in body] for at in range(len(names))]
    cells = pa.record_batch({str(at): pa.array(each, pa.string()) for at, each in enumerate(text)})
    filled = filled_rows(cells)
    cells, rows = cells.filter(filled), position + 2 + np.flatnonzero(filled)
    if not len(rows):
        raise DataError("There are no rows below the header.")
    refuse_totals(cells, rows[-1])
    columns = {name: pa.chunked_array([cells.column(at)]) for name, at in found.items()}
    marks = decimal_marks(body[:HEADER_ROWS])
    usual = marks.pop() if len(marks) == 1 else None
    return Stored(columns, rows, typed=False, usual_decimal=usual)


def _find_table(
    file: File, wanted: Wanted
) -> tuple[int, Sequence[str], Sequence[Sequence[object]]]:
    """The header's position, the header and the rows below, on the sheet that has the names."""
    tables = {}
    with CalamineWorkbook.from_path(file.location) as book:
        sheets = [each.name for each in book.sheets_metadata if each.typ == SheetTypeEnum.WorkSheet]
        if file.sheet is not None and file.sheet not in sheets:
            raise DataError(
                f"There is no sheet named {file.sheet!r}.{suggestion(file.sheet, sheets)} "
                f"The sheets are {listing(map(repr, sheets))}."
            )
        for sheet in sheets if file.sheet is None else [file.sheet]:
            rows = book.get_sheet_by_name(sheet, load_merged_cells=False).to_python(
                skip_empty_area=False
            )
            position, names = wanted.header_among([_text(cell) for cell in row] for row in rows)
            tables[sheet] = position, names, rows[position + 1 :]
    complete = [sheet for sheet, table in tables.items() if wanted.all_in(table[1])]
    if len(complete) > 1:
        raise DataError(
            f"The sheets {listing(map(repr, complete))} all have the columns. Choose one, as with "
            f'sheet="{complete[0]}" in cg.File or the study file.'
        )
    return max(tables.values(), key=lambda table: wanted.likeness(table[1]), default=(0, [], []))


def _text(cell: object, decimal: str | None = None) -> str:
    if isinstance(cell, float):
        digits = repr(cell).removesuffix(".0")
        # A fourth decimal keeps a stored 1.234 from looking as ambiguous as a typed one.
        return (digits + "0" * (digits[-4:-3] == ".")).replace(".", decimal or ".")
    return str(cell)
