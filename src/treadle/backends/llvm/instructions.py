"""LLVM's text for the instructions of the loop IR that hold no others."""

from __future__ import annotations

import functools
import struct
from typing import Any

import numpy as np

from treadle.backends.llvm.target import Target
from treadle.graph.dtypes import BOOL, DType
from treadle.loops.ir import Instruction, Register, Type

# By operation: LLVM's name for floats, signed integers and unsigned ones.
_BINARY = {
    "add": ("fadd", "add", "add"),
    "sub": ("fsub", "sub", "sub"),
    "mul": ("fmul", "mul", "mul"),
    "div": ("fdiv", "sdiv", "udiv"),
    "rem": ("frem", "srem", "urem"),
    "and": ("", "and", "and"),
    "or": ("", "or", "or"),
    "xor": ("", "xor", "xor"),
    "shl": ("", "shl", "shl"),
    "shr": ("", "ashr", "lshr"),
    "lt": ("fcmp olt", "icmp slt", "icmp ult"),
    "le": ("fcmp ole", "icmp sle", "icmp ule"),
    "eq": ("fcmp oeq", "icmp eq", "icmp eq"),
    "ne": ("fcmp une", "icmp ne", "icmp ne"),
}
_PREDICATES = {"eq": "0", "lt": "1", "le": "2", "ne": "4"}  # As x86 numbers them.
_INTRINSICS = ("sqrt", "floor", "ceil", "trunc", "rint", "copysign", "fma")
_COLUMN = {"f": 0, "i": 1, "u": 2, "b": 2}
_BYTE: DType = np.dtype(np.uint8)


@functools.cache
def scalar_name(dtype: DType) -> str:
    if dtype.kind == "f":
        return "float" if dtype.itemsize == 4 else "double"
    return "i1" if dtype.kind == "b" else f"i{8 * dtype.itemsize}"


@functools.cache
def type_name(kind: Type | None) -> str:
    if kind is None or kind.pointer:
        return "void" if kind is None else "ptr"
    name = scalar_name(kind.dtype)
    return name if kind.lanes == 1 else f"<{kind.lanes} x {name}>"


@functools.cache
def in_memory(kind: Type) -> Type:
    """A bool takes a byte."""
    return Type(_BYTE if kind.dtype == BOOL else kind.dtype, kind.lanes)


def _suffix(kind: Type) -> str:
    name = f"f{8 * kind.dtype.itemsize}" if kind.dtype.kind == "f" else scalar_name(kind.dtype)
    return name if kind.lanes == 1 else f"v{kind.lanes}{name}"


def _literal(number: Any, dtype: DType) -> str:
    if dtype.kind == "f":
        with np.errstate(all="ignore"):
            return "0x" + struct.pack(">d", float(dtype.type(number))).hex().upper()
    return str(int(number))


def _orders(lanes: int) -> str:
    """For each mask, eight bytes: a vector's 32-bit words, with those of its true lanes first."""
    orders = [
        sorted(range(8), key=lambda word: ~mask >> word * lanes // 8 & 1)
        for mask in range(1 << lanes)
    ]
    entries = (f"i64 {int.from_bytes(bytes(order), 'little')}" for order in orders)
    return f"[{len(orders)} x i64] [{', '.join(entries)}]"


class Writer:
    """The text of one function's body, as it grows."""

    def __init__(self, target: Target, declarations: dict[str, str]) -> None:
        self.target, self.declarations = target, declarations
        self.entry: list[str] = []  # Stack memory is all taken at entry, so loops never grow it.
        self.lines: list[str] = []
        self.names: dict[Register, str] = {}
        self.count = 0
        # The comparison of floats behind a register, and whether it is inverted.
        self.tests: dict[Register | None, tuple[Instruction, bool]] = {}

    def fresh(self, prefix: str = "%v") -> str:
        self.count += 1
        return f"{prefix}{self.count}"

    def put(self, text: str) -> str:
        """Append an instruction that has a result, and return the result's name."""
        self.count += 1
        self.lines.append(f"  {(name := f'%v{self.count}')} = {text}")
        return name

    def name(self, x: Register) -> str:
        name = self.names.get(x)
        if name is None:
            assert x.constant is not None, "a register is used outside its scope"
            scalar = scalar_name(x.dtype)
            if isinstance(x.constant, tuple):
                name = "<" + ", ".join(f"{scalar} {_literal(n, x.dtype)}" for n in x.constant) + ">"
            else:
                name = _literal(x.constant, x.dtype)
                name = name if x.lanes == 1 else f"splat ({scalar} {name})"
            self.names[x] = name
        return name

    def typed(self, x: Register) -> str:
        return f"{type_name(x.type)} {self.name(x)}"

    def call(self, name: str, result: str, *args: tuple[str, str]) -> str:
        """Call a function, given each argument's type and text."""
        kinds = ", ".join(kind for kind, _ in args)
        head = f"{self.convention(name)}{result} @{name}"
        self.declarations.setdefault(name, f"declare {head}({kinds})")
        text = f"call {head}({', '.join(f'{kind} {x}' for kind, x in args)})"
        if result != "void":
            return self.put(text)
        self.lines.append("  " + text)
        return ""

    def convention(self, name: str) -> str:
        """x86 has so few registers that a call which a loop seldom makes must leave them alone."""
        is_plain = (
            name != "treadle_poll" or not self.target.is_x86 or "windows" in self.target.triple
        )
        return "" if is_plain else "preserve_mostcc "

    def pairs(self, *args: Register) -> list[tuple[str, str]]:
        return [(type_name(x.type), self.name(x)) for x in args]

    def simple(self, each: Instruction) -> None:
        op, args = each.op, each.args
        if op in _BINARY:
            mnemonic = _BINARY[op][_COLUMN[args[0].dtype.kind]] + " contract" * bool(each.detail)
            made = self.put(f"{mnemonic} {self.typed(args[0])}, {self.name(args[1])}")
            if op in _PREDICATES and args[0].dtype.kind == "f":
                self.tests[each.result] = each, False
            elif op == "xor" and args[1].constant == 1 and (test := self.tests.get(args[0])):
                self.tests[each.result] = test[0], not test[1]
        elif op in _INTRINSICS:
            made = self.intrinsic(op, args)
        else:
            kind = each.result.type if each.result is not None else None
            made = getattr(self, "_" + op)(kind, each.detail, *args)
        if each.result is not None:
            self.names[each.result] = made

    def intrinsic(self, name: str, args: tuple[Register, ...], *extra: tuple[str, str]) -> str:
        kind = args[0].type
        return self.call(
            f"llvm.{name}.{_suffix(kind)}", type_name(kind), *self.pairs(*args), *extra
        )

    def _neg(self, kind: Type, _: None, x: Register) -> str:
        return self.put(f"fneg {self.typed(x)}")

    def _abs(self, kind: Type, _: None, x: Register) -> str:
        if kind.dtype.kind == "i":
            return self.intrinsic("abs", (x,), ("i1", "false"))
        return self.intrinsic("fabs", (x,)) if kind.dtype.kind == "f" else self.name(x)

    def _extreme(self, which: str, a: Register, b: Register) -> str:
        if a.dtype.kind != "f":
            return self.intrinsic(("s" if a.dtype.kind == "i" else "u") + which, (a, b))
        test = self.put(
            f"fcmp {'olt' if which == 'min' else 'ogt'} {self.typed(a)}, {self.name(b)}"
        )
        mask = type_name(Type(BOOL, a.lanes))
        return self.put(f"select {mask} {test}, {self.typed(a)}, {self.typed(b)}")

    def _min(self, kind: Type, _: None, a: Register, b: Register) -> str:
        return self._extreme("min", a, b)

    def _max(self, kind: Type, _: None, a: Register, b: Register) -> str:
        return self._extreme("max", a, b)

    def _overflows(self, kind: Type, op: str, a: Register, b: Register) -> str:
        pair = f"{{{type_name(a.type)}, {type_name(kind)}}}"
        both = self.call(f"llvm.s{op}.with.overflow.{_suffix(a.type)}", pair, *self.pairs(a, b))
        return self.put(f"extractvalue {pair} {both}, 1")

    def _mul_high(self, kind: Type, _: None, *args: Register) -> str:
        wide = type_name(kind).replace("i64", "i128")
        # Unless they are frozen, LLVM's loop passes may widen a quotient to a 128-bit division,
        # which is a call of a library that is not there.
        frozen = [self.put(f"freeze {self.typed(x)}") for x in args]
        a, b = (self.put(f"zext {type_name(kind)} {x} to {wide}") for x in frozen)
        product = self.put(f"mul {wide} {a}, {b}")
        high = self.put(f"lshr {wide} {product}, {'64' if kind.lanes == 1 else 'splat (i128 64)'}")
        return self.put(f"trunc {wide} {high} to {type_name(kind)}")

    def _select(self, kind: Type, _: None, *args: Register) -> str:
        if kind.lanes == 1 and args[0] in self.tests and self.target.stops_at_avx2:
            test, is_inverted = self.tests[args[0]]
            if test.args[0].type == kind and set(test.args) != set(args[1:]):  # Else an extreme.
                return self._blend(kind, test, *(args[:0:-1] if is_inverted else args[1:]))
        return self.put("select " + ", ".join(map(self.typed, args)))

    def _blend(self, kind: Type, test: Instruction, yes: Register, no: Register) -> str:
        """With AVX2, LLVM chooses between two floats by a branch if the test has other uses."""
        name = type_name(Type(kind.dtype, 16 // kind.dtype.itemsize))
        a, b, *options = (
            (name, self.put(f"insertelement {name} poison, {self.typed(x)}, i32 0"))
            for x in (*test.args, no, yes)
        )
        compare, letter = ("sse2.cmp.sd", "d") if kind.dtype.itemsize == 8 else ("sse.cmp.ss", "s")
        mask = self.call(f"llvm.x86.{compare}", name, a, b, ("i8", _PREDICATES[test.op]))
        chosen = self.call(f"llvm.x86.sse41.blendvp{letter}", name, *options, (name, mask))
        return self.put(f"extractelement {name} {chosen}, i32 0")

    def _cast(self, kind: Type, _: None, x: Register) -> str:
        old, new = x.dtype, kind.dtype
        wider = old == BOOL or new.itemsize > old.itemsize
        if old.kind == "f":
            op = ("fpext" if wider else "fptrunc") if new.kind == "f" else f"fpto{_sign(new)}i"
        elif new.kind == "f":
            op = f"{_sign(old)}itofp"
        elif wider or new.itemsize < old.itemsize:
            op = ("sext" if old.kind == "i" else "zext") if wider else "trunc"
        else:
            return self.name(x)
        made = self.put(f"{op} {self.typed(x)} to {type_name(kind)}")
        return self.put(f"freeze {type_name(kind)} {made}") if op.startswith("fpto") else made

    def _bitcast(self, kind: Type, _: None, x: Register) -> str:
        return self.put(f"bitcast {self.typed(x)} to {type_name(kind)}")

    def _from_float16(self, kind: Type, _: None, bits: Register) -> str:
        """Only for a processor that has an instruction for it."""
        half = type_name(kind).replace("float", "half")
        made = self.put(f"bitcast {self.typed(bits)} to {half}")
        return self.put(f"fpext {half} {made} to {type_name(kind)}")

    def _add_pair_products(self, kind: Type, _: None, total: Register, *pairs: Register) -> str:
        """Each lane of the two operands holds two bfloat16s. Only for a machine's `pair_dots`."""
        halves = "<32 x bfloat>"
        operands = [(halves, self.put(f"bitcast {self.typed(x)} to {halves}")) for x in pairs]
        name = "llvm.x86.avx512bf16.dpbf16ps.512"
        return self.call(name, type_name(kind), *self.pairs(total), *operands)

    def _pointer(self, kind: Type, _: None, x: Register) -> str:
        return self.name(x) if x.type.pointer else self.put(f"inttoptr {self.typed(x)} to ptr")

    def _address(self, kind: Type, _: None, x: Register) -> str:
        return self.put(f"ptrtoint {self.typed(x)} to i64")

    def _offset(self, kind: Type | None, _: None, base: Register, index: Register) -> str:
        element = scalar_name(in_memory(base.type).dtype)
        return self.put(f"getelementptr {element}, {self.typed(base)}, {self.typed(index)}")

    def _splat(self, kind: Type, _: None, x: Register) -> str:
        name = type_name(kind)
        one = self.put(f"insertelement {name} poison, {self.typed(x)}, i32 0")
        zeros = f"<{kind.lanes} x i32> zeroinitializer"
        return self.put(f"shufflevector {name} {one}, {name} poison, {zeros}")

    def _extract(self, kind: Type, lane: int, x: Register) -> str:
        return self.put(f"extractelement {self.typed(x)}, i32 {lane}")

    def _vector(self, kind: Type, _: None, *scalars: Register) -> str:
        made = "poison"
        for lane, x in enumerate(scalars):
            made = self.put(f"insertelement {type_name(kind)} {made}, {self.typed(x)}, i32 {lane}")
        return made

    def _shuffle(self, kind: Type, lanes: tuple[int, ...], a: Register, b: Register) -> str:
        chosen = f"<{len(lanes)} x i32> <{', '.join(f'i32 {lane}' for lane in lanes)}>"
        return self.put(f"shufflevector {self.typed(a)}, {self.typed(b)}, {chosen}")

    def _any(self, kind: Type, _: None, mask: Register) -> str:
        return self.call(f"llvm.vector.reduce.or.{_suffix(mask.type)}", "i1", *self.pairs(mask))

    def _bits(self, mask: Register) -> str:
        bits = self.put(f"bitcast {self.typed(mask)} to i{mask.lanes}")
        return self.put(f"zext i{mask.lanes} {bits} to i64")

    def _count(self, kind: Type, _: None, mask: Register) -> str:
        return self.call("llvm.ctpop.i64", "i64", ("i64", self._bits(mask)))

    def _parted(self, kind: Type, _: None, x: Register, mask: Register) -> str:
        """By AVX-512's compression, or by AVX2's permutation from a table."""
        name, (values, flags) = type_name(kind), self.pairs(x, mask)
        if kind.lanes * kind.dtype.itemsize == 64:
            compress = f"llvm.experimental.vector.compress.{_suffix(kind)}"
            others = flags[0], self.put(f"xor {self.typed(mask)}, splat (i1 1)")
            # Filled up with zeros, it would wait on AMD for what its register held before.
            rest = self.call(compress, name, values, others, values)
            rest = self.call(f"llvm.vector.reverse.{_suffix(kind)}", name, (name, rest))
            return self.call(compress, name, values, flags, (name, rest))
        table, words = f"@orders{kind.lanes}", "<8 x i32>"
        if table not in self.declarations:
            self.declarations[table] = f"{table} = private constant {_orders(kind.lanes)}"
        entry = self.put(f"getelementptr i64, ptr {table}, i64 {self._bits(mask)}")
        order = self.put(f"load <8 x i8>, ptr {entry}, align 1")
        operands = f"bitcast {self.typed(x)} to {words}", f"zext <8 x i8> {order} to {words}"
        moved = self.call("llvm.x86.avx2.permd", words, *((words, self.put(y)) for y in operands))
        return self.put(f"bitcast {words} {moved} to {name}")

    def _from_memory(self, kind: Type, name: str) -> str:
        if kind.dtype != BOOL:
            return name
        return self.put(f"icmp ne {type_name(in_memory(kind))} {name}, zeroinitializer")

    def _to_memory(self, x: Register) -> tuple[str, str]:
        kind = type_name(in_memory(x.type))
        return kind, self.put(f"zext {self.typed(x)} to {kind}") if x.dtype == BOOL else self.name(
            x
        )

    def _masked(self, what: str, kind: Type, where: tuple[str, str], *rest: Any) -> str:
        """One of LLVM's masked accesses. `rest` is the mask or None, then the value if any."""
        mask, *value = rest
        stored = in_memory(kind)
        name = f"llvm.masked.{what}.{_suffix(stored)}." + "p0"
        name = name if where[0] == "ptr" else name.replace(".p0", f".v{kind.lanes}p0")
        where = (where[0], f"align 1 {where[1]}")
        lanes = type_name(Type(BOOL, kind.lanes))
        active = (lanes, "splat (i1 1)" if mask is None else self.name(mask))
        if value:
            return self.call(name, "void", self._to_memory(value[0]), where, active)
        zeros = (type_name(stored), "zeroinitializer")
        return self._from_memory(kind, self.call(name, zeros[0], where, active, zeros))

    def alignment(self, dtype: DType) -> int:
        """None is assumed: on a processor it costs nothing, and mapped weights often have none."""
        return 1

    def _load(self, kind: Type, _: None, pointer: Register, mask: Register | None = None) -> str:
        if mask is not None:
            return self._masked("load", kind, ("ptr", self.name(pointer)), mask)
        text = f"load {type_name(in_memory(kind))}, {self.typed(pointer)}"
        return self._from_memory(kind, self.put(f"{text}, align {self.alignment(kind.dtype)}"))

    def _store(self, _: None, __: None, pointer: Register, x: Register, mask: Any = None) -> None:
        if mask is not None:
            self._masked("store", x.type, ("ptr", self.name(pointer)), mask, x)
            return
        value, alignment = " ".join(self._to_memory(x)), self.alignment(x.dtype)
        self.lines.append(f"  store {value}, {self.typed(pointer)}, align {alignment}")

    def _places(self, base: Register, offsets: Register) -> tuple[str, str]:
        return f"<{offsets.lanes} x ptr>", self._offset(None, None, base, offsets)

    def _gather(self, kind: Type, _: None, base: Register, at: Register, mask: Any = None) -> str:
        return self._masked("gather", kind, self._places(base, at), mask)

    def _scatter(
        self, _: None, __: None, base: Register, at: Register, x: Register, mask: Any = None
    ) -> None:
        self._masked("scatter", x.type, self._places(base, at), mask, x)

    def _prefetch(self, _: None, to_write: bool | None, pointer: Register) -> None:
        options = [("i32", "1" if to_write else "0"), ("i32", "3"), ("i32", "1")]  # Close, data.
        self.call("llvm.prefetch.p0", "void", *self.pairs(pointer), *options)

    def allocate(self, text: str) -> str:
        name = self.fresh()
        self.entry.append(f"  {name} = alloca {text}")
        return name

    def _local(self, kind: Type, count: int) -> str:
        return self.allocate(f"[{count} x {scalar_name(in_memory(kind).dtype)}], align 64")

    def _variable(self, kind: Type, _: None) -> str:
        return self.allocate(type_name(kind))

    def _get(self, kind: Type, _: None, cell: Register) -> str:
        return self.put(f"load {type_name(kind)}, ptr {self.name(cell)}")

    def _set(self, _: None, __: None, cell: Register, x: Register) -> None:
        self.lines.append(f"  store {self.typed(x)}, ptr {self.name(cell)}")

    def _call(self, kind: Type | None, name: str | None, *args: Register) -> str:
        if name is not None:
            return self.call(name, type_name(kind), *self.pairs(*args))
        text = (
            f"call {type_name(kind)} {self.name(args[0])}({', '.join(map(self.typed, args[1:]))})"
        )
        if kind is not None:
            return self.put(text)
        self.lines.append("  " + text)
        return ""

    # Only the thread pool uses these.

    def _atomic_load(self, kind: Type, _: None, word: Register) -> str:
        return self.put(f"load atomic i64, {self.typed(word)} seq_cst, align 8")

    def _atomic_store(self, _: None, __: None, word: Register, x: Register) -> None:
        self.lines.append(f"  store atomic {self.typed(x)}, {self.typed(word)} seq_cst, align 8")

    def _exchange_if(self, kind: Type, _: None, *args: Register) -> str:
        pair = self.put(f"cmpxchg {', '.join(map(self.typed, args))} seq_cst seq_cst")
        return self.put(f"extractvalue {{i64, i1}} {pair}, 1")

    def _pause(self, _: None, __: None) -> None:
        if self.target.is_x86:
            self.call("llvm.x86.sse2.pause", "void")


def _sign(dtype: DType) -> str:
    return "s" if dtype.kind == "i" else "u"
