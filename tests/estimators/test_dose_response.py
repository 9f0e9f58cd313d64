"""A treatment with three levels, whose effects differ between the rows that get each."""

import json

import numpy as np
import pandas as pd
import pytest

import causalgraph as cg
from tests.simulations.doses import ESTIMAND, Levels
from tests.simulations.studies import estimand_for

DATA = Levels().draw(3000, 0)
METHODS = [
    cg.DoublyRobust(),
    cg.DoublyRobust(cg.Logit(), cg.Linear(), folds=2),
    cg.Weighting(),
    cg.Regression(),
    cg.EntropyBalancing(),
    cg.Conditioning(bins={"x": 4, "z": 2}),
    cg.Stratification(),
    cg.Matching(),
]


def gap(data, method, **options):
    return cg.estimate(ESTIMAND, data, method, treated="b", control="a", **options)


@pytest.mark.filterwarnings("ignore::causalgraph.CausalGraphWarning")
@pytest.mark.parametrize("method", METHODS, ids=lambda method: method.name)
def test_the_third_level_stays_in_the_target(method):
    # Among the rows with a or b alone, the effect is 1.13 and not 1.
    if not method.takes_many_arms:
        with pytest.raises(cg.MethodError, match="'c'"):
            gap(DATA, method)
        with pytest.raises(cg.MethodError, match="DoublyRobust"):
            cg.dose_response(ESTIMAND, DATA, method=method)
        return
    effect = gap(DATA, method)
    assert effect.n == len(DATA)
    assert abs(effect.value - 1) < 3 * effect.se + 0.1 * isinstance(method, cg.Conditioning)
    assert effect.balance()["smd_after"].abs().max() < 0.15
    assert len(effect.overlap().table) == 3
    means = cg.dose_response(ESTIMAND, DATA, method=method)
    assert means.table["value"].diff()["b"] == pytest.approx(effect.value, abs=0.03)
    assert means.balance()["smd_after"].abs().max() < 0.15


@pytest.mark.filterwarnings("ignore::causalgraph.CausalGraphWarning")
@pytest.mark.parametrize("method", METHODS, ids=lambda method: method.name)
def test_the_effect_on_one_level(method):
    effect = gap(DATA, method, target="att")
    truth = 1 + DATA.x[DATA.t == "b"].mean()
    assert abs(effect.value - truth) < 3 * effect.se + 0.1 * isinstance(method, cg.Conditioning)


@pytest.mark.parametrize("method", ["doubly_robust", "weighting", "regression"])
def test_means_equal_the_adjustment_formula(method):
    table = cg.dose_response(estimand_for(["g"]), DATA, method=method).table
    cells = DATA.groupby(["g", "t"]).y.mean().unstack()
    np.testing.assert_allclose(
        table["value"], DATA.g.value_counts(normalize=True) @ cells, atol=1e-3
    )


def test_labels_and_their_order_change_nothing():
    table = cg.dose_response(ESTIMAND, DATA).table
    assert (abs(table["value"] - Levels().truth()[2:]) < 3 * table["se"]).all()
    coded = DATA.assign(t=DATA.t.map({"a": 2, "b": 0, "c": 1}))
    np.testing.assert_allclose(
        cg.dose_response(ESTIMAND, coded, at=[2, 0, 1]).table, table, atol=2e-3
    )
    effect = cg.estimate(ESTIMAND, coded, treated=0, control=2)
    assert effect.value == pytest.approx(gap(DATA, None).value)


def test_balance_and_overlap_by_level():
    means = cg.dose_response(ESTIMAND, DATA, method=cg.EntropyBalancing())
    before = (DATA.groupby("t").x.mean() - DATA.x.mean()) / DATA.x.std(ddof=0)
    np.testing.assert_allclose(means.balance().xs("x", level="term")["smd_before"], before)
    np.testing.assert_allclose(means.balance()["smd_after"], 0, atol=1e-6)
    overlap = means.overlap()
    assert overlap.table["rows"].to_dict() == DATA.t.value_counts().to_dict()
    assert (overlap.table["effective_size"] < overlap.table["rows"]).all()
    assert len(overlap.plot().patches) == 3
    assert [label.get_text() for label in means.plot().get_xticklabels()] == ["a", "b", "c"]
    assert json.loads(json.dumps(means.to_dict()))["table"][1]["at"] == "b"


def test_a_level_that_some_rows_cannot_get():
    data = DATA.assign(t=DATA.t.mask((DATA.t == "c") & (DATA.g == 0), "a"))
    with pytest.raises(cg.OverlapError, match="by g"):
        cg.dose_response(ESTIMAND, data)
    with pytest.raises(cg.OverlapError):
        cg.estimate(ESTIMAND, data, treated="c", control="a")
    assert abs(gap(data, None).value) < 2
    assert list(cg.dose_response(ESTIMAND, data, at=["b", "a"]).table.index) == ["b", "a"]


def test_a_level_without_events_keeps_an_interval():
    data = pd.DataFrame({"t": list("abc") * 40, "y": [0, 0, 1, 0, 1, 1] * 20})
    table = cg.dose_response(estimand_for([]), data).table
    assert table.loc["a", "high"] == pytest.approx(0.09, abs=0.01)  # Wilson's, for 0 of 40
    assert table["low"].min() >= 0 and table["high"].max() <= 1


def test_unknown_levels():
    with pytest.raises(cg.DataError, match="Its levels are 'a'"):
        cg.dose_response(ESTIMAND, DATA, at=["d"])
    with pytest.raises(cg.DataError, match="Name the two"):
        cg.estimate(ESTIMAND, DATA)
