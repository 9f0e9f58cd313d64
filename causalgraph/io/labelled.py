"""Stata and SPSS files, whose codes may carry labels."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyreadstat

from causalgraph.errors import DataError

from .columns import Stored
from .file import File
from .names import Wanted
from .numbers import plain_numbers

OPTIONS = ("encoding",)
FAILURES = (pyreadstat.ReadstatError, pyreadstat.PyreadstatError)

_NO_ANSWER = {"missing", "refused", "don't know", "no answer", "not applicable", "unknown", "n/a"}
_OFF = {"no", "false", "control", "untreated", "placebo"}


def header(file: File, wanted: Wanted) -> Sequence[str]:
    """The names of the variables."""
    return list(_read(file, metadataonly=True)[1].column_names)


def load(file: File, wanted: Wanted) -> Stored:
    """The wanted variables. Values that the file declares missing are missing."""
    found = wanted.match(header(file, wanted))
    frame, meta = _read(file, usecols=list(set(found.values())))
    if frame.empty:
        raise DataError("There are no rows.")
    columns = {
        name: _labelled(pa.array(frame[variable]), meta.variable_value_labels.get(variable, {}))
        for name, variable in found.items()
    }
    return Stored(columns, np.arange(1, len(frame) + 1))


def _read(file: File, **options: Any) -> Any:
    stata = file.location.suffix.lower() == ".dta"
    read: Any = pyreadstat.read_dta if stata else pyreadstat.read_sav
    return read(str(file.location), encoding=file.encoding, **options)


def _labelled(codes: pa.Array, labels: Mapping[object, str]) -> pa.Array:
    """Labels in place of codes where the codes are only names; the numbers where they count."""
    if not labels or not (pa.types.is_integer(codes.type) or pa.types.is_floating(codes.type)):
        return codes
    seen = pc.unique(codes).drop_null()
    names = {code: labels.get(code, "").strip() for code in seen.to_pylist()}
    if not all(names.values()):
        unanswered = [code for code, name in names.items() if name.casefold() in _NO_ANSWER]
        return pc.if_else(pc.is_in(codes, pa.array(unanswered, codes.type)), None, codes)
    # A 0/1 code already says which level is on, unless its label says the opposite.
    if names.keys() <= {0, 1} and names.get(1, "").casefold() not in _OFF:
        return codes
    uses = Counter(name.casefold() for name in names.values())
    levels = [
        name if uses[name.casefold()] == 1 else f"{name} ({code:.15g})"
        for code, name in names.items()
    ]
    text = pa.array(levels).take(pc.index_in(codes, seen))
    numbers = plain_numbers(text, ".")
    return text if numbers is None else numbers
