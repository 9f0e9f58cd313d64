"""The checks of the graph, of balance and of overlap."""

import numpy as np
import pandas as pd
import pytest

import causalgraph as cg
from tests.simulations.refutation import ESTIMAND, study
from tests.simulations.studies import expit

PLAIN = cg.Weighting(cg.Logit())


def verdict(check, data, estimand=ESTIMAND, method=PLAIN, **keywords):
    (found,) = cg.refute(cg.estimate(estimand, data, method, **keywords), check).values()
    return found


def test_a_missing_edge_is_named_with_its_consequence():
    found = verdict("implications", study(2000, 0, "missing edge"))
    assert found.status == "failed"
    assert "z -> y" in found.message
    assert "estimate is affected" in found.message
    assert found.statistic == pytest.approx(0.25 / np.hypot(1, 0.25), abs=0.06)


def test_a_harmless_missing_edge_is_called_harmless():
    data = study(2000, 0)
    found = verdict("implications", data.assign(c=data.c + 0.5 * data.z, y=data.y + 0.25 * data.z))
    assert found.status == "passed"
    assert "c -> t" in found.message
    assert "not affected unless t affects c" in found.message
    found = verdict("implications", data.assign(c=data.c + data.a, y=data.y + 0.5 * data.a))
    assert found.status == "passed"
    assert "the link goes once a, b and group are held fixed" in found.message


@pytest.mark.parametrize("side", ["side + y - t * (1 + 0.3 * a)", "side + t", "side + y"])
def test_a_side_outcome_linked_with_one_end_is_only_a_note(side):
    estimand = cg.identify(cg.Graph("{a b group} -> {t y side}; c -> y; t -> y"), "t", "y")
    if side == "side + y":  # it carries the treatment's effect, as the graph says
        estimand = cg.identify(cg.Graph("{a b c group t} -> {y side}; {a b group} -> t"), "t", "y")
    found = verdict("implications", study(2000, 0).eval(f"side = {side}"), estimand)
    assert found.status == "passed"
    assert found.p_value < 1e-6
    assert "side" in found.message
    assert "not affected" in found.message


def test_a_hidden_confounder_shows_in_a_side_outcome():
    data = study(2000, 0, "hidden", "side")
    found = verdict("implications", data)
    assert found.status == "failed"
    assert "hidden cause of side, t and y" in found.message
    assert verdict(cg.checks.NegativeControl("side"), data).status == "failed"
    assert verdict(cg.checks.NegativeControl("side"), study(2000, 0, "hidden")).status == "passed"


def test_links_that_no_correlation_shows_are_found():
    data = study(2000, 0)
    assert verdict("implications", data.assign(y=data.y + 0.3 * data.z**2)).status == "failed"
    middle = np.digitize(data.z, [-0.5, 0.5])
    coded = data.assign(z=middle, y=data.y + 0.5 * (middle == 1))
    assert verdict("implications", coded, categorical=["z"]).status == "failed"


@pytest.mark.parametrize(
    "shape",
    [
        lambda d: np.abs(d.a * d.b),
        lambda d: 3.0 * (d.a > 0.3),
        lambda d: np.floor(2 * d.a) % 2,
        lambda d: 2.0 * (d.a > (d.group == "north")),
        lambda d: d.a**2 * (d.group == "north"),
    ],
)
def test_a_shared_shape_is_not_taken_for_an_edge_and_hides_none(shape):
    graph = cg.Graph("{a b group} -> {t y side}; t -> y")
    data, estimand = study(3000, 0), cg.identify(graph, "t", "y")
    shared = data.assign(y=data.y + 2 * shape(data), side=data.side + 2 * shape(data))
    assert verdict("implications", shared, estimand).p_value > 0.04
    linked = shared.assign(y=shared.y + 0.3 * data.side)
    assert verdict("implications", linked, estimand).p_value < 0.01


def test_small_studies_with_a_large_step_raise_no_false_alarm():
    estimand, found = cg.identify(cg.Graph("{a b} -> {t y side}; t -> y"), "t", "y"), []
    for seed in range(100, 112):
        data = study(300, seed)
        step = 6 * ((data.a > 0) & (data.b > 0))
        found.append(
            verdict("implications", data.assign(y=data.y + step, side=data.side + step), estimand)
        )
    assert sum(each.p_value < 0.04 for each in found) <= 2


def test_a_small_study_is_seldom_told_that_a_hidden_confounder_is_harmless():
    found = [verdict("implications", study(600, seed, "hidden", "side")) for seed in range(12)]
    statuses = [each.status for each in found]
    assert statuses.count("passed") <= 1
    assert "may be related too" in found[statuses.index("inconclusive")].message


def test_clusters_widen_the_tests():
    studies = [study(1000, seed, "clusters", "whole clusters") for seed in range(10)]
    naive, clustered = (
        sum(verdict("implications", each, cluster=name).p_value < 0.04 for each in studies)
        for name in (None, "cluster")
    )
    assert naive >= 5
    assert clustered <= 2


def test_absent_incomplete_and_unusable_columns_are_reported():
    data = study(600, 0)
    absent = verdict("implications", data.drop(columns="side"))
    assert absent.status == "passed"
    assert "the data lack side" in absent.message
    assert "missing values" in verdict("implications", data.assign(z=data.z[:400])).message
    assert "(side, t)" in verdict("implications", data.assign(side=1)).message
    estimand = cg.identify(cg.Graph("a -> {t y side}; t -> y"), "t", "y")
    assert verdict("implications", data.drop(columns="side"), estimand).status == "inconclusive"


def test_a_front_door_is_held_to_its_graph():
    rng = np.random.default_rng(0)
    hidden, w, *noise = rng.normal(size=(5, 1500))
    t = 1 * (hidden + w + noise[0] > 0)
    estimand = cg.identify(cg.Graph("w -> t -> m -> y; t <-> y"), "t", "y")
    for leak, status in [(0, "passed"), (0.5, "failed")]:
        m = 1 * (t + leak * w + noise[1] > 0.5)
        data = pd.DataFrame({"w": w, "t": t, "m": m, "y": m + hidden + noise[2]})
        assert cg.refute(cg.estimate(estimand, data))["implications"].status == status


@pytest.mark.parametrize("keywords", [{}, {"target": "att"}, {"target": "ato"}])
def test_adjustment_sets_disagree_when_one_is_not_valid(keywords):
    rng = np.random.default_rng(0)
    a, b, noise = rng.normal(size=(3, 2000))
    t = rng.random(2000) < expit(0.7 * a)
    estimand = cg.identify(cg.Graph("t <- a -> b -> y; t -> y"), "t", "y")
    for direct, status in [(0, "passed"), (0.6, "failed")]:
        data = pd.DataFrame({"a": a, "b": a + b, "t": t, "y": t * (1 + a + b) + direct * a + noise})
        data.loc[:99, "a"] = np.nan
        found = verdict("alternative_adjustment", data, estimand, **keywords)
        assert found.status == status
        assert found.table.loc["a", "n"] == 1900
    assert (
        verdict("alternative_adjustment", data.drop(columns="a"), estimand).status == "inconclusive"
    )


def test_what_cannot_be_a_negative_control(effect):
    def control(column):
        return cg.refute(effect, cg.checks.NegativeControl(column))["negative_control"]

    with pytest.raises(cg.DataError, match="Did you mean 'side'"):
        control("sidde")
    with pytest.raises(cg.MethodError, match="treatment or the outcome"):
        control("y")
    assert control("a").status == control("z").status == "inconclusive"
    estimand = cg.identify(cg.Graph("t -> {y side}"), "t", "y")
    with pytest.raises(cg.MethodError, match="t affects side"):
        verdict(cg.checks.NegativeControl("side"), study(100, 0), estimand)


def test_a_negative_control_keeps_the_effects_options():
    data, keywords = study(800, 0), {"target": "att", "weights": "weight", "cluster": "cluster"}
    found = verdict(
        cg.checks.NegativeControl("side"), data, method=cg.Weighting(trim=0.2), **keywords
    )
    direct = cg.estimate(ESTIMAND, data.assign(y=data.side), cg.DoublyRobust(trim=0.2), **keywords)
    assert (found.statistic, found.p_value) == pytest.approx((direct.value, direct.p_value))


def test_balance_fails_on_a_covariate_left_out_and_not_on_chance():
    found = verdict("balance", study(2000, 0), method=cg.Weighting(cg.Logit(["b", "group"])))
    assert found.status == "failed"
    assert "in a," in found.message
    small = [verdict("balance", study(150, seed), target="att") for seed in range(25)]
    assert sum(each.statistic > 0.1 for each in small) >= 3
    for each in small:
        assert each.status == ("inconclusive" if each.statistic > 0.1 else "passed")


@pytest.mark.filterwarnings("ignore:The scores are badly calibrated")
def test_heavier_weights_never_help_balance_to_pass():
    data, estimand = study(2000, 1), cg.identify(cg.Graph("c -> {t y}; t -> y"), "t", "y")
    heavy = data.index[data.t == 0][:15]
    data.loc[heavy, "c"] = np.linspace(-2, 1, 15)
    data["score"] = np.where(data.index.isin(heavy), 0.985, 0.1)
    found = verdict("balance", data, estimand, cg.Weighting("score"), target="att")
    assert (found.status, found.statistic > 0.3) == ("inconclusive", True)


def test_columns_may_have_the_names_of_derived_ones():
    names = {"a": "a random coin", "b": "weight", "side": "hidden"}
    data = study(1000, 0, "hidden", "side").drop(columns="weight")
    graph = cg.Graph([tuple(names.get(end, end) for end in edge) for edge in ESTIMAND.graph.edges])
    usual, renamed = (
        cg.refute(cg.estimate(estimand, frame, PLAIN, target="ato"))
        for estimand, frame in [
            (ESTIMAND, data),
            (cg.identify(graph, "t", "y"), data.rename(columns=names)),
        ]
    )
    for name, each in usual.items():
        assert renamed[name].status == each.status
        assert abs(renamed[name].statistic) == pytest.approx(abs(each.statistic), abs=1e-4)


def test_overlap_follows_the_target_and_the_trimming():
    data = study(2000, 0, "poor overlap")
    with pytest.warns(cg.OverlapWarning):
        found = verdict("overlap", data)
    assert found.status == "failed"
    assert "parted by a" in found.message
    assert verdict("overlap", data, target="ato").status == "passed"
    assert verdict("overlap", data, method=cg.Weighting(trim=0.1)).status == "passed"


def test_a_negative_control_tells_a_spillover_from_a_direct_effect():
    data = study(800, 0).assign(who=range(800))
    ties = pd.DataFrame({"from": range(0, 800, 2), "to": range(1, 800, 2)})
    data["side"] += data["t"].to_numpy()[np.arange(800) ^ 1]
    effect = cg.estimate(cg.Network(ESTIMAND, ties, "who"), data)
    control = cg.checks.NegativeControl("side")
    assert cg.refute(effect, control).passed
    assert cg.refute(effect.spillover, control)["negative_control"].statistic == pytest.approx(
        1, abs=0.25
    )


def test_order_labels_and_units_change_no_test():
    estimand = cg.identify(cg.Graph("{a b group} -> {t y side}; t -> y"), "t", "y")
    data = study(1000, 0).round({"a": 1})
    step = 4 * (data.a > (data.group == "north"))
    data = data.assign(y=data.y + step, side=data.side + step)
    other = data.assign(group=data.group.str[::-1], b=1000 * data.b)[::-1]
    first, second = (verdict("implications", each, estimand).table for each in (data, other))
    pd.testing.assert_frame_equal(first, second, rtol=1e-4)


def test_a_confounder_that_shows_through_an_instrument_is_among_the_explanations():
    z, hidden, push, noise = np.random.default_rng(0).normal(size=(4, 2000))
    data = pd.DataFrame({"z": z, "t": z + hidden + push > 0}).assign(y=hidden + noise)
    found = verdict("implications", data, cg.identify(cg.Graph("z -> t -> y"), "t", "y"))
    assert found.status == "failed"
    assert "a hidden confounder (t <-> y)" in found.message
