"""scikit-learn estimators as nuisance models, and the cross-fitting that they need.

In cross-fitting, no row is predicted by a fit that saw it (Chernozhukov and others 2018).
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from causalgraph.data.block import Block, Floats, Ints
from causalgraph.data.sample import Sample
from causalgraph.display.progress import progress
from causalgraph.errors import MethodError
from causalgraph.models.fitted import Fitted, Given, Logistic, Response, Summary, summarise
from causalgraph.parallel import in_parallel


def is_learner(model: object) -> bool:
    """Whether the model is a scikit-learn estimator that predicts."""
    if isinstance(model, type) or not (hasattr(model, "fit") and hasattr(model, "get_params")):
        return False
    # A stack shows its methods only once it is fitted, but its class has them.
    return any(hasattr(each, "predict") for each in (model, type(model))) or hasattr(
        model, "predict_proba"
    )


@dataclass(frozen=True, eq=False)
class _Inputs:
    """The covariates in their own units, in the layouts that a learner may want."""

    names: tuple[str, ...]
    levels: Mapping[str, tuple[Any, ...]]

    def matrix(self, block: Block) -> Floats:
        """An array, with an indicator for each level of a category."""
        parts = [
            block.columns[name][:, None] == np.arange(len(self.levels[name]))
            if name in self.levels
            else block.columns[name][:, None]
            for name in self.names
        ]
        return np.hstack(parts, dtype=float)

    def frame(self, block: Block) -> pd.DataFrame:
        """A frame with the columns as they were given."""
        return pd.DataFrame(
            {
                name: pd.Categorical.from_codes(block.columns[name], pd.Index(self.levels[name]))
                if name in self.levels
                else block.columns[name]
                for name in self.names
            }
        )

    def indicators(self, block: Block) -> pd.DataFrame:
        """A frame with an indicator for each level, such as `region_north`."""
        return pd.get_dummies(self.frame(block), dtype=float)


def fit_learner(learner: Any, sample: Sample, response: Response, seed: int) -> Fitted:
    """A seeded clone of a scikit-learn estimator, fitted to the response.

    Nothing says whether an estimator indexes its input by position or by name, so it gets the
    first layout that it accepts.
    """
    kind, is_class = type(learner).__name__, isinstance(response.family, Logistic)
    classifies = gives_chances(learner)
    if classifies and not is_class:
        raise MethodError(
            f"{kind} cannot be the model of {response.name}, which needs a regressor."
        )
    block = sample.whole("A scikit-learn model")
    block = block if response.rows is None else block.take(response.rows(block))
    y = response.values(block).astype(int if classifies else float)
    if len(y) and np.ptp(y) == 0 and response.family.predictors == 1:  # classifiers refuse this
        return Given(lambda block: np.full(len(block), float(y[0])))
    weights = {_weight_keyword(learner): response.weight(block)} if sample.is_weighted else {}
    inputs, errors = _Inputs(sample.covariates, sample.levels), []
    layouts: list[Callable[[Block], Any]] = [inputs.matrix, inputs.frame, inputs.indicators]
    for layout in layouts:
        try:
            (fitted := _seeded(learner, seed)).fit(layout(block), y, **weights)
            break
        except (TypeError, ValueError, LookupError, AttributeError) as error:
            errors.append(error)
    else:
        raise MethodError(
            f"{kind} could not be fitted as the model of {response.name}: {errors[-1]} "
            "Change its settings, or use another model."
        ) from errors[-1]
    if not classifies:
        return Given(lambda block: fitted.predict(layout(block)))
    if not hasattr(fitted, "predict_proba"):
        raise MethodError(
            f"{kind} cannot be the model of {response.name}, which needs a classifier with "
            "predict_proba."
        )
    codes = np.equal.outer(np.arange(1, response.family.predictors + 1), fitted.classes_)
    return Given(lambda block: codes @ fitted.predict_proba(layout(block)).T)


def gives_chances(learner: Any) -> bool:
    """Whether the learner can be a model of classes."""
    from sklearn.base import is_classifier

    return bool(hasattr(learner, "predict_proba") or is_classifier(learner))


def suits_threads(learner: Any) -> bool:
    """Whether several fits of the learner may run at once.

    liblinear and libsvm draw from one generator for the whole process, and others' estimators may.
    A learner that has threads of its own needs no more.
    """
    return all(
        (module := type(part).__module__).startswith("sklearn.")
        and not module.startswith("sklearn.svm")
        and not type(part).__name__.startswith("HistGradientBoosting")
        and getattr(part, "solver", "") != "liblinear"
        and getattr(part, "n_jobs", None) in (None, 1)
        for part in _parts(learner)
    )


def _seeded(learner: Any, seed: int) -> Any:
    """A clone in which every estimator and splitter that has no seed gets this one."""
    from sklearn.base import clone

    learner = clone(learner)
    for part in _parts(learner):
        if getattr(part, "random_state", 0) is None:
            if hasattr(part, "set_params"):
                part.set_params(random_state=seed)
            else:
                part.random_state = seed
    return learner


def _parts(value: Any) -> Iterator[Any]:
    if hasattr(value, "get_params") and not isinstance(value, type):
        yield value
        value = value.get_params(deep=False)
    if isinstance(value, dict | list | tuple):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _parts(each)
    elif hasattr(value, "get_n_splits"):
        yield value


def _weight_keyword(learner: Any) -> str:
    """The keyword of `fit` that takes weights through searches and pipelines to the last step."""
    if hasattr(learner, "steps"):
        name, last = learner.steps[-1]
        return f"{name}__{_weight_keyword(last)}"
    is_search = hasattr(learner, "param_grid") or hasattr(learner, "param_distributions")
    return _weight_keyword(learner.estimator) if is_search else "sample_weight"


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


def cross_fit(
    sample: Sample,
    fit: Callable[[Sample], Sequence[Fitted]],
    folds: int,
    seed: int,
    *,
    at_once: bool = True,
) -> list[CrossFitted]:
    """Predictions for each fold from `fit` on the other folds, which may run `at_once`."""
    ranks = sample.ranks(seed, "Cross-fitting")
    # In the order of the ranks, a learner sees the same rows however the frame was sorted.
    block = sample.whole("Cross-fitting").take(np.argsort(ranks))
    fold = _folds(block, folds, sample.is_clustered)
    others = (sample.with_rows(block.take(fold != k)) for k in range(folds))
    with warnings.catch_warnings():  # scikit-learn's own use of this is not safe on threads
        fits = in_parallel(fit, others, len(block)) if at_once else map(fit, others)
        by_fold = list(progress(fits, "Folds", folds))
    held_out = [block.take(fold == k) for k in range(folds)]
    rows = Block.join(held_out)
    order = np.argsort(rows.row)
    rows = replace(rows, columns={name: rows.columns[name] for name in sample.covariates})
    rows, fold = rows.take(order), np.sort(fold)[order]
    found = []
    for own_fits in zip(*by_fold, strict=True):
        stored = np.hstack(
            [each.predict(own) for each, own in zip(own_fits, held_out, strict=True)]
        )
        found.append(CrossFitted(own_fits, rows, fold, stored[:, order]))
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
