"""Two-stage least squares, from a request to its effect."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from causalgraph.data.sample import PILOT_ROWS, Sample
from causalgraph.designs.iv.anderson_rubin import Moments, Pieces, solve
from causalgraph.designs.iv.compliers import (
    USABLE_F,
    ComplierEffect,
    require_difference,
    treatment_amount,
    weak_inference,
)
from causalgraph.designs.iv.stages import Stages, fit_stages
from causalgraph.display import plots
from causalgraph.display.text import number
from causalgraph.errors import Caveat, DataError, listing
from causalgraph.estimators.effect import Effect
from causalgraph.estimators.fit import SolvedFit, whose_rows
from causalgraph.estimators.method import Method, Request
from causalgraph.inference.covariance import Covariance, sandwich
from causalgraph.inference.estimates import Estimates
from causalgraph.inference.intervals import wald
from causalgraph.models.basis import Basis

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# The usual interval needs this effective F, and more with many instruments, whose overfitting
# biases the estimate. `python -m benchmarks.instruments threshold` shows why.
STRONG_F = 200
STRONG_F_PER_INSTRUMENT = 20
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


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class InstrumentEffect(ComplierEffect):
    """The effect on those whose treatment the instruments move."""

    plot_kinds: ClassVar[Mapping[str, str]] = {
        "first_stage": "The first stage: how the treatment moves with the instruments.",
        "reduced_form": "The reduced form: how the outcome moves with the instruments.",
        **Effect.plot_kinds,
    }

    first_stage_f: float
    effective_f: float  # Montiel Olea and Pflueger's; the same with one instrument
    sample: Sample
    stages: Stages
    moments: Moments
    score_test: ScoreTest

    def details(self) -> dict[str, Any]:
        return super().details() | {"effective_f": self.effective_f}

    def _draw(self, kind: str, ax: Axes | None) -> Axes:
        if kind == "effect":
            return super()._draw(kind, ax)
        block = self.sample.thinned(PILOT_ROWS).held().whole("The plot")
        outcome, treatment, instruments = self.stages.net(block)
        names, held = self.estimand.instruments, self.estimand.adjustment
        net = ", net of the covariates" if held else ", less its mean"
        x, x_name = (
            self.stages.first_stage @ instruments,
            f"Treatment predicted by {listing(names)}",
        )
        if len(names) == 1 and names[0] not in self.sample.levels:
            given = block.columns[names[0]] - self.sample.centres[names[0]]
            x, x_name = x * ((x * block.w) @ given) / (x**2 @ block.w), names[0]
        y, y_name = (treatment, self.sample.treatment)
        if kind == "reduced_form":
            y, y_name = outcome, self.sample.outcome
        return plots.stage(x, y, block.w, (x_name + net, y_name + net), ax)


@dataclass(frozen=True)
class TwoStage(Method):
    """Two-stage least squares on all of the graph's instruments: the default for an instrument.

    Errors are robust, or clustered. Unless the first stage is strong, the interval is Anderson and
    Rubin's, which covers at any strength and may be unbounded.

    >>> offer, keen = np.random.default_rng(0).integers(2, size=(2, 4000))
    >>> took = offer * keen
    >>> data = pd.DataFrame({"offer": offer, "took": took, "pay": 2 * took + keen})
    >>> estimand = cg.identify(cg.Graph("offer -> took -> pay; took <-> pay"), "took", "pay")
    >>> effect = cg.estimate(estimand, data)
    >>> round(effect.value), effect.target, effect.is_weak
    (2, 'late', False)
    """

    strategies: ClassVar[tuple[str, ...]] = ("instrument",)
    targets: ClassVar[tuple[str, ...]] = ("late",)
    streams: ClassVar[bool] = True
    checks: ClassVar[tuple[str, ...]] = (
        "first_stage",
        "over_identification",
        "straight_covariates",
    )

    def describe(self) -> str:
        return (
            "Two-stage least squares on all instruments, linear in the covariates, with a sandwich "
            "standard error. Unless the first stage is strong, the interval is Anderson and "
            "Rubin's."
        )

    def fit(self, sample: Sample, request: Request) -> SolvedFit:
        require_difference(request)
        estimand, options = request.estimand, request.options
        amount, comparison = treatment_amount(sample, options)
        basis = Basis.of([(name,) for name in sample.covariates], sample)
        stages = fit_stages(sample, estimand.instruments, amount, basis)

        first, count, n = stages.first_stage, len(stages.first_stage), sample.n
        spread = sandwich(
            Estimates(np.zeros(1 + 3 * count), sample, stages.influence, stages.loads),
            corrected=False,
        )
        test = _score_test(n, stages, None if spread.by_cluster is None else len(spread.by_cluster))
        rows = n - sample.is_clustered
        se = spread.se[0] * np.sqrt(rows / (n - stages.covariates - 1))
        se *= se > 1e-12 * abs(stages.value)  # an outcome without noise leaves only rounding
        noise = spread.matrix[-count:, -count:] * rows / (n - stages.covariates - count)
        moments = Moments(
            stages.value,
            stages.reduced_form - stages.value * first,
            first,
            spread.matrix[1:-count, 1:-count],
        )
        robust_f = effective_f = np.inf
        if noise.trace() > 1e-20 * (first @ first):
            robust_f = float(first @ solve(noise, first) / count)
            effective_f = float(first @ first / noise.trace())

        inference = wald(stages.value, se, options.level, spread.df[0])
        pieces: Pieces = (inference.ci,)
        strong = max(STRONG_F, STRONG_F_PER_INSTRUMENT * count)
        is_faint = effective_f < strong
        # An instrument that singles out a few rows fits them exactly, and its F is then no guide.
        is_narrow = not sample.is_clustered and moments.support < _FEWEST_ROWS
        is_weak = bool(se) and (is_faint or is_narrow)
        remark = f"The first stage's F is {number(robust_f, 3)}."
        if is_weak:
            inference, pieces, words = weak_inference(
                inference,
                moments,
                test.critical(options.level, count),
                lambda s: test.tail(s, count),
            )
            why = ", too weak for the usual interval"
            if effective_f >= USABLE_F:
                why = (
                    f", and the usual interval can fall short below an effective F of {strong}"
                    if is_faint
                    else ", but from too few rows for the usual interval"
                )
            remark = f"{remark[:-1]}{why}. This one is {words}."
        is_poor = effective_f < USABLE_F or bool(np.isinf(inference.ci).any())
        return SolvedFit(
            sample=sample,
            values=np.array([stages.value]),
            variance=Covariance.of(se, spread.df[0], spread.by_cluster),
            named=inference if is_weak else None,
            population=f"the compliers: those of {n:,} rows whose {sample.treatment} is moved by "
            f"{listing(estimand.instruments)}{whose_rows(sample, options)}",
            comparison=comparison,
            notes=() if is_poor else (remark,),
            caveats=(Caveat(remark, "instrument"),) if is_poor else (),
            result=partial(
                InstrumentEffect,
                first_stage_f=robust_f,
                effective_f=effective_f,
                confidence_set=pieces,
                is_weak=is_weak,
                sample=sample,
                stages=stages,
                moments=moments,
                score_test=test,
            ),
        )


def _score_test(n: int, stages: Stages, clusters: int | None) -> ScoreTest:
    count = len(stages.first_stage)
    if clusters is None:
        return ScoreTest(n, n - stages.covariates - count, 1.0)
    if clusters < count + 2:
        raise DataError(
            f"{clusters} clusters are too few to measure the strength of {count} instrument"
            f"{'s' * (count > 1)}: that takes {count + 2}. Cluster at a finer level, or use fewer "
            "instruments."
        )
    return ScoreTest(clusters, clusters - 1 - count, clusters / (clusters - 1))
