"""CSV and its kin, compressed or not. The text is read a block at a time, and never held whole."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain, islice
from typing import Any, TextIO

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pyarrow import csv as arrow_csv

from causalgraph.decoding import encoding_of
from causalgraph.errors import DataError

from .file import File, Stored
from .layout import HEADER_ROWS, Wanted, filled_rows, refuse_totals
from .numbers import decimal_marks, narrowest, plain_codes, plain_numbers
from .text import MISSING_AMONG_NUMBERS

OPTIONS = ("encoding", "decimal")
FAILURES = (pa.ArrowException,)

_BLOCK = 1 << 18
_HEAD = 1 << 20


def header(file: File, wanted: Wanted) -> Sequence[str]:
    """The cells of the header."""
    return _Text(file, wanted).header


def load(file: File, wanted: Wanted) -> dict[str, Stored]:
    """The wanted columns, with rows numbered as a spreadsheet would show them."""
    text = _Text(file, wanted)
    places = {name: text.header.index(cell) for name, cell in wanted.match(text.header).items()}
    decimal, is_stated = file.decimal or text.usual_decimal(), bool(file.decimal)
    columns = {
        at: _Column(text.most_rows, decimal, is_stated, name in wanted.codes)
        for name, at in places.items()
    }
    rows = text.read_into(columns)
    # Where numbers gave way to text, their spelling may matter after all.
    if mixed := {at: column for at, column in columns.items() if column.restart_as_text()}:
        text.read_into(mixed)
    return {name: columns.pop(at).stored(rows) for name, at in places.items()}


class _Column:
    """A growing column: numbers while all are plain, and otherwise places among distinct cells."""

    def __init__(self, most_rows: int, decimal: str | None, is_stated: bool, is_code: bool) -> None:
        self.decimal, self.is_stated, self.is_code = decimal, is_stated, is_code
        self.values: NDArray[Any] = np.empty(most_rows)
        self.rows, self.blanked = 0, Counter[str]()
        self.distinct: list[pa.Array] = []  # each block's; empty for numbers
        self.n_distinct, self.is_text, self.is_mixed = 0, False, False

    def add(self, cells: pa.Array) -> None:
        values = None if self.is_text else self._numbers(cells)
        if values is None:
            if not self.is_text:
                self.is_text, self.is_mixed = True, self.rows > 0
                self.values = np.empty(len(self.values), np.int32)
            coded = cells.dictionary_encode(null_encoding="encode")
            values = coded.indices.to_numpy() + self.n_distinct
            self.distinct.append(coded.dictionary)
            self.n_distinct += len(coded.dictionary)
        self.values[self.rows : self.rows + len(cells)] = values
        self.rows += len(cells)

    def restart_as_text(self) -> bool:
        """Forget the cells if some were taken for numbers in what is no column of numbers."""
        is_empty = self.blanked and not self.is_text and np.isnan(self.values[: self.rows]).all()
        if is_wrong := bool(self.is_mixed or is_empty):
            self.values, self.is_text = np.empty(len(self.values), np.int32), True
            self.rows, self.n_distinct, self.distinct = 0, 0, []
        return is_wrong

    def stored(self, rows: "pd.Index[int]") -> Stored:
        values: Any = self.values[: self.rows]
        if self.is_text:
            coded = pa.concat_arrays(self.distinct).dictionary_encode()
            self.distinct.clear()
            narrow = np.min_scalar_type(-len(coded.dictionary) - 1)
            places = coded.indices.fill_null(-1).to_numpy().astype(narrow)[values]
            values = pa.DictionaryArray.from_arrays(places, coded.dictionary, mask=places < 0)
        values = pd.arrays.ArrowExtensionArray(values) if self.is_text else narrowest(values)
        series, blanked = pd.Series(values, rows, copy=False), {} if self.is_text else self.blanked
        return Stored(series, False, self.decimal, self.is_stated, blanked=blanked)

    def _numbers(self, cells: pa.Array) -> pa.Array | None:
        if (numbers := self._parsed(cells)) is not None:
            return numbers
        cells = pc.ascii_trim_whitespace(cells)
        is_blank = pc.is_in(pc.utf8_lower(cells), MISSING_AMONG_NUMBERS)
        self.blanked.update(filter(None, cells.filter(is_blank).to_pylist()))
        return self._parsed(pc.if_else(is_blank, None, cells))

    def _parsed(self, cells: pa.Array) -> pa.Array | None:
        if self.is_code:
            return plain_codes(cells)
        return plain_numbers(cells, self.decimal, self.is_stated)


class _Text:
    """A file's text, with its separator and header: those under which the wanted names appear."""

    def __init__(self, file: File, wanted: Wanted) -> None:
        self.path = file.location
        sample, self.most_rows = self._scanned()
        self.encoding = encoding_of(sample, file.encoding)
        with self._open() as text:
            self.head = text.read(_HEAD).removeprefix("\ufeff")
        self.separator, self.position, self.header = self._find_header(wanted)
        if "\0" in self.head[:4]:
            raise UnicodeError("it is not text, or is UTF-16 without a byte-order mark")
        if not any(cell.strip() for cell in self.header):
            raise DataError("The file is empty, or has no row of column names.")
        below = islice(self._records(self.separator), self.position + 1, None)
        self.first_rows = [row for row in islice(below, HEADER_ROWS) if "".join(row).strip()]
        if self._has_row_names():
            self.header = ["", *self.header]
        # The header alone, or the rows alone, may end in a separator.
        first = next(iter(self.first_rows), self.header)
        shorter, longer = sorted([first, self.header], key=len)
        self.width = len(self.header if "".join(longer[len(shorter) :]).strip() else first)

    def usual_decimal(self) -> str | None:
        """The decimal mark that the first rows show, or that goes with the separator."""
        marks = decimal_marks(self.first_rows)
        if self.separator == ",":
            # A quoted "1,2" may be a list, so it casts doubt on the point but proves nothing.
            return None if marks == {","} else "."
        if not marks and self.separator != ";":
            return "."
        return marks.pop() if len(marks) == 1 else None

    def read_into(self, columns: Mapping[int, _Column]) -> "pd.Index[int]":
        """Add the cells of each row that is not empty to the columns, and number those rows."""
        row = first = self.position + 2
        empty, last = list[int](), None
        with self._open() as text:
            lines = (line.removeprefix("\ufeff") for line in text)
            next(islice(self._reader(lines, self.separator), self.position, None))
            while block := text.read(_BLOCK) + text.readline():
                cells = self._line_by_line(block) or self._row_by_row(block, text, row)
                filled = filled_rows(cells)
                empty += (row + np.flatnonzero(~filled)).tolist()
                row += len(cells)
                if filled.any():
                    last = cells if filled.all() else cells.filter(filled)
                    for at, column in columns.items():
                        column.add(last[at].combine_chunks())
        if last is None:
            raise DataError("There are no rows below the header.")
        rows = pd.RangeIndex(first, row).difference(empty)
        refuse_totals(last, rows[-1])
        return rows

    def _line_by_line(self, block: str) -> pa.Table | None:
        """The block's cells, if each of its lines is one row of the right width."""
        # Arrow cannot skip spaces before a quote, or between aligned columns.
        if self.separator == " " or ('"' in block and ' "' in block):
            return None
        block += "\n" * (block[-1] != "\n")
        # Arrow's threads abort the process if they hold a Python object at exit, so it gets none.
        copy = pa.BufferOutputStream()
        size, names = copy.write(block.encode()), list(map(str, range(self.width)))
        try:
            cells = arrow_csv.read_csv(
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
        if '"' in block and len(cells) != block.count("\n"):
            return None
        return None if "\n" in (cells.columns[-1][-1].as_py() or "") else cells

    def _row_by_row(self, block: str, rest: TextIO, first: int) -> pa.Table:
        """The cells of the rows that begin in the block, which may be padded or span lines."""
        lines, seen = list(io.StringIO(block)), list[str]()

        def remembered() -> Iterator[str]:
            for line in chain(lines, rest):
                seen.append(line)
                yield line

        rows, reader = list[list[str]](), self._reader(remembered(), self.separator)
        try:
            while (start := len(seen)) < len(lines):
                row = next(reader)
                if any("\n" in cell for cell in row):
                    self._require_closed(seen[start:])
                rows.append(self._full(row, first + len(rows)))
        except csv.Error:
            raise DataError(
                f"Row {first + len(rows)} opens a quote that takes in the rows below it: "
                f"{seen[start].strip()[:80]!r}. Close or remove the quote."
            ) from None
        columns = ([cell or None for cell in column] for column in zip(*rows, strict=True))
        return pa.table({str(at): pa.array(each, pa.string()) for at, each in enumerate(columns)})

    def _require_closed(self, lines: list[str]) -> None:
        """Raise `csv.Error` unless these lines are one row, with line breaks in a quoted cell."""
        next(self._reader(iter(lines), self.separator, strict=True))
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

    def _find_header(self, wanted: Wanted) -> tuple[str, int, Sequence[str]]:
        candidates = []
        for separator in ",;\t| ":
            position, row = wanted.header_among(self._records(separator))
            if wanted.all_in(row) and len(row) > 1:
                return separator, position, row
            candidates.append((separator, position, row))
        # Spaces also part the words of a title, so they count only if they give every name.
        return max(candidates[:-1], key=lambda each: wanted.likeness(each[2]))

    def _has_row_names(self) -> bool:
        """Whether each row begins with a name that has no heading, as R's `write.table` has it."""
        rows = self.first_rows[:-1] or self.first_rows  # the head may end within the last
        return (
            {len(row) for row in rows} == {len(self.header) + 1}
            and any(row[-1].strip() for row in rows)
            and len({row[0] for row in rows}) == len(rows) > 1
            and not decimal_marks(row[:1] for row in rows)
        )

    def _records(self, separator: str) -> Iterator[list[str]]:
        # Under the wrong separator a wide row is one cell, too long for the csv module.
        with suppress(csv.Error):
            yield from self._reader(
                (line[0] for line in re.finditer(r".*\n|.+", self.head)), separator
            )

    @staticmethod
    def _reader(lines: Iterator[str], separator: str, strict: bool = False) -> Iterator[list[str]]:
        trimmed = (line.strip(" \n") + "\n" for line in lines)
        return csv.reader(trimmed, delimiter=separator, skipinitialspace=True, strict=strict)

    def _open(self) -> TextIO:
        return io.TextIOWrapper(pa.input_stream(self.path), self.encoding)

    def _scanned(self) -> tuple[bytes, int]:
        """The first block that is not ASCII, and so shows the encoding; and a bound on the rows."""
        sample, lines = b"", 1
        with pa.input_stream(self.path) as stream:
            while block := stream.read(_BLOCK):
                if not sample and not block.isascii():
                    # The block must not end within a character.
                    while not block[-2:].isascii() and (more := stream.read(_BLOCK // 64)):
                        block += more
                    sample = block
                codes = np.frombuffer(block, np.uint8)
                lines += int(np.count_nonzero((codes == ord("\n")) | (codes == ord("\r"))))
        return sample, lines
