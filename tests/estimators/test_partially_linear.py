import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.neighbors import KNeighborsRegressor

import causalgraph as cg
from causalgraph.data.sample import Streamed
from tests.simulations.fixed_effects import EFFECT, estimand, large_study, panel_study

LINEAR = cg.PartiallyLinear(cg.Linear(), cg.Linear())
CODES = ["unit", "period", "job", "region"]


def panel(seed=0, **design):
    return panel_study(np.random.default_rng(seed), **design)


def fit(data, held="unit period x w", method=LINEAR, **options):
    coded = [name for name in CODES if name in held]
    return cg.estimate(estimand(held), data, method, **({"categorical": coded} | options))


def with_indicators(data, held, weights=None):
    """The slope, each row's influence on it, and the number of coefficients."""
    coded = [name for name in CODES if name in held]
    design = pd.get_dummies(data[held.split()], columns=coded).assign(one=1).to_numpy(float)
    root = np.sqrt(data[weights].to_numpy() if weights else np.ones(len(data)))[:, None]
    columns = data[["t", "y"]].to_numpy() * root
    coef, _, rank, _ = np.linalg.lstsq(design * root, columns, 1e-10)
    t, y = (columns - design * root @ coef).T
    slope = t @ y / (t @ t)
    return slope, t * (y - slope * t) / (t @ t), rank + 1


@pytest.fixture(scope="module")
def crossed():
    data, rng = panel(units=60, periods=15, kept=0.5), np.random.default_rng(1)
    return data.assign(
        job=(data.unit // 4 + rng.integers(3, size=len(data))) % 16,
        region=data.unit // 3,
        size=rng.exponential(size=len(data)),
        fixed=np.sin(data.unit),
    )


@pytest.mark.parametrize("weights", [None, "size"])
@pytest.mark.parametrize(
    "held", ["x", "unit x", "unit period x w", "unit period job x", "unit region period fixed x"]
)
def test_it_is_least_squares_with_indicators(crossed, held, weights):
    slope, influence, k = with_indicators(crossed, held, weights)
    effect, n = fit(crossed, held, weights=weights), len(crossed)
    se = np.sqrt(influence @ influence * n / (n - k))
    assert (effect.value, effect.se) == pytest.approx((slope, se), rel=1e-7)


def test_levels_that_are_linked_only_in_a_chain_or_not_at_all():
    data = panel(units=200, periods=3, kept=1)
    data["job"] = data.unit + (data.period == 2) + 5 * (data.unit >= 100)
    data = data[data.groupby("job").t.transform("size") > 1]
    slope, influence, k = with_indicators(data, "unit job x")
    se = np.sqrt(influence @ influence * len(data) / (len(data) - k))
    effect = fit(data, "unit job x")
    assert (effect.value, effect.se) == pytest.approx((slope, se), rel=1e-7)


@pytest.mark.parametrize(("cluster", "nested"), [("unit", 59), ("region", 59), ("job", 0)])
def test_fixed_effects_nested_in_clusters_are_left_out_of_k(crossed, cluster, nested):
    _, influence, k = with_indicators(crossed, "unit period x")
    sums, n = np.bincount(crossed[cluster], influence), len(crossed)
    variance = sums @ sums * len(sums) / (len(sums) - 1) * (n - 1) / (n - k + nested)
    assert fit(crossed, "unit period x", cluster=cluster).se == pytest.approx(variance**0.5)


def test_singletons_change_nothing():
    data = panel(periods=2, kept=0.6)
    whole, rest = fit(data), fit(data[data.duplicated("unit", keep=False)])
    assert (whole.value, whole.se) == pytest.approx((rest.value, rest.se))
    assert whole.n == len(data)
    assert f"{whole.n - rest.n} rows are alone" in " ".join(whole.notes)


def test_order_units_and_labels_change_nothing(crossed):
    changed = crossed.sample(frac=1, random_state=0).assign(
        x=lambda d: 1e4 * d.x + 1.7e9, y=lambda d: d.y + 1e7, unit=lambda d: "u" + d.unit.map(str)
    )
    for method in (LINEAR, cg.PartiallyLinear()):
        a, b = (fit(data, method=method, cluster="unit") for data in (crossed, changed))
        assert (a.value, *a.ci) == pytest.approx((b.value, *b.ci), rel=1e-5)


@pytest.mark.parametrize("method", [LINEAR, cg.PartiallyLinear()])
def test_thousands_of_levels_stream(method):
    frames = pytest.importorskip("dask.dataframe")
    data = large_study(np.random.default_rng(0), 12_000, 3000, 20)
    options = {"categorical": ["firm", "year"], "cluster": ["firm", "year"]}
    whole, parted = (
        fit(each, "firm year x", method, **options)
        for each in (data, frames.from_pandas(data, npartitions=3))
    )
    assert parted.sample.is_streamed
    assert (parted.value, *parted.ci) == pytest.approx((whole.value, *whole.ci), rel=1e-6)
    assert whole.value == pytest.approx(EFFECT, abs=0.04)


@pytest.mark.parametrize(
    "method",
    [
        cg.PartiallyLinear(),
        cg.PartiallyLinear(cg.Spline(), cg.Linear()),
        cg.PartiallyLinear(*[RandomForestRegressor(15, min_samples_leaf=5)] * 2),
    ],
)
@pytest.mark.parametrize("seed", [0, 1])
def test_flexible_models_follow_bends_beside_fixed_effects(method, seed):
    data = panel(seed, units=400, periods=4, bend=lambda x, w: x**2 + x * w)
    assert fit(data).value > EFFECT + 0.7
    assert fit(data, method=method, cluster="unit").value == pytest.approx(EFFECT, abs=0.15)


@pytest.mark.parametrize(
    "model", [cg.Logit(), cg.Stepwise(), RandomForestClassifier(10, min_samples_leaf=20)]
)
def test_a_model_of_classes_serves_a_treatment_of_two_levels(model):
    data = panel(units=400, binary=True)
    effect = fit(data, method=cg.PartiallyLinear(model, cg.Linear()), cluster="unit")
    assert effect.ci[0] < EFFECT < effect.ci[1] < effect.ci[0] + 0.5


def test_a_noisy_learner_does_not_shrink_the_slope():
    x, own, noise = np.random.default_rng(0).normal(size=(3, 3000))
    data = pd.DataFrame({"x": x, "t": x + own, "y": 5 * (x + own) + x + noise})
    effect = fit(data, "x", cg.PartiallyLinear(KNeighborsRegressor(1), cg.Linear()))
    assert effect.value == pytest.approx(5, abs=0.06)


def test_rows_count_by_the_variance_of_their_treatment():
    group = np.repeat([0, 1, 2], 100)
    t = np.r_[np.arange(100) < 50, np.arange(100) < 10, np.ones(100)]
    data = pd.DataFrame({"job": group, "t": t, "y": t * np.array([1, 4, 6])[group]})
    for method in (LINEAR, cg.PartiallyLinear()):
        assert fit(data, "job", method).value == pytest.approx((0.25 + 0.09 * 4) / 0.34)


def test_named_doses_and_levels(crossed):
    assert fit(crossed, treated=3, control=1).ci == pytest.approx(2 * np.array(fit(crossed).ci))
    data = crossed.assign(t=pd.qcut(crossed.t, 3, labels=False).map(dict(enumerate("abc"))))
    named = {"treated": "c", "control": "b"}
    assert fit(data, **named).ci == pytest.approx(fit(data[data.t != "a"], **named).ci)


def test_groups_and_missing_values():
    data = panel(units=600).assign(half=lambda d: d.unit % 2)
    effect = fit(data, by="half", cluster="unit")
    group, alone = effect.groups[1], fit(data[data.half == 1], cluster="unit")
    # A subgroup's G / (G - 1) counts all 600 clusters.
    expected = alone.value, alone.se * np.sqrt(600 / 599 * 299 / 300)
    assert (group.value, group.se) == pytest.approx(expected, rel=1e-5)
    lost = np.random.default_rng(0).random(len(data)) < 0.2 + 0.2 * (data.w > 0)
    gappy = data.assign(y=data.y.mask(lost))
    assert fit(gappy, missing="drop").ci == pytest.approx(fit(data[~lost]).ci)
    for method in (LINEAR, cg.PartiallyLinear()):
        weighted = fit(gappy, method=method, missing="weight", cluster="unit")
        assert weighted.value == pytest.approx(EFFECT, abs=0.08)
        assert weighted.se == pytest.approx(fit(data[~lost], cluster="unit").se, rel=0.15)


def test_few_treated_clusters_are_covered_where_the_textbook_interval_is_not():
    studies = (panel(seed, units=30, treated=2) for seed in range(150))
    found = [fit(data, cluster="unit") for data in studies]
    assert found[0].interval == "Bell-McCaffrey"
    assert np.mean([each.ci[0] < EFFECT < each.ci[1] for each in found]) > 0.92
    assert np.mean([abs(each.value - EFFECT) < 2.05 * each.se for each in found]) < 0.85


def test_staggered_timing_points_to_diff_in_diff(recwarn):
    data = panel(units=40, periods=8, kept=1)
    for t in (data.period >= 4 + 9 * (data.unit % 2), data.t > 0):
        assert not fit(data.assign(t=t)).caveats
    data["t"] = data.period >= 2 + data.unit % 8
    data["y"] = data.x / 10 + data.t
    (caveat,) = fit(data).caveats
    assert "cg.Panel('unit', 'period', 't', 'y')" in caveat
    followed = cg.estimate(cg.Panel("unit", "period", "t", "y"), data)
    assert followed.value == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize(
    "method",
    [LINEAR, cg.PartiallyLinear(), cg.PartiallyLinear(*[RandomForestRegressor(10)] * 2)],
)
def test_a_treatment_that_the_covariates_decide_is_refused(method):
    data = panel()
    for t in (data.x + data.w > 0, 2 * data.x - data.w):
        with pytest.raises(cg.OverlapError, match="decide"):
            fit(data.assign(t=t), "x w", method)
    with pytest.raises(cg.OverlapError, match="fixed by unit"):
        fit(data.assign(t=data.unit % 2), method=method)


def test_its_neighbours_are_not():
    data = panel(units=300)
    near = data.assign(t=data.x + 0.02 * np.random.default_rng(0).normal(size=len(data)))
    with pytest.raises(cg.OverlapError, match=r"Linear\(\) for both"):
        fit(near, "x w", cg.PartiallyLinear())
    assert np.isfinite(fit(near, "x w").ci).all()
    between = data.assign(t=data.t + 100 * data.unit, y=data.y)
    assert fit(between, method=cg.PartiallyLinear()).value == pytest.approx(EFFECT, abs=0.1)


def test_variation_in_one_place_is_refused():
    data = panel(periods=2, kept=1, treated=1)
    with pytest.raises(cg.DataError, match="one change"):
        fit(data, "unit")
    with pytest.raises(cg.DataError, match="single cluster"):
        fit(panel(treated=1), "unit", cluster="unit")


def test_other_methods_name_it_as_the_way_out():
    data = panel(units=2500, periods=2, binary=True).rename(columns={"unit": "unit_id"})
    for method, coded in [(None, ["unit_id"]), (LINEAR, [])]:
        with pytest.raises(cg.DataError, match="categorical= and use PartiallyLinear"):
            fit(data, "unit_id period x w", method, categorical=coded)
    effect = fit(data, "unit_id period x w", "partially_linear", categorical=["unit_id"])
    assert effect.value == pytest.approx(EFFECT, abs=0.25)


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"scale": "ratio"}, "scale='ratio'"),
        ({"target": "ate"}, "'weighted'"),
        ({"method": cg.PartiallyLinear(cg.Logit())}, "Use Linear"),
        ({"data": panel().assign(unit=lambda d: d.index)}, "row identifier"),
    ],
)
def test_refusals(given, words):
    with pytest.raises(cg.CausalGraphError, match=words):
        fit(**({"data": panel()} | given))


@pytest.mark.parametrize("method", [LINEAR, cg.PartiallyLinear()])
@pytest.mark.parametrize("binary", [False, True])
def test_checks_sensitivity_report_and_pickle(method, binary):
    effect = fit(panel(units=2100, periods=3, binary=binary), method=method, cluster="unit")
    verdicts = cg.refute(effect)
    assert verdicts.passed
    assert {"placebo_treatment", "random_common_cause", "subset"} <= {*verdicts.having("passed")}
    sensitivity = cg.sensitivity(effect, benchmark="x")
    assert 0.1 < sensitivity.robustness_value < 0.9
    assert "partially linear" in cg.report(effect, verdicts, sensitivity).html
    assert pickle.loads(pickle.dumps(effect)).to_dict() == effect.to_dict()


def test_the_models_of_least_squares_are_listed():
    models = fit(panel(lag=0)).models
    assert models.terms.tolist() == ["period, unit, w, x"] * 2
    assert models.error["treatment"] == pytest.approx(1.1, abs=0.06)  # sqrt(1 + 1 / 5 rows)


def test_fixed_effects_use_up_the_rows_of_a_survey_too():
    data = panel(units=400, periods=2, kept=1).assign(stratum=lambda d: d.unit % 2)
    assert fit(data, survey_strata="stratum").se == pytest.approx(fit(data).se, rel=0.01)


def test_clusters_that_enter_as_an_amount_are_pointed_out(recwarn):
    data = panel().assign(z=lambda d: d.t + d.w)
    lever = cg.identify(cg.Graph("unit -> {z y}; z -> t -> y; t <-> y"), "t", "y")
    for asked, method in ((estimand("unit x"), LINEAR), (lever, cg.TwoStage(cg.Linear()))):
        with pytest.warns(cg.CausalGraphWarning, match=r"categorical=\['unit'\]"):
            cg.estimate(asked, data, method, cluster="unit")
        for answer in ("categorical", "amounts"):
            cg.estimate(asked, data, method, cluster="unit", **{answer: ["unit"]})
    assert not recwarn


def test_least_squares_with_fixed_effects_sums_over_a_stream_twice(monkeypatch):
    frames = pytest.importorskip("dask.dataframe")
    data = frames.from_pandas(large_study(np.random.default_rng(0), 12_000, 300, 20), npartitions=2)
    passes, plain = [], Streamed.sum
    monkeypatch.setattr(Streamed, "sum", lambda *given: passes.append(1) or plain(*given))
    fit(data, "firm year x", categorical=["firm", "year"], cluster="firm")
    assert len(passes) == 2
