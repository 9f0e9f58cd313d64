"""One way in for every kind of model that a user may give."""

from __future__ import annotations

import reprlib
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from causalgraph.data.block import Block, Floats
from causalgraph.data.sample import Sample
from causalgraph.errors import MethodError
from causalgraph.models.basis import Basis, Learned
from causalgraph.models.crossfit import DEFAULT_FOLDS, cross_fit
from causalgraph.models.families import Family, Logistic
from causalgraph.models.fitted import Fitted, HeldAt, Response, Rows
from causalgraph.models.learners import fit_learner, gives_chances, is_learner
from causalgraph.models.model import Frozen, Model
from causalgraph.models.plain import Linear, Logit

# A built-in model or a scikit-learn estimator; for a propensity, also a column of known scores.
AnyModel = Any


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
