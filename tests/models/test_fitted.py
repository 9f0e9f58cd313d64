"""What every fit offers: leverage, held-out predictions, a summary and a model for refits."""

from dataclasses import replace

import numpy as np
import pytest
from sklearn.linear_model import LinearRegression

import causalgraph as cg
from causalgraph.models.fitted import Family, Logistic, Response
from causalgraph.models.model import fit_models
from tests.simulations.studies import SIMULATED

OUTCOME = Response("the outcome", Family(), lambda block: block.y)
TREATMENT = Response("the treatment", Logistic(), lambda block: block.t)


@pytest.fixture
def sample(data):
    return cg.estimate(SIMULATED, data[:400], cg.Regression(cg.Linear())).sample


@pytest.mark.parametrize(
    ("model", "response", "gap"),
    [(cg.Linear(), OUTCOME, 1e-9), (cg.Logit(), TREATMENT, 1e-3)],
)
def test_held_out_predictions_are_those_of_a_fit_without_the_row(sample, model, response, gap):
    block = sample.whole("test")
    held_out = model.fit(sample, [response])[0].held_out().predict(block)[0]
    for row in range(5):
        (fit,) = model.fit(sample.with_rows(block.take(np.arange(400) != row)), [response])
        assert held_out[row] == pytest.approx(fit.predict(block)[0, row], abs=gap)


def test_leverages_add_up_to_the_rank(sample):
    (fit,) = cg.Spline().fit(sample, [OUTCOME])
    assert sample.gather(fit.leverage).sum() == pytest.approx(fit.rank, abs=0.5)


@pytest.mark.parametrize("model", [cg.Spline(), cg.Linear(["a"]), LinearRegression()])
def test_a_frozen_model_repeats_the_fit_and_takes_in_a_new_covariate(sample, model):
    (fit,) = fit_models(model, sample, [OUTCOME], "outcome")
    (again,) = fit_models(fit.frozen(), sample, [OUTCOME], "outcome")
    assert sample.gather(again.predict) == pytest.approx(sample.gather(fit.predict), abs=0.2)
    wider = sample.with_column("answer", lambda block: block.y)
    (exact,) = fit_models(fit.frozen(), wider, [OUTCOME], "outcome")
    assert wider.gather(exact.predict)[0] == pytest.approx(sample.whole("test").y)


def test_a_cross_fitted_learner_predicts_changed_and_new_rows(sample):
    line = Response("a line", Family(), lambda block: 2 * block.columns["a"])
    (fit,) = fit_models(LinearRegression(), sample, [line], "outcome")
    moved = sample.whole("test").with_column("a", np.full(400, 3.0))
    assert fit.predict(moved) == pytest.approx(6)
    assert fit.predict(replace(moved.afresh(), row=np.full(400, -1))) == pytest.approx(6)


def test_the_summary_gives_the_terms_and_the_held_out_error(sample):
    (fit,) = cg.Linear(["a", "a*b"]).fit(sample, [OUTCOME])
    summary, y = fit.summary(sample), sample.whole("test").y
    assert summary[:3] == ("the outcome", "a, a*b", "RMSE")
    assert (y - sample.gather(fit.predict)).std() < summary.error < summary.baseline
    assert summary.baseline == pytest.approx(y.std())
