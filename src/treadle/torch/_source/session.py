"""What one trace knows of PyTorch's own state: its settings, and whether gradients are on."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from treadle.api.transformations import order
from treadle.errors import UnsupportedError, located
from treadle.graph.ir import Value
from treadle.torch._metadata import changing_mode
from treadle.tracing.outside.script import Ref
from treadle.tracing.source import failures
from treadle.tracing.trace import current


def dtype_settings() -> tuple[Any, ...]:
    """What decides the dtypes of results."""
    casts = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")
    return torch.get_default_dtype(), casts


class Session:
    def __init__(self) -> None:
        self.world = current().world
        self.sources: dict[Value, Ref] = {}  # The inputs that are tensors.
        self.nodes: dict[Any, Any] = {}  # See `examples`.
        self.sizes: dict[Any, int | None] = {}  # The same.
        self.repeats: dict[Any, Any] = {}  # For each kind of call, its result's shape or its copy.
        self.foreign_steps = 0  # Counts the users' converters, and the operators left to PyTorch.
        self.lineage: list[Any] = []  # The operators that are being decomposed.
        self.grad_mode: bool | None = None  # As the function has set it. None is the caller's.
        self.restores_mode = False  # A `with` statement around this point will undo a change.
        self.switch: Any = None  # See `gradients.set_for_good`.
        self.has_own_rule = False  # It is in the `forward` of an `autograd.Function`.
        self.has_leaves = False  # See `Tensor._marked`.
        self._has_operators = False
        self._callers_mode = torch.is_grad_enabled()
        self.ask(dtype_settings, "PyTorch's default dtype or autocast")

    def ask(self, question: Any, name: str, *args: Any) -> Any:
        """The answer of a function that only looks, which must be the same in every call."""
        script = self.world.script
        how = f"{{}}({', '.join(['{}'] * len(args))})"
        try:
            return script.fix(script.read(how, name, *map(script.constant, (question, *args))))
        except Exception as error:  # It does so in every call, so the program may catch it.
            raise failures.raised(error) from None

    def refuse_modes(self) -> None:
        """Before an operator. A NumPy function that is given tensors has none for a mode to see."""
        if not self._has_operators:
            self._has_operators = True
            if mode := self.ask(changing_mode, "the modes that PyTorch is in"):
                problem = f"PyTorch's operators cannot be compiled under a {mode}"
                raise UnsupportedError(located(f"{problem}. Call the original function there."))

    def is_grad_enabled(self) -> bool:
        if self.grad_mode is not None:
            return self.grad_mode
        return order.depth > 0 or self._caller_records()

    def _caller_records(self) -> bool:
        with torch.set_grad_enabled(self._callers_mode):  # It is off while an operator is caught.
            return bool(self.ask(torch.is_grad_enabled, "the gradient mode"))

    @property
    def trains(self) -> bool:
        """Whether a gradient may be taken of what is being traced."""
        if order.depth or self.world.declare is None:  # A saved function may be given to `td.grad`.
            return True
        return self._caller_records()

    @property
    def stops_gradients(self) -> bool:
        return self.grad_mode is False and not self.has_own_rule and self.trains

    @contextmanager
    def setting(self, **new: Any) -> Iterator[None]:
        old = {name: getattr(self, name) for name in new}
        vars(self).update(new)
        try:
            yield
        finally:
            vars(self).update(old)


def session() -> Session:
    trace = current()
    found: Session = trace.torch or Session()
    trace.torch = found
    return found
