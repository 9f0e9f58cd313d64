"""From a graph, or a design, to the question that data can answer. It knows nothing of data.

Mediation, plans and the ID algorithm are imported when they are asked for, as few studies do.
"""

from collections.abc import Iterable, Iterator, Sequence, Set
from typing import Any, Literal, get_args

from causalgraph.errors import GraphError, MethodError, NotIdentifiable, listing, require_choice
from causalgraph.graph import Graph, require_graph
from causalgraph.identification.criteria import Backdoor
from causalgraph.identification.estimand import Estimand, FrontDoor, Instrumental, Strategy
from causalgraph.identification.question import Discontinuity, Panel, Question

__all__ = [
    "Discontinuity",
    "Estimand",
    "Panel",
    "Question",
    "adjustment_problem",
    "adjustment_sets",
    "identify",
]

_OF_ONE_TREATMENT = {"backdoor": Estimand, "frontdoor": FrontDoor, "instrument": Instrumental}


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
    if strategy is not None:
        require_choice("strategy", strategy, get_args(Strategy))
    if not isinstance(adjust, Iterable) or (
        isinstance(adjust, str) and adjust not in ("optimal", "minimal")
    ):
        raise MethodError(f"adjust={adjust!r} must be 'optimal', 'minimal' or a list of names.")
    is_plan = isinstance(treatment, list | tuple)
    named: list[Any] = [*treatment] if is_plan and treatment else [treatment]
    treatments, outcome = _ends(graph, named, outcome)
    backdoor = Backdoor(graph, treatments[0], outcome)
    given = None if isinstance(adjust, str) else graph.select(adjust)
    if given is not None:
        strategy = strategy or "backdoor"
    if given is not None and strategy == "general":
        raise MethodError("strategy='general' finds its own formula. Leave adjust out.")
    minimal = given is None and adjust == "minimal"
    if through is not None:
        from causalgraph.identification.mediation import find_mediation

        if is_plan or strategy not in (None, "backdoor"):
            raise MethodError(
                "through takes one treatment, and works by adjustment. Name one, and no strategy."
            )
        return find_mediation(backdoor, graph.select(through), given, minimal)
    if is_plan and strategy in ("frontdoor", "instrument"):
        raise MethodError(f"strategy={strategy!r} takes one treatment. Name one, or leave it out.")

    def find(strategy: Strategy) -> Estimand:
        if strategy == "general":
            from causalgraph.identification.general import find_general

            return find_general(graph, treatments, outcome)
        if is_plan:
            from causalgraph.identification.plans import find_sequence

            return find_sequence(graph, treatments, outcome, given, minimal)
        return _OF_ONE_TREATMENT[strategy].find(backdoor, given, minimal)

    reasons, every = [], ("backdoor", "general") if is_plan else get_args(Strategy)
    for each in [strategy] if strategy else every:
        try:
            return find(each)
        except NotIdentifiable as refusal:
            reasons.append(str(refusal))
    if not is_plan and strategy in (None, "backdoor"):
        reasons.insert(1, backdoor.advice())  # takes searches, so not until all have failed
    if not is_plan and (selected := listing(sorted(backdoor.selected))):
        reasons.insert(0, f"The rows were selected on {selected}, which holds it fixed.")
        if not backdoor.selected.isdisjoint(backdoor.affected):
            reasons.append("Use rows that were not selected on an effect of the treatment.")
    how = "" if given is None else f" by adjusting for {listing(sorted(given)) or 'nothing'}"
    raise NotIdentifiable(
        f"The effect of {listing(treatments)} on {outcome} is not identified{how}. "
        + " ".join(reasons)
    )


def adjustment_sets(
    graph: Graph, treatment: str | None = None, outcome: str | None = None
) -> Iterator[tuple[str, ...]]:
    """Every minimal valid adjustment set, lazily; none if no set is valid.

    >>> list(cg.adjustment_sets(cg.Graph("t <- a -> b -> y; t -> y"), "t", "y"))
    [('b',), ('a',)]
    """
    (treatment,), outcome = _ends(graph, [treatment], outcome)
    return (tuple(sorted(each)) for each in Backdoor(graph, treatment, outcome).all_minimal())


def adjustment_problem(estimand: Estimand, extra: Iterable[str]) -> str | None:
    """Why the estimand would fail with `extra` columns held fixed too, or None if it would not.

    The graph can say nothing of a column that is not in it, so those are passed over.

    >>> estimand = cg.identify(cg.Graph("t -> m -> y; sex -> t"), "t", "y")
    >>> adjustment_problem(estimand, ["sex"])
    >>> adjustment_problem(estimand, ["m"])
    'm is a mediator, on the path t -> m -> y: holding it fixed would remove part of the effect.'
    """
    added = {extra} if isinstance(extra, str) else set(extra)
    return estimand.problem(added.intersection(estimand.graph.nodes))


def _ends(
    graph: Graph, named: Sequence[str | None], outcome: str | None
) -> tuple[tuple[str, ...], str]:
    """The treatments and the outcome, checked, with the graph's marks for those not named."""
    require_graph(graph)
    treatments = tuple(_end(graph, name, "treatment", "exposure") for name in named)
    outcome = _end(graph, outcome, "outcome", "outcome")
    if outcome in treatments:
        raise GraphError(f"{outcome!r} is both the treatment and the outcome. Name two nodes.")
    if len(set(treatments)) < len(treatments):
        raise GraphError(f"The treatments {list(treatments)} repeat a node. Name each once.")
    return treatments, outcome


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
