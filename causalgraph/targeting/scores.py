"""Pseudo-outcomes: for each row, a noisy number whose conditional mean is the row's effect.

AIPW scores (Robins, Rotnitzky and Zhao 1994) give averages over any set of rows. Effects are
learned from the R-learner's residuals (Nie and Wager 2021), which are steadier where overlap is
thin. Those would tilt an average over a confounder towards its overlap, so if `on` leaves one out,
effects are learned from the AIPW scores, as in the DR-learner (Kennedy 2023).
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from causalgraph.data.block import Block, Floats, Ints
from causalgraph.data.sample import Sample
from causalgraph.diagnostics.chances import chances
from causalgraph.errors import DataError
from causalgraph.estimators.aipw import DoublyRobust, largest_weight, outcome_models
from causalgraph.estimators.arms import ArmFit
from causalgraph.estimators.scores import fit_score, inverse_weights
from causalgraph.models import Auto
from causalgraph.models.fitted import Family, Fitted, Response

FOLDS = 4
LEAST_UNITS = 20  # rows in an arm, or clusters: five for each fold

_UNIT, _MEMBER = "(the unit)", "(the share in the target)"


@dataclass(frozen=True)
class Contrast:
    """One arm against the control, which reads its pseudo-outcomes from a scored block."""

    arm: int

    def column(self, part: str) -> str:
        """The name under which a block holds the "score", "response" or "precision"."""
        return f"(the {part} of arm {self.arm})"

    def score(self, block: Block) -> Floats:
        """The weighted AIPW scores. Their sum over that of `members` is the rows' mean effect."""
        return block.w * block.columns[self.column("score")]

    @property
    def response(self) -> Response:
        """What a model of the effect is fitted to."""
        values, precision = self.column("response"), self.column("precision")
        return Response(
            "the effect",
            Family(),
            lambda block: block.columns[values],
            lambda block: block.columns[precision] > 0,
            lambda block: block.w * block.columns[precision],
        )


def members(block: Block) -> Floats:
    """Each row's weight in the effect's target population."""
    return block.w * block.columns[_MEMBER]


def units(block: Block) -> Ints:
    """The number of each row's cluster, or of the row itself, in a random order."""
    return block.columns[_UNIT]


def folds(block: Block) -> Ints:
    """Each row's fold, which it shares with its cluster."""
    return units(block) % FOLDS


def scored_rows(fit: ArmFit, on: Sequence[str], seed: int) -> tuple[Sample, list[Contrast], Fitted]:
    """The fit's rows with their pseudo-outcomes, the contrasts with enough rows, and the score.

    The rows are shuffled by their values, so that nothing later depends on the order of the data.
    """
    sample, target = fit.eligible or fit.sample, fit.task.target
    order = np.argsort(sample.ranks(seed, "cg.heterogeneity"))
    block = sample.whole("cg.heterogeneity").take(order)
    unit, recorded = pd.factorize(block.cluster)[0], np.bincount(block.t, block.r > 0, 2)
    if min(*recorded[:2], unit.max() + 1) < LEAST_UNITS:
        raise DataError(
            f"Judging who benefits on held-out rows takes {LEAST_UNITS} rows in each arm"
            + f" and {LEAST_UNITS} clusters" * sample.is_clustered
            + f", and there are {recorded[1]:,.0f} and {recorded[0]:,.0f}"
            + f", in {unit.max() + 1:,} clusters" * sample.is_clustered
            + ". Compare a few subgroups with cg.estimate(by=...) instead."
        )
    contrasts = [Contrast(a) for a in range(1, len(recorded)) if recorded[a] >= LEAST_UNITS]
    score = fit.score or fit_score(sample, Auto(), fit.task)
    method = fit.method if isinstance(fit.method, DoublyRobust) else DoublyRobust()
    arms = contrasts[-1].arm + 1
    outcomes = outcome_models(fit, sample, arms, method.outcome, folds=method.folds, score=score)
    most, has_all = largest_weight(sample, fit.task), set(sample.informative) <= set(on)

    def pseudo_outcomes(block: Block) -> Block:
        chance, means = chances(score, block), np.vstack([m.predict(block) for m in outcomes])
        weight = block.r * np.minimum(inverse_weights(score, target, block), most)
        member, tilt = target.weight(block, score) / block.w, target.tilt(chance)
        columns = {**block.columns, _MEMBER: member}
        for each in contrasts:
            is_treated, is_control = block.t == each.arm, block.t == 0
            modelled = means[each.arm] - means[0]
            residual = block.y - np.where(is_treated, means[each.arm], means[0])
            correction = (1.0 * is_treated - is_control) * weight * residual
            if has_all:
                share = chance[each.arm] / (chance[each.arm] + chance[0])
                surprise = is_treated - share.clip(1e-4, 1 - 1e-4)
                response = modelled + residual / surprise
                precision = surprise**2 * block.r * (is_treated | is_control)
            else:
                response, precision = modelled + correction / tilt, tilt
            columns[each.column("score")] = member * modelled + correction
            columns[each.column("response")] = response
            columns[each.column("precision")] = precision
        return replace(block, columns=columns, memo={})

    scored = Block.join([pseudo_outcomes(part.afresh()) for part in block.split()])
    rows = replace(sample, covariates=tuple(on)).with_rows(scored.with_column(_UNIT, unit))
    return rows, contrasts, score
