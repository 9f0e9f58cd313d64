import gzip

import pytest

from causalgraph.data.source import open_source
from causalgraph.errors import DataError
from causalgraph.io import File, Wanted, sheets
from causalgraph.io.formats import column_names

CLEAN = "city,t,y\nSão Paulo,Yes,1.5\nMálaga,No,-20.25\nSão Paulo,Yes,3\n"
EXPECTED = {
    "city": ["São Paulo", "Málaga", "São Paulo"],
    "t": ["Yes", "No", "Yes"],
    "y": [1.5, -20.25, 3],
}


@pytest.fixture
def saved(tmp_path):
    def save(content, name="data.csv", **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return File(tmp_path / name, **options)

    return save


VARIANTS = {
    "clean": CLEAN,
    "windows": CLEAN.replace("\n", "\r\n").encode("cp1252"),
    "old mac": CLEAN.replace("\n", "\r"),
    "utf-16 with tabs": CLEAN.replace(",", "\t").encode("utf-16"),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "bars": CLEAN.replace(",", "|"),
    "titles": '"Effect of t\non y, by city"\n\noutcome,y\n' + CLEAN,
    "separator line": "sep=;\n" + CLEAN.replace(",", ";"),
    "empty rows": CLEAN.replace("\n", "\n\n  \n,,\n,\n"),
    "no last newline": CLEAN.strip(),
    "header spelling": CLEAN.replace("city,t,y", " City,T ,Y\N{NO-BREAK SPACE}"),
    "value spelling": CLEAN.replace("São Paulo,Yes,3", "Sa\N{COMBINING TILDE}o Paulo ,yes , 3"),
    "rows end in a separator": CLEAN.replace("\n", ",\n").replace(",y,", ",y"),
    "header ends in a separator": CLEAN.replace("y\n", "y,\n"),
    "spaces before quotes": CLEAN.replace("Yes", ' "Yes"'),
    "aligned": ' city  t  y\n"São Paulo" Yes   1.5 \nMálaga No -20.25\n"São Paulo" Yes 3\n',
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_way_of_saving_gives_the_clean_table(read, saved, variant):
    table = read(saved(VARIANTS[variant]), ["city", "t", "y"])
    assert table.to_dict("list") == EXPECTED


def test_compressed(read, saved):
    file = saved(gzip.compress(CLEAN.encode()), "data.csv.gz")
    assert read(file, list(EXPECTED)).to_dict("list") == EXPECTED


def test_only_the_asked_columns_come_back(read, saved):
    table = read(saved(CLEAN), ["y"], optional=["age", "T"])
    assert list(table) == ["y", "T"]


def test_the_index_is_the_row_that_a_spreadsheet_shows(read, saved):
    file = saved('Title\n\na,b,note\n1,2,"two\nlines"\n\n \n,,kept\n5,6,\n')
    table = read(file, ["a", "b"])
    assert table.index.tolist() == [4, 7, 8]
    assert table["a"].isna().tolist() == [False, True, False]


def test_a_late_cell_counts_in_a_file_of_many_blocks(read, saved):
    body = "1,2,some words to fill the row\n" * 80_000
    table = read(saved(f"a,b,c\n{body} \n0.5,oops,x\n"), ["a", "b"])
    assert table.iloc[-1].tolist() == [0.5, "oops"]
    assert table.index[-1] == 80_003


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "empty"),
        ("a,b\n", "no rows"),
        ("a,b", "no rows"),
        ("a,b\n\n,\n", "no rows"),
        ("Title\na,b\n1,2\n\n3\n", "Row 5 should have 2 cells but has 1"),
        ("a,b\n1,2\n3,4,5\n", "Row 3 .* has 3: '3,4,5'"),
        ('a,b,c\n1,2,x\n3,4,"y\n5,6,z\n', "Row 3 opens a quote"),
        ('a,b,c\n1,2, "x"\n3,4, "y\n5,6,z\n', "quote"),
        ("id,a,b\nx,1,2\ny,3,4\nTotal,4,6\n", "Row 4.*totals"),
        ("a,bb\n1,2\n", "no column 'b'. Did you mean 'bb'"),
        ("a,b,b\n1,2,3\n", "More than one column"),
    ],
)
def test_a_faulty_file_is_named_with_its_fault(read, saved, content, message):
    with pytest.raises(DataError, match=f"data.csv: .*{message}"):
        read(saved(content), ["a", "b"])


def test_a_truncated_archive_is_refused(read, saved):
    whole = gzip.compress("".join(f"{n},{n * n}\n" for n in range(999)).encode())
    with pytest.raises(DataError, match="cut short"):
        read(saved(whole[:-200], "data.csv.gz"), ["a"])


def test_a_wrong_path_or_option_is_explained(read, saved, tmp_path):
    saved(CLEAN)
    with pytest.raises(DataError, match=r"Did you mean 'data\.csv'"):
        read(File(tmp_path / "date.csv"), ["y"])
    with pytest.raises(DataError, match="sheet has no meaning"):
        read(saved(CLEAN, sheet="First"), ["y"])
    with pytest.raises(DataError, match="decimal must be"):
        File("data.csv", decimal=";")


def test_a_named_encoding_is_used(read, saved):
    file = saved("y,город\n1,Пермь".encode("koi8-r"), encoding="koi8-r")
    assert read(file, ["город"]).iloc[0, 0] == "Пермь"
    with pytest.raises(DataError, match="encoding="):
        read(File(file.path, encoding="utf-8"), ["y"])


@pytest.mark.parametrize("wanted", [[], ["y"], ["y", "absent"]])
def test_the_header_is_found_with_or_without_names(saved, wanted):
    file = saved("A study of many fine things\n\n" + VARIANTS["decimal commas"])
    assert column_names(file, wanted) == ["city", "t", "y"]


def test_an_exact_name_wins_and_is_not_shared():
    assert Wanted(["x", "X"]).match(["X", "x"]) == {"x": "x", "X": "X"}
    with pytest.raises(DataError, match="More than one"):
        Wanted(["age"]).match(["AGE", "Age"])
    with pytest.raises(DataError, match="no column 'x'"):
        Wanted(["x", "X"]).match(["X"])


def test_utf16_without_its_mark_asks_for_the_encoding(read, tmp_path):
    (path := tmp_path / "data.csv").write_text("x,y\n1,2\n", encoding="utf-16-le")
    with pytest.raises(DataError, match="name the encoding"):
        read(File(path), ["x"])
    assert read(File(path, encoding="utf-16-le"), ["x"])["x"].tolist() == [1]


@pytest.mark.parametrize(
    ("second", "apart"), [('"cut short', 1), ('"cut short', 500), ('5"', 500), ('"', 60_000)]
)
def test_two_stray_quotes_do_not_swallow_the_rows_between(read, saved, second, apart):
    notes = ["ok", '"cut short', *["ok"] * (apart - 1), second, "ok"]
    with pytest.raises(DataError, match="Row 3 opens a quote"):
        read(saved("a,b,note\n" + "".join(f"1,2,{note}\n" for note in notes)), ["a"])


def test_cells_with_line_breaks_may_span_blocks(read, saved, monkeypatch):
    monkeypatch.setattr(sheets, "_BLOCK", 64)
    rows = "".join(f'{n},"{n} Main St,\nMálaga ""old""\n"\n' for n in range(99))
    table = read(saved("a,note\n" + rows), ["a"])
    assert table["a"].to_dict() == {n + 2: n for n in range(99)}


def test_spelling_counts_where_numbers_give_way_to_codes(read, saved, monkeypatch):
    monkeypatch.setattr(sheets, "_BLOCK", 64)
    cells = ["1.1", "1.10", "None"] * 30 + ["A", "B", "C"]
    assert read(saved("a,b\n" + ",0\n".join([*cells, ""])), ["a"])["a"].tolist() == cells


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_the_first_accent_may_come_late(read, saved, encoding):
    file = saved(("a,b\n" + "Oslo,1\n" * 90_000 + "Málaga,2\n").encode(encoding))
    assert read(file, ["a"])["a"].iloc[-1] == "Málaga"


def test_row_names_without_a_heading(read, saved):
    file = saved('"a" "b"\n"1" 5 "x y"\n"2" 6 "z"\n"3" 7 "z"\n')
    assert read(file, ["a", "b"]).to_dict("list") == {"a": [5, 6, 7], "b": ["x y", "z", "z"]}


def test_an_option_or_path_that_cannot_be_one(read):
    with pytest.raises(DataError, match=r"encoding.*1252"):
        File("data.csv", encoding=1252)
    with pytest.raises(DataError, match="too long"):
        read("a" * 300 + ".csv", ["a"])


@pytest.mark.parametrize("spelling", ["NA", "NaN"])
def test_missing_cells_among_numbers_are_counted(saved, spelling):
    table = open_source(saved(f"a,b\n1.5,1\n{spelling},2\n,3\n")).table(["a"])
    assert table.info["a"].notes("a") == [f"In a, 1 cell was read as missing: '{spelling}'."]
