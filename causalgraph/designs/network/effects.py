"""The direct effect and the spillover: one method run twice, with the other cause held fixed."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import pandas as pd

from causalgraph.data.block import Block, Floats
from causalgraph.data.sample import Sample
from causalgraph.designs.network.dependence import along_ties
from causalgraph.designs.network.neighbours import Neighbours, neighbours_of
from causalgraph.diagnostics.positivity import WARN_ABOVE, unsupported_share
from causalgraph.errors import CausalGraphError, MethodError, OverlapError
from causalgraph.estimators.adjustment import AdjustedFit, AdjustingMethod
from causalgraph.estimators.arms import ArmEffect, ArmFit
from causalgraph.estimators.effect import Effect, effect_table
from causalgraph.estimators.method import Request
from causalgraph.inference.covariance import Covariance, sandwich
from causalgraph.models import Spline
from causalgraph.models.fitting import is_flexible

if TYPE_CHECKING:
    from matplotlib.axes import Axes

EXPOSED = "[exposed]"
LEAST_CHANCES = (0.05, 0.1, 0.2)
LEAST_ROWS = 10
_RARE = 0.2
_SLACK = 1e-10  # keeps a unit that lies on a limit, whatever the rounding


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class TiedEffect(ArmEffect):
    """An effect whose sample has the network's columns, and whose interval allows for the ties."""

    def describe(self) -> str:
        """A few sentences for a methods paragraph."""
        return (
            f"{super().describe()} The covariates included the degree and the neighbours' "
            "covariates; for the direct effect also the exposure, and for the spillover the "
            "unit's own treatment and the chance of exposure implied by its neighbours' scores. "
            "The variance allows for dependence between units up to two ties apart."
        )


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class NetworkEffect(TiedEffect):
    """The direct effect of a unit's own treatment, with the spillover from its neighbours'."""

    @property
    def has_spillover(self) -> bool:
        """Whether the data could give the spillover as well."""
        return isinstance(self.related["spillover"], Effect)

    @property
    def spillover(self) -> Effect:
        """The effect of being exposed. It raises, with the reason, if the data cannot give it."""
        return self._related("spillover")

    def sentence(self) -> str:
        return super().sentence().replace("The effect", "The direct effect", 1)

    def sections(self) -> list[str | pd.DataFrame]:
        if not self.has_spillover:
            return super().sections()
        sentence, *rest = replace(self.spillover, caveats=()).sections()
        return [*super().sections(), f"Spillover: {sentence}", *rest]

    def details(self) -> dict[str, Any]:
        spillover = self.spillover.to_dict() if self.has_spillover else None
        return super().details() | {"spillover": spillover}

    def _draw(self, kind: str, ax: Axes | None) -> Axes:
        if kind != "effect" or not self.has_spillover:
            return super()._draw(kind, ax)
        rows = {"direct": self, **self._named_groups(), "spillover": self.spillover}
        return effect_table(rows).plot(ax)


def _network_covariance(around: Neighbours, fit: AdjustedFit, gradient: Floats) -> Covariance:
    """The covariance that allows for dependence between units up to two ties apart."""
    sample, influence = fit.sample, fit.estimates.influence

    def through_outcome(block: Block) -> Floats:
        # That neighbours have like covariates, and so like effects, is no error about them.
        return gradient @ (influence(block) - fit.parts(block).covariate)

    return along_ties(
        sandwich(fit.estimates.led_by(0.0, gradient)),
        around.ties,
        around.places[sample.gather(lambda block: block.row)],
        sample.gather(through_outcome),
        sample.gather(lambda block: block.cluster),
        # Neighbours' exposures have a cause in common, and their own treatments need not.
        is_expected=sample.treatment == EXPOSED,
    )


class NetworkAnalysis:
    """An adjusting method run twice: for a unit's own treatment, and for its exposure."""

    def prepare(self, request: Request) -> Sample:
        """The rows, as the method reads them."""
        if request.method.name == "conditioning":
            raise MethodError(
                "Conditioning cannot be used on a network: degrees and neighbours' means take too "
                "many values for exact cells. Use DoublyRobust or Stratification."
            )
        return cast("Sample", request.method.prepare(request))

    def fit(self, sample: Sample, request: Request) -> ArmFit:
        """Both fits. The direct one stands where the spillover cannot be had."""
        network, method = request.estimand, cast("AdjustingMethod", request.method)
        around = neighbours_of(request, network, method.score_model())
        # In tenths: within a close-knit group, the exact share gives away a unit's own treatment.
        share = around.share(around.treated).round(1)
        held = {EXPOSED: around.exposed(network.exposure), "[share of neighbours treated]": share}
        rows = around.added(sample, held, bent=is_flexible(*method.models()))
        direct = _tied(NetworkEffect, request, method, rows, around)
        try:
            return replace(
                direct, related={"spillover": _spillover(request, method, sample, around)}
            )
        except CausalGraphError as error:
            return replace(direct, related={"spillover": error})


def _spillover(
    request: Request, method: AdjustingMethod, rows: Sample, around: Neighbours
) -> ArmFit:
    """The spillover in the widest population with the best support that any has."""
    fits, refusals = [], []
    for least in LEAST_CHANCES:
        try:
            fit = _spillover_within(least, request, method, rows, around)
        except OverlapError as error:
            refusals.append(error)
            continue
        # The fitted scores decide, since it is their weights that would be extreme.
        if unsupported_share(fit.sample, fit.scores[0], fit.task.target) <= WARN_ABOVE:
            return fit
        fits.append((fit.support()[0].is_lacking, fit))
    if not fits:
        raise refusals[0]
    return min(fits, key=lambda each: each[0])[1]


def _spillover_within(
    least: float, request: Request, method: AdjustingMethod, rows: Sample, around: Neighbours
) -> ArmFit:
    """The spillover among units whose chance of exposure is at least `least` from 0 and from 1."""
    network = request.estimand
    exposed, chance = around.exposed(network.exposure), around.chance(network.exposure)
    is_known = (around.degree > 0) & (around.unknown == 0)
    share = exposed[is_known].mean() if is_known.any() else 0.0
    # Where exposure is rare, or all but certain, the usual limit would leave hardly anyone.
    low, spare = (float(f"{least * min(1, each / _RARE):.1g}") for each in (share, 1 - share))
    is_open = is_known & (low - _SLACK <= chance) & (chance <= 1 - spare + _SLACK)

    sample = rows.with_column(EXPOSED, lambda b: around.of(b, exposed).astype(int), (False, True))
    sample = replace(
        sample.with_roles(treatment=EXPOSED), covariates=(*rows.covariates, rows.treatment)
    )
    sample = sample.where(lambda block: around.of(block, is_open))
    if sample.counts.min() < LEAST_ROWS:
        raise OverlapError(
            f"Of the units whose exposure could have gone either way, {sample.counts[1]:,} have "
            f"{network.exposed} and {sample.counts[0]:,} do not; each group needs {LEAST_ROWS}. "
            "Set exposure= to a share that divides the units, such as the share that is treated."
        )
    odds = {"[log odds of exposure]": np.log(chance / (1 - chance))}
    sample = around.added(sample, odds, bent=is_flexible(*method.models()))
    if isinstance(method.score_model(), str):  # known scores are of treatment, not of exposure
        method = replace(method, propensity=Spline())  # type: ignore[call-arg]
    fit = _tied(TiedEffect, request, method, sample, around)

    units = rows.gather(lambda block: around.places[block.row])
    extreme = f"whose chance of it is below {low:g} or above {1 - spare:.9g}"
    reasons = {
        "with no ties": around.degree == 0,
        "with a neighbour of unknown treatment": around.unknown > 0,
        extreme: is_known & ~is_open,
    }
    left_out = {why: int(is_out[units].sum()) for why, is_out in reasons.items()}
    left_out["with missing values or no weight"] = rows.n_given - rows.n
    population = _population(fit, request, left_out)
    return replace(fit, population=population, comparison=f"having {network.exposed}")


def _population(fit: ArmFit, request: Request, left_out: dict[str, int]) -> str:
    arm, sample, options = fit.task.target.arm, fit.sample, request.options
    whom = f"{sample.n:,}" if arm is None else f"{sample.counts[arm]:,} {'un' * (not arm)}exposed"
    whom = f"the {'overlap population of ' * (options.target == 'ato')}{whom} units"
    reasons = "; ".join(f"{count:,} {why}" for why, count in left_out.items() if count)
    clauses = [
        f"{whom} whose exposure could have gone either way"
        + f" (leaving out {reasons})" * bool(reasons),
        *fit.restrictions,
    ]
    if sample.is_weighted:
        clauses.append(f"weighted by {options.weights}")
    return ", ".join(clauses)


def _tied(
    result: type[TiedEffect],
    request: Request,
    method: AdjustingMethod,
    sample: Sample,
    around: Neighbours,
) -> ArmFit:
    method = method.including(sample.covariates[len(request.estimand.adjustment) :])
    fit, dependence = (
        cast("ArmFit", method.fit(sample, request)),
        partial(_network_covariance, around),
    )
    return replace(fit, subgroup=None, result=result, dependence=dependence)
