"""What only matters with many rows: starting from the pilot, and letting go of memory."""

import gc
import weakref

import dask
import dask.dataframe as dd
import pytest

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
