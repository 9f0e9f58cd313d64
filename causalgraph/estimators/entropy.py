"""Entropy balancing (Hainmueller 2012): the most even weights that balance the terms exactly."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from causalgraph.data.block import Block, ByRow, Floats, in_arm
from causalgraph.data.sample import Sample
from causalgraph.diagnostics.positivity import separating_columns
from causalgraph.errors import OverlapError, listing
from causalgraph.estimators.adjustment import NORMAL_ROWS, AdjustingMethod
from causalgraph.estimators.aipw import aipw, outcome_in_arm, with_outcome_models
from causalgraph.estimators.arms import ArmFit
from causalgraph.estimators.scores import Task
from causalgraph.models import Auto, Logit
from causalgraph.models.basis import Basis, read_terms
from causalgraph.models.fitted import Family, Response, Tilt
from causalgraph.models.glm import Glm, NotConverged, fit_glms


@dataclass(frozen=True)
class EntropyBalancing(AdjustingMethod):
    """Weights that give each arm exactly the target's mean of every term.

    `terms` are as for `Logit`: by default, each column once.

    >>> cg.EntropyBalancing(["age", "age*age"])
    EntropyBalancing(terms=('age', 'age*age'))
    """

    terms: Sequence[str] | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "terms", Logit(self.terms).terms)  # which checks them

    @property
    def is_textbook(self) -> bool:
        return True

    def describe(self) -> str:
        terms = "each covariate" if self.terms is None else listing(self.terms, 30)
        return (
            f"Rows were weighted by entropy balancing on the means of {terms}. The standard error "
            "comes from the stacked estimating equations."
        )

    def fit_arms(self, sample: Sample, task: Task) -> ArmFit:
        basis = Basis.of(read_terms(self.terms, sample.covariates), sample).untangled(sample)
        arms = task.adjusted_arms(sample)
        tilts = dict(zip(arms, _tilts(sample, basis, task, arms), strict=True))

        def reweight(block: Block) -> Floats:
            factor = np.ones(len(block))
            for arm, tilt in tilts.items():
                factor = np.where(block.t == arm, tilt.predict(block)[0], factor)
            return factor

        # With the terms balanced, a regression on them leaves the means as they are. Its
        # residuals are what the estimating equations give as each row's influence.
        weight: ByRow = lambda block: block.w * block.r * reweight(block)  # noqa: E731
        responses = [replace(outcome_in_arm(sample, arm, Family()), weight=weight) for arm in arms]
        # Few heavy rows balance their own noise away, which only their leverage shows.
        is_small = self.terms is None and _effective_rows(sample, weight, task.arms) < NORMAL_ROWS
        fits = fit_glms(sample, basis, responses, corrects=is_small)
        fit = aipw(sample, task, dict(zip(arms, fits, strict=True)), reweight)
        fit = replace(fit, first_stages=(), nuisance={})
        if self.terms is not None:
            return replace(fit, gauge=Logit(self.terms))
        return replace(fit, gauge=Auto(), debiased=with_outcome_models)


def _effective_rows(sample: Sample, weight: ByRow, arms: int) -> float:
    total, squares = sample.sum(lambda b: np.array([weight(b), weight(b) ** 2]) @ in_arm(b, arms).T)
    return float((total**2 / squares).min())


def _tilts(sample: Sample, basis: Basis, task: Task, arms: list[int]) -> list[Glm]:
    own = task.target.arm

    def response(arm: int) -> Response:
        def groups(block: Block) -> Floats:
            is_target = np.ones(len(block)) if own is None else block.t == own
            return np.array([is_target, (block.t == arm) * block.r])

        return Response("the balancing weights", Tilt(), groups)

    try:
        tilts = fit_glms(sample, basis, [response(arm) for arm in arms])
    except NotConverged:
        raise _unreachable(sample, task, separating_columns(sample.pilot)) from None

    def part(block: Block) -> tuple[Floats, Floats]:
        design, gaps = basis.design(block), np.vstack([tilt.residual(block) for tilt in tilts])
        return design.sums(gaps), design.powered(1).sums(np.abs(gaps) + block.w)

    # A term that is constant within an arm drops out of the fit, balanced or not.
    gaps, sizes = sample.sum(part)
    if (unmet := (np.abs(gaps) / np.maximum(sizes, 1e-300)).max(axis=0)).max() > 1e-4:
        names = [name for name, _ in basis.layout(sample)]
        raise _unreachable(
            sample, task, [names[at] for at in np.flatnonzero(unmet > unmet.max() / 2)]
        )
    return tilts


def _unreachable(sample: Sample, task: Task, terms: list[str]) -> OverlapError:
    return OverlapError(
        f"No weights can balance the groups for target={task.target.name!r}: the target's means "
        f"lie outside what a group holds, most of all on {listing(terms)}. The groups are "
        f"separated most by {listing(separating_columns(sample.pilot))}. Balance fewer terms, or "
        "merge rare levels."
    )
