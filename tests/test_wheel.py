"""The built package, installed apart from the checkout, runs the example study."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# The extras are made unimportable, and the package must come from the wheel.
COMMAND = """
import sys
sys.modules.update(dask=None, polars=None, openpyxl=None)
from importlib.metadata import distribution
import causalgraph
assert causalgraph.__file__.startswith(sys.argv.pop(1)), causalgraph.__file__
distribution("causalgraph").entry_points["causalgraph"].load()()
"""


def test_the_wheel_runs_a_study_outside_the_checkout(tmp_path):
    def python(*arguments, **keywords):
        subprocess.run([sys.executable, *arguments], cwd=tmp_path, check=True, **keywords)

    python("-m", "build", "--wheel", "--no-isolation", "--outdir", "dist", ROOT)
    (wheel,), target = (tmp_path / "dist").glob("*.whl"), tmp_path / "site"
    offline = ["--no-deps", "--no-index", "--no-compile", "--disable-pip-version-check"]
    python("-m", "pip", "install", *offline, "--target", target, wheel)
    assert (target / "causalgraph/py.typed").exists()

    shutil.copytree(ROOT / "examples/nhefs", tmp_path / "nhefs")
    environment = os.environ | {"PYTHONPATH": str(target)}
    python("-c", COMMAND, target, "run", "nhefs/study.toml", "--strict", env=environment)
    effect = json.loads((tmp_path / "out/results.json").read_text())["effects"][0]
    assert effect["value"] == pytest.approx(3.4, abs=0.25)
    assert effect["verdicts"]["overlap"]["status"] == "passed"
    assert "Does quitting smoking" in (tmp_path / "out/report.html").read_text("utf-8")
