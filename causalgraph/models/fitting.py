"""One way to fit any model that a user may give, with cross-fitting where that is due.

In cross-fitting, no row is predicted by a fit that saw it (Chernozhukov and others 2018).
"""

from __future__ import annotations

import reprlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from causalgraph.data.block import Block, Floats, Ints
from causalgraph.data.sample import Sample
from causalgraph.errors import MethodError
from causalgraph.models.basis import Basis, Learned
from causalgraph.models.families import Family, Logistic
from causalgraph.models.fitted import Fitted, HeldAt, Response, Rows, Summary, summarise
from causalgraph.models.learners import fit_learner, gives_chances, is_learner
from causalgraph.models.model import Frozen, Linear, Logit, Model

# A built-in model or a scikit-learn estimator; for a propensity, also a column of known scores.
AnyModel = Any
Fit = Callable[[Sample], Sequence[Fitted]]

DEFAULT_FOLDS = 5


def require_model(model: object, role: str) -> None:
    """Raise unless `model` can be the "propensity" or "outcome" model."""
    if isinstance(model, Model) or is_learner(model):
        return
    if not (role == "propensity" and isinstance(model, str)):
        column = ", the name of a column of known scores" if role == "propensity" else ""
        raise MethodError(
            f"{reprlib.repr(model)} cannot be the {role} model. Give cg.Auto(), cg.Spline(), "
            f"cg.Logit(), cg.Linear(), cg.Stepwise(){column} or a scikit-learn estimator."
        )


def is_flexible(*models: AnyModel) -> bool:
    """Whether any of the models finds its own shape, so that textbook intervals are too short."""
    return any(is_learner(m) or (isinstance(m, Model) and m.is_flexible) for m in models)


def fit_models(
    model: AnyModel,
    sample: Sample,
    responses: Sequence[Response],
    role: str,
    *,
    focus: Rows | None = None,
    folds: int | None = None,
    seed: int = 0,
    held_at: tuple[str, Sequence[float]] | None = None,
    score: Fitted | None = None,
) -> list[Fitted]:
    """A fit for each response, cross-fitted if the model is a learner or `folds` is given.

    With `held_at`, a column and some values, the one response gives a fit for each value. An
    "outcome" model that needs the propensity `score` fits its own if it is given none.
    """
    if isinstance(model, Model):
        responses = [replace(each, family=model.family(each.family, role)) for each in responses]
    elif (
        role == "propensity"
        and isinstance(responses[0].family, Logistic)
        and not gives_chances(model)
    ):
        raise MethodError(
            f"{type(model).__name__} cannot be the propensity model, which needs a classifier "
            "with predict_proba."
        )
    if not sample.covariates:
        model = Linear() if type(responses[0].family) is Family else Logit()
        folds = None
    if role == "outcome" and isinstance(model, Model):
        model = model.for_outcome(sample, score)
    fits: list[Fitted]
    if isinstance(model, Frozen) or (folds is None and isinstance(model, Model)):
        fits = [*model.fit(sample, responses, focus)]
    else:
        fits = _cross_fitted(model, sample, responses, focus, folds or DEFAULT_FOLDS, seed)
    return [HeldAt(fits[0], held_at[0], value) for value in held_at[1]] if held_at else fits


def _cross_fitted(
    model: AnyModel,
    sample: Sample,
    responses: Sequence[Response],
    focus: Rows | None,
    folds: int,
    seed: int,
) -> list[Fitted]:
    def fit(rows: Sample) -> Sequence[Fitted]:
        if isinstance(model, Model):
            return model.fit(rows, responses, focus)
        return [fit_learner(model, rows, response, seed) for response in responses]

    fits = list(zip(cross_fit(sample, fit, folds, seed), responses, strict=True))
    learned = [
        Learned(
            (f"the prediction of {r.name}",) * r.family.predictors, partial(_link, fit, r.family)
        )
        for fit, r in fits
    ]
    # A refit with another treatment needs a coefficient that can undo the learned effect.
    terms = [(name,) for name in sample.covariates if name == sample.treatment]
    basis = replace(Basis.of(terms, sample), learned=tuple(learned))
    refit = Frozen(model, basis, sample.covariates)
    return [replace(fit, response=r, terms=in_words(model), refit=refit) for fit, r in fits]


def _link(fit: Fitted, family: Family, block: Block) -> Floats:
    return family.link(fit.predict(block))


def in_words(model: AnyModel) -> str:
    """A model as a methods paragraph names it.

    >>> in_words(cg.Logit(["age", "age*age"]))
    'a logistic regression on age and age*age'
    """
    if isinstance(model, str):
        return f"the column {model}"
    return (
        model.describe() if isinstance(model, Model) else f"a cross-fitted {type(model).__name__}"
    )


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
