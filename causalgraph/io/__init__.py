"""What the readers of all files share: options, the wanted columns, decoding and errors.

A reader decides only a file's layout, and `cells` decides what the cells say.
"""

from __future__ import annotations

import errno
import os
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from causalgraph.errors import DataError, listing, suggestion


@dataclass(frozen=True)
class File:
    """A data file with options, for when a bare path leaves something ambiguous.

    `encoding` names the character set, `decimal` is "." or "," (the other then separates
    thousands), and `sheet` is the name of a workbook's sheet.

    >>> cg.File("survey.csv", decimal=",").decimal
    ','
    """

    path: str | os.PathLike[str]
    encoding: str | None = None
    decimal: str | None = None
    sheet: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.path, str | os.PathLike):
            raise DataError(f"File takes a path, not a {type(self.path).__name__}.")
        if self.decimal not in (None, ".", ","):
            raise DataError(f'decimal must be "." or ",", not {self.decimal!r}.')
        for name, example in (("encoding", "cp1252"), ("sheet", "Sheet1")):
            if not isinstance(value := getattr(self, name), str | None):
                raise DataError(f'{name} must be a name such as "{example}", not {value!r}.')

    @property
    def location(self) -> Path:
        """The path, with `~` expanded."""
        return Path(os.path.expanduser(self.path))


@dataclass(frozen=True)
class Wanted:
    """The columns that a file must have, and those that are used if they are there."""

    columns: Sequence[str]
    optional: Sequence[str] = ()
    codes: Collection[str] = ()  # those whose spelling matters, so that 1.10 is not 1.1
    skipped: Collection[str] = ()  # those that were read before, and only help to find the header

    def match(self, header: Sequence[str]) -> dict[str, str]:
        """Each name's spelling in the header, whatever its case, spaces or Unicode form.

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
            if len(fits) > 1 and fits.count(name) != 1:
                raise DataError(
                    f"More than one column could be {name!r}: {listing(map(repr, fits))}. "
                    "Rename or remove all but one."
                )
            if fits:
                found[name] = name if name in fits else fits[0]
        if absent := [name for name in dict.fromkeys(self.columns) if name not in found]:
            names = [cell.strip() for cell in header if cell.strip()]
            unused = [cell.strip() for cell in header if cell not in found.values()]
            raise DataError(
                f"There is no column {listing(map(repr, absent))}.{suggestion(absent[0], unused)} "
                + (f"The columns are {listing(map(repr, names), 20)}." if names else "It is empty.")
            )
        return {name: cell for name, cell in found.items() if name not in self.skipped}

    def likeness(self, row: Sequence[str]) -> tuple[int, int]:
        """How much a row looks like the header: by the required names in it, then by its words."""
        cells = set(map(_folded, row))
        words = sum(cell.strip()[:1].isalpha() for cell in row)
        has_unnamed_index = words > 0 and not row[0]
        return sum(_folded(name) in cells for name in self.columns), words + has_unnamed_index

    def all_in(self, row: Sequence[str]) -> bool:
        """Whether a row holds every required name."""
        return 0 < len(self.columns) == self.likeness(row)[0]


def _folded(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def encoding_of(raw: bytes, stated: str | None = None) -> str:
    """The stated encoding, or else the one of UTF-8, UTF-16 and Windows-1252 that the bytes fit."""
    if stated:
        try:
            "a".encode(stated)
        except (LookupError, TypeError, ValueError):
            raise UnicodeError(f"{stated!r} is not the name of an encoding") from None
        return stated
    from charset_normalizer import from_bytes

    # Tables and graphs are not prose, so the sample that is scored as prose is kept to one byte.
    usual = ["utf_8", "utf_16", "cp1252"]
    best = from_bytes(raw, steps=1, chunk_size=1, threshold=float("inf"), cp_isolation=usual).best()
    if best is None:
        raise UnicodeError("it is not UTF-8, Windows-1252, or UTF-16 with a byte-order mark")
    return best.encoding


def decode(raw: bytes, encoding: str | None = None) -> str:
    """The text, without a byte-order mark; a `UnicodeError` if the bytes are not such text.

    >>> decode("São Paulo".encode("cp1252")), decode("São Paulo".encode("utf-16"))
    ('São Paulo', 'São Paulo')
    """
    return raw.decode(encoding_of(raw, encoding)).removeprefix("\ufeff")


class DataFileError(DataError):
    """A `DataError` whose message names its file."""


@contextmanager
def reading(path: Path, *failures: type[Exception]) -> Iterator[None]:
    """Put the file's name on what goes wrong while it is read, a library's `failures` included."""
    damaged: tuple[type[Exception], ...] = (OSError, *failures)
    try:
        yield
    except DataFileError:
        raise
    except DataError as error:
        raise DataFileError(f"{path}: {error}") from None
    except PermissionError:
        raise DataFileError(f"{path}: Permission to read this was denied.") from None
    except UnicodeError as error:
        raise DataFileError(
            f"{path}: The text cannot be decoded ({error}). If the extension is right, name the "
            'encoding, as with encoding="cp1251" in cg.File or the study file.'
        ) from None
    except damaged as error:
        if isinstance(error, OSError) and error.errno in (errno.ENAMETOOLONG, errno.ELOOP):
            raise DataFileError(f"{path}: {error.strerror}. Check the path.") from None
        raise DataFileError(
            f"{path}: The file is damaged, cut short or not what its extension says ({error}). "
            "Save or copy it again."
        ) from error
