"""The estimand for rows that influence each other."""

from __future__ import annotations

from dataclasses import dataclass
from numbers import Real
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from causalgraph.data.edges import Ties
from causalgraph.designs.network.effects import NetworkAnalysis
from causalgraph.errors import MethodError, listing
from causalgraph.graph import Graph
from causalgraph.identification import Estimand, Question
from causalgraph.identification.question import NO_INTERFERENCE, only_selected

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclass(frozen=True, repr=False)
class Network(Question):
    """A backdoor estimand for units that are affected by their neighbours' treatment.

    `ties` is a networkx graph, or a frame or file with two columns, of labels from the column
    `unit`. A unit is exposed if "any" neighbour is treated or, with a number as `exposure`, at
    least that share. The effect is the direct one; its `spillover` is that of being exposed.

    >>> estimand = cg.identify(cg.Graph("age -> {t y}; t -> y"), "t", "y")
    >>> cg.Network(estimand, [("ann", "bo"), ("bo", "cy")], "name", exposure=0.5).exposed
    'at least 50% of neighbours treated'
    """

    estimand: Estimand
    ties: Any
    unit: str
    exposure: Literal["any"] | float = "any"
    strategy: ClassVar[str] = "network"
    analysis: ClassVar[NetworkAnalysis] = NetworkAnalysis()

    def __post_init__(self) -> None:
        if not isinstance(self.estimand, Estimand) or self.estimand.strategy != "backdoor":
            kind = getattr(self.estimand, "strategy", type(self.estimand).__name__)
            raise MethodError(
                f"A network needs a backdoor estimand from cg.identify, and was given {kind!r}."
            )
        if not isinstance(self.unit, str) or self.unit in self.estimand.columns:
            raise MethodError(
                "unit must name the column of labels that the ties refer to, which has no other "
                f"role in the study, and {self.unit!r:.60} does not."
            )
        share: Any = self.exposure
        if isinstance(share, Real) and not isinstance(share, bool) and 0 < float(share) <= 1:
            object.__setattr__(self, "exposure", float(share))
        elif not (isinstance(share, str) and share == "any"):
            raise MethodError(
                "exposure must be 'any', or a share of the neighbours above 0 and up to 1, such as "
                f"0.5, not {share!r}."
            )
        object.__setattr__(self, "ties", Ties.of(self.ties))

    @property
    def treatment(self) -> str:
        return self.estimand.treatment

    @property
    def outcome(self) -> str:
        return self.estimand.outcome

    @property
    def adjustment(self) -> tuple[str, ...]:
        """The unit's own covariates. Its neighbours' are adjusted for as well."""
        return self.estimand.adjustment

    @property
    def graph(self) -> Graph:
        """The causal graph within one unit."""
        return self.estimand.graph

    @property
    def exposed(self) -> str:
        """What makes a unit exposed, in words."""
        if isinstance(self.exposure, str):
            return "a treated neighbour"
        return f"at least {100 * self.exposure:g}% of neighbours treated"

    @property
    def columns(self) -> tuple[str, ...]:
        return *self.estimand.columns, self.unit

    @property
    def assumptions(self) -> tuple[str, ...]:
        return (
            f"No hidden confounding: among units alike in {self._held}, nothing else influences "
            f"both {self.outcome} and the {self.treatment} of the unit or of its neighbours. A "
            "hidden trait that neighbours share would pass for spillover.",
            *(each for each in self.estimand.assumptions[1:] if each != NO_INTERFERENCE),
            f"Interference along ties only: the {self.treatment} of others changes a unit's "
            f"{self.outcome} only through having {self.exposed}.",
            f"Fixed ties: all ties are recorded, and {self.treatment} did not change them.",
        )

    @property
    def _held(self) -> str:
        own = listing(self.adjustment)
        return f"degree, and in their own and their neighbours' {own}" if own else "degree"

    def reach(self, target: str) -> str:
        return only_selected(self.graph.marks["selected"])

    def summary(self) -> str:
        return (
            f"The direct effect of {self.treatment} on {self.outcome}, and the spillover from "
            f"having {self.exposed}, are identified by comparing units alike in {self._held}."
        )

    def reasoning(self) -> list[str]:
        return [
            *self.estimand.reasoning(),
            f"That holds within a unit. With Y(t, e) for its {self.outcome} under treatment t and "
            "exposure e, and T and E for those that it had:\n"
            "  direct effect = mean of Y(1, E) - Y(0, E)\n"
            "  spillover = mean of Y(T, 1) - Y(T, 0)",
            "Exposure is confounded even in an experiment: units with more neighbours, or with "
            "neighbours who tend to be treated, are exposed more often. So the adjustment also "
            "holds the degree, the neighbours' mean covariates and the chance of exposure that "
            "the neighbours' own scores imply.",
            "A hub is almost always exposed and an isolated unit never is, so the spillover is "
            "about the units whose exposure could have gone either way.",
        ]

    def to_dict(self) -> dict[str, Any]:
        return self.estimand.to_dict() | {
            "strategy": self.strategy,
            "unit": self.unit,
            "exposure": self.exposure,
            "ties": len(self.ties),
            "assumptions": list(self.assumptions),
        }

    def to_svg(self) -> str:
        """The graph within one unit as an `<svg>` element, with each node's role marked."""
        return self.estimand.to_svg()

    def plot(self, ax: Axes | None = None) -> Axes:
        """The graph within one unit on matplotlib axes, with each node's role marked."""
        return self.estimand.plot(ax)

    def _repr_html_(self) -> str:
        return super()._repr_html_() + (self.to_svg() if self.graph.drawable else "")
