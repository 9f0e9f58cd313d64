"""What the built-in models share: choose terms, then fit them on all rows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

from causalgraph.data.sample import Sample
from causalgraph.models.basis import Basis
from causalgraph.models.families import Family
from causalgraph.models.fitted import Fitted, Response, Rows
from causalgraph.models.glm import Glm
from causalgraph.models.newton import PSEUDO_ROWS, REFIT_TOLERANCE, fit_glms
from causalgraph.models.terms import features_of


def steadying(sample: Sample) -> float:
    """The pseudo-rows for a fit that others will start from: one at infinity is a poor start."""
    return PSEUDO_ROWS if sample.pilot.n < sample.n else 0.0


@dataclass(frozen=True)
class Model:
    """A way to choose terms for a generalised linear model."""

    is_flexible: ClassVar[bool] = False  # then its residuals are corrected for leverage
    shares_arms: ClassVar[bool] = (
        False  # it is best fitted on all arms, with the arm as a covariate
    )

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
        pseudo_rows = steadying(sample) if self.is_flexible else 0.0
        if fits[0].sample_rows != sample.n or (fits[0].shrink and not pseudo_rows):
            starts = [fit.coef for fit in fits]
            fits = fit_glms(
                sample,
                fits[0].basis,
                responses,
                starts,
                pseudo_rows=pseudo_rows,
                corrects=self.is_flexible,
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
