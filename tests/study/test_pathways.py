"""Mediation, plans and general formulas, from a study file to results.json and the report."""

from pathlib import Path

import networkx as nx
import numpy as np
import pytest

import causalgraph as cg
from tests.simulations.pathways import PERIOD, RULE, longitudinal_study

pytestmark = pytest.mark.filterwarnings("ignore::causalgraph.CausalGraphWarning")

CHAIN = "x0 -> {t y}; t -> half -> y"


def head(graph, treatment='"t"'):
    return f"data = 'data.csv'\ngraph = '''{graph}'''\ntreatment = {treatment}\noutcome = 'y'\n"


def test_through(run, data):
    (found,) = run('through = "half"', head=head(CHAIN))["effects"]
    effect = cg.estimate(cg.identify(cg.Graph(CHAIN), "t", "y", through="half"), data)
    assert found["indirect"]["value"] == pytest.approx(effect.indirect.value)
    assert found["sensitivity"]["basis"] == "mediator"
    assert "natural direct effect" in Path("out/report.html").read_text()


def test_a_list_of_treatments_with_a_rule(run, data):
    text = 'treated = [1, { when = "x0", above = 0 }]\ncontrol = 0'
    (found,) = run(text, head=head(CHAIN, '["t", "half"]'))["effects"]
    estimand = cg.identify(cg.Graph(CHAIN), ["t", "half"], "y")
    effect = cg.estimate(estimand, data, treated=(1, {"when": "x0", "above": 0}))
    assert found["value"] == pytest.approx(effect.value)
    assert found["estimand"]["histories"] == {"t": ["x0"], "half": ["x0"]}


def test_a_longitudinal_design(run):
    rows, design = longitudinal_study(np.random.default_rng(0), 500, periods=3)
    rows.to_csv("long.csv", index=False)
    text = f"data = 'long.csv'\ngraph = '{PERIOD}'\ntreated = {{ when = 'l', below = 0 }}\n"
    text += "[design]\nunit = 'id'\nperiod = 'visit'\ntreatment = 'a'\noutcome = 'y'"
    (found,) = run(text, head="")["effects"]
    assert found["value"] == pytest.approx(cg.estimate(design, rows, treated=RULE).value)


def test_a_general_formula_on_selected_rows_from_inline_gml(run):
    gml = "\n".join(nx.generate_gml(nx.DiGraph([("t", "y"), ("t", "s")])))
    (found,) = run('strategy = "general"\nselected = ["s"]', head=head(gml))["effects"]
    assert found["estimand"]["formula"] == "E[y | do(t)] = E[y | t]"
    assert "everyone" in found["population"]
