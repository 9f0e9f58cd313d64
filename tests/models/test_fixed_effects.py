from itertools import combinations

import numpy as np
import pytest

from causalgraph.data.block import total
from causalgraph.models.fixed_effects import FixedEffects, Tally


@pytest.mark.parametrize("rows", [0, 10**6], ids=["sparse", "dense"])
@pytest.mark.parametrize("seed", range(12))
def test_the_fit_and_the_rank_are_those_of_the_indicators(seed, rows):
    rng, count = np.random.default_rng(seed), 30 + 10 * seed
    sizes = dict(list({"a": 40, "b": 25, "c": 4}.items())[: 2 + seed % 2])
    codes = {name: rng.integers(size - 1, size=count) for name, size in sizes.items()}
    weight, y = rng.exponential(size=count) * (rng.random(count) < 0.9), rng.normal(size=count)
    weights = {n: np.bincount(codes[n], weight, size) for n, size in sizes.items()}
    shared = {
        (a, b): Tally.by_pair(codes[a], codes[b], weight, (sizes[a], sizes[b]), rows).table()
        for a, b in combinations(sizes, 2)
    }
    fixed = FixedEffects(weights, shared)
    sums = {n: np.bincount(codes[n], weight * y, size)[:, None] for n, size in sizes.items()}
    effects = fixed.solve(sums, np.array([weight @ y**2]))

    root = np.sqrt(weight)
    design = np.hstack([np.eye(size)[codes[n]] for n, size in sizes.items()]) * root[:, None]
    fitted = sum(effects[name][codes[name], 0] for name in sizes)
    np.testing.assert_allclose(
        fitted * root, design @ np.linalg.lstsq(design, y * root)[0], atol=1e-7
    )
    assert fixed.rank(["a", "b"]) == np.linalg.matrix_rank(design[:, :65])
    assert fixed.rank(sizes) >= np.linalg.matrix_rank(design)


@pytest.mark.parametrize("rows", [0, 10**6], ids=["sparse", "dense"])
def test_a_long_tally_of_repeated_pairs_keeps_few_rows(rows):
    a, b = np.random.default_rng(0).integers(5, size=(2, 300_000))
    part = Tally.by_pair(a, b, np.ones(len(a)), (5, 5), rows)
    whole = total([part] * 16)
    assert len(whole.waiting) < 8
    assert np.size(whole.done) == 25
    np.testing.assert_array_equal(whole.table() @ np.ones(5), 16 * np.bincount(a))
