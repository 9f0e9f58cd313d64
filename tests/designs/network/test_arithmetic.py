"""The chance of exposure and the sum over near pairs, against brute force."""

from itertools import product

import networkx as nx
import numpy as np
import pytest

from causalgraph.designs.neighbours import Neighbours, near_products, network_hac
from causalgraph.inference.covariance import Covariance


def matrix(graph):
    return nx.to_scipy_sparse_array(graph, dtype=float)


def near(ties):
    closed = ties.toarray() + np.eye(ties.shape[0])
    return closed @ closed > 0


@pytest.mark.parametrize(("exposure", "tolerance"), [("any", 1e-8), (1.0, 1e-8), (0.5, 0.03)])
def test_the_chance_of_exposure(exposure, tolerance):
    ties = matrix(nx.gnm_random_graph(10, 20, seed=0))
    scores = np.random.default_rng(0).uniform(0.1, 0.8, 10)
    lots = np.array(list(product([0, 1], repeat=10)))
    likelihood = np.where(lots, scores, 1 - scores).prod(axis=1)
    shares = lots @ ties / ties.sum(axis=0)
    truth = likelihood @ (shares > 0 if exposure == "any" else shares >= exposure)
    around = Neighbours(None, ties, None, {}, None, None, scores)
    assert around.chance(exposure) == pytest.approx(truth, abs=tolerance)


def test_a_share_that_is_just_reached_counts():
    ties = matrix(nx.star_graph(100))
    around = Neighbours(None, ties, None, {}, np.full(101, 7.0), np.zeros(101), None)
    assert around.exposed(0.07)[0] == 1  # 0.07 * 100 is a little over 7 in floating point
    assert around.exposed(0.071)[0] == 0


@pytest.mark.parametrize("seed", range(5))
def test_each_near_pair_in_different_clusters_counts_once(seed):
    rng = np.random.default_rng(seed)
    ties = matrix(nx.gnm_random_graph(60, 90, seed=seed))
    units, values, cluster = rng.permutation(60)[:45], rng.normal(size=45), rng.integers(9, size=45)
    counted = near(ties)[np.ix_(units, units)] & (cluster != cluster[:, None])
    truth = values @ counted @ values, 2 * values**2 @ counted @ values**2
    assert near_products(ties, units, values, cluster) == pytest.approx(truth)


@pytest.mark.parametrize(
    "graph", [nx.caveman_graph(200, 8), nx.powerlaw_cluster_graph(1600, 3, 0.5, seed=0)]
)
def test_listing_the_pairs_of_some_units_comes_close(graph):
    ties, units = matrix(graph), np.arange(1600)
    shock = np.random.default_rng(0).normal(size=1600)
    values = (ties @ shock + shock) / (1 + ties.sum(axis=0))
    exact, _ = near_products(ties, units, values, units)
    rough, _ = near_products(ties, units, values, units, most_paths=20_000)
    assert rough == pytest.approx(exact, rel=0.1)


def widened(graph, values):
    units, plain = np.arange(len(values)), Covariance.of(np.linalg.norm(values), 1000)
    return network_hac(plain, matrix(graph), units, values, units).se[0] / plain.se[0]


def test_opposite_neighbours_do_not_shrink_the_error():
    assert widened(nx.caveman_graph(50, 2), np.tile([1.0, -1.0], 50)) == 1


def test_a_hub_tied_to_everyone_does_not_hide_dependence():
    graph, values = nx.caveman_graph(50, 4), np.repeat(np.tile([1.0, -1.0], 25), 4)
    hidden = 2 * 50 * 12 / 200**2  # twice the share of pairs that are near
    assert widened(graph, values) == pytest.approx(np.sqrt(4 * (1 + hidden)))
    graph.add_edges_from((200, unit) for unit in range(200))
    assert widened(graph, np.append(values, 0)) == pytest.approx(np.sqrt(4 * (1 + hidden)))
