import random
from itertools import combinations
from xml.etree import ElementTree

import pytest

import causalgraph as cg
from causalgraph.graph.drawing import lay_out

COVARIATES = [f"a covariate with a rather long name, number {i}" for i in range(40)]
GRAPHS = {
    "alike": [(x, end) for x in COVARIATES for end in "ty"] + [("t", "y")],
    "unalike": [(x, "y") for x in COVARIATES]
    + [(COVARIATES[i // 2], COVARIATES[i]) for i in range(1, 40)],
    "pieces": "a -> b <-> c; d -> e; f",
    "no edges": "a; b",
    "placed": 'a [pos="0,0"] b [pos="0.05,0"] c [pos="1,0"] a -> b -> c; a -> c; a <-> b',
}


@pytest.mark.parametrize("source", GRAPHS.values(), ids=GRAPHS)
def test_every_node_is_drawn_and_none_overlap(source):
    graph = cg.Graph(source)
    boxes = [box for box in lay_out(graph.dag, {}, graph.positions).boxes if box.name]
    assert sorted(box.name for box in boxes) == list(graph.nodes)
    for a, b in combinations(boxes, 2):
        apart, room = a.centre - b.centre, (a.size + b.size) / 2
        assert abs(apart.real) >= room.real or abs(apart.imag) >= room.imag
    assert len({graph.to_svg() for _ in range(3)}) == 1


def test_a_tree_is_drawn_left_to_right_without_crossings():
    names = random.Random(0).sample(range(100), 31)
    graph = cg.Graph([(names[(i - 1) // 2], names[i]) for i in range(1, 31)])
    at = {box.name: box.centre for box in lay_out(graph.dag, {}, {}).boxes}
    assert all(at[a].real < at[b].real for a, b in graph.edges)
    for (a, b), (c, d) in combinations(graph.edges, 2):
        if at[a].real == at[c].real:
            assert (at[a] - at[c]).imag * (at[b] - at[d]).imag >= 0


def test_given_positions_are_kept():
    graph = cg.Graph('a [pos="0,0"] b [pos="2,0"] c [pos="0,1"] b -> a -> c')
    a, b, c = (box.centre for box in lay_out(graph.dag, {}, graph.positions).boxes)
    assert (c - a) / (b - a) == pytest.approx(0.5j)


def test_roles_are_marked_and_names_stay_text():
    odd = "<script>$a^$&"
    graph = cg.Graph([(odd, "t"), (odd, "y"), ("t", "y"), ("u", "y")], latent="u")
    estimand = cg.identify(graph, "t", "y")
    groups = ElementTree.fromstring(estimand.to_svg()).findall("{*}g[{*}title]")
    roles = {group[0].text: group.get("class") for group in groups}
    assert roles == {odd: "adjusted", "t": "treatment", "y": "outcome", "u": "unmeasured"}
    assert "<script>" not in estimand._repr_html_()

    from matplotlib.figure import Figure

    ax = Figure().subplots()
    assert estimand.plot(ax) is ax
    ax.figure.draw_without_rendering()
    assert odd in [text.get_text() for text in ax.texts]


def test_a_huge_graph_is_not_drawn():
    graph = cg.Graph([(f"x{i}", "y") for i in range(600)])
    assert graph._repr_svg_() is None
    with pytest.raises(cg.GraphError, match="limited to 500"):
        graph.to_svg()
