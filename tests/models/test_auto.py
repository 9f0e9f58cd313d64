"""The default model: what it finds, what it leaves alone, and what it must not depend on."""

import gc
import weakref

import cloudpickle
import numpy as np
import pandas as pd
import pytest

import causalgraph as cg
from causalgraph.data import sample as samples
from causalgraph.diagnostics.chances import treatment_response
from causalgraph.models.factors import BrokenLine
from tests.simulations.studies import SIMULATED, estimand_for, expit, kang_schafer, simulated

pytestmark = pytest.mark.filterwarnings("ignore::causalgraph.OverlapWarning")


def confounded(rng, cause, **columns):
    """A study with an effect of 1, whose confounder is a function of the columns."""
    cause = np.asarray(cause, float)
    cause = (cause - cause.mean()) / cause.std()
    t = rng.random(len(cause)) < expit(0.7 * cause)
    return pd.DataFrame(columns).assign(t=t * 1, y=t + 2 * cause + rng.normal(size=len(t)))


def estimate(data, method=None, **options):
    names = [name for name in data if name not in ("t", "y", *options.values())]
    return cg.estimate(estimand_for(names), data, method, **options)


def pile_at_zero(rng, n=2000):
    earns = rng.random(n) < 0.7
    return confounded(rng, earns, a=earns * rng.lognormal(9, 1.2, n), b=rng.normal(size=n))


def step_in_a_tail(rng, n=2000):
    a = rng.normal(size=n)
    return confounded(rng, a > 1.2, a=a)


def slopes_by_region(rng, n=2000):
    a, region = rng.normal(size=n), rng.integers(0, 15, n)
    return confounded(rng, a * (-1) ** region, a=a, region=pd.Categorical(region))


def one_cell_of_four_flags(rng, n=3000):
    flags = rng.random((4, n)) < 0.6
    return confounded(rng, flags.all(axis=0), **dict(zip("abcd", flags, strict=True)))


def numbers_that_are_labels(rng, n=2000):
    shop = rng.integers(40, size=n)
    return confounded(rng, rng.normal(size=40)[shop], shop=shop / 2 + 0.25)


def mondays_and_nights(rng, n=2000):
    when = pd.Timestamp("2023-01-01") + pd.to_timedelta(rng.uniform(0, 700, n), "D")
    return confounded(rng, 1.0 * (when.day_of_week == 0) + (when.hour < 6), when=when)


def logarithm_of_income(rng, n=5000):
    z = rng.normal(size=n)
    return confounded(rng, z, income=np.exp(10 + 2 * z))


def seconds_within_years(rng, n=2000):
    start, length = rng.uniform(1.6e9, 1.7e9, n), rng.exponential(0.5, n)
    return confounded(rng, np.log(length), start=start, end=start + length)


def rare_levels(rng, n=600):
    age = rng.normal(45, 12, n).round()
    return confounded(rng, age, age=[f"aged {each:.0f}" for each in age])


@pytest.mark.parametrize(
    "study",
    [
        pile_at_zero,
        step_in_a_tail,
        slopes_by_region,
        one_cell_of_four_flags,
        numbers_that_are_labels,
        mondays_and_nights,
        logarithm_of_income,
        seconds_within_years,
        rare_levels,
    ],
)
def test_it_removes_confounding_of_any_shape(study):
    effects = [estimate(study(np.random.default_rng(seed))) for seed in range(6)]
    assert abs(np.mean([(effect.value - 1) / effect.se for effect in effects])) < 3 / np.sqrt(6)
    assert max(effect.se for effect in effects) < 0.15


def test_it_sees_through_kang_and_schafers_distortions():
    errors = [cg.estimate(SIMULATED, kang_schafer(1000, seed)).value - 10 for seed in range(8)]
    assert np.abs(errors).max() < 0.6  # a spline's is about 3


def test_weak_bends_in_many_columns_do_not_add_up_to_a_bias():
    errors = []
    for seed in range(20):
        rng = np.random.default_rng(seed)
        x = rng.normal(size=(1000, 12))
        bends = (np.abs(x) - 0.8).sum(axis=1) / 2
        t = 1 * (rng.random(1000) < expit(0.4 * bends))
        data = pd.DataFrame(x).add_prefix("x").assign(t=t, y=t + bends + rng.normal(size=1000))
        effect = estimate(data, cg.Weighting())
        errors.append((effect.value - 1) / effect.se)
    assert abs(np.mean(errors)) < 3 / np.sqrt(20)


@pytest.mark.filterwarnings("ignore::causalgraph.CausalGraphWarning")
def test_weighting_covers_where_its_score_is_imprecise():
    ends = [cg.estimate(SIMULATED, kang_schafer(1000, seed), "weighting").ci for seed in range(12)]
    assert sum(low < 10 < high for low, high in ends) >= 10


def test_a_step_is_placed_and_named():
    age = np.random.default_rng(0).integers(20, 90, 5000)
    data = confounded(np.random.default_rng(1), age >= 65, age=age)
    terms = cg.propensity(estimand_for(["age"]), data, cg.Auto()).coef.index
    assert {"age[> 64.5]", "age[< 64.5]"} & set(terms)


def test_straight_data_get_few_terms():
    fits = [cg.propensity(SIMULATED, simulated(1000, seed), cg.Auto()) for seed in range(20)]
    plain = len(cg.propensity(SIMULATED, simulated(1000, 0), cg.Logit()).coef)
    counts = [sum("bend" not in term for term in fit.coef.index) for fit in fits]
    assert np.mean(counts) < plain + 2


def test_outlying_outcomes_are_no_pattern():
    counts = []
    for seed in range(8):
        y = np.random.default_rng(seed).standard_t(1.5, 3000)
        effect = estimate(simulated(3000, seed + 100)[["a", "b", "c", "t"]].assign(y=y))
        counts.append(effect.fit.nuisance["outcome"][0].frozen().basis.searched)
    assert np.mean(counts) < 2


def test_a_clusters_own_number_does_not_tell_the_clusters_apart():
    rng = np.random.default_rng(0)
    site = np.arange(3000) % 30
    data = pd.DataFrame({"site": site, "size": rng.normal(size=30)[site], "t": site % 2})
    data["y"] = data["t"] + rng.normal(size=30)[site] + rng.normal(size=3000)
    effect = estimate(data, cluster="site")
    assert effect.overlap().unsupported == 0
    assert effect.ci[0] < 1 < effect.ci[1]


@pytest.mark.parametrize("treated", [0.5, 0.06])
def test_many_covariates_do_not_pass_for_a_lack_of_overlap(treated):
    for seed in range(3):
        rng = np.random.default_rng(seed)
        data = pd.DataFrame(rng.normal(size=(400, 50))).add_prefix("x")
        cause = data.iloc[:, ::2].sum(axis=1) / 5
        data["t"] = 1 * (rng.random(400) < expit(0.7 * cause + np.log(treated / (1 - treated))))
        effect = estimate(data.assign(y=data["t"] + cause + rng.normal(size=400)))
        assert effect.overlap().unsupported < 0.05
        assert abs(effect.value - 1) < 3 * effect.se < 1.5


@pytest.mark.parametrize("columns", [54, 70])
def test_covariates_that_use_up_the_rows_are_refused(columns):
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.normal(size=(60, columns + 1))).add_prefix("x")
    data = data.rename(columns={"x0": "y"}).assign(t=np.arange(60) % 2)
    with pytest.raises(cg.MethodError, match=r"coefficients .* its 60 rows"):
        estimate(data)


def test_one_row_that_defies_its_score_does_not_take_over():
    rng = np.random.default_rng(0)
    a = rng.normal(size=3000)
    data = confounded(rng, a, a=a)
    data.loc[0, ["a", "t", "y"]] = 12, 0, 24
    assert estimate(data, target="att").overlap().table["effective_size"].min() > 500


def figures(data, **options):
    effect = estimate(data, **options)
    return effect.value, effect.se


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("risk", [None, 0.3])
def test_only_the_rows_values_matter(seed, risk):
    data = simulated(1500, seed, bent=True, risk=risk).drop(columns=["effect", "cluster"])
    changed = data.assign(
        a=5 - 1000 * data["a"],
        b=data["b"] * 1e-6,
        flag=np.where(data["flag"], "early", "late"),
        group=data["group"].map({0: "z", 1: "x", 2: "y"}).astype(str),
    ).rename(columns={"a": "k", "c": "aa"})
    expected = figures(data)
    assert figures(changed.sample(frac=1, random_state=0)) == pytest.approx(expected, rel=1e-5)
    assert figures(data.assign(t=1 - data["t"])) == pytest.approx(
        (-expected[0], expected[1]), rel=1e-5
    )


@pytest.mark.parametrize("discrete", [False, True])
def test_a_pilot_is_a_fair_part_whatever_the_order(monkeypatch, discrete):
    monkeypatch.setattr(samples, "PILOT_ROWS", 20_000)
    data = simulated(50_000, 0, bent=True, discrete=discrete, risk=0.3)
    effect = cg.estimate(SIMULATED, data)
    pilot = effect.sample.pilot.whole("test")
    assert len(pilot) == pytest.approx(19_600, rel=0.03)
    assert np.average(pilot.y, weights=pilot.w) == pytest.approx(data["y"].mean(), abs=0.01)
    moved = cg.estimate(SIMULATED, data[::-1].assign(a=3 * data["a"] + 1))
    assert moved.value == pytest.approx(effect.value, abs=effect.se / 10 if discrete else 1e-8)


@pytest.mark.parametrize("model", [cg.Auto(), cg.Spline(), cg.Linear()])
def test_a_difference_between_large_numbers_is_kept(model):
    rng = np.random.default_rng(0)
    start, length = rng.uniform(1.6e9, 1.7e9, 2000), rng.random(2000)
    data = confounded(rng, length, start=start, end=start + length)
    assert estimate(data, cg.Regression(model)).value == pytest.approx(1, abs=0.15)
    coef = cg.propensity(estimand_for(["start", "end"]), data).coef
    slope = cg.propensity(estimand_for(["start", "length"]), data.assign(length=length)).coef
    assert [coef["end"], -coef["start"]] == pytest.approx([slope["length"]] * 2, rel=1e-4)


def test_a_fit_survives_pickling():
    effect = estimate(mondays_and_nights(np.random.default_rng(0)))
    (fit,), block = effect.fit.nuisance["outcome"][:1], effect.sample.whole("test")
    assert (cloudpickle.loads(cloudpickle.dumps(fit)).predict(block) == fit.predict(block)).all()


@pytest.mark.parametrize("skew", [0.01, 1, 5])
def test_a_broken_line_interpolates_however_its_knots_crowd(skew):
    rng = np.random.default_rng(0)
    knots, heights = np.sort(rng.lognormal(0, skew, 60)), np.sort(rng.normal(size=60))
    values = np.concatenate([rng.lognormal(0, 1.5 * skew, 5000), knots, [-np.inf, np.inf]])
    expected = np.interp(values, knots, heights)
    assert BrokenLine(knots, heights)(values) == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize("arms", [2, 3])
def test_the_search_does_not_depend_on_the_number_of_threads(monkeypatch, arms):
    data, effects = simulated(20_000, 0, bent=True), []
    data["t"] = data["t"].mask(data.index % 4 == 0, arms - 1)
    for threads in "13":
        monkeypatch.setenv("OMP_NUM_THREADS", threads)
        effects.append(cg.estimate(SIMULATED, data, treated=1, control=0))
    one, several = effects
    assert list(several.models["terms"]) == list(one.models["terms"])
    assert several.value == pytest.approx(one.value, rel=1e-10)


def test_a_fit_is_freed_without_the_garbage_collector():
    sample = cg.estimate(SIMULATED, simulated(500, 0, bent=True)).sample
    gc.disable()
    try:
        basis = weakref.ref(cg.Auto().fit(sample, [treatment_response(sample)])[0].basis)
        del sample
        assert basis() is None
    finally:
        gc.enable()
