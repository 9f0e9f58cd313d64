"""What a page is made of: paragraphs, tables and figures."""

from __future__ import annotations

import csv
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np
import pandas as pd

from causalgraph.display.text import number
from causalgraph.errors import in_prose

MOST_ROWS = 200  # of a table on the page; its file has them all
_STARTS_FORMULA = ("=", "+", "-", "@")


@dataclass(frozen=True)
class Text:
    """A paragraph, or a list if its lines start with a dash."""

    text: str
    style: str = ""  # a class of the style sheet, or "heading" or "listing"
    lead: str = ""  # some words before it, in bold


@dataclass(frozen=True, eq=False)
class Table:
    """A table as the page shows it, and as its file holds it if that differs."""

    name: str  # of its file, and never a user's text
    shown: pd.DataFrame
    caption: str = ""
    data: pd.DataFrame | None = None

    def rows(self) -> Iterator[list[str]]:
        """The cells on the page, each row after its name."""
        for name, *cells in self.shown.head(MOST_ROWS).itertuples(name=None):
            label = f"{name:.7g}" if isinstance(name, float) else name
            yield [cell(label) if isinstance(name, tuple) else str(label), *map(cell, cells)]

    def to_csv(self) -> str:
        """The file, with the byte order mark that Excel needs to read UTF-8."""
        table = pd.DataFrame(self.shown if self.data is None else self.data)
        table = table.reset_index(allow_duplicates=True).astype(object).map(_inert)
        table.columns = table.columns.map(_inert)
        return "\ufeff" + table.to_csv(
            index=False, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\r\n"
        )


@dataclass(frozen=True)
class Figure:
    """An `<svg>` element, whose maker has escaped the text within it."""

    name: str  # of its file, and never a user's text
    svg: str
    caption: str


Part = Text | Table | Figure


def printed(sections: Iterable[str | pd.DataFrame], name: str) -> Iterator[Part]:
    """A result's printout, less what only a terminal should show."""
    for each in sections:
        if not isinstance(each, str):
            yield Table(name, each.rename(columns=lambda column: str(column).replace("_", " ")))
        elif text := in_prose(each).strip():
            yield Text(text)


def as_files(parts: Iterable[Part]) -> dict[str, str]:
    """The text of each table and figure, by the name of its file."""
    seen: Counter[str] = Counter()
    files = {}
    for part in parts:
        if not isinstance(part, Text):
            suffix, text = ("csv", part.to_csv()) if isinstance(part, Table) else ("svg", part.svg)
            seen[key := f"{part.name}.{suffix}"] += 1
            repeat = f"-{seen[key]}" * (seen[key] > 1)
            files[f"report-{part.name.replace('_', '-')}{repeat}.{suffix}"] = text
    return files


def cell(value: Any) -> str:
    """A value in a table.

    >>> [cell(each) for each in (1566, 0.123456, float("nan"), True, ("a", "b"))]
    ['1,566', '0.1235', '', 'yes', 'a, b']
    """
    if isinstance(value, tuple | list):
        return ", ".join(map(str, value))
    if pd.isna(value):
        return ""
    if isinstance(value, bool | np.bool_):
        return "yes" if value else "no"
    if not isinstance(value, Real):
        return str(value)
    return f"{value:,}" if isinstance(value, Integral) else number(float(value))


def _inert(value: Any) -> Any:
    """A cell that a spreadsheet cannot take for a formula, as it would "=1+1" or "-inf"."""
    if isinstance(value, Real):
        return value if np.isfinite(float(value)) else None
    text = cell(value)
    return "'" * text.lstrip().startswith(_STARTS_FORMULA) + text
