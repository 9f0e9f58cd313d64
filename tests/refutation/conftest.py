import pytest

import causalgraph as cg
from tests.simulations.refutation import ESTIMAND, study


@pytest.fixture(scope="session")
def effect():
    return cg.estimate(ESTIMAND, study(800, 0))
