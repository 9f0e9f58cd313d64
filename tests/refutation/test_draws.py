"""The checks that refit the method on changed rows."""

from dataclasses import dataclass, replace
from itertools import islice

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from scipy import stats
from sklearn.linear_model import LinearRegression

import causalgraph as cg
from causalgraph.models import model
from causalgraph.models.glm import fit_glms
from causalgraph.refutation.check import Trial, p_beyond
from causalgraph.refutation.checks.refits import Refitter
from tests.simulations.refutation import ESTIMAND, study
from tests.simulations.studies import estimand_for, expit

THREE = [cg.checks.PlaceboTreatment(8), cg.checks.RandomCommonCause(8), cg.checks.Subset(8)]
FOUR = [*THREE, cg.checks.SimulatedOutcome(8)]
LOGIT = cg.Logit()


@pytest.mark.parametrize(
    ("traits", "method", "keywords"),
    [
        (["categories"], cg.Conditioning(), {}),
        ([], cg.Matching(), {}),
        ([], cg.Matching("propensity", replace=False, caliper=0.02, propensity=LOGIT), {}),
        ([], cg.Stratification(), {"target": "att"}),
        ([], cg.EntropyBalancing(), {"target": "atc"}),
        ([], cg.Regression(cg.Linear(), pooled=True), {"weights": "weight"}),
        (["poor overlap"], cg.Weighting(LOGIT, trim=0.1), {}),
        (["poor overlap"], cg.Weighting(LOGIT), {"target": "ato"}),
        (["binary"], cg.DoublyRobust(), {"scale": "odds_ratio"}),
        (["clusters", "whole clusters"], cg.DoublyRobust(), {"cluster": "cluster"}),
    ],
)
def test_sound_studies_pass(traits, method, keywords):
    effect = cg.estimate(ESTIMAND, study(1200, 0, *traits), method, **keywords)
    verdicts = cg.refute(effect, FOUR)
    assert verdicts.having("passed") == tuple(verdicts)
    assert abs(verdicts["placebo_treatment"].statistic - (effect.scale != "difference")) < 0.3
    assert abs(verdicts["subset"].statistic - effect.value) < 2 * effect.se * max(effect.value, 1)


@dataclass(frozen=True)
class Faulty(cg.Weighting):
    """A method with a term that depends on the size of its sample, and should not be there."""

    def fit_arms(self, sample, task):
        fit = super().fit_arms(sample, task)
        return replace(
            fit, values=fit.values + np.array([0, sample.n * len(sample.covariates) / 500])
        )


def test_the_classic_three_catch_faulty_arithmetic():
    verdicts = cg.refute(cg.estimate(ESTIMAND, study(800, 0), Faulty(LOGIT)), THREE)
    assert verdicts.having("failed") == tuple(verdicts)


def test_a_placebo_refits_the_score():
    # Weights kept from the real treatment would leave the placebo estimates far more spread out.
    data = study(1000, 0, "poor overlap")
    with pytest.warns(cg.OverlapWarning):
        effect = cg.estimate(ESTIMAND, data, cg.Weighting(LOGIT))
    (verdict,) = cg.refute(effect, cg.checks.PlaceboTreatment(60)).values()
    residual = np.sqrt(1 + 0.5**2)
    assert np.std(verdict.draws.values) == pytest.approx(2 * residual / np.sqrt(1000), rel=0.3)
    ax = Figure().subplots()
    assert verdict.plot(ax) is ax
    assert sum(bar.get_height() for bar in ax.patches) == 60


@pytest.mark.parametrize("rows", [300, 6000])
def test_draws_are_close_to_converged_refits(rows, monkeypatch):
    effect = cg.estimate(ESTIMAND, study(rows, 5), cg.Weighting(LOGIT))
    quick = cg.refute(effect, THREE)
    monkeypatch.setattr(model, "fit_glms", lambda *a, **k: fit_glms(*a, **k | {"tolerance": 1e-12}))
    for name, exact in cg.refute(effect, THREE).items():
        errors = np.subtract(quick[name].draws.values, exact.draws.values)
        assert 0 < np.sqrt(np.mean(errors**2)) < 0.1 * effect.se


def test_any_two_shuffles_are_independent(effect):
    refitter = Refitter(effect, effect.sample, 1000, Trial(0, 0.05))
    runs = np.array([list(islice(refitter.shuffles(3), 12)) for _ in range(1500)])
    codes = runs @ [9, 3, 1]
    for other in (1, 10, 11):  # with the first permutation of draw 0, its second, and neither
        counts = pd.crosstab(codes[:, 0], codes[:, other]).to_numpy()
        assert counts.shape == (6, 6)
        assert stats.chisquare(counts.ravel()).pvalue > 0.01


def test_a_treatment_given_by_cluster_is_shuffled_by_cluster():
    data = study(2000, 0, "clusters", "whole clusters")
    effect = cg.estimate(ESTIMAND, data, cg.Regression(cg.Linear()), cluster="cluster")
    (verdict,) = cg.refute(effect, cg.checks.PlaceboTreatment(30)).values()
    assert "among clusters" in verdict.message
    assert np.std(verdict.draws.values) > 0.8 * effect.se


def test_known_scores_move_with_a_placebo():
    rng = np.random.default_rng(0)
    x = rng.normal(size=1500)
    data = pd.DataFrame({"x": x, "p": expit(x), "t": rng.random(1500) < expit(x)})
    data["y"] = 3 * x + data.t + rng.normal(size=1500)
    assert cg.refute(cg.estimate(estimand_for(["x"]), data, cg.Weighting("p")), FOUR).passed


def test_a_placebo_survives_trimming_above_the_treated_share():
    rng = np.random.default_rng(0)
    x = rng.normal(size=3000)
    data = pd.DataFrame(
        {"x": x, "t": rng.random(3000) < expit(1.5 * x - 3.5), "y": x + rng.normal(size=3000)}
    )
    effect = cg.estimate(estimand_for(["x"]), data, cg.Weighting(LOGIT, trim=0.1))
    assert data.t.mean() < 0.1
    assert cg.refute(effect, THREE)["placebo_treatment"].status == "passed"


def test_a_random_cause_joins_terms_that_the_user_listed():
    effect = cg.estimate(ESTIMAND, study(500, 0), cg.Weighting(cg.Logit(["a", "b", "group"])))
    assert np.std(cg.refute(effect, THREE)["random_common_cause"].draws.values) > 1e-4


def test_a_subset_may_lose_a_level():
    data = study(300, 0)
    data.loc[[data.t.idxmin(), data.t.idxmax()], "group"] = "south"
    assert cg.refute(cg.estimate(ESTIMAND, data), cg.checks.Subset(40))["subset"].status == "passed"


@pytest.mark.parametrize("value", ["0 * t", "0 * t + 3", "2 * t + 1.7e9"])
def test_equal_draws_have_a_defined_verdict(value):
    effect = cg.estimate(ESTIMAND, study(300, 0).eval(f"y = {value}"), cg.Weighting(LOGIT))
    for verdict in cg.refute(effect, FOUR).values():
        assert verdict.status == "passed"
        assert np.isfinite([verdict.statistic, verdict.p_value]).all()


def test_draws_that_cannot_be_fitted_are_counted():
    data = pd.DataFrame({"x": [1, 1, 1, 2, 2, 2], "t": [1, 0, 0, 1, 0, 0], "y": [5, 1, 3, 9, 4, 6]})
    checks = [cg.checks.PlaceboTreatment(20), cg.checks.RandomCommonCause(20)]
    verdicts = cg.refute(cg.estimate(estimand_for(["x"]), data, cg.Conditioning()), checks)
    assert "more could not be fitted" in verdicts["placebo_treatment"].message
    assert verdicts["random_common_cause"].status == "inconclusive"


@pytest.mark.parametrize(
    ("traits", "method"),
    [
        ([], cg.Weighting(LOGIT)),
        ([], cg.DoublyRobust(LOGIT, cg.Linear())),
        (["dose"], cg.Regression(cg.Linear())),
    ],
)
def test_simulated_outcomes_measure_the_bias_of_a_straight_model(traits, method):
    data = study(3000, 0, "bent", *traits)
    effect = cg.estimate(ESTIMAND, data, method)
    verdicts = cg.refute(effect, FOUR)
    assert verdicts.having("failed") == ("simulated_outcome",)
    assert verdicts["simulated_outcome"].statistic == pytest.approx(effect.value - 1, abs=0.12)


def test_the_seed_moves_the_draws_of_simulated_outcomes_and_not_the_bias():
    data = study(1500, 0, "bent", "binary")
    effect = cg.estimate(ESTIMAND, data, cg.Regression(cg.Logit()), scale="ratio")
    first, second = (
        cg.refute(effect, cg.checks.SimulatedOutcome(60), seed=seed)["simulated_outcome"]
        for seed in (0, 1)
    )
    assert first.draws != second.draws
    assert (first.statistic, first.p_value) == pytest.approx((second.statistic, second.p_value))
    drawn = np.log(first.draws.values).mean() - np.log(first.draws.expected)
    assert first.statistic == pytest.approx(drawn, abs=effect.se / 3)


@pytest.mark.parametrize("traits", [["steps"], ["bent", "binary"], ["bent", "dose"]])
def test_the_default_estimate_has_no_bias_on_its_own_model(traits):
    effect = cg.estimate(ESTIMAND, study(800, 0, *traits))
    (verdict,) = cg.refute(effect, cg.checks.SimulatedOutcome(2)).values()
    assert abs(verdict.statistic) < effect.se / 20


def test_a_learner_is_not_trained_again():
    trained = []

    class Counted(LinearRegression):
        def fit(self, x, y):
            trained.append(len(y))
            return super().fit(x, y)

    effect = cg.estimate(ESTIMAND, study(600, 0), cg.DoublyRobust(outcome=Counted()))
    trained.clear()
    assert cg.refute(effect).passed
    assert not trained


def test_chance_imbalance_is_not_taken_for_bias():
    for seed in range(15):
        data = study(1000, seed)
        effect = cg.estimate(ESTIMAND, data.assign(y=data.y + 2 * data.a**2), cg.Weighting(LOGIT))
        assert cg.refute(effect, [cg.checks.SimulatedOutcome(6), "balance"]).passed


def test_the_p_value_is_uniform_at_the_allowed_gap():
    gaps = np.random.default_rng(0).normal(0.7, 2, 2000)
    assert np.mean([p_beyond(gap, 0.7, 2) < 0.1 for gap in gaps]) == pytest.approx(0.1, abs=0.02)
