"""Direct and indirect effects, and the covariates that identify them.

Natural effects need baseline covariates that close the treatment's back doors to the mediators and
the outcome, and the mediators' back doors to the outcome (Shpitser and VanderWeele 2011). Where the
last takes a node that the treatment affects, they are not identified, but their interventional
analogues are (VanderWeele, Vansteelandt and Robins 2014).
"""

from __future__ import annotations

from collections.abc import Set
from dataclasses import dataclass
from typing import Literal

from causalgraph.errors import GraphError, NotIdentifiable, listing
from causalgraph.identification.criteria import Backdoor, Criterion, selected_late
from causalgraph.identification.estimand import Estimand, Given, adjusting_for, given_that, symbols
from causalgraph.identification.question import NO_INTERFERENCE


@dataclass(frozen=True, repr=False)
class Mediation(Estimand):
    """An effect split into the part that passes through `mediators`, and the rest.

    `confounders` are the causes of a mediator and the outcome that the treatment affects.

    >>> graph = cg.Graph("age -> {t m y}; t -> {l m y}; l -> {m y}; m -> y")
    >>> estimand = cg.identify(graph, "t", "y", through="m")
    >>> estimand.mediation, estimand.adjustment, estimand.confounders
    ('interventional', ('age',), ('l',))
    """

    confounders: tuple[str, ...] = ()
    _recorded = *Estimand._recorded, "treatments", "mediation", "confounders"

    @property
    def mediation(self) -> Literal["natural", "interventional"]:
        return "interventional" if self.confounders else "natural"

    @property
    def columns(self) -> tuple[str, ...]:
        return *super().columns, *self.confounders

    @property
    def formula(self) -> str:
        t, y, m = self.treatment, self.outcome, symbols(self.mediators, "mediators")
        x, late = symbols(self.adjustment), symbols(self.confounders, "confounders")
        laws = [(x, x), (late, given_that(late, f"{t} = a", x)), (m, given_that(m, f"{t} = b", x))]
        over = ", ".join(names for names, _ in laws if names)
        factors = " ".join(f"P({law})" for names, law in laws if names)
        mean = given_that(y, f"{t} = a", m, late, x)
        return f"E[Y(a, M(b))] = sum over {over} of {factors} E[{mean}]"

    @property
    def assumptions(self) -> tuple[str, ...]:
        t, y, m = self.treatment, self.outcome, listing(self.mediators)
        alike, held = self._among_alike, listing([*self.adjustment, t, *self.confounders])
        natural = f"Nothing that {t} affects influences both {m} and {y}, measured or not."
        return (
            f"No hidden confounding of the treatment: {alike}nothing else influences both {t} and "
            f"either {m} or {y}.",
            f"No hidden confounding of the mediator: among units alike in {held}, nothing else "
            f"influences both {m} and {y}. Randomising {t} does not ensure this.",
            *([] if self.confounders else [natural]),
            f"Overlap: {alike}both levels of {t} can occur, and the values that {m} takes without "
            "the treatment can also occur with it.",
            NO_INTERFERENCE,
        )

    def summary(self) -> str:
        return (
            f"The {self.mediation} direct and indirect effects of {self.treatment} on "
            f"{self.outcome}, through {listing(self.mediators)}, are identified "
            f"{adjusting_for(self.adjustment + self.confounders)}."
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
        criteria = _Criteria(self._backdoor(), set(self.mediators))
        baseline = extra | set(self.adjustment)
        if late := criteria.late.intersection(self.confounders):
            return f"{min(late)} is an effect of a mediator."
        return self._not_baseline(baseline) or criteria.problem(baseline, set(self.confounders))

    def _roles(self) -> dict[str, tuple[str, ...]]:
        return super()._roles() | {"adjusted": (*self.adjustment, *self.confounders)}


class _Criteria:
    """The two criteria of mediation: for the treatment's back doors, and for the mediators'."""

    def __init__(self, backdoor: Backdoor, mediators: Set[str]) -> None:
        dag, selected = backdoor.graph.dag, backdoor.selected
        treatment, outcome = backdoor.causes, backdoor.effects
        self.first = Criterion(dag.cut(treatment), treatment, mediators | outcome, selected)
        self.second = Criterion(dag.cut(mediators), mediators, outcome, selected | treatment)
        self.selection = selected_late(selected, backdoor.affected)
        self.late = dag.descendants(mediators)
        upstream = dag.ancestors(outcome | selected) & backdoor.graph.measured
        self.baseline = upstream - backdoor.affected - (selected - dag.ancestors(outcome))
        self.between = (upstream & backdoor.affected) - self.late - treatment

    def confounders(self, baseline: Set[str]) -> set[str]:
        """The effects of the treatment that it takes to close the mediators' back doors."""
        found = self.second.separator(self.between, given=baseline)
        return self.between if found is None else found

    def problem(self, baseline: Set[str], confounders: Set[str]) -> str | None:
        """A back door that these covariates leave open, in words."""
        return (
            self.selection
            or self.first.problem(baseline)
            or self.second.problem(baseline | confounders)
        )


def find_mediation(
    backdoor: Backdoor, mediators: Set[str], given: Given, minimal: bool
) -> Mediation:
    """The estimand, with the baseline covariates `given` if they are stated."""
    graph, treatment, outcome = backdoor.question
    criteria, causal = _Criteria(backdoor, mediators), backdoor.causal - {outcome}
    if not mediators or not mediators <= causal:
        raise GraphError(
            f"through must name nodes on a causal path from {treatment} to {outcome}, and "
            f"{listing(sorted(mediators - causal)) or 'an empty list'} is on none. Those nodes "
            f"are: {listing(sorted(causal & graph.measured)) or 'none that is measured'}."
        )
    effects = f"The direct and indirect effects of {treatment} on {outcome} are not identified"
    if barred := (mediators | (given or set())) - graph.measured:
        raise NotIdentifiable(f"{effects}: {min(barred)} is declared unmeasured.")
    if given and (barred := given & backdoor.affected):
        raise NotIdentifiable(
            f"{effects} by adjusting for {min(barred)}, which the treatment affects. List only "
            "baseline covariates in adjust: any others that are needed are found from the graph."
        )
    baseline = criteria.baseline if given is None else given
    confounders = criteria.confounders(baseline)
    if problem := criteria.problem(baseline, confounders):
        wider = (criteria.late & graph.dag.ancestors(mediators) & graph.measured) - mediators
        other = _Criteria(backdoor, mediators | wider)
        if not other.problem(other.baseline, other.confounders(other.baseline)):
            ways = [f"adding {listing(sorted(wider))} to through"] if wider else []
            ways += [] if given is None else ["leaving out adjust"]
            problem += f" They are identified after {listing(ways)}."
        raise NotIdentifiable(f"{effects}. {problem}")
    if given is None:
        needed = criteria.first.prognostic(baseline) | criteria.second.prognostic(
            baseline | confounders
        )
        baseline = baseline & needed
    for node in sorted(baseline) if minimal else ():
        if not criteria.problem(baseline - {node}, confounders):
            baseline = baseline - {node}
    held, through, late = (tuple(sorted(each)) for each in (baseline, mediators, confounders))
    return Mediation(*backdoor.question, "mediation", held, through, confounders=late)
