"""Mechanisms fitted to data, with the default `Auto` model."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.random import Generator

from causalgraph.data.block import Array, Block, Floats, Ints, Mask, ones
from causalgraph.data.prepare import Reading, prepare
from causalgraph.data.sample import Sample
from causalgraph.diagnostics.chances import chances
from causalgraph.diagnostics.positivity import REFUSE_ABOVE, WARN_ABOVE, least_chance
from causalgraph.display.text import number
from causalgraph.errors import Caveat, DataError, NotIdentifiable, OverlapError, listing
from causalgraph.graph import Graph
from causalgraph.graph.formats import Declaration
from causalgraph.models import Auto
from causalgraph.models.fitted import Family, Fitted, Given, Response, classes
from causalgraph.models.glm import Glm
from causalgraph.models.precision import fit_precision
from causalgraph.structural.mechanisms import (
    GumbelMax,
    LocationScale,
    Mechanism,
    Parents,
    level_codes,
)

_LEAST_ROWS = 10
_MOST_MODELLED_LEVELS = 30
_FIXED = 1e-3  # a share of a node's variance that counts as none
_MOST_CLIPPED = 0.01  # the share of draws that additive noise may take past a bound
_LEAST_ROWS_PER_BIN = 20
_LEAST_PILE = 5
_TRIES = 50

Levels = dict[str, tuple[Any, ...]]


def latent_projection(graph: Graph) -> Graph:
    """The graph of the measured nodes, if no two of them share a hidden cause.

    A hidden cause of one node is part of that node's noise, and a hidden step between two nodes
    is part of the edge that joins them.
    """
    if not graph.latent and not graph.bidirected:
        return graph
    reached: dict[str, set[str]] = {}  # the first measured nodes on the paths from each node
    for node in reversed(graph.order()):
        below = [reached[child] for child in graph.children(node)]
        reached[node] = {node} if node in graph.measured else set().union(*below)
    causes = {f"the hidden node {node!r}": reached[node] for node in graph.latent}
    causes |= {
        f"{a} <-> {b}": reached[a] | reached[b]
        for a, b in graph.bidirected
        if reached[a] and reached[b]
    }
    for cause, effects in causes.items():
        if len(effects) > 1:
            raise NotIdentifiable(
                f"The mechanisms cannot be fitted: {listing(sorted(effects))} share {cause}, so "
                "their noise is linked in a way that data cannot tell from an effect. Measure the "
                "common cause; or write the mechanisms yourself; or, for one average effect, try "
                "cg.identify."
            )
    edges = {(a, c) for a, b in graph.edges if a in graph.measured for c in reached[b]}
    return Graph(Declaration(set(graph.measured), edges))


def read_nodes(data: object, nodes: Sequence[str], reading: Reading) -> Sample:
    """The checked columns of all nodes. One with two values, such as 0 and 1, is a category."""
    source = reading.open(data)
    frame = source.table(nodes).whole("Fitting a structural model")
    if (rows := len(frame.dropna()) if reading.missing == "drop" else len(frame)) < _LEAST_ROWS:
        raise DataError(f"A fit needs at least {_LEAST_ROWS} complete rows, and there are {rows}.")
    pairs = [
        name for name in nodes if frame[name].dtype.kind in "biuf" and frame[name].nunique() <= 2
    ]
    reading = replace(reading, categorical=(*reading.categorical, *pairs))
    return prepare(source.with_rows(frame), reading, None, None, nodes)


def learn(sample: Sample, node: str, parents: Sequence[str]) -> Mechanism:
    """The mechanism of one node."""
    sample = sample.with_covariates(parents)
    coding = {name: sample.levels[name] for name in parents if name in sample.levels}
    return (_category if node in sample.levels else _number)(sample, node, coding)


def _fit(sample: Sample, node: str, family: Family) -> Glm:
    response = Response(repr(node), family, lambda block: block.columns[node])
    (fit,) = Auto().fit(sample, [response])
    fit.require_spare_rows("Add rows, or give the node fewer parents.")
    return fit


def _number(sample: Sample, node: str, coding: Levels) -> Mechanism:
    values = sample.gather(lambda block: block.columns[node])
    span, support = (float(values.min()), float(values.max())), Support.of(values)
    if not sample.covariates:
        zero, one = Given(lambda block: np.zeros(len(block))), Given(lambda block: ones(len(block)))
        return _FittedNumber(coding, zero, one, np.sort(values), span, support, False)
    mean = _fit(sample, node, Family())
    # Residuals are smaller than the noise, by what the coefficients took up.
    restore = np.sqrt(mean.rows / (mean.rows - mean.rank))
    fitted = sample.gather(mean.predict)[0]
    left = (values - fitted) * restore
    is_deterministic = bool(left.var() <= _FIXED * values.var())
    precision: Fitted = Given(lambda block: ones(len(block)))
    if not is_deterministic:
        precision = fit_precision(sample, mean, repr(node), lambda block: block.columns[node])
    spread = np.maximum(sample.gather(precision.predict)[0], 1e-300) ** -0.5
    noise = np.sort(left / spread - np.mean(left / spread))
    under_low, under_high = (
        np.searchsorted(noise, np.sort((bound - fitted) / spread)).mean() / len(noise)
        for bound in (support.low, support.high)
    )
    is_near_bound = not is_deterministic and under_high - under_low < 1 - _MOST_CLIPPED
    table = QuantileTable.of(values, fitted, support) if is_near_bound else None
    return _FittedNumber(coding, mean, precision, noise, span, support, is_deterministic, table)


def _category(sample: Sample, node: str, coding: Levels) -> Mechanism:
    levels = sample.levels[node]
    shares = sample.sum(lambda b: np.bincount(b.columns[node], minlength=len(levels))) / sample.n
    if not sample.covariates or len(levels) == 1:
        score = Given(
            lambda block: np.broadcast_to(shares[1:, None], (len(shares) - 1, len(block)))
        )
        return _FittedCategory(coding, score, levels, 0 * shares)
    if len(levels) > _MOST_MODELLED_LEVELS:
        raise DataError(
            f"{node!r} has {len(levels):,} levels, and a category with parents may have "
            f"{_MOST_MODELLED_LEVELS}. Group its rare levels."
        )
    fit, least = _fit(sample, node, classes(len(levels))), least_chance(shares)
    lacking = sample.pilot.sum(lambda block: (chances(fit, block) < least[:, None]).sum(axis=1))
    return _FittedCategory(coding, fit, levels, lacking / sample.pilot.n)


def _blocks(parents: Parents, coding: Levels) -> Iterator[Block]:
    columns = {
        name: level_codes(name, values, coding[name]) if name in coding else values
        for name, values in parents.columns.items()
    }
    return Block.of(columns, parents.n).split()


@dataclass(frozen=True, eq=False)
class _FittedNumber(LocationScale):
    """A fitted mean and spread, with the data's own residuals as noise."""

    coding: Levels
    mean: Fitted
    precision: Fitted
    noise: Floats  # the data's own, sorted, so that their order does not matter
    span: tuple[float, float]
    support: Support
    is_deterministic: bool
    table: QuantileTable | None = None  # takes the place of additive noise near a bound

    def __post_init__(self) -> None:
        if self.table is not None:
            vars(self).update(assumption="a row keeps its rank among rows with the same mean")

    def draw(self, parents: Parents, rng: Generator) -> Array:
        if self.table is None:
            return self.support.project(super().draw(parents, rng), rng)
        rank = rng.integers(self.table.size, size=parents.n)
        return self.support.project(self.table.at(self.moments(parents)[0])(rank), rng)

    def counterfactual(
        self, values: Array, before: Parents, after: Parents, rng: Generator
    ) -> Array:
        support = self.support.including(values)
        if self.table is None:
            return support.project(super().counterfactual(values, before, after, rng), rng)
        old, new = self.moments(before)[0], self.moments(after)[0]
        return support.project(self.table.counterfactual(values, old, new, rng), rng)

    def moments(self, parents: Parents) -> tuple[Floats, Floats]:
        blocks = _blocks(parents, self.coding)
        mean, precision = np.hstack(
            [np.vstack([self.mean.predict(b), self.precision.predict(b)]) for b in blocks]
        )
        return mean, np.maximum(precision, 1e-300) ** -0.5

    def draw_noise(self, n: int, rng: Generator) -> Floats:
        return rng.choice(self.noise, n)

    def caveats(self, node: str, values: Array, is_confounded: bool) -> tuple[Caveat, ...]:
        if self.is_deterministic and is_confounded:
            raise _unsupported(f"{node!r} is all but decided by its parents")
        low, high = self.span
        beyond = np.maximum(low - values, values - high)
        seen = f"the values of {node!r} in the data, which run from {number(low)} to {number(high)}"
        if beyond.max() > high - low:
            raise OverlapError(
                f"{values[beyond.argmax()]:g} lies far outside {seen}, so a fitted model cannot "
                "say what it would do. Set a value within them."
            )
        if (beyond > 0).mean() <= WARN_ABOVE:
            return ()
        text = f"Overlap is thin: do goes outside {seen}, so the result is an extrapolation."
        return (Caveat(text, "positivity"),)


@dataclass(frozen=True, eq=False)
class _FittedCategory(GumbelMax):
    """A fitted logistic or multinomial regression."""

    coding: Levels
    score: Fitted
    levels: tuple[Any, ...]
    unsupported: Floats  # the share of the data that has almost no chance of each level

    def probabilities(self, parents: Parents) -> Floats:
        return np.hstack([chances(self.score, block) for block in _blocks(parents, self.coding)])

    def caveats(self, node: str, values: Array, is_confounded: bool) -> tuple[Caveat, ...]:
        shares = self.unsupported[level_codes(node, values, self.levels)]
        # With a value for each row, those rows that are given a rare level may well support it.
        if not is_confounded or (share := shares.min()) <= WARN_ABOVE:
            return ()
        found = (
            f"{share:.0%} of the data had almost no chance of {node} = {values[shares.argmin()]}"
        )
        if share > REFUSE_ABOVE:
            raise _unsupported(found)
        text = f"Overlap is thin: {found}, so the result leans on the models there."
        return (Caveat(text, "positivity"),)


def _unsupported(found: str) -> OverlapError:
    return OverlapError(
        f"The data cannot tell the effect of setting this node from that of its causes: {found}. "
        "Fit to data in which similar rows got different values, or write the mechanisms yourself."
    )


@dataclass(frozen=True)
class Support:
    """The bounds of a column, and whether it holds whole numbers only."""

    low: float
    high: float
    is_whole: bool

    @classmethod
    def of(cls, values: Floats) -> Support:
        """A bound is an extreme that many rows share; or else 0, 1 or 100 if no row passes it."""
        least, most = float(values.min()), float(values.max())
        pile = max(_LEAST_PILE, len(values) / 100)
        natural = (0, 1, 100) if least >= 0 else (0,)
        low = 0 if least >= 0 else -np.inf
        high = min((bound for bound in natural if most <= bound), default=np.inf)
        return cls(
            least if (values == least).sum() >= pile else low,
            most if (values == most).sum() >= pile else high,
            bool((values == values.round()).all()),
        )

    def including(self, values: Floats) -> Support:
        """The support, widened to hold rows that it was not found from."""
        is_whole = self.is_whole and bool((values == values.round()).all())
        return Support(min(self.low, values.min()), max(self.high, values.max()), is_whole)

    def project(self, values: Floats, rng: Generator) -> Floats:
        """The values within the support. Rounding is random, so that it keeps their mean."""
        if self.is_whole:
            values = np.floor(values + rng.random(len(values)))
        return values.clip(self.low, self.high)


@dataclass(frozen=True, eq=False)
class QuantileTable:
    """The quantiles of a column within bins of its fitted mean, with the bins in order of mean.

    Additive noise suits a number that is far from its bounds. Near them, as for counts, costs,
    shares and scores, the whole shape of the distribution changes with its mean. This is a
    distributional index model (Henzi, Kleger and Ziegel 2023), with the fitted mean as the index.
    """

    quantiles: Floats  # bins by ranks
    means: Floats
    support: Support

    @classmethod
    def of(cls, values: Floats, fitted: Floats, support: Support) -> QuantileTable:
        count = max(1, int(min(len(values) ** 0.5, len(values) / _LEAST_ROWS_PER_BIN)))
        # Rows with equal fitted means share a bin, so that their order does not matter.
        fitted = (fitted / values.std()).round(6)
        bins = np.searchsorted(np.quantile(fitted, np.arange(1, count) / count), fitted)
        order = np.lexsort([values, bins])
        groups = np.split(values[order], np.flatnonzero(np.diff(bins[order])) + 1)
        size = max(map(len, groups))
        ranks = (np.arange(size) + 0.5) / size
        rows = [group[(ranks * len(group)).astype(int)] for group in groups]
        rows += [np.full(size, end) for end in (support.low, support.high) if np.isfinite(end)]
        means, chosen = np.unique(np.mean(rows, axis=1), return_index=True)
        return cls(np.array(rows)[chosen], means, support)

    @property
    def size(self) -> int:
        """The number of ranks, each of which is equally likely."""
        return int(self.quantiles.shape[1])

    def at(self, mean: Floats) -> Callable[[Ints], Floats]:
        """Each row's quantile function, interpolated between the bins on each side of its mean."""
        mean = mean.clip(self.support.low, self.support.high)
        place = np.interp(mean, self.means, np.arange(len(self.means)))
        starts, share = [f(place).astype(int) * self.size for f in (np.floor, np.ceil)], place % 1
        # Past the last bin on a side with no bound, stretch that bin away from the other bound.
        reached = mean.clip(self.means[0], self.means[-1])
        past = np.flatnonzero(mean != reached)
        bound = self.support.low if np.isfinite(self.support.low) else self.support.high
        stretch = (mean[past] - bound) / (reached[past] - bound)

        def quantile(rank: Ints) -> Floats:
            below, above = (self.quantiles.take(start + rank) for start in starts)
            values: Floats = below + (above - below) * share
            values[past] = bound + (values[past] - bound) * stretch
            return values

        return quantile

    def counterfactual(self, values: Floats, old: Floats, new: Floats, rng: Generator) -> Floats:
        """The values had their means been `new`, with a rank drawn from those that give them."""
        is_whole, quantile, n = self.support.is_whole, self.at(old), len(values)
        reach = 1 - 1e-9 if is_whole else 0  # from which random rounding can give a value
        first = self._count(lambda rank: quantile(rank) < values - reach, n)
        last = self._count(lambda rank: quantile(rank) <= values + reach, n)
        rank, offset, rows = first.copy(), np.zeros(n), np.arange(n)
        for _ in range(_TRIES if is_whole else 1):
            rank[rows] = first[rows] + rng.random(len(rows)) * (last[rows] - first[rows])
            rank[rows], offset[rows] = rank[rows].clip(max=self.size - 1), rng.random(len(rows))
            rows = rows[np.floor(self.at(old[rows])(rank[rows]) + offset[rows]) != values[rows]]
        before, after = quantile(rank), self.at(new)(rank)
        if is_whole:
            before, after = np.floor(before + offset), np.floor(after + offset)
        return values + (after - before)

    def _count(self, holds: Callable[[Ints], Mask], n: int) -> Ints:
        """By bisection, for how many of each of `n` rows' lowest ranks a condition holds."""
        count = np.zeros(n, int)
        for step in 2 ** np.arange(self.size.bit_length())[::-1]:
            further = count + step
            count += step * ((further <= self.size) & holds(np.minimum(further, self.size) - 1))
        return count
