"""Two-stage least squares, on what the covariates leave of every column."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from causalgraph.data.block import Block, ByRow, Floats
from causalgraph.data.sample import Sample
from causalgraph.designs.iv.fit import InstrumentFit, held_fixed, unmoved
from causalgraph.diagnostics.positivity import Support
from causalgraph.errors import DataError, MethodError, listing
from causalgraph.estimators.partialling import (
    Controls,
    Decided,
    Nuisance,
    Residuals,
    choose_controls,
    for_few_units,
    orthonormal,
    partial_out,
    slope_covariance,
)
from causalgraph.inference.covariance import Covariance
from causalgraph.inference.estimates import Estimates
from causalgraph.inference.intervals import Interval
from causalgraph.models import Linear
from causalgraph.models.model import AnyModel, in_words
from causalgraph.parallel import cached_property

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
