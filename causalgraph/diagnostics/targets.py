"""The populations that an effect can be about."""

from __future__ import annotations

from dataclasses import dataclass
from functools import reduce

import numpy as np

from causalgraph.data.block import Block, Floats, ones
from causalgraph.data.sample import Sample
from causalgraph.models.fitted import Fitted, Rows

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


def in_arm(block: Block, count: int) -> Floats:
    """1 where a row is in the arm and 0 elsewhere, for each of the first `count` arms."""
    return (block.t == np.arange(count)[:, None]).astype(float)  # type: ignore[no-any-return]
