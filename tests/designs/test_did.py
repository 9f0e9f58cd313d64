import json
import tracemalloc

import numpy as np
import pandas as pd
import pytest

import causalgraph as cg
from tests.simulations.panels import DESIGN, WITH_X, frame, parallel, surveys, truth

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
    assert effect.interval == "Conley-Taber"
    assert "placebos" in repr(effect)


def coverage(studies, design=DESIGN, **options):
    ends = [np.subtract(cg.estimate(design, d, **options).ci, truth(d)) for d in studies]
    return np.mean(np.prod(ends, axis=1) <= 0)


def test_a_noisy_treated_unit_is_covered_or_warned_of():
    assert coverage(parallel(seed, 1, 20, 9, (6,), louder=3) for seed in range(80)) >= 0.9
    with pytest.warns(cg.CausalGraphWarning, match="no noisier than others"):
        cg.estimate(DESIGN, parallel(0, 1, 20, 4, (2,)))


def test_a_quiet_treated_unit_gets_a_shorter_interval_but_never_none():
    usual, quiet, flat = (
        cg.estimate(DESIGN, parallel(0, 1, 30, 14, (11,), louder=k)) for k in (1, 0.6, 0)
    )
    assert usual.se > quiet.se >= flat.se > usual.se / 3


def test_a_small_treated_cluster_is_covered_without_earlier_periods():
    sizes = (1, 30, 4, 40, 10, 2, 30, 40)
    studies = (parallel(seed, 1, 31, 2, (1,), sizes=sizes) for seed in range(100))
    assert coverage(studies, cluster="cluster") >= 0.88


def test_placebos_leave_out_the_trends_that_covariates_explain():
    data = parallel(1, 1, 30, covariate=0)
    steep = data.assign(y=data.y + 5 * data.x * data.time)
    assert cg.estimate(WITH_X, steep).se < 1.2 * cg.estimate(WITH_X, data).se


def test_each_cohort_is_the_study_of_it_alone():
    data, method = parallel(8, 60, 40), cg.DiffInDiff("never")
    effect = cg.estimate(DESIGN, data.assign(time=data.time + 2000), method)
    assert effect.cohorts.units.to_dict() == {2003: 20, 2004: 20, 2006: 20}
    for start, row in effect.cohorts.iterrows():
        alone = cg.estimate(DESIGN, data[data.start.isin([start - 2000, 8])], method)
        assert [row.value, row.se] == pytest.approx([alone.value, alone.se])
    assert effect.to_dict()["cohorts"][1]["cohort"] == 2004
    assert "2006" in repr(effect)


def test_the_band_is_the_sup_t_quantile_and_follows_the_seed():
    from scipy.stats import multivariate_normal

    y = np.random.default_rng(0).normal(size=(6, 4000))  # changes from one base correlate by 1/2
    data = frame(y, np.resize([3, 6], 4000), 0.0)
    events = cg.estimate(DESIGN, data).events
    reach = ((events.band_high - events.value) / events.se).drop(-1).to_numpy()
    inside = multivariate_normal(cov=(np.eye(5) + 1) / 2).cdf(reach, lower_limit=-reach)
    assert inside == pytest.approx(0.95, abs=0.008)
    assert events.equals(cg.estimate(DESIGN, data).events)
    assert not events.equals(cg.estimate(DESIGN, data, seed=1).events)


def test_memory_grows_with_the_rows_of_a_long_panel():
    rng, periods = np.random.default_rng(0), 3000
    data = frame(rng.normal(size=(periods, 12)), np.r_[900, 1500, 2000, [periods] * 9], 1.0)
    tracemalloc.start()
    effect = cg.estimate(DESIGN, data)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert effect.ci[0] < 1 < effect.ci[1]
    assert peak < 8 * periods**2 / 2


def test_cross_sections_are_the_panel_of_their_weighted_means():
    data = surveys(0).assign(w=lambda d: 1 + d.index % 3)
    cells = data.assign(y=data.y * data.w).groupby(["unit", "time", "t"], as_index=False).sum()
    cells = cells.assign(y=cells.y / cells.w, w=cells.groupby("unit").w.transform("mean"))
    effect, means = (cg.estimate(DESIGN, each, weights="w") for each in (data, cells))
    assert (effect.value, *effect.ci) == pytest.approx((means.value, *means.ci))
    assert (effect.n, effect.n_dropped) == (len(data), 0)
    assert "repeated cross-sections" in repr(effect)


def test_two_groups_give_the_regression_with_robust_errors():
    data = surveys(1, 1, 1, (3,)).query("time in (2, 3)")
    cells = data.groupby(["unit", "time"]).y
    with pytest.warns(cg.CausalGraphWarning, match="only the sampling of rows"):
        effect = cg.estimate(DESIGN, data)
    assert effect.value == pytest.approx(cells.mean() @ [-1, 1, 1, -1])
    assert effect.se == pytest.approx(np.linalg.norm(cells.sem()))


def test_covariates_of_rows_remove_composition_and_trends():
    data = surveys(2, covariate=0).assign(kind=lambda d: np.where(d.index % 3, "a", "b"))
    bent = data.assign(y=data.y + data.x * (1 + data.time) + 2 * (data.kind == "a") * data.time)
    design = cg.Panel("unit", "time", "t", "y", ["x", "kind"])
    effect, expected = cg.estimate(design, bent), cg.estimate(design, data)
    assert (effect.value, effect.se) == pytest.approx((expected.value, expected.se))
    assert cg.estimate(DESIGN, bent).ci[0] > 1
    with pytest.raises(cg.OverlapError, match="most by x"):
        cg.estimate(WITH_X, data.assign(x=data.x + 20 * data.t))


def test_the_error_of_the_slopes_is_in_the_standard_error():
    data = surveys(0, 1, 1, (3,), rows=(2000, 2001), shock=0).query("time in (2, 3)")
    data["x"] = data.x - data.groupby(["unit", "time"]).x.transform("mean") + 1.2 * data.t
    # Four means of variance 1 / 2000, and a slope of that variance times the gap in x.
    assert cg.estimate(WITH_X, data).se ** 2 == pytest.approx((4 + 1.2**2) / 2000, rel=0.1)


def test_subgroups_of_cross_sections_may_split_the_groups():
    data = surveys(3).assign(sex=lambda d: d.index % 2)
    effect = cg.estimate(DESIGN, data, by="sex")
    assert effect.groups[1].value == pytest.approx(cg.estimate(DESIGN, data[data.sex == 1]).value)
    assert 0.01 < effect.groups_p_value <= 1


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
    data = parallel(2, 40, 45, 3, (1, 2), covariate=0.5)
    effect = cg.estimate(design, data)

    def nudged(unit):
        moved = cg.estimate(design, data.assign(w=1 + 1e-5 * (data.unit == unit)), weights="w")
        return np.r_[moved.value, moved.events.value, moved.cohorts.value] - values

    values = np.r_[effect.value, effect.events.value, effect.cohorts.value]
    errors = np.linalg.norm([nudged(unit) / 1e-5 for unit in range(85)], axis=0)
    assert [effect.se, *effect.events.se, *effect.cohorts.se] == pytest.approx(errors, rel=1e-3)


def test_small_sides_get_welchs_standard_error_inside_a_wald_interval():
    from scipy.stats import t

    data = parallel(2, 4, 6, 2, (1,))
    change = data.pivot(index="unit", columns="time", values="y").diff(axis=1)[1]
    effect = cg.estimate(DESIGN, data)
    assert effect.se == pytest.approx(np.hypot(change[:4].sem(), change[4:].sem()))
    assert effect.df == pytest.approx((1 / 4 + 1 / 6) ** 2 / (1 / 48 + 1 / 180))
    assert effect.ci[1] - effect.value == pytest.approx(t.ppf(0.975, effect.df) * effect.se)
    assert effect.interval == "Wald"


def test_copies_within_a_cluster_add_no_precision():
    data = parallel(3, 20, 20)
    copies = pd.concat([data.assign(unit=data.unit + 100 * i) for i in range(3)])
    effect, clustered = cg.estimate(DESIGN, data), cg.estimate(DESIGN, copies, cluster="cluster")
    assert (clustered.se, *clustered.ci) == pytest.approx((effect.se, *effect.ci))
    assert cg.estimate(DESIGN, copies).se == pytest.approx(effect.se / 3**0.5)


@pytest.mark.parametrize(("treated", "untreated"), [(1, 20), (2, 20), (5, 20), (20, 1)])
def test_intervals_cover_with_few_units_on_a_side(treated, untreated):
    studies = [parallel(seed, treated, untreated, 5, (2, 3)) for seed in range(100)]
    assert 0.83 <= coverage(studies, level=0.9) <= 0.98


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


@pytest.mark.parametrize("data", [parallel(0, 5, 0, 8, (2, 3, 4)), surveys(0, 3, 1, (3, 4))])
def test_the_band_ignores_the_order_of_rows_with_few_units(data):
    shuffled = (data.sample(frac=1, random_state=seed) for seed in range(4))
    first, *others = (cg.estimate(DESIGN, each).events.band_high.tolist() for each in shuffled)
    assert others == [pytest.approx(first)] * 3
