"""Several outcomes, and the tables and figures that a run leaves beside its report."""

from pathlib import Path
from xml.etree import ElementTree

import pandas as pd
import pytest

import causalgraph as cg
from causalgraph.estimators.effect import adjusted_p_values
from causalgraph.io import formats

QUICK = "checks = false\nsensitivity = false\n"
SEVERAL = """
data = "data.csv"
graph = "{x0 x1} -> {t y}; x0 -> side; t -> {y side noise}"
treatment = "t"
outcome = ["y", "side", "noise"]
labels = { side = "=Side effect" }
"""


@pytest.fixture
def outcomes(data):
    noise = data.x1.sample(frac=1, random_state=0).to_numpy()
    frame = data.assign(side=data.x0 + 0.2 * data.t + noise[::-1], noise=noise)
    frame.to_csv("data.csv", index=False)
    return frame


def test_several_outcomes_are_each_identified_from_one_reading(outcomes, run, monkeypatch):
    readings, read = [], formats.read_columns
    monkeypatch.setattr(formats, "read_columns", lambda *a: readings.append(a) or read(*a))
    results = run(QUICK + '[[estimate]]\n[[estimate]]\nmethod = "regression"', head=SEVERAL)
    assert len(readings) == 1 and results["format_version"] == 1
    effects = results["effects"]
    assert [each["estimand"]["adjustment"] for each in effects[::2]] == [["x0", "x1"], ["x0"], []]
    for family in (effects[::2], effects[1::2]):
        least, middle, most = sorted(family, key=lambda each: each["p_value"])
        assert least["p_adjusted"] == pytest.approx(3 * least["p_value"])
        assert middle["p_adjusted"] == pytest.approx(min(2 * middle["p_value"], 1))
        assert most["p_adjusted"] == pytest.approx(max(most["p_value"], middle["p_adjusted"]))
    table = pd.read_csv("out/report-estimates.csv", index_col="estimate")
    assert table.loc["'=Side effect: Regression", "value"] == pytest.approx(effects[3]["value"])
    assert "Holm" in Path("out/report.html").read_text("utf-8")


@pytest.mark.parametrize("listed", ["[]", '["y", "y"]', '["y", "absent"]'])
def test_a_wrong_list_of_outcomes_is_refused(outcomes, write, cli, listed):
    result = cli("run", write(QUICK, SEVERAL.replace('["y", "side", "noise"]', listed)))
    assert result.exit_code == 1 and "outcome" in result.stderr


def test_compare_labels_effects_by_what_differs(outcomes):
    graph = cg.Graph("{x0 x1} -> {t y side}; t -> {y side}")

    def effect(outcome="y", method="regression", **keywords):
        return cg.estimate(cg.identify(graph, "t", outcome), outcomes, method, **keywords)

    plain, side = effect(), effect("side")
    for other, labels in [
        (side, ["y", "side"]),
        (plain, ["regression", "regression (2)"]),
        (effect(method="partially_linear"), ["regression", "partially_linear"]),
        (effect(method="weighting", target="att"), ["regression, ate", "weighting, att"]),
        (effect(cluster="school"), ["regression", "cluster=school"]),
    ]:
        table = cg.compare([plain, other])
        assert table.index.tolist() == labels and ("p_adjusted" in table) == (other is side)
    assert adjusted_p_values([plain, side])[0] == pytest.approx(2 * plain.p_value)


def test_a_run_takes_away_its_own_stale_files_and_no_others(run):
    listed = run(QUICK + 'by = "half"')["files"]
    assert {path.name for path in Path("out").iterdir()} == {*listed, "report.html", "results.json"}
    for name in listed:
        assert name.endswith(".csv") or ElementTree.parse(f"out/{name}").getroot().tag[-3:] == "svg"
    Path("out/report-mine.csv").write_text("mine")
    Path("out/report-subgroups.csv").write_text("edited")
    assert "report-subgroups.svg" in listed.keys() - run(QUICK)["files"].keys()
    assert not Path("out/report-subgroups.svg").exists()
    assert Path("out/report-mine.csv").exists() and Path("out/report-subgroups.csv").exists()


def test_the_example_of_mortality_keeps_every_row(cli, tmp_path):
    example = Path(__file__).parents[2] / "examples/nhefs"
    text = (example / "mortality.toml").read_text("utf-8")
    (tmp_path / "followup.csv").write_bytes((example / "followup.csv").read_bytes())
    (tmp_path / "study.toml").write_text(f"{QUICK}imputations = 3\n{text}", "utf-8")
    assert cli("run", tmp_path / "study.toml", "--out", tmp_path).exit_code == 0
    table = pd.read_csv(tmp_path / "report-table-1.csv", index_col="covariate")
    assert table.loc["Cholesterol (mg/dL)", "missing"] == 16
    rows = pd.read_csv(tmp_path / "report-estimates.csv", index_col="estimate")["n"]
    assert rows[["Doubly robust", "Complete cases"]].tolist() == [1629, 1552]
    assert "Rubin" in (tmp_path / "report.html").read_text("utf-8")
