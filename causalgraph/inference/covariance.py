"""The sandwich covariance of some estimates, with its degrees of freedom.

A unit is a row, or a cluster if the sample has them. A unit pulls its group's mean towards itself,
and so hides a part of its own variance. Bell and McCaffrey's (2002) bias-reduced estimator, HC2
for rows and CR2 for clusters, restores that part. The degrees of freedom are Satterthwaite's.
A survey with strata has its own convention: Taylor linearisation, on clusters less strata.
Two-way clustering combines three such covariances.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from causalgraph.data.block import (
    Array,
    Block,
    ByRow,
    Floats,
    Ints,
    Keyed,
    Largest,
    ones,
    own_products,
    sums_by,
)
from causalgraph.data.sample import Sample
from causalgraph.data.strata import SCRAMBLE, STRATUM, SamplingDesign
from causalgraph.errors import DataError
from causalgraph.inference.estimates import Estimates

Keys = Callable[[Block], Ints]

_NEGLIGIBLE_SHARE = 1e-3  # below this, HC2 moves an error by under 0.1% and is not worth a pass


@dataclass(frozen=True, eq=False)
class Covariance:
    """The covariance of some estimates, and how well each one's variance is itself known."""

    matrix: Floats
    df: Floats
    effective_rows: Floats = field(default_factory=lambda: np.empty(0))  # by group, after Kish
    effective_units: Floats = field(default_factory=lambda: np.empty(0))
    heaviest: Floats = field(default_factory=lambda: np.empty(0))  # a row's share, without clusters
    by_cluster: pd.Series[float] | None = None  # each cluster's influence on the first estimate
    clusters: tuple[int, ...] = ()  # how many the sandwich summed over, for each way of clustering
    strata: int = 0  # how many of a survey's hold rows

    @staticmethod
    def of(se: float, df: float = np.inf, by_cluster: pd.Series[float] | None = None) -> Covariance:
        """The covariance of one estimate whose standard error a design works out itself."""
        return Covariance(np.array([[se**2]]), np.array([df]), by_cluster=by_cluster)

    @property
    def se(self) -> Floats:
        """The standard errors."""
        return np.sqrt(np.diag(self.matrix))


def sandwich(
    estimates: Estimates, *, corrected: bool = True, by_leverage: bool = False
) -> Covariance:
    """HC2 or CR2; if not `corrected`, the textbook HC0, or CR1 with its factor G / (G - 1).

    A row's variance goes with the square of its weight in a mean. In a slope it goes with the
    weight itself, which is then its leverage: pass `by_leverage`.
    """
    ways, power = cluster_ways(estimates.sample), 1 if by_leverage else 2
    if (design := estimates.sample.design) and design.strata:
        plain = (_by_cluster if ways else _by_row)(estimates, False, power)
        return _by_stratum(estimates, design, plain)
    if not ways:
        return _by_row(estimates, corrected, power)
    if len(ways) == 1:
        return _by_cluster(estimates, corrected, power)
    a, b = ways
    keys = [a, b, lambda block: a(block) * SCRAMBLE + b(block)]
    first, second, pairs = (_by_cluster(_keyed(estimates, key), corrected, power) for key in keys)
    return _two_way(first, second, pairs, corrected)


def cluster_ways(sample: Sample) -> list[Keys]:
    """For each way in which the rows are clustered, what gives a block's keys."""
    second = sample.second_cluster
    ways: list[Keys] = [lambda block: block.cluster, lambda block: block.columns[second]]
    return ways[: sample.is_clustered + bool(second)]


def standard_error(sample: Sample, influence: ByRow) -> tuple[float, float]:
    """The standard error of one estimate with this influence function, and its df."""
    found = sandwich(Estimates(np.zeros(1), sample, lambda block: np.atleast_2d(influence(block))))
    return float(found.se[0]), float(found.df[0])


def _by_row(estimates: Estimates, corrected: bool, power: int) -> Covariance:
    sample, influence, weights = estimates.sample, estimates.influence, estimates.weights

    def moments(values: Floats) -> tuple[Floats, Floats]:
        squares = values * values
        return own_products(values), np.vecdot(squares, squares)

    def part(block: Block) -> tuple[tuple[Floats, Floats], Floats, Largest]:
        weight = np.abs(weights(block))
        sums = [np.dot(weight, ones(len(block))), np.vecdot(weight, weight)]
        variance = weight**2 if power == 2 else weight
        sums += [sums[power - 1], np.vecdot(variance, variance)]
        return moments(influence(block)), np.array(sums), Largest(weight.max(axis=1))

    (matrix, fourth), sums, largest = sample.sum(part)
    total = np.maximum(sums[0], 1e-70)
    squares, variances, their_squares = sums[1:] / total ** np.array([[2], [power], [2 * power]])
    groups = _groups(estimates, len(total))

    def restored(block: Block) -> tuple[Floats, Floats]:
        share = np.abs(weights(block)) / total[:, None]
        return moments(influence(block) * _restoring(groups, share, share**power, variances))

    if corrected and (largest.value / total).max() > _NEGLIGIBLE_SHARE:
        matrix, fourth = sample.sum(restored)
    # The weights set one limit to how well the variance is known, and heavy tails another.
    variance = np.diag(matrix)
    excess = fourth - variance**2 / sample.n
    by_tails = np.divide(2 * variance**2, excess, np.full(len(excess), np.inf), where=excess > 0)
    df = np.minimum(_satterthwaite(groups, variances, their_squares), by_tails)
    sizes = 1 / np.maximum(squares, 1e-300)
    return Covariance(matrix, df, sizes, sizes, largest.value / total)


def _by_cluster(estimates: Estimates, corrected: bool, power: int) -> Covariance:
    sample, influence, weights = estimates.sample, estimates.influence, estimates.weights

    def part(block: Block) -> Keyed:
        weight = np.abs(weights(block))
        return Keyed(block.cluster, np.vstack([influence(block), weight, weight**2]))

    keys, sums = sample.sum(part).sums()
    values = sums[: len(estimates.values)]
    weight, squares = np.split(sums[len(values) :], 2)
    if np.count_nonzero(weight, axis=1).min() < 2:
        raise DataError(
            "All rows of one group lie in a single cluster, so its variation between clusters "
            "cannot be measured. Cluster at a finer level, or add clusters."
        )
    total = weight.sum(axis=1, keepdims=True)
    share, squares, groups = weight / total, squares / total**2, _groups(estimates, len(weight))
    # Clusters that span the groups move them together, which leaves fewer degrees of freedom.
    apart, joint = share**power, groups @ share**power
    df = np.minimum(
        _satterthwaite(groups, apart.sum(axis=1), (apart**2).sum(axis=1)),
        _freedom(joint.sum(axis=1), (joint**2).sum(axis=1)),
    )
    if corrected:
        variances = squares if power == 2 else share
        values = values * _restoring(groups, share, variances, variances.sum(axis=1))
        spare = np.maximum(df - _cluster_level_terms(sample), 1)
        values, df = values * np.sqrt(df / spare)[:, None], spare
    else:
        count = sample.design.sizes.sum() if sample.design else len(keys)
        values = values * np.sqrt(count / (count - 1))
    sizes = 1 / squares.sum(axis=1), 1 / (share**2).sum(axis=1)
    by_cluster = pd.Series(values[0], keys)
    return Covariance(values @ values.T, df, *sizes, by_cluster=by_cluster, clusters=(len(keys),))


def _by_stratum(estimates: Estimates, design: SamplingDesign, plain: Covariance) -> Covariance:
    """The spread of the clusters' influences about their stratum's mean (Binder 1983).

    A cluster with no row of a subpopulation has an influence of 0. It counts in the variance, and
    not in the degrees of freedom (Korn and Graubard 1999).
    """
    sample, influence, sizes = estimates.sample, estimates.influence, design.sizes
    factor = np.sqrt(sizes / np.maximum(sizes - 1, 1))

    def by_row(block: Block) -> tuple[Floats, Floats, Array]:
        stratum = block.columns[STRATUM]
        values, rows = influence(block) * factor[stratum], np.bincount(stratum, None, len(sizes))
        return values @ values.T, sums_by(stratum, values, len(sizes)), rows

    by_cluster = None
    if design.cluster:
        keys, sums = sample.sum(lambda block: Keyed(block.cluster, influence(block))).sums()
        stratum, places = design.clusters.to_numpy(), design.clusters.index.searchsorted(keys)
        values, used = sums_by(places, sums, len(stratum)), np.bincount(stratum[places])
        means = sums_by(stratum, values, len(sizes)) / sizes
        values = (values - means[:, stratum]) * factor[stratum]
        matrix, by_cluster = values @ values.T, pd.Series(values[0], design.clusters.index)
    else:
        squares, sums, used = sample.sum(by_row)
        matrix = squares - sums / sizes @ sums.T
        np.fill_diagonal(matrix, np.diag(matrix).clip(0))
    strata = int(np.count_nonzero(used))
    df = np.full(len(matrix), max(used.sum() - strata, 1.0))
    return replace(plain, matrix=matrix, df=df, by_cluster=by_cluster, strata=strata)


def _keyed(estimates: Estimates, keys: Keys) -> Estimates:
    """The estimates, with their rows in other clusters."""
    sample = estimates.sample.map(lambda block: replace(block, cluster=keys(block)))
    return replace(estimates, sample=sample)


def _two_way(a: Covariance, b: Covariance, pairs: Covariance, corrected: bool) -> Covariance:
    """The sum of two clusterings' covariances less their pairs' (Cameron, Gelbach and Miller 2011).

    With few clusters that difference is noisy, and can be negative. Then, and whenever it is
    `corrected`, a variance is at least the larger one-way one (MacKinnon, Nielsen and Webb 2024).
    """
    both = a.matrix + b.matrix
    matrix, one_way = both - pairs.matrix, np.maximum(a.se, b.se) ** 2
    own = np.diag(matrix)
    variance = np.where((own < one_way) & (corrected | (own <= 0)), one_way, own)
    scale = np.divide(1, np.sqrt(np.diag(both)), np.zeros(len(own)), where=one_way > 0)
    if (variance > own).any() or np.linalg.eigvalsh(matrix * np.outer(scale, scale))[0] < -1e-9:
        matrix = both * np.outer(*[scale * np.sqrt(variance)] * 2)  # the sum's correlations
    return replace(
        a,
        matrix=matrix,
        df=np.minimum(a.df, b.df),
        effective_units=np.minimum(a.effective_units, b.effective_units),
        clusters=a.clusters + b.clusters,
    )


def _groups(estimates: Estimates, count: int) -> Floats:
    shape = len(estimates.values), count
    return np.ones(shape) if estimates.groups is None else estimates.groups.astype(float)


def _restoring(groups: Floats, share: Floats, squares: Floats, all_squares: Floats) -> Floats:
    """By estimate and unit, the factor that makes its squared influence unbiased.

    It is exact for weighted means of independent rows of equal variance. `share` is the unit's
    share of each group's weight, and `squares` its variance: in a mean, the sum of its rows'
    squared shares.
    """
    shown = squares * (1 - 2 * share) + share**2 * all_squares[:, None]
    whole, shown = groups @ squares, groups @ np.maximum(shown, 1e-3 * squares)
    return np.sqrt(np.divide(whole, shown, np.ones(whole.shape), where=shown > 0))


def _satterthwaite(groups: Floats, variances: Floats, squares: Floats) -> Floats:
    """Welch's combination of the groups' degrees of freedom, for each estimate."""
    noise = groups @ (variances**2 / _freedom(variances, squares))
    return np.divide((groups @ variances) ** 2, noise, np.ones(len(groups)), where=noise > 0)


def _freedom(variances: Floats, squares: Floats) -> Floats:
    return np.maximum(variances**2 / np.maximum(squares, 1e-300) - 1, 1)


def _cluster_level_terms(sample: Sample) -> int:
    """With a treatment given by cluster, each term that is shared by a cluster uses one up."""
    if sample.treatment not in sample.by_cluster:
        return 0
    shared = [name for name in sample.by_cluster if name != sample.treatment]
    return sum(len(sample.levels[name]) - 1 if name in sample.levels else 1 for name in shared)
