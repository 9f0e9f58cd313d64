"""How results print, in a terminal and in a notebook."""

from __future__ import annotations

import math
import textwrap
from collections import Counter
from collections.abc import Iterable
from html import escape
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pandas as pd

WIDTH = 100


def number(value: float, digits: int = 4) -> str:
    """A number to about `digits` significant figures, with an exponent only at the extremes.

    >>> number(1794.34), number(0.0123456), number(3e-9)
    ('1,794', '0.01235', '3e-09')
    """
    if value == 0 or not 1e-4 <= abs(value) < 1e12:
        return f"{value + 0.0:.{digits - 1}g}"
    return f"{value:,.{max(0, digits - 1 - math.floor(math.log10(abs(value))))}f}"


def decimals(size: float, least: int = 0) -> int:
    """How many decimals show two digits of a number of this size, such as an interval's width.

    >>> decimals(6.1), decimals(0.034), decimals(2500)
    (1, 3, 0)
    """
    return max(1 - math.floor(math.log10(size)), least) if 0 < size < math.inf else max(least, 2)


def fixed(value: float, places: int) -> str:
    """A number with so many decimals, or with an exponent where that would be very long.

    >>> fixed(1794.34, 1), fixed(-0.001, 2), fixed(3.14e-12, 14), fixed(-math.inf, 1)
    ('1,794.3', '0.00', '3.14e-12', '-∞')
    """
    if math.isinf(value):
        return "∞" if value > 0 else "-∞"
    is_long = abs(value) >= 1e15 or (places > 8 and abs(value) < 1e-6)
    return number(value) if is_long else f"{value:z,.{places}f}"


def capitalised(text: str) -> str:
    """Text that starts a sentence. A name such as `pH` or `x = 1` keeps its spelling."""
    first = text.partition(" ")[0]
    is_word = first.isalpha() and first.islower() and len(first) > 1 and "=" not in text
    return text[0].upper() + text[1:] if is_word else text


def p_is(value: float) -> str:
    """A p-value as a sentence gives it.

    >>> p_is(0.0312), p_is(0.0)
    ('p = 0.031', 'p < 1e-15')
    """
    return f"p = {value:.2g}" if value >= 1e-15 else "p < 1e-15"


def numbered(names: Iterable[str]) -> list[str]:
    """The names, with a number after each one that recurs.

    >>> numbered("aba")
    ['a', 'b', 'a (2)']
    """
    seen: Counter[str] = Counter()
    found = []
    for name in names:
        seen[name] += 1
        found.append(name if seen[name] == 1 else f"{name} ({seen[name]})")
    return found


class Printable:
    """A result that prints its `sections`: paragraphs of plain text, and tables.

    A dataclass that derives from this passes `repr=False`.
    """

    def sections(self) -> list[str | pd.DataFrame]:
        """What to show, in order."""
        raise NotImplementedError

    def __repr__(self) -> str:
        return "\n".join(
            _wrapped(part)
            if isinstance(part, str)
            else part.to_string(float_format=number, na_rep="")
            for part in self.sections()
        )

    def _repr_html_(self) -> str:
        return "\n".join(
            f'<p style="white-space: pre-wrap">{escape(part)}</p>'
            if isinstance(part, str)
            else part.to_html(float_format=number, na_rep="", border=0)
            for part in self.sections()
        )


def _wrapped(text: str) -> str:
    return "\n".join(
        textwrap.fill(
            line,
            WIDTH,
            subsequent_indent=" " * (len(line) - len(line.lstrip()) + 2),
            break_long_words=False,
            break_on_hyphens=False,
        )
        for line in text.split("\n")
    )
