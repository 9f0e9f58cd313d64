import hashlib
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import causalgraph as cg
from causalgraph.io import formats

HERE = Path(__file__).parent
ESTIMAND = cg.identify(cg.Graph("{x0 x1} -> {t y}; t -> y"), "t", "y")
QUICK = "checks = false\nsensitivity = false\n"


@pytest.fixture
def no_plots(monkeypatch):
    monkeypatch.setattr("causalgraph.reporting.sections.as_svg", lambda *_: "")


def assert_holds(found, stored, place=""):
    """Every stored key is still there, with the same number or a value of the same kind."""
    if isinstance(stored, dict):
        for key, value in stored.items():
            assert_holds(found[key], value, f"{place}.{key}")
    elif isinstance(stored, float) and place.rpartition(".")[2] == "value":
        assert found == pytest.approx(stored), place
    elif isinstance(stored, list) and stored and isinstance(stored[0], dict):
        for pair in zip(found, stored, strict=True):
            assert_holds(*pair, place)
    else:
        assert type(found) is type(stored), place


def test_results_keep_their_format_and_their_bytes(cli, tmp_path):
    assert cli("run", HERE / "sample.toml", "--out", tmp_path / "a").exit_code == 0
    command = [sys.executable, "-m", "causalgraph", "run", "sample.toml", "--out", tmp_path / "b"]
    subprocess.run(command, cwd=HERE, env=os.environ | {"PYTHONHASHSEED": "7"}, check=True)
    for name in ("results.json", "report.html"):
        assert (tmp_path / "a" / name).read_bytes() == (tmp_path / "b" / name).read_bytes()

    text = (tmp_path / "a/results.json").read_text("ascii")
    found = json.loads(text, parse_constant=pytest.fail)
    stored = json.loads((HERE / "sample.json").read_text())
    assert found["format_version"] == stored["format_version"]
    assert_holds(found, stored)
    raw = (HERE.parent / "data/vignette.csv").read_bytes()
    assert found["data"]["sha256"] == hashlib.sha256(raw).hexdigest()
    assert str(HERE.parent) not in text


def test_estimates_agree_with_the_library_and_share_one_reading(run, data, monkeypatch, no_plots):
    readings, read_columns = [], formats.read_columns
    monkeypatch.setattr(
        formats, "read_columns", lambda *a, **k: readings.append(a) or read_columns(*a, **k)
    )
    text = """
    cluster = "school"
    seed = 3
    [[estimate]]
    propensity = "known"
    outcome = { model = "DecisionTreeRegressor", max_depth = 2 }
    [[estimate]]
    method = "matching"
    caliper = { x0 = 0.3 }
    k = 2
    [[estimate]]
    method = "conditioning"
    bins = { x0 = [0], x1 = 2 }
    """
    from sklearn.tree import DecisionTreeRegressor

    methods = [
        cg.DoublyRobust("known", DecisionTreeRegressor(max_depth=2)),
        cg.Matching(k=2, caliper={"x0": 0.3}),
        cg.Conditioning({"x0": [0], "x1": 2}),
    ]
    for found, method in zip(run(QUICK + text)["effects"], methods, strict=True):
        effect = cg.estimate(ESTIMAND, data, method, cluster="school", seed=3)
        assert found["ci"] == pytest.approx(effect.ci)
        assert (found["verdicts"], found["sensitivity"]) == ({}, None)
    assert len(readings) == 1


def test_listed_checks_join_or_replace_the_default_ones(run, no_plots):
    (effect,) = run('checks = ["default", { check = "subset", draws = 12 }]')["effects"]
    assert [check["name"] for check in effect["checks"]] == list(effect["verdicts"])
    assert [check["draws"] for check in effect["checks"] if check["name"] == "subset"] == [12]
    assert {"overlap", "balance"} < set(effect["verdicts"])
    assert 0 < effect["sensitivity"]["robustness_value"] < 1


@pytest.mark.parametrize("failure", [OSError(28, "No space left on device"), KeyboardInterrupt()])
def test_a_failed_write_leaves_the_earlier_outputs(run, write, cli, monkeypatch, no_plots, failure):
    run(QUICK)
    before = {path: path.read_bytes() for path in Path("out").iterdir()}
    outcomes = iter([None, failure])

    def fail_on_the_second_file(_):
        if outcome := next(outcomes):
            raise outcome

    monkeypatch.setattr(os, "fsync", fail_on_the_second_file)
    assert cli("run", write(QUICK + "level = 0.5")).exit_code == 1
    assert {path: path.read_bytes() for path in Path("out").iterdir()} == before


def test_data_with_options(run, data, no_plots):
    data.to_csv("data.csv", sep=";", decimal=",", encoding="cp1250")
    head = 'data = { path = "data.csv", decimal = ",", encoding = "cp1250" }\n'
    found = run(
        QUICK, head=head + 'graph = "{x0 x1} -> {t y}; t [exposure]; y [outcome]; t -> y"\n'
    )
    assert found["data"]["decimal"] == ","
    assert found["effects"][0]["value"] == pytest.approx(cg.estimate(ESTIMAND, data).value)


def test_a_network(run, data):
    data.assign(id=data.index).to_csv("data.csv")
    ties = pd.DataFrame({"from": data.index, "to": np.roll(data.index, 1)})
    ties.to_csv("ties.csv", index=False)
    found = run(QUICK + '[network]\nties = "ties.csv"\nunit = "id"')
    effect = cg.estimate(cg.Network(ESTIMAND, ties, "id"), data.assign(id=data.index))
    assert found["effects"][0]["spillover"]["value"] == pytest.approx(effect.spillover.value)
    assert found["ties"]["name"] == "ties.csv"
    assert "having a treated neighbour" in answer()


def test_a_dose_response_curve(run, data):
    head = 'data = "data.csv"\ngraph = "x0 -> {x1 y}; x1 -> y"\ntreatment = "x1"\noutcome = "y"\n'
    found = run(QUICK + "level = 0.9\ndose_response = { at = [-0.5, 0.5] }", head=head)
    estimand = cg.identify(cg.Graph("x0 -> {x1 y}; x1 -> y"), "x1", "y")
    table = cg.dose_response(estimand, data, [-0.5, 0.5], level=0.9).table
    assert [row["low"] for row in found["dose_response"]["table"]] == pytest.approx(list(table.low))
    assert "one more unit of x1" in answer()


@pytest.mark.parametrize(
    ("question", "truth"),
    [
        ('graph = "z -> took -> gain; took <-> gain; took [exposure]; gain [outcome]"', 2),
        ('graph = "z -> took -> gain; z <-> gain; z [exposure]; gain [outcome]"', 1),
        ('[design]\nrunning = "x0"\ncutoff = 0\noutcome = "step"', 2),
        ('[design]\nunit = "school"\ntime = "year"\ntreatment = "law"\noutcome = "sales"', 2),
    ],
    ids=["instrument", "frontdoor", "discontinuity", "panel"],
)
def test_other_designs_are_estimated_checked_and_reported(run, data, question, truth):
    rng = np.random.default_rng(0)
    noise, year = rng.normal(0, 0.1, len(data)), data.index // 40
    took = (rng.random(len(data)) < 0.25 + 0.5 * data.half) * 1
    law = (data.school < 10) & (year >= 6)
    data = data.assign(z=data.half, took=took, gain=2 * took + noise, year=year, law=law)
    data.assign(step=2 * (data.x0 >= 0) + noise, sales=year + 2 * law + noise).to_csv("data.csv")
    (effect,) = run(question, head='data = "data.csv"\n')["effects"]
    assert effect["value"] == pytest.approx(truth, abs=0.25)
    assert effect["verdicts"] and effect["sensitivity"] is None
    assert "95% CI" in answer()


def answer():
    return Path("out/report.html").read_text("utf-8").partition("</section>")[0]
