"""What is written once for every method: scales, weights, clusters, missing outcomes and groups."""

import json

import numpy as np
import pandas as pd
import pytest

import causalgraph as cg
from causalgraph.refutation.check import influence_of
from tests.simulations.studies import SIMULATED, estimand_for, expit, simulated

ESTIMAND = estimand_for(["a", "flag"])
TEXTBOOK = [
    (cg.Weighting(cg.Logit()), "ate"),
    (cg.Weighting(cg.Logit()), "ato"),
    (cg.DoublyRobust(cg.Logit(), cg.Linear()), "att"),
    (cg.DoublyRobust(cg.Logit(), cg.Linear()), "ato"),
    (cg.Regression(cg.Linear()), "atc"),
    (cg.Regression(cg.Linear(), pooled=True), "ate"),
    (cg.EntropyBalancing(), "ate"),
]


@pytest.mark.parametrize(
    ("method", "target", "variant"),
    [(*each, variant) for each in TEXTBOOK for variant in ("plain", "levels")]
    # The last two methods hold the weights for missing outcomes fixed.
    + [(*each, "gaps") for each in TEXTBOOK[:-2]],
)
def test_influence_is_the_derivative_by_a_rows_weight(data, method, target, variant):
    data = data[:400].assign(w=1.0 + np.arange(400) % 3, y=lambda d: d["y"] + 10)
    keywords = {"weights": "w", "target": target, "scale": "ratio", "missing": "weight"}
    if variant == "gaps":
        data.loc[(data.index % 5 == 0) & (data["a"] > -0.5), "y"] = np.nan
    if variant == "levels":
        data.loc[data.index % 4 == 1, "t"] = 2
        keywords |= {"treated": 1, "control": 0}
    effect = cg.estimate(ESTIMAND, data, method, **keywords)
    influence = effect.fit.sample.gather(influence_of(effect.fit, "ratio"))
    assert effect.se == pytest.approx(np.linalg.norm(influence))
    for row in (0, 1, 2, 3):
        nudged = data.assign(w=data["w"] * (1 + 1e-4 * (data.index == row)))
        moved = np.log(cg.estimate(ESTIMAND, nudged, method, **keywords).value / effect.value)
        assert moved / 1e-4 == pytest.approx(influence[row], abs=2e-7)


def test_ratios_come_from_the_two_means(data, method):
    data = data.assign(y=(data["y"] > 1.5) * 1)
    control, treated = cg.estimate(ESTIMAND, data, method).means.values()
    ratio, odds = (cg.estimate(ESTIMAND, data, method, scale=s) for s in ("ratio", "odds_ratio"))
    assert ratio.value == pytest.approx(treated / control)
    assert odds.value == pytest.approx(treated / (1 - treated) / control * (1 - control))
    assert np.log(ratio.ci[1] / ratio.value) == pytest.approx(1.96 * ratio.se, rel=0.02)


def test_sampling_weights_recover_the_population_and_have_no_scale(method):
    data = simulated(12_000, 1).assign(y=lambda d: d["y"] + 2 * d["flag"] * d["t"])
    chance = np.where(data["flag"] == 1, 0.1, 0.5)
    drawn = data.assign(w=1 / chance)[np.random.default_rng(0).random(len(data)) < chance]
    estimand = estimand_for(["flag"]) if isinstance(method, cg.Conditioning) else SIMULATED
    effect = cg.estimate(estimand, drawn, method, weights="w")
    assert abs(effect.value - cg.estimate(estimand, data, method).value) < 3 * effect.se < 0.5
    rescaled = cg.estimate(estimand, drawn.assign(w=drawn["w"] * 1e4), method, weights="w")
    assert (rescaled.value, rescaled.se) == pytest.approx((effect.value, effect.se))


@pytest.mark.parametrize(("method", "target"), TEXTBOOK)
def test_copies_of_a_row_in_one_cluster_add_no_information(data, method, target):
    once = cg.estimate(ESTIMAND, data, method, target=target)
    copied = pd.concat([data.assign(person=data.index.astype(str))] * 3)
    thrice = cg.estimate(ESTIMAND, copied, method, target=target, cluster="person")
    assert thrice.se == pytest.approx(once.se * np.sqrt(1500 / 1499))


def test_a_group_in_one_cluster_is_refused(data):
    with pytest.raises(cg.DataError, match="single cluster"):
        cg.estimate(ESTIMAND, data.assign(c=np.where(data["t"], -1, data.index % 9)), cluster="c")


def test_weighting_for_missing_outcomes_keeps_the_population(method):
    data = simulated(6000, 2).assign(y=lambda d: d["y"] + 3 * d["flag"] * d["t"])
    is_lost = np.random.default_rng(0).random(len(data)) < expit(3 * data["flag"] - 2)
    gappy = data.assign(y=data["y"].mask(is_lost))
    full = cg.estimate(ESTIMAND, data, method)
    weighted, dropped = (
        cg.estimate(ESTIMAND, gappy, method, missing=m) for m in ("weight", "drop")
    )
    assert abs(weighted.value - full.value) < 3 * weighted.se < abs(dropped.value - full.value)


def test_groups_are_the_effects_in_each_level(data, method):
    effect = cg.estimate(
        ESTIMAND, data.assign(y=data["y"] + data["t"] * data["flag"]), method, by="flag"
    )
    alone = cg.estimate(ESTIMAND, data[data["flag"] == 0], method)
    is_one_fit = isinstance(method, cg.DoublyRobust)  # the others are fitted again in each level
    assert effect.groups[0].value == pytest.approx(
        alone.value, abs=alone.se / 4 * is_one_fit or 1e-6
    )
    assert effect.groups_p_value < 1e-4
    assert "flag = 1" in repr(effect)
    json.dumps(effect.to_dict(), allow_nan=False)


@pytest.mark.parametrize("cluster", [None, "cluster"])
def test_the_test_of_equal_groups_keeps_its_size(cluster):
    method, p_values = cg.Regression(cg.Linear()), []
    for seed in range(100):
        data = simulated(400, seed, clusters=20 if cluster else 0)
        effect = cg.estimate(ESTIMAND, data, method, by="group", cluster=cluster)
        p_values.append(effect.groups_p_value)
    assert np.mean(np.array(p_values) < 0.05) <= 0.11
    assert 0.4 < np.mean(p_values) < 0.6


def test_groups_by_a_mediator_are_refused(data):
    estimand = cg.identify(cg.Graph("a -> {t y}; t -> flag -> y"), "t", "y")
    with pytest.raises(cg.MethodError, match="flag is a mediator"):
        cg.estimate(estimand, data, by="flag")


def test_weights_and_scores_lie_on_the_callers_index(data):
    data.index = [f"p{i}" for i in data.index]
    data.loc["p3", "a"] = np.nan
    effect = cg.estimate(ESTIMAND, data, cg.Weighting(trim=0.25), missing="drop")
    weights, scores = effect.weights, effect.propensity.scores
    assert weights.index.equals(data.index)
    assert (weights == 0).sum() == scores.isna().sum() == effect.n_dropped > 1
    means = (weights * data["y"]).groupby(data["t"]).sum() / effect.n
    assert means[1] - means[0] == pytest.approx(effect.value)
    treated = weights[data["t"] == 1]
    size = treated.sum() ** 2 / (treated**2).sum()
    assert effect.overlap().table.loc["t = 1", "effective_size"] == pytest.approx(size)
    assert effect.effective_size[1] == pytest.approx(size)
    assert "score from 0.25 to 0.75" in effect.population


def test_thin_overlap_warns(data):
    data = data.assign(rare=data.index < 60, t=data["t"].where(data.index >= 60, 0))
    estimand = estimand_for(["a", "rare"])
    with pytest.warns(cg.OverlapWarning, match=r"4\.0%.*rare"):
        assert cg.estimate(estimand, data).overlap().unsupported == pytest.approx(0.04)
    assert not cg.estimate(estimand, data, target="att").caveats
    with pytest.raises(cg.OverlapError, match="rare"):
        cg.estimate(estimand, data, "entropy_balancing")


def test_no_events_in_an_arm_still_give_an_interval(data):
    effect = cg.estimate(ESTIMAND, data.assign(y=(data.index % 200 == 0) * (1 - data["t"])))
    assert effect.means[1] == pytest.approx(0, abs=1e-8)
    assert effect.ci[0] < effect.value < effect.ci[1]
    assert effect.ci[1] - effect.value > 1.96 * effect.se
    assert (effect.p_value < 0.05) == (effect.ci[1] < 0)


def test_compare_tabulates_and_draws(data):
    effects = [cg.estimate(ESTIMAND, data, m) for m in ("weighting", "weighting", "regression")]
    table = cg.compare(effects)
    assert list(table.index) == ["weighting", "weighting (2)", "regression"]
    assert table["low"].tolist() == [effect.ci[0] for effect in effects]
    assert [label.get_text() for label in table.plot().get_yticklabels()] == list(table.index)


@pytest.mark.parametrize(
    ("method", "keywords", "message"),
    [
        ("weigting", {}, "Did you mean 'weighting'"),
        (cg.Weighting, {}, "parentheses"),
        ("two_stage", {}, "cannot estimate a backdoor"),
        ("regression", {"target": "ato"}, "cannot give target='ato'"),
        (None, {"scale": "odds_ratio"}, "coded 0 and 1"),
        (None, {"scale": "ratios"}, "Did you mean 'ratio'"),
        (None, {"level": 95}, "between 0 and 1"),
        (None, {"weights": np.ones(3)}, "name of a column"),
        (None, {"by": "t"}, "is the treatment"),
        (cg.Conditioning({"b": 2}), {}, "not a number column of the adjustment set"),
    ],
)
def test_senseless_options_are_refused(data, method, keywords, message):
    with pytest.raises(cg.MethodError, match=message):
        cg.estimate(ESTIMAND, data, method, **keywords)


@pytest.mark.filterwarnings("ignore::causalgraph.CausalGraphWarning")
@pytest.mark.parametrize("bent", [False, True])
def test_the_default_interval_covers_at_300_rows(bent):
    intervals = [cg.estimate(SIMULATED, simulated(300, s, bent=bent)).ci for s in range(400)]
    assert 0.93 <= np.mean([low < 1 < high for low, high in intervals]) <= 0.97


def test_a_model_that_fits_its_arm_exactly_is_refused():
    data = pd.DataFrame({"a": [1, 3, 0, 2, 4], "t": [1, 1, 0, 0, 0], "y": [4, 7, 1, 3, 2]})
    with pytest.raises(cg.MethodError, match="as many coefficients as its 2 rows"):
        cg.estimate(estimand_for(["a"]), data, cg.Regression(cg.Linear()))
