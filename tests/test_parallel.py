"""Threads change how long the work takes, and nothing else."""

import threading
import time
import warnings

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_info, threadpool_limits

import causalgraph as cg
from causalgraph.models.learners import suits_threads
from causalgraph.parallel import in_parallel, one_blas_thread, threads
from tests.simulations.studies import standard


@pytest.fixture(autouse=True)
def _three_threads(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "3")


def test_results_keep_their_order_and_items_are_taken_only_a_little_ahead():
    taken = []

    def slow_at_first(item):
        time.sleep(0.02 * (item == 0))
        return item, len(taken)

    results = list(in_parallel(slow_at_first, (taken.append(i) or i for i in range(50))))
    assert [item for item, _ in results] == list(range(50))
    assert results[0][1] < 10


def test_the_first_error_in_order_is_raised_and_blas_is_restored():
    def fails(item):
        time.sleep(0.02 * (item == 1))
        if item:
            raise ValueError(item)

    before = threadpool_info()
    with pytest.raises(ValueError, match="1"):
        list(in_parallel(fails, range(20)))
    assert threadpool_info() == before


def test_nested_and_short_work_stays_on_its_thread():
    def names(rows):
        return {*in_parallel(lambda _: threading.get_ident(), range(9), rows)}

    assert names(100) == {threading.get_ident()}
    assert all(len(each) == 1 for each in in_parallel(names, [10**6] * 4))


def test_numpy_settings_reach_the_threads():
    with np.errstate(divide="ignore"):
        assert list(in_parallel(np.reciprocal, [0.0, 0.0])) == [np.inf] * 2


@pytest.mark.parametrize("method", [None, cg.Weighting(cg.Logit())])
def test_an_estimate_is_the_same_on_any_number_of_threads(monkeypatch, method):
    study, found = standard(170_000, 5), []
    for count in (1, 2, 5):
        monkeypatch.setenv("OMP_NUM_THREADS", str(count))
        assert threads() == count
        effect = cg.estimate(*study, method)
        found.append((effect.value, effect.se))
    assert found[1] == found[2] == pytest.approx(found[0], rel=1e-12)


@pytest.mark.parametrize("solver", ["lbfgs", "liblinear"])
def test_folds_are_the_same_on_any_number_of_threads(monkeypatch, solver):
    learner = make_pipeline(StandardScaler(), LogisticRegression(solver=solver))
    assert suits_threads(learner) == (solver == "lbfgs")
    study, filters = standard(20_000, 3), list(warnings.filters)
    threaded = cg.propensity(*study, learner).scores
    assert warnings.filters == filters
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    np.testing.assert_allclose(cg.propensity(*study, learner).scores, threaded, rtol=1e-12)


def test_a_limit_on_blas_is_a_limit_on_the_threads(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    free = threads()
    with one_blas_thread():
        assert threads() == free
    with threadpool_limits(1):
        assert threads() == 1


def test_calls_that_overlap_on_two_threads_leave_blas_as_it_was():
    def limits():
        return {each["num_threads"] for each in threadpool_info() if each["user_api"] == "blas"}

    has_begun, may_end = threading.Event(), threading.Event()

    def later():
        with one_blas_thread():
            has_begun.set()
            may_end.wait(10)

    with threadpool_limits(2, "blas"):
        other = threading.Thread(target=later)
        with one_blas_thread():
            other.start()
            has_begun.wait(10)
            assert limits() == {1}
        may_end.set()
        other.join()
        assert limits() == {2}
