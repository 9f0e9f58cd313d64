import copy
import pickle

import networkx as nx
import pydot
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import causalgraph as cg
from causalgraph.io import decode

DAGITTY = """dag {
bb="0,0,1,1"
"blood pressure" [outcome,pos="0.8,0.5"]
drug [exposure,pos="0.2,0.5"]
frailty [latent,pos="0.5,-0.1"]
âge [adjusted,pos="0.5,0.9"]
drug -> "blood pressure" [pos="0.4,0.4"]
drug <- âge -> "blood pressure"
frailty -> { drug âge }
drug <-> âge
}
"""


def edges(text):
    return {a + b for a, b in cg.Graph(text).edges}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a -> b -> c; {a d} -> e", "ab bc ae de"),
        ("a->b\nc<-b b->d", "ab bc bd"),
        ("{a, b} -> {c; d}", "ac ad bc bd"),
        ("a, b -> c, d", "ac ad bc bd"),
        ("a -> {b -> c}", "ab ac bc"),
        ("a\n{b c} -> d", "bd cd"),
        ("a -> /* why */ b // c -> d\n# e -> f", "ab"),
        ('/* top */ strict DiGraph G // name\n{ a:p:n -> b:s [label="x]; y -> z"] };', "ab"),
        ('digraph "a b" { rankdir=LR; graph [dpi=72]; node [shape=box] a -> b; }', "ab"),
        (
            "digraph { subgraph cluster_1 { label=<<b>x</b>>; a -> b } b -> subgraph s {c d} }",
            "ab bc bd",
        ),
        ("digraph { a -> b\n {rank=same; a; c} c -> b [weight=-1.5][color=red] }", "ab cb"),
        ("digraph { a -> b [dir=back] }", "ba"),
        ("digraph { { edge [dir=both] a -> b } b -> c }", "bc"),
        ("digraph { a -> b; c -> d [dir=back] e -> f rankdir=LR }", "ab dc ef"),
        ("graph -> node -> dag", "graphnode nodedag"),
        ("आयु -> 体重", "आयु体重"),
    ],
)
def test_text_is_read_with_no_edge_lost(text, expected):
    assert edges(text) == set(expected.split())


def test_dagitty_marks_and_positions():
    graph = cg.Graph(DAGITTY)
    assert graph.latent == ("frailty",)
    assert graph.bidirected == (("drug", "âge"),)
    assert graph.marks["outcome"] == ("blood pressure",)
    assert graph.positions["frailty"] == (0.5, -0.1)
    assert len(graph.edges) == 5


@pytest.mark.parametrize(
    "text",
    [
        "u [latent]; u -> a",
        "dag { u [unobserved] u -> a }",
        'digraph { u [observed="no"]; a [observed=yes]; u -> a }',
        "digraph { u [latent=true]; a [latent=false]; u -> a }",
        "digraph { { node [latent=true] u } u -> a }",
    ],
)
def test_ways_to_hide_a_node(text):
    assert cg.Graph(text) == cg.Graph([("u", "a")], latent="u") != cg.Graph("u -> a")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("digrap {\n a -> b }", "line 1, column 1.*Did you mean 'digraph'"),
        ("digrap G\n{ a -> b }", "line 1, column 1.*Did you mean 'digraph'"),
        ("digraph {\n subgrap { a -> b } }", "line 2, column 2"),
        ("dag {\n a -> b", "line 1, column 1.*never closed"),
        ("a -> b\n}", "line 2, column 1"),
        ("a -> b\r\nb -- c", "line 2, column 1.*undirected"),
        ("graph { a -- b }", "line 1, column 9.*undirected"),
        ("digraph { a -> b [dir=none] }", "undirected"),
        ("digraph { a -> b [arrowhead=none] }", "undirected"),
        ("digraph { a -> b [dir=both, arrowtail=odot] }", "ambiguous"),
        ("digraph { a -> b [dir=BACK] }", "lower case"),
        ("dag { a @-> b }", "undirected"),
        ("mag { a -> b }", "not direct causes"),
        ("x E\ny O\n\nx z", "'z' is not a declared node"),
        ("a -> b /* c", "line 1, column 8"),
        ("covid-19 -> y", "quotes"),
        ("a -> b\nb ->", "line 2, column 3.*ends too soon"),
        ("a → b", "line 1, column 3"),
        ("a-b -> c", "line 1, column 2.*quotes"),
        ('a -> "b', "line 1, column 6"),
        ("a -> b, c -> d", "ambiguous"),
        ("a -> b\nu [latnet]", "line 2.*Did you mean 'latent'"),
        ("u [latnet=true]", "Did you mean 'latent'"),
        ("u [latent=maybe]", "true or false"),
        ("u -> a [latent]", "follows an edge"),
        ('a [pos="nan,1"]', "two numbers"),
        ("a -> b; b -> c\nc -> d; d -- e; e -> f", "line 2, column 9.*undirected"),
        ("a -> b -> c -> a; c -> d", "a -> b -> c -> a"),
        ("a -> a", "cycle: a -> a"),
        ("a <-> a", "itself"),
        ("  // nothing", "empty"),
        ("study.dot", "Graph.read"),
        ("{" * 100_000, "limit of 50"),
        ("a " * 2_600_000, "limit of 5,000,000"),
        (("{" + " ".join(f"v{i}" for i in range(600)) + "} ->") * 2 + "y", "250,000 edges"),
        ([("a", "b", "c")], "pair"),
        (["ab"], "pair"),
        ([("a", None)], "cannot name"),
        ([("a", " ")], "cannot name"),
        (None, "cannot be made"),
        (nx.Graph([("a", "b")]), "undirected"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_bad_sources_are_refused_with_the_cause(text, message):
    with pytest.raises(cg.GraphError, match=message):
        cg.Graph(text)


def test_an_unknown_node_suggests_the_nearest():
    with pytest.raises(cg.GraphError, match="Did you mean 'income'"):
        cg.Graph("income -> y", latent=["incom"])


def test_objects_are_sources():
    dot = pydot.Dot(graph_type="digraph")
    dot.add_node(pydot.Node("u", latent="true"))
    dot.add_edge(pydot.Edge("u", "my a"))
    dot.add_edge(pydot.Edge("my a", "b", dir="both"))
    assert cg.Graph(dot) == cg.Graph('u [latent]; u -> "my a" <-> b')
    assert cg.Graph(nx.DiGraph([(1, 2)])) == cg.Graph("1 -> 2")


def test_a_graph_is_an_immutable_value():
    graph = cg.Graph(DAGITTY)
    assert len({graph, copy.deepcopy(graph), pickle.loads(pickle.dumps(graph))}) == 1
    assert cg.Graph("a -> b; c <-> a") == cg.Graph("a <-> c; b <- a; a -> b")
    with pytest.raises(AttributeError):
        graph.edges = ()


@pytest.mark.filterwarnings("ignore::DeprecationWarning:pydot")
def test_exports_keep_marks_and_positions():
    graph = cg.Graph(DAGITTY)
    by_pydot = pydot.graph_from_dot_data(graph.to_dot())[0]
    for export in (graph.to_dot(), graph.to_dagitty(), graph.to_networkx(), by_pydot):
        assert cg.Graph(export) == graph
        assert cg.Graph(export).positions == graph.positions


odd = st.text('ab \\"\n{}[]->;#/é名.', min_size=1, max_size=5).filter(str.strip)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(odd | st.sampled_from(["node", "dag", "subgraph"]), min_size=2, unique=True))
def test_exports_keep_odd_names(names):
    graph = cg.Graph([(names[0], name) for name in names[1:]], latent=names[:2])
    for export in (graph.to_dot(), graph.to_dagitty(), graph.to_networkx()):
        assert cg.Graph(export) == graph


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_files_saved_on_windows(tmp_path, encoding):
    (tmp_path / "g.txt").write_bytes(DAGITTY.replace("\n", "\r\n").encode(encoding))
    assert cg.Graph.read(tmp_path / "g.txt") == cg.Graph(DAGITTY)
    for text in ("São -> é", "µg", "°C", "Ø", "x€", "a,b\n" + "1,2\n" * 2000 + "é,3", ""):
        assert decode(text.encode(encoding)) == text


@pytest.mark.parametrize("suffix", ["gml", "graphml"])
def test_gml_and_graphml(tmp_path, suffix):
    path = tmp_path / f"g.{suffix}"
    getattr(nx, f"write_{suffix}")(cg.Graph(DAGITTY).to_networkx(), path)
    assert cg.Graph.read(path) == cg.Graph(DAGITTY)
    path.write_text(path.read_text()[:-30])
    with pytest.raises(cg.GraphError, match="not valid"):
        cg.Graph.read(path)


def test_an_unreadable_file_is_named(tmp_path):
    with pytest.raises(cg.GraphError, match=r"absent\.dot"):
        cg.Graph.read(tmp_path / "absent.dot")


@pytest.mark.parametrize(
    "text",
    [
        "blood pressure -> y",
        "x -> y\nx -> blood pressure",
        "blood pressure -> {t y}",
        "digraph { x -> blood pressure; blood pressure -> y }",
    ],
)
def test_a_name_with_a_space_is_not_cut_in_two(text):
    with pytest.raises(cg.GraphError, match=r'line \d, column \d+.*write "blood pressure"'):
        cg.Graph(text)


@pytest.mark.parametrize("text", ["a\nb -> c", "a; b -> c", "a b c", "dag { a b c b -> c }"])
def test_a_lone_node_may_stand_beside_an_edge(text):
    assert cg.Graph(text).nodes == ("a", "b", "c")


@pytest.mark.parametrize("path", [None, 3, "a\0.dot"])
def test_what_is_no_path_is_refused(path):
    with pytest.raises(cg.GraphError, match="path"):
        cg.Graph.read(path)


@pytest.mark.parametrize(
    ("text", "meaning"),
    [
        ("a -> b [dir=both, arrowtail=none]", "a -> b"),
        ("a -> b [dir=both, arrowhead=none]", "b -> a"),
        ("edge [dir=both arrowtail=vee]; a -> b; b -> c [dir=forward]", "a <-> b -> c"),
        ("a -> b [arrowtail=normal, arrowhead=odot]", "a -> b"),
        ('edge [dir=back]; a -> b [dir=""]', "a -> b"),
        ('EDGE /* x */ [ // y\n "dir" /* z */ = back ]; a -> b', "b -> a"),
        ('a; Node ["latent"="true"]; a -> u; b [latent=""]', "a -> u; u [latent]; b"),
        ("a -> {node [latent=true] a2}; b -> {node [latent=true] a}", "b -> a -> a2; a2 [latent]"),
        ('subgraph s {a}; subgraph "s" {b} -> c', "{a b} -> c"),
        ("subgraph s {a}; subgraph t { subgraph s {b} -> c }", "a; b -> c"),
        ("subgraph s {edge [dir=back]}; a -> b; subgraph s {c -> d}", "a -> b; d -> c"),
        ("a -> b [key=k]; a -> b [key=k, dir=back]", "b -> a"),
        ("a -> b; a -> b [dir=both]", "a -> b; a <-> b"),
        ('"a" + /* and */ "b" -> <c> -> "d\\\ne" -> -1.5 -> °C', 'ab -> c -> de -> "-1.5" -> "°C"'),
        ('a /* x */ :p -> b [label=<<b><!-- <i> -->#"</b>>, URL="http://x"]', "a -> b"),
    ],
)
def test_dot_means_what_it_does_to_graphviz(text, meaning):
    assert cg.Graph(f"digraph {{ {text} }}") == cg.Graph(meaning)


def test_a_strict_graph_has_each_edge_once():
    text = "STRICT /**/ digraph { a -> b; a -> b [dir=back]; c -> d; edge [dir=both]; c -> d }"
    assert cg.Graph(text) == cg.Graph("b -> a; c -> d")


def test_an_invisible_edge_is_no_cause():
    with pytest.warns(cg.CausalGraphWarning, match="Line 1.*invisible"):
        assert cg.Graph("digraph { a -> b; b -> a [style=invis] }") == cg.Graph("a -> b")


@pytest.mark.parametrize(
    ("text", "meaning"),
    [
        ("dag { edge [latent] edge -> y }", '"edge" [latent]; "edge" -> y'),
        ("pdag { a -> b }", "a -> b"),
        (
            "x E\ny O\nz%20z U\n\nz%20z x y\nx y",
            '"z z" -> {x y}; x -> y; x [e]; y [o]; "z z" [u]',
        ),
        ("a 1 @0,0\r\nb A @1,-1\r\n\r\na b @0.5,1\r\nb a\r\n", "a <-> b; b [adjusted]"),
        ("a 1\nb 1\n\n0 0\n1 0", "b -> a"),
    ],
)
def test_dagitty_text_means_what_it_does_to_dagitty(text, meaning):
    assert cg.Graph(text) == cg.Graph(meaning)


@pytest.mark.parametrize("kind", ["gml", "graphml"])
def test_gml_and_graphml_as_text(kind):
    lines = getattr(nx, f"generate_{kind}")(cg.Graph(DAGITTY).to_networkx())
    assert cg.Graph("\n".join(lines)) == cg.Graph(DAGITTY)


def test_gml_on_one_line_is_told_from_dot():
    nodes = 'node[id "u" label "u" observed "no"] node[id "é" label "é"]'
    gml = f'Creator "me" graph[directed 1 {nodes} edge[source "u" target "é"]]'
    assert cg.Graph(gml) == cg.Graph("graph [dpi=72]; u -> é", latent="u")


@pytest.mark.parametrize(
    "text",
    [
        "digraph { age -> blood pressure; t -> y }",
        "dag {\nblood pressure [latent]\nt -> y }",
        "age -> blood pressure -> y; t -> y",
    ],
)
def test_what_may_be_a_name_with_a_space_is_pointed_out(text):
    with pytest.warns(cg.CausalGraphWarning, match='write "blood pressure"'):
        cg.Graph(text)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "text",
    [
        "dag { a -> y b -> y b -> z c -> z }",
        "dag { x y x -> y }",
        'digraph { a -> b node [shape=box]; "c" "d" -> e; {f g} -> h; {f g} -> i }',
    ],
)
def test_spaces_may_part_statements(text):
    assert cg.Graph(text).edges
