"""scikit-learn estimators as people compose them."""

import pytest
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.ensemble import (
    ExtraTreesRegressor,
    HistGradientBoostingRegressor,
    StackingClassifier,
    StackingRegressor,
)
from sklearn.linear_model import LinearRegression, LogisticRegression, RidgeCV
from sklearn.model_selection import GridSearchCV, RandomizedSearchCV, ShuffleSplit
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler

import causalgraph as cg
from tests.simulations.studies import SIMULATED

NUMBERS = ["a", "b", "c", "flag"]
SELECTIONS = {
    "a category by name": make_column_transformer(
        (OneHotEncoder(), ["group"]), remainder="passthrough"
    ),
    "a category by dtype": make_column_transformer(
        (OneHotEncoder(), make_column_selector(dtype_include="category")), remainder="passthrough"
    ),
    "an indicator by name": FunctionTransformer(
        lambda x: x[[*NUMBERS, "group_north", "group_east"]]
    ),
    "by position": FunctionTransformer(lambda x: x[:, :-1]),
}


@pytest.fixture
def data(data):
    return data.assign(group=data["group"].cat.rename_categories(["north", "east", "west"]))


def value(data, method, **options):
    return cg.estimate(SIMULATED, data, method, **options).value


@pytest.mark.parametrize("name", SELECTIONS)
def test_a_pipeline_may_select_its_columns(data, name):
    selecting = cg.DoublyRobust(cg.Logit(), make_pipeline(SELECTIONS[name], LinearRegression()))
    plain = cg.DoublyRobust(cg.Logit(), LinearRegression())
    assert value(data, selecting) == pytest.approx(value(data, plain))


def test_stacks(data):
    score = StackingClassifier([("logit", LogisticRegression())], cv=2)
    outcome = StackingRegressor([("line", LinearRegression())], cv=2)
    found = value(data, cg.DoublyRobust(score, outcome, folds=2))
    assert found == pytest.approx(value(data, None), abs=0.05)


def test_weights_reach_the_last_step_of_a_searched_pipeline(data):
    data["w"] = 0.2 + (data["y"] > 1)
    pipeline = make_pipeline(StandardScaler(), LinearRegression())
    search = GridSearchCV(pipeline, {"standardscaler__with_std": [True]}, cv=2)
    found, expected = (
        value(data, cg.Regression(each), weights="w") for each in (search, LinearRegression())
    )
    assert found == pytest.approx(expected)


@pytest.mark.parametrize(
    "learner",
    [
        RidgeCV([1, 30, 100, 300], cv=ShuffleSplit(1, test_size=10)),
        RandomizedSearchCV(
            Pipeline([("last", LinearRegression())]),
            {"last": [ExtraTreesRegressor(2)]},
            n_iter=1,
            cv=2,
        ),
    ],
)
def test_inner_splitters_and_candidates_follow_the_seed(data, learner):
    method = cg.DoublyRobust(cg.Logit(), learner, folds=2)
    assert len({value(data[:400], method) for _ in range(3)}) == 1


class Counts(HistGradientBoostingRegressor):
    fits = 0

    def fit(self, x, y):
        Counts.fits += 1
        return super().fit(x, y)


def test_the_draws_of_a_check_fit_no_learner(data):
    effect = cg.estimate(SIMULATED, data, cg.DoublyRobust(outcome=Counts(max_iter=20), folds=2))
    before = Counts.fits
    assert cg.refute(effect, [cg.checks.PlaceboTreatment(draws=20)]).passed
    assert Counts.fits == before == 4
