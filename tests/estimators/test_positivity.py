import re

import numpy as np
import pandas as pd
import pytest

import causalgraph as cg
from tests.simulations.studies import estimand_for, expit

pytestmark = pytest.mark.filterwarnings("ignore::causalgraph.CausalGraphWarning")


@pytest.mark.parametrize("shift", [0, -4])
@pytest.mark.parametrize(
    "method", [cg.Matching(), cg.Regression(), cg.Stratification(), cg.Weighting(cg.Logit())]
)
def test_each_remedy_of_a_refusal_works(method, shift):
    rng = np.random.default_rng(3)
    x = rng.normal(size=1500)
    t = 1 * (rng.random(1500) < expit(4 * x + shift))
    data, estimand = (
        pd.DataFrame({"x": x, "t": t, "y": t + x + rng.normal(size=1500)}),
        estimand_for("x"),
    )
    with pytest.raises(cg.OverlapError, match="These would work") as refusal:
        cg.estimate(estimand, data, method)
    for remedy in str(refusal.value).partition("population: ")[2].split("; "):
        name, trim, target = re.match(
            r"(?:(\w+)\((?:trim=([\d.]+))?\))?(?: with )?(?:target='(\w+)')?", remedy
        ).groups()
        other = getattr(cg, name)(trim=trim and float(trim)) if name else method
        assert abs(cg.estimate(estimand, data, other, target=target).value - 1) < 1


def test_an_overfitted_score_is_not_taken_for_a_lack_of_overlap():
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.normal(size=(200, 60))).add_prefix("x")
    data["t"] = rng.random(200) < expit(1.3 * data.x0)
    data["y"] = rng.normal(size=200)
    effect = cg.estimate(estimand_for(data.columns[:60]), data, cg.Weighting(cg.Logit()))
    assert (abs(effect.propensity.scores - 0.5) > 0.49).mean() > 0.02
    assert effect.overlap().unsupported < 0.01


def test_fixed_effects_without_overlap_are_sent_to_the_method_for_them():
    rng, unit = np.random.default_rng(0), np.arange(400) // 10
    t = np.where(unit < 20, rng.integers(2, size=400), 0)
    data = pd.DataFrame({"unit": unit, "t": t, "y": t + unit / 10 + rng.normal(size=400)})
    with pytest.raises(cg.OverlapError, match=r"PartiallyLinear\(\)"):
        cg.estimate(estimand_for(["unit"]), data, categorical=["unit"])


@pytest.mark.parametrize("method", [cg.EntropyBalancing(), cg.DoublyRobust()])
def test_two_nearly_equal_times_are_both_adjusted_for(method):
    rng = np.random.default_rng(0)
    start, length = 1.7e9 + rng.uniform(0, 6e7, 2000), rng.uniform(0, 600, 2000)
    t = 1 * (rng.random(2000) < expit(length / 200 - 1.5))
    data = pd.DataFrame({"a": start, "b": start + length, "t": t})
    data["y"] = t + length / 100 + rng.normal(size=2000)
    assert cg.estimate(estimand_for("ab"), data, method).value == pytest.approx(1, abs=0.2)
