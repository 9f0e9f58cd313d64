"""A sampling design: its strata, and the clusters that are nested in them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from causalgraph.data.block import Ints, Keyed
from causalgraph.data.schema import Cells, complete_rows
from causalgraph.data.source import Partition, Source
from causalgraph.errors import DataError, listing

STRATUM = "(the stratum)"  # the column of a block that holds each row's, counted from 0
SCRAMBLE = np.int64(0x1E3779B97F4A7C15)  # `a * SCRAMBLE + b` gives each pair a key of its own


@dataclass(frozen=True, eq=False)
class SamplingDesign:
    """All strata and clusters of the data, even those that a subpopulation has no row in."""

    strata: str | None
    cluster: str | None  # without one, each row is a cluster
    stratum_keys: Ints  # in order
    sizes: Ints  # the number of clusters in each stratum
    clusters: pd.Series[int]  # each cluster's stratum, by its key; empty if they are rows

    def place(self, cells: Mapping[str, Cells], kept: Any, clusters: Ints) -> tuple[Ints, Ints]:
        """The stratum of each kept row, and its cluster's key, which no other stratum shares."""
        column = cells[str(self.strata)]
        keys = cluster_keys(column)[kept]
        stratum = np.searchsorted(self.stratum_keys, keys)
        if (is_alone := self.sizes[stratum] < 2).any():
            labels = pd.unique(column.column.to_numpy()[kept][is_alone])
            unit = "cluster" if self.cluster else "row"
            raise DataError(
                f"There is only one {unit} where {self.strata} is {listing(labels, 8)}, and a "
                "stratum's variance needs two. Merge each such stratum with a similar one."
            )
        return stratum, keys * SCRAMBLE + clusters if self.cluster else clusters


def design_of(source: Source, strata: str | None, cluster: str | None) -> SamplingDesign:
    """The design of all the user's rows that have both labels, whichever a source keeps."""
    data, names = source.origin, list(filter(None, [strata, cluster]))
    design: SamplingDesign | None = data.designs.get((strata, cluster))
    if design is not None:
        return design

    def part(frame: Partition) -> tuple[Keyed, list[pd.Series[int]]]:
        cells = {name: Cells(frame[name]) for name in names}
        labelled = slice(None) if (rows := complete_rows(cells)) is None else rows
        stratum = (cluster_keys(cells[strata]) if strata else np.zeros(len(frame), int))[labelled]
        found = pd.Series(stratum[:0])
        if cluster:
            found = pd.Series(stratum, stratum * SCRAMBLE + cluster_keys(cells[cluster])[labelled])
        return Keyed(stratum, np.ones((1, len(stratum)))), [found[~found.index.duplicated()]]

    rows, parts = data.table(names, identifiers=names).total(part)
    (keys, (sizes,)), found = rows.sums(), pd.concat(parts)
    found = found[~found.index.duplicated()].sort_index()
    clusters = pd.Series(np.searchsorted(keys, found), found.index)
    sizes = np.bincount(clusters) if cluster else sizes.astype(int)
    design = data.designs[strata, cluster] = SamplingDesign(strata, cluster, keys, sizes, clusters)
    return design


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
