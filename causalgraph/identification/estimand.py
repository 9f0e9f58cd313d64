"""The estimands of one treatment: by the backdoor, the front door or instruments.

Each class finds its nodes in a graph, checks them, and explains them to a domain expert.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, ClassVar, Literal, Self

from causalgraph.errors import Message, NotIdentifiable, listing
from causalgraph.graph import Graph
from causalgraph.graph.dag import bayes_ball, d_connected, open_path, reachable
from causalgraph.identification.criteria import Backdoor, Criterion, hedge, selected_late
from causalgraph.identification.question import NO_INTERFERENCE, Question, only_selected

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Strategy = Literal["backdoor", "frontdoor", "instrument", "general"]
Given = Set[str] | None  # the covariates, if the user listed them

_NO_SET = "No adjustment set is valid."
_NODES = "adjustment", "mediators", "instruments"


@dataclass(frozen=True, repr=False)
class Estimand(Question):
    """An effect that a graph identifies, and the nodes that do it.

    `adjustment` is what must be held fixed, under every strategy. This class is the backdoor
    strategy's, and each other strategy has a subclass.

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
    several: tuple[str, ...] = ()  # a plan's treatments; `treatment` is the phrase that lists them
    _recorded: ClassVar[tuple[str, ...]] = "treatment", "outcome", *_NODES, "graph"

    @classmethod
    def find(cls, backdoor: Backdoor, given: Given, minimal: bool) -> Self:
        """The estimand by this class's strategy, or `NotIdentifiable` with the reason."""
        if given is None:
            given = backdoor.minimal() if minimal else backdoor.optimal()
        elif problem := backdoor.problem(given):
            is_possible = backdoor.minimal() is not None
            raise NotIdentifiable(problem if is_possible else f"{problem} {_NO_SET}")
        if given is None:
            raise NotIdentifiable(_NO_SET)
        return cls(*backdoor.question, "backdoor", tuple(sorted(given)))

    def problem(self, extra: Set[str] = frozenset()) -> str | None:
        """Why the formula fails with `extra` nodes held fixed from the start; None if it holds."""
        return self._backdoor().problem(self._held(extra))

    def in_graph(self, graph: Graph) -> Self:
        """The same formula in another graph, where it may have a `problem`."""
        return replace(self, graph=graph)

    @property
    def columns(self) -> tuple[str, ...]:
        return *self.treatments, self.outcome, *self.adjustment, *self.mediators, *self.instruments

    @property
    def treatments(self) -> tuple[str, ...]:
        """The treatment, or each of several, in the order in which a plan lists them."""
        return self.several or (self.treatment,)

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
        t, y, w = self.treatment, self.outcome, symbols(self.adjustment)
        mean = f"sum over {w} of E[{y} | {t}, {w}] P({w})" if w else f"E[{y} | {t}]"
        return f"{self._interventional_mean} = {mean}"

    @property
    def is_null(self) -> bool:
        """Whether the graph has no causal path from a treatment to the outcome."""
        return self.graph.dag.ancestors([self.outcome]).isdisjoint(self.treatments)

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
        t, y, alike = self.treatment, self.outcome, self._among_alike
        return (
            f"No hidden confounding: {alike}nothing else influences both {t} and {y}.",
            f"Overlap: {alike}every level of {t} that is compared has a chance to occur.",
            NO_INTERFERENCE,
        )

    def summary(self) -> str:
        how = adjusting_for(self.adjustment)
        return f"{self._effect} is identified {how} (backdoor criterion)."

    def reasoning(self) -> list[str]:
        t, y, held = self.treatment, self.outcome, set(self.adjustment)
        words = f"compare the mean of {y} across levels of {t}"
        if held:
            words = f"compare {y} across levels of {t} among units that are alike, then average"
        backdoor = self._backdoor()
        paths, omissions = backdoor.explain_paths(held), backdoor.explain_omissions(held)
        return [*self._opening(words), paths, *omissions]

    def to_svg(self) -> str:
        """The graph as an `<svg>` element, with each node's role marked."""
        return self.graph.to_svg(self._roles())

    def plot(self, ax: Axes | None = None) -> Axes:
        """The graph on matplotlib axes, with each node's role marked."""
        return self.graph.plot(ax, self._roles())

    @property
    def _effect(self) -> str:
        return f"The effect of {self.treatment} on {self.outcome}"

    @property
    def _interventional_mean(self) -> str:
        return f"E[{self.outcome} | do({', '.join(self.treatments)})]"

    @property
    def _among_alike(self) -> str:
        return f"among units alike in {listing(self.adjustment)}, " if self.adjustment else ""

    def _backdoor(self) -> Backdoor:
        return Backdoor(self.graph, self.treatment, self.outcome)

    def _held(self, extra: Set[str]) -> set[str]:
        """The nodes that are held fixed. Columns that are not in the graph are passed over."""
        return {*extra, *self.adjustment}.intersection(self.graph.nodes)

    def _not_baseline(self, nodes: Set[str]) -> str | None:
        late = nodes & self.graph.dag.descendants(self.treatments)
        return f"{min(late)} is a treatment, or an effect of one." if late else None

    def _opening(self, words: str) -> list[str]:
        """The first paragraphs of an explanation: the formula, and what it is about."""
        paragraphs = [f"Formula:\n  {self.formula}\nIn words: {words}."]
        if self.is_null:
            paragraphs.append(
                f"The graph has no causal path from {self.treatment} to {self.outcome}, so it "
                "says that the effect is zero. An estimate far from zero speaks against the graph."
            )
        return paragraphs + self._on_selection()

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


class _Confounded(Estimand):
    """An estimand that allows hidden confounding, by using mediators or instruments.

    Neither its covariates nor the selection may be effects of the treatment.
    """

    _lacking = ""  # the reason for a refusal

    @classmethod
    def find(cls, backdoor: Backdoor, given: Given, minimal: bool) -> Self:
        if given and (problem := backdoor.unusable(given)):
            raise NotIdentifiable(f"{problem} Leave it out of adjust.")
        is_biased = backdoor.biasing or backdoor.selected & backdoor.affected
        if is_biased or (found := cls._search(backdoor, given)) is None:
            raise NotIdentifiable(cls._lacking)
        if given is not None or minimal:
            return found
        # A selected cause of the outcome may still vary, as age does among the over-fifties.
        causes = backdoor.selected & backdoor.allowed & backdoor.dag.ancestors(backdoor.effects)
        return replace(found, adjustment=tuple(sorted(found._held(causes))))

    @classmethod
    @abstractmethod
    def _search(cls, backdoor: Backdoor, given: Given) -> Self | None:
        """The estimand, with minimal covariates unless they are `given`; None if there is none."""

    def problem(self, extra: Set[str] = frozenset()) -> str | None:
        backdoor, given = self._backdoor(), self._held(extra)
        selection = selected_late(backdoor.selected, backdoor.affected)
        if problem := backdoor.unusable(given.union(self.instruments)) or selection:
            return problem
        criterion = self._criterion(backdoor, {*self.mediators, *self.instruments})
        path = criterion.open_path(given)
        return f"The path {criterion.dag.format_path(path)} would be opened." if path else None

    @staticmethod
    @abstractmethod
    def _criterion(backdoor: Backdoor, nodes: Set[str]) -> Criterion:
        """The d-separation that these mediators or instruments must meet."""

    def _opening(self, words: str) -> list[str]:
        backdoor, why = self._backdoor(), "A backdoor adjustment would also identify this effect."
        if backdoor.minimal() is None:
            why = f"No adjustment set closes every backdoor path. {backdoor.obstacle()}"
        return [*super()._opening(words), why]

    def _identified(self, how: str) -> str:
        also = f", holding fixed {listing(self.adjustment, most=50)}" if self.adjustment else ""
        return f"{self._effect} is identified {how}{also}."


class FrontDoor(_Confounded):
    """An effect that mediators carry in full, while they share no open back door.

    Pearl's conditions come to two. The mediators intercept every causal path; and once the arrows
    out of them and out of the treatment are cut, the covariates separate them from both the
    treatment and the outcome. Dropping a mediator only restores arrows, so pruning the offenders
    leaves the largest such set (Jeong, Tian and Bareinboim 2022).
    """

    _lacking = (
        "No front door: no measured mediators carry the whole effect while sharing no open back "
        "door with the treatment or the outcome."
    )

    @staticmethod
    def _criterion(backdoor: Backdoor, mediators: Set[str]) -> Criterion:
        dag = backdoor.graph.dag.cut(mediators | backdoor.causes)
        return Criterion(dag, mediators, backdoor.causes | backdoor.effects, backdoor.selected)

    @classmethod
    def _search(cls, backdoor: Backdoor, given: Given) -> Self | None:
        dag, ends = backdoor.graph.dag, backdoor.causes | backdoor.effects
        usable = (backdoor.allowed - backdoor.affected) & dag.ancestors(ends | backdoor.selected)
        held = (usable if given is None else given) | backdoor.selected

        def offenders(mediators: set[str]) -> set[str]:
            return mediators & d_connected(cls._criterion(backdoor, mediators).dag, ends, held)

        largest = (backdoor.causal & backdoor.graph.measured) - ends
        while dropped := offenders(largest):
            largest -= dropped
        unintercepted = dag.cut(largest).descendants(backdoor.causes)
        if not largest or backdoor.outcome in unintercepted:
            return None
        # Fewer mediators are easier to model: take the first on each path, then what they need.
        mediators = largest & unintercepted
        while offenders(mediators):
            cut = cls._criterion(backdoor, mediators).dag
            mediators = largest & reachable(cut, mediators, held | largest, held)
        if given is None:
            given = cls._criterion(backdoor, mediators).separator(usable, near_causes=True) or set()
        return cls(*backdoor.question, "frontdoor", tuple(sorted(given)), tuple(sorted(mediators)))

    def problem(self, extra: Set[str] = frozenset()) -> str | None:
        if self.outcome in self.graph.dag.cut(set(self.mediators)).descendants(self.treatments):
            return f"A causal path avoids {listing(self.mediators)}."
        return super().problem(extra)

    @property
    def formula(self) -> str:
        t, other, y = self.treatment, f"{self.treatment}'", self.outcome
        m, w = symbols(self.mediators, "mediators"), symbols(self.adjustment)
        over_w = f"sum over {w} of P({w}) " if w else ""
        return (
            f"{self._interventional_mean} = {over_w}sum over {m} of P({given_that(m, t, w)}) "
            f"sum over {other} of P({given_that(other, w)}) E[{given_that(y, m, other, w)}]"
        )

    @property
    def assumptions(self) -> tuple[str, ...]:
        t, y, m, alike = self.treatment, self.outcome, listing(self.mediators), self._among_alike
        return (
            f"Full mediation: {t} affects {y} only through {m}.",
            f"No hidden confounding of the mediators: {alike}nothing else influences both {m} and "
            f"either {t} or {y}.",
            f"Overlap: {alike}every value of {m} can occur at every level of {t}.",
            NO_INTERFERENCE,
        )

    def summary(self) -> str:
        return self._identified(f"by the front door, through {listing(self.mediators)}")

    def reasoning(self) -> list[str]:
        t, y = self.treatment, self.outcome
        words = f"chain the effect of {t} on the mediators with their effect on {y}"
        whom = "the whole population" if self.is_about_everyone else "all the selected units"
        return [*self._opening(words), f"The effect is about {whom}."]


class Instrumental(_Confounded):
    """An effect on compliers, from nodes that reach the outcome only through the treatment.

    Given covariates, an instrument is d-connected to the treatment, and d-separated from the
    outcome once the causal paths' first arrows are cut. If any ancestral covariates make a node an
    instrument, the separator nearest the outcome does (van der Zander, Textor and Liśkiewicz 2015).
    """

    _lacking = (
        "No instrument: no measured node moves with the treatment while reaching the outcome only "
        "through it."
    )

    @staticmethod
    def _criterion(backdoor: Backdoor, instruments: Set[str]) -> Criterion:
        return Criterion(backdoor.dag, instruments, backdoor.effects, backdoor.selected)

    @staticmethod
    def _valid(backdoor: Backdoor, held: Set[str]) -> set[str]:
        """Every node that is an instrument when these are held fixed."""
        relevant = d_connected(backdoor.dag, backdoor.causes, held) & backdoor.allowed
        confounded = d_connected(backdoor.dag, backdoor.effects, held)
        return relevant - confounded - backdoor.affected - held

    @classmethod
    def _search(cls, backdoor: Backdoor, given: Given) -> Self | None:
        held = cls._covariates(backdoor) if given is None else given
        if not (instruments := tuple(sorted(cls._valid(backdoor, held | backdoor.selected)))):
            return None
        return cls(*backdoor.question, "instrument", tuple(sorted(held)), instruments=instruments)

    @classmethod
    def _covariates(cls, backdoor: Backdoor) -> set[str]:
        """A minimal set of covariates that serves as many of the closest instruments as it can."""
        dag, treatment, outcome = backdoor.dag, backdoor.causes, backdoor.effects
        selected = backdoor.selected
        usable = backdoor.allowed - backdoor.affected - selected
        upstream = dag.ancestors(outcome | selected)
        inseparable = reachable(dag, outcome, usable | selected, upstream)
        shield = (inseparable & upstream & usable) | selected

        # Holding the outcome's own causes fixed finds most instruments in one search.
        chosen = cls._valid(backdoor, shield)
        chosen &= d_connected(dag, treatment, shield | chosen)
        held = (chosen and cls._criterion(backdoor, chosen).separator(usable)) or set()

        # The rest descend from a hidden cause of the outcome, and each needs a search of its own.
        exposed = (d_connected(dag, outcome, shield) & usable) - inseparable
        closest = reachable(dag, treatment, usable | selected, upstream)
        opened = dag.ancestors(exposed | outcome | selected)
        visits = bayes_ball(dag, treatment, shield, opened)
        for node in dict.fromkeys(node for node, _ in visits):
            if node in exposed and (node in closest or not chosen):
                wider = cls._criterion(backdoor, chosen | {node}).separator(usable)
                if wider is None or not open_path(dag, {node}, treatment, wider | selected):
                    continue
                if chosen <= d_connected(dag, treatment, wider | selected):
                    chosen, held = chosen | {node}, wider
        return held

    def problem(self, extra: Set[str] = frozenset()) -> str | None:
        if used := extra & set(self.instruments):
            return f"{min(used)} is an instrument: held fixed, it cannot move the treatment."
        if problem := super().problem(extra):
            return problem
        backdoor = self._backdoor()
        valid = self._valid(backdoor, self._held(extra) | backdoor.selected)
        if valid.isdisjoint(self.instruments):
            return f"With {listing(sorted(extra))} held fixed, no instrument moves the treatment."
        return None

    @property
    def formula(self) -> str:
        t, y, w = self.treatment, self.outcome, symbols(self.adjustment)
        fitted = given_that(f"E[{given_that(t, symbols(self.instruments, 'instruments'), w)}]", w)
        return f"effect = Cov({y}, {fitted}) / Cov({t}, {fitted})"

    @property
    def assumptions(self) -> tuple[str, ...]:
        t, y, z, alike = self.treatment, self.outcome, listing(self.instruments), self._among_alike
        return (
            f"Relevance: {alike}{t} changes with {z}.",
            f"Exclusion: any effect of {z} on {y} passes through {t}.",
            f"Independence: {alike}nothing else influences both {z} and {y}.",
            f"Monotonicity: no instrument pushes {t} up in some units and down in others.",
            NO_INTERFERENCE,
        )

    def summary(self) -> str:
        noun = "instruments" if len(self.instruments) > 1 else "instrument"
        return self._identified(f"by the {noun} {listing(self.instruments)}")

    def reasoning(self) -> list[str]:
        t, y = self.treatment, self.outcome
        words = f"scale the change in {y} that comes with the instruments by the change in {t}"
        paragraphs = self._opening(words)
        if not hedge(self.graph, {t}, y):
            advice = (
                'strategy="general" would serve too: it gives the effect on all units, where the '
                "columns are categories."
            )
            paragraphs.append(Message(advice, prose=""))
        return [
            *paragraphs,
            f"The effect is local: it is about the compliers, the units whose {t} changes with "
            f"{listing(self.instruments)}. It may differ for other units.",
        ]


def adjusting_for(names: tuple[str, ...]) -> str:
    """The phrase of a summary that names the covariates."""
    return f"by adjusting for {listing(names, most=50)}" if names else "with no adjustment"


def symbols(names: Sequence[str], collective: str = "covariates") -> str:
    """Names for a formula, or one word for many."""
    return ", ".join(names) if len(names) <= 4 else collective


def given_that(event: str, *conditions: str) -> str:
    """The inside of a conditional probability, without the conditions that are empty.

    >>> given_that("y", "t", "", "x"), given_that("y", "")
    ('y | t, x', 'y')
    """
    return f"{event} | {', '.join(filter(None, conditions))}" if any(conditions) else event
