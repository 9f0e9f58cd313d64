import re
import sys
from dataclasses import MISSING, fields
from pathlib import Path

import pytest

import causalgraph as cg
from causalgraph.estimators.methods import METHOD_NAMES, method_class
from causalgraph.refutation.refute import CHECK_NAMES, check_class
from causalgraph.study import built
from causalgraph.study.file import LEARNERS, MODEL_READERS, read_model, read_study
from causalgraph.values import plain


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('categorial = ["x0"]', "'categorial' is not known. Did you mean 'categorical'?"),
        ('[[estimates]]\nmethod = "weighting"', "Did you mean 'estimate'?"),
        ('[[estimate]]\n[[estimate]]\ntaget = "att"', "estimate 2: The key 'taget' is not known."),
        ('[[estimate]]\nmethod = "weigthing"', "Did you mean 'weighting'?"),
        ('[[estimate]]\nmethod = "weighting"\ntrimm = 0.1', "Did you mean 'trim'?"),
        ('[[estimate]]\nmethod = "regression"\ntrim = 0.1', "'trim' is not known"),
        ('[[estimate]]\npropensity = {model = "stepwize"}', "Did you mean 'stepwise'?"),
        ('[[estimate]]\npropensity = {model = "logit", term = []}', "Did you mean 'terms'?"),
        ('[[estimate]]\npropensity = {terms = ["x0"]}', 'such as { model = "name" }'),
        ('[[estimate]]\noutcome = {model = "Ridge", alpah = 1}', "Did you mean 'alpha'?"),
        ('[[estimate]]\noutcome = {model = "this.s"}', "The model 'this.s' is not known"),
        ('[[estimate]]\nfolds = "3"', 'folds = "3" has the wrong type, where an integer'),
        ('[[estimate]]\nmethod = "regression"\npooled = "no"', "where a boolean is needed"),
        ('[[estimate]]\ntarget = "atx"', "'atx' is not known"),
        ('[[estimate]]\nmethod = "two_stage"', "cannot estimate a backdoor estimand"),
        ('[[estimate]]\ndata = "other.csv"', "Move it to the top"),
        ('[[estimate]]\nname = "a"\n[[estimate]]\nname = "a"', "Two estimates are named 'a'"),
        ("level = 95", "level must lie between 0 and 1"),
        ("level = nan", "level must lie between 0 and 1"),
        ("seed = true", "seed = true has the wrong type"),
        ("categorical = [1]", "where a string is needed"),
        ("estimate = 3", "estimate = 3 has the wrong type"),
        ('checks = ["subsets"]', "Did you mean 'subset'?"),
        ('checks = [{check = "subset", draw = 9}]', "Did you mean 'draws'?"),
        ('checks = ["negative_control"]', "It lacks 'column'"),
        ('sensitivity = {benchmarks = "x0"}', "Did you mean 'benchmark'?"),
        ('adjust = ["x0"]', "t <- x1 -> y"),
        ('latent = ["x0"]', "not identified"),
        ('[design]\nrunning = "x0"', "takes the place of the graph"),
        ("title = no quotes", "line 6"),
        ('title =\xa0"x"\n', r"title =\xa0"),
        ("treated = [1]", "treated = [1] has the wrong type"),
        ("trim = 0.1", "belong in an [[estimate]] table"),
        ('title = "C:\\Users"', "backslash"),
        ("title = " + "[" * 5000, "not valid TOML"),
    ],
    ids=lambda value: value[:40],
)
def test_mistakes_are_named_before_the_data_are_opened(write, text, message):
    path = write(text)
    Path("data.csv").unlink()
    with pytest.raises(cg.CausalGraphError, match=re.escape(message)) as caught:
        read_study(path)
    assert str(caught.value).startswith("study.toml: ")
    assert "this" not in sys.modules


def test_estimates_inherit_from_the_top_and_override_it(write):
    text = """
    level = 0.9
    target = "att"
    method = "weighting"
    [[estimate]]
    propensity = { model = "stepwise", basic = ["x0"] }
    [[estimate]]
    propensity = "known"
    target = "atc"
    [[estimate]]
    method = "regression"
    outcome = "linear"
    """
    plans = read_study(write(text)).plans
    assert [plan.method for plan in plans] == [
        cg.Weighting(cg.Stepwise(["x0"])),
        cg.Weighting("known"),
        cg.Regression(cg.Linear()),
    ]
    assert [plan.keywords["target"] for plan in plans] == ["att", "atc", "att"]
    assert {plan.keywords["level"] for plan in plans} == {0.9}


def test_an_estimate_may_be_identified_in_its_own_way(write):
    text = """
    [[estimate]]
    method = "stratification"
    adjust = false
    [[estimate]]
    adjust = "minimal"
    [[estimate]]
    strategy = "instrument"
    """
    head = 'data = "d.csv"\ngraph = "z -> t -> y; p -> y; t [exposure]; y [outcome]"'
    first, second, third = read_study(write(text, head)).plans
    assert (first.estimand.adjustment, first.method.adjust) == (("p",), False)
    assert second.estimand.adjustment == ()
    assert (third.estimand.instruments, third.method) == (("z",), cg.TwoStage())


@pytest.mark.parametrize(
    "kind", [(method_class, n) for n in METHOD_NAMES] + [(check_class, n) for n in CHECK_NAMES]
)
def test_every_option_of_every_method_and_check_can_be_written(kind):
    kind = kind[0](kind[1])
    needed = {each.name: "x" for each in fields(kind) if each.default is MISSING}
    table = {each.name: plain(each.default) for each in fields(kind)} | needed
    table = {k: v["name"] if k in MODEL_READERS else v for k, v in table.items() if v is not None}
    if "ties" not in needed:
        assert built(kind, table, MODEL_READERS) == kind(**needed)


def test_every_allowed_learner_exists():
    assert [type(read_model(name)).__name__ for name in LEARNERS] == list(LEARNERS)
    assert read_model({"model": "RandomForestRegressor", "max_depth": 3}).max_depth == 3


@pytest.mark.parametrize("kind", ["", 'type = "panel"\n'])
def test_a_design_takes_the_place_of_the_graph(write, kind):
    text = f'[design]\n{kind}unit = "u"\ntime = "p"\ntreatment = "t"\noutcome = "y"'
    study = read_study(write(text, 'data = "d.csv"\n'))
    assert study.estimand == cg.Panel("u", "p", "t", "y")
    assert study.plans[0].method == cg.DiffInDiff()


@pytest.mark.parametrize("cutoff", ["2020-03-01", '"2020-03-01"'])
def test_a_cutoff_may_be_a_date(write, cutoff):
    path = write(f'[design]\nrunning = "x"\ncutoff = {cutoff}\noutcome = "y"', 'data = "d.csv"\n')
    assert read_study(path).estimand == cg.Discontinuity("x", "2020-03-01", "y")


def test_a_design_takes_its_keywords(write):
    text = '[design]\nrunning = "x"\ncutoff = 70\noutcome = "y"\ntreated_if = "<="'
    assert read_study(write(text, 'data = "d.csv"\n')).estimand.treated_if == "<="
    text = '[design]\nunit = "u"\ntime = "p"\ntreatment = "t"\noutcome = "y"\ncross_sections = true'
    assert read_study(write(text, 'data = "d.csv"\n')).estimand.cross_sections is True


def test_a_misspelt_design_key_is_judged_by_the_likeliest_design(write):
    path = write('[design]\nrunning = "x"\ncutof = 0\noutcome = "y"', 'data = "d.csv"\n')
    with pytest.raises(cg.CausalGraphError, match="Did you mean 'cutoff'"):
        read_study(path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_files_saved_on_windows(tmp_path, encoding):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub/g.dot").write_bytes('"idade é" -> y\r\n'.encode(encoding))
    lines = ["data = 'sub\\São.csv'", "graph = 'sub\\g.dot'", 'treatment = "idade é"']
    (tmp_path / "s.toml").write_bytes("\r\n".join([*lines, "outcome = 'y'"]).encode(encoding))
    study = read_study(tmp_path / "s.toml")
    assert study.estimand.treatment == "idade é"
    assert study.files["data"] == cg.File(tmp_path / "sub/São.csv")


def test_a_backslash_that_toml_took_for_an_escape(write):
    with pytest.raises(cg.DataError, match="backslash"):
        read_study(write("", 'data = "files\\nhefs.csv"\ngraph = "t -> y"'))


def test_the_manuals_study_files_are_valid(write):
    root = Path(__file__).parents[2]
    Path("nhefs.dot").write_bytes((root / "examples/nhefs/nhefs.dot").read_bytes())
    Path("friends.csv").write_text("from,to\n1,2\n")
    blocks = re.findall(r"(?s)```toml\n(.*?)```", (root / "docs/study-files.md").read_text("utf-8"))
    strategies = [read_study(write(block, head="")).estimand.strategy for block in blocks]
    assert strategies == ["backdoor", "panel", "network"]
