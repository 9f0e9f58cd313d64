"""A treatment that is decided anew in each period, from a graph of one period."""

from __future__ import annotations

import re
from collections.abc import Set
from dataclasses import dataclass, field
from typing import Any, ClassVar

from causalgraph.errors import GraphError, MethodError, NotIdentifiable, listing
from causalgraph.graph import Graph
from causalgraph.graph.d_separation import open_path
from causalgraph.graph.dag import UNNAMED, Dag
from causalgraph.identification.estimand import still_open
from causalgraph.identification.question import NO_INTERFERENCE, Question, only_selected
from causalgraph.identification.sequential import FEEDBACK, FOLLOWABLE, under_plan
from causalgraph.parallel import cached_property

_LAGGED = re.compile(r"(.+?)\s*\[\s*[-\u2212]\s*(\d{1,2})\s*\]")


def lagged(name: str, lag: int) -> str:
    """The name of a column so many periods earlier."""
    return f"{name}[-{lag}]" if lag else name


def unlagged(node: str) -> tuple[str, int]:
    """A node's column, and how many periods earlier it is."""
    return (found[1], int(found[2])) if (found := _LAGGED.fullmatch(node)) else (node, 0)


@dataclass(frozen=True, repr=False)
class Longitudinal(Question):
    """The effect of a plan over time on the last period's outcome, with a row per unit and period.

    The graph describes one period, and the quoted name "a[-1]" is a, a period earlier. Hidden nodes
    persist, so the whole measured past is adjusted for. A unit whose rows stop early is censored.

    >>> graph = cg.Graph('"dose[-1]" -> {cd4 dose}; cd4 -> dose -> health; cd4 <-> health')
    >>> cg.Longitudinal(graph, "patient", "visit", "dose", "health").before
    ('cd4',)
    """

    graph: Graph
    unit: str
    period: str
    treatment: str = field()
    outcome: str = field()
    strategy: ClassVar[str] = "longitudinal"

    def __post_init__(self) -> None:
        if not isinstance(self.graph, Graph):
            kind = type(self.graph).__name__
            raise GraphError(f"Expected a Graph, not a {kind}: use cg.Graph(source).")
        roles = [self.unit, self.period, self.treatment, self.outcome]
        if not all(isinstance(name, str) for name in roles) or len(set(roles)) < len(roles):
            raise MethodError(
                f"unit, period, treatment and outcome must name four columns, not {roles}."
            )
        for name in roles[2:]:
            if name not in self._period.parents:
                self.graph.select(name)
            if name not in self._measured:
                raise NotIdentifiable(f"{name} is unmeasured or lagged. Name a measured column.")
        if self.unit in self._measured:
            raise GraphError(
                f"{self.unit} labels the units, and cannot be adjusted for. Declare it latent, or "
                "take it out of the graph."
            )
        if problem := self.problem():
            raise NotIdentifiable(
                f"The effect of a plan for {self.treatment} on {self.outcome} is not identified. "
                + problem
            )

    @property
    def covariates(self) -> tuple[str, ...]:
        """The measured columns whose past is adjusted for, besides the treatment and outcome."""
        idle = self._marked("selected") - self._unrolled_causes(self.outcome)
        return tuple(sorted(self._measured - idle - {self.treatment, self.outcome, self.period}))

    @property
    def before(self) -> tuple[str, ...]:
        """The columns whose value in a period is known before that period's treatment."""
        later = self._period.descendants([self.treatment])
        outcome = {self.outcome} & self._period.ancestors([self.treatment])
        return tuple(sorted({*self.covariates, *outcome} - later))

    @property
    def affected(self) -> set[str]:
        """The columns that the treatment affects, in its own period or a later one."""
        return {unlagged(node)[0] for node in self._unrolled.descendants([self._steps[0]])}

    @property
    def is_immediate(self) -> bool:
        """Whether the treatment can affect the outcome of its own period."""
        return self.outcome in self._period.descendants([self.treatment])

    @property
    def columns(self) -> tuple[str, ...]:
        return self.unit, self.period, self.treatment, self.outcome, *self.covariates

    def reach(self, target: str) -> str:
        return only_selected(self._marked("selected"))

    @property
    def assumptions(self) -> tuple[str, ...]:
        return (
            "No hidden confounding in any period: among units with the same measured past, nothing "
            f"else influences both {self.treatment} and the last {self.outcome}.",
            f"Dropout at random: among such units, leaving says nothing more about {self.outcome}.",
            FOLLOWABLE,
            NO_INTERFERENCE,
        )

    def summary(self) -> str:
        return (
            f"The effect of a plan for {self.treatment} on {self.outcome} in the last "
            f"{self.period} is identified by adjusting, in each {self.period}, for the unit's "
            "measured past."
        )

    def reasoning(self) -> list[str]:
        a, y = self.treatment, self.outcome
        own = f"the same period's {listing(self.before, 20)}, and for " * bool(self.before)
        return [
            f"Formula:\n  Q = {y} after the last period, and then, going back one period at a time,"
            f"\n  Q = E[Q | the measured past, {a} as the plan sets it, no dropout]\n"
            f"In words: predict {y} with the last treatment set by the plan, carry that prediction "
            f"back to the start, and average it. {FEEDBACK}",
            f"Each period's {a} is adjusted for {own}{listing([a, *self.covariates], 20)} in all "
            f"earlier periods, with {y} where it was recorded. Hidden nodes are taken to persist, "
            "so the distant past can matter although the graph draws no arrow from it.",
            f"The effect is about all units that started, had none dropped out{self.reach('ate')}.",
        ]

    def problem(self, reads: Set[str] = frozenset(), *, sees_outcomes: bool = True) -> str | None:
        """A back door that stays open, for rules that read these columns; None if there is none."""
        dag, steps, selected = self._unrolled, self._steps, self._marked("selected")
        if chosen := selected & self.affected:
            return f"The rows were selected on {min(chosen)}, an effect of the treatment."
        seen = {*self.covariates, self.treatment, *[self.outcome] * sees_outcomes}
        known = {
            step: {
                node
                for node, (name, lag) in self._places.items()
                if name in seen and lag >= unlagged(step)[1] + (name not in self.before)
            }
            for step in steps
        }
        rules = {a: {node for node in known[a] if self._places[node][0] in reads} for a in steps}
        fixed = {
            node for node, (name, _) in self._places.items() if name in {*selected, self.period}
        }
        for at, step in enumerate(steps):
            cut = under_plan(dag, steps[at:], rules)
            if path := open_path(cut, {step}, {self.outcome}, known[step] | fixed):
                return still_open(cut, path)
        return None

    def to_dict(self) -> dict[str, Any]:
        names = ("strategy", "unit", "period", "treatment", "outcome")
        return {name: getattr(self, name) for name in names} | {
            "covariates": list(self.covariates),
            "assumptions": list(self.assumptions),
            "graph": self.graph.to_dagitty(),
        }

    def to_svg(self) -> str:
        """The graph of one period as an `<svg>` element, with each node's role marked."""
        roles = {
            "treatment": {self.treatment},
            "outcome": {self.outcome},
            "adjusted": {*self.covariates},
        }
        nodes = self.graph.nodes
        return self.graph.to_svg(
            {role: [n for n in nodes if unlagged(n)[0] in names] for role, names in roles.items()}
        )

    def _marked(self, mark: str) -> set[str]:
        return {unlagged(node)[0] for node in self.graph.marks[mark]}

    def _unrolled_causes(self, name: str) -> set[str]:
        return {unlagged(node)[0] for node in self._unrolled.ancestors([name])}

    @cached_property
    def _measured(self) -> set[str]:
        return set(self._period.parents) - self._marked("latent")

    @cached_property
    def _arrows(self) -> list[tuple[str, str, int]]:
        """Each arrow's cause and effect, and the periods that it spans."""
        found = []
        for edge in self.graph.edges:
            (cause, earlier), (effect, later) = map(unlagged, edge)
            if earlier < later:
                raise GraphError(
                    f"The arrow {' -> '.join(edge)} points back in time. Turn it round."
                )
            found.append((cause, effect, earlier - later))
        return found

    @cached_property
    def _period(self) -> Dag:
        names = sorted({unlagged(node)[0] for node in self.graph.nodes})
        dag = Dag.from_edges(names, [(a, b) for a, b, span in self._arrows if not span], ())
        dag.order()
        return dag

    @cached_property
    def _lags(self) -> range:
        """Enough periods, the first one first, for a path to take every lagged arrow."""
        spans = {(cause, span) for cause, _, span in self._arrows}
        return range(min(sum(span for _, span in spans), 100) + 2, -1, -1)

    @cached_property
    def _places(self) -> dict[str, tuple[str, int]]:
        return {lagged(n, lag): (n, lag) for n in self._period.parents for lag in self._lags}

    @property
    def _steps(self) -> list[str]:
        return [lagged(self.treatment, lag) for lag in self._lags if lag or self.is_immediate]

    @cached_property
    def _unrolled(self) -> Dag:
        """The graph over several periods, with the hidden nodes persisting."""
        arrows = [*self._arrows, *((name, name, 1) for name in self._marked("latent"))]
        edges = [
            (lagged(cause, lag + span), lagged(effect, lag))
            for cause, effect, span in arrows
            for lag in self._lags[span:]
        ]
        hidden = {f"{UNNAMED}{at}": pair for at, pair in enumerate(self.graph.bidirected)}
        for cause, pair in hidden.items():
            edges += [(cause, lagged(unlagged(end)[0], lag)) for end in pair for lag in self._lags]
        return Dag.from_edges([*self._places, *hidden], edges, ())
