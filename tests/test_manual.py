"""The manual's examples run, and its links lead somewhere."""

import re
import runpy
from pathlib import Path

import pytest

from treadle.graph.ir import PRIMITIVES
from treadle.transforms.rules import JVPS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *ROOT.glob("examples/*.md"), *sorted(ROOT.glob("docs/*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.fixture
def registries():
    """A page may define a primitive, which other tests must not see."""
    before = [(table, dict(table)) for table in (PRIMITIVES, JVPS)]
    yield
    for table, contents in before:
        table.clear()
        table.update(contents)


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch, registries):
    """A page's examples are one program, in order."""
    monkeypatch.chdir(tmp_path)
    script = tmp_path / "page.py"
    script.write_text("\n\n".join(examples(page)))
    runpy.run_path(str(script), run_name="__main__")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(
        r"\]\((?!https?:)([^)#\s]+)[^)]*\)", re.sub(r"`.*?`", "", page.read_text())
    )
    assert [target for target in targets if not (page.parent / target).exists()] == []
