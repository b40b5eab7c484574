import re
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
from support import normal

import treadle as td

A, V = normal(40, 40), normal(40)


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.text = set(), {}, ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(attributes)

    def handle_data(self, text):
        self.text += text


def chain(a, v):
    return np.tanh(a @ a @ v)  # <img src=x onerror=alert(1)>


def test_the_report_has_the_search_and_the_kernels():
    report = td.jit(chain).explain(A, V)
    search = report.egraph
    assert (search.stop_reason, search.applied) == ("saturated", {"regroup-products": 1})
    assert search.cost_after < search.cost_before and search.classes < search.nodes
    assert search.iterations == search.rebuilds == len(search.growth) - 1
    assert min(search.search_time, search.apply_time, search.rebuild_time) > 0
    assert report.flops == 2 * 2 * 40 * 40 + 40
    assert len(report.profile()) == len(report.kernels) > 0
    assert "regroup-products" in str(report) and "np.tanh(a @ a @ v)" in str(report)


def test_flops_use_the_sizes_of_the_call():
    def steps(a, xs):
        return td.scan(lambda h, x: (a @ h + x, None), xs[0], xs)[0]

    compiled = td.jit(steps, dynamic=True, backend="reference")
    short, long = (compiled.explain(A, normal(trips, 40)).flops for trips in (3, 7))
    assert long - short == 4 * (2 * 40 * 40 + 40)


def test_the_page_is_whole_and_user_names_stay_text():
    def named(a, v):
        return chain(a, v)

    named.__qualname__ = '"></title><script>alert(1)</script>'
    report = td.jit(named).explain(A, V)
    page = Page(report.html())
    assert page.tags.isdisjoint({"script", "img", "link"}) and {"svg", "table"} <= page.tags
    assert page.attributes.keys().isdisjoint({"src", "href", "onerror"})
    for text in (named.__qualname__, "<img src=x", report.graph, report.optimized, "in all"):
        assert text in page.text
    cell = Page(report._repr_html_())
    assert cell.tags == {"iframe"} and report.graph in Page(cell.attributes["srcdoc"]).text


def test_the_page_has_no_effect_and_survives_an_error():
    def writes(v):
        v += 1

    seen, v = [], V.copy()
    td.jit(writes).explain(v).html()
    np.testing.assert_array_equal(v, V)
    with td.hooks({"v": seen.append}):
        assert "Not timed" in td.jit(lambda v: td.hook("v", v * 2)).explain(V).html()
    assert not seen
    assert "IndexError" in td.jit(lambda v, i: v[i] * 2).explain(V, np.array([99])).html()


def test_without_the_e_graph_or_native_code():
    report = td.jit(chain, optimize=False, backend="reference").explain(A, V)
    assert (report.egraph, report.kernels, report.llvm) == (None, [], "")
    assert report.optimized == report.graph and "e-graph: off" in Page(report.html()).text


def test_the_manual_runs_and_lists_every_rule(tmp_path, monkeypatch):
    from treadle.optimize.rules import BUILT_IN

    monkeypatch.chdir(tmp_path)
    manual = (Path(__file__).parents[2] / "docs" / "optimiser.md").read_text()
    exec("\n".join(re.findall(r"```python\n(.*?)```", manual, re.DOTALL)), {})
    assert [rule.name for rule in BUILT_IN if f"`{rule.name}`" not in manual] == []
