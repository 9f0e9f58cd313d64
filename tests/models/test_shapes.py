"""Confounding of shapes that a smooth curve misses, and columns as people really hold them."""

import copy
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow
import pytest
from sklearn.ensemble import RandomForestClassifier

import causalgraph as cg
from tests.simulations.studies import estimand_for, expit

ESTIMAND = estimand_for(["a", "b"])


def step_at_pension_age(rng, n):
    age = rng.integers(20, 90, n)
    t = rng.random(n) < expit(1.9 * (age >= 65) - 0.7)
    y = t + 3 * (age >= 65) + rng.normal(size=n)
    return pd.DataFrame({"a": age, "b": rng.normal(size=n), "t": t, "y": y})


def test_a_far_value_is_named_and_widens_the_interval(data):
    data.loc[7, "a"] = 4321
    with pytest.warns(cg.CausalGraphWarning, match="Row 7 has a = 4321"):
        effect = cg.estimate(ESTIMAND, data, cg.DoublyRobust(cg.Spline(), cg.Spline()))
    assert effect.ci[0] < 1 < effect.ci[1]


@pytest.mark.parametrize(
    "held",
    [
        lambda a: a.astype(object).where(a.index != 3, pd.NA),
        lambda a: a.astype(object).where(a.index != 3, ""),
        lambda a: a.map(Decimal).where(a.index != 3, None),
        lambda a: pd.to_datetime(a, unit="D").dt.date.where(a.index != 3, None),
        lambda a: pd.to_datetime(a, unit="D").astype("date32[pyarrow]").mask(a.index == 3),
        lambda a: pd.to_datetime(a, unit="D").astype("timestamp[us][pyarrow]").mask(a.index == 3),
    ],
)
def test_whole_numbers_stay_numbers_in_any_dtype(data, held):
    data["a"] = (20_000 + 10 * data["a"]).round().astype(int)
    found = cg.estimate(ESTIMAND, data.assign(a=held(data["a"])), missing="drop")
    assert found.value == pytest.approx(cg.estimate(ESTIMAND, data.drop(3)).value)


def test_columns_in_the_index_or_with_number_labels(data):
    expected = cg.estimate(ESTIMAND, data).value
    assert cg.estimate(ESTIMAND, data.set_index(["a", "t"])).value == expected
    assert cg.estimate(ESTIMAND, pyarrow.Table.from_pandas(data.set_index("a"))).value == expected
    numbered = cg.identify(cg.Graph("{0 1} -> {2 3}; 2 -> 3"), "2", "3")
    assert cg.estimate(numbered, pd.DataFrame(data[["a", "b", "t", "y"]].values)).value == expected


def test_an_index_that_is_a_quantity_is_no_identifier(data):
    named = data.rename(columns={"a": "body mass index"})
    found = cg.estimate(estimand_for(["body mass index", "b"]), named)
    assert found.value == pytest.approx(cg.estimate(ESTIMAND, data).value)


def test_a_constant_outcome_has_no_effect(data, method):
    effect = cg.estimate(ESTIMAND, data.assign(y=3.3), method)
    assert (effect.value, effect.p_value) == (0, 1)


def test_no_ratio_is_made_from_no_events(data, method):
    with pytest.raises(cg.MethodError, match="no row with t = 1 has y = 1"):
        cg.estimate(
            ESTIMAND, data.assign(y=(data["y"] > 1) * (1 - data["t"])), method, scale="ratio"
        )


def test_a_stray_code_does_not_make_a_dose(data):
    with pytest.raises(cg.DataError, match="9 in 3 rows"):
        cg.estimate(ESTIMAND, data.assign(t=data["t"].mask(data.index < 3, 9)))


def test_terms_that_leave_a_confounder_out_are_noted(data):
    assert "No given term holds b" in repr(
        cg.estimate(ESTIMAND, data, cg.Weighting(cg.Logit(["a"])))
    )
    assert not cg.estimate(ESTIMAND, data, cg.DoublyRobust(cg.Logit(["a"]))).notes


def test_a_noisy_learner_is_recalibrated_not_refused(data):
    with pytest.warns(cg.CausalGraphWarning, match="(?s)badly calibrated.*recalibrated"):
        effect = cg.estimate(ESTIMAND, data, cg.DoublyRobust(RandomForestClassifier(10)))
    assert abs(effect.value - cg.estimate(ESTIMAND, data).value) < effect.se
    assert copy.deepcopy(effect).value == effect.value


def test_one_category_of_many_levels_alone(data, method):
    data = data.assign(town=(data.index % 14).astype(str))
    expected = cg.estimate(estimand_for(["town"]), data, "conditioning")
    assert abs(cg.estimate(estimand_for(["town"]), data, method).value - expected.value) < 0.02


@pytest.mark.parametrize("method", [cg.DoublyRobust(folds=3), cg.Stratification(4)])
def test_row_order_does_not_matter_among_rows_that_differ_only_in_weight_or_cluster(data, method):
    data = data.assign(y=data["y"] > 1, w=np.exp(data["c"] / 3), site=data.index % 41)
    found, shuffled = (
        cg.estimate(estimand_for(["flag", "group"]), rows, method, weights="w", cluster="site")
        for rows in (data, data.sample(frac=1, random_state=0))
    )
    assert shuffled.value == pytest.approx(found.value)


def test_entropy_balancing_owns_up_to_a_bend_that_it_misses():
    data = step_at_pension_age(np.random.default_rng(0), 3000)
    with pytest.warns(cg.CausalGraphWarning, match="leaves some confounding"):
        effect = cg.estimate(ESTIMAND, data, "entropy_balancing")
    given = cg.estimate(ESTIMAND, data, cg.EntropyBalancing(["a", "b"]))
    assert (effect.value, effect.se) == (given.value, given.se)
    assert effect.ci[0] < 1 < given.ci[0]
