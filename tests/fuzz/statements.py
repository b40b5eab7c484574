"""What the generators' programs are made of."""

import textwrap
from dataclasses import dataclass


@dataclass(frozen=True)
class Statement:
    text: str
    body: tuple["Statement", ...] = ()

    def __str__(self):
        body = "".join(map(str, self.body)) or "pass\n" * self.text.endswith(":")
        return f"{self.text}\n{textwrap.indent(body, '    ')}"


def templates(text):
    return [part.strip() for line in text.splitlines() for part in line.split("|") if part.strip()]
