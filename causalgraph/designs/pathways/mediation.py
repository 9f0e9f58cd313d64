"""Direct and indirect effects, from the three means E[Y(a, M(b))].

The outcome is regressed on the mediators and covariates, and its predictions under a are regressed
on the covariates under b. Weighted residuals of both make the mean multiply robust (Tchetgen
Tchetgen and Shpitser 2012). The ratio of the mediators' densities in those weights comes, by Bayes'
rule, from the chance of treatment given the mediators (Zheng and van der Laan 2012).

For interventional effects, the predictions are first averaged over the confounders under a, apart
from the mediators (Díaz, Hejazi, Rudolph and van der Laan 2021).
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import add
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pandas as pd

from causalgraph.data.block import Floats
from causalgraph.data.prepare import prepare
from causalgraph.data.sample import Sample
from causalgraph.designs.pathways.draws import Draws, dependence
from causalgraph.designs.pathways.weights import (
    Reweighting,
    WeightedEffect,
    WeightedFit,
    capped,
    largest_weight,
    models_of,
)
from causalgraph.diagnostics.positivity import WARN_ABOVE, Support
from causalgraph.display.text import number
from causalgraph.errors import DataError, MethodError, listing, prefixed
from causalgraph.estimators.effect import Effect, effect_table
from causalgraph.estimators.iterated import Conditional, Step, TracedFit, renumbered, solved
from causalgraph.estimators.method import Fit, Options, Request, whose_rows
from causalgraph.inference.covariance import Covariance
from causalgraph.inference.estimates import contrast
from causalgraph.inference.intervals import Interval, fieller
from causalgraph.inference.traced import Traced
from causalgraph.parallel import cached_property

if TYPE_CHECKING:
    from matplotlib.axes import Axes

WORLDS = ((0, 0), (1, 0), (1, 1))  # the treatment of the outcome, and that of the mediators
_SHARED = ("sample", "values", "influence", "weights", "groups", "comparison", "population")
_FEWEST_ROWS = 5
# A model can reach along a number. These shares warn and refuse, as for the front door.
_NUMBERS_APART = 0.05, 0.5


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class PartEffect(Effect):
    """The direct effect, the indirect effect, or the proportion mediated."""

    fit: PartFit

    @property
    def noun(self) -> str:  # type: ignore[override]
        return self.fit.noun

    @property
    def _is_risk(self) -> bool:
        return self.fit.sample.is_binary and not isinstance(self.fit, ProportionFit)

    def sentence(self) -> str:
        if not isinstance(self.fit, ProportionFit):
            return super().sentence()
        low, high = (f"{end:.1%}" for end in self.ci)
        ends = f"{low} to {high}" if np.isfinite(self.ci).all() else "without bounds"
        return f"The {self.noun} is {self.value:.1%} ({100 * self.level:g}% CI {ends})."


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class MediationEffect(WeightedEffect):
    """The total effect, with its direct and indirect parts."""

    has_arms: ClassVar[bool] = True
    mean_places: ClassVar[tuple[int, int] | None] = (0, 2)

    fit: MediationFit

    @property
    def noun(self) -> str:  # type: ignore[override]
        return "combined interventional effect" if self.estimand.confounders else "total effect"

    @property
    def direct(self) -> Effect:
        """E[Y(1, M(0))] against E[Y(0, M(0))]: the effect with the mediators as if untreated."""
        return self._related("direct effect")

    @property
    def indirect(self) -> Effect:
        """E[Y(1, M(1))] against E[Y(1, M(0))]: the effect that passes through the mediators."""
        return self._related("indirect effect")

    @property
    def proportion(self) -> Effect:
        """The indirect effect over the total, both as differences, with Fieller's interval."""
        return self._related("proportion mediated")

    @property
    def means(self) -> dict[Any, float]:
        """E[Y(a, M(b))], by the levels (a, b)."""
        levels = self.fit.sample.arms or self.fit.levels
        return {
            (levels[a], levels[b]): float(v)
            for (a, b), v in zip(WORLDS, self.fit.values, strict=True)
        }

    def parts(self) -> dict[str, Effect]:
        """Those of the direct effect, indirect effect and proportion that could be estimated."""
        return {name.split()[0]: e for name, e in self.related.items() if isinstance(e, Effect)}

    def sections(self) -> list[str | pd.DataFrame]:
        first, *rest = super().sections()
        parts = self.parts().values()
        return [
            first,
            *(e.sentence() for e in parts),
            *rest,
            *(prefixed("  ", n) for e in parts for n in e.inference.notes),
        ]

    def details(self) -> dict[str, Any]:
        parts = {name: effect.to_dict() for name, effect in self.parts().items()}
        return {"mediation": self.estimand.mediation, "means": self.means, **parts}

    def _draw(self, kind: str, ax: Axes | None) -> Axes:
        parts = {name: effect for name, effect in self.parts().items() if name != "proportion"}
        return effect_table({self.noun: self, **self.named_groups(), **parts}).plot(ax)


@dataclass(frozen=True, eq=False, kw_only=True)
class MediationFit(WeightedFit):
    """The means in the three `WORLDS`."""

    result: Any = MediationEffect

    levels: Sequence[float]  # the control's and the treated's code, or dose

    def contrast(self, scale: str) -> tuple[float, Floats]:
        return _contrast(self, [0, 2], scale)

    def parts(self, estimand: Any) -> dict[str, PartFit]:
        """The fits of the direct effect, the indirect effect and the proportion."""
        shared: dict[str, Any] = {"whole": self, **{name: getattr(self, name) for name in _SHARED}}
        kind, mediators = estimand.mediation, listing(map(self.sample.label, estimand.mediators))
        indirect = f"{kind} indirect effect, through {mediators},"
        return {
            "direct effect": PartFit(**shared, noun=f"{kind} direct effect", pair=(0, 1)),
            "indirect effect": PartFit(**shared, noun=indirect, pair=(1, 2)),
            "proportion mediated": ProportionFit(**shared, noun="proportion mediated"),
        }


@dataclass(frozen=True, eq=False, kw_only=True)
class PartFit(TracedFit):
    """The same means, of which a `pair` is compared."""

    result: Any = PartEffect

    whole: MediationFit
    noun: str
    pair: Sequence[int] = ()

    def contrast(self, scale: str) -> tuple[float, Floats]:
        return _contrast(self, self.pair, scale)


@dataclass(frozen=True, eq=False, kw_only=True)
class ProportionFit(PartFit):
    """The indirect effect over the total."""

    scale: str | None = "difference"

    def contrast(self, scale: str) -> tuple[float, Floats]:
        indirect, total = _PARTS @ self.values
        if abs(total) <= 1e-12 * np.abs(self.values).max():
            raise MethodError("The total effect is zero.")
        return float(indirect / total), np.array([1, -indirect / total]) @ _PARTS / total

    def covariance(self, gradient: Floats) -> Covariance:
        return super().covariance(np.where(gradient == 0, 1e-300, gradient))  # all means follow it

    def refine(self, interval: Interval, covariance: Covariance, options: Options) -> Interval:
        spread = _PARTS @ covariance.matrix[1:, 1:] @ _PARTS.T
        return fieller(interval, _PARTS @ self.values, spread, options.level)


_PARTS = np.array([[0.0, -1, 1], [-1, 0, 1]])  # the indirect effect and the total, from the means


def _contrast(fit: Fit, pair: Sequence[int], scale: str) -> tuple[float, Floats]:
    if fit.sample.is_binary and fit.sample.arms and scale != "difference":
        block = fit.sample.whole("Mediation")
        seen = {(t, y) for t in (0, 1) for y in np.unique(block.y[(block.t == t) & (block.r > 0)])}
        if not seen >= {(t, y) for t in (0, 1) for y in {1, scale != "odds_ratio"}}:
            raise MethodError(
                f"scale={scale!r} has no meaning here: all rows of one group have the same "
                f"{fit.sample.outcome}. Use scale='difference'."
            )
    value, gradient = contrast(fit.values[list(pair)], scale, fit.sample.is_binary)
    return value, gradient @ np.eye(len(WORLDS))[list(pair)]


class MediationAnalysis:
    """Natural or interventional effects, by `DoublyRobust` or `Regression`."""

    def prepare(self, request: Request) -> Sample:
        """The rows, with the mediators and any confounders of theirs among the covariates."""
        estimand = request.estimand
        ends = estimand.treatment, estimand.outcome
        columns = [name for name in estimand.columns if name not in ends]
        return renumbered(prepare(request.source, request.options, *ends, columns), "Mediation")

    def fit(self, sample: Sample, request: Request) -> MediationFit:
        """The three means, and the parts that they give."""
        estimand, options = request.estimand, request.options
        levels = _levels(sample, request)
        later = (*estimand.mediators, *estimand.confounders)
        models = models_of(request, [*sample.covariates, sample.treatment], later)
        worlds = _Worlds(
            Step.of(sample, estimand.adjustment, models),
            Step.of(sample, [*estimand.adjustment, *estimand.mediators], models),
            Step.of(sample, sample.covariates, models, is_last=True),
            levels,
            estimand.mediators,
            estimand.confounders,
        )
        values, influence = solved(worlds.means(), sample.n)
        steps = worlds.reweightings()
        names = sample.arms or [number(level) for level in levels]
        sampling = sample.gather(lambda block: block.w)
        kind, is_robust = estimand.mediation, bool(models.is_weighted and sample.arms)
        fit = MediationFit(
            sample=sample,
            values=values,
            influence=influence,
            weights=np.array([worlds.weights(a, a)[1].values * sampling for a in (0, 1)]),
            groups=np.array([[True, False], [True, True], [False, True]]),
            comparison=f"{sample.label(sample.treatment)} = {names[1]} against {names[0]}",
            population=f"all {sample.n:,} rows{whose_rows(sample, options)}",
            levels=levels,
            notes=worlds.notes(),
            models=models,
            steps=steps,
            supports=[_support(step, estimand.mediators) for step in steps],
            estimator=f"the mediation formula for {kind} effects, by iterated regression"
            + ", made multiply robust by weighted residuals" * is_robust,
        ).finished(estimand.adjustment)
        return replace(fit, related=fit.parts(estimand))


@dataclass(frozen=True, eq=False)
class _Worlds:
    """The steps given the covariates, given the mediators too, and given all before the outcome."""

    baseline: Step
    mediated: Step
    final: Step
    levels: Sequence[float]  # the control's and the treated's code, or dose
    mediators: Sequence[str]
    confounders: Sequence[str]

    def means(self) -> list[Traced]:
        """E[Y(a, M(b))] in each of the `WORLDS`."""
        step, block = self.final, self.final.sample.whole("Mediation")
        if not self.confounders:
            vars(step)["score"] = self.mediated.score
        (outcome,) = step.regress([Traced(block.y)], (0, 1), is_outcome=True)
        own = [outcome.at(level) for level in self.levels]
        inner = (
            [_over(outcome, a, self._confounders[a]) for a in (0, 1)] if self.confounders else own
        )
        outer, means = self.baseline.regress(inner, (0, 1)), []
        for a, b in WORLDS:
            mean = predicted = outer[a].at(self.levels[b])
            if step.models.is_weighted and step.sample.arms:
                first, second = self.weights(a, b)
                if self.confounders:
                    second *= self._dependence
                mean += first * outer[a].residual(predicted)
                mean += self._capped(second) * outcome.residual(own[a])
            if self.confounders:  # the draws of the confounders have an error of their own
                # Both terms estimate one mean, so the errors of their models cancel.
                gap = _over(outcome, a, self._mediators[b]) - predicted
                mean += self.weights(a, a)[0].values * gap.values
            means.append(mean.mean(block.w))
        return means

    def weights(self, a: int, b: int) -> tuple[Traced, Traced]:
        """The weights of arm b for everyone, and of arm a for everyone's mediators under b."""
        if not self.final.sample.arms:
            return Traced(np.ones(self.final.size)), Traced(1.0 * self.final.follows(0))
        inverse = self._chances[0][b] ** -1
        second = inverse * self.final.follows(a) / self.final.retention(a)
        if a != b:
            second *= self._chances[1][b] / self._chances[1][a]
        return self._capped(inverse * self.baseline.follows(b)), self._capped(second)

    def reweightings(self) -> list[Reweighting]:
        """Each arm's weights, and those that give the treated the controls' mediators."""
        sample, sampling = self.final.sample, self.final.spread(lambda block: block.w)
        found = []
        for arm, name in enumerate(("control", "treated")):
            chance = self._chances[0][arm].values if sample.arms else np.ones(sample.n)
            after = sampling * self.weights(arm, arm)[0].values
            label = name, sample.treatment
            found.append(
                Reweighting.of(label, self.baseline, self.levels[arm], chance, sampling, after)
            )
        if not sample.arms:
            return found
        chance = (self._chances[1][1] * self.final.retention(1)).values
        after, label = sampling * self.weights(1, 0)[1].values, ("treated", listing(self.mediators))
        last = Reweighting.of(
            label, self.mediated, 1, chance, found[0].after, after, sample.shares[1]
        )
        return [*found, last]

    def notes(self) -> tuple[str, ...]:
        """What the weights cannot make up for."""
        if not self.final.sample.arms:
            return ("A dose gets no weights, so the estimate rests on the outcome models.",)
        if self.confounders and self.final.models.is_weighted and self._dependence.values.ndim == 0:
            return (
                f"{listing([*self.confounders, *self.mediators])} take too many values for weights "
                "to part them, so their effects on the outcome are told apart by its model alone.",
            )
        return ()

    def _capped(self, weight: Traced) -> Traced:
        fewest = self.final.sample.counts[:2].min()
        return capped(weight, largest_weight(self.final.models, self.final.size, fewest))

    @cached_property
    def _chances(self) -> list[list[Traced]]:
        return [[step.chance(arm) for arm in (0, 1)] for step in (self.baseline, self.mediated)]

    @cached_property
    def _confounders(self) -> list[Draws]:
        return Draws.by_arm(self.baseline, self.confounders)

    @cached_property
    def _mediators(self) -> list[Draws]:
        return Draws.by_arm(self.baseline, self.mediators)

    @cached_property
    def _dependence(self) -> Traced:
        return dependence(self.baseline, self.confounders, self.mediators)


def _over(outcome: Conditional, arm: int, draws: Draws) -> Traced:
    """Each row's prediction in an arm, averaged over other values of some columns."""
    return reduce(add, (outcome.at(arm, columns) * chance for columns, chance in draws.each))


def _levels(sample: Sample, request: Request) -> Sequence[float]:
    """The arms' codes or the two doses, once the data are known to hold enough for them."""
    estimand, name, block = request.estimand, sample.treatment, sample.whole("Mediation")
    for mediator in estimand.mediators:
        if not np.ptp(block.columns[mediator]):
            raise DataError(
                f"The mediator {mediator!r} has one value in every row. Check the column."
            )
    if sample.arms:
        for code, arm in enumerate(sample.arms[:2]):
            if (rows := np.count_nonzero((block.t == code) & (block.r > 0))) < _FEWEST_ROWS:
                raise DataError(
                    f"Only {rows} usable rows have {name} = {arm}, and mediation takes "
                    f"{_FEWEST_ROWS}. Add rows."
                )
        return 0, 1
    if estimand.confounders or (doses := request.options.doses(name)) is None:
        raise MethodError(
            f"{name!r} is a dose. Natural effects compare two doses, named with treated= and "
            "control=; interventional ones compare levels, so list it in categorical= as well."
        )
    return float(doses[0]), float(doses[1])


def _support(step: Reweighting, mediators: Sequence[str]) -> Support:
    share, (arm, name) = step.unsupported, step.label
    if share <= WARN_ABOVE:
        return Support(share)
    if name == step.sample.treatment:
        finding = f"{share:.1%} of the rows have almost no chance of the {arm} value of {name}"
        return Support(share, finding, step.cause(), "Keep the rows in which either was possible.")
    finding = (
        f"{share:.1%} of the control rows have values of {name} that hardly occur when treated"
    )
    way_out = "Only the total effect can be had from these data: leave out through."
    columns = step.sample.whole("Mediation").columns
    if all(n in step.sample.levels or len(pd.unique(columns[n])) == 2 for n in mediators):
        return Support(share, finding, "", way_out)
    return Support(share, finding, "", way_out, _NUMBERS_APART)
