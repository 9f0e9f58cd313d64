"""Direct and spillover effects, for units whose outcomes depend on their neighbours' treatment."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from typing import TYPE_CHECKING, Any, ClassVar, Literal, cast

import numpy as np
import pandas as pd

from causalgraph.data.block import Block, Floats
from causalgraph.data.edges import Ties
from causalgraph.data.sample import Sample
from causalgraph.designs.neighbours import Neighbours, neighbours_of, network_hac
from causalgraph.diagnostics.positivity import WARN_ABOVE, unsupported_share
from causalgraph.errors import CausalGraphError, Message, MethodError, OverlapError, listing
from causalgraph.estimators.adjustment import AdjustedFit, AdjustingMethod
from causalgraph.estimators.arms import ArmEffect, ArmFit
from causalgraph.estimators.effect import Effect, effect_table
from causalgraph.estimators.method import Request
from causalgraph.graph import Graph
from causalgraph.identification import Estimand, Question
from causalgraph.identification.question import NO_INTERFERENCE, only_selected
from causalgraph.inference.covariance import Covariance, sandwich
from causalgraph.inference.intervals import Interval
from causalgraph.models import Auto
from causalgraph.models.model import is_flexible

if TYPE_CHECKING:
    from matplotlib.axes import Axes


_EXPOSED = "[exposed]"
_LEAST_CHANCES = (0.05, 0.1, 0.2)  # of exposure and of none: the trimming limits, tried in turn
_LEAST_ROWS = 10  # of the exposed, and of the unexposed
_RARE = 0.2  # a smaller share of either lowers its limit in proportion
_SLACK = 1e-10  # keeps a unit that lies on a limit, whatever the rounding


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class ExposureEffect(ArmEffect):
    """An effect of a unit's treatment or exposure, with a network HAC interval."""

    noun: ClassVar[str] = "spillover effect"

    @property
    def unadjusted(self) -> Interval:
        """A network has none, since tied units are not independent."""
        raise MethodError(
            "Tied units are not independent, so their crude contrast has no valid interval. "
            "The crude means are in .arms."
        )

    def describe(self) -> str:
        """A few sentences for a methods paragraph."""
        return (
            f"{super().describe()} The covariates included the degree and the neighbours' "
            "covariates; for the direct effect also the exposure, and for the spillover the "
            "unit's own treatment and the chance of exposure implied by its neighbours' scores. "
            "The variance allows for dependence between units up to two ties apart."
        )


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class NetworkEffect(ExposureEffect):
    """The direct effect of a unit's own treatment, with the spillover from its neighbours'."""

    noun: ClassVar[str] = "direct effect"

    @property
    def has_spillover(self) -> bool:
        """Whether the data could give the spillover as well."""
        return isinstance(self.related["spillover"], Effect)

    @property
    def spillover(self) -> Effect:
        """The effect of being exposed. It raises, with the reason, if the data cannot give it."""
        return self._related("spillover")

    def sections(self) -> list[str | pd.DataFrame]:
        if not self.has_spillover:
            return super().sections()
        sentence, *rest = replace(self.spillover, caveats=()).sections()
        return [*super().sections(), Message(f"Spillover: {sentence}", str(sentence)), *rest]

    def details(self) -> dict[str, Any]:
        spillover = self.spillover.to_dict() if self.has_spillover else None
        return super().details() | {"spillover": spillover}

    def _draw(self, kind: str, ax: Axes | None) -> Axes:
        if kind != "effect" or not self.has_spillover:
            return super()._draw(kind, ax)
        rows = {"direct": self, **self.named_groups(), "spillover": self.spillover}
        return effect_table(rows).plot(ax)


def _covariance(
    neighbours: Neighbours, is_spillover: bool, fit: AdjustedFit, gradient: Floats
) -> Covariance:
    """The covariance that allows for dependence between units up to two ties apart."""
    sample, influence = fit.sample, fit.estimates.influence

    def through_outcome(block: Block) -> Floats:
        # The estimand is about these units, so their covariates count as fixed.
        return gradient @ (influence(block) - fit.parts(block).covariate)

    return network_hac(
        sandwich(fit.estimates.led_by(0.0, gradient)),
        neighbours.ties,
        neighbours.places[sample.gather(lambda block: block.row)],
        sample.gather(through_outcome),
        sample.gather(lambda block: block.cluster),
        # Neighbours' exposures have a cause in common, and their own treatments need not.
        is_expected=is_spillover,
    )


class NetworkAnalysis:
    """An adjusting method run twice: for a unit's own treatment, and for its exposure."""

    has_own_variance = True

    def prepare(self, request: Request) -> Sample:
        """The rows, as the method reads them."""
        if request.method.name == "conditioning":
            raise MethodError(
                "Conditioning cannot be used on a network: degrees and neighbours' means take too "
                "many values for exact cells. Use DoublyRobust or Stratification."
            )
        return cast("Sample", request.method.prepare(request))

    def fit(self, sample: Sample, request: Request) -> ArmFit:
        """The direct effect, with the spillover or the reason why the data cannot give it."""
        network, method = request.estimand, cast("AdjustingMethod", request.method)
        neighbours = neighbours_of(request, network, method.score_model())
        held = {
            _EXPOSED: neighbours.exposed(network.exposure),
            # In tenths: in a close-knit group, the exact share gives away a unit's own treatment.
            "[share of neighbours treated]": neighbours.share(neighbours.treated).round(1),
        }
        direct = _fit_on_network(request, sample, neighbours, held)
        try:
            return replace(direct, related={"spillover": _spillover(request, sample, neighbours)})
        except CausalGraphError as error:
            return replace(direct, related={"spillover": error})


def _fit_on_network(
    request: Request, sample: Sample, neighbours: Neighbours, held: Mapping[str, Floats]
) -> ArmFit:
    """The effect of the sample's treatment, adjusted for the neighbours and the `held` columns."""
    method = cast("AdjustingMethod", request.method)
    is_spillover = sample.treatment != request.estimand.treatment
    sample = neighbours.added(sample, held, flexible=is_flexible(*method.models()))
    if is_spillover and isinstance(method.score_model(), str):  # known scores are not of exposure
        method = replace(method, propensity=Auto())  # type: ignore[call-arg]
    method = method.including(sample.covariates[len(request.estimand.adjustment) :])
    return replace(
        cast("ArmFit", method.fit(sample, request)),
        subgroup=None,
        result=ExposureEffect if is_spillover else NetworkEffect,
        dependence=partial(_covariance, neighbours, is_spillover),
    )


def _spillover(request: Request, rows: Sample, neighbours: Neighbours) -> ArmFit:
    """The spillover in the widest trimmed population with positivity, or else the best one."""
    fits, refusals = [], []
    for least in _LEAST_CHANCES:
        try:
            fit = _trimmed_spillover(request, rows, neighbours, least)
        except OverlapError as error:
            refusals.append(error)
            continue
        # The fitted scores decide, since it is their weights that would be extreme.
        if unsupported_share(fit.sample, fit.scores[0], fit.task.target) <= WARN_ABOVE:
            return fit
        fits.append(fit)
    if not fits:
        raise refusals[0]
    return min(fits, key=lambda fit: fit.support()[0].is_lacking)


def _trimmed_spillover(
    request: Request, rows: Sample, neighbours: Neighbours, least: float
) -> ArmFit:
    """The spillover among units whose chance of exposure is at least `least` from 0 and from 1."""
    network = request.estimand
    exposed, chance = neighbours.exposed(network.exposure), neighbours.chance(network.exposure)
    is_known = (neighbours.degree > 0) & (neighbours.unknown == 0)
    share = exposed[is_known].mean() if is_known.any() else 0.0
    # Where exposure is rare, or all but certain, the usual limit would leave hardly anyone.
    low, spare = (float(f"{least * min(1, each / _RARE):.1g}") for each in (share, 1 - share))
    is_open = is_known & (low - _SLACK <= chance) & (chance <= 1 - spare + _SLACK)

    name, covariates = rows.spare_name(_EXPOSED), (*rows.covariates, rows.treatment)
    sample = rows.with_column(name, lambda b: neighbours.of(b, exposed).astype(int), (False, True))
    sample = replace(sample.with_roles(treatment=name), covariates=covariates)
    sample = sample.where(lambda block: neighbours.of(block, is_open))
    if sample.counts.min() < _LEAST_ROWS:
        raise OverlapError(
            f"Of the units whose exposure could have gone either way, {sample.counts[1]:,} have "
            f"{network.exposed} and {sample.counts[0]:,} do not; each group needs {_LEAST_ROWS}. "
            "Set exposure= to a share that divides the units, such as the share that is treated."
        )
    odds = {"[log odds of exposure]": np.log(chance / (1 - chance))}
    fit = _fit_on_network(request, sample, neighbours, odds)

    reasons = {
        "with no ties": neighbours.degree == 0,
        "with a neighbour of unknown treatment": neighbours.unknown > 0,
        f"whose chance of it is below {low:g} or above {1 - spare:.9g}": is_known & ~is_open,
    }
    units = rows.gather(lambda block: neighbours.places[block.row])
    left_out = {why: int(is_out[units].sum()) for why, is_out in reasons.items()}
    left_out["with missing values or no weight"] = rows.n_given - rows.n
    population = _population(fit, request, left_out)
    return replace(fit, population=population, comparison=f"having {network.exposed}")


def _population(fit: ArmFit, request: Request, left_out: dict[str, int]) -> str:
    arm, sample, options = fit.task.target.arm, fit.sample, request.options
    if arm is not None:
        whom = f"{sample.counts[arm]:,} {('unexposed', 'exposed')[arm]}"
    else:
        whom = f"overlap population of {sample.n:,}" if options.target == "ato" else f"{sample.n:,}"
    whom = f"the {whom} units whose exposure could have gone either way"
    if reasons := "; ".join(f"{count:,} {why}" for why, count in left_out.items() if count):
        whom += f" (leaving out {reasons})"
    weighted = [f"weighted by {options.weights}"] if sample.is_weighted else []
    return ", ".join([whom, *fit.restrictions, *weighted])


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
