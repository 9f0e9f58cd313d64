"""Who is tied to whom: from a graph, a frame or a file, to a sparse matrix over the data's rows."""

from __future__ import annotations

import os
from collections.abc import Iterator, Set
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from causalgraph.data.block import Ints
from causalgraph.data.source import Source, open_source
from causalgraph.errors import DataError, listing
from causalgraph.io import File
from causalgraph.io.cells import Rule, Stored, normalise
from causalgraph.io.formats import column_names

if TYPE_CHECKING:
    from scipy.sparse import csr_array


class Ties:
    """A snapshot of pairs of units. Direction, repeats and self-ties count for nothing.

    >>> ties = Ties([("a", "b"), ("b", "a"), ("c", "c")])
    >>> ties.matrix(pd.Index(["c", "b", "a"], name="id")).toarray().tolist()
    [[False, False, False], [False, False, True], [False, True, False]]
    """

    def __init__(self, given: object) -> None:
        pairs = _pairs(given)
        _require_two(pairs.columns.tolist())
        codes, labels = _coded(pd.concat([pairs.iloc[:, 0], pairs.iloc[:, 1]], ignore_index=True))
        if (codes < 0).any():
            raise DataError(
                f"{(codes < 0).sum():,} ends of ties are missing. Remove those rows: a unit with "
                "no neighbours needs no row among the ties."
            )
        self._ends = codes.astype(np.int32).reshape(2, -1)
        tidied, _ = normalise("ties", Stored(labels.to_series()), Rule("identifiers"))
        self._labels = pd.Index(tidied, tupleize_cols=False)
        self._header = pd.Index(pairs.columns if _is_file(given) else [])

    @staticmethod
    def of(given: object) -> Ties:
        """The snapshot of what a user passed as `ties`."""
        return given if isinstance(given, Ties) else Ties(given)

    def __len__(self) -> int:
        return int(self._ends.shape[1])

    def __repr__(self) -> str:
        return f"<{len(self):,} ties>"

    def matrix(self, units: pd.Index[Any]) -> csr_array:
        """True for each pair of neighbours, both ways, in the order of `units`."""
        from scipy.sparse import csr_array

        if len(self._header) and (positions(units, self._header) >= 0).all():
            raise DataError(
                f"The file of ties begins with the units {listing(self._header)} where the names "
                "of its columns belong. Add a first line such as from,to."
            )
        places = positions(units, self._labels).astype(np.int32)
        if len(unknown := self._labels[places < 0]):
            raise DataError(
                f"The ties name {len(unknown):,} units that are not in the column {units.name!r}, "
                f"such as {listing(map(repr, unknown[:5].tolist()))}. "
                "Remove those ties, or add a row for each unit; with missing='drop', it counts as "
                "a neighbour even if its outcome is missing."
            )
        first, second = places[self._ends]
        one_way = csr_array((first != second, (first, second)), shape=(len(units), len(units)))
        # A sum of booleans drops the zeros, and cannot count a tie twice.
        return csr_array(one_way + one_way.T)


def read_units(source: Source, unit: str) -> pd.Index[Any]:
    """Each row's label, which must be there and be its own."""
    column = source.table([unit], identifiers=[unit]).whole("A network")[unit]
    codes, labels = _coded(column)
    if (codes < 0).any():
        raise DataError(
            f"{(codes < 0).sum():,} rows have no {unit!r}, so their ties cannot be found. "
            "Give each row a label."
        )
    if len(labels) < len(codes):
        repeated = labels[np.bincount(codes) > 1].tolist()
        raise DataError(
            f"The column {unit!r} repeats {listing(map(repr, repeated), 5)}. A network needs one "
            "row for each unit: merge the repeats, or name the column that tells them apart."
        )
    return labels.rename(unit)


def positions(units: pd.Index[Any], labels: pd.Index[Any]) -> Ints:
    """Where each label is among the units; -1 if nowhere. A file's "7" is a frame's 7."""
    if (units.dtype.kind in "iuf") != (labels.dtype.kind in "iuf"):
        spelled = _as_text(units)
        if spelled.is_unique:
            return spelled.get_indexer(_as_text(labels))
    return units.get_indexer(labels)


def _as_text(labels: pd.Index[Any]) -> pd.Index[Any]:
    text = labels.astype(str)
    return text.str.removesuffix(".0") if labels.dtype.kind == "f" else text


def _coded(column: pd.Series[Any]) -> tuple[Ints, pd.Index[Any]]:
    try:
        codes, labels = pd.factorize(column)
    except (TypeError, NotImplementedError) as error:
        raise DataError("A unit's label must be one number or one word, not a list.") from error
    if isinstance(labels, pd.CategoricalIndex):
        labels = labels.astype(labels.categories.dtype)
    return codes, labels.infer_objects()


def _is_file(given: object) -> bool:
    return isinstance(given, str | os.PathLike | File)


def _pairs(given: Any) -> pd.DataFrame:
    if isinstance(given, pd.DataFrame):
        return given
    if _is_file(given):
        file = given if isinstance(given, File) else File(given)
        _require_two(names := column_names(file))
        return open_source(file).table(names, identifiers=names).whole("Ties")
    if hasattr(given, "__arrow_c_stream__"):
        import pyarrow

        return pyarrow.table(given).to_pandas()  # type: ignore[no-any-return]
    if hasattr(given, "adjacency"):  # a networkx graph
        given = list(given.edges())
    if isinstance(given, list | tuple | Set | Iterator | np.ndarray):  # a graph's `edges` is a Set
        with suppress(TypeError, ValueError):  # its items are not pairs
            pairs = given if isinstance(given, np.ndarray) else list(given)
            return pd.DataFrame(pairs if len(pairs) else {0: [], 1: []})
    raise DataError(
        "The ties must be a networkx graph, a frame with two columns, a list of pairs or the path "
        f"of a file, and this {type(given).__name__} is none of them."
    )


def _require_two(columns: list[Any]) -> None:
    if len(columns) != 2:
        raise DataError(
            f"The ties need two columns, one for each end, and have {len(columns)}: "
            f"{listing(columns) or 'none'}. Give the two ends alone; ties have no weights."
        )
