"""Plans: several treatments, or one that is decided anew in each period.

Both rest on the sequential backdoor criterion (Pearl and Robins 1995). Each treatment's history
must close its back doors to the outcome, in the graph where the later treatments are set by the
plan: they have no causes but the nodes that their rules read (Dawid and Didelez 2010). If any
histories do, all the measured ancestors that come early enough do, so no search is needed.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from itertools import permutations
from typing import ClassVar

from causalgraph.errors import GraphError, MethodError, NotIdentifiable, listing
from causalgraph.graph import Graph, require_graph
from causalgraph.graph.dag import UNNAMED, Dag
from causalgraph.identification.criteria import Criterion, selected_late
from causalgraph.identification.estimand import Estimand, Given, given_that, symbols
from causalgraph.identification.question import (
    NO_INTERFERENCE,
    Question,
    bulleted,
    check_columns,
    only_selected,
)
from causalgraph.parallel import cached_property

Reads = Mapping[str, Set[str]]  # by treatment, the nodes that its rules read
History = tuple[str, tuple[str, ...]]  # a treatment, and what is adjusted for before it

_MOST_REORDERED = 4  # treatments whose every order is tried
_LAGGED = re.compile(r"(.+?)\s*\[\s*[-\u2212]\s*(\d{1,2})\s*\]")

OVERLAP = "Overlap: a unit that has followed a plan so far has a chance to follow its next step."
RULES_FAIL = "The effect of these rules is not identified, though that of fixed levels is."
FEEDBACK = (
    "One regression cannot do this where an earlier treatment affects a confounder of a later one: "
    "leaving the confounder out biases the later effect, and holding it fixed the earlier one."
)


def _criteria(
    dag: Dag, order: Sequence[str], outcome: str, fixed: Set[str], reads: Reads
) -> Iterator[tuple[str, Criterion]]:
    """Each treatment with its criterion, in which the earlier ones are fixed, the later planned."""
    for step, treatment in enumerate(order):
        causes = {**dag.parents, **{a: sorted(reads.get(a, ())) for a in order[step + 1 :]}}
        edges = [(cause, node) for node in causes for cause in causes[node] if cause != treatment]
        planned = Dag.from_edges(causes, edges)
        yield treatment, Criterion(planned, {treatment}, {outcome}, {*fixed, *order[:step]})


@dataclass(frozen=True, repr=False)
class Sequential(Estimand):
    """The effect of a plan that sets several treatments.

    >>> graph = cg.Graph("a0 -> {l1 a1 y}; l1 -> a1 -> y; l1 <-> y")
    >>> cg.identify(graph, ["a0", "a1"], "y").histories
    {'a0': (), 'a1': ('l1',)}
    """

    steps: tuple[History, ...] = ()
    _recorded = *Estimand._recorded, "treatments", "histories"

    @property
    def histories(self) -> dict[str, tuple[str, ...]]:
        return dict(self.steps)

    @property
    def formula(self) -> str:
        factors, known = [], list[str]()
        for treatment, history in self.steps:
            if new := symbols([node for node in history if node not in known]):
                factors.append(f"P({given_that(new, symbols(known, 'the past'))}) ")
            known = list(dict.fromkeys([*known, *history, treatment]))
        over = f"sum over {symbols(self.adjustment)} of " if self.adjustment else ""
        mean = f"E[{self.outcome} | {symbols(known, 'the past')}]"
        return f"{self._interventional_mean} = {over}{''.join(factors)}{mean}"

    @property
    def assumptions(self) -> tuple[str, ...]:
        return (
            "No hidden confounding at any step: among units alike in a treatment's history and in "
            f"the earlier treatments, nothing else influences both it and {self.outcome}.",
            OVERLAP,
            NO_INTERFERENCE,
        )

    def summary(self) -> str:
        return (
            f"The effect of a plan for {self.treatment} on {self.outcome} is identified by "
            "adjusting each treatment for its own history (sequential backdoor criterion)."
        )

    def reasoning(self) -> list[str]:
        lines = [f"{name}: {listing(history, 20) or 'nothing'}" for name, history in self.steps]
        return [
            f"Formula:\n  {self.formula}\nIn words: start at the last treatment, predict "
            f"{self.outcome} with it set by the plan, and carry that prediction back, one "
            f"treatment at a time. {FEEDBACK}",
            bulleted("Adjusted for before each treatment, besides the earlier ones:", lines),
            *self._on_selection(),
        ]

    def with_rules(self, reads: Reads) -> Sequential:
        """The estimand for plans whose rules read these nodes, which may take more adjustment."""
        order = list(self.histories)
        for step, treatment in enumerate(order):
            own = self.graph.select(reads[treatment])
            later = self.graph.dag.descendants(order[step:])
            if barred := own & (later | {self.outcome}) or own - self.graph.measured:
                raise MethodError(
                    f"The rule for {treatment} reads {min(barred)}, which is not known before it. "
                    "Name a measured node that neither it nor a later treatment affects."
                )
        kept = {name: {*history, *reads[name]} for name, history in self.steps}
        try:
            steps = tuple(_histories(self.graph, order, self.outcome, reads, kept))
        except NotIdentifiable as error:
            raise NotIdentifiable(f"{RULES_FAIL} {error}") from None
        return replace(self, steps=steps, adjustment=steps[-1][1])

    def problem(self, extra: Set[str] = frozenset()) -> str | None:
        order, dag = list(self.histories), self.graph.dag
        if problem := self._not_baseline(extra):
            return problem
        criteria = _criteria(dag, order, self.outcome, {*extra, *self.graph.marks["selected"]}, {})
        for step, (treatment, criterion) in enumerate(criteria):
            history = set(self.steps[step][1])
            if late := dag.descendants(order[step:]) & history.union(order[:step]):
                return f"{min(late)} does not come before {treatment}."
            if problem := criterion.problem(history):
                return problem
        return None


def find_sequence(
    graph: Graph, treatments: tuple[str, ...], outcome: str, given: Given, minimal: bool
) -> Sequential:
    """The estimand, adjusting for the nodes `given` if they are stated."""
    if problem := selected_late(set(graph.marks["selected"]), graph.dag.descendants(treatments)):
        raise NotIdentifiable(problem)
    after = {name: graph.dag.descendants([name]) - {name} for name in treatments}
    first = list(treatments)
    if not _is_causal(first, after):  # a cause has more descendants than its effect
        first.sort(key=lambda name: -len(after[name]))
    refusals = []
    for order in permutations(first) if len(first) <= _MOST_REORDERED else [tuple(first)]:
        if _is_causal(order, after):
            try:
                steps = tuple(_histories(graph, order, outcome, {}, {}, given, minimal))
            except NotIdentifiable as error:
                refusals.append(error)
                continue
            ends = graph, listing(treatments), outcome
            return Sequential(*ends, "sequential", steps[-1][1], several=treatments, steps=steps)
    raise refusals[0]


def _is_causal(order: Sequence[str], after: Reads) -> bool:
    return all(after[name].isdisjoint(order[:step]) for step, name in enumerate(order))


def _histories(
    graph: Graph,
    order: Sequence[str],
    outcome: str,
    reads: Reads,
    kept: Reads,
    given: Given = None,
    minimal: bool = False,
) -> Iterator[History]:
    """Each treatment's history, which holds the one before it and the nodes that are `kept`."""
    selected, history = set(graph.marks["selected"]), set[str]()
    measured = graph.measured - {outcome, *order} - (selected - graph.dag.ancestors([outcome]))
    criteria = _criteria(graph.dag, order, outcome, selected, reads)
    for step, (treatment, criterion) in enumerate(criteria):
        history |= set(kept.get(treatment, ())).difference(order)
        relevant = criterion.dag.ancestors({treatment, outcome, *criterion.fixed, *history})
        early = measured - graph.dag.descendants(order[step:])
        usable: Set[str] = early & (relevant if given is None else given)
        if problem := criterion.problem(history | usable):
            raise NotIdentifiable(f"No history serves {treatment}. {problem}")
        if minimal:
            usable = criterion.separator(usable, given=history) or set()
        elif given is None:
            usable = criterion.prognostic(history | usable)
        history |= usable
        yield treatment, tuple(sorted(history))
    if given and (unused := given - history - selected):
        raise NotIdentifiable(
            f"{min(unused)} is not a measured covariate from before a treatment. Leave it out of "
            "adjust."
        )


def lagged(name: str, lag: int) -> str:
    """The name of a column so many periods earlier."""
    return f"{name}[-{lag}]" if lag else name


def unlagged(node: str) -> tuple[str, int]:
    """A node's column, and how many periods earlier it is."""
    return (found[1], int(found[2])) if (found := _LAGGED.fullmatch(node)) else (node, 0)


def _columns(nodes: Iterable[str]) -> set[str]:
    return {unlagged(node)[0] for node in nodes}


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
    _recorded = "unit", "period", "treatment", "outcome", "covariates", "graph"

    def __post_init__(self) -> None:
        require_graph(self.graph)
        check_columns([self.unit, self.period, self.treatment, self.outcome])
        for name in (self.treatment, self.outcome):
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
        idle = self._marked("selected") - _columns(self._unrolled.ancestors([self.outcome]))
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
        return _columns(self._unrolled.descendants([self._steps[0]]))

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
            OVERLAP,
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
        own = f"the same period's {listing(self.before, 20)}, and for " if self.before else ""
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
        steps, selected, places = self._steps, self._marked("selected"), self._places
        if problem := selected_late(selected, self.affected):
            return problem
        seen = {*self.covariates, self.treatment, *([self.outcome] if sees_outcomes else [])}
        # Of a treatment's own period, only the columns that come before it are known.
        delay = dict.fromkeys(seen, 1) | dict.fromkeys(seen.intersection(self.before), 0)
        end = len(self._lags)
        known = {
            step: {lagged(n, lag) for n in seen for lag in range(places[step][1] + delay[n], end)}
            for step in steps
        }
        rules = {a: {node for node in known[a] if places[node][0] in reads} for a in steps}
        fixed = {node for node, (name, _) in places.items() if name in {*selected, self.period}}
        for step, criterion in _criteria(self._unrolled, steps, self.outcome, fixed, rules):
            if problem := criterion.problem(known[step]):
                return problem
        return None

    def to_svg(self) -> str:
        """The graph of one period as an `<svg>` element, with each node's role marked."""
        roles = {
            "treatment": [self.treatment],
            "outcome": [self.outcome],
            "adjusted": self.covariates,
        }
        nodes = self.graph.nodes
        return self.graph.to_svg(
            {role: [n for n in nodes if unlagged(n)[0] in names] for role, names in roles.items()}
        )

    def _marked(self, mark: str) -> set[str]:
        return _columns(self.graph.marks[mark])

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
        """The arrows within one period."""
        edges = [(cause, effect) for cause, effect, span in self._arrows if not span]
        dag = Dag.from_edges(sorted(_columns(self.graph.nodes)), edges)
        dag.order()  # refuses a cycle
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
        return Dag.from_edges([*self._places, *hidden], edges)
