import numpy as np
import pandas as pd
import pytest

import causalgraph as cg
from tests.simulations.instruments import frontdoor_study

pytestmark = pytest.mark.filterwarnings("ignore::causalgraph.CausalGraphWarning")

DOOR = "t -> m -> y; t <-> y"


def door(data, edges="", **options):
    return cg.estimate(cg.identify(cg.Graph(f"{DOOR}; {edges}"), "t", "y"), data, **options)


def cells(rows=3000, arms=2):
    rng = np.random.default_rng(0)
    c, hidden = rng.integers(2, size=(2, rows))
    t = rng.binomial(arms - 1, 0.25 + 0.2 * c + 0.3 * hidden)
    m, m2 = rng.binomial(2, 0.3 + 0.15 * t + 0.1 * c), rng.binomial(1, 0.3 + 0.2 * t)
    y = rng.binomial(1, 0.1 + 0.15 * m * hidden + 0.2 * m2 + 0.2 * c)
    return pd.DataFrame({"c": c, "t": t, "m": m, "m2": m2, "y": y, "w": rng.integers(1, 4, rows)})


def by_hand(data, level, mediators, among=None):
    """The front-door sum, a term at a time."""
    total, target = 0, data if among is None else data[data.t == among]
    for (c, t), rows in target.groupby(["c", "t"]):
        here = data[data.c == c]
        outcomes = here[here.t == t].groupby(mediators).y.mean()
        sizes = here[here.t == level].groupby(mediators).size()
        total += len(rows) / len(target) * (outcomes * sizes).sum() / sizes.sum()
    return total


def test_pearls_table():
    table = pd.DataFrame(np.indices((2, 2, 2)).reshape(3, -1).T, columns=["t", "m", "y"])
    effect = door(table.loc[table.index.repeat([342, 38, 19, 1, 2, 18, 57, 323])])
    assert effect.means == pytest.approx({0: 0.4975, 1: 0.4525})
    assert effect.se == pytest.approx(0.03884180551)


@pytest.mark.parametrize(("target", "among"), [("ate", None), ("att", 1), ("atc", 0)])
def test_two_mediators_and_a_covariate_follow_the_formula(target, among):
    data = cells()
    effect = door(data, "t -> m2 -> y; c -> {t m y}", target=target)
    assert effect.means == pytest.approx({x: by_hand(data, x, ["m", "m2"], among) for x in (0, 1)})


def test_a_third_level_counts_among_everyone():
    data = cells(arms=3).assign(c=0)
    effect = door(data, treated=2, control=0)
    assert effect.value == pytest.approx(by_hand(data, 2, ["m"]) - by_hand(data, 0, ["m"]))


def test_ratios_weights_and_clusters():
    data = cells().assign(g=np.arange(3000))
    low, high = door(data).means.values()
    assert door(data, scale="ratio").value == pytest.approx(high / low)
    assert door(data, scale="odds_ratio").value == pytest.approx(
        high / (1 - high) / low * (1 - low)
    )
    weighted, repeated = (
        door(data, weights="w"),
        door(data.loc[data.index.repeat(data.w)], cluster="g"),
    )
    assert (weighted.value, weighted.se) == pytest.approx((repeated.value, repeated.se), rel=1e-3)


@pytest.mark.parametrize(
    "kind", ["number, squared", "number, bent covariate", "two mediators", "0/1 outcome", "dose"]
)
def test_number_mediators_find_the_truth_in_any_order_and_units(kind):
    data, estimand, truth = frontdoor_study(np.random.default_rng(0), kind, 8000)
    effect = cg.estimate(estimand, data)
    assert abs(effect.value - truth) < 3 * effect.se < 0.2 * truth
    other = cg.estimate(estimand, data[::-1].assign(m=data.m * 1e4 + 1e9))
    assert (other.value, other.se) == pytest.approx((effect.value, effect.se), rel=1e-5)


@pytest.mark.parametrize("kind", ["number, bent covariate", "dose"])
def test_the_error_is_the_spread_of_the_estimates(kind):
    rng = np.random.default_rng(1)
    studies = (frontdoor_study(rng, kind, 500) for _ in range(80))
    found = [cg.estimate(estimand, data) for data, estimand, _ in studies]
    spread = np.std([effect.value for effect in found])
    assert np.mean([effect.se for effect in found]) == pytest.approx(spread, rel=0.2)


def test_named_doses():
    data, estimand, truth = frontdoor_study(np.random.default_rng(0), "dose", 5000)
    effect = cg.estimate(estimand, data, treated=1, control=-1)
    assert abs(effect.value - 2 * truth) < 3 * effect.se < 0.4
    with pytest.raises(cg.OverlapError, match="within that range"):
        cg.estimate(estimand, data, treated=50, control=0)
    for keyword in ({"scale": "ratio"}, {"target": "att"}):
        with pytest.raises(cg.MethodError, match=next(iter(keyword))):
            cg.estimate(estimand, data, **keyword)


def test_refusals():
    data, noise = cells(), np.random.default_rng(0).normal(size=3000)
    lacking = data.assign(m=data.m.map({0: "low", 1: "mid", 2: "high"}))[data.t | (data.m < 2) > 0]
    with pytest.raises(cg.OverlapError, match="m = high has t = 0"):
        door(lacking)
    with pytest.raises(cg.OverlapError, match="outside the range"):
        door(data.assign(m=20 * data.t + noise))
    with pytest.raises(cg.OverlapError, match="decide t exactly"):
        door(data.assign(t=noise, m=2 * noise))
    with pytest.raises(cg.OverlapError, match=r"counterpart in the other group.* most by c"):
        door(data.assign(c=20 * data.t + noise), "c -> {t m y}")
    with pytest.raises(cg.DataError, match="one value"):
        door(data.assign(m=1))
    with pytest.raises(cg.DataError, match="usable rows"):
        door(data.assign(m=noise)[:15])
    with pytest.raises(cg.MethodError, match="missing='weight'"):
        door(data, missing="weight")


def test_a_count_mediator_may_trail_off_in_one_arm():
    rng = np.random.default_rng(0)
    hidden, own, noise = rng.normal(size=(3, 4000))
    t = 1 * (hidden + own > 0)
    m = rng.poisson(0.3 + 0.3 * t).clip(max=3)
    m[t.argmax()] = 4
    effect = door(pd.DataFrame({"t": t, "m": m, "y": 2 * m + hidden + noise}))
    assert abs(effect.value - 0.6) < 3 * effect.se < 0.2
