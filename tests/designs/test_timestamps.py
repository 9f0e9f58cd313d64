"""A start and an end time whose small difference confounds are adjusted for in every design."""

import numpy as np
import pandas as pd
import pytest

import causalgraph as cg

pytestmark = pytest.mark.filterwarnings("ignore::causalgraph.CausalGraphWarning")

BACKDOOR = cg.identify(cg.Graph("{start end} -> {t y}; t -> y"), "t", "y")
LEVER = cg.identify(cg.Graph("{start end} -> {z y}; z -> t -> y; t <-> y"), "t", "y")
PANEL = cg.Panel("unit", "period", "t", "y", covariates=["start", "end"])


def study(rows=600):
    """The data with timestamps, and with the length in place of the end: the same linear model."""
    rng = np.random.default_rng(0)
    length, noise, luck = rng.normal(size=(3, rows))
    length = length.round(3)
    start = pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(8e7, size=rows), "s")
    z = length + luck
    t = z + rng.logistic(size=rows) > 0
    plain = pd.DataFrame({"start": start, "end": length, "z": z, "t": t})
    plain = plain.assign(y=t + 2 * length + noise, unit=range(rows), period=1)
    return plain.assign(end=start + pd.to_timedelta(100 + 10 * length, "s")), plain


@pytest.mark.parametrize(
    ("estimand", "method"),
    [
        (BACKDOOR, cg.PartiallyLinear(cg.Linear(), cg.Linear())),
        (BACKDOOR, cg.Matching()),
        (LEVER, cg.TwoStage(cg.Linear())),
        (PANEL, cg.DiffInDiff()),
    ],
)
def test_the_effect_is_that_given_the_length(estimand, method):
    frames = study()
    if estimand is PANEL:
        frames = [pd.concat([each.assign(period=0, t=False, y=0.0), each]) for each in frames]
    stamped, plain = (cg.estimate(estimand, each, method) for each in frames)
    assert stamped.value == pytest.approx(plain.value, rel=1e-4)


def test_sensitivity_is_that_given_the_length():
    effects = [cg.estimate(BACKDOOR, each, cg.Regression(cg.Linear())) for each in study()]
    stamped, plain = (cg.sensitivity(each).robustness_value for each in effects)
    assert stamped == pytest.approx(plain, rel=1e-4)
