"""The `shapes=` option: sizes that the user has named or fixed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from treadle.errors import ShapeError, located


class DeclaredShapes:
    def __init__(self, shapes: Mapping[str, str] | None, parameters: Sequence[str] | None) -> None:
        self.patterns = {name: text.split() for name, text in (shapes or {}).items()}
        for name, words in self.patterns.items():
            if parameters is not None and name not in parameters:
                raise TypeError(located(f"shapes= names {name!r}, which is not a parameter"))
            for k, word in enumerate(words):
                if not (word.isidentifier() or word.isdigit() or (word, k) == ("...", 0)):
                    rule = "names and numbers between spaces, after an optional '...'"
                    raise ValueError(located(f"shapes[{name!r}] has {word!r}; write {rule}"))

    def axes(self, name: str, shape: tuple[int, ...]) -> list[str | None]:
        """The word for each axis of an argument: None if undeclared, "..." for a leading one."""
        words = self.patterns.get(name)
        if words is None:
            return [None] * len(shape)
        open_ended = words[:1] == ["..."]
        extra = len(shape) - len(words) + open_ended
        if extra < 0 or (extra and not open_ended):
            raise ShapeError(located(f"{name} has shape {shape}, not ({' '.join(words)})"))
        return [*["..."] * extra, *words[open_ended:]]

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
