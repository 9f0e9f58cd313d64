"""Choosing the reader for a file.

Each reader is a module with `header` and `load`, the `OPTIONS` of `File` that it takes, and the
`FAILURES` that its library raises on a damaged file.
"""

from collections.abc import Sequence
from importlib import import_module
from types import ModuleType

from causalgraph.errors import DataError, suggestion

from .file import File, Stored, reading
from .layout import Wanted
from .parquet import is_parquet

_FORMATS = {
    **dict.fromkeys([".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"], "workbook"),
    **dict.fromkeys([".dta", ".sav", ".zsav", ".xpt", ".sas7bdat"], "statistical"),
}
_FOREIGN = ".7z .arrow .feather .json .jsonl .pickle .pkl .rda .rdata .rds .xz .zip"


def read_columns(file: File, wanted: Wanted) -> dict[str, Stored]:
    """The wanted columns as the file stores them, under the names asked for."""
    reader = _reader(file)
    with reading(file.location, *reader.FAILURES):
        columns: dict[str, Stored] = reader.load(file, wanted)
        return columns


def column_names(file: File, wanted: Sequence[str] = ()) -> list[str]:
    """The names in the file's header, which any `wanted` names help to find."""
    reader = _reader(file)
    with reading(file.location, *reader.FAILURES):
        return [name.strip() for name in reader.header(file, Wanted(wanted)) if name.strip()]


def _reader(file: File) -> ModuleType:
    path, suffix = file.location, file.location.suffix.lower()
    with reading(path):
        if not path.exists():
            beside = [each.name for each in path.parent.glob("*")]
            raise DataError(f"There is no such file.{suggestion(path.name, beside)}")
        if suffix in _FOREIGN.split():
            raise DataError(
                f"{suffix} files are not read. Save it as CSV, Excel, Parquet, Stata, SPSS or SAS."
            )
        name = "parquet" if is_parquet(path) else _FORMATS.get(suffix, "delimited")
        reader = import_module(f".{name}", __package__)
        for option in ("encoding", "decimal", "sheet"):
            if getattr(file, option) is not None and option not in reader.OPTIONS:
                raise DataError(f"{option} has no meaning for this kind of file. Leave it out.")
    return reader
