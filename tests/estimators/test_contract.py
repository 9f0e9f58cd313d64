"""The invariants that every method keeps, by what it declares."""

import json
import multiprocessing
import pickle
import re
from functools import cache
from html import unescape
from typing import get_args

import dask.dataframe as dd
import joblib
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import causalgraph as cg
from causalgraph.estimators.adjustment import AdjustingMethod
from causalgraph.estimators.methods import DEFAULT_METHODS, METHOD_NAMES, MethodName, method_class
from tests.simulations.studies import expit

pytestmark = pytest.mark.filterwarnings("ignore::causalgraph.CausalGraphWarning")

METHODS = {name: method_class(name)() for name in METHOD_NAMES} | {
    "conditioning": cg.Conditioning(bins=2),
    "score_matching": cg.Matching("propensity"),
    "pooled": cg.Regression(cg.Linear(), pooled=True),
    "textbook": cg.DoublyRobust(cg.Logit(), cg.Linear()),
    "stepwise": cg.Weighting(cg.Stepwise()),
}
CASES = [(name, strategy) for name, method in METHODS.items() for strategy in method.strategies]
CASES.remove(("conditioning", "network"))  # it is refused, for want of exact cells
ROWS = 800
TIES = np.random.default_rng(0).integers(ROWS, size=(ROWS, 2))
GRAPHS = {
    "instrument": "{x g} -> {z t y}; z -> t -> y; t <-> y",
    "frontdoor": "t -> m -> y; t <-> y",
    "mediation": "{x g} -> {t m y}; t -> m -> y",
    "sequential": "{x g} -> {t y}; t -> m -> {z y}; z -> y",
    "general": "g -> {t y}; t -> y",
}


@cache
def data_for(strategy):
    """A study with the number x, the category g, the treatment t and the outcome y."""
    rng = np.random.default_rng(1)
    (x, noise), g = rng.normal(size=(2, ROWS)), rng.integers(3, size=ROWS)
    z, unit, time = rng.integers(2, size=ROWS), *np.divmod(np.arange(ROWS), 10)
    t = rng.random(ROWS) < expit(
        0.5 * x + 0.3 * g - 0.5 + 3 * (z - 0.5) * (strategy == "instrument")
    )
    if strategy == "longitudinal":
        unit, time = np.divmod(np.arange(ROWS), 2)
    if strategy == "panel":
        t = (unit < 4) & (time > 6)
    if strategy == "discontinuity":
        t = x >= 0
    m = t + rng.normal(size=ROWS)
    columns = {"id": np.arange(ROWS), "unit": unit, "time": time, "x": x, "z": z, "m": m}
    y = m + x + g / 2 + noise
    return pd.DataFrame({**columns, "g": np.array(["a", "b", "c"])[g], "t": 1 * t, "y": y})


def estimand_of(strategy):
    if strategy == "panel":
        return cg.Panel("unit", "time", "t", "y")
    if strategy == "discontinuity":
        return cg.Discontinuity("x", 0, "y")
    graph = cg.Graph(GRAPHS.get(strategy, "{x g} -> {t y}; t -> y"))
    if strategy == "longitudinal":
        return cg.Longitudinal(graph, "unit", "time", "t", "y")
    asked = {"mediation": {"through": "m"}, "general": {"strategy": "general"}}.get(strategy, {})
    estimand = cg.identify(graph, ["t", "z"] if strategy == "sequential" else "t", "y", **asked)
    return cg.Network(estimand, TIES, "id") if strategy == "network" else estimand


@cache
def effect_of(name, strategy):
    return cg.estimate(estimand_of(strategy), data_for(strategy), METHODS[name])


def numbers(effect, unit=1):
    return [
        effect.value / unit,
        effect.se / unit,
        *(end / unit for end in effect.ci),
        effect.p_value,
    ]


def assert_unchanged(name, strategy, data, unit=1):
    found = cg.estimate(estimand_of(strategy), data, METHODS[name])
    assert numbers(found, unit) == pytest.approx(numbers(effect_of(name, strategy)), 1e-4, 1e-7)


every_method = pytest.mark.parametrize(("name", "strategy"), CASES)


def test_editors_know_every_name():
    assert set(get_args(MethodName)) == set(METHOD_NAMES)


@every_method
def test_the_order_of_rows_and_columns_and_the_index_do_not_matter(name, strategy):
    shuffled = data_for(strategy).sample(frac=1, random_state=1).iloc[:, ::-1]
    assert_unchanged(name, strategy, shuffled.set_axis(np.arange(ROWS) // 3 * 7))


@every_method
def test_two_way_clusters_and_strata_reach_the_variance_or_are_refused(name, strategy):
    estimand = estimand_of(strategy)
    data = data_for(strategy).assign(a=lambda d: d.unit % 37, b=lambda d: d.unit % 8)
    for keywords in ({"cluster": ["a", "b"]}, {"survey_strata": "b"}):
        if getattr(estimand, "analysis", METHODS[name]).has_own_variance:
            with pytest.raises(cg.MethodError, match="cannot be honoured"):
                cg.estimate(estimand, data, METHODS[name], **keywords)
        else:
            found = cg.estimate(estimand, data, METHODS[name], **keywords).covariance
            assert found.clusters == (37, 8) or found.strata == 8


@every_method
def test_units_and_offsets_do_not_matter(name, strategy):
    data = data_for(strategy)
    offset = 0 if strategy == "discontinuity" else 1.7e9  # its cutoff stays at 0
    moved = data.assign(x=offset + 86400 * data.x, m=data.m * 1e-9, y=1e6 + 50 * data.y)
    assert_unchanged(name, strategy, moved, unit=50)


@every_method
def test_labels_do_not_matter(name, strategy):
    data = data_for(strategy)
    relabelled = data.assign(
        g=data.g.map({"a": "z", "b": "é x", "c": "A"}),
        t=data.t.map({0: "no", 1: "yes"}),
        unit="u" + (99 - data.unit).astype(str),
    )
    assert_unchanged(name, strategy, relabelled)


@every_method
def test_it_streams_if_it_says_so(name, strategy):
    partitioned = dd.from_pandas(data_for(strategy), npartitions=2)
    if METHODS[name].streams and strategy in ("backdoor", "instrument"):
        assert_unchanged(name, strategy, partitioned)
    else:
        with pytest.raises(cg.MethodError, match="all rows at once"):
            assert_unchanged(name, strategy, partitioned)


@every_method
def test_the_interval_is_walds_or_named_and_agrees_with_the_p_value(name, strategy):
    effect = effect_of(name, strategy)
    if effect.interval == "Wald":
        reach = stats.t.ppf(0.975, effect.df) * effect.se
        assert effect.ci == pytest.approx((effect.value - reach, effect.value + reach))
    assert (effect.ci[0] <= 0 <= effect.ci[1]) == (effect.p_value > 0.05)
    record = json.loads(json.dumps(effect.to_dict(), allow_nan=False))
    assert (record["notes"], record["caveats"]) == (list(effect.notes), list(effect.caveats))
    assert all(caveat.category for caveat in effect.caveats)


@every_method
def test_a_pickle_still_prints_compares_and_reports(name, strategy):
    effect = effect_of(name, strategy)
    loaded = pickle.loads(pickle.dumps(effect))
    assert (repr(loaded), loaded.to_dict()) == (repr(effect), effect.to_dict())
    assert cg.compare([loaded, effect])["value"].nunique() == 1
    if name in ("doubly_robust", "synthetic_control") and strategy != "network":  # plots are slow
        assert cg.report(loaded).html == cg.report(effect).html
        assert cg.refute(loaded).to_dict() == cg.refute(effect).to_dict()


@pytest.mark.parametrize(("strategy", "name"), DEFAULT_METHODS.items())
def test_every_design_has_a_report_that_speaks_no_python(strategy, name):
    effect = effect_of(name, strategy)
    text = unescape(re.sub(r"(?s)<(style|svg).*?</\1>|<[^>]*>", " ", cg.report(effect).html))
    assert text.count(effect.sentence()) == 1
    assert not re.search(r"cg\.|\w\(\)|[a-z]=\S|\b(None|nan|DoublyRobust)\b", text)


@pytest.mark.parametrize("name", METHODS)
def test_it_gives_the_targets_that_it_declares(name):
    method = METHODS[name]
    estimand, data = estimand_of(method.strategies[0]), data_for(method.strategies[0])
    for target in method.targets[1:]:
        assert cg.estimate(estimand, data, method, target=target).target == target
    with pytest.raises(cg.MethodError, match="cannot give target"):
        cg.estimate(estimand, data, method, target="everyone")


@pytest.mark.parametrize(
    "name", [n for n in METHOD_NAMES if isinstance(METHODS[n], AdjustingMethod)]
)
def test_it_takes_doses_if_it_says_so(name):
    data = data_for("backdoor").assign(t=lambda frame: frame.m)
    if METHODS[name].takes_doses:
        effect = cg.estimate(estimand_of("backdoor"), data, METHODS[name])
        assert effect.value == pytest.approx(1, abs=4 * effect.se)
    else:
        with pytest.raises(cg.MethodError, match="is a dose"):
            cg.estimate(estimand_of("backdoor"), data, METHODS[name])


def test_a_pickle_holds_no_column_that_the_study_does_not_name():
    data = data_for("backdoor").assign(diagnosis="a private matter")
    effect = cg.estimate(estimand_of("backdoor"), data, by="z")
    stored = pickle.dumps(effect)
    assert b"a private matter" not in stored
    assert pickle.loads(stored).groups[1].value == effect.groups[1].value


def test_results_cross_processes_and_caches(tmp_path):
    question = estimand_of("backdoor"), data_for("backdoor"), cg.Weighting(cg.Logit())
    expected = cg.estimate(*question)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.apply(cg.estimate, question).to_dict() == expected.to_dict()
    cached = joblib.Memory(tmp_path, verbose=0).cache(cg.estimate)
    cached(*question)
    assert cached.check_call_in_cache(*question)
    pd.testing.assert_series_equal(cached(*question).weights, expected.weights)


@pytest.mark.parametrize("function", [cg.dose_response, cg.propensity])
def test_other_results_pickle(function):
    result = function(estimand_of("backdoor"), data_for("backdoor"))
    assert repr(pickle.loads(pickle.dumps(result))) == repr(result)
