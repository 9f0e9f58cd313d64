"""Sensitivity against PySensemakr 0.0.8 and statsmodels 0.15.0, and against brute force."""

import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from scipy import stats

import causalgraph as cg
from causalgraph.refutation.sensitivity import largest_gamma
from tests.simulations.refutation import ESTIMAND, confounded, study
from tests.simulations.studies import estimand_for, expit

DARFUR = pd.read_csv(Path(__file__).parents[2] / "examples" / "darfur" / "darfur.csv")
COVARIATES = ["age", "farmer_dar", "herder_dar", "pastvoted", "hhsize_darfur", "female"]


def darfur(covariates, outcome, method, **keywords):
    ends = "directlyharmed", outcome
    graph = cg.Graph([*((name, end) for name in covariates for end in ends), ends])
    return cg.estimate(cg.identify(graph, *ends), DARFUR, method, **keywords)


@pytest.mark.parametrize("method", ["regression", "weighting"])
def test_darfur_where_least_squares_reproduces_the_effect(method):
    found = cg.sensitivity(darfur(COVARIATES, "peacefactor", method), "female")
    assert found.robustness_value == pytest.approx(0.07191008789, abs=1e-8)
    assert found.robustness_value_alpha == pytest.approx(0.0193385936, abs=2e-4)
    assert found.bounds.loc[3].tolist() == pytest.approx([0.007744735, 0.39363193, 0.01258421])
    assert (found.gamma, found.basis) == (None, "least_squares")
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
    method = cg.Regression(cg.Linear(), pooled=True)
    regression = cg.sensitivity(cg.estimate(estimand, data, method, weights="weight")).bound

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
        cg.sensitivity(cg.estimate(ESTIMAND, data, cg.Regression(cg.Linear()), cluster=name))
        for name in (None, "cluster")
    )
    assert clustered.robustness_value == pytest.approx(plain.robustness_value, abs=1e-12)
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


@pytest.mark.parametrize("method", [cg.Regression(cg.Linear()), cg.PartiallyLinear()])
def test_a_benchmark_that_others_determine_stands_for_them_all(method):
    data = study(1500, 0)
    data = data.join(pd.get_dummies(data.group, dtype=int)).assign(twin=12 * data.a, zero=0)

    def found(names, benchmark):
        return cg.sensitivity(cg.estimate(estimand_for(names.split()), data, method), benchmark)

    dummy, category = found("a b east north west", "west"), found("a b group", "group")
    assert dummy.benchmark == ("west", "east", "north")
    assert "includes east and north" in " ".join(dummy.notes)
    pd.testing.assert_frame_equal(dummy.bounds, category.bounds, rtol=1e-3)
    assert found("a b east north west", "a").benchmark == ("a",)
    assert found("a b twin", "a").benchmark == ("a", "twin")
    assert found("a b zero", "zero").benchmark == ("zero",)


def test_a_linear_estimate_keeps_its_terms_and_its_fixed_effects():
    data, terms = study(1500, 0, "bent"), ["a", "b", "b*b", "cluster"]
    estimand = estimand_for(["a", "b", "cluster"])
    found = []
    for method in [
        cg.Regression(cg.Linear(terms), pooled=True),
        cg.PartiallyLinear(cg.Linear(terms), cg.Linear(terms)),
    ]:
        effect = cg.estimate(estimand, data, method, categorical=["cluster"])
        found.append(cg.sensitivity(effect, "b"))
        assert found[-1].basis == "least_squares"
        assert found[-1].to_dict()["coefficient"] == pytest.approx(effect.value)
    pd.testing.assert_frame_equal(found[0].bounds, found[1].bounds)


@pytest.mark.parametrize(
    ("method", "keywords"),
    [
        (None, {}),
        (None, {"target": "att", "weights": "weight"}),
        (cg.Weighting(), {"target": "atc"}),
        (None, {"target": "ato"}),
        (cg.PartiallyLinear(), {}),
    ],
)
def test_the_general_bound_has_the_true_moments(method, keywords):
    data = confounded(12_000, 0)
    effect = cg.estimate(estimand_for(["x", "u"]), data, method, **keywords)
    bound, e = cg.sensitivity(effect).bound, data.score
    tilt = {"ate": 1 + 0 * e, "att": e, "atc": 1 - e}.get(effect.target, e * (1 - e))
    assert (bound.basis, bound.difference) == ("riesz", pytest.approx(effect.value))
    true_nu2 = (tilt**2 / (e * (1 - e))).mean() / tilt.mean() ** 2
    assert bound.sigma2 * bound.nu2 == pytest.approx(true_nu2, rel=0.07)  # σ² is 1


@pytest.mark.parametrize("keywords", [{}, {"scale": "ratio"}, {"target": "ato"}])
def test_a_confounder_moves_the_effect_no_further_than_the_bound(keywords):
    data = confounded(20_000, 1)
    long, short = (cg.estimate(estimand_for(n), data, **keywords) for n in (["x", "u"], ["x"]))
    with_u, without = (cg.sensitivity(each).bound for each in (long, short))
    moved = without.moved(1 - without.nu2 / with_u.nu2, 1 - with_u.sigma2 / without.sigma2)
    assert moved < long.value < short.value


@pytest.mark.parametrize("target", ["ate", "att"])
def test_the_worst_confounder_of_a_known_strength_reaches_the_bound(target):
    rng, rows = np.random.default_rng(0), 40_000
    x, u = rng.uniform(-2, 2, rows), rng.choice([-1, 1], rows)
    short = expit(0.5 * x**2 - 1)
    long = short + 0.6 * u * short * (1 - short)
    t = 1 * (rng.random(rows) < long)

    def representer(t, e):
        tilt = e / e.mean() if target == "att" else 1
        return tilt * (t / e - (1 - t) / (1 - e))

    def hidden(t):  # the bound is sharp where this follows the representer's error
        return 0.5 * (representer(t, short) - representer(t, long))

    y = t + x**2 + hidden(t) + rng.normal(size=rows)
    truth = np.average(1 + hidden(1) - hidden(0), weights=long if target == "att" else None)
    r2_treatment = 1 - np.mean(representer(t, short) ** 2) / np.mean(representer(t, long) ** 2)
    r2_outcome = 1 - 1 / (1 + hidden(t).var())
    effect = cg.estimate(estimand_for(["x"]), pd.DataFrame({"x": x, "t": t, "y": y}), target=target)
    bias = effect.value - cg.sensitivity(effect).bound.moved(r2_treatment, r2_outcome)
    assert bias == pytest.approx(1 - truth, rel=0.07)
    assert effect.value - truth == pytest.approx(bias, abs=3 * effect.se)
    assert bias > 10 * effect.se


@pytest.mark.parametrize(
    ("traits", "method", "keywords"),
    [
        (["binary"], None, {"scale": "odds_ratio"}),
        (["binary"], cg.Matching(), {"scale": "ratio", "target": "att"}),
        (["binary", "dose"], None, {"scale": "ratio", "treated": 0.5, "control": -0.5}),
        (["dose"], None, {}),
        (["clusters"], cg.DoublyRobust(trim=0.15), {"cluster": "cluster"}),
        ([], None, {"by": "group"}),
        ([], cg.Weighting(), {"missing": "weight"}),
    ],
)
def test_the_general_bound_starts_at_the_reported_effect(traits, method, keywords):
    data = study(1500, 0, "bent", *traits)
    if "missing" in keywords:
        data.loc[::9, "y"] = np.nan
    whole = cg.estimate(ESTIMAND, data, method, **keywords)
    effect = whole.groups.get("east", whole)
    found, null = cg.sensitivity(effect, "a"), float(effect.scale != "difference")
    assert (found.basis, found.bound.moved(0, 0)) == ("riesz", pytest.approx(effect.value))
    assert found.bound.moved(*[found.robustness_value] * 2) == pytest.approx(null, abs=1e-3)
    assert 0 < found.robustness_value_alpha < found.robustness_value
    assert (np.diff([effect.value, *found.bounds["value"]]) < 0).all()
    assert repr(pickle.loads(pickle.dumps(found))) == repr(found)
    ax = Figure().subplots()
    assert found.plot(ax) is ax


@pytest.mark.parametrize("method", [None, cg.Regression(cg.Linear()), cg.Matching()])
@pytest.mark.filterwarnings("ignore:One row carries")
def test_the_result_never_contradicts_the_interval(method):
    verdicts = set()
    for seed in range(12):
        rng = np.random.default_rng(seed)
        x = rng.normal(size=300)
        t = rng.random(300) < expit(x)
        data = pd.DataFrame({"x": x, "t": t, "y": x + t * (0.1 + 0.5 * x) + rng.normal(size=300)})
        effect = cg.estimate(estimand_for(["x"]), data, method, target="att")
        found, is_null = cg.sensitivity(effect), effect.ci[0] <= 0 <= effect.ci[1]
        assert (found.robustness_value_alpha == 0) == (found.e_value_interval == 1) == is_null
        assert found.bound.difference * effect.value > 0
        verdicts.add(is_null)
    assert verdicts == {True, False}


def test_the_noise_of_the_general_bound_is_its_spread_over_studies():
    bounds = [
        cg.sensitivity(cg.estimate(estimand_for(["x"]), confounded(1500, seed), target="att")).bound
        for seed in range(30)
    ]
    spread = np.std([np.sqrt(each.sigma2 * each.nu2) for each in bounds], ddof=1)
    assert np.mean([each.noise for each in bounds]) / 1.96 == pytest.approx(spread, rel=0.35)


@pytest.mark.parametrize("traits", [["binary"], []])
@pytest.mark.filterwarnings("ignore::causalgraph.OverlapWarning")
def test_several_treatments_have_only_an_e_value(traits):
    data = study(600, 0, *traits).eval("later = 1 * (side > 0)")
    graph = cg.Graph("{a b} -> {t later y}; t -> later; {t later} -> y")
    effect = cg.estimate(cg.identify(graph, ["t", "later"], "y"), data)
    found, (control, treated) = cg.sensitivity(effect), effect.means.values()
    ratio = treated / control if traits else np.exp(0.91 * effect.value / data.y.std(ddof=0))
    assert found.e_value == pytest.approx(ratio + np.sqrt(ratio * (ratio - 1)))
    assert (found.basis, found.to_dict()["robustness_value"]) == (None, None)
    assert "E-value" in cg.report(effect, sensitivity=found).html
    with pytest.raises(cg.MethodError, match="benchmark"):
        cg.sensitivity(effect, "a")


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
