"""The network HAC variance (Kojevnikov, Marmer and Song 2021; Leung 2022), over two ties.

Two units are near if they are tied or share a neighbour, which is as far as one treatment moves
two exposures together. The products of their influence functions are added, once for each pair.
"""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from causalgraph.data.block import Floats, Ints
from causalgraph.inference.covariance import Covariance

if TYPE_CHECKING:
    from scipy.sparse import csr_array

MOST_PATHS = 5_000_000
_LEAST_LISTED = 16
_MOST_HIDDEN = 0.25
_GIANT = 0.1  # the share of all units that a giant hub is tied to


def network_hac(
    covariance: Covariance,
    ties: csr_array,
    units: Ints,
    influence: Floats,
    cluster: Ints,
    *,
    is_expected: bool = True,
) -> Covariance:
    """The covariance, plus the cross-products of near units that lie in different clusters.

    That sum is noisy. It never lowers the variance, and its noise costs degrees of freedom. Unless
    dependence `is_expected`, it counts only as far as it stands out from the noise.
    """
    if not (se := covariance.se[0]):
        return covariance
    networks = [ties]
    # Influences add up to 0, so a hub that makes most units near would hide all dependence.
    if not (is_small := np.diff(ties.indptr) < _GIANT * ties.shape[0]).all():
        networks.append((ties * is_small * is_small[:, None]).tocsr())
    excess, noise = max(near_products(n, units, influence / se, cluster) for n in networks)
    if is_expected:
        # Fitting two means takes out of the sum about twice the share of all pairs that are near,
        # and that is also its noise.
        excess += (1 + excess) * min(noise, _MOST_HIDDEN)
    elif excess > 0:
        excess -= noise / excess
    if excess <= 0:
        return covariance
    df = np.maximum(1 / (1 / covariance.df + noise / (2 * (1 + excess))), 1)
    return replace(covariance, matrix=covariance.matrix * (1 + excess), df=df)


def near_products(
    ties: csr_array, units: Ints, values: Floats, cluster: Ints, most_paths: int = MOST_PATHS
) -> tuple[float, float]:
    """The sum of products over near pairs, both ways, and its variance if units are independent.

    Listing the pairs around a hub takes the square of its degree, but a sum over *paths* of up to
    two ties is linear, and only counts some pairs several times. So pairs are listed for as many
    units as `most_paths` allows, evenly spread, and these correct the sum over paths. If that is
    all units, the result is exact.
    """
    from scipy.sparse import eye_array

    count, degree = ties.shape[0], np.diff(ties.indptr)
    own, label = np.zeros((count, 2)), np.zeros(count, cluster.dtype)
    own[units, 0], own[units, 1], label[units] = 1, values, cluster
    used, sums = (ties @ own + own).T  # over each unit and its neighbours
    by_paths = values * ((ties @ sums + sums)[units] - (degree[units] + 1) * values)
    step = min(int(used @ (degree + 1) / most_paths) + 1, max(len(units) // _LEAST_LISTED, 1))
    listed = np.argsort(by_paths)[step // 2 :: step]

    circles = ties[units[listed]] + eye_array(count, format="csr")[units[listed]]
    near = circles @ ties
    near.data = 1.0 * (np.repeat(cluster[listed], np.diff(near.indptr)) != label[near.indices])
    exact = values[listed] * (near @ own[:, 1])
    squares = values[listed] ** 2 @ (near @ own[:, 1] ** 2)
    rough, scale = by_paths[listed], len(units) / len(listed)
    slope = exact @ rough / (rough @ rough or 1)
    total = slope * by_paths.sum() + scale * (exact - slope * rough).sum()
    return float(total), float(2 * scale * squares)
