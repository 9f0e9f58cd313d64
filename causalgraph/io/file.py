"""A data file with its options, and a column as a reader finds it there."""

from __future__ import annotations

import errno
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa

from causalgraph.errors import DataError


@dataclass(frozen=True)
class File:
    """A data file with options, for when a bare path leaves something ambiguous.

    `encoding` names the character set, `decimal` is "." or "," (the other then separates
    thousands), and `sheet` is the name of a workbook's sheet.

    >>> cg.File("survey.csv", decimal=",").decimal
    ','
    """

    path: str | PathLike[str]
    encoding: str | None = None
    decimal: str | None = None
    sheet: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.path, str | PathLike):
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
class Stored:
    """A column as its file or frame holds it, indexed as a user would look its rows up."""

    values: pd.Series[Any]
    is_typed: bool = True  # the format tells numbers from text, so text was meant as text
    decimal: str | None = "."  # the file's decimal mark; None if it shows none, or both
    is_stated: bool = False  # the user named that mark
    labels: Mapping[Any, str] = field(default_factory=dict)  # Stata's or SPSS's value labels
    blanked: Mapping[str, int] = field(default_factory=dict)  # counts of NA and the like in numbers


def from_arrow(cells: pa.Array | pa.ChunkedArray, index: pd.Index[Any]) -> pd.Series[Any]:
    """An Arrow column as a series, with every digit of its whole numbers."""
    if pa.types.is_decimal(cells.type):
        cells = cells.cast(pa.float64() if cells.type.scale else pa.string())
    elif pa.types.is_dictionary(kind := cells.type):  # older pyarrow cannot convert unsigned codes
        cells = cells.cast(pa.dictionary(pa.int32(), kind.value_type, kind.ordered))
    exact = {pa.bool_(): pd.BooleanDtype(), pa.int64(): pd.Int64Dtype()} if cells.null_count else {}
    series: pd.Series[Any] = cells.to_pandas(date_as_object=False, types_mapper=exact.get)
    return series.set_axis(index)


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
