import json

import numpy as np
import pytest
from click.testing import CliRunner

import causalgraph as cg
from causalgraph.cli import main
from tests.simulations.fixed_effects import crossed_study, estimand

DATA, ASKED = crossed_study(np.random.default_rng(0)), estimand("x")
DATA["pair"] = 100 * DATA.a + DATA.b
LINEAR = cg.PartiallyLinear(cg.Linear(), cg.Linear())


@pytest.mark.parametrize(
    "method",
    ["doubly_robust", "weighting", "regression", "entropy_balancing", "stratification", LINEAR],
)
def test_the_variance_is_the_two_ways_less_their_pairs(method):
    a, b, pair, both, swapped = (
        cg.estimate(ASKED, DATA, method, cluster=cluster)
        for cluster in ("a", "b", "pair", ["a", "b"], ("b", "a"))
    )
    assert both.se**2 == pytest.approx(a.se**2 + b.se**2 - pair.se**2, rel=1e-3)
    assert both.df == pytest.approx(min(a.df, b.df), rel=1e-3)
    assert swapped.ci == pytest.approx(both.ci, rel=1e-3)


def test_nested_or_repeated_clusters_are_one_way():
    one = cg.estimate(ASKED, DATA, LINEAR, cluster="a")
    for cluster in (["a", "pair"], ["a", "a"], ["a"]):
        assert cg.estimate(ASKED, DATA, LINEAR, cluster=cluster).se == pytest.approx(one.se)


def test_a_noisy_difference_never_gives_a_short_interval():
    for seed in range(25):
        data = crossed_study(np.random.default_rng(seed), 4, 4, 200, shared=0)
        a, b, both = (
            cg.estimate(ASKED, data, "partially_linear", cluster=c) for c in ("a", "b", ["a", "b"])
        )
        assert both.se >= max(a.se, b.se) * (1 - 1e-9)
        assert cg.estimate(ASKED, data, LINEAR, cluster=["a", "b"]).se > 0


def test_instruments():
    asked = cg.identify(cg.Graph("x -> t -> y; t <-> y"), "t", "y")
    a, b, pair, both = (cg.estimate(asked, DATA, cluster=c) for c in ("a", "b", "pair", ["a", "b"]))
    assert both.se**2 == pytest.approx(a.se**2 + b.se**2 - pair.se**2)
    assert both.ci[0] < both.value < both.ci[1]


@pytest.mark.parametrize("cluster", [["a", "b", "pair"], ["a", 3], 3])
def test_anything_but_one_or_two_names_is_refused(cluster):
    with pytest.raises(cg.MethodError, match="cluster must be the name"):
        cg.estimate(ASKED, DATA, cluster=cluster)


def test_a_design_with_its_own_variance_refuses_and_takes_one():
    design = cg.Discontinuity("x", 0, "y")
    with pytest.raises(cg.MethodError, match="such as cluster='a'"):
        cg.estimate(design, DATA, cluster=["a", "b"])
    assert cg.estimate(design, DATA, cluster="a").se > 0


def test_study_files_and_the_command_line(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    DATA.to_csv("data.csv", index=False)
    graph, expected = "x -> {t y}; t -> y", cg.estimate(ASKED, DATA, LINEAR, cluster=["a", "b"])
    line = ["estimate", graph, "data.csv", "-t", "t", "-y", "y", "--cluster", "a", "--cluster", "b"]
    found = json.loads(CliRunner().invoke(main, [*line, "--json"]).stdout)
    assert found["options"]["cluster"] == ["a", "b"]
    (tmp_path / "study.toml").write_text(
        f'graph = "{graph}"\ndata = "data.csv"\ntreatment = "t"\noutcome = "y"\n'
        'cluster = ["a", "b"]\n[[estimate]]\nmethod = "partially_linear"\n'
        'treatment = "linear"\noutcome = "linear"\n'
    )
    result = CliRunner().invoke(main, ["run", "study.toml"])
    assert result.exit_code == 0, result.output
    (results,) = tmp_path.rglob("results.json")
    assert f"{expected.se:.8f}"[:-1] in results.read_text()
    assert "clustering by a and clustering by b" in next(tmp_path.rglob("*.html")).read_text()
