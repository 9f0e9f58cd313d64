"""Whether any formula identifies an effect: the graphical half of the ID algorithm.

A district is a set of measured nodes that hidden common causes join. The effect is a product over
the districts of the outcome's ancestors once the treatments are removed. Each must be reached from
a district of the whole graph by keeping ancestors and splitting into districts, in turn (Tian and
Pearl 2002). Where that stalls there is a hedge, and no formula exists (Shpitser and Pearl 2006).

Selection makes the disturbances of all its ancestors dependent, so it enters as one hidden cause of
them all. A formula is then about the selected units, but a hedge is no longer a proof.
"""

from __future__ import annotations

from collections.abc import Iterator, Set
from dataclasses import dataclass

from causalgraph.errors import listing
from causalgraph.graph import Graph
from causalgraph.graph.dag import UNNAMED, Dag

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
        upstream, sampled = dag.ancestors([outcome]), dag.ancestors(graph.marks["selected"])
        causes: dict[str, set[str]] = {}
        for node in filter(upstream.__contains__, dag.order()):
            causes[node] = {_SELECTION} if node in sampled else set()
            for parent in dag.parents[node]:
                causes[node] |= {parent} if parent in kept else {parent, *causes[parent]}
        self.order = [node for node in causes if node in kept]
        self.treatments = treatments & upstream
        edges = [(cause, node) for node in self.order for cause in sorted(causes[node])]
        self.hidden = {cause for cause, _ in edges} - kept
        self.dag = Dag.from_edges([*self.order, *self.hidden], edges, ())
        self.relevant = self.ancestors({outcome}, set(self.order) - treatments)

    def ancestors(self, nodes: Set[str], within: Set[str]) -> set[str]:
        """The nodes and their ancestors, along paths that stay `within` a set."""
        found = frontier = set(nodes)
        while frontier:
            frontier = {p for n in frontier for p in self.dag.parents[n] if p in within} - found
            found |= frontier
        return found

    def district(self, nodes: Set[str], within: Set[str]) -> set[str]:
        """The nodes and all that hidden causes join to them `within` a set."""
        found = frontier = set(nodes)
        while frontier:
            causes = {p for node in frontier for p in self.dag.parents[node] if p in self.hidden}
            frontier = {c for p in causes for c in self.dag.children[p] if c in within} - found
            found |= frontier
        return found

    def descents(self) -> Iterator[Descent]:
        """The way to each district that the effect needs."""
        measured, seen = set(self.order), set[str]()
        for node in self.order:
            if node in self.relevant and node not in seen:
                seen |= (goal := self.district({node}, self.relevant))
                sets = [self.district(goal, measured)]
                while (upstream := self.ancestors(goal, sets[-1])) != sets[-1]:
                    sets += [upstream, self.district(goal, upstream)]
                yield Descent(goal, sets)

    def hedge(self) -> str | None:
        """The first hedge in words, or None if a formula exists."""
        found = next((each for each in self.descents() if each.is_hedge), None)
        if found is None:
            return None
        members = found.sets[-1]
        joined = {
            " <-> ".join(ends)
            for cause in self.hidden
            if len(ends := [node for node in self.dag.children[cause] if node in members]) > 1
        }
        is_selected = _SELECTION in self.hidden
        causes = "Hidden causes or selection" if is_selected else "Hidden causes"
        return (
            f"{'The ID algorithm finds no formula' if is_selected else 'No formula exists'}: "
            f"{listing(sorted(members))} form a hedge. {causes} "
            f"join them all ({listing(sorted(joined))}), so the effect of "
            f"{listing(sorted(members & self.treatments))} on {listing(sorted(found.goal))} cannot "
            "be told from that of those causes."
        )


def hedge(graph: Graph, treatments: Set[str], outcome: str) -> str | None:
    """Why no formula identifies the effect, or None if one does."""
    return Projection(graph, treatments, outcome, graph.measured).hedge()
