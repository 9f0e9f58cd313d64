"""Nuisance models: the base of the built-in ones, and one way to fit any that a user may give."""

from __future__ import annotations

import reprlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, Self, TypeVar

from causalgraph.data.block import Block, Floats
from causalgraph.data.sample import Sample
from causalgraph.errors import MethodError, listing
from causalgraph.models.basis import Basis, Learned, as_names, features_of, read_terms
from causalgraph.models.fitted import (
    Family,
    Fitted,
    HeldAt,
    Logistic,
    Response,
    Rows,
)
from causalgraph.models.glm import PSEUDO_ROWS, REFIT_TOLERANCE, Glm, finish_glms, fit_glms
from causalgraph.models.learners import (
    cross_fit,
    fit_learner,
    gives_chances,
    is_learner,
    suits_threads,
)

F = TypeVar("F", bound=Fitted)


@dataclass(frozen=True)
class Model:
    """A way to choose terms for a generalised linear model."""

    is_flexible: ClassVar[bool] = False  # then its residuals are corrected for leverage
    shares_arms: ClassVar[bool] = False  # then one fit serves all arms, with the arm as a covariate

    def describe(self) -> str:
        """A phrase for a methods paragraph."""
        raise NotImplementedError

    def family(self, natural: Family, role: str) -> Family:
        """The family to fit, given the one that suits the response of a "propensity" or other."""
        return natural

    def including(self, column: str) -> Self:
        """The same model with one more column, which the sample has among its covariates."""
        return self

    def for_outcome(self, sample: Sample, score: Fitted | None) -> Self:
        """The same model, for an outcome whose treatment has this propensity score."""
        return self

    def draft(self, sample: Sample, responses: Sequence[Response], focus: Rows | None) -> list[Glm]:
        """Choose the terms, and fit them on `sample.pilot` or on all rows."""
        raise NotImplementedError

    def fit(
        self, sample: Sample, responses: Sequence[Response], focus: Rows | None = None
    ) -> list[Glm]:
        """Fit each response on the same terms, which suit the `focus` rows best."""
        return finished(sample, self.drafted(sample, responses, focus))

    def drafted(
        self, sample: Sample, responses: Sequence[Response], focus: Rows | None = None
    ) -> list[Glm]:
        """The same fits before they are `finished`, which in a large sample are on its pilot."""
        fits = self.draft(sample, responses, focus)
        return Frozen(self, fits[0].basis, sample.covariates, tuple(fits)).attached()


def draft_glms(
    sample: Sample,
    basis: Basis,
    responses: Sequence[Response],
    starts: Sequence[Floats] | None = None,
    *,
    corrects: bool = False,
) -> list[Glm]:
    """Fits on the pilot. If that is only a part, they are rough, and kept finite to start from."""
    fit = partial(fit_glms, sample.pilot, basis, responses, starts, corrects=corrects)
    is_part = sample.pilot.n < sample.n
    return fit(pseudo_rows=PSEUDO_ROWS, tolerance=REFIT_TOLERANCE) if is_part else fit()


def finished(sample: Sample, fits: Sequence[F]) -> list[F]:
    """The fits, with any that are on the pilot carried over to all rows together."""
    inner: list[Any] = [fit.fit if isinstance(fit, HeldAt) else fit for fit in fits]
    drafts = [g for g in dict.fromkeys(inner) if isinstance(g, Glm) and g.sample_rows != sample.n]
    if not drafts:
        return list(fits)
    done = dict(zip(drafts, finish_glms(sample, drafts), strict=True))
    for frozen in {draft.refit for draft in drafts}:
        together = [draft for draft in drafts if draft.refit is frozen]
        refit = replace(frozen, starts=tuple(done[draft] for draft in together))
        done |= zip(together, refit.attached(), strict=True)
    return [
        replace(fit, fit=done.get(own, own)) if isinstance(fit, HeldAt) else done.get(own, own)  # type: ignore[misc]
        for fit, own in zip(fits, inner, strict=True)
    ]


@dataclass(frozen=True, eq=False)
class Frozen(Model):
    """The terms that a fit chose, for quick refits on similar rows.

    A covariate that the first sample lacked enters linearly. The terms of a cross-fitted learner
    are its held-out predictions, so a refit estimates only their coefficients.
    """

    source: Any  # the model or learner that chose the terms
    basis: Basis
    covariates: tuple[str, ...]
    starts: tuple[Glm, ...] = ()
    warm_tolerance: float = REFIT_TOLERANCE  # of a refit that begins at one of the `starts`

    __eq__, __hash__ = object.__eq__, object.__hash__

    @property
    def is_flexible(self) -> bool:  # type: ignore[override]
        return not isinstance(self.source, Model) or self.source.is_flexible

    @property
    def shares_arms(self) -> bool:  # type: ignore[override]
        return isinstance(self.source, Model) and self.source.shares_arms

    def describe(self) -> str:
        return f"a regression on {self.basis.describe()}"

    def family(self, natural: Family, role: str) -> Family:
        return self.source.family(natural, role) if isinstance(self.source, Model) else natural

    def attached(self) -> list[Glm]:
        """The `starts`, each with this as the model of its refits."""
        return [replace(fit, refit=self) for fit in self.starts]

    def drafted(
        self, sample: Sample, responses: Sequence[Response], focus: Rows | None = None
    ) -> list[Glm]:
        extra = [(name,) for name in sample.covariates if name not in self.covariates]
        added = [feature for term in extra for feature in features_of(term, sample)]
        basis = self.basis
        if added:
            basis = replace(basis.plus(added), centres={**sample.centres, **basis.centres})
        known = {(f.response.name, f.response.family): f for f in self.starts if not f.is_separated}
        like = [known[key] for each in responses if (key := (each.name, each.family)) in known]
        is_warm = len(like) == len(responses) and (not added or basis.holds(self.basis))
        fits = fit_glms(
            sample,
            basis,
            responses,
            [self.basis.embedded(fit.coef, basis) for fit in like] if is_warm else None,
            pseudo_rows=PSEUDO_ROWS if self.is_flexible else 0.0,
            corrects=self.is_flexible,
            like=like if is_warm and not added else (),
            tolerance=self.warm_tolerance if is_warm else REFIT_TOLERANCE,
        )
        covariates = (*self.covariates, *(name for (name,) in extra))
        return Frozen(self.source, basis, covariates, tuple(fits)).attached()


@dataclass(frozen=True)
class Plain(Model):
    """A model whose terms are given."""

    terms: Sequence[str] | None = None

    def __post_init__(self) -> None:
        if self.terms is not None:
            object.__setattr__(self, "terms", as_names(self.terms, "terms"))

    def describe(self) -> str:
        terms = "each covariate" if self.terms is None else listing(self.terms, 30) or "a constant"
        return f"a {'logistic' if isinstance(self, Logit) else 'linear'} regression on {terms}"

    def including(self, column: str) -> Self:
        return self if self.terms is None else replace(self, terms=(*self.terms, column))

    def draft(self, sample: Sample, responses: Sequence[Response], focus: Rows | None) -> list[Glm]:
        basis = Basis.of(read_terms(self.terms, sample.covariates), sample).untangled(sample)
        return draft_glms(sample, basis, responses)


@dataclass(frozen=True)
class Logit(Plain):
    """Logistic regression by maximum likelihood, for a score or a 0/1 outcome.

    `terms` are columns of the adjustment set, powers such as "age^2" and products such as "age:sex"
    or "age*sex"; by default, each column once. In a model of the outcome they may hold the
    treatment, and one equation then serves all groups.

    >>> cg.Logit(["age", "age*age", "age*sex"])
    Logit(terms=('age', 'age*age', 'age*sex'))
    """

    def family(self, natural: Family, role: str) -> Family:
        if not isinstance(natural, Logistic):
            raise MethodError(
                f"Logit cannot be the {role} model, since what it would predict is not coded 0 "
                "and 1. Use Linear or Spline."
            )
        return natural


@dataclass(frozen=True)
class Linear(Plain):
    """Least squares, for an outcome or a dose. `terms` are as for `Logit`.

    >>> cg.Regression(outcome=cg.Linear(["age", "age*age"])).outcome
    Linear(terms=('age', 'age*age'))
    """

    def family(self, natural: Family, role: str) -> Family:
        if role == "propensity" and isinstance(natural, Logistic):
            raise MethodError(
                "Linear cannot be the propensity model, since its scores could fall outside 0 to "
                "1. Use Logit or Spline."
            )
        return Family()


# A built-in model or a scikit-learn estimator; for a propensity, also a column of known scores.
AnyModel = Any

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
    return any(m.is_flexible if isinstance(m, Model) else is_learner(m) for m in models)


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
    finish: bool = True,
) -> list[Fitted]:
    """A fit for each response, cross-fitted if the model is a learner or `folds` is given.

    With `held_at`, a column and some values, the one response gives a fit for each value. An
    "outcome" model that needs the propensity `score` fits its own if it is given none. Without
    `finish`, the caller passes the fits to `finished`.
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
        fits = [*(model.fit if finish else model.drafted)(sample, responses, focus)]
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

    crossed = cross_fit(sample, fit, folds, seed, at_once=suits_threads(model))
    fits = list(zip(crossed, responses, strict=True))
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
