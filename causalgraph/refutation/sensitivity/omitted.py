"""What a column left out of a least-squares regression can do (Cinelli and Hazlett 2020).

A confounder's strength is two partial R²: the shares that it explains of what the covariates leave
of the treatment, and of what they and the treatment leave of the outcome.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from causalgraph.data.block import Block, Floats
from causalgraph.data.sample import Sample
from causalgraph.errors import DataError
from causalgraph.inference.covariance import standard_error
from causalgraph.inference.intervals import quantile
from causalgraph.models.basis import Basis
from causalgraph.models.families import Family
from causalgraph.models.fitted import Response
from causalgraph.models.newton import fit_glms
from causalgraph.models.terms import read_terms

MULTIPLES = (1, 2, 3)
_OTHER_ARMS = "\0other arms"


@dataclass(frozen=True)
class LeastSquares:
    """The regression of the outcome on the treatment and some covariates."""

    coefficient: float
    treatment_left: float  # the sum of squares that the covariates leave
    outcome_left: float  # and that they and the treatment leave
    df: int
    se: float  # classical, unless there are clusters or sampling weights
    se_df: float

    @staticmethod
    def of(sample: Sample, covariates: Sequence[str]) -> LeastSquares:
        """Fit it on the rows whose outcome is recorded."""
        sample = replace(sample, covariates=tuple(covariates))
        sample = sample.where(lambda block: block.r > 0) if sample.has_gaps else sample
        if len(sample.arms) > 2:
            sample = sample.with_column(_OTHER_ARMS, lambda b: b.t * (b.t > 1), sample.arms)
        is_dose = not sample.arms
        responses = [
            Response("the treatment", Family(), lambda b: b.t if is_dose else 1.0 * (b.t == 1)),
            Response("the outcome", Family(), lambda block: block.y),
        ]
        fits = fit_glms(sample, Basis.of(read_terms(None, sample.covariates), sample), responses)

        def left(block: Block) -> Floats:
            return np.array([fit.response.values(block) - fit.predict(block)[0] for fit in fits])

        (tt, ty), (_, yy) = sample.sum(lambda block: (left(block) * block.w) @ left(block).T)
        df = sample.n - fits[0].rank - 1
        if df < 2 or not tt * yy - ty**2 > 1e-13 * tt * yy:
            raise DataError(
                f"A linear regression fits the outcome {sample.outcome!r} exactly, so it leaves "
                "nothing for a confounder to explain. Sensitivity needs more rows, or an outcome "
                "that varies beyond the treatment and the covariates."
            )
        slope, unexplained = ty / tt, yy - ty**2 / tt
        if not (sample.is_clustered or sample.is_weighted):
            return LeastSquares(slope, tt, unexplained, df, np.sqrt(unexplained / df / tt), df - 1)

        def influence(block: Block) -> Floats:
            t, y = left(block)
            return np.atleast_2d(block.w * t * (y - slope * t) / tt)

        return LeastSquares(slope, tt, unexplained, df, *standard_error(sample, influence))

    def robustness(self, level: float | None = None) -> float:
        """The strength, with both, that takes the coefficient, or its interval at `level`, to 0."""
        unit = np.sqrt(self.outcome_left / self.treatment_left)
        f, c = abs(self.coefficient) / unit, 0.0
        if level is not None:
            c = quantile(level, self.se_df) * self.se / unit * np.sqrt(self.df / (self.df - 1))
        if f <= c:
            return 0.0
        if f * c > 1:
            return float((f**2 - c**2) / (1 + f**2))
        return float(2 / (1 + np.sqrt(1 + 4 / (f - c) ** 2)))

    def moved(self, r2_treatment: Any, r2_outcome: Any) -> Any:
        """The coefficient with such a confounder added, if it works towards zero."""
        ratio = self.outcome_left / self.treatment_left
        bias = np.sqrt(ratio * r2_outcome * r2_treatment / (1 - r2_treatment))
        return self.coefficient - np.copysign(bias, self.coefficient)

    def bounds(self, without: LeastSquares) -> pd.DataFrame:
        """Confounders some times as strong as the covariates that `without` lacks.

        A multiple that would explain more than all of the treatment cannot exist, and has no row.
        """
        d = max(1 - self.treatment_left / without.treatment_left, 0)
        y = max(1 - self.outcome_left / without.outcome_left, 0)
        k = np.array([each for each in MULTIPLES if each * d < 1 - d], dtype=int)
        m = k * d**2 / ((1 - k * d) * (1 - d))
        r2_treatment = k * d / (1 - d)
        r2_outcome = np.minimum((np.sqrt(k) + np.sqrt(m)) ** 2 / (1 - m) * y / (1 - y), 1)
        value = self.moved(r2_treatment, r2_outcome)
        columns = {"r2_treatment": r2_treatment, "r2_outcome": r2_outcome, "value": value}
        return pd.DataFrame(columns, pd.Index(k, name="multiple"))
