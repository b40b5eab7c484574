"""Watching a module's Python while it is exported, for what the graph will not show."""

from __future__ import annotations

import contextlib
import functools
import inspect
import logging
import os
import sys
from collections.abc import Callable, Collection, Iterator
from types import CodeType, FrameType
from typing import Any
from unittest import mock

import torch
from torch._dynamo.eval_frame import skip_code
from torch._guards import TracingContext
from torch.fx.experimental.sym_node import SymNode
from torch.overrides import TorchFunctionMode

from treadle.errors import Source
from treadle.torch._metadata import is_users_line, tensors_in
from treadle.torch._places import Places
from treadle.torch._writes import Journal
from treadle.tracing.source.origins import is_users_module, package_of

# A call into any other package may have an effect, or give another result next time.
_PURE = """
    torch treadle numpy scipy sympy builtins math cmath operator itertools functools collections
    typing dataclasses contextlib copy enum abc re string numbers fractions bisect heapq inspect
    types weakref weakrefset warnings importlib frozen_importlib frozen_importlib_external
    collections_abc contextvars statistics
"""
_IMPURE = {"print", "input", "open", "manual_seed", "seed", "set_rng_state", "save", "load"}
# In installed packages only these count, since most calls there belong to the export itself.
_CHANGING = {
    "time": ("time", "time_ns", "monotonic", "monotonic_ns", "perf_counter", "perf_counter_ns"),
    "builtins": ("print", "input", "now", "utcnow", "today"),
    "posix": ("urandom",),
    "nt": ("urandom",),
}
_OWN_GRADIENTS = {"register_hook", "retain_grad", "setup_input_hook"}
_GRAD_MODE = {"is_grad_enabled", "is_inference_mode_enabled", "requires_grad"}
_SYMBOLS = ("torch.fx.experimental.sym_node", "torch.fx.experimental.symbolic_shapes", "torch")
_PASSES_ON = (*_SYMBOLS, None)  # Dynamo's guards are in no module.
_DYNAMO_DECIDES = ("torch._dynamo.symbolic_convert", "torch._dynamo.variables.tensor")


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _is_custom_forward(code: CodeType, base: Any) -> bool:
    """Since PyTorch 2.14, `Function.apply` is written in C and has no frame to be known by."""
    is_own = getattr(inspect.unwrap(base.forward), "__code__", None) is code
    return is_own or any(_is_custom_forward(code, cls) for cls in base.__subclasses__())


def _unwatched(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """PyTorch's own tracing is most of an export, and is several times slower when watched."""
    profile = sys.getprofile()
    sys.setprofile(None)
    try:
        return function(*args, **kwargs)
    finally:
        sys.setprofile(profile)


class _OperatorsUnwatched(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return func(*args, **(kwargs or {}))
        return _unwatched(func, *args, **(kwargs or {}))


class Observer:
    """The questions about sizes in `inverted` get the opposite of their true answers."""

    def __init__(self, places: Places, journal: Journal, inverted: Collection[str]) -> None:
        self.effect = ""  # A call that must happen each time.
        self.own_gradients = False  # Whether there is a custom `backward` or a hook on a gradient.
        self.reads_grad_mode = False
        self.questions: dict[str, SymNode] = {}  # What Python has asked about sizes.
        self.probes: list[Callable[[], Any]] = []  # Settings that it depends on.
        self._places, self._journal, self._inverted = places, journal, inverted
        self._users: dict[int, bool] = {}
        self._codes: list[CodeType] = []  # So that their ids stay theirs.

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        users, before = self._users, sys.getprofile()

        def profile(frame: FrameType, event: str, callee: Any) -> None:
            if event == "call":
                code, caller = frame.f_code, frame.f_back
                if id(code) not in users:
                    self._meet(frame)
                if caller is not None and users.get(id(caller.f_code)) and not users[id(code)]:
                    self._on_call(frame, caller)
            elif event == "c_call":
                owner = callee.__module__ or type(callee.__self__).__module__
                if users.get(id(frame.f_code)):
                    self._judge(owner, callee.__name__, frame)
                elif callee.__name__ in _CHANGING.get(owner, ()) and _is_a_librarys_own(frame):
                    self._note(callee.__name__, frame)

        def answer(question: SymNode, *where: Any) -> Any:
            if question.hint is not None and _is_asked_by_module(sys._getframe(1)):
                self.questions[text := str(question.expr)] = question
                if text in self._inverted:
                    return not question.hint
            return _unwatched(decide, question, *where)

        decide, compiler = SymNode.guard_bool, torch._dynamo.convert_frame
        unwatched_compile = functools.partial(_unwatched, compiler._compile)
        skip_code(profile.__code__)
        with (
            mock.patch.object(SymNode, "guard_bool", answer),
            mock.patch.object(compiler, "_compile", unwatched_compile),
            _OperatorsUnwatched(),
            self._inverting(),
        ):
            sys.setprofile(profile)
            try:
                yield
            finally:
                # A profiler written in C cannot be set from Python, but can be turned on again.
                sys.setprofile(before if callable(before) else None)
                getattr(before, "enable", lambda: None)()

    def _inverting(self) -> contextlib.AbstractContextManager[Any]:
        """A comparison that is to be false gives a plain bool, since `a and b` passes `a` on."""

        def inverted(compare: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
            def method(a: Any, b: Any) -> Any:
                result = compare(a, b)
                is_chosen = isinstance(result, torch.SymBool) and str(result) in self._inverted
                is_ours = is_chosen and _is_asked_by_module(sys._getframe(1))
                return not result.node.hint if is_ours else result

            return method

        names = [f"__{name}__" for name in ("eq", "ne", "lt", "le", "gt", "ge")]
        methods: Any = {name: inverted(getattr(torch.SymInt, name)) for name in names}
        patched = mock.patch.multiple(torch.SymInt, **methods)
        return patched if self._inverted else contextlib.nullcontext()

    def _meet(self, frame: FrameType) -> None:
        code, module = frame.f_code, _module_of(frame)
        self._codes.append(code)
        is_users = is_users_line(code.co_filename)
        if code.co_filename == "<string>":  # Such as a dataclass's methods.
            is_users = module in sys.modules and is_users_module(module)
        self._users[id(code)] = is_users
        if code.co_name == "forward" and _is_custom_forward(code, torch.autograd.Function):
            self.own_gradients = True
        if is_users or package_of(module) in self._places.packages:
            self._places.notice(code, frame.f_globals, is_users)
            self._journal.extend()
            self.reads_grad_mode |= not _GRAD_MODE.isdisjoint(code.co_names)
        elif module in ("torch._tensor", "torch.utils.hooks"):
            self.own_gradients |= code.co_name in _OWN_GRADIENTS

    def _on_call(self, frame: FrameType, caller: FrameType) -> None:
        module, name = _module_of(frame), frame.f_code.co_name
        if module == "logging" and hasattr(logging, name.upper()):  # As `logger.debug(...)`.
            logger = frame.f_locals.get("self", logging.root)
            self.probes.append(
                functools.partial(logger.isEnabledFor, getattr(logging, name.upper()))
            )
            if not self.probes[-1]():
                return
        if name in ("__del__", "getLogger") or package_of(module) in self._places.packages:
            return
        is_installed = package_of(module) not in sys.stdlib_module_names
        if is_installed and name not in _IMPURE and tensors_in(list(frame.f_locals.values())):
            return  # What it does with them is traced.
        self._judge(module, name, caller)

    def _judge(self, module: str, name: str, caller: FrameType) -> None:
        is_pure = package_of(module).lstrip("_") in _PURE.split() or module.startswith(
            "namedtuple_"
        )
        if name in _IMPURE or not is_pure:
            self._note(name, caller)

    def _note(self, name: str, caller: FrameType) -> None:
        if not self.effect:
            self.effect = f"calls {name} at {Source(caller.f_code.co_filename, caller.f_lineno)}"


def _is_a_librarys_own(frame: FrameType) -> bool:
    """Whether an installed package runs this as a part of the module, and not of an import."""
    package = package_of(_module_of(frame))
    if package in sys.stdlib_module_names or package in _PURE.split():
        return False
    if frame.f_back and _module_of(frame.f_back) == "logging":  # Ray stamps every log record.
        return False
    return not any(outer.f_code.co_name == "<module>" for outer in _called_by_export(frame))


def _called_by_export(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None and not _module_of(frame).startswith("treadle.torch._export"):
        yield frame
        frame = frame.f_back


def _is_asked_by_module(asker: FrameType) -> bool:
    """Rather than by PyTorch's rules for shapes, which the native code checks for itself."""
    while asker.f_back and asker.f_globals.get("__name__") in _PASSES_ON:
        asker = asker.f_back
    module = _module_of(asker)
    if module.startswith(_DYNAMO_DECIDES):  # It is tracing a loop's body, or PyTorch's own checks.
        file = "".join(frame.filename for frame in TracingContext.extract_stack()[-1:])
        return not file.startswith(os.path.dirname(torch.__file__) + os.sep)
    return package_of(module) not in ("torch", "treadle") or module.startswith("torch.nn.")
