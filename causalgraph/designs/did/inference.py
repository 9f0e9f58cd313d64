"""Standard errors of the averages, and the simultaneous band of the event study.

With many clusters on each side the standard error is the textbook one. With fewer it is CR2, and
the degrees of freedom are Satterthwaite's (Bell and McCaffrey 2002). One or two clusters that carry
a side leave no residual to go on. Their variance is that of placebos: the same changes in other
clusters (Conley and Taber 2011), scaled to their own noise (Ferman and Pinto 2019).
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from causalgraph.data.block import Floats, Ints, Mask, sums_by
from causalgraph.designs.did.averages import OVERALL, PRE_TREND, Averages, Study
from causalgraph.designs.did.cells import batches, compare, inverse_gram, projection
from causalgraph.errors import DataError
from causalgraph.inference.intervals import two_sided

FEWEST_STEPS = 2  # changes before treatment, to show that a cluster is noisier than its peers
_ENOUGH_STEPS = 4  # to show that it is quieter too
_QUIETEST = 0.25  # of the peers' variance, since a count may stay flat for a while by chance
_DOMINANT = 0.4  # a leverage between those of two equal clusters and of three
_TEXTBOOK = 1 / 15  # the mean leverage up to which CR2 would add under 0.7 points of coverage
_ENOUGH_PEERS = 10
_DRAWS = 5000
_ROUNDING = 1e-14  # of the outcome's size: smaller differences are the arithmetic's own


@dataclass(frozen=True, eq=False)
class Errors:
    """The standard error of each average, and the two parts of its variance."""

    se: Floats
    df: Floats
    influence: Floats  # by average, of each cluster that is not dominant and each sampling error
    placebo: Floats  # the variance that the dominant clusters add
    uses_placebos: Mask

    def simultaneous_level(self, rows: Ints, level: float, seed: int) -> float:
        """The pointwise level at which some averages' intervals all cover at once.

        This is the sup-t band of Montiel Olea and Plagborg-Møller (2019). The placebo parts count
        as independent, which can only widen it (Šidák 1967).
        """
        rng, se = np.random.default_rng(seed), np.maximum(self.se[rows], 1e-300)
        axes, sizes, _ = np.linalg.svd(self.influence[rows] / se[:, None], full_matrices=False)
        root, apart = axes * np.copysign(sizes, axes[0]), np.sqrt(self.placebo[rows]) / se
        largest = []
        for _ in range(_DRAWS // 250):
            shared, own = rng.normal(size=(len(sizes), 250)), rng.normal(size=(len(se), 250))
            largest.append(np.abs(root @ shared + apart[:, None] * own).max(axis=0))
        return max(level, 1 - two_sided(float(np.quantile(largest, level))))


def standard_errors(study: Study, found: Averages) -> Errors:
    """The cluster-robust errors. For two groups of cross-sections, those of sampling rows."""
    panel, none = study.panel, np.zeros(study.size)
    if panel.is_two_groups:
        df = np.full(study.size, max(panel.counts[found.used].min() - 1.0, 1))
        return Errors(np.linalg.norm(found.sampling, axis=1), df, found.sampling, none, none > 0)
    clusters = np.count_nonzero(found.treated_share[OVERALL] + found.comparison_share[OVERALL])
    if clusters < 3:
        kind = "clusters" if panel.sample.is_clustered else "units"
        raise DataError(
            f"The comparison rests on {clusters} {kind}, so nothing shows how far trends differ "
            f"by chance. It takes at least 3; add {kind}, or use smaller ones."
        )
    influence, dominant = np.zeros(found.influence.shape), np.zeros(found.influence.shape, bool)
    # Satterthwaite's df is `size**2 / spread`, from variances that are alike but for the shares.
    size, spread, placebo = np.zeros((3, study.size))
    for row in np.flatnonzero(found.total):
        treated, compared = found.treated_share[row], found.comparison_share[row]
        sizes = treated * treated + compared * compared
        hidden = treated * treated * treated + compared * found.leverage[row]
        dominant[row] = hidden > _DOMINANT * sizes
        cr2 = ~dominant[row] / np.maximum(1 - hidden / np.maximum(sizes, 1e-300), 1e-3)
        is_large = hidden.sum() <= _TEXTBOOK * sizes.sum() and not dominant[row].any()
        influence[row] = found.influence[row] * (1 if is_large else np.sqrt(cr2))
        size[row], spread[row] = sizes @ ~dominant[row], (sizes * sizes) @ cr2
    if dominant.any():
        placebo, borrowed, its_spread = _from_placebos(study, found, dominant)
        size, spread = size + borrowed, spread + its_spread
    if found.sampling.size:
        influence = np.hstack([influence, found.sampling])
    se = np.sqrt(np.vecdot(influence, influence) + placebo)
    se = np.maximum(se, _ROUNDING * np.nanmax(np.abs(panel.y)))
    df = np.clip(size**2 / np.maximum(spread, 1e-300), 1, clusters - 2)
    return Errors(se, df, influence, placebo, dominant.sum(axis=1) > 0)


def _from_placebos(study: Study, found: Averages, dominant: Mask) -> tuple[Floats, Floats, Floats]:
    """By average, the dominant clusters' variance, and their two terms in Satterthwaite's df."""
    (rows, cluster), peers = np.nonzero(dominant), _Peers(study, found)
    ratio, steps = peers.noise_ratio(cluster)
    is_scaled = (steps >= _ENOUGH_STEPS) | ((steps >= FEWEST_STEPS) & (ratio > 1))
    # The periods before treatment measure the noise, so they are not scaled by it.
    is_scaled &= ~np.isin(rows, [PRE_TREND, *study.events[study.lags < 0]])
    ratio = np.where(is_scaled, np.maximum(ratio, _QUIETEST), 1)
    sizes = ratio * (found.treated_share[dominant] ** 2 + found.comparison_share[dominant] ** 2)
    parts = [ratio * peers.variances(dominant), sizes, is_scaled * sizes**2 / np.fmax(steps, 1)]
    variance, size, spread = sums_by(rows, np.array(parts), study.size)
    return variance, size, spread + size**2 / peers.df


class _Peers:
    """The clusters that serve as placebos: the untreated, or all if those are the scarce side."""

    def __init__(self, study: Study, found: Averages) -> None:
        self.study, self.found = study, found
        panel, count = study.panel, len(study.keys)
        self.start = np.full(count, len(panel.y))
        np.minimum.at(self.start, study.cluster, panel.start)
        untreated = self.start == len(panel.y)
        suffice = untreated.sum() >= max(2, min(count - untreated.sum(), _ENOUGH_PEERS))
        self.is_peer = untreated | (not suffice)
        residuals, terms = self._residuals()
        self.df = max(self.is_peer.sum() - terms - (not suffice), 1)
        totals = sums_by(study.cluster, ~np.isnan(residuals) * panel.weight, count)
        paths = sums_by(study.cluster, np.nan_to_num(residuals) * panel.weight, count)
        paths /= np.where(totals > 0, totals, np.nan)
        self.scale = self._scale(_mean(np.diff(paths, axis=0).T ** 2))
        self.paths = paths / np.sqrt(self.scale)

    def _residuals(self) -> tuple[Floats, float]:
        """Outcomes less effects, unit means and the peers' trend, and that trend's terms."""
        study, panel = self.study, self.study.panel
        is_peer = self.is_peer[study.cluster]
        lag = np.maximum(np.arange(len(panel.y))[:, None] - panel.start, -1)
        residuals = panel.y - self.found.values[study.events][lag - study.lags[0]]
        for _ in range(3):  # one round is exact without gaps
            residuals -= _mean(residuals.T)
            residuals -= _mean(residuals[:, is_peer])[:, None]
        if study.basis is None:
            return residuals, 1
        first = panel.row[(panel.row >= 0).argmax(axis=0), np.arange(len(is_peer))]
        design = study.basis.design(panel.block.take(first))
        inverse = inverse_gram(design, is_peer * 1.0)
        terms = (is_peer @ design.quadratic(inverse)) * self.is_peer.sum() / is_peer.sum()
        if terms > self.is_peer.sum() / 2:  # the fit would leave too little of the noise
            return residuals, 1
        return residuals - projection(design, inverse, np.nan_to_num(residuals) * is_peer), terms

    def _scale(self, noise: Floats) -> Floats:
        """Each cluster's variance, up to a factor, as `a + b / size` fitted to the peers' noise."""
        from scipy.optimize import nnls

        panel, cluster = self.study.panel, self.study.cluster
        squares = panel.weight**2 / np.maximum(panel.counts.mean(axis=0, where=panel.row >= 0), 1)
        smallness = np.bincount(cluster, squares) / np.bincount(cluster, panel.weight) ** 2
        smallness /= smallness[self.is_peer].mean()
        if smallness[self.is_peer].std() < 0.1:  # sizes so alike cannot tell a from b
            return np.maximum(smallness, 1)
        terms = np.c_[np.ones(len(noise)), smallness]
        fitted = terms @ nnls(terms[self.is_peer], noise[self.is_peer] / (noise.max() or 1))[0]
        return fitted if fitted.all() else np.ones(len(noise))

    def noise_ratio(self, clusters: Ints) -> tuple[Floats, Floats]:
        """Clusters' squared changes before treatment over the peers', and how many they have."""
        squares = np.diff(self.paths, axis=0) ** 2
        before = (np.arange(1, len(self.paths))[:, None] < self.start) & ~np.isnan(squares)
        usual = _mean(squares[:, self.is_peer]) * (self.is_peer.sum() + 1) / self.df
        own, expected = squares.sum(axis=0, where=before), usual @ before
        ratio = np.divide(own, expected, np.ones(len(own)), where=expected > 0)
        return ratio[clusters], before.sum(axis=0)[clusters]

    def variances(self, dominant: Mask) -> Floats:
        """For each dominant cluster of each average, the variance of its contrast in the peers."""
        study, paths = self.study, self.paths[:, self.is_peer]
        pair = np.cumsum(dominant).reshape(dominant.shape) - 1
        placebos = np.zeros((2, dominant.sum(), paths.shape[1]))  # by side, pair and peer
        for batch in batches(study.panel, study.never):
            rows = study.rows(batch)
            place, cluster = np.nonzero(dominant[rows])
            if not len(place):
                continue
            weights = compare(study.panel, batch, study.basis).weights * study.weight(batch)
            sides = study.by_cluster(batch, weights * [batch.treated, ~batch.treated])
            changes = paths[batch.periods] - paths[batch.start - 1]
            seen = np.maximum(np.mean(~np.isnan(changes), axis=1, keepdims=True), 1e-9)
            changes = np.nan_to_num(changes - _mean(changes)[:, None]) / np.sqrt(seen)
            contrasts = study.summed(batch, changes)[place] / self.found.total[rows[place], None]
            placebos[:, pair[rows[place], cluster]] += sides[:, cluster, None] * contrasts
        scale = self.scale[np.nonzero(dominant)[1]]
        return scale * (placebos**2).sum(axis=(0, 2)) / self.df  # type: ignore[no-any-return]


def _mean(values: Floats) -> Floats:
    """Each row's mean over what is seen; 0 if nothing is."""
    return np.nansum(values, axis=1) / np.maximum((~np.isnan(values)).sum(axis=1), 1)  # type: ignore[no-any-return]
