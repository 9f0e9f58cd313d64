"""Effects and curves of a dose, against designs with known answers."""

import json
import re

import numpy as np
import pandas as pd
import pytest

import causalgraph as cg
from tests.simulations.doses import DESIGNS, ESTIMAND, LINES, PRICES
from tests.simulations.studies import estimand_for

pytestmark = pytest.mark.filterwarnings("ignore::causalgraph.OverlapWarning")

DATA = DESIGNS["straight"].draw(1500, 0)  # y = 2 t + x + z + g + noise
PAIR = {"treated": 1, "control": -0.5}


def numbers(data, **options):
    """The slope, a contrast and a curve, each with its standard error."""
    effects = [cg.estimate(ESTIMAND, data, **pair, **options) for pair in ({}, PAIR)]
    curve = cg.dose_response(ESTIMAND, data, [0, 1], **options).table
    return np.vstack([[(e.value, e.se) for e in effects], curve[["value", "se"]]])


def assert_right(found):
    assert (abs(found[:, 0] - [2, 3, 0.5, 2.5]) < 3.3 * found[:, 1]).all()
    assert (found[:, 1] < 0.3).all()


@pytest.mark.filterwarnings("ignore::causalgraph.CausalGraphWarning")
@pytest.mark.parametrize("name", DESIGNS)
def test_estimates_are_near_the_truth(name):
    design = DESIGNS[name]
    value, low, high = design.estimates(design.draw(6000, 1)).T
    assert (abs(value - design.truth(200_000)) < 0.9 * (high - low)).all()


def test_the_slope_is_everyones_when_spreads_differ():
    # The slope is 1 where g is 0 and 2 where it is 1; least squares leans to the wider doses.
    data = DESIGNS["bent, unequal spread"].draw(20_000, 0)
    assert cg.estimate(ESTIMAND, data, **LINES).value == pytest.approx(1.5, abs=0.06)
    assert cg.estimate(ESTIMAND, data, cg.Regression(cg.Linear())).value > 1.75


def test_intervals_cover():
    design, truth = DESIGNS["straight"], np.array([2, 4, -1.5, 0.5, 2.5])
    _, low, high = np.array([design.estimates(design.draw(300, seed)) for seed in range(25)]).T
    assert 0.9 <= ((truth >= low.T) & (truth <= high.T)).mean() <= 0.99


def test_linear_regression_is_least_squares():
    design = np.column_stack([DATA[["t", "x", "z", "g"]], np.ones(len(DATA))])
    pull = np.linalg.pinv(design)
    left = DATA.y.to_numpy() - design @ (pull @ DATA.y)
    effect = cg.estimate(ESTIMAND, DATA, cg.Regression(cg.Linear()))
    assert effect.value == pytest.approx(pull[0] @ DATA.y)
    assert effect.se == pytest.approx(np.linalg.norm(pull[0] * left))


def test_the_curve_of_given_terms_is_their_average_prediction():
    def design(t):
        return np.column_stack([t**0, t, t**3, t * DATA.x, t * t * DATA.g, DATA.z])

    coef = np.linalg.lstsq(design(DATA.t), DATA.y)[0]
    method = cg.Regression(cg.Linear(["t*t*t", "t*x", "t*t*g", "z"]))
    table = cg.dose_response(ESTIMAND, DATA, [1, 0, -0.5], method=method).table
    expected = [(design(0 * DATA.t + dose) @ coef).mean() for dose in table.index]
    np.testing.assert_allclose(table["value"], expected)


def test_other_models():
    from sklearn.ensemble import HistGradientBoostingRegressor
    from sklearn.linear_model import LinearRegression

    boosting = HistGradientBoostingRegressor(max_iter=15, learning_rate=0.3, max_depth=3)
    for method in [
        cg.DoublyRobust(LinearRegression(), boosting, folds=2),
        cg.DoublyRobust(folds=3),
        cg.DoublyRobust(cg.Stepwise(), cg.Stepwise()),
        cg.Regression(LinearRegression()),
    ]:
        assert_right(numbers(DATA, method=method))


def test_order_units_and_idle_columns_change_nothing():
    found = numbers(DATA)
    other = DATA.sample(frac=1, random_state=0).assign(x=lambda d: d.x * 1e4 + 1.7e9)
    np.testing.assert_allclose(numbers(other), found, rtol=1e-5)
    grams = DATA.assign(t=5000 - 1000 * DATA.t, twice=2 * DATA.x, one=1)
    estimand = estimand_for(["x", "z", "g", "twice", "one"])
    assert cg.estimate(estimand, grams).value == pytest.approx(-found[0, 0] / 1000, rel=1e-3)
    effect = cg.estimate(estimand, grams, treated=4000, control=5500)
    assert (effect.value, effect.se) == pytest.approx(found[1], rel=1e-3)


def test_sampling_weights_set_the_population():
    data = DESIGNS["bent, unequal spread"].draw(8000, 0).assign(w=lambda d: 1 + 8 * d.g)
    slope, contrast, *_ = numbers(data, weights="w")
    assert abs(slope[0] - 1.9) < 3 * slope[1]
    assert abs(contrast[0] - (1.9 * 1.5 + 0.375)) < 3 * contrast[1]


def test_copies_within_a_cluster_add_no_information():
    copies = pd.concat([DATA] * 3)
    alone, copied = numbers(DATA, **LINES), numbers(copies, cluster="cluster", **LINES)
    np.testing.assert_allclose(copied[:, 1], alone[:, 1], rtol=0.25)


@pytest.mark.parametrize("options", [{}, LINES, {"method": "regression"}])
def test_missing_outcomes(options):
    lost = np.random.default_rng(0).random(len(DATA)) < 1 / (1 + np.exp(1 - DATA.x - DATA.t / 2))
    assert_right(numbers(DATA.assign(y=DATA.y.mask(lost)), missing="weight", **options))


def test_streamed_data_give_the_same():
    frames = pytest.importorskip("dask.dataframe")
    streamed = cg.dose_response(ESTIMAND, frames.from_pandas(DATA, npartitions=2))
    pd.testing.assert_frame_equal(streamed.table, cg.dose_response(ESTIMAND, DATA).table)


def test_ratios_of_risks():
    data = DESIGNS["0/1 outcome"].draw(2000, 0)
    low, high = cg.dose_response(ESTIMAND, data, [-0.5, 1]).table["value"]
    assert cg.estimate(ESTIMAND, data, scale="ratio", **PAIR).value == pytest.approx(high / low)


def test_a_slope_that_hangs_on_the_smallest_doses_warns():
    data = DESIGNS["straight"].draw(5000, 0).assign(t=lambda d: np.exp(d.t))
    with pytest.warns(cg.CausalGraphWarning, match="lowest doses"):
        cg.estimate(ESTIMAND, data)
    assert not cg.estimate(ESTIMAND, data.assign(y=data.y - 2 * np.log(data.t) + data.t)).caveats


def with_response(doses, response):
    """The data with other doses, and `response` in the place of 2 t."""
    return DATA.assign(t=doses, y=DATA.y - 2 * DATA.t + response(doses))


def assert_covered(data, at, response):
    table = cg.dose_response(ESTIMAND, data, at).table
    truth = response(np.array(at)) + (DATA.y - 2 * DATA.t).mean()
    assert ((table["low"] < truth) & (truth < table["high"])).all()
    assert (table["high"] - table["low"]).max() < 2


@pytest.mark.parametrize("method", ["doubly_robust", "regression"])
def test_the_band_covers_at_a_corner(method):
    design = DESIGNS["corner at the middle"]
    tables = [cg.dose_response(ESTIMAND, design.draw(800, s), 0, method=method) for s in range(25)]
    table = pd.concat([each.table for each in tables])
    assert abs(table["value"].mean()) < 0.6 * table["se"].mean()
    assert ((table["low"] < 0) & (table["high"] > 0)).sum() >= 22


def test_a_straight_curve_pays_for_no_corner():
    straight, bent = (
        cg.dose_response(ESTIMAND, data, 0).table["se"].item()
        for data in (DATA, with_response(DATA.t, np.square))
    )
    assert straight < 0.7 * bent


def test_a_contrast_of_doses_given_by_cluster_covers():
    design = DESIGNS["one dose and x in each of 25"]
    options = {"cluster": "cluster", "treated": 0.5, "control": -0.5}
    ends = np.array([cg.estimate(ESTIMAND, design.draw(250, s), **options).ci for s in range(30)])
    assert ((ends[:, 0] < 1) & (ends[:, 1] > 1)).sum() >= 26


def test_list_prices_get_a_stable_partially_linear_slope():
    data = DESIGNS["list prices"].draw(6000, 0)
    data["y"] += 0.3 * (data.t == PRICES[1])  # a cent below the next price
    effects = [cg.estimate(ESTIMAND, data.sample(frac=0.9, random_state=s)) for s in range(3)]
    assert np.ptp([each.value for each in effects]) < effects[0].se * 2
    assert effects[0].value == pytest.approx(-2, abs=0.35)
    assert (effects[0].target, effects[0].method.name) == ("weighted", "partially_linear")
    assert "partially linear slope" in effects[0].notes[0]
    assert cg.refute(effects[0], [cg.checks.Subset(draws=5)])["subset"].status == "passed"
    table = cg.dose_response(ESTIMAND, data).table
    np.testing.assert_array_equal(table.index, PRICES)
    truth = 1 / 3 - 2 * PRICES + 0.3 * (PRICES[1] == PRICES)
    assert (abs(table["value"] - truth) < 3 * table["se"]).all()


def test_counts_and_given_terms_keep_the_average_derivative():
    assert cg.estimate(ESTIMAND, DESIGNS["counts"].draw(1000, 0)).target == "ate"
    assert cg.estimate(ESTIMAND, DESIGNS["list prices"].draw(1000, 0), **LINES).target == "ate"


def test_a_staircase_is_not_differentiated():
    from sklearn.tree import DecisionTreeRegressor

    stump = DecisionTreeRegressor(max_depth=2)
    for method in (cg.DoublyRobust(stump, stump), cg.Regression(stump)):
        assert_right(numbers(DATA, method=method))


def test_no_dose_at_all_may_be_unlike_a_little():
    def response(t):
        return 4 * (t > 0) + t / 10

    rng = np.random.default_rng(0)
    data = with_response(rng.gamma(3, 3, len(DATA)) * rng.integers(2, size=len(DATA)), response)
    assert_covered(data, [0, 2.5, 5, 10], response)
    assert "heaped on 1 value of t" in cg.estimate(ESTIMAND, data).notes[0]


def test_doses_that_double_are_told_apart_at_the_low_end():
    doses = np.random.default_rng(0).choice([0, *5 * 2 ** np.arange(8)], len(DATA))
    assert_covered(with_response(doses, np.log1p), [0, 5, 10, 640], np.log1p)


def test_a_logarithm_is_followed_where_doses_crowd():
    data = DESIGNS["straight"].draw(5000, 0).assign(t=lambda d: np.exp(d.t))
    with pytest.warns(cg.CausalGraphWarning):
        low, high = cg.estimate(ESTIMAND, data).ci
    assert low < (2 / data.t).mean() < high


def test_a_count_with_a_few_rare_values_has_a_curve():
    doses = np.random.default_rng(0).poisson(np.exp(0.3 * DATA.x)).clip(max=7)
    table = cg.dose_response(ESTIMAND, with_response(doses, lambda t: t)).table
    assert table.index[:3].tolist() == [0, 1, 2]
    assert (abs(table["value"] - table.index - 0.5) < 3.5 * table["se"]).all()


def test_clusters_that_each_get_one_dose_count_as_one_draw():
    rng, cluster = np.random.default_rng(0), np.arange(len(DATA)) % 25
    doses, shocks = rng.normal(size=(2, 25))[:, cluster]
    data = with_response(doses, lambda t: 2 * t + shocks).assign(cluster=cluster)
    found = numbers(data, cluster="cluster")
    assert (abs(found[:, 0] - [2, 3, 0.5, 2.5]) < 3 * found[:, 1]).all()
    assert (found[:, 1] > 0.1).all() and (found[:, 1] < 0.6).all()


def test_groups():
    effect = cg.estimate(ESTIMAND, DESIGNS["bent, unequal spread"].draw(3000, 0), by="g")
    assert [each.value for each in effect.groups.values()] == pytest.approx([1, 2], abs=0.15)


@pytest.mark.parametrize("pair", [{}, PAIR])
def test_groups_are_averages_of_one_fit(pair):
    effect = cg.estimate(ESTIMAND, DATA, by="g", **pair)
    groups = effect.groups.values()
    assert all(each.fit.nuisance["outcome"] == effect.fit.nuisance["outcome"] for each in groups)
    assert sum(each.n for each in groups) == effect.n
    assert np.mean([each.value for each in groups]) == pytest.approx(effect.value, abs=effect.se)
    assert [each.se / effect.se for each in groups] == pytest.approx([2**0.5] * 2, rel=0.2)


def test_a_group_with_one_dose_or_few_rows_says_so_alone():
    group = np.select([DATA.index < 5, DATA.index < 45], ["few", "fixed"], "rest")
    data = with_response(DATA.t.where(group != "fixed", 0.5), lambda t: 2 * t).assign(group=group)
    with pytest.warns(cg.CausalGraphWarning, match="There is no estimate"):
        assert list(cg.estimate(ESTIMAND, data, by="group").groups) == ["rest"]


@pytest.mark.parametrize("pair", [{}, PAIR])
def test_what_an_effect_offers(pair):
    effect = cg.estimate(ESTIMAND, DATA, **pair)
    assert effect.method.solve(effect.sample, effect.fit.task).contrast("difference")[
        0
    ] == pytest.approx(effect.value)
    balance = effect.balance()
    by_chance = np.sqrt((1 / effect.overlap().table["effective_size"]).sum())
    assert balance.loc["x", "smd_before"] > 3 * by_chance > balance["smd_after"].abs().max()
    assert effect.overlap().unsupported < 0.01
    assert all(effect.plot(kind=kind).has_data() for kind in effect.plot_kinds)
    assert json.loads(json.dumps(effect.to_dict()))["treated"] == pair.get("treated")


def test_the_default_curve():
    curve = cg.dose_response(ESTIMAND, DATA)
    table = curve.table
    assert list(table) == ["value", "se", "low", "high"] and len(table) == 21
    np.testing.assert_allclose(table.index[[0, -1]], DATA.t.quantile([0.05, 0.95]))
    assert (abs(table["value"] - 2 * table.index - 0.5) < 3.5 * table["se"]).all()
    np.testing.assert_allclose(curve.plot().lines[0].get_ydata(), table["value"])
    assert "had everyone got" in repr(curve)
    assert len(curve.balance()) == 63 and len(curve.overlap().table) == 21


def test_the_default_curve_leaves_out_unsupported_doses():
    curve = cg.dose_response(ESTIMAND, DATA.assign(t=DATA.t + DATA.x))
    assert 2 < len(curve.table) < 21 and "left out" in curve.notes[-1]


@pytest.mark.parametrize("method", ["doubly_robust", "regression"])
@pytest.mark.parametrize(
    "doses, at, words",
    [
        (DATA.t, 9, "too few rows have t near 9"),
        (DATA.t, -1e200, "too few rows"),
        (DATA.t + 10 * np.sign(DATA.t), 0, "too few rows"),
        (DATA.t.clip(0), -0.05, "too few rows"),
        (DATA.t + 6 * DATA.g, 0, "depends most on g"),
        (2 * DATA.x + DATA.z, None, "decided by x"),
        (np.floor(2 * DATA.x), None, "decided by x"),
        (np.sin(4 * DATA.x), None, "decided by x"),
        (DATA.t.round() * DATA.g, None, "depends most on g"),
        (DATA.t.abs() * (DATA.z > 0), 1, "depends most on z"),
    ],
)
def test_doses_without_support(method, doses, at, words):
    data, pair = (
        DATA.assign(t=doses),
        {} if at is None else {"treated": at, "control": doses.median()},
    )
    with pytest.raises(cg.OverlapError, match=words) as refusal:
        cg.estimate(ESTIMAND, data, method, **pair)
    follow(str(refusal.value), data, method)
    with pytest.raises(cg.OverlapError) as refusal:
        cg.dose_response(ESTIMAND, data, at, method=method)
    follow(str(refusal.value), data, method)


def follow(advice, data, method):
    """Do what a refusal says, which must not be refused in turn."""
    if "such as" in advice:
        doses = [float(each) for each in re.findall(r"-?\d+\.\d+", advice.split("such as")[1])]
        cg.estimate(ESTIMAND, data, method, treated=doses[-1], control=doses[0])
        assert len(cg.dose_response(ESTIMAND, data, doses, method=method).table) == len(doses)
    elif "PartiallyLinear()" in advice:
        cg.estimate(ESTIMAND, data, cg.PartiallyLinear())
    elif "name no doses" in advice:
        cg.estimate(ESTIMAND, data, method)
    else:
        assert "decided by" in advice


@pytest.mark.parametrize(
    "options, error, words",
    [
        ({"method": "weighting"}, cg.MethodError, "categorical="),
        ({"method": "matching"}, cg.MethodError, "DoublyRobust or Regression"),
        ({"method": cg.DoublyRobust(trim=0.1)}, cg.MethodError, "trim"),
        ({"method": cg.DoublyRobust("z")}, cg.MethodError, "chances of levels"),
        ({"method": cg.DoublyRobust(cg.Logit())}, cg.MethodError, "Linear"),
        ({"target": "att"}, cg.MethodError, "about everyone"),
        ({"scale": "ratio"}, cg.MethodError, "difference"),
        ({"treated": 1}, cg.DataError, "Name both"),
        ({"treated": 1, "control": 1.0}, cg.DataError, "two doses"),
        ({"treated": "high", "control": 0}, cg.DataError, "not a finite number"),
    ],
)
def test_options_without_meaning(options, error, words):
    with pytest.raises(error, match=words):
        cg.estimate(ESTIMAND, DATA, **options)


def test_what_a_curve_refuses():
    with pytest.raises(cg.MethodError, match="at must name"):
        cg.dose_response(ESTIMAND, DATA, at=[])
    with pytest.raises(cg.MethodError, match="backdoor"):
        cg.dose_response(cg.identify(cg.Graph("z -> t -> y; t <-> y"), "t", "y"), DATA)


def test_a_thin_dose_does_not_widen_the_pooled_band_elsewhere():
    data = DATA.assign(z=DATA.z.mask(DATA.index % 5 == 0))
    options = {"missing": "impute", "imputations": 3, "cluster": "pair"}
    data["pair"] = np.where(data.t > 2, -1 - data.index % 3, data.index // 2)
    alone, beside = (cg.dose_response(ESTIMAND, data, at, **options) for at in ([0], [0, 2.3]))
    assert beside.table.loc[0].tolist() == pytest.approx(alone.table.loc[0].tolist())
