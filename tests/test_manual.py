"""The manual's examples run, and its links lead somewhere."""

import doctest
import importlib.util
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import tomllib
import urllib.error
import urllib.request
from pathlib import Path

import numpy as np
import pytest
from serving.helpers import server

import treadle as td
from treadle.graph.ir import PRIMITIVES
from treadle.transforms.rules import JVPS

ROOT = Path(__file__).parents[1]
README, MANUAL = ROOT / "README.md", sorted(ROOT.glob("docs/*.md"))
PAGES = [README, ROOT / "CHANGELOG.md", *ROOT.glob("examples/*.md"), *MANUAL]
SHIPPING = ROOT / "docs" / "ship-a-function.md"


def blocks(page, language):
    pattern = rf"^```(?:{language})\n(.*?)^```"
    return re.findall(pattern, page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


def run_examples(page, language="python"):
    """A page's examples are one program, in order."""
    Path("page.py").write_text("\n\n".join(blocks(page, language)), "utf-8")
    return runpy.run_path(str(Path("page.py").resolve()), run_name="__main__")


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.fixture
def registries():
    """A page may define a primitive, which other tests must not see."""
    before = [(table, dict(table)) for table in (PRIMITIVES, JVPS)]
    yield
    for table, contents in before:
        table.clear()
        table.update(contents)


def test_the_readme_prints_what_it_says_and_that_is_right(tmp_path, monkeypatch, capsys):
    """Its `py` block is apart only because it needs an extra."""
    monkeypatch.chdir(tmp_path)
    language = "python|py" if importlib.util.find_spec("torch") else "python"
    names = run_examples(README, language)
    said = re.findall(r"^print.*  # (.*\n)", "".join(blocks(README, language)), re.MULTILINE)
    printed = capsys.readouterr().out
    assert doctest.OutputChecker().check_output("".join(said), printed, doctest.ELLIPSIS)

    # The lake soon forgets, so plain Python needs only the last days.
    plain, rain = names["lake"].__wrapped__, names["rain"]
    slope = (plain(rain[-200:], 0.1 + 1e-6) - plain(rain[-200:], 0.1 - 1e-6)) / 2e-6
    want = [plain(rain[-200:], 0.1), plain(rain[:7], 0.1), 1, slope]
    assert [float(word) for word in printed.split()[:4]] == pytest.approx(want, rel=1e-5)


@pytest.mark.parametrize(
    "page", [page for page in MANUAL if blocks(page, "python")], ids=lambda page: page.name
)
def test_examples_run(page, tmp_path, monkeypatch, registries):
    monkeypatch.chdir(tmp_path)
    run_examples(page)


def answer(url, body):
    try:
        return urllib.request.urlopen(url, body.encode(), timeout=60).read().decode()
    except urllib.error.HTTPError as error:
        return error.read().decode()


@pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")
def test_the_shipping_commands_print_what_the_page_shows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_examples(SHIPPING)
    Path("main.c").write_text(*blocks(SHIPPING, "c"))
    session = "".join(blocks(SHIPPING, "console")).replace("\\\n", "")
    (serve, _), *rest = (part.split("\n", 1) for part in session.split("$ ")[1:])
    with server(*serve.removeprefix("treadle serve").split()) as (_, address):
        for command, shown in rest:
            match shlex.split(command):
                case ["curl", url, "-d", body]:
                    printed = answer(url.replace("127.0.0.1:8000", address), body)
                case words:
                    if words[0] == "treadle":
                        words[:1] = sys.executable, "-m", "treadle.cli"
                    printed = subprocess.check_output(words, text=True, timeout=120)
            assert printed.strip() == shown.strip(), command


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    links = re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)]*)\)", re.sub(r"`.*?`", "", prose(page)))
    for path, anchor in links:
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


API = re.findall(r"^::: (.*)", (ROOT / "docs" / "api.md").read_text(), re.MULTILINE)


def test_the_api_reference_has_every_function_that_numpy_lacks():
    own = [name for name in td.__all__ if not hasattr(np, name) and name[0] != "_"]
    missing = {name for name in own if f"treadle.{name}" not in API}
    assert missing == {"jacobian", "sliding_window_view"}  # Other names for functions.


def test_the_examples_in_docstrings():
    runner, finder = doctest.DocTestRunner(), doctest.DocTestFinder(recurse=False)
    for name in td.__all__:
        if f"treadle.{name}" in API:
            for test in finder.find(getattr(td, name), name, globs={"np": np, "td": td}):
                runner.run(test)
    assert runner.tries > 0 and runner.failures == 0


def test_the_site_lists_every_page():
    listed = re.findall(r"[\w-]+\.md", (ROOT / "mkdocs.yml").read_text())
    assert [page.name for page in MANUAL if page.name not in listed] == []


def test_install_commands_name_the_clone_and_its_extras():
    """Treadle is on no index, so its name would install nothing, or a stranger's package."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for file in [*PAGES, *ROOT.glob("examples/*.py"), *ROOT.glob("src/**/*.py")]:
        text = file.read_text("utf-8")
        assert not re.search(r"treadle\[|pip install \W?treadle\b", text), file
        for extras in re.findall(r'"\.\[([\w,-]+)\]"', text):
            assert set(extras.split(",")) <= project["optional-dependencies"].keys(), file
