"""The adjustment formula itself: compare within exact cells, and average over the target."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd

from causalgraph.data.block import Array, Block, Floats, Ints, Keyed, Mask
from causalgraph.data.sample import Sample
from causalgraph.diagnostics.chances import in_arm
from causalgraph.diagnostics.positivity import separating_columns
from causalgraph.errors import MethodError, OverlapError, listing, require_whole, suggestion
from causalgraph.estimators.adjustment import AdjustingMethod
from causalgraph.estimators.arms import ArmFit
from causalgraph.estimators.scores import Task
from causalgraph.inference.estimates import Parts
from causalgraph.models import Auto
from causalgraph.models.fitted import Given
from causalgraph.values import FrozenDict

Bins = int | Sequence[float]


@dataclass(frozen=True)
class Conditioning(AdjustingMethod):
    """The difference of means within each cell of the adjustment set, averaged over the target.

    `bins` coarsens number columns: a count of equally filled bins for all of them, or for each
    named column a count or a list of edges. A bin is closed on the left.

    >>> cg.Conditioning(bins={"age": [30, 40]}).bins["age"]
    (30.0, 40.0)
    """

    bins: int | Mapping[str, Bins] | None = None

    def __post_init__(self) -> None:
        if isinstance(self.bins, Mapping):
            checked = {name: _checked(name, bins) for name, bins in self.bins.items()}
            object.__setattr__(self, "bins", FrozenDict(checked))
        elif self.bins is not None:
            require_whole("bins, unless it is a dict by column,", self.bins, 2)

    def describe(self) -> str:
        cells = "exact cells" if self.bins is None else "coarsened cells"
        return (
            f"Mean outcomes were compared within {cells} of the adjustment set and averaged with "
            "the cells' shares of the target. The standard error includes the sampling of those "
            "shares."
        )

    def fit_arms(self, sample: Sample, task: Task) -> ArmFit:
        cells = _Cells(sample.covariates, self._edges(sample))
        count, target, centre = len(sample.arms), task.target, sample.centres[sample.outcome]

        def part(block: Block) -> Keyed:
            arm = in_arm(block, count)
            weight, y = arm * (block.w * block.r), block.y - centre
            columns = [target.weight(block)[None], arm * block.w, weight, weight * y]
            columns += [weight * y * y, (weight > 0).astype(float)]
            return Keyed(cells.keys(block), np.vstack(columns))

        keys, sums = sample.sum(part).sums()
        share, index = sums[0] / sums[0].sum(), pd.Index(keys)
        held, *by_arm = sums[1:].reshape(5, count, -1)
        weight, total, squares, rows = (each[: task.arms] for each in by_arm)
        if (is_empty := (share > 0) & (rows == 0).any(axis=0)).any():
            raise _empty_cells(sample, task, cells, keys, is_empty, share, held)
        weight = np.where(rows > 0, weight, 1)
        cell_means = total / weight
        means = cell_means @ share
        # HC2: a row hides a part of its variance in its cell's mean. One that is alone there hides
        # all, and is given the variance pooled over the other cells.
        factor, hc2 = share / weight, np.sqrt(rows / np.maximum(rows - 1, 1))
        within = (squares / weight - cell_means**2) * rows
        pooled = within.sum(axis=1) / np.maximum((rows - 1).clip(0).sum(axis=1), 1)
        chances, size = held[1:] / held.sum(axis=0), sums[0].sum()

        def place(block: Block) -> Ints:
            return block.remembered(cells, lambda: index.get_indexer(pd.Index(cells.keys(block))))

        def weights(block: Block) -> Floats:
            return in_arm(block, task.arms) * factor[:, place(block)] * (block.w * block.r)  # type: ignore[no-any-return]

        def parts(block: Block) -> Parts:
            predicted = cell_means[:, place(block)]
            residual = (block.y - centre - predicted) * hc2[:, place(block)]
            covariate = (predicted - means[:, None]) * (target.weight(block) / size)
            is_alone = (rows[:, place(block)] == 1) & (weights(block) > 0)
            pooled_noise = np.copysign(np.sqrt(pooled.clip(0))[:, None], predicted - means[:, None])
            residual = np.where(is_alone, pooled_noise, residual)
            covariate = np.where(is_alone, 0, covariate)
            return Parts(weights(block) * residual, covariate)

        return ArmFit(
            sample=sample,
            task=task,
            values=means + centre,
            parts=parts,
            has_hc2=True,
            weights=lambda block: weights(block).sum(axis=0),
            score=Given(lambda block: chances[:, place(block)]),
            # Within a bin the groups can still part, which the cells' own shares would not show.
            gauge=Auto() if cells.edges else None,
        )

    def _edges(self, sample: Sample) -> dict[str, Floats]:
        numbers = [name for name in sample.covariates if name not in sample.levels]
        bins = self.bins if isinstance(self.bins, Mapping) else dict.fromkeys(numbers, self.bins)
        edges = {}
        for name, given in bins.items():
            if name not in numbers:
                raise MethodError(
                    f"bins names {name!r}, which is not a number column of the adjustment set "
                    f"({listing(numbers) or 'there is none'}).{suggestion(name, numbers)}"
                )
            if isinstance(given, Sequence):
                edges[name] = np.array(given)
            elif given is not None:
                edges[name] = _equal_bins(sample, name, given)
        return edges


def _checked(name: str, bins: Any) -> Bins:
    if isinstance(bins, Integral):
        require_whole(f"The number of bins for {name!r}", bins, 2)
        return int(bins)
    edges = np.atleast_1d(bins)
    if edges.ndim != 1 or edges.dtype.kind not in "iuf" or np.isnan(edges).any():
        raise MethodError(
            f"The bins for {name!r} must be a count or a list of edges, not {bins!r}."
        )
    return tuple(np.unique(edges).astype(float).tolist())


def _equal_bins(sample: Sample, name: str, count: int) -> Floats:
    values = sample.for_quantiles().gather(lambda block: block.columns[name])
    if len(distinct := pd.unique(values)) <= count:
        return np.sort(distinct)
    return np.unique(np.quantile(values, np.arange(1, count) / count, method="higher"))


@dataclass(frozen=True, eq=False)
class _Cells:
    columns: Sequence[str]
    edges: Mapping[str, Floats]

    def values(self, block: Block, name: str) -> Array:
        values = block.columns[name]
        return np.searchsorted(self.edges[name], values, "right") if name in self.edges else values

    def keys(self, block: Block) -> Ints:
        keys = np.zeros(len(block), np.uint64)
        for name in self.columns:
            keys = pd.util.hash_array(keys ^ (self.values(block, name) + 0.0).view(np.uint64))
        return keys

    def in_words(self, block: Block, sample: Sample, name: str) -> str:
        value = self.values(block, name)[0]
        if name in self.edges:
            low, high = [-np.inf, *self.edges[name], np.inf][value : value + 2]
            return f"{low:g} <= {name} < {high:g}"
        return f"{name} = {sample.levels[name][value] if name in sample.levels else f'{value:g}'}"


def _empty_cells(
    sample: Sample,
    task: Task,
    cells: _Cells,
    keys: Ints,
    is_empty: Mask,
    share: Floats,
    held: Floats,
) -> OverlapError:
    worst = keys[np.argmax(share * is_empty)]

    def first_row(block: Block) -> list[Block]:
        return [
            block.take(found[:1])
            for found in [np.flatnonzero(cells.keys(block) == worst)]
            if len(found)
        ]

    row = sample.sum(first_row)[0]
    example = listing([cells.in_words(row, sample, name) for name in sample.covariates], 12)
    ways = [
        f"target={name!r}"
        for name, own in [("att", 1), ("atc", 0)]
        if name != task.target.name and held[1 - own][held[own] > 0].all()
    ]
    pilot = sample.pilot.whole("Conditioning")
    values = {name: len(np.unique(cells.values(pilot, name))) for name in sample.covariates}
    finest = max(values, key=values.__getitem__)
    coarser = (
        f"bins={{{finest!r}: 5}}" if values[finest] > 5 and finest not in sample.levels else "bins="
    )
    return OverlapError(
        f"{is_empty.sum():,} of the cells, with {share @ is_empty:.0%} of the target's rows, lack "
        f"one of the groups, such as the cell {example}. The groups are separated most by "
        f"{listing(separating_columns(sample.pilot))}, and the cells are cut finest by {finest}. "
        f"Use wider cells with {coarser}, or "
        f"{' or '.join([*ways, 'a method with a model, such as DoublyRobust'])}."
    )
