"""Instrumental variables: the effect on compliers, as the reduced form over the first stage.

Two-stage least squares finds both between residuals on the covariates. For one instrument of two
levels they may instead be AIPW effects (Tan 2006), and then every complier counts equally.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pandas as pd

from causalgraph.data.block import Block, ByRow, Floats
from causalgraph.data.sample import PILOT_ROWS, Sample
from causalgraph.designs.compliers import (
    USABLE_F,
    ComplierEffect,
    Moments,
    require_difference,
    treatment_amount,
    wald_statistic,
    weak_inference,
)
from causalgraph.diagnostics.chances import TARGETS, chances, recalibrated
from causalgraph.diagnostics.positivity import Support
from causalgraph.display import plots
from causalgraph.display.text import number
from causalgraph.errors import Caveat, DataError, MethodError, listing
from causalgraph.estimators.aipw import fit_outcomes, largest_weight, weighted
from causalgraph.estimators.effect import Effect
from causalgraph.estimators.method import Fit, Method, Options, Request, whose_rows
from causalgraph.estimators.partialling import (
    OUTCOME,
    TREATMENT,
    Decided,
    Nuisance,
    Slope,
    choose_controls,
    decided_by_a_logit,
    modelled,
    numbered_units,
    partial_out,
    unmodelled,
)
from causalgraph.estimators.scores import Scored, Task, scored
from causalgraph.inference.covariance import Covariance, sandwich
from causalgraph.inference.estimates import Estimates
from causalgraph.inference.intervals import Interval, quantile, two_sided
from causalgraph.models import Auto, Linear, Logit
from causalgraph.models.fitted import Family, Fitted, Given, Logistic, Response
from causalgraph.models.model import AnyModel, Model, fit_models, in_words, require_model
from causalgraph.parallel import cached_property

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# The usual interval needs this effective F, and more with many instruments, whose overfitting
# biases the estimate. `python -m benchmarks.instruments threshold` shows why.
STRONG_F = 200
STRONG_F_PER_INSTRUMENT = 20
MOST_INSTRUMENTS = 300
_FEWEST_ROWS = 10  # that a first stage must rest on, for its F to be a guide
_ROWS_PER_TERM = 5  # that each of an instrument's two levels needs, for models of its own
_ROUNDING = 1e-18  # a first stage's square, as a share of the treatment's
_OTHER_INSTRUMENT = "Use an instrument that varies between rows that are otherwise alike."


@dataclass(frozen=True)
class TwoStage(Method):
    """The effect on compliers, from all of the graph's instruments: the default for an instrument.

    `covariates` is the model that holds the covariates fixed, and `Linear()` gives textbook
    two-stage least squares. With a flexible model and one instrument of two levels, the estimate
    is doubly robust, unless the target is "weighted". Unless the first stage is strong, the
    interval is Anderson and Rubin's, which covers at any strength and may be unbounded.

    >>> offer, keen = np.random.default_rng(0).integers(2, size=(2, 4000))
    >>> took = offer * keen
    >>> data = pd.DataFrame({"offer": offer, "took": took, "pay": 2 * took + keen})
    >>> estimand = cg.identify(cg.Graph("offer -> took -> pay; took <-> pay"), "took", "pay")
    >>> effect = cg.estimate(estimand, data)
    >>> round(effect.value), effect.target, effect.is_weak
    (2, 'late', False)
    """

    strategies: ClassVar[tuple[str, ...]] = ("instrument",)
    targets: ClassVar[tuple[str, ...]] = ("late", "weighted")
    streams: ClassVar[bool] = True
    absorbs: ClassVar[bool] = True
    checks: ClassVar[tuple[str, ...]] = (
        "first_stage",
        "over_identification",
        "straight_covariates",
    )

    covariates: AnyModel = Auto()  # noqa: RUF009

    def __post_init__(self) -> None:
        require_model(self.covariates, "covariates'")
        if isinstance(self.covariates, Logit):
            raise MethodError(
                "Logit cannot be the covariates' model, which must predict numbers too. Give "
                "cg.Auto(), cg.Linear() or a scikit-learn regressor."
            )

    def describe(self) -> str:
        return (
            "The instruments' effect on the outcome was divided by their effect on the treatment, "
            f"holding any covariates fixed by {in_words(self.covariates)}."
        )

    def fit(self, sample: Sample, request: Request) -> InstrumentFit:
        require_difference(request)
        estimand, options, model = request.estimand, request.options, self.covariates
        instruments, is_linear = tuple(estimand.instruments), isinstance(model, Linear)
        amount, comparison = treatment_amount(sample, options)
        sample = sample.with_covariates(estimand.adjustment)
        offered = None
        if len(instruments) == 1 and not is_linear:
            offered = _with_instrument_as_arms(modelled(sample), instruments[0])
        if offered and options.target == "late" and not unmodelled(sample):
            fit = _doubly_robust(sample, offered, amount, model, options.seed)
        else:
            fit = least_squares(sample, instruments, amount, model, options.seed, offered)
        population = (
            f"the compliers: those of {fit.n:,} rows whose {sample.label(sample.treatment)} is "
            f"moved by {listing(map(sample.label, instruments))}"
        )
        if options.target == "weighted":
            population += ", each counted by how much that could vary"
        population += whose_rows(fit.sample, options)
        caveats = numbered_units(sample, options) if is_linear else fit.caveats
        return replace(fit, comparison=comparison, population=population, caveats=caveats)


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class InstrumentEffect(ComplierEffect):
    """The effect on compliers: those whose treatment the instruments move."""

    plot_kinds: ClassVar[Mapping[str, str]] = {
        "first_stage": "The first stage: how the treatment moves with the instruments.",
        "reduced_form": "The reduced form: how the outcome moves with the instruments.",
        **Effect.plot_kinds,
    }

    has_arms: ClassVar[bool] = True

    fit: InstrumentFit

    @property
    def first_stage_f(self) -> float:
        """The robust Wald statistic of the instruments, over their number."""
        return self.fit.strength[0]

    @property
    def effective_f(self) -> float:
        """Montiel Olea and Pflueger's F, which is `first_stage_f` if there is one instrument."""
        return self.fit.strength[1]

    @property
    def sample(self) -> Sample:
        """The rows used."""
        return self.fit.sample

    def describe(self) -> str:
        return (
            f"{self.fit.description} Unless the first stage is strong, the interval is Anderson "
            "and Rubin's."
        )

    def details(self) -> dict[str, Any]:
        return super().details() | {"effective_f": self.effective_f}

    def _draw(self, kind: str, ax: Axes | None) -> Axes:
        if kind == "effect":
            return super()._draw(kind, ax)
        block = self.sample.thinned(PILOT_ROWS).held().whole("The plot")
        treatment, outcome, x = self.fit.net_columns(block)
        estimand, names = self.estimand, self.estimand.instruments
        net = ", net of the covariates" if estimand.adjustment else ", less its mean"
        x_name = f"Treatment predicted by {listing(names)}"
        if len(names) == 1 and len(self.sample.levels.get(names[0], ())) <= 2:
            given = block.columns[names[0]] - block.columns[names[0]].mean()
            x, x_name = x * ((x * block.w) @ given) / (x**2 @ block.w), names[0]
        y, y_name = treatment, self.sample.label(estimand.treatment)
        if kind == "reduced_form":
            y, y_name = outcome, self.outcome_label
        return plots.stage(x, y, block.w, (x_name + net, y_name + net), ax)


@dataclass(frozen=True, eq=False, kw_only=True)
class InstrumentFit(Fit):
    """The ratio of the reduced form to the first stage, with an interval that suits its strength.

    `joint` stacks the effect with three estimates for each instrument: the reduced form less the
    effect times the first stage, the first stage as the Anderson-Rubin test sees it, and the
    first stage as its own F test does.
    """

    result: Any = InstrumentEffect
    joint: Estimates
    net_columns: ByRow  # the treatment, the outcome and the predicted treatment, net of covariates
    positivity: Callable[[], Support]
    description: str

    @property
    def count(self) -> int:
        """The number of independent instruments."""
        return len(self.joint.values) // 3

    @property
    def estimates(self) -> Estimates:
        return self.joint.transform(self.values, np.eye(1, len(self.joint.values)))

    @cached_property
    def joint_covariance(self) -> Covariance:
        """The covariance of `joint`."""
        return sandwich(self.joint)

    @cached_property
    def moments(self) -> Moments:
        """What the Anderson-Rubin test and Hansen's J are computed from."""
        used = slice(1, -self.count)
        residual, treatment = self.joint.values[used].reshape(2, -1)
        return Moments(
            self.values[0], residual, treatment, self.joint_covariance.matrix[used, used]
        )

    @cached_property
    def strength(self) -> tuple[float, float]:
        """The first stage's robust F, and Montiel Olea and Pflueger's effective F."""
        own = slice(-self.count, None)
        first, noise = self.joint.values[own], self.joint_covariance.matrix[own, own]
        if noise.trace() <= 1e-20 * (first @ first):
            return np.inf, np.inf
        return float(wald_statistic(first, noise) / self.count), float(
            first @ first / noise.trace()
        )

    def tail(self, statistic: float, count: int) -> float:
        """The p-value of an Anderson-Rubin statistic on so many instruments: here, of Student's."""
        return two_sided(np.sqrt(statistic), self.joint_covariance.df[0])

    def critical(self, level: float) -> float:
        """The Anderson-Rubin statistic whose p-value is 1 - level."""
        return quantile(level, self.joint_covariance.df[0]) ** 2

    def support(self) -> Sequence[Support]:
        return [self.positivity()]

    def covariance(self, gradient: Floats) -> Covariance:
        found, count = self.joint_covariance, self.count
        if found.clusters and min(found.clusters) < count + 2:
            noun, fewer = (
                ("instruments", ", or use fewer instruments") if count > 1 else ("instrument", "")
            )
            raise DataError(
                f"{min(found.clusters)} clusters are too few to measure the strength of {count} "
                f"{noun}: that takes {count + 2}. Cluster at a finer level{fewer}."
            )
        is_noisy = found.se[0] > 1e-12 * abs(self.values[0])  # and not only rounding
        return replace(found, matrix=found.matrix[:1, :1] * is_noisy, df=found.df[:1])

    def refine(self, interval: Interval, covariance: Covariance, options: Options) -> Interval:
        robust_f, effective_f = self.strength
        remark = f"The first stage's F is {number(robust_f, 3)}"
        if interval.se and (weakness := self._weakness()):
            interval, words = weak_inference(
                interval,
                self.moments,
                self.critical(options.level),
                lambda statistic: self.tail(statistic, self.count),
            )
            remark += f", {weakness}. This one is {words}"
        else:
            interval = self._if_strong(interval, options.level)
        if effective_f < USABLE_F or np.isinf(interval.ci).any():
            return replace(interval, caveats=(Caveat(f"{remark}.", "instrument"),))
        return replace(interval, notes=(f"{remark}.", *interval.notes))

    def _weakness(self) -> str:
        """Why the usual interval will not do; empty if it will."""
        if (effective_f := self.strength[1]) < USABLE_F:
            return "too weak for the usual interval"
        if effective_f < (strong := max(STRONG_F, STRONG_F_PER_INSTRUMENT * self.count)):
            return f"and the usual interval can fall short below an effective F of {strong}"
        return ""

    def _if_strong(self, usual: Interval, level: float) -> Interval:
        return usual


@dataclass(frozen=True, eq=False, kw_only=True)
class LeastSquaresFit(InstrumentFit):
    """Both stages on orthonormal instruments, with HC1 or CR1 errors.

    Its Anderson-Rubin statistic is a squared sum over its own sum of squares. That has an upper
    bound, and as a share of the bound it follows a beta distribution.
    """

    slope: Slope

    @cached_property
    def joint_covariance(self) -> Covariance:
        found = self.slope.covariance(self.joint)
        scale = np.ones(len(found.matrix))  # the first stage has a coefficient for each instrument
        scale[-self.count :] = np.sqrt(self._factor(self.count) / self._factor(1))
        return replace(found, matrix=found.matrix * np.outer(scale, scale))

    def tail(self, statistic: float, count: int) -> float:
        from scipy.special import betaincc

        bound, df = self._bound_and_df()
        return float(betaincc(count / 2, df / 2, np.clip(statistic / bound, 0, 1)))

    def critical(self, level: float) -> float:
        from scipy.special import betaincinv

        bound, df = self._bound_and_df()
        return bound * float(betaincinv(self.count / 2, df / 2, level))

    def _bound_and_df(self) -> tuple[float, int]:
        """The rows or clusters, over their small-sample factor; and those not spent on terms."""
        if clusters := min(self.joint_covariance.clusters, default=0):
            return clusters - 1, clusters - 1 - self.count
        left = self.slope.residuals
        return left.rows / self._factor(1), left.rows - left.rank - self.count

    def _factor(self, slopes: int) -> float:
        return self.slope.residuals.small_sample_factor(slopes, self.sample)

    def _weakness(self) -> str:
        # An instrument that singles out a few rows fits them exactly.
        is_narrow = not self.sample.is_clustered and self.moments.effective_rows < _FEWEST_ROWS
        narrow = "but from too few rows for the usual interval" if is_narrow else ""
        return super()._weakness() or narrow

    def _if_strong(self, usual: Interval, level: float) -> Interval:
        return self.slope.for_few_units(usual, self.estimates, level)


def least_squares(
    sample: Sample,
    instruments: tuple[str, ...],
    amount: ByRow,
    model: AnyModel,
    seed: int,
    offered: Sample | None = None,
) -> InstrumentFit:
    """Two-stage least squares, with the terms of `model` for the sample's covariates.

    `offered` has the instrument as its arms, if a logit is to judge its positivity too.
    """
    indicators, count = _instrument_columns(sample, instruments)
    centre = sample.centres[sample.outcome]

    def columns(block: Block) -> Floats:
        return np.vstack([amount(block), block.y - centre, indicators(block)])

    def fitted(rows: Sample, model: AnyModel, predicted: Mapping[str, ByRow]) -> Slope:
        controls = choose_controls(
            rows, [Nuisance(model, predicted)] if rows.covariates else [], seed
        )
        return Slope(partial_out(rows, controls, columns, 2 + count))

    # Several instruments are modelled as one: the mix of them that moves the treatment.
    is_flexible, mix = bool(sample.covariates) and not isinstance(model, Linear), np.ones(count)
    if is_flexible and count > 1:
        mix = fitted(sample if unmodelled(sample) else sample.pilot, Linear(), {}).prediction[2:]
    predicted: dict[str, ByRow] = {
        "the instruments": lambda block: mix @ indicators(block),
        TREATMENT: amount,
        OUTCOME: lambda block: block.y - centre,
    }
    slope = fitted(sample, model, predicted)
    left, (first_stage, reduced_form) = slope.residuals, slope.stages
    left.require_spare_rows(max(len(first_stage), 1))
    if not len(first_stage):
        raise DataError(
            f"The instrument {listing(map(repr, instruments))} does not vary{_held_fixed(sample)}, "
            "so it can move nothing. Use data in which it does, or another instrument."
        )
    if slope.explained <= _ROUNDING * left.squares[0]:
        raise _unmoved(sample, instruments)

    def net_columns(block: Block) -> Floats:
        return np.vstack([left(block)[:2], slope.predicted(block)])

    def influence(block: Block) -> Floats:
        (t, y, moved), z = net_columns(block), slope.instruments.T @ left(block) * block.w
        return np.vstack(
            [slope.influence(block), z * (y - slope.value * t), z * t, z * (t - moved)]
        )

    def positivity() -> Support:
        decided = max(
            slope.decided if is_flexible else 0, decided_by_a_logit(offered) if offered else 0
        )
        return Decided.of(decided, sample, instruments, _OTHER_INSTRUMENT)

    values = np.hstack(
        [slope.value, reduced_form - slope.value * first_stage, first_stage, first_stage]
    )
    held = f", holding the covariates fixed by {in_words(model)}" if sample.covariates else ""
    return LeastSquaresFit(
        sample=sample,
        values=values[:1],
        joint=Estimates(values, sample, influence, slope.leverage),
        net_columns=net_columns,
        positivity=positivity,
        slope=slope,
        nuisance=slope.models(),
        notes=left.notes(),
        description="Two-stage least squares on all instruments, with a sandwich standard "
        f"error{held}.",
    )


def _instrument_columns(sample: Sample, names: Sequence[str]) -> tuple[ByRow, int]:
    """Each number instrument, centred, and an indicator for each level of the others."""
    codes = {name: np.arange(len(sample.levels[name])) for name in names if name in sample.levels}
    count, centres = sum(len(codes.get(name, "1")) for name in names), sample.centres
    if count > MOST_INSTRUMENTS:
        raise MethodError(
            f"The levels of {listing(names)} make {count:,} instruments, and the limit is "
            f"{MOST_INSTRUMENTS}. Group the levels."
        )

    def column(block: Block, name: str) -> Floats:
        values = block.columns[name]
        return values == codes[name][:, None] if name in codes else values - centres[name]

    return lambda block: np.vstack([column(block, name) for name in names], dtype=float), count


def _with_instrument_as_arms(sample: Sample, instrument: str) -> Sample | None:
    """The sample with the instrument's two levels as its arms; None if that does not suit it."""
    if not sample.covariates:
        return None
    levels, high = sample.levels.get(instrument), 1.0
    if levels is None:  # three values from each block tell whether there are more than two
        seen = sample.sum(lambda block: pd.unique(block.columns[instrument])[:3].tolist())
        levels, high = tuple(sorted(set(seen))), max(seen)
    if len(levels) != 2:
        return None
    coded = sample.map(lambda b: b.with_column(instrument, 1 * (b.columns[instrument] == high)))
    coded = replace(coded, levels={**sample.levels, instrument: levels})
    found = coded.with_roles(treatment=instrument)
    terms = 1 + sum(len(sample.levels.get(name, "1")) for name in sample.covariates)
    return found if found.counts.min() >= _ROWS_PER_TERM * terms else None


def _doubly_robust(
    sample: Sample, offered: Sample, amount: ByRow, model: AnyModel, seed: int
) -> InstrumentFit:
    """The instrument's AIPW effect on the outcome, over its AIPW effect on the treatment."""

    def as_outcome(block: Block) -> Block:
        return block.changed(y=amount(block))

    task = Task(TARGETS["ate"], seed)
    found = _scored(offered, model, task)
    offered, score = found.sample, found.score
    outcomes = fit_outcomes(offered, model, task, score=score)
    uptakes = _fit_uptakes(found, amount, model, seed, is_binary=len(sample.arms) == 2)
    most, taken = largest_weight(offered, task), replace(found, sample=offered.map(as_outcome))
    reduced_form = weighted(found, task, outcomes, is_orthogonal=True, most=most)
    first_stage = weighted(taken, task, uptakes, is_orthogonal=True, most=most)
    (gained,), (moved,) = np.diff([reduced_form.values, first_stage.values])
    if moved**2 <= _ROUNDING * np.mean(offered.pilot.gather(amount) ** 2):
        raise _unmoved(sample, (offered.treatment,))
    value = gained / moved
    on_outcome, on_uptake = reduced_form.estimates.influence, first_stage.estimates.influence

    def influence(block: Block) -> Floats:
        (y,), (t,) = np.diff([on_outcome(block), on_uptake(as_outcome(block))], axis=1)
        return np.array([(y - value * t) / moved, y - value * t, t, t])

    def net_columns(block: Block) -> Floats:
        chance = chances(score, block)
        t, y = (
            values - sum(chance[arm] * fit.predict(block)[0] for arm, fit in fits.items())
            for values, fits in [(amount(block), uptakes), (block.y, outcomes)]
        )
        return np.array([t, y, (block.t - chance[1]) * moved])

    values = np.array([value, 0, moved, moved])
    return InstrumentFit(
        sample=offered,
        values=values[:1],
        joint=Estimates(values, offered, influence, reduced_form.estimates.weights),
        net_columns=net_columns,
        positivity=lambda: _for_instrument(reduced_form.support()[0], offered.treatment),
        nuisance={
            "instrument": [found.fitted],
            "treatment": [fit for fit in uptakes.values() if not isinstance(fit, Given)],
            "outcome": list(outcomes.values()),
        },
        caveats=found.caveats,
        description="The estimate is doubly robust: the instrument's AIPW effect on the outcome, "
        f"over its AIPW effect on the treatment. Each nuisance model was {in_words(model)}.",
    )


def _scored(sample: Sample, model: AnyModel, task: Task) -> Scored:
    """The instrument's propensity score. A regressor's predictions are turned into chances."""
    if isinstance(model, Model) or hasattr(model, "predict_proba"):
        return scored(sample, model, task)
    response = Response("the instrument", Family(), lambda block: block.t)
    (fit,) = fit_models(model, sample, [response], "propensity", seed=task.seed)
    clipped = Given(lambda block: fit.predict(block).clip(0, 1))
    return Scored(sample, recalibrated(sample, clipped, sample.shares[:, None] / 20), fit)


def _fit_uptakes(
    found: Scored, amount: ByRow, model: AnyModel, seed: int, *, is_binary: bool
) -> dict[int, Fitted]:
    """The treatment's model at each level of the instrument.

    Under one-sided compliance the treatment never varies at one level, which then needs no model.
    """
    sample, family = found.sample, Logistic() if is_binary else Family()
    arms, amounts = sample.pilot.gather(lambda block: np.array([block.t, amount(block)]))

    def constant(arm: int) -> Fitted:
        value = amounts[arms == arm][0]
        return Given(lambda block: np.full(len(block), value))

    def response(arm: int) -> Response:
        name = f"the treatment where {sample.treatment} = {sample.arms[arm]}"
        return Response(name, family, amount, lambda block: block.t == arm)

    fits = {arm: constant(arm) for arm in range(2)}
    if varying := {arm: response(arm) for arm in fits if np.ptp(amounts[arms == arm])}:
        responses = list(varying.values())
        fitted = fit_models(model, sample, responses, "outcome", seed=seed, score=found.score)
        fits |= dict(zip(varying, fitted, strict=True))
    return fits


def _for_instrument(support: Support, name: str) -> Support:
    """The support of an instrument's two levels, in an instrument's words."""
    return replace(
        support,
        finding=f"for {support.unsupported:.1%} of the rows, the covariates all but decide the "
        f"instrument {name!r}",
        way_out=_OTHER_INSTRUMENT,
        alternatives={"target='weighted'": "weighted"},
        advice="target='weighted' gives such rows little weight.",
        headline="The effect on all compliers cannot be estimated",
    )


def _unmoved(sample: Sample, instruments: tuple[str, ...]) -> DataError:
    return DataError(
        f"{sample.treatment!r} does not move at all with the instrument "
        f"{listing(map(repr, instruments))}{_held_fixed(sample)}, so its effect cannot be "
        "estimated. Use another instrument."
    )


def _held_fixed(sample: Sample) -> str:
    return f" once {listing(sample.covariates)} are held fixed" if sample.covariates else ""
