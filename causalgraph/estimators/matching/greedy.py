"""Greedy matching without replacement: each focal row in turn takes the nearest free donor.

For several matches, every focal row takes a first before any takes a second. Of donors that tie,
the one of lowest rank is taken.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from causalgraph.data.block import Floats, Ints
from causalgraph.estimators.matching.distance import Pool, Space, score_space, sort_keys, spans
from causalgraph.estimators.matching.neighbours import Search

_SHORTLIST = 12
_NONE = -1


def greedy_pairs(
    space: Space, focal: Ints, pool: Pool, k: int, priority: Floats, ranks: Ints
) -> tuple[Ints, Ints]:
    """Pairs of rows, where the focal rows of lowest `priority` choose first."""
    focal = Pool.of(score_space(priority), focal).ranked(ranks).rows
    donors = _FreeDonors(pool.ranked(ranks), ranks)
    pairs: list[list[Ints]] = []
    choose = _along_line if space.is_line else _by_shortlists
    while len(pairs) < k and len(focal):
        taken = np.fromiter(choose(space.take(focal), donors), int, len(focal))
        focal, taken = focal[taken != _NONE], taken[taken != _NONE]
        pairs.append([focal, donors.pool.rows[taken]])
    row, donor = np.concatenate(pairs, axis=1)
    return row, donor


class _FreeDonors:
    """The donors still free: at each point, the pool's rows from `next` up to `end`."""

    def __init__(self, pool: Pool, ranks: Ints) -> None:
        ends = np.cumsum(pool.counts)
        self.pool, self.ranks, self._ends = pool, ranks[pool.rows], ends
        self.next: list[int] = (ends - pool.counts).tolist()
        self.end: list[int] = ends.tolist()

    def counts(self) -> Ints:
        counts: Ints = self._ends - np.fromiter(self.next, int, len(self.next))
        return counts

    def first_of(self, points: list[int]) -> int:
        return min(points, key=lambda point: self.ranks[self.next[point]])


def _along_line(focal: Space, donors: _FreeDonors) -> Iterator[int]:
    """On a line, each choice is the next free point to its left or right."""
    free = np.flatnonzero(donors.counts())
    points, own = donors.pool.space.take(free), focal.coordinates[:, 0]
    slots = sort_keys(points.group, points.coordinates[:, 0]).searchsorted(
        sort_keys(focal.group, own)
    )
    # Slots 0 and -1 are ends that are never taken. A slot that runs out leads on to its neighbour.
    line = [-np.inf, *points.coordinates[:, 0].tolist(), np.inf]
    names = [_NONE, *free.tolist()]
    lefts = list(range(len(line)))
    rights = lefts.copy()
    lows, highs = (
        each.tolist() for each in spans(points.group, focal.group, len(points), len(own))
    )
    tolerance, reach = focal.tolerance, min(focal.caliper + focal.tolerance, 1e300)
    following, ends, far = donors.next, donors.end, np.inf
    for at, left, low, high in zip(own.tolist(), slots.tolist(), lows, highs, strict=True):
        right = left + 1
        while (onward := lefts[left]) != left:
            lefts[left] = left = lefts[onward]
        while (onward := rights[right]) != right:
            rights[right] = right = rights[onward]
        below = at - line[left] if left > low else far
        above = line[right] - at if right <= high else far
        if below > reach and above > reach:
            yield _NONE
            continue
        slot = left if below < above else right
        if abs(below - above) <= tolerance:
            slot = left if donors.first_of([names[left], names[right]]) == names[left] else right
        point = names[slot]
        following[point] = after = following[point] + 1
        if after == ends[point]:
            lefts[slot], rights[slot] = slot - 1, slot + 1
        yield after - 1


def _by_shortlists(focal: Space, donors: _FreeDonors) -> Iterator[int]:
    """Search for a batch of rows at once, and again when one finds all its neighbours taken."""
    done, ahead, renewed_at = 0, 4 * _SHORTLIST, 0
    while done < len(focal):
        if done >= renewed_at:  # taken points slow a search down
            free = np.flatnonzero(counts := donors.counts())
            search = Search(donors.pool.space.take(free), counts[free])
            renewed_at = done + max(len(free) // 100, 500)
        batch = np.arange(done, min(done + ahead, len(focal)))
        query, local, distance = search.nearest(focal.take(batch), _SHORTLIST)
        has_more = np.bincount(query, search.counts[local], len(batch)) >= _SHORTLIST
        order = np.lexsort([distance, query])
        offers = list(zip(free[local[order]].tolist(), distance[order].tolist(), strict=True))
        ends = np.cumsum(np.bincount(query, minlength=len(batch))).tolist()
        taken = []
        for start, end, is_cut in zip([0, *ends], ends, has_more.tolist(), strict=False):
            left = [
                each for each in offers[start:end] if donors.next[each[0]] < donors.end[each[0]]
            ]
            if not left and is_cut:
                break
            done += 1
            if not left:
                yield _NONE
                continue
            point = donors.first_of([p for p, gap in left if gap <= left[0][1] + focal.tolerance])
            taken.append(point)
            donors.next[point] += 1
            yield donors.next[point] - 1
        np.subtract.at(search.counts, free.searchsorted(taken), 1)
        ahead = max(_SHORTLIST, int(1.5 * (done - batch[0])))
