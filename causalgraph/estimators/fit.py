"""What a method hands back to the pipeline."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from causalgraph.data.block import Floats
from causalgraph.data.sample import Sample
from causalgraph.diagnostics.positivity import Support
from causalgraph.errors import CausalGraphError, Caveat
from causalgraph.estimators.options import Options
from causalgraph.inference.covariance import Covariance, sandwich
from causalgraph.inference.estimates import Estimates, contrast
from causalgraph.inference.intervals import Interval
from causalgraph.models.fitted import Fitted, Rows


@dataclass(frozen=True, eq=False, kw_only=True)
class Fit:
    """A method's estimates, such as the arms' means, and the means to judge them.

    Only `values` is worked out at once, because the draws of a check ask for nothing else. A
    subclass supplies `estimates`, or else a `covariance` of its own.
    """

    sample: Sample  # the rows used
    values: Floats
    result: Any = None  # the subclass of `Effect` that shows it, with any fields of its own bound
    comparison: str = ""  # completes "The effect of ...", as "quit = 1 against 0" does
    population: str = ""  # completes "The effect is about ..."
    scale: str | None = None  # of a related fit that has its own, as a proportion does
    notes: tuple[str, ...] = ()
    caveats: tuple[Caveat, ...] = ()
    nuisance: Mapping[str, Sequence[Fitted]] = field(default_factory=dict)  # by the method's field
    # Further effects from the same data, such as a spillover, or why one cannot be had.
    related: Mapping[str, Fit | CausalGraphError] = field(default_factory=dict)

    @property
    def n(self) -> int:
        """The number of rows used."""
        return self.sample.n

    @property
    def n_dropped(self) -> int:
        """The number of the user's rows that were not."""
        return self.sample.n_given - self.n

    def rows_in_words(self) -> str:
        """How many rows the estimate rests on, as the printout says it."""
        return f"{self.n:,} rows used, {self.n_dropped:,} dropped"

    @property
    def estimates(self) -> Estimates:
        """The values with their influence function."""
        raise NotImplementedError

    def support(self) -> Sequence[Support]:
        """The evidence on positivity."""
        return ()

    def within(self, rows: Rows, size: int, options: Options) -> Fit | None:
        """The same models averaged over a subgroup of `size` rows; None if it needs its own."""
        return None

    def contrast(self, scale: str) -> tuple[float, Floats]:
        """The effect, or a ratio's logarithm, and its gradient by the values."""
        if len(self.values) == 1:
            return float(self.values[0]), np.ones(1)
        return contrast(self.values, scale, self.sample.is_binary)

    def covariance(self, gradient: Floats) -> Covariance:
        """The covariance of the effect with this gradient, followed by the values that it uses."""
        return sandwich(self.estimates.led_by(0.0, gradient))

    def refine(self, interval: Interval, covariance: Covariance, options: Options) -> Interval:
        """Wald's interval, or the named one that takes its place, with any caveats about it."""
        return interval


@dataclass(frozen=True, eq=False, kw_only=True)
class SolvedFit(Fit):
    """One estimate from a design that has its own arithmetic for the variance."""

    variance: Covariance
    named: Interval | None = None  # the interval, if it is not Wald's
    rows: int | None = None  # how many were used, if not all of the sample's

    @property
    def n(self) -> int:
        return self.sample.n if self.rows is None else self.rows

    def covariance(self, gradient: Floats) -> Covariance:
        return self.variance

    def refine(self, interval: Interval, covariance: Covariance, options: Options) -> Interval:
        return self.named or interval


def whose_rows(sample: Sample, options: Options) -> str:
    """What follows a population's name if rows were dropped or weighted."""
    text = ""
    if dropped := sample.n_given - sample.n:
        lacking = "complete data and a weight above 0" if sample.is_weighted else "complete data"
        text += f", among those with {lacking} ({dropped:,} rows dropped)"
    return f"{text}, weighted by {options.weights}" if sample.is_weighted else text
