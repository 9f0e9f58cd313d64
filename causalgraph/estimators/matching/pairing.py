"""Matching without replacement, greedy or optimal, and optimal full matching.

In greedy matching each focal row in turn takes the nearest free donor, and all take a first before
any takes a second. The optimal kinds find the least sum of distances (Rosenbaum 1989, 1991). Where
pairs cannot serve all, as many focal rows as possible get a first donor, then as many a second, and
so on; the distance decides only among such matchings. Ties are settled by random ranks.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np

from causalgraph.data.block import Floats, Ints
from causalgraph.display.progress import progress
from causalgraph.errors import MethodError
from causalgraph.estimators.matching.neighbours import (
    Links,
    Pool,
    Search,
    Space,
    score_space,
    sort_keys,
    spans,
)

_SHORTLIST = 5
_NONE = -1
_MOST_ASSIGNED = 100_000_000  # pairs in one exact group, at 8 bytes each
_MOST_ALIGNED = 4_000_000_000  # the same on a line, at 2 bits each
_NUDGE = 1e-9  # settles ties at random, and so not by the order of the rows or by rounding
_CONVEX = 1 + 1e-6  # as a power of distances: of full matchings that tie, it picks the most even
_SEGMENT_ROWS = 200  # enough to hide Python's overhead

Ranks = Callable[[], Ints]  # called only if there is a tie to settle


def greedy_pairs(
    space: Space, focal: Ints, pool: Pool, k: int, priority: Floats, ranks: Ranks
) -> tuple[Ints, Ints]:
    """Pairs of rows, where the focal rows of lowest `priority` choose first."""
    focal = _by_rank(Pool.of(score_space(priority), focal), ranks)
    donors = _FreeDonors(pool, ranks)
    pairs: list[list[Ints]] = []
    choose = _along_line if space.is_line else _by_shortlists
    while len(pairs) < k and len(focal):
        choices = progress(choose(space.take(focal), donors), "Matching", len(focal))
        taken = np.fromiter(choices, int)
        focal, taken = focal[taken != _NONE], taken[taken != _NONE]
        pairs.append([focal, donors.rows[taken]])
    row, donor = np.concatenate(pairs, axis=1)
    return row, donor


def _by_rank(pool: Pool, ranks: Ranks) -> Ints:
    """The pool's rows, with those of each point in order of rank."""
    if len(pool.rows) == len(pool.counts):
        return pool.rows
    return pool.rows[np.argsort(pool.point * len(ranks()) + ranks()[pool.rows])]


class _FreeDonors:
    """The donors still free: at each point, the last `counts` of its `rows`, up to `ends`."""

    def __init__(self, pool: Pool, ranks: Ranks) -> None:
        self.space, self.rows, self._ranks = pool.space, _by_rank(pool, ranks), ranks
        self.counts = pool.counts.copy()
        # A memoryview gives a loop plain numbers, far quicker than an array does.
        self.spare, self.ends = self.counts.data, np.cumsum(pool.counts).data

    def first_of(self, points: list[int]) -> int:
        """Of some points that tie, the one whose next row has the lowest rank."""
        return min(points, key=lambda p: self._ranks()[self.rows[self.ends[p] - self.spare[p]]])


def _along_line(focal: Space, donors: _FreeDonors) -> Iterator[int]:
    """On a line, each choice is the next free point to its left or right."""
    points, own, size = donors.space, focal.coordinates[:, 0], len(donors.space)
    places = sort_keys(points.group, points.coordinates[:, 0]).searchsorted(
        sort_keys(focal.group, own)
    )
    lows, highs = spans(points.group, focal.group, size, len(own))
    # A point that runs out leads on to its neighbour. Those at -1 and `size` are never taken.
    is_spent = np.append(donors.counts == 0, [False, False])
    numbers = np.append(np.arange(size + 1), -1)
    lefts, rights = (numbers - is_spent).data, (numbers + is_spent).data
    line, spare, ends = points.coordinates[:, 0].data, donors.spare, donors.ends
    tolerance, reach, far = focal.tolerance, min(focal.caliper + focal.tolerance, 1e300), np.inf
    for at, right, low, high in zip(own.data, places.data, lows.data, highs.data, strict=True):
        left = right - 1
        while (onward := lefts[left]) != left:
            lefts[left] = left = lefts[onward]
        while (onward := rights[right]) != right:
            rights[right] = right = rights[onward]
        below = at - line[left] if left >= low else far
        above = line[right] - at if right < high else far
        if below > reach and above > reach:
            yield _NONE
            continue
        point = left if below < above else right
        if -tolerance <= below - above <= tolerance:
            point = donors.first_of([left, right])
        count = spare[point]
        spare[point] = count - 1
        if count == 1:
            lefts[point], rights[point] = left - (left == point), right + (right == point)
        yield ends[point] - count


def _by_shortlists(focal: Space, donors: _FreeDonors) -> Iterator[int]:
    """Search for a batch of rows at once, and again when one finds all its neighbours taken."""
    done, ahead, renewed_at, spare = 0, 4 * _SHORTLIST, 0, donors.spare
    while done < len(focal):
        if done >= renewed_at:  # taken points slow a search down
            free = np.flatnonzero(donors.counts)
            search = Search(donors.space.take(free), donors.counts[free])
            renewed_at = done + max(len(free) // 100, 500)
        batch, search.counts = np.arange(done, min(done + ahead, len(focal))), donors.counts[free]
        query, local, distance = search.nearest(focal.take(batch), _SHORTLIST)
        has_more = np.bincount(query, search.counts[local], len(batch)) >= _SHORTLIST
        order = np.lexsort([distance, query])
        offers = list(zip(free[local[order]].tolist(), distance[order].tolist(), strict=True))
        ends = np.cumsum(np.bincount(query, minlength=len(batch))).tolist()
        for start, end, is_cut in zip([0, *ends], ends, has_more.tolist(), strict=False):
            left = [each for each in offers[start:end] if spare[each[0]]]
            if not left and is_cut:
                break
            done += 1
            if not left:
                yield _NONE
                continue
            tied = [point for point, gap in left if gap <= left[0][1] + focal.tolerance]
            point = donors.first_of(tied) if tied[1:] else tied[0]
            yield donors.ends[point] - spare[point]
            spare[point] -= 1
        ahead = max(_SHORTLIST, int(1.5 * (done - batch[0])))


def optimal_pairs(
    space: Space, focal: Ints, donors: Ints, k: int, ranks: Ints
) -> tuple[Ints, Ints]:
    """Pairs of rows, found within each exact group."""
    solve, most = (_align, _MOST_ALIGNED) if space.is_line else (_assign, _MOST_ASSIGNED)
    problems = list(_by_group(space.group, focal, donors, ranks))
    for own, theirs in problems:
        if len(own) * min(k, len(theirs)) * len(theirs) > most:
            raise MethodError(
                f"Optimal matching of {len(own):,} rows to {k} each of {len(theirs):,} would not "
                f"fit in memory: the limit is {most:,} possible pairs. Use greedy matching "
                "(optimal=False), or split the problem with exact=."
            )
    pairs = [solve(space, own, theirs, min(k, len(theirs))) for own, theirs in problems]
    row, donor = np.concatenate([np.empty((2, 0), int), *pairs], axis=1)
    return row, donor


def full_links(space: Space, control: Pool, treated: Pool, ranks: Ints) -> Links:
    """The optimal full matching, as links from the control points to the treated ones.

    It is the bipartite edge cover of least distance. Every row takes its nearest neighbour, but
    for the pairs that save most by taking each other, and to find those is an assignment problem
    (Schrijver 2003, section 19.3).
    """
    pools, nearest = (control, treated), []
    least, point = np.full(len(space), np.inf), np.zeros(len(space), int)
    for own, other in (pools, pools[::-1]):
        nearest.append(links := Search(other.space, other.counts).nearest(own.space, 1))
        by_point = np.full(len(own.counts), np.inf)
        by_point[links.query] = links.distance
        least[own.rows], point[own.rows] = by_point[own.point], own.point
    # A row with an identical counterpart has nothing to save, and one with no match is left out.
    can_save = (least > space.tolerance) & (least < np.inf)
    rows = [pool.rows[can_save[pool.rows]] for pool in pools]
    group = _segments(space, rows, least) if space.is_line else space.group
    problems = _by_group(group, rows[0], rows[1], ranks)
    pairs = np.hstack([np.empty((2, 0), int), *(_savers(space, *p, least) for p in problems)])
    ends = [point[pairs]]
    for arm, (pool, links) in enumerate(zip(pools, nearest, strict=True)):
        is_left = np.bincount(ends[0][arm], minlength=len(pool.counts)) < pool.counts
        ends.append(np.roll(links[:2], arm, axis=0)[:, is_left[links.query]])
    size = len(treated.counts)
    query, other_point = np.divmod(np.unique(np.array([size, 1]) @ np.hstack(ends)), size)
    return Links(query, other_point, control.space.distances(query, treated.space, other_point))


def _savers(space: Space, own: Ints, theirs: Ints, least: Floats) -> Ints:
    """The pairs that save most, against both rows taking their nearest at the `least` distance."""
    from scipy.optimize import linear_sum_assignment

    if len(own) * len(theirs) > _MOST_ASSIGNED:
        raise MethodError(
            f"Full matching of {len(own):,} rows with {len(theirs):,} would not fit in memory: the "
            f"limit is {_MOST_ASSIGNED:,} possible pairs. Use distance='logit' without column "
            "calipers, split the problem with exact=, or leave out full=True."
        )
    cost = _costs(space, own, theirs, space.tolerance)
    cost **= _CONVEX
    cost -= least[own, None] ** _CONVEX
    cost -= least[theirs] ** _CONVEX
    row, column = linear_sum_assignment(np.minimum(cost, 0, out=cost))
    return np.array([own[row], theirs[column]])[:, cost[row, column] < 0]


def _segments(space: Space, rows: list[Ints], least: Floats) -> Ints:
    """Labels that cut a line where no pair across the cut could save anything."""
    both, line = np.concatenate(rows), space.coordinates[:, 0]
    if space.group is not None:  # the exact groups, end to end
        line = line + space.group * 4 * (np.ptp(line) + 1)
    order = np.argsort(line[both])
    both, is_in = both[order], (order < len(rows[0])) == [[True], [False]]
    upper = np.maximum.accumulate(np.where(is_in, (line + least)[both], -np.inf), axis=1)
    lower = np.minimum.accumulate(np.where(is_in, (line - least)[both], np.inf)[:, ::-1], axis=1)
    cuts = 1 + np.flatnonzero((upper[:, :-1] < lower[::-1, -2::-1]).all(axis=0))
    cuts = cuts[np.unique(cuts // _SEGMENT_ROWS, return_index=True)[1]]
    labels = np.zeros(len(space), int)
    labels[both] = cuts.searchsorted(np.arange(len(both)), "right")
    return labels


def _costs(space: Space, own: Ints, theirs: Ints, nudge: float) -> Floats:
    """The matrix of distances, with a little noise that settles ties."""
    random, step = np.random.default_rng(0), 1 + 2**16 // len(theirs)
    cost = np.empty((len(own), len(theirs)))
    for at in range(0, len(own), step):
        distances = space.distances(own[at : at + step, None], space, theirs)
        cost[at : at + step] = distances + nudge * random.random(distances.shape)
    return cost


def _by_group(
    group: Ints | None, focal: Ints, donors: Ints, ranks: Ints
) -> Iterator[tuple[Ints, Ints]]:
    group = np.zeros(len(ranks), int) if group is None else group
    focal, donors = (rows[np.lexsort([ranks[rows], group[rows]])] for rows in (focal, donors))
    shared = np.intersect1d(group[focal], group[donors])
    own, theirs = (spans(group[rows], shared, 0, 0) for rows in (focal, donors))
    for start, stop, low, high in zip(*own, *theirs, strict=True):
        yield focal[start:stop], donors[low:high]


def _assign(space: Space, focal: Ints, donors: Ints, k: int) -> Ints:
    """Solve the assignment problem, with `k` places for each focal row."""
    from scipy.optimize import linear_sum_assignment

    cost = _costs(space, focal, donors, _NUDGE)[None]
    cost = cost.repeat(k, axis=0) if k > 1 else cost
    is_allowed = np.isfinite(cost[0])
    if not is_allowed.all() or k * len(focal) > len(donors):
        # A reward for each pair, larger for earlier places, outweighs any sum of distances.
        reward = 1 + k * cost[0].max(axis=1, where=is_allowed, initial=0).sum()
        cost -= reward * np.arange(k, 0, -1)[:, None, None]
        cost[:, ~is_allowed] = 0
    place, donor = linear_sum_assignment(cost.reshape(-1, len(donors)))
    row = place % len(focal)
    return np.array([focal[row], donors[donor]])[:, is_allowed[row, donor]]


def _align(space: Space, focal: Ints, donors: Ints, k: int) -> Ints:
    """On a line some best matching has no pairs that cross, so align the two sorted sequences."""
    line, random = space.coordinates[:, 0], np.random.default_rng(0)
    # Whole numbers add up without rounding. One more pair never costs more than the whole range.
    extent = np.ptp(line[np.concatenate([focal, donors])]) or 1.0
    scale = min(2.0**42, 2.0**60 / (k * k * len(focal)))
    reach = min(space.caliper + space.tolerance, 2 * extent)

    def in_order(rows: Ints) -> tuple[Ints, Ints, Ints]:
        nudge = random.random(len(rows))
        order = np.argsort(line[rows] + space.tolerance * nudge)
        spot = (line[rows[order]] - line[donors[0]]) / extent * scale
        return rows[order], spot.astype(np.int64), (nudge[order] * 1024).astype(np.int64)

    (focal, own, own_nudge), (donors, theirs, their_nudge) = in_order(focal), in_order(donors)
    lows = np.searchsorted(line[donors], line[focal] - reach, "left")
    highs = np.searchsorted(line[donors], line[focal] + reach, "right")
    best = np.zeros(len(donors) + 1, np.int64)  # the most gain so far from the first j donors
    steps = []
    for i, low, high in zip(progress(range(len(focal)), "Matching"), lows, highs, strict=True):
        worth = their_nudge[low:high] - np.abs(theirs[low:high] - own[i])
        for place in range(k if high > low else 0, 0, -1):
            gain = best[low:high] + worth + (int(2 * scale) * place + own_nudge[i])
            is_paired = gain > best[low + 1 : high + 1]
            np.maximum(gain, best[low + 1 : high + 1], out=best[low + 1 : high + 1])
            np.maximum.accumulate(best[low:], out=best[low:])
            is_paired &= gain == best[low + 1 : high + 1]
            rises = best[low + 1 : high + 1] > best[low:high]
            steps.append((i, low, high, np.packbits([is_paired, rises], axis=1)))
    pairs, free = [], len(donors)
    for i, low, high, bits in reversed(steps):
        is_paired, rises = np.unpackbits(bits, axis=1, count=max(min(free, high) - low, 0))
        last = np.flatnonzero(rises)[-1:]
        if len(last) and is_paired[last[0]]:
            free = low + last[0]
            pairs.append((focal[i], donors[free]))
    return np.array(pairs, int).reshape(-1, 2).T
