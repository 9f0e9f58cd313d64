"""The estimand that a graph identifies, and its explanation for a reader who knows the subject."""

from __future__ import annotations

from collections.abc import Mapping, Set
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import TYPE_CHECKING, Any, Literal

from causalgraph.errors import Message, listing
from causalgraph.graph import Graph
from causalgraph.graph.d_separation import colliders, d_connected
from causalgraph.graph.dag import UNNAMED, Dag
from causalgraph.identification.backdoor import Backdoor
from causalgraph.identification.districts import hedge
from causalgraph.identification.question import NO_INTERFERENCE, Question, bulleted, only_selected

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Strategy = Literal["backdoor", "frontdoor", "instrument", "general"]
MOST_LISTED = 12


@dataclass(frozen=True, repr=False)
class Estimand(Question):
    """An effect that a graph identifies, and the nodes that do it.

    `adjustment` is what must be held fixed, under every strategy.

    >>> graph = cg.Graph("smoking -> tar -> cancer; smoking <-> cancer")
    >>> estimand = cg.identify(graph, "smoking", "cancer")
    >>> estimand.strategy, estimand.mediators, estimand.columns
    ('frontdoor', ('tar',), ('smoking', 'cancer', 'tar'))
    """

    graph: Graph
    treatment: str = field()
    outcome: str = field()
    strategy: Strategy | Literal["mediation", "sequential"] = "backdoor"
    adjustment: tuple[str, ...] = ()
    mediators: tuple[str, ...] = ()
    instruments: tuple[str, ...] = ()

    @property
    def columns(self) -> tuple[str, ...]:
        return *self.treatments, self.outcome, *self.adjustment, *self.mediators, *self.instruments

    @property
    def treatments(self) -> tuple[str, ...]:
        """The treatment, or each of several, in the order in which a plan lists them."""
        return (self.treatment,)

    @property
    def histories(self) -> Mapping[str, tuple[str, ...]]:
        """What is adjusted for before each treatment, besides the earlier treatments."""
        return dict.fromkeys(self.treatments, self.adjustment)

    @property
    def mediation(self) -> Literal["natural", "interventional"] | None:
        """The kind of direct and indirect effects, if they were asked for with `through`."""
        return None

    @property
    def formula(self) -> str:
        """The identifying formula as text."""
        return self._formula()[0]

    @property
    def is_about_everyone(self) -> bool:
        """Whether the effect in the selected rows is also that in the population they came from."""
        if not (selected := self.graph.marks["selected"]):
            return True
        dag, treatments = self.graph.dag, set(self.treatments)
        causes = dag.cut(treatments).ancestors([self.outcome])
        return self.strategy != "instrument" and causes.isdisjoint(dag.ancestors(selected))

    def reach(self, target: str) -> str:
        if self.graph.marks["selected"] and target == "ate" and self.is_about_everyone:
            return ", and for everyone that they were drawn from"
        return only_selected(self.graph.marks["selected"])

    @property
    def assumptions(self) -> tuple[str, ...]:
        treatment, outcome = self.treatment, self.outcome
        held = listing(self.adjustment)
        alike = f"among units alike in {held}, " if held else ""
        if self.strategy == "backdoor":
            return (
                f"No hidden confounding: {alike}nothing else influences both {treatment} "
                f"and {outcome}.",
                f"Overlap: {alike}every level of {treatment} that is compared has a chance "
                "to occur.",
                NO_INTERFERENCE,
            )
        if self.strategy == "frontdoor":
            mediators = listing(self.mediators)
            return (
                f"Full mediation: {treatment} affects {outcome} only through {mediators}.",
                f"No hidden confounding of the mediators: {alike}nothing else influences both "
                f"{mediators} and either {treatment} or {outcome}.",
                f"Overlap: {alike}every value of {mediators} can occur at every level "
                f"of {treatment}.",
                NO_INTERFERENCE,
            )
        instruments = listing(self.instruments)
        return (
            f"Relevance: {alike}{treatment} changes with {instruments}.",
            f"Exclusion: any effect of {instruments} on {outcome} passes through {treatment}.",
            f"Independence: {alike}nothing else influences both {instruments} and {outcome}.",
            f"Monotonicity: no instrument pushes {treatment} up in some units and down in others.",
            NO_INTERFERENCE,
        )

    def summary(self) -> str:
        effect = f"The effect of {self.treatment} on {self.outcome} is identified"
        held = listing(self.adjustment, most=50)
        if self.strategy == "backdoor":
            how = f"by adjusting for {held}" if held else "with no adjustment"
            return f"{effect} {how} (backdoor criterion)."
        also = f", holding fixed {held}" if held else ""
        if self.strategy == "frontdoor":
            return f"{effect} by the front door, through {listing(self.mediators)}{also}."
        plural = "s" * (len(self.instruments) > 1)
        return f"{effect} by the instrument{plural} {listing(self.instruments)}{also}."

    def reasoning(self) -> list[str]:
        backdoor = Backdoor(self.graph, self.treatment, self.outcome)
        paragraphs = ["Formula:\n  {}\nIn words: {}.".format(*self._formula())]
        if not backdoor.causal:
            paragraphs.append(
                f"The graph has no causal path from {self.treatment} to {self.outcome}, so it "
                "says that the effect is zero. An estimate far from zero speaks against the graph."
            )
        paragraphs += self._on_selection()
        if self.strategy == "backdoor":
            held = set(self.adjustment)
            return [*paragraphs, _paths(backdoor, held), *_left_out(backdoor, held)]
        if backdoor.minimal() is None:
            paragraphs.append(
                f"No adjustment set closes every backdoor path. {backdoor.obstacle()}"
            )
        else:
            paragraphs.append("A backdoor adjustment would also identify this effect.")
        if self.strategy == "frontdoor":
            whom = "the whole population" if self.is_about_everyone else "all the selected units"
            return [*paragraphs, f"The effect is about {whom}."]
        if not hedge(self.graph, {self.treatment}, self.outcome):
            paragraphs.append(
                Message(
                    'strategy="general" would serve too: it gives the effect on all units, where '
                    "the columns are categories.",
                    "",
                )
            )
        return [
            *paragraphs,
            f"The effect is local: it is about the compliers, the units whose {self.treatment} "
            f"changes with {listing(self.instruments)}. It may differ for other units.",
        ]

    def to_dict(self) -> dict[str, Any]:
        return {
            "strategy": self.strategy,
            "treatment": self.treatment,
            "outcome": self.outcome,
            "adjustment": list(self.adjustment),
            "mediators": list(self.mediators),
            "instruments": list(self.instruments),
            "assumptions": list(self.assumptions),
            "graph": self.graph.to_dagitty(),
        }

    def to_svg(self) -> str:
        """The graph as an `<svg>` element, with each node's role marked."""
        return self.graph.to_svg(self._roles())

    def plot(self, ax: Axes | None = None) -> Axes:
        """The graph on matplotlib axes, with each node's role marked."""
        return self.graph.plot(ax, self._roles())

    def _on_selection(self) -> list[str]:
        if not (selected := listing(self.graph.marks["selected"])):
            return []
        reach = "The effect is about units like them, and may differ for others."
        if self.is_about_everyone:
            reach = (
                f"That shares no cause with {self.outcome} but through the treatment, so the "
                "effect is about everyone."
            )
        return [f"The rows were selected on {selected}. {reach}"]

    def _formula(self) -> tuple[str, str]:
        t, y = self.treatment, self.outcome
        w = symbols(self.adjustment, "covariates")
        and_w = f", {w}" if w else ""
        if self.strategy == "instrument":
            z = symbols(self.instruments, "instruments")
            given = f" | {w}" if w else ""
            fitted = f"E[{t} | {z}{and_w}]"
            formula = f"effect = Cov({y}, {fitted}{given}) / Cov({t}, {fitted}{given})"
            words = f"scale the change in {y} that comes with the instruments by the change in {t}"
        elif self.strategy == "frontdoor":
            m = symbols(self.mediators, "mediators")
            formula = (
                f"E[{y} | do({t})] = {f'sum over {w} of P({w}) ' if w else ''}"
                f"sum over {m} of P({m} | {t}{and_w}) "
                f"sum over {t}' of P({t}'{f' | {w}' if w else ''}) E[{y} | {m}, {t}'{and_w}]"
            )
            words = f"chain the effect of {t} on the mediators with their effect on {y}"
        elif w:
            formula = f"E[{y} | do({t})] = sum over {w} of E[{y} | {t}, {w}] P({w})"
            words = f"compare {y} across levels of {t} among units that are alike, then average"
        else:
            formula = f"E[{y} | do({t})] = E[{y} | {t}]"
            words = f"compare the mean of {y} across levels of {t}"
        return formula, words

    def _roles(self) -> dict[str, tuple[str, ...]]:
        return {
            "treatment": self.treatments,
            "outcome": (self.outcome,),
            "adjusted": self.adjustment,
            "mediator": self.mediators,
            "instrument": self.instruments,
        }

    def _repr_html_(self) -> str:
        return super()._repr_html_() + (self.to_svg() if self.graph.drawable else "")


@dataclass(frozen=True, repr=False, kw_only=True)
class Pathway(Estimand):
    """An estimand of mediation, of a plan or of the ID algorithm, which checks its own formula.

    With `several` treatments, `treatment` is the phrase that lists them.
    """

    several: tuple[str, ...] = ()

    @property
    def treatments(self) -> tuple[str, ...]:
        return self.several or (self.treatment,)

    def problem(self, extra: Set[str] = frozenset()) -> str | None:
        """Why the formula fails with `extra` nodes held fixed from the start; None if it holds."""
        raise NotImplementedError

    def in_graph(self, graph: Graph) -> Pathway:
        """The same formula in another graph, where it may have a `problem`."""
        return replace(self, graph=graph)

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"treatments": list(self.treatments)}

    def _affected(self, nodes: Set[str]) -> str | None:
        late = nodes & self.graph.dag.descendants(self.treatments)
        return f"{min(late)} is a treatment, or an effect of one." if late else None


def still_open(dag: Dag, path: list[str]) -> str:
    """A sentence on a back door that no usable node closes."""
    hidden = " It runs through a hidden common cause." * any(n.startswith(UNNAMED) for n in path)
    return f"The path {dag.format_path(path)} stays open.{hidden}"


def symbols(names: tuple[str, ...], collective: str) -> str:
    """Names for a formula, or one word for many."""
    return ", ".join(names) if len(names) <= 4 else collective


def _paths(backdoor: Backdoor, held: Set[str]) -> str:
    """The shortest paths that begin with an arrow into the treatment, and what blocks each."""
    import networkx as nx

    dag = backdoor.graph.dag.cut({backdoor.treatment})
    skeleton: nx.Graph[str] = nx.from_dict_of_lists(dict(dag.children))
    ends = backdoor.treatment, backdoor.outcome
    if not nx.has_path(skeleton, *ends):
        return "There is no backdoor path."
    paths = list(islice(nx.shortest_simple_paths(skeleton, *ends), MOST_LISTED + 1))
    opened = dag.ancestors(held | backdoor.selected)
    lines = [
        f"{dag.format_path(path)}: {_blocker(dag, path, held, backdoor.selected, opened)}"
        for path in sorted(paths, key=lambda path: (len(path), path))[:MOST_LISTED]
    ]
    if len(paths) > MOST_LISTED:
        return bulleted(
            f"The {MOST_LISTED} shortest backdoor paths (all others are blocked too):", lines
        )
    return bulleted("Backdoor paths:", lines)


def _blocker(
    dag: Dag, path: list[str], held: Set[str], selected: Set[str], opened: Set[str]
) -> str:
    meeting = colliders(dag, path)
    for how, nodes in [("adjusting for", held), ("selection on", selected)]:
        if blocking := [node for node in path if node in nodes and node not in meeting]:
            return f"blocked by {how} {listing(blocking)}"
    closed = next(node for node in meeting if node not in opened)
    return f"blocked at the collider {closed}, which is not adjusted for"


def _left_out(backdoor: Backdoor, held: set[str]) -> list[str]:
    """Why each other node is not adjusted for, those nearest the treatment first."""
    graph, treatment, outcome = backdoor.graph, backdoor.treatment, backdoor.outcome
    others = set(graph.nodes) - held - {treatment, outcome}
    near = {*graph.parents([treatment, outcome]), *graph.children([treatment, outcome])}
    with_treatment = d_connected(backdoor.dag, [treatment], held | backdoor.selected)
    with_outcome = d_connected(backdoor.dag, [outcome], held | backdoor.selected)

    def reason(node: str) -> str:
        if node in backdoor.selected:
            return f"{node} is held fixed by the selection of the rows."
        if node not in backdoor.allowed:
            return backdoor.why_barred(node)
        if problem := backdoor.problem(held | {node}):
            return problem
        if node in backdoor.affected:
            return f"{node} is an effect of the treatment, and no path needs it."
        if node in with_treatment:
            return (
                f"{node} acts as an instrument: it tells about {treatment} but no more about "
                f"{outcome}, so it would widen the interval and amplify any hidden bias."
            )
        if node in with_outcome:
            return f"{node} is not needed, though it may narrow the interval."
        return f"{node} is not needed: it tells no more about {treatment} or {outcome}."

    listed = sorted(others, key=lambda node: (node not in near, node))[:MOST_LISTED]
    lines = [reason(node) for node in listed]
    if len(others) > len(listed):
        lines.append(f"{len(others) - len(listed):,} more nodes are left out.")
    return [bulleted("Left out:", lines)] if lines else []
