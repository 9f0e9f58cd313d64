"""Cross-fitting, for scikit-learn estimators and on request: no row is predicted by its own fit."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from causalgraph.data.block import Block, Floats, Ints, Mask
from causalgraph.data.sample import Sample
from causalgraph.errors import MethodError
from causalgraph.models.families import Logistic
from causalgraph.models.fitted import Fitted, Given, Response, Summary, summarise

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


def is_learner(model: object) -> bool:
    """Whether the model is a scikit-learn estimator."""
    return hasattr(model, "fit") and hasattr(model, "get_params") and not isinstance(model, type)


def fit_learner(learner: Any, sample: Sample, response: Response, seed: int) -> Fitted:
    """A seeded clone of a scikit-learn estimator, fitted on the covariates in their own units."""
    from sklearn.base import clone, is_classifier

    kind, is_class = type(learner).__name__, isinstance(response.family, Logistic)
    classifies = is_classifier(learner) or hasattr(learner, "predict_proba")
    if classifies and not (is_class and hasattr(learner, "predict_proba")):
        need = "a classifier with predict_proba" if is_class else "a regressor"
        raise MethodError(f"{kind} cannot be the model of {response.name}, which needs {need}.")
    learner = clone(learner)
    unseeded = [
        k for k, v in learner.get_params().items() if k.endswith("random_state") and v is None
    ]
    learner.set_params(**dict.fromkeys(unseeded, seed))
    names, levels = sample.covariates, sample.levels

    def matrix(block: Block) -> Floats:
        parts: list[Floats | Mask] = [
            block.columns[name][:, None] == np.arange(len(levels[name]))
            if name in levels
            else block.columns[name][:, None]
            for name in names
        ]
        return np.hstack(parts, dtype=float)

    block = sample.whole("A scikit-learn model")
    block = block if response.rows is None else block.take(response.rows(block))
    y = response.values(block).astype(int if classifies else float)
    if len(y) and np.ptp(y) == 0 and response.family.predictors == 1:  # classifiers refuse this
        return Given(lambda block: np.full(len(block), float(y[0])))
    step = f"{learner.steps[-1][0]}__" if hasattr(learner, "steps") else ""
    weights = {f"{step}sample_weight": response.weight(block)} if sample.is_weighted else {}
    try:
        learner.fit(matrix(block), y, **weights)
    except (TypeError, ValueError) as error:
        raise MethodError(
            f"{kind} could not be fitted as the model of {response.name}: {error} "
            "Change its settings, or use another model."
        ) from error
    if not classifies:
        return Given(lambda block: learner.predict(matrix(block)))
    codes = np.equal.outer(np.arange(1, response.family.predictors + 1), learner.classes_)
    return Given(lambda block: codes @ learner.predict_proba(matrix(block)).T)
