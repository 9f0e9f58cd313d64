import pytest

import causalgraph as cg
from tests.simulations.networks import ESTIMAND, study


def verdict(data, ties, estimand=ESTIMAND, **options):
    effect = cg.estimate(estimand, data, cg.Regression(cg.Linear()), **options)
    return cg.refute(effect, [cg.checks.Interference(ties, "id")])["interference"]


def test_homophily_and_shared_noise_raise_few_alarms():
    found = [verdict(*study("hubs homophily", 800, seed, spillover=0)) for seed in range(30)]
    assert sum(each.status == "passed" for each in found) >= 27


@pytest.mark.parametrize("spillover", [0.6, -0.6])
def test_a_spillover_is_found(spillover):
    found = verdict(*study("hubs homophily", 3000, 0, spillover=spillover))
    assert found.status == "failed" and found.statistic * spillover > 0
    assert "cg.Network" in found.message


def test_a_spillover_is_found_where_everyone_has_a_treated_neighbour():
    found = verdict(*study("homophily", 3000, 0, exposure=0.3, degree=50, rate=0.3))
    assert found.status == "failed" and "share" in found.message


def test_order_and_missing_outcomes():
    data, ties = study("hubs", 1500, 0)
    data["y"] = data.y.where(data.id % 4 > 0)
    dropped, weighted = (
        verdict(data, ties, missing="drop"),
        verdict(data[::-1], ties, missing="weight"),
    )
    assert dropped.status == "failed"
    assert weighted.statistic == pytest.approx(dropped.statistic)


def test_with_nothing_to_test_it_is_inconclusive():
    data, ties = study("hubs", 1500, 0)
    assert verdict(data, []).status == verdict(data, ties[:5]).status == "inconclusive"
    assert verdict(data, ties, cg.Network(ESTIMAND, ties, "id")).status == "inconclusive"


def test_a_tie_to_an_unknown_unit_is_refused():
    with pytest.raises(cg.DataError, match="-1"):
        verdict(study("hubs", 500, 0)[0], [(0, -1)])
