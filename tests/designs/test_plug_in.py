import pickle

import numpy as np
import pytest

import causalgraph as cg
from tests.designs.test_frontdoor import cells
from tests.simulations.pathways import napkin_study


def test_the_napkin_formula_by_hand():
    data, estimand, truth = napkin_study(np.random.default_rng(0), 20_000)
    effect, shares = cg.estimate(estimand, data), data.w.value_counts(normalize=True)
    for level, mean in effect.means.items():
        own = data.assign(is_in=data.t == level, y=data.y * (data.t == level))
        sums = own.groupby(["z", "w"])[["y", "is_in"]].mean().mul(shares, axis=0, level="w")
        by_z = sums.groupby("z").y.sum() / sums.groupby("z").is_in.sum()
        assert mean == pytest.approx(by_z @ data.z[data.t == level].value_counts(normalize=True))
    assert abs(effect.value - truth) < 3 * effect.se < 0.15
    assert cg.estimate(estimand, data, treated=0).value == pytest.approx(-effect.value)
    assert estimand.formula in cg.report(pickle.loads(pickle.dumps(effect)), cg.refute(effect)).html


@pytest.mark.parametrize("options", [{}, {"weights": "w"}, {"scale": "odds_ratio"}, {"by": "c"}])
def test_it_agrees_with_the_front_door(options):
    graph, data = cg.Graph("t -> m -> y <-> t"), cells()
    door, general = (
        cg.estimate(cg.identify(graph, "t", "y", strategy=strategy), data, **options)
        for strategy in ("frontdoor", "general")
    )
    assert general.value == pytest.approx(door.value)
    assert general.se == pytest.approx(door.se, rel=0.01)


def test_several_treatments_fall_back_on_it():
    estimand = cg.identify(cg.Graph("t -> m -> y <-> t; m2 -> y"), ["t", "m2"], "y")
    effect = cg.estimate(estimand, cells(20_000), treated=(0, 1), control=(0, 0))
    assert estimand.strategy == "general"
    assert abs(effect.value - 0.2) < 3 * effect.se < 0.05


def test_a_needed_cell_must_have_rows_and_others_need_not():
    data, estimand, _ = napkin_study(np.random.default_rng(0))
    with pytest.raises(cg.OverlapError, match="w = 1 and z = 0"):
        cg.estimate(estimand, data.query("w == 0 or z == 1"))
    assert cg.estimate(estimand, data.query("w == 0 or z == 1 or t == 0")).se < 0.3
    with pytest.raises(cg.DataError, match=r"'w' holds .* Group them"):
        cg.estimate(estimand, data.assign(w=data.y))
    with pytest.raises(cg.MethodError, match="not rules"):
        cg.estimate(estimand, data, treated={"when": "w", "above": 0})


def test_an_effect_that_the_graph_rules_out_says_so():
    with pytest.warns(cg.CausalGraphWarning, match="zero by the graph"):
        effect = cg.estimate(cg.identify(cg.Graph("y -> t"), "t", "y"), cells())
    assert (effect.value, effect.se) == (0, 0)


@pytest.mark.parametrize(
    ("edges", "options", "reach"),
    [
        ("t -> s", {}, "for everyone"),
        ("c -> s", {}, "only for units like those selected on s"),
        ("c -> s", {"strategy": "general"}, "only for"),
        ("c -> s", {"through": "m"}, "only for"),
    ],
)
def test_an_effect_says_whom_selection_leaves_it_about(edges, options, reach):
    graph = cg.Graph(f"c -> y; t -> m -> y; {edges}", selected="s")
    assert reach in cg.estimate(cg.identify(graph, "t", "y", **options), cells()).population
