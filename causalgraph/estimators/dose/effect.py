"""The fit and the effect of a dose: the average derivative, or one dose against another."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from causalgraph.data.block import ByRow, Floats, Mask
from causalgraph.data.sample import Sample
from causalgraph.diagnostics.balance import standardised_gaps
from causalgraph.diagnostics.positivity import BINS, Overlap, Support, histogram
from causalgraph.display.tables import BalanceTable
from causalgraph.errors import Caveat, advised
from causalgraph.estimators.adjustment import AdjustedEffect, AdjustedFit
from causalgraph.estimators.dose.propensity import RULE, Positivity
from causalgraph.estimators.effect import Effect
from causalgraph.estimators.method import Options
from causalgraph.inference.covariance import Covariance
from causalgraph.inference.estimates import Estimates, stacked
from causalgraph.inference.intervals import Interval
from causalgraph.models.fitted import Fitted
from causalgraph.models.learners import is_learner
from causalgraph.models.model import in_words
from causalgraph.parallel import cached_property

_STEEP = 3  # times the other rows' mean slope


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class DoseEffect(AdjustedEffect):
    """The effect of a treatment that is an amount, on everyone."""

    fit: DoseFit

    @property
    def plot_kinds(self) -> Mapping[str, str]:  # type: ignore[override]
        """What `plot` can draw."""
        balance = {"balance": "Each covariate's link to the dose, before and after adjustment."}
        overlap = {"overlap": "The doses expected of rows that got low and high ones."}
        return {**Effect.plot_kinds, **(balance if self.fit.is_robust else {}), **overlap}

    @property
    def treated(self) -> Any:
        """The dose that counts as treated; None for the effect of one more unit."""
        return self.request.options.treated

    @property
    def control(self) -> Any:
        """The dose that it is compared with."""
        return self.request.options.control

    @property
    def means(self) -> dict[float, float]:
        """Everyone's mean outcome under each of the two doses, if two were named."""
        doses = [] if self.fit.doses is None else self.fit.doses.tolist()
        return dict(zip(doses, self.fit.values.tolist(), strict=False))

    def describe(self) -> str:
        """A methods paragraph, in place of the method's own, which speaks of two groups."""
        return self.fit.describe()

    def balance(self, terms: list[str] | None = None) -> BalanceTable:
        """The same comparison with each term in the outcome's place, before and after weighting."""
        if self.fit.doses is None:
            combine = [self.fit.positivity.doses.spread]
            meaning = f"rise with one standard deviation more of {self.sample.treatment}"
        else:
            combine, meaning = [-1, 1], "mean at the treated dose less that at the control dose"
        gaps = self.fit.gaps(terms)
        return BalanceTable(
            pd.DataFrame({column: each.T @ combine for column, each in gaps.items()}),
            f"An SMD is the term's {meaning}, over its standard deviation in all rows.",
        )

    def overlap(self) -> Overlap:
        """The effective sample size, and the share of unsupported rows."""
        return self.fit.overlap()


@dataclass(frozen=True, eq=False, kw_only=True)
class DoseFit(AdjustedFit):
    """The mean outcomes at the task's doses; without doses, the average derivative."""

    result: Any = DoseEffect

    modelled: Sample  # the rows that the models were fitted on: more than those of a subgroup
    positivity: Positivity
    predicted: Fitted  # each row's outcome at those doses, or its derivative
    through_covariates: ByRow  # its influence through those: no first stage needs this slow part
    weights: ByRow  # of each row's residual in each estimate's correction
    unadjusted: Callable[[], ByRow]  # works out the same for a regression on the dose alone
    is_robust: bool  # whether those weights come from the generalised propensity score

    @property
    def doses(self) -> Floats | None:
        """The doses of the values; None for the average derivative."""
        return self.task.doses

    @cached_property
    def estimates(self) -> Estimates:
        rest, own = stacked(self.modelled, self.parts, self.first_stages), self.through_covariates
        own_group = np.eye(len(self.values), dtype=bool)
        return Estimates(
            self.values, self.modelled, lambda b: rest(b) + own(b), self.weights, own_group
        )

    def covariance(self, gradient: Floats) -> Covariance:
        # Two doses share rows, so their contrast rests on the difference of their weights.
        mix = np.vstack([gradient, np.eye(len(gradient))[gradient != 0]])
        found = replace(
            self.estimates.led_by(0.0, gradient),
            weights=lambda block: mix @ self.weights(block),
            groups=np.eye(len(mix), dtype=bool),
        )
        return self.covariance_of(found)

    def compared(self) -> str:
        name, doses = self.sample.label(self.sample.treatment), self.doses
        if doses is None:
            return f"one more unit of {name}"
        return f"{name} = {doses[-1]:.12g} against {doses[0]:.12g}"

    def support(self) -> Sequence[Support]:
        return [self.positivity.support(self.doses)]

    def refine(self, interval: Interval, covariance: Covariance, options: Options) -> Interval:
        return replace(
            interval, caveats=_steep_end(self, interval.se) if self.doses is None else ()
        )

    def gaps(self, terms: list[str] | None) -> dict[str, pd.DataFrame]:
        """How far each value's rows are from everyone, before and after weighting."""
        after = self.weights if self.is_robust else None
        return standardised_gaps(self.sample, self.unadjusted(), after, terms)

    def describe(self) -> str:
        """What the method does with a dose, for a methods paragraph."""
        method, doses = self.method, self.doses
        averaged = (
            "derivative at each row's own dose" if doses is None else "prediction at each dose"
        )
        text = (
            "The outcome was modelled on the dose and the covariates by "
            f"{in_words(method.models()[-1])}, and the model's {averaged} was averaged over all "
            "rows."
        )
        if is_learner(method.models()[-1]):
            text += " The learner's predictions entered as terms of a model smooth in the dose."
        if (model := method.score_model()) is not None:
            on = "the dose's residuals" if doses is None else "a spline in the dose"
            text += (
                f" To make that doubly robust, it was corrected by a weighted regression of its "
                f"residuals on {on}, with the dose modelled by {in_words(model)}."
            )
        return f"{text} The standard error comes from the stacked estimating equations."

    def overlap(self) -> Overlap:
        """Each estimate's support, and the doses expected of rows that got low and high ones."""
        sample, name, mean = self.sample, self.sample.treatment, self.positivity.score.mean
        own = self.weights if self.doses is not None else lambda block: abs(self.weights(block))
        total, squares = sample.sum(lambda b: (own(b).sum(axis=1), (own(b) ** 2).sum(axis=1)))
        shares = self.positivity.unsupported(self.doses)
        index = pd.Index(["one more unit"] if self.doses is None else self.doses, name=name)
        doses, expected, weights = sample.pilot.gather(
            lambda block: np.array([block.t, mean.predict(block)[0], block.w])
        )
        low, span, middle = doses.min(), np.ptp(doses), doses.mean()
        halves = {f"{name} up to {middle:.4g}": doses <= middle, "a higher dose": doses > middle}
        bins = {
            label: histogram(expected[rows], weights[rows] / weights[rows].sum(), low, span)
            for label, rows in halves.items()
        }
        edges = pd.Index(low + span * np.arange(BINS) / BINS, name=f"Expected {name}")
        return Overlap(
            pd.DataFrame({"effective_size": total**2 / squares, "unsupported": shares}, index),
            float(shares.max()),
            pd.DataFrame(bins, edges),
            f"unsupported is a share of all rows. {RULE}",
        )


def _steep_end(fit: DoseFit, se: float) -> tuple[Caveat, ...]:
    """The caveat for an average derivative that hangs on a crowded, steep end of the doses."""
    doses, slopes, weights = fit.sample.pilot.gather(
        lambda block: np.array([block.t, fit.predicted.predict(block)[0], block.w])
    )
    low, high = np.quantile(doses, [0.05, 0.95])

    def is_steep(rows: Mask) -> bool:
        if rows.all() or np.ptp(doses[rows]) >= doses.std() / 4:
            return False
        own, share = np.average(slopes[rows], weights=weights[rows]), weights @ rows / weights.sum()
        return bool(abs(own) > max(_STEEP * abs(slopes[~rows]).mean(), 2 * se / share))

    return tuple(
        Caveat(
            advised(
                f"Much of this effect comes from the rows with the {end} doses, where the curve is "
                "steepest and least known, so it is imprecise.",
                " Compare two doses with treated= and control=, or use the logarithm of the dose.",
            ),
            "interval",
        )
        for end, rows in [("lowest", doses <= low), ("highest", doses >= high)]
        if is_steep(rows)
    )
