"""The `shapes=` option: sizes that the user has named or fixed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from treadle.errors import ShapeError, located
from treadle.graph.sizes import Shape, Size
from treadle.tracing.operands import equate, lift


class DeclaredShapes:
    def __init__(self, shapes: Mapping[str, str] | None, parameters: Sequence[str] | None) -> None:
        if shapes is not None and not (
            isinstance(shapes, Mapping) and all(isinstance(x, str) for x in shapes.values())
        ):
            raise TypeError(located('shapes= takes a string for each name: {"x": "batch 64"}'))
        self.patterns = {name: text.split() for name, text in (shapes or {}).items()}
        for name, words in self.patterns.items():
            if parameters is not None and name not in parameters:
                raise TypeError(located(f"shapes= names {name!r}, which is not a parameter"))
            for k, word in enumerate(words):
                if not (word.isidentifier() or word.isdigit() or (word, k) == ("...", 0)):
                    rule = "names and numbers between spaces, after an optional '...'"
                    raise ValueError(located(f"shapes[{name!r}] has {word!r}; write {rule}"))

    def axes(self, name: str, shape: Shape) -> list[str | None]:
        """The word for each axis of an argument: None if undeclared, "..." for a leading one."""
        words = self.patterns.get(name)
        if words is None:
            return [None] * len(shape)
        open_ended = words[:1] == ["..."]
        extra = len(shape) - len(words) + open_ended
        if extra < 0 or (extra and not open_ended):
            raise ShapeError(located(f"{name} has shape {shape}, not ({' '.join(words)})"))
        return [*["..."] * extra, *words[open_ended:]]

    def check_traced(self, leaves: Mapping[str, Any]) -> None:
        """`check`, for a function that is called while another is being traced."""
        seen: dict[str, Size] = {}
        for name in (name for name in leaves if name in self.patterns and leaves[name] is not None):
            shape = lift(leaves[name]).dims
            wanted = list(shape)
            for k, word in enumerate(self.axes(name, shape)):
                if word is not None and word != "...":
                    wanted[k] = int(word) if word.isdigit() else seen.setdefault(word, shape[k])
            equate(
                shape, tuple(wanted), f"{name} must have shape ({' '.join(self.patterns[name])})"
            )

    def check(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        seen: dict[str, tuple[int, str]] = {}
        for name, shape in shapes.items():
            for word, size in zip(self.axes(name, shape), shape):
                if word is None or word == "...":
                    continue
                if word.isdigit() and size != int(word):
                    declared = " ".join(self.patterns[name])
                    raise ShapeError(located(f"{name} has shape {shape}, not ({declared})"))
                first, owner = seen.setdefault(word, (size, name))
                if size != first:
                    raise ShapeError(located(f"{word} is {first} in {owner}, but {size} in {name}"))
