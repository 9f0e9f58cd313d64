"""Stata, SPSS and SAS files, whose codes may carry labels."""

from collections.abc import Sequence
from typing import Any

import pandas as pd
import pyreadstat

from causalgraph.decoding import encoding_of
from causalgraph.errors import DataError

from .file import File, Stored
from .layout import Wanted

OPTIONS = ("encoding",)
FAILURES = (pyreadstat.ReadstatError, pyreadstat.PyreadstatError)

_READERS: dict[str, Any] = {
    ".dta": pyreadstat.read_dta,
    ".sav": pyreadstat.read_sav,
    ".zsav": pyreadstat.read_sav,
    ".xpt": pyreadstat.read_xport,
    ".sas7bdat": pyreadstat.read_sas7bdat,
}
_XPORT_RECORD = 80


def header(file: File, wanted: Wanted) -> Sequence[str]:
    """The names of the variables."""
    return list(_read(file, metadataonly=True)[1].column_names)


def load(file: File, wanted: Wanted) -> dict[str, Stored]:
    """The wanted variables. Values that the file declares missing are missing."""
    found = wanted.match(header(file, wanted))
    frame, meta = _read(file, usecols=list(set(found.values())))
    if found and frame.empty:
        raise DataError("There are no rows.")
    frame.index = pd.RangeIndex(1, len(frame) + 1)
    return {
        name: Stored(frame[variable], labels=meta.variable_value_labels.get(variable, {}))
        for name, variable in found.items()
    }


def _read(file: File, **options: Any) -> Any:
    path, suffix = file.location, file.location.suffix.lower()
    # A transport file has no count of its rows, so only its length shows that it is whole.
    if suffix == ".xpt" and path.stat().st_size % _XPORT_RECORD:
        raise OSError(f"it is not made of {_XPORT_RECORD}-byte records")
    encoding = file.encoding and encoding_of(b"", file.encoding)
    return _READERS[suffix](str(path), encoding=encoding, **options)
