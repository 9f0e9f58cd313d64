import json
from dataclasses import FrozenInstanceError

import numpy as np
import pandas as pd
import pytest

import causalgraph as cg
from causalgraph.data.edges import Ties
from tests.simulations.networks import DIRECT, ESTIMAND, SPILLOVER, study
from tests.simulations.studies import estimand_for

pytestmark = pytest.mark.filterwarnings("ignore::causalgraph.OverlapWarning")

DATA, TIES = study("hubs homophily", 3000, 1)
NETWORK = cg.Network(ESTIMAND, TIES, "id")


@pytest.fixture(scope="module")
def effect():
    return cg.estimate(NETWORK, DATA)


def numbers(effect):
    return [effect.value, effect.se, effect.spillover.value, effect.spillover.se]


def assert_right(effect):
    assert abs(effect.value - DIRECT) < 3 * effect.se < 0.6
    assert abs(effect.spillover.value - SPILLOVER) < 3 * effect.spillover.se < 0.7


def test_covariates_may_have_the_names_of_the_added_columns(effect):
    names = {"x": "[exposed]", "flag": "[log degree]"}
    network = cg.Network(estimand_for(names.values()), TIES, "id")
    renamed = cg.estimate(network, DATA.rename(columns=names))
    assert numbers(renamed) == pytest.approx(numbers(effect), rel=1e-4)


def column(effect, name):
    block = effect.sample.whole("a test")
    return pd.Series(block.columns[name], block.row)


def test_both_effects_are_found_where_plain_adjustment_fails(effect):
    assert_right(effect)
    exposed = column(effect, "[exposed]")
    naive = cg.estimate(ESTIMAND, DATA.assign(t=exposed), target="ato")
    assert naive.value - SPILLOVER > 4 * naive.se


def test_the_populations_are_stated(effect):
    spillover, isolated = effect.spillover, (column(effect, "[log degree]") == 0).sum()
    assert (effect.n, effect.population) == (3000, "all 3,000 rows")
    assert isinstance(spillover, cg.Effect)
    assert spillover.n + spillover.n_dropped == 3000
    assert f"the {spillover.n:,} units" in spillover.population
    assert f"{isolated} with no ties" in spillover.population
    assert spillover.weights[column(effect, "[degree]").idxmax()] == 0


def test_both_effects_are_shown(effect):
    assert json.loads(json.dumps(effect.to_dict()))["spillover"]["value"] == effect.spillover.value
    assert "The direct effect" in repr(effect)
    assert "Spillover" in repr(effect) and "Spillover" in effect._repr_html_()
    assert {"direct", "spillover"} == {tick.get_text() for tick in effect.plot().get_yticklabels()}


def test_diagnostics_and_refits(effect):
    for each in (effect, effect.spillover):
        assert each.method.solve(each.sample, each.fit.task).contrast("difference")[
            0
        ] == pytest.approx(each.value)
        assert each.overlap().unsupported < 0.02
        assert abs(each.balance().loc["[neighbours' x]", "smd_after"]) < 0.1
    assert effect.spillover.balance().loc["[log degree]", "smd_before"] > 0.3


def test_the_estimand_describes_itself():
    assert (NETWORK.strategy, NETWORK.graph) == ("network", ESTIMAND.graph)
    assert NETWORK.to_svg() == ESTIMAND.to_svg()
    assert "spillover = " in NETWORK.explain()
    assert not any(each.startswith("No interference") for each in NETWORK.assumptions)
    assert json.loads(json.dumps(NETWORK.to_dict()))["exposure"] == "any"
    with pytest.raises(FrozenInstanceError):
        NETWORK.unit = "other"


def test_intervals_cover_when_neighbours_share_noise():
    errors = []
    for seed in range(50):
        data, ties = study("households", 500, seed)
        method = cg.DoublyRobust(cg.Logit(), cg.Linear())
        spillover = cg.estimate(cg.Network(ESTIMAND, ties, "id"), data, method).spillover
        errors.append((spillover.value - SPILLOVER) / spillover.se)
    assert abs(np.mean(errors)) < 0.4
    assert 0.75 < np.std(errors) < 1.25  # about 1.5 with errors that ignore the ties


def test_households_as_ties_or_also_as_clusters_count_once():
    data, ties = study("households", 2000, 0)
    network, data = cg.Network(ESTIMAND, ties, "id"), data.assign(home=data.id // 5)
    method = cg.DoublyRobust(cg.Logit(), cg.Linear())  # Auto's choice of terms heeds the clusters
    clustered = cg.estimate(network, data, method, cluster="home").spillover.se
    assert cg.estimate(network, data, method).spillover.se == pytest.approx(clustered, rel=0.03)


def test_labels_order_units_and_repeats_do_not_matter():
    data = DATA.assign(flag=np.array(["a", "b", "c"])[(DATA.flag + (DATA.id % 3 == 0)) % 3])
    other = data.sample(frac=1, random_state=0).assign(
        id=lambda d: "u" + (d.id * 7).astype(str),
        x=lambda d: 1e4 - 50 * d.x,
        flag=lambda d: d.flag.map({"a": "z", "b": "x", "c": "y"}),
        t=lambda d: d.t.map({0: "no", 1: "yes"}),
    )
    ends = TIES.to_numpy()
    ends = np.vstack([ends[::-1, ::-1], ends[:500], ends[:50, [0, 0]]])
    changed = cg.estimate(
        cg.Network(ESTIMAND, "u" + pd.DataFrame(ends * 7).astype(str), "id"), other
    )
    assert numbers(changed) == pytest.approx(numbers(cg.estimate(NETWORK, data)), rel=1e-5)


@pytest.mark.parametrize("gappy", ["y", "x"])
def test_dropped_rows_still_count_as_neighbours(effect, gappy):
    data = DATA.assign(**{gappy: DATA[gappy].where(DATA.id % 5 > 0)})
    with pytest.raises(cg.DataError, match="missing"):
        cg.estimate(NETWORK, data)
    dropped = cg.estimate(NETWORK, data, missing="drop")
    exposed = column(dropped, "[exposed]")
    assert (dropped.n, dropped.n_dropped) == (2400, 600)
    assert exposed.equals(column(effect, "[exposed]")[exposed.index])
    assert_right(dropped)


def test_missing_outcomes_may_be_weighted_for():
    data = DATA.assign(y=DATA.y.where(DATA.id % 5 > 0))
    assert_right(cg.estimate(NETWORK, data, missing="weight"))


def test_an_unknown_treatment_is_not_taken_for_none():
    found = cg.estimate(NETWORK, DATA.assign(t=DATA.t.where(DATA.id % 20 < 19)), missing="drop")
    assert "with a neighbour of unknown treatment" in found.spillover.population
    assert found.n == 2850
    assert_right(found)


def test_groups_keep_their_neighbours_in_other_groups(effect):
    data = DATA.assign(half=np.where(DATA.id % 2, "odd", "even"))
    data["y"] += column(effect, "[exposed]") * (data.half == "odd") * 2
    grouped = cg.estimate(NETWORK, data, by="half")
    odd, even = grouped.groups["odd"], grouped.groups["even"]
    assert column(odd, "[exposed]").tolist() == column(effect, "[exposed]")[1::2].tolist()
    assert_right(even)
    assert odd.spillover.value == pytest.approx(3, abs=3 * odd.spillover.se)
    assert odd.spillover.population.endswith("where half = odd")
    assert grouped.spillover.groups["odd"] is odd.spillover
    assert grouped.spillover.groups_p_value < 0.001 < grouped.groups_p_value


def test_a_share_as_exposure():
    data, ties = study("hubs", 3000, 0, exposure=0.3, degree=10)
    found = cg.estimate(cg.Network(ESTIMAND, ties, "id", exposure=0.3), data)
    assert_right(found)
    assert "at least 30%" in found.spillover.comparison


@pytest.mark.parametrize(
    "method",
    [
        "weighting",
        "regression",
        "stratification",
        "matching",
        cg.EntropyBalancing(["x", "flag"]),
        cg.Regression(cg.Linear(["x", "flag"]), pooled=True),
        cg.DoublyRobust(cg.Logit(["x", "flag"]), cg.Linear(["x", "flag"]), trim=0.05),
        cg.Weighting(cg.Stepwise()),
    ],
    ids=str,
)
def test_every_method_adjusts_for_the_network_even_with_given_terms(method):
    assert_right(cg.estimate(NETWORK, DATA, method))


def test_known_scores_in_an_experiment():
    ends, rng = TIES.to_numpy(), np.random.default_rng(0)
    ends = ends[ends[:, 0] != ends[:, 1]]
    t = rng.random(3000) < 0.3
    exposed = np.bincount(ends.ravel(), t[ends[:, ::-1].ravel()], 3000) > 0
    y = (
        DIRECT * t
        + SPILLOVER * exposed
        + np.log1p(np.bincount(ends.ravel()))
        + rng.normal(size=3000)
    )
    data = pd.DataFrame({"id": DATA.id, "t": t, "y": y, "score": 0.3})
    network = cg.Network(estimand_for([]), TIES, "id")
    assert_right(cg.estimate(network, data, cg.DoublyRobust("score")))


def test_targets_and_weights_choose_the_population(effect):
    data = DATA.assign(y=DATA.y + DATA.t * DATA.x, w=1 + 3.0 * (DATA.x > 0))
    on_treated = cg.estimate(NETWORK, data, target="att")
    assert on_treated.value == pytest.approx(2 + data.x[data.t == 1].mean(), abs=0.15)
    assert "exposed units" in on_treated.spillover.population
    weighted = cg.estimate(NETWORK, data, weights="w")
    assert weighted.value == pytest.approx(2 + np.average(data.x, weights=data.w), abs=0.15)


def test_a_ratio_of_risks():
    data = DATA.assign(y=DATA.y > 2)
    risks, ratio = cg.estimate(NETWORK, data), cg.estimate(NETWORK, data, scale="ratio")
    means = risks.spillover.means
    assert ratio.spillover.value == pytest.approx(means[True] / means[False])
    assert 1 < ratio.spillover.ci[0] < ratio.spillover.value


@pytest.mark.parametrize("ties", [[], study("hubs", 3000, 0, degree=80)[1]], ids=["none", "dense"])
def test_the_direct_effect_stands_where_exposure_does_not_vary(ties):
    with pytest.warns(cg.CausalGraphWarning, match="spillover cannot be estimated"):
        found = cg.estimate(cg.Network(ESTIMAND, ties, "id"), DATA)
    assert found.n == 3000 and not found.has_spillover
    assert found.to_dict()["spillover"] is None and "cannot be estimated" in repr(found)
    with pytest.raises(cg.OverlapError, match="exposure="):
        _ = found.spillover


@pytest.mark.parametrize("exposure", ["all", 0, 2, True, None, np.nan])
def test_a_bad_exposure_is_refused(exposure):
    with pytest.raises(cg.MethodError, match="exposure"):
        cg.Network(ESTIMAND, TIES, "id", exposure)


def test_what_has_no_meaning_is_refused_by_name():
    with pytest.raises(cg.MethodError, match="backdoor"):
        cg.Network(cg.Discontinuity("x", 0, "y"), TIES, "id")
    with pytest.raises(cg.MethodError, match="unit"):
        cg.Network(ESTIMAND, TIES, "x")
    with pytest.raises(cg.MethodError, match="Conditioning"):
        cg.estimate(NETWORK, DATA, "conditioning")
    with pytest.raises(cg.MethodError, match="two levels"):
        cg.estimate(NETWORK, DATA.assign(t=DATA.id % 3), treated=1, control=0)
    with pytest.raises(cg.MethodError, match="two levels"):  # and asks nothing about doses
        cg.estimate(NETWORK, DATA.assign(t=DATA.id % 3))
    mediated = cg.identify(cg.Graph("x -> {t y}; t -> flag -> y"), "t", "y")
    with pytest.raises(cg.MethodError, match="mediator"):
        cg.estimate(cg.Network(mediated, TIES, "id"), DATA, by="flag")
    with pytest.raises(cg.DataError, match="not in the column"):
        cg.estimate(NETWORK, DATA[1:])
    with pytest.raises(cg.DataError, match="repeats"):
        cg.estimate(NETWORK, pd.concat([DATA, DATA[:1]]))


def test_the_default_checks_pass_both_effects():
    data, ties = study("hubs", 1000, 0)
    found = cg.estimate(cg.Network(ESTIMAND, ties, "id"), data)
    for each in (found, found.spillover):
        verdicts = cg.refute(each)
        assert verdicts.passed and verdicts["placebo_treatment"].status == "passed"


def test_a_negative_control_tries_the_effect_that_it_was_given(effect):
    # It goes with exposure and not with a unit's own treatment, as a shared hidden trait might.
    noise = np.random.default_rng(0).normal(size=3000)
    found = cg.estimate(NETWORK, DATA.assign(before=column(effect, "[exposed]") + noise))
    statuses = [
        cg.refute(each, [cg.checks.NegativeControl("before")])["negative_control"].status
        for each in (found, found.spillover)
    ]
    assert statuses == ["passed", "failed"]


def test_the_population_narrows_until_the_overlap_is_sound():
    found = [
        cg.estimate(cg.Network(ESTIMAND, ties, "id"), data).spillover
        for data, ties in (study("homophily", 1000, seed, degree=8) for seed in range(6))
    ]
    narrowed = [each for each in found if "below 0.05" not in each.population]
    assert narrowed and not any(each.caveats for each in narrowed)


def test_an_outcome_may_follow_the_sum_of_the_neighbours_covariates(effect):
    total = Ties(TIES).matrix(pd.Index(DATA["id"])) @ DATA["x"].to_numpy()
    summed = cg.estimate(NETWORK, DATA.assign(y=DATA["y"] + total))
    assert numbers(summed) == pytest.approx(numbers(effect), rel=0.02)


def test_streamed_data_are_refused():
    streamed = pytest.importorskip("dask.dataframe").from_pandas(DATA, npartitions=2)
    with pytest.raises(cg.MethodError, match="A network needs all rows at once"):
        cg.estimate(NETWORK, streamed)
