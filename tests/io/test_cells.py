import pandas as pd
import pytest

from causalgraph.errors import DataError
from causalgraph.io import File


@pytest.fixture
def column(read, tmp_path):
    def cells_of(cells, separator=",", beside="1", identifiers=(), **options):
        rows = [f"x{separator}other", *(f'"{cell}"{separator}{beside}' for cell in cells)]
        (tmp_path / "data.csv").write_text("\n".join(rows), encoding="utf-8")
        file = File(tmp_path / "data.csv", encoding="utf-8", **options)
        x = read(file, ["x"], identifiers=identifiers)["x"]
        return [None if pd.isna(cell) else cell for cell in x]

    return cells_of


@pytest.mark.parametrize(
    ("cells", "numbers"),
    [
        (["+1", " 2.5 ", "1E-2", ".5"], [1, 2.5, 0.01, 0.5]),
        (["1,234.5", "1,234"], [1234.5, 1234]),
        (["1.234,5", "1.234"], [1234.5, 1234]),
        (["1,234,567", "1,234"], [1234567, 1234]),
        (["0,123", "1,234"], [0.123, 1.234]),
        (["1 234 567 890", "1'234", "1\N{NARROW NO-BREAK SPACE}234"], [1234567890, 1234, 1234]),
        (["\N{MINUS SIGN}2", "(3.5)", "\N{FULLWIDTH DIGIT ONE}"], [-2, -3.5, 1]),
        (["\N{EN DASH}2", "3.5-"], [-2, -3.5]),
        (["$1,200.50", "-$3"], [1200.5, -3]),
        (["12.5%", "7 %"], [0.125, 0.07]),
        (["1", "", "NA", "n/a", ".", "NULL", "#N/A", "None", "-", "?"], [1] + [None] * 9),
    ],
)
def test_spellings_of_numbers(column, cells, numbers):
    assert column(cells) == numbers


@pytest.mark.parametrize(
    ("cell", "separator", "beside"),
    [
        ("1,234", ",", "1.5"),
        ("1,234", ";", "1"),
        ("1.234", ";", "1"),
        ("1.234", ";", "2,5"),
        ("1.234", ",", '"2,5"'),
    ],
)
def test_an_ambiguous_number_is_shown_and_an_option_settles_it(column, cell, separator, beside):
    with pytest.raises(DataError, match=rf"'{cell}' \(column 'x', row 3\).*decimal="):
        column(["7", cell], separator, beside)
    mark, other = (",", ".") if "," in cell else (".", ",")
    assert column(["7", cell], separator, beside, decimal=mark) == [7, 1.234]
    assert column(["7", cell], separator, beside, decimal=other) == [7, 1234]


def test_other_columns_show_the_decimal_mark(column):
    assert column(["1,234"], ";", "2,5") == [1.234]
    assert column(["1.234"], ";", "2.5") == [1.234]


def test_a_stated_mark_that_the_cells_contradict(column):
    with pytest.raises(DataError, match=r"'1\.5'.*decimal"):
        column(["1.5", "2.5"], decimal=",")


def test_stray_text_among_numbers_stays_for_the_caller_to_report(column):
    assert column(["1,5", "About 3", "2,5"], ";") == ["1.5", "About 3", "2.5"]
    assert column(["1", "#DIV/0!", "2"]) == ["1", "#DIV/0!", "2"]


@pytest.mark.parametrize(
    ("cells", "levels"),
    [
        (["Yes", "yes ", "Yes", "NO", "NA", "None"], ["Yes", "Yes", "Yes", "NO", None, None]),
        (["male", "male.", "male", "female"], ["male", "male", "male", "female"]),
        (["AA", "Aa", "aa"], ["AA", "Aa", "aa"]),
        (["FR", "NA", ""], ["FR", "NA", None]),
        (["None", "Mild", "NA"], ["None", "Mild", None]),
        (["+", "-"], ["+", "-"]),
        (["18-24", "25-34", "65+"], ["18-24", "25-34", "65+"]),
        (["2010-11", "2011-12", "2012-13"], ["2010-11", "2011-12", "2012-13"]),
        (["$1", "€1"], ["$1", "€1"]),
        (["TRUE", "false", ""], [True, False, None]),
        (["", "NA"], [None, None]),
    ],
)
def test_levels(column, cells, levels):
    assert column(cells) == levels


@pytest.mark.parametrize(
    ("cells", "labels"),
    [
        (["007", "7", "7 "], ["007", "7", "7"]),
        (["aB", "Ab", "c"], ["aB", "Ab", "c"]),
        (["1.1", "1.10"], ["1.1", "1.10"]),
        (["9007199254740993", "9007199254740992", ""], [2**53 + 1, 2**53, None]),
        (["1" * 30, "1" * 29 + "2"], ["1" * 30, "1" * 29 + "2"]),
    ],
)
def test_identifiers_stay_distinct(column, cells, labels):
    assert column(cells, identifiers=["x"]) == labels


@pytest.mark.parametrize(
    "spelling",
    [
        "%Y-%m-%d",
        "%Y/%m/%d",
        "%d/%m/%Y",
        "%m/%d/%Y",
        "%d.%m.%Y",
        "%m/%d/%y",
        "%d-%b-%y",
        "%d%b%Y",
        "%d %B %Y",
        "%b %d, %Y",
        "%Y-%m-%dT%H:%M:%S",
        "%d/%m/%Y %H:%M",
        "%m/%d/%Y %I:%M %p",
        "%A, %B %d, %Y",
    ],
)
def test_spellings_of_dates(column, spelling):
    dates = list(pd.to_datetime(["2024-02-01", "2023-12-31"]))
    assert column([*(date.strftime(spelling) for date in dates), "NA"]) == [*dates, None]


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["01/01/2024", "01/02/2024"], "'01/02/2024' .*row 3.* ambiguous"),
        (["13/01/2024", "01/14/2024"], "'13/01/2024'.*unlike '01/14/2024'"),
        (["2024-01-01", "2024-02-30"], "'2024-02-30'.*not a date"),
        (["2024-01-01", "2024-02-01", "soon"], "'soon'.*not a date"),
    ],
)
def test_doubtful_dates_are_shown(column, cells, message):
    with pytest.raises(DataError, match=message):
        column(cells)


@pytest.mark.parametrize("spelling", ["{} yrs", "{}kg", "{},0 kg/m²", '=""{}""'])
def test_amounts_with_one_unit_are_numbers(column, spelling):
    assert column(map(spelling.format, range(20, 40))) == list(range(20, 40))


@pytest.mark.parametrize(
    "cells",
    [
        ["10 mg", "20 mg", "40 mg"],
        [f"site {n}" for n in range(20)],
        [f"{n}{letter}" for n in range(10) for letter in "AB"],
    ],
)
def test_levels_with_digits_stay_levels(column, cells):
    assert column(cells) == cells


@pytest.mark.parametrize("separator", [",", "\t"])
def test_points_beside_hundreds_may_stand_between_thousands(column, separator):
    with pytest.raises(DataError, match=r"'1\.759'.*ambiguous"):
        column(["850", "1.759"], separator, "0.5")
    assert column(["850", "1.759"], separator, decimal=",") == [850, 1759]
    assert column(["850", "1.759"], separator, decimal=".") == [850, 1.759]
    assert column(["850", "1.759", "2.5"], separator) == [850, 1.759, 2.5]
    assert column(["850.000", "1.759"], separator) == [850, 1.759]


@pytest.mark.parametrize("spelling", ["%m/%d/%y", "%d-%b-%y", "%d.%m.%y %H:%M", "%d%b%y"])
def test_two_digit_years(column, spelling):
    dates = pd.to_datetime(["1976-01-31", "2005-02-01", "1955-03-01"])
    assert column(dates[:2].strftime(spelling)) == list(dates[:2])
    with pytest.raises(DataError, match="no century"):
        column(dates.strftime(spelling))


def test_zones(column):
    spellings = ["10:00Z", "12:00 GMT+2", "05:00:00-05:00", "3:30 PM UTC+0530", "10:00:00.0 UTC"]
    found = column(f"2024-01-31 {each}" for each in spellings)
    assert set(found) == {pd.Timestamp("2024-01-31 10:00", tz="UTC")}
    with pytest.raises(DataError, match="not a date"):
        column(["2024-01-31 10:00 CST"])


def test_codes_keep_their_spelling(column, read, tmp_path):
    assert column(["01", "10"]) == ["01", "10"]
    assert column(["1.1", "1.10", "2"]) == [1.1, 1.1, 2]
    codes = read(tmp_path / "data.csv", ["x", "other"], categorical=["x", "other"])
    assert codes.to_dict("list") == {"x": ["1.1", "1.10", "2"], "other": [1, 1, 1]}


@pytest.mark.parametrize(("rows", "levels"), [(10, 2), (100, 3)])
def test_only_a_rare_spelling_is_a_slip(column, rows, levels):
    assert len(set(column(["North", "South"] * 150 + ["north"] * rows))) == levels


@pytest.mark.parametrize(
    "forms",
    [
        ["{} kg", "{} lb"],
        ["{}%", "0.{}"],
        ["${}", "€{}"],
        ["5,{},000"],
        ["8:{}", "9:{}"],
        ["1:{} PM"],
    ],
)
def test_many_amounts_that_cannot_be_read_do_not_become_levels(column, forms):
    cells = [form.format(n) for n in range(10, 70) for form in forms]
    with pytest.raises(DataError, match="look like amounts"):
        column(cells)
    assert column(cells[:24]) == cells[:24]


@pytest.mark.parametrize(
    "forms", [["{}A", "{}B"], ["01-0{}"], ["E{}.9"], ["10{} AB", "10{} CD"], ["1.{}.3"]]
)
def test_many_codes_with_digits_stay_levels(column, forms):
    cells = [form.format(n) for n in range(10, 70) for form in forms]
    assert column(cells) == cells
