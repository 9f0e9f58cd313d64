import json

import numpy as np
import pandas as pd
import pytest

import causalgraph as cg
from tests.simulations.panels import DESIGN, WITH_X, frame, parallel, truth

pytestmark = pytest.mark.filterwarnings("ignore::causalgraph.errors.CausalGraphWarning")
ORGANS = cg.Panel("state", "quarter", "active_choice", "rate")


def by_definition(data, never, weights=None, covariate=False):
    """The overall effect and the event study, one cell at a time."""
    y = data.pivot(index="unit", columns="time", values="y")
    units = data.groupby("unit").first()
    w = pd.Series(1.0 if weights is None else weights, y.index)
    cells = []
    for g in set(units.start) & set(y.columns):
        for t in set(y.columns) - {g - 1}:
            change = y[t] - y[g - 1]
            own = change.notna() & (units.start == g)
            others = change.notna() & (units.start > (y.columns[-1] if never else max(t, g)))
            odds = 1.0
            if covariate:
                x, both = np.column_stack([np.ones(len(y)), units.x]), own | others
                line = np.polyfit(units.x[others], change[others], 1, w=w[others] ** 0.5)
                change, coef = change - np.polyval(line, units.x), np.zeros(2)
                for _ in range(7):
                    e = 1 / (1 + np.exp(-x @ coef))
                    curvature = x.T * (w * both * e * (1 - e)).to_numpy() @ x
                    coef += np.linalg.solve(curvature, x.T @ (w * both * (own - e)))
                odds = np.exp(x @ coef)
            if own.any() and others.any():
                means = [
                    np.average(change[s], weights=v[s]) for s, v in ((own, w), (others, w * odds))
                ]
                cells.append((t - g, w[own].sum(), w[own].sum() * (means[0] - means[1])))
    sums = pd.DataFrame(cells, columns=["lag", "weight", "total"]).groupby("lag").sum()
    after = sums.loc[0:].sum()
    return after.total / after.weight, sums.total / sums.weight


def test_organs_agree_with_an_event_study_regression():
    effect = cg.estimate(ORGANS, "examples/organs/organs.csv")
    assert effect.value == pytest.approx(-0.02134102564, abs=1e-9)
    expected = [-0.002942307692, 0.006296153846, 0, -0.02156538462, -0.02029230769, -0.02216538462]
    assert effect.events.value.tolist() == pytest.approx(expected, abs=1e-9)
    assert effect.events.index.tolist() == [-3, -2, -1, 0, 1, 2]
    assert (effect.target, effect.n, effect.n_dropped) == ("att", 162, 0)
    assert "California" in effect.population
    assert json.loads(json.dumps(effect.to_dict(), allow_nan=False))["events"][3]["since"] == 0


def test_one_treated_unit_gets_the_interval_of_its_placebos():
    from scipy.stats import t

    data = pd.read_csv("examples/organs/organs.csv")
    wide = data.pivot(index="state", columns="quarter", values="rate").drop("California")
    placebos = wide[[4, 5, 6]].mean(axis=1) - wide[3]
    effect = cg.estimate(ORGANS, data)
    assert effect.se == pytest.approx(placebos.std() * np.sqrt(1 + 1 / 26))
    assert effect.ci[1] - effect.value == pytest.approx(t.ppf(0.975, 25) * effect.se)
    assert "placebos" in repr(effect)


@pytest.mark.parametrize("comparison", ["never", "not_yet"])
@pytest.mark.parametrize("covariate", [False, True])
def test_weighted_cells_with_gaps_follow_their_definition(comparison, covariate):
    data = parallel(1, 30, 25, 5, (2, 4), covariate=0.5)
    lost = np.random.default_rng(0).random(len(data)) < 0.1
    data = data[~lost | (data.start - data.time).isin([0, 1])]
    data = data.assign(w=1 + data.unit % 3)
    value, events = by_definition(data, comparison == "never", 1 + np.arange(55) % 3, covariate)
    design = WITH_X if covariate else DESIGN
    effect = cg.estimate(design, data, cg.DiffInDiff(comparison), weights="w")
    assert effect.value == pytest.approx(value, abs=1e-7)
    assert effect.events.value.drop(-1).tolist() == pytest.approx(events.tolist(), abs=1e-7)
    assert "unbalanced" in repr(effect)


@pytest.mark.parametrize("design", [DESIGN, WITH_X])
def test_the_standard_error_is_that_of_each_units_influence(design):
    data = parallel(2, 10, 12, 4, (1, 3), covariate=0.5)
    effect = cg.estimate(design, data)

    def nudged(unit):
        moved = cg.estimate(design, data.assign(w=1 + 1e-5 * (data.unit == unit)), weights="w")
        return np.append(moved.value - effect.value, moved.events.value - effect.events.value)

    errors = np.linalg.norm([nudged(unit) / 1e-5 for unit in range(22)], axis=0)
    assert [effect.se, *effect.events.se] == pytest.approx(errors, rel=1e-3)


def test_copies_within_a_cluster_add_no_precision():
    data = parallel(3, 20, 20)
    copies = pd.concat([data.assign(unit=data.unit + 100 * i) for i in range(3)])
    effect, clustered = cg.estimate(DESIGN, data), cg.estimate(DESIGN, copies, cluster="cluster")
    assert (clustered.se, *clustered.ci) == pytest.approx((effect.se, *effect.ci))
    assert cg.estimate(DESIGN, copies).se == pytest.approx(effect.se / 3**0.5)


@pytest.mark.parametrize(("treated", "untreated"), [(1, 20), (2, 20), (5, 20), (20, 1)])
def test_intervals_cover_with_few_units_on_a_side(treated, untreated):
    studies = [parallel(seed, treated, untreated, 5, (2, 3)) for seed in range(100)]
    ends = np.array([np.subtract(cg.estimate(DESIGN, d, level=0.9).ci, truth(d)) for d in studies])
    assert 0.83 <= np.mean((ends[:, 0] <= 0) & (ends[:, 1] >= 0)) <= 0.98


def test_last_periods_with_no_untreated_unit_are_left_out():
    data = parallel(4, 30, 0)
    with pytest.warns(cg.CausalGraphWarning, match="from 6 on, which have no untreated unit"):
        effect = cg.estimate(DESIGN, data)
    assert effect.value == pytest.approx(by_definition(data, never=False)[0])
    assert (effect.n, effect.n_dropped) == (180, 60)
    assert "20 units" in effect.population
    with pytest.raises(cg.DataError, match="not_yet"):
        cg.estimate(DESIGN, data, cg.DiffInDiff("never"))


def test_a_covariate_that_decides_the_treatment_is_named():
    data = parallel(5)
    with pytest.raises(cg.OverlapError, match="most by x"):
        cg.estimate(WITH_X, data.assign(x=data.x + 20 * (data.start < 8)))
    with pytest.warns(cg.OverlapWarning, match="cohort of 3"):
        cg.estimate(WITH_X, data.assign(x=np.where(data.unit == 0, "rare", "usual")))


def test_covariates_in_other_forms_change_nothing():
    data = parallel(6, covariate=0.5).assign(code=lambda d: d.unit % 4, same=1.0)
    design = cg.Panel("unit", "time", "t", "y", ["x", "code"])
    effect = cg.estimate(design, data, categorical=["code"])
    other = data.assign(x=data.x * 1e4 + 1.7e9, code=data.code.map(dict(enumerate("dbca"))))
    changed = cg.estimate(cg.Panel("unit", "time", "t", "y", ["same", "code", "x"]), other)
    assert (changed.value, *changed.ci) == pytest.approx((effect.value, *effect.ci))


def test_groups_are_studies_of_their_own():
    data = parallel(7).assign(half=lambda d: d.unit % 2, cluster=lambda d: d.unit // 4)
    effect = cg.estimate(DESIGN, data, by="half", cluster="cluster")
    assert effect.groups[1].value == pytest.approx(cg.estimate(DESIGN, data[data.half == 1]).value)
    assert 0.01 < effect.groups_p_value <= 1


def test_two_units_cannot_show_their_noise():
    with pytest.raises(cg.DataError, match="at least 3"):
        cg.estimate(DESIGN, parallel(0, 1, 1))


def test_data_without_noise_give_the_exact_effect_and_no_false_alarm():
    y = 0.1 * np.arange(6)[:, None] + 0.7 * np.arange(9)
    effect = cg.estimate(DESIGN, frame(y, np.resize([3, 4, 6], 9), 2.0))
    assert effect.ci == pytest.approx((2, 2))
    assert cg.refute(effect)["earlier_trends"].status == "passed"


def test_earlier_trends_fail_on_a_drift_and_seldom_otherwise():
    def failures(drift, draws):
        effects = (cg.estimate(DESIGN, parallel(seed, drift=drift)) for seed in range(draws))
        return sum(not cg.refute(effect).passed for effect in effects)

    assert failures(0, 40) <= 5
    assert failures(0.3, 5) == 5
    one_before = cg.estimate(DESIGN, parallel(0, starts=(1,)))
    assert cg.refute(one_before)["earlier_trends"].status == "inconclusive"
