"""MkDocs hooks that add the files outside docs/, so that one link serves the site and a clone."""

import posixpath
import re
from pathlib import Path

from mkdocs.structure.files import File, InclusionLevel

ROOT = Path(__file__).parent.parent

# Each file's page in the site.
PAGES = {
    "README.md": "index.md",
    "CHANGELOG.md": "changelog.md",
    "examples/README.md": "examples/index.md",
}
LISTINGS = {"LICENSE": "license.md", "Makefile": "makefile.md"} | {
    f"examples/{path.name}": f"examples/{path.stem}.md" for path in ROOT.glob("examples/*.py")
}
PLACES = PAGES | LISTINGS
SOURCES = {page: source for source, page in PLACES.items()}

CODE_OR_LINK = re.compile(r"```.*?```|`[^`]*`|\]\((?!https?:)(?P<path>[^)#\s]+)", re.DOTALL)


def on_files(files, config):
    for source, page in PAGES.items():
        files.append(File.generated(config, page, content=(ROOT / source).read_bytes()))
    for source, page in LISTINGS.items():
        language = "python" if source.endswith(".py") else "text"
        code = (ROOT / source).read_text(encoding="utf-8")
        listing = f"# {source}\n\n````{language}\n{code}````\n"
        hidden = InclusionLevel.NOT_IN_NAV
        files.append(File.generated(config, page, content=listing, inclusion=hidden))
    return files


def on_page_markdown(markdown, page, **_):
    here = page.file.src_uri
    source = SOURCES.get(here, f"docs/{here}")
    if source in LISTINGS:
        page.meta["search"] = {"exclude": True}
        return markdown

    def moved(match):
        if match["path"] is None:
            # In a table, GitHub needs a backslash before a bar even in code. MkDocs would show it.
            return match[0] if match[0].startswith("```") else match[0].replace("\\|", "|")
        target = posixpath.normpath(posixpath.join(posixpath.dirname(source), match["path"]))
        place = PLACES.get(target, target.removeprefix("docs/"))
        return "](" + posixpath.relpath(place, posixpath.dirname(here) or ".")

    return CODE_OR_LINK.sub(moved, markdown)
