"""Distances between rows, and a nearest-neighbour search that keeps ties and obeys calipers.

A sorted line, a k-d tree or a brute-force scan proposes candidates, with a radius within which it
has missed none. They are then measured exactly, and a query that is still in doubt goes on to a
wider search.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from causalgraph.data.block import Array, Block, Floats, Ints, sums_by
from causalgraph.data.sample import Sample
from causalgraph.diagnostics.chances import log_odds
from causalgraph.display.progress import progress
from causalgraph.errors import MethodError
from causalgraph.models.basis import MOST_DENSE_LEVELS, Basis, features_of, whitener
from causalgraph.parallel import cached_property, in_parallel

_MOST_NUMBERS = 250_000_000  # in any one array: 2 GB
_MOST_LINKS = _MOST_NUMBERS // 5
_SAME_POINT = 1e-13
_LEVEL_ROWS = 500  # a smaller level would seldom hold a row's nearest neighbour
# The two values of a column, or of a level's indicator, lie at least two standard deviations apart.
_BETWEEN_LEVELS = 1.99
# A tree pays where a scan would measure more than this many points for each neighbour, times
# the growth for each dimension.
_TREE_COST, _TREE_GROWTH = 200, 1.7
_BATCH = 2**15  # candidates that are measured at once
_SCANNED = 2**25  # distances that one thread scans at a time
_CACHED = 2**19  # distances that stay in the processor's cache
_FAR = 1e30


@dataclass(frozen=True, eq=False)
class Space:
    """Rows as points with a Euclidean distance, and the rules on which of them may be matched.

    A `level` gathers the points that agree in discrete columns, among which a search looks first.
    The indicators of a category with many levels would take a dimension each, so a `penalty` on
    the distance between different levels stands in for them.
    """

    coordinates: Floats  # [point, axis]
    tolerance: float  # distances closer than this differ only by rounding
    level: Ints | None = None
    penalty: Floats | None = None  # by level: what each end adds to the squared distance
    group: Ints | None = None  # of the exact columns: a match stays within it
    calipers: tuple[tuple[Floats, float], ...] = ()  # a column and its caliper, the tightest first
    caliper: float = np.inf  # on the distance itself

    def __len__(self) -> int:
        return len(self.coordinates)

    @property
    def is_line(self) -> bool:
        """Whether the points of an exact group differ in one coordinate alone."""
        return self.coordinates.shape[1] == 1 and self.level is None and not self.calipers

    @property
    def is_point(self) -> bool:
        """Whether nothing tells any two points apart."""
        parts = [self.coordinates, self.cell, *(values for values, _ in self.calipers)]
        return all(part is None or np.ptp(part) <= self.tolerance for part in parts)

    @cached_property
    def cell(self) -> Ints | None:
        """The group and the level as one number."""
        if self.level is None or self.group is None:
            return self.group if self.level is None else self.level
        return self.group * 2**24 + self.level

    @property
    def crossing(self) -> Floats | float:
        """The least distance from each point to another level."""
        if self.penalty is not None:
            return np.sqrt(self.penalty[self.level] + self.penalty.min())  # type: ignore[no-any-return]
        return np.inf if self.level is None else _BETWEEN_LEVELS

    def take(self, points: Ints) -> Space:
        """Some of the points."""
        return replace(
            self,
            coordinates=self.coordinates.take(points, axis=0),
            level=None if self.level is None else self.level[points],
            group=None if self.group is None else self.group[points],
            calipers=tuple((values[points], width) for values, width in self.calipers),
        )

    def distances(self, own: Ints, other: Space, theirs: Ints) -> Floats:
        """From each of `own` to each of `theirs`, pair by pair; infinite if ruled out."""
        gaps = self.coordinates.take(own, axis=0) - other.coordinates.take(theirs, axis=0)
        distances: Floats = np.sqrt(_squared_lengths(gaps) + self.added_squares(own, other, theirs))
        distances[distances > self.caliper + self.tolerance] = np.inf
        return distances

    def added_squares(self, own: Ints, other: Space, theirs: Ints) -> Floats | float:
        """What level penalties, exact groups and column calipers add to the squared distances."""
        extra: Floats | float = 0.0
        if self.level is not None and other.level is not None and self.penalty is not None:
            here, there = self.level[own], other.level[theirs]
            extra = (self.penalty[here] + self.penalty[there]) * (here != there)
        if self.group is not None and other.group is not None:
            extra = np.where(self.group[own] == other.group[theirs], extra, np.inf)
        for (values, width), (others, _) in zip(self.calipers, other.calipers, strict=True):
            extra = np.where(np.abs(values[own] - others[theirs]) <= width, extra, np.inf)
        return extra

    def restricted(
        self, block: Block, exact: Sequence[str], widths: Mapping[str, float], caliper: float
    ) -> Space:
        """The space with the rules on who may be matched."""
        exact = [*exact, *(name for name, width in widths.items() if not width)]
        # The slack allows a gap that equals the width, whatever the rounding.
        calipers = [
            (values, width * (1 + 1e-12) + 1e-15 * np.abs(values).max())
            for values, width in ((block.columns[name], width) for name, width in widths.items())
            if 0 < width < np.inf
        ]
        return replace(
            self,
            # A column's caliper narrows a search more surely than levels do.
            level=None if calipers and self.penalty is None else self.level,
            group=block.cells(exact) if exact else None,
            calipers=tuple(sorted(calipers, key=lambda each: -each[0].std() / each[1])),
            caliper=caliper,
        )


def score_space(scores: Floats) -> Space:
    """Rows along their propensity scores."""
    return Space(scores[:, None], 10 * _SAME_POINT)


def logit_space(scores: Floats) -> Space:
    """Rows along the log odds of their scores, in standard deviations of the log odds."""
    odds = log_odds(scores)
    spread = float(odds.std(ddof=1))
    return Space(odds[:, None] / (spread if spread > 1e-9 else 1), 1e-10)


def covariate_space(sample: Sample, block: Block, *, whiten: bool) -> Space:
    """Rows by their covariates, for the Mahalanobis distance or else the scaled one."""
    sizes = {name: len(sample.levels.get(name, "1")) for name in sample.informative}
    widest = max(sizes, key=lambda name: sizes[name], default=None)
    wide = widest if widest is not None and sizes[widest] > MOST_DENSE_LEVELS else None
    features = [f for name in sizes if name != wide for f in features_of((name,), sample)]
    if len(block) * len(features) > _MOST_NUMBERS:
        raise MethodError(
            f"Distances between {len(block):,} rows on {len(features):,} columns and levels would "
            "not fit in memory. Use Matching(distance='propensity'), or DoublyRobust."
        )
    basis = Basis(tuple((name,) for name in sizes), tuple(features), sample.centres)
    design = (basis.untangled(sample) if whiten else basis).design(block.afresh())
    values, weight = design.dense, block.w / block.w.sum()
    values[1:] -= (values[1:] @ weight)[:, None]
    unbiased = len(block) / (len(block) - 1)
    if wide is None:
        level, penalty = _discrete_levels(sample, block), None
    else:
        level = block.columns[wide].astype(np.intp)
        share = np.maximum(np.bincount(level, weight), 1e-30)
        penalty = 1 / (unbiased * share * (1 if whiten else np.maximum(1 - share, 1e-30)))
        if whiten:  # what the level does not predict is uncorrelated with its indicators
            before = values[1:] ** 2 @ weight
            values[1:] -= (sums_by(level, values[1:] * weight, 0) / share)[:, level]
            values[1:][values[1:] ** 2 @ weight < 1e-12 * before] = 0
    gram = design.gram(block.w) * (unbiased / block.w.sum())
    axes = (whitener(gram) if whiten else _scaler(gram))[1:, 1:]
    axes = axes[:, axes.any(axis=0)] if axes.any() else np.zeros((len(axes), 1))
    # A column far from 0, such as a timestamp, was rounded more coarsely than its spread shows.
    origin = [
        0 if name in sample.levels else abs(sample.centres[name]) for ((name, _),) in features
    ]
    tolerance = 1e-10 + 1e-15 * float((origin @ np.abs(axes)).max())
    return Space(values[1:].T @ axes, tolerance, level, penalty)


def _discrete_levels(sample: Sample, block: Block) -> Ints | None:
    """The combinations of some categories and two-valued columns, if they rule out most pairs."""
    level, share = np.zeros(len(block), int), 1.0  # the share of all pairs that lie within a level
    for name in sample.informative:
        codes, size = block.columns[name], len(sample.levels.get(name, "01"))
        if name not in sample.levels:
            if len(set(codes[:20].tolist())) > 2:  # which spares most columns a full pass
                continue
            is_low, is_high = codes == codes.min(), codes == codes.max()
            if not (is_low | is_high).all():
                continue
            codes = is_high
        counts = np.bincount(finer := level * size + codes)
        if (pairs := int(counts @ counts)) > _LEVEL_ROWS * len(block):
            level, share = (np.cumsum(counts > 0) - 1)[finer], pairs / len(block) ** 2
    return level if share < 1 / 3 else None


def _scaler(gram: Floats) -> Floats:
    """Divides by the standard deviations. Columns that say the same count as one between them."""
    spread = gram - np.outer(gram[0], gram[0]) / gram[0, 0]
    variance = np.diag(spread)
    varies = variance > 1e-13 * np.diag(gram)
    twins = (spread**2 >= (1 - 1e-10) * np.outer(variance, variance)) @ varies.astype(float)
    return np.diag(varies / np.sqrt(np.where(varies, variance * twins, 1)))


def _squared_lengths(vectors: Floats) -> Floats:
    return np.einsum("...i,...i->...", vectors, vectors)  # type: ignore[no-any-return]


@dataclass(frozen=True, eq=False)
class Pool:
    """Some rows, with those that coincide gathered into one point, so that ties cost nothing."""

    space: Space  # of the points: in order of cell, then along the line or the first caliper column
    rows: Ints  # in order of their points
    point: Ints  # of each of `rows`
    counts: Ints  # each point's rows

    @staticmethod
    def of(space: Space, rows: Ints) -> Pool:
        """The pool of these rows of a space."""
        # Any slanted direction brings equal points side by side.
        slant = np.sqrt(np.arange(space.coordinates.shape[1]) + np.pi)
        rows = rows[np.argsort(space.coordinates.take(rows, axis=0).dot(slant))]
        keys: list[Array] = [values for values, _ in reversed(space.calipers)]
        keys += (
            [] if space.cell is None else [space.cell.astype(np.min_scalar_type(space.cell.max()))]
        )
        if keys:
            rows = rows[np.lexsort([key[rows] for key in keys])]
        own, is_new = space.take(rows), np.ones(len(rows), bool)
        is_new[1:] = _squared_lengths(np.diff(own.coordinates, axis=0)) > _SAME_POINT**2
        for key in keys:
            is_new[1:] |= np.diff(key[rows]) != 0
        if is_new.all():
            return Pool.apart(own, rows)
        starts = np.flatnonzero(is_new)
        return Pool(
            own.take(starts), rows, np.cumsum(is_new) - 1, np.diff(starts, append=len(rows))
        )

    @staticmethod
    def apart(points: Space, rows: Ints) -> Pool:
        """The pool in which each row has its own point."""
        return Pool(points, rows, np.arange(len(rows)), np.ones(len(rows), int))

    @property
    def starts(self) -> Ints:
        """Where each point's rows begin."""
        return np.cumsum(self.counts) - self.counts

    def total(self, values: Floats) -> Floats:
        """For each point, the sum over its rows of values that are given for the whole sample."""
        return np.bincount(self.point, values[self.rows], len(self.counts))  # type: ignore[return-value]


class Links(NamedTuple):
    """Pairs of a query and a point."""

    query: Ints
    point: Ints
    distance: Floats


class _Window(NamedTuple):
    """For each query, the run of points to search, and the least distance to any other."""

    low: Ints
    high: Ints
    beyond: Floats


# For some queries, a count and their runs: at least so many candidates [candidate, query], with -1
# for none, and the radius within which no point of the run was missed.
_Proposer = Callable[[Space, int, Ints, Ints], tuple[Ints, Floats]]


class Search:
    """Finds neighbours among a pool's points, where each counts for so many rows.

    A caller may lower `counts` between searches; a point at 0 is never found.
    """

    def __init__(self, points: Space, counts: Ints) -> None:
        self.points, self.counts = points, counts

    def nearest(self, queries: Space, k: int) -> Links:
        """For each query, the points that hold its `k` nearest rows and all that tie with those."""
        require_room(len(queries) * min(k, len(self.points)))
        found, size = [Links(np.empty(0, int), np.empty(0, int), np.empty(0))], 0
        is_open = np.ones(len(queries), bool)
        for window, ways in self._windows(queries):
            widths = window.high - window.low
            is_due = is_open & (widths > 0)
            for way, cost in ways:
                count = min(k, len(self.points))
                while len(chosen := np.flatnonzero(is_due & (widths >= cost * (count + 1)))):
                    for links, settled, spent in self._round(
                        queries, k, window, way, count, chosen
                    ):
                        is_open[settled] = is_due[settled] = is_due[spent] = False
                        found.append(links)
                        require_room(size := size + len(links.query))
                    count = min(4 * count, len(self.points))
        return Links(*map(np.concatenate, zip(*found, strict=True)))

    def _windows(self, queries: Space) -> Iterator[tuple[_Window, list[tuple[_Proposer, float]]]]:
        """Where to look in turn, and by which ways, each with the least run that it pays for.

        First comes each query's cell, within its first column caliper; then its whole exact group.
        """
        points, count = self.points, len(queries)
        low, high = spans(points.cell, queries.cell, len(points), count)
        if points.calipers:
            values, width = queries.calipers[0]
            low = self._keys.searchsorted(sort_keys(queries.cell, values - width), "left")
            high = self._keys.searchsorted(sort_keys(queries.cell, values + width), "right")
        cost = _TREE_COST * _TREE_GROWTH ** min(points.coordinates.shape[1], 99)
        yield (
            _Window(low, high, np.broadcast_to(queries.crossing, count)),
            [(self._along_line, 0)] if points.is_line else [(self._in_tree, cost), (self._scan, 0)],
        )
        if points.level is not None:
            low, high = spans(points.group, queries.group, len(points), count)
            yield _Window(low, high, np.full(count, np.inf)), [(self._scan, 0)]

    def _round(
        self, queries: Space, k: int, window: _Window, way: _Proposer, count: int, chosen: Ints
    ) -> Iterable[tuple[Links, Ints, Ints]]:
        """By batch: the links of the queries now settled, those, and the ones to seek elsewhere."""

        def search(batch: Ints) -> tuple[Links, Ints, Ints]:
            own, beyond = queries.take(batch), window.beyond[batch]
            near, radius = way(own, count, window.low[batch], window.high[batch])
            distance, reach = self._measure(own, near, k)
            sure = np.minimum(radius, beyond)
            is_settled = (reach < sure) | (sure == np.inf)
            kept = np.flatnonzero((distance <= reach) & (distance < np.inf) & is_settled)
            links = Links(batch[kept % len(batch)], near.take(kept), distance.take(kept))
            return links, batch[is_settled], batch[radius >= beyond]

        step = max(_BATCH // count, 1)
        if way == self._scan:
            chosen = chosen[np.argsort(window.low[chosen], kind="stable")]
            step = min(step, 64 + _SCANNED // (window.high - window.low)[chosen].max())
        batches = [chosen[at : at + step] for at in range(0, len(chosen), step)]
        return progress(in_parallel(search, batches), "Matching", len(batches))

    def _measure(self, queries: Space, near: Ints, k: int) -> tuple[Floats, Floats]:
        """The exact distances to the candidates, and for each query the farthest of a match."""
        each, rows = np.arange(len(queries)), self.counts[near] * (near >= 0)
        enough = distance = queries.distances(each, self.points, near)
        distance[rows == 0] = np.inf
        if k > 1:  # only those that, with the nearer ones, hold k rows
            order = np.argsort(distance, axis=0), each
            enough = np.where(rows[order].cumsum(axis=0) >= k, distance[order], np.inf)
        return distance, enough.min(axis=0, initial=queries.caliper) + queries.tolerance

    def _along_line(self, queries: Space, count: int, low: Ints, high: Ints) -> tuple[Ints, Floats]:
        line, own = self.points.coordinates[:, 0], queries.coordinates[:, 0]
        place = self._keys.searchsorted(sort_keys(queries.cell, own))
        near = place + np.arange(-count - 1, count + 1)[:, None]
        near[(near < low) | (near >= high)] = -1
        ends = near[[0, -1]]
        return near[1:-1], np.where(ends < 0, np.inf, np.abs(line[ends] - own)).min(axis=0)

    def _in_tree(self, queries: Space, count: int, low: Ints, high: Ints) -> tuple[Ints, Floats]:
        distances, near = self._tree.query(_cells_apart(queries), count + 1)
        return near.T[:-1], distances[:, -1] - queries.tolerance

    def _scan(self, queries: Space, count: int, low: Ints, high: Ints) -> tuple[Ints, Floats]:
        terms, lengths = self._terms, _squared_lengths(queries.coordinates)
        factors = np.ones((len(queries), len(terms)), terms.dtype)
        factors[:, :-1] = queries.coordinates
        terms[-1, self.counts == 0] = _FAR
        near = np.empty((count + 1, len(queries)), int)
        squares = np.full(near.shape, np.inf)  # less each query's own squared length
        for own, theirs in _chunks(low, high):
            table = factors[own] @ terms[:, theirs]
            if self._has_rules(queries, own, theirs):
                table += queries.added_squares(np.r_[own][:, None], self.points, np.r_[theirs])
            places, values = _least(table, count + 1)
            near[: len(places), own], squares[: len(places), own] = theirs.start + places, values
        is_absent = squares > _FAR / 2
        near[is_absent], squares[is_absent] = -1, np.inf
        rounding = 2 * float(np.finfo(terms.dtype).eps) * (len(terms) + 3)
        least = (squares[-1] + lengths) * (1 - 2 * rounding) - 5 * rounding * lengths
        return near[:-1], np.sqrt(np.maximum(least, 0))

    def _has_rules(self, queries: Space, own: slice, theirs: slice) -> bool:
        """Whether `added_squares` may be above 0 for any of these pairs."""
        here, there = (s.group if s.penalty is None else s.cell for s in (queries, self.points))
        if here is None or there is None or queries.calipers:
            return bool(queries.calipers)
        return bool(np.ptp(np.append(here[own], there[[theirs.start, theirs.stop - 1]])))

    @cached_property
    def _keys(self) -> Floats:
        points = self.points
        values = points.calipers[0][0] if points.calipers else points.coordinates[:, 0]
        return sort_keys(points.cell, values)

    @cached_property
    def _tree(self) -> Any:
        from scipy.spatial import KDTree

        return KDTree(_cells_apart(self.points), 16, compact_nodes=False, balanced_tree=False)

    @cached_property
    def _terms(self) -> Array:
        """Their product with a query and a 1 is the squared distance, less the query's length.

        Single precision makes the shortlist, unless the axes are so few that points crowd together.
        """
        count, axes = self.points.coordinates.shape
        terms = np.empty((axes + 1, count), np.float32 if axes > 2 else float)
        terms[:-1], terms[-1] = self.points.coordinates.T, _squared_lengths(self.points.coordinates)
        terms[:-1] *= -2
        return terms


def require_room(links: float) -> None:
    """Raise if so many matches would not fit in memory."""
    if links > _MOST_LINKS:
        raise MethodError(
            f"Matching would form {links:,.0f} pairs or more, and the limit is {_MOST_LINKS:,}. "
            "Lower k, or use Stratification or DoublyRobust, which form none."
        )


def sort_keys(cell: Ints | None, values: Floats) -> Array:
    """Keys that sort by cell and then by value, as complex numbers do."""
    return values if cell is None else cell + 1j * values


def spans(cells: Ints | None, wanted: Ints | None, size: int, count: int) -> tuple[Ints, Ints]:
    """Where each of `count` wanted cells starts and ends among `size` sorted ones."""
    if cells is None or wanted is None:
        return np.zeros(count, int), np.full(count, size)
    return cells.searchsorted(wanted, "left"), cells.searchsorted(wanted, "right")


def _least(table: Array, count: int) -> tuple[Ints, Array]:
    """The places and values of up to `count` least entries of each row, the largest last."""
    count, rows = min(count, table.shape[1]), np.arange(len(table))
    if count > 32:  # a partition takes as long as some thirty passes
        places = np.argpartition(table, count - 1)[:, :count].T
        return places, table[rows, places]
    places, values = np.empty((count, len(table)), int), np.empty((count, len(table)))
    for turn in range(count):
        places[turn] = least = table.argmin(axis=1)
        values[turn], table[rows, least] = table[rows, least], np.inf
    return places, values


def _cells_apart(space: Space) -> Floats:
    """The coordinates, with one more that puts each cell far beyond any distance within one."""
    if space.cell is None:
        return space.coordinates
    return np.column_stack([space.coordinates, space.cell * 1e9])


def _chunks(low: Ints, high: Ints) -> Iterator[tuple[slice, slice]]:
    """Runs of queries whose windows together are small, or hardly wider than the first's."""
    ends, start = np.maximum.accumulate(high), 0
    while start < len(low):
        width = int(ends[start] - low[start])
        most = min(max(_CACHED // width, 16), 1024)
        limit = ends[start] + max(width // 4, 64)
        stop = start + int(ends[start : start + most].searchsorted(limit, "right"))
        yield slice(start, stop), slice(low[start], ends[stop - 1])
        start = stop
