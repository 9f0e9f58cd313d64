"""The fit and the effect of a treatment with arms: the target's mean outcome under each."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd

from causalgraph.data.block import Block, ByRow, Floats, in_arm, times
from causalgraph.data.sample import Sample
from causalgraph.diagnostics.balance import balance
from causalgraph.diagnostics.positivity import Overlap, Support, overlap, support_of
from causalgraph.display.tables import BalanceTable
from causalgraph.display.text import number
from causalgraph.errors import Caveat, Message, MethodError, advised
from causalgraph.estimators.adjustment import AdjustedEffect, AdjustedFit
from causalgraph.estimators.effect import Effect
from causalgraph.estimators.method import Options, for_few_events
from causalgraph.estimators.propensity import Propensity
from causalgraph.estimators.scores import Scored, fit_score
from causalgraph.inference.covariance import Covariance
from causalgraph.inference.estimates import FirstStage
from causalgraph.inference.intervals import Interval, wald
from causalgraph.models.basis import holds_treatment, read_terms
from causalgraph.models.fitted import Fitted
from causalgraph.models.model import Model
from causalgraph.parallel import cached_property

# In standard errors. A bias of a half leaves a 95% interval covering 92% (Cochran 1977).
_HARMLESS_BIAS, _GROSS_BIAS = 0.5, 2
_DOMINANT_SHARE = 0.1


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class ArmEffect(AdjustedEffect):
    """The effect of one level of a treatment against another.

    A detail that the method does not have, such as `pairs` for weighting, is None.
    """

    plot_kinds: ClassVar[Mapping[str, str]] = {
        **Effect.plot_kinds,
        "balance": "The groups' differences before and after adjustment.",
        "overlap": "Each group's chances of treatment.",
    }

    has_arms: ClassVar[bool] = True
    mean_places: ClassVar[tuple[int, int] | None] = (0, 1)

    fit: ArmFit

    @property
    def weights(self) -> pd.Series[float] | None:
        """Each row's weight, 0 if it was left out. Each arm's add up to the target's size."""
        weights, target, count = self.fit.weights, self.fit.task.target, len(self.sample.arms)
        if weights is None:
            return None
        totals, size = self.fit.sample.sum(
            lambda block: (in_arm(block, count) @ weights(block), target.weight(block).sum())
        )
        factor = size / np.where(totals == 0, np.inf, totals)
        return self.fit.sample.series(lambda b: weights(b) * factor[b.t], "weight", 0.0)

    @property
    def effective_size(self) -> dict[Any, float]:
        """How many equally weighted rows each arm's weights are worth."""
        return dict(zip(self.sample.arms, self.covariance.effective_rows.tolist(), strict=False))

    @property
    def propensity(self) -> Propensity | None:
        """The fitted propensity score, as `cg.propensity` gives it."""
        if self.method.score_model() is None or self.fit.score is None:
            return None
        return Propensity(self.fit.sample, self.fit.score, self.level)

    @property
    def pairs(self) -> pd.DataFrame | None:
        """Who was matched with whom."""
        return self._table("pairs")

    @property
    def strata(self) -> pd.DataFrame | None:
        """Each stratum's scores, rows and effect."""
        return self._table("strata")

    def describe(self) -> str:
        return self.method.describe_for(self.fit.task.target)

    def balance(self, terms: list[str] | None = None) -> BalanceTable:
        """Means, standardised differences and variance ratios, before and after adjustment.

        The default terms are the adjustment set, and any products that the user gave the method.
        """
        if terms is None:
            given = (getattr(each, "terms", None) for each in [self.method, *self.method.models()])
            terms = [*self.sample.covariates, *(term for each in given for term in each or ())]
            terms = [text for text in terms if not holds_treatment(text, self.sample)]
        chosen = read_terms(terms, self.sample.covariates)
        return balance(self.sample, self.fit.sample, self.fit.balancing_weights(), chosen)

    def overlap(self) -> Overlap:
        """Each arm's scores and effective sample size, and the share of unsupported rows."""
        fit = self.fit
        return overlap(fit.sample, fit.scores[0], fit.weights, fit.support()[0].unsupported)

    def _balancing_weights(self) -> ByRow | None:
        return self.fit.balancing_weights()

    def _table(self, name: str) -> pd.DataFrame | None:
        return self.fit.tables[name]() if name in self.fit.tables else None


@dataclass(frozen=True, eq=False, kw_only=True)
class ArmFit(AdjustedFit):
    """The target's mean outcome under each arm, the control first."""

    result: Any = ArmEffect

    weights: ByRow | None = None  # each row's weight within its arm, on any scale
    implied: Callable[[], ByRow] | None = None  # works out what stands in for them in balance
    score: Fitted | None = None  # the method's own propensity score
    gauge: Model | None = None  # a model of the score, fitted only to judge positivity
    eligible: Sample | None = None  # the rows to judge it on, if not those that were used
    # The same weights with flexible outcome models, for a method that is linear in the covariates.
    debiased: Callable[[ArmFit], ArmFit | None] = lambda fit: None
    is_restricted: bool = False  # the user ruled out correcting for bias

    def scored(self, found: Scored, *stages: FirstStage) -> Self:
        """The fit with the propensity score that it rests on, and any first stage for that."""
        return replace(
            self,
            score=found.score,
            eligible=found.sample,
            first_stages=self.first_stages + stages,
            nuisance={"propensity": [found.fitted], **self.nuisance},
            restrictions=found.restrictions + self.restrictions,
            caveats=found.caveats + self.caveats,
        )

    def group_weights(self) -> ByRow:
        weights, count = self.weights or (lambda block: times(block.w, block.r)), len(self.values)
        return lambda block: times(in_arm(block, count), weights(block))

    def balancing_weights(self) -> ByRow | None:
        """The weights, or those that a regression implies."""
        return self.implied() if self.implied else self.weights

    @cached_property
    def scores(self) -> list[Fitted]:
        """The scores that positivity is judged by: the method's own, and the gauge's."""
        pilot = (self.eligible or self.sample).pilot
        gauged = [fit_score(pilot, self.gauge, self.task)] if self.gauge else []
        return [*filter(None, [self.score]), *gauged]

    def support(self) -> Sequence[Support]:
        sample, task = self.eligible or self.sample, self.task
        found = (support_of(sample, score, task.target, task.arms) for score in self.scores)
        return [max(found, key=lambda support: support.unsupported)]

    def contrast(self, scale: str) -> tuple[float, Floats]:
        if self.sample.is_binary and scale != "difference":
            _require_events(self.sample, scale)
        return super().contrast(scale)

    def refine(self, interval: Interval, covariance: Covariance, options: Options) -> Interval:
        if self._is_exactly_null(interval, options):
            return wald(0.0, 0.0, options.level)
        interval = self._for_few_events(interval, covariance, options)
        error = float(np.sqrt(np.trace(covariance.matrix[1:, 1:])))
        caveats = (*self._dominated(covariance), *far_values(self.sample, error))
        return self._for_bias(replace(interval, caveats=caveats), options)

    def _is_exactly_null(self, interval: Interval, options: Options) -> bool:
        """Whether the covariates fix the outcome, so that the estimate is only rounding."""
        size = np.abs(self.values[:2]).max()
        rounding = 1e-11 * self.sample.outcome_variance**0.5 + 16 * np.spacing(size)
        return bool(
            max(abs(interval.value), interval.se) * (size if options.is_ratio else 1) <= rounding
        )

    def _for_few_events(
        self, usual: Interval, covariance: Covariance, options: Options
    ) -> Interval:
        return for_few_events(self, usual, covariance, options)

    def _for_bias(self, usual: Interval, options: Options) -> Interval:
        """The interval of the bias-corrected estimate, where the estimate's own would miss."""
        if not usual.se or (debiased := self.debiased(self)) is None:
            return usual
        try:
            value, gradient = debiased.contrast(options.scale)
        except MethodError:  # a corrected mean is not above 0
            return usual
        bias = abs(usual.value - value) / usual.se
        shown = number(np.exp(value) if options.is_ratio else value)
        found = (
            "This method leaves some confounding: with a flexible model of the outcome, the "
            f"estimate would be {shown}, {bias:.1f} standard errors away"
        )
        note = f"{found}, and the interval is that estimate's."
        if bias > _GROSS_BIAS:
            caveat = Caveat(advised(found, ". DoublyRobust removes such bias."), "bias")
            usual = replace(usual, caveats=(*usual.caveats, caveat))
            note = "The interval is that of the bias-corrected estimate."
        if self.is_restricted or bias <= _HARMLESS_BIAS:
            return usual
        debiased = replace(self, **{name: getattr(debiased, name) for name in _ESTIMATE})
        covariance = debiased.covariance(gradient)
        corrected = wald(value, covariance.se[0], options.level, covariance.df[0])
        corrected = debiased._for_few_events(corrected, covariance, options)
        ci = min(corrected.ci[0], usual.value), max(corrected.ci[1], usual.value)
        if ci[0] <= 0 <= ci[1]:  # which it may do only since it reaches to the estimate
            corrected = replace(
                corrected, p_value=max(corrected.p_value, 1.001 * (1 - options.level))
            )
        return replace(usual.bounded_by(replace(corrected, ci=ci), "bias-corrected"), notes=(note,))

    def _dominated(self, covariance: Covariance) -> tuple[Caveat, ...]:
        shares = covariance.heaviest[:2]
        counts = self.sample.counts[: len(shares)]
        if not (
            shares > np.maximum(_DOMINANT_SHARE * (1 + self.method.is_textbook), 10 / counts)
        ).any():
            return ()
        text = advised(
            f"One row carries {shares.max():.0%} of its group's weight, so the estimate is "
            "unstable and its interval wide.",
            " See .weights; trimming or target='ato' tames such rows.",
        )
        return (Caveat(text, "weights"),)


_ESTIMATE = ("values", "parts", "first_stages")


def _require_events(sample: Sample, scale: str) -> None:
    """A model can give an arm a risk above 0 although none of its rows had the outcome."""

    def part(block: Block) -> Floats:
        return (in_arm(block, 2) * (block.r > 0)) @ np.array([1 - block.y, block.y]).T

    for arm, outcome in np.argwhere(sample.sum(part) == 0):
        if outcome or scale == "odds_ratio":
            raise MethodError(
                f"scale={scale!r} has no meaning here: no row with {sample.treatment} = "
                f"{sample.arms[arm]} has {sample.outcome} = {outcome}. Use scale='difference'."
            )


_SUSPICIOUS = 3  # times the error of plain means


def far_values(sample: Sample, error: float) -> tuple[Caveat, ...]:
    """A caveat for each row that holds most of a column's variance, if `error` is oddly large."""
    names = [name for name in sample.covariates if name not in sample.levels]
    plain = np.sqrt(sample.outcome_variance * (1 / sample.counts[:2]).sum())
    if not names or error < _SUSPICIOUS * plain:
        return ()
    centres = np.array([sample.centres[name] for name in names])[:, None]

    def squares(block: Block) -> Floats:
        return (np.array([block.columns[name] for name in names]) - centres) ** 2  # type: ignore[no-any-return]

    most = 0.5 * sample.sum(lambda block: squares(block).sum(axis=1, keepdims=True))

    def far(block: Block) -> list[tuple[str, float, int]]:
        found = np.argwhere(squares(block) > most)
        return [(names[i], block.columns[names[i]][at], block.row[at]) for i, at in found]

    return tuple(
        Caveat(
            Message(
                f"Row {row + 1 if sample.index is None else sample.index[row]} has {name} = "
                f"{value:g}, far from all others, and the interval is wide. Correct it if it is a "
                "code or a slip.",
                f"One value of {sample.label(name)} is far out, and the interval is wide.",
            )
        )
        for name, value, row in sample.sum(far)
    )
