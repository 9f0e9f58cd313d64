"""The balance that the weights of a plan, or of mediation, bring about at each step."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from causalgraph.data.block import Block, Floats
from causalgraph.inference.covariance import sandwich
from causalgraph.inference.estimates import Estimates
from causalgraph.models.basis import NUMBER, feature_name, features_of
from causalgraph.refutation.check import Check, Trial, Verdict, p_beyond

_LIMIT = 0.1  # Austin (2009)


@dataclass(frozen=True)
class StepBalance(Check):
    """Fail if, at some step, the weighted followers clearly differ from those they stand for.

    Each covariate of the step's history is compared (Jackson 2016). The statistic is the largest
    standardised difference. One above 0.1 that chance can explain is inconclusive.

    >>> cg.checks.StepBalance().name
    'step_balance'
    """

    needs: ClassVar[tuple[str, ...]] = ("fit.steps",)

    def applies(self, effect: Any) -> bool:
        return super().applies(effect) and effect.fit.models.is_weighted

    def run(self, effect: Any, trial: Trial) -> Verdict:
        rows = [row for step in effect.fit.steps if step.sample.arms for row in _differences(step)]
        if not rows:
            return Verdict("inconclusive", "Nothing was weighted for, so no balance can be tested.")
        table = pd.DataFrame(rows, columns=["plan", "step", "term", "smd", "p_value"])
        table["p_value"] = (table["p_value"] * len(table)).clip(upper=1)
        table = table.iloc[np.lexsort([-table["smd"].abs(), table["p_value"]])]
        plan, step, term, smd, p = table.iloc[0]
        found = (
            f"After weighting, the {plan} units at {step} differ by {abs(smd):.2f} standard "
            f"deviations in {term} from those that they stand for"
        )
        numbers = float(table["smd"].abs().max()), float(p), table.head(20).reset_index(drop=True)
        if p < trial.alpha:
            way_out = "give a more flexible propensity model, or compare plans that more follow"
            return Verdict("failed", f"{found}, clearly above {_LIMIT}; {way_out}.", *numbers)
        if abs(smd) > _LIMIT:
            return Verdict(
                "inconclusive", f"{found}, which chance can explain in so few.", *numbers
            )
        return Verdict("passed", f"{found}, and nowhere by more than {_LIMIT}.", *numbers)


def _differences(step: Any) -> list[tuple[Any, ...]]:
    """For each term that varies, the step's label, its standardised difference and its p-value."""
    sample, rows = step.sample, step.sample.whole("StepBalance")
    shares = np.array([step.before / step.before.sum(), step.after / step.after.sum()])
    found = []
    for feature in (each for name in sample.covariates for each in features_of((name,), sample)):
        ((name, code),), values = feature, np.zeros(shares.shape[1])
        values[rows.row] = rows.columns[name] if code == NUMBER else rows.columns[name] == code
        if not np.ptp(values[step.before > 0]):
            continue
        means = shares @ values
        deviation = np.sqrt(shares[0] @ (values - means[0]) ** 2)
        smd, p = (means[1] - means[0]) / deviation, 1.0
        if abs(smd) > _LIMIT:
            moved = np.diff(shares * (values - means[:, None]), axis=0) / deviation

            def influence(block: Block, moved: Floats = moved) -> Floats:
                return moved[:, block.row]

            spread = sandwich(
                Estimates(np.zeros(1), sample, influence, lambda b: shares[1:, b.row])
            )
            # A rare value that the followers happen to lack shows no variance among them.
            p = p_beyond(smd, _LIMIT, max(spread.se[0], step.effective_size**-0.5), spread.df[0])
        found.append((*step.label, feature_name(feature, sample), smd, p))
    return found
