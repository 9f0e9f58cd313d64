"""What an instrument's estimators share: the first stage's strength, the interval, the effect."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

import numpy as np

from causalgraph.data.block import Block, Floats
from causalgraph.data.sample import PILOT_ROWS, Sample
from causalgraph.designs.iv.anderson_rubin import Moments, Pieces, solve
from causalgraph.designs.iv.compliers import USABLE_F, ComplierEffect, weak_inference
from causalgraph.display import plots
from causalgraph.display.text import number
from causalgraph.errors import Caveat, DataError, listing
from causalgraph.estimators.effect import Effect
from causalgraph.estimators.method import Fit, Options
from causalgraph.inference.covariance import Covariance
from causalgraph.inference.estimates import Estimates
from causalgraph.inference.intervals import Interval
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
