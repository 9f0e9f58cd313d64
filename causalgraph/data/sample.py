"""The checked, immutable rows of a study, and the one operation on them: a sum over blocks."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from causalgraph.data.block import (
    Array,
    Block,
    Floats,
    Ints,
    Mask,
    Roles,
    in_arm,
    ones,
    own_products,
    total,
)
from causalgraph.data.source import Partition, Table, streamed_error
from causalgraph.data.strata import SamplingDesign
from causalgraph.display.progress import count_pass
from causalgraph.errors import DataError
from causalgraph.parallel import cached_property, in_parallel

T = TypeVar("T")
Step = Callable[[Block], Block]

_MOST_REMEMBERED_ROWS = 50_000
_MOST_BLOCKS_IN_RUN = 8


class Held:
    """Blocks in memory."""

    def __init__(self, blocks: Iterable[Block], joined: Block | None = None) -> None:
        self.blocks = [block for block in blocks if len(block)]
        self._joined = joined
        self._is_small = sum(map(len, self.blocks)) <= _MOST_REMEMBERED_ROWS

    @staticmethod
    def of(block: Block) -> Held:
        """One block of any length."""
        return Held(block.split(), block)

    def sum(self, part: Callable[[Block], T]) -> T | None:
        return total(self._each(part))

    def map(self, step: Step) -> Held:
        return Held(self._each(step))

    def joined(self) -> Block:
        """All rows as one block."""
        return (self._joined or Block.join(self.blocks)).afresh()

    def _each(self, function: Callable[[Block], T]) -> Iterator[T]:
        # Design matrices are kept between passes only while they take little memory.
        if self._is_small:
            return map(function, self.blocks)
        # Handing over each block alone would wake this thread too often.
        size = min(1 + len(self.blocks) // 16, _MOST_BLOCKS_IN_RUN)
        runs = (self.blocks[at : at + size] for at in range(0, len(self.blocks), size))
        results = in_parallel(lambda run: [function(block.afresh()) for block in run], runs)
        return chain.from_iterable(results)


@dataclass(frozen=True, eq=False)
class Streamed:
    """Blocks that exist only while a pass is on their partition."""

    table: Table
    encode: Callable[[Partition, Ints], Block]
    steps: tuple[Step, ...] = ()

    def sum(self, part: Callable[[Block], T]) -> T | None:
        encode, steps = self.encode, self.steps  # all that travels to a worker

        def after_steps(block: Block) -> T | None:
            for step in steps:
                if not len(block := step(block)):
                    return None
            return part(block)

        return self.table.sum(
            lambda *partition: total(map(after_steps, encode(*partition).split()))
        )

    def map(self, step: Step) -> Streamed:
        return replace(self, steps=(*self.steps, step))


PILOT_ROWS = 100_000
_QUANTILE_ROWS = 500_000
_LOT_BINS, _FEW_REPEATS = 4096, 100


@dataclass(frozen=True, eq=False)
class Sample:
    """The rows that a method works on.

    A function given to `sum`, `map` or `where` may be sent to another process, so it should
    close over fitted numbers and never over a sample.
    """

    rows: Held | Streamed
    treatment: str
    outcome: str
    covariates: tuple[str, ...]
    arms: tuple[Any, ...]  # the label of each arm; empty for a dose
    levels: Mapping[str, tuple[Any, ...]]  # the labels of each category column
    centres: Mapping[str, float]  # about the mean of each number column
    n_given: int  # rows in the user's data
    index: pd.Index[Any] | None  # their labels, unless they are streamed
    is_binary: bool = False  # the outcome is 0 or 1
    is_weighted: bool = False
    is_clustered: bool = False
    second_cluster: str = ""  # with two-way clustering, the column of the other clusters' keys
    design: SamplingDesign | None = None  # of a survey, or of clusters with subpopulations
    has_gaps: bool = False  # some outcomes are missing, and their rows are kept
    notes: tuple[str, ...] = ()  # what was changed in reading the data
    units: Mapping[str, str] = field(default_factory=dict)  # of columns that have one
    labels: Mapping[str, str] = field(default_factory=dict)  # what readers call some columns
    dates: tuple[str, ...] = ()  # the covariates that hold seconds since 1970
    ranges: Mapping[str, float] = field(default_factory=dict)  # of columns that tell the rows apart

    def sum(self, part: Callable[[Block], T]) -> T:
        """Add up `part(block)` over all blocks, as `block.total` does."""
        count_pass()
        result = self.rows.sum(part)
        if result is None:
            raise DataError("No rows are left to estimate from. Loosen the restrictions on them.")
        return result

    def map(self, step: Step) -> Sample:
        """The sample with every block changed."""
        return replace(self, rows=self.rows.map(step))

    def where(self, keep: Callable[[Block], Mask]) -> Sample:
        """The sample of the rows that `keep` marks."""
        return self.map(lambda block: block.take(keep(block)))

    def with_column(
        self, name: str, values: Callable[[Block], Array], levels: tuple[Any, ...] = ()
    ) -> Sample:
        """The sample with one more covariate: codes for `levels`, or numbers not far from 0."""
        wider = replace(
            self.map(lambda block: block.with_column(name, values(block))),
            covariates=(*self.covariates, name),
            levels={**self.levels, name: levels} if levels else self.levels,
            centres={name: 0.0, **self.centres},
        )
        if "_pilot" in vars(self):  # the same rows serve, which saves a stream two passes
            pilot = self._pilot.with_column(name, values, levels)
            vars(wider).update(_pilot=pilot, _totals=self._totals)
        return wider

    def with_covariates(self, names: Iterable[str]) -> Sample:
        """The sample with other covariates, whose rows need not be counted or drawn from again."""
        other = replace(self, covariates=tuple(names))
        if "_totals" in vars(self):
            vars(other).update(_totals=self._totals)
        if "_pilot" in vars(self):
            vars(other).update(_pilot=self._pilot.with_covariates(other.covariates))
        return other

    def with_treatment(self) -> Sample:
        """The sample with its treatment as one more covariate."""
        return self.with_column(self.treatment, lambda block: block.t, self.arms)

    def with_roles(self, *, treatment: str | None = None, outcome: str | None = None) -> Sample:
        """The sample with other columns as its treatment or outcome, and not as covariates.

        A category becomes a treatment with its levels as arms, and a number a dose. The former
        treatment stays as a category or number column.
        """
        roles = Roles(treatment or self.treatment, outcome or self.outcome)
        levels = {**self.levels, self.treatment: self.arms} if self.arms else self.levels
        return replace(
            self.map(lambda block: replace(block, roles=roles, memo={})),
            treatment=roles.treatment,
            outcome=roles.outcome,
            covariates=tuple(name for name in self.covariates if name not in roles),
            arms=levels.get(roles.treatment, ()),
            levels=levels,
            is_binary=self.is_binary if outcome is None else len(levels.get(outcome, ())) == 2,
        )

    def label(self, name: str) -> str:
        """A column as a reader sees it."""
        return self.labels.get(name, name)

    def comparison(self) -> str:
        """The treated arm against the control, in words."""
        return f"{self.label(self.treatment)} = {self.arms[1]} against {self.arms[0]}"

    def spare_name(self, name: str) -> str:
        """A name for a derived column that no column of the sample has."""
        return self.spare_name(f"{name}'") if name in {*self.centres, *self.levels} else name

    def with_rows(self, block: Block) -> Sample:
        """The same columns on other rows, held in memory."""
        return replace(self, rows=Held.of(block))

    @property
    def is_stratified(self) -> bool:
        """Whether the rows come from a survey's strata, which then set the degrees of freedom."""
        return self.design is not None and self.design.strata is not None

    @property
    def is_streamed(self) -> bool:
        """Whether each pass reads the data again."""
        return isinstance(self.rows, Streamed)

    def whole(self, needed_by: str) -> Block:
        """All rows as one block, for work that cannot be done block by block."""
        if isinstance(self.rows, Streamed):
            raise streamed_error(needed_by)
        return self.rows.joined()

    def gather(self, values: Callable[[Block], Array]) -> Array:
        """Every row's values, joined along the last axis."""
        return np.concatenate(self.sum(lambda block: [values(block)]), axis=-1)

    def for_quantiles(self) -> Sample:
        """The rows to take quantiles from: all, or half a million of a stream."""
        return self.thinned(_QUANTILE_ROWS) if self.is_streamed else self

    def series(self, values: Callable[[Block], Floats], name: str, fill: float) -> pd.Series[float]:
        """Every row's value on the caller's index, with `fill` for rows that were left out."""
        if self.index is None:
            raise streamed_error(f"A Series of each row's {name}")
        filled = np.full(len(self.index), fill)
        filled[self.gather(lambda block: block.row)] = self.gather(values)
        return pd.Series(filled, self.index, name=name)

    @cached_property
    def _totals(self) -> Floats:
        """Each arm's number of rows, and its weight."""
        count = len(self.arms)

        def part(block: Block) -> Floats:
            arms = in_arm(block, count) if count else ones(len(block))[None]
            return np.array([(rows.sum(), np.dot(rows, block.w)) for rows in arms]).T

        found = self.rows.sum(part)
        return np.zeros((2, count or 1)) if found is None else found

    def counted(self, counts: Sequence[int]) -> Sample:
        """The same sample, spared the pass that counts the equally weighted rows of each arm."""
        vars(self).update(_totals=np.array([counts, counts], float))
        return self

    @property
    def _numbers(self) -> list[str]:
        return [name for name in self.covariates if name not in self.levels]

    def _centred(self, names: list[str]) -> Callable[[Block], Floats]:
        centres = [(name, np.float64(self.centres[name])) for name in names]

        def centred(block: Block) -> Floats:
            values = np.empty((len(names), len(block)))
            for row, (name, centre) in zip(values, centres, strict=True):
                np.subtract(block.columns[name], centre, out=row)
            return values

        return centred

    @cached_property
    def outcome_variance(self) -> float:
        """Roughly the outcome's variance."""
        centre = self.centres.get(self.outcome, 1.0)

        def part(block: Block) -> float:
            return float(np.dot(((block.y - centre) * (block.r > 0)) ** 2, block.w))

        return self.pilot.sum(part) / float(self.pilot._totals[1].sum())

    @property
    def counts(self) -> Ints:
        """The number of rows in each arm."""
        return self._totals[0].astype(int)  # type: ignore[no-any-return]

    @property
    def shares(self) -> Floats:
        """Each arm's share of the sampling weight."""
        return self._totals[1] / self._totals[1].sum()  # type: ignore[no-any-return]

    @cached_property
    def n(self) -> int:
        """The number of rows."""
        return int(self._totals[0].sum())

    def thinned(self, size: int) -> Sample:
        """About `size` rows, chosen by their position alone, and so not by the partitioning."""
        rate = size / self.n
        return self if rate >= 1 else self.where(lambda block: _lot(block) < rate)

    def held(self) -> Sample:
        """The same rows in memory, in evenly sized blocks."""
        return self.with_rows(Block.join(self.sum(lambda block: [block.afresh()])))

    @property
    def pilot(self) -> Sample:
        """The rows that knots, terms and starting values come from: at most about 100,000.

        Each arm gives an equal part, so a rare one is kept whole; the weights make up for it.
        """
        return self if self.n <= PILOT_ROWS and not self.is_streamed else self._pilot

    @cached_property
    def _pilot(self) -> Sample:
        if self.n <= PILOT_ROWS:
            return self.held()
        rates = np.minimum(1, 0.98 * PILOT_ROWS / len(self.counts) / np.maximum(self.counts, 1))

        def drawn(lot: Callable[[Block], Floats]) -> tuple[Sample, Ints]:
            """The rows drawn, and a histogram of all rows' lots."""

            def thin(block: Block) -> tuple[list[Block], Ints]:
                rate = rates.take(block.t) if len(rates) > 1 else np.full(len(block), rates[0])
                lots = lot(block)
                # Far more than are due are repeats, with which a stream would fill the memory.
                rows = np.flatnonzero(lots < rate)[: 2 * int(rate.sum()) + _FEW_REPEATS]
                kept, bins = block.take(rows), (lots * (_LOT_BINS - 1)).astype(np.intp)
                return [kept.changed(w=kept.w / rate[rows])], np.bincount(bins, None, _LOT_BINS)

            blocks, histogram = self.sum(thin)
            return self.with_rows(Block.join(blocks)), histogram

        # Rows are drawn by their values, so that their order does not matter. Rows that repeat
        # would be drawn all or none, so they are drawn by position where many repeat a little or
        # one repeats a lot, as a row of filled-in blanks does.
        pilot, histogram = drawn(lot := self._lot_by_value())
        expected = rates @ self.counts
        is_even = histogram.max() < 2 * histogram.mean() + _FEW_REPEATS
        if is_even and 0.9 * expected < pilot.n < 1.02 * expected:
            distinct = np.count_nonzero(np.diff(np.sort(pilot.gather(lot))) > 1e-9)
            if distinct > 0.9 * expected:
                return pilot
        return drawn(_lot)[0]

    def _lot_by_value(self) -> Callable[[Block], Floats]:
        """A number in [0, 1): the far digits of a row's standardised distance from the centre."""
        names = sorted(self.ranges, key=lambda name: name == self.outcome)
        scales = np.array([2**20 / self.ranges[name] ** 2 for name in names])
        centred, has_gaps = self._centred(names), self.has_gaps and self.outcome in names

        def lot(block: Block) -> Floats:
            values = centred(block)
            if has_gaps:
                values[-1] *= block.r > 0
            far: Floats = np.dot(scales, np.square(values, out=values))
            return far - np.floor(far)

        return lot

    @cached_property
    def informative(self) -> tuple[str, ...]:
        """The covariates, less columns that are constant or a multiple of another."""
        idle = self.pilot._collinear[0] and self._collinear[0]
        constant = {name for name, labels in self.levels.items() if len(labels) == 1}
        return tuple(name for name in self.covariates if name not in idle | constant)

    @property
    def twins(self) -> Mapping[str, tuple[str, float]]:
        """Number covariates that are almost a multiple of an earlier one: its name, and the slope.

        An end time is the twin of a start time. Sums of products round their difference away.
        """
        return self.pilot._collinear[1]

    @cached_property
    def _collinear(self) -> tuple[set[str], dict[str, tuple[str, float]]]:
        """The number covariates that add nothing, and those that are twins."""
        if not (names := self._numbers):
            return set(), {}
        centred = self._centred(names)
        sums, gram = self.sum(lambda b: ((values := centred(b)).sum(axis=1), own_products(values)))
        spread = gram - np.outer(sums, sums) / self.n
        own = np.diag(spread)
        varies = own > 1e-12 * np.diag(gram)
        alike = np.tril((spread**2 >= (1 - 1e-6) * np.outer(own, own)) & varies, -1)
        idle, twins = {name for name, does in zip(names, varies, strict=True) if not does}, {}
        for at in np.flatnonzero(alike.any(axis=1) & varies):
            other = alike[at].argmax()
            pair, slope = self._centred([names[at], names[other]]), spread[at, other] / own[other]
            gap = partial(_squared_gap, pair, slope, (sums[at] - slope * sums[other]) / self.n)
            # What rounding leaves depends on the size of the values, and not on their spread.
            size = abs(self.centres[names[at]]) + abs(slope * self.centres[names[other]])
            if self.sum(gap) < 1e-26 * (own[at] + self.n * size**2):
                idle.add(names[at])
            else:
                twins[names[at]] = names[other], float(slope)
        return idle, twins

    @cached_property
    def by_cluster(self) -> tuple[str, ...]:
        """Which of the treatment and the covariates take one value in each cluster."""
        if not self.is_clustered:
            return ()
        block = self.pilot.whole("Clusters")
        covariates = {name: block.columns[name] for name in self.informative}
        count, shared = block.shared_by_clusters({self.treatment: block.t} | covariates)
        return shared if 2 * count <= len(block) else ()  # smaller clusters are as good as rows

    def ranks(self, seed: int, needed_by: str) -> Ints:
        """A random rank for each row that follows the row's values, not its place in the data."""
        block = self.whole(needed_by)
        both = _standard(block.y) + np.pi * _standard(block.t)
        key = both.copy()
        for name in self.informative:
            # Nothing here follows a column's name or units, or the labels of its levels.
            values = block.columns[name]
            if name in self.levels:
                values = np.bincount(values, both + math.e)[values]
            values = _standard(values)
            slope = values @ both / len(both)
            key += (slope + np.where(slope < -1e-9, -1, 1)) * values
        if self.is_weighted or self.has_gaps:
            key += np.sqrt(2) * _standard(block.w) + np.sqrt(3) * _standard(block.r)
        if self.is_clustered:
            cluster = pd.factorize(block.cluster)[0]
            key += _standard(np.bincount(cluster, key + math.e)[cluster])
        ranks, order = np.empty(len(block), int), np.argsort(key)
        if not np.diff(key[order]).all():  # only ties need the stable sort, which is much slower
            order = np.argsort(key, kind="stable")
        ranks[order] = np.random.default_rng(seed).permutation(len(block))
        return ranks


def _standard(values: Array) -> Floats:
    centred: Floats = values - values.mean()
    return centred * (np.sqrt(len(values) / (centred @ centred)) if np.ptp(values) else 0.0)


def _lot(block: Block) -> Floats:
    """A number in [0, 1) for each position, spread evenly over any run or stride of them."""
    return (block.row.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)) * 2.0**-64


def _squared_gap(pair: Callable[[Block], Floats], slope: float, mean: float, block: Block) -> float:
    first, second = pair(block)
    return float(((first - slope * second - mean) ** 2).sum())
