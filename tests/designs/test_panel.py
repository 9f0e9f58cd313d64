import numpy as np
import pandas as pd
import pytest

import causalgraph as cg
from tests.simulations.panels import DESIGN, parallel, surveys

pytestmark = pytest.mark.filterwarnings("ignore::causalgraph.errors.CausalGraphWarning")
each_method = pytest.mark.parametrize(
    "method", ["diff_in_diff", "synthetic_control", "synthetic_did"]
)
DATA = parallel(0, 2, 6, 12, (9,))
MONTHS = pd.date_range("2019-06-15", periods=12, freq=pd.DateOffset(months=1))
QUARTERS = pd.period_range("2019Q3", periods=12, freq="Q")
NAMES = [f"Q{i + 1}" for i in range(12)]


def numbers(data, method=None, **options):
    effect = cg.estimate(DESIGN, data, method, **options)
    return [effect.value, effect.se, *effect.ci, *effect.events.value, *effect.events.index]


def timed(times):
    return DATA.assign(time=pd.Series(times).take(DATA.time).array).iloc[::-1]


@pytest.mark.parametrize(
    "times",
    [
        MONTHS,
        MONTHS.tz_localize("Europe/Paris"),
        MONTHS.date,
        MONTHS - MONTHS[0],
        MONTHS.strftime("%Y-%m-%d"),
        MONTHS.strftime("%d/%m/%Y"),
        MONTHS.strftime("%b %Y"),
        MONTHS.strftime("%Y-%m"),
        pd.Categorical(MONTHS.strftime("%b %Y"), ordered=True),
        QUARTERS,
        QUARTERS.astype(str),
        QUARTERS.strftime("Q%q %Y"),
        [str(i) for i in range(12)],
        pd.Categorical(NAMES, NAMES, ordered=True),
        pd.Categorical(MONTHS.month, MONTHS.month, ordered=True),
        pd.array(range(12), "Int64"),
        2000 + np.arange(12) / 4,
        np.arange(12) ** 2,
    ],
    ids=lambda times: str(times[1]),
)
def test_times_of_every_kind_give_the_same_result(times):
    assert numbers(timed(times)) == pytest.approx(numbers(DATA))


@pytest.mark.parametrize(
    "times",
    [
        NAMES,
        pd.Categorical(NAMES),
        pd.Categorical(NAMES, ordered=True),
        MONTHS.strftime("%B"),
        pd.Categorical(MONTHS.strftime("%B"), ordered=True),
        [f"2020.{i + 1}" for i in range(12)],
        [*range(11), "last"],
    ],
)
def test_text_is_never_taken_in_alphabetical_order(times):
    with pytest.raises(cg.DataError, match="order"):
        numbers(timed(times))


def test_uneven_times_are_noted():
    assert "unevenly" in repr(cg.estimate(DESIGN, timed(np.arange(12) ** 2)))
    assert "unevenly" not in repr(cg.estimate(DESIGN, timed(MONTHS)))


@each_method
def test_order_labels_spellings_and_units_never_matter(method):
    other = DATA.sample(frac=1, random_state=1).set_axis([7] * len(DATA))
    other = other.assign(unit=other.unit.map(dict(enumerate("hbgcfdea"))), y=other.y + 1e6)
    other["t"] = other.t.map({0: "No", 1: "YES"})
    before = other.copy()
    assert numbers(other, method) == pytest.approx(numbers(DATA, method), abs=1e-6)
    pd.testing.assert_frame_equal(other, before)


def test_the_treated_level_can_be_named():
    data = DATA.assign(t=DATA.t.map({0: "red", 1: "blue"}))
    assert numbers(data, treated="blue") == numbers(data, control="red") == numbers(DATA)
    with pytest.raises(cg.DataError, match="Which is treated"):
        numbers(data)


def test_a_file_with_dates(tmp_path):
    timed(MONTHS).to_csv(tmp_path / "panel.csv")
    assert numbers(tmp_path / "panel.csv") == pytest.approx(numbers(DATA))


def at(unit, time):
    return (DATA.unit == unit) & (DATA.time == time)


@each_method
@pytest.mark.parametrize(
    ("data", "message"),
    [
        (pd.concat([DATA, DATA[at(3, 4)]]), "repeated: unit = 3 has 2 rows for time = 4"),
        (DATA.assign(t=DATA.t.mask(at(1, 11), 0)), "switches off .* unit = 1 at time = 11"),
        (DATA.assign(t=DATA.t * DATA.time), "on or off"),
        (DATA.assign(t=DATA.unit < 2), "treated from the start"),
        (DATA.assign(t=DATA.time > 5), "another unit stays untreated"),
        (DATA.assign(t=0), "only one level"),
        (DATA.assign(y=DATA.y.mask(at(3, 4))), r"missing values in y \(1\)"),
        (DATA.assign(y=DATA.y.mask(at(3, 4), np.inf)), "infinite"),
        (DATA.assign(unit=DATA.unit.mask(at(3, 4))), r"missing values in unit \(1\)"),
        (DATA.assign(time=DATA.time.mask(at(3, 4))), r"missing values in time \(1\)"),
        (DATA.rename(columns={"time": "Time"}), "Did you mean 'Time'"),
        (DATA.iloc[:0], "no rows"),
    ],
)
def test_bad_panels_are_refused_by_name(data, message, method):
    with pytest.raises(cg.DataError, match=message):
        numbers(data, method)


def test_repeated_rows_are_cross_sections_only_if_they_are_usual_and_differ():
    stray = pd.concat([DATA, DATA[at(3, 4) | at(5, 2)].assign(y=0.0)])
    declared = cg.Panel("unit", "time", "t", "y", cross_sections=True)
    for data in (stray, pd.concat([DATA, DATA])):
        with pytest.raises(cg.DataError, match="cross_sections=True"):
            numbers(data)
        assert cg.estimate(declared, data).n == len(data)
        assert numbers(data.drop_duplicates(["unit", "time"])) == numbers(DATA)
    with pytest.raises(cg.DataError, match="are repeated"):
        cg.estimate(cg.Panel("unit", "time", "t", "y", cross_sections=False), surveys(0))
    with pytest.raises(cg.MethodError, match="True or False"):
        cg.Panel("unit", "time", "t", "y", cross_sections="no")


def test_a_treatment_that_splits_a_group_is_refused_and_its_parts_serve_as_units():
    data = surveys(0).assign(eligible=lambda d: d.index % 2, t=lambda d: d.t * d.eligible)
    with pytest.raises(cg.DataError, match="a unit of their own"):
        numbers(data)
    assert cg.estimate(DESIGN, data.assign(unit=2 * data.unit + data.eligible)).n == len(data)


def test_people_seen_once_are_told_to_name_their_group():
    data = surveys(0).assign(unit=lambda d: d.index)
    with pytest.raises(cg.DataError, match="the unit is their group"):
        numbers(data)


def test_the_advice_of_other_refusals_works():
    switching = DATA.assign(t=DATA.t.mask(at(1, 11), 0))
    assert cg.estimate(DESIGN, switching[~at(1, 11)]).n == len(DATA) - 1
    assert numbers(switching.assign(t=switching.groupby("unit").t.cummax())) == numbers(DATA)
    parts = DATA.assign(state=DATA.unit // 2)
    with pytest.raises(cg.MethodError, match="make the clusters the units"):
        numbers(parts, "synthetic_control", cluster="state")
    assert cg.estimate(cg.Panel("state", "time", "t", "y"), parts, "synthetic_control").n == 96
    assert cg.estimate(DESIGN, parts, cluster="state").n == 96


def test_times_that_units_do_not_share_are_refused_at_once():
    data = parallel(0)
    with pytest.raises(cg.DataError, match="make no panel"):
        numbers(data.assign(time=data.time + data.unit / 1000))


@each_method
def test_units_treated_from_the_start_are_left_out(method):
    data = DATA.assign(t=DATA.t.mask(DATA.unit == 7, 1))
    with pytest.warns(cg.CausalGraphWarning, match=r"1 unit \(7\) treated from the start"):
        effect = cg.estimate(DESIGN, data, method)
    assert (effect.n, effect.n_dropped) == (84, 12)
    assert numbers(data, method) == pytest.approx(numbers(DATA[DATA.unit != 7], method))


@pytest.mark.parametrize("time", [8, 9])
def test_a_start_that_a_gap_hides_is_not_guessed(time):
    assert numbers(DATA[~at(1, time)]) == pytest.approx(numbers(DATA[DATA.unit != 1]))


def test_a_row_without_its_outcome_still_tells_the_start():
    effect = cg.estimate(DESIGN, DATA.assign(y=DATA.y.mask(at(1, 9))), missing="drop")
    assert effect.events.units.loc[0:].tolist() == [1, 2, 2]
    assert effect.n_dropped == 1


def test_rows_without_a_unit_go_when_asked():
    data = DATA.assign(unit=DATA.unit.astype(str).mask(at(3, 4), " "))
    assert numbers(data, missing="drop") == pytest.approx(numbers(DATA[~at(3, 4)]))


def test_a_weight_of_zero_leaves_the_unit_out():
    data = DATA.assign(w=(DATA.unit != 4) * 2.0)
    assert numbers(data, weights="w") == pytest.approx(numbers(DATA[DATA.unit != 4]))


@pytest.mark.parametrize("keyword", ["weights", "cluster", "by"])
def test_columns_that_belong_to_units_may_not_change(keyword):
    with pytest.raises(cg.DataError, match="'era' changes within unit"):
        numbers(DATA.assign(era=1 + DATA.time // 6), **{keyword: "era"})


@each_method
@pytest.mark.parametrize("option", [{"scale": "ratio"}, {"missing": "weight"}, {"target": "ate"}])
def test_keywords_without_meaning_are_refused(option, method):
    with pytest.raises(cg.MethodError, match=next(iter(option))):
        numbers(DATA, method, **option)
