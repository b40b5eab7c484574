"""The tables that `treadle info` prints."""

from __future__ import annotations

import importlib.metadata
import platform

from treadle.backends import cache
from treadle.backends.cpu.host.threads import get_num_threads
from treadle.backends.llvm import target
from treadle.graph.effects import Hook
from treadle.saving.replay import SavedFunction
from treadle.serving._signature import Signature
from treadle.tracing import trees


def installation() -> dict[str, object]:
    host = target.host()
    return {
        "treadle": _version("treadle"),
        "python": platform.python_version(),
        "numpy": _version("numpy"),
        "llvm": ".".join(map(str, target.llvm().llvm_version_info)),
        "processor": f"{host.cpu} ({host.triple})",
        "threads": get_num_threads(),
        "cache": cache.directory(),
        **{name: _version(name) for name in ("torch", "granian", "ray")},
    }


def saved(function: SavedFunction) -> dict[str, object]:
    replay, signature = function._replay, Signature(function)
    rows: dict[str, object] = {"function": f"{replay.__name__}{replay.__signature__}"}
    inputs = replay.graph.inputs[len(replay.axes) :]
    rows |= {f"input {name}": value for name, value in zip(signature.inputs, inputs)}
    places = zip(signature.outputs, trees.typical(replay.result)[0])
    rows |= {f"output {name}": replay.graph.results[k] for name, k in places}
    if replay.guards:
        conditions = (f"{guard.size} {guard.relation} 0" for guard in replay.guards)
        rows["requires"] = ", ".join(dict.fromkeys(conditions))
    nodes = list(replay.graph.walk())
    targets = [node.params.get("target") for node in nodes]
    if hooks := {hook.name for hook in targets if isinstance(hook, Hook)}:
        rows["hooks"] = ", ".join(sorted(hooks))
    return rows | {"operations": len(nodes), "size": f"{function._file.size:,} bytes"}


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"
