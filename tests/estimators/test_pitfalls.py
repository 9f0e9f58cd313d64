"""Faults that users of similar tools have met, tried on every adjusting method."""

import os
import subprocess
import sys

import numpy as np
import pandas as pd
import polars
import pyarrow
import pytest

import causalgraph as cg
from tests.simulations.studies import estimand_for

COVARIATES = ["a", "b", "group"]
ESTIMAND = estimand_for(COVARIATES)


def numbers(data, method, estimand=ESTIMAND, **keywords):
    effect = cg.estimate(estimand, data, method, **keywords)
    return [effect.value, effect.se, *effect.ci]


def same(expected):
    return pytest.approx(expected, rel=1e-6)


def test_labels_and_names_do_not_decide_ties(data):
    tied, method = data.round({"a": 0, "b": 0}), cg.Matching(replace=False)
    renamed = tied.rename(columns={"a": "z"}).assign(group=2 - data["group"].astype(int))
    found = numbers(renamed, method, estimand_for(["z", "b", "group"]), categorical=["group"])
    assert found == same(numbers(tied, method))


def test_dates_are_numbers(data, method):
    dated = data.assign(a=pd.Timestamp("2020-01-01") + pd.to_timedelta(data["a"] * 100, "D"))
    assert numbers(dated, method) == same(numbers(data, method))


def test_constant_and_repeated_columns_change_nothing(data, method):
    wider = data.assign(constant=0.1, twice=2.5 * data["a"], word="same")
    estimand = estimand_for([*COVARIATES, "constant", "twice", "word"])
    assert numbers(wider, method, estimand) == same(numbers(data, method))


@pytest.mark.parametrize(
    ("coded", "shown"),
    [
        (lambda t: t == 1, "True"),
        (lambda t: t + 1, "2"),
        (lambda t: t.map({0: "No", 1: "YES"}), "YES"),
        (
            lambda t: t.map({0: "control", 1: "Treated "}).where(
                t.index % 2 == 0, t.map({0: "Control", 1: "Treated"})
            ),
            "Treated",
        ),
        (lambda t: t.astype("Int8"), "1"),
        (lambda t: t.astype("boolean"), "True"),
        (lambda t: t.astype(str).astype("category"), "1"),
        (lambda t: t.astype(object), "1"),
    ],
)
def test_codings_of_the_treatment(data, coded, shown):
    effect = cg.estimate(ESTIMAND, data.assign(t=coded(data["t"])), target="att")
    assert effect.value == same(numbers(data, None, target="att")[0])
    assert f"t = {shown} against" in repr(effect)


def test_an_unclear_treatment_is_asked_about_and_the_target_follows_it(data, method):
    coloured = data.assign(t=data["t"].map({0: "red", 1: "blue"}))
    with pytest.raises(cg.DataError, match="Which is treated"):
        cg.estimate(ESTIMAND, coloured, method)
    assert numbers(coloured, method, treated="blue") == same(numbers(data, method))
    reverse = cg.estimate(ESTIMAND, coloured, method, control="blue", target="att")
    assert -reverse.value == same(cg.estimate(ESTIMAND, data, method, target="atc").value)


def test_polars_and_arrow_frames(data, method):
    data = data.assign(group=data["group"].astype(str), t=data["t"] == 1)
    expected = numbers(data, method, cluster="a")
    assert numbers(polars.from_pandas(data), method, cluster="a") == expected
    assert numbers(pyarrow.table(data), method, cluster="a") == expected


def test_rows_go_only_when_asked(data, method):
    gappy = data.copy()
    gappy.loc[:4, "a"], gappy.loc[3:9, "y"] = np.nan, np.nan
    with pytest.raises(cg.DataError, match=r"y \(7\) and a \(5\).*missing='drop'"):
        cg.estimate(ESTIMAND, gappy, method)
    effect = cg.estimate(ESTIMAND, gappy, method, missing="drop")
    assert (effect.n, effect.n_dropped) == (1490, 10)
    assert effect.value == same(numbers(data[10:], method)[0])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda d: d.assign(a=d["a"].where(d.index != 3, np.inf)), r"infinite values in a \(1\)"),
        (
            lambda d: d.assign(a=d["a"].astype(object).where(d.index != 17, "n/k")),
            "row 17 has 'n/k'",
        ),
        (lambda d: d.assign(a=d["a"].astype(str).where(d.index != 17, "x")), "row 17 has 'x'"),
        (lambda d: d.assign(y=d["y"].astype(str).where(d.index != 5, "lost")), "row 5 has 'lost'"),
        (lambda d: d.assign(a=[f"p{i}" for i in d.index]), "'a' has 1,500 .* row identifier"),
        (lambda d: d.assign(a=[[i] for i in d.index]), "one number or one word"),
        (lambda d: d.rename(columns={"group": "groups"}), "Did you mean 'groups'"),
        (lambda d: pd.concat([d, d["a"]], axis=1), "several columns named a"),
        (lambda d: d.assign(t=1), "only one level"),
        (lambda d: d.assign(t=(d.index == 0) * 1), "fewer than 2"),
        (lambda d: d[:0], "no rows"),
        (lambda d: d.assign(b=np.nan), "is complete"),
        (lambda d: d.to_dict(), "not a dict"),
    ],
)
def test_bad_data_are_refused_by_name(data, change, message):
    with pytest.raises(cg.DataError, match=message):
        cg.estimate(ESTIMAND, change(data), missing="drop")


def test_a_numbered_identifier_is_refused(data):
    with pytest.raises(cg.DataError, match=r"'patient_id'.*row identifier"):
        cg.estimate(estimand_for(["a", "patient_id"]), data.assign(patient_id=data.index + 100))


def test_the_frame_is_neither_changed_nor_depended_on(data, method):
    original = data.copy()
    effect = cg.estimate(ESTIMAND, data, method)
    pd.testing.assert_frame_equal(data, original)
    assert not data.attrs
    expected = cg.estimate(ESTIMAND, original, method)
    data.loc[:, "a"] = 0.0
    data["t"] = 1 - data["t"]
    pd.testing.assert_frame_equal(effect.balance(), expected.balance())
    assert effect.method.solve(effect.sample, effect.fit.task).contrast("difference")[0] == same(
        expected.value
    )


@pytest.mark.parametrize("target", ["ate", "att"])
@pytest.mark.parametrize("binary", [False, True])
def test_an_empty_adjustment_set_gives_the_difference_in_means(data, method, target, binary):
    data = data.assign(y=(data["y"] > 1) * 1) if binary else data
    control, treated = data.groupby("t")["y"].mean()
    value, se, *_ = numbers(data, method, estimand_for([]), target=target)
    assert value == pytest.approx(treated - control, abs=1e-8)
    assert se == pytest.approx(data.groupby("t")["y"].sem().pow(2).sum() ** 0.5, rel=0.02)


@pytest.mark.parametrize("target", ["ate", "att"])
@pytest.mark.parametrize("decided", [lambda d: d["b"] > 0.1, lambda d: d["group"] == 1])
def test_a_covariate_that_decides_the_treatment_is_named(data, method, decided, target):
    t = decided(data)
    with pytest.raises(cg.OverlapError, match=f"separated most by {t.name}"):
        cg.estimate(ESTIMAND, data.assign(t=t), method, target=target)


@pytest.mark.parametrize("method", [cg.Weighting(trim=0.1), cg.DoublyRobust(trim="optimal")])
@pytest.mark.parametrize("target", ["ate", "ato"])
def test_neither_trimming_nor_the_overlap_target_hides_separation(data, method, target):
    with pytest.raises(cg.OverlapError, match="separated most by b"):
        cg.estimate(ESTIMAND, data.assign(t=data["b"] > 0), method, target=target)


@pytest.mark.filterwarnings("ignore::causalgraph.CausalGraphWarning")
@pytest.mark.parametrize("kind", [cg.Weighting, cg.DoublyRobust, cg.Stratification])
def test_scores_of_exactly_zero_or_one(data, kind):
    score = cg.propensity(ESTIMAND, data).scores
    score[:20] = data["t"][:20]
    score[20:24] = 1 - data["t"][20:24]
    effect = cg.estimate(ESTIMAND, data.assign(e=score), kind(propensity="e"))
    assert (effect.n, effect.n_dropped) == (1496, 4)
    assert "less 4 whose score" in effect.population
    assert abs(effect.value - 1) < 4 * effect.se < 1
    assert effect.weights.max() < 50


def test_thin_strata_place_or_count_every_row(data):
    with pytest.warns(cg.CausalGraphWarning, match="strata that lack an arm"):
        effect = cg.estimate(ESTIMAND, data, cg.Stratification(300))
    strata = effect.strata
    rows = strata["n_treated"] + strata["n_control"]
    assert effect.n_dropped == rows[strata["value"].isna()].sum() > 0
    assert effect.n + effect.n_dropped == rows.sum() == len(data)
    assert "lack an arm" in effect.population
    assert effect.value == same((strata["share"] * strata["value"]).sum())
    assert np.isfinite(effect.se)


def test_hash_seeds_do_not_matter():
    script = (
        "import causalgraph as cg; from tests.simulations.studies import *;"
        "d = simulated(600, 1, bent=True, clusters=9).astype({'group': str, 'cluster': str});"
        "print(cg.estimate(SIMULATED, d, cluster='cluster', by='flag').to_dict())"
    )
    outputs = {
        subprocess.check_output(
            [sys.executable, "-c", script], env=os.environ | {"PYTHONHASHSEED": seed}
        )
        for seed in "12"
    }
    assert len(outputs) == 1


def test_the_balance_table_says_its_scale(data, method):
    table = cg.estimate(ESTIMAND, data, method).balance()
    assert "denominator" in repr(table)
    assert "denominator" in table._repr_html_()
    assert abs(table.loc["a", "smd_after"]) < abs(table.loc["a", "smd_before"]) / 2


def test_writing_to_the_array_behind_a_frame_changes_nothing(data):
    array = np.asfortranarray(data[["a", "b", "t", "y"]].to_numpy(float))
    frame = pd.DataFrame(array, columns=["a", "b", "t", "y"], copy=False)
    effect = cg.estimate(estimand_for("ab"), frame, cg.Weighting(cg.Logit()))
    array[:] = 0
    assert effect.method.solve(effect.sample, effect.fit.task).contrast("difference")[0] == same(
        effect.value
    )
