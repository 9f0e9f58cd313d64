"""What only matters with many rows: starting from the pilot, and letting go of memory."""

import gc
import weakref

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
