"""Long work shows a bar on a terminal, and nowhere else."""

import io
import re
import time

import pytest
import tqdm.std

import causalgraph as cg
from causalgraph.display.progress import progress, working
from tests.simulations.studies import standard


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_bar_is_only_for_a_terminal(monkeypatch, is_terminal):
    screen, clock = io.StringIO(), iter(range(1000))
    screen.isatty = lambda: is_terminal
    monkeypatch.setattr("sys.stderr", screen)
    monkeypatch.setattr(tqdm.std, "time", lambda: next(clock))
    monkeypatch.setattr(tqdm.std.tqdm, "monitor_interval", 0)
    assert list(progress(range(5), "Working")) == [0, 1, 2, 3, 4]
    assert ("Working" in screen.getvalue()) == is_terminal


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_long_estimate_says_how_far_it_is(monkeypatch, is_terminal):
    class Slow(cg.Weighting):
        def fit_arms(self, sample, task):
            fit, end = super().fit_arms(sample, task), time.monotonic() + 5 * is_terminal
            while "passes" not in screen.getvalue() and time.monotonic() < end:
                time.sleep(0.01)
            return fit

    screen = io.StringIO()
    screen.isatty = lambda: is_terminal
    monkeypatch.setattr("sys.stderr", screen)
    monkeypatch.setattr("causalgraph.display.progress.DELAY", 0.001)
    cg.estimate(*standard(500), Slow())
    assert bool(re.search(r"Estimating: \d+ s, \d+ passes", screen.getvalue())) == is_terminal


def test_the_next_message_starts_at_the_margin(monkeypatch):
    screen, end = io.StringIO(), time.monotonic() + 5
    screen.isatty = lambda: True
    monkeypatch.setattr("sys.stderr", screen)
    monkeypatch.setattr("causalgraph.display.progress.DELAY", 0.001)
    steps = progress(range(2), "Steps")  # it takes the first line, and the clock the second
    with working("Waiting"):
        for _ in steps:
            while "Waiting" not in screen.getvalue() and time.monotonic() < end:
                time.sleep(0.01)
    assert "Waiting" in screen.getvalue()
    assert " " not in screen.getvalue().rpartition("\r")[2]
