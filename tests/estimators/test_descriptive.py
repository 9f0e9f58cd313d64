import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import causalgraph as cg

ESTIMAND = cg.identify(cg.Graph("{age sex site} -> {t y}; t -> y"), "t", "y")
QUICK = cg.Weighting(cg.Logit())


@pytest.fixture(scope="module")
def data():
    rng, n = np.random.default_rng(0), 900
    age, sex = rng.normal(50, 10, n), rng.integers(0, 2, n)
    t = 1 * (rng.random(n) < 1 / (1 + np.exp(-(age - 50) / 15)))
    columns = {"age": age, "sex": sex, "site": rng.choice(["a", "b", "c"], n), "t": t}
    columns |= {"y": age / 10 + t + rng.normal(size=n), "w": rng.uniform(0.5, 3, n)}
    return pd.DataFrame(columns | {"ward": np.arange(n) % 60})


@pytest.mark.parametrize("method", [None, QUICK, "matching", "stratification", "regression"])
def test_the_arms_add_up_to_the_effect_and_the_crude_contrast_is_welchs(data, method):
    effect = cg.estimate(ESTIMAND, data, method)
    arms, groups = effect.arms, data.groupby("t").y
    assert arms.columns.tolist() == ["n", "crude", "value", "se", "low", "high"]
    assert arms["n"].to_dict() == groups.size().to_dict()
    assert arms["crude"].tolist() == pytest.approx(groups.mean().tolist())
    assert arms["value"][1] - arms["value"][0] == pytest.approx(effect.value)
    assert abs(arms["se"].diff()[1]) < effect.se < arms["se"].sum()
    welch = stats.ttest_ind(groups.get_group(1), groups.get_group(0), equal_var=False)
    assert effect.unadjusted.ci == pytest.approx(tuple(welch.confidence_interval()), rel=1e-3)


@pytest.mark.parametrize("scale", ["difference", "ratio", "odds_ratio"])
def test_the_crude_contrast_is_the_effect_without_covariates(data, scale):
    data = data.assign(y=np.where(data.y > 6, "dead", "alive"))
    keywords = {"weights": "w", "cluster": "ward", "scale": scale, "event": "dead"}
    effect = cg.estimate(ESTIMAND, data, QUICK, **keywords)
    plain = cg.estimate(cg.identify(cg.Graph("t -> y"), "t", "y"), data, **keywords)
    crude = effect.unadjusted
    assert (crude.value, crude.se, *crude.ci) == pytest.approx((plain.value, plain.se, *plain.ci))
    assert effect.arms["events"].tolist() == (data.y == "dead").groupby(data.t).sum().tolist()


def test_crude_means_do_not_weigh_for_missing_outcomes(data):
    data = data.assign(y=data.y.mask((data.age > 55) & (data.ward < 30)))
    arms = cg.estimate(ESTIMAND, data, QUICK, missing="weight").arms
    assert arms["crude"].tolist() == pytest.approx(data.groupby("t").y.mean().tolist())


def test_table_one_agrees_with_pandas_and_with_the_balance_table(data):
    data = data.assign(age=data.age.mask(data.index < 7))
    effect = cg.estimate(ESTIMAND, data, QUICK, missing="drop")
    table, treated = effect.table_one(), data.dropna().query("t == 1")
    in_b = treated.site == "b"
    assert table.loc["age", "t = 1"] == f"{treated.age.mean():.1f} ({treated.age.std():.1f})"
    assert table.loc["site = b", "t = 1"] == f"{in_b.sum()} ({in_b.mean():.1%})"
    assert table.loc["sex", "t = 1"] == f"{treated.sex.sum()} ({treated.sex.mean():.1%})"
    assert table.loc[["age", "sex"], "missing"].tolist() == [7, 0]
    smds = ["smd_before", "smd_after"]
    expected = effect.balance().loc[["age", "sex", "site[b]"], smds]
    np.testing.assert_allclose(table.loc[["age", "sex", "site = b"], smds], expected, atol=1e-9)


def test_a_stream_and_a_pickle_describe_the_same_arms(data, tmp_path):
    dask = pytest.importorskip("dask.dataframe")
    data = data.assign(t=np.where(data.ward < 10, "other", data.t.map({0: "off", 1: "on"})))
    keywords = {"treated": "on", "control": "off", "weights": "w"}
    held = cg.estimate(ESTIMAND, data, QUICK, **keywords)
    streamed = cg.estimate(ESTIMAND, dask.from_pandas(data, npartitions=2), QUICK, **keywords)
    assert held.arms.index.tolist() == ["off", "on"] and "t = other" in held.table_one()
    for other in (streamed, pickle.loads(pickle.dumps(held))):
        pd.testing.assert_frame_equal(other.arms, held.arms)
        pd.testing.assert_frame_equal(other.table_one(), held.table_one(), atol=1e-6)


def test_a_dose_has_no_arms(data):
    effect = cg.estimate(ESTIMAND, data.assign(t=data.t + data.w), cg.PartiallyLinear())
    for ask in (lambda: effect.arms, lambda: effect.unadjusted, effect.table_one):
        with pytest.raises(cg.MethodError, match="no comparison of two groups"):
            ask()


def test_the_headline_gives_both_arms_in_digits_that_suit_the_interval():
    died = np.append(np.arange(2000) < 714, np.arange(2000) < 626)
    data = pd.DataFrame({"t": np.repeat([1, 0], 2000), "y": died})
    estimand, labels = cg.identify(cg.Graph("t -> y"), "t", "y"), {"y": "Death", "t": "Catheter"}
    assert cg.estimate(estimand, data, labels=labels).sentence() == (
        "Death: 35.7% against 31.3%, a risk difference of 4.4 points (95% CI 1.5 to 7.3), "
        "comparing Catheter = 1 against 0 in all 4,000 rows."
    )
    ratio = cg.estimate(estimand, data, scale="ratio").sentence()
    assert "a risk ratio of 1.14 (95% CI 1.04 to 1.25)" in ratio
    large = cg.estimate(estimand, data.assign(y=died * 1e5)).sentence()
    assert large.startswith("Mean y: 35,700 against 31,300, a difference of 4,400 (95% CI 1,4")


def test_labels_reach_tables_and_plots_and_are_checked(data):
    labels = {"age": "Age (years)", "sex": "Sex", "site": "Site"}
    effect = cg.estimate(ESTIMAND, data, QUICK, labels=labels, by=["sex", "site"])
    assert "Age (years)" in effect.table_one().index and "Site[b]" in effect.balance().index
    names = [tick.get_text() for tick in effect.plot().get_yticklabels()]
    assert names == ["all", "Sex = 0", "Sex = 1", "Site = a", "Site = b", "Site = c"]
    assert "sex = 0" in effect.to_dict()["groups"]
    for wrong, cause in [({"agee": "Age"}, "'age'"), (["age"], "text"), ({"age": 1}, "text")]:
        with pytest.raises(cg.MethodError, match=cause):
            cg.estimate(ESTIMAND, data, QUICK, labels=wrong)
