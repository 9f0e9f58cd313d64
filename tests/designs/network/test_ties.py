import networkx as nx
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import causalgraph as cg
from causalgraph.data.edges import Ties, read_units
from causalgraph.data.source import open_source

UNITS = pd.Index([30, 10, 20, 40], name="id")
PAIRS = [(10, 20), (20, 30)]
EXPECTED = [[0, 0, 1, 0], [0, 0, 1, 0], [1, 1, 0, 0], [0, 0, 0, 0]]
FRAME = pd.DataFrame(PAIRS, columns=["a", "b"])


@pytest.mark.parametrize(
    "given",
    [
        PAIRS,
        np.array(PAIRS),
        FRAME,
        FRAME.astype(float),
        FRAME.astype(str),
        FRAME.astype("Int64"),
        FRAME.astype("category"),
        FRAME.astype({"a": str}),
        FRAME.set_axis(["id", "id"], axis=1),
        pa.table(FRAME),
        nx.Graph(PAIRS),
        nx.Graph(PAIRS).edges,
        set(PAIRS),
        nx.MultiDiGraph([*PAIRS, (20, 10), (10, 20), (40, 40)]),
        [*PAIRS, (40, 40), (20, 20)] * 256,
    ],
)
def test_every_form_of_ties_gives_one_matrix(given):
    matrix = Ties(given).matrix(UNITS)
    assert matrix.toarray().tolist() == EXPECTED
    assert matrix.nnz == 4


def test_a_file_of_ties(tmp_path):
    FRAME.to_csv(path := tmp_path / "ties.csv", index=False)
    assert Ties(path).matrix(UNITS).toarray().tolist() == EXPECTED
    assert Ties(str(path)).matrix(UNITS.astype(str)).toarray().tolist() == EXPECTED


def test_a_file_without_a_header_does_not_lose_its_first_tie(tmp_path):
    FRAME.to_csv(path := tmp_path / "ties.csv", index=False, header=False)
    with pytest.raises(cg.DataError, match="first line"):
        Ties(path).matrix(UNITS)


def test_labels_may_be_tuples_or_very_large():
    grid = nx.grid_2d_graph(2, 3)
    units = read_units(open_source(pd.DataFrame({"id": list(grid)})), "id")
    assert (Ties(grid).matrix(units).toarray() == nx.to_numpy_array(grid)).all()
    large = pd.Index([2**62, 2**62 + 1, 2**62 + 2])
    assert Ties([(large[1], large[2])]).matrix(large).sum(axis=0).tolist() == [0, 1, 1]


def test_later_edits_do_not_reach_the_ties():
    graph, array = nx.Graph(PAIRS), np.array(PAIRS)
    kept = [Ties(graph), Ties(pd.DataFrame(array, copy=False))]
    graph.add_edge(10, 40)
    array[0] = 30, 40
    assert all(ties.matrix(UNITS).toarray().tolist() == EXPECTED for ties in kept)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ([(10, 99)], "not in the column 'id', such as 99"),
        ([(10, None)], "missing"),
        (FRAME.assign(weight=1), "two columns"),
        ([10, 20], "two columns"),
        ([(10, 20), 30], "pair"),
        (np.zeros((2, 2, 2)), "pair"),
        (None, "networkx graph"),
        ("nowhere.csv", "no such file"),
    ],
)
def test_bad_ties_are_refused(given, message):
    with pytest.raises(cg.DataError, match=message):
        Ties(given).matrix(UNITS)


@pytest.mark.parametrize(
    ("labels", "message"), [(["a", "b", "a"], "repeats 'a'"), (["a", None, "b"], "have no 'id'")]
)
def test_each_row_needs_a_label_of_its_own(labels, message):
    with pytest.raises(cg.DataError, match=message):
        read_units(open_source(pd.DataFrame({"id": labels})), "id")
