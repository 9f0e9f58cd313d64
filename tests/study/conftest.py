import json
from pathlib import Path

import pytest
from click.testing import CliRunner

from causalgraph.cli import main
from tests.simulations.studies import standard

HEAD = """
data = "data.csv"
graph = "{x0 x1} -> {t y}; t -> y"
treatment = "t"
outcome = "y"
"""


@pytest.fixture
def data(tmp_path, monkeypatch):
    """A small study's rows, saved as data.csv in a fresh working directory."""
    monkeypatch.chdir(tmp_path)
    frame = standard(400, covariates=2)[1].round(4)
    frame = frame.assign(known=0.3, school=frame.index % 40, half=frame.index % 2)
    frame.to_csv("data.csv", index=False)
    return frame


@pytest.fixture
def cli():
    def invoke(*arguments):
        return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)

    return invoke


@pytest.fixture
def write(data):
    """Write study.toml from some lines below the usual head."""

    def write(text, head=HEAD):
        Path("study.toml").write_text(head + text, encoding="utf-8")
        return Path("study.toml")

    return write


@pytest.fixture
def run(write, cli):
    """Run a study through the command line, and give its results.json."""

    def run(text, **keywords):
        result = cli("run", write(text, **keywords))
        assert result.exit_code == 0, result.stderr
        return json.loads(Path("out/results.json").read_text())

    return run
