"""Real data, against published results and the numbers of established tools."""

from pathlib import Path

import pandas as pd
import pytest

import causalgraph as cg

DATA = Path(__file__).parents[1] / "data"
NHEFS = "sex race age education smokeintensity smokeyrs exercise active wt71"
SQUARES = [f"{name}*{name}" for name in ("age", "smokeintensity", "smokeyrs", "wt71")]
BOOK = [*NHEFS.split(), *SQUARES]
CODES = ["education", "exercise", "active"]
QUADRATIC = cg.Logit(["X0", "X1", "X0*X0", "X0*X1", "X1*X1"])


def study(file, covariates, treatment, outcome):
    graph = cg.Graph(f"{{{covariates}}} -> {{{treatment} {outcome}}}; {treatment} -> {outcome}")
    return cg.identify(graph, treatment, outcome), pd.read_csv(DATA / file)


nhefs = study("nhefs_complete.csv", NHEFS, "qsmk", "wt82_71")
nsw = study("nsw_cps.csv", "age educ black hisp marr nodegree re74 re75", "treat", "re78")
vignette = study("vignette.csv", "X0 X1", "D", "Y")
yule = study("yule.csv", "sex", "treatment", "survived")


@pytest.mark.parametrize(
    ("method", "target", "value", "se"),
    [
        (cg.Weighting(cg.Logit(BOOK)), "ate", 3.44054, 0.487073),
        (cg.Weighting(cg.Logit(BOOK)), "att", 3.33626, 0.490959),
        (cg.Weighting("score"), "ate", 3.44054, 0.525494),
        (cg.EntropyBalancing(), "ate", 3.33384, 0.492310),
        (cg.Regression(cg.Linear(BOOK)), "ate", 3.43580, 0.481109),
        (cg.DoublyRobust(cg.Logit(BOOK), cg.Linear(BOOK)), "ate", 3.37308, 0.480121),
        (cg.DoublyRobust(cg.Logit(BOOK), cg.Linear()), "atc", 3.43663, 0.524701),
    ],
)
def test_nhefs(method, target, value, se):
    effect = cg.estimate(*nhefs, method, target=target, categorical=CODES)
    assert (effect.value, effect.se) == pytest.approx((value, se), rel=1e-5)


def test_nhefs_balance():
    table = cg.estimate(*nhefs, cg.Weighting(cg.Logit(BOOK)), categorical=CODES).balance()
    assert table.loc["age", ["smd_before", "smd_after"]].tolist() == pytest.approx(
        [0.281981, 0.0058427], abs=1e-6
    )
    treated, control = (rows["age"] ** 2 for _, rows in reversed(list(nhefs[1].groupby("qsmk"))))
    assert table.loc["age*age", "treated_before"] == pytest.approx(treated.mean())
    assert table.loc["age*age", "variance_ratio_before"] == pytest.approx(
        treated.var() / control.var()
    )


def test_nhefs_with_missing_outcomes_weighted():
    data = pd.read_csv(DATA.parents[1] / "examples/nhefs/nhefs.csv")
    method = cg.Weighting(cg.Logit(BOOK))
    effect = cg.estimate(nhefs[0], data, method, categorical=CODES, missing="weight")
    assert (effect.value, effect.se, effect.n) == pytest.approx((3.49649, 0.48548, 1629), rel=1e-5)


def test_the_default_recovers_the_job_training_experiment():
    assert abs(cg.estimate(*nsw, target="att").value - 1794) < 800


def test_the_job_training_effect_on_everyone_is_refused():
    with pytest.raises(cg.OverlapError, match=r"black.*target='att'.*trim="):
        cg.estimate(*nsw)


@pytest.mark.parametrize("name", ["conditioning", "weighting", "regression", "doubly_robust"])
def test_yules_table_reverses(name):
    naive = cg.identify(cg.Graph("treatment -> survived"), "treatment", "survived")
    assert cg.estimate(naive, yule[1], name).value == pytest.approx(0.1)
    assert cg.estimate(*yule, name).value == pytest.approx(-0.1)
    assert cg.estimate(*yule, name, scale="ratio").value == pytest.approx(0.8)


@pytest.mark.parametrize(
    ("target", "value"), [("ate", -0.00441667), ("att", -0.00433333), ("atc", -0.0045)]
)
def test_conditioning_on_a_table_of_clicks(target, value):
    clicks = study("clicks.csv", "income", "variant", "clicked")
    effect = cg.estimate(*clicks, "conditioning", target=target, treated="B")
    assert effect.value == pytest.approx(value, rel=1e-5)


@pytest.mark.filterwarnings("ignore::causalgraph.OverlapWarning")
@pytest.mark.parametrize(
    ("method", "value", "n"),
    [
        (cg.Weighting(QUADRATIC, trim="optimal"), 10.0044, 734),
        (cg.DoublyRobust(QUADRATIC, cg.Linear(), trim=0.1), 9.47091, 721),
        (cg.Stratification(5, adjust=False, propensity=QUADRATIC), 14.6168, 1000),
        (cg.Stratification("adaptive", propensity=cg.Stepwise()), 9.13414, 1000),
    ],
)
def test_vignette(method, value, n):
    effect = cg.estimate(*vignette, method)
    assert (effect.value, effect.n) == pytest.approx((value, n), rel=1e-5)


def test_the_vignettes_coefficient_table():
    fit = cg.propensity(*vignette)
    assert fit.coef.tolist() == pytest.approx([-2.864877525, 0.3288778692, 0.3772206219])
    assert fit.se.tolist() == pytest.approx([0.2337114122, 0.02958214985, 0.03001751957], rel=1e-5)
    assert list(fit.table) == ["estimate", "se", "z", "p", "low", "high"]
    assert "Intercept" in repr(fit)


def test_the_vignettes_stepwise_terms():
    fit = cg.propensity(*vignette, cg.Stepwise())
    assert fit.terms == ("X1", "X0", "X0*X1", "X0*X0", "X1*X1")
    assert fit.loglike == pytest.approx(-451.782, abs=1e-3)


def test_given_strata_keep_the_textbook_error(data):
    data = data.assign(y=data["y"] + 4 * data["t"] * data["a"])
    estimand = cg.identify(cg.Graph("a -> {t y}; t -> y"), "t", "y")
    effect = cg.estimate(estimand, data, cg.Stratification(5, adjust=False, propensity=cg.Logit()))
    stratum = pd.qcut(effect.propensity.scores, 5)
    variance = data.groupby([stratum, "t"])["y"].sem().pow(2).sum() / 25
    assert effect.se == pytest.approx(variance**0.5)
    assert effect.ci[1] - effect.value == pytest.approx(1.959964 * variance**0.5)
