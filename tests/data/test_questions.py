"""Numbers that may not be amounts are asked about, and every answer works."""

import numpy as np
import pandas as pd
import pyreadstat
import pytest

import causalgraph as cg
from causalgraph.data import stores
from causalgraph.data.schema import Extremes

ESTIMAND = cg.identify(cg.Graph("x -> {t y}; t -> y"), "t", "y")
ROWS = 1000
pytestmark = pytest.mark.filterwarnings("ignore::causalgraph.CausalGraphWarning")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def data(rng):
    x, t = rng.normal(size=ROWS), rng.integers(2, size=ROWS)
    return pd.DataFrame({"x": x, "t": t, "y": t + x + rng.normal(size=ROWS)})


def effect(data, **keywords):
    return cg.estimate(ESTIMAND, data, cg.Regression(cg.Linear()), **keywords)


def value(data, **keywords):
    return pytest.approx(effect(data, **keywords).value)


COLUMNS = {
    "bell": lambda rng: rng.normal(50, 5, ROWS),
    "age": lambda rng: rng.integers(18, 91, ROWS),
    "income": lambda rng: rng.lognormal(10, 1, ROWS).round() * (rng.random(ROWS) < 0.8),
    "flag": lambda rng: rng.integers(2, size=ROWS),
    "likert": lambda rng: rng.integers(1, 6, ROWS),
    "float32": lambda rng: rng.normal(25, 4, ROWS).astype("float32"),
    "count": lambda rng: rng.negative_binomial(0.5, 0.05, ROWS),
    "zero-inflated": lambda rng: rng.normal(1000, 10, ROWS) * (rng.random(ROWS) < 0.3),
    "top-coded": lambda rng: np.minimum(rng.lognormal(10.5, 0.7, ROWS).round(), 99_999),
    "top-coded at its mean": lambda rng: np.where((v := rng.lognormal(size=ROWS)) > 5, 8.5, v),
    "heavy-tailed": lambda rng: rng.standard_cauchy(ROWS),
    "signs": lambda rng: rng.integers(-1, 2, ROWS),
    "event time": lambda rng: rng.integers(-1, 15, ROWS),
    "nine points": lambda rng: rng.integers(1, 10, ROWS),
    "doses": lambda rng: rng.choice([0, 1, 10, 100], ROWS),
}


@pytest.mark.parametrize("role", ["x", "y"])
@pytest.mark.parametrize(
    ("kind", "codes", "rows"),
    [
        ("bell", [-999], 1),
        ("bell", [997, 998, 999], 30),
        ("bell", [-9, 9999], 30),
        ("bell", [12345], 30),
        ("age", [99], 30),
        ("age", [-1], 30),
        ("income", [-9, -8], 30),
        ("income", [9_999_999], 30),
        ("flag", [9], 1),
        ("flag", [-1], 30),
        ("likert", [8, 9], 30),
        ("likert", [-1], 30),
        ("float32", [999.9], 30),
    ],
)
def test_a_far_code_is_asked_about(data, rng, role, kind, codes, rows):
    clean = data.assign(**{role: COLUMNS[kind](rng)})
    coded = clean.copy()
    coded.loc[: rows - 1, role] = np.resize(codes, rows).astype(clean[role].dtype)
    with pytest.raises(cg.DataError) as asked:
        effect(coded, missing="drop")
    assert f"missing_codes={ {role: codes} }" in str(asked.value)
    answered = effect(coded, missing_codes={role: codes}, missing="drop")
    assert (answered.value, answered.n) == (value(clean[rows:]), ROWS - rows)
    assert any(note.startswith(f"In {role}, {rows} cell") for note in answered.notes)
    assert effect(coded, amounts=[role]).n == ROWS


@pytest.mark.parametrize("kind", COLUMNS)
def test_ordinary_columns_are_not(data, rng, kind):
    assert effect(data.assign(x=COLUMNS[kind](rng), y=COLUMNS[kind](rng))).n == ROWS


def test_extremes_add_up_to_those_of_the_whole(rng):
    numbers = rng.standard_t(2, 150_000).round(1)
    values, counts = np.unique(numbers, return_counts=True)
    parts = sum(map(Extremes.of, np.split(numbers, [5, 9000])), Extremes())
    for found in (Extremes.of(numbers), parts):
        assert found.values.tolist() == [*values[:16], *values[-16:]]
        assert found.counts.tolist() == [*counts[:16], *counts[-16:]]


def test_a_stream_is_asked_and_answered_alike(data, tmp_path, monkeypatch):
    monkeypatch.setattr(stores, "MOST_LOADED_ROWS", 10)
    coded = data.assign(y=data["y"].mask(data.index % 50 == 0, -99), part=data.index % 3)
    coded.to_parquet(tmp_path, partition_cols=["part"])
    with pytest.raises(cg.DataError, match="-99 in 20 rows"):
        effect(tmp_path)
    keywords = {"missing_codes": {"y": -99}, "missing": "drop"}
    found, expected = effect(tmp_path, **keywords), effect(coded, **keywords)
    assert (found.value, found.notes) == (pytest.approx(expected.value), expected.notes)


@pytest.mark.parametrize("code", ["9999-12-31", "1900-01-01"])
def test_a_date_that_stands_for_none(data, code):
    days = pd.Timestamp("2020-01-01") + pd.to_timedelta((99 * data["x"]).round(), "D")
    typed = data.assign(x=days.dt.strftime("%Y-%m-%d").mask(data.index < 9, code))
    with pytest.raises(cg.DataError, match=code):
        effect(typed)
    found = effect(typed, missing_codes={"x": [code]}, missing="drop")
    assert found.value == value(data.assign(x=days)[9:])


def test_numbered_arms_are_levels_or_a_dose(data, rng):
    data["t"] = rng.integers(1, 4, ROWS)
    data["y"] = data["t"] ** 2 + data["x"]
    with pytest.raises(cg.DataError, match=r"1, 2 and 3.*treated=2 and control=1.*amounts"):
        effect(data)
    assert effect(data, treated=2, control=1).value == pytest.approx(3)
    assert effect(data, amounts="t").value == pytest.approx(4, abs=0.1)
    assert effect(data.assign(t=10 * data["t"])).value == pytest.approx(0.4, abs=0.01)


@pytest.mark.parametrize("code", [9, -1, 2, 5, 0.5])
def test_a_stray_value_does_not_make_a_dose(data, code):
    stray = data.assign(t=data["t"].mask(data.index < 50, code))
    with pytest.raises(cg.DataError, match=rf"missing_codes=\{{'t': \[{code}\]"):
        effect(stray)
    assert effect(stray, missing_codes={"t": [code]}, missing="drop").value == value(data[50:])


@pytest.mark.parametrize(("other", "event"), [(1, 2), (2, 1), ("Alive", "Dead")])
def test_a_ratio_needs_the_event(data, other, event):
    coded = data.assign(y=np.where(data["y"] > 1, event, other))
    with pytest.raises(cg.DataError, match="Which is the event"):
        effect(coded, scale="ratio")
    found = effect(coded, scale="ratio", event=event)
    assert found.value == value(data.assign(y=data["y"] > 1), scale="ratio")
    assert f"The event is y = {event}." in found.notes


def test_the_event_may_be_any_level_that_is_there(data):
    flag = data.assign(y=(data["y"] > 1) * 1)
    assert -effect(flag, event=0).value == value(flag)
    assert effect(flag.assign(y=flag["y"] + 1)).value == value(flag)
    with pytest.raises(cg.DataError, match="no level 'dead'"):
        effect(flag, event="dead")
    three = flag.assign(y=flag["y"].map({0: "Alive", 1: "Dead"}).mask(flag.index < 99, "Lost"))
    with pytest.raises(cg.DataError, match="two levels"):
        effect(three, event="Dead")
    found = effect(three, event="dead", missing_codes={"y": ["Lost"]}, missing="drop")
    assert found.value == value(flag[99:])
    merged = flag.assign(y=three["y"] == "Dead")
    assert effect(three, event="Dead", categorical=["y"]).value == value(merged)


def test_many_whole_numbers_as_text(data):
    ages = data.assign(x=(45 + 12 * data["x"]).round().astype(int))
    with pytest.raises(cg.DataError, match="'x' holds many different whole numbers"):
        effect(ages.astype({"x": str}))
    assert effect(ages.astype({"x": str}), amounts=["x"]).value == value(ages)
    codes = data.assign(x=data.index % 25)
    assert effect(codes.astype({"x": str})).value == value(codes, categorical=["x"])


@pytest.fixture(params=["dta", "sav"])
def labelled(request, tmp_path):
    def save(frame, **labels):
        path = tmp_path / f"data.{request.param}"
        getattr(pyreadstat, f"write_{request.param}")(frame, path, variable_value_labels=labels)
        return path

    return save


def test_a_labelled_treatment_follows_its_labels_or_asks(data, labelled):
    flipped = data.assign(t=1 - data["t"])
    assert effect(labelled(flipped, t={0: "Treated", 1: "Control"})).value == value(data)
    assert effect(labelled(data, t={0: "No", 1: "Yes"})).value == value(data)
    with pytest.raises(cg.DataError, match="Which is treated"):
        effect(labelled(data.assign(t=2 - data["t"]), t={1: "Treated"}))
    path = labelled(flipped, t={0: "Behandelt", 1: "Vergleich"})
    with pytest.raises(cg.DataError, match="Which is treated"):
        effect(path)
    assert effect(path, treated=0).value == value(data)
    found = effect(path, treated="Behandelt")
    assert found.value == value(data)
    assert cg.refute(found).passed


@pytest.mark.parametrize(("code", "label"), [(91, "Weiß nicht"), (0, "IAP"), (999, "999. DK")])
def test_a_labelled_code_is_no_amount_whatever_its_words(data, rng, labelled, code, label):
    data["x"] = COLUMNS["age"](rng)
    path = labelled(data.assign(x=data["x"].mask(data.index < 9, code)), x={code: label})
    with pytest.raises(cg.DataError, match=label):
        effect(path)
    for answer in (code, label):
        assert effect(path, missing_codes={"x": [answer]}, missing="drop").value == value(data[9:])


@pytest.mark.parametrize(
    ("kind", "labels"),
    [("age", {90: "90 und älter"}), ("likert", {1: "Low", 5: "High"}), ("income", {0: "None"})],
)
def test_labelled_ends_of_a_scale_are_amounts(data, rng, labelled, kind, labels):
    data["x"] = COLUMNS[kind](rng)
    assert effect(labelled(data, x=labels)).value == value(data)


def test_a_labelled_scale_can_be_used_as_numbers(data, rng, labelled):
    data["y"] = COLUMNS["likert"](rng)
    path = labelled(data, y=dict(enumerate("abcde", 1)))
    with pytest.raises(cg.DataError, match=r"amounts=\['y'\]"):
        effect(path)
    assert effect(path, amounts=["y"]).value == value(data)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"missing_codes": {"z": [9]}}, "no column 'z'"),
        ({"missing_codes": [9]}, "by column"),
        ({"amounts": ["x"], "categorical": ["x"]}, "both"),
        ({"amounts": 3}, "column names"),
        ({"event": [1, 2]}, "one level"),
    ],
)
def test_senseless_answers_are_refused(data, keywords, message):
    with pytest.raises(cg.CausalGraphError, match=message):
        effect(data, **keywords)


def test_text_codes_that_are_one_number_are_asked_about(data, rng):
    item = rng.integers(3, size=ROWS)
    coded = data.assign(x=np.array(["1.1", "1.10", "2.5"])[item], y=data["y"] + 5 * item)
    with pytest.raises(cg.DataError, match=r"both '1\.1' and '1\.10'"):
        effect(coded)
    assert effect(coded, categorical=["x"]).value == value(coded.assign(x=item), categorical=["x"])
    assert effect(coded, amounts=["x"]).value == value(coded.astype({"x": float}))
    distinct = coded.replace({"x": {"1.10": "1.20"}})
    assert effect(distinct).value == value(distinct.astype({"x": float}))


def test_the_lines_for_a_study_file_and_the_command_line_hold_every_code(data):
    data.loc[:9, "x"], data.loc[10:19, "x"], data.loc[20:29, "y"] = -999, -998, 9999
    with pytest.raises(cg.DataError) as refusal:
        effect(data)
    assert 'missing_codes = { "y" = [9999], "x" = [-999, -998] }' in str(refusal.value)
    assert "--missing-code y=9999 --missing-code x=-999 --missing-code x=-998" in str(refusal.value)
