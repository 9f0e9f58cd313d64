"""Every search is held to brute force over all pairs."""

from itertools import product

import numpy as np
import pandas as pd
import pytest

from causalgraph.data.block import Block
from causalgraph.data.prepare import Reading, prepare
from causalgraph.data.source import open_source
from causalgraph.estimators.matching import neighbours
from causalgraph.estimators.matching.fit import Matches
from causalgraph.estimators.matching.neighbours import Pool, Space, covariate_space
from causalgraph.estimators.matching.pairing import full_links, greedy_pairs, optimal_pairs


def problem(seed, most):
    """A random space with random rules, its arms, and all distances worked out plainly."""
    rng = np.random.default_rng(seed)
    n, axes = rng.integers(4, most), rng.choice([1, 1, 2, 5])
    x = rng.integers(0, 6, (n, axes)) * 0.1 if rng.random() < 0.5 else rng.normal(size=(n, axes))
    x[0] *= rng.choice([1, 1000])
    squares = ((x[:, None] - x) ** 2).sum(axis=2)
    level = penalty = None
    if rng.random() < 0.25:
        level, penalty = rng.integers(0, 4, n), rng.random(4)
        squares += (penalty[level][:, None] + penalty[level]) * (level[:, None] != level)
    distances = np.sqrt(squares)
    columns = {"g": rng.integers(0, 3, n), "a": rng.integers(0, 9, n) * 0.1, "b": rng.random(n)}
    exact = ["g"] * (rng.random() < 0.4)
    widths = {name: rng.choice([0, 0.1, 0.3]) for name in "ab" if rng.random() < 0.25}
    caliper = rng.choice([np.inf, np.inf, 0, 0.1, 0.3, 1.5])
    for name, width in (widths | dict.fromkeys(exact, 0)).items():
        distances[abs(columns[name][:, None] - columns[name]) > width + 1e-12] = np.inf
    distances[distances > caliper + 1e-10] = np.inf
    block = Block.of(columns, n)
    space = Space(x, 1e-10, level, penalty).restricted(block, exact, widths, caliper)
    focal, donors = np.split(rng.permutation(n), [rng.integers(1, n)])
    return space, focal, donors, int(rng.choice([1, 1, 2, 3])), distances, rng


@pytest.fixture(params=["scan", "tree"])
def _each_search(request, monkeypatch):
    monkeypatch.setattr(neighbours, "_TREE_COST", 1e9 if request.param == "scan" else 1)
    monkeypatch.setattr(neighbours, "_TREE_GROWTH", 1)


@pytest.mark.usefixtures("_each_search")
def test_with_replacement_the_nearest_and_all_their_ties_are_found():
    for seed in range(200):
        space, focal, donors, k, distances, _ = problem(seed, 250)
        table = distances[np.ix_(focal, donors)]
        kth = np.sort(table)[:, min(k, len(donors)) - 1, None]
        expected = np.zeros(distances.shape, bool)
        expected[np.ix_(focal, donors)] = (table <= kth + 1e-10) & np.isfinite(table)
        pools = Pool.of(space, focal), Pool.of(space, donors)
        row, donor, distance, share = Matches.nearest(*pools, k, np.ones(len(space))).listed()
        assert len(row) == expected.sum(), seed
        assert expected[row, donor].all(), seed
        assert np.allclose(distance, distances[row, donor])
        assert np.allclose(share * expected.sum(axis=1)[row], 1)


@pytest.mark.usefixtures("_each_search")
def test_greedy_rows_take_the_nearest_free_donor_in_turn():
    for seed in range(120):
        space, focal, donors, k, distances, rng = problem(seed, 160)
        priority, ranks = rng.integers(0, 20, len(space)) / 20, rng.permutation(len(space))
        free, expected = donors[np.argsort(ranks[donors])], set()
        for row in k * sorted(focal, key=lambda row: (priority[row], ranks[row])):
            gaps = distances[row, free]
            if np.isfinite(gaps).any():
                place = np.argmax(gaps <= gaps.min() + 1e-10)
                expected.add((row, free[place]))
                free = np.delete(free, place)
        pairs = greedy_pairs(space, focal, Pool.of(space, donors), k, priority, ranks.copy)
        assert set(zip(*pairs, strict=True)) == expected, seed


def test_optimal_matching_serves_the_most_rows_at_the_least_distance():
    def merit(pairs, k, distances):
        served = np.bincount([row for row, _ in pairs], minlength=1)
        rounds = [int((served > place).sum()) for place in range(k)]
        total = sum(distances[pair] for pair in pairs)
        return (rounds, -total) if served.max() <= k and total < np.inf else ([-1], 0)

    for seed in range(400):
        space, focal, donors, k, distances, rng = problem(seed, 9)
        choices = [[None, *focal[np.isfinite(distances[focal, donor])]] for donor in donors]
        rounds, total = max(
            merit([p for p in zip(owners, donors, strict=True) if p[0] is not None], k, distances)
            for owners in product(*choices)
        )
        row, donor = optimal_pairs(space, focal, donors, k, rng.permutation(len(space)))
        assert len(set(donor)) == len(donor)
        found = merit(list(zip(row, donor, strict=True)), k, distances)
        assert found == (rounds, pytest.approx(total, abs=1e-6)), seed


def test_optimal_matching_on_a_line_agrees_with_the_assignment_in_a_plane():
    rng = np.random.default_rng(0)
    for k, caliper, split in product([1, 3], [np.inf, 0.02], [40, 110]):
        x, rows = rng.random(150).round(2), np.arange(150)
        found = []
        for coordinates in (x[:, None], np.column_stack([x, 0 * x])):
            space = Space(coordinates, 1e-10, caliper=caliper)
            row, donor = optimal_pairs(space, rows[:split], rows[split:], k, rows)
            found.append([len(set(row)), len(row), abs(x[row] - x[donor]).sum()])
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


@pytest.mark.usefixtures("_each_search")
@pytest.mark.parametrize("whiten", [True, False])
@pytest.mark.parametrize(("k", "exact"), [(1, []), (3, ["g"]), (40, [])])
def test_a_search_that_begins_within_discrete_levels_misses_nothing(monkeypatch, whiten, k, exact):
    monkeypatch.setattr(neighbours, "_LEVEL_ROWS", 20)
    rng, rows = np.random.default_rng(k), np.arange(400)
    data = pd.DataFrame(rng.normal(size=(400, 7)), columns=[*"abcdhij"]).assign(t=rows % 2)
    data = data.assign(e=7.0 * (data.a > 0), f=rng.choice([*"xyz"], 400), g=rng.random(400) < 0.3)
    sample = prepare(open_source(data), Reading(), "t", None, [*"abcdefghij"])
    block = sample.whole("test")
    space = covariate_space(sample, block, whiten=whiten).restricted(block, exact, {}, np.inf)
    table = space.distances(rows[:100, None], space, rows[100:])
    is_match = table <= np.sort(table)[:, k - 1, None] + 1e-10
    crosses = space.level[:100, None] != space.level[100:]
    assert is_match[crosses].any() and is_match[~crosses].any()
    pools = Pool.of(space, rows[:100]), Pool.of(space, rows[100:])
    row, donor, *_ = Matches.nearest(*pools, k, np.ones(400)).listed()
    assert len(row) == is_match.sum() and is_match[row, donor - 100].all()


def test_a_scan_tells_apart_what_single_precision_cannot():
    rng, rows = np.random.default_rng(0), np.arange(200)
    space = Space(50 + 1e-5 * rng.normal(size=(200, 5)), 1e-13)
    pools = Pool.of(space, rows[:50]), Pool.of(space, rows[50:])
    row, donor, *_ = Matches.nearest(*pools, 1, np.ones(200)).listed()
    assert (donor == 50 + space.distances(row[:, None], space, rows[50:]).argmin(axis=1)).all()


def full_pairs(space, control, treated, rng):
    pools = Pool.of(space, control), Pool.of(space, treated)
    links = full_links(space, *pools, rng.permutation(len(space)))
    return Matches(*pools, links, np.ones(len(space))).listed()[:2]


def test_full_matching_is_the_cover_of_least_distance():
    untied = 0
    for seed in range(600):
        space, control, treated, _, distances, rng = problem(seed, 8)
        edges = np.array([e for e in product(control, treated) if distances[e] < np.inf], int)
        edges = edges.reshape(-1, 2)
        found = full_pairs(space, control, treated, rng)
        assert set(np.ravel(found)) == set(edges.ravel()), seed
        assert np.isfinite(distances[found]).all()
        if np.allclose(space.coordinates, space.coordinates.round(1)):
            continue  # on a grid, rows that tie share their matches, which lists more pairs
        chosen = np.array(list(product([0, 1], repeat=len(edges))))
        touches = (edges[:, :, None] == np.unique(edges)).any(axis=1)
        totals = chosen[(chosen @ touches).all(axis=1)] @ distances[tuple(edges.T)]
        assert distances[found].sum() == pytest.approx(totals.min(), rel=1e-6), seed
        degree = np.bincount(np.ravel(found), minlength=len(space))
        assert (np.minimum(degree[found[0]], degree[found[1]]) == 1).all()
        untied += len(edges) > 3
    assert untied > 40


@pytest.mark.parametrize("treated", [60, 700])
@pytest.mark.parametrize("groups", [1, 3])
def test_full_matching_in_segments_of_a_line_agrees_with_the_plane(treated, groups):
    rng, rows, found = np.random.default_rng(0), np.arange(1500), []
    x = rng.normal(size=1500) + (rows < treated)
    for coordinates in (x[:, None], np.column_stack([x, 0 * x])):
        space = Space(coordinates, 1e-13, group=rows % groups, caliper=0.3)
        found.append(set(zip(*full_pairs(space, rows[treated:], rows[:treated], rng), strict=True)))
    assert found[0] == found[1]
