"""Models fitted to data from a known one."""

import numpy as np
import pandas as pd
import pytest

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
