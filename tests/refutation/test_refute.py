"""Running checks, and reading their verdicts."""

import io
import json
import pickle
import runpy
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import causalgraph as cg
from causalgraph.display.text import number
from causalgraph.refutation.check import in_memory
from causalgraph.refutation.refute import CHECK_NAMES, ERROR_RATE, check_class
from tests.simulations.refutation import CLASSIC, ESTIMAND, study


def statistics(effect, checks=None):
    return [verdict.statistic for verdict in cg.refute(effect, checks).values()]


def test_a_sound_study_passes_the_whole_suite(effect):
    verdicts = cg.refute(effect)
    assert verdicts.passed
    assert {"implications", "simulated_outcome", "balance", "overlap", *CLASSIC} < set(verdicts)
    assert verdicts.having("passed") == tuple(verdicts)
    assert all(
        each.message.endswith(".") and ". " not in each.message for each in verdicts.values()
    )
    assert json.loads(json.dumps(verdicts.to_dict(), allow_nan=False))["subset"]["p_value"] > 0.5


def test_the_summary_separates_passed_from_untested():
    estimand = cg.identify(cg.Graph("t -> y"), "t", "y")
    verdicts = cg.refute(
        cg.estimate(estimand, study(300, 0)), ["implications", "balance", "overlap"]
    )
    assert verdicts.passed
    assert verdicts.having("inconclusive") == ("implications", "balance")
    text = repr(verdicts)
    assert text.index("Passed:") < text.index("overlap") < text.index("Could not be tested:")
    assert "proves no assumption" in text


def test_verdicts_are_a_read_only_mapping(effect):
    verdicts = cg.refute(effect, "overlap")
    assert "overlap" in verdicts
    assert verdicts.get("subset") is None
    with pytest.raises(cg.MethodError, match="Did you mean 'overlap'"):
        verdicts["overlp"]
    with pytest.raises(TypeError):
        verdicts["overlap"] = None


def test_checks_of_ones_own_share_the_error_rate_and_keep_their_names(effect):
    class Share(cg.Check):
        def run(self, effect, trial):
            return cg.Verdict("passed", "Fine.", trial.alpha)

    def too_small(effect):
        return cg.Verdict("failed", f"Only <b>{effect.n}</b> rows.")

    verdicts = cg.refute(effect, [Share(), too_small, Share()])
    assert list(verdicts) == ["share", "too_small", "share_2"]
    assert verdicts["share"].statistic + verdicts["share_2"].statistic == ERROR_RATE
    assert not verdicts.passed
    assert "<b>" not in verdicts._repr_html_()


@pytest.mark.parametrize(
    ("checks", "words"),
    [
        ([], "empty"),
        (["subsets"], "Did you mean 'subset'"),
        (["negative_control"], "needs its column"),
        ([cg.checks.Subset], "parentheses"),
        ([3], "not a check"),
        ([lambda effect: True], "returned a bool"),
        (["bunching"], "does not apply"),
    ],
)
def test_what_is_no_check_is_refused(effect, checks, words):
    with pytest.raises(cg.MethodError, match=words):
        cg.refute(effect, checks)


def test_bad_options_are_refused(effect):
    for call in [
        partial(cg.refute, ESTIMAND),
        partial(cg.refute, effect, seed=-1),
        partial(cg.checks.Subset, draws=1),
        partial(cg.checks.PlaceboTreatment, draws=2.5),
        partial(cg.checks.NegativeControl, ["a"]),
        partial(cg.Verdict, "fine", "A status that does not exist."),
        cg.refute(effect, "overlap")["overlap"].plot,
    ]:
        with pytest.raises(cg.MethodError):
            call()


def test_a_check_applies_to_any_effect_that_offers_what_it_needs(effect):
    class Bare(cg.Effect):
        """No adjusted effect, though its fit can be refitted."""

    class WithOverlap(Bare):
        def overlap(self):
            return effect.overlap()

    parts = {each.name: getattr(effect, each.name) for each in fields(effect)}
    checks = ["implications", cg.checks.Subset(3), cg.checks.PlaceboTreatment(3), "overlap"]
    assert cg.refute(WithOverlap(**parts), checks) == cg.refute(effect, checks)
    with pytest.raises(cg.MethodError, match="overlap does not apply"):
        cg.refute(Bare(**parts), checks)


def test_verdicts_pickle(effect):
    verdicts = cg.refute(effect)
    loaded = pickle.loads(pickle.dumps(verdicts))
    assert loaded == verdicts
    assert repr(loaded["implications"]) == repr(verdicts["implications"])


def test_every_name_gives_a_check():
    assert all(issubclass(check_class(name), cg.Check) for name in CHECK_NAMES)


def test_the_seed_decides_the_draws(effect):
    first, again, other = (cg.refute(effect, cg.checks.Subset(4), seed=seed) for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize("cluster", [None, "cluster"])
def test_order_labels_units_and_later_edits_change_no_verdict(cluster):
    data = study(400, 3, "clusters")
    effect = cg.estimate(ESTIMAND, data, cluster=cluster)
    other = data.sample(frac=1, random_state=1).set_axis([7] * len(data))
    other = other.assign(a=other.a * 1000, side=other.side + 1.7e9, cluster=99 - other.cluster)
    data["side"] = data["y"]
    expected = statistics(cg.estimate(ESTIMAND, other, cluster=cluster))
    assert statistics(effect) == pytest.approx(expected, abs=1e-5)


def test_streamed_data_give_the_same_verdicts(effect, tmp_path):
    for at, part in study(800, 0).groupby(np.arange(800) // 400):
        part.to_parquet(tmp_path / f"{at}.parquet")
    streamed = cg.estimate(ESTIMAND, tmp_path)
    assert statistics(streamed) == pytest.approx(statistics(effect), abs=1e-6)


def test_a_large_sample_is_thinned_and_the_verdict_says_so():
    @dataclass(frozen=True)
    class Subset(cg.checks.Subset):
        most_rows = 1000

    effect = cg.estimate(ESTIMAND, study(4000, 0), cg.Weighting(cg.Logit()))
    verdict = cg.refute(effect, Subset(5))["subset"]
    assert verdict.status == "passed"
    assert "of the 4,000 rows" in verdict.message
    assert f"the reported estimate is {number(effect.value)}" in verdict.message
    assert "estimate itself" not in verdict.message
    assert in_memory(effect.sample, 10).counts.min() > 150


def test_threads_change_no_verdict(monkeypatch):
    data = study(600, 0)
    effect = cg.estimate(ESTIMAND, data.assign(z=data.z[:500]), cg.Weighting(cg.Logit()))
    serial = cg.refute(effect)
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    monkeypatch.setattr("causalgraph.parallel.LEAST_ROWS", 0)
    assert cg.refute(effect) == serial


def test_a_dose_several_levels_and_a_network_are_checked():
    data, rng = study(500, 1), np.random.default_rng(0)
    levels = data.assign(t=np.where(rng.random(500) < 0.3, 2, data.t))
    ties = pd.DataFrame({"from": range(500), "to": np.roll(range(500), 1)})
    for effect, untested in [
        (cg.estimate(ESTIMAND, study(500, 1, "dose")), ("balance",)),
        (cg.estimate(ESTIMAND, levels, treated=1, control=0), ()),
        (
            cg.estimate(cg.Network(ESTIMAND, ties, "who"), data.assign(who=range(500))),
            ("alternative_adjustment",),
        ),
    ]:
        verdicts = cg.refute(effect)
        assert verdicts.passed
        assert verdicts.having("inconclusive") == untested


@pytest.mark.parametrize("method", [None, cg.Regression(cg.Linear())])
def test_a_heaped_dose_is_checked_and_has_a_sensitivity(method):
    data = study(600, 0, "dose")
    heaped = data.t.where(np.arange(600) % 5 > 2, 0)
    effect = cg.estimate(ESTIMAND, data.assign(t=heaped, y=data.y - data.t + heaped), method)
    verdicts = cg.refute(effect)
    assert verdicts.passed
    assert "simulated_outcome" not in verdicts.having("passed")
    assert 0 < cg.sensitivity(effect, "a").bounds["value"].iloc[0] < effect.value


def test_a_terminal_gets_a_progress_bar(effect, monkeypatch):
    import tqdm.auto

    class Terminal(io.StringIO):
        def isatty(self):
            return True

    bar = tqdm.auto.tqdm
    monkeypatch.setattr("sys.stderr", screen := Terminal())
    monkeypatch.setattr(tqdm.auto, "tqdm", lambda *a, **k: bar(*a, **k | {"delay": 0}))
    cg.refute(effect, cg.checks.PlaceboTreatment(3))
    assert "Placebos" in screen.getvalue()


def test_the_example_catches_and_mends_its_graph():
    found = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "wrong_graph.py"))
    assert "income -> exam" in found["caught"]["implications"].message
    assert found["wrong"].ci[0] > 3
    assert found["mended"].passed
    assert found["right"].ci[0] < 3 < found["right"].ci[1]
