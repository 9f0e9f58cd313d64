"""Instruments: the effect on compliers, with an interval that survives a weak first stage."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

import numpy as np

from causalgraph.data.block import Block, ByRow, Floats, Largest, Roles
from causalgraph.data.sample import PILOT_ROWS, Sample
from causalgraph.designs.compliers import (
    USABLE_F,
    ComplierEffect,
    Moments,
    Pieces,
    require_difference,
    solve,
    treatment_amount,
    weak_inference,
)
from causalgraph.diagnostics.chances import TARGETS, chances, in_arm, recalibrated
from causalgraph.diagnostics.positivity import Support
from causalgraph.display import plots
from causalgraph.display.text import number
from causalgraph.errors import Caveat, DataError, MethodError, OverlapError, advised, listing
from causalgraph.estimators.aipw import fit_outcomes, largest_weight, weighted
from causalgraph.estimators.arms import ArmFit
from causalgraph.estimators.effect import Effect
from causalgraph.estimators.method import Fit, Method, Options, Request, whose_rows
from causalgraph.estimators.partialling import (
    Controls,
    Decided,
    Nuisance,
    Residuals,
    choose_controls,
    decided_by_a_logit,
    for_few_units,
    modelled,
    numbered_units,
    orthonormal,
    partial_out,
    slope_covariance,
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


class Reference(Protocol):
    """The distribution of the Anderson-Rubin statistic at the true effect."""

    def tail(self, statistic: float, count: int) -> float:
        """The p-value of a statistic on so many instruments."""

    def critical(self, level: float, count: int) -> float:
        """The statistic whose p-value is 1 - level."""


@dataclass(frozen=True, kw_only=True)
class _Set(Interval):
    """An interval that spans Anderson and Rubin's confidence set."""

    pieces: Pieces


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
    first_stage_f: float

    @staticmethod
    def of(*, fit: InstrumentFit, inference: Interval, **rest: Any) -> InstrumentEffect:
        """The effect, from what the pipeline found."""
        return InstrumentEffect(
            fit=fit,
            inference=inference,
            first_stage_f=fit.strength[0],
            confidence_set=inference.pieces if isinstance(inference, _Set) else (inference.ci,),
            is_weak=isinstance(inference, _Set),
            **rest,
        )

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
        outcome, treatment, x = self.fit.residuals(block)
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

    result: Any = InstrumentEffect.of
    joint: Estimates
    # The outcome, the treatment, and the instruments' part of the treatment, net of the covariates.
    residuals: Callable[[Block], Floats]
    description: str

    @property
    def joint_covariance(self) -> Covariance:
        """The covariance of `joint`."""
        raise NotImplementedError

    @property
    def reference(self) -> Reference:
        """What the Anderson-Rubin statistic is compared with."""
        raise NotImplementedError

    @property
    def is_narrow(self) -> bool:
        """Whether the first stage rests on so few rows that its F is no guide."""
        return False

    def if_strong(self, usual: Interval, level: float) -> Interval:
        """The interval where the first stage is strong."""
        return usual

    @property
    def first_stage(self) -> Floats:
        """The treatment's response to each instrument."""
        return self.joint.values[-(len(self.joint.values) // 3) :]

    @property
    def estimates(self) -> Estimates:
        return self.joint.transform(self.values, np.eye(1, len(self.joint.values)))

    @cached_property
    def moments(self) -> Moments:
        """What the Anderson-Rubin test and Hansen's J are computed from."""
        used = slice(1, -len(self.first_stage))
        residual, treatment = np.split(self.joint.values[used], 2)
        covariance = self.joint_covariance.matrix[used, used]
        return Moments(self.values[0], residual, treatment, covariance)

    @cached_property
    def strength(self) -> tuple[float, float]:
        """The first stage's robust F, and Montiel Olea and Pflueger's effective F."""
        first, count = self.first_stage, len(self.first_stage)
        noise = self.joint_covariance.matrix[-count:, -count:]
        if noise.trace() <= 1e-20 * (first @ first):
            return np.inf, np.inf
        return float(first @ solve(noise, first) / count), float(first @ first / noise.trace())

    def covariance(self, gradient: Floats) -> Covariance:
        found, count = self.joint_covariance, len(self.first_stage)
        if found.clusters and min(found.clusters) < count + 2:
            raise DataError(
                f"{min(found.clusters)} clusters are too few to measure the strength of {count} "
                f"instrument{'s' * (count > 1)}: that takes {count + 2}. Cluster at a finer level"
                f"{', or use fewer instruments' * (count > 1)}."
            )
        is_noisy = found.se[0] > 1e-12 * abs(self.values[0])  # and not only rounding
        return replace(found, matrix=found.matrix[:1, :1] * is_noisy, df=found.df[:1])

    def refine(self, interval: Interval, covariance: Covariance, options: Options) -> Interval:
        (robust_f, effective_f), count = self.strength, len(self.first_stage)
        strong = max(STRONG_F, STRONG_F_PER_INSTRUMENT * count)
        remark = f"The first stage's F is {number(robust_f, 3)}"
        if interval.se and (effective_f < strong or self.is_narrow):
            test = self.reference
            critical = test.critical(options.level, count)
            interval, pieces, words = weak_inference(
                interval, self.moments, critical, lambda statistic: test.tail(statistic, count)
            )
            interval = _Set(**vars(interval), pieces=pieces)
            if effective_f < USABLE_F:
                remark += ", too weak for the usual interval"
            elif effective_f < strong:
                remark += (
                    f", and the usual interval can fall short below an effective F of {strong}"
                )
            else:
                remark += ", but from too few rows for the usual interval"
            remark += f". This one is {words}"
        else:
            interval = self.if_strong(interval, options.level)
        if effective_f < USABLE_F or np.isinf(interval.ci).any():
            return replace(interval, caveats=(Caveat(f"{remark}.", "instrument"),))
        return replace(interval, notes=(f"{remark}.", *interval.notes))


def unmoved(sample: Sample, instruments: tuple[str, ...]) -> DataError:
    """The refusal of a first stage that is exactly 0."""
    return DataError(
        f"{sample.treatment!r} does not move at all with the instrument "
        f"{listing(map(repr, instruments))}{held_fixed(sample)}, so its effect cannot be "
        "estimated. Use another instrument."
    )


def held_fixed(sample: Sample) -> str:
    """A clause that names the covariates, if there are any."""
    return f" once {listing(sample.covariates)} are held fixed" if sample.covariates else ""


MOST_INSTRUMENTS = 300
_FEWEST_ROWS = 10


@dataclass(frozen=True)
class ScoreTest:
    """The distribution of a squared sum over its own sum of squares, which has an upper bound."""

    units: int  # rows or clusters
    spare: int  # those not spent on coefficients
    inflation: float  # the small-sample factor that the covariance already holds

    def tail(self, statistic: float, count: int) -> float:
        """The p-value of a statistic on so many instruments."""
        from scipy.special import betaincc

        share = np.clip(statistic * self.inflation / self.units, 0, 1)
        return float(betaincc(count / 2, self.spare / 2, share))

    def critical(self, level: float, count: int) -> float:
        """The statistic whose p-value is 1 - level."""
        from scipy.special import betaincinv

        return float(betaincinv(count / 2, self.spare / 2, level)) * self.units / self.inflation


@dataclass(frozen=True, eq=False, kw_only=True)
class LeastSquaresFit(InstrumentFit):
    """Both stages on orthonormal instruments, with HC1 or CR1 errors."""

    partialled: Residuals  # the outcome, the treatment and the instruments
    instruments: tuple[str, ...]
    decided: float  # the share of the instruments' variance that flexible terms explain

    def support(self) -> Sequence[Support]:
        way_out = "Use an instrument that varies between rows that are otherwise alike."
        return [Decided.of(self.decided, self.sample, self.instruments, way_out)]

    @cached_property
    def joint_covariance(self) -> Covariance:
        found, count = slope_covariance(self.joint, self._factor(1)), len(self.first_stage)
        scale = np.ones(len(found.matrix))
        scale[-count:] = np.sqrt(self._factor(count) / self._factor(1))
        return replace(found, matrix=found.matrix * np.outer(scale, scale))

    @property
    def reference(self) -> ScoreTest:
        count, left = len(self.first_stage), self.partialled
        if not (clusters := min(self.joint_covariance.clusters, default=0)):
            return ScoreTest(left.rows, left.rows - left.rank - count, self._factor(1))
        return ScoreTest(clusters, clusters - 1 - count, clusters / (clusters - 1))

    @property
    def is_narrow(self) -> bool:
        # An instrument that singles out a few rows fits them exactly.
        return not self.sample.is_clustered and self.moments.support < _FEWEST_ROWS

    def if_strong(self, usual: Interval, level: float) -> Interval:
        return for_few_units(usual, self.estimates, self._factor(1), level)

    def _factor(self, slopes: int) -> float:
        return self.partialled.small_sample_factor(slopes, self.sample)


def least_squares(
    sample: Sample, instruments: tuple[str, ...], amount: ByRow, model: AnyModel, seed: int
) -> LeastSquaresFit:
    """Two-stage least squares, with the terms of `model` for the sample's covariates."""
    centre = sample.centres[sample.outcome]
    indicators, count = _instrument_columns(sample, instruments)

    def outcome(block: Block) -> Floats:
        return block.y - centre

    def columns(block: Block) -> Floats:
        return np.vstack([outcome(block), amount(block), indicators(block)])

    def stages(controls: Controls) -> tuple[Residuals, Floats, Floats]:
        """The residuals, the instruments' orthonormal axes, and both stages' coefficients."""
        left = partial_out(sample, controls, columns, 2 + count)
        axes = orthonormal(left.products[2:, 2:], left.squares[2:])
        left.require_spare_rows(max(axes.shape[1], 1))
        if not axes.size:
            raise DataError(
                f"The instrument {listing(map(repr, instruments))} does not vary"
                f"{held_fixed(sample)}, so it can move nothing. Use data in which it does, or "
                "another instrument."
            )
        coef = left.products[:2, 2:] @ axes
        if coef[1] @ coef[1] <= 1e-18 * left.squares[1]:
            raise unmoved(sample, instruments)
        return left, axes, coef

    is_straight = isinstance(model, Linear) or not sample.covariates
    if is_straight:
        controls = choose_controls(sample, [Nuisance(model, {})] if sample.covariates else [])
    else:
        # Several instruments are modelled as one: the mix of them that moves the treatment.
        mix = np.ones(1)
        if count > 1:
            _, axes, coef = stages(choose_controls(sample, [Nuisance(Linear(), {})]))
            mix = axes @ coef[1]
        modelled = {
            "the instruments": lambda block: mix @ indicators(block),
            "the treatment": amount,
            "the outcome": outcome,
        }
        controls = choose_controls(sample, [Nuisance(model, modelled)], seed)
    left, axes, (reduced_form, first_stage) = stages(controls)
    strength, push = first_stage @ first_stage, axes @ first_stage
    value = first_stage @ reduced_form / strength

    def residuals(block: Block) -> Floats:
        return np.vstack([left(block)[:2], push @ left(block)[2:]])

    def influence(block: Block) -> Floats:
        y, t, moved = residuals(block)
        error, z = y - value * t, axes.T @ left(block)[2:] * block.w
        return np.vstack([block.w * moved * error / strength, z * error, z * t, z * (t - moved)])

    decided = 0.0 if is_straight else 1 - strength / (push @ left.within[2:, 2:] @ push)
    values = np.r_[value, reduced_form - value * first_stage, first_stage, first_stage]
    return LeastSquaresFit(
        sample=sample,
        values=values[:1],
        joint=Estimates(values, sample, influence, lambda b: b.w * (push @ left(b)[2:])[None] ** 2),
        residuals=residuals,
        partialled=left,
        instruments=instruments,
        decided=decided,
        nuisance={
            "treatment": [left.model_of(1, "the treatment")],
            "outcome": [left.model_of(0, "the outcome")],
        },
        notes=left.notes(),
        description="Two-stage least squares on all instruments, with a sandwich standard error"
        + f", holding the covariates fixed by {in_words(model)}" * bool(sample.covariates)
        + ".",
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


_ROWS_PER_TERM = 5  # that each of the instrument's levels needs, for models of its own


@dataclass(frozen=True)
class _Student:
    """The distribution of a squared t statistic."""

    df: float

    def tail(self, statistic: float, count: int) -> float:
        return two_sided(np.sqrt(statistic), self.df)

    def critical(self, level: float, count: int) -> float:
        return quantile(level, self.df) ** 2


class _InstrumentSupport(Support):
    """The share of rows that could hardly have had one of the instrument's levels."""

    def caveat(self) -> Caveat:
        text = f"Overlap is thin: {self.finding}, so the estimate leans on the models there."
        advice = " target='weighted' gives such rows little weight."
        return Caveat(advised(f"{text} {self.cause}".rstrip(), advice), "positivity")

    def refusal(self, way_out: str = "") -> OverlapError:
        text = f"The effect on all compliers cannot be estimated: {self.finding}."
        return OverlapError(" ".join(filter(None, [text, self.cause, way_out or self.way_out])))


@dataclass(frozen=True, eq=False, kw_only=True)
class DoublyRobustFit(InstrumentFit):
    """A ratio of two AIPW effects. In its sample, the instrument has the treatment's role."""

    reduced_form: ArmFit

    def support(self) -> Sequence[Support]:
        (found,) = self.reduced_form.support()
        finding = (
            f"for {found.unsupported:.1%} of the rows, the covariates all but decide the "
            f"instrument {self.sample.treatment!r}"
        )
        way_out = "Use an instrument that varies between rows that are otherwise alike."
        others = {"target='weighted'": "weighted"}
        return [
            _InstrumentSupport(
                found.unsupported, finding, found.cause, way_out, alternatives=others
            )
        ]

    @cached_property
    def joint_covariance(self) -> Covariance:
        return sandwich(self.joint)

    @property
    def reference(self) -> _Student:
        return _Student(self.joint_covariance.df[0])


def as_arms(sample: Sample, instrument: str) -> Sample | None:
    """The sample with the instrument's two levels as its arms; None if that does not suit it."""
    if not sample.covariates:
        return None
    levels, high = sample.levels.get(instrument), 1.0
    if levels is None:
        ends = sample.sum(
            lambda b: Largest(np.array([-b.columns[instrument].min(), b.columns[instrument].max()]))
        )
        levels = low, high = tuple((ends.value * [-1, 1]).tolist())
        if sample.sum(lambda b: (low < (z := b.columns[instrument])) @ (z < high)):
            return None
    if len(set(levels)) != 2:
        return None
    coded = sample.map(lambda b: b.with_column(instrument, 1 * (b.columns[instrument] == high)))
    coded = replace(coded, levels={**sample.levels, instrument: levels})
    found = coded.with_roles(treatment=instrument)
    terms = 1 + sum(len(sample.levels.get(name, "1")) for name in sample.covariates)
    return found if found.counts.min() >= _ROWS_PER_TERM * terms else None


def doubly_robust(
    sample: Sample, offered: Sample, amount: ByRow, model: AnyModel, seed: int
) -> DoublyRobustFit:
    """The fit, from the sample and from what `as_arms` made of it."""
    task, name = Task(TARGETS["ate"], seed), sample.spare_name("the treatment")
    roles, is_binary = Roles(sample.treatment, sample.outcome), len(sample.arms) == 2

    def with_amount(block: Block) -> Block:
        own = replace(block, roles=roles)
        return block.with_column(name, 1.0 * own.t if is_binary else amount(own))

    def as_outcome(block: Block) -> Block:
        return replace(block, roles=Roles(block.roles.treatment, name))

    found = _scored(offered.map(with_amount), model, task)
    offered = found.sample
    taken = replace(offered.map(as_outcome), outcome=name, is_binary=is_binary)
    taken = replace(taken, centres={**taken.centres, name: 0.0})
    outcomes = fit_outcomes(offered, model, task, score=found.score)
    uptakes = _fit_uptakes(taken, model, found.score, seed)
    most = largest_weight(offered, task)
    reduced = weighted(found, task, outcomes, is_orthogonal=True, most=most)
    first = weighted(replace(found, sample=taken), task, uptakes, is_orthogonal=True, most=most)
    (moved,), (gained,) = np.diff(first.values), np.diff(reduced.values)
    if moved**2 <= 1e-18 * taken.outcome_variance:
        raise unmoved(sample, (offered.treatment,))
    value, of_outcome, of_uptake = gained / moved, reduced.estimates, first.estimates
    on_outcome, on_uptake = of_outcome.influence, of_uptake.influence

    def influence(block: Block) -> Floats:
        (y,), (t,) = np.diff([on_outcome(block), on_uptake(as_outcome(block))], axis=1)
        return np.array([(y - value * t) / moved, y - value * t, t, t])

    score = found.score

    def residuals(block: Block) -> Floats:
        chance = chances(score, block)
        y, t = (
            values - sum(chance[arm] * fit.predict(block)[0] for arm, fit in fits.items())
            for values, fits in [(block.y, outcomes), (block.columns[name], uptakes)]
        )
        return np.array([y, t, (block.t - chance[1]) * moved])

    values = np.array([value, 0, moved, moved])
    return DoublyRobustFit(
        sample=offered,
        values=values[:1],
        joint=Estimates(values, offered, influence, of_outcome.weights),
        residuals=residuals,
        reduced_form=reduced,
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


def _fit_uptakes(sample: Sample, model: AnyModel, score: Fitted, seed: int) -> dict[int, Fitted]:
    """The treatment's model at each level of the instrument.

    Under one-sided compliance the treatment never varies at one level, which then needs no model.
    """
    name = sample.outcome

    def ends(block: Block) -> Largest:
        signed = np.array([-block.y, block.y])[:, None]
        return Largest(np.where(in_arm(block, 2), signed, -np.inf).max(axis=2))

    def constant(value: float) -> Fitted:
        return Given(lambda block: np.full(len(block), value))

    def response(arm: int) -> Response:
        label = f"the treatment where {sample.treatment} = {sample.arms[arm]}"
        family = Logistic() if sample.is_binary else Family()
        return Response(label, family, lambda block: block.columns[name], lambda b: b.t == arm)

    low, high = sample.sum(ends).value * [[-1], [1]]
    fits = {arm: constant(high[arm]) for arm in range(2)}
    if varying := [arm for arm in range(2) if low[arm] < high[arm]]:
        found = fit_models(
            model, sample, [*map(response, varying)], "outcome", seed=seed, score=score
        )
        fits |= dict(zip(varying, found, strict=True))
    return fits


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
        instruments = tuple(estimand.instruments)
        amount, comparison = treatment_amount(sample, options)
        sample = replace(sample, covariates=tuple(estimand.adjustment))
        offered = None
        if len(instruments) == 1 and not isinstance(model, Linear):
            offered = as_arms(modelled(sample), instruments[0])
        fit: InstrumentFit
        if offered and options.target == "late" and not unmodelled(sample):
            fit = doubly_robust(sample, offered, amount, model, options.seed)
        else:
            fit = least_squares(sample, instruments, amount, model, options.seed)
            if offered:
                fit = replace(fit, decided=max(fit.decided, decided_by_a_logit(offered)))
        weighted = ", each counted by how much that could vary" * (options.target == "weighted")
        population = (
            f"the compliers: those of {fit.n:,} rows whose {sample.label(sample.treatment)} is "
            f"moved by {listing(map(sample.label, instruments))}"
            f"{weighted}{whose_rows(sample, options)}"
        )
        caveats = fit.caveats + numbered_units(sample, options) * isinstance(model, Linear)
        return replace(fit, comparison=comparison, population=population, caveats=caveats)
