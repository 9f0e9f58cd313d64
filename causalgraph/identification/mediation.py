"""Direct and indirect effects, and the covariates that identify them.

Natural effects need baseline covariates that close the treatment's back doors to the mediators and
the outcome, and the mediators' back doors to the outcome (Shpitser and VanderWeele 2011). Where the
last takes a node that the treatment affects, they are not identified, but their interventional
analogues are (VanderWeele, Vansteelandt and Robins 2014).
"""

from __future__ import annotations

from collections.abc import Set
from dataclasses import dataclass
from typing import Any, Literal

from causalgraph.errors import GraphError, NotIdentifiable, listing
from causalgraph.graph import Graph
from causalgraph.graph.d_separation import d_connected, minimal_separator, open_path
from causalgraph.identification.estimand import Pathway, still_open, symbols
from causalgraph.identification.question import NO_INTERFERENCE


@dataclass(frozen=True, repr=False, kw_only=True)
class Mediation(Pathway):
    """An effect split into the part that passes through `mediators`, and the rest.

    `confounders` are the causes of a mediator and the outcome that the treatment affects.

    >>> graph = cg.Graph("age -> {t m y}; t -> {l m y}; l -> {m y}; m -> y")
    >>> estimand = cg.identify(graph, "t", "y", through="m")
    >>> estimand.mediation, estimand.adjustment, estimand.confounders
    ('interventional', ('age',), ('l',))
    """

    confounders: tuple[str, ...] = ()

    @property
    def mediation(self) -> Literal["natural", "interventional"]:
        return "interventional" if self.confounders else "natural"

    @property
    def columns(self) -> tuple[str, ...]:
        return *super().columns, *self.confounders

    @property
    def formula(self) -> str:
        t, y, m = self.treatment, self.outcome, symbols(self.mediators, "mediators")
        x, l = symbols(self.adjustment, "covariates"), symbols(self.confounders, "confounders")  # noqa: E741
        and_x = f", {x}" * bool(x)
        return (
            f"E[Y(a, M(b))] = sum over {', '.join(filter(None, [x, l, m]))} of "
            + f"P({x}) " * bool(x)
            + f"P({l} | {t} = a{and_x}) " * bool(l)
            + f"P({m} | {t} = b{and_x}) E[{y} | {t} = a, {m}{f', {l}' * bool(l)}{and_x}]"
        )

    @property
    def assumptions(self) -> tuple[str, ...]:
        t, y, m = self.treatment, self.outcome, listing(self.mediators)
        alike = f"among units alike in {listing(self.adjustment)}, " * bool(self.adjustment)
        held = listing([*self.adjustment, t, *self.confounders])
        natural = f"Nothing that {t} affects influences both {m} and {y}, measured or not."
        return (
            f"No hidden confounding of the treatment: {alike}nothing else influences both {t} and "
            f"either {m} or {y}.",
            f"No hidden confounding of the mediator: among units alike in {held}, nothing else "
            f"influences both {m} and {y}. Randomising {t} does not ensure this.",
            *[natural] * (not self.confounders),
            f"Overlap: {alike}both levels of {t} can occur, and the values that {m} takes without "
            "the treatment can also occur with it.",
            NO_INTERFERENCE,
        )

    def summary(self) -> str:
        held = listing([*self.adjustment, *self.confounders], most=50)
        return (
            f"The {self.mediation} direct and indirect effects of {self.treatment} on "
            f"{self.outcome}, through {listing(self.mediators)}, are identified "
            f"{f'by adjusting for {held}' if held else 'with no adjustment'}."
        )

    def reasoning(self) -> list[str]:
        t, y, m = self.treatment, self.outcome, listing(self.mediators)
        paragraphs = [
            f"Formula:\n  {self.formula}\n  indirect = E[Y(1, M(1))] - E[Y(1, M(0))]\n"
            "  direct = E[Y(1, M(0))] - E[Y(0, M(0))]\n"
            f"In words: Y(a, M(b)) is {y} with {t} set to a, and with {m} as under b. The indirect "
            f"effect treats everyone, and moves only {m}. The direct effect changes {t}, keeps {m} "
            "as without the treatment, and so holds every other path."
        ]
        if self.confounders:
            paragraphs.append(
                f"{t} affects {listing(self.confounders)}, which confounds {m} and {y}. Leaving "
                "that out would bias both parts, and holding it fixed would remove some of the "
                "effect, so natural effects are not identified. Here M(b) is not a unit's own "
                "value, but a random draw from those of similar units under b. The two parts need "
                "not add up to the total effect."
            )
        return [*paragraphs, *self._on_selection()]

    def problem(self, extra: Set[str] = frozenset()) -> str | None:
        paths = _Paths(self.graph, self.treatment, set(self.mediators), self.outcome)
        baseline = extra | set(self.adjustment)
        if late := paths.late.intersection(self.confounders):
            return f"{min(late)} is an effect of a mediator."
        return self._affected(baseline) or paths.problem(baseline, set(self.confounders))

    def to_dict(self) -> dict[str, Any]:
        own = {"mediation": self.mediation, "confounders": list(self.confounders)}
        return super().to_dict() | own

    def _roles(self) -> dict[str, tuple[str, ...]]:
        return super()._roles() | {"adjusted": (*self.adjustment, *self.confounders)}


class _Paths:
    """The back doors of a treatment and of its mediators."""

    def __init__(self, graph: Graph, treatment: str, mediators: Set[str], outcome: str) -> None:
        self.treatment, self.mediators, self.outcome = {treatment}, mediators, {outcome}
        self.selected = set(graph.marks["selected"])
        self.first, self.second = graph.dag.cut(self.treatment), graph.dag.cut(mediators)
        self.affected, self.late = (
            graph.dag.descendants([treatment]),
            graph.dag.descendants(mediators),
        )
        upstream = graph.dag.ancestors({outcome, *self.selected}) & graph.measured
        self.baseline = upstream - self.affected - (self.selected - graph.dag.ancestors([outcome]))
        self.between = (upstream & self.affected) - self.late - self.treatment

    def confounders(self, baseline: Set[str]) -> set[str]:
        """The effects of the treatment that it takes to close the mediators' back doors."""
        held = baseline | self.selected | self.treatment
        found = minimal_separator(self.second, self.outcome, self.mediators, self.between, held)
        return self.between if found is None else found

    def informative(self, baseline: Set[str], confounders: Set[str]) -> Set[str]:
        """The covariates that tell about the mediators or the outcome, given the others."""
        held = baseline | self.selected
        return baseline & (
            d_connected(self.first, self.mediators | self.outcome, held)
            | d_connected(self.second, self.outcome, held | confounders | self.treatment)
        )

    def problem(self, baseline: Set[str], confounders: Set[str]) -> str | None:
        """A back door that these covariates leave open, in words."""
        held = baseline | self.selected
        if chosen := self.selected & self.affected:
            return (
                f"The rows were selected on {min(chosen)}, an effect of the treatment. Use rows "
                "that were not."
            )
        if path := open_path(self.first, self.treatment, self.mediators | self.outcome, held):
            return still_open(self.first, path)
        path = open_path(
            self.second, self.mediators, self.outcome, held | confounders | self.treatment
        )
        return still_open(self.second, path) if path else None


def identify_mediation(
    graph: Graph,
    treatment: str,
    outcome: str,
    mediators: Set[str],
    given: Set[str] | None,
    minimal: bool,
) -> Mediation:
    """The estimand, with the baseline covariates `given` if they are stated."""
    paths = _Paths(graph, treatment, mediators, outcome)
    causal = (paths.affected & graph.dag.ancestors([outcome])) - {treatment, outcome}
    if not mediators or not mediators <= causal:
        raise GraphError(
            f"through must name nodes on a causal path from {treatment} to {outcome}, and "
            f"{listing(sorted(mediators - causal)) or 'an empty list'} is on none. Those nodes "
            f"are: {listing(sorted(causal & graph.measured)) or 'none that is measured'}."
        )
    effects = f"The direct and indirect effects of {treatment} on {outcome} are not identified"
    if barred := (mediators | (given or set())) - graph.measured:
        raise NotIdentifiable(f"{effects}: {min(barred)} is declared unmeasured.")
    if given and (barred := given & paths.affected):
        raise NotIdentifiable(
            f"{effects} by adjusting for {min(barred)}, which the treatment affects. List only "
            "baseline covariates in adjust: any others that are needed are found from the graph."
        )
    baseline = paths.baseline if given is None else given
    confounders = paths.confounders(baseline)
    if problem := paths.problem(baseline, confounders):
        wider = (paths.late & graph.dag.ancestors(mediators) & graph.measured) - mediators
        other = _Paths(graph, treatment, mediators | wider, outcome)
        if not other.problem(other.baseline, other.confounders(other.baseline)):
            ways = [f"adding {listing(sorted(wider))} to through"] * bool(wider)
            ways += ["leaving out adjust"] * (given is not None)
            problem += f" They are identified after {listing(ways)}."
        raise NotIdentifiable(f"{effects}. {problem}")
    if given is None:
        baseline = paths.informative(baseline, confounders)
    for node in sorted(baseline) if minimal else ():
        if not paths.problem(baseline - {node}, confounders):
            baseline = baseline - {node}
    return Mediation(
        *(
            graph,
            treatment,
            outcome,
            "mediation",
            tuple(sorted(baseline)),
            tuple(sorted(mediators)),
        ),
        confounders=tuple(sorted(confounders)),
    )
