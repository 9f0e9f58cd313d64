from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.special import betaincc

import causalgraph as cg
from tests.simulations.instruments import EFFECT, conditional_study, instrument_study

pytestmark = pytest.mark.filterwarnings("ignore::causalgraph.CausalGraphWarning")

CARD = pd.read_csv(Path(__file__).parents[2] / "examples/card/card.csv")
LINEAR = cg.TwoStage(cg.Linear())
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
