"""Effects by row and their evaluation, against simulated truth."""

import json
import pickle

import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from scipy.special import expit
from sklearn.linear_model import LinearRegression

import causalgraph as cg
from causalgraph.targeting.learner import folds, scored_rows
from tests.simulations.targeting import ESTIMAND, study


def fitted(data, method=None, on=None, **keywords):
    return cg.heterogeneity(cg.estimate(ESTIMAND, data, method, **keywords), on)


def error(found, rows):
    return np.sqrt(np.mean((found.predict(rows).value - rows.effect) ** 2))


@pytest.fixture(scope="module")
def data():
    return study("line", 4000)


@pytest.fixture(scope="module")
def found(data):
    return fitted(data)


def test_a_line_is_found(data, found):
    rows = data[:1000].set_axis(range(5000, 6000))
    predicted = found.predict(rows)
    assert predicted.index.equals(rows.index) and error(found, rows) < 0.15
    assert rows.effect.between(predicted.low, predicted.high).mean() > 0.9
    assert found.p_value < 1e-6 and "varies" in found.sentence()
    terms = found.coefficients
    assert list(terms.index) == ["Intercept", "a", "b", "c", "region[south]", "region[west]"]
    assert (abs(terms.value - [1, 0.5, 0, 0, 0, 0]) < 3 * terms.se).all()
    fifths = data.effect.groupby(pd.qcut(data.effect, 5, labels=False)).mean().to_numpy()
    assert (abs(found.groups.value - fifths) < 3 * found.groups.se).all()
    # For a normal effect, the area is its standard deviation over 2 sqrt(pi).
    assert abs(found.qini.value - 0.5 / (2 * np.pi**0.5)) < 3 * found.qini.se


def test_a_product_of_columns_that_do_nothing_alone_is_found():
    rows = study("wave", 3000)
    assert error(fitted(rows), rows[:300]) < 0.35


@pytest.mark.filterwarnings("ignore::causalgraph.OverlapWarning")
def test_an_even_effect_is_seldom_said_to_vary():
    results = [fitted(study("even", 400, seed)) for seed in range(40)]
    p_values = np.array([each.p_value for each in results])
    assert (p_values < 0.05).sum() <= 5 and 0.35 < p_values.mean() < 0.65
    assert sum(each.qini.ci[0] < 0 < each.qini.ci[1] for each in results) >= 35
    even = results[p_values.argmax()]
    assert "no evidence" in even.sentence()
    assert even.policy(0.2).rules == ("Give everyone t = 1.",)


def test_rounding_is_not_taken_for_variation(data):
    found = fitted(data.assign(y=data.a + 2 * data.t)[:500])
    assert found.p_value == 1
    assert np.allclose(found.predict(data[:5]).value, 2)


def test_the_order_of_rows_and_the_units_change_nothing(data, found):
    other = fitted(data.assign(b=1e6 * data.b + 1e9, y=data.y / 100).sample(frac=1, random_state=1))
    assert np.allclose(100 * other.groups, found.groups)
    rows = data[:50]
    moved = other.predict(rows.assign(b=1e6 * rows.b + 1e9))[["value", "se"]]
    assert np.allclose(100 * moved, found.predict(rows)[["value", "se"]], atol=1e-5)


@pytest.mark.parametrize(
    ("method", "target"),
    [
        (None, "att"),
        (cg.DoublyRobust(outcome=cg.Spline()), "atc"),
        (cg.DoublyRobust(outcome=LinearRegression()), "ato"),
        (cg.Weighting(trim=0.2), "ate"),
        ("matching", "att"),
        ("regression", "ate"),
        ("stratification", "ate"),
        ("entropy_balancing", "att"),
        ("partially_linear", None),
    ],
)
@pytest.mark.filterwarnings("ignore::causalgraph.CausalGraphWarning")
def test_every_adjusting_method_serves_and_keeps_its_target(data, method, target):
    effect = cg.estimate(ESTIMAND, data, method, target=target)
    found = cg.heterogeneity(effect)
    assert error(found, data[:500]) < 0.2
    assert abs(found.groups.value.mean() - effect.value) < 0.1


def test_weights_say_whom_the_averages_are_about(data):
    weighted = data.assign(w=np.where(data.a > 0, 5, 1))
    groups = fitted(weighted, weights="w").groups
    assert abs(groups.value.mean() - np.average(data.effect, weights=weighted.w)) < 0.12


def test_clusters_stay_whole_and_widen_the_intervals():
    rows = study("even", 1200, clusters=40)
    effect = cg.estimate(ESTIMAND, rows, cluster="site")
    block = scored_rows(effect.fit, ["a"], 0)[0].whole("")
    assert (pd.Series(folds(block)).groupby(block.cluster).nunique() == 1).all()
    clustered, plain = cg.heterogeneity(effect), fitted(rows, cg.DoublyRobust(cg.Logit()))
    assert clustered.coefficients.se["a"] > 1.5 * plain.coefficients.se["a"]


def test_a_confounder_left_out_of_on_is_averaged_over_everyone():
    rng = np.random.default_rng(0)
    rows = study("even", 8000).assign(a=rng.integers(0, 2, 8000))
    rows["t"] = 1 * (rng.random(8000) < np.where(rows.a, 0.5, 0.1))
    rows["y"] = rows.t * (4 * rows.a + rows.c) + rng.normal(size=8000)
    predicted = fitted(rows, on="c").predict(pd.DataFrame({"c": [-1, 1]}))
    assert np.allclose(predicted.value, [1, 3], atol=0.25)


def test_a_column_outside_the_adjustment_set_joins_the_nuisance_models():
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(rng.normal(size=(6000, 2)), columns=["x", "z"])
    rows["t"] = 1 * (rng.random(6000) < expit(rows.x + 1.2 * rows.z))
    rows["y"] = rows.x + rows.t * (1 + rows.z) + rng.normal(size=6000)
    effect = cg.estimate(cg.identify(cg.Graph("x -> {t y}; t -> y"), "t", "y"), rows)
    found = cg.heterogeneity(effect, "z")
    assert np.allclose(found.coefficients.value, [1, 1], atol=0.15)
    assert "The graph lacks z" in found.notes[0]


def test_a_lower_outcome_can_be_the_better_one(data, found):
    lower = cg.heterogeneity(cg.estimate(ESTIMAND, data.assign(y=-data.y)), better="lower")
    assert lower.groups.value.iloc[-1] < -1.4 and lower.qini.ci[0] > 0
    assert lower.policy(1).value == pytest.approx(found.policy(1).value, abs=0.05)


@pytest.mark.parametrize(
    ("on", "why"),
    [
        ("m", "mediator"),
        ("side", "an effect of t"),
        ("both", "collider"),
        ("y", "the outcome itself"),
        ([], "must name"),
        (3, "must name"),
    ],
)
def test_the_graph_guards_on(data, on, why):
    graph = cg.Graph("a -> {t y}; t -> m -> y; t -> side; t <-> both; both <-> y")
    effect = cg.estimate(cg.identify(graph, "t", "y"), data.assign(m=0, side=0, both=0))
    with pytest.raises(cg.MethodError, match=why):
        cg.heterogeneity(effect, on)


@pytest.mark.filterwarnings("ignore::causalgraph.CausalGraphWarning")
def test_effects_without_a_meaning_by_row_are_refused(data):
    instrument = cg.identify(cg.Graph("a -> t -> y; t <-> y"), "t", "y")
    timed = data.assign(y=1 * (data.y > 1), time=np.arange(len(data)) % 7 + 1)
    for effect, why in [
        (cg.estimate(instrument, data), "backdoor"),
        (cg.estimate(ESTIMAND, data.assign(t=data.t + data.w * data.y)), "dose"),
        (cg.estimate(ESTIMAND, timed, duration="time", horizon=5), "time to an event"),
        (cg.pool([cg.estimate(ESTIMAND, data)] * 2), "pools several"),
        (data, "not a DataFrame"),
    ]:
        with pytest.raises(cg.MethodError, match=why):
            cg.heterogeneity(effect)
    with pytest.raises(cg.DataError, match="20 rows in each arm"):
        fitted(data[:30])


def test_rows_that_the_study_does_not_cover_are_flagged(found):
    rows = pd.DataFrame({"a": [0, 9, 0, np.nan], "region": ["west", "west", "east", "west"]})
    with pytest.warns(cg.OverlapWarning) as caught:
        predicted = found.predict(rows.assign(b=0, c=0))
    assert list(predicted.supported) == [True, False, False, False]
    assert list(predicted.value.isna()) == [False, False, True, True]
    assert len(caught) == 2 and found.predict(rows.assign(b=0, c=0)[:0]).empty


def test_rows_without_counterparts_are_flagged(data):
    rows = data.assign(t=data.t * (data.c < 1), b=data.a + data.b / 10)
    new = pd.DataFrame({"a": [1, 1, 1], "b": [1, -1, 1], "c": [0, 0, 2], "region": "west"})
    with pytest.warns(cg.OverlapWarning, match="2 of the rows have almost no counterpart"):
        assert list(fitted(rows, target="att").predict(new).supported) == [True, False, False]


def test_new_rows_are_read_as_the_study_was(data, tmp_path):
    rows = data.assign(c=pd.qcut(data.c, 3, labels=False), b=data.b.mask(data.index < 5, -99))
    keywords = {"missing_codes": {"b": [-99]}, "missing": "drop", "fill": {"region": "north"}}
    found = fitted(rows, categorical=["c"], **keywords)
    clean = pd.DataFrame({"a": [0.5, 1], "b": [1, 0], "c": [2, 0], "region": ["west", "north"]})
    (path := tmp_path / "new.csv").write_text("region;c;b;a\n WEST ;2.0;1;0,5\n;0.0;0;1\n")
    assert np.allclose(found.predict(path).value, found.predict(clean).value)
    with pytest.warns(cg.OverlapWarning, match="blank"):
        assert found.predict(clean.assign(b=-99)).value.isna().all()
    with pytest.raises(cg.DataError, match="should hold numbers"):
        found.predict(clean.assign(a=["high", "low"]))
    with pytest.raises(cg.DataError, match="no column 'a'"):
        found.predict(clean.drop(columns="a"))


def test_a_pickle_predicts_and_holds_no_rows(data, found):
    stored = pickle.dumps(found)
    loaded = pickle.loads(stored)
    assert len(stored) < 50_000 and data.y[7].tobytes() not in stored
    assert loaded.predict(data[:9]).equals(found.predict(data[:9])) and str(loaded) == str(found)
    with pytest.raises(cg.MethodError, match="before pickling"):
        loaded.policy()


def test_it_plots_and_converts(found):
    for kind in (None, "qini", "a", "region"):
        assert found.plot(kind).lines
    pyplot.close("all")
    along = found.profiles["a"]
    assert np.allclose(along.value, 1 + 0.5 * along.index, atol=0.2)
    assert len(json.loads(json.dumps(found.to_dict(), allow_nan=False))["groups"]) == 5
