"""The base of the built-in models, the two whose terms are given, and a model held fixed."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

from causalgraph.data.sample import Sample
from causalgraph.errors import MethodError, listing
from causalgraph.models.basis import Basis
from causalgraph.models.families import Family, Logistic
from causalgraph.models.fitted import Fitted, Response, Rows
from causalgraph.models.glm import PSEUDO_ROWS, REFIT_TOLERANCE, Glm, fit_glms
from causalgraph.models.terms import as_names, features_of, read_terms


def pilot_pseudo_rows(sample: Sample) -> float:
    """The pseudo-rows for a fit on the pilot, where separation would spoil a warm start."""
    return PSEUDO_ROWS if sample.pilot.n < sample.n else 0.0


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
        fits = self.draft(sample, responses, focus)
        pseudo_rows = pilot_pseudo_rows(sample) if self.is_flexible else 0.0
        if fits[0].sample_rows != sample.n or (fits[0].shrink and not pseudo_rows):
            starts = [fit.coef for fit in fits]
            fits = fit_glms(
                sample,
                fits[0].basis,
                responses,
                starts,
                pseudo_rows=pseudo_rows,
                corrects=self.is_flexible,
                drafts=fits if fits[0].sample_rows != sample.n else (),
            )
        refit = Frozen(self, fits[0].basis, sample.covariates, tuple(fits))
        return [replace(fit, refit=refit) for fit in fits]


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

    def fit(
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
            tolerance=REFIT_TOLERANCE,
        )
        refit = Frozen(self.source, basis, (*self.covariates, *(n for (n,) in extra)), tuple(fits))
        return [replace(fit, refit=refit) for fit in fits]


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
        if all(type(response.family) is Family for response in responses):  # one step is exact
            return fit_glms(sample, basis, responses)
        return fit_glms(sample.pilot, basis, responses, pseudo_rows=pilot_pseudo_rows(sample))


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
