"""Positivity: whether every row of the target could have got each treatment that is compared.

An estimator reports its `Support`, and the pipeline judges it. Plain sentences call it overlap.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from causalgraph.data.block import Block, ByRow, Floats, Largest, in_arm, sums_by
from causalgraph.data.sample import Sample
from causalgraph.diagnostics.chances import TARGETS, Target, chances, recalibrated
from causalgraph.display.text import Printable
from causalgraph.errors import Caveat, OverlapError, advised, listing
from causalgraph.models.fitted import Fitted

if TYPE_CHECKING:
    from matplotlib.axes import Axes

WARN_ABOVE = 0.01
REFUSE_ABOVE = 0.10
TRIM = 0.05  # the threshold that a refusal offers
BINS = 40
RULE = (
    "A row is unsupported when its chance of an arm that the target needs is below the lesser of "
    "0.01 and a twentieth of that arm's share."
)
_MOST_NAMED = 5


@dataclass(frozen=True)
class Support:
    """The share of an estimate's population that lacks positivity, and what to say of it."""

    unsupported: float
    finding: str = ""  # a clause that gives the share
    cause: str = ""  # a sentence that names the columns to blame
    way_out: str = ""
    limits: tuple[float, float] = (WARN_ABOVE, REFUSE_ABOVE)
    # Other targets, and trimming, that the same scores would support: as keyword and value.
    alternatives: Mapping[str, str | float] | None = field(default=None, compare=False)
    advice: str = "See .overlap(); trimming or target='ato' leaves such rows out."
    headline: str = ""  # starts a refusal that is not about comparing two groups

    @property
    def is_thin(self) -> bool:
        """Whether the estimate needs a caveat, or worse."""
        return self.unsupported > self.limits[0]

    @property
    def is_lacking(self) -> bool:
        """Whether the estimate must be refused."""
        return self.unsupported > self.limits[1]

    def caveat(self) -> Caveat:
        """The warning for thin support."""
        text = f"Overlap is thin: {self.finding}, so the estimate leans on the models there."
        advice = "" if self.alternatives is None else f" {self.advice}"
        return Caveat(advised(f"{text} {self.cause}".rstrip(), advice), "positivity")

    def refusal(self, way_out: str = "") -> OverlapError:
        """The error for lacking support."""
        text = (
            f"The groups cannot be compared: {self.finding}, and the limit is {self.limits[1]:.0%}."
        )
        text = f"{self.headline}: {self.finding}." if self.headline else text
        return OverlapError(" ".join(filter(None, [text, self.cause, way_out or self.way_out])))


def least_chance(shares: Floats) -> Floats:
    """The chance of each arm below which a row is unsupported, given the arms' shares."""
    return np.minimum(0.01, shares / 20)


def unsupported_share(sample: Sample, score: Fitted, target: Target, compared: int = 2) -> float:
    """The share of the target that the first `compared` arms do not support: all, if they part."""
    needed = [arm for arm in range(compared) if arm != target.arm]
    least = least_chance(sample.shares)[needed, None]

    def part(block: Block) -> tuple[float, float, Largest]:
        chance, weight = chances(score, block), target.weight(block, score)
        lacking = (chance[needed] < least).any(axis=0)
        odds = chance[1] / chance[0]
        ends = (odds * (block.t == 0)).max(), ((block.t == 1) / odds).max()
        return float(np.dot(weight, lacking)), weight.sum(), Largest(np.array(ends))

    lacking, total, ends = sample.pilot.sum(part)
    are_apart = ends.value.prod() < 1 - 1e-6  # the highest control's odds over the lowest treated's
    return 1.0 if are_apart else float(lacking / total)


def honest_score(sample: Sample, score: Fitted, target: Target, compared: int = 2) -> Fitted:
    """The score to judge positivity by: overfitting must not pass for a lack of overlap.

    Where the fitted scores look extreme, it is the held-out ones, calibrated by a logit.
    """
    share, held_out = unsupported_share(sample, score, target, compared), score.held_out()
    if held_out is score or not WARN_ABOVE < share < 1:
        return score
    calibrated = recalibrated(sample.pilot, held_out, floor=1e-6)
    return calibrated if unsupported_share(sample, calibrated, target, compared) < share else score


def support_of(sample: Sample, score: Fitted, target: Target, compared: int = 2) -> Support:
    """The support that a propensity score gives to a target."""
    if (share := unsupported_share(sample, score, target, compared)) > WARN_ABOVE:
        score = honest_score(sample, score, target, compared)
        share = unsupported_share(sample, score, target, compared)
    if share <= WARN_ABOVE:
        return Support(share)
    others = [name for name in TARGETS if name not in (target.name, "ate") and compared == 2]
    alternatives: dict[str, str | float] = {
        f"target={name!r}": name
        for name in others
        if unsupported_share(sample, score, TARGETS[name]) <= REFUSE_ABOVE
    }
    kept = sample.pilot.sum(
        lambda block: in_arm(block, compared) @ (chances(score, block)[:compared].min(0) >= TRIM)
    )
    if kept.min() >= 10:
        alternatives[f"trim={TRIM}"] = TRIM
    columns = separating_columns(sample.pilot)
    return Support(
        share,
        f"{share:.1%} of the target's rows ({target.name.upper()}) have almost no counterpart in "
        "the other group",
        f"The groups are separated most by {listing(map(sample.label, columns))}."
        if columns
        else "",
        "No other target or trimming would help. Use data in which similar rows got different "
        "treatments, or, if a threshold decides the treatment, a Discontinuity design.",
        alternatives=alternatives,
    )


def separating_columns(sample: Sample) -> list[str]:
    """The covariates that alone say most about the arm, the strongest first."""
    block = sample.whole("Naming the columns that separate the groups")
    arms = in_arm(block, len(sample.arms))
    shares = arms.mean(axis=1, keepdims=True)
    strength = {}
    for name in sample.covariates:
        codes = block.columns[name]
        if name not in sample.levels:
            edges = np.unique(np.quantile(codes, np.linspace(0, 1, 11)))
            codes = np.searchsorted(edges, codes, "left") + np.searchsorted(edges, codes, "right")
        counts = sums_by(codes, arms, 0)
        expected = shares * counts.sum(axis=0)
        seen = counts > 0
        # The likelihood-ratio statistic, less what so many groups would give by chance.
        gain = 2 * counts[seen] @ np.log(counts[seen] / expected[seen])
        strength[name] = gain - (seen.any(axis=0).sum() - 1) * (len(arms) - 1)
    ranked = sorted(strength, key=lambda name: -strength[name])[:_MOST_NAMED]
    return [
        name for name in ranked if name == ranked[0] or strength[name] > strength[ranked[0]] / 5
    ]


@dataclass(frozen=True, repr=False, eq=False)
class Overlap(Printable):
    """How far the groups' propensity scores overlap.

    `table` has the rows, effective sample size and scores of each arm, level or dose, and
    `unsupported` is the share of the target that has almost no counterpart.
    """

    table: pd.DataFrame
    unsupported: float
    histogram: pd.DataFrame
    legend: str

    def sections(self) -> list[str | pd.DataFrame]:
        return [self.table, self.legend]

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw each group's scores."""
        from causalgraph.display import plots

        return plots.overlap(self.histogram, ax)


def overlap(sample: Sample, score: Fitted, weights: ByRow | None, unsupported: float) -> Overlap:
    """Describe the scores and the weights of every arm."""
    count = len(sample.arms)

    def part(block: Block) -> tuple[Floats, Floats, Largest]:
        chance, own = chances(score, block), in_arm(block, count)
        weight, treated = block.w if weights is None else weights(block), chance[1]
        cell = block.t * BINS + np.minimum(treated * BINS, BINS - 1).astype(int)
        ends = [np.where(own, each, -1).max(axis=1) for each in (-treated, treated)]
        return (
            np.array([weight, weight**2, treated]) @ own.T,
            sums_by(cell, block.w[None], count * BINS).reshape(count, BINS),
            Largest(np.array(ends)),
        )

    (total, squares, scores), bins, ends = sample.sum(part)
    arms = [f"{sample.label(sample.treatment)} = {arm}" for arm in sample.arms]
    columns = {
        "rows": sample.counts,
        "effective_size": total**2 / np.where(squares > 0, squares, np.nan),
        "lowest_score": -ends.value[0],
        "mean_score": scores / np.maximum(sample.counts, 1),
        "highest_score": ends.value[1],
    }
    edges = pd.Index(np.arange(BINS) / BINS, name=f"Chance of {arms[1]}")
    shares = bins.T / np.maximum(bins.sum(axis=1), 1e-300)
    return Overlap(
        pd.DataFrame(columns, arms),
        unsupported,
        pd.DataFrame(shares, edges, arms),
        f"{unsupported:.1%} of the target rows are unsupported. {RULE} A score is the chance of "
        "the treated level.",
    )


def level_overlap(sample: Sample, score: Fitted, index: pd.Index[Any], sizes: Floats) -> Overlap:
    """Everyone's chances of each level."""
    count = len(index)
    least = least_chance(sample.shares)[:count, None]

    def part(block: Block) -> tuple[Floats, Floats, Largest]:
        chance = chances(score, block)[:count]
        bins = [histogram(each, block.w, 0, 1) for each in chance]
        ends = np.array([-chance.min(axis=1), chance.max(axis=1)])
        return (chance < least) @ block.w, np.array(bins), Largest(ends)

    lacking, bins, ends = sample.sum(part)
    total = bins[0].sum()
    columns = {
        "rows": sample.counts[:count],
        "effective_size": sizes,
        "lowest_score": -ends.value[0],
        "highest_score": ends.value[1],
        "unsupported": lacking / total,
    }
    edges = pd.Index(np.arange(BINS) / BINS, name="Everyone's chances of each level")
    return Overlap(
        pd.DataFrame(columns, index),
        support_of(sample, score, TARGETS["ate"], count).unsupported,
        pd.DataFrame(bins.T / total, edges, [f"{index.name} = {level}" for level in index]),
        f"The scores are everyone's chances of the level, and unsupported is a share. {RULE}",
    )


def histogram(values: Floats, weights: Floats, low: float, span: float) -> Floats:
    """The weight in each of `BINS` equal bins."""
    cells = np.clip((values - low) / span * BINS, 0, BINS - 1).astype(int)
    return sums_by(cells, weights[None], BINS)[0]  # type: ignore[no-any-return]
