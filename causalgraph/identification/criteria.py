"""The graphical criteria of identification, and why a set of covariates meets or fails them.

Every strategy but the ID algorithm is one or more `Criterion`: a d-separation in the graph with
some arrows cut. The sample is conditioned on its selection nodes, so they are fixed in each, and an
effect is then about the selected units.
"""

from collections.abc import Iterator, Set
from copy import copy
from itertools import islice
from typing import Self

from causalgraph.errors import listing
from causalgraph.graph import Graph
from causalgraph.graph.dag import (
    UNNAMED,
    Dag,
    colliders,
    d_connected,
    minimal_separator,
    minimal_separators,
    open_path,
    reachable,
)
from causalgraph.identification.question import bulleted

_MOST_LISTED = 12
_SELECTION = f"{UNNAMED}selection"


class Criterion:
    """The condition that covariates, with some `fixed` nodes, d-separate `causes` and `effects`."""

    def __init__(self, dag: Dag, causes: Set[str], effects: Set[str], fixed: Set[str]) -> None:
        self.dag, self.causes, self.effects, self.fixed = dag, causes, effects, fixed

    def open_path(self, given: Set[str]) -> list[str]:
        """A shortest path that the covariates leave open; empty if they meet the criterion."""
        return open_path(self.dag, self.causes, self.effects, given | self.fixed)

    def problem(self, given: Set[str]) -> str | None:
        """Why the covariates fail the criterion, in words; None if they meet it."""
        if not (path := self.open_path(given)):
            return None
        text = f"The path {self.dag.format_path(path)} stays open."
        is_hidden = any(node.startswith(UNNAMED) for node in path)
        return f"{text} It runs through a hidden common cause." if is_hidden else text

    def separator(
        self, usable: Set[str], near_causes: bool = False, given: Set[str] = frozenset()
    ) -> set[str] | None:
        """The minimal `usable` set that serves with those `given`, nearest the effects; or None."""
        near, far = (self.causes, self.effects) if near_causes else (self.effects, self.causes)
        return minimal_separator(self.dag, near, far, usable, given | self.fixed)

    def prognostic(self, given: Set[str]) -> set[str]:
        """The covariates that tell about the effects, given the others."""
        return d_connected(self.dag, self.effects, given | self.fixed) & given


class Backdoor(Criterion):
    """The generalised adjustment criterion (Shpitser, VanderWeele and Robins 2010).

    The `causal` nodes lie on a directed path from the treatment to the outcome, and they and their
    descendants are `forbidden`. A set of other measured nodes is valid when it separates the
    treatment from the outcome once the causal paths' first arrows are cut.
    """

    def __init__(self, graph: Graph, treatment: str, outcome: str) -> None:
        self.graph, self.treatment, self.outcome = graph, treatment, outcome
        self.question = graph, treatment, outcome
        self.affected = graph.dag.descendants([treatment])
        self.causal = graph.dag.ancestors([outcome], within=self.affected) & self.affected
        self.causal.discard(treatment)
        self.forbidden = graph.dag.descendants(self.causal)
        self.allowed = graph.measured - self.forbidden - {treatment, outcome}
        self.selected = set(graph.marks["selected"])
        self.biasing = self.selected & (self.forbidden | {treatment, outcome})
        cut = graph.dag.cut({treatment}, self.causal)
        super().__init__(cut, {treatment}, {outcome}, self.selected)

    def minimal(self, near_treatment: bool = False) -> set[str] | None:
        """The minimal set nearest the outcome, which tends to be the most precise."""
        return None if self.biasing else self.separator(self.allowed, near_treatment)

    def all_minimal(self) -> Iterator[set[str]]:
        """Every minimal set, lazily."""
        if not self.biasing:
            ends = self.effects, self.causes
            yield from minimal_separators(self.dag, *ends, self.allowed, self.selected)

    def optimal(self) -> set[str] | None:
        """The set that tells most about the outcome and least about the treatment.

        It is the parents of the causal nodes; then what shares a hidden cause with those nodes,
        unless holding it fixed would do harm; and the parents of that in turn (Henckel, Perković
        and Maathuis 2022, as Runge 2021 extends it to hidden nodes).
        """
        upstream = self.dag.ancestors([self.treatment, self.outcome]) & self.allowed
        harmless = upstream | (self.allowed - d_connected(self.dag, [self.treatment], upstream))
        found = harmless & reachable(self.dag, self.causal | {self.outcome}, self.allowed, harmless)
        found -= self.selected - self.dag.ancestors([self.outcome])
        if not self.causal:  # the theory needs a causal path
            found -= self.dag.descendants([self.outcome])
        if not self.problem(found):
            return set(found)
        if (valid := self.minimal()) is None:
            return None
        # Selection has opened a path, or there is no causal one and a valid set lies downstream.
        return valid | (found & self.dag.ancestors({self.treatment, self.outcome}))

    def problem(self, given: Set[str]) -> str | None:
        """Why the set is not valid, naming the node and the path; None if it is valid."""
        if barred := self.biasing or given - self.allowed:
            return self.why_barred(min(barred))
        if not (path := self.open_path(given)):
            return None
        text = self.dag.format_path(path)
        if not (opened := colliders(self.dag, path)):
            return f"The path {text} is left open."
        collider, held = opened[0], given | self.selected
        if collider in held:
            return f"Holding fixed {collider}, which is a collider, opens the path {text}."
        return (
            f"Holding fixed {min(self.dag.descendants([collider]) & held)}, which is an effect of "
            f"the collider {collider}, opens the path {text}."
        )

    def why_barred(self, node: str) -> str:
        """Why a node can be in no adjustment set."""
        if node in (self.treatment, self.outcome):
            return f"{node} is the {'treatment' if node == self.treatment else 'outcome'} itself."
        if node not in self.graph.measured and node not in self.biasing:
            return f"{node} is declared unmeasured."
        if node in self.causal:
            path = self._directed(self.treatment, node) + self._directed(node, self.outcome)[1:]
            return (
                f"{node} is a mediator, on the path {' -> '.join(path)}: "
                "holding it fixed would remove part of the effect."
            )
        source = self.outcome if self._directed(self.outcome, node) else None
        source = source or min(self.causal & self.graph.dag.ancestors([node]))
        path = self._directed(self.treatment, source) + self._directed(source, node)[1:]
        role = "the outcome" if source == self.outcome else f"the mediator {source}"
        collider = " and a collider" if len(self.graph.dag.parents[node]) > 1 else ""
        return (
            f"{node} is an effect of {role}{collider} ({' -> '.join(path)}): "
            "holding it fixed would bias the comparison."
        )

    def unusable(self, given: Set[str]) -> str | None:
        """Why front doors and instruments, which allow no effect of the treatment, bar a node."""
        if barred := given - self.allowed:
            return self.why_barred(min(barred))
        affected = given & self.affected
        return f"{min(affected)} is an effect of the treatment." if affected else None

    def advice(self) -> str:
        """A set that would be valid, or else what stands in the way of all."""
        if (valid := self.minimal()) is None:
            return self.obstacle()
        return f"Adjusting for {listing(sorted(valid)) or 'nothing'} would be valid."

    def obstacle(self) -> str:
        """Where no set is valid: a path that stays open, and what measuring would close it."""
        if self.biasing:
            return self.why_barred(min(self.biasing))
        relevant = self.dag.ancestors([self.treatment, self.outcome, *self.selected])
        path = self.open_path(relevant & self.allowed)
        stays = f"The path {self.dag.format_path(path)} stays open"
        if colliders(self.dag, path):
            stays += " once the nodes that block other paths are held fixed"
        if self.treatment in self.dag.children[self.outcome]:
            return f"{stays}: the graph says that the outcome causes the treatment."
        imaginable = self.dag.parents.keys() - self.forbidden
        named = imaginable.intersection(self.graph.nodes)
        needed = self.separator(named, True) or self.separator(imaginable, True) or set()
        wanted = [
            node if node in named else f"the common cause of {listing(self.dag.children[node])}"
            for node in sorted(needed - self.graph.measured)
        ]
        return f"{stays}. Measuring {listing(wanted)} would close it." if wanted else f"{stays}."

    def explain_paths(self, given: Set[str]) -> str:
        """The shortest backdoor paths, each with what blocks it under a valid set."""
        import networkx as nx

        dag = self.graph.dag.cut(self.causes)
        skeleton: nx.Graph[str] = nx.from_dict_of_lists(dict(dag.children))
        if not nx.has_path(skeleton, self.treatment, self.outcome):
            return "There is no backdoor path."
        opened = dag.ancestors(given | self.selected)

        def blocker(path: list[str]) -> str:
            meeting = colliders(dag, path)
            for how, nodes in [("adjusting for", given), ("selection on", self.selected)]:
                if blocking := [node for node in path if node in nodes and node not in meeting]:
                    return f"blocked by {how} {listing(blocking)}"
            closed = next(node for node in meeting if node not in opened)
            return f"blocked at the collider {closed}, which is not adjusted for"

        every = nx.shortest_simple_paths(skeleton, self.treatment, self.outcome)
        paths = sorted(islice(every, _MOST_LISTED + 1), key=lambda path: (len(path), path))
        heading = "Backdoor paths:"
        if len(paths) > _MOST_LISTED:
            heading = f"The {_MOST_LISTED} shortest backdoor paths (all others are blocked too):"
        lines = (f"{dag.format_path(path)}: {blocker(path)}" for path in paths[:_MOST_LISTED])
        return bulleted(heading, lines)

    def explain_omissions(self, given: Set[str]) -> list[str]:
        """Why each other node is not adjusted for, those nearest the treatment first."""
        graph, treatment, outcome = self.graph, self.treatment, self.outcome
        others = set(graph.nodes) - given - {treatment, outcome}
        near = {*graph.parents([treatment, outcome]), *graph.children([treatment, outcome])}
        with_treatment = d_connected(self.dag, [treatment], given | self.selected)
        with_outcome = d_connected(self.dag, [outcome], given | self.selected)

        def reason(node: str) -> str:
            if node in self.selected:
                return f"{node} is held fixed by the selection of the rows."
            if node not in self.allowed:
                return self.why_barred(node)
            if problem := self.problem(given | {node}):
                return problem
            if node in self.affected:
                return f"{node} is an effect of the treatment, and no path needs it."
            if node in with_treatment:
                return (
                    f"{node} acts as an instrument: it tells about {treatment} but no more about "
                    f"{outcome}, so it would widen the interval and amplify any hidden bias."
                )
            if node in with_outcome:
                return f"{node} is not needed, though it may narrow the interval."
            return f"{node} is not needed: it tells no more about {treatment} or {outcome}."

        listed = sorted(others, key=lambda node: (node not in near, node))[:_MOST_LISTED]
        lines = [reason(node) for node in listed]
        if len(others) > len(listed):
            lines.append(f"{len(others) - len(listed):,} more nodes are left out.")
        return [bulleted("Left out:", lines)] if lines else []

    def _directed(self, cause: str, effect: str) -> list[str]:
        """A shortest directed path, or nothing."""
        dag = self.graph.dag
        between = dag.descendants([cause]) & dag.ancestors([effect])
        if not between:
            return []
        return open_path(dag.cut(dag.parents.keys() - between), {cause}, {effect}, set())


class Projection:
    """The outcome's ancestors among some `kept` nodes, with all others as hidden causes.

    This is the graphical half of the ID algorithm. A district is a set of kept nodes that hidden
    common causes join. The effect is a product over the districts of the outcome's ancestors once
    the treatments are removed. Each must be reached from a district of the whole graph by keeping
    ancestors and splitting into districts, in turn (Tian and Pearl 2002). Where that stalls there
    is a hedge, and no formula exists (Shpitser and Pearl 2006).

    Selection makes the disturbances of all its ancestors dependent, so it enters as one hidden
    cause of them all. A formula is then about the selected units, but a hedge is no longer a proof.
    """

    def __init__(self, graph: Graph, treatments: Set[str], outcome: str, kept: Set[str]) -> None:
        dag, self.outcome = graph.dag, outcome
        upstream = dag.ancestors([outcome])
        sampled = sorted(dag.ancestors(graph.marks["selected"]) & upstream)
        self.dag = Dag(
            {**dag.parents, _SELECTION: [], **{n: [*dag.parents[n], _SELECTION] for n in sampled}},
            {**dag.children, _SELECTION: sampled},
        )
        self.upstream, self.treatments = upstream, treatments & upstream
        self._keep([node for node in dag.order() if node in upstream and node in kept])

    def without(self, node: str) -> Self:
        """The projection with one more node hidden."""
        other = copy(self)
        other._keep([each for each in self.order if each != node])
        return other

    def _keep(self, order: list[str]) -> None:
        self.order, self.hidden = order, self.upstream.difference(order) | {_SELECTION}
        self.relevant = self._ancestors({self.outcome}, set(order) - self.treatments)
        arrows = [(a, b) for a in self.hidden for b in self.dag.children[a] if b in self.upstream]
        self.confounding = Dag.from_edges(self.upstream | self.hidden, arrows)

    def descents(self, among: Set[str]) -> Iterator[tuple[set[str], list[set[str]]]]:
        """Each district that the effect needs `among` some whole districts, and the way to it.

        The way is a list of nested sets: a district, ancestors in it, a district of those, and so
        on. It ends at the needed district, or else at a hedge.
        """
        seen = set[str]()
        for node in self.order:
            if node in self.relevant and node in among and node not in seen:
                seen |= (goal := self._district({node}, self.relevant))
                sets = [self._district(goal, among)]
                while (upstream := self._ancestors(goal, sets[-1])) != sets[-1]:
                    sets += [upstream, self._district(goal, upstream)]
                yield goal, sets

    def hedge(self) -> str | None:
        """The first hedge in words, or None if a formula exists."""
        verdict, causes = "No formula exists", "Hidden causes"
        if self.dag.children[_SELECTION]:
            verdict, causes = "The ID algorithm finds no formula", "Hidden causes or selection"
        for goal, (*_, members) in self.descents(self._district(self.treatments, set(self.order))):
            if members != goal:
                treatment = min(members & self.treatments)
                siblings = reachable(self.confounding, [treatment], (), ())
                sibling = min(siblings & members - {treatment})
                return (
                    f"{verdict}: {listing(sorted(members))} form a hedge. {causes} join them all, "
                    f"as in {treatment} <-> {sibling}, so the effect of {treatment} on "
                    f"{listing(sorted(goal))} cannot be told from that of those causes."
                )
        return None

    def _ancestors(self, nodes: Set[str], within: Set[str]) -> set[str]:
        """The nodes and their ancestors, along paths whose kept nodes lie `within` a set."""
        return self.dag.ancestors(nodes, self.hidden.union(within)) - self.hidden

    def _district(self, nodes: Set[str], within: Set[str]) -> set[str]:
        """The nodes and all that hidden causes join to them `within` a set."""
        return reachable(self.confounding, nodes, (), within) & within


def hedge(graph: Graph, treatments: Set[str], outcome: str) -> str | None:
    """Why no formula identifies the effect, or None if one does."""
    return Projection(graph, treatments, outcome, graph.measured).hedge()


def selected_late(selected: Set[str], affected: Set[str]) -> str | None:
    """The problem, if the rows were selected on a node that is `affected` by treatment."""
    if late := sorted(selected & affected):
        return (
            f"The rows were selected on {late[0]}, an effect of the treatment. Use rows that "
            "were not."
        )
    return None
