import json
import pickle

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import causalgraph as cg
from tests.simulations.pathways import PERIOD, RULE, longitudinal_study, plan_mean

ESTIMAND = cg.identify(cg.Graph("a0 -> {l a1 y}; l -> a1 -> y; l <-> y"), ["a0", "a1"], "y")
LINEAR = cg.Regression(cg.Linear())
ABOVE = {"when": "l", "above": 0}


def table(helped=False):
    """Table 20.1 of Hernán and Robins (2020), with a twentieth of its counts."""
    cells = pd.DataFrame(np.indices((2, 2, 2)).reshape(3, -1).T, columns=["a0", "l", "a1"])
    cells["y"] = [84, 84, 52, 52, 76, 76, 44, 44] + helped * cells.a1 * (30 * cells.l - 10)
    rows = cells.loc[cells.index.repeat([120, 80, 120, 480, 240, 160, 80, 320])]
    return rows.assign(y=rows.y + np.resize([-5, 5], 1600)).reset_index(drop=True)


def two_steps(rows=3000, seed=0):
    """Always against never gives 3."""
    rng = np.random.default_rng(seed)
    x, hidden, own, noise = rng.normal(size=(4, rows))
    a0 = 1 * (rng.random(rows) < expit(x))
    level = a0 + hidden / 2 + own
    a1 = 1 * (rng.random(rows) < expit(level - a0))
    y = a0 + a1 + level + x + hidden + noise
    data = pd.DataFrame({"x": x, "a0": a0, "l": level, "a1": a1, "y": y, "k": 1.0})
    graph = cg.Graph("x -> {a0 y}; a0 -> {l a1 y}; l -> {a1 y}; a1 -> y; l <-> y")
    return data, cg.identify(graph, ["a0", "a1"], "y")


@pytest.mark.parametrize("method", [None, LINEAR, "weighting"])
def test_hernan_and_robins_table(method):
    effect = cg.estimate(ESTIMAND, table(), method)
    assert effect.means == pytest.approx({"control": 60, "treated": 60}, abs=0.01)
    assert effect.followers.to_dict("list") == {"control": [800, 240], "treated": [800, 480]}
    adjusted = cg.identify(cg.Graph("{a1 l} -> {a0 y}; a0 -> y"), "a0", "y")
    assert cg.estimate(adjusted, table()).value == pytest.approx(-8, abs=0.01)


@pytest.mark.parametrize(
    ("treated", "value"),
    [
        (1, 5),
        ([1, ABOVE], 10),
        ((0, {"when": "l", "is": 1}), 15),
        ((1, {"when": "l", "below": 1, "then": 0, "otherwise": 1}), 10),
        ((1, {"when": "l", "above": 1}), 0),
        ((1, {**ABOVE, "once": True}), 5),
        ((1, lambda history: history.l + history.a0 > 1), 10),
    ],
)
def test_plans_and_rules(treated, value):
    effect = cg.estimate(ESTIMAND, table(helped=True), treated=treated, control=0)
    assert effect.value == pytest.approx(value, abs=0.01)
    assert (effect.treated, effect.control) == (treated, 0)


def test_levels_may_be_words_and_treatments_listed_in_any_order():
    data = table(helped=True).replace({"a0": {0: "no", 1: "yes"}, "a1": {0: "pill", 1: "jab"}})
    backwards = cg.identify(ESTIMAND.graph, ["a1", "a0"], "y")
    effect = cg.estimate(backwards, data, LINEAR, treated=(ABOVE, "yes"), control=("pill", "no"))
    assert effect.value == pytest.approx(10)
    with pytest.raises(cg.DataError, match="Which is treated"):
        cg.estimate(ESTIMAND, data)


@pytest.mark.parametrize(
    "method", [LINEAR, cg.Weighting(cg.Logit()), cg.DoublyRobust(cg.Logit(), cg.Linear())]
)
def test_the_influence_function_is_the_derivative_by_a_weight(method):
    data, estimand = two_steps()
    data.loc[::7, "y"] = np.nan
    options = {"weights": "k", "missing": "weight", "treated": (1, ABOVE)}
    fit = cg.estimate(estimand, data, method, **options).fit
    for row in range(4):
        nudged = data.assign(k=1 + 1e-4 * (data.index == row))
        moved = cg.estimate(estimand, nudged, method, **options).fit.values - fit.values
        assert moved / 1e-4 == pytest.approx(fit.influence[:, row], rel=1e-2, abs=1e-7)


@pytest.mark.parametrize(("scores", "outcomes"), [("x", "l"), ("l", "x")])
def test_a_different_model_may_be_wrong_at_each_step(scores, outcomes):
    data, estimand = two_steps(30_000)
    effect = cg.estimate(estimand, data, cg.DoublyRobust(cg.Logit([scores]), cg.Linear([outcomes])))
    assert abs(effect.value - 3) < 3 * effect.se < 0.3
    assert abs(cg.estimate(estimand, data, cg.Regression(cg.Linear([outcomes]))).value - 3) > 0.3


def test_a_controlled_direct_effect_may_hold_a_number_fixed():
    data, _ = two_steps()
    data = data.assign(m=data.l + np.random.default_rng(1).normal(size=len(data)))
    data["y"] += data.a0 * data.m - data.a1
    estimand = cg.identify(
        cg.Graph("x -> {a0 y}; a0 -> {l y}; l -> {m y}; m -> y"), ["a0", "m"], "y"
    )
    effect = cg.estimate(estimand, data, treated=(1, 0.5), control=(0, 0.5))
    assert abs(effect.value - 2.5) < 3 * effect.se < 0.4
    with pytest.raises(cg.OverlapError):
        cg.estimate(estimand, data, treated=(1, 9), control=(0, 9))
    with pytest.raises(cg.DataError, match="Name its value in both"):
        cg.estimate(estimand, data)


def test_a_rule_needs_more_of_the_graph_than_a_fixed_plan():
    estimand = cg.identify(cg.Graph("a0 -> a1 -> y; a0 <-> l -> a1"), ["a0", "a1"], "y")
    assert cg.estimate(estimand, table()).n == 1600
    later = cg.identify(cg.Graph("a0 -> l -> a1 -> y; a0 <-> l"), ["a0", "a1"], "y")
    with pytest.raises(cg.NotIdentifiable, match=r"these rules.* a0 <-> l -> a1 -> y"):
        cg.estimate(later, table(), treated=(1, ABOVE))


@pytest.mark.parametrize(
    ("treated", "message"),
    [
        (ABOVE, "reads l, which is not known before it"),
        ((1, {"when": "y", "above": 0}), "reads y"),
        ((1, 1, 1), "3 items"),
        ((1, {"when": "l", "over": 0}), "no key 'over'"),
        ((1, {"when": "l", "above": "__import__('os')"}), "not a number"),
        ((lambda history: history.l, 1), "can read only"),
        (0, "the same for all"),
        (2, "no level 2"),
    ],
)
def test_senseless_plans(treated, message):
    with pytest.raises(cg.CausalGraphError, match=message):
        cg.estimate(ESTIMAND, table(), treated=treated)


def test_positivity_is_judged_along_the_plan():
    data = table()
    stopped = data.assign(a1=data.a1 * (1 - data.a0 * data.l))
    with pytest.raises(cg.OverlapError, match=r"treated plan.* 800 and 160 follow it.* a1"):
        cg.estimate(ESTIMAND, stopped)
    assert cg.estimate(ESTIMAND, stopped, treated=(1, {"when": "l", "below": 1})).se < 2
    with pytest.raises(cg.OverlapError, match="Step by step, 800 and 0 follow it"):
        cg.estimate(ESTIMAND, data.assign(a1=data.a1 * (1 - data.a0)))


def test_balance_fails_where_a_score_is_wrong():
    data, estimand = two_steps()
    assert cg.refute(cg.estimate(estimand, data)).passed
    verdict = cg.refute(cg.estimate(estimand, data, cg.Weighting(cg.Logit(["x"]))))["step_balance"]
    assert verdict.status == "failed"
    assert "at a1" in verdict.message
    hidden = data.assign(x=data.x + data.a1 / 2)
    assert cg.refute(cg.estimate(estimand, hidden), "implications")["implications"].p_value < 1e-6


def long_table():
    wide = table(helped=True).reset_index(names="id")
    first = wide.assign(visit=1, a=wide.a0, l=0, y=np.nan)
    rows = pd.concat([first, wide.assign(visit=2, a=wide.a1)], ignore_index=True)
    graph = cg.Graph('"a[-1]" -> {l a y}; l -> a -> y; l <-> y')
    return rows.sample(frac=1, random_state=0), cg.Longitudinal(graph, "id", "visit", "a", "y")


def test_rows_by_period_give_what_rows_by_unit_do():
    data, design = long_table()
    wide = cg.estimate(ESTIMAND, table(helped=True), LINEAR, treated=(0, ABOVE))
    repeated = data.assign(y=data.groupby("id").y.transform("max"))
    dated = data.assign(visit=data.visit.map({1: "2020-12-01", 2: "2021-01-01"}))
    for rows in (data, repeated, dated):
        effect = cg.estimate(design, rows, LINEAR, treated=ABOVE)
        assert (effect.value, effect.se, effect.n) == pytest.approx((15, wide.se, 1600))


def test_an_outcome_may_follow_the_last_treatment_by_a_period():
    data, _ = long_table()
    end = data[data.visit == 2].assign(visit=3, a=np.nan, l=np.nan)
    graph = cg.Graph('"a[-1]" -> {l a y}; l -> a; l <-> y')
    design = cg.Longitudinal(graph, "id", "visit", "a", "y")
    assert cg.estimate(
        design, pd.concat([data.assign(y=np.nan), end]), LINEAR
    ).value == pytest.approx(5)


def test_earlier_outcomes_are_needed_only_where_they_confound():
    data, _ = long_table()
    data = data.assign(y=data.y.fillna(data.id.map(data.groupby("id").l.max())))
    design = cg.Longitudinal(
        cg.Graph('{"a[-1]" "y[-1]"} -> {a y}; a -> y'), "id", "visit", "a", "y"
    )
    effect = cg.estimate(design, data, LINEAR, treated={"when": "y[-1]", "above": 0})
    assert effect.value == pytest.approx(15)
    with pytest.raises(cg.DataError, match="later treatments depend on"):
        cg.estimate(design, data.assign(y=data.y.mask((data.visit == 1) & (data.id == 3))))


@pytest.mark.parametrize(("plan", "treated"), [(1, 1), ("rule", RULE)])
def test_five_periods_of_feedback_and_dropout(plan, treated):
    data, design = longitudinal_study(np.random.default_rng(0), 5000, dropout=True)
    effect = cg.estimate(design, data, treated=treated)
    assert abs(effect.value - plan_mean(plan) + plan_mean(0)) < 3 * effect.se < 0.8
    assert effect.n == 5000


def test_a_treatment_that_once_begun_never_stops():
    data, design = longitudinal_study(np.random.default_rng(0), 2000, periods=3)
    data["a"] = data.groupby("id").a.cummax()
    assert cg.estimate(design, data, treated=RULE | {"once": True}).se < 0.3
    with pytest.raises(cg.OverlapError, match="no chance to follow the treated plan"):
        cg.estimate(design, data, treated=RULE)


def test_a_baseline_may_be_recorded_once_and_the_period_be_a_node():
    data, design = longitudinal_study(np.random.default_rng(0), 500, periods=3, dropout=True)
    timed = cg.Longitudinal(cg.Graph(f"{PERIOD}; visit -> {{a y}}"), "id", "visit", "a", "y")
    once = data.assign(x=data.x.where(data.visit == 1))[::-1]
    assert cg.estimate(timed, once, LINEAR).ci == pytest.approx(
        cg.estimate(design, data, LINEAR).ci
    )


def test_keywords_belong_to_units():
    data, design = longitudinal_study(np.random.default_rng(0), 900, periods=3, dropout=True)
    data = data.assign(k=1 + data.id % 2, y=np.sign(data.y).clip(lower=0))
    copies = pd.concat([data.assign(g=data.id), data[data.k == 2].assign(g=data.id, id=-data.id)])
    weighted = cg.estimate(design, data, LINEAR, weights="k", scale="ratio")
    repeated = cg.estimate(design, copies, LINEAR, cluster="g", scale="ratio")
    assert (weighted.value, weighted.se) == pytest.approx((repeated.value, repeated.se), rel=1e-2)
    alone = cg.estimate(design, data[data.k == 2], LINEAR)
    assert cg.estimate(design, data, LINEAR, by="k").groups[2].ci == pytest.approx(alone.ci)
    gappy = data.assign(l=data.l.mask((data.k == 1) & (data.visit == 1)))
    dropped = cg.estimate(design, gappy, LINEAR, missing="drop")
    assert (dropped.value, dropped.n_dropped) == pytest.approx((alone.value, 450))
    is_lost = (data.visit == 3) & (data.id < 50)
    assert cg.estimate(design, data, LINEAR, survey_strata="k").df <= 898
    blank = cg.estimate(design, data.assign(y=data.y.mask(is_lost)), missing="weight")
    assert blank.n == 900


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda d: d.drop(index=300), {}, "id = 0 has no row for visit = 2"),
        (lambda d: d.drop(index=0), {}, "from its own start"),
        (lambda d: pd.concat([d, d[:1]]), {}, "several rows"),
        (lambda d: d.assign(l=d.l.mask(d.index == 5)), {}, "missing values in l"),
        (lambda d: d.assign(y=d.y.mask(d.id == 5)), {}, "id = 5, lack y"),
        (lambda d: d.assign(l=d.x), {}, "l never changes"),
        (lambda d: d[:0], {}, "no rows"),
        (lambda d: d, {"where": {"l": {"max": 2}}}, "changes within"),
        (lambda d: d, {"by": "visit"}, "changes within"),
        (lambda d: d, {"treated": {"when": "y", "above": 0}}, "reads y"),
    ],
)
def test_longitudinal_refusals(change, options, message):
    data, design = longitudinal_study(np.random.default_rng(0), 300, periods=3)
    with pytest.raises(cg.CausalGraphError, match=message):
        cg.estimate(design, change(data), **options)


def test_results_are_stored_and_reported():
    data, design = longitudinal_study(np.random.default_rng(0), 600, periods=3)
    assert design == cg.Longitudinal(cg.Graph(PERIOD), "id", "visit", "a", "y")
    by_function = cg.estimate(ESTIMAND, table(), treated=(1, lambda history: history.l))
    for effect in (cg.estimate(design, data, treated=RULE), by_function):
        loaded = pickle.loads(pickle.dumps(effect))
        assert str(loaded) == str(effect)
        assert (loaded.models.error / loaded.models.baseline).min() < 0.9
        assert json.loads(json.dumps(loaded.to_dict()))["followers"] == effect.followers.to_dict()
        assert "followed each plan" in cg.report(loaded, cg.refute(loaded)).html
