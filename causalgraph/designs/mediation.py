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
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from causalgraph.data.block import Array, Floats, Ints
from causalgraph.data.prepare import prepare
from causalgraph.data.sample import Sample
from causalgraph.diagnostics.positivity import WARN_ABOVE, Support
from causalgraph.display.progress import progress
from causalgraph.display.text import number
from causalgraph.errors import DataError, MethodError, listing, prefixed
from causalgraph.estimators.effect import Effect, effect_table
from causalgraph.estimators.iterated import (
    Columns,
    ConditionalMean,
    Models,
    Reweighting,
    Step,
    TracedFit,
    TracedModel,
    WeightedEffect,
    WeightedFit,
    renumbered,
)
from causalgraph.estimators.method import Options, Request
from causalgraph.inference.covariance import Covariance
from causalgraph.inference.intervals import Interval, fieller
from causalgraph.inference.traced import Traced
from causalgraph.models import Auto
from causalgraph.models.model import Model
from causalgraph.parallel import cached_property, in_parallel

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_WORLDS = ((0, 0), (1, 0), (1, 1))  # the treatment of the outcome, and that of the mediators
_PARTS = np.array([[0.0, -1, 1], [-1, 0, 1]])  # the indirect effect and the total, from the means
_SHARED = ("sample", "values", "influence", "weights", "groups", "comparison", "population")
_FEWEST_ROWS = 5
_MOST_CELLS = 8
_DONORS = 10  # the largest of the usual pools (van Buuren 2018, section 3.4)
# A model can reach along a number. These shares warn and refuse, as for the front door.
_NUMBERS_APART = 0.05, 0.5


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
        estimand, levels = request.estimand, _levels(sample, request)
        worlds = _Worlds(sample, request, levels)
        means, steps = worlds.means(), worlds.reweightings()
        names = sample.arms or [number(level) for level in levels]
        keys = sample.arms or levels
        estimator = (
            f"the mediation formula for {estimand.mediation} effects, by iterated regression"
        )
        if worlds.is_robust:
            estimator += ", made multiply robust by weighted residuals"
        fit = MediationFit.of(
            means,
            sample,
            request.options,
            names=[(keys[a], keys[b]) for a, b in _WORLDS],
            weights=np.array([worlds.weights(a, a)[1].values * worlds.block.w for a in (0, 1)]),
            groups=np.array([[True, False], [True, True], [False, True]]),
            comparison=f"{sample.label(sample.treatment)} = {names[1]} against {names[0]}",
            levels=levels,
            notes=worlds.notes(),
            models=worlds.models,
            steps=steps,
            supports=[_support(step, estimand.mediators) for step in steps],
            estimator=estimator,
        ).finished(request, worlds.steps, estimand.adjustment)
        return replace(fit, related=fit.parts(estimand))


class _Worlds:
    """The steps given the covariates, given the mediators too, and given all before the outcome."""

    def __init__(self, sample: Sample, request: Request, levels: Sequence[float]) -> None:
        estimand, self.sample, self.levels = request.estimand, sample, levels
        always = (*estimand.mediators, *estimand.confounders, sample.treatment)
        self.models = models = Models.of(request, [*sample.covariates, sample.treatment], always)
        self.block, self.is_robust = sample.whole("Mediation"), models.is_weighted and sample.arms
        self.baseline = Step.of(sample, estimand.adjustment, models)
        self.mediated = self.final = Step.of(sample, sample.covariates, models, is_last=True)
        self.steps = [self.baseline, self.final]
        self.mediators = Distribution(self.baseline, estimand.mediators)
        self.confounders = None
        if estimand.confounders:
            self.confounders = Distribution(self.baseline, estimand.confounders)
            self.mediated = Step.of(sample, [*estimand.adjustment, *estimand.mediators], models)
            self.steps.insert(1, self.mediated)
        self.by_baseline, self.by_mediators = in_parallel(
            lambda step: [step.chance(arm) for arm in (0, 1)],
            [self.baseline, self.mediated],
            sample.n,
        )

    def means(self) -> list[Traced]:
        """E[Y(a, M(b))] in each of the `_WORLDS`."""
        (outcome,) = self.final.regress([Traced(self.block.y)], (0, 1), is_outcome=True)
        inner = own = [outcome.at(level) for level in self.levels]
        if self.confounders:
            inner = [self.confounders.averaged(outcome, a, a) for a in (0, 1)]
        outer, means = self.baseline.regress(inner, (0, 1)), []
        for a, b in _WORLDS:
            mean = predicted = outer[a].at(self.levels[b])
            if self.is_robust:
                first, second = self.weights(a, b)
                if self._independence:
                    second = self._capped(second * self._independence)
                mean += first * outer[a].residual(predicted)
                mean += second * outcome.residual(own[a])
            if self.confounders:  # the draws of the confounders have an error of their own
                # Both terms estimate one mean, so the errors of their models cancel.
                gap = self.mediators.averaged(outcome, a, b) - predicted
                mean += self.weights(a, a)[0].values * gap.values
            means.append(mean.mean(self.block.w))
        return means

    def weights(self, a: int, b: int) -> tuple[Traced, Traced]:
        """The weights of arm b for everyone, and of arm a for everyone's mediators under b."""
        if not self.sample.arms:
            return self.by_baseline[b], Traced(1.0 * self.final.follows(0))
        inverse = self.by_baseline[b] ** -1
        second = inverse * self.final.follows(a) / self._retention[a]
        if a != b:
            second *= self.by_mediators[b] / self.by_mediators[a]
        return self._capped(inverse * self.baseline.follows(b)), self._capped(second)

    def reweightings(self) -> list[Reweighting]:
        """Each arm's weights, and those that give the treated the controls' mediators."""
        sample, w, found = self.sample, self.block.w, []
        for arm, name in enumerate(("control", "treated")):
            label, level = (name, sample.treatment), self.levels[arm]
            chance, after = self.by_baseline[arm].values, w * self.weights(arm, arm)[0].values
            found.append(Reweighting.of(label, self.baseline, level, chance, w, after))
        if not sample.arms:
            return found
        label, usual = ("treated", listing(self.mediators.names)), sample.shares[1]
        chance = (self.by_mediators[1] * self._retention[1]).values
        before, after = found[0].after, w * self.weights(1, 0)[1].values
        return [*found, Reweighting.of(label, self.mediated, 1, chance, before, after, usual)]

    def notes(self) -> tuple[str, ...]:
        """What the weights cannot make up for."""
        if not self.sample.arms:
            return ("A dose gets no weights, so the estimate rests on the outcome models.",)
        if self.confounders and self.is_robust and not self._independence:
            names = listing([*self.confounders.names, *self.mediators.names])
            return (
                f"{names} take too many values for weights to part them, so their effects on the "
                "outcome are told apart by its model alone.",
            )
        return ()

    def _capped(self, weight: Traced) -> Traced:
        return self.final.capped(weight, self.sample.counts[:2].min())

    @cached_property
    def _retention(self) -> list[Traced]:
        return [self.final.retention(arm) for arm in (0, 1)]

    @cached_property
    def _independence(self) -> Traced | None:
        """The weights that part confounders from mediators, if either has few values."""
        first, second = self.confounders, self.mediators
        if first is None:
            return None
        for own, other in ((first, second), (second, first)):
            if (cells := own.cells) is not None:
                given = self.baseline.classify(listing(own.names), cells, other.names)
                return self.baseline.as_known(own.model.chance(cells) / given.chance(cells))
        if not isinstance(self.models.outcome, Model) or self.models.folds:
            raise MethodError(
                f"{listing([*first.names, *second.names])} take too many values for the weights "
                "that a cross-fitted outcome model needs. Use a built-in one, without folds."
            )
        return None


@dataclass(frozen=True, eq=False)
class Distribution:
    """The distribution of some columns given the treatment and the covariates, as weighted draws.

    Columns with few combinations of values take each one, with its modelled chance. Others take the
    values of the rows with the nearest predictions, as in predictive mean matching (Little 1988).
    """

    step: Step
    names: Sequence[str]

    def averaged(self, outcome: ConditionalMean, a: int, b: int) -> Traced:
        """Each row's predicted outcome under arm a, averaged over these columns under arm b."""
        draws = progress(self.draws[b], f"Draws of {listing(self.names)}")
        return reduce(add, (outcome.at(a, columns) * chance for columns, chance in draws))

    @cached_property
    def draws(self) -> list[list[tuple[Columns, Floats | float]]]:
        """For each arm, some values of the columns for every row, each set with its chance."""
        columns, treatment = self.step.sample.whole("Mediation").columns, self.step.sample.treatment

        def of(rows: Ints | int) -> Columns:
            return {name: columns[name][rows] for name in self.names}

        if self.cells is None:
            return [[(of(each), 1 / len(rows)) for each in rows] for rows in self._donors()]
        examples = list(enumerate(np.unique(self.cells, return_index=True)[1]))
        return [
            [(of(row), self.model.chance(cell, {treatment: arm}).values) for cell, row in examples]
            for arm in (0, 1)
        ]

    @cached_property
    def cells(self) -> Ints | None:
        """A code for each combination of the columns' values, if there are few."""
        cells = self.step.sample.whole("Mediation").cells(self.names)
        return cells if 0 < cells.max() < _MOST_CELLS else None

    @cached_property
    def model(self) -> TracedModel:
        """The model of the `cells`."""
        assert self.cells is not None
        return self.step.classify(listing(self.names), self.cells)

    def _donors(self) -> list[Ints]:
        """For each arm, and for every row, the arm's rows whose predicted values are nearest."""
        from scipy.spatial import KDTree

        step, sample = self.step, self.step.sample
        block = sample.whole("Mediation")
        values: list[Array] = []
        for name in self.names:
            column, count = block.columns[name], len(sample.levels.get(name, ()))
            values += [1.0 * (column == code) for code in range(1, count)] if count else [column]
        values = [(each - each.mean()) / each.std() for each in values if np.ptp(each)] or [block.w]
        models = replace(step.models, outcome=Auto(), folds=None)
        means = step.regress([Traced(each) for each in values], (0, 1), models=models)
        ties = 1e-6 * sample.ranks(models.seed, "Mediation") / step.size  # are broken at random

        def donors(arm: int) -> Ints:
            points = np.array([*(mean.at(arm).values for mean in means), ties]).T
            pool = np.flatnonzero(block.t == arm)
            nearest = pool[KDTree(points[pool]).query(points, min(_DONORS + 1, len(pool)))[1]].T
            # A row must not draw its own values, which go with the rest of it.
            return np.where(nearest[:-1] == block.row, nearest[-1], nearest[:-1])

        return list(in_parallel(donors, (0, 1), step.size))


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


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class MediationEffect(WeightedEffect):
    """The total effect, with its direct and indirect parts."""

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

    def parts(self) -> dict[str, Effect]:
        """Those of the direct effect, indirect effect and proportion that could be estimated."""
        return {name.split()[0]: e for name, e in self.related.items() if isinstance(e, Effect)}

    def sections(self) -> list[str | pd.DataFrame]:
        (first, *rest), parts = super().sections(), self.parts().values()
        notes = [prefixed("  ", note) for each in parts for note in each.inference.notes]
        return [first, *(each.sentence() for each in parts), *rest, *notes]

    def details(self) -> dict[str, Any]:
        parts = {name: effect.to_dict() for name, effect in self.parts().items()}
        return {"mediation": self.estimand.mediation, "means": self.means, **parts}

    def _draw(self, kind: str, ax: Axes | None) -> Axes:
        parts = {name: effect for name, effect in self.parts().items() if name != "proportion"}
        return effect_table({self.noun: self, **self.named_groups(), **parts}).plot(ax)


@dataclass(frozen=True, eq=False, kw_only=True)
class MediationFit(WeightedFit):
    """The means in the three `_WORLDS`."""

    result: Any = MediationEffect
    pair: tuple[int, int] = (0, 2)

    levels: Sequence[float]  # the control's and the treated's code, or dose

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


@dataclass(frozen=True, eq=False, kw_only=True)
class PartFit(TracedFit):
    """The means of the `whole`, of which another pair is compared."""

    result: Any = PartEffect

    whole: MediationFit
    noun: str

    def contrast(self, scale: str) -> tuple[float, Floats]:
        return replace(self.whole, values=self.values, pair=self.pair).contrast(scale)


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
