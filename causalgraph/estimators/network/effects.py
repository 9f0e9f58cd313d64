"""The direct effect and the spillover: one method run twice, with the other cause held fixed."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import pandas as pd

from causalgraph.data.block import Block, Floats
from causalgraph.data.sample import Sample
from causalgraph.data.source import Subgroup
from causalgraph.diagnostics.targets import TARGETS
from causalgraph.errors import CausalGraphError, MethodError, OverlapError
from causalgraph.estimators.adjusted import AdjustedEffect, adjusted_effect
from causalgraph.estimators.arm_method import ArmMethod
from causalgraph.estimators.armfit import Task
from causalgraph.estimators.effect import effect_table
from causalgraph.estimators.groups import equality_p_value
from causalgraph.estimators.network.dependence import along_ties
from causalgraph.estimators.network.neighbours import Neighbours, including, neighbours_of
from causalgraph.estimators.request import Request
from causalgraph.estimators.scales import contrast
from causalgraph.identification import adjustment_problem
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
class TiedEffect(AdjustedEffect):
    """An effect whose sample has the network's columns, and whose interval allows for the ties."""

    widened: ArmMethod

    @property
    def method(self) -> ArmMethod:
        """The method, with the network's columns among any terms that it was given."""
        return self.widened

    def describe(self) -> str:
        """A few sentences for a methods paragraph."""
        return (
            f"{self.method.describe()} The covariates included the degree and the neighbours' "
            "covariates; for the direct effect also the exposure, and for the spillover the "
            "unit's own treatment and the chance of exposure implied by its neighbours' scores. "
            "The variance allows for dependence between units up to two ties apart."
        )


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class NetworkEffect(TiedEffect):
    """The direct effect of a unit's own treatment, with the spillover from its neighbours'."""

    indirect: TiedEffect | CausalGraphError  # the spillover, or why there is none

    @property
    def has_spillover(self) -> bool:
        """Whether the data could give the spillover as well."""
        return isinstance(self.indirect, TiedEffect)

    @property
    def spillover(self) -> TiedEffect:
        """The effect of being exposed. It raises, with the reason, if the data cannot give it."""
        if isinstance(self.indirect, CausalGraphError):
            raise type(self.indirect)(*self.indirect.args)
        groups = {
            level: effect.spillover
            for level, effect in self.groups.items()
            if isinstance(effect, NetworkEffect) and effect.has_spillover
        }
        if len(groups) < 2:
            return self.indirect
        p_value = equality_p_value(list(groups.values()))
        return replace(self.indirect, groups=MappingProxyType(groups), groups_p_value=p_value)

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


def network_effect(request: Request) -> NetworkEffect:
    """Both effects. The direct one stands, with a warning, where the spillover cannot be had."""
    network, method = request.estimand, cast("ArmMethod", request.method)
    _require_sound(request)
    sample = method.sample(request)
    around = neighbours_of(request, network, method.score_model())
    # In tenths: within a close-knit group, the exact share gives away a unit's own treatment.
    share = around.share(around.treated).round(1)
    held = {EXPOSED: around.exposed(network.exposure), "[share of neighbours treated]": share}
    direct = _tied_effect(
        request, method, around.added(sample, held, bent=_is_bent(method)), around
    )
    indirect: TiedEffect | CausalGraphError
    try:
        indirect = _spillover(request, method, sample, around)
        caveats = [f"For the spillover: {caveat}" for caveat in indirect.caveats]
    except CausalGraphError as error:
        indirect = type(error)(f"The spillover cannot be estimated. {error}")
        caveats = [str(indirect)]
    direct = replace(direct, caveats=(*direct.caveats, *caveats))
    return NetworkEffect(**_fields(direct), indirect=indirect)


def _require_sound(request: Request) -> None:
    if request.method.name == "conditioning":
        raise MethodError(
            "Conditioning cannot be used on a network: degrees and neighbours' means take too "
            "many values for exact cells. Use DoublyRobust or Stratification."
        )
    by = request.options.by
    if by is not None and (problem := adjustment_problem(request.estimand.estimand, [by])):
        raise MethodError(
            f"by={by!r} would bias the effects within its levels: {problem} "
            "Group by something that was fixed before the treatment."
        )


def _spillover(request: Request, method: ArmMethod, rows: Sample, around: Neighbours) -> TiedEffect:
    """The spillover in the widest population with sound overlap, or failing that, with thin."""
    thin, refusals = [], []
    for least in LEAST_CHANCES:
        try:
            effect = _spillover_within(least, request, method, rows, around)
        except OverlapError as error:
            refusals.append(error)
            continue
        if not any("Overlap is thin" in caveat for caveat in effect.caveats):
            return effect
        thin.append(effect)
    if not thin:
        raise refusals[0]
    return thin[0]


def _spillover_within(
    least: float, request: Request, method: ArmMethod, rows: Sample, around: Neighbours
) -> TiedEffect:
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
    sample = around.added(sample, odds, bent=_is_bent(method))
    if isinstance(method.score_model(), str):  # known scores are of treatment, not of exposure
        method = replace(method, propensity=Spline())  # type: ignore[call-arg]
    effect = _tied_effect(replace(request, estimand=network.of_spillover()), method, sample, around)

    units = rows.gather(lambda block: around.places[block.row])
    extreme = f"whose chance of it is below {low:g} or above {1 - spare:.9g}"
    reasons = {
        "with no ties": around.degree == 0,
        "with a neighbour of unknown treatment": around.unknown > 0,
        extreme: is_known & ~is_open,
    }
    left_out = {why: int(is_out[units].sum()) for why, is_out in reasons.items()}
    left_out["with missing values or no weight"] = rows.n_given - rows.n
    population = _population(effect, left_out)
    return replace(effect, population=population, comparison=f"having {network.exposed}")


def _population(effect: TiedEffect, left_out: dict[str, int]) -> str:
    arm, sample, options = effect.task.target.arm, effect.fit.sample, effect.request.options
    whom = f"{sample.n:,}" if arm is None else f"{sample.counts[arm]:,} {'un' * (not arm)}exposed"
    whom = f"the {'overlap population of ' * (options.target == 'ato')}{whom} units"
    reasons = "; ".join(f"{count:,} {why}" for why, count in left_out.items() if count)
    clauses = [
        f"{whom} whose exposure could have gone either way"
        + f" (leaving out {reasons})" * bool(reasons),
        *effect.fit.restrictions,
    ]
    if sample.is_weighted:
        clauses.append(f"weighted by {options.weights}")
    if isinstance(source := effect.request.source, Subgroup):
        level = source.table([]).whole("A network")[source.column].iloc[0]
        clauses.append(f"where {source.column} = {level}")
    return ", ".join(clauses)


def _tied_effect(
    request: Request, method: ArmMethod, sample: Sample, around: Neighbours
) -> TiedEffect:
    method = _widened(method, sample.covariates[len(request.estimand.adjustment) :])
    task = Task(TARGETS[request.options.target], request.options.seed)
    fit = method.run(sample, task)
    gradient = contrast(fit.means, request.options.scale, sample.is_binary)[1]

    def through_outcome(block: Block) -> Floats:
        # That neighbours have like covariates, and so like effects, is no error about these units.
        return gradient @ (fit.influence(block) - fit.parts(block).covariate)

    widen = partial(
        along_ties,
        ties=around.ties,
        units=around.places[fit.sample.gather(lambda block: block.row)],
        influence=fit.sample.gather(through_outcome),
        cluster=fit.sample.gather(lambda block: block.cluster),
        # Neighbours' exposures have a cause in common, and their own treatments need not.
        is_expected=sample.treatment == EXPOSED,
    )
    return TiedEffect(**_fields(adjusted_effect(request, sample, task, fit, widen)), widened=method)


def _is_bent(method: ArmMethod) -> bool:
    return is_flexible(*method.models())


def _widened(method: ArmMethod, columns: Sequence[str]) -> ArmMethod:
    roles = [role for role in ("propensity", "outcome") if hasattr(method, role)]
    changed = {role: including(getattr(method, role), columns) for role in roles}
    if (terms := getattr(method, "terms", None)) is not None:
        changed["terms"] = (*terms, *columns)
    return replace(method, **changed)


def _fields(effect: AdjustedEffect) -> dict[str, Any]:
    return {field.name: getattr(effect, field.name) for field in fields(effect)}
