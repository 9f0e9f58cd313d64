"""G-computation, or standardisation: predict each outcome for every row, and average."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from causalgraph.data.block import Block, ByRow, Floats
from causalgraph.data.sample import Sample
from causalgraph.estimators.adjustment import PLANNED, AdjustedFit, AdjustingMethod
from causalgraph.estimators.aipw import aipw, fit_outcomes, has_treatment_term, weighted
from causalgraph.estimators.arms import ArmFit
from causalgraph.estimators.scores import Task, gauge_for, scored
from causalgraph.models import Auto, Logit
from causalgraph.models.basis import holds_treatment
from causalgraph.models.fitted import Family, Fitted, HeldAt
from causalgraph.models.glm import Glm, fit_glms
from causalgraph.models.model import AnyModel, Model, in_words


@dataclass(frozen=True)
class Regression(AdjustingMethod):
    """G-computation: one outcome model for each arm, averaged over the target.

    `pooled` fits one equation with a treatment term instead.

    >>> cg.Regression(outcome=cg.Linear(), pooled=True).name
    'regression'
    """

    strategies: ClassVar[tuple[str, ...]] = (*PLANNED, "mediation")
    takes_doses: ClassVar[bool] = True

    outcome: AnyModel = Auto()  # noqa: RUF009
    pooled: bool = False

    def describe(self) -> str:
        how = "with a treatment term" if self.pooled else "in each group"
        return (
            f"The outcome was modelled by {in_words(self.outcome)}, {how}, and both predictions "
            "were averaged over the target (g-computation). The standard error comes from the "
            "influence function of the stacked estimating equations."
        )

    def fit_arms(self, sample: Sample, task: Task) -> ArmFit:
        if not self.pooled and has_treatment_term(self.outcome, sample):
            return replace(self, pooled=True).solve(sample, task)  # type: ignore[return-value]
        modelled = sample.with_treatment() if self.pooled else sample
        outcomes = fit_outcomes(modelled, self.outcome, task, pooled=self.pooled)
        sample = modelled.with_covariates(sample.covariates) if self.pooled else sample
        gauge = gauge_for(self.outcome)
        if isinstance(gauge, Logit) and gauge.terms:
            gauge = Logit([text for text in gauge.terms if not holds_treatment(text, sample)])
        fit = replace(aipw(sample, task, outcomes, None), gauge=gauge)
        if isinstance(self.outcome, Model) or not modelled.covariates:
            # One equation over three arms borrows from the third, which no weights on two can show.
            if self.pooled and len(sample.arms) > 2:
                return fit
            return replace(fit, implied=lambda: _implied(sample, task, outcomes))
        # A learner has no estimating equation, and its smoothing biases the average. AIPW with the
        # same predictions gives the influence function, and shows the bias.
        robust = weighted(scored(sample, Auto(), task), task, outcomes, is_orthogonal=True)
        return replace(robust, values=fit.values, weights=None, debiased=lambda _: robust)

    def fit_doses(self, sample: Sample, task: Task) -> AdjustedFit:
        from causalgraph.estimators.dose import fit_doses

        return fit_doses(sample, task, self.outcome)


def _implied(sample: Sample, task: Task, outcomes: Mapping[int, Fitted]) -> ByRow:
    """The weights that least squares on the models' terms gives to each row's outcome."""
    target, pulls = task.target, []
    for arm, outcome in outcomes.items():
        glm = outcome.fit if isinstance(outcome, HeldAt) else outcome
        assert isinstance(glm, Glm)
        (linear,) = fit_glms(sample, glm.basis, [replace(glm.response, family=Family())])
        model = replace(outcome, fit=linear) if isinstance(outcome, HeldAt) else linear
        slope = sample.sum(lambda block, m=model: m.slope(block, target.weight(block)[None, None]))  # type: ignore[misc]
        pulls.append((arm, linear, slope @ linear.inverse))
    modelled = list(outcomes)

    def weights(block: Block) -> Floats:
        total = block.w * ~np.isin(block.t, modelled)
        for arm, linear, direction in pulls:
            pull = linear.basis.design(block).times(direction)[0] * linear.weight(block)
            total += np.where(block.t == arm, pull, -pull)
        return total

    return weights
