"""Streamed Parquet and Dask frames, against the same rows in memory."""

import os
import signal
import threading

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster

import causalgraph as cg
from causalgraph.data import sample, stores
from tests.simulations.studies import estimand_for, simulated

ESTIMAND = estimand_for(["a", "flag", "town"])
METHODS = [
    cg.Conditioning(bins={"a": [0]}),
    cg.Stratification(propensity=cg.Logit()),
    cg.Weighting(cg.Logit(), trim="optimal"),
    cg.EntropyBalancing(),
    cg.Regression(cg.Linear()),
    cg.DoublyRobust(),
]
KEYWORDS = {"cluster": "site", "weights": "w", "missing": "drop"}


@pytest.fixture(scope="module")
def parts():
    """Partitions that are empty, that hold one arm, and that bring a new level last."""
    data = simulated(3000, 0, clusters=40)
    data = data.assign(
        town=np.where(data.index >= 2800, "new", np.where(data["group"] == 0, "north", "south")),
        site="s" + data["cluster"].astype(str),
        w=1.0 + data.index % 2,
        a=data["a"].mask(data.index % 97 == 0),
    ).drop(columns="group")
    first = data[:1500]
    return [
        data[:0],
        first[first["t"] == 1],
        data[:0],
        first[first["t"] == 0],
        data[1500:2800],
        data[2800:],
    ]


@pytest.fixture(scope="module")
def folder(parts, tmp_path_factory):
    folder = tmp_path_factory.mktemp("parts")
    for i, part in enumerate(parts):
        part.to_parquet(folder / f"{i}.parquet", index=False)
    return folder


@pytest.fixture(autouse=True)
def _stream_small_files(monkeypatch):
    monkeypatch.setattr(stores, "MOST_LOADED_ROWS", 100)


@pytest.fixture(scope="module")
def client():
    options = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": 50}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster,
        Client(cluster) as client,
    ):
        yield client


def assert_same(found, expected):
    assert found.sample.is_streamed
    assert (found.value, found.se, *found.ci) == pytest.approx(
        (expected.value, expected.se, *expected.ci), rel=1e-7
    )
    assert (found.n, found.n_dropped, found.population) == (
        expected.n,
        expected.n_dropped,
        expected.population,
    )


@pytest.mark.parametrize("method", METHODS, ids=lambda method: method.name)
def test_parquet_agrees_with_memory(parts, folder, method):
    found, expected = (
        cg.estimate(ESTIMAND, d, method, **KEYWORDS) for d in (folder, pd.concat(parts))
    )
    assert_same(found, expected)
    pd.testing.assert_frame_equal(found.balance(), expected.balance())
    pd.testing.assert_frame_equal(found.overlap().table, expected.overlap().table)


def test_terms_chosen_on_a_pilot_and_groups_agree_too(parts, folder, monkeypatch):
    monkeypatch.setattr(sample, "PILOT_ROWS", 1000)
    found, expected = (
        cg.estimate(ESTIMAND, d, by="flag", **KEYWORDS) for d in (folder, pd.concat(parts))
    )
    assert_same(found, expected)
    assert abs(found.groups[1].value - expected.groups[1].value) < 0.1 * found.groups[1].se


def test_text_is_tidied_across_parts(parts, tmp_path):
    for i, part in enumerate(parts):
        spelled = (part["town"] + " " * i).mask(part.index % 200 == 0, part["town"].str.upper())
        (tmp_path / f"part={i}").mkdir()
        part.assign(town=spelled).to_parquet(tmp_path / f"part={i}" / "0.parquet")
    assert_same(*(cg.estimate(ESTIMAND, d, **KEYWORDS) for d in (tmp_path, pd.concat(parts))))


def test_what_needs_all_rows_says_so(folder):
    with pytest.raises(cg.MethodError, match=r"all rows at once.*DoublyRobust"):
        cg.estimate(ESTIMAND, folder, cg.Matching(), missing="drop")
    with pytest.raises(cg.MethodError, match="all rows at once"):
        cg.estimate(ESTIMAND, folder, cg.DoublyRobust(folds=2), missing="drop")


def test_a_damaged_or_changed_file_is_named(parts, tmp_path):
    for name in ("good", "torn"):
        parts[4].to_parquet(tmp_path / f"{name}.parquet")
    effect = cg.estimate(ESTIMAND, tmp_path, missing="drop")
    torn = tmp_path / "torn.parquet"
    torn.write_bytes(torn.read_bytes()[:-200])
    with pytest.raises(cg.DataError, match=r"torn\.parquet.*damaged"):
        cg.estimate(ESTIMAND, tmp_path, missing="drop")
    with pytest.raises(cg.DataError, match="has changed"):
        effect.balance()
    with pytest.raises(cg.DataError, match="partition of the Dask frame"):
        cg.estimate(ESTIMAND, dd.read_parquet(tmp_path), missing="drop")


@pytest.mark.parametrize("method", METHODS, ids=lambda method: method.name)
def test_a_cluster_agrees_with_memory(parts, folder, client, method):
    frame = dd.read_parquet(folder)
    assert_same(*(cg.estimate(ESTIMAND, d, method, **KEYWORDS) for d in (frame, pd.concat(parts))))


def test_the_default_checks_run_on_a_cluster(parts, folder, client):
    frames = (dd.read_parquet(folder), pd.concat(parts))
    found, expected = (cg.refute(cg.estimate(ESTIMAND, d, METHODS[4], **KEYWORDS)) for d in frames)
    assert {n: v.status for n, v in found.items()} == {n: v.status for n, v in expected.items()}


def test_a_worker_killed_mid_run_changes_nothing(parts, folder, client, tmp_path):
    def dies_once(part):
        calls = len(list(tmp_path.iterdir()))
        (tmp_path / f"{os.getpid()}-{threading.get_ident()}-{calls}").touch()
        if calls >= 20 and not (tmp_path / "killed").exists():
            (tmp_path / "killed").touch()
            os.kill(os.getpid(), signal.SIGTERM)
        return part

    frame = dd.read_parquet(folder)
    frame = frame.map_partitions(dies_once, meta=frame._meta)
    assert_same(*(cg.estimate(ESTIMAND, d, **KEYWORDS) for d in (frame, pd.concat(parts))))
    assert (tmp_path / "killed").exists()
