"""Each small-sample correction, against a number or a rate that it is needed for."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import causalgraph as cg
from tests.simulations.studies import SIMULATED, estimand_for, simulated

pytestmark = pytest.mark.filterwarnings("ignore::causalgraph.CausalGraphWarning")
PLAIN = estimand_for([])


def two_groups(rng, sizes):
    t = np.repeat([0, 1], sizes)
    return pd.DataFrame({"t": t, "y": rng.normal(size=len(t))})


def mean_variance_over_true(effects):
    return np.mean([each.se**2 for each in effects]) / np.var([each.value for each in effects])


def test_hc2_is_welchs_standard_error():
    data = two_groups(np.random.default_rng(0), [5, 14])
    effect = cg.estimate(PLAIN, data)
    assert effect.se == pytest.approx(np.hypot(*data.groupby("t").y.sem()))
    variances = np.array([1 / 5, 1 / 14])
    assert effect.df == pytest.approx(variances.sum() ** 2 / (variances**2 / [4, 13]).sum())


@pytest.mark.parametrize("cluster", [None, "site"])
def test_the_variance_is_exactly_unbiased_for_weighted_means(cluster):
    """Its expectation is its sum over outcomes that are 1 in one row and 0 in the rest."""
    data = two_groups(np.random.default_rng(0), [8, 8])
    data = data.assign(w=1.4 ** (data.index % 8), site=np.repeat(np.arange(6), [1, 2, 5] * 2))
    effects = [
        cg.estimate(PLAIN, data.assign(y=2.0 * (data.index == row)), weights="w", cluster=cluster)
        for row in data.index
    ]
    expected, true = (sum(getattr(e, name) ** 2 for e in effects) for name in ("se", "value"))
    assert expected == pytest.approx(true)


def test_equal_clusters_treated_whole_give_the_t_test_of_their_means():
    data = two_groups(np.random.default_rng(0), [40, 40]).assign(site=lambda d: d.index // 10)
    effect = cg.estimate(PLAIN, data, cluster="site")
    test = stats.ttest_ind(*data.groupby("site").y.mean().to_numpy().reshape(2, 4))
    assert (effect.df, effect.p_value) == pytest.approx((6, test.pvalue))


def test_heavy_tails_cost_degrees_of_freedom():
    data = two_groups(np.random.default_rng(0), [200, 200])
    assert cg.estimate(PLAIN, data).df > 300
    assert cg.estimate(PLAIN, data.assign(y=np.exp(2 * data.y))).df < 20


def test_given_terms_get_a_normal_interval_only_from_large_arms():
    method, rng = cg.Weighting(cg.Logit()), np.random.default_rng(0)
    large, small, tiny = (two_groups(rng, [size, 100]) for size in (60, 20, 5))
    assert cg.estimate(PLAIN, large, method).df == np.inf
    assert cg.estimate(PLAIN, small, method).df < 30
    assert cg.estimate(PLAIN, tiny, method).se == pytest.approx(cg.estimate(PLAIN, tiny).se)


def test_covariates_shared_by_a_cluster_use_clusters_up():
    def effect(rng):
        site = np.arange(120) // 10
        shared = pd.DataFrame(rng.normal(size=(12, 3))[site], columns=["a", "b", "c"])
        data = shared.assign(t=site % 2, y=rng.normal(size=12)[site], site=site)
        method = cg.Regression(cg.Linear(), pooled=True)
        try:
            return cg.estimate(estimand_for("abc"), data, method, cluster="site")
        except cg.OverlapError:
            return None

    effects = [each for seed in range(300) if (each := effect(np.random.default_rng(seed)))]
    assert 0.75 < mean_variance_over_true(effects) < 1.3


def test_a_flexible_outcome_models_leverage_is_restored():
    method = cg.Regression(cg.Spline())
    effects = []
    for seed in range(300):
        rng = np.random.default_rng(seed)
        data = pd.DataFrame(rng.normal(size=(50, 6)), columns=list("abcdef"))
        data = data.assign(t=data.index % 2, y=rng.normal(size=50))
        effects.append(cg.estimate(estimand_for("abcdef"), data, method))
    assert 0.88 < mean_variance_over_true(effects) < 1.3


def test_half_of_a_rows_pull_on_its_own_score_is_counted():
    method = cg.Weighting(cg.Spline())
    effects = [cg.estimate(SIMULATED, simulated(120, 1000 + seed), method) for seed in range(300)]
    assert 0.95 < np.mean([each.se for each in effects]) / np.std([e.value for e in effects]) < 1.05


def test_a_row_alone_in_its_cell_is_given_the_pooled_variance():
    def effect(rng):
        data = pd.DataFrame({"g": np.arange(200) // 10, "y": rng.normal(size=200)})
        data["t"] = data.index % 10 < np.where(data.g < 10, 1, 5)
        return cg.estimate(estimand_for("g"), data, cg.Conditioning(), categorical=["g"])

    effects = [effect(np.random.default_rng(seed)) for seed in range(200)]
    assert 0.8 < mean_variance_over_true(effects) < 1.3
