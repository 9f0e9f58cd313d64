import pytest

import causalgraph as cg
from tests.simulations.studies import simulated

METHODS = {
    "conditioning": cg.Conditioning(bins=2),
    "matching": cg.Matching(),
    "score_matching": cg.Matching("propensity"),
    "stratification": cg.Stratification(),
    "weighting": cg.Weighting(),
    "entropy_balancing": cg.EntropyBalancing(),
    "regression": cg.Regression(),
    "pooled": cg.Regression(cg.Linear(), pooled=True),
    "doubly_robust": cg.DoublyRobust(),
    "plain_doubly_robust": cg.DoublyRobust(cg.Logit(), cg.Linear()),
    "stepwise": cg.Weighting(cg.Stepwise()),
}


@pytest.fixture(params=METHODS)
def method(request):
    return METHODS[request.param]


@pytest.fixture
def data():
    return simulated(1500, seed=4, treated=0.45)
