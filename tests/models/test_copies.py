"""Rows that are copies, as in a bootstrap resample or expanded counts, are no evidence of terms."""

from pathlib import Path

import pandas as pd
import pytest

import causalgraph as cg
from tests.simulations.studies import estimand_for

NHEFS = pd.read_csv(Path(__file__).parents[1] / "data" / "nhefs_complete.csv")
ESTIMAND = estimand_for(["sex", "age", "smokeintensity", "smokeyrs", "wt71"])


@pytest.mark.parametrize("outcome", [NHEFS.wt82_71, NHEFS.wt82_71 > 5], ids=["number", "0/1"])
def test_copies_leave_the_estimate_where_it_is(outcome):
    data = NHEFS.assign(t=NHEFS.qsmk, y=outcome)
    once = cg.estimate(ESTIMAND, data)
    for copied in (
        pd.concat([data] * 5),
        data.sample(10 * len(data), replace=True, random_state=0),
    ):
        found = cg.estimate(ESTIMAND, copied)
        assert found.value == pytest.approx(once.value, abs=once.se)
        assert not found.caveats
