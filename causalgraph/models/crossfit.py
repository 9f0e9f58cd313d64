"""Cross-fitting: no row is predicted by a fit that saw it (Chernozhukov and others 2018)."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from causalgraph.data.block import Block, Floats, Ints
from causalgraph.data.sample import Sample
from causalgraph.errors import MethodError
from causalgraph.models.fitted import Fitted, Response, Summary, summarise

Fit = Callable[[Sample], Sequence[Fitted]]

DEFAULT_FOLDS = 5


@dataclass(frozen=True, eq=False)
class CrossFitted(Fitted):
    """One fit for each fold. A row of the sample is predicted by the fit that did not see it.

    That holds with a column set to other values too. A new row, whose `Block.row` is negative or
    not in the sample, gets the mean of the folds' predictions.
    """

    fits: tuple[Fitted, ...]
    rows: Block  # those of the sample, by position
    fold: Ints
    stored: Floats  # their predictions
    response: Response | None = None
    terms: str = ""
    refit: Any = None

    def predict(self, block: Block) -> Floats:
        return block.remembered(self, lambda: self._predict(block))

    def _predict(self, block: Block) -> Floats:
        at = np.searchsorted(self.rows.row, block.row).clip(max=len(self.rows) - 1)
        is_known = self.rows.row[at] == block.row
        is_stored, result = is_known.copy(), self.stored[:, at]
        for name, values in self.rows.columns.items():
            is_stored &= values[at] == block.columns[name]
        if is_stored.all():
            return result
        result[:, ~is_stored] = 0
        for fold, fit in enumerate(self.fits):
            share = np.where(is_known, (self.fold[at] == fold) & ~is_stored, 1 / len(self.fits))
            if len(rows := np.flatnonzero(share)):
                result[:, rows] += share[rows] * fit.predict(block.take(rows))
        return result

    def frozen(self) -> Any:
        return self.refit

    def summary(self, sample: Sample) -> Summary:
        if self.response is None:
            return super().summary(sample)
        return summarise(self, self.response, self.terms, sample)


def cross_fit(sample: Sample, fit: Fit, folds: int, seed: int) -> list[CrossFitted]:
    """Predictions for each fold of the sample from `fit` on the other folds."""
    ranks = sample.ranks(seed, "Cross-fitting")
    # In the order of the ranks, a learner sees the same rows however the frame was sorted.
    block = sample.whole("Cross-fitting").take(np.argsort(ranks))
    fold = _folds(block, folds, sample.is_clustered)
    by_fold = [fit(sample.with_rows(block.take(fold != k))) for k in range(folds)]
    held_out = [block.take(fold == k) for k in range(folds)]
    rows = Block.join(held_out)
    order = np.argsort(rows.row)
    rows = replace(rows, columns={name: rows.columns[name] for name in sample.covariates})
    rows, fold = rows.take(order), np.sort(fold)[order]
    found = []
    for fits in zip(*by_fold, strict=True):
        stored = np.hstack([each.predict(own) for each, own in zip(fits, held_out, strict=True)])
        found.append(CrossFitted(fits, rows, fold, stored[:, order]))
    return found


def _folds(block: Block, count: int, is_clustered: bool) -> Ints:
    """Deal whole clusters into folds, arm by arm, in the order of their first rows."""
    _, first, unit = np.unique(block.cluster, return_index=True, return_inverse=True)
    if len(first) < count:
        units = "clusters" if is_clustered else "rows"
        raise MethodError(
            f"Cross-fitting with {count} folds needs as many {units}, and there are {len(first)}. "
            "Ask for fewer folds, or use a built-in model."
        )
    fold = np.empty(len(first), int)
    fold[np.lexsort((first, block.t[first]))] = np.arange(len(first)) % count
    return fold[unit]
