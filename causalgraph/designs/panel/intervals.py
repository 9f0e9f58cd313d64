"""Intervals for averages of cells that cover however few units are on a side.

A unit pulls the mean that it is measured against towards itself, and so hides a share of its own
noise. A small share is restored, and paid for in degrees of freedom (Bell and McCaffrey 2002). One
or two units that carry a side hide too much for that. Their noise is taken from placebos: the same
changes in other units (Conley and Taber 2011), allowing for cluster size (Ferman and Pinto 2019).
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from causalgraph.data.block import Floats, Mask
from causalgraph.data.sums import sums_by
from causalgraph.designs.panel.averages import AFTER, BEFORE, Averages, Study
from causalgraph.errors import DataError

_MOST_HIDDEN = 0.4  # between the shares of two equal units and of three
_ENOUGH_PEERS = 10


@dataclass(frozen=True, eq=False)
class Widths:
    """For each average, the standard error that its interval uses."""

    se: Floats
    df: Floats
    borrowed: Floats  # the share of the variance that placebos supply


def widths(study: Study, found: Averages) -> Widths:
    """How far each average may be off."""
    taking_part = np.count_nonzero(found.treated_load[AFTER] + found.comparison_load[AFTER])
    if taking_part < 3:
        kind = "clusters" if study.panel.sample.is_clustered else "units"
        raise DataError(
            f"The comparison rests on {taking_part} {kind}, so nothing shows how far trends differ "
            f"by chance. It takes at least 3; add {kind}, or use smaller ones."
        )
    # `hidden / size` is the share of its noise that a cluster hides; a thin one hides too much.
    # By average: the variance of the others, restored; what the thin ones show of their own; and
    # the sums of sizes behind Satterthwaite's degrees of freedom.
    thin = np.zeros(found.influence.shape, bool)
    restored, own, sizes, squared_sizes, thin_sizes = np.zeros((5, len(thin)))
    for row in np.flatnonzero(found.total):
        treated, compared = found.treated_load[row], found.comparison_load[row]
        size = treated * treated + compared * compared
        hidden = treated * treated * treated + compared * found.leverage[row]
        thin[row] = hidden > _MOST_HIDDEN * size
        factor = 1 / np.maximum(1 - hidden / np.maximum(size, 1e-300), 1e-3)
        squares, rest = found.influence[row] ** 2, factor * ~thin[row]
        restored[row], own[row] = squares @ rest, squares @ (np.minimum(factor, 2) * thin[row])
        sizes[row], thin_sizes[row] = size.sum(), size @ thin[row]
        squared_sizes[row] = size**2 @ rest
    placebo, peers_df = _placebo(study, found, thin) if thin.any() else (own, np.inf)
    borrowed = np.maximum(own, placebo)
    variance = restored + borrowed
    df = sizes**2 / np.maximum(squared_sizes + thin_sizes**2 / peers_df, 1e-300)
    df = np.clip(df, 1, taking_part - 2)
    return Widths(np.sqrt(variance), df, borrowed / np.maximum(variance, 1e-300))


def _placebo(study: Study, found: Averages, thin: Mask) -> tuple[Floats, float]:
    """The variance that the thin clusters would add if they were as noisy as their peers."""
    rows, clusters = np.nonzero(thin)
    contrasts = _contrasts(study, found, thin)
    paths, peers, df = _peer_paths(study, found)
    weight, cluster, count = study.panel.weight, study.cluster, len(study.keys)
    seen = ~np.isnan(paths) & peers
    totals = sums_by(cluster, seen * weight, count)
    means = sums_by(cluster, np.where(seen, paths, 0) * weight, count)
    means /= np.where(totals > 0, totals, np.nan)
    is_peer = totals.any(axis=0)
    df += is_peer.sum()
    between = _covariance(means[:, is_peer]) * (is_peer.sum() - 1) / df
    variance = ((contrasts @ between) * contrasts).sum(axis=(0, 2))

    # A cluster smaller than its peers averages away less of its units' own noise.
    smallness = np.bincount(cluster, weight**2) / np.bincount(cluster, weight) ** 2
    if (shared := peers & (smallness[cluster] < 1 - 1e-9)).any():
        apart = (paths - means[:, cluster])[:, shared]
        within = _covariance(apart) / (1 - smallness[cluster][shared].mean())
        excess = np.maximum(smallness[clusters] - smallness[is_peer].mean(), 0)
        variance += excess * ((contrasts @ within) * contrasts).sum(axis=(0, 2))
    return np.bincount(rows, variance, len(thin)).astype(float), float(df)


def _contrasts(study: Study, found: Averages, thin: Mask) -> Floats:
    """By side and thin cluster of an average, the weight that the average puts on each period."""
    rows, clusters = np.nonzero(thin)
    bounds = rows.searchsorted(np.arange(len(thin) + 1))
    contrasts = np.zeros((2, len(rows), len(study.panel.y)))
    for batch, compared, lags, weight in study.cells():
        sides = compared.shares * [batch.treated, ~batch.treated]
        shares = study.by_cluster(batch, sides) * weight
        for lag, period in zip(lags, batch.periods, strict=True):
            for row in (lag, AFTER if period >= batch.start else BEFORE):
                at = slice(bounds[row], bounds[row + 1])
                share = shares[:, clusters[at]] / found.total[row]
                contrasts[:, at, period] += share
                contrasts[:, at, batch.start - 1] -= share
    return contrasts


def _peer_paths(study: Study, found: Averages) -> tuple[Floats, Mask, int]:
    """Outcomes less effects and period and unit means, the peers, and the freedom that they lose.

    The peers are the untreated units; all units, if the untreated are the scarce side.
    """
    panel = study.panel
    treated, untreated = (
        len(np.unique(study.cluster[units])) for units in (panel.is_treated, ~panel.is_treated)
    )
    suffice = untreated >= max(2, min(treated, _ENOUGH_PEERS))
    peers = ~panel.is_treated | (not suffice)
    lag = np.maximum(np.arange(len(panel.y))[:, None] - panel.start, -1)
    paths = panel.y - np.where(lag < 0, 0, found.values[study.row(lag)])
    for _ in range(3):  # one round is exact without gaps
        paths -= _mean(paths.T)
        paths -= _mean(paths[:, peers])[:, None]
    return paths, peers, -1 if suffice else -2


def _mean(paths: Floats) -> Floats:
    """Each row's mean over what is seen; 0 if nothing is."""
    return np.nansum(paths, axis=1) / np.maximum((~np.isnan(paths)).sum(axis=1), 1)  # type: ignore[no-any-return]


def _covariance(paths: Floats) -> Floats:
    """A covariance between periods that gives each change its variance where both ends are seen."""
    seen, filled = 1.0 - np.isnan(paths), np.nan_to_num(paths)
    pairs, sums, squares = seen @ seen.T, filled @ seen.T, filled**2 @ seen.T
    scatter = squares + squares.T - 2 * filled @ filled.T - (sums - sums.T) ** 2 / np.fmax(pairs, 1)
    changes = scatter / np.fmax(pairs - 1, 1)
    changes[pairs < 2] = changes.max()
    np.fill_diagonal(changes, 0)
    changes -= changes.mean(axis=0)
    values, vectors = np.linalg.eigh((changes.mean(axis=1, keepdims=True) - changes) / 2)
    return (vectors * np.maximum(values, 0)) @ vectors.T  # type: ignore[no-any-return]
