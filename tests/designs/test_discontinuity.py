from datetime import date
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import causalgraph as cg
from causalgraph.designs.local_polynomial import Side
from tests.simulations import discontinuity

pytestmark = pytest.mark.filterwarnings("ignore::causalgraph.CausalGraphWarning")

TRANSFERS = pd.read_csv(Path(__file__).parents[2] / "examples/transfers/transfers.csv")
SHARP, FUZZY = cg.Discontinuity("x", 0, "y"), cg.Discontinuity("x", 0, "y", "t")


def study(seed=0, **design):
    return discontinuity.study(np.random.default_rng(seed), **design)[0]


def numbers(effect):
    return [effect.value, effect.se, *effect.ci, effect.p_value]


def test_transfers_agree_with_rdrobust():
    effect = cg.estimate(cg.Discontinuity("income", 0, "support"), TRANSFERS)
    expected = [0.02470184194, 0.06235893977, -0.09739046541, 0.1883242983, 0.00521982997]
    assert [*numbers(effect)[:4], effect.bandwidth] == pytest.approx(expected, rel=1e-4)
    paid = cg.Discontinuity("income", 0, "support", "participation")
    effect = cg.estimate(paid, TRANSFERS, cg.LocalPolynomial(0.01))
    expected = [0.03348175396, 0.04307073814, -0.1750971649, 0.09188732008]
    assert numbers(effect)[:4] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(("degree", "kernel"), [(0, "uniform"), (1, "triangular"), (3, "uniform")])
def test_the_jumps_are_those_of_weighted_polynomials(degree, kernel):
    data = study()
    effect = cg.estimate(SHARP, data, cg.LocalPolynomial(0.5, degree, kernel), weights="w")
    near = data[data.x.abs() <= 0.5]
    near = near.assign(k=np.sqrt(near.w * (1 - 2 * near.x.abs() * (kernel == "triangular"))))

    def jump(order):
        left, right = (np.polyfit(s.x, s.y, order, w=s.k)[-1] for _, s in near.groupby(near.x >= 0))
        return right - left

    # With one bandwidth for both fits, correcting the bias is fitting one degree higher.
    assert (effect.value, np.mean(effect.ci)) == pytest.approx((jump(degree), jump(degree + 1)))


@pytest.mark.parametrize("values", [4, 30, 10_000])
def test_neighbours_are_the_three_nearest_and_their_ties(values):
    rng = np.random.default_rng(values)
    x, y = np.sort(rng.integers(values, size=40)), rng.normal(size=40)
    expected = []
    for i in range(40):
        gaps, others = np.delete(np.abs(x - x[i]), i), np.delete(y, i)
        near = others[gaps <= np.sort(gaps)[2]]
        expected.append((y[i] - near.mean()) * np.sqrt(len(near) / (len(near) + 1)))
    assert Side(x * 0.1, y[None], np.ones(40)).neighbour_residuals(40)[0] == pytest.approx(expected)


@pytest.mark.parametrize("design", [{}, {"step": 1 / 512}, {"step": 1 / 32}, {"clusters": 30}])
def test_order_units_and_labels_change_nothing(design):
    data, cluster = study(take_up=0.7, **design), "g" if "clusters" in design else None
    changed = data.sample(frac=1, random_state=0).assign(
        x=lambda d: d.x * 0.37 + 1990.1, t=lambda d: d.t.map({0: "no", 1: "Yes"}), g=lambda d: -d.g
    )
    one = cg.estimate(FUZZY, data, cluster=cluster)
    other = cg.estimate(cg.Discontinuity("x", 1990.1, "y", "t"), changed, cluster=cluster)
    assert numbers(other) == pytest.approx(numbers(one), rel=1e-6)
    assert other.bandwidth == pytest.approx(0.37 * one.bandwidth)
    p_values = [[each.p_value for each in cg.refute(e).values()] for e in (one, other)]
    assert p_values[1] == pytest.approx(p_values[0], rel=1e-4)


@pytest.mark.parametrize("cutoff", ["2020-03-01", date(2020, 3, 1), np.datetime64("2020-03-01")])
def test_dates_are_days_from_the_cutoff(cutoff):
    data = study().assign(x=lambda d: (d.x * 100).round())
    expected = cg.estimate(SHARP, data, cg.LocalPolynomial(28))
    dates = pd.Timestamp("2020-03-01") + pd.to_timedelta(data.x, "D")
    method = cg.LocalPolynomial(pd.Timedelta(weeks=4))
    for column in (dates, dates.dt.date, dates.astype(str), dates.dt.tz_localize("Europe/Oslo")):
        effect = cg.estimate(cg.Discontinuity("x", cutoff, "y"), data.assign(x=column), method)
        assert numbers(effect) == pytest.approx(numbers(expected))
    assert "x = 2020-03-01" in effect.population
    assert effect.estimand.to_dict()["cutoff"] == "2020-03-01"
    assert cg.refute(effect)["placebo_cutoffs"].table.index[0].startswith("20")


def test_a_row_at_the_cutoff_is_above_it_in_single_precision():
    data = study(step=0.02).assign(x=lambda d: d.x + 0.7)
    design, method = cg.Discontinuity("x", 0.7, "y"), cg.LocalPolynomial(0.31)
    single = cg.estimate(design, data.astype({"x": "float32"}), method)
    assert single.n_near == cg.estimate(design, data, method).n_near


@pytest.fixture
def scores():
    rng = np.random.default_rng(0)
    x = rng.integers(50, 91, 4000)
    return pd.DataFrame(
        {"x": x, "t": x <= 70, "y": 0.3 * x + 9 * (x <= 70) + rng.normal(size=4000)}
    )


def test_treatment_at_or_below_the_cutoff_mirrors_that_at_or_above(scores):
    mirrored = cg.estimate(cg.Discontinuity("x", -70, "y"), scores.assign(x=-scores.x))
    assert mirrored.value == pytest.approx(9, abs=0.5)
    for keywords in ({"treatment": "t"}, {"treated_if": "<="}):
        effect = cg.estimate(cg.Discontinuity("x", 70, "y", **keywords), scores)
        assert numbers(effect) == pytest.approx(numbers(mirrored))
        assert f"{(scores.x == 70).sum()} rows have x = 70" in effect.notes[0]
        found, expected = cg.refute(effect), cg.refute(mirrored)
        assert found["bunching"].statistic == pytest.approx(-expected["bunching"].statistic)
        assert found["bandwidth_sensitivity"].table.value[1] == pytest.approx(effect.value)
    above = cg.estimate(cg.Discontinuity("x", 70, "y", treated_if=">"), scores)
    assert above.value == pytest.approx(-mirrored.value)


def test_partial_take_up_settles_the_side_too(scores):
    taken = scores.t & (np.arange(4000) % 2 == 0)
    data = scores.assign(t=taken, y=scores.y - 9 * (scores.t & ~taken))
    assert (
        "below the cutoff, as their t"
        in cg.estimate(cg.Discontinuity("x", 70, "y", "t"), data).notes[0]
    )
    assert "above the cutoff." in cg.estimate(cg.Discontinuity("x", 71, "y", "t"), data).notes[0]


def test_rows_that_seem_to_be_on_the_wrong_side_are_warned_of(scores):
    with pytest.warns(cg.CausalGraphWarning, match="treated_if="):
        cg.estimate(cg.Discontinuity("x", 70, "y"), scores)
    assert not cg.estimate(cg.Discontinuity("x", 71, "y"), scores).caveats
    assert not cg.estimate(cg.Discontinuity("x", 70, "y", treated_if="<="), scores).caveats
    with pytest.raises(cg.MethodError, match="treated_if"):
        cg.Discontinuity("x", 70, "y", treated_if="below")


def test_a_rare_event_is_covered_whichever_side_is_treated():
    rng, covered = np.random.default_rng(0), []
    for _ in range(300):
        x = rng.uniform(-1, 1, 600)
        data = pd.DataFrame({"x": x, "y": rng.random(600) < 0.02 + 0.08 * (x >= 0)})
        low, high = cg.estimate(SHARP, data).ci
        covered.append(low <= 0.08 <= high)
    assert np.mean(covered) >= 0.93
    below = cg.estimate(cg.Discontinuity("x", 0, "y", treated_if="<"), data)
    assert below.ci == pytest.approx((-high, -low))


def test_full_take_up_is_the_sharp_design():
    data = study()
    assert numbers(cg.estimate(FUZZY, data)) == pytest.approx(numbers(cg.estimate(SHARP, data)))
    assert cg.estimate(FUZZY, data, treated=0).value == pytest.approx(
        -cg.estimate(SHARP, data).value
    )


def test_copies_within_a_cluster_add_no_precision():
    data, method = study().assign(g=np.arange(2000)), cg.LocalPolynomial(0.4)
    once = cg.estimate(SHARP, data, method, cluster="g")
    assert numbers(cg.estimate(SHARP, pd.concat([data] * 3), method, cluster="g")) == pytest.approx(
        numbers(once)
    )
    assert once.se == pytest.approx(cg.estimate(SHARP, data, method).se, rel=0.1)


def test_no_jump_in_the_treatment_leaves_the_effect_unbounded():
    with pytest.warns(cg.CausalGraphWarning, match="t jumps by only"):
        effect = cg.estimate(FUZZY, study(take_up=0))
    assert effect.ci == (-np.inf, np.inf)
    assert effect.p_value > 0.05
    assert "unbounded" in effect.sentence()


@pytest.mark.parametrize("design", [{}, {"take_up": 0.25}, {"clusters": 20}])
def test_intervals_cover_and_agree_with_their_p_values(design):
    rng, covered = np.random.default_rng(0), []
    for _ in range(150):
        data, estimand, options = discontinuity.study(rng, 1000, **design)
        effect = cg.estimate(estimand, data, **options)
        covered.append(effect.ci[0] <= discontinuity.EFFECT <= effect.ci[1])
        assert (effect.p_value < 0.05) == (not effect.ci[0] <= 0 <= effect.ci[1])
    assert np.mean(covered) >= 0.88


def test_missing_values_and_groups():
    data = study().assign(half=np.arange(2000) % 2)
    gappy = data.assign(x=data.x.mask(data.half == 1))
    with pytest.raises(cg.DataError, match=r"missing values in x \(1,000\)"):
        cg.estimate(SHARP, gappy)
    dropped = cg.estimate(SHARP, gappy, missing="drop")
    assert (dropped.n, dropped.n_dropped) == (1000, 1000)
    assert numbers(cg.estimate(SHARP, data, by="half").groups[0]) == pytest.approx(numbers(dropped))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda d: d.assign(x=d.x + 5), "No row has x below"),
        (lambda d: d.assign(x=(d.x * 3).round()), "distinct values"),
        (lambda d: d[:25], "Too few points"),
        (lambda d: d[:0], "no rows"),
        (lambda d: d.assign(x=d.x + 3 * np.sign(d.x)), "Too few points lie near"),
        (lambda d: d.assign(x=d.x.astype(object).mask(d.index == 7, "n/k")), "row 7 has 'n/k'"),
        (lambda d: d.assign(x=d.x.mask(d.index == 7, np.inf)), "infinite"),
        (lambda d: d.assign(x=pd.to_datetime(d.x * 1e12)), "holds dates"),
        (lambda d: d.assign(t=d.x > 0.85), "does not jump at all"),
    ],
)
def test_data_that_cannot_answer(change, words):
    with pytest.raises(cg.DataError, match=words):
        cg.estimate(FUZZY, change(study()))


@pytest.mark.parametrize(
    "keyword",
    [{"scale": "ratio"}, {"missing": "weight"}, {"treated": 1}, {"categorical": ["g"]}],
)
def test_keywords_without_meaning(keyword):
    with pytest.raises(cg.MethodError, match=next(iter(keyword))):
        cg.estimate(SHARP, study(), **keyword)


@pytest.mark.parametrize(
    "option", [{"bandwidth": 0}, {"bandwidth": "1"}, {"degree": 9}, {"kernel": "normal"}]
)
def test_options_without_meaning(option):
    with pytest.raises(cg.MethodError, match=next(iter(option))):
        cg.LocalPolynomial(**option)


def test_a_narrow_bandwidth_says_what_is_short():
    with pytest.raises(cg.DataError, match="rows at 2 distinct values"):
        cg.estimate(SHARP, study(step=0.1), cg.LocalPolynomial(0.25))


@pytest.mark.parametrize(
    ("design", "method", "failing"),
    [
        ({}, None, []),
        ({"step": 0.02}, None, []),
        ({"skewed": True, "curve": "straight", "rows": 20_000}, None, []),
        ({"sorting": 0.5}, None, ["bunching"]),
        ({"sorting": 0.5, "step": 0.02}, None, ["bunching"]),
        ({"second": 1.0}, None, ["placebo_cutoffs"]),
        ({"curve": "steep"}, cg.LocalPolynomial(0.8), ["bandwidth_sensitivity"]),
    ],
)
def test_each_check_catches_its_own_flaw(design, method, failing):
    verdicts = cg.refute(cg.estimate(SHARP, study(1, **design), method))
    assert {name: each.status for name, each in verdicts.items()} == {
        name: "failed" if name in failing else "passed" for name in verdicts
    }


def test_a_heap_exactly_at_the_cutoff_is_bunching():
    data = study().assign(x=lambda d: d.x.mask(d.index < 100, 0.0))
    assert cg.refute(cg.estimate(SHARP, data))["bunching"].status == "failed"


def test_checks_with_too_little_to_test_are_inconclusive():
    effect = cg.estimate(SHARP, study(step=0.25), cg.LocalPolynomial(0.9))
    assert {each.status for each in cg.refute(effect).values()} == {"inconclusive"}


def test_an_outcome_without_noise_has_a_defined_result():
    for slope in (0, 1):
        data = study()
        effect = cg.estimate(SHARP, data.assign(y=2 * data.t + slope * data.x))
        assert effect.ci == pytest.approx((2, 2), abs=0.01)
        assert cg.refute(effect).passed


def test_an_outcome_that_is_flat_near_the_cutoff_shows_no_jump():
    with pytest.warns(cg.CausalGraphWarning, match="does not vary"):
        effect = cg.estimate(SHARP, study().assign(y=lambda d: 1.0 * (d.x < -0.7)))
    assert (effect.value, effect.p_value) == pytest.approx((0, 1))


def test_a_stray_value_does_not_choose_the_bandwidth():
    data = study()
    stray = cg.estimate(SHARP, data.assign(x=data.x.mask(data.index == 0, 1e9)))
    assert stray.bandwidth == pytest.approx(cg.estimate(SHARP, data).bandwidth, rel=0.1)


def test_the_plot_shows_the_jump():
    from matplotlib.figure import Figure

    effect = cg.estimate(SHARP, study())
    _, left, _, right, _ = effect.plot(Figure().subplots()).lines
    assert right.get_ydata()[0] - left.get_ydata()[0] == pytest.approx(effect.value)


@pytest.mark.parametrize(
    ("seed", "given", "expected"),
    [
        (0, 0.75, [0.75, 1.054299857, 0.781968399, 2.017463537]),
        (1, None, [0.600269922, -0.221399874, -1.565588331, 0.781125741]),
    ],
)
def test_a_window_of_few_rows_agrees_with_rdrobust_and_warns(seed, given, expected):
    x = np.linspace(-2, 2, 48)
    y = np.sin(x) + (x >= 0) + 0.3 * np.random.default_rng(seed).normal(size=48)
    effect = cg.estimate(SHARP, pd.DataFrame({"x": x, "y": y}), cg.LocalPolynomial(given))
    assert [effect.bandwidth, effect.value, *effect.ci] == pytest.approx(expected, rel=1e-4)
    assert "One side has only" in effect.caveats[0]


@pytest.mark.parametrize(("rule", "strict"), [("<=", "<"), (">", ">=")])
def test_up_to_a_day_is_ambiguous_among_times_of_day(rule, strict):
    data = study()
    data["x"] = pd.Timestamp("2020-04-01") + pd.to_timedelta(data.x * 30, "D")
    with pytest.raises(cg.DataError, match=f"treated_if='{strict}', with '2020-04-01'"):
        cg.estimate(cg.Discontinuity("x", "2020-03-31", "y", treated_if=rule), data)
    effect = cg.estimate(cg.Discontinuity("x", "2020-04-01", "y", treated_if=strict), data)
    days = data.assign(x=data.x.dt.normalize())
    by_day = cg.estimate(cg.Discontinuity("x", "2020-03-31", "y", treated_if=rule), days)
    assert effect.value == pytest.approx(by_day.value, abs=2 * effect.se)
