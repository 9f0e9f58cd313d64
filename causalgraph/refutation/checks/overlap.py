"""Whether the estimate rests on rows that have no counterpart."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from causalgraph.diagnostics.positivity import WARN_ABOVE, separating_columns
from causalgraph.diagnostics.targets import TARGETS
from causalgraph.errors import listing
from causalgraph.estimators.adjustment import AdjustedEffect
from causalgraph.estimators.dose.effect import DoseEffect
from causalgraph.estimators.effect import Effect
from causalgraph.refutation.check import Check, Trial
from causalgraph.refutation.rows import treated_whole
from causalgraph.refutation.verdict import Verdict

# In a small sample, the noise of fitted scores alone pushes about so many rows over the line.
_BY_CHANCE = 8


@dataclass(frozen=True)
class Overlap(Check):
    """Fail if over 1% of the target, after any trimming, has almost no counterpart.

    The statistic is that share. An excess of up to eight rows, or eight clusters where they are
    treated whole, is inconclusive.

    >>> cg.checks.Overlap().name
    'overlap'
    """

    takes: ClassVar[tuple[type[Effect], ...]] = (AdjustedEffect, DoseEffect)
    share: ClassVar[float] = 0.0

    def run(self, effect: AdjustedEffect | DoseEffect, trial: Trial) -> Verdict:
        overlap = effect.overlap()
        share = overlap.unsupported
        found = f"{share:.1%} of the target rows have almost no counterpart to be compared with"
        if share <= WARN_ABOVE:
            message = f"{found}, within the limit of {WARN_ABOVE:.0%}; no trimming is called for."
            return Verdict("passed", message, share, table=overlap.table)
        arm = TARGETS[effect.target].arm
        rows = effect.n if arm is None else effect.fit.sample.counts[arm]
        units = rows / effect.n * (treated_whole(effect.fit.sample) or effect.n)
        if share <= WARN_ABOVE + _BY_CHANCE / units:
            message = (
                f"{found}, too few to tell from the noise in the scores; see whether trimming "
                "them changes the estimate."
            )
            return Verdict("inconclusive", message, share, table=overlap.table)
        if isinstance(effect, DoseEffect):
            advice = "; name doses nearer the middle, or leave such rows out"
        else:
            columns = listing(separating_columns(effect.fit.sample.pilot)) or "the scores"
            advice = f" where the groups are parted by {columns}; trim, or use target='ato'"
        message = (
            f"{found}, above the limit of {WARN_ABOVE:.0%}, so the estimate extrapolates{advice}."
        )
        return Verdict("failed", message, share, table=overlap.table)
