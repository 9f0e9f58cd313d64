import json
import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest

import causalgraph as cg
from causalgraph.study.file import read_study

GRAPH = "{x0 x1} -> {t y}; t -> y"
QUESTION = ["-t", "t", "-y", "y"]


def python(*arguments, **keywords):
    return subprocess.run([sys.executable, *arguments], capture_output=True, **keywords)


@pytest.mark.parametrize("flag", ["--help", "--version"])
def test_help_and_version_load_no_slow_library(flag):
    done = python("-X", "importtime", "-m", "causalgraph", flag, text=True, check=True)
    assert "causalgraph" in done.stdout
    assert "numpy" not in done.stderr and "pydantic" not in done.stderr


def test_identify(cli):
    graph = "x -> {t y}; p -> y; t -> y"
    explained = cg.identify(cg.Graph(graph), "t", "y").explain()
    assert cli("identify", graph, *QUESTION).stdout.strip() == explained
    for adjust in ("minimal", "x"):
        result = cli("identify", graph, *QUESTION, "--adjust", adjust, "--json")
        assert json.loads(result.stdout)["adjustment"] == ["x"]


def test_estimate_agrees_with_the_library(cli, data):
    options = ["--method", "weighting", "--target", "att", "--treated", "0", "--cluster", "school"]
    found = json.loads(cli("estimate", GRAPH, "data.csv", *QUESTION, *options, "--json").stdout)
    estimand = cg.identify(cg.Graph(GRAPH), "t", "y")
    effect = cg.estimate(estimand, data, "weighting", target="att", treated=0, cluster="school")
    assert [found["value"], *found["ci"]] == pytest.approx([effect.value, *effect.ci])


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["identify", "t -> y; t <-> y", *QUESTION], 1, "not identified"),
        (["identify", "absent.dot", *QUESTION], 1, "absent.dot"),
        (["estimate", GRAPH, "date.csv", *QUESTION], 1, "Did you mean 'data.csv'?"),
        (["run", "absent.toml"], 1, "No such file"),
        (["run", "data.csv"], 1, "not valid TOML"),
        (["run"], 2, "Missing argument"),
        (["estimate", GRAPH, "data.csv", "--level", "high"], 2, "--level"),
    ],
)
def test_errors_go_to_standard_error_with_their_status(cli, data, arguments, status, message):
    result = cli(*arguments)
    assert (result.exit_code, result.stdout) == (status, "")
    assert message in result.stderr


def test_a_failed_check_gives_status_3_only_under_strict(cli, write, data):
    data.assign(side=data.t + np.sin(data.index)).to_csv("data.csv")
    study = write('checks = [{check = "negative_control", column = "side"}]\nsensitivity = false')
    result = cli("run", study, "--strict")
    assert result.exit_code == 3
    assert "Failed: negative_control" in result.stdout
    assert "Failed check: negative control" in Path("out/report.html").read_text("utf-8")
    assert cli("run", study).exit_code == 0


def test_a_warning_is_one_line_on_standard_error(cli, data):
    thin = data.index < 20
    data.assign(x0=data.x0 + 30 * thin, x1=thin * 1, t=data.t * ~thin).to_csv("data.csv")
    result = cli("estimate", "x1 -> {t y}; t -> y", "data.csv", *QUESTION, "--json")
    assert result.stderr.startswith("Warning: Overlap is thin")
    assert result.stderr.count("\n") == 1
    assert json.loads(result.stdout)["n"] == 400


def test_a_terminal_that_lacks_the_letters():
    arguments = ["-m", "causalgraph", "identify", '"禁煙" -> y', "-t", "禁煙", "-y", "y"]
    done = python(*arguments, env=os.environ | {"PYTHONIOENCODING": "cp1252"}, check=True)
    assert rb"\u7981\u7159" in done.stdout


@pytest.mark.skipif(os.name == "nt", reason="Windows has no broken-pipe signal")
def test_a_closed_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "causalgraph", "identify", GRAPH, *QUESTION]
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert done.stderr == b""


def test_init_writes_a_study_whose_every_suggestion_is_valid(cli, data):
    data.assign(x1=data.index % 3, y=data.y.where(data.index > 4)).to_csv("data.csv")
    Path("graph.dot").write_text(GRAPH + "; t [exposure]; y [outcome]; u -> y")
    result = cli("init", "graph.dot", "data.csv", "--latent", "u", "--out", "a/study.toml")
    assert "missing in y (5)" in result.stdout
    path = Path("a/study.toml")
    text = path.read_text("utf-8")
    assert tomllib.loads(text)["data"] == "../data.csv"
    assert read_study(path).estimand.adjustment == ("x0", "x1")

    lines = text.splitlines()
    settings = [line[2:] if " = " in line or line == "# [[estimate]]" else line for line in lines]
    path.write_text(
        "\n".join(b if a[:1] == "#" else a for a, b in zip(lines, settings, strict=True))
    )
    plans = read_study(path).plans
    assert (len(plans), plans[0].keywords["categorical"]) == (2, ["x1"])


def test_init_never_overwrites(cli, data):
    Path("study.toml").write_text("mine")
    result = cli("init", GRAPH, "data.csv", *QUESTION)
    assert (result.exit_code, Path("study.toml").read_text()) == (1, "mine")
    assert "--out" in result.stderr


@pytest.mark.parametrize(
    ("on", "off", "is_asked"),
    [("Yes", "no", False), ("treated", "untreated", False), ("red", "blue", True)],
)
def test_init_suggests_the_treated_level_and_asks_only_if_it_must(cli, data, on, off, is_asked):
    data.assign(t=np.where(data.t, on, off)).to_csv("data.csv")
    assert ("choose `treated`" in cli("init", GRAPH, "data.csv", *QUESTION).stdout) == is_asked
    assert f'# treated = "{on}"' in Path("study.toml").read_text("utf-8")
    assert cli("run", "study.toml").exit_code == is_asked


def test_init_keeps_the_options_of_the_data_file(cli, data):
    data.assign(city="Москва").to_csv("data.csv", sep=";", decimal=",", encoding="cp1251")
    cli("init", GRAPH, "data.csv", *QUESTION, "--encoding", "cp1251", "--decimal", ",")
    assert read_study(Path("study.toml")).files["data"] == cg.File(Path("data.csv"), "cp1251", ",")


@pytest.mark.parametrize(
    ("keys", "compared"),
    [
        ("", ["low against high", "mid against high"]),
        ('control = "Low"', ["high against low", "mid against low"]),
        ('control = "low"\ntreated = "mid"', ["mid against low"]),
    ],
)
def test_a_curve_over_named_levels_needs_no_pair_of_them(run, data, keys, compared):
    data.assign(t=np.array(["low", "mid", "high"])[data.index % 3]).to_csv("data.csv")
    found = run(f"dose_response = true\nchecks = false\nsensitivity = false\n{keys}")
    assert [each["comparison"] for each in found["effects"]] == [f"t = {c}" for c in compared]
    means = {row["at"]: row["value"] for row in found["dose_response"]["table"]}
    treated, _, control = compared[0].split()
    assert found["effects"][0]["value"] == pytest.approx(means[treated] - means[control], abs=0.01)


def test_an_option_of_another_method_names_that_method(cli, write):
    assert 'set method = "matching"' in cli("run", write("[[estimate]]\ncaliper = 0.2")).stderr


def test_a_misspelt_propensity_is_offered_the_nearest_model(cli, write):
    result = cli("run", write('[[estimate]]\npropensity = "logistic"'))
    assert "Nor is it a model. Did you mean 'logit'?" in result.stderr


@pytest.fixture
def coded(data):
    """The study's rows with a code in each of three columns, and the effect without those rows."""
    event = data.y > data.y.median()
    data.assign(
        x0=data.x0.mask(data.index < 9, -999),
        t=data.t.mask(data.index // 9 == 1, 9),
        y=np.where(event, "Dead", "Alive"),
        x1=data.x1.mask(data.index // 9 == 2, 9999),
    ).to_csv("data.csv")
    return cg.estimate(cg.identify(cg.Graph(GRAPH), "t", "y"), data.assign(y=event)[27:]).value


def test_init_finds_every_question_and_its_lines_answer_them(cli, coded):
    told = cli("init", GRAPH, "data.csv", *QUESTION).stdout
    assert all(each in told for each in ("'x0' holds -999", "'x1' holds 9999", "'t' holds 9"))
    assert "choose `event`" in told
    path = Path("study.toml")
    text = re.sub(r"# (missing_codes|missing|event) =", r"\1 =", path.read_text("utf-8"))
    path.write_text("checks = false\n" + text, "utf-8")
    assert cli("run", "study.toml").exit_code == 0
    found = json.loads(Path("out/results.json").read_text())["effects"][0]
    assert found["value"] == pytest.approx(coded)
    assert "9 cells were read as missing" in Path("out/report.html").read_text("utf-8")


def test_options_answer_the_questions(cli, coded):
    command = ["estimate", GRAPH, "data.csv", *QUESTION, "--event", "dead", "--missing", "drop"]
    assert "--missing-code t=9" in cli(*command).stderr
    answers = [f"--missing-code={each}" for each in ("t=9", "x0=-999", "x1=9999")]
    assert json.loads(cli(*command, *answers, "--json").stdout)["value"] == pytest.approx(coded)
    assert cli(*command, *answers[:2], "--amounts", "x1").exit_code == 0
    assert cli(*command, "--missing-code", "9").exit_code == 2


def test_the_command_line_keeps_blas_to_one_thread_and_not_its_own_work():
    code = (
        "from causalgraph import cli, parallel; free = parallel.threads(); cli.main.callback();"
        "import numpy, threadpoolctl;"
        "print(parallel.threads() == free, threadpoolctl.threadpool_info()[0]['num_threads'])"
    )
    env = {name: value for name, value in os.environ.items() if not name.endswith("_THREADS")}
    assert subprocess.check_output([sys.executable, "-c", code], env=env).split() == [b"True", b"1"]
