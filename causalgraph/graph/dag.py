"""A directed acyclic graph as adjacency lists, and d-separation in it.

A path is open given a set when no non-collider on it is in the set, and every collider is in the
set or has a descendant there. Two sets of nodes are d-separated when no path between them is open,
and are then conditionally independent in every distribution that the graph allows (Pearl 1988).

`bayes_ball` follows all open paths at once, in linear time, by visiting each node at most once from
each side (Shachter 1998). A minimal separator is two such searches (van der Zander, Liśkiewicz and
Textor 2019), and all of them are listed with polynomial delay (after Takata 2010).
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence, Set
from itertools import pairwise
from typing import NamedTuple

from causalgraph.errors import GraphError

# Each `a <-> b` is stored as a parent of both, under a name that no declared node can have.
UNNAMED = "\0"

Adjacency = Mapping[str, Sequence[str]]
Visit = tuple[str, bool]  # a node, and whether the path came into it along an arrow
Independence = tuple[str, str, tuple[str, ...]]  # two nodes, and the set that separates them


class Dag(NamedTuple):
    """Each node's parents and children, in a fixed order."""

    parents: Adjacency
    children: Adjacency

    @classmethod
    def from_edges(
        cls,
        nodes: Iterable[str],
        edges: Iterable[tuple[str, str]],
        bidirected: Iterable[tuple[str, str]] = (),
    ) -> Dag:
        parents: dict[str, list[str]] = {node: [] for node in nodes}
        children: dict[str, list[str]] = {node: [] for node in parents}
        for cause, effect in edges:
            parents[effect].append(cause)
            children[cause].append(effect)
        for index, pair in enumerate(bidirected):
            cause = f"{UNNAMED}{index}"
            parents[cause], children[cause] = [], list(pair)
            for end in pair:
                parents[end].append(cause)
        return cls(parents, children)

    def cut(self, causes: Set[str], effects: Container[str] | None = None) -> Dag:
        """The graph without the arrows out of `causes`, or only without those into `effects`."""
        parents, children = dict(self.parents), dict(self.children)
        losers = {
            child
            for cause in causes
            for child in children[cause]
            if effects is None or child in effects
        }
        for cause in causes:
            children[cause] = [child for child in children[cause] if child not in losers]
        for child in losers:
            parents[child] = [parent for parent in parents[child] if parent not in causes]
        return Dag(parents, children)

    def order(self) -> list[str]:
        """The nodes with causes before effects, or a `GraphError` that spells out a cycle."""
        waiting = {node: len(parents) for node, parents in self.parents.items()}
        ordered = [node for node, count in waiting.items() if not count]
        for node in ordered:
            for child in self.children[node]:
                waiting[child] -= 1
                if not waiting[child]:
                    ordered.append(child)
        if len(ordered) == len(waiting):
            return ordered
        trail: dict[str, int] = {}
        node = next(node for node, count in waiting.items() if count)
        while node not in trail:
            trail[node] = len(trail)
            node = next(parent for parent in self.parents[node] if waiting[parent])
        cycle = [node, *reversed(list(trail)[trail[node] :])]
        if len(cycle) > 40:
            cycle[20:-20] = ["..."]
        raise GraphError(
            f"The graph has a cycle: {' -> '.join(cycle)}. Remove one of these arrows, or give "
            "a variable one node for each time at which it is measured."
        )

    def ancestors(self, nodes: Iterable[str], within: Set[str] | None = None) -> set[str]:
        """The nodes themselves and all that lead to them, by paths `within` a set if given."""
        return _closure(nodes, self.parents, within)

    def descendants(self, nodes: Iterable[str]) -> set[str]:
        """The nodes themselves and all that they lead to."""
        return _closure(nodes, self.children)

    def components(self) -> list[list[str]]:
        """The sets of nodes that paths of any direction join, each sorted."""
        neighbours = {node: [*self.parents[node], *self.children[node]] for node in self.parents}
        found, seen = [], set[str]()
        for node in neighbours:
            if node not in seen:
                found.append(sorted(_closure([node], neighbours)))
                seen.update(found[-1])
        return found

    def format_path(self, path: Sequence[str]) -> str:
        """A path as text, such as `t <- a <-> y`."""
        words = [path[0]]
        for left, right in pairwise(path):
            if left.startswith(UNNAMED):
                words += ["<->", right]
            elif not right.startswith(UNNAMED):
                words += ["->" if left in self.parents[right] else "<-", right]
        return " ".join(words)


def _closure(nodes: Iterable[str], links: Adjacency, within: Set[str] | None = None) -> set[str]:
    found = frontier = set(nodes)
    while frontier:
        frontier = {other for node in frontier for other in links[node]} - found
        if within is not None:
            frontier &= within
        found |= frontier
    return found


def bayes_ball(
    dag: Dag,
    sources: Iterable[str],
    blocking: Container[str],
    open_colliders: Container[str],
    within: Container[str] | None = None,
) -> dict[Visit, Visit | None]:
    """Every visit on a path from `sources`, nearest first, with the visit before it.

    A path stops at a non-collider in `blocking` and at a collider not in `open_colliders`. It
    follows an arrow only into nodes `within`.
    """
    parents, children = dag.parents, dag.children
    within = parents if within is None else within
    before: dict[Visit, Visit | None] = {(source, False): None for source in sorted(sources)}
    queue = list(before)
    for visit in queue:
        node, entered = visit
        passable = node not in blocking or before[visit] is None
        if node in open_colliders if entered else passable:
            for parent in parents[node]:
                if (step := (parent, False)) not in before:
                    before[step] = visit
                    queue.append(step)
        if passable:
            for child in children[node]:
                if child in within and (step := (child, True)) not in before:
                    before[step] = visit
                    queue.append(step)
    return before


def reachable(
    dag: Dag,
    sources: Iterable[str],
    blocking: Container[str],
    open_colliders: Container[str],
    within: Container[str] | None = None,
) -> set[str]:
    """The nodes that `bayes_ball` visits."""
    return {node for node, _ in bayes_ball(dag, sources, blocking, open_colliders, within)}


def d_connected(dag: Dag, sources: Iterable[str], given: Set[str]) -> set[str]:
    """The nodes that an open path joins to `sources`."""
    return reachable(dag, sources, given, given)


def open_path(dag: Dag, a: Set[str], b: Set[str], given: Set[str]) -> list[str]:
    """A shortest open path from `a` to `b`; empty if they are d-separated."""
    before = bayes_ball(dag, a, given, dag.ancestors(given), dag.ancestors({*a, *b, *given}))
    visit = next((visit for visit in before if visit[0] in b), None)
    path = []
    while visit:
        path.append(visit[0])
        visit = before[visit]
    return path[::-1]


def colliders(dag: Dag, path: Sequence[str]) -> list[str]:
    """The nodes at which two arrows of the path meet head to head."""
    return [
        node
        for left, node, right in zip(path, path[1:], path[2:], strict=False)
        if left in dag.parents[node] and right in dag.parents[node]
    ]


def minimal_separator(
    dag: Dag, near: Set[str], far: Set[str], allowed: Set[str], given: Set[str] = frozenset()
) -> set[str] | None:
    """The minimal set of `allowed` nodes that, with `given`, separates `near` from `far`.

    Of all such sets it is the closest to `near`. If there is none, the result is None.
    """
    ends = near | far
    # Only these ancestors can help, and among them every collider counts as open.
    relevant = dag.ancestors(ends | given)
    blocking = relevant.intersection(allowed).union(given) - ends
    around = reachable(dag, near, blocking, relevant, relevant)
    if not around.isdisjoint(far):
        return None
    blocking &= around | given
    return blocking and (blocking & reachable(dag, far, blocking, relevant, relevant)) - given


def minimal_separators(
    dag: Dag, near: Set[str], far: Set[str], allowed: Set[str], given: Set[str] = frozenset()
) -> Iterator[set[str]]:
    """Every minimal separator once, lazily.

    Any other than the closest to `near` lacks some first member of it. Each branch bars one
    member and insists on those before it, so no two branches share a separator.
    """
    furthest = minimal_separator(dag, far, near, allowed, given) or set()

    def branches(
        found: Set[str], usable: Set[str], kept: Set[str]
    ) -> Iterator[tuple[Set[str], Set[str]]]:
        for node in sorted(found - kept - furthest):
            yield usable - {node}, kept
            kept = kept | {node}

    stack: list[Iterator[tuple[Set[str], Set[str]]]] = [iter([(allowed, set())])]
    while stack:
        if (branch := next(stack[-1], None)) is None:
            stack.pop()
            continue
        usable, kept = branch
        found = minimal_separator(dag, near, far, usable, given)
        if found is not None and kept <= found:
            yield found
            stack.append(branches(found, usable, kept))


def independencies(
    dag: Dag, involving: Set[str], among: Set[str], minimal: bool
) -> Iterator[Independence]:
    """A separator for each pair `among` some nodes that has one, and a node of `involving`.

    Unless it must be `minimal`, it is the later node's parents (the local Markov property).
    """
    rank = {node: index for index, node in enumerate(dag.order())}
    for a in involving:
        for b in set(among).difference(dag.parents[a], dag.children[a]):
            if b not in involving or a < b:
                later, earlier = (a, b) if rank[a] > rank[b] else (b, a)
                parents = set(dag.parents[later])
                search = minimal or not parents <= among
                given = minimal_separator(dag, {later}, {earlier}, among) if search else parents
                if given is not None:
                    yield min(a, b), max(a, b), tuple(sorted(given))
