"""The curves against loops over times, and the influence functions against finite differences."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.optimize import brentq

import causalgraph as cg
from causalgraph.estimators.hazards import risk_by, time_free
from causalgraph.inference.intervals import wilson
from tests.simulations.survival import ESTIMAND, HORIZON, KEYWORDS, study

pytestmark = pytest.mark.filterwarnings("ignore::causalgraph.CausalGraphWarning")

UNADJUSTED = cg.identify(cg.Graph("t -> status"), "t", "status")
SCALES = ["difference", "ratio", "odds_ratio", "rmst", "hazard_ratio"]
# Rounding gives ties of every kind, at 0 and at the horizon too.
DATA = study("competing", 400).assign(years=lambda data: data.years.round(1))


def aalen_johansen(rows, weights, until=HORIZON):
    """The risk, the restricted mean and Greenwood's sum."""
    free, risk, mean, greenwood = 1.0, 0.0, until, 0.0
    for time in np.unique(rows.years[rows.years <= until]):
        at_risk, now = weights @ (rows.years >= time), weights * (rows.years == time)
        events, others = now @ (rows.status == 1), now @ (rows.status == 2)
        risk, mean = risk + free * events / at_risk, mean - free * events / at_risk * (until - time)
        free *= 1 - (events + others) / at_risk
        greenwood += events / at_risk / (at_risk - events)
    return risk, mean, greenwood


def by_hand(data, weights, scale):
    t, years, weights = data.t.to_numpy(), data.years.to_numpy(), np.asarray(weights)
    if scale == "hazard_ratio":
        weights = weights / np.bincount(t, weights)[t]
        cases = np.flatnonzero((data.status == 1) & (years <= HORIZON))

        def score(ratio):
            exposed = (years >= years[cases, None]) * weights * ratio**t
            return weights[cases] @ (t[cases] - exposed @ t / exposed.sum(axis=1))

        return brentq(score, 0.01, 100)
    risk, mean, _ = np.transpose([aalen_johansen(data[t == a], weights[t == a]) for a in (0, 1)])
    pair = {"rmst": mean, "odds_ratio": risk / (1 - risk)}.get(scale, risk)
    return pair[1] / pair[0] if scale.endswith("ratio") else pair[1] - pair[0]


@pytest.mark.parametrize("scale", SCALES)
@pytest.mark.parametrize(
    "method",
    [
        cg.Weighting(cg.Logit(), trim=0.2),
        cg.Matching(bias_correction=False),
        cg.Matching("logit", replace=False, caliper=0.2, bias_correction=False),
        cg.Stratification(5, adjust=False),
        cg.EntropyBalancing(),
        cg.Conditioning(bins=2),
    ],
    ids=lambda method: method.name,
)
def test_a_method_that_weights_gives_its_weighted_curves(method, scale):
    effect = cg.estimate(ESTIMAND, DATA, method, scale=scale, **KEYWORDS)
    assert effect.value == pytest.approx(by_hand(DATA, effect.weights, scale), 1e-7)


@pytest.mark.parametrize(
    "method", ["doubly_robust", "regression", "weighting", "matching", "stratification"]
)
def test_with_nothing_to_adjust_for_every_method_gives_the_plain_curves(method):
    for scale in ("difference", "rmst", "hazard_ratio"):
        effect = cg.estimate(UNADJUSTED, DATA, method, scale=scale, **KEYWORDS)
        plain = pytest.approx(by_hand(DATA, np.ones(len(DATA)), scale), 1e-9)
        assert (effect.value, effect.unadjusted.value) == (plain, plain)
        assert effect.se == pytest.approx(effect.unadjusted.se, 0.02)


def test_curves_are_kaplan_meiers_at_every_time_with_greenwoods_variance():
    data = DATA.assign(status=DATA.status % 2)
    effect = cg.estimate(UNADJUSTED, data, cg.Weighting(cg.Logit()), **KEYWORDS)
    for time, arm, risk, low, high in effect.curves.itertuples(index=False):
        rows = data[data.t == arm]
        expected, _, greenwood = aalen_johansen(rows, np.ones(len(rows)), time)
        se = (1 - expected) * greenwood**0.5
        assert risk == pytest.approx(expected, abs=1e-12)
        if time > 0:
            assert [low, high] == pytest.approx(wilson(np.array(risk), se**2, len(rows), 1.959964))
        if time == HORIZON:
            events = ((rows.status == 1) & (rows.years <= HORIZON)).sum()
            row = [len(rows), events, risk, risk, se, low, high]
            assert effect.arms.loc[arm].tolist() == pytest.approx(row)


def test_without_censoring_the_risks_are_those_of_a_plain_outcome():
    data = DATA.assign(years=DATA.years.where(DATA.status > 0, HORIZON))
    plain = data.assign(status=1 * ((data.status == 1) & (data.years <= HORIZON)))
    method = cg.Weighting(cg.Logit())
    effect, expected = (
        cg.estimate(ESTIMAND, data, method, **KEYWORDS),
        cg.estimate(ESTIMAND, plain, method),
    )
    assert (effect.value, effect.se, *effect.ci) == pytest.approx(
        (expected.value, expected.se, *expected.ci)
    )


def influences(fit, scale):
    return fit.contrast(scale)[1] @ fit.sample.gather(fit.estimates.influence)


ROWS = DATA.groupby(["t", "status"]).head(1).index


@pytest.mark.parametrize("scale", ["ratio", "rmst", "hazard_ratio"])
@pytest.mark.parametrize(
    ("method", "target"),
    [
        (cg.Weighting(cg.Logit()), "ate"),
        (cg.Weighting(cg.Logit()), "ato"),
        (cg.EntropyBalancing(["x", "z"]), "att"),
    ],
)
def test_an_influence_is_the_derivative_by_the_rows_weight(method, target, scale):
    def fit(row=0, step=0.0):
        data = DATA.assign(w=1 + step * (DATA.index == row))
        return cg.estimate(
            ESTIMAND, data, method, weights="w", target=target, scale=scale, **KEYWORDS
        ).fit

    slopes = [
        (fit(r, 0.01).contrast(scale)[0] - fit(r, -0.01).contrast(scale)[0]) / 0.02 for r in ROWS
    ]
    assert influences(fit(), scale)[ROWS] == pytest.approx(slopes, 1e-3)


@pytest.mark.parametrize("scale", ["difference", "rmst"])
def test_the_doubly_robust_influence_is_that_derivative_with_the_models_held(scale):
    fit = cg.estimate(ESTIMAND, DATA, scale=scale, **KEYWORDS).fit
    means, payoff = fit.means, time_free if scale == "rmst" else risk_by

    def value(row, step):
        sample = means.found.sample.map(lambda b: b.changed(w=1 + step * (b.row == row)))
        moved = replace(means, found=replace(means.found, sample=sample))
        return np.diff(moved.of([payoff(means.curves.times, HORIZON)])[0].fit.values)[0]

    slopes = [(value(row, 0.01) - value(row, -0.01)) / 0.02 for row in ROWS]
    assert influences(fit, scale)[ROWS] == pytest.approx(slopes, 1e-4)
