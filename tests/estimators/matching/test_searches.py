"""Every search is held to brute force over all pairs."""

from itertools import product

import numpy as np
import pandas as pd
import pytest

from causalgraph.data.block import Block
from causalgraph.data.prepare import Reading, prepare
from causalgraph.data.source import open_source
from causalgraph.estimators.matching import search
from causalgraph.estimators.matching.greedy import greedy_pairs
from causalgraph.estimators.matching.matches import Matches
from causalgraph.estimators.matching.optimal import optimal_pairs
from causalgraph.estimators.matching.space import Pool, Space, covariate_space


def problem(seed, most):
    """A random space with random rules, its arms, and all distances worked out plainly."""
    rng = np.random.default_rng(seed)
    n, axes = rng.integers(4, most), rng.choice([1, 1, 2, 5])
    x = rng.integers(0, 6, (n, axes)) * 0.1 if rng.random() < 0.5 else rng.normal(size=(n, axes))
    x[0] *= rng.choice([1, 1000])
    squares = ((x[:, None] - x) ** 2).sum(axis=2)
    level = toll = None
    if rng.random() < 0.25:
        level, toll = rng.integers(0, 4, n), rng.random(4)
        squares += (toll[level][:, None] + toll[level]) * (level[:, None] != level)
    distances = np.sqrt(squares)
    columns = {"g": rng.integers(0, 3, n), "a": rng.integers(0, 9, n) * 0.1, "b": rng.random(n)}
    exact = ["g"] * (rng.random() < 0.4)
    widths = {name: rng.choice([0, 0.1, 0.3]) for name in "ab" if rng.random() < 0.25}
    caliper = rng.choice([np.inf, np.inf, 0, 0.1, 0.3, 1.5])
    for name, width in (widths | dict.fromkeys(exact, 0)).items():
        distances[abs(columns[name][:, None] - columns[name]) > width + 1e-12] = np.inf
    distances[distances > caliper + 1e-10] = np.inf
    block = Block.of(columns, n)
    space = Space(x, 1e-10, level, toll).restricted(block, exact, widths, caliper)
    seekers, donors = np.split(rng.permutation(n), [rng.integers(1, n)])
    return space, seekers, donors, int(rng.choice([1, 1, 2, 3])), distances, rng


@pytest.fixture(params=["scan", "tree"])
def _each_search(request, monkeypatch):
    monkeypatch.setattr(search, "_TREE_COST", 1e9 if request.param == "scan" else 1)
    monkeypatch.setattr(search, "_TREE_GROWTH", 1)


@pytest.mark.usefixtures("_each_search")
def test_with_replacement_the_nearest_and_all_their_ties_are_found():
    for seed in range(200):
        space, seekers, donors, k, distances, _ = problem(seed, 250)
        table = distances[np.ix_(seekers, donors)]
        kth = np.sort(table)[:, min(k, len(donors)) - 1, None]
        expected = np.zeros(distances.shape, bool)
        expected[np.ix_(seekers, donors)] = (table <= kth + 1e-10) & np.isfinite(table)
        pools = Pool.of(space, seekers), Pool.of(space, donors)
        seeker, donor, distance, share = Matches.nearest(*pools, k, np.ones(len(space))).listed()
        assert len(seeker) == expected.sum(), seed
        assert expected[seeker, donor].all(), seed
        assert np.allclose(distance, distances[seeker, donor])
        assert np.allclose(share * expected.sum(axis=1)[seeker], 1)


@pytest.mark.usefixtures("_each_search")
def test_greedy_seekers_take_the_nearest_free_donor_in_turn():
    for seed in range(120):
        space, seekers, donors, k, distances, rng = problem(seed, 160)
        priority, ranks = rng.integers(0, 20, len(space)) / 20, rng.permutation(len(space))
        free, expected = donors[np.argsort(ranks[donors])], set()
        for seeker in k * sorted(seekers, key=lambda row: (priority[row], ranks[row])):
            gaps = distances[seeker, free]
            if np.isfinite(gaps).any():
                place = np.argmax(gaps <= gaps.min() + 1e-10)
                expected.add((seeker, free[place]))
                free = np.delete(free, place)
        pairs = greedy_pairs(space, seekers, Pool.of(space, donors), k, priority, ranks)
        assert set(zip(*pairs, strict=True)) == expected, seed


def test_optimal_matching_serves_the_most_seekers_at_the_least_distance():
    def merit(pairs, k, distances):
        served = np.bincount([seeker for seeker, _ in pairs], minlength=1)
        rounds = [int((served > place).sum()) for place in range(k)]
        total = sum(distances[pair] for pair in pairs)
        return (rounds, -total) if served.max() <= k and total < np.inf else ([-1], 0)

    for seed in range(400):
        space, seekers, donors, k, distances, rng = problem(seed, 9)
        choices = [[None, *seekers[np.isfinite(distances[seekers, donor])]] for donor in donors]
        rounds, total = max(
            merit([p for p in zip(owners, donors, strict=True) if p[0] is not None], k, distances)
            for owners in product(*choices)
        )
        seeker, donor = optimal_pairs(space, seekers, donors, k, rng.permutation(len(space)))
        assert len(set(donor)) == len(donor)
        found = merit(list(zip(seeker, donor, strict=True)), k, distances)
        assert found == (rounds, pytest.approx(total, abs=1e-6)), seed


def test_optimal_matching_on_a_line_agrees_with_the_assignment_in_a_plane():
    rng = np.random.default_rng(0)
    for k, caliper, split in product([1, 3], [np.inf, 0.02], [40, 110]):
        x, rows = rng.random(150).round(2), np.arange(150)
        found = []
        for coordinates in (x[:, None], np.column_stack([x, 0 * x])):
            space = Space(coordinates, 1e-10, caliper=caliper)
            seeker, donor = optimal_pairs(space, rows[:split], rows[split:], k, rows)
            found.append([len(set(seeker)), len(seeker), abs(x[seeker] - x[donor]).sum()])
        assert found[0] == pytest.approx(found[1])


@pytest.mark.parametrize("levels", [2, 4, 25])
@pytest.mark.parametrize("whiten", [True, False])
def test_distances_are_those_of_the_columns_and_indicators(levels, whiten):
    rng = np.random.default_rng(levels)
    code = rng.permutation(120) % levels
    data = pd.DataFrame(
        {"a": rng.normal(size=120) + code, "c": code, "of_c": code**2.0 * (levels > 2)}
    )
    data = data.assign(b=data.a + rng.normal(size=120), t=np.arange(120) % 2)
    reading = Reading(categorical=("c",))
    sample = prepare(open_source(data), reading, "t", None, ["a", "b", "c", "of_c"])
    space = covariate_space(sample, sample.whole("test"), whiten=whiten)
    indicators = pd.get_dummies(code, drop_first=levels == 2)
    x = np.hstack([data[["a", "b", "of_c"]], indicators]).astype(float)
    covariance = np.cov(x.T)
    inverse = np.linalg.pinv(covariance if whiten else np.diag(np.diag(covariance)), 1e-12)
    gaps, rows = x[:, None] - x, np.arange(120)
    expected = np.einsum("ijk,ijk->ij", gaps @ inverse, gaps)
    assert np.allclose(space.distances(rows[:, None], space, rows) ** 2, expected, rtol=1e-6)
