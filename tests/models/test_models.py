"""The models, against plain fits on explicit matrices."""

from functools import partial
from itertools import combinations_with_replacement

import numpy as np
import pandas as pd
import pytest
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC

import causalgraph as cg
from causalgraph.models import stepwise
from tests.simulations.studies import SIMULATED, estimand_for, expit, simulated


def logit(columns, t):
    """The coefficients, their standard errors and the log-likelihood."""
    x = np.column_stack([np.ones(len(t)), *columns])
    coef = np.zeros(x.shape[1])
    for _ in range(25):
        p = expit(np.clip(x @ coef, -30, 30))
        inverse = np.linalg.pinv(x.T * (p * (1 - p)) @ x, 1e-14)
        coef += inverse @ x.T @ (t - p)
    return coef, np.sqrt(np.diag(inverse)), np.log(np.where(t, p, 1 - p)).sum()


@pytest.mark.parametrize(
    "terms", [["a", "b", "a*b", "a*a"], ["a*b"], ["b", "a*a*b", "a*b"], ["a", "a*a", "a*a*a"]]
)
def test_coefficients_are_in_the_users_units(data, terms):
    data = data.assign(a=3 * data["a"] + 5, b=data["b"] - 2)
    fit = cg.propensity(SIMULATED, data, cg.Logit(terms))
    columns = [np.prod([data[name] for name in term.split("*")], axis=0) for term in terms]
    coef, se, loglike = logit(columns, data["t"].to_numpy())
    assert list(fit.coef.index) == ["Intercept", *terms]
    assert fit.coef.tolist() == pytest.approx(coef, rel=1e-6)
    assert fit.se.tolist() == pytest.approx(se, rel=1e-4)
    assert fit.loglike == pytest.approx(loglike)


def test_categories_narrow_and_wide_and_their_products(data):
    data = data.assign(town=data.index % 20, street=data.index % 13, twice=2 * data["a"])
    estimand = estimand_for(["a", "twice", "group", "town", "street"])
    terms = ["a", "twice", "group", "a*group", "town", "street"]
    fit = cg.propensity(estimand, data, cg.Logit(terms), categorical=["town", "street"])
    group, town, street = (pd.get_dummies(data[c]).T.to_numpy()[1:] for c in terms[2:3] + terms[4:])
    coef, se, _ = logit(
        [data["a"], *group, *group * data["a"].to_numpy(), *town, *street], data["t"]
    )
    assert list(fit.coef.index[:5]) == ["Intercept", "a", "group[1]", "group[2]", "a*group[1]"]
    assert fit.coef.tolist() == pytest.approx(coef, abs=1e-6)
    assert fit.se.tolist() == pytest.approx(se, rel=1e-4)


def plain_stepwise(data, names):
    t, chosen = data["t"].to_numpy(), []

    def loglike(terms):
        return logit([np.prod([data[name] for name in term], axis=0) for term in terms], t)[2]

    def grow(candidates, threshold):
        while candidates:
            before = loglike(chosen)
            gains = [2 * (loglike([*chosen, term]) - before) for term in candidates]
            if max(gains) < threshold:
                return
            chosen.append(candidates.pop(int(np.argmax(gains))))

    grow([(name,) for name in names], 1.0)
    grow(list(combinations_with_replacement(sorted(name for (name,) in chosen), 2)), 2.71)
    return tuple("*".join(term) for term in chosen)


@pytest.mark.parametrize("seed", range(8))
def test_stepwise_chooses_as_refitting_every_candidate_would(seed):
    rng, n = np.random.default_rng(seed), 300 * (1 + seed % 3)
    data = pd.DataFrame(
        {
            "a": rng.normal(size=n),
            "b": rng.lognormal(0, 0.7, n),
            "c": rng.standard_t(5, n),
            "d": (rng.random(n) < 0.15) * 1.0,
        }
    )
    index = (
        0.5 * data["a"] - 0.6 * np.log(data["b"]) + 0.3 * data["c"] * (1 + data["a"]) + data["d"]
    )
    data["t"] = rng.random(n) < expit(index - 1)
    assert cg.propensity(estimand_for("abcd"), data, cg.Stepwise()).terms == plain_stepwise(
        data, "abcd"
    )


@pytest.mark.parametrize("seed", range(6))
def test_stepwise_skips_no_winner_among_far_values_rare_flags_and_weights(monkeypatch, seed):
    rng, n = np.random.default_rng(seed), 200 * (1 + seed % 3)
    data = pd.DataFrame({"a": rng.standard_t(2, n), "b": rng.lognormal(0, 1.5, n)})
    data = data.assign(c=rng.normal(size=n), d=1.0 * (rng.random(n) < 0.03), w=rng.gamma(2, 1, n))
    data["t"] = rng.random(n) < expit(np.tanh(data["a"]) - np.log(data["b"]) / 2 + data["c"] - 2)
    fit = partial(cg.propensity, estimand_for("abcd"), data, cg.Stepwise(), weights="w")
    terms = fit().terms
    monkeypatch.setattr(stepwise, "_ceilings", lambda *_: ())
    assert fit().terms == terms


def test_spline_finds_a_product_and_invents_none():
    bent, straight = (simulated(5000, 2, bent=bent) for bent in (True, False))
    assert "a*c" in cg.propensity(SIMULATED, bent, cg.Spline()).terms
    assert cg.propensity(SIMULATED, straight, cg.Spline()).terms == SIMULATED.adjustment


def test_spline_removes_a_bias_that_straight_models_keep():
    data = simulated(5000, 3, bent=True)
    straight = cg.estimate(SIMULATED, data, cg.DoublyRobust(cg.Logit(), cg.Linear()))
    default = cg.estimate(SIMULATED, data)
    assert straight.ci[0] > 1.2
    assert default.ci[0] < 1 < default.ci[1]


def test_a_large_sample_is_fitted_in_full_after_its_pilot():
    data = simulated(150_000, 0, treated=0.1)
    fit = cg.propensity(estimand_for("ab"), data)
    assert fit.coef.tolist() == pytest.approx(logit([data["a"], data["b"]], data["t"])[0], rel=1e-8)


@pytest.mark.parametrize("term", ["__import__('os')", "a**b", "log(a)", "y", ""])
def test_a_term_is_never_evaluated(data, term):
    with pytest.raises(cg.MethodError, match="not in the adjustment set"):
        cg.propensity(SIMULATED, data, cg.Logit([term]))


def test_separated_data_have_no_coefficients(data):
    with pytest.raises(cg.OverlapError, match="separated most by a"):
        cg.propensity(SIMULATED, data.assign(t=data["a"] > 0))


def test_learners_are_cloned_and_seeded_and_ignore_row_order(data):
    score = RandomForestClassifier(15, min_samples_leaf=25)
    method = cg.DoublyRobust(score, RandomForestRegressor(15, min_samples_leaf=3), folds=2)
    effect = cg.estimate(SIMULATED, data, method)
    assert not hasattr(method.propensity, "estimators_")
    assert cg.estimate(SIMULATED, data[::-1], method).value == pytest.approx(effect.value)
    assert cg.estimate(SIMULATED, data, method, seed=1).value != effect.value
    assert abs(effect.value - 1) < 4 * effect.se


@pytest.mark.parametrize(
    "method",
    [
        cg.Weighting(make_pipeline(StandardScaler(), LogisticRegression())),
        cg.Stratification(propensity=LogisticRegression()),
        cg.Regression(LinearRegression()),
        cg.Regression(LinearRegression(), pooled=True),
        cg.DoublyRobust(cg.Logit(), cg.Linear(), folds=5),
    ],
)
def test_cross_fitted_models_agree_with_the_default(data, method):
    data = data.assign(w=1 + data.index % 3)
    effect, default = (cg.estimate(SIMULATED, data, each, weights="w") for each in (method, None))
    assert abs(effect.value - default.value) < default.se
    assert 0.9 < effect.se / default.se < 2


class Remembers(ClassifierMixin, BaseEstimator):
    """Fails if it is asked about a cluster that it was fitted on."""

    def fit(self, x, y):
        self.classes_, self.seen_ = np.unique(y), set(x[:, 0])
        return self

    def predict_proba(self, x):
        assert self.seen_.isdisjoint(x[:, 0])
        return np.full((len(x), 2), 0.5)


def test_folds_keep_clusters_whole(data):
    data = data.assign(site=data.index % 23, t=data.index % 2)
    fit = cg.propensity(estimand_for(["site"]), data, Remembers(), cluster="site")
    assert (fit.scores == 0.5).all()
    with pytest.raises(AssertionError):
        cg.propensity(estimand_for(["site"]), data, Remembers())


def test_badly_calibrated_scores_are_reported_with_a_table(data):
    data = data.assign(e=cg.propensity(SIMULATED, data).scores ** 2)
    with pytest.warns(cg.CausalGraphWarning, match=r"(?s)badly calibrated.*share_treated"):
        effect = cg.estimate(SIMULATED, data, cg.Weighting("e"))
    assert effect.propensity.calibration()["z"].min() > 2


@pytest.mark.parametrize(
    ("method", "message"),
    [
        (lambda: cg.Weighting(cg.Linear()), "outside 0 to"),
        (lambda: cg.Regression(cg.Logit()), "not coded 0"),
        (lambda: cg.Regression("score"), "cannot be the outcome model"),
        (lambda: cg.Weighting(cg.Logit), "cannot be the propensity model"),
        (lambda: cg.Weighting(LinearSVC()), "predict_proba"),
        (lambda: cg.Regression(LogisticRegression()), "needs a regressor"),
        (lambda: cg.Weighting(cg.Stepwise(linear=-1)), "0 or more"),
    ],
)
def test_a_model_in_the_wrong_role_is_refused(data, method, message):
    with pytest.raises(cg.MethodError, match=message):
        cg.estimate(SIMULATED, data, method())
