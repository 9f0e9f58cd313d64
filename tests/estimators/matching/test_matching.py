"""Matching as a user meets it."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import causalgraph as cg
from tests.simulations.matching import coverage, varied
from tests.simulations.studies import SIMULATED, estimand_for, kang_schafer, standard

pytestmark = pytest.mark.filterwarnings("ignore::causalgraph.CausalGraphWarning")

DATA = Path(__file__).parents[2] / "data"
ABCD = estimand_for("abcd")
WAYS = [
    {},
    {"distance": "scaled", "k": 3, "bias_correction": False},
    {"distance": "propensity"},
    {"distance": "propensity", "replace": False, "propensity": cg.Logit()},
    {"distance": "propensity", "replace": False, "optimal": True},
    {"replace": False},
    {"replace": False, "optimal": True},
    {"full": True},
    {"distance": "logit", "full": True},
]
each_way = pytest.mark.parametrize("way", WAYS, ids=str)


def study(rows=400, seed=0, **design):
    return varied(np.random.default_rng(seed), rows, **design)[0]


def match(data, estimand=ABCD, target="att", options=None, **way):
    return cg.estimate(estimand, data, cg.Matching(**way), target=target, **options or {})


def numbers(effect):
    return pytest.approx([effect.value, effect.se, *effect.ci], rel=1e-6)


NHEFS = "sex race age education smokeintensity smokeyrs exercise active wt71"
PLAIN = {"bias_correction": False}


# From R's Matching 4.10-15 and MatchIt 4.7.2.
@pytest.mark.parametrize(
    ("covariates", "target", "way", "value", "se"),
    [
        (NHEFS, "atc", {}, 3.831211334, 0.6369787),
        (
            NHEFS,
            "att",
            PLAIN | {"replace": False, "propensity": cg.Logit()},
            2.880866469,
            0.5430956,
        ),
        (
            "sex race age smokeintensity smokeyrs wt71",
            "att",
            PLAIN | {"replace": False, "optimal": True},
            3.38122766,
            0.5510854,
        ),
        (
            NHEFS,
            "ate",
            PLAIN | {"distance": "propensity", "k": 4, "propensity": "score"},
            3.30816505,
            0.5342798,
        ),
    ],
)
def test_agrees_with_r_on_nhefs(covariates, target, way, value, se):
    graph = cg.Graph(f"{{{covariates}}} -> {{qsmk wt82_71}}; qsmk -> wt82_71")
    codes = {"categorical": ["education", "exercise", "active"]}
    data = pd.read_csv(DATA / "nhefs_complete.csv")
    effect = match(data, cg.identify(graph, "qsmk", "wt82_71"), target, codes, **way)
    assert effect.value == pytest.approx(value, rel=1e-7)
    assert effect.se == pytest.approx(se, rel=0.005)


@each_way
def test_order_units_and_idle_columns_change_nothing_even_with_ties(way):
    data = study().round({"a": 0, "b": 0, "c": 0})
    expected = match(data, **way)
    changed = data.assign(a=data.a * 60 + 1.7e9, e=5.0, f=data.b * -3).sample(
        frac=1, random_state=1
    )
    effect = match(changed, estimand_for("abcdef"), **way)
    assert [effect.value, effect.se, *effect.ci] == numbers(expected)
    assert np.allclose(effect.weights.sort_index(), expected.weights)


@each_way
def test_no_covariates_give_the_difference_in_means(way):
    data = study()
    arms = data.groupby("t").y
    effect = match(data, estimand_for([]), **way)
    assert effect.value == pytest.approx(arms.mean().diff()[1])
    assert effect.se == pytest.approx(np.hypot(*arms.sem()), rel=0.01)


@each_way
@pytest.mark.parametrize("rules", [{}, {"exact": ["d"]}, {"caliper": 0.3}, {"caliper": {"a": 0.5}}])
@pytest.mark.parametrize("decider", ["a", "d"])
def test_a_covariate_that_decides_the_treatment_is_named(way, rules, decider):
    data = study(200).assign(t=lambda data: 1 * (data[decider] > 0.5))
    with pytest.raises(cg.OverlapError, match=f"separated most by {decider}"):
        match(data, **way, **rules)


@each_way
def test_pairs_obey_every_rule_and_agree_with_weights_and_counts(way):
    data = study().rename(index="row {}".format)
    k = 1 if way.get("full") else 2
    rules = {"k": k, "exact": ["d"], "caliper": {"a": 0.1, "b": 0.8}} | PLAIN
    effect = match(data, **way | rules)
    pairs = effect.pairs
    treated, control = (data.loc[pairs[arm]].reset_index() for arm in ("treated", "control"))
    assert (treated.t - control.t == 1).all()
    assert (treated.d == control.d).all()
    assert abs(treated.a - control.a).max() <= 0.1
    assert abs(treated.b - control.b).max() <= 0.8
    assert way.get("replace", True) or pairs.control.is_unique
    sizes = pairs.groupby("treated").size()
    assert sizes.max() == 2 or way.get("full")
    assert effect.value == pytest.approx(pairs.weight @ (treated.y - control.y) / len(sizes))
    loads = pairs.groupby("control").weight.sum()
    assert np.allclose(effect.weights[loads.index], loads)
    assert effect.weights.sum() == pytest.approx(2 * len(sizes))
    assert effect.n_dropped == data.t.sum() - len(sizes) > 0
    assert f"the {len(sizes)} treated" in effect.population
    assert f"{effect.n_dropped} unmatched" in effect.population
    assert k == 1 or f"{(sizes < 2).sum()} of the {len(sizes)} matched rows" in effect.notes[0]
    assert f"{len(sizes) + len(loads)} rows matched" in repr(effect)


def test_overlap_is_judged_after_the_caliper():
    data = study(600)
    data.loc[data.index[data.t == 1][:60], "a"] += 30
    for way in ({"caliper": 1.0}, {"distance": "propensity", "caliper": 0.01}):
        with pytest.raises(cg.OverlapError):
            match(data, **way | {"caliper": None})
        assert match(data, **way).n_dropped >= 60


def test_without_replacement_the_target_is_the_treated_and_donors_can_run_out():
    data = study(shift=0.6)
    effect = cg.estimate(ABCD, data, cg.Matching(replace=False))
    assert effect.target == "att"
    assert effect.n_dropped == data.t.sum() - (1 - data.t).sum()
    mirrored = match(data.assign(t=1 - data.t), target="atc", replace=False)
    assert mirrored.value == pytest.approx(-effect.value)


def test_whole_weights_count_as_repeated_rows():
    data = study().assign(w=np.arange(400) % 3 + 1).round({"a": 0, "b": 0})
    repeated = data.loc[data.index.repeat(data.w)]
    for way in ({}, {"distance": "propensity", "propensity": cg.Logit()}):
        effect = match(data, target="ate", options={"weights": "w"}, **way)
        assert effect.value == pytest.approx(match(repeated, target="ate", **way).value)


def test_weights_that_follow_the_outcome_are_refused():
    data = study(2000).assign(w=lambda data: np.where(data.y > 0, 5, 1))
    with pytest.raises(cg.MethodError, match="weights cannot be used"):
        match(data, options={"weights": "w"})


def test_recorded_outcomes_stand_for_missing_ones():
    data = study(6000)
    whole = match(data, target="ate").value
    data["y"] = data.y.where(np.random.default_rng(1).random(6000) < 1 / (1 + np.exp(-data.a - 1)))
    assert abs(match(data, target="ate", options={"missing": "weight"}).value - whole) < 0.08
    assert match(data, target="ate", options={"missing": "drop"}).value - whole > 0.15


def test_copies_within_a_cluster_add_no_precision():
    data = study(1500).assign(unit=np.arange(1500))
    clustered = match(pd.concat([data] * 3), options={"cluster": "unit"})
    assert clustered.se == pytest.approx(match(data).se, rel=0.1)


def test_a_ratio_is_of_the_matched_means():
    data = study(2000).assign(y=lambda data: 1 * (data.y > 1))
    control, treated = match(data).means.values()
    effect = match(data, options={"scale": "ratio"})
    assert effect.value == pytest.approx(treated / control)
    assert effect.ci[0] < effect.value < effect.ci[1]


@each_way
def test_an_outcome_without_noise_has_no_error(way):
    effect = match(study().assign(y=lambda data: 3.0 * data.t), **way)
    assert [effect.value, effect.se, *effect.ci] == pytest.approx([3, 0, 3, 3], abs=1e-6)


def test_heavy_ties_form_no_pairs_until_they_are_asked_for():
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.integers(0, 2, (60_000, 3)), columns=["x", "t", "y"])
    effect = match(data, estimand_for("x"), "ate")
    cells = cg.estimate(estimand_for("x"), data, cg.Conditioning())
    assert effect.value == pytest.approx(cells.value)
    assert effect.se == pytest.approx(cells.se, rel=0.001)
    with pytest.raises(cg.MethodError, match="pairs"):
        _ = effect.pairs


def test_an_assignment_too_large_for_memory_is_refused():
    estimand, data = standard(30_000, covariates=2)
    with pytest.raises(cg.MethodError, match="optimal=False"):
        match(data, estimand, replace=False, optimal=True)


def test_a_score_is_reported_only_where_one_is_used():
    assert match(study()).propensity is None
    assert match(study(), replace=False).propensity is not None


@pytest.mark.parametrize(
    ("way", "words"),
    [
        ({"target": "ato"}, "ato"),
        ({"target": "ate", "replace": False}, "target='att'"),
        ({"optimal": True}, "replace=False"),
        ({"distance": "mahalanobi"}, "Did you mean"),
        ({"k": 0}, "k must"),
        ({"k": 2, "full": True}, "Leave out k"),
        ({"replace": "no"}, "True or False"),
        ({"caliper": -1}, "caliper must"),
        ({"caliper": {"a": np.nan}}, "caliper must"),
        ({"caliper": {"aa": 1}}, "Did you mean 'a'"),
        ({"exact": ["y"]}, "adjustment set"),
        ({"caliper": {"d": 1}, "options": {"categorical": ["d"]}}, "holds categories"),
    ],
)
def test_senseless_options_are_refused(way, words):
    with pytest.raises(cg.MethodError, match=words):
        match(study(), **way)


def test_rules_that_nothing_meets_are_refused():
    with pytest.raises(cg.OverlapError, match="same a"):
        match(study(), exact="a")


def test_the_error_allows_for_a_fitted_score():
    way = {"distance": "propensity", "propensity": cg.Logit()} | PLAIN
    assert coverage(way, "ate", 120, rows=500)[1] == pytest.approx(1, abs=0.15)


def test_the_interval_allows_for_bias_that_the_correction_misses():
    covers, _, bias = coverage({}, "att", 100, rows=600, bent=True)
    assert bias > 1
    assert covers > 0.88


def test_the_interval_covers_where_the_confounders_are_seen_through_distortions():
    method = cg.Matching("propensity")
    effects = [cg.estimate(SIMULATED, kang_schafer(1000, seed), method) for seed in range(20)]
    corrected = [effect.ci for effect in effects if effect.interval == "bias-corrected"]
    assert len(corrected) >= 15
    assert sum(low < 10 < high for low, high in corrected) >= len(corrected) - 2


@pytest.mark.parametrize("rows", [600, 3000])
@pytest.mark.parametrize("term", ["a", "a * a", "a * b"])
def test_an_uncorrected_match_has_a_caveat_only_where_it_leaves_a_bias(rows, term):
    rng, names = np.random.default_rng(0), [*"abcdefghijklmn"]
    data = pd.DataFrame(rng.normal(size=(rows, len(names))), columns=names)
    cause, noise = data.eval(term), rng.normal(size=rows)
    data["t"] = 1 * (rng.logistic(size=rows) + cause.clip(-2, 2) > 1)
    confounded, plain = (
        match(data.assign(y=y), estimand_for(names), **PLAIN) for y in (5 * cause + noise, noise)
    )
    assert confounded.value > 2 * confounded.se
    assert any("leaves some confounding" in caveat for caveat in confounded.caveats)
    assert not any("leaves some confounding" in caveat for caveat in plain.caveats)


def test_a_match_on_the_score_works_on_more_rows_than_the_pilot(monkeypatch):
    data, way = study(3000), {"distance": "propensity", "propensity": cg.Logit()} | PLAIN
    direct = match(data, **way)
    monkeypatch.setattr("causalgraph.data.sample.PILOT_ROWS", 500)
    assert match(data, **way).se == pytest.approx(direct.se, rel=0.02)


def test_given_scores_that_rule_out_an_arm_are_refused():
    with pytest.raises(cg.OverlapError):
        match(study().assign(score=1.0), target="atc", distance="propensity", propensity="score")


def test_a_caliper_on_the_logit_is_in_its_standard_deviations():
    data = study().assign(score=lambda data: 1 / (1 + np.exp(1 - data.a)))
    effect = match(data, distance="logit", propensity="score", replace=False, caliper=0.02)
    gaps = data.a[effect.pairs.treated].to_numpy() - data.a[effect.pairs.control].to_numpy()
    np.testing.assert_allclose(effect.pairs.distance, abs(gaps) / data.a.std())
    assert 0.015 < effect.pairs.distance.max() <= 0.02


@pytest.mark.parametrize("target", ["ate", "att", "atc"])
def test_full_matching_is_stratification_on_its_sets(target):
    data = study()
    effect = match(data, target=target, distance="logit", full=True, **PLAIN)
    pairs = effect.pairs.drop_duplicates(["treated", "control"])
    centre = pairs.treated.where(~pairs.control.duplicated(keep=False), pairs.control)
    sets = pd.concat([centre.set_axis(pairs[arm]) for arm in ("treated", "control")])
    cells = data.assign(set=sets.groupby(level=0).first()).groupby(["set", "t"]).y
    sizes = cells.size().unstack()
    assert sizes.sum().sum() == len(data) and (sizes.min(axis=1) == 1).all()
    weights = {"ate": sizes.sum(axis=1), "att": sizes[1], "atc": sizes[0]}[target]
    gaps = cells.mean().unstack().diff(axis=1)[1]
    assert effect.value == pytest.approx(np.average(gaps, weights=weights))


def test_full_matching_covers():
    way = {"distance": "logit", "propensity": cg.Logit(), "full": True} | PLAIN
    covers, ratio, _ = coverage(way, "ate", 120, rows=500)
    assert covers > 0.9 and ratio == pytest.approx(1, abs=0.15)


def test_a_full_matching_too_large_for_memory_works_on_the_score():
    estimand, data = standard(30_000, covariates=2)
    with pytest.raises(cg.MethodError, match="distance='logit'"):
        match(data, estimand, full=True)
    effect = match(data, estimand, full=True, distance="logit", propensity=cg.Logit())
    assert (effect.weights > 0).all()


def constant_effect(seed, shift):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=600)
    t = 1 * (rng.random(600) < 1 / (1 + np.exp(-shift - 0.8 * x)))
    return pd.DataFrame({"x": x, "t": t, "y": t + 2 * x + rng.normal(size=600)})


PAIRED = {"distance": "propensity", "propensity": cg.Logit(), "replace": False}


@pytest.mark.parametrize("way", [PAIRED, {"replace": False, "optimal": True}, {"k": 280}], ids=str)
def test_a_match_that_balances_nothing_is_refused_and_the_ways_out_work(way):
    data, estimand = constant_effect(0, 0), estimand_for("x")
    with pytest.raises(cg.MethodError, match=r"difference in x is .* caliper=0.2.*full=True"):
        match(data, estimand, **way | PLAIN)
    assert "balance almost nothing" in match(data, estimand, **way).caveats[0]
    for advised in ({"distance": "logit", "replace": False, "caliper": 0.2}, {"full": True}, {}):
        effect = match(data, estimand, **advised)
        assert abs(effect.value - 1) < 3 * effect.se and not effect.caveats


def test_equal_groups_that_are_alike_are_not_refused():
    data = constant_effect(0, 0).assign(t=np.arange(600) % 2)
    effect = match(data, estimand_for("x"), **PAIRED | PLAIN)
    assert effect.value == pytest.approx(data.groupby("t").y.mean().diff()[1])


def test_pairs_that_balance_only_a_part_have_an_interval_that_covers():
    effects = [
        match(constant_effect(s, -0.6), estimand_for("x"), **PAIRED | PLAIN) for s in range(30)
    ]
    assert np.mean([(effect.value - 1) / effect.se for effect in effects]) > 2
    assert sum(effect.ci[0] < 1 < effect.ci[1] for effect in effects) >= 26


def test_the_error_allows_for_a_correction_that_is_fitted_on_few_donors():
    assert coverage({}, "ate", 80, rows=300, idle=12, shift=-1.2)[1] > 0.85
