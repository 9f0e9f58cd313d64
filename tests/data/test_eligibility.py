"""`where` and `fill` give what the same edits of the data would, on frames, files and streams."""

import json
import pickle
from datetime import date

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import causalgraph as cg
from causalgraph.cli import main

GRAPH = cg.Graph("{x age} -> {t y}; t -> m -> y -> after; t -> visit")
ESTIMAND = cg.identify(GRAPH, "t", "y")
METHOD = cg.Weighting(cg.Logit())


@pytest.fixture(scope="module")
def data():
    rng, n = np.random.default_rng(0), 600
    frame = pd.DataFrame({"x": rng.normal(size=n), "age": rng.integers(20, 70, n)})
    frame["site"] = rng.choice(["North", "South", "West"], n)
    frame["seen"] = pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(0, 8000, n), "h")
    frame["t"] = rng.binomial(1, 1 / (1 + np.exp(-frame.x / 2)))
    frame["y"] = frame.x + frame.t + rng.normal(size=n)
    frame["m"], frame["after"], frame["visit"] = rng.integers(2, size=(3, n))
    return frame


@pytest.fixture(params=["frame", "file", "stream"])
def stored(request, tmp_path):
    def store(frame):
        if request.param == "file":
            frame.to_csv(tmp_path / "data.csv", index=False)
            return tmp_path / "data.csv"
        return dd.from_pandas(frame, 2) if request.param == "stream" else frame

    return store


def assert_same(effect, frame, estimand=ESTIMAND, **keywords):
    plain = cg.estimate(estimand, frame, METHOD, **keywords)
    assert (effect.value, effect.se, effect.n) == pytest.approx((plain.value, plain.se, plain.n))


def test_where_is_a_filter_that_is_counted(data, stored):
    where = {"site": ["north", "West"], "age": {"min": 30}, "seen": {"max": "2020-09"}}
    effect = cg.estimate(ESTIMAND, stored(data), METHOD, where=where)
    kept = data[(data.site != "South") & (data.age >= 30) & (data.seen < "2020-10-01")]
    assert_same(effect, kept)
    assert effect.n + effect.n_dropped == effect.flow.rows["read"] == len(data)
    assert effect.flow.rows.iloc[1] == (data.site == "South").sum()
    assert f"age is at least 30 and seen is at most 2020-09 ({600 - len(kept)}" in effect.population


def test_a_day_or_an_ordered_level_is_a_bound(data):
    where = {"seen": {"min": date(2020, 2, 1), "max": date(2020, 8, 1)}}
    kept = data[data.seen.between("2020-02-01", "2020-08-01 23:59")]
    assert_same(cg.estimate(ESTIMAND, data, METHOD, where=where), kept)
    ordered = data.assign(site=pd.Categorical(data.site, ["West", "North", "South"], True))
    effect = cg.estimate(ESTIMAND, ordered, METHOD, where={"site": {"max": "North"}})
    assert_same(effect, data[data.site != "South"])


def test_where_takes_codes_and_labels(data, tmp_path):
    coded = data.assign(site=data.site.map({"North": 1, "South": 2, "West": 3}))
    labels = {"site": {1: "North", 2: "South", 3: "West"}}
    coded.to_stata(tmp_path / "data.dta", value_labels=labels)
    for level in (2, "south"):
        effect = cg.estimate(ESTIMAND, tmp_path / "data.dta", METHOD, where={"site": level})
        assert_same(effect, data[data.site == "South"])


def test_where_takes_one_for_yes(data):
    worded = data.assign(site=np.where(data.visit, "Yes", "No"))
    assert cg.estimate(ESTIMAND, worded, METHOD, where={"site": 1}).n == data.visit.sum()


def test_codes_that_spell_one_number_stay_apart(data):
    coded = data.assign(site=data.site.map({"North": "250.1", "South": "250.10", "West": "V10"}))
    effect = cg.estimate(ESTIMAND, coded, METHOD, where={"site": ["250.10"]})
    assert effect.n == (data.site == "South").sum()


def test_groups_of_a_stream_follow_the_eligible_rows(data):
    keywords = {"where": {"age": {"min": 40}}, "by": "site"}
    method = cg.DoublyRobust(cg.Logit(), cg.Linear())
    held, streamed = (
        cg.estimate(ESTIMAND, each, method, **keywords) for each in (data, dd.from_pandas(data, 2))
    )
    assert streamed.groups["West"].value == pytest.approx(held.groups["West"].value)


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ({"t": [0, 1]}, "treatment or the outcome"),
        ({"y": {"min": 0}}, "treatment or the outcome"),
        ({"m": [1]}, "mediator"),
        ({"after": [1]}, "effect of the outcome"),
        ({"site": ["North", "Suoth"]}, "South"),
        ({"site": {"min": 2}}, "list them"),
        ({"age": {"min": 90}}, "no row where age is at least 90"),
        ({"age": {"over": 3}}, "min and max"),
        ({"age": []}, "list of levels"),
        ("age > 3", "list of levels"),
        ({"seen": {"min": "01/02/2020"}}, "year-month-day"),
        ({"agee": [30]}, "age"),
    ],
)
def test_where_is_refused(data, where, message):
    with pytest.raises(cg.CausalGraphError, match=message):
        cg.estimate(ESTIMAND, data, METHOD, where=where)


def test_the_flow_accounts_for_every_row(data):
    frame = data.assign(w=1.0 * (data.index % 10 > 0), x=data.x.mask(data.index % 7 == 0))
    frame["visit"] = frame.visit.mask(frame.index < 9)
    keywords = {"where": {"visit": 1}, "weights": "w", "missing": "drop"}
    effect = cg.estimate(ESTIMAND, frame, cg.Weighting(cg.Logit(), trim=0.35), **keywords)
    eligible = frame[frame.visit == 1]
    complete = eligible.dropna()
    usable = int(complete.w.sum())
    assert effect.flow.left.tolist() == [600, len(eligible), len(complete), usable, *[effect.n] * 2]
    assert effect.missing["x"] == len(eligible) - len(complete)
    assert "9 rows lack visit, and so count as not eligible." in effect.notes
    loaded = pickle.loads(pickle.dumps(effect))
    assert json.dumps(loaded.to_dict()) == json.dumps(effect.to_dict())
    assert cg.refute(loaded, "subset").passed


def test_fill_comes_first_and_is_counted(data, stored):
    estimand = cg.identify(cg.Graph("{x site age} -> {t y}; t -> y"), "t", "y")
    blank = data.index % 5 == 0
    gappy = data.assign(**{name: data[name].mask(blank) for name in ("x", "site", "y")})
    fill = {"x": 0, "site": "none", "y": "1.5"}
    effect = cg.estimate(estimand, stored(gappy), METHOD, fill=fill)
    assert_same(effect, gappy.fillna({"x": 0, "site": "other", "y": 1.5}), estimand)
    assert "In site, 120 cells were blank, and filled with 'none'." in effect.notes


def test_fill_leaves_missing_codes_missing(data):
    gappy = data.assign(age=data.age.mask(data.index < 10).mask(data.index >= 595, -9))
    keywords = {"fill": {"age": 20}, "missing_codes": {"age": [-9]}, "missing": "drop"}
    assert cg.estimate(ESTIMAND, gappy, METHOD, **keywords).n == 595


@pytest.mark.parametrize("dtype", ["float", "Int64", "boolean", "category", "int8[pyarrow]"])
def test_fill_suits_every_type_of_column(data, dtype):
    flags = pd.Series(data.visit.astype("Int64")).mask(data.index % 4 == 0)
    for fill in (0, 2):
        effect = cg.estimate(ESTIMAND, data.assign(x=flags.astype(dtype)), METHOD, fill={"x": fill})
        coded = ["x"] * (dtype == "category")
        assert_same(effect, data.assign(x=flags.fillna(fill)), categorical=coded)


def test_a_word_fills_codes_and_not_amounts(data):
    gappy = data.assign(x=data.visit.mask(data.index % 4 == 0))
    with pytest.raises(cg.DataError, match="categorical"):
        cg.estimate(ESTIMAND, gappy, METHOD, fill={"x": "unknown"})
    effect = cg.estimate(ESTIMAND, gappy, METHOD, fill={"x": "unknown"}, categorical=["x"])
    assert_same(effect, gappy.fillna({"x": 2}), categorical=["x"])


def test_the_command_line_and_the_score_take_both(data, tmp_path):
    data.assign(x=data.x.mask(data.index < 50)).to_csv(path := tmp_path / "data.csv", index=False)
    question = ["estimate", "{x age} -> {t y}; t -> y", str(path), "-t", "t", "-y", "y", "--json"]
    options = ["--fill", "x=0", "--where", "age>=30", "--where", "age<=60", "--where", "visit=1"]
    found = json.loads(CliRunner().invoke(main, question + options).stdout)
    assert found["n"] == (data.age.between(30, 60) & (data.visit == 1)).sum()
    assert CliRunner().invoke(main, [*question, "--where", "age>30"]).exit_code == 2
    score = cg.propensity(ESTIMAND, path, fill={"x": 0}, where={"visit": 1})
    assert "50 cells were blank" in str(score) and len(score.scores) == data.visit.sum()
