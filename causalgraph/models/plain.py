"""Models on the terms that the user gives."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from causalgraph.data.sample import Sample
from causalgraph.errors import MethodError, listing
from causalgraph.models.basis import Basis
from causalgraph.models.families import Family, Logistic
from causalgraph.models.fitted import Response, Rows
from causalgraph.models.glm import Glm
from causalgraph.models.model import Model, steadying
from causalgraph.models.newton import fit_glms
from causalgraph.models.terms import as_names, read_terms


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
        return fit_glms(sample.pilot, basis, responses, pseudo_rows=steadying(sample))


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
