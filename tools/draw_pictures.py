"""Runs each page of the manual that draws a picture, and leaves that beside it: `make docs`."""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

DOCS = Path(__file__).parent.parent / "docs"

for page in sorted(DOCS.glob("*.md")):
    blocks = re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)
    if any("savefig" in block for block in blocks):
        with tempfile.TemporaryDirectory() as folder:
            script = Path(folder, "page.py")
            script.write_text("\n\n".join(blocks), "utf-8")
            subprocess.run([sys.executable, script], cwd=DOCS, check=True)
