"""Data that do not exist until they are asked for: a Polars `LazyFrame` or a DuckDB relation."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from causalgraph.data.table import present
from causalgraph.errors import DataError, listing
from causalgraph.io.file import from_arrow


def is_query(data: object) -> bool:
    """Whether these are lazy data whose columns can be chosen."""
    return any(
        all(hasattr(type(data), name) for name in methods)
        for methods in [("collect_schema", "collect"), ("sql_query", "project")]
    )


class Query:
    """A query's rows, which stay the same although the query may give others each time it runs.

    Its first run fetches the `expected` columns too, or all if none are. A column that is asked for
    later takes another run, which must bring the same rows, in any order.
    """

    def __init__(self, query: Any, expected: Sequence[str] | None) -> None:
        self._query, self._is_polars = query, hasattr(type(query), "collect_schema")
        self._header = query.collect_schema().names() if self._is_polars else query.columns
        self._expected = self._header if expected is None else expected
        self._held: pa.Table | None = None

    def table(self, columns: Sequence[str], optional: Sequence[str] = ()) -> pa.Table:
        """A table with these columns, the optional ones that exist, and any fetched before."""
        names = present(self._header, columns, [*optional, *self._expected])
        if (held := self._held) is None:
            self._held = self._run(names)
        elif added := [name for name in names if name not in held.column_names]:
            again = self._run([*held.column_names, *added])
            before, after = _row_hashes(held), _row_hashes(again.select(held.column_names))
            if not np.array_equal(np.sort(before), np.sort(after)):
                raise DataError(
                    f"The query was run again for {listing(added)}, and gave other rows than the "
                    "estimate used. Put the column in the graph, so that it is fetched with the "
                    "rest, or pass the query's result as a frame."
                )
            ranks = np.argsort(np.argsort(before, kind="stable"))
            self._held = again.take(np.argsort(after, kind="stable")[ranks])
        return self._held

    def _run(self, names: Sequence[str]) -> pa.Table:
        # Columns are chosen by position, since a name could be read as a pattern or as SQL.
        places = [self._header.index(name) for name in names]
        if self._is_polars:
            import polars

            return self._query.select(polars.nth(places)).collect().to_arrow()
        chosen = self._query.project(", ".join(f"#{place + 1}" for place in places))
        return pa.table(chosen).rename_columns(names)


def _row_hashes(table: pa.Table) -> Any:
    rows = pd.RangeIndex(len(table))
    frame = pd.concat([from_arrow(column, rows) for column in table.columns], axis=1)
    return pd.util.hash_pandas_object(frame, index=False).to_numpy()
