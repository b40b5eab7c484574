"""Gathers the site's pages in build/pages: docs/, and the other files that the manual links to.

Links are written for the repository, so each is changed to where its target is in the site.
"""

import posixpath
import re
import shutil
from pathlib import Path

ROOT = Path(__file__).parent.parent
OUT = ROOT / "build" / "pages"

# Each file's place in the site.
PLACES = {
    "README.md": "index.md",
    "CHANGELOG.md": "changelog.md",
    "LICENSE": "license.md",
    "Makefile": "makefile.md",
    "examples/README.md": "examples/index.md",
    **{f"examples/{x.name}": f"examples/{x.stem}.md" for x in ROOT.glob("examples/*.py")},
    **{f"docs/{x.name}": x.name for x in ROOT.glob("docs/*.md")},
}

CODE_OR_LINK = re.compile(r"```.*?```|`[^`]*`|\]\((?!https?:)(?P<path>[^)#\s]+)", re.DOTALL)


def page(source):
    text = (ROOT / source).read_text("utf-8")
    if not source.endswith(".md"):
        language = "python" if source.endswith(".py") else "text"
        return f"---\nsearch:\n  exclude: true\n---\n# {source}\n\n````{language}\n{text}````\n"

    def moved(match):
        if match["path"] is None:
            # In a table, GitHub needs a backslash before a bar in code. The site would show it.
            return match[0] if match[0].startswith("```") else match[0].replace("\\|", "|")
        target = posixpath.normpath(posixpath.join(posixpath.dirname(source), match["path"]))
        place = PLACES.get(target, target.removeprefix("docs/"))
        return "](" + posixpath.relpath(place, posixpath.dirname(PLACES[source]) or ".")

    return CODE_OR_LINK.sub(moved, text)


if __name__ == "__main__":
    shutil.rmtree(OUT, ignore_errors=True)
    shutil.copytree(ROOT / "docs", OUT)
    (OUT / "examples").mkdir()
    for source, place in PLACES.items():
        (OUT / place).write_text(page(source), "utf-8")
