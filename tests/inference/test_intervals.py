"""The named exceptions to Wald's interval, and the test that estimates are equal."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.linear_model import Ridge

import causalgraph as cg
from causalgraph.inference.intervals import equality_p_value
from tests.simulations.studies import estimand_for, expit

pytestmark = pytest.mark.filterwarnings("ignore::causalgraph.CausalGraphWarning")


def bent(rows, seed, bend=1.0):
    rng = np.random.default_rng(seed)
    x = rng.uniform(-2, 2, rows)
    t = 1 * (rng.random(rows) < expit(0.5 * x + bend * (x * x - 1.3) / 2))
    return pd.DataFrame({"x": x, "t": t, "y": t + x + bend * x * x + rng.normal(size=rows)})


def test_few_events_get_newcombes_interval():
    data = pd.DataFrame({"t": np.repeat([0, 1], 2000), "y": 0})
    data.loc[[0, 1, *range(2000, 2009)], "y"] = 1
    effect = cg.estimate(estimand_for([]), data)
    (low0, high0), (low1, high1) = (
        stats.binomtest(events, 2000).proportion_ci(method="wilson") for events in (2, 9)
    )
    below, above = np.hypot(0.0045 - low1, high0 - 0.001), np.hypot(high1 - 0.0045, 0.001 - low0)
    assert effect.interval == "Newcombe"
    assert effect.ci == pytest.approx((0.0035 - below, 0.0035 + above), abs=1e-5)


def test_a_straight_method_on_bent_confounding_gets_the_bias_corrected_interval():
    with pytest.warns(cg.CausalGraphWarning, match="DoublyRobust removes such bias"):
        effect = cg.estimate(estimand_for("x"), bent(2000, 0), cg.EntropyBalancing())
    assert effect.interval == "bias-corrected"
    assert [caveat.category for caveat in effect.caveats] == ["bias"]
    assert effect.ci[0] < 1 < effect.value - 4 * effect.se and effect.value <= effect.ci[1]
    assert cg.estimate(estimand_for("x"), bent(2000, 0, 0), "entropy_balancing").interval == "Wald"


@pytest.mark.parametrize("method", [cg.EntropyBalancing(), cg.Regression(Ridge(alpha=100))])
def test_it_covers_under_a_slight_bias(method):
    found = [cg.estimate(estimand_for("x"), bent(400, s, 0.4), method).ci for s in range(120)]
    assert np.mean([low < 1 < high for low, high in found]) > 0.9


def test_the_test_of_equal_estimates_is_welchs():
    rng = np.random.default_rng(0)
    groups = [rng.normal(0, scale, size) for scale, size in [(1, 6), (3, 12), (2, 9)]]
    values, errors = (np.array([f(each) for each in groups]) for f in (np.mean, stats.sem))
    found = equality_p_value(values, errors, np.array([5, 11, 8]))
    precision = errors**-2
    noise = ((1 - precision / precision.sum()) ** 2 / [5, 11, 8]).sum()
    between = precision @ (values - np.average(values, weights=precision)) ** 2 / 2
    assert found == pytest.approx(stats.f.sf(between / (1 + noise / 4), 2, 8 / (3 * noise)))
    pair = equality_p_value(values[:2], errors[:2], np.array([5, 11]))
    assert pair == pytest.approx(stats.ttest_ind(*groups[:2], equal_var=False).pvalue)
