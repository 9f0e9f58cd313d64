"""Who benefits, from a study file to results.json and the report."""

from pathlib import Path

import pytest

import causalgraph as cg
from tests.simulations.targeting import ESTIMAND, study

pytestmark = pytest.mark.filterwarnings("ignore::causalgraph.CausalGraphWarning")

HEAD = """
data = "mail.csv"
graph = "{a b c region} -> {t y}; t -> y"
treatment = "t"
outcome = "y"
checks = false
"""


def test_the_table_gives_what_the_functions_give(run):
    rows = study("corner", 1500).round(4).replace("west", "<b>west")
    rows.to_csv("mail.csv", index=False)
    (found,) = run('[heterogeneity]\non = ["a", "region"]\ncost = 1', head=HEAD)["effects"]
    effect = cg.estimate(ESTIMAND, rows)
    policy = (who := cg.heterogeneity(effect, ["a", "region"])).policy(cost=1)
    assert found["heterogeneity"]["qini"]["value"] == pytest.approx(who.qini.value)
    assert found["policy"]["rules"] == list(policy.rules)
    pages = (
        Path("out/report.html").read_text(),
        cg.report(effect, heterogeneity=who, policy=policy).html,
    )
    for page in pages:
        assert "Qini curve" in page and "give t = 1" in page
        assert "&lt;b&gt;west" in page and "<b>west" not in page
    assert Path("out/report-benefit-qini.svg").exists()


def test_a_policy_needs_a_cost_or_a_depth(run):
    (found,) = run("checks = false\nheterogeneity = true")["effects"]
    assert found["heterogeneity"]["on"] == ["x0", "x1"] and found["policy"] is None


def test_a_misspelt_key_is_refused(write, cli):
    result = cli("run", write("[heterogeneity]\ncosts = 1"))
    assert result.exit_code and "Did you mean 'cost'" in result.stderr
