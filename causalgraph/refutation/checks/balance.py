"""Whether adjustment made the groups alike, allowing for chance."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from causalgraph.data.block import Block, ByRow, Floats
from causalgraph.data.sample import Sample
from causalgraph.diagnostics.targets import in_arm
from causalgraph.estimators.adjustment import AdjustedEffect
from causalgraph.estimators.arms import ArmEffect
from causalgraph.estimators.dose.effect import DoseEffect
from causalgraph.estimators.effect import Effect
from causalgraph.inference.covariance import sandwich
from causalgraph.inference.estimates import Estimates
from causalgraph.models.terms import NUMBER, Feature, feature_name, features_of
from causalgraph.refutation.check import Check, Trial
from causalgraph.refutation.draws import beyond
from causalgraph.refutation.verdict import Verdict

_LIMIT = 0.1
_LIMIT_BEFORE_CORRECTION = 0.25  # what a linear regression can be trusted to remove
_MOST_TESTED = 40


@dataclass(frozen=True)
class Balance(Check):
    """Fail if a covariate's standardised difference after adjustment is clearly above 0.1.

    The limit is 0.25 for matches that a regression goes on to correct. The statistic is the
    largest difference, in size.

    >>> cg.checks.Balance().name
    'balance'
    """

    takes: ClassVar[tuple[type[Effect], ...]] = (AdjustedEffect, DoseEffect)

    def run(self, effect: ArmEffect | DoseEffect, trial: Trial) -> Verdict:
        if isinstance(effect, DoseEffect):
            message = (
                "A dose has no two groups for the limit on their difference to apply to; "
                "SimulatedOutcome tests its adjustment instead."
            )
            return Verdict("inconclusive", message)
        fit, covariates = effect.fit, list(effect.sample.covariates)
        if not covariates:
            return Verdict("inconclusive", "Nothing was adjusted for, so no balance can be tested.")
        weights = fit.balancing_weights()
        if weights is None:
            message = "This method gives rows no weights to balance; DoublyRobust would."
            return Verdict("inconclusive", message)
        is_corrected = getattr(effect.method, "bias_correction", False)
        limit = _LIMIT_BEFORE_CORRECTION if is_corrected else _LIMIT
        table = pd.DataFrame(effect.balance(covariates))
        sizes = table["smd_after"].abs().sort_values(ascending=False, kind="stable")
        suspects = table.loc[sizes.index[sizes > limit][:_MOST_TESTED]]
        p_values = _p_values(fit.sample, weights, suspects, limit) * len(table)
        p = float(p_values.min(initial=1))
        table = table[["smd_before", "smd_after"]]
        if p < trial.alpha:
            term = suspects.index[int(np.argmax(p_values < trial.alpha))]
            message = (
                f"After adjustment the groups still differ by {sizes[term]:.2f} standard "
                f"deviations in {term}, clearly above the limit of {limit}; use a method that "
                "balances it, such as EntropyBalancing or DoublyRobust with its default models."
            )
            return Verdict("failed", message, float(sizes.iloc[0]), p, table)
        message = (
            f"After adjustment the groups differ by at most {sizes.iloc[0]:.2f} standard "
            f"deviations (in {sizes.index[0]}), {'within chance of' if len(suspects) else 'under'} "
            f"the limit of {limit}; this says nothing of what was not measured."
        )
        return Verdict("passed", message, float(sizes.iloc[0]), p, table)


def _p_values(sample: Sample, weights: ByRow, terms: pd.DataFrame, limit: float) -> Floats:
    """For each row of a balance table, the chance of its difference were the true one the limit."""
    if terms.empty:
        return np.empty(0)
    every = (each for name in sample.covariates for each in features_of((name,), sample))
    named: dict[Any, Feature] = {feature_name(each, sample): each for each in every}
    factors = [named[term][0] for term in terms.index]
    means = terms[["control_after", "treated_after"]].to_numpy()
    sizes = terms["smd_after"].to_numpy()
    deviations = np.diff(means) / sizes[:, None]
    totals = sample.sum(lambda block: in_arm(block, 2) @ weights(block))

    def loads(block: Block) -> Floats:
        return in_arm(block, 2) * weights(block) / totals[:, None]

    def influence(block: Block) -> Floats:
        columns = block.columns
        values = np.array([columns[n] if c == NUMBER else columns[n] == c for n, c in factors])
        control, treated = loads(block)
        moved = treated * (values - means[:, 1:]) - control * (values - means[:, :1])
        return moved / deviations  # type: ignore[no-any-return]

    spread = sandwich(Estimates(sizes, sample, influence, loads))
    # A rare level that one group happens to lack shows no variance there.
    least = sample.sum(lambda block: (loads(block) ** 2).sum())
    errors = np.sqrt(np.maximum(np.diag(spread.matrix), least))
    df = spread.df[0] if sample.is_clustered else np.inf
    return np.array([beyond(s, limit, se, df) for s, se in zip(sizes, errors, strict=True)])
