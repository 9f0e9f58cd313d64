"""DuckDB relations, Polars lazy frames and Arrow streams as data."""

import pickle

import duckdb
import polars
import pyarrow as pa
import pytest

import causalgraph as cg
from causalgraph.data.source import open_source
from tests.simulations.targeting import ESTIMAND, study

pytestmark = pytest.mark.filterwarnings("ignore::causalgraph.CausalGraphWarning")

DATA = study("line", 600).assign(wave=lambda d: d.index % 2, id=lambda d: d.index)


@pytest.fixture
def database():
    with duckdb.connect(config={"threads": 1}) as connection:
        connection.from_df(DATA).create("visits")
        yield connection


@pytest.mark.parametrize("kind", ["duckdb", "polars", "stream"])
def test_it_gives_what_the_frame_gives(database, kind):
    data = {
        "duckdb": database.sql("from visits"),
        "polars": polars.from_pandas(DATA).lazy(),
        "stream": pa.table(DATA).to_reader(100),
    }[kind]
    keywords = {"weights": "w", "cluster": "site", "by": "wave", "where": {"id": {"min": 9}}}
    effect, expected = (cg.estimate(ESTIMAND, each, **keywords) for each in (data, DATA))
    assert effect.to_dict() == expected.to_dict()
    checks = [cg.checks.NegativeControl("effect")]
    assert str(cg.refute(effect, checks)) == str(cg.refute(expected, checks))
    assert pickle.loads(pickle.dumps(effect)).balance().equals(expected.balance())


def test_only_the_named_columns_are_computed(database):
    relation = database.sql("select *, error('not needed') as costly from visits")
    lazy = polars.from_pandas(DATA).lazy().with_columns(costly=polars.col("region").cast(int))
    for data in (relation, lazy):
        assert cg.estimate(ESTIMAND, data).n == 600
        with pytest.raises(cg.DataError, match=r"no column 'wav'.*Did you mean 'wave'"):
            cg.estimate(ESTIMAND, data, by="wav")


def test_checks_see_the_rows_of_the_estimate(database):
    graph = cg.Graph("{a b c region} -> {t y}; t -> y; wave -> t")
    sampled = database.sql("from visits where random() < 0.8")
    effect = cg.estimate(cg.identify(graph, "t", "y"), sampled, where={"id": {"min": 9}})
    assert cg.refute(effect, [cg.checks.Implications()])["implications"].p_value > 0
    assert len(effect.request.source.table(["wave"]).frame) == effect.n
    with pytest.raises(cg.DataError, match="run again for effect, and gave other rows"):
        cg.heterogeneity(effect, on="effect")


def test_a_later_column_meets_its_own_rows_in_any_order(database):
    source = open_source(database.sql("from visits order by random()"), expected=["a", "region"])
    first = source.table(["a"]).frame
    later = source.table(["a", "id"]).frame
    assert later.a.equals(first.a) and list(DATA.a[later.id]) == list(first.a)


def test_names_are_never_code_and_database_types_are_read(database):
    names = {"a": "^a.*$", "b": 'b" + 1, "c', "c": "*"}
    renamed = DATA.rename(columns=names)
    for data in (database.from_df(renamed), polars.from_pandas(renamed).lazy()):
        frame = open_source(data, expected=()).table(list(names.values())).frame
        assert frame.equals(renamed[list(names.values())])
    typed = database.sql(
        "select a::decimal(18, 12) a, b, c, region::enum('west', 'north', 'south') region, "
        "t::boolean t, y from visits"
    )
    assert cg.estimate(ESTIMAND, typed).value == pytest.approx(cg.estimate(ESTIMAND, DATA).value)


def test_a_spent_stream_is_named():
    stream = pa.table(DATA).to_reader()
    cg.estimate(ESTIMAND, stream)
    with pytest.raises(cg.DataError, match="If it was read before"):
        cg.estimate(ESTIMAND, stream)
