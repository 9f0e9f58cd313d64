"""Checks of covariate balance and of positivity, which allow for sampling noise."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from causalgraph.data.block import Block, ByRow, Floats
from causalgraph.data.sample import Sample
from causalgraph.diagnostics.chances import TARGETS, in_arm
from causalgraph.diagnostics.positivity import WARN_ABOVE, separating_columns
from causalgraph.errors import advised, listing
from causalgraph.estimators.effect import Effect
from causalgraph.inference.covariance import sandwich
from causalgraph.inference.estimates import Estimates
from causalgraph.models.basis import NUMBER, Feature, feature_name, features_of
from causalgraph.refutation.check import (
    Check,
    Status,
    Trial,
    Verdict,
    offers,
    p_beyond,
    treated_clusters,
)

_LIMIT = 0.1  # Austin (2009)
_LIMIT_BEFORE_CORRECTION = 0.25  # what a linear regression can be trusted to remove (Rubin 2001)
_MOST_TESTED = 40
_OVERLAP_ALPHA = 0.01  # the part of 5% that a run does not share out


@dataclass(frozen=True)
class Balance(Check):
    """Pass if every covariate's standardised difference after adjustment is within 0.1.

    A larger one fails if it is beyond chance, and is inconclusive if not. The limit is 0.25 for
    matches that a regression goes on to correct. The statistic is the largest difference, in size.

    >>> cg.checks.Balance().name
    'balance'
    """

    needs: ClassVar[tuple[str, ...]] = ("balance",)

    def run(self, effect: Any, trial: Trial) -> Verdict:
        fit, covariates = effect.fit, list(effect.fit.sample.covariates)
        if not fit.sample.arms:
            message = (
                "A dose has no two groups for the limit on their difference to apply to; "
                "simulated outcomes test its adjustment."
            )
            return Verdict("inconclusive", message)
        if not covariates:
            return Verdict("inconclusive", "Nothing was adjusted for, so no balance can be tested.")
        weights = fit.balancing_weights() if offers(effect, "fit.balancing_weights") else None
        if weights is None:
            message = advised(
                "This method gives rows no weights to balance", "; DoublyRobust would."
            )
            return Verdict("inconclusive", message)
        is_corrected = getattr(effect.method, "bias_correction", False)
        limit = _LIMIT_BEFORE_CORRECTION if is_corrected else _LIMIT
        table = pd.DataFrame(effect.balance(covariates))
        sizes = table["smd_after"].abs().sort_values(ascending=False, kind="stable")
        suspects = table.loc[sizes.index[sizes > limit][:_MOST_TESTED]]
        status: Status = "passed"
        p, at = 1.0, 0
        meaning = f"under the limit of {limit}; this says nothing of what was not measured"
        if len(suspects):
            p_values = _p_values(fit.sample, weights, suspects, limit) * len(table)
            p, at = float(p_values.min(initial=1)), int(np.argmax(p_values < trial.alpha))
            status = "failed" if p < trial.alpha else "inconclusive"
            meaning = (
                f"clearly above the limit of {limit}"
                if p < trial.alpha
                else f"above the limit of {limit}, on too few effective rows to rule out chance"
            ) + "; use a method that balances it, such as entropy balancing"
        message = (
            f"After adjustment the groups differ by {'' if len(suspects) else 'at most '}"
            f"{sizes.iloc[at]:.2f} standard deviations in {sizes.index[at]}, {meaning}."
        )
        return Verdict(status, message, float(sizes.iloc[0]), p, table[["smd_before", "smd_after"]])


@dataclass(frozen=True)
class Overlap(Check):
    """Fail if over 1% of the target, after any trimming, has almost no counterpart.

    The statistic is that share. An excess that a binomial test of the rows cannot tell from chance
    is inconclusive. Clusters take the place of rows where they are treated whole.

    >>> cg.checks.Overlap().name
    'overlap'
    """

    needs: ClassVar[tuple[str, ...]] = ("overlap",)
    share: ClassVar[float] = 0.0

    def run(self, effect: Effect, trial: Trial) -> Verdict:
        from scipy.special import betainc

        overlap, sample = effect.overlap(), effect.fit.sample
        share = overlap.unsupported
        found = f"{share:.1%} of the target rows have almost no counterpart to be compared with"
        if share <= WARN_ABOVE:
            message = f"{found}, within the limit of {WARN_ABOVE:.0%}; no trimming is called for."
            return Verdict("passed", message, share, table=overlap.table)
        arm = TARGETS[effect.target].arm if effect.target in TARGETS else None
        rows = sample.n if arm is None else sample.counts[arm]
        units = rows / sample.n * (treated_clusters(sample) or sample.n)
        if betainc(share * units, (1 - share) * units + 1, WARN_ABOVE) >= _OVERLAP_ALPHA:
            message = (
                f"{found}, too few to tell from the limit of {WARN_ABOVE:.0%}; see whether "
                "trimming them changes the estimate."
            )
            return Verdict("inconclusive", message, share, table=overlap.table)
        found += f", above the limit of {WARN_ABOVE:.0%}, so the estimate extrapolates"
        advice = "; name doses nearer the middle, or leave such rows out."
        if offers(effect, "fit.steps"):
            advice = "; see the table for the step at fault."
        elif sample.arms:
            columns = listing(map(sample.label, separating_columns(sample.pilot))) or "the scores"
            found += f" where the groups are parted by {columns}"
            advice = "; trim, or use target='ato'."
        return Verdict("failed", advised(found, advice), share, table=overlap.table)


def _p_values(sample: Sample, weights: ByRow, terms: pd.DataFrame, limit: float) -> Floats:
    """For each row of a balance table, the p-value of its true difference being within `limit`."""
    every = (each for name in sample.covariates for each in features_of((name,), sample))
    named: dict[Any, Feature] = {feature_name(each, sample): each for each in every}
    factors = [named[term][0] for term in terms.index]
    means = terms[["control_after", "treated_after"]].to_numpy()
    sizes = terms["smd_after"].to_numpy()
    deviations = np.diff(means) / sizes[:, None]
    totals = sample.sum(lambda block: in_arm(block, 2) @ weights(block))

    def shares(block: Block) -> Floats:
        return in_arm(block, 2) * weights(block) / totals[:, None]

    def influence(block: Block) -> Floats:
        columns = block.columns
        values = np.array([columns[n] if c == NUMBER else columns[n] == c for n, c in factors])
        control, treated = shares(block)
        moved = treated * (values - means[:, 1:]) - control * (values - means[:, :1])
        return moved / deviations  # type: ignore[no-any-return]

    spread = sandwich(Estimates(sizes, sample, influence, shares))
    # A rare level that one group happens to lack shows no variance there.
    least = sample.sum(lambda block: (shares(block) ** 2).sum())
    errors = np.sqrt(np.maximum(np.diag(spread.matrix), least))
    df = spread.df[0] if sample.is_clustered else np.inf
    return np.array([p_beyond(s, limit, se, df) for s, se in zip(sizes, errors, strict=True)])
