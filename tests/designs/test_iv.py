import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.special import betaincc, stdtrit
from sklearn.ensemble import RandomForestRegressor

import causalgraph as cg
from tests.simulations.instruments import EFFECT, conditional_study, instrument_study, offer_study

pytestmark = pytest.mark.filterwarnings("ignore::causalgraph.CausalGraphWarning")

CARD = pd.read_csv(Path(__file__).parents[2] / "examples/card/card.csv")
LINEAR = cg.TwoStage(cg.Linear())
FOREST = RandomForestRegressor(15, min_samples_leaf=10)
HELD = "exper expersq black smsa south"


def card(held=HELD, instruments="nearc4", treatment="educ", data=CARD, method=LINEAR, **options):
    edges = f"{{{instruments}}} -> {treatment} -> lwage; {treatment} <-> lwage"
    edges += f"; {{{held}}} -> {{{instruments} {treatment} lwage}}" * bool(held)
    return cg.estimate(cg.identify(cg.Graph(edges), treatment, "lwage"), data, method, **options)


def study(seed=0, **design):
    return instrument_study(np.random.default_rng(seed), **design)


def numbers(effect):
    return [effect.value, effect.se, *effect.ci, effect.p_value, effect.first_stage_f]


# From linearmodels 7.1, with the small-sample correction.
@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (
            {"held": HELD + " smsa66 region", "categorical": ["region"]},
            (0.1315038358, 0.05414362355, 14.13867008),
        ),
        ({"instruments": "nearc2 nearc4"}, (0.1608487281, 0.04857048516, 9.716770752)),
        ({"cluster": "region"}, (0.1322888397, 0.04629307362, 19.60550966)),
        ({"weights": "weight"}, (0.1718545569, 0.05562454815, 14.90744494)),
        (
            {"held": "", "instruments": "near_code", "treatment": "college"},
            (1.278671563, 0.2204356713, 39.54166009),
        ),
        (
            {"held": HELD + " fatheduc", "missing": "drop"},
            (0.1173172569, 0.09250964807, 5.046320063),
        ),
    ],
)
def test_card_agrees_with_linearmodels(given, expected):
    effect = card(**given)
    assert (effect.value, effect.se, effect.first_stage_f) == pytest.approx(expected, rel=1e-6)


def test_order_units_spelling_and_idle_columns_change_nothing():
    changed = CARD.sample(frac=1, random_state=0).assign(
        exper=lambda d: d.exper * 1e3 + 1.7e9,
        nearc4=lambda d: d.nearc4.map({0: "far", 1: "near"}),
        college=lambda d: d.college.map({0: "No", 1: "YES"}),
        twice=lambda d: 2 * d.expersq,
        constant=3.0,
    )
    effect = card(HELD + " twice constant", treatment="college", data=changed)
    assert numbers(effect) == pytest.approx(numbers(card(treatment="college")), rel=1e-6)


def test_the_interval_follows_the_units():
    effect = card(data=CARD.assign(lwage=CARD.lwage * 1e9, educ=CARD.educ * 1e-6))
    assert np.divide(effect.ci, 1e15) == pytest.approx(card().ci)


def test_a_category_instrument_is_its_indicators():
    data = CARD.assign(both=(CARD.nearc2 + 2 * CARD.nearc4).astype(str) + "!")
    data["product"] = data.nearc2 * data.nearc4
    found = card(instruments="both", data=data)
    assert numbers(found) == pytest.approx(numbers(card(HELD, "nearc2 nearc4 product", data=data)))


def test_named_doses_scale_the_effect():
    assert card(treated=16, control=12).ci == pytest.approx(4 * np.array(card().ci))
    few = CARD.assign(educ=CARD.educ.clip(11, 14))
    assert card(data=few, treated=11, control=13).value == pytest.approx(-2 * card(data=few).value)


@pytest.mark.parametrize("count", [1, 3])
def test_the_weak_set_is_what_a_direct_test_accepts(count):
    shapes = set()
    for seed in range(25):
        data, estimand = study(seed, rows=200, strength=seed % 8, count=count, uneven=True)
        effect = cg.estimate(estimand, data, LINEAR)
        held = np.column_stack([np.ones(200), data.x0])
        columns = data[["y", "t", *estimand.instruments]].to_numpy()
        y, t, *z = (columns - held @ np.linalg.lstsq(held, columns)[0]).T
        is_joined = "joined" in (effect.caveats + effect.notes)[0]
        for tried in np.tan(np.linspace(-1.55, 1.55, 30)):
            scores = np.array(z) * (y - tried * t)
            sums = scores.sum(axis=1)
            share = sums @ np.linalg.solve(scores @ scores.T, sums) / 200
            accepted = betaincc(count / 2, (198 - count) / 2, share) > 0.05
            inside = any(low <= tried <= high for low, high in effect.confidence_set)
            assert inside == accepted or (is_joined and inside)
        assert effect.ci[0] <= effect.value <= effect.ci[1]
        assert (effect.p_value < 0.05) == (not effect.ci[0] <= 0 <= effect.ci[1])
        shapes.add((len(effect.confidence_set), np.isfinite(effect.ci).all()))
    assert shapes >= {(1, True), (1, False), (2, False)}


def test_an_unbounded_interval_says_so():
    data, estimand = study(strength=0)
    with pytest.warns(cg.CausalGraphWarning, match="too weak"):
        effect = cg.estimate(estimand, data, LINEAR)
    assert effect.ci == (-np.inf, np.inf)
    assert "unbounded" in repr(effect)
    assert effect.to_dict()["ci"] == [None, None]
    assert cg.refute(effect)["first_stage"].status == "failed"


def test_weak_instruments_are_covered_where_the_usual_interval_fails():
    studies = (study(seed, rows=200, strength=1, count=4, rho=0.95) for seed in range(120))
    found = [cg.estimate(estimand, data, LINEAR) for data, estimand in studies]
    assert np.mean([e.ci[0] <= EFFECT <= e.ci[1] for e in found]) > 0.92
    assert np.mean([abs(e.value - EFFECT) < 1.96 * e.se for e in found]) < 0.7


def test_a_strong_instrument_gets_the_usual_interval():
    data, estimand = study(strength=1000, rows=5000)
    effect = cg.estimate(estimand, data, LINEAR)
    assert not effect.is_weak
    assert effect.ci == pytest.approx(effect.value + np.array([-1.96, 1.96]) * effect.se, rel=1e-3)


def test_an_instrument_that_moves_one_row_bounds_nothing():
    effect = card("", treatment="college", data=CARD.assign(nearc4=CARD.index == 2))
    assert effect.ci == (-np.inf, np.inf)
    assert cg.refute(effect)["first_stage"].status == "inconclusive"


def test_perfect_compliance_is_the_difference_in_means():
    effect = card("", treatment="college", data=CARD.assign(college=CARD.nearc4))
    assert effect.value == pytest.approx(CARD.groupby("nearc4").lwage.mean().diff()[1])
    assert effect.first_stage_f == np.inf
    assert cg.refute(effect).passed


def test_an_outcome_without_noise_has_a_defined_result():
    for outcome, slope in [(0 * CARD.educ, 0), (0.3 * CARD.educ, 0.3)]:
        effect = card(HELD, "nearc2 nearc4", data=CARD.assign(lwage=outcome))
        assert effect.ci == pytest.approx((slope, slope), abs=1e-9)
        assert cg.refute(effect)["over_identification"].status != "failed"


def test_partitions_give_the_result_in_memory():
    frames = pytest.importorskip("dask.dataframe")
    data, estimand = study(rows=3000, strength=20, count=2, clusters=40)
    data = data.sort_values("z0", ignore_index=True)
    whole = cg.estimate(estimand, data, cluster="g")
    parted = cg.estimate(estimand, frames.from_pandas(data, npartitions=4), cluster="g")
    assert parted.sample.is_streamed
    assert numbers(parted) == pytest.approx(numbers(whole), rel=1e-7)
    statistics = [cg.refute(each)["over_identification"].statistic for each in (whole, parted)]
    assert statistics[0] == pytest.approx(statistics[1], rel=1e-6)


def test_groups():
    effect = card("exper expersq black smsa", by="south")
    alone = card("exper expersq black smsa", data=CARD[CARD.south == 1])
    assert numbers(effect.groups[1]) == pytest.approx(numbers(alone))


@pytest.mark.parametrize(
    ("given", "error", "words"),
    [
        ({"scale": "ratio"}, cg.MethodError, "scale='ratio'"),
        ({"target": "ate"}, cg.MethodError, "'late'"),
        ({"missing": "weight"}, cg.MethodError, "missing='weight'"),
        ({"treated": 16}, cg.MethodError, "two different numbers"),
        ({"cluster": "nearc2"}, cg.DataError, "2 clusters"),
        ({"data": CARD.assign(nearc4=1)}, cg.DataError, "does not vary"),
        ({"data": CARD.assign(nearc4=CARD.south - CARD.smsa)}, cg.DataError, "does not vary"),
        ({"data": CARD.assign(educ=CARD.exper)}, cg.DataError, "does not move at all"),
        ({"data": CARD.iloc[::600]}, cg.DataError, "too few"),
        (
            {"data": CARD.assign(educ=np.resize([*"abc"], 3010)), "treated": "a", "control": "b"},
            cg.MethodError,
            "Merge them into two",
        ),
    ],
)
def test_refusals(given, error, words):
    with pytest.raises(error, match=words):
        card(**given)


def test_over_identification_tells_a_leak_from_a_sound_study():
    def status(**design):
        data, estimand = study(**design)
        return cg.refute(cg.estimate(estimand, data, LINEAR))["over_identification"].status

    assert status(count=3) == "passed"
    assert status(count=3, leak=0.3) == "failed"
    assert status(count=1) == status(count=3, strength=1) == "inconclusive"


def test_the_plots_have_the_two_stages_slopes():
    from matplotlib.figure import Figure

    effect, slopes = card(), {}
    for kind in ("first_stage", "reduced_form"):
        x, y = effect.plot(Figure().subplots(), kind).lines[1].get_data()
        slopes[kind] = y[1] / x[1]
    assert slopes["first_stage"] == pytest.approx(0.3373, abs=1e-4)
    assert slopes["reduced_form"] / slopes["first_stage"] == pytest.approx(effect.value)


@pytest.mark.parametrize(
    ("bend", "status"),
    [(lambda x, w: 0, "passed"), (lambda x, w: x**2, "failed"), (lambda x, w: x * w, "failed")],
)
def test_covariates_that_bend_are_caught(bend, status):
    data, estimand = conditional_study(np.random.default_rng(0), bend)
    verdict = cg.refute(cg.estimate(estimand, data, LINEAR))["straight_covariates"]
    assert verdict.status == status
    assert verdict.statistic == pytest.approx(EFFECT, abs=0.25)


def test_bends_are_tried_with_categories_and_not_without_covariates():
    effect = card(HELD + " region", "near_code", categorical=["region"], cluster="region")
    assert cg.refute(effect)["straight_covariates"].status == "passed"
    assert "straight_covariates" not in cg.refute(card(held=""))


def offer(seed=0, **design):
    return offer_study(np.random.default_rng(seed), **design)


@pytest.mark.parametrize("model", [cg.Auto(), cg.Spline(), FOREST])
def test_a_flexible_model_removes_what_straight_lines_leave(model):
    data, estimand = conditional_study(np.random.default_rng(0), lambda x, w: x**2)
    assert cg.estimate(estimand, data, LINEAR).value > EFFECT + 1
    effect = cg.estimate(estimand, data, cg.TwoStage(model))
    assert effect.value == pytest.approx(EFFECT, abs=0.25)
    assert "straight_covariates" not in cg.refute(effect)


@pytest.mark.parametrize("model", [cg.Auto(), cg.Spline(), FOREST])
@pytest.mark.parametrize("one_sided", [False, True])
def test_an_offer_gives_the_effect_on_compliers(model, one_sided):
    data, estimand, truth = offer(rows=4000, one_sided=one_sided)
    effect = cg.estimate(estimand, data, cg.TwoStage(model))
    assert "doubly robust" in effect.describe()
    assert abs(effect.value - truth) < 3 * effect.se < 0.6
    assert set(effect.models.index) == {"instrument", "treatment", "outcome"}


def test_compliers_count_equally_unless_the_target_is_weighted():
    x, place = np.divmod(np.arange(4000), 2000)
    z, complies = place < np.where(x, 200, 1000), place % 2
    data = pd.DataFrame({"x": x, "z": z, "t": z * complies, "y": (1 + 3 * x) * z * complies + x})
    estimand = cg.identify(cg.Graph("x -> {z t y}; z -> t -> y; t <-> y"), "t", "y")
    assert cg.estimate(estimand, data).value == pytest.approx(2.5, abs=0.01)
    weighted = cg.estimate(estimand, data, target="weighted")
    assert weighted.value == pytest.approx((0.25 + 0.09 * 4) / 0.34)


def test_an_offer_streams_pickles_plots_and_ignores_its_coding():
    from matplotlib.figure import Figure

    frames = pytest.importorskip("dask.dataframe")
    data, estimand, _ = offer(uptake=0.3, clusters=40)
    effect = cg.estimate(estimand, data, cluster="g")
    assert effect.interval == "Anderson-Rubin"
    parted, recoded = frames.from_pandas(data, npartitions=3), data.assign(z=7 - 2 * data.z)
    for other, slack in [(parted, 1e-6), (recoded, 0.01)]:
        found = cg.estimate(estimand, other, cluster="g")
        assert numbers(found)[:4] == pytest.approx(numbers(effect)[:4], abs=slack)
    loaded = pickle.loads(pickle.dumps(effect))
    x, y = loaded.plot(Figure().subplots(), "first_stage").lines[1].get_data()
    assert y[1] / x[1] == pytest.approx(0.15, abs=0.06)


def test_an_offer_that_moves_almost_nobody_bounds_nothing():
    studies = (offer(seed, rows=600, uptake=1e-3) for seed in range(20))
    found = [cg.estimate(estimand, data).ci for data, estimand, _ in studies]
    assert found.count((-np.inf, np.inf)) >= 17  # one in twenty looks strong by chance


def test_an_instrument_without_positivity_is_refused_with_a_way_out():
    data, estimand, _ = offer(one_sided=True)
    data.loc[data.w > 0.5, ["z", "t"]] = 0
    with pytest.raises(cg.OverlapError, match=r"instrument 'z'.*target='weighted'"):
        cg.estimate(estimand, data)
    assert np.isfinite(cg.estimate(estimand, data, target="weighted").ci).all()
    with pytest.raises(cg.OverlapError, match="Use an instrument that varies"):
        cg.estimate(estimand, data.assign(z=data.x + data.w > 0))


@pytest.mark.parametrize("method", [LINEAR, None])
def test_fixed_effects_are_absorbed_and_those_in_clusters_left_out_of_k(method):
    unit = np.arange(4200) // 2
    z, hidden, noise = np.random.default_rng(0).normal(size=(3, 4200))
    t = z + hidden + np.sin(unit)
    data = pd.DataFrame({"unit": unit, "z": z + np.cos(unit), "t": t, "y": t + hidden + noise})
    estimand = cg.identify(cg.Graph("unit -> {z t y}; z -> t -> y; t <-> y"), "t", "y")
    effect = cg.estimate(estimand, data, method, categorical=["unit"], cluster="unit")
    z, t, y = np.diff(data[["z", "t", "y"]].to_numpy().T)[:, ::2]
    value = z @ y / (z @ t)
    se = np.linalg.norm(z * (y - value * t)) / (z @ t) * np.sqrt(2100 / 2099 * 4199 / 4198)
    assert (effect.value, effect.se) == pytest.approx((value, se))


def test_few_clusters_lengthen_a_strong_instruments_interval_and_not_its_error():
    data, estimand = study(strength=5000, clusters=10)
    effect = cg.estimate(estimand, data, LINEAR, cluster="g")
    assert (effect.interval, effect.is_weak) == ("Bell-McCaffrey", False)
    assert np.ptp(effect.ci) > 2.1 * stdtrit(effect.df, 0.975) * effect.se


def test_several_instruments_that_do_not_vary_are_refused_under_a_flexible_model():
    data = CARD.assign(nearc2=CARD.south, nearc4=1)
    with pytest.raises(cg.DataError, match="does not vary"):
        card(instruments="nearc2 nearc4", data=data, method=None)
