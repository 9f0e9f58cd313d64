"""How the steps are scheduled, and what they remember, changes no result."""

import numpy as np
import pytest

import causalgraph as cg
from causalgraph import parallel
from causalgraph.estimators import iterated
from tests.simulations.instruments import frontdoor_study
from tests.simulations.pathways import longitudinal_study, mediation_study

pytestmark = pytest.mark.filterwarnings("ignore::causalgraph.CausalGraphWarning")

STUDIES = {
    "plans": lambda rng: longitudinal_study(rng, 600, periods=3, dropout=True),
    "mediation": lambda rng: mediation_study(rng, "number confounder", 600),
    "front door": lambda rng: frontdoor_study(rng, "number, bent covariate", 600),
}


@pytest.mark.parametrize("name", STUDIES)
def test_threads_and_remembered_designs_change_nothing(name, monkeypatch):
    data, estimand, *_ = STUDIES[name](np.random.default_rng(0))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    plain = cg.estimate(estimand, data)
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    monkeypatch.setattr(parallel, "LEAST_ROWS", 0)
    monkeypatch.setattr(iterated, "_MOST_REMEMBERED", -1)
    other = cg.estimate(estimand, data)
    assert (other.value, other.se) == (plain.value, plain.se)
    assert other.models.equals(plain.models)
