"""Models fitted to data from a known one."""

import pickle

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from scipy.stats import ks_2samp

import causalgraph as cg
from tests.simulations.structural import TRUE

DATA = TRUE.sample(6000)


@pytest.fixture(scope="module")
def model():
    return cg.StructuralModel.fit(TRUE.graph, DATA)


@pytest.mark.parametrize("do", [None, {"t": 1}, {"g": "south"}, {"m": 1.0}])
def test_samples_follow_the_true_model(model, do):
    found, true = model.sample(50_000, do), TRUE.sample(50_000, do)
    assert found.dtypes.equals(true.dtypes)
    np.testing.assert_allclose(
        found.y.quantile([0.1, 0.5, 0.9]), true.y.quantile([0.1, 0.5, 0.9]), atol=0.2
    )
    for node in "gtc":
        shares = [each[node].value_counts(normalize=True).sort_index() for each in (found, true)]
        np.testing.assert_allclose(*shares, atol=0.025)


def test_counterfactuals_are_near_the_true_ones(model):
    found, true = model.counterfactual(DATA, {"t": 1}), TRUE.sample(len(DATA), {"t": 1})
    assert (found.y - true.y).pow(2).mean() ** 0.5 < 0.1 * (true.y - DATA.y).std()
    pd.testing.assert_frame_equal(found[DATA.t == 1], DATA[DATA.t == 1])


def test_row_order_and_units_change_nothing(model):
    other = DATA.sample(frac=1, random_state=0).assign(x=lambda d: 1e3 * d.x + 1.7e9)
    found = cg.StructuralModel.fit(TRUE.graph, other).sample(200, {"t": 1})
    pd.testing.assert_frame_equal(
        found.drop(columns="x"), model.sample(200, {"t": 1}).drop(columns="x"), atol=1e-5
    )


def test_kinds_of_column():
    data = DATA.head(500).assign(
        t=lambda d: d.t == 1, g=lambda d: d.g.astype("category"), c=lambda d: d.x.round(), m=4.0
    )
    model = cg.StructuralModel.fit("t -> {g c m}; m -> y", data, categorical=["c"])
    rows = model.sample(300)
    assert rows.t.dtype == bool and set(rows.c) <= set(data.c) and (rows.m == 4).all()
    assert model.counterfactual(data, {"t": True}).g.dtype == data.g.dtype


def test_missing_values_go_only_when_asked():
    data = DATA.head(200).assign(y=lambda d: d.y.mask(d.index < 5))
    with pytest.raises(cg.DataError, match=r"y \(5\)"):
        cg.StructuralModel.fit("x -> y", data)
    fits = [cg.StructuralModel.fit("x -> y", each, missing="drop") for each in (data, data[5:])]
    pd.testing.assert_frame_equal(*(each.sample(9) for each in fits))


@pytest.mark.parametrize(
    "text",
    ["x -> y; x <-> y", "h -> {x y}; h [latent]", "h -> k -> y; h -> x; h [latent]; k [latent]"],
)
def test_hidden_common_causes_are_refused(text):
    with pytest.raises(cg.NotIdentifiable, match="x and y share"):
        cg.StructuralModel.fit(text, DATA)


def test_other_hidden_nodes_are_part_of_the_noise():
    graph = cg.Graph("x -> h -> y; k -> y; m", latent=["h", "k"])
    assert cg.StructuralModel.fit(graph, DATA).graph == cg.Graph("x -> y; m")


def test_what_the_data_cannot_say_is_refused(model):
    with pytest.raises(cg.OverlapError, match="far outside"):
        model.sample(5, {"x": 100})
    with pytest.warns(cg.OverlapWarning, match="extrapolation"):
        model.sample(5, {"x": 6})
    for decided in (DATA.x > 0, 2 * DATA.x):
        fitted = cg.StructuralModel.fit("x -> {t y}; t -> y", DATA.assign(t=decided))
        with pytest.raises(cg.OverlapError, match="from that of its causes"):
            fitted.sample(5, {"t": 1})


def test_given_and_fitted_models_pickle(model):
    for each in (TRUE, model):
        again = pickle.loads(pickle.dumps(each))
        pd.testing.assert_frame_equal(again.sample(50, {"t": 1}), each.sample(50, {"t": 1}))


BOUNDED = {
    "count": lambda score, rng: rng.poisson(np.exp(score - 0.5)),
    "cost": lambda score, rng: rng.lognormal(score / 2, 0.8) * (rng.logistic(score) > 0),
    "share": lambda score, rng: rng.beta(3 * expit(score), 3 * expit(-score)),
    "rating": lambda score, rng: rng.normal(3 + score).round().clip(1, 5),
    "loss": lambda score, rng: -rng.gamma(1, np.exp(score / 2)),
}


@pytest.mark.parametrize("kind", BOUNDED)
def test_bounded_numbers_keep_their_support_and_their_distribution(kind):
    rng = np.random.default_rng(0)
    x = rng.uniform(-2, 2, 8000)
    t = (rng.logistic(x / 2) > 0).astype(int)
    data = pd.DataFrame({"x": x, "t": t, "y": BOUNDED[kind](0.6 * x + 0.7 * t, rng)})
    true = BOUNDED[kind](0.6 * rng.uniform(-2, 2, 50_000) + 0.7, rng)
    model = cg.StructuralModel.fit("x -> {t y}; t -> y", data)
    drawn, changed = model.sample(50_000, {"t": 1}).y, model.counterfactual(data, {"t": 1}).y
    low, high = {"share": (0, 1), "rating": (1, 5), "loss": (-np.inf, 0)}.get(kind, (0, np.inf))
    for found in (drawn, changed):
        assert found.between(low, high).all()
        assert (found % 1 == 0).all() == (kind in ("count", "rating"))
        assert found.mean() == pytest.approx(true.mean(), abs=0.05 * true.std())
        assert ks_2samp(found, true).statistic < 0.04
    assert np.corrcoef(changed[t == 0], data.y[t == 0])[0, 1] > 0.8
    shuffled = cg.StructuralModel.fit(model.graph, data.sample(frac=1, random_state=0))
    pd.testing.assert_frame_equal(shuffled.sample(200), model.sample(200), atol=1e-5)
