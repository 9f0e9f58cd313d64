"""Reading a table from a file of any format.

Each format is a module with `header` and `load`, the `OPTIONS` of `File` that it takes, and the
`FAILURES` that its library raises on a damaged file.
"""

from collections.abc import Sequence
from importlib import import_module
from types import ModuleType

import pandas as pd

from causalgraph.errors import DataError, suggestion

from .columns import Stored
from .file import File, reading
from .names import Wanted
from .parquet import is_parquet

_FORMATS = {
    **dict.fromkeys([".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"], "workbook"),
    **dict.fromkeys([".dta", ".sav", ".zsav"], "labelled"),
}
_FOREIGN = ".7z .arrow .feather .json .jsonl .pickle .pkl .rda .rdata .rds .sas7bdat .xpt .xz .zip"


def read_table(
    file: File,
    columns: Sequence[str],
    *,
    optional: Sequence[str] = (),
    identifiers: Sequence[str] = (),
) -> pd.DataFrame:
    """The `columns`, and those of `optional` that are there, under the names asked for.

    The index holds the numbers by which a user would look the rows up. Columns that are also
    named in `identifiers` are labels, and keep their letter case and every digit.
    """
    reader = _reader(file)
    with reading(file.location, *reader.FAILURES):
        stored: Stored = reader.load(file, Wanted(columns, optional))
        return stored.into_frame(identifiers, file.decimal)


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
                f"{suffix} files are not read. Save it as CSV, Excel, Parquet, Stata or SPSS."
            )
        name = "parquet" if is_parquet(path) else _FORMATS.get(suffix, "delimited")
        reader = import_module(f".{name}", __package__)
        for option in ("encoding", "decimal", "sheet"):
            if getattr(file, option) is not None and option not in reader.OPTIONS:
                raise DataError(f"{option} has no meaning for this kind of file. Leave it out.")
    return reader
