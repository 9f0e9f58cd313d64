import json

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import nnls

import causalgraph as cg
from causalgraph.designs.synthetic import closest_mix
from tests.simulations.panels import DESIGN, SYNTHETIC, factors, frame

pytestmark = pytest.mark.filterwarnings("ignore::causalgraph.errors.CausalGraphWarning")
each_method = pytest.mark.parametrize("method", SYNTHETIC, ids=lambda method: method.name)
PROP99 = cg.Panel("state", "year", "prop99", "packs"), "examples/prop99/prop99.csv"


@pytest.mark.parametrize(
    ("method", "value", "se", "donors"),
    [
        ("synthetic_control", -19.5136, 10.62, {"Utah": 0.396, "Montana": 0.232, "Nevada": 0.204}),
        ("synthetic_did", -15.6054, 9.37, {"Nevada": 0.124, "New Hampshire": 0.105}),
    ],
)
def test_prop99_agrees_with_synthdid_solved_to_convergence(method, value, se, donors):
    effect = cg.estimate(*PROP99, method)
    assert effect.value == pytest.approx(value, abs=1e-3)
    assert effect.se == pytest.approx(se, rel=0.02)
    assert effect.donors.iloc[: len(donors)].to_dict() == pytest.approx(donors, abs=0.005)
    assert effect.donors.sum() == pytest.approx(1)
    assert effect.events.value.loc[0:].mean() == pytest.approx(effect.value)
    assert len(json.loads(json.dumps(effect.to_dict(), allow_nan=False))["donors"]) == 38
    assert [verdict.status for verdict in cg.refute(effect).values()] == ["passed"] * 3


@pytest.mark.parametrize("ridge", [0, 0.01, 50])
def test_weights_are_optimal_in_any_order_and_at_any_scale(ridge):
    rng = np.random.default_rng(0)
    for trial in range(60):
        rows, count = rng.integers(1, 15), rng.integers(1, 50)
        columns, target = rng.normal(size=(rows, count)), rng.normal(size=rows).round()
        columns = [columns, columns.round(), columns * rng.lognormal(0, 2, count)][trial % 3]
        gaps = np.vstack([columns - target[:, None], ridge**0.5 * np.eye(count)])
        best = nnls(np.vstack([gaps, np.ones(count)]), np.append(np.zeros(len(gaps)), 1))[0]
        weights, order = closest_mix(columns, target, ridge), rng.permutation(count)
        assert weights.min() >= 0
        assert np.linalg.norm(gaps @ weights) <= np.linalg.norm(gaps @ best) / best.sum() + 1e-6
        again = closest_mix(1e3 * columns[:, order], 1e3 * target, 1e6 * ridge)
        assert again == pytest.approx(weights[order], abs=1e-5)


def test_donors_that_fit_equally_well_share_the_weight():
    y = np.array([[1, 1, 1, 1, 9], [2, 2, 2, 2, 5], [9, 1, 2, 6, 0.0]])
    effect = cg.estimate(DESIGN, frame(y, np.array([2, 3, 3, 3, 3]), 0), "synthetic_control")
    assert effect.donors.sort_index().tolist() == pytest.approx([1 / 3] * 3 + [0], abs=1e-6)
    assert effect.value == pytest.approx(6)


@each_method
def test_staggered_cohorts_are_averaged_by_their_treated_periods(method):
    data = factors(1, treated=2, donors=6, before=8, after=5, stagger=3)
    alone = [cg.estimate(DESIGN, data[data.unit != other], method) for other in (1, 0)]
    effect = cg.estimate(DESIGN, data, method)
    assert effect.value == pytest.approx((5 * alone[0].value + 2 * alone[1].value) / 7)
    shares = (5 * alone[0].donors + 2 * alone[1].donors) / 7
    assert effect.donors.to_dict() == pytest.approx(shares.to_dict())
    assert effect.events.units.loc[0:].tolist() == [2, 2, 1, 1, 1]


def test_several_treated_units_are_fitted_as_their_mean():
    data = factors(2, treated=2, donors=8)
    merged = data.assign(unit=data.unit.clip(1)).groupby(["unit", "time"], as_index=False).mean()
    values = [cg.estimate(DESIGN, each, "synthetic_control").value for each in (data, merged)]
    assert values[0] == pytest.approx(values[1])
    assert cg.estimate(DESIGN, data, "synthetic_control").placebos.index[0].count(" + ") == 1


@each_method
def test_drawn_placebos_follow_the_seed_and_not_the_labels(method):
    data = factors(3, donors=230, before=4, after=2)
    other = data.assign(unit=(data.unit * 37 % 231).astype(str)).sample(frac=1, random_state=0)
    effect = cg.estimate(DESIGN, data, method)
    assert len(effect.placebos) == 200
    assert cg.estimate(DESIGN, other, method).ci == effect.ci
    assert cg.estimate(DESIGN, data, method, seed=1).se != effect.se


@each_method
def test_intervals_cover(method):
    studies = (factors(seed, donors=10, before=8, after=3) for seed in range(60))
    ends = np.array([cg.estimate(DESIGN, data, method, level=0.8).ci for data in studies])
    assert 0.68 <= np.mean((ends[:, 0] <= 3) & (ends[:, 1] >= 3)) <= 0.93


@each_method
def test_gaps_are_refused_unless_their_units_may_go(method):
    data = factors(4, donors=8)
    gappy = data[(data.unit != 5) | (data.time != 3)]
    with pytest.raises(cg.DataError, match=r"gaps in 1 unit \(5\)"):
        cg.estimate(DESIGN, gappy, method)
    effect = cg.estimate(DESIGN, gappy, method, missing="drop")
    assert effect.value == cg.estimate(DESIGN, data[data.unit != 5], method).value
    assert effect.n_dropped == 27


@each_method
def test_what_a_synthetic_control_cannot_use_is_refused(method):
    data = factors(5, donors=4).assign(w=1.0)
    for keyword in ("weights", "cluster"):
        with pytest.raises(cg.MethodError, match=keyword):
            cg.estimate(DESIGN, data, method, **{keyword: "w"})
    with pytest.raises(cg.MethodError, match="no covariates"):
        cg.estimate(cg.Panel("unit", "time", "t", "y", ["w"]), data, method)
    with pytest.raises(cg.DataError, match="more donors than treated"):
        cg.estimate(DESIGN, factors(5, 3, 3), method)
    with pytest.raises(cg.DataError, match="2 periods before"):
        cg.estimate(DESIGN, factors(5, before=1), method)


def test_a_synthetic_control_that_cannot_reach_the_treated_is_warned_of():
    data = factors(6).assign(y=lambda d: d.y + 50 * (d.unit == 0))
    with pytest.warns(cg.CausalGraphWarning, match="misses the treated"):
        cg.estimate(DESIGN, data, "synthetic_control")
    assert not cg.estimate(DESIGN, data, "synthetic_did").caveats


@pytest.mark.parametrize(
    ("flaw", "check"),
    [
        ("own trend", "fit_before"),
        ("anticipation", "placebo_in_time"),
        ("shocked donor", "leave_one_out"),
    ],
)
def test_each_check_finds_its_flaw(flaw, check):
    effects = (cg.estimate(DESIGN, factors(seed, flaw=flaw), SYNTHETIC[0]) for seed in range(6))
    assert sum(cg.refute(effect, [check])[check].status == "failed" for effect in effects) >= 5


def test_sound_studies_seldom_fail():
    effects = (cg.estimate(DESIGN, factors(seed, donors=15), SYNTHETIC[0]) for seed in range(50))
    assert sum(not cg.refute(effect).passed for effect in effects) <= 6  # 5% would give 2.5


@each_method
def test_checks_with_nothing_to_go_on_are_inconclusive(method):
    effect = cg.estimate(DESIGN, factors(7, donors=3, before=2), method)
    assert {verdict.status for verdict in cg.refute(effect).values()} == {"inconclusive"}


@each_method
def test_constant_donors_show_nothing_of_chance(method):
    effect = cg.estimate(DESIGN, frame(np.zeros((6, 40)), np.array([4] + [6] * 39), 2.0), method)
    assert (effect.value, effect.p_value, *effect.ci) == pytest.approx((2, 1, -np.inf, np.inf))
    assert "not ranked" in repr(effect)
    assert cg.refute(effect).passed


def test_the_p_value_is_the_rank_of_the_rmspe_ratio():
    wide = pd.read_csv(PROP99[1]).pivot(index="year", columns="state", values="packs")
    ratios = {}
    for state, own in wide.items():
        donors = wide.drop(columns=[state, "California"]).to_numpy()
        system = np.vstack([donors[:19], np.full(donors.shape[1], 1e6)])
        gap = own.to_numpy() - donors @ nnls(system, np.append(own[:19], 1e6), maxiter=9999)[0]
        ratios[state] = np.sqrt(np.mean(gap[19:] ** 2) / np.mean(gap[:19] ** 2))
    effect, rank = (
        cg.estimate(*PROP99, "synthetic_control"),
        pd.Series(ratios).rank(ascending=False),
    )
    assert effect.p_value == rank["California"] / 39
    assert effect.rmspe_ratio == pytest.approx(ratios.pop("California"), rel=1e-4)
    assert effect.placebos.rmspe_ratio.to_dict() == pytest.approx(ratios, rel=1e-4)
    assert effect.to_dict()["placebos"][0]["name"] == "Missouri"
    assert cg.estimate(*PROP99, "synthetic_did").p_value == 1 / 39


@each_method
def test_the_interval_holds_zero_just_when_the_rank_test_does(method):
    rejected = 0
    for seed in range(40):
        data = factors(seed, donors=9, before=8, after=4, growth=-(seed % 3))
        effect = cg.estimate(DESIGN, data, method, level=0.8)
        assert (effect.ci[0] <= 0 <= effect.ci[1]) == (effect.p_value > 0.2)
        assert effect.ci[0] <= effect.value <= effect.ci[1]
        rejected += effect.p_value <= 0.2
    assert 5 < rejected < 35


@each_method
@pytest.mark.parametrize("louder", [0.2, 4])
def test_quiet_and_noisy_treated_units_are_covered(method, louder):
    studies = (factors(seed, donors=19, before=12, after=3, louder=louder) for seed in range(40))
    ends = np.array([cg.estimate(DESIGN, data, method).ci for data in studies])
    assert np.mean((ends[:, 0] <= 3) & (ends[:, 1] >= 3)) >= 0.9


def test_too_few_donors_leave_the_interval_unbounded_and_name_a_level_that_works():
    data = factors(0, donors=16)
    with pytest.warns(cg.CausalGraphWarning, match="level=0.94 or less"):
        effect = cg.estimate(DESIGN, data, "synthetic_control")
    assert (effect.ci, effect.interval) == ((-np.inf, np.inf), "permutation")
    assert "16 placebos are too few" in effect.sentence()
    assert json.loads(json.dumps(effect.to_dict(), allow_nan=False))["ci"] == [None, None]
    assert np.isfinite(cg.estimate(DESIGN, data, "synthetic_control", level=0.94).ci).all()


@pytest.mark.parametrize("method", ["diff_in_diff", "synthetic_did"])
@pytest.mark.parametrize("dated", [False, True])
def test_every_plot_draws(method, dated):
    from matplotlib.figure import Figure

    data = factors(8, donors=5, before=4, after=2).rename(columns={"y": "$y^$"})
    if dated:
        data["time"] = pd.Period("2020-01") + data.time.to_numpy()
    effect = cg.estimate(cg.Panel("unit", "time", "t", "$y^$"), data, method)
    for kind in effect.plot_kinds:
        ax = effect.plot(Figure().subplots(), kind)
        assert len(ax.lines) >= 2
        assert ax.yaxis.label.get_window_extent().height >= 0  # the name is not read as TeX


@pytest.mark.parametrize("name", ["events", "donors", "paths", "placebos"])
def test_editing_a_table_leaves_the_effect_alone(name):
    effect = cg.estimate(*PROP99, "synthetic_control")
    table = getattr(effect, name)
    table.iloc[:] = 0
    assert getattr(effect, name).to_numpy().any()
