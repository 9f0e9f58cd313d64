"""Nearest-neighbour search that keeps ties and obeys calipers.

A sorted line, a k-d tree or a brute-force scan proposes candidates, with a radius within which it
has missed none. They are then measured exactly, and a query that is still in doubt goes on to a
wider search.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from causalgraph.data.block import Array, Floats, Ints, Mask
from causalgraph.display.progress import progress
from causalgraph.errors import MethodError
from causalgraph.estimators.matching.distance import MOST_NUMBERS, Space, sort_keys, spans
from causalgraph.parallel import cached_property

if TYPE_CHECKING:
    from scipy.spatial import KDTree

MOST_LINKS = MOST_NUMBERS // 5
# A tree pays where a scan would measure more than this many points for each neighbour, times
# the growth for each dimension.
_TREE_COST, _TREE_GROWTH = 200, 1.7
_BATCH = 2**15  # pairs that are measured at once; their queries' numbers must fit in 16 bits
_CACHED = 2**19  # distances that stay in the processor's cache
_FAR = 1e30


class Links(NamedTuple):
    """Pairs of a query and a point."""

    query: Ints
    point: Ints
    distance: Floats


class Candidates(NamedTuple):
    """Candidate pairs for some queries."""

    queries: Ints
    query: Ints  # of each pair, as a position in `queries`
    point: Ints
    radius: Floats  # by query: no point nearer than this was missed


def require_room(links: float) -> None:
    """Raise if so many matches would not fit in memory."""
    if links > MOST_LINKS:
        raise MethodError(
            f"Matching would form {links:,.0f} pairs or more, and the limit is {MOST_LINKS:,}. "
            "Lower k, or use Stratification or DoublyRobust, which form none."
        )


class Search:
    """Finds neighbours among a pool's points, where each counts for so many rows.

    A caller may lower `counts` between searches; a point at 0 is never found.
    """

    def __init__(self, points: Space, counts: Ints) -> None:
        self.points, self.counts = points, counts

    def nearest(self, queries: Space, k: int) -> Links:
        """For each query, the points that hold its `k` nearest rows and all that tie with those."""
        require_room(len(queries) * min(k, len(self.points)))
        found = [Links(np.empty(0, int), np.empty(0, int), np.empty(0))]
        is_open = np.full(len(queries), len(self.points) > 0)
        size = 0
        for candidates in self._candidates(queries, k, is_open) if is_open.any() else ():
            links, is_settled = self._closest(queries, candidates, k)
            is_open[candidates.queries[is_settled]] = False
            found.append(links)
            require_room(size := size + len(links.query))
        return Links(*map(np.concatenate, zip(*found, strict=True)))

    def _candidates(self, queries: Space, k: int, is_open: Mask) -> Iterator[Candidates]:
        """Ever wider searches, each for the queries that `is_open` marks by then."""
        points = self.points
        low, high = self._window(queries)
        crossing = np.broadcast_to(np.inf, len(queries))  # the least distance to another level
        if queries.penalty is not None:
            crossing = np.sqrt(queries.penalty[queries.level] + queries.penalty.min())
        axes = min(points.coordinates.shape[1], 99)
        cost = 0 if points.is_line else _TREE_COST * _TREE_GROWTH**axes
        count = k + 1
        while len(chosen := np.flatnonzero(is_open & (high - low >= cost * count))):
            step = max(1, _BATCH // (2 * count))
            for batch in np.split(chosen, range(step, len(chosen), step)):
                if points.is_line:
                    near, radius = self._along_line(queries, batch, count, low, high)
                else:
                    near, radius = self._in_tree(queries, batch, count)
                query = np.arange(len(batch)).repeat(near.shape[1])
                yield Candidates(batch, query, near.ravel(), np.minimum(radius, crossing[batch]))
            count *= 4
        yield from self._scan(queries, is_open, k, low, high, crossing)
        if queries.penalty is not None:
            low, high = spans(points.group, queries.group, len(points), len(queries))
            everywhere = np.full(len(queries), np.inf)
            yield from self._scan(queries, is_open, k, low, high, everywhere)

    def _closest(self, queries: Space, candidates: Candidates, k: int) -> tuple[Links, Mask]:
        batch, query, point, radius = candidates
        distance, rows = queries.distances(batch[query], self.points, point), self.counts[point]
        distance[rows == 0] = np.inf
        reach = np.full(len(batch), queries.caliper)
        enough = slice(None) if k == 1 else _from_kth(query, distance, rows, k)
        np.minimum.at(reach, query[enough], distance[enough])
        reach += queries.tolerance
        is_settled = (reach < radius) | (radius == np.inf)
        reach = np.where(is_settled, np.minimum(reach, np.finfo(float).max), -1)
        kept = np.flatnonzero(distance <= reach[query])
        return Links(batch[query[kept]], point[kept], distance[kept]), is_settled

    def _window(self, queries: Space) -> tuple[Ints, Ints]:
        """For each query, the run of points in its cell and within its first column caliper."""
        points = self.points
        if not points.calipers:
            return spans(points.cell, queries.cell, len(points), len(queries))
        values, width = queries.calipers[0]
        return (
            self._keys.searchsorted(sort_keys(queries.cell, values - width), "left"),
            self._keys.searchsorted(sort_keys(queries.cell, values + width), "right"),
        )

    def _along_line(
        self, queries: Space, batch: Ints, count: int, low: Ints, high: Ints
    ) -> tuple[Ints, Floats]:
        line, own = self.points.coordinates[:, 0], queries.coordinates[batch, 0]
        cell = None if queries.cell is None else queries.cell[batch]
        side = min(count - 1, len(line))
        width = min(2 * side, len(line))
        first = np.clip(self._keys.searchsorted(sort_keys(cell, own)) - side, 0, len(line) - width)
        left = np.where(first > low[batch], own - line[first - 1], np.inf)
        beyond = first + width
        right = np.where(beyond < high[batch], line.take(beyond, mode="clip") - own, np.inf)
        return first[:, None] + np.arange(width), np.minimum(left, right)

    def _in_tree(self, queries: Space, batch: Ints, count: int) -> tuple[Ints, Floats]:
        distances, near = self._tree.query(_cells_apart(queries.take(batch)), count)
        return near, distances[:, -1] - queries.tolerance  # type: ignore[return-value, index]

    @cached_property
    def _keys(self) -> Floats:
        points = self.points
        return sort_keys(
            points.cell, points.calipers[0][0] if points.calipers else points.coordinates[:, 0]
        )

    @cached_property
    def _tree(self) -> KDTree:
        from scipy.spatial import KDTree

        return KDTree(_cells_apart(self.points), 16, compact_nodes=False, balanced_tree=False)

    def _scan(
        self, queries: Space, is_open: Mask, k: int, low: Ints, high: Ints, radius: Floats
    ) -> Iterator[Candidates]:
        """Propose the `k` nearest, for each open query, of the points from `low` to `high`."""
        chosen = np.flatnonzero(is_open & (high > low))
        if not len(chosen):
            return
        chosen = chosen[np.argsort(low[chosen], kind="stable")]
        self._terms[-1, self.counts == 0] = _FAR
        chunks = list(_chunks(low[chosen], high[chosen]))
        pairs, first, size = [], 0, 0
        for start, stop in progress(chunks, "Matching"):
            own = chosen[start:stop]
            query, point = self._scan_chunk(queries, own, k, low[own[0]], high[own].max())
            pairs.append([query + (start - first), point])
            size += len(query) + len(own)
            if size > _BATCH or stop == len(chosen):
                batch = chosen[first:stop]
                yield Candidates(batch, *np.concatenate(pairs, axis=1), radius[batch])  # type: ignore[call-arg]
                pairs, first, size = [], stop, 0

    def _scan_chunk(
        self, queries: Space, own: Ints, k: int, low: int, high: int
    ) -> tuple[Ints, Ints]:
        # The k-th least of some bins' minima bounds the k-th least distance, so only bins with a
        # minimum below it need a second look. The margin covers the rounding of single precision.
        size = high - low
        bins = min(size, max(4 * k, 16 * int(size**0.5 / 6 + 1)))
        coordinates = queries.coordinates[own]
        lengths = np.einsum("ij,ij->i", coordinates, coordinates)
        factors = np.ones((len(own), len(self._terms)), np.float32)
        factors[:, :-1] = coordinates
        table = np.empty((len(own), -(-size // bins) * bins), np.float32)
        squares, table[:, size:] = table[:, :size], np.inf  # less each query's own length
        np.matmul(factors, self._terms[:, low:high], out=squares)
        if self._has_rules(queries, own, low, high):
            squares += queries.added_squares(own[:, None], self.points, np.arange(low, high))
        binned = table.reshape(len(own), -1, bins)
        least = binned.min(axis=1)
        bound = np.partition(least, k - 1)[:, k - 1] if k <= bins else _FAR
        bound = np.minimum(bound + lengths, min(queries.caliper, _FAR**0.4) ** 2)
        margin = 2e-7 * (len(self._terms) + 3) * (5 * lengths + 2 * np.abs(bound))
        limit = (np.sqrt(np.abs(bound) + margin) + queries.tolerance) ** 2 - lengths
        query, bin_ = np.divmod(np.flatnonzero(least <= limit[:, None]), bins)
        hit, turn = np.nonzero(binned[query, :, bin_] <= limit[query, None])
        return query[hit], low + turn * bins + bin_[hit]

    def _has_rules(self, queries: Space, own: Ints, low: int, high: int) -> bool:
        if queries.cell is None or self.points.cell is None or queries.calipers:
            return bool(queries.calipers)
        return bool(np.ptp([*self.points.cell[[low, high - 1]], *queries.cell[own]]))

    @cached_property
    def _terms(self) -> Array:
        """Their product with a query and a 1 is the squared distance, less the query's length."""
        coordinates = self.points.coordinates
        terms = np.empty((coordinates.shape[1] + 1, len(coordinates)), np.float32)
        terms[:-1], terms[-1] = -2 * coordinates.T, np.einsum("ij,ij->i", coordinates, coordinates)
        return terms


def _from_kth(query: Ints, distance: Floats, rows: Ints, k: int) -> Ints:
    """The pairs that, with the nearer ones of their query, hold at least `k` rows."""
    order = np.argsort(distance)
    order = order[np.argsort(query[order].astype(np.uint16), kind="stable")]
    totals = np.bincount(query, rows)
    before = np.cumsum(totals) - totals
    return order[np.cumsum(rows[order]) - before[query[order]] >= k]


def _cells_apart(space: Space) -> Floats:
    """The coordinates, with one more that puts each cell far beyond any distance within one."""
    if space.cell is None:
        return space.coordinates
    return np.column_stack([space.coordinates, space.cell * 1e9])


def _chunks(low: Ints, high: Ints) -> Iterator[tuple[int, int]]:
    """Runs of queries whose windows together are small, or hardly wider than the first's."""
    ends, start = np.maximum.accumulate(high), 0
    while start < len(low):
        width = int(ends[start] - low[start])
        most = min(max(_CACHED // width, 16), 1024)
        limit = ends[start] + max(width // 4, 64)
        stop = start + int(ends[start : start + most].searchsorted(limit, "right"))
        yield start, stop
        start = stop
