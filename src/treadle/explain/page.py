"""An explanation as one HTML page, with no script and nothing to fetch."""

from __future__ import annotations

import html
import linecache
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from treadle.errors import Source
from treadle.lower.context import KernelReport
from treadle.optimize.saturate import Report, Round

if TYPE_CHECKING:
    from treadle.explain.report import Explanation

_STYLE = """
:root { color-scheme: light dark; --line: #8884; --soft: #8881; --a: #2a7ad4; --b: #d9822b }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 80rem; margin: auto; padding: 1rem 1.5rem }
h1 { margin-bottom: 0; overflow-wrap: anywhere } h2 { margin-top: 2rem } h3 { margin: .3rem 0 }
pre, code { font: 12.5px/1.45 ui-monospace, monospace }
pre { background: var(--soft); padding: .7rem; margin: 0; overflow: auto; max-height: 36rem }
table { border-collapse: collapse; width: 100% }
th, td { text-align: left; vertical-align: top; padding: .35rem .9rem .35rem 0 }
td { border-top: 1px solid var(--line) } summary { cursor: pointer; margin: 1.5rem 0 .5rem }
.pair { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(24rem, 100%), 1fr)) }
.pair { gap: 1.2rem } .pair > *, .wide { min-width: 0; overflow-x: auto }
.quiet { opacity: .7 } .time { white-space: nowrap; min-width: 6rem }
.bar { background: var(--a); height: .35rem } p { margin: .3rem 0 }
svg { width: 100%; max-width: 34rem } text { font-size: 11px; fill: currentColor }
polyline { fill: none; stroke-width: 2 } line { stroke: var(--line) }
"""
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"


class _Markup(str):
    """Text that is HTML already. Any other text is escaped, so a user's names stay text."""


def _tag(name: str, /, *children: object, **attributes: object) -> _Markup:
    given = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{html.escape(str(value))}"'
        for key, value in attributes.items()
    )
    inside = "".join(x if isinstance(x, _Markup) else html.escape(str(x)) for x in children)
    return _Markup(f"<{name}{given}>" + ("" if name == "meta" else f"{inside}</{name}>"))


def _quiet(*children: object) -> _Markup:
    return _tag("div", *children, class_="quiet")


def _table(titles: Sequence[str], rows: Iterable[Sequence[object]]) -> _Markup:
    head = _tag("tr", *(_tag("th", title) for title in titles))
    body = (_tag("tr", *(_tag("td", cell) for cell in row)) for row in rows)
    return _tag("div", _tag("table", head, *body), class_="wide")


def _duration(seconds: float) -> str:
    return f"{seconds * 1e3:,.2f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.1f} µs"


def _source(source: Source) -> _Markup:
    place = f"{os.path.basename(source.file)}:{source.line} "
    text = linecache.getline(source.file, source.line).strip()
    return _tag("div", _tag("span", place, class_="quiet", title=source.file), _tag("code", text))


def _kernel(kernel: KernelReport, seconds: float | None, longest: float) -> list[object]:
    counts = Counter(kernel.operations)
    operations = ", ".join(name if n == 1 else f"{n} {name}" for name, n in counts.items())
    vectors = "scalar" if kernel.vector_axis is None else f"vectors on axis {kernel.vector_axis}"
    time: list[object] = []
    if seconds is not None:
        bar = _tag("div", class_="bar", style=f"width: {100 * seconds / longest:.0f}%")
        time = [_duration(seconds), bar]
    return [
        _tag("div", kernel.name, _quiet(kernel.kind)),
        _tag("div", *time, class_="time"),
        _tag("div", kernel.shape, _quiet(vectors + ", threaded" * kernel.threaded)),
        _tag("div", *map(_source, kernel.sources), _quiet(operations)),
        kernel.boundary,
    ]


def _kernels(report: Explanation) -> list[_Markup]:
    if not report.kernels:
        return [_tag("p", "There are none: this program is scalar code, or is interpreted.")]
    try:
        times = report.profile()
        remark = "Not timed, since that would call the program's Python callbacks again."
    except Exception as error:  # The page is most wanted for a call that goes wrong.
        times, remark = None, f"Not timed, since the call raises {type(error).__name__}: {error}"
    if times is not None:
        remark = f"{_duration(sum(times))} in all, in one warm call."
    longest = max([*(times or ()), 1e-9])
    rows = (_kernel(x, times[k] if times else None, longest) for k, x in enumerate(report.kernels))
    titles = ["Kernel", "Time", "Shape", "Source and operations", "Why fusion stopped"]
    return [_tag("p", remark), _table(titles, rows)]


def _growth(rounds: Sequence[Round]) -> _Markup:
    """Nodes and classes after each round, as lines."""
    left, right, top, bottom = 50, 470, 15, 165
    highest, last = max(max(rounds).nodes, 1), max(len(rounds) - 1, 1)
    parts = []
    for count in (0, highest // 2, highest):
        y = bottom - (bottom - top) * count / highest
        parts.append(_tag("line", x1=left, x2=right, y1=y, y2=y))
        parts.append(_tag("text", f"{count:,}", x=left - 6, y=y + 4, text_anchor="end"))
    xs = [left + (right - left) * k / last for k in range(len(rounds))]
    for k in range(0, len(rounds), -(-len(rounds) // 12)):
        parts.append(_tag("text", k, x=xs[k], y=bottom + 15, text_anchor="middle"))
    parts.append(_tag("text", "round", x=(left + right) / 2, y=bottom + 32, text_anchor="middle"))
    for k, (name, colour) in enumerate(zip(Round._fields, ("var(--a)", "var(--b)"))):
        ys = (bottom - (bottom - top) * sizes[k] / highest for sizes in rounds)
        points = " ".join(f"{x:.1f},{y:.1f}" for x, y in zip(xs, ys))
        parts.append(_tag("polyline", points=points, style=f"stroke: {colour}"))
        parts.append(_tag("text", name, x=left + 50 * k, y=bottom + 32, style=f"fill: {colour}"))
    label = "Nodes by round: " + ", ".join(str(sizes.nodes) for sizes in rounds)
    return _tag("svg", *parts, viewBox="0 0 480 205", role="img", aria_label=label)


def _search(search: Report) -> _Markup:
    rows = [(name, n, search.chosen.get(name, 0)) for name, n in sorted(search.applied.items())]
    titles = ["Rule", "Equalities found", "Nodes kept"]
    rules = _table(titles, rows) if rows else _tag("p", "No rule applied.")
    growth = _tag("div", _tag("h3", "Growth"), _growth(search.growth))
    return _tag("div", growth, _tag("div", _tag("h3", "Rules"), rules), class_="pair")


def page(report: Explanation) -> str:
    graphs = {"As traced": report.graph, "Optimized": report.optimized}
    panes = (_tag("div", _tag("h3", title), _tag("pre", text)) for title, text in graphs.items())
    summary = (x for x in report.search_summary() if not x.startswith(("applied", "kept")))
    loops = _tag("details", _tag("summary", "Loops"), _tag("pre", report.loops))
    head = _tag(
        "head",
        _tag("meta", charset="utf-8"),
        _tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        _tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        _tag("title", f"{report.name} - Treadle"),
        _tag("style", _Markup(_STYLE)),
    )
    body = _tag(
        "body",
        _tag("h1", report.name),
        _quiet(report.headline()),
        _tag("h2", "Kernels"),
        *_kernels(report),
        *(_tag("p", f"Note: {note}") for note in report.notes),
        _tag("h2", "Graph"),
        _tag("div", *panes, class_="pair"),
        _tag("h2", "Optimiser"),
        *(_tag("p", line) for line in summary),
        *([_search(report.egraph)] if report.egraph else []),
        *([loops] if report.loops else []),
    )
    return "<!doctype html>\n" + _tag("html", head, body, lang="en")


def framed(document: str) -> str:
    """A page for a notebook's cell, where its styles must not reach the notebook's own."""
    style = "width: 100%; height: 40rem; border: 0; resize: vertical"
    return str(_tag("iframe", srcdoc=document, sandbox="", style=style, title="Treadle report"))
