"""How strong a hidden confounder of the mediators and the outcome would have to be.

Such a confounder biases the mediators' slopes in the outcome model, and the indirect effect with
them, by as much as the treatment moves the mediators. The direct effect takes the opposite bias.
The bound is Cinelli and Hazlett's (2020) for that sum of slopes, in the treated rows.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from causalgraph.errors import MethodError
from causalgraph.estimators.iterated import Step
from causalgraph.inference.traced import Traced
from causalgraph.models import Auto, Linear
from causalgraph.refutation.sensitivity.bounds import Bound


def mediator_bound(effect: Any, benchmark: Sequence[str]) -> tuple[Bound, pd.DataFrame | None]:
    """The bound on an indirect effect, as a difference, and what a benchmark's like could do."""
    fit, estimand = effect.fit.whole, effect.estimand
    block, levels = fit.sample.whole("Sensitivity"), fit.levels
    mediators = []
    for name in estimand.mediators:
        values, count = block.columns[name], len(fit.sample.levels.get(name, ()))
        mediators += [1.0 * (values == code) for code in range(1, count)] if count else [values]
    models = replace(fit.models, propensity=Auto(), folds=None)
    models = models if isinstance(models.outcome, Linear) else replace(models, outcome=Auto())
    sample = replace(fit.sample, is_binary=False)
    weight = block.w * (block.r > 0) * (block.t == 1 if sample.arms else 1)

    def regressed(responses: Sequence[Any], covariates: Sequence[str]) -> Any:
        step = Step.of(sample, covariates, models, is_last=True)
        return step.regress([Traced(each) for each in responses], (0, 1))

    def covariance(responses: Sequence[Any], covariates: Sequence[str]) -> Any:
        left = np.array(
            [(e.response - e.at(block.t)).values for e in regressed(responses, covariates)]
        )
        return left * weight @ left.T / weight.sum()

    moved = (
        each.at(levels[1]) - each.at(levels[0])
        for each in regressed(mediators, estimand.adjustment)
    )
    shift = np.array([np.average(each.values, weights=block.w) for each in moved])

    def bound(covariates: Sequence[str]) -> Bound:
        sigma2 = covariance([block.y], [*covariates, *estimand.mediators]).item()
        nu2 = shift @ np.linalg.pinv(covariance(mediators, covariates)) @ shift
        if min(sigma2, nu2) <= 0:
            raise MethodError("Nothing is left of the outcome or the mediators to be confounded.")
        return Bound("mediator", effect.value, sigma2, nu2, effect.ci[1] - effect.value)

    held = [*estimand.adjustment, *estimand.confounders]
    long = bound(held)
    return long, long.table(
        long, bound([n for n in held if n not in benchmark])
    ) if benchmark else None
