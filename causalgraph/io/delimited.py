"""CSV and its kin, compressed or not."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice

import numpy as np
import pyarrow as pa
from pyarrow import csv as arrow_csv

from causalgraph.decoding import decode
from causalgraph.errors import DataError

from .columns import Stored
from .file import File
from .names import HEADER_ROWS, Wanted
from .numbers import decimal_marks
from .rows import filled_rows, refuse_totals

OPTIONS = ("encoding", "decimal")
FAILURES = (pa.ArrowException,)

_BLOCK = 1 << 20
_LINE = re.compile(r"[^\r\n]*(\r\n|\r|\n)|[^\r\n]+")


def header(file: File, wanted: Wanted) -> Sequence[str]:
    """The cells of the header."""
    return _Text(file, wanted).header


def load(file: File, wanted: Wanted) -> Stored:
    """The wanted columns as text, with rows numbered as a spreadsheet would show them."""
    text = _Text(file, wanted)
    found = {name: text.header.index(cell) for name, cell in wanted.match(text.header).items()}
    chunks: dict[str, list[pa.Array]] = {name: [] for name in found}
    masks, skipped, last = [np.empty(0, bool)], list[int](), None
    for batch in text.batches(skipped):
        masks.append(filled_rows(batch))
        if not masks[-1].all():
            batch = batch.filter(masks[-1])
        for name, position in found.items():
            chunks[name].append(batch.column(position))
        last = batch if len(batch) else last
    if last is None:
        raise DataError("There are no rows below the header.")
    filled, first = np.concatenate(masks), text.position + 2
    rows = np.arange(first, first + len(filled) + len(skipped))
    rows = np.delete(rows, np.array(skipped, int) - first)[filled]
    text.refuse_open_quote(last.columns[-1][-1].as_py() or "", rows[-1])
    refuse_totals(last, rows[-1])
    columns = {name: pa.chunked_array(parts) for name, parts in chunks.items()}
    return Stored(columns, rows, typed=False, usual_decimal=text.usual_decimal())


class _Text:
    """A file's text, with its separator and header: those under which the wanted names appear."""

    def __init__(self, file: File, wanted: Wanted) -> None:
        self.path = file.location
        self.utf8: bytes | None = None
        # ASCII needs no decoding, so it is streamed from disk instead of being held whole.
        if file.encoding or not all(b.isascii() and b"\0" not in b for b in self._blocks()):
            self.utf8 = decode(self._open().read(), file.encoding).encode()
        self.head = self._head()
        self.separator, self.position, self.header = self._find_header(wanted)
        if not any(cell.strip() for cell in self.header):
            raise DataError("The file is empty, or has no row of column names.")
        # Arrow cannot skip spaces before a quote, or between aligned columns.
        if self.separator == " " or re.search(
            f'[{self.separator}] +"[^{self.separator}\r\n]', self.head
        ):
            self.utf8 = self._without_padding()
            self.head = self._head()
            self.position, self.header = wanted.header_among(self._records(self.separator))

    def batches(self, skipped: list[int]) -> Iterator[pa.RecordBatch]:
        """The rows below the header. Blank ones of the wrong width are added to `skipped`."""
        names = [str(position) for position in range(self._width())]
        above = islice(self._records(self.separator), self.position + 1)
        lines = sum(len(_LINE.findall(",".join(row) + "\n")) for row in above)
        ragged = []

        def on_wrong_width(row: arrow_csv.InvalidRow) -> str:
            number = row.number - lines + self.position + 1
            if not row.text.replace(self.separator, "").strip(' \t"\x1a'):
                skipped.append(number)
                return "skip"
            ragged.append(
                f"Row {number} should have {len(names)} cells but has {row.actual_columns}: "
                f"{row.text[:80]!r}. Remove it if it is a note; otherwise look for "
                f"a stray {self.separator!r} or quote, or a file that was cut short."
            )
            return "error"

        if not list(islice(_LINE.finditer(self.head), lines, lines + 1)):
            return
        try:
            yield from arrow_csv.open_csv(
                self._open(),
                arrow_csv.ReadOptions(
                    use_threads=False, block_size=_BLOCK, skip_rows=lines, column_names=names
                ),
                arrow_csv.ParseOptions(
                    delimiter=self.separator,
                    newlines_in_values=True,
                    ignore_empty_lines=False,
                    invalid_row_handler=on_wrong_width,
                ),
                arrow_csv.ConvertOptions(
                    check_utf8=False,
                    column_types=dict.fromkeys(names, pa.string()),
                    null_values=[""],
                    strings_can_be_null=True,
                ),
            )
        except pa.ArrowInvalid as error:
            if "straddl" in str(error):
                ragged.append("A row runs on for over a megabyte. Look for an unclosed quote.")
            if ragged:
                raise DataError(ragged[0]) from None
            raise

    def usual_decimal(self) -> str | None:
        """The decimal mark that the first rows show, or that goes with the separator."""
        marks = decimal_marks(self._first_rows())
        if self.separator == ",":
            # A quoted "1,2" may be a list, so it casts doubt on the point but proves nothing.
            return None if marks == {","} else "."
        if not marks and self.separator != ";":
            return "."
        return marks.pop() if len(marks) == 1 else None

    def refuse_open_quote(self, last_cell: str, row: int) -> None:
        """Arrow lets a quote that is never closed take in the rest of the file as one cell."""
        if re.search("[\r\n]", last_cell) and sum(b.count(b'"') for b in self._blocks()) % 2:
            raise DataError(f"Row {row} opens a quote that is never closed. Close or remove it.")

    def _find_header(self, wanted: Wanted) -> tuple[str, int, Sequence[str]]:
        candidates = []
        for separator in ",;\t|":
            position, row = wanted.header_among(self._records(separator))
            if wanted.all_in(row) and len(row) > 1:
                return separator, position, row
            candidates.append((separator, position, row))
        # Spaces also part the words of a title, so they count only if they give every name.
        position, row = wanted.header_among(self._records(" "))
        if wanted.all_in(row) and len(row) > 1:
            return " ", position, row
        return max(candidates, key=lambda each: wanted.likeness(each[2]))

    def _width(self) -> int:
        """The cells in a row, where only the header or only the rows may end in a separator."""
        first = next((row for row in self._first_rows() if "".join(row).strip()), self.header)
        shorter, longer = sorted([first, self.header], key=len)
        return len(self.header if "".join(longer[len(shorter) :]).strip() else first)

    def _first_rows(self) -> Iterator[list[str]]:
        return islice(self._records(self.separator), self.position + 1, self.position + HEADER_ROWS)

    def _records(self, separator: str) -> Iterator[list[str]]:
        # Under the wrong separator a wide row is one cell, too long for the csv module.
        with suppress(csv.Error):
            lines = (line.group() for line in _LINE.finditer(self.head))
            yield from csv.reader(lines, delimiter=separator, skipinitialspace=True)

    def _without_padding(self) -> bytes:
        lines = io.StringIO(self._open().read().decode(), newline=None)
        rows = csv.reader(
            (line.strip(" \n") + "\n" for line in lines),
            delimiter=self.separator,
            skipinitialspace=True,
            strict=True,
        )
        text = io.StringIO()
        try:
            csv.writer(text, delimiter=self.separator).writerows(rows)
        except csv.Error as error:
            raise DataError(f"A quote is misplaced by line {rows.line_num} ({error}).") from None
        return text.getvalue().encode()

    def _head(self) -> str:
        return next(self._blocks(), b"").decode(errors="ignore")

    def _open(self) -> pa.NativeFile:
        return pa.input_stream(self.path) if self.utf8 is None else pa.BufferReader(self.utf8)

    def _blocks(self) -> Iterator[bytes]:
        with self._open() as stream:
            while block := stream.read(_BLOCK):
                yield block
