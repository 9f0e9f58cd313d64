import re
import warnings
from html import unescape
from html.parser import HTMLParser

import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot

import causalgraph as cg
from causalgraph.reporting.parts import Table
from tests.simulations.studies import standard

PYTHON = r"cg\.|\w\(\)|[a-z]=[^ ]|\b(None|nan|DoublyRobust)\b"
MARKUP = '<script>"&$x^$</script>'


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = [], [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.text += data

    def values(self, *names):
        return [value for name, value in self.attributes if name in names]


@pytest.fixture(scope="module")
def effect():
    return cg.estimate(*standard(300, covariates=2))


@pytest.fixture(scope="module")
def full(effect):
    verdicts = cg.refute(effect, [cg.checks.PlaceboTreatment(draws=20), "implications"])
    measures = cg.sensitivity(effect, "x0")
    return cg.report(effect, verdicts, measures).html, verdicts, measures


def test_the_answer_comes_first_and_every_part_follows(effect, full):
    html, verdicts, measures = full
    page = Page(html)
    order = "answer rows table-1 estimates checks sensitivity methods assumptions reproduce"
    assert re.findall(r'<section id="([\w-]+)"', html) == order.split()
    assert page.text.index(effect.sentence()) < page.text.index("Table 1")
    messages = [verdict.message for verdict in verdicts.values()]
    for text in [*effect.estimand.assumptions, *messages, measures.sentence()]:
        assert text in page.text
    assert effect.method.describe() in page.text
    assert page.tags.count("svg") == 4  # balance, overlap, contours, graph


def test_the_page_needs_nothing_outside_itself(full):
    page = Page(full[0])
    assert not {"script", "link", "img", "iframe", "object"} & set(page.tags)
    links = page.values("href", "xlink:href", "src") + re.findall(r"url\((.*?)\)", full[0])
    assert {link.removeprefix("#") for link in links} <= set(page.values("id"))


def test_the_bytes_do_not_depend_on_matplotlibs_state(effect, full, tmp_path):
    figures = pyplot.get_fignums()
    with matplotlib.rc_context({"font.size": 30, "text.usetex": True}):
        written = cg.report(effect, *full[1:], path=tmp_path / "new" / "page.html")
        assert matplotlib.rcParams["font.size"] == 30
    assert written.path.read_bytes() == full[0].encode()
    assert pyplot.get_fignums() == figures


@pytest.mark.filterwarnings("ignore::causalgraph.OverlapWarning")
def test_names_and_levels_stay_text():
    t, y, x, group = (f"{name} {MARKUP}" for name in ("禁煙", "वज़न", "x", "g"))
    data = standard(300, covariates=1)[1].set_axis([x, t, y], axis=1)
    data[t] = data[t].map({0: "<b>", 1: MARKUP})
    data[group] = ["<i>", "</svg><i>"] * 150
    estimand = cg.identify(cg.Graph([(x, t), (x, y), (t, y)]), t, y)
    effect = cg.estimate(estimand, data, treated=MARKUP, by=group)
    verdicts = cg.refute(effect, lambda _: cg.Verdict("failed", MARKUP, table=data.head()))
    with warnings.catch_warnings(action="error"):
        report = cg.report({MARKUP: effect}, verdicts, cg.sensitivity(effect, x), title=MARKUP)
    page = Page(report.html)
    assert not {"script", "i"} & set(page.tags)
    assert effect.sentence() in page.text
    assert Page(report._repr_html_()).values("srcdoc") == [report.html]


def test_several_effects_on_different_scales_and_without_covariates():
    estimand, data = standard(200, covariates=0)
    data["y"] = (data.y > 0.5) * 1
    scales = ("difference", "difference", "ratio")
    effects = [cg.estimate(estimand, data, scale=scale) for scale in scales]
    failed = cg.refute(effects[2], lambda _: cg.Verdict("failed", "Look again."))
    html = unescape(cg.report(effects, [None, None, failed]).html)
    assert all(effect.sentence() in html for effect in effects)
    assert "(Doubly robust (3)).</b> Look again." in html[: html.index("</section>")]


def test_a_graph_too_large_to_draw_is_still_reported():
    edges = [("t", "y"), *(("y", f"later{i}") for i in range(600))]
    effect = cg.estimate(cg.identify(cg.Graph(edges), "t", "y"), standard(100, covariates=0)[1])
    html = cg.report(effect).html
    assert 'class="graph"' not in html and "later599" in html


def test_wrong_arguments(effect, full, tmp_path):
    for arguments in [[[]], [None], ["effect"], [effect, "page.html"], [[effect] * 2, [full[1]]]]:
        with pytest.raises(cg.MethodError):
            cg.report(*arguments)
    with pytest.raises(cg.CausalGraphError, match="It is a folder"):
        cg.report(effect, path=tmp_path)


def test_a_failure_that_estimates_share_is_stated_once(effect):
    verdicts = cg.refute(effect, lambda effect: cg.Verdict("failed", "Too few rows."))
    html = cg.report(dict.fromkeys("ABC", effect), [verdicts, verdicts, None]).html
    assert re.findall(r"Failed check: (.*?)\.", html) == ["check (A; B)"]


def test_a_curve_must_be_one(effect):
    with pytest.raises(cg.MethodError, match=r"cg\.dose_response"):
        cg.report(effect, dose_response=True)


def visible(report):
    return Page(re.sub(r"(?s)<style.*?</style>", "", report.html)).text


@pytest.mark.filterwarnings("ignore::causalgraph.CausalGraphWarning")
def test_warnings_are_given_once_and_in_prose():
    rng = np.random.default_rng(0)
    x = rng.normal(size=1500)
    t = rng.random(1500) < 1 / (1 + np.exp(-2.4 * x))
    data = pd.DataFrame({"x": x, "t": t, "y": x + t + rng.normal(size=1500)})
    estimand = cg.identify(cg.Graph("x -> {t y}; t -> y"), "t", "y")
    effect = cg.estimate(estimand, data, cg.Weighting(cg.Logit()))
    assert ".overlap()" in effect.caveats[0]
    verdicts = cg.refute(effect, ["overlap"])
    text = visible(cg.report([effect] * 3, [verdicts] * 3))
    assert text.count("Overlap is thin") == text.count("Each group's chances") == 1
    assert not re.search(PYTHON, text)


def test_no_row_of_the_data_is_shown():
    estimand, data = standard(200, covariates=1)
    data = data.set_axis([f"patient{i}" for i in data.index])
    data["x0"] = ["1,234.5", *data.x0.round(2).astype(str)[1:]]
    with warnings.catch_warnings(action="ignore"):
        effect = cg.estimate(estimand, data, cg.Regression(cg.Linear()))
    assert "patient0" in repr(effect)
    verdicts = cg.refute(effect, lambda _: cg.Verdict("failed", "Odd.", table=data.head()))
    assert not re.search("patient|1,?234.5", visible(cg.report(effect, verdicts)))


def test_a_table_is_inert_in_a_spreadsheet_and_keeps_its_numbers():
    texts = ["=1+1", "+x", "-x", "@x", "\t=x", "a;=b"]
    frame = pd.DataFrame({"=head": [-1.5, -np.inf, 2, 3, 4, 5]}, pd.Index(texts, name="name"))
    lines = Table("t", frame).to_csv().splitlines()
    assert lines[:3] == ['\ufeff"name","\'=head"', '"\'=1+1",-1.5', '"\'+x",""']
    assert [line[:2] for line in lines[3:]] == ["\"'", "\"'", "\"'", '"a']
