"""Follow-up as users record it, and the effect in the rest of a study."""

import json
import pickle
from datetime import timedelta

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from matplotlib import pyplot
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import causalgraph as cg
from causalgraph.cli import main
from tests.simulations.survival import ESTIMAND, KEYWORDS, study

pytestmark = pytest.mark.filterwarnings("ignore::causalgraph.CausalGraphWarning")

DATA = study("competing", 700)
SINGLE = DATA.assign(status=DATA.status % 2)
LEARNER = make_pipeline(StandardScaler(), LogisticRegression())
QUICK = cg.Weighting(cg.Logit())
TIMES = {"duration": "years", "horizon": 3}


def numbers(data, method=QUICK, unit=1, **keywords):
    effect = cg.estimate(ESTIMAND, data, method, **TIMES | keywords)
    return pytest.approx(np.array([effect.value, effect.se, *effect.ci]) / unit, 1e-5)


@pytest.mark.parametrize(
    "method",
    [
        None,
        "regression",
        "matching",
        "stratification",
        cg.Matching("logit", replace=False, caliper=0.3),
        cg.DoublyRobust(LEARNER, LEARNER, folds=2),
    ],
)
def test_order_units_and_labels_do_not_matter(method):
    changed = DATA.assign(
        years=DATA.years * 12,
        x=1e6 + 50 * DATA.x,
        t=DATA.t.map({0: "no", 1: "yes"}),
        status=DATA.status.map({0: "well", 1: "relapse", 2: "death"}),
    ).sample(frac=1, random_state=0)
    found = numbers(changed, method, 12, scale="rmst", horizon=36, event="Relapse", censored="well")
    assert found == numbers(DATA, method, scale="rmst", event=1).expected


@pytest.mark.parametrize(
    ("levels", "keywords"),
    [
        ([False, True], {}),
        (["no", "Yes"], {}),
        ([1, 2], {"event": 2}),
        ([1, 2], {"censored": "1"}),
        ([1, 0], {"event": 0}),
        (["alive", "dead"], {"event": "dead"}),
    ],
)
def test_two_levels_in_any_coding(levels, keywords):
    coded = SINGLE.assign(status=np.array(levels)[SINGLE.status])
    assert numbers(coded, **keywords) == numbers(SINGLE).expected


@pytest.mark.parametrize("horizon", [300, timedelta(days=300), np.timedelta64(300, "D")])
def test_timedeltas_are_days(horizon):
    data = SINGLE.assign(years=pd.to_timedelta(100 * SINGLE.years, "D"))
    assert (
        numbers(data, unit=100, horizon=horizon, scale="rmst")
        == numbers(SINGLE, scale="rmst").expected
    )
    assert (
        "by 300 days:"
        in cg.estimate(ESTIMAND, data, QUICK, duration="years", horizon=horizon).sentence()
    )


def test_an_event_on_the_horizon_counts_in_single_precision():
    data = SINGLE.assign(years=SINGLE.years.round(1))
    assert (
        numbers(data.astype({"years": "float32"}), horizon=1.1)
        == numbers(data, horizon=1.1).expected
    )


def test_a_subgroup_without_censoring_keeps_its_competing_events():
    data = DATA[(DATA.g == 0) | (DATA.status > 0)]
    group = cg.estimate(ESTIMAND, data, QUICK, by="g", event=1, **TIMES).groups[1]
    alone = cg.estimate(ESTIMAND, data[data.g == 1], QUICK, event=1, censored=0, **TIMES)
    eligible = cg.estimate(ESTIMAND, data, QUICK, where={"g": [1]}, event=1, **TIMES)
    assert group.value == pytest.approx(alone.value) == eligible.value
    assert "Competing events: 2." in alone.notes[0]


def test_the_defaults_subgroups_average_to_the_whole():
    effect = cg.estimate(ESTIMAND, DATA, by="g", **KEYWORDS)
    groups = effect.groups.values()
    assert np.average([g.value for g in groups], weights=[g.n for g in groups]) == pytest.approx(
        effect.value, abs=0.002
    )
    assert effect.groups[1].arms["n"].sum() == DATA.g.sum()
    assert effect.groups[1].curves["risk"].iloc[-1] == pytest.approx(effect.groups[1].means[1])


@pytest.mark.parametrize("method", ["doubly_robust", "weighting", "matching"])
def test_two_of_three_arms(method):
    data = DATA.assign(t=np.where(DATA.index % 5, DATA.t, 2))
    keywords = KEYWORDS | {"treated": 1, "control": 0, "target": "att", "scale": "rmst"}
    three, two = (
        cg.estimate(ESTIMAND, rows, method, **keywords) for rows in (data, data[data.t < 2])
    )
    assert three.value == pytest.approx(two.value, abs=two.se / 2)
    assert list(three.means) == list(three.arms.index) == [0, 1]


def test_an_arm_without_events_has_a_difference_and_no_ratio():
    data = SINGLE.assign(status=SINGLE.status * (SINGLE.t == 0))
    effect = cg.estimate(ESTIMAND, data, **TIMES)
    assert effect.means[1] == 0 < effect.arms["high"][1] == effect.curves["high"].iloc[-1]
    for scale in ("ratio", "hazard_ratio"):
        with pytest.raises(cg.MethodError, match="scale='difference'"):
            numbers(data, scale=scale)


@pytest.mark.parametrize(
    ("columns", "keywords", "message"),
    [
        ({}, {"horizon": None}, "needs horizon="),
        ({}, {"horizon": 0}, "above 0"),
        ({}, {"horizon": "3 years"}, "above 0"),
        ({}, {"horizon": timedelta(days=3)}, "plain numbers"),
        ({}, {"horizon": 500}, "past the follow-up of the rows used with t = 1"),
        ({}, {"horizon": 1e-9}, "No row has the event"),
        ({}, {"duration": None}, "horizon=3 is for the time to an event"),
        ({}, {"duration": None, "horizon": None, "scale": "rmst"}, "with duration="),
        ({}, {"duration": "x"}, "cannot also be"),
        ({}, {"duration": "yeras"}, "years"),
        ({}, {"missing": "weight"}, "as censored"),
        ({}, {"event": 1, "censored": 1}, "are both 1"),
        ({}, {"censored": "lost"}, "no level 'lost'"),
        ({}, {"censored": [0, 2]}, "one level"),
        ({"years": DATA.years - 0.1}, {}, "none can be negative"),
        ({"years": DATA.years.mask(DATA.index < 9, 9999)}, {}, "stands for missing"),
        ({"years": DATA.years.mask(DATA.index < 9)}, {}, "missing values in years"),
        ({"years": pd.Timestamp("2020") + pd.to_timedelta(DATA.years, "D")}, {}, "holds dates"),
        ({"status": DATA.status}, {}, "Which is the event"),
        ({"status": SINGLE.status + 1}, {}, "Which is the event"),
        ({"status": DATA.status + 1}, {"event": 2}, "censored=1"),
        ({"status": DATA.years}, {}, "how follow-up ended"),
        ({"t": DATA.years}, {}, "is a dose"),
    ],
)
def test_bad_input_is_refused_with_the_way_out(columns, keywords, message):
    with pytest.raises(cg.CausalGraphError, match=message):
        numbers(SINGLE.assign(**columns), **keywords)


def test_designs_without_curves_are_refused():
    instrument = cg.identify(cg.Graph("g -> t -> status; t <-> status"), "t", "status")
    for estimand, method in [(instrument, None), (ESTIMAND, "partially_linear")]:
        with pytest.raises(cg.MethodError, match="duration="):
            cg.estimate(estimand, SINGLE, method, **TIMES)


def test_a_stream_is_refused():
    with pytest.raises(cg.MethodError, match="all rows at once"):
        numbers(dd.from_pandas(SINGLE, npartitions=2))


def test_a_surveys_strata_set_the_degrees_of_freedom():
    data = DATA.assign(stratum=DATA.index % 10, psu=DATA.index % 3)
    effect = cg.estimate(
        ESTIMAND, data, cluster="psu", survey_strata="stratum", scale="rmst", **KEYWORDS
    )
    assert effect.df <= 20
    assert (effect.curves["high"] >= effect.curves["risk"]).all()


def test_few_left_at_risk_is_a_caveat():
    horizon = SINGLE.groupby("t").years.max().min()
    with pytest.warns(cg.OverlapWarning, match="still at risk at the horizon"):
        numbers(SINGLE, horizon=horizon)


def test_the_sentence_reads_for_a_clinician():
    deaths = np.append(np.arange(2000) < 714, np.arange(2000) < 626)
    data = pd.DataFrame({"t": np.repeat([1, 0], 2000), "death": deaths, "days": 30 - 9 * deaths})
    estimand = cg.identify(cg.Graph("t -> death"), "t", "death")
    risk, time = (
        cg.estimate(estimand, data, duration="days", horizon=30, scale=scale).sentence()
        for scale in ("difference", "rmst")
    )
    assert risk.startswith(
        "Death by 30 days: 35.7% against 31.3%, a risk difference of 4.4 points (95% CI 1.5 to 7.3)"
    )
    assert time.startswith(
        "Mean time without death, up to 30 days: 26.79 against 27.18, a difference of -0.40 days"
    )


@pytest.mark.parametrize("scale", ["rmst", "hazard_ratio"])
def test_a_pickle_is_checked_and_reported(scale):
    graph = cg.Graph("{x z g} -> status; {x z} -> t -> status; x -> side")
    data = DATA.assign(side=DATA.x + np.random.default_rng(0).normal(size=len(DATA)))
    estimand = cg.identify(graph, "t", "status")
    effect = pickle.loads(pickle.dumps(cg.estimate(estimand, data, scale=scale, **KEYWORDS)))
    verdicts = cg.refute(effect)
    ran = ["implications", "alternative_adjustment", "overlap", "placebo_treatment", "subset"]
    assert {verdicts[name].status for name in ran} == {"passed"}
    assert verdicts["random_common_cause"].statistic == pytest.approx(effect.value, 0.05)
    assert cg.refute(effect, cg.checks.NegativeControl("side")).passed
    ratio = cg.estimate(estimand, data, scale="ratio", **KEYWORDS).value
    found = cg.sensitivity(effect)
    assert found.e_value == pytest.approx(ratio + np.sqrt(ratio * (ratio - 1)))
    assert effect.plot().get_xlabel() == "Time (years)"
    assert "pointwise confidence bands" in cg.report(effect, verdicts, found).html
    assert set(effect.models.index) == {"propensity", "event", "competing", "censoring"}
    pyplot.close("all")


@pytest.mark.parametrize("method", [None, QUICK])
def test_a_checks_refit_allows_for_censoring_too(method):
    effect = cg.estimate(ESTIMAND, DATA, method, **KEYWORDS)
    again = effect.fit.frozen.solve(effect.fit.given, effect.fit.task)
    assert again.values == pytest.approx(effect.fit.values, 1e-3)


def test_the_command_line_and_the_study_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    DATA.to_csv("data.csv", index=False)
    (tmp_path / "graph.dot").write_text("digraph { {x z g} -> {t status}; t -> status }")
    keys = {"data": "data.csv", "graph": "graph.dot", "treatment": "t", "outcome": "status"}
    keys |= KEYWORDS | {"method": "weighting", "scale": "rmst"}
    text = "\n".join(f"{key} = {json.dumps(value)}" for key, value in keys.items())
    (tmp_path / "study.toml").write_text(f"{text}\nchecks = false")
    expected = pytest.approx(
        cg.estimate(ESTIMAND, DATA, "weighting", scale="rmst", **KEYWORDS).value
    )
    flags = [f"--{key}={value}" for key, value in keys.items() if key not in ("graph", "data")]
    printed = CliRunner().invoke(main, ["estimate", "graph.dot", "data.csv", "--json", *flags])
    assert json.loads(printed.stdout)["value"] == expected
    assert CliRunner().invoke(main, ["run", "study.toml", "--out", "out"]).exit_code == 0
    assert (
        json.loads((tmp_path / "out/results.json").read_text())["effects"][0]["value"] == expected
    )
    (tmp_path / "study.toml").write_text(f"{text}\ndose_response = true")
    assert "takes no duration" in CliRunner().invoke(main, ["run", "study.toml"]).output


def test_a_far_code_is_not_taken_for_a_competing_event_unasked():
    is_unknown = SINGLE.index % 20 == 0
    coded = SINGLE.assign(status=SINGLE.status.mask(is_unknown, 9))
    for keywords in ({}, {"event": 1}):
        with pytest.raises(cg.DataError, match=r"holds 9 in 35 rows.*categorical"):
            numbers(coded, **keywords)
    dropped = numbers(coded, missing_codes={"status": [9]}, missing="drop")
    assert dropped.expected == numbers(SINGLE[~is_unknown])
    competing = numbers(coded, event=1, categorical=["status"])
    assert competing.expected == numbers(coded.replace({"status": {9: 2}}), event=1)
    named = numbers(DATA.replace({"status": {0: 9}}), event=1, censored=9)
    assert named.expected == numbers(DATA, event=1)


def test_several_events_are_refused():
    with pytest.raises(cg.MethodError, match="event must be one level"):
        numbers(DATA, event=[1, 2])
