"""From a partition's cells to a block."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from causalgraph.data.block import Array, Block, Ints, Roles, ones
from causalgraph.data.schema import Cells, complete_rows
from causalgraph.errors import DataError

Reader = Callable[[pd.DataFrame], Mapping[str, Cells]]


@dataclass(frozen=True, eq=False)
class Encoder:
    """Turns a partition into a block, with the codes that the survey settled."""

    read: Reader
    gappy: Sequence[str]
    treatment: str | None
    outcome: str | None
    weights: str | None
    cluster: str | None
    codes: Mapping[str, Mapping[Any, int]]  # empty for a number column
    arm_codes: Mapping[Any, int] | None
    outcome_codes: Mapping[Any, float] | None
    mean_weight: float
    copies: bool

    def __call__(self, frame: pd.DataFrame, rows: Ints) -> Block:
        cells = self.read(frame)
        keep = complete_rows(cells, self.gappy)

        def values(name: str, codes: Mapping[Any, Any] | None, absent: float = 0) -> Array:
            if codes:
                return cells[name].mapped(codes, absent)
            numbers = cells[name].numbers()
            return numbers.copy() if self.copies else np.ascontiguousarray(numbers)

        y = w = r = ones(len(frame))
        if self.outcome:
            y = values(self.outcome, self.outcome_codes, np.nan)
        if self.gappy:
            y, r = np.nan_to_num(y), 1.0 - np.isnan(y)
        if self.weights:
            w = values(self.weights, None)
            if (w < 0).any() or self.mean_weight <= 0:
                raise DataError(
                    f"The weights in {self.weights!r} are negative, or all zero. A "
                    "sampling weight is the number of people that a row stands for; correct them."
                )
            w, keep = w / self.mean_weight, (w > 0 if keep is None else keep & (w > 0))
        columns = {name: values(name, codes) for name, codes in self.codes.items()}
        if self.treatment:
            columns[self.treatment] = values(self.treatment, self.arm_codes)
        if self.outcome:
            columns[self.outcome] = y
        cluster = cluster_keys(cells[self.cluster]) if self.cluster else rows
        block = Block(columns, w, r, cluster, rows, Roles(self.treatment or "", self.outcome or ""))
        return block if keep is None or keep.all() else block.take(keep)


def cluster_keys(cells: Cells) -> Ints:
    """A whole number for each label, the same in every partition, with no list of all labels."""
    if cells.is_text:
        codes, distinct = cells.coded()
        labels = np.array([*map(str, distinct), ""], dtype=object)
        return pd.util.hash_array(labels).view(np.int64)[codes]
    if cells.column.dtype.kind in "iu":
        return cells.column.to_numpy(np.int64, na_value=0, copy=True)
    values = np.nan_to_num(cells.values)
    whole = (values % 1 == 0) & (np.abs(values) < 2.0**63)
    return np.where(whole, np.where(whole, values, 0).astype(np.int64), values.view(np.int64))
