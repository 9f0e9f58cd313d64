"""Strata and subpopulations, against the linearisation of a difference of means done by hand."""

import json

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

import causalgraph as cg

ESTIMAND = cg.identify(cg.Graph("t -> y"), "t", "y")
METHOD = cg.Weighting(cg.Logit())
DESIGN = {"weights": "w", "cluster": "psu", "survey_strata": "stratum"}


@pytest.fixture(scope="module")
def data():
    rng, n = np.random.default_rng(1), 900
    frame = pd.DataFrame({"stratum": rng.integers(8, size=n), "psu": rng.choice(list("abc"), n)})
    frame["t"], frame["sex"], frame["x"] = rng.integers(2, size=(3, n))
    frame["w"] = rng.uniform(1, 5, n)
    frame["y"] = frame.t * frame.stratum / 4 + rng.normal(size=n)
    frame["inside"] = 1 * ((frame.psu != "a") | (frame.stratum > 3))
    return frame


def by_hand(data, kept, strata, cluster):
    influence = 0.0
    for arm, sign in ((0, -1), (1, 1)):
        w = data.w * kept * (data.t == arm)
        influence = influence + sign * w * (data.y - np.average(data.y, weights=w)) / w.sum()
    by_stratum = influence.groupby([strata, cluster]).sum().groupby(level=0)
    return np.sqrt((by_stratum.var() * by_stratum.size()).sum())


@pytest.mark.parametrize("method", [METHOD, cg.PartiallyLinear(cg.Linear(), cg.Linear())])
def test_clusters_are_nested_in_strata(data, method):
    effect = cg.estimate(ESTIMAND, data, method, **DESIGN)
    assert effect.se == pytest.approx(by_hand(data, 1, data.stratum, data.psu))
    assert (effect.df, effect.clusters) == (16, (24,))
    assert "24 clusters in 8 strata" in str(effect)


def test_without_clusters_each_row_is_one(data):
    keywords = {"weights": "w", "survey_strata": "stratum", "where": {"sex": 1}}
    effect = cg.estimate(ESTIMAND, dd.from_pandas(data, 2), METHOD, **keywords)
    assert effect.se == pytest.approx(by_hand(data, data.sex, data.stratum, data.index))
    assert effect.df == data.sex.sum() - 8


def test_a_subpopulation_keeps_all_clusters(data):
    expected = by_hand(data, data.inside, data.stratum, data.psu)
    for effect in (
        cg.estimate(ESTIMAND, data, METHOD, where={"inside": 1}, **DESIGN),
        cg.estimate(ESTIMAND, data, METHOD, by="inside", **DESIGN).groups[1],
        cg.estimate(
            ESTIMAND,
            data.assign(y=data.y.where(data.inside == 1)),
            METHOD,
            missing="drop",
            **DESIGN,
        ),
    ):
        assert (effect.se, effect.df) == pytest.approx((expected, 12))
    # This one has a single cluster in each of its strata.
    assert 0 in cg.estimate(ESTIMAND, data, METHOD, by="inside", **DESIGN).groups
    flat = data.assign(psu=data.psu + data.stratum.astype(str))
    effect = cg.estimate(ESTIMAND, flat, METHOD, where={"inside": 1}, weights="w", cluster="psu")
    assert effect.se == pytest.approx(by_hand(flat, flat.inside, 0 * flat.t, flat.psu))
    assert "20 clusters" in str(effect)


def test_a_longitudinal_survey_samples_units(data):
    design = cg.Longitudinal(cg.Graph("t -> y"), "id", "visit", "t", "y")
    once = data.assign(id=data.index, visit=0)
    visits = pd.concat([once, once.assign(visit=1, t=once.x)], ignore_index=True)
    for cluster, df in ((None, data.inside.sum() - 8), ("psu", 12)):
        keywords = {"survey_strata": "stratum", "cluster": cluster, "where": {"inside": 1}}
        effect = cg.estimate(design, visits, **keywords)
        assert (effect.df, effect.flow.rows["read"]) == (df, 1800)
    with pytest.raises(cg.DataError, match="changes within"):
        cg.estimate(design, visits.assign(x=visits.t), where={"x": 1})


def test_a_stratum_of_one_cluster_is_refused(data):
    lonely = data[(data.stratum != 5) | (data.psu == "b")]
    with pytest.raises(cg.DataError, match="only one cluster where stratum is 5"):
        cg.estimate(ESTIMAND, lonely, METHOD, **DESIGN)
    assert cg.estimate(ESTIMAND, lonely, METHOD, where={"stratum": {"max": 4}}, **DESIGN).df == 10


def test_several_columns_are_each_taken_in_turn(data):
    estimand = cg.identify(cg.Graph("x -> {t y}; t -> y"), "t", "y")
    effect = cg.estimate(estimand, data, by=["sex", "x"], **DESIGN)
    assert list(effect.groups) == [("sex", 0), ("sex", 1), ("x", 0), ("x", 1)]
    for column in ("sex", "x"):
        alone = cg.estimate(estimand, data, by=column, **DESIGN)
        assert effect.groups[column, 1].ci == alone.groups[1].ci
        assert effect.groups_p_values[column] == alone.groups_p_value
    assert list(json.loads(json.dumps(effect.to_dict()))["groups"])[-1] == "x = 1"
    assert len(effect.plot().get_yticklabels()) == 5
    assert "could not be run" not in str(cg.refute(effect))
