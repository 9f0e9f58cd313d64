"""Stratification on the propensity score, with a regression inside each stratum.

The cuts are chosen first. One pass then gives the sums of products of every stratum, from which all
the regressions are solved at once (Imbens and Rubin 2015). A score equal to a cut goes below it.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar, Literal

import numpy as np
import pandas as pd

from causalgraph.data.block import Block, Floats, Ints, Mask, sums_by
from causalgraph.data.sample import Sample
from causalgraph.diagnostics.chances import Target, chances
from causalgraph.display.tables import Captioned
from causalgraph.errors import Caveat, MethodError, listing, require_choice, require_whole
from causalgraph.estimators.adjustment import AdjustingMethod
from causalgraph.estimators.aipw import with_outcome_models
from causalgraph.estimators.arms import ArmFit
from causalgraph.estimators.scores import Task, Trim, no_overlap, score_stage, scored
from causalgraph.inference.estimates import Parts
from causalgraph.models import Auto
from causalgraph.models.basis import Basis, features_of, whitener
from causalgraph.models.fitted import Fitted
from causalgraph.models.model import AnyModel, in_words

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
    regressions = Regressions.fitted(products, totals / size, rows)
    means, treated = regressions.means(), products[:, 0, ARM]
    effect = means[1] - means[0]
    # Each arm of a stratum is weighted up to the stratum's share of the target.
    factor = totals[:, 0] / np.where(is_kept, [products[:, 0, 0] - treated, treated], 1)

    def parts(block: Block) -> Parts:
        residual, predicted = regressions.at(block, strata)
        if fixed_shares:
            predicted[1] = predicted[0] + effect
        return Parts(residual, (predicted - means[:, None]) * (strata.target.weight(block) / size))

    thin = np.count_nonzero(regressions.is_thin & is_kept)
    fit = ArmFit(
        sample=sample,
        task=task,
        values=means + strata.centre,
        parts=parts,
        has_hc2=True,
        weights=lambda block: factor[block.t, strata.of(block)] * block.w * block.r,
        notes=(f"{thin} strata are too thin for a regression, and compare means.",) if thin else (),
        tables={"strata": lambda: _table(sample, strata, regressions, rows)},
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


def _table(sample: Sample, strata: Strata, regressions: Regressions, rows: Ints) -> pd.DataFrame:
    share, edges = regressions.totals[:, 0], [0, *strata.cuts, 1]

    def part(block: Block) -> Floats:
        squares = np.diff(regressions.at(block, strata)[0], axis=0) ** 2
        return sums_by(strata.of(block), squares, len(share))

    columns = {
        "score_from": edges[:-1],
        "score_to": edges[1:],
        "n_treated": rows[1],
        "n_control": rows[0],
        "share": share,
        "value": np.where(rows.all(axis=0), regressions.effect, np.nan),
        "se": np.sqrt(sample.sum(part)[0]) / np.where(share > 0, share, np.nan),
    }
    frame = pd.DataFrame(columns, pd.RangeIndex(1, len(share) + 1, name="stratum"))
    caption = "share is of the target. value is a difference; a stratum without one lacks an arm."
    return Captioned(frame.iloc[np.flatnonzero(rows.any(axis=0))], caption)


MOST_STRATA = 2000
_LEAST_IN_ARM = 4
_ROWS_PER_COEFFICIENT = 5


def cut_points(
    sample: Sample, score: Fitted, target: Target, strata: int | str, coefficients: int
) -> Floats:
    """The cuts for a count of strata, "auto" or "adaptive"."""
    rows = sample.for_quantiles().gather(
        lambda block: np.array([chances(score, block)[1], target.weight(block), block.t, block.r])
    )
    scores, weight, arm, recorded = rows.take(np.argsort(rows[0]), axis=1)
    if strata == "adaptive":
        return _with_slack(_adaptive(scores, arm, len(sample.informative) + 1))
    count = strata if not isinstance(strata, str) else _growing_count(sample, target, coefficients)
    if count > MOST_STRATA:
        raise MethodError(f"The limit is {MOST_STRATA:,} strata. Ask for fewer, or for 'auto'.")
    members, weight = scores[weight > 0], weight[weight > 0]
    if sample.is_weighted:  # tied rows share their weight, so that their order cannot matter
        tie = np.append(0, np.cumsum(members[1:] > members[:-1] * (1 + 1e-12)))
        weight = (np.bincount(tie, weight) / np.bincount(tie))[tie]
    # Linearly interpolated quantiles, in which a row of weight 2 takes twice the room.
    place = np.cumsum(weight) - (weight + weight[0]) / 2
    if strata != "auto":
        return _with_slack(np.interp(np.arange(1, count) / count * place[-1], place, members))
    # A stratum's bias grows with its width in log odds, so thin tails get more than their share:
    # spacing cuts by the cube root of the density leaves the least (as in quantisation).
    grid = np.interp((np.arange(8 * count) + 0.5) / (8 * count) * place[-1], place, members)
    length = np.append(0, np.cumsum(np.diff(_log_odds(grid)).clip(0) ** (2 / 3)))
    cuts = _with_slack(np.interp(np.arange(1, count) / count * length[-1], length, grid))
    return _filled(cuts, scores[recorded > 0], arm[recorded > 0])


def _log_odds(scores: Floats) -> Floats:
    return np.log(scores / np.maximum(1 - scores, 1e-12))


def _with_slack(cuts: Floats) -> Floats:
    # Rows that are alike get scores that differ by rounding, and must stay together.
    return np.unique(cuts + 1e-9 * cuts * (1 - cuts) + 1e-15)


def _growing_count(sample: Sample, target: Target, coefficients: int) -> int:
    """More strata leave less bias; this many shrink it faster than the standard error."""
    # Unequal sampling weights leave fewer rows in effect, and each thin stratum adds its own bias.
    total, squares = sample.sum(lambda b: (b.w.sum(), b.w @ b.w)) if sample.is_weighted else (1, 0)
    smaller, evenness = sample.counts.min(), total**2 / squares / sample.n if squares else 1
    members = sample.n if target.arm is None else 2 * sample.counts[target.arm]
    most = min(members, sample.n) // (_ROWS_PER_COEFFICIENT * coefficients)
    return int(np.clip(min(round(smaller**0.42 * evenness**1.5), most), 1, MOST_STRATA // 4))


def _filled(cuts: Floats, scores: Floats, arm: Floats) -> Floats:
    """The cuts, less those that would leave a stratum with hardly any rows of one arm."""
    below = np.array([np.searchsorted(scores[arm == each], cuts, "right") for each in (0, 1)]).T
    totals = np.bincount(arm.astype(int), minlength=2)
    kept, used = [], np.zeros(2)
    for cut, counts in zip(cuts, below, strict=True):
        if min(*(counts - used), *(totals - counts)) >= _LEAST_IN_ARM:
            kept.append(cut)
            used = counts
    return np.array(kept)


def _adaptive(scores: Floats, arm: Floats, least: int) -> Floats:
    """Halve each block while its arms differ in log odds (Imbens and Rubin 2015)."""
    odds = _log_odds(scores)
    starts: Ints = np.searchsorted(scores, scores * (1 - 1e-12), "left")
    stops: Ints = np.searchsorted(scores, scores * (1 + 1e-12), "right")
    treated_before = np.append(0, np.cumsum(arm))
    cuts: list[float] = []
    blocks = [(0, len(scores))]
    while blocks and len(cuts) < MOST_STRATA - 1:
        start, stop = blocks.pop(0)
        middle = start + (stop - start) // 2
        ends = [start, starts[middle], stop]
        treated = np.diff(treated_before[ends])
        if min(*treated, *(np.diff(ends) - treated)) < max(least, 2):
            continue
        is_treated, block = arm[start:stop] == 1, odds[start:stop]
        one, other = block[is_treated], block[~is_treated]
        se = np.sqrt(one.var(ddof=1) / len(one) + other.var(ddof=1) / len(other))
        if one.mean() - other.mean() > 1.96 * se and stops[middle] < stop:
            cuts.append(scores[middle])
            blocks += [(start, stops[middle]), (starts[middle], stop)]
    return np.array(cuts)


ARM, OUTCOME = -2, -1  # their places in a stratum's matrix of products, after the features
FEATURES = slice(ARM)


@dataclass(frozen=True, eq=False)
class Strata:
    """Which stratum a row is in, and what is summed there."""

    score: Fitted
    cuts: Floats
    basis: Basis
    target: Target
    centre: float  # of the outcome

    def of(self, block: Block) -> Ints:
        """Each row's stratum."""
        scores = chances(self.score, block)[1:]
        return block.remembered(self, lambda: np.searchsorted(self.cuts, scores.ravel()))

    def sums(self, block: Block) -> tuple[Floats, Floats, Ints]:
        """By stratum: the matrix of products, the target's feature totals, and each arm's rows."""
        stratum, count = self.of(block), len(self.cuts) + 1
        order = np.argsort(stratum.astype(np.int16), kind="stable")
        x = self.basis.design(block).dense
        values, weighted = np.empty((2, len(x) + 3, len(block)))
        x.take(order, axis=1, out=values[: len(x)], mode="clip")
        values[len(x) :] = (
            block.t[order],
            block.y[order] - self.centre,
            self.target.weight(block)[order],
        )
        np.multiply(values[:-1], (block.w * block.r)[order], out=weighted[:-1])
        weighted[-1], values = values[-1], values[:-1].T
        products = np.empty((count, len(x) + 3, len(x) + 2))
        ends = np.bincount(stratum, minlength=count).cumsum().tolist()
        for own, start, stop in zip(products, [0, *ends], ends, strict=False):
            np.matmul(weighted[:, start:stop], values[start:stop], out=own)
        rows = np.bincount((block.t * count + stratum)[block.r > 0], minlength=2 * count)
        return products[:, :-1], products[:, -1, FEATURES], rows.reshape(2, count)


@dataclass(frozen=True, eq=False)
class Regressions:
    """The regressions, by way of the arm's and the outcome's residuals on the features."""

    totals: Floats  # [stratum, feature]: the stratum's part of the target's mean
    coef: Floats  # [stratum, 3, feature]: of the control outcome, the arm, and a row's pull
    effect: Floats
    spread: Floats  # the arm's sum of squares, given the features
    leverage: Floats  # [arm, stratum]: about that of a row of weight 1
    is_thin: Mask  # too thin for a regression, so it compares plain means

    @staticmethod
    def fitted(products: Floats, totals: Floats, rows: Ints) -> Regressions:
        """The solution for the total of `Strata.sums`, with the target's weight scaled to 1."""
        arm, outcome = products[:, ARM, FEATURES], products[:, OUTCOME, FEATURES]
        axes = whitener(products[:, FEATURES, FEATURES])
        slopes, size = axes.any(axis=1).sum(axis=1) - 1, rows.sum(axis=0)
        explained = (arm[:, None] @ axes)[:, 0] ** 2
        plain = products[:, ARM, ARM] - explained[:, 0]
        spread = plain - explained[:, 1:].sum(axis=1)
        is_thin = (slopes > 0) & ((size <= slopes + 2) | (spread < 1e-8 * plain))
        axes[is_thin, :, 1:], slopes[is_thin], spread[is_thin] = 0, 0, plain[is_thin]
        coef = np.stack([outcome, arm, totals], axis=1) @ axes @ axes.mT
        effect = (products[:, OUTCOME, ARM] - np.vecdot(coef[:, 1], outcome)) / spread
        coef[:, 0] -= effect[:, None] * coef[:, 1]
        whole, treated = products[:, 0, 0], products[:, 0, ARM]
        of_arm = 1 / np.maximum([whole - treated, treated], 1e-300)
        leverage = of_arm + (1 - np.minimum(of_arm, 1)) * slopes / whole
        return Regressions(totals, coef, effect, spread, leverage, is_thin)

    def means(self) -> Floats:
        """The target's mean outcome under each arm, about the centre."""
        control = np.vdot(self.totals, self.coef[:, 0])
        return np.array([control, control + self.totals[:, 0] @ self.effect])

    def at(self, block: Block, strata: Strata) -> tuple[Floats, Floats]:
        """Each row's influence on the two means through its outcome, and its two predictions."""
        stratum, x = strata.of(block), strata.basis.design(block).dense
        base, expected_arm, pull = np.einsum("mkp,pm->km", self.coef.take(stratum, axis=0), x)
        effect = self.effect[stratum]
        on_effect = (block.t - expected_arm) / self.spread[stratum]
        on_control = pull - np.vecdot(self.totals, self.coef[:, 1])[stratum] * on_effect
        on_treated = on_control + self.totals[:, 0][stratum] * on_effect
        residual = block.y - strata.centre - base - effect * block.t
        weight = block.w * block.r
        residual *= weight / np.sqrt(1 - np.minimum(weight * self.leverage[block.t, stratum], 0.8))
        return np.array([on_control, on_treated]) * residual, np.array([base, base + effect])
