"""Sensitivity against PySensemakr 0.0.8 and statsmodels 0.15.0, and against brute force."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from scipy import stats

import causalgraph as cg
from causalgraph.refutation.sensitivity.rosenbaum import largest_gamma
from tests.simulations.refutation import ESTIMAND, study

DARFUR = pd.read_csv(Path(__file__).parents[2] / "examples" / "darfur" / "darfur.csv")
COVARIATES = ["age", "farmer_dar", "herder_dar", "pastvoted", "hhsize_darfur", "female"]


def darfur(covariates, outcome, method, **keywords):
    ends = "directlyharmed", outcome
    graph = cg.Graph([*((name, end) for name in covariates for end in ends), ends])
    return cg.estimate(cg.identify(graph, *ends), DARFUR, method, **keywords)


@pytest.mark.parametrize("method", ["regression", "weighting"])
def test_darfur_whatever_the_method(method):
    found = cg.sensitivity(darfur(COVARIATES, "peacefactor", method), "female")
    assert found.robustness_value == pytest.approx(0.07191008789, abs=1e-8)
    assert found.robustness_value_alpha == pytest.approx(0.0193385936, abs=2e-4)
    assert found.bounds.loc[3].tolist() == pytest.approx([0.007744735, 0.39363193, 0.01258421])
    assert found.gamma is None
    assert "7.2%" in found.sentence()
    assert "least-squares regression" in " ".join(repr(found).split())
    assert json.loads(json.dumps(found.to_dict(), allow_nan=False))["bounds"][0]["multiple"] == 1
    ax = Figure().subplots()
    assert found.plot(ax) is ax


def test_darfur_with_486_villages():
    effect = darfur([*COVARIATES, "village"], "peacefactor", cg.Regression(cg.Linear(COVARIATES)))
    found = cg.sensitivity(effect, "female")
    assert found.robustness_value == pytest.approx(0.1387763539, abs=1e-7)
    assert found.bounds["value"].tolist() == pytest.approx([0.07522027, 0.05291517, 0.03039602])


@pytest.mark.parametrize("scale", ["ratio", "difference", "odds_ratio"])
@pytest.mark.parametrize(
    ("outcome", "expected"),
    [("peace_formerenemies", 1.484460471), ("gos_soldier_execute", 1.469332355)],
)
def test_the_e_value_is_of_the_risk_ratio_on_every_scale(outcome, expected, scale):
    found = cg.sensitivity(darfur(["female", "pastvoted"], outcome, "conditioning", scale=scale))
    assert found.e_value == pytest.approx(expected)
    assert 1 <= found.e_value_interval < found.e_value


@pytest.mark.parametrize("traits", [[], ["dose"]])
def test_the_bias_formula_gives_what_adding_the_confounder_does(traits):
    data = study(600, 0, *traits)
    estimand = cg.identify(cg.Graph("b -> {t y}; t -> y"), "t", "y")
    regression = cg.sensitivity(cg.estimate(estimand, data, weights="weight")).regression

    def fit(column, names):
        root = np.sqrt(data[["weight"]].to_numpy())
        return np.linalg.lstsq(data[names].assign(one=1) * root, data[column] * root[:, 0])[:2]

    r2_treatment = 1 - fit("t", ["b", "a"])[1] / fit("t", ["b"])[1]
    r2_outcome = 1 - fit("y", ["t", "b", "a"])[1] / fit("y", ["t", "b"])[1]
    assert regression.moved(r2_treatment, r2_outcome) == pytest.approx(
        fit("y", ["t", "b", "a"])[0][0]
    )
    assert regression.moved(*[regression.robustness()] * 2) == pytest.approx(0, abs=1e-9)


def test_clusters_lower_the_robustness_of_the_interval():
    data = study(1000, 0, "clusters", "whole clusters")
    plain, clustered = (
        cg.sensitivity(cg.estimate(ESTIMAND, data, cluster=name)) for name in (None, "cluster")
    )
    assert clustered.robustness_value == plain.robustness_value
    assert clustered.robustness_value_alpha < plain.robustness_value_alpha - 0.03


def test_benchmarks(effect):
    assert cg.sensitivity(effect).bounds is None
    one, both = (cg.sensitivity(effect, each).bounds for each in ("group", ["group", "b"]))
    assert (both["r2_treatment"] > one["r2_treatment"]).all()
    with pytest.raises(cg.MethodError, match="Did you mean 'group'"):
        cg.sensitivity(effect, "groups")
    strong = cg.estimate(ESTIMAND, study(1000, 0, "poor overlap"), target="ato")
    found = cg.sensitivity(strong, "a")
    assert len(found.bounds) < 3
    assert np.isfinite(found.bounds.to_numpy()).all()
    assert "None can be" in repr(found)


def test_what_has_no_sensitivity():
    data = study(300, 0)
    with pytest.raises(cg.DataError, match="exactly"):
        cg.sensitivity(cg.estimate(ESTIMAND, data.assign(y=data.t + data.a)))
    with pytest.raises(cg.MethodError, match="instrument"):
        cg.sensitivity(cg.estimate(cg.identify(cg.Graph("z -> t -> y; t <-> y"), "t", "y"), data))


def test_gamma_is_where_the_bound_on_the_p_value_reaches_the_level():
    rng = np.random.default_rng(0)
    differences = rng.normal(0.6, 1, 300).round(1)
    gamma = largest_gamma(differences, 0.95)
    differences = differences[differences != 0]
    ranks = stats.rankdata(np.abs(differences))
    worst_case = (rng.random((10_000, len(ranks))) < gamma / (1 + gamma)) @ ranks
    assert np.mean(worst_case >= ranks[differences > 0].sum()) == pytest.approx(0.05, abs=0.012)
    assert largest_gamma(-differences, 0.95) == largest_gamma(np.zeros(5), 0.95) == 1


def test_gamma_comes_from_the_effects_pairs():
    data = study(600, 0)

    def gamma(frame, method, **keywords):
        return cg.sensitivity(cg.estimate(ESTIMAND, frame, method, **keywords)).gamma

    paired = cg.Matching(replace=False)
    pairs = cg.estimate(ESTIMAND, data, paired).pairs
    differences = data.y[pairs["treated"]].to_numpy() - data.y[pairs["control"]].to_numpy()
    assert gamma(data, paired) == pytest.approx(largest_gamma(differences, 0.95))
    assert gamma(data.assign(y=-data.y), paired) == pytest.approx(gamma(data, paired))
    relabelled = data.sample(frac=1, random_state=0).set_axis(["same"] * len(data))
    assert gamma(relabelled, cg.Matching(k=2)) == gamma(data, cg.Matching(k=2)) > 2
    assert gamma(data, paired, cluster="cluster") is None
