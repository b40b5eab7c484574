"""The text of code typed at Python's prompt or given to `-c`, which Python keeps only from 3.13.

These are guesses. One is used only if it compiles to the function's own bytecode.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from types import CodeType

_HISTORY = 1000  # How many typed lines are searched.


def typed_lines(code: CodeType) -> Iterator[list[str]]:
    """The lines of each statement or command that may have defined `code`, the latest first."""
    if code.co_filename == "<string>" and "-c" in sys.orig_argv[:-1]:
        yield sys.orig_argv[sys.orig_argv.index("-c") + 1].splitlines(keepends=True)
    elif code.co_filename == "<stdin>" and (readline := sys.modules.get("readline")):
        count = readline.get_current_history_length()
        typed = range(max(count - _HISTORY, 0), count)
        yield from _statements([f"{readline.get_history_item(k + 1)}\n" for k in typed], code)


def _statements(history: list[str], code: CodeType) -> Iterator[list[str]]:
    """The prompt numbers the lines of each statement from 1."""
    first = code.co_firstlineno
    last = max(first, *(position[1] or 0 for position in code.co_positions()))
    word = "lambda" if code.co_name == "<lambda>" else code.co_name
    for start in reversed(range(len(history) - last + 1)):
        line, end = history[start + first - 1], start + last
        if word in line or line.lstrip().startswith("@"):
            while end < len(history) and history[end][0] in " \t)]}":
                end += 1
            yield history[start:end]
