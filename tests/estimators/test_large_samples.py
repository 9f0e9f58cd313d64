"""What only matters with many rows: starting from the pilot, and letting go of memory."""

import gc
import weakref

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import causalgraph as cg
from causalgraph.data import sample
from tests.simulations.studies import standard


def test_starting_from_a_pilot_changes_neither_the_estimate_nor_its_error(monkeypatch):
    study, method = standard(20_000), cg.Weighting(cg.Logit())
    direct = cg.estimate(*study, method)
    monkeypatch.setattr(sample, "PILOT_ROWS", 2000)
    started = cg.estimate(*study, method)
    assert started.sample.pilot.n < 2100
    assert started.value == pytest.approx(direct.value, rel=1e-9)
    assert started.se == pytest.approx(direct.se, rel=1e-5)


ONE_COVARIATE = cg.identify(cg.Graph("x -> {t y}; t -> y"), "t", "y")


@pytest.mark.parametrize("seed", range(4))
def test_a_pilot_changes_no_error_of_a_rare_outcome(monkeypatch, seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=30_000)
    data = pd.DataFrame(
        {"x": x, "t": rng.binomial(1, expit(x)), "y": rng.binomial(1, expit(x - 8))}
    )
    method = cg.Regression(cg.Logit(), pooled=True)
    direct = cg.estimate(ONE_COVARIATE, data, method)
    monkeypatch.setattr(sample, "PILOT_ROWS", 10_000)
    assert cg.estimate(ONE_COVARIATE, data, method).se == pytest.approx(direct.se, rel=1e-3)


@pytest.mark.parametrize("filled", [0.1, 0.2, 0.3, 0.4])
def test_a_pilot_holds_its_share_of_a_row_that_repeats(monkeypatch, filled):
    monkeypatch.setattr(sample, "PILOT_ROWS", 10_000)
    rng = np.random.default_rng(0)
    is_filled = rng.random(40_000) < 0.07
    x = np.where(is_filled, filled, rng.normal(size=len(is_filled)))
    chance = expit(x / 2 + 2 * is_filled)
    data = pd.DataFrame({"x": x, "t": rng.binomial(1, chance), "y": rng.binomial(1, chance)})
    pilot = cg.estimate(ONE_COVARIATE, data, cg.Weighting(cg.Logit())).sample.pilot.whole("")
    assert np.average(is_filled[pilot.row], weights=pilot.w) == pytest.approx(0.07, abs=0.01)


@pytest.mark.parametrize("seed", range(4))
def test_a_large_study_of_indicators_has_a_pilot(monkeypatch, seed):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame({name: rng.integers(0, 2, 20_000) for name in "xty"})
    method = cg.Weighting(cg.Logit())
    direct = cg.estimate(ONE_COVARIATE, data, method)
    monkeypatch.setattr(sample, "PILOT_ROWS", 1000)
    assert cg.estimate(ONE_COVARIATE, data, method).value == pytest.approx(direct.value, abs=1e-6)


def test_a_pilot_never_gathers_a_whole_stream_of_categories(monkeypatch):
    monkeypatch.setattr(sample, "PILOT_ROWS", 2000)
    sizes, join = [], sample.Block.join
    monkeypatch.setattr(
        sample.Block, "join", lambda blocks: sizes.append(sum(map(len, blocks))) or join(blocks)
    )
    rng = np.random.default_rng(0)
    data = pd.DataFrame({name: rng.choice(["no", "yes"], 40_000) for name in "xty"})
    with dask.config.set(scheduler="synchronous"):
        assert cg.estimate(ONE_COVARIATE, dd.from_pandas(data, npartitions=2)).sample.is_streamed
    assert 0 < max(sizes) < 5000


@pytest.mark.parametrize("distance", ["propensity", "mahalanobis"])
def test_a_matching_is_freed_without_a_garbage_collection(distance):
    gc.disable()
    try:
        effect = cg.estimate(*standard(2000), cg.Matching(distance), target="att")
        matched = weakref.ref(effect.fit.matched)
        del effect
        assert matched() is None
    finally:
        gc.enable()


def test_a_pilot_changes_no_match_on_the_score(monkeypatch):
    study, method = standard(150_000, 4), cg.Matching("propensity", propensity=cg.Logit())
    started = cg.estimate(*study, method, target="att")
    monkeypatch.setattr(sample, "PILOT_ROWS", 200_000)
    assert cg.estimate(*study, method, target="att").value == pytest.approx(started.value, abs=1e-8)


READS = []


def counting(partition):
    READS.append(len(partition))
    return partition


@pytest.mark.parametrize("method", [None, cg.Regression(cg.Linear())])
def test_a_stream_is_read_five_times(monkeypatch, method):
    monkeypatch.setattr(sample, "PILOT_ROWS", 20_000)
    estimand, data = standard(50_000, 6)
    frame = dd.from_pandas(data, npartitions=1)
    counted = frame.map_partitions(counting, meta=frame._meta)
    READS.clear()
    with dask.config.set(scheduler="synchronous"):
        assert cg.estimate(estimand, counted, method).sample.is_streamed
    assert len(READS) == 5


def test_a_logit_in_the_partially_linear_model_is_fitted_on_all_rows(monkeypatch):
    estimand, data = standard(20_000, 4)
    data, method = (
        data.assign(y=data.y + 3 * data.x0**3),
        cg.PartiallyLinear(cg.Logit(), cg.Linear()),
    )
    direct = cg.estimate(estimand, data, method)
    monkeypatch.setattr(sample, "PILOT_ROWS", 2000)
    assert cg.estimate(estimand, data, method).value == pytest.approx(direct.value, abs=1e-6)
