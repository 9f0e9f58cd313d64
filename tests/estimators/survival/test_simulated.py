"""Estimates against the truth of simulated studies."""

import numpy as np
import pytest

import causalgraph as cg
from tests.simulations.survival import ESTIMAND, KEYWORDS, study, truth

pytestmark = pytest.mark.filterwarnings("ignore::causalgraph.CausalGraphWarning")


def errors_off(effect, design):
    true = truth(design, 400_000)[effect.scale]
    gap = np.log(effect.value / true) if effect.scale.endswith("ratio") else effect.value - true
    return abs(gap) / effect.se


@pytest.mark.parametrize(
    ("design", "scale"),
    [
        ("nonlinear", "rmst"),
        ("crossing", "hazard_ratio"),
        ("competing", "ratio"),
        ("visits", "difference"),
    ],
)
def test_the_default_finds_the_truth(design, scale):
    effect = cg.estimate(ESTIMAND, study(design, 8000), scale=scale, **KEYWORDS)
    assert errors_off(effect, design) < 2.5
    assert abs(effect.unadjusted.value - effect.value) > 3 * effect.se


@pytest.mark.parametrize(
    ("propensity", "outcome", "is_right"),
    [(None, [], True), ([], None, True), ([], [], False)],
    ids=["weights", "events", "neither"],
)
def test_either_the_weights_or_the_event_model_is_enough(propensity, outcome, is_right):
    # With equal chances of treatment, all of the bias is from censoring.
    rng, data = np.random.default_rng(0), study("linear", 20_000)
    time = rng.exponential(1 / (0.2 * np.exp(data.x)))
    censored = rng.exponential(1 / (0.3 * np.exp(0.7 * data.x.clip(-2, 2))))
    data = data.assign(t=data.index % 2, years=np.minimum(time, censored), status=time < censored)
    method = cg.DoublyRobust(cg.Logit(propensity), cg.Logit(outcome))
    arms = cg.estimate(ESTIMAND, data, method, **KEYWORDS).arms
    gap = abs(arms["value"].mean() - np.mean(time <= 3))
    assert gap < 0.008 if is_right else gap > 0.04


def test_curves_cross_rise_and_end_at_the_arms_values():
    effect = cg.estimate(ESTIMAND, study("crossing", 3000), **KEYWORDS)
    curves = effect.curves
    risks = curves.pivot(index="time", columns="arm", values="risk")
    assert (risks.diff().iloc[1:] >= 0).all(axis=None)
    assert (
        np.diff(curves.assign(zero=0, one=1)[["zero", "low", "risk", "high", "one"]]) >= 0
    ).all()
    assert (risks[1] - risks[0]).asof(1.0) > 0.1 > -0.05 > effect.value
    ends = curves.groupby("arm").last()[["risk", "low", "high"]]
    assert ends.to_numpy() == pytest.approx(effect.arms[["value", "low", "high"]].to_numpy())


def test_the_curve_before_the_horizon_is_the_estimate_for_an_earlier_one():
    data = study("crossing", 3000)
    curves = cg.estimate(ESTIMAND, data, **KEYWORDS).curves
    arms = cg.estimate(ESTIMAND, data, **KEYWORDS | {"horizon": 1.5}).arms
    then = curves[curves.time <= 1.5].groupby("arm").last()[["risk", "low", "high"]]
    assert then.to_numpy() == pytest.approx(arms[["value", "low", "high"]].to_numpy(), abs=0.005)


def test_a_horizon_that_late_entrants_cannot_reach_is_refused_with_one_that_they_can():
    data = study("linear", 3000)
    closed = 4 - data.z.rank(pct=True) * 3  # the study ends 1 to 4 years after entry
    data = data.assign(
        years=np.minimum(data.years, closed), status=data.status * (data.years < closed)
    )
    with pytest.raises(cg.OverlapError, match="staying uncensored") as error:
        cg.estimate(ESTIMAND, data, **KEYWORDS)
    earlier = float(str(error.value).split("such as ")[1].split(",")[0])
    assert earlier > 0.8
    assert cg.estimate(ESTIMAND, data, **KEYWORDS | {"horizon": earlier}).value < 0


def test_no_row_carries_the_estimate_through_both_of_its_weights():
    data = study("crossing", 2000)
    usual = cg.estimate(ESTIMAND, data, **KEYWORDS)
    data.loc[0] = {"x": 5.0, "z": 0.0, "g": 0, "t": 0, "years": 3.0, "status": 0}
    assert cg.estimate(ESTIMAND, data, **KEYWORDS).se < 2 * usual.se


def test_clusters_of_copies_count_once():
    data = study("competing", 600).assign(person=range(600))
    method = cg.DoublyRobust(cg.Logit(), cg.Logit())
    once = cg.estimate(ESTIMAND, data, method, **KEYWORDS)
    thrice = cg.estimate(
        ESTIMAND, data.loc[data.index.repeat(3)], method, cluster="person", **KEYWORDS
    )
    assert (thrice.value, thrice.se) == pytest.approx((once.value, once.se), abs=0.002)


def test_sampling_weights_undo_a_sample_that_favours_events():
    data = study("linear", 12_000)
    drawn = data[(data.status == 1) | (data.index % 3 == 0)].assign(w=3 - 2 * data.status)
    effect = cg.estimate(ESTIMAND, drawn, weights="w", **KEYWORDS)
    assert effect.means == pytest.approx(cg.estimate(ESTIMAND, data, **KEYWORDS).means, abs=0.02)


def test_a_subgroup_outside_the_graph_gets_its_own_models():
    rng, data = np.random.default_rng(0), study("linear", 6000)
    is_frail = rng.random(len(data)) < 0.3
    time, censored = rng.exponential(np.where(is_frail, 3, 20), (2, len(data)))
    data = data.assign(frail=is_frail, years=np.minimum(time, censored), status=time < censored)
    arms = cg.estimate(ESTIMAND, data, by="frail", **KEYWORDS).groups[True].arms
    assert arms["value"].mean() == pytest.approx(1 - np.exp(-1), abs=0.035)
