"""Each row's chances of the arms: the populations that they define, and their calibration."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import reduce

import numpy as np
import pandas as pd

from causalgraph.data.block import Block, Floats, ones, sums_by
from causalgraph.data.sample import Sample
from causalgraph.display.tables import Captioned
from causalgraph.errors import Caveat, advised
from causalgraph.models.basis import Basis
from causalgraph.models.fitted import Fitted, Given, Response, Rows, classes
from causalgraph.models.glm import fit_glms

_LEAST_CHANCE = 1e-12  # only so that 0 / 0 never arises; the overlap rule acts long before


@dataclass(frozen=True)
class Target:
    """A population, which counts each row by the product of its chances of the `tilted` arms."""

    name: str
    tilted: tuple[int, ...]

    @property
    def arm(self) -> int | None:
        """The arm that is itself the population, if one is."""
        return self.tilted[0] if len(self.tilted) == 1 else None

    @property
    def rows(self) -> Rows | None:
        """Which rows belong to the population; None if all may."""
        arm = self.arm
        return None if arm is None else lambda block: block.t == arm

    def tilt(self, chances: Floats) -> Floats:
        """How much the population counts rows with these chances of each arm."""
        result = ones(chances.shape[1])
        for arm in self.tilted:
            result = result * chances[arm]
        return result

    def weight(self, block: Block, score: Fitted | None = None) -> Floats:
        """Each row's weight in the population. Only the overlap population needs the score."""
        if score is not None and len(self.tilted) > 1:
            return block.w * self.tilt(chances(score, block))
        return block.w if self.arm is None else block.w * (block.t == self.arm)

    def in_words(self, used: Sample, is_narrowed: bool = False) -> str:
        """The population among the rows that a fit used."""
        if (arm := self.arm) is not None:
            group = ("untreated", "treated")[arm]
            level = f"{used.label(used.treatment)} = {used.arms[arm]}"
            return f"the {used.counts[arm]:,} {group} rows ({level})"
        if self.tilted:
            return f"the overlap population of {used.n:,} rows (those that could go either way)"
        return f"{'the' if is_narrowed else 'all'} {used.n:,} rows"


TARGETS = {
    "ate": Target("ate", ()),
    "att": Target("att", (1,)),
    "atc": Target("atc", (0,)),
    "ato": Target("ato", (0, 1)),
}


def chances(score: Fitted, block: Block) -> Floats:
    """Each row's chance of every arm, the control first."""

    def compute() -> Floats:
        others = score.predict(block)
        every = np.empty((len(others) + 1, len(block)))
        every[0], every[1:] = reduce(np.subtract, others, 1.0), others
        return every.clip(_LEAST_CHANCE, np.inf, out=every)  # quicker than np.maximum

    return block.remembered((score, "chances"), compute)


def log_odds(scores: Floats, least: float = _LEAST_CHANCE) -> Floats:
    """The logit, kept finite by holding each chance to at least `least`."""
    scores = scores.clip(least, 1 - least)
    return np.log(scores / (1 - scores))


_GROUPS = 10


def calibration(sample: Sample, score: Fitted) -> Captioned:
    """For each tenth of the scores: their mean, the share treated, and the gap as a z value."""
    scores = sample.for_quantiles().gather(lambda block: chances(score, block)[1])
    edges = np.unique(np.quantile(scores, np.arange(1, _GROUPS) / _GROUPS))

    def part(block: Block) -> Floats:
        chance, w = chances(score, block)[1], block.w
        values = [w > 0, w, w * chance, w * (block.t == 1), w**2 * chance * (1 - chance)]
        return sums_by(np.searchsorted(edges, chance), np.array(values), len(edges) + 1)

    sums = sample.sum(part)
    rows, weight, expected, treated, variance = sums[:, sums[0] > 0]
    columns = {
        "rows": rows.astype(int),
        "mean_score": expected / weight,
        "share_treated": treated / weight,
        "z": (treated - expected) / np.sqrt(variance + 1),  # 1 tames groups that expect nobody
    }
    return Captioned(
        pd.DataFrame(columns, pd.RangeIndex(1, len(rows) + 1, name="group")),
        "Rows are grouped by score. Where scores are calibrated, the share treated is near the "
        "mean score and z lies between about -2 and 2.",
    )


def calibration_caveats(sample: Sample, score: Fitted) -> tuple[Caveat, ...]:
    """A caveat with the table, if the scores are off beyond chance and by enough to matter."""
    from scipy.special import chdtrc

    table = calibration(sample, score)
    share = sample.shares[1]
    gap = np.average((table["share_treated"] - table["mean_score"]).abs(), weights=table["rows"])
    if chdtrc(len(table), (table["z"] ** 2).sum()) > 0.001 or gap < 0.1 * min(share, 1 - share):
        return ()
    finding = "The scores are badly calibrated, so weights made from them mislead"
    advice = "; a smoother model, such as Auto, would do better. The calibration table:\n"
    advice += pd.DataFrame(table).round(3).to_string()
    return (Caveat(advised(finding, advice), "calibration"),)


def recalibrated(sample: Sample, score: Fitted, floor: Floats | float) -> Fitted:
    """Platt's scaling: a logit of the treatment on the log odds of the scores plus a floor."""
    names = [f"odds {arm}" for arm in range(1, len(sample.arms))]
    names = [sample.spare_name(name) for name in names]

    def with_odds(block: Block) -> Block:
        logs = np.log(chances(score, block) + floor)
        odds = dict(zip(names, logs[1:] - logs[0], strict=True))
        return replace(block, columns={**block.columns, **odds}, memo={})

    odds = replace(sample.map(with_odds), levels={}, centres=dict.fromkeys(names, 0.0))
    basis = Basis.of([(name,) for name in names], odds)
    (fit,) = fit_glms(odds, basis, [treatment_response(sample)])
    return Given(lambda block: fit.predict(with_odds(block)))


def treatment_response(sample: Sample) -> Response:
    """The arm, as what a propensity model predicts."""
    return Response("the treatment", classes(len(sample.arms)), lambda block: block.t)
