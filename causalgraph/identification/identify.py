"""Choosing a strategy, and refusing when there is none."""

from collections.abc import Iterable, Iterator, Sequence, Set
from typing import Any, Literal, get_args

from causalgraph.errors import GraphError, MethodError, NotIdentifiable, listing, suggestion
from causalgraph.graph import Graph
from causalgraph.graph.d_separation import d_connected, open_path
from causalgraph.identification.backdoor import Backdoor
from causalgraph.identification.districts import hedge
from causalgraph.identification.estimand import Estimand, Pathway, Strategy
from causalgraph.identification.frontdoor import find_frontdoor
from causalgraph.identification.general import General
from causalgraph.identification.instruments import find_instruments
from causalgraph.identification.mediation import identify_mediation
from causalgraph.identification.sequential import identify_sequence

STRATEGIES: tuple[Strategy, ...] = get_args(Strategy)
_LACKING = {
    "frontdoor": "No front door: no measured mediators carry the whole effect while sharing no "
    "open back door with the treatment or the outcome.",
    "instrument": "No instrument: no measured node moves with the treatment while reaching the "
    "outcome only through it.",
}


def identify(
    graph: Graph,
    treatment: str | Sequence[str] | None = None,
    outcome: str | None = None,
    *,
    through: str | Sequence[str] | None = None,
    adjust: Literal["optimal", "minimal"] | list[str] | tuple[str, ...] | Set[str] = "optimal",
    strategy: Strategy | None = None,
) -> Estimand:
    """How the effect of `treatment` on `outcome` can be had from data, or `NotIdentifiable`.

    The two default to the graph's `[exposure]` and `[outcome]` marks. `adjust` is "optimal",
    "minimal" or a list of names, which is checked. `strategy` is "backdoor", "frontdoor",
    "instrument" or "general": by default the first that applies, and "backdoor" with a list of
    names. A list of treatments asks for the effect of a plan that sets them all, and `through`
    for the direct and indirect effects through one mediator or several.

    >>> graph = cg.Graph("age -> {quit weight}; height -> weight; quit -> weight")
    >>> cg.identify(graph, "quit", "weight").adjustment
    ('age', 'height')
    >>> cg.identify(cg.Graph("z -> t -> y; t <-> y"), "t", "y").instruments
    ('z',)
    """
    if strategy is not None and strategy not in STRATEGIES:
        raise MethodError(
            f"strategy={strategy!r} is not one of {STRATEGIES}.{suggestion(strategy, STRATEGIES)}"
        )
    if not isinstance(adjust, Iterable) or (
        isinstance(adjust, str) and adjust not in ("optimal", "minimal")
    ):
        raise MethodError(f"adjust={adjust!r} must be 'optimal', 'minimal' or a list of names.")
    is_plan = isinstance(treatment, list | tuple)
    named: list[Any] = [*treatment] if is_plan and treatment else [treatment]
    backdoor, *_ = [_backdoor(graph, name, outcome) for name in named]
    given = None if isinstance(adjust, str) else graph.select(adjust)
    if given is not None:
        strategy = strategy or "backdoor"
    if given is not None and strategy == "general":
        raise MethodError("strategy='general' finds its own formula. Leave adjust out.")
    minimal = given is None and adjust == "minimal"
    if through is not None:
        if is_plan or strategy not in (None, "backdoor"):
            raise MethodError(
                "through takes one treatment, and works by adjustment. Name one, and no strategy."
            )
        ends = backdoor.treatment, backdoor.outcome
        return identify_mediation(graph, *ends, graph.select(through), given, minimal)
    if is_plan:
        return _plan(graph, tuple(named), backdoor.outcome, strategy, given, minimal)
    tried = (strategy,) if strategy else STRATEGIES
    for each in tried:
        if estimand := _attempt(backdoor, each, given, minimal):
            return estimand
    reasons = [_why_not(backdoor, each, given) for each in tried]
    if selected := listing(sorted(backdoor.selected)):
        reasons.insert(0, f"The rows were selected on {selected}, which holds it fixed.")
        if not backdoor.selected.isdisjoint(backdoor.affected):
            reasons.append("Use rows that were not selected on an effect of the treatment.")
    how = "" if given is None else f" by adjusting for {listing(sorted(given)) or 'nothing'}"
    raise NotIdentifiable(
        f"The effect of {backdoor.treatment} on {backdoor.outcome} is not identified{how}. "
        + " ".join(reasons)
    )


def adjustment_sets(
    graph: Graph, treatment: str | None = None, outcome: str | None = None
) -> Iterator[tuple[str, ...]]:
    """Every minimal valid adjustment set, lazily; none if no set is valid.

    >>> list(cg.adjustment_sets(cg.Graph("t <- a -> b -> y; t -> y"), "t", "y"))
    [('b',), ('a',)]
    """
    return (tuple(sorted(each)) for each in _backdoor(graph, treatment, outcome).all_minimal())


def adjustment_problem(estimand: Estimand, extra: Iterable[str]) -> str | None:
    """Why the estimand would fail with `extra` columns held fixed too, or None if it would not.

    The graph can say nothing of a column that is not in it, so those are passed over.

    >>> estimand = cg.identify(cg.Graph("t -> m -> y; sex -> t"), "t", "y")
    >>> adjustment_problem(estimand, ["sex"])
    >>> adjustment_problem(estimand, ["m"])
    'm is a mediator, on the path t -> m -> y: holding it fixed would remove part of the effect.'
    """
    graph = estimand.graph
    added = {extra} if isinstance(extra, str) else set(extra)
    if isinstance(estimand, Pathway):
        return estimand.problem(added.intersection(graph.nodes))
    given = added.union(estimand.adjustment).intersection(graph.nodes)
    backdoor = Backdoor(graph, estimand.treatment, estimand.outcome)
    if estimand.strategy == "backdoor":
        return backdoor.problem(given)
    if problem := _unusable_covariate(backdoor, given):
        return problem
    if used := given.intersection(estimand.instruments):
        return f"{min(used)} is an instrument: held fixed, it cannot move the treatment."
    given |= backdoor.selected
    if estimand.strategy == "instrument":
        dag, sources, ends = backdoor.dag, set(estimand.instruments), {estimand.outcome}
        if sources.isdisjoint(d_connected(dag, [estimand.treatment], given)):
            return f"With {listing(sorted(added))} held fixed, no instrument moves the treatment."
    else:
        sources, ends = set(estimand.mediators), {estimand.treatment, estimand.outcome}
        dag = graph.dag.cut(sources | {estimand.treatment})
    path = open_path(dag, sources, ends, given)
    return f"The path {dag.format_path(path)} would be opened." if path else None


def _backdoor(graph: Graph, treatment: str | None, outcome: str | None) -> Backdoor:
    if not isinstance(graph, Graph):
        raise GraphError(f"Expected a Graph, not a {type(graph).__name__}: use cg.Graph(source).")
    treatment = _end(graph, treatment, "treatment", "exposure")
    outcome = _end(graph, outcome, "outcome", "outcome")
    if treatment == outcome:
        raise GraphError(f"{treatment!r} is both the treatment and the outcome. Name two nodes.")
    return Backdoor(graph, treatment, outcome)


def _end(graph: Graph, name: str | None, role: str, mark: str) -> str:
    if name is None:
        if len(marked := graph.marks[mark]) != 1:
            raise GraphError(
                f"Name the {role}: the graph marks {listing(marked) or 'no node'} as [{mark}], "
                "and exactly one is needed."
            )
        name = marked[0]
    graph.select([name])
    if name not in graph.measured:
        raise NotIdentifiable(f"The {role} {name} is declared unmeasured. Name a measured node.")
    return name


def _plan(
    graph: Graph,
    treatments: tuple[str, ...],
    outcome: str,
    strategy: Strategy | None,
    given: Set[str] | None,
    minimal: bool,
) -> Estimand:
    """The estimand of several treatments: by the sequential backdoor, or else the ID algorithm."""
    if len(set(treatments)) < len(treatments):
        raise GraphError(f"The treatments {list(treatments)} repeat a node. Name each once.")
    if strategy in _LACKING:
        raise MethodError(f"strategy={strategy!r} takes one treatment. Name one, or leave it out.")
    reasons = []
    if strategy != "general":
        try:
            return identify_sequence(graph, treatments, outcome, given, minimal)
        except NotIdentifiable as error:
            reasons.append(str(error))
    if strategy != "backdoor":
        if not (reason := hedge(graph, set(treatments), outcome)):
            return General(graph, listing(treatments), outcome, "general", several=treatments)
        reasons.append(reason)
    raise NotIdentifiable(
        f"The effect of {listing(treatments)} on {outcome} is not identified. {' '.join(reasons)}"
    )


def _attempt(
    backdoor: Backdoor, strategy: Strategy, given: Set[str] | None, minimal: bool
) -> Estimand | None:
    question = backdoor.graph, backdoor.treatment, backdoor.outcome, strategy
    if strategy == "general":
        is_hedged = hedge(backdoor.graph, {backdoor.treatment}, backdoor.outcome)
        return None if is_hedged else General(*question)
    if strategy == "backdoor":
        if given is None:
            given = backdoor.minimal() if minimal else backdoor.optimal()
        elif backdoor.problem(given):
            return None
        return None if given is None else Estimand(*question, tuple(sorted(given)))
    if given and (problem := _unusable_covariate(backdoor, given)):
        raise NotIdentifiable(f"{problem} Leave it out of adjust.")
    if backdoor.biasing or backdoor.selected & backdoor.affected:
        return None
    find = find_frontdoor if strategy == "frontdoor" else find_instruments
    if (found := find(backdoor, given)) is None:
        return None
    if given is None and not minimal:
        # A selected cause of the outcome may still vary, as age does among the over-fifties.
        causes = backdoor.selected & backdoor.allowed & backdoor.dag.ancestors([backdoor.outcome])
        found = found[0], found[1] | causes
    nodes, held = (tuple(sorted(part)) for part in found)
    if strategy == "frontdoor":
        return Estimand(*question, held, mediators=nodes)
    return Estimand(*question, held, instruments=nodes)


def _unusable_covariate(backdoor: Backdoor, given: Set[str]) -> str | None:
    """Front doors and instruments allow no covariate that the treatment affects."""
    if barred := given - backdoor.allowed:
        return backdoor.why_barred(min(barred))
    if affected := given & backdoor.affected:
        return f"{min(affected)} is an effect of the treatment."
    return None


def _why_not(backdoor: Backdoor, strategy: Strategy, given: Set[str] | None) -> str:
    if strategy == "general":
        return hedge(backdoor.graph, {backdoor.treatment}, backdoor.outcome) or ""
    if strategy in _LACKING:
        return _LACKING[strategy]
    if (valid := backdoor.minimal()) is None:
        general = f"No adjustment set is valid. {backdoor.obstacle()}"
    else:
        general = f"Adjusting for {listing(sorted(valid)) or 'nothing'} would be valid."
    return general if given is None else f"{backdoor.problem(given)} {general}"
