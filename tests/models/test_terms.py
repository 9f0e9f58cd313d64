"""Terms as textbooks write them."""

import numpy as np
import pytest

import causalgraph as cg
from causalgraph.models.basis import read_terms
from tests.simulations.blanks import ESTIMAND, keywords, study


@pytest.mark.parametrize("text", ["a^2:b", "b * a ^ 2", "I(a^2):b", "a**2*b", "I(a*a):b", "a:b:a"])
def test_spellings_agree(text):
    assert read_terms([text], ["a", "b"]) == (("a", "a", "b"),)


def test_a_name_is_not_taken_apart():
    assert read_terms(["m^2", "t:1*m^2"], ["m^2", "t:1"]) == (("m^2",), ("m^2", "t:1"))


@pytest.mark.parametrize(
    "text", ["a^7", "a^0", "a^0.5", "a^" + "9" * 5000, "a:", "log(a)", "a^2^2"]
)
def test_other_text_is_refused(text):
    with pytest.raises(cg.MethodError):
        read_terms([text], ["a"])


def test_a_product_with_the_treatment_makes_one_equation():
    data = study("linear", 400, 0, blanks=False)
    model = cg.Linear(["t", "x", "x^2", "z", "g", "t:x"])
    columns = [data.t, data.t * data.x, data.x, data.x**2, data.z, *(data.g == k for k in "abc")]
    coef = np.linalg.lstsq(np.array(columns, float).T, data.y)[0]
    effect = cg.estimate(ESTIMAND, data, cg.Regression(model))
    assert effect.value == pytest.approx(coef[0] + coef[1] * data.x.mean())
    assert "x*x" in effect.balance().index
    robust = cg.estimate(ESTIMAND, data, cg.DoublyRobust(cg.Logit(), model))
    assert abs(robust.value - effect.value) < effect.se
    assert "could not be run" not in str(cg.refute(robust))
    assert cg.sensitivity(robust, "x").robustness_value > 0
    with pytest.raises(cg.MethodError, match="Only a model of the outcome"):
        cg.estimate(ESTIMAND, data, cg.Weighting(cg.Logit(["t:x"])))
    timed, method = study("survival", 400, 0, blanks=False), cg.Regression(cg.Logit(model.terms))
    assert np.isfinite(cg.estimate(ESTIMAND, timed, method, **keywords("survival")).se)
