"""The conventional and the bias-corrected jump at a cutoff, which are weighted sums of rows."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd

from causalgraph.data.block import Floats, Ints, Keyed
from causalgraph.designs.discontinuity.bandwidth import SIDE_NAMES, Window, require_points
from causalgraph.designs.discontinuity.sides import LocalFit, Side, Sides
from causalgraph.errors import DataError
from causalgraph.inference.intervals import Interval, newcombe, wald

_FEWEST_CLUSTERS = 4


@dataclass(frozen=True, eq=False)
class Jump:
    """Right less left, for each of the sides' values.

    An influence has a row for each value, and a column for each cluster or data row.
    """

    fitted: Floats
    corrected: Floats
    fitted_influence: Floats
    corrected_influence: Floats
    units: pd.Index[int]  # the columns' labels, which mean the same in any window
    df: float
    limits: Floats  # for each side: the outcome's corrected limit, its variance, its effective rows

    def robust(self, gradient: Floats, level: float, centre: float = 0.0) -> Interval:
        """`centre` plus a combination of the corrected jumps, with its interval."""
        se = float(np.linalg.norm(gradient @ self.corrected_influence))
        return wald(centre + float(gradient @ self.corrected), se, level, self.df)

    def of_risks(self, usual: Interval, sign: float, baseline: float, level: float) -> Interval:
        """The interval of a jump in a 0/1 outcome: Newcombe's with few events, else `usual`."""
        risks, variances, sizes = self.limits[:: int(sign)].T
        shared = (variances.sum() - usual.se**2) / 2  # through clusters that span the cutoff
        covariance = np.where(np.eye(2), variances, shared)
        return newcombe(usual, np.clip(baseline + risks, 0, 1), covariance, sizes, level)


def intercept_weights(side: Side, window: Window) -> tuple[Floats, LocalFit]:
    """Rows' weights in a side's fitted and corrected intercepts, and the wider of the two fits."""
    degree = window.degree
    main = LocalFit(side, window.bandwidth, degree, window.kernel)
    bias = LocalFit(side, window.bias_bandwidth, degree + 1, window.kernel)
    weights = np.zeros((2, max(main.rows, bias.rows)))
    weights[:, : main.rows] = own = main.weights(0)
    weights[1, : bias.rows] -= (own @ main.distance ** (degree + 1)) * bias.weights(degree + 1)
    return weights, bias if bias.rows >= main.rows else main


def jump_at(sides: Sides, window: Window) -> Jump:
    """The jump in a window; a DataError if it holds too little."""
    require_points(sides, window)
    jumps, influence, dfs, limits = [], [], [], []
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
        influence.append(both.reshape(-1, wider.rows))
        variance = (side.summed(both[1, :1]) ** 2).sum()
        limits.append([sign * jumps[-1][1, 0], variance, 1 / (weights[1] @ weights[1])])
    labels, joined, df = np.concatenate(units), np.hstack(influence), np.inf
    if dfs:
        labels, joined = Keyed(labels, joined).sums()
        variances = np.array([variance for variance, _ in dfs])
        df = min(variances.sum() ** 2 / (variances**2 / [d for _, d in dfs]).sum(), len(labels) - 1)
    fitted, corrected = jumps[0] + jumps[1]
    fitted_influence, corrected_influence = np.split(joined, 2)
    return Jump(
        fitted=fitted,
        corrected=corrected,
        fitted_influence=fitted_influence,
        corrected_influence=corrected_influence,
        units=pd.Index(labels),
        df=float(df),
        limits=np.array(limits),
    )


def _allow_for_clusters(
    influence: Floats, weights: Floats, fit: LocalFit, name: str
) -> tuple[float, float]:
    """Correct each cluster's influence for its leverage, in place.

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
    influence /= np.sqrt(seen)[codes]
    variances = np.bincount(codes, weights) ** 2 + np.bincount(codes, weights**2)
    return float(variances.sum()), max(float(variances.sum() ** 2 / (variances @ variances)), 1)
