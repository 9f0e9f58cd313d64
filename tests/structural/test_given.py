"""Models from the user's own mechanisms."""

import math

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import expit, ndtr

import causalgraph as cg
from causalgraph.structural import Additive, Bernoulli, Categorical


def noise_only(noise):
    return noise


def pair(y, x=noise_only):
    return cg.StructuralModel("x -> y", {"x": x, "y": y})


@pytest.fixture
def study():
    return cg.StructuralModel(
        cg.Graph("x -> {t m y}; t -> m -> y; t -> y"),
        {
            "x": noise_only,
            "t": Bernoulli(lambda x: expit(x)),
            "m": Additive(lambda t, x: t + x, sd=lambda t: 1 + t),
            "y": lambda t, m, x, noise: t + 2 * m + x + np.exp(noise / 2 + t / 4),
        },
    )


@pytest.mark.parametrize(
    "mechanism",
    [
        lambda x, noise: 2 * x + noise,
        lambda noise, x, slope=2: slope * x + noise,
        lambda parents, noise: 2 * parents["x"] + noise,
        lambda df, e: 2 * df.x + e,
        lambda noise, **parents: 2 * parents["x"] + noise,
        lambda x, rng: 2 * x + rng.normal(),
        lambda x, rng: rng.normal(2 * x),
        lambda parents, rng, n: 2 * parents["x"] + rng.normal(size=n),
        Additive(lambda x: 2 * x),
    ],
)
def test_every_way_to_write_a_mechanism(mechanism):
    model = pair(mechanism)
    rows = model.sample(4000)
    assert stats.kstest(rows.y - 2 * rows.x, "norm").pvalue > 0.001
    assert abs(np.corrcoef(rows.x, rows.y - 2 * rows.x)[0, 1]) < 0.06
    np.testing.assert_allclose(model.sample(9, {"x": 3}).y - model.sample(9, {"x": 1}).y, 4)


def test_roots_from_distributions_chances_and_numbers():
    mechanisms = {"a": stats.expon(scale=2), "b": {"u": 0.2, "v": 0.8}, "c": 7}
    rows = cg.StructuralModel("a; b; c", mechanisms).sample(20_000)
    assert rows.a.mean() == pytest.approx(2, abs=0.05)
    assert (rows.b == "u").mean() == pytest.approx(0.2, abs=0.01)
    assert (rows.c == 7).all()


def test_seeds_repeat_and_do_changes_only_what_it_causes(study):
    rows = study.sample(50)
    pd.testing.assert_frame_equal(rows, study.sample(50))
    assert not rows.equals(study.sample(50, seed=1))
    treated = study.sample(50, do={"t": 1})
    assert (treated.t == 1).all() and treated.x.equals(rows.x)
    pd.testing.assert_frame_equal(treated[rows.t == 1], rows[rows.t == 1])


@pytest.mark.parametrize("do", [{"t": 1}, {"t": 0, "m": 0.5}, {"x": 1.0, "t": 0}])
def test_counterfactuals_equal_the_same_noise_under_do(study, do):
    found = study.counterfactual(study.sample(500), do)
    pd.testing.assert_frame_equal(found, study.sample(500, do), atol=1e-9)


def test_the_rows_keep_their_index_and_other_columns(study):
    rows = study.sample(20).set_axis([3] * 20).assign(name="n")
    before = rows.copy()
    pd.testing.assert_frame_equal(study.counterfactual(rows, {"t": rows.t}), before)
    pd.testing.assert_frame_equal(study.counterfactual(rows, {}), before)
    assert not study.counterfactual(rows, {"t": 1 - rows.t}).y.eq(before.y).any()
    pd.testing.assert_frame_equal(rows, before)


def test_one_row_and_files(tmp_path):
    model = pair(lambda x, noise: 2 * x - noise)
    pd.DataFrame({"x": [1], "y": [1000]}).to_csv(tmp_path / "rows.csv", index=False)
    row = {"x": 1, "y": 1000}
    for rows in (row, [row], pd.Series(row), {"x": [1], "y": [1000]}, tmp_path / "rows.csv"):
        assert model.counterfactual(rows, {"x": 1.25}).y.item() == pytest.approx(1000.5, abs=1e-9)


@pytest.mark.parametrize(
    "mechanism, seen, other",
    [
        (Bernoulli(lambda x: ndtr(x)), 0, 1),
        (lambda x, noise: x + noise > 0, False, True),
        (lambda x, noise: np.where(noise < x, "yes", "no"), "no", "yes"),
    ],
)
def test_two_levels_give_the_probability_of_sufficiency(mechanism, seen, other):
    rows = pd.DataFrame({"x": [0] * 10_000, "y": seen})
    model = pair(mechanism)
    assert (model.counterfactual(rows, {"x": 1}).y == other).mean() == pytest.approx(
        (ndtr(1) - 0.5) / 0.5, abs=0.02
    )
    assert (model.counterfactual(rows, {"x": -1}).y == seen).all()


def test_noise_is_found_on_slopes_and_drawn_on_flat_stretches():
    model = pair(lambda x, noise: np.maximum(x - np.sinh(noise), 0))
    rows, truth = (model.sample(20_000, {"x": x}) for x in (0, 1))
    found, is_flat = model.counterfactual(rows, {"x": 1}).y, rows.y == 0
    np.testing.assert_allclose(found[~is_flat], truth.y[~is_flat], atol=1e-12)
    assert stats.ks_2samp(found[is_flat], truth.y[is_flat]).statistic < 0.025


def test_several_levels_follow_the_joint_law_of_both_worlds():
    model = pair(Categorical({"a": 1, "b": lambda x: np.exp(x), "c": lambda x: 2 - x}))
    rows, other = model.sample(40_000, {"x": 0}), model.sample(40_000, {"x": 1})
    found = model.counterfactual(rows, {"x": 1})
    tables = [pd.crosstab(rows.y, each.y, normalize=True) for each in (found, other)]
    np.testing.assert_allclose(*tables, atol=0.01)


def test_row_order_changes_no_draw(study):
    rows = study.sample(200)
    shuffled = study.counterfactual(rows.sample(frac=1, random_state=0), {"x": 1})
    pd.testing.assert_frame_equal(shuffled.sort_index(), study.counterfactual(rows, {"x": 1}))


def test_latent_nodes_are_hidden_and_needed():
    graph = cg.Graph("h -> {x y}; x -> y", latent="h")
    model = cg.StructuralModel(
        graph, {"h": noise_only, "x": Additive(lambda h: h), "y": Additive(lambda h, x: h + x)}
    )
    assert list(model.sample(5)) == ["x", "y"]
    with pytest.raises(cg.NotIdentifiable, match="latent h"):
        model.counterfactual(model.sample(5), {"x": 0})
    found = model.counterfactual(model.sample(5, latent=True), {"x": 0})
    np.testing.assert_allclose(found.y, model.sample(5, {"x": 0}).y)


def test_a_function_cannot_change_its_parent():
    def y(x, noise):
        x += noise
        return x

    assert (pair(y).sample(5, {"x": 1.0}).x == 1).all()


def test_it_says_what_counterfactuals_assume(study):
    assert "For m, the noise is added" in repr(study)
    assert len(study.assumptions) == 4


ROW = {"x": 1.0, "y": 3.0}


@pytest.mark.parametrize(
    "attempt, error, words",
    [
        (lambda: pair(lambda xx, noise: xx), cg.MethodError, "Did you mean 'x'"),
        (lambda: cg.StructuralModel("e; y", {"e": 1, "y": lambda e: e}), cg.MethodError, "edge"),
        (lambda: pair("2 * x"), cg.MethodError, "never evaluated"),
        (lambda: pair(np.exp), cg.MethodError, "named"),
        (lambda: pair(Additive(lambda x, noise: x)), cg.MethodError, "parents alone"),
        (lambda: cg.StructuralModel("x -> y", {"x": 1}), cg.MethodError, "no mechanism for y"),
        (lambda: cg.StructuralModel("x", {"x": 1, "z": 1}), cg.GraphError, "no node 'z'"),
        (lambda: cg.StructuralModel("x <-> y", {}), cg.GraphError, "latent node"),
        (lambda: pair(lambda x: math.exp(x)).sample(5), cg.MethodError, "whole columns"),
        (lambda: pair(lambda x: x[:2]).sample(5), cg.MethodError, "shape"),
        (lambda: pair(lambda x: np.log(x)).sample(50), cg.MethodError, "missing or infinite"),
        (lambda: pair(lambda x: None).sample(5), cg.MethodError, "missing or infinite"),
        (lambda: pair(lambda: np.random.default_rng().random()).sample(5), cg.MethodError, "seed"),
        (lambda: pair(Bernoulli(lambda x: x)).sample(50), cg.MethodError, "within 0 to 1"),
        (lambda: pair(1).sample(0), cg.MethodError, "whole number"),
        (lambda: pair(1).sample(5, {"z": 1}), cg.GraphError, "no node 'z'"),
        (lambda: pair(1).sample(5, {"x": [1, 2]}), cg.MethodError, "each of the 5"),
        (lambda: pair(1).sample(5, {"x": np.nan}), cg.DataError, "missing"),
        (lambda: pair(1, {"on": 1, "off": 1}).sample(5, {"x": "On"}), cg.DataError, "mean 'on'"),
        (lambda: pair(1, Additive()).sample(5, {"x": "a"}), cg.DataError, "is a number"),
        (lambda: pair(1).counterfactual({"x": 1}, {"x": 0}), cg.DataError, "no column 'y'"),
        (lambda: pair(1).counterfactual(ROW | {"y": None}, {"x": 0}), cg.DataError, "missing"),
        (lambda: pair(lambda x: x).counterfactual(ROW, {"x": 0}), cg.DataError, "could not have"),
        (lambda: pair(lambda x, e: x + e**2).counterfactual(ROW, {"x": 0}), cg.MethodError, "mono"),
        (lambda: pair(lambda x, rng: x).counterfactual(ROW, {"x": 0}), cg.MethodError, "recovered"),
    ],
)
def test_refusals(attempt, error, words):
    with pytest.raises(error, match=words):
        attempt()
