import json
import pickle
import subprocess
import sys
from itertools import islice

import pytest

import causalgraph as cg
from causalgraph.identification import adjustment_problem


def identify(text, **options):
    return cg.identify(cg.Graph(text), "t", "y", **options)


def test_marks_name_the_treatment_and_the_outcome():
    assert cg.identify(cg.Graph("a [exposure] b [outcome] a -> b")).columns == ("a", "b")
    with pytest.raises(cg.GraphError, match="Name the treatment"):
        cg.identify(cg.Graph("a -> b"))


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("t -> y; t <-> y", {}, "t <-> y stays open. Measuring the common cause of t and y"),
        ("u [latent]; t <- u -> y; t -> y", {}, "t <- u -> y stays open. Measuring u"),
        ("y -> t", {"strategy": "backdoor"}, "outcome causes the treatment"),
        ("t -> m -> y", {"adjust": ["m"]}, "m is a mediator, on the path t -> m -> y"),
        ("t -> y -> d", {"adjust": ["d"]}, "d is an effect of the outcome"),
        ("t <-> c <-> y <- t", {"adjust": ["c"]}, "c, which is a collider, .* t <-> c <-> y"),
        (
            "t <-> c <-> y <- t; c -> d",
            {"adjust": ["d"]},
            "d, which is an effect of the collider c",
        ),
        ("z -> t -> y; t <- x -> y", {"adjust": []}, "t <- x -> y is left open. Adjusting for x"),
        ("t -> m -> y <-> t", {"adjust": ["m"]}, "mediator"),
        ("t -> y; t [latent]", {}, "unmeasured"),
        ("t -> y; {t y} -> s; s [selected]", {}, "selected on s"),
        ("t -> y", {"strategy": "instrument"}, "No instrument"),
        ("t -> m -> y <-> m", {"strategy": "frontdoor"}, "No front door"),
    ],
)
def test_a_refusal_shows_the_path(text, options, message):
    with pytest.raises(cg.NotIdentifiable, match=message):
        identify(text, **options)


@pytest.mark.parametrize("options", [{"adjust": "x"}, {"adjust": None}, {"strategy": "iv"}])
def test_senseless_options(options):
    with pytest.raises(cg.MethodError):
        identify("x -> t -> y", **options)


@pytest.mark.parametrize(
    ("text", "nodes", "held"),
    [
        ("t -> m -> n -> y", "m", ""),
        ("t -> {m n} -> y; x -> {t m y}; w -> y", "mn", "x"),
        ("t -> y; {a b} -> {z t y}; z -> t; c -> {t y}", "z", "ab"),
        ("t -> y; {v z} -> t; v <- a -> y; z <- b -> y", "vz", "ab"),
        ("t -> y; y <-> a -> z -> t; y <-> b -> v -> t", "vz", "ab"),
        ("t -> y; z <-> t", "z", ""),
    ],
)
def test_other_strategies_when_the_backdoor_is_shut(text, nodes, held):
    estimand = identify(f"{text}; t <-> y")
    assert estimand.mediators + estimand.instruments == tuple(nodes)
    assert estimand.adjustment == tuple(held)
    assert "t <-> y stays open" in estimand.explain()
    assert json.loads(json.dumps(estimand.to_dict()))["strategy"] == estimand.strategy


def test_the_explanation_covers_paths_omissions_and_assumptions():
    text = identify("z -> t -> m -> y; t <- x -> y; t <-> c <-> y").explain()
    for phrase in (
        "sum over x of E[y | t, x] P(x)",
        "t <- x -> y: blocked by adjusting for x",
        "t <-> c <-> y: blocked at the collider c",
        "m is a mediator",
        "c, which is a collider",
        "z acts as an instrument",
        "No hidden confounding",
        "Overlap",
        "No interference",
    ):
        assert phrase in text


def test_selection_opens_and_blocks_paths():
    graph = cg.Graph("t -> y; t <- a -> s <- b -> y; c -> y", latent="b", selected="s")
    assert list(cg.adjustment_sets(graph, "t", "y")) == [("a",)]
    assert cg.identify(graph, "t", "y").adjustment == ("a", "c")
    confounder = "t <- age -> y; t -> y; age [selected]"
    assert identify(confounder).adjustment == ("age",)
    assert "blocked by selection on age" in identify(confounder, adjust="minimal").explain()


def test_estimands_pickle():
    panel, cutoff = cg.Panel("u", "p", "t", "y", ["x"]), cg.Discontinuity("x", "2020-01-01", "y")
    for estimand in (identify("z -> t -> y <-> t"), panel, cutoff):
        assert pickle.loads(pickle.dumps(estimand)) == estimand


def test_hundreds_of_confounders():
    edges = [("t", "y")] + [(f"x{i}", end) for i in range(300) for end in "ty"]
    assert "12 shortest" in cg.identify(cg.Graph(edges), "t", "y").explain()
    with pytest.raises(cg.NotIdentifiable, match="Measuring x7 would"):
        cg.identify(cg.Graph(edges, latent="x7"), "t", "y")


def test_minimal_sets_come_lazily_from_a_vast_number():
    graph = cg.Graph("t -> y;" + "".join(f"t <- a{i} -> b{i} -> y;" for i in range(60)))
    assert len(set(islice(cg.adjustment_sets(graph, "t", "y"), 50))) == 50


def test_extra_columns():
    estimand = identify("z -> t -> y; t <-> y; z <-> c <-> y; x -> y")
    assert adjustment_problem(estimand, ["x", "not in the graph"]) is None
    assert "z <-> c <-> y" in adjustment_problem(estimand, ["c"])
    assert "instrument" in adjustment_problem(estimand, ["z"])


def test_a_front_door_fails_in_a_graph_that_needs_more_mediators():
    estimand = identify("t -> m -> n -> y; t <-> y")
    assert estimand.mediators == ("m",) and estimand.problem() is None
    for more, message in [("m <-> n", "m <-> n -> y"), ("t -> n", "avoids m")]:
        graph = cg.Graph(f"t -> m -> n -> y; t <-> y; {more}")
        assert message in estimand.in_graph(graph).problem()


def test_designs():
    assert "compliers" in cg.Discontinuity("score", 50, "y", "t").explain()
    panel = cg.Panel("state", "year", "law", "y", ["income"])
    assert {panel} == {cg.Panel("state", "year", "law", "y", "income")}
    assert panel.to_dict()["covariates"] == ["income"]
    for bad in [("x", "0", "y"), ("x", float("nan"), "y"), ("x", 0, "x"), (None, 0, "y")]:
        with pytest.raises(cg.MethodError):
            cg.Discontinuity(*bad)


def test_identifying_loads_no_slow_library():
    code = (
        "import sys, causalgraph as cg; cg.identify(cg.Graph('t -> y'), 't', 'y');"
        "assert not {'pandas', 'numpy', 'networkx', 'matplotlib'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
