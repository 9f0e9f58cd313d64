"""A data file, with what its bytes leave open."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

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

    @property
    def location(self) -> Path:
        """The path, with `~` expanded."""
        return Path(self.path).expanduser()


@contextmanager
def reading(path: Path, *failures: type[Exception]) -> Iterator[None]:
    """Put the file's name on what goes wrong while it is read, a library's `failures` included."""
    damaged: tuple[type[Exception], ...] = (OSError, *failures)
    try:
        yield
    except DataError as error:
        if str(error).startswith(str(path)):
            raise
        raise DataError(f"{path}: {error}") from None
    except PermissionError:
        raise DataError(f"{path}: Permission to read this was denied.") from None
    except UnicodeError as error:
        raise DataError(
            f"{path}: The text cannot be decoded ({error}). If the extension is right, name the "
            'encoding, as with encoding="cp1251" in cg.File or the study file.'
        ) from None
    except damaged as error:
        raise DataError(
            f"{path}: The file is damaged, cut short or not what its extension says ({error}). "
            "Save or copy it again."
        ) from error
