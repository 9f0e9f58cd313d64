"""Whether any formula identifies an effect: the graphical half of the ID algorithm.

A district is a set of measured nodes that hidden common causes join. The effect is a product over
the districts of the outcome's ancestors once the treatments are removed. Each must be reached from
a district of the whole graph by keeping ancestors and splitting into districts, in turn (Tian and
Pearl 2002). Where that stalls there is a hedge, and no formula exists (Shpitser and Pearl 2006).

Selection makes the disturbances of all its ancestors dependent, so it enters as one hidden cause of
them all. A formula is then about the selected units, but a hedge is no longer a proof.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Set
from dataclasses import dataclass

from causalgraph.errors import listing
from causalgraph.graph import Graph
from causalgraph.graph.dag import UNNAMED, Adjacency, Dag

_SELECTION = f"{UNNAMED}selection"


@dataclass(frozen=True)
class Descent:
    """Nested sets that lead to a `goal` district: a district, ancestors in it, and so on."""

    goal: set[str]
    sets: list[set[str]]

    @property
    def is_hedge(self) -> bool:
        """Whether the sets stall before the goal."""
        return self.sets[-1] != self.goal


class Projection:
    """The outcome's ancestors among some `kept` nodes, with all others as hidden causes."""

    def __init__(self, graph: Graph, treatments: Set[str], outcome: str, kept: Set[str]) -> None:
        dag, self.outcome = graph.dag, outcome
        upstream = dag.ancestors([outcome])
        sampled = sorted(dag.ancestors(graph.marks["selected"]) & upstream)
        self.dag = Dag(
            {**dag.parents, _SELECTION: [], **{n: [*dag.parents[n], _SELECTION] for n in sampled}},
            {**dag.children, _SELECTION: sampled},
        )
        self.order = [node for node in dag.order() if node in upstream and node in kept]
        self.hidden = (upstream - kept) | {_SELECTION}
        self.treatments = treatments & upstream
        self.relevant = self.ancestors({outcome}, set(self.order) - treatments)

    def ancestors(self, nodes: Set[str], within: Set[str]) -> set[str]:
        """The nodes and their ancestors, along paths whose kept nodes lie `within` a set."""
        found = frontier = set(nodes)
        seen = set[str]()
        while frontier:
            frontier = (self._beyond(frontier, self.dag.parents, seen) & within) - found
            found |= frontier
        return found

    def district(self, nodes: Set[str], within: Set[str]) -> set[str]:
        """The nodes and all that hidden causes join to them `within` a set."""
        found = frontier = set(nodes)
        seen = set[str](), set[str]()
        while frontier:
            frontier = (self._siblings(frontier, *seen) & within) - found
            found |= frontier
        return found

    def descents(self, among: Set[str]) -> Iterator[Descent]:
        """The way to each district that the effect needs, `among` some whole districts."""
        seen = set[str]()
        for node in self.order:
            if node in self.relevant and node in among and node not in seen:
                seen |= (goal := self.district({node}, self.relevant))
                sets = [self.district(goal, among)]
                while (upstream := self.ancestors(goal, sets[-1])) != sets[-1]:
                    sets += [upstream, self.district(goal, upstream)]
                yield Descent(goal, sets)

    def hedge(self) -> str | None:
        """The first hedge in words, or None if a formula exists."""
        descents = self.descents(self.district(self.treatments, set(self.order)))
        if (found := next((each for each in descents if each.is_hedge), None)) is None:
            return None
        members = found.sets[-1]
        treatment = min(members & self.treatments)
        sibling = min(self._siblings({treatment}, set(), set()) & members - {treatment})
        verdict, causes = "No formula exists", "Hidden causes"
        if self.dag.children[_SELECTION]:
            verdict, causes = "The ID algorithm finds no formula", "Hidden causes or selection"
        return (
            f"{verdict}: {listing(sorted(members))} form a hedge. {causes} join them all, as in "
            f"{treatment} <-> {sibling}, so the effect of {treatment} on "
            f"{listing(sorted(found.goal))} cannot be told from that of those causes."
        )

    def _siblings(self, nodes: Set[str], above: set[str], below: set[str]) -> set[str]:
        """What shares a hidden cause with the nodes. Hidden nodes are passed once each way."""
        causes = self._beyond(nodes, self.dag.parents, above) & self.hidden
        return self._beyond(causes, self.dag.children, below)

    def _beyond(self, nodes: Iterable[str], links: Adjacency, seen: set[str]) -> set[str]:
        """All that links lead to, passing only through hidden nodes that were not yet `seen`."""
        queue, found = [*nodes], set()
        for other in (other for node in queue for other in links[node] if other not in seen):
            found.add(other)
            if other in self.hidden:
                seen.add(other)
                queue.append(other)
        return found


def hedge(graph: Graph, treatments: Set[str], outcome: str) -> str | None:
    """Why no formula identifies the effect, or None if one does."""
    return Projection(graph, treatments, outcome, graph.measured).hedge()
