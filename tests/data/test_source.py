"""What a source keeps of its columns: their order, units, clock and notes."""

import subprocess
import sys

import cloudpickle
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow
import pytest

import causalgraph as cg
from causalgraph.data import stores
from causalgraph.data.prepare import Reading, prepare
from causalgraph.data.source import open_source
from causalgraph.io import sheets

ESTIMAND = cg.identify(cg.Graph("x -> {t y}; t -> y"), "t", "y")
METHOD = cg.Regression(cg.Linear())
BANDS = ("low", "mid", "high")


@pytest.fixture
def data():
    rng = np.random.default_rng(0)
    x, t = rng.normal(size=600), rng.integers(2, size=600)
    y = t + (x > 0) + rng.normal(0, 0.3, 600)
    return pd.DataFrame({"x": x, "t": t, "y": y, "band": pd.qcut(x, 3, labels=BANDS)})


@pytest.fixture(params=["frame", "arrow", "dask", "parquet", "stream"])
def held(request, tmp_path, monkeypatch):
    def hold(frame):
        if request.param == "stream":
            monkeypatch.setattr(stores, "MOST_LOADED_ROWS", 10)
        frame.to_parquet(path := tmp_path / "data.parquet", row_group_size=100)
        kinds = {"frame": frame, "arrow": pyarrow.table(frame), "dask": dd.from_pandas(frame, 3)}
        return kinds.get(request.param, path)

    return hold


def test_ordered_categories_keep_their_order(data, held):
    sample = prepare(open_source(held(data)), Reading(), "t", "y", ["band"])
    assert sample.levels["band"] == BANDS
    assert tuple(cg.estimate(ESTIMAND, held(data), METHOD, by="band").groups) == BANDS


def test_every_changed_cell_is_counted(data, held):
    slips = pd.Series(["LOW"] * 3 + [" low"] * 2 + ["n/a"] * 4)
    dirty = data.assign(x=slips.combine_first(data["band"].astype(str)))
    found = cg.estimate(ESTIMAND, held(dirty), METHOD, missing="drop")
    assert found.notes[:2] == (
        "In x, 4 cells were read as missing, such as 'n/a'.",
        "In x, 5 cells were respelled, such as 'LOW' as 'low'.",
    )
    with pytest.raises(cg.DataError, match=r"x \(4\).*such as 'n/a'"):
        cg.estimate(ESTIMAND, held(dirty), METHOD)


@pytest.mark.parametrize("held", ["frame", "arrow", "parquet", "stream"], indirect=True)
def test_a_narrowed_source_pickles_without_other_columns(data, held):
    source = open_source(held(data.assign(name="confidential")))
    source.table(["y", "name"])
    pickled = cloudpickle.dumps(source.narrowed(["y", "absent"]))
    total = cloudpickle.loads(pickled).table(["y"]).sum(lambda frame, _: frame["y"].sum())
    assert total == pytest.approx(data["y"].sum())
    assert b"confidential" not in pickled


def test_a_duration_is_in_days(data, tmp_path):
    stays = data.assign(y=pd.to_timedelta((24 * data["y"] + 99).round(), "h"))
    stays.to_csv(tmp_path / "stays.csv")
    expected = cg.estimate(ESTIMAND, data.assign(y=stays["y"] / pd.Timedelta(days=1)), METHOD)
    for given in (stays, tmp_path / "stays.csv"):
        found = cg.estimate(ESTIMAND, given, METHOD)
        assert found.value == pytest.approx(expected.value)
        assert "days" in found.sentence()


def test_a_float32_value_is_at_its_cutoff(data):
    gpa = (300 + data.index.to_numpy() % 21) / 100
    data = data.assign(x=gpa, y=data["y"] + (gpa >= 3.1))
    design, method = cg.Discontinuity("x", 3.1, "y"), cg.LocalPolynomial(bandwidth=0.075)
    widened = data.astype({"x": "float32"}).astype({"x": float})
    found, expected = (cg.estimate(design, each, method).value for each in (widened, data))
    assert found == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("cutoff", ["2020-03-08 12:00", "2020-03-08 12:00-04:00"])
def test_a_date_cutoff_is_on_the_columns_own_clock(data, tmp_path, cutoff):
    noon = pd.Timestamp("2020-03-08 12:00", tz="America/New_York")  # the clocks changed that night
    timed = data.assign(x=noon + pd.to_timedelta((data["x"] * 4e4).round(), "s"))
    timed.to_csv(tmp_path / "timed.csv")
    design = cg.Discontinuity("x", cutoff, "y")
    found, expected = (cg.estimate(design, each).value for each in (tmp_path / "timed.csv", timed))
    assert found == pytest.approx(expected)
    assert found == pytest.approx(1, abs=0.4)


def test_a_design_keeps_the_notes_and_the_answers(data):
    coded = data.assign(x=data["x"].mask(data.index < 5, -999))
    design = cg.Discontinuity("x", 0, "y")
    with pytest.raises(cg.DataError, match="-999"):
        cg.estimate(design, coded)
    found = cg.estimate(design, coded, missing_codes={"x": [-999]}, missing="drop")
    assert found.value == pytest.approx(cg.estimate(design, data[5:]).value)
    assert "In x, 5 cells were read as missing, such as -999." in found.notes


@pytest.mark.parametrize("held", ["dask", "stream"], indirect=True)
def test_a_stream_is_read_in_few_and_narrow_passes(data, held, monkeypatch):
    passes = []
    for kind in (stores._DaskStream, stores._ParquetStream):

        def scan(self, names, plain=kind.scan):
            return lambda part: passes.append(sorted(names)) or plain(self, names)(part)

        monkeypatch.setattr(kind, "scan", scan)
    gappy = data.assign(y=data["y"].mask(data.index < 9), band=data["band"].mask(data.index > 590))
    fill, where = {"y": 0, "band": "mid"}, {"x": {"min": -1}, "band": ["mid", "high"]}
    reading = Reading(fill=fill, where=where)
    sample = prepare(reading.open(held(gappy)), reading, "t", "y", ["x"])
    rows = sample.gather(lambda block: block.row)
    every = ["band", "t", "x", "y"]
    # The recodings; the criteria's levels and counts; the survey; and the pass that was asked for.
    assert passes == [["band", "y"], ["band", "x"], ["band", "x"], every, every]
    expected = prepare(reading.open(gappy), reading, "t", "y", ["x"])
    assert rows.tolist() == list(range(expected.n))
    assert sample.notes == expected.notes != ()
    np.testing.assert_array_equal(*(each.gather(lambda b: b.y) for each in (sample, expected)))


def test_text_with_too_many_spellings_is_normalised_by_partition(data, held, monkeypatch):
    monkeypatch.setattr(stores, "_MOST_DISTINCT", 50)
    typed = data.assign(x=data["x"].map("{:.6f}".format).mask(data.index < 7, "n/a"))
    found = cg.estimate(ESTIMAND, held(typed), METHOD, fill={"x": 0})
    expected = cg.estimate(ESTIMAND, typed, METHOD, fill={"x": 0})
    assert (found.value, found.notes) == (pytest.approx(expected.value), expected.notes)


@pytest.mark.parametrize("name", ["data.csv", "data.parquet"])
def test_threads_change_nothing_in_reading(data, tmp_path, monkeypatch, name):
    monkeypatch.setattr(sheets, "_BLOCK", 500)
    monkeypatch.setattr(stores, "MOST_LOADED_ROWS", 10)
    monkeypatch.setattr(stores, "BATCH_ROWS", 64)
    # The codes begin as words and go on as numbers, which a thread that is ahead takes them for.
    coded = data.assign(band=np.where(data.index < 30, "a", np.where(data["x"] > 0, "1", "2")))
    coded.to_csv(tmp_path / "data.csv")
    coded.to_parquet(tmp_path / "data.parquet")
    estimand, found = cg.identify(cg.Graph("{x band} -> {t y}; t -> y"), "t", "y"), []
    for threads in ("1", "3"):
        monkeypatch.setenv("OMP_NUM_THREADS", threads)
        found.append(cg.estimate(estimand, tmp_path / name, METHOD, categorical=["band"]))
    assert found[0].to_dict() == found[1].to_dict()
    assert found[1].sample.levels["band"] == ("1", "2", "a")


def test_a_frame_loads_no_reader():
    script = (
        "import sys, causalgraph as cg, pandas as pd;"
        "data = pd.DataFrame({'t': [0, 0, 0, 1, 1, 1], 'y': [1, 2, 3, 3, 4, 5]});"
        "cg.estimate(cg.identify(cg.Graph('t -> y'), 't', 'y'), data); print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {stores.__name__, sheets.__name__, "causalgraph.io.formats"} & {*loaded}
