"""What a user's type checker and editor see."""

import pytest

api = pytest.importorskip("mypy.api")

SCRIPT = """
import causalgraph as cg

estimand = cg.identify(cg.Graph("t -> y"), "t", "y")
effect = cg.estimate(estimand, "d.csv", "weighting", target="att", scale="ratio", missing="drop")
reach: float = effect.se * effect.df
kinds: list[str] = [effect.interval, *(caveat.category for caveat in effect.caveats)]
if effect.weights is not None:
    effect.weights.sum()
effect.events.reset_index(), effect.donors.head(), effect.spillover.value, effect.balance(["x"])
cg.estimate(estimand, "d.csv", target="treated")  # type: ignore[arg-type]
effect.weigths  # type: ignore[attr-defined]
"""


def test_documented_attributes_pass_and_misspellings_do_not(tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    report, _, status = api.run([str(script)])
    assert status == 0, report
