from datetime import timedelta
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pyreadstat
import pytest

from causalgraph.errors import DataError
from causalgraph.io import File
from causalgraph.io.formats import column_names, parquet_files

FRAME = pd.DataFrame(
    {
        "T": ["Yes", "yes ", "No", "Yes"],
        "y": [1.234, np.nan, 2.0, 1e-9],
        "day": pd.to_datetime(["2024-01-02", "2024-02-01", "2024-03-01", "2024-03-01"]),
        "unused": [1, 2, 3, 4],
    }
)
WRITERS = {
    "xlsx": lambda frame, path: frame.to_excel(path, index=False),
    "parquet": lambda frame, path: frame.astype({"T": "category"}).to_parquet(path),
    "dta": lambda frame, path: frame.to_stata(path, write_index=False),
    "sav": pyreadstat.write_sav,
    "xpt": pyreadstat.write_xport,
}


@pytest.mark.parametrize("suffix", WRITERS)
def test_every_format_gives_the_same_table(read, tmp_path, suffix):
    path = tmp_path / f"data.{suffix}"
    WRITERS[suffix](FRAME, path)
    table = read(File(path), ["t", "y", "day"], optional=["absent"])
    assert list(table) == ["t", "y", "day"]
    assert table["t"].tolist() == ["Yes", "Yes", "No", "Yes"]
    np.testing.assert_array_equal(table["y"], FRAME["y"])
    assert table["day"].tolist() == FRAME["day"].tolist()
    assert column_names(File(path)) == list(FRAME)


@pytest.mark.parametrize("suffix", WRITERS)
@pytest.mark.parametrize("kept", [0, 0.51, 0.95])
def test_a_truncated_file_is_named(read, tmp_path, suffix, kept):
    path = tmp_path / f"data.{suffix}"
    WRITERS[suffix](pd.concat([FRAME] * 50, ignore_index=True), path)
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(DataError, match=f"data.{suffix}.*damaged"):
        read(File(path), ["y"])


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def test_the_sheet_and_header_are_those_with_the_names(read, tmp_path):
    data = [["Title"], [], [None, "id", "Y"], [None, 7, 1.5], [], [None, "007", " 2.5"]]
    path = workbook(tmp_path / "a.xlsx", Notes=[["id", "the unit"], ["y", "cost"]], Data=data)
    table = read(File(path), ["id", "y"], identifiers=["id"])
    assert table.to_dict("index") == {4: {"id": "7", "y": 1.5}, 6: {"id": "007", "y": 2.5}}


def test_two_fitting_sheets_need_a_choice(read, tmp_path):
    path = workbook(tmp_path / "a.xlsx", Raw=[["y"], [1]], Clean=[["y"], [1.234], ["1,234"]])
    with pytest.raises(DataError, match='sheet="Raw"'):
        read(File(path), ["y"])
    with pytest.raises(DataError, match="Did you mean 'Clean'"):
        read(File(path, sheet="clean"), ["y"])
    assert read(File(path, sheet="Clean", decimal=","), ["y"])["y"].tolist() == [1.234] * 2


def test_a_number_typed_as_text_can_be_ambiguous(read, tmp_path):
    path = workbook(tmp_path / "a.xlsx", Data=[["stored", "typed"], [1.234, "1.234"]])
    assert read(File(path), ["stored"]).iloc[0, 0] == 1.234
    with pytest.raises(DataError, match=r"row 2.*ambiguous"):
        read(File(path), ["typed"])


@pytest.mark.parametrize("suffix", ["dta", "sav"])
@pytest.mark.parametrize(
    ("codes", "labels", "expected"),
    [
        ([0, 1], {0: "Placebo", 1: "Drug"}, [0, 1]),
        ([0, 1], {0: "Yes", 1: "No"}, ["Yes", "No"]),
        ([1, 2], {1: "Yes", 2: "No", 9: "Refused"}, ["Yes", "No"]),
        ([1, 2, 3], {1: "North", 2: "Other", 3: "Other"}, ["North", "Other (2)", "Other (3)"]),
        ([1, 2], {1: "1999", 2: "2004"}, [1999, 2004]),
        ([1, None, 2], {1: "a", 2: "b"}, ["a", None, "b"]),
        ([30, 90], {90: "90 or older"}, [30, 90]),
        ([0, 1, 9], {0: "No", 1: "Yes", 9: "Refused"}, ["No", "Yes", "Refused"]),
    ],
)
def test_value_labels(read, tmp_path, suffix, codes, labels, expected):
    path = tmp_path / f"data.{suffix}"
    write = getattr(pyreadstat, f"write_{suffix}")
    write(pd.DataFrame({"x": codes}), path, variable_value_labels={"x": labels})
    x = read(File(path), ["x"])["x"]
    assert [None if pd.isna(cell) else cell for cell in x] == expected


def test_declared_missing_values(read, tmp_path):
    path = tmp_path / "data.sav"
    pyreadstat.write_sav(pd.DataFrame({"x": [1.0, -9.0]}), path, missing_ranges={"x": [-9]})
    assert read(File(path), ["x"])["x"].isna().tolist() == [False, True]


def test_a_partitioned_folder(read, tmp_path):
    FRAME.to_parquet(tmp_path, partition_cols=["unused"])
    (tmp_path / "_SUCCESS").touch()
    assert read(File(tmp_path), ["unused", "day"])["unused"].tolist() == [1, 2, 3, 4]
    parquet_files(tmp_path)[2].write_bytes(b"PAR1")
    with pytest.raises(DataError, match=r"unused=3.*damaged"):
        read(File(tmp_path), ["y"])


def test_parts_may_differ_in_type_but_not_lack_a_column(read, tmp_path):
    pd.DataFrame({"x": [1], "y": [1]}).to_parquet(tmp_path / "0.parquet")
    pd.DataFrame({"X": [1.5]}).to_parquet(tmp_path / "1.parquet")
    assert read(File(tmp_path), ["x"])["x"].tolist() == [1, 1.5]
    with pytest.raises(DataError, match=r"1\.parquet.*no column 'y'"):
        read(File(tmp_path), ["y"])


def test_sas_data_sets(read):
    # Written by the ReadStat program from these values.
    table = read(Path(__file__).with_name("small.sas7bdat"), ["t", "y"])
    assert table["t"].dropna().to_dict() == {1: "Yes", 2: "No", 4: "Yes"}
    np.testing.assert_array_equal(table["y"], [1.234, np.nan, 0, -2e9])


@pytest.mark.filterwarnings("error::DeprecationWarning:causalgraph")
def test_merged_cells_and_durations(read, tmp_path):
    book = openpyxl.Workbook()
    stays = [timedelta(hours=hours) for hours in (5, 30, 24)]
    for row in [["site", "stay"], *zip(["North", None, "South"], stays, strict=True)]:
        book.active.append(row)
    book.active.merge_cells("A2:A3")
    book.save(tmp_path / "a.xlsx")
    table = read(tmp_path / "a.xlsx", ["site", "stay"])
    assert table.to_dict("list") == {"site": ["North", "North", "South"], "stay": stays}


@pytest.mark.parametrize("log", ["_delta_log/0.json", "metadata/v1.metadata.json", ".hoodie/a"])
@pytest.mark.parametrize("within", ["", "unused=1"])
def test_a_table_with_a_log_is_refused(read, tmp_path, log, within):
    FRAME.to_parquet(tmp_path, partition_cols=["unused"])
    (tmp_path / log).parent.mkdir()
    (tmp_path / log).touch()
    with pytest.raises(DataError, match="its own reader"):
        read(tmp_path / within, ["y"])


def test_every_part_is_read_once_whatever_its_name_or_place(read, tmp_path):
    (root := tmp_path / "table").mkdir()
    (tmp_path / "away").mkdir()
    for x, name in enumerate(["table/a.parquet.gzip", "table/b.c000", "away/c.pq"]):
        pd.DataFrame({"x": [x]}).to_parquet(tmp_path / name)
    (root / "README.md").write_text("About")
    (root / "g=07").symlink_to(tmp_path / "away")
    assert read(root, ["x"])["x"].tolist() == [0, 1, 2]
    assert read(root, ["g"])["g"].dropna().tolist() == ["07"]
    (root / "latest").symlink_to(tmp_path / "away")
    with pytest.raises(DataError, match="twice"):
        read(root, ["x"])


def test_parts_may_mix_categories_and_text_and_keep_an_index(read, tmp_path):
    for at, kind in enumerate(["category", "str"]):
        index = pd.RangeIndex(2 * at + 1, 2 * at + 3, name="id")
        pd.DataFrame({"x": ["a", "b"]}, index, dtype=kind).to_parquet(tmp_path / f"{at}.parquet")
    assert read(tmp_path, ["id", "x"]).to_dict("list") == {"id": [1, 2, 3, 4], "x": list("abab")}


def test_numbered_categories_stay_categories(read, tmp_path):
    pd.DataFrame({"x": [3, 1, 3]}, dtype="category").to_parquet(tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet", ["x"])["x"].dtype == "category"
