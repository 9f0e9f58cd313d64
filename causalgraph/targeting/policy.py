"""Policy trees (Athey and Wager 2021): grown on half of the rows, and valued on the other half.

The tree that is shown is the one that was valued, so its interval needs no allowance for the
search. It is grown on predicted effects, which are far less noisy than the rows' own scores.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from causalgraph.data.block import Array, Block, Floats, Ints, Mask
from causalgraph.data.roles import level_key
from causalgraph.data.sample import Sample
from causalgraph.display.text import Printable, number
from causalgraph.errors import MethodError, listing, require_whole, warn_of
from causalgraph.inference.intervals import Interval
from causalgraph.targeting.columns import Column, NewRows
from causalgraph.targeting.learner import FOLDS, Contrast, EffectModel, folds, mean, members
from causalgraph.values import Result, plain

TRAINING_FOLDS = FOLDS // 2
_MOST_DEPTH, _MOST_ROWS, _MOST_SPLITS = 4, 20_000, 600
# A leaf holds this share of the rows, and adds this share of all that targeting could gain.
_LEAST_SHARE = 0.01
_LEAST_GAIN = 1 / 3  # of a leaf, in standard errors of the mean effect; less is the model's noise
_PIECE_ROWS = 2000
_DAY = 86_400


class Split(NamedTuple):
    """A question on one column: is it at most the `cut`, or is its code among the `codes`?"""

    column: Column
    cut: float = np.nan
    codes: tuple[int, ...] = ()

    def holds(self, block: Block) -> Mask:
        """Each row's answer."""
        values = block.columns[self.column.name]
        return np.isin(values, self.codes) if self.codes else values <= self.cut


class Leaf(NamedTuple):
    """The arm for rows that give these answers."""

    answers: tuple[tuple[Split, bool], ...]
    arm: int

    def holds(self, block: Block) -> Mask:
        """Which rows it takes."""
        matches = [split.holds(block) == answer for split, answer in self.answers]
        return np.all([np.ones(len(block), bool), *matches], axis=0)  # type: ignore[no-any-return]

    def in_words(self) -> str:
        """Its rows, with one clause for each column."""
        columns = {split.column.name: split.column for split, _ in self.answers}
        return " and ".join(
            _clause(column, [each for each in self.answers if each[0].column is column])
            for column in columns.values()
        )


def _clause(column: Column, answers: Sequence[tuple[Split, bool]]) -> str:
    if column.levels:
        kept = [
            str(level)
            for code, level in enumerate(column.levels)
            if all((code in split.codes) == answer for split, answer in answers)
        ]
        return f"{column.name} is {' or '.join(kept)}"
    if column.kind == "b":
        return f"{column.name} is {column.range[not answers[0][1]]:.15g}"

    def shown(cut: float) -> str:
        if column.kind == "M":
            return str(pd.Timestamp(cut, unit="s")).removesuffix(" 00:00:00")
        return f"{cut / _DAY:g} days" if column.kind == "m" else f"{cut:.15g}"

    over, under = ("after", "no later than") if column.kind == "M" else ("above", "at most")
    above, below = ([s.cut for s, answer in answers if answer == side] for side in (False, True))
    ends = [f"{over} {shown(max(above))}"] if above else []
    ends += [f"{under} {shown(min(below))}"] if below else []
    return f"{column.name} is {' and '.join(ends)}"


@dataclass(frozen=True, repr=False, eq=False)
class Policy(Printable, Result):
    """Rules that say whom to treat, with their gain on rows that played no part in them."""

    leaves: tuple[Leaf, ...]
    columns: tuple[Column, ...]  # those that the rules read; or else one, which counts the rows
    treatment: str
    arms: tuple[Any, ...]
    costs: Mapping[Any, float]
    gain: Interval  # per row and net of the costs, over treating nobody
    over_everyone: Interval  # the same, over giving everyone the level that is best on average
    shares: Mapping[Any, float]  # of the held-out rows, by the level that they are given
    level: float
    n: int  # the held-out rows
    notes: tuple[str, ...]

    @property
    def value(self) -> float:
        """The gain per row over treating nobody, net of the cost."""
        return self.gain.value

    @property
    def se(self) -> float:
        """The gain's standard error."""
        return self.gain.se

    @property
    def ci(self) -> tuple[float, float]:
        """The gain's confidence interval."""
        return self.gain.ci

    @property
    def rules(self) -> tuple[str, ...]:
        """One sentence for each leaf of the tree. Every row meets exactly one."""
        return tuple(
            f"{f'If {leaf.in_words()}, give' if leaf.answers else 'Give everyone'} "
            f"{self.treatment} = {self.arms[leaf.arm]}."
            for leaf in self.leaves
        )

    def assign(self, frame: object) -> pd.Series[Any]:
        """The level that the rules give each row. One that they cannot read gets the control."""
        rows = NewRows(frame, self.columns)
        arm = _assigned(self.leaves, rows.block)
        if len(self.leaves) > 1:
            warn_of(rows.caveats(f"They are given {self.treatment} = {self.arms[0]}."))
            arm[rows.is_unusable] = 0
        return pd.Series(pd.Index(self.arms)[arm], rows.index, name=self.treatment)

    def sections(self) -> list[str | pd.DataFrame]:
        def in_words(gain: Interval) -> str:
            low, high = map(number, gain.ci)
            return f"{number(gain.value)} ({100 * self.level:g}% CI {low} to {high})"

        costs = listing(
            f"{cost:g} for {arm}" if len(self.costs) > 1 else f"{cost:g}"
            for arm, cost in self.costs.items()
        )
        treated = 1 - self.shares[self.arms[0]]
        return [
            "\n".join(f"- {rule}" for rule in self.rules),
            f"On {self.n:,} held-out rows this treats {treated:.0%}. Net of a cost of {costs}, it "
            f"gains {in_words(self.gain)} per row over treating nobody, and "
            f"{in_words(self.over_everyone)} over treating everyone.",
            *(f"  {note}" for note in self.notes),
        ]

    def to_dict(self) -> dict[str, Any]:
        """The rules and their gain, as plain values that strict JSON can hold."""
        names = ["rules", "value", "se", "ci", "level", "costs", "shares", "n", "notes"]
        other = {name: getattr(self.over_everyone, name) for name in ("value", "se", "ci")}
        return plain({name: getattr(self, name) for name in names} | {"over_everyone": other})  # type: ignore[no-any-return]


@dataclass(frozen=True, eq=False)
class Evidence:
    """The scored rows, and for each contrast a model that saw only the training folds."""

    sample: Sample
    columns: Sequence[Column]
    models: Mapping[Contrast, EffectModel]
    sign: int
    level: float
    varies: bool  # whether any arm's effect was found to

    def policy(self, cost: float | Mapping[Any, float], depth: int) -> Policy:
        """The best tree of at most this depth, valued on the other folds."""
        require_whole("depth", depth, 0)
        if depth > _MOST_DEPTH:
            raise MethodError(
                f"depth={depth} is above the limit of {_MOST_DEPTH}. For a rule as fine as the "
                "model, treat the rows where .predict(frame).value exceeds the cost."
            )
        sample, block, costs = self.sample, self.sample.whole(""), self._costs(cost)
        is_training = folds(block) < TRAINING_FOLDS
        seen = block.take(is_training)
        training = seen.take(np.flatnonzero(members(seen) > 0)[:_MOST_ROWS])
        known, first = sample.with_rows(seen), next(iter(self.models))
        noise = mean(known, first.score(seen), members(seen), self.level).se
        arms = np.array([0, *(each.arm for each in self.models)])
        net = [self.sign * m.values(training) - costs[c] for c, m in self.models.items()]
        rewards = np.array([np.zeros(len(training)), *net]) * members(training)
        splits = list(_splits(self.columns, training, rewards)) if self.varies else []
        search = _Search(splits, training, rewards, _LEAST_GAIN * noise * members(training).sum())
        grown = search.grow(np.ones(len(training), bool), depth)
        leaves = tuple(leaf._replace(arm=int(arms[leaf.arm])) for leaf in grown)

        held = block.take(~is_training)
        rows, weight, given = sample.with_rows(held), members(held), _assigned(leaves, held)
        gains = np.array([self.sign * c.score(held) - costs[c] * weight for c in self.models])
        gain, everyone = (gains * (given == arms[1:, None])).sum(axis=0), rewards[1:].sum(axis=1)
        asked = {split.column.name for leaf in leaves for split, _ in leaf.answers}
        way = "higher" if self.sign > 0 else "lower"
        aim = f"A gain is a {way} {sample.label(sample.outcome)}."
        even = "The effect was not found to vary, so the same is advised for all."
        return Policy(
            leaves,
            tuple(each for each in self.columns if each.name in asked) or (self.columns[0],),
            sample.treatment,
            sample.arms,
            {sample.arms[contrast.arm]: each for contrast, each in costs.items()},
            mean(rows, gain, weight, self.level),
            mean(rows, gain - gains[everyone.argmax()], weight, self.level),
            {sample.arms[arm]: float(weight @ (given == arm) / weight.sum()) for arm in arms},
            self.level,
            len(held),
            (aim,) if self.varies else (aim, even),
        )

    def _costs(self, cost: float | Mapping[Any, float]) -> dict[Contrast, float]:
        """Each arm's cost beyond the control's."""
        arms = self.sample.arms
        given = cost if isinstance(cost, Mapping) else dict.fromkeys(arms[1:], cost)
        by_key = {level_key(arm): each for arm, each in given.items()}
        needed = {level_key(arms[each.arm]) for each in self.models}
        are_numbers = all(isinstance(c, Real) and np.isfinite(float(c)) for c in given.values())
        if not (are_numbers and needed <= by_key.keys() <= set(map(level_key, arms))):
            raise MethodError(
                "cost must be a number in the outcome's units, or one for each level, as in "
                f"{dict.fromkeys(arms[1:], 0.5)}, not {cost!r}."
            )
        own = by_key.get(level_key(arms[0]), 0)
        return {each: float(by_key[level_key(arms[each.arm])] - own) for each in self.models}


def _assigned(leaves: Sequence[Leaf], block: Block) -> Ints:
    return np.sum([leaf.arm * leaf.holds(block) for leaf in leaves], axis=0)  # type: ignore[no-any-return]


def _splits(columns: Sequence[Column], block: Block, rewards: Floats) -> Iterator[Split]:
    """The questions that a tree may ask: round cuts at quantiles, and sets of levels."""
    count = int(np.clip(_MOST_SPLITS / len(columns), 8, 100))
    shares = np.linspace(_LEAST_SHARE, 1 - _LEAST_SHARE, count)
    for column in columns:
        values = block.columns[column.name]
        if not column.levels:
            yield from (Split(column, cut) for cut in _cuts(values, shares, column.kind))
            continue
        size = np.bincount(values, members(block), len(column.levels))
        sets = [(code,) for code in np.argsort(-size, kind="stable")[:count].tolist()]
        for reward in rewards[1:]:  # the levels that gain most from an arm
            order = np.argsort(np.bincount(values, reward, len(size)) / (size + 1e-300)).tolist()
            ends = np.unique(np.linspace(1, len(size), count).astype(int))
            sets += [tuple(sorted(order[:end])) for end in ends]
        yield from (Split(column, codes=codes) for codes in dict.fromkeys(sets))


def _cuts(values: Array, shares: Floats, kind: str) -> list[float]:
    cuts = np.unique(np.quantile(values, shares, method="lower"))
    if len(cuts) < len(shares) / 2:  # the column has few values, so they are the cuts
        return cuts.tolist()  # type: ignore[no-any-return]
    step = np.median(np.diff(cuts))
    if kind in ("M", "m") and step > _DAY:
        return (cuts // _DAY * _DAY).tolist()  # type: ignore[no-any-return]
    return np.unique(cuts.round(-int(np.floor(np.log10(step)))) + 0.0).tolist()  # type: ignore[no-any-return]


class _Search:
    """The best tree of two levels, by trying every pair of questions.

    A deeper tree takes the first question of the best two levels, and searches again below it.
    """

    def __init__(
        self, splits: Sequence[Split], block: Block, rewards: Floats, price: float
    ) -> None:
        self.splits, self.rewards = splits, rewards
        answers = [each.holds(block) for each in splits]
        self.answers = np.array(answers, bool).reshape(len(splits), len(block))
        self.least_rows = max(_LEAST_SHARE * len(block), 5)
        possible = rewards.max(axis=0).sum() - rewards.sum(axis=1).max()
        self.price = max(price, _LEAST_SHARE * possible, 1e-9 * np.abs(rewards).sum())  # of a leaf

    def grow(self, rows: Mask, depth: int) -> list[Leaf]:
        """The leaves for some rows, with arms as places among the rewards."""
        answers, rewards = self.answers.compress(rows, axis=1), self.rewards[:, rows]
        values = np.vstack([np.ones(rewards.shape[1]), rewards])  # the count, then each arm's
        whole = values.sum(axis=1)
        leaf = [Leaf((), int(whole[1:].argmax()))]
        if not (depth and self.splits):
            return leaf
        yes = np.einsum("ar,qr->aq", values, answers)
        no = whole[:, None] - yes
        left, right = self._worth(yes), self._worth(no)
        if depth > 1:
            both = np.array([_pair_sums(answers, each) for each in values])
            left = np.maximum(left, self._best_split(yes, both))
            right = np.maximum(right, self._best_split(no, yes[:, None] - both))
        worth = left + right - self.price
        if worth.max() <= whole[1:].max():
            return leaf
        best = int(np.argmax(worth >= worth.max() - 1e-6 * self.price))  # the first of any that tie
        return [
            each._replace(answers=((self.splits[best], answer), *each.answers))
            for answer in (True, False)
            for each in self.grow(rows & (self.answers[best] == answer), depth - 1)
        ]

    def _worth(self, sums: Floats) -> Floats:
        """The reward of leaves with these sums, under their best arms."""
        return np.where(sums[0] >= self.least_rows, sums[1:].max(axis=0), -np.inf)

    def _best_split(self, sums: Floats, with_yes: Floats) -> Floats:
        """For each node, the most that one more question makes of it."""
        worth = self._worth(with_yes) + self._worth(sums[..., None] - with_yes)
        return worth.max(axis=1) - self.price  # type: ignore[no-any-return]


def _pair_sums(answers: Mask, values: Floats) -> Floats:
    """For each pair of questions, the sum of the values of the rows that say yes to both."""
    sums = np.zeros((len(answers), len(answers)))
    for sign in (1, -1):  # with roots, each product is symmetric, which halves the work
        rows = np.flatnonzero(sign * values > 0)
        for piece in np.array_split(rows, 1 + len(rows) // _PIECE_ROWS):
            rooted = answers.take(piece, axis=1) * np.sqrt(sign * values[piece])
            sums += sign * np.dot(rooted, rooted.T)
    return sums
