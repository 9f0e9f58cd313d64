import numpy as np
import pandas as pd
import pytest

import causalgraph as cg
from tests.simulations.studies import estimand_for, expit

pytestmark = pytest.mark.filterwarnings("ignore::causalgraph.CausalGraphWarning")
ESTIMAND = estimand_for("x")


def study(seed, rows=1000, on_treatment=0.0, on_effect=0.0):
    """The column g is not adjusted for, and may move the treatment or the effect."""
    rng = np.random.default_rng(seed)
    x, g = rng.normal(size=rows), rng.integers(2, size=rows)
    t = 1 * (rng.random(rows) < expit(0.7 * x + on_treatment * (g - 0.5)))
    y = t * (1 + on_effect * g) + 2 * x + rng.normal(size=rows)
    return pd.DataFrame({"x": x, "g": g, "t": t, "y": y})


@pytest.mark.parametrize("role", [{"on_treatment": 2}, {"on_effect": 2}])
def test_averages_of_one_fit_cover_though_the_models_lack_the_column(role):
    method, truth = cg.DoublyRobust(cg.Spline(), cg.Spline()), 1 + role.get("on_effect", 0)
    groups = [
        cg.estimate(ESTIMAND, study(s, 500, **role), method, by="g").groups for s in range(150)
    ]
    covered = [g[0].ci[0] < 1 < g[0].ci[1] for g in groups]
    covered += [g[1].ci[0] < truth < g[1].ci[1] for g in groups]
    assert 0.92 < np.mean(covered) < 0.98


def test_asking_for_groups_leaves_the_whole_effect_as_it_is():
    data = study(0, on_effect=1)
    effect = cg.estimate(ESTIMAND, data, by="g")
    assert effect.ci == cg.estimate(ESTIMAND, data).ci
    assert effect.groups[0].value < effect.value < effect.groups[1].value
    assert [(each.n, each.n_dropped) for each in effect.groups.values()] == [
        (size, 0) for size in data.g.value_counts().sort_index()
    ]


@pytest.mark.parametrize("method", ["doubly_robust", "weighting", "matching"])
def test_a_level_with_one_arm_says_so_alone(method):
    data = study(0).astype({"g": str})
    data.loc[data.index[data.t == 0][:150], "g"] = "island"
    with pytest.warns(cg.CausalGraphWarning, match="Where g = island: There is no estimate"):
        effect = cg.estimate(ESTIMAND, data, method, by="g")
    assert list(effect.groups) == ["0", "1"]
    assert effect.groups_p_value > 0.01


def test_ordered_categories_keep_their_order():
    data = study(0)
    data["band"] = pd.qcut(data.x, 3, labels=["low", "mid", "high"])
    assert list(cg.estimate(ESTIMAND, data, by="band").groups) == ["low", "mid", "high"]


def test_a_groups_checks_and_weights_are_about_its_own_rows():
    data = study(0).assign(before=lambda d: d.t * d.g + d.x + np.sin(np.arange(len(d))))
    groups = cg.estimate(ESTIMAND, data, by="g").groups
    assert (groups[0].weights > 0).equals(data.g == 0)
    check = cg.checks.NegativeControl("before")
    assert [cg.refute(groups[g], [check]).passed for g in (0, 1)] == [True, False]
    assert cg.refute(groups[0]).passed
