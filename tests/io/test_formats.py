import numpy as np
import openpyxl
import pandas as pd
import pyreadstat
import pytest

from causalgraph.errors import DataError
from causalgraph.io import File
from causalgraph.io.formats import column_names
from causalgraph.io.parquet import parquet_files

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
@pytest.mark.parametrize("kept", [0, 0.5, 0.95])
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
