"""What became of a graph's operators."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import fx

from treadle.errors import UnsupportedError
from treadle.torch._lowering import REQUESTED, Missing, missing_in
from treadle.torch._metadata import computes, inputs_of, name_of
from treadle.torch._partition import Part


@dataclass(frozen=True)
class Report:
    """How a module is run. `str()` of it gives each reason and line.

    `native_calls` is the number of native functions in one call. `unsupported` names the operators
    that cannot be imported, and `in_torch` all that run in PyTorch, for whatever reason.
    `random_draws` counts the tensors of random numbers that PyTorch draws before each call.
    `through_dynamo` says why the calls go through `torch.compile` instead, if they do.
    """

    native_calls: int
    unsupported: list[str]
    in_torch: list[str]
    random_draws: int
    _entries: Sequence[Missing] = field(repr=False)
    through_dynamo: str = ""

    def __str__(self) -> str:
        if self.through_dynamo:
            return f"calls through torch.compile, since the module {self.through_dynamo}"
        text = f"{self.native_calls} native call{'' if self.native_calls == 1 else 's'}"
        if self.random_draws:
            text += f", after {self.random_draws} random draws by PyTorch"
        return text + (
            f"; these run in PyTorch:\n{_listed(self._entries)}" if self._entries else ""
        )


def _listed(entries: Sequence[Missing]) -> str:
    places: dict[str, dict[str, None]] = {}
    for name, reason, source in entries:
        lines = places.setdefault(f"  {name} ({reason})", {})
        lines.update({f"    at {source}": None} if source else {})
    return "\n".join(line for heading, lines in places.items() for line in (heading, *lines))


def report_on(graph: fx.Graph, parts: Sequence[Part]) -> Report:
    missing = missing_in(graph)
    entries = missing + [
        Missing(name_of(node.target), "its block is below min_block_size", node.meta["source"])
        for part in parts
        for node in part.nodes
        if not (part.native or node.meta.get("alias") or "missing" in node.meta) and computes(node)
    ]
    return Report(
        sum(part.native for part in parts),
        list(dict.fromkeys(entry.name for entry in missing if entry.reason != REQUESTED)),
        list(dict.fromkeys(entry.name for entry in entries)),
        sum("draw" in node.meta for node in inputs_of(graph)),
        entries,
    )


def announce(report: Report, fallback: bool) -> None:
    """Refuse operators that cannot be imported or, with `fallback`, warn of all in PyTorch."""
    if report.unsupported and not fallback:
        entries = [x for x in report._entries if x.name in report.unsupported]
        raise UnsupportedError(
            f"these operators cannot be compiled:\n{_listed(entries)}\n"
            "Pass fallback=True to run them in PyTorch, or add a treadle.torch.converter for each."
        )
    if report.in_torch:
        warnings.warn(f"Treadle makes {report}", stacklevel=3)
