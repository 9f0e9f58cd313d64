"""Repeated cross-sections: from the rows of each group and period to its adjusted mean.

A covariate that differs between the rows of a group is adjusted for by regression within the
untreated groups, with slopes for each period (Heckman, Ichimura and Todd 1997). That removes both
changes in who was sampled and trends that go with the covariate.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from causalgraph.data.block import Floats, sums_by
from causalgraph.data.panel import PanelData
from causalgraph.designs.did.cells import inverse_gram, linear_basis, propensity_score
from causalgraph.diagnostics.positivity import WARN_ABOVE, Support, separating_columns
from causalgraph.errors import listing
from causalgraph.models.basis import Design


def adjusted_means(panel: PanelData) -> tuple[PanelData, Floats, Support]:
    """The panel of adjusted means, their sampling errors, and the positivity of the adjustment.

    The errors are those that clustering by group does not show: the slopes' and, if there are only
    two groups, the means' own. They are by period, group and independent error of that period.
    """
    errors, support = np.zeros((*panel.y.shape, 0)), Support(0.0)
    if panel.leader is None:
        return panel, errors, support
    columns, names = panel.block.columns, panel.sample.covariates
    varying = tuple(name for name in names if (columns[name] != columns[name][panel.leader]).any())
    place = np.full(len(panel.block), -1)
    place[panel.row[panel.row >= 0]] = np.flatnonzero(panel.row >= 0)
    place = place[panel.leader]
    block, place = panel.block.take(place >= 0), place[place >= 0]
    share = block.w / np.bincount(place, block.w)[place]
    residual = block.y - panel.y.ravel()[place]
    sample = replace(panel.sample.with_rows(block), covariates=varying)
    if basis := linear_basis(sample):
        design = basis.design(block)
        x = design.times(np.eye(design.width))
        means = sums_by(place, x * share, panel.y.size)
        x[1:] -= means[1:, place]
        y, means = panel.y.copy(), means.T.reshape(*panel.y.shape, -1)
        errors, period = np.zeros(means.shape), place // len(panel.units)
        for each in np.unique(period[block.t == 0]):
            rows = np.flatnonzero(period == each)
            weight = block.w[rows] * (block.t[rows] == 0)
            solver = inverse_gram(Design(x[:, rows]), weight) @ x[:, rows] * weight
            slopes = solver @ residual[rows]
            residual[rows] -= slopes @ x[:, rows]
            y[each] -= means[each] @ slopes
            root = np.asarray(np.linalg.qr((solver * residual[rows]).T, mode="r"))
            errors[each, :, : len(root)] = means[each] @ root.T
        of_groups = tuple(name for name in names if name not in varying)
        panel = replace(panel, y=y, sample=replace(panel.sample, covariates=of_groups))
        if (unsupported := propensity_score(sample, basis)[1]) > WARN_ABOVE:
            support = Support(
                unsupported,
                f"{unsupported:.1%} of the treated rows have almost no untreated counterpart",
                f"They are separated most by {listing(separating_columns(sample))}.",
                "Use fewer covariates, or leave out the treated rows that are like no others.",
            )
    if panel.is_two_groups:
        squares = np.bincount(place, (share * residual) ** 2, panel.y.size).reshape(panel.y.shape)
        se = np.sqrt(squares * panel.counts / np.maximum(panel.counts - 1, 1))
        errors = np.concatenate([errors, se[..., None] * np.eye(2)], axis=2)
    return panel, errors, support
