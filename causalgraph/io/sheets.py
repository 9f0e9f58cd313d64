"""Tables as people lay them out, in delimited text or a workbook: rows of cells under a header.

Text is read a block at a time, and never held whole.
"""

from __future__ import annotations

import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from typing import Any, TextIO

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from causalgraph.display.progress import progress
from causalgraph.errors import DataError, listing, suggestion
from causalgraph.io import File, Wanted, encoding_of, reading
from causalgraph.io.cells import Stored
from causalgraph.io.spellings import (
    MISSING_AMONG_NUMBERS,
    as_text,
    decimal_marks,
    narrowest,
    plain_codes,
    plain_numbers,
)
from causalgraph.parallel import in_parallel

_BLOCK = _HEAD = 1 << 20  # characters
_FIRST_ROWS = 100  # where the header is looked for, and below it the decimal mark
_TOTALS = {"total", "totals", "grand total", "sum", "summe", "gesamt", "totaal", "totale"}


class _Column:
    """A growing column: numbers while `parse` takes every block's cells, and otherwise text."""

    def __init__(self, most_rows: int = 0, parse: Callable[[pa.Array], Any] | None = None) -> None:
        self.parse, self.numbers, self.count = parse, np.empty(most_rows), 0
        self.blanked = Counter[str]()  # the spellings of missing among the numbers
        self.text: list[pa.Array] = []

    def parsed(self, cells: pa.ChunkedArray) -> tuple[pa.Array, list[str]]:
        """A block's plain numbers and its spellings of missing, or else its text. Thread-safe."""
        cells = cells.chunk(0) if cells.num_chunks == 1 else cells.combine_chunks()
        if self.parse and not self.text:
            # Arrow takes NaN for a number, but it is counted like other spellings of missing.
            if (numbers := self.parse(cells)) is not None and not pc.is_nan(numbers).true_count:
                return numbers, []
            bare = pc.ascii_trim_whitespace(cells)
            is_blank = pc.is_in(pc.utf8_lower(bare), MISSING_AMONG_NUMBERS)
            if (numbers := self.parse(pc.if_else(is_blank, None, bare))) is not None:
                return numbers, bare.filter(is_blank).to_pylist()
        return cells.dictionary_encode(), []

    def add(self, cells: pa.Array, blanked: list[str]) -> None:
        if pa.types.is_dictionary(cells.type):
            self.text.append(cells)
        else:
            self.numbers[self.count : self.count + len(cells)] = cells
            self.count += len(cells)
            self.blanked.update(filter(None, blanked))

    def is_mistaken(self) -> bool:
        """Whether some cells were taken for numbers in what is no column of numbers."""
        if self.text:
            return self.count > 0
        return bool(self.blanked and np.isnan(self.numbers[: self.count]).all())

    def values(self) -> Any:
        pa.default_memory_pool().release_unused()  # or numpy could not reuse it
        if not self.text:
            return narrowest(self.numbers[: self.count])
        cells = pa.chunked_array(self.text).unify_dictionaries()
        narrow = np.min_scalar_type(-len(cells.chunk(0).dictionary) - 1)
        cells = cells.cast(pa.dictionary(pa.from_numpy_dtype(narrow), pa.string()))
        return pd.arrays.ArrowExtensionArray(cells.combine_chunks())


class _Sheet:
    """Cells as text, in which a subclass has found the header by the wanted names."""

    file: File
    wanted: Wanted
    header: Sequence[str]
    position: int  # of the header, from 0
    most_rows: int
    decimal: str | None  # the mark that the first rows show

    def blocks(self) -> Iterator[pa.Table]:
        """The rows below the header, with null for an empty cell."""
        raise NotImplementedError

    def load(self) -> dict[str, Stored]:
        """The wanted columns, with rows numbered as a spreadsheet would show them."""
        decimal, is_stated = self.file.decimal or self.decimal, bool(self.file.decimal)
        amounts = partial(plain_numbers, decimal=decimal, is_stated=is_stated)
        columns = {
            name: _Column(self.most_rows, plain_codes if name in self.wanted.codes else amounts)
            for name in self.wanted.match(self.header)
        }
        rows = self._read_into(columns) if columns else None
        # Where numbers gave way to text, their spelling may matter after all.
        if again := {name: _Column() for name in columns if columns[name].is_mistaken()}:
            columns |= again
            self._read_into(again)

        def stored(column: _Column) -> Stored:
            values = pd.Series(column.values(), rows, copy=False)
            return Stored(values, False, decimal, is_stated, blanked=column.blanked)

        return {name: stored(columns.pop(name)) for name in list(columns)}

    def _read_into(self, columns: Mapping[str, _Column]) -> pd.Index[int]:
        """Add the cells of each row that is not empty to the columns, and number those rows."""
        spelled = self.wanted.match(self.header)

        def parsed(block: pa.Table) -> tuple[Any, pa.Table, list[Any]]:
            filled = _filled_rows(block)
            block = block if filled.all() else block.filter(filled)
            cells = [block[self.header.index(spelled[name])] for name in columns]
            return filled, block, list(map(_Column.parsed, columns.values(), cells))

        row = first = self.position + 2
        empty, last = list[int](), None
        for filled, block, found in in_parallel(parsed, self.blocks()):
            empty += (row + np.flatnonzero(~filled)).tolist()
            row += len(filled)
            if len(block):
                last = block
                for column, (cells, blanked) in zip(columns.values(), found, strict=True):
                    column.add(cells, blanked)
        if last is None:
            raise DataError("There are no rows below the header.")
        rows = pd.RangeIndex(first, row).difference(empty)
        _refuse_totals(last, rows[-1])
        return rows

    def _header_among(self, rows: Iterable[Sequence[str]]) -> tuple[int, Sequence[str]]:
        """The position and cells of the first row that holds the names, or else the likeliest."""
        seen = []
        for position, row in enumerate(islice(rows, _FIRST_ROWS)):
            if self.wanted.all_in(row):
                return position, row
            seen.append((position, row))
        return max(seen, key=lambda each: self.wanted.likeness(each[1]), default=(0, []))


def _as_block(columns: Iterable[Iterable[str]]) -> pa.Table:
    cells = [pa.array([cell or None for cell in column], pa.string()) for column in columns]
    return pa.table(cells, names=list(map(str, range(len(cells)))))


def _filled_rows(block: pa.Table) -> Any:
    """Which rows hold anything. One with cells only in unwanted columns is data, with gaps."""
    filled = np.zeros(len(block), bool)
    for column in block.columns:
        filled |= ~pc.utf8_is_space(column).fill_null(True).to_numpy()
        if filled.all():
            break
    return filled


def _refuse_totals(block: pa.Table, last_row: int) -> None:
    """Raise if the last row is labelled as a total, which would pass for one very large unit."""
    for column in block.columns:
        label = column[-1].as_py() or ""
        if label.strip(" :").casefold() in _TOTALS and label not in column[:-1].to_pylist():
            raise DataError(
                f"Row {last_row} is labelled {label!r}, so it seems to hold totals. Remove it, "
                "or move it up if it is data."
            )


class Workbook(_Sheet):
    """The sheet of an Excel or OpenDocument workbook that has the wanted names."""

    options = ("decimal", "sheet")

    def __init__(self, file: File, wanted: Wanted) -> None:
        from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum

        self.file, self.wanted = file, wanted
        with (
            reading(path := file.location, CalamineError),
            CalamineWorkbook.from_path(path) as book,
        ):
            names = [s.name for s in book.sheets_metadata if s.typ == SheetTypeEnum.WorkSheet]
            if file.sheet is not None and file.sheet not in names:
                raise DataError(
                    f"There is no sheet named {file.sheet!r}.{suggestion(file.sheet, names)} "
                    f"The sheets are {listing(map(repr, names))}."
                )
            sheets = {name: self._sheet(book, name) for name in names if file.sheet in (None, name)}
        if len(complete := [name for name in sheets if wanted.all_in(sheets[name][1])]) > 1:
            raise DataError(
                f"The sheets {listing(map(repr, complete))} all have the columns. Choose one, as "
                f'with sheet="{complete[0]}" in cg.File or the study file.'
            )
        self.position, self.header, self.rows = max(
            sheets.values(), key=lambda sheet: wanted.likeness(sheet[1]), default=(0, [], [])
        )
        marks = decimal_marks(self.rows[:_FIRST_ROWS])
        self.most_rows, self.decimal = len(self.rows), marks.pop() if len(marks) == 1 else None

    def blocks(self) -> Iterator[pa.Table]:
        # As text, since a column may mix numbers with numbers that were typed as text.
        places = progress(range(len(self.header)), f"Reading {self.file.location.name}")
        yield _as_block([as_text(row[at], self.file.decimal) for row in self.rows] for at in places)

    def _sheet(self, book: Any, name: str) -> tuple[int, Sequence[str], list[Any]]:
        """The header's position, the header, and the rows below it."""
        from python_calamine import MergedCellsNotSupported

        try:
            sheet = book.get_sheet_by_name(name, load_merged_cells=True)
            merged = sheet.merged_cell_ranges
        except MergedCellsNotSupported:
            sheet, merged = book.get_sheet_by_name(name, load_merged_cells=False), []
        rows = sheet.to_python(skip_empty_area=False)
        position, header = self._header_among([as_text(cell) for cell in row] for row in rows)
        # A cell that is merged over several rows is the value of each.
        for (top, left), (bottom, _) in merged:
            if top > position and left < len(header):
                for row in rows[top + 1 : bottom + 1]:
                    row[left] = rows[top][left]
        return position, header, rows[position + 1 :]


class Delimited(_Sheet):
    """CSV and its kin, compressed or not, with the separator under which the names appear."""

    options = ("encoding", "decimal")

    def __init__(self, file: File, wanted: Wanted) -> None:
        self.file, self.wanted = file, wanted
        sample, self.most_rows, self.most_blocks = self._scanned()
        self.encoding = encoding_of(sample, file.encoding)
        with self._open() as text:
            self.head = text.read(_HEAD).removeprefix("\ufeff")
        self.separator, self.position, self.header = self._find_header()
        if "\0" in self.head[:4]:
            raise UnicodeError("it is not text, or is UTF-16 without a byte-order mark")
        if not "".join(self.header).strip():
            raise DataError("The file is empty, or has no row of column names.")
        below = islice(self._head_rows(self.separator), self.position + 1, None)
        rows = [row for row in islice(below, _FIRST_ROWS) if "".join(row).strip()]
        self.decimal = self._usual_decimal(decimal_marks(rows))
        if self._has_row_names(rows[:-1] or rows):  # the head may end within the last
            self.header = ["", *self.header]
        # The header alone, or the rows alone, may end in a separator.
        first = next(iter(rows), self.header)
        shorter, longer = sorted([first, self.header], key=len)
        self.width = len(self.header if "".join(longer[len(shorter) :]).strip() else first)

    def blocks(self) -> Iterator[pa.Table]:
        row = self.position + 2
        with self._open() as text:
            lines = (line.removeprefix("\ufeff") for line in text)
            next(islice(_rows(lines, self.separator), self.position, None))
            pieces = iter(lambda: text.read(_BLOCK) + text.readline(), "")
            for piece in progress(pieces, f"Reading {self.file.location.name}", self.most_blocks):
                yield (block := self._line_by_line(piece) or self._row_by_row(piece, text, row))
                row += len(block)

    def _line_by_line(self, piece: str) -> pa.Table | None:
        """The cells of some lines, if each of them is one row of the right width."""
        # Arrow cannot skip spaces before a quote, or between aligned columns.
        if self.separator == " " or ('"' in piece and ' "' in piece):
            return None
        piece = piece if piece.endswith("\n") else piece + "\n"
        # Arrow's threads abort the process if they hold a Python object at exit, so it gets none.
        copy = pa.BufferOutputStream()
        size, names = copy.write(piece.encode()), list(map(str, range(self.width)))
        try:
            block = arrow_csv.read_csv(
                pa.BufferReader(copy.getvalue()),
                arrow_csv.ReadOptions(use_threads=False, block_size=size + 1, column_names=names),
                arrow_csv.ParseOptions(
                    delimiter=self.separator, newlines_in_values=True, ignore_empty_lines=False
                ),
                arrow_csv.ConvertOptions(
                    check_utf8=False,
                    column_types=dict.fromkeys(names, pa.string()),
                    null_values=[""],
                    strings_can_be_null=True,
                ),
            )
        except pa.ArrowInvalid:
            return None
        if '"' in piece and len(block) != piece.count("\n"):
            return None
        return None if "\n" in (block.columns[-1][-1].as_py() or "") else block

    def _row_by_row(self, piece: str, rest: TextIO, first: int) -> pa.Table:
        """The cells of the rows that begin in some lines, which may be padded or span lines."""
        lines, seen = list(io.StringIO(piece)), list[str]()

        def remembered() -> Iterator[str]:
            for line in chain(lines, rest):
                seen.append(line)
                yield line

        rows, reader = list[list[str]](), _rows(remembered(), self.separator)
        try:
            while (start := len(seen)) < len(lines):
                row = next(reader)
                if "\n" in "".join(row):
                    self._require_closed(seen[start:])
                rows.append(self._full(row, first + len(rows)))
        except csv.Error:
            raise DataError(
                f"Row {first + len(rows)} opens a quote that takes in the rows below it: "
                f"{seen[start].strip()[:80]!r}. Close or remove the quote."
            ) from None
        return _as_block(zip(*rows, strict=True))

    def _require_closed(self, lines: list[str]) -> None:
        """Raise `csv.Error` unless these lines are one row, with line breaks in a quoted cell."""
        next(_rows(lines, self.separator, strict=True))
        # Two stray quotes can pair up, and then every line between them is a whole row.
        if (len(lines) - 1) * (self.width - 1) >= 4 and all(
            line.count(self.separator) == self.width - 1 for line in lines
        ):
            raise csv.Error

    def _full(self, row: list[str], number: int) -> list[str]:
        if len(row) == self.width:
            return row
        if not "".join(row).strip(" \t\x1a"):
            return [""] * self.width
        raise DataError(
            f"Row {number} should have {self.width} cells but has {len(row)}: "
            f"{self.separator.join(row)[:80]!r}. Remove it if it is a note; otherwise look for "
            f"a stray {self.separator!r} or quote, or a file that was cut short."
        )

    def _find_header(self) -> tuple[str, int, Sequence[str]]:
        candidates = []
        for separator in ",;\t| ":
            position, row = self._header_among(self._head_rows(separator))
            if self.wanted.all_in(row) and len(row) > 1:
                return separator, position, row
            candidates.append((separator, position, row))
        # Spaces also part the words of a title, so they count only if they give every name.
        return max(candidates[:-1], key=lambda each: self.wanted.likeness(each[2]))

    def _usual_decimal(self, marks: set[str]) -> str | None:
        """The decimal mark that the first rows show, or that goes with the separator."""
        if self.separator == ",":
            # A quoted "1,2" may be a list, so it casts doubt on the point but proves nothing.
            return None if marks == {","} else "."
        if not marks and self.separator != ";":
            return "."
        return marks.pop() if len(marks) == 1 else None

    def _has_row_names(self, rows: list[list[str]]) -> bool:
        """Whether each row begins with a name that has no heading, as R's `write.table` has it."""
        return (
            {len(row) for row in rows} == {len(self.header) + 1}
            and any(row[-1].strip() for row in rows)
            and len({row[0] for row in rows}) == len(rows) > 1
            and not decimal_marks(row[:1] for row in rows)
        )

    def _head_rows(self, separator: str) -> Iterator[list[str]]:
        # Under the wrong separator a wide row is one cell, too long for the csv module.
        with suppress(csv.Error):
            yield from _rows((line[0] for line in re.finditer(r".*\n|.+", self.head)), separator)

    def _open(self) -> TextIO:
        return io.TextIOWrapper(pa.input_stream(self.file.location), self.encoding)

    def _scanned(self) -> tuple[bytes, int, int]:
        """The first block that is not ASCII, which shows the encoding; the most rows and blocks."""
        sample, lines, blocks = b"", 1, 0
        with pa.input_stream(self.file.location) as stream:
            pieces = iter(lambda: stream.read(_BLOCK), b"")
            for block in progress(pieces, f"Opening {self.file.location.name}"):
                if not sample and not block.isascii():
                    # The block must not end within a character.
                    while not block[-2:].isascii() and (more := stream.read(_BLOCK // 64)):
                        block += more
                    sample = block
                codes = np.frombuffer(block, np.uint8)
                lines += sum(int(np.count_nonzero(codes == end)) for end in b"\n\r" if end in block)
                blocks += 1
        return sample, lines, blocks


def _rows(lines: Iterable[str], separator: str, strict: bool = False) -> Iterator[list[str]]:
    trimmed = (line.strip(" \n") + "\n" for line in lines)
    return csv.reader(trimmed, delimiter=separator, skipinitialspace=True, strict=strict)
