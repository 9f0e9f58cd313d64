"""Multiple imputation: its draws against known truth, Rubin's rules by hand, and the result."""

import json
import pickle

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import causalgraph as cg
from tests.simulations.blanks import ESTIMAND, keywords, study

FEW = {"missing": "impute", "imputations": 3}
LOGIT = cg.Weighting(cg.Logit())


@pytest.fixture(scope="module")
def data():
    frame = study("linear", 500, 0)
    return frame.assign(sex=frame.index % 2, site=frame.index // 10, w=1 + frame.index % 3)


def completed(effect, name):
    return np.array([each.request.source.table([name]).frame[name] for each in effect.imputed])


@pytest.mark.parametrize("design", ["nonlinear", "binary", "skewed", "survival"])
def test_imputing_recovers_the_effect_without_blanks(design):
    whole = cg.estimate(ESTIMAND, study(design, 8000, 1, blanks=False), **keywords(design))
    effect = cg.estimate(ESTIMAND, study(design, 8000, 1), **FEW, **keywords(design))
    assert effect.n == 8000
    assert abs(effect.value - whole.value) < 1.5 * whole.se


@pytest.mark.parametrize("kind", ["numbers", "levels"])
def test_columns_that_fix_each_other_may_be_blank_together(kind):
    rng = np.random.default_rng(0)
    x, height, whim, noise, lot = rng.normal(size=(5, 12_000))
    columns = {"a": x, "b": x + height, "c": height}
    if kind == "levels":
        x = np.digitize(x, [-1, -0.4, 0, 0.4, 1]) / 2
        columns = {"a": [f"town {v}" for v in x], "b": [f"county {v}" for v in x // 1], "c": height}
    t = x + 2 * whim > x.mean()
    whole = pd.DataFrame(columns).assign(t=t, y=t + 2 * x + noise)
    gappy = whole.copy()
    gappy.loc[(whole.y > whole.y.median()) & (lot > 0), ["a", "b"]] = np.nan
    estimand = cg.identify(cg.Graph("{a b c} -> {t y}; t -> y"), "t", "y")
    method = cg.Regression(cg.Linear())
    complete, effect = (cg.estimate(estimand, each, method, **FEW) for each in (whole, gappy))
    assert abs(effect.value - complete.value) < 1.5 * complete.se
    assert effect.se < 1.5 * complete.se


def test_a_value_that_is_drawn_again_does_not_pass_for_a_missing_code():
    rng = np.random.default_rng(0)
    x = np.append(66.0, rng.integers(70, 80, 199))
    frame = pd.DataFrame({"x": x, "t": np.arange(200) % 2, "y": x + rng.normal(size=200) / 2})
    frame.loc[100:140:10, ["x", "y"]] = np.nan, 66
    estimand = cg.identify(cg.Graph("x -> {t y}; t -> y"), "t", "y")
    effect = cg.estimate(estimand, frame, LOGIT, amounts=["y"], missing="impute")
    assert (completed(effect, "x") == 66).sum(axis=1).max() >= 3
    frame.loc[:5, "x"] = 66
    with pytest.raises(cg.DataError, match="'x' holds 66"):
        cg.estimate(estimand, frame, LOGIT, amounts=["y"], missing="impute")


def test_the_draws_keep_a_bend_and_a_product():
    whole, gappy = (study("nonlinear", 6000, 2, blanks) for blanks in (False, True))
    blank = gappy.x.isna().to_numpy()
    drawn = completed(cg.estimate(ESTIMAND, gappy, LOGIT, **FEW), "x")
    assert (drawn[:, ~blank] == whole.x[~blank].to_numpy()).all()
    for term in (lambda x: x**2, lambda x: x * whole.z):
        true, found = (term(x)[blank].corr(whole.y) for x in (whole.x, pd.Series(drawn[0])))
        assert found == pytest.approx(true, abs=0.06)


def test_the_seed_decides_and_the_order_of_rows_does_not(data):
    options = FEW | {"cluster": "site", "weights": "w"}
    effect = cg.estimate(ESTIMAND, data, **options)
    shuffled = cg.estimate(ESTIMAND, data.sample(frac=1, random_state=1), **options)
    assert shuffled.ci == pytest.approx(effect.ci, rel=1e-6)
    assert cg.estimate(ESTIMAND, data, seed=1, **options).value != effect.value


def test_threads_change_no_result(monkeypatch):
    def ends(threads):
        monkeypatch.setenv("OMP_NUM_THREADS", threads)
        effect = cg.estimate(ESTIMAND, frame, LOGIT, by="half", **FEW)
        return [each.ci for each in (effect, *effect.imputed, *effect.groups.values())]

    frame = study("linear", 40_000, 0).assign(half=lambda frame: frame.index % 2)
    assert ends("3") == pytest.approx(np.array(ends("1")), rel=1e-10)


def test_imputations_share_one_copy_of_the_complete_columns(data):
    frame = data.copy()
    effect = cg.estimate(ESTIMAND, frame, LOGIT, **FEW)
    first, *_, last = (each.sample.whole("").columns["z"] for each in effect.imputed)
    assert np.shares_memory(first, last) and not np.shares_memory(first, frame["z"].to_numpy())


def test_a_cluster_shares_one_draw(data):
    z = data.z.groupby(data.site).transform("first")
    frame = data.assign(z=z.mask((data.site % 5 == 0) | (data.index % 10 == 3)), t=data.site % 2)
    drawn = completed(cg.estimate(ESTIMAND, frame, LOGIT, cluster="site", **FEW), "z")
    assert not np.ptp(drawn.reshape(3, 50, 10), axis=2).any()
    assert (drawn[:, data.site % 5 > 0] == z[data.site % 5 > 0].to_numpy()).all()


@pytest.mark.parametrize("scale", ["difference", "ratio"])
def test_pool_follows_rubins_rules(data, scale):
    frames = [data.fillna({"x": k / 2, "g": "a"}).assign(y=data.y + 9) for k in range(4)]
    effects = [cg.estimate(ESTIMAND, each, LOGIT, scale=scale, cluster="site") for each in frames]
    link = np.log if scale == "ratio" else np.array
    values, own = link([each.value for each in effects]), np.mean([each.df for each in effects])
    between = 1.25 * values.var(ddof=1)
    total = np.mean([each.se**2 for each in effects]) + between
    share = between / total
    df = 1 / (share**2 / 3 + (own + 3) / (own + 1) / own / (1 - share))
    effect = cg.pool(effects)
    assert (effect.se, effect.df) == pytest.approx((total**0.5, df))
    assert link(effect.ci) == pytest.approx(stats.t.interval(0.95, df, values.mean(), total**0.5))


@pytest.mark.parametrize(
    "other", [{"scale": "ratio"}, {"target": "att"}, {"treated": 0}, {"where": {"sex": 1}}]
)
def test_pool_refuses_different_questions(data, other):
    frame = data.dropna().assign(y=data.y + 9)
    effects = [cg.estimate(ESTIMAND, frame, LOGIT, **each) for each in ({}, other)]
    with pytest.raises(cg.MethodError, match="differ in their"):
        cg.pool(effects)
    with pytest.raises(cg.MethodError, match="two or more"):
        cg.pool(effects[:1])


def test_a_pooled_effect_is_a_whole_effect(data, tmp_path):
    frame = data.assign(y=1 * (data.y > 1))
    options = FEW | {"where": {"site": {"min": 5}}, "labels": {"g": "Group"}}
    effect = cg.estimate(ESTIMAND, frame, by=["sex", "g"], **options)
    assert "Group (" in effect.describe()
    effect = pickle.loads(pickle.dumps(effect))
    assert effect.flow.left.tolist() == [500, 450, 450]
    assert effect.missing["x"] == frame.x[50:].isna().sum()
    seen, row = frame[50:].query("t == 1").x, effect.table_one().loc["x"]
    assert row["t = 1"] == f"{seen.mean():.2f} ({seen.std():.2f})"
    assert row["missing"] == effect.missing["x"]
    assert "random" in effect.assumptions[-1] and "Rubin's rules" in effect.describe()
    assert effect.means[1] - effect.means[0] == pytest.approx(effect.value)
    assert effect.arms["value"].diff().iloc[1] == pytest.approx(effect.value)
    own = [each.groups["g", "b"].value for each in effect.imputed]
    assert effect.groups["g", "b"].value == pytest.approx(np.mean(own))
    assert list(effect.groups_p_values) == ["sex", "g"]
    own = [each.balance().smd_after["x"] for each in effect.imputed]
    assert effect.balance().smd_after["x"] == pytest.approx(np.mean(own))
    assert effect.overlap().unsupported == max(e.overlap().unsupported for e in effect.imputed)
    assert json.loads(json.dumps(effect.to_dict()))["options"]["missing"] == "impute"
    verdicts, measures = cg.refute(effect), cg.sensitivity(effect, "z")
    assert verdicts.passed and "could not be run" not in str(verdicts)
    assert "of 3 imputations" in verdicts["balance"].message
    assert measures.bound.difference == pytest.approx(effect.value)
    cg.report(effect, path=tmp_path / "report.html")
    assert "missing at random" in (tmp_path / "report.html").read_text().lower()


def test_curves_are_pooled():
    effect = cg.estimate(ESTIMAND, study("survival", 500, 0), **FEW, **keywords("survival"))
    effect = pickle.loads(pickle.dumps(effect))
    curves = [each.curves for each in effect.imputed]
    assert effect.curves.risk.to_numpy() == pytest.approx(np.mean([c.risk for c in curves], axis=0))
    assert (effect.curves.high >= np.mean([each.high for each in curves], axis=0) - 1e-12).all()
    assert effect.curves.risk.iloc[-1] == pytest.approx(effect.arms["value"].iloc[1])


def test_related_effects_are_pooled(data):
    frame = data.assign(m=data.t / 2 + np.random.default_rng(1).normal(size=500))
    graph = cg.Graph("{x z g} -> {t m y}; t -> m -> y; t -> y")
    frame["y"] += frame.m
    effect = cg.estimate(cg.identify(graph, "t", "y", through="m"), frame, **FEW)
    assert len(effect.indirect.imputed) == 3
    assert effect.direct.value + effect.indirect.value == pytest.approx(effect.value)
    for each in (effect, effect.indirect):
        assert cg.sensitivity(each).effect.ci == pytest.approx(effect.indirect.ci)


def test_levels_are_pooled(data):
    curve = cg.dose_response(ESTIMAND, data, method=LOGIT, **FEW)
    effect = cg.estimate(ESTIMAND, data, LOGIT, **FEW)
    assert curve.table["value"].diff().iloc[1] == pytest.approx(effect.value)


def test_blanks_are_never_filled_unasked(data):
    with pytest.raises(cg.DataError, match=r"fill=.*missing='impute'"):
        cg.estimate(ESTIMAND, data)
    untreated = data.assign(t=data.t.mask(data.index < 3))
    with pytest.raises(cg.DataError) as error:
        cg.estimate(ESTIMAND, untreated)
    assert "impute" not in str(error.value)
    with pytest.raises(cg.DataError, match=r"t \(3\), and only covariates"):
        cg.estimate(ESTIMAND, untreated, **FEW)
    with pytest.raises(cg.DataError, match="too few to impute"):
        cg.estimate(ESTIMAND, data.assign(x=data.x.where(data.t == 1)), **FEW)
    with pytest.raises(cg.MethodError, match="all rows at once"):
        cg.estimate(ESTIMAND, dd.from_pandas(data, 2), **FEW)


def test_a_blank_outcome_is_weighted_for(data):
    frame = data.assign(y=data.y.mask(data.index % 6 == 0))
    effect = cg.estimate(ESTIMAND, frame, **FEW)
    assert effect.n == 500 and "missingness" in effect.models.index
    complete = frame.dropna(subset=["x", "g"])
    weighted = cg.estimate(ESTIMAND, complete, missing="weight")
    assert cg.estimate(ESTIMAND, complete, **FEW).ci == weighted.ci


def test_table_one_of_an_imputed_instrument_is_by_the_instrument():
    rng = np.random.default_rng(0)
    x, z = rng.normal(size=600), rng.integers(2, size=600)
    t = 2 * z + rng.normal(size=600)
    data = pd.DataFrame({"x": x, "z": z, "t": t, "y": t + x + rng.normal(size=600)})
    estimand = cg.identify(cg.Graph("z -> t -> y; t <-> y; x -> {z y}"), "t", "y")
    gappy = data.assign(x=data.x.mask(data.index < 50))
    table = cg.estimate(estimand, gappy, missing="impute", imputations=3).table_one()
    assert table.loc["Rows"].iloc[2] == str(z.sum())
    assert table.columns[2].startswith("z = 1") and table.shape[1] == 6
