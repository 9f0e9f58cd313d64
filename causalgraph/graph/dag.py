"""A directed acyclic graph as adjacency lists: order, ancestors, descendants and cut edges."""

from __future__ import annotations

from collections.abc import Collection, Container, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from itertools import pairwise

from causalgraph.errors import GraphError

# Each `a <-> b` is stored as a parent of both, under a name that no declared node can have.
UNNAMED = "\0"

Adjacency = Mapping[str, Sequence[str]]


@dataclass(frozen=True)
class Dag:
    """Each node's parents and children, in a fixed order."""

    parents: Adjacency
    children: Adjacency

    @classmethod
    def from_edges(
        cls,
        nodes: Iterable[str],
        edges: Iterable[tuple[str, str]],
        bidirected: Iterable[tuple[str, str]],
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

    def ancestors(self, nodes: Iterable[str]) -> set[str]:
        """The nodes themselves and all that lead to them."""
        return _closure(nodes, self.parents)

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


def _closure(nodes: Iterable[str], neighbours: Adjacency) -> set[str]:
    found = set(nodes)
    frontier: Collection[str] = found
    while frontier:
        frontier = {other for node in frontier for other in neighbours[node]} - found
        found.update(frontier)
    return found
