import json
import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LinearRegression, LogisticRegression

import causalgraph as cg
from causalgraph.designs.mediation import Distribution
from causalgraph.estimators.iterated import Models, Step
from tests.simulations.pathways import MEDIATIONS, mediation_study

GRAPH = cg.Graph("x -> {t m y}; t -> {m y}; m -> y")
ESTIMAND = cg.identify(GRAPH, "t", "y", through="m")
LINEAR = cg.Regression(cg.Linear())


def straight(rows=1500, seed=0, hidden=0.0, direct=0.5):
    """The direct effect is `direct`, and the indirect one 1."""
    rng = np.random.default_rng(seed)
    x, u, own, noise = rng.normal(size=(4, rows))
    t = 1 * (x / 2 + rng.logistic(size=rows) > 0)
    m = t + x + hidden * u + own
    extra = {"u": u, "g": rng.integers(2, size=rows), "k": rng.integers(1, 4, rows)}
    y = direct * t + m + x + hidden * u + noise
    return pd.DataFrame({"x": x, "t": t, "m": m, "y": y, **extra})


def slopes(data, response, columns):
    design = np.column_stack([*(data[name] for name in columns), np.ones(len(data))])
    return np.linalg.lstsq(design, data[response])[0]


def test_pooled_lines_give_the_product_of_coefficients():
    data = straight()
    effect = cg.estimate(ESTIMAND, data, cg.Regression(cg.Linear(), pooled=True))
    outcome = slopes(data, "y", "tmx")
    assert effect.direct.value == pytest.approx(outcome[0])
    assert effect.indirect.value == pytest.approx(outcome[1] * slopes(data, "m", "tx")[0])
    assert effect.proportion.value == pytest.approx(effect.indirect.value / effect.value)


@pytest.mark.parametrize(
    "method", [LINEAR, cg.Regression(cg.Logit()), cg.DoublyRobust(cg.Logit(), cg.Logit())]
)
def test_the_influence_function_is_the_derivative_by_a_weight(method):
    data = straight(2000).assign(y=lambda d: 1 * (d.y > 1), k=1.0)
    data.loc[::7, "y"] = np.nan
    options = {"weights": "k", "missing": "weight"}
    fit = cg.estimate(ESTIMAND, data, method, **options).fit
    for row in (1, 2, 7):
        nudged = data.assign(k=1 + 1e-4 * (data.index == row))
        moved = cg.estimate(ESTIMAND, nudged, method, **options).fit.values - fit.values
        assert moved / 1e-4 == pytest.approx(fit.influence[:, row], rel=1e-2, abs=1e-7)


@pytest.mark.parametrize("kind", MEDIATIONS)
def test_the_default_finds_the_true_parts(kind):
    data, estimand, truth = mediation_study(np.random.default_rng(1), kind, 4000)
    effect = cg.estimate(estimand, data)
    for name, value in truth.items():
        assert abs(getattr(effect, name).value - value) < 3 * getattr(effect, name).se < 0.25
    assert ("total" in effect.sentence()) == (estimand.mediation == "natural")


@pytest.mark.parametrize("wrong", ["outcome", "propensity"])
def test_one_wrong_model_does_no_harm(wrong):
    right = {"propensity": cg.Logit(), "outcome": cg.Linear()}
    method = cg.DoublyRobust(**right | {wrong: type(right[wrong])([])})
    effect = cg.estimate(ESTIMAND, straight(20_000), method)
    assert abs(effect.indirect.value - 1) < 3 * effect.indirect.se < 0.25
    assert abs(effect.direct.value - 0.5) < 3 * effect.direct.se < 0.25


def test_interventional_effects_on_cells_follow_the_formula():
    data, estimand, _ = mediation_study(np.random.default_rng(0), "0/1 confounder", 3000)
    data = data.assign(x=1 * (data.x > 0), w=0, m=1 * (data.m > 0.5))
    terms = ["x", "l", "m", "x*l", "x*m", "l*m", "x*l*m"]
    scores = [*terms, "t", "t*x", "t*m", "t*x*m"]
    effect = cg.estimate(estimand, data, cg.DoublyRobust(cg.Logit(scores), cg.Linear(terms)))
    for (a, b), mean in effect.means.items():
        total = 0
        for _, rows in data.groupby("x"):
            own, other = rows[rows.t == a], rows[rows.t == b]
            table = own.groupby(["l", "m"]).y.mean().unstack()
            shares = own.l.value_counts(normalize=True), other.m.value_counts(normalize=True)
            total += len(rows) / len(data) * shares[0] @ table @ shares[1]
        assert mean == pytest.approx(total)


def test_no_row_draws_its_own_confounder():
    data, estimand, _ = mediation_study(np.random.default_rng(0), "number confounder", 300)
    step = Step.of(cg.estimate(estimand, data, LINEAR).fit.sample, ["x"], Models(None, cg.Logit()))
    for arm, draws in enumerate(Distribution(step, ["l"]).draws):
        drawn = np.array([columns["l"] for columns, _ in draws])
        assert np.isin(drawn, data.l[data.t == arm]).all()
        assert (drawn != data.l.to_numpy()).all()


def test_a_proportion_of_a_doubtful_total_has_no_bounds():
    clear, doubtful = (cg.estimate(ESTIMAND, straight(direct=d)).proportion for d in (0.5, -1))
    assert clear.interval == "Fieller"
    assert clear.ci[0] < 2 / 3 < clear.ci[1] < 1
    assert doubtful.ci == (-np.inf, np.inf)
    assert "without bounds" in doubtful.sentence()


def test_ratios_multiply_and_the_proportion_stays_a_share():
    data = straight().assign(y=lambda d: np.where(d.y > 1, "yes", "no"))
    plain, ratio = (cg.estimate(ESTIMAND, data, scale=s) for s in ("difference", "odds_ratio"))
    assert ratio.value == pytest.approx(ratio.direct.value * ratio.indirect.value)
    assert ratio.proportion.ci == pytest.approx(plain.proportion.ci)
    with pytest.raises(cg.MethodError, match="scale='difference'"):
        cg.estimate(ESTIMAND, data.assign(y=(data.y == "yes") * data.t), LINEAR, scale="ratio")


def test_weights_clusters_subgroups_and_gaps():
    data = straight().assign(id=np.arange(1500))
    weighted = cg.estimate(ESTIMAND, data, LINEAR, weights="k").indirect
    copies = data.loc[data.index.repeat(data.k)]
    repeated = cg.estimate(ESTIMAND, copies, LINEAR, cluster="id").indirect
    assert (weighted.value, weighted.se) == pytest.approx((repeated.value, repeated.se), rel=1e-2)
    groups = cg.estimate(ESTIMAND, data, LINEAR, by="g").indirect.groups
    alone = cg.estimate(ESTIMAND, data[data.g == 1], LINEAR)
    assert groups[1].value == pytest.approx(alone.indirect.value)
    gappy = data.assign(m=data.m.where(data.g == 1))
    with pytest.raises(cg.DataError, match="missing='drop'"):
        cg.estimate(ESTIMAND, gappy)
    assert cg.estimate(ESTIMAND, gappy, LINEAR, missing="drop").ci == pytest.approx(alone.ci)


def test_learners_and_doses():
    data, learners = straight(), cg.DoublyRobust(LogisticRegression(), LinearRegression())
    effect = cg.estimate(ESTIMAND, data, learners).indirect
    assert abs(effect.value - 1) < 3 * effect.se < 0.4
    dosed = data.assign(t=data.u, m=data.m - data.t + data.u, y=data.y - 1.5 * (data.t - data.u))
    effect = cg.estimate(ESTIMAND, dosed, treated=1, control=-1).indirect
    assert abs(effect.value - 2) < 3 * effect.se < 0.4
    with pytest.raises(cg.MethodError, match="treated= and control="):
        cg.estimate(ESTIMAND, dosed)
    with pytest.raises(cg.OverlapError):
        cg.estimate(ESTIMAND, dosed, treated=9, control=0)


@pytest.mark.parametrize(
    ("changes", "options", "error", "message"),
    [
        ({"m": lambda d: d.m + 20 * d.t}, {}, cg.OverlapError, "leave out through"),
        ({"x": lambda d: d.x + 20 * d.t}, {}, cg.OverlapError, "depends most on x"),
        ({"m": 1}, {}, cg.DataError, "one value"),
        ({}, {"target": "att"}, cg.MethodError, "target"),
        ({}, {"by": "m"}, cg.MethodError, "by='m'"),
        ({}, {"method": "matching"}, cg.MethodError, "mediation estimand"),
        ({}, {"method": cg.Regression(LinearRegression())}, cg.MethodError, "or DoublyRobust"),
        ({}, {"method": cg.Regression(cg.Linear(["z"]))}, cg.MethodError, "'z'"),
        ({}, {"duration": "k", "horizon": 2}, cg.MethodError, "duration"),
    ],
)
def test_refusals(changes, options, error, message):
    data = straight().assign(**changes)
    with pytest.raises(error, match=message):
        cg.estimate(ESTIMAND, data.assign(m=data.m.round()) if "by" in options else data, **options)


def test_the_bound_is_the_bias_of_a_real_confounder():
    data = straight(20_000, hidden=0.8)
    effect = cg.estimate(ESTIMAND, data, LINEAR)
    found = cg.sensitivity(effect, benchmark="x")
    strengths = 0.64 / 1.64, 1 - 1 / (1 + 0.64 / 1.64)
    assert effect.indirect.value > 1.3
    assert found.bound.moved(*strengths) == pytest.approx(1, abs=0.04)
    assert "both m and y to bring the indirect effect to zero" in found.sentence()
    assert found.robustness_value_alpha < found.robustness_value
    assert cg.sensitivity(effect.indirect).robustness_value == found.robustness_value


def test_the_result_is_checked_stored_and_reported():
    effect = cg.estimate(ESTIMAND, straight())
    verdicts, found = cg.refute(effect), cg.sensitivity(effect)
    assert verdicts.having("passed") == ("overlap", "step_balance")
    loaded = pickle.loads(pickle.dumps(effect))
    assert str(loaded) == str(effect)
    assert json.loads(json.dumps(loaded.to_dict()))["indirect"]["value"] == effect.indirect.value
    assert len(effect.models) > 3
    assert "natural indirect effect" in cg.report(loaded, verdicts, found).html
