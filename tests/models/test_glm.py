"""Newton's method: its short cuts give what the plain steps give."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import causalgraph as cg
from causalgraph.data import sample as samples
from causalgraph.data.prepare import Reading, prepare
from causalgraph.diagnostics.chances import treatment_response
from causalgraph.models import basis as bases
from causalgraph.models.fitted import Family, Logistic, Response, classes
from causalgraph.models.glm import PSEUDO_ROWS, finish_glms, fit_glms
from tests.simulations.studies import standard


def sample_of(data, covariates):
    return prepare(Reading().open(data), Reading(), "t", "y", covariates, every_level=True)


@pytest.mark.parametrize("ridge", [{}, {"school": 2.0, "x": 1.0}])
@pytest.mark.parametrize("family", [Family(), classes(3)])
def test_a_wide_category_is_fitted_as_its_indicators_are(monkeypatch, family, ridge):
    rng = np.random.default_rng(0)
    school, town = rng.integers(0, 50, 6000), rng.integers(0, 40, 6000)
    data = pd.DataFrame(
        {
            "school": pd.Categorical(school),
            "town": pd.Categorical(town),
            "size": rng.normal(size=50)[school],  # which the schools make redundant
            "x": rng.normal(size=6000),
            "t": rng.choice(list("abc"), 6000),
            "y": rng.normal(size=6000),
        }
    )
    sample = sample_of(data, names := ["school", "town", "size", "x"])
    values = (lambda b: b.y) if type(family) is Family else (lambda b: b.t)
    response = Response("it", family, values, rows=lambda b: b.columns["school"] > 2)

    def fitted():
        basis = replace(bases.Basis.of([(name,) for name in names], sample), ridge=ridge)
        (fit,) = fit_glms(sample, basis, [response], corrects=True)
        block = sample.whole("test")
        return len(basis.wide), fit.rank, np.vstack([fit.predict(block), fit.leverage(block)])

    wide = fitted()
    monkeypatch.setattr(bases, "MOST_DENSE_LEVELS", 100)
    dense = fitted()
    assert (wide[0], dense[0], wide[1]) == (2, 0, dense[1])
    np.testing.assert_allclose(wide[2], dense[2], atol=1e-7)


def drafted_and_exact(sample):
    basis = bases.Basis.of([(name,) for name in sample.covariates], sample)
    options = {"pseudo_rows": PSEUDO_ROWS, "corrects": True}
    responses = [Response("it", Logistic(), lambda block: block.t)]
    drafts = fit_glms(sample.pilot, basis, responses, **options)
    return finish_glms(sample, drafts)[0], fit_glms(sample, basis, responses, **options)[0]


def test_a_flexible_fit_from_the_pilot_is_well_within_a_standard_error(monkeypatch):
    monkeypatch.setattr(samples, "PILOT_ROWS", 20_000)
    estimand, data = standard(60_000)
    drafted, exact = drafted_and_exact(sample_of(data.astype({"t": "str"}), estimand.adjustment))
    gap = (drafted.coef - exact.coef)[0]
    assert 0 < gap @ exact.hessian @ gap < 0.1**2
    assert (drafted.rows, drafted.mean) == (exact.rows, pytest.approx(exact.mean))


def test_a_level_that_the_pilot_misjudged_is_not_stepped_past(monkeypatch):
    monkeypatch.setattr(samples, "PILOT_ROWS", 20_000)
    data = standard(60_000, 6)[1].assign(rare="no")
    names = [name for name in data if name not in ("t", "y")]
    in_pilot = data.index.isin(cg.estimate(standard(9, 6)[0], data).sample.pilot.whole("").row)
    for arm, is_seen, rows in [(0, True, 150), (1, True, 1), (1, False, 3)]:
        data.loc[data.index[(in_pilot == is_seen) & (data["t"] == arm)][:rows], "rare"] = "yes"
    sample = sample_of(data, names)
    drafted, exact = (fit.predict(sample.whole("")) for fit in drafted_and_exact(sample))
    np.testing.assert_allclose(drafted, exact, atol=0.01)


def test_a_step_that_is_far_too_long_is_cut_back_in_few_passes(monkeypatch):
    sample = cg.estimate(*standard(500, 3), cg.Weighting(cg.Logit())).sample
    basis, responses = bases.Basis.of([], sample), [treatment_response(sample)]
    monkeypatch.setattr("causalgraph.models.glm._MOST_STEPS", 25)
    (fit,) = fit_glms(sample, basis, responses, [np.array([[-30.0]])])
    assert not fit.shrink  # as it would after giving up and starting again
    assert fit.coef[0, 0] == pytest.approx(np.log(sample.counts[1] / sample.counts[0]), abs=1e-8)
