"""Checks of covariate balance and of positivity, which allow for sampling noise."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from causalgraph.data.block import Block, ByRow, Floats, in_arm
from causalgraph.data.sample import Sample
from causalgraph.diagnostics.chances import TARGETS
from causalgraph.diagnostics.positivity import WARN_ABOVE, separating_columns
from causalgraph.errors import listing
from causalgraph.estimators.effect import Effect
from causalgraph.inference.covariance import sandwich
from causalgraph.inference.estimates import Estimates
from causalgraph.models.basis import NUMBER, Factor, feature_name, features_of
from causalgraph.refutation.check import (
    Check,
    Evidence,
    Trial,
    Verdict,
    offers,
    p_beyond,
    treated_clusters,
    untested,
)

_LIMIT = 0.1  # Austin (2009)
_LIMIT_BEFORE_CORRECTION = 0.25  # what a linear regression can be trusted to remove (Rubin 2001)
_MOST_TESTED = 40
_OVERLAP_ALPHA = 0.01  # the part of 5% that a run does not share out


class Balance(Check):
    """Pass if every covariate's standardised difference after adjustment is within 0.1.

    A larger one fails if it is beyond chance, and is inconclusive if not. The limit is 0.25 for
    matches that a regression goes on to correct. The statistic is the largest difference, in size.

    >>> cg.checks.Balance().name
    'balance'
    """

    needs = ("balance",)

    def run(self, effect: Any, trial: Trial) -> Verdict:
        fit, covariates = effect.fit, list(effect.fit.sample.covariates)
        if not fit.sample.arms:
            return untested(
                "A dose has no two groups for the limit on their difference to apply to; "
                "simulated outcomes test its adjustment."
            )
        if not covariates:
            return untested("Nothing was adjusted for, so no balance can be tested.")
        weights = fit.balancing_weights() if offers(effect, "fit.balancing_weights") else None
        if weights is None:
            return untested("This method gives rows no weights to balance", "; DoublyRobust would.")
        is_corrected = getattr(effect.method, "bias_correction", False)
        limit = _LIMIT_BEFORE_CORRECTION if is_corrected else _LIMIT
        table = pd.DataFrame(effect.balance(covariates))
        sizes = table["smd_after"].abs().sort_values(ascending=False, kind="stable")
        suspects = table.loc[sizes.index[sizes > limit][:_MOST_TESTED]]
        p_values = _arm_p_values(fit.sample, weights, suspects, limit) * len(table)
        p, at = float(p_values.min(initial=1)), int(np.argmax(p_values < trial.alpha))
        evidence = Evidence(float(sizes.iloc[0]), p, table[["smd_before", "smd_after"]])
        gap = f"{sizes.iloc[at]:.2f} standard deviations in {sizes.index[at]}"
        if suspects.empty:
            return evidence.passed(
                f"After adjustment the groups differ by at most {gap}, under the limit of {limit}; "
                "this says nothing of what was not measured."
            )
        found = f"After adjustment the groups differ by {gap}"
        way_out = "use a method that balances it, such as entropy balancing"
        if p < trial.alpha:
            return evidence.failed(f"{found}, clearly above the limit of {limit}; {way_out}.")
        return evidence.inconclusive(
            f"{found}, above the limit of {limit}, on too few effective rows to rule out chance; "
            f"{way_out}."
        )


def _arm_p_values(sample: Sample, weights: ByRow, terms: pd.DataFrame, limit: float) -> Floats:
    """For each row of a balance table, the p-value of its true difference being within `limit`."""
    if terms.empty:
        return np.ones(1)
    totals = sample.sum(lambda block: in_arm(block, 2) @ weights(block))

    def shares(block: Block) -> Floats:
        return in_arm(block, 2) * weights(block) / totals[:, None]

    named, smds = dict(_factors(sample)), terms["smd_after"].to_numpy()
    means = terms[["control_after", "treated_after"]].to_numpy()
    errors, df = _smd_errors(sample, [named[term] for term in terms.index], smds, means, shares)
    df = df if sample.is_clustered else np.inf
    return np.array([p_beyond(smd, limit, se, df) for smd, se in zip(smds, errors, strict=True)])


class StepBalance(Check):
    """Fail if, at some step, the weighted followers clearly differ from those they stand for.

    Each covariate of the step's history is compared (Jackson 2016). The statistic is the largest
    standardised difference. One above 0.1 that chance can explain is inconclusive.

    >>> cg.checks.StepBalance().name
    'step_balance'
    """

    def applies(self, effect: Any) -> bool:
        return offers(effect, "fit.steps") and effect.fit.models.is_weighted

    def run(self, effect: Any, trial: Trial) -> Verdict:
        rows = [row for step in effect.fit.steps if step.sample.arms for row in _step_tests(step)]
        if not rows:
            return untested("Nothing was weighted for, so no balance can be tested.")
        table = pd.DataFrame(rows, columns=["plan", "step", "term", "smd", "p_value"])
        table["p_value"] = (table["p_value"] * len(table)).clip(upper=1)
        table = table.iloc[np.lexsort([-table["smd"].abs(), table["p_value"]])]
        plan, step, term, smd, p = table.iloc[0]
        shown = table.head(20).reset_index(drop=True)
        evidence = Evidence(float(table["smd"].abs().max()), float(p), shown)
        found = (
            f"After weighting, the {plan} units at {step} differ by {abs(smd):.2f} standard "
            f"deviations in {term} from those that they stand for"
        )
        if p < trial.alpha:
            way_out = "give a more flexible propensity model, or compare plans that more follow"
            return evidence.failed(f"{found}, clearly above {_LIMIT}; {way_out}.")
        if abs(smd) > _LIMIT:
            return evidence.inconclusive(f"{found}, which chance can explain in so few.")
        return evidence.passed(f"{found}, and nowhere by more than {_LIMIT}.")


def _step_tests(step: Any) -> Iterator[tuple[Any, ...]]:
    """For each term that varies, the step's label, its standardised difference and its p-value."""
    sample, rows = step.sample, step.sample.whole("StepBalance")
    by_row = np.array([step.before / step.before.sum(), step.after / step.after.sum()])

    def shares(block: Block) -> Floats:
        return by_row[:, block.row]

    own = shares(rows)
    for name, factor in _factors(sample):
        (values,) = _values([factor], rows)
        if not np.ptp(values[own[0] > 0]):
            continue
        means = own @ values
        smd, p = np.diff(means) / np.sqrt(own[0] @ (values - means[0]) ** 2), 1.0
        if abs(smd[0]) > _LIMIT:
            (se,), df = _smd_errors(sample, [factor], smd, means[None], shares, is_nested=True)
            p = p_beyond(smd[0], _LIMIT, se, df)
        yield *step.label, name, smd[0], p


def _factors(sample: Sample) -> list[tuple[str, Factor]]:
    """Each number covariate, and each level of a category, with its name in a balance table."""
    features = (each for name in sample.covariates for each in features_of((name,), sample))
    return [(feature_name(each, sample), each[0]) for each in features]


def _values(factors: Sequence[Factor], block: Block) -> Floats:
    columns = block.columns
    return np.array([columns[n] if c == NUMBER else columns[n] == c for n, c in factors], float)


def _smd_errors(
    sample: Sample,
    factors: Sequence[Factor],
    smds: Floats,
    means: Floats,
    shares: ByRow,
    *,
    is_nested: bool = False,
) -> tuple[Floats, float]:
    """The standard errors, and the df, of standardised differences between two weighted `means`.

    If the second group `is_nested` in the first, its size alone sets the noise.
    """

    def influence(block: Block) -> Floats:
        values, (first, second) = _values(factors, block), shares(block)
        gaps: Floats = second * (values - means[:, 1:]) - first * (values - means[:, :1])
        return gaps * smds[:, None] / np.diff(means)

    spread = sandwich(Estimates(smds, sample, influence, lambda b: shares(b)[int(is_nested) :]))
    # A rare level that one group happens to lack shows no variance there.
    return np.maximum(spread.se, np.sqrt((1 / spread.effective_rows).sum())), spread.df[0]


class Overlap(Check):
    """Fail if over 1% of the target, after any trimming, has almost no counterpart.

    The statistic is that share. An excess that a binomial test of the rows cannot tell from chance
    is inconclusive. Clusters take the place of rows where they are treated whole.

    >>> cg.checks.Overlap().name
    'overlap'
    """

    needs = ("overlap",)
    share = 0.0

    def run(self, effect: Effect, trial: Trial) -> Verdict:
        from scipy.special import betainc

        overlap, sample = effect.overlap(), effect.fit.sample
        share, limit = overlap.unsupported, f"the limit of {WARN_ABOVE:.0%}"
        evidence = Evidence(share, table=overlap.table)
        found = f"{share:.1%} of the target rows have almost no counterpart to be compared with"
        if share <= WARN_ABOVE:
            return evidence.passed(f"{found}, within {limit}; no trimming is called for.")
        arm = TARGETS[effect.target].arm if effect.target in TARGETS else None
        rows = sample.n if arm is None else sample.counts[arm]
        units = rows / sample.n * (treated_clusters(sample) or sample.n)
        if betainc(share * units, (1 - share) * units + 1, WARN_ABOVE) >= _OVERLAP_ALPHA:
            way_out = "see whether trimming them changes the estimate"
            return evidence.inconclusive(f"{found}, too few to tell from {limit}; {way_out}.")
        found += f", above {limit}, so the estimate extrapolates"
        if offers(effect, "fit.steps"):
            return evidence.failed(found, "; see the table for the step at fault.")
        if not sample.arms:
            return evidence.failed(found, "; name doses nearer the middle, or leave such rows out.")
        columns = listing(map(sample.label, separating_columns(sample.pilot))) or "the scores"
        found += f" where the groups are parted by {columns}"
        return evidence.failed(found, "; trim, or use target='ato'.")
