"""The method: its options, and the average over the strata that hold both arms."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar, Literal

import numpy as np
import pandas as pd

from causalgraph.data.block import Block, Floats, Ints
from causalgraph.data.sample import Sample
from causalgraph.data.sums import sums_by
from causalgraph.display.tables import Captioned
from causalgraph.errors import Caveat, listing, require_choice, require_whole
from causalgraph.estimators.adjustment import AdjustingMethod
from causalgraph.estimators.aipw import with_outcome_models
from causalgraph.estimators.arms import ArmFit
from causalgraph.estimators.scores import Task, Trim, no_overlap, score_stage, scored
from causalgraph.estimators.stratification.cuts import cut_points
from causalgraph.estimators.stratification.lines import ARM, Lines, Strata
from causalgraph.inference.stacking import Parts
from causalgraph.models import Auto
from causalgraph.models.basis import Basis
from causalgraph.models.fitting import AnyModel, in_words
from causalgraph.models.terms import features_of

_MOST_LEVELS_WITHIN = 60
_FINE_STRATA_ROWS = 1500  # from here on, "auto" strata leave no bias that matters


@dataclass(frozen=True)
class Stratification(AdjustingMethod):
    """Effects within strata of the score, averaged with the strata's shares of the target.

    `strata` is a count, "auto" (more as the sample grows) or "adaptive" (Imbens and Rubin's
    median splits). `adjust` adds a linear regression on the covariates within each stratum.

    >>> cg.Stratification(strata=5, adjust=False).name
    'stratification'
    """

    takes_many_arms: ClassVar[bool] = False

    strata: int | Literal["auto", "adaptive"] = "auto"
    adjust: bool = True
    propensity: AnyModel = Auto()  # noqa: RUF009
    trim: Trim = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.strata, str):
            require_choice("strata", self.strata, ("auto", "adaptive"))
        else:
            require_whole("strata", self.strata, 1)

    def describe(self) -> str:
        within = (
            "by linear regression on the covariates" if self.adjust else "as differences of means"
        )
        return (
            f"Rows were stratified on scores from {in_words(self.propensity)}. Effects were "
            f"estimated within strata {within}, and averaged with their shares of the target."
        )

    def fit_arms(self, sample: Sample, task: Task) -> ArmFit:
        found = scored(sample, self.propensity, task, self.trim)
        sample, score = found.sample, found.score
        columns = sample.covariates if self.adjust else ()
        wide = [name for name in columns if len(sample.levels.get(name, ())) > _MOST_LEVELS_WITHIN]
        features = [f for name in columns if name not in wide for f in features_of((name,), sample)]
        size = len(sample.informative) + 2 if self.adjust and self.strata == "auto" else 2
        cuts = cut_points(sample, score, task.target, self.strata, size)
        basis = Basis((), tuple(features), sample.centres)
        strata = Strata(score, cuts, basis, task.target, sample.centres[sample.outcome])
        is_given = self.strata != "auto" and self.is_textbook
        fit = _fit(
            sample, task, strata, is_given and not (sample.is_weighted or sample.is_clustered)
        )
        if not self.is_textbook:
            # Such a score balances bends that the regressions miss, which the error must credit.
            fit = replace(fit, first_stages=(score_stage(score, task.target),))
            if self.strata == "auto" and sample.n < _FINE_STRATA_ROWS:
                fit = replace(fit, debiased=partial(with_outcome_models, fit))
        notes = [
            f"{name} has too many levels to adjust for within strata; the score does."
            for name in wide
        ]
        return replace(fit, notes=(*fit.notes, *notes)).scored(found)


def _fit(sample: Sample, task: Task, strata: Strata, fixed_shares: bool) -> ArmFit:
    """With `fixed_shares`, as in other tools, the error takes the strata's shares as known."""
    products, totals, rows = sample.sum(strata.sums)
    is_kept, wanted = rows.min(axis=0) > 0, totals[:, 0].copy()
    if not (size := wanted @ is_kept):
        why = f"none of the {len(is_kept):,} strata holds both, and fewer strata might"
        raise no_overlap(sample, strata.score, task, why)
    products[~is_kept], totals[~is_kept] = np.eye(len(products[0])), 0
    lines = Lines.fitted(products, totals / size, rows)
    means, treated = lines.means(), products[:, 0, ARM]
    effect = means[1] - means[0]
    # Each arm of a stratum is weighted up to the stratum's share of the target.
    factor = totals[:, 0] / np.where(is_kept, [products[:, 0, 0] - treated, treated], 1)

    def parts(block: Block) -> Parts:
        residual, predicted = lines.at(block, strata)
        if fixed_shares:
            predicted[1] = predicted[0] + effect
        return Parts(residual, (predicted - means[:, None]) * (strata.target.weight(block) / size))

    bare = np.count_nonzero(lines.is_bare & is_kept)
    fit = ArmFit(
        sample=sample,
        task=task,
        values=means + strata.centre,
        parts=parts,
        has_hc2=True,
        weights=lambda block: factor[block.t, strata.of(block)] * block.w * block.r,
        notes=(f"{bare} strata are too thin for a regression, and compare means.",) if bare else (),
        tables={"strata": lambda: _table(sample, strata, lines, rows)},
    )
    if not (is_lost := ~is_kept & (wanted > 0)).any():
        return fit
    kept = sample.where(lambda block: ~is_lost[strata.of(block)])
    lost = f"{listing(np.flatnonzero(is_lost) + 1)}: {sample.n - kept.n:,} rows"
    share = 1 - size / wanted.sum()
    return replace(
        fit,
        sample=kept,
        restrictions=(f"leaving out the strata that lack an arm ({lost})",),
        caveats=(
            Caveat(
                f"{share:.1%} of the target is left out, in strata that lack an arm.", "positivity"
            ),
        ),
    )


def _table(sample: Sample, strata: Strata, lines: Lines, rows: Ints) -> pd.DataFrame:
    share, edges = lines.totals[:, 0], [0, *strata.cuts, 1]

    def part(block: Block) -> Floats:
        squares = np.diff(lines.at(block, strata)[0], axis=0) ** 2
        return sums_by(strata.of(block), squares, len(share))

    columns = {
        "score_from": edges[:-1],
        "score_to": edges[1:],
        "n_treated": rows[1],
        "n_control": rows[0],
        "share": share,
        "value": np.where(rows.all(axis=0), lines.effect, np.nan),
        "se": np.sqrt(sample.sum(part)[0]) / np.where(share > 0, share, np.nan),
    }
    frame = pd.DataFrame(columns, pd.RangeIndex(1, len(share) + 1, name="stratum"))
    caption = "share is of the target. value is a difference; a stratum without one lacks an arm."
    return Captioned(frame.iloc[np.flatnonzero(rows.any(axis=0))], caption)
