"""Chosen columns of the user's data, in memory or in partitions."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from causalgraph.data.block import Ints, Mask
from causalgraph.errors import DataError, MethodError, listing, suggestion
from causalgraph.io.cells import ColumnInfo

T = TypeVar("T")
Scan = Callable[[Callable[[pd.DataFrame, Ints], Any]], Any]


@dataclass(frozen=True, eq=False)
class Table:
    """Normalised columns that can be scanned. `frame` holds them all, unless they are streamed."""

    columns: tuple[str, ...]
    frame: pd.DataFrame | None = None
    scan: Scan | None = None
    info: Mapping[str, ColumnInfo] = field(default_factory=dict)
    is_shared: bool = False  # the frame may be a view of an array that its owner goes on writing to

    @staticmethod
    def of(frame: pd.DataFrame, columns: Sequence[str]) -> Table:
        """The table of some columns of a frame in memory, as they are."""
        return Table(tuple(columns), frame)

    def sum(self, part: Callable[[pd.DataFrame, Ints], T | None]) -> T | None:
        """Add up `part(frame, positions)` over the partitions."""
        if self.frame is not None:
            return part(self.frame, np.arange(len(self.frame)))
        result: T | None = self.scan and self.scan(part)
        return result

    def where(self, keep: Callable[[pd.DataFrame], Mask]) -> Table:
        """The table of the rows that `keep` marks, with their positions counted afresh."""
        if self.frame is not None:
            return replace(self, frame=self.frame[keep(self.frame)], is_shared=False)
        sizes = self.sum(lambda frame, rows: [(at, keep(frame).sum()) for at in rows[:1]]) or []
        ends = dict(zip(dict(sizes), accumulate(size for _, size in sizes), strict=True))

        def scan(part: Callable[[pd.DataFrame, Ints], Any]) -> Any:
            def kept(frame: pd.DataFrame, rows: Ints) -> Any:
                frame = frame[keep(frame)]
                return (
                    part(frame, ends[rows[0]] + np.arange(-len(frame), 0)) if len(frame) else None
                )

            return self.sum(kept)

        return replace(self, scan=scan)

    def fetch(self, positions: Ints) -> pd.DataFrame:
        """The rows at some ascending positions, in memory."""
        columns = list(self.columns)
        parts = self.sum(lambda frame, rows: [frame[columns][np.isin(rows, positions)]])
        return pd.concat(parts or [])

    def whole(self, needed_by: str) -> pd.DataFrame:
        """All rows at once, for work that cannot be done by partition."""
        if self.frame is None:
            raise streamed_error(needed_by)
        return self.frame[list(self.columns)]


def streamed_error(needed_by: str) -> MethodError:
    """The refusal for work that needs all rows at once, on data that are streamed."""
    return MethodError(
        f"{needed_by} needs all rows at once, and these data are read a part at a time. "
        "DoublyRobust, Weighting, Regression, Stratification, EntropyBalancing, Conditioning, "
        "PartiallyLinear and TwoStage work on them with the built-in models; or load the data, or "
        "a sample of them, into a pandas frame."
    )


def present(header: Sequence[Any], columns: Sequence[str], optional: Sequence[str]) -> list[str]:
    """The wanted columns and the optional ones that exist; an error if one is absent or twice."""
    known = set(header)
    if absent := [name for name in columns if name not in known]:
        others = [name for name in header if name not in columns]
        hints = "".join(suggestion(name, others) for name in absent[:3])
        raise DataError(
            f"The data have no column {listing(map(repr, absent))}.{hints} Their columns are "
            f"{listing(header, 12) or 'none'}. Correct the name; a node that was not measured "
            "must be declared latent in the graph."
        )
    chosen = [name for name in dict.fromkeys([*columns, *optional]) if name in known]
    if len(known) < len(header) and (twice := [n for n in chosen if header.count(n) > 1]):
        raise DataError(f"The data have several columns named {listing(twice)}. Keep one of each.")
    return chosen
