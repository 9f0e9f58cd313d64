"""The jump at a cutoff, as fitted and with its bias taken out: both are weighted sums of rows."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd

from causalgraph.data.block import Floats, Ints
from causalgraph.data.sums import Keyed
from causalgraph.designs.discontinuity.bandwidth import SIDE_NAMES, Window, require_points
from causalgraph.designs.discontinuity.sides import Fit, Side, Sides
from causalgraph.errors import DataError
from causalgraph.inference.intervals import Interval, wald

_FEWEST_CLUSTERS = 4


@dataclass(frozen=True, eq=False)
class Jump:
    """Right less left, for each of the sides' values.

    Scores have a row for each value, and a column for each cluster or data row.
    """

    fitted: Floats
    corrected: Floats
    fitted_scores: Floats
    corrected_scores: Floats
    units: pd.Index[int]  # the columns' labels, which mean the same in any window
    df: float

    def robust(self, mix: Floats, level: float, centre: float = 0.0) -> Interval:
        """`centre` plus a combination of the corrected jumps, with its interval."""
        se = float(np.linalg.norm(mix @ self.corrected_scores))
        return wald(centre + float(mix @ self.corrected), se, level, self.df)


def intercept_weights(side: Side, window: Window) -> tuple[Floats, Fit]:
    """Rows' weights in a side's fitted and corrected intercepts, and the wider of the two fits."""
    degree = window.degree
    main = Fit(side, window.bandwidth, degree, window.kernel)
    bias = Fit(side, window.bias_bandwidth, degree + 1, window.kernel)
    weights = np.zeros((2, max(main.rows, bias.rows)))
    weights[:, : main.rows] = own = main.weights(0)
    weights[1, : bias.rows] -= (own @ main.distance ** (degree + 1)) * bias.weights(degree + 1)
    return weights, bias if bias.rows >= main.rows else main


def jump_at(sides: Sides, window: Window) -> Jump:
    """The jump in a window; a DataError if it holds too little."""
    require_points(sides, window)
    jumps, scores, dfs = [], [], []
    units: list[Ints] = []
    for side, sign, name in zip(sides, (-1, 1), SIDE_NAMES, strict=True):
        weights, wider = intercept_weights(side, window)
        jumps.append(sign * weights @ wider.values.T)
        both = sign * weights[:, None] * wider.residuals()
        if side.cluster is None:
            units.append(sign * np.arange(1, wider.rows + 1))
        else:
            units.append(side.cluster[: wider.rows])
            dfs.append(_allow_for_clusters(both, weights[1], wider, name))
        scores.append(both.reshape(-1, wider.rows))
    labels, joined, df = np.concatenate(units), np.hstack(scores), np.inf
    if dfs:
        labels, joined = Keyed(labels, joined).sums()
        variances = np.array([variance for variance, _ in dfs])
        df = min(variances.sum() ** 2 / (variances**2 / [d for _, d in dfs]).sum(), len(labels) - 1)
    fitted, corrected = jumps[0] + jumps[1]
    fitted_scores, corrected_scores = np.split(joined, 2)
    return Jump(fitted, corrected, fitted_scores, corrected_scores, pd.Index(labels), float(df))


def _allow_for_clusters(
    scores: Floats, weights: Floats, fit: Fit, name: str
) -> tuple[float, float]:
    """Restore what each cluster hides of its own scores, in place.

    Returns the side's variance, up to a factor, and its degrees of freedom (Bell and McCaffrey).
    """
    assert fit.side.cluster is not None
    codes, labels = pd.factorize(fit.side.cluster[: fit.rows])
    if len(labels) < _FEWEST_CLUSTERS:
        raise DataError(
            f"The rows just {name} the cutoff lie in {len(labels)} clusters, and their variation "
            f"cannot be measured from fewer than {_FEWEST_CLUSTERS}. Cluster at a finer level, or "
            "widen the bandwidth."
        )
    seen = np.maximum(1 - np.bincount(codes, fit.leverages()), 0.1)
    scores /= np.sqrt(seen)[codes]
    variances = np.bincount(codes, weights) ** 2 + np.bincount(codes, weights**2)
    return float(variances.sum()), max(float(variances.sum() ** 2 / (variances @ variances)), 1)
