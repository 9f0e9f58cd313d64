"""Policy trees, against simulated truth and brute force."""

import json
import pickle
from itertools import product

import numpy as np
import pandas as pd
import pytest

import causalgraph as cg
from causalgraph.data.block import Block
from causalgraph.targeting.columns import Column
from causalgraph.targeting.policy import Split, _Search
from tests.simulations.targeting import ESTIMAND, study, true_gain

pytestmark = pytest.mark.filterwarnings("ignore:.* of the rows (lie|have almost)")


@pytest.fixture(scope="module")
def found():
    return cg.heterogeneity(cg.estimate(ESTIMAND, study("corner", 4000)))


def test_the_rules_find_the_corner_that_benefits(found):
    policy, new = found.policy(cost=1), study("corner", 5000, seed=1)
    assert (policy.assign(new) == (new.effect > 1)).mean() > 0.97
    assert len(policy.rules) == 3 and "region is south or west" in " ".join(policy.rules)
    assert policy.over_everyone.ci[0] > 0.5
    assert len(found.policy(1, depth=1).rules) == 2 and len(found.policy(1, depth=4).rules) == 3


def test_nobody_is_treated_if_it_costs_too_much(found):
    policy = found.policy(cost=5)
    assert policy.rules == ("Give everyone t = 0.",) and policy.ci == (0, 0)
    assert list(policy.assign(pd.DataFrame({"a": [1, None]}))) == [0, 0]


def test_the_interval_covers_the_gain_on_new_rows():
    new, errors, sizes = study("line", 20_000, seed=100), [], []
    for seed in range(30):
        policy = cg.heterogeneity(cg.estimate(ESTIMAND, study("line", 600, seed))).policy(1)
        errors.append((policy.value - true_gain(policy, new, 1)) / (policy.se + 1e-9))
        sizes.append(len(policy.rules))
    assert (np.abs(errors) < 2).sum() >= 26 and abs(np.mean(errors)) < 0.5
    assert np.mean(sizes) < 2.4  # two rules are all that a line needs


def test_two_levels_are_searched_exactly():
    rng = np.random.default_rng(0)
    block = Block.of({name: rng.random(400) for name in "xy"}, 400)
    columns = [Column(name, (), (0, 1), "", {}, (), None) for name in "xy"]
    splits = [Split(column, cut) for column in columns for cut in (0.25, 0.5, 0.75)]
    # No single question gains anything.
    rewards = rng.normal(size=(3, 400)) + [[0], [2], [-2]] * np.sign(
        (block.columns["x"] - 0.5) * (block.columns["y"] - 0.5)
    )
    leaves = _Search(splits, block, rewards, 0).grow(np.ones(400, bool), 2)
    best = max(
        sum(rewards[:, rows].sum(axis=1).max() for rows in (a & b, a & ~b, ~a & c, ~a & ~c))
        for a, b, c in product([each.holds(block) for each in splits], repeat=3)
    )
    assert sum(rewards[each.arm, each.holds(block)].sum() for each in leaves) == pytest.approx(best)


def test_it_chooses_among_several_arms():
    rng, rows = np.random.default_rng(0), study("even", 6000)
    rows["t"] = rng.choice(["none", "mail", "call"], 6000)
    mail, call = (rows.t == "mail") * 2 * (rows.a > 0), (rows.t == "call") * 5 * (rows.b > 0)
    rows["y"] = rows.a + mail + call + rng.normal(size=6000)
    found = cg.heterogeneity(cg.estimate(ESTIMAND, rows, treated="mail", control="none"))
    policy = found.policy({"mail": 1, "Call": 2})
    new = pd.DataFrame({"a": [-1, 1, -1, 1], "b": [-1, -1, 1, 1], "c": 0, "region": "west"})
    assert list(policy.assign(new)) == ["none", "mail", "call", "call"]
    assert abs(policy.value - 1.75) < 3 * policy.se
    assert np.allclose(found.predict(new, treated="call").value, [0, 0, 5, 5], atol=0.3)
    with pytest.raises(cg.MethodError, match="one for each level"):
        found.policy({"mail": 1})


@pytest.mark.parametrize(
    ("column", "words"),
    [
        (lambda a: a > 0, "a is 1,"),
        (
            lambda a: pd.Timestamp("2024-01-01") + pd.to_timedelta(np.ceil(a), "D"),
            "after 2024-01-01,",
        ),
        (lambda a: pd.to_timedelta(np.ceil(a) + 7, "D"), "a is above 7 days,"),
    ],
)
def test_rules_speak_of_flags_dates_and_durations(column, words):
    rows = study("corner", 1500)
    rows = rows.assign(a=column(rows.a))
    policy = cg.heterogeneity(cg.estimate(ESTIMAND, rows), "a").policy(0.5)
    assert words in policy.rules[1] and policy.assign(rows)[rows.effect > 0].all()


def test_a_row_that_the_rules_cannot_read_is_not_treated(found):
    with pytest.warns(cg.OverlapWarning, match="They are given t = 0"):
        given = found.policy(1).assign(pd.DataFrame({"a": 1, "region": ["West", "east", None]}))
    assert list(given) == [1, 0, 0]


@pytest.mark.parametrize(
    "keywords", [{"cost": "1"}, {"cost": np.nan}, {"depth": 9}, {"depth": 1.5}]
)
def test_bad_options_are_refused(found, keywords):
    with pytest.raises(cg.MethodError, match=next(iter(keywords))):
        found.policy(**keywords)


def test_a_policy_pickles_prints_and_converts(found):
    policy, new = found.policy(1), study("corner", 50)
    loaded = pickle.loads(stored := pickle.dumps(policy))
    assert len(stored) < 5000 and loaded.assign(new).equals(policy.assign(new))
    assert "over treating nobody" in str(loaded)
    assert json.loads(json.dumps(policy.to_dict()))["rules"] == list(policy.rules)
