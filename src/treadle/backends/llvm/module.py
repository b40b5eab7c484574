"""Loop IR to the text of an LLVM module: control flow, tasks and run-time services."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from treadle.backends.llvm import state
from treadle.backends.llvm.instructions import Writer, type_name
from treadle.backends.llvm.target import Target
from treadle.loops.ir import Function, Instruction, Register, Type, free_registers

_RARE = ', !prof !{!"branch_weights", i32 1, i32 4000}'
HOT = '"hot-branches"'  # On a function that is worth more of LLVM's passes,
_MOST_HOT_LINES = 3000  # unless they would take long.


class Module:
    """`level` is LLVM's for generating code: 0 takes a fifth of the time, and gives slower code."""

    def __init__(self, functions: Sequence[Function], target: Target, level: int = 2) -> None:
        self.target, self.level = target, level
        self.exports = [function.name for function in functions]
        self.declarations: dict[str, str] = {}
        self.tasks: dict[str, str] = {}  # By text, so that identical ones are compiled once.
        self.loop_hints: list[int] = []
        self._definitions = {function.name: self._function(function) for function in functions}
        for function in functions:
            self.declarations.pop(function.name, None)
        for text, name in self.tasks.items():
            self._definitions[name] = f"define hidden i64 @{name}{text}"
        self.text = self._text(set(self._definitions))

    def units(self, count: int) -> list[str]:
        """The functions dealt into at most `count` modules of about one size, the largest last."""
        lengths = {name: len(text) for name, text in self._definitions.items()}
        piles: list[set[str]] = [set() for _ in range(max(1, min(count, len(lengths))))]
        for name in sorted(lengths, key=lambda name: -lengths[name]):
            min(piles, key=lambda pile: sum(map(lengths.__getitem__, pile))).add(name)
        return sorted(map(self._text, piles), key=len)

    def _text(self, defined: set[str]) -> str:
        # A call gives its arguments' types, so a declaration need not. Nor may it be `dso_local`:
        # units are loaded apart, perhaps beyond the reach of a 32-bit offset.
        parts = [
            text if name in defined else f"declare i64 @{name}()"
            for name, text in self._definitions.items()
        ]
        parts += self.declarations.values()
        for k, count in enumerate(self.loop_hints):
            parts.append(f'!{k} = distinct !{{!{k}, !{{!"llvm.loop.unroll.count", i32 {count}}}}}')
        width = f'"min-legal-vector-width"="{8 * self.target.machine.vector_bytes}"'
        parts.append(f'attributes #0 = {{ noinline nounwind "no-builtins" {width} }}')
        return f'target triple = "{self.target.triple}"\n\n' + "\n".join(parts) + "\n"

    def externals(self) -> list[str]:
        return [name for name in self.declarations if not name.startswith(("llvm.", "@"))]

    def _body(self) -> Body:
        return Body(self)

    def _function(self, function: Function) -> str:
        """Its first parameter is the thread's state, if it uses any service."""
        writer = self._body()
        names = ["%state", *(f"%p{k}" for k in range(1, len(function.parameters)))]
        writer.names.update(zip(function.parameters, names))
        head = ", ".join(map(writer.typed, function.parameters))
        start = f"define {writer.convention(function.name)}i64 @{function.name}"
        return f"{start}({head}) {writer.finish(function.body)}"


class Body(Writer):
    def __init__(self, module: Module) -> None:
        super().__init__(module.target, module.declarations)
        self.module = module
        self.exits: list[str] = []
        self.is_hot = False

    def finish(self, body: list[Instruction]) -> str:
        self.run(body)
        mark = f" {HOT}" * (self.is_hot and len(self.lines) <= _MOST_HOT_LINES)
        return "\n".join([f"#0{mark} {{", *self.entry, *self.lines, "  ret i64 0", "}\n"])

    def run(self, body: list[Instruction]) -> None:
        for each in body:
            if each.bodies:
                getattr(self, "_" + each.op)(each)
            else:
                self.simple(each)

    def start(self, label: str) -> None:
        """Fall through into a new basic block."""
        self.lines += [f"  br label %{label}", f"{label}:"]

    def branch(self, test: str, yes: str, no: str, then: str, note: str = "") -> None:
        self.lines += [f"  br i1 {test}, label %{yes}, label %{no}{note}", f"{then}:"]

    @contextmanager
    def rarely(self, test: str) -> Iterator[None]:
        inside, after = self.fresh("rare"), self.fresh("after")
        self.branch(test, inside, after, inside, _RARE)
        yield
        self.start(after)

    def pass_on(self, status: str) -> None:
        with self.rarely(self.put(f"icmp ne i64 {status}, 0")):
            self.lines += [f"  ret i64 {status}", self.fresh("dead") + ":"]

    def _for(self, each: Instruction) -> None:
        start, stop, step = map(self.name, each.args)
        before, body, latch, after = (self.fresh(x) for x in ("for", "body", "latch", "after"))
        index, following = self.fresh(), self.fresh()
        self.names[each.binds[0]] = index
        self.start(before)
        self.branch(self.put(f"icmp slt i64 {start}, {stop}"), body, after, body)
        self.lines.append(f"  {index} = phi i64 [{start}, %{before}], [{following}, %{latch}]")
        self.exits.append(after)
        self.run(each.bodies[0])
        self.exits.pop()
        self.start(latch)
        self.lines.append(f"  {following} = add nsw i64 {index}, {step}")
        note = ""
        if each.detail is not None:
            note = f", !llvm.loop !{len(self.module.loop_hints)}"
            self.module.loop_hints.append(each.detail)
        self.branch(self.put(f"icmp slt i64 {following}, {stop}"), body, after, after, note)

    def _forever(self, each: Instruction) -> None:
        body, after = self.fresh("body"), self.fresh("after")
        self.start(body)
        self.exits.append(after)
        self.run(each.bodies[0])
        self.exits.pop()
        self.lines += [f"  br label %{body}", f"{after}:"]

    def _break_if(self, _: None, __: None, condition: Register) -> None:
        onward = self.fresh("onward")
        self.branch(self.name(condition), self.exits[-1], onward, onward)

    def _if(self, each: Instruction) -> None:
        yes, no, after = (self.fresh(x) for x in ("then", "else", "after"))
        self.branch(self.name(each.args[0]), yes, no, yes, _RARE * (each.detail == "rare"))
        self.is_hot |= each.detail == "hot"
        self.run(each.bodies[0])
        self.lines += [f"  br label %{after}", f"{no}:"]
        self.run(each.bodies[1])
        self.start(after)

    def _return(self, _: None, __: None, status: Register) -> None:
        self.lines += [f"  ret {self.typed(status)}", self.fresh("dead") + ":"]

    def _task(self, each: Instruction) -> None:
        captured = free_registers(each)
        record = "{" + ", ".join(type_name(x.type) for x in captured) + "}"
        closure, inner = self.allocate(record), Body(self.module)
        for k, x in enumerate(captured):
            field = f"getelementptr {record}, ptr CLOSURE, i32 0, i32 {k}"
            there = inner.put(field.replace("CLOSURE", "%closure"))
            inner.names[x] = inner.put(f"load {type_name(x.type)}, ptr {there}")
            here = self.put(field.replace("CLOSURE", closure))
            self.lines.append(f"  store {self.typed(x)}, ptr {here}")
        inner.names.update(zip(each.binds, ("%part", "%parts")))
        text = "(ptr %state, ptr %closure, i64 %part, i64 %parts) " + inner.finish(each.bodies[0])
        name = self.module.tasks.setdefault(text, f"task{len(self.module.tasks)}")
        if each.args:
            arguments = [("ptr", x) for x in ("%state", f"@{name}", closure)]
            parts, pieces = self.pairs(*each.args)
            if pieces[1] == "1":
                self.pass_on(self.call("treadle_launch", "i64", *arguments, parts))
            else:
                self.pass_on(self.call("treadle_launch_pieces", "i64", *arguments, parts, pieces))
        else:
            self.pass_on(self.put(f"call i64 @{name}(ptr %state, ptr {closure}, i64 0, i64 1)"))

    def word(self, index: int) -> str:
        return self.put(f"getelementptr i64, ptr %state, i64 {index}")

    def _threads(self, kind: Type, _: None) -> str:
        return self.put(f"load i64, ptr {self.word(state.THREADS)}")

    def _slot(self, kind: Type, slot: int) -> str:
        return self.put(f"load ptr, ptr {self.word(state.SLOTS + 2 * slot)}")

    def _reserve(self, kind: Type, detail: tuple[int, bool], size: Register) -> str:
        slot, keep = detail
        capacity = self.put(f"load i64, ptr {self.word(state.SLOTS + 2 * slot + 1)}")
        with self.rarely(self.put(f"icmp ugt {self.typed(size)}, {capacity}")):
            numbers = [("i64", x) for x in (str(slot), self.name(size), str(int(keep)))]
            self.pass_on(self.call("treadle_grow", "i64", ("ptr", "%state"), *numbers))
        return self._slot(kind, slot)

    def _swap(self, _: None, slots: tuple[int, int]) -> None:
        places = [self.word(state.SLOTS + 2 * slot + k) for slot in slots for k in (0, 1)]
        kinds = ["ptr", "i64"] * 2
        old = [self.put(f"load {kind}, ptr {place}") for kind, place in zip(kinds, places)]
        for kind, value, place in zip(kinds, old[2:] + old[:2], places):
            self.lines.append(f"  store {kind} {value}, ptr {place}")

    def _python(self, _: None, site: int, words: Register) -> None:
        arguments = [("ptr", "%state"), ("i64", str(site)), *self.pairs(words)]
        self.pass_on(self.call("treadle_python", "i64", *arguments))

    def _report(self, _: None, site: int, *details: Register) -> None:
        self.call(
            "treadle_report", "i64", ("ptr", "%state"), ("i64", str(site)), *self.pairs(*details)
        )

    def _subgraph(self, _: None, name: str, *arguments: Register) -> None:
        self.pass_on(self.call(name, "i64", ("ptr", "%state"), *self.pairs(*arguments)))

    def _spend(self, _: None, __: None, work: Register) -> None:
        fuel = self.word(state.FUEL)
        left = self.put(f"sub i64 {self.put(f'load i64, ptr {fuel}')}, {self.name(work)}")
        self.lines.append(f"  store i64 {left}, ptr {fuel}")
        with self.rarely(self.put(f"icmp slt i64 {left}, 0")):
            self.pass_on(self.call("treadle_poll", "i64", ("ptr", "%state")))
