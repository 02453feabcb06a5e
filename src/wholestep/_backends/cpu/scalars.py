"""LLVM instructions for each scalar operation, on one value or on a vector of them.

No instruction carries a fast-math flag, and only "fma" may fuse. So an expression gives the same bits wherever it is
inlined, and a value that is computed twice still equals itself.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from llvmlite.binding import llvm_version_info

from wholestep._backends.cpu.processor import Processor
from wholestep._graph.core import DType
from wholestep._graph.scalar import BOOL, Literal

_FLOAT = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv"}
_INTRINSICS = {
    "abs": "fabs",
    "floor": "floor",
    "round": "rint",
    "sqrt": "sqrt",
    "copysign": "copysign",
    "fma": "fmuladd",
}
_FLOAT_TESTS = {"eq": "oeq", "ne": "une", "lt": "olt", "le": "ole"}
# The instructions that multiply pairs of bfloat16 numbers, by their lanes: VDPBF16PS and BFDOT.
_X86_PAIR_DOTS = {lanes: f"llvm.x86.avx512bf16.dpbf16ps.{32 * lanes}" for lanes in (4, 8, 16)}
_ARM_PAIR_DOTS = {4: "llvm.aarch64.neon.bfdot.v4f32.v8bf16"}
_HAS_SPLAT = llvm_version_info >= (18,)
I64 = np.dtype(np.int64)


@functools.cache
def scalar_type(dtype: DType) -> str:
    if dtype.kind == "f":
        return "float" if dtype.itemsize == 4 else "double"
    return "i1" if dtype.kind == "b" else f"i{dtype.itemsize * 8}"


def vector_type(scalar: str, width: int) -> str:
    return f"<{width} x {scalar}>" if width else scalar


@functools.cache
def _type(dtype: DType, width: int) -> str:
    return vector_type(scalar_type(dtype), width)


class Operand(NamedTuple):
    """An SSA value or a constant. A `width` of 0 is a scalar. `number` is set where every lane is that constant."""

    name: str
    dtype: DType
    width: int = 0
    number: float | None = None

    @property
    def type(self) -> str:
        return _type(self.dtype, self.width)

    def __str__(self) -> str:
        return f"{_type(self.dtype, self.width)} {self.name}"


def literal(number: float, dtype: DType, width: int = 0) -> Operand:
    if dtype.kind == "f":
        exact = np.asarray(number, dtype).astype(np.float64)
        text = f"0x{int(exact.view(np.uint64)):016X}"
    else:
        text = str(bool(number)).lower() if dtype.kind == "b" else str(int(number))
    if width:
        lane = f"{scalar_type(dtype)} {text}"
        text = f"splat ({lane})" if _HAS_SPLAT else f"<{', '.join([lane] * width)}>"
    return Operand(text, dtype, width, number)


def nan_literal(nan: Literal) -> Operand:
    """A NaN with exactly its bits, which a Python float may change. It could be a pair of bfloat16 infinities."""
    bits = nan.evaluate().view(f"i{nan.dtype.itemsize}")
    return Operand(f"bitcast ({literal(bits.item(), bits.dtype)} to {scalar_type(nan.dtype)})", nan.dtype)


class Instructions:
    """The lines of one function so far, and the declarations that they need."""

    def __init__(self, processor: Processor) -> None:
        self.processor = processor
        self.lines: list[str] = []
        self.declarations: set[str] = set()
        self.label = "entry"  # of the block that is being written

    def start(self, label: str) -> None:
        self.lines.append(f"{label}:")
        self.label = label

    def emit(self, text: str, dtype: DType, width: int = 0) -> Operand:
        name = f"%v{len(self.lines)}"
        self.lines.append(f"  {name} = {text}")
        return Operand(name, dtype, width)

    def select(self, condition: Operand, a: Operand, b: Operand) -> Operand:
        return self.emit(f"select {condition}, {a}, {b}", a.dtype, a.width)

    def lane(self, x: Operand, lane: int) -> Operand:
        return self.emit(f"extractelement {x}, i32 {lane}", x.dtype) if x.width else x

    def joined(self, parts: Sequence[Operand]) -> Operand:
        vector = Operand("poison", parts[0].dtype, len(parts))
        for lane, part in enumerate(parts):
            vector = self.emit(f"insertelement {vector}, {part}, i32 {lane}", part.dtype, len(parts))
        return vector

    def shuffle(self, a: Operand, b: Operand | None, picks: Sequence[int]) -> Operand:
        mask = f"<{', '.join(f'i32 {pick}' for pick in picks)}>" if any(picks) else "zeroinitializer"
        other = b or a._replace(name="poison")
        return self.emit(f"shufflevector {a}, {other}, <{len(picks)} x i32> {mask}", a.dtype, len(picks))

    def spread(self, x: Operand, width: int) -> Operand:
        if x.number is not None:
            return literal(x.number, x.dtype, width)
        first = self.emit(f"insertelement <{width} x {x.type}> poison, {x}, i32 0", x.dtype, width)
        return self.emit(f"shufflevector {first}, {first.type} poison, <{width} x i32> zeroinitializer", x.dtype, width)

    def resized(self, x: Operand, width: int) -> Operand:
        """The first lanes of `x`, or all of them followed by lanes that hold anything."""
        if x.width == width:
            return x
        if not (x.width and width):
            return self.spread(x, width) if width else self.lane(x, 0)
        mask = ", ".join(f"i32 {lane if lane < x.width else 'poison'}" for lane in range(width))
        y = self.emit(f"shufflevector {x}, {x.type} poison, <{width} x i32> <{mask}>", x.dtype, width)
        return self.emit(f"freeze {y}", x.dtype, width) if width > x.width else y

    def apply(self, name: str, dtype: DType, args: Sequence[Operand]) -> Operand:
        """The operands have one width."""
        x = args[0]
        match name:
            case "select":
                return self.select(*args)
            case "cast":
                return self.cast(x, dtype)
            case "bitcast":
                return self._convert("bitcast", x, dtype)
            case "eq" | "ne" | "lt" | "le":
                return self.test(name, *args)
            case "max" | "min":
                return self._extreme(name, *args)
        return self._float(name, args) if dtype.kind == "f" else self._integer(name, args)

    def test(self, name: str, a: Operand, b: Operand | float) -> Operand:
        if a.dtype.kind == "f":
            return self._binary(f"fcmp {_FLOAT_TESTS[name]}", a, b, BOOL)
        return self._binary(f"icmp {name if name in ('eq', 'ne') else _sign(a) + name}", a, b, BOOL)

    def cast(self, x: Operand, dtype: DType) -> Operand:
        old, new = x.dtype, dtype
        if new.kind == "b":
            return self.test("ne", x, 0)
        if old.kind == "f" and new.kind == "f":
            return self._convert("fpext" if new.itemsize > old.itemsize else "fptrunc", x, new)
        if new.kind == "f":
            return self._convert(f"{_sign(x)}itofp", x, new)
        if old.kind == "f":
            # LLVM's own saturating conversion runs a lane at a time.
            limits = np.iinfo(new)
            y = self._convert("fptosi" if new.kind == "i" else "fptoui", x, new)
            y = self.select(self.test("le", x, limits.min), _like(y, limits.min), y)
            y = self.select(self.test("le", _like(x, limits.max), x), _like(y, limits.max), y)
            return self.select(self.test("ne", x, x), _like(y, 0), y)
        if old.kind == "b" or new.itemsize > old.itemsize:
            return self._convert("sext" if old.kind == "i" else "zext", x, new)
        return self._convert("trunc", x, new) if new.itemsize < old.itemsize else Operand(x.name, new, x.width)

    def _convert(self, how: str, x: Operand, dtype: DType) -> Operand:
        return self.emit(f"{how} {x} to {vector_type(scalar_type(dtype), x.width)}", dtype, x.width)

    def _binary(self, how: str, a: Operand, b: Operand | float, dtype: DType | None = None) -> Operand:
        other = b if isinstance(b, Operand) else _like(a, b)
        return self.emit(f"{how} {a}, {other.name}", a.dtype if dtype is None else dtype, a.width)

    def _call(self, function: str, args: Sequence[Operand]) -> Operand:
        x = args[0]
        self.declarations.add(f"declare {x.type} @{function}({', '.join(arg.type for arg in args)})")
        return self.emit(f"call {x.type} @{function}({', '.join(map(str, args))})", x.dtype, x.width)

    def _extreme(self, name: str, a: Operand, b: Operand) -> Operand:
        """A comparison and a select are one instruction on x86, which gives `b` if either is NaN."""
        if b.number is not None and b.number == b.number:
            a, b = b, a
        chosen = self.select(self.test("lt", b, a) if name == "max" else self.test("lt", a, b), a, b)
        if a.dtype.kind != "f" or (a.number is not None and a.number == a.number):
            return chosen
        return self.select(self.test("ne", a, a), a, chosen)

    def _float(self, name: str, args: Sequence[Operand]) -> Operand:
        x = args[0]
        if name in _FLOAT:
            return self._binary(_FLOAT[name], x, args[1])
        if name == "neg":
            return self.emit(f"fneg {x}", x.dtype, x.width)
        if name in _INTRINSICS:
            return self._call(f"llvm.{_INTRINSICS[name]}.{f'v{x.width}' * bool(x.width)}f{x.dtype.itemsize * 8}", args)
        return self._pair_dot(*args) if name == "pair_dot" else self.call_library(name, args)

    def _pair_dot(self, a: Operand, b: Operand, total: Operand | None = None) -> Operand:
        """An instruction takes only certain numbers of lanes, so other vectors are filled up or cut to fit."""
        functions = _X86_PAIR_DOTS if self.processor.is_x86 else _ARM_PAIR_DOTS
        operands, lanes = [total or _like(a, 0), a, b], min((n for n in functions if n >= a.width), default=None)
        if lanes is None:
            picks = [range(at, min(at + max(functions), a.width)) for at in range(0, a.width, max(functions))]
            parts = [self._pair_dot(*[self.shuffle(x, None, own) for x in (a, b, operands[0])]) for own in picks]
            return self.joined([self.lane(part, lane) for part in parts for lane in range(part.width)])
        c, x, y = (self.resized(operand, lanes) for operand in operands)
        # LLVM 15 gives the x86 instruction whole words, and later versions still accept that.
        halves = vector_type("i32", lanes) if self.processor.is_x86 else vector_type("bfloat", 2 * lanes)
        function = f"{c.type} @{functions[lanes]}"
        self.declarations.add(f"declare {function}({c.type}, {halves}, {halves})")
        left, right = (self.emit(f"bitcast {words} to {halves}", a.dtype).name for words in (x, y))
        result = self.emit(f"call {function}({c}, {halves} {left}, {halves} {right})", a.dtype, lanes)
        return self.resized(result, a.width)

    def call_library(self, name: str, args: Sequence[Operand]) -> Operand:
        """Call the C library's function for each lane."""
        x = args[0]
        function = {"rem": "fmod"}.get(name, name) + "f" * (x.dtype.itemsize == 4)
        results = [self._call(function, [self.lane(arg, lane) for arg in args]) for lane in range(x.width or 1)]
        return self.joined(results) if x.width else results[0]

    def _integer(self, name: str, args: Sequence[Operand]) -> Operand:
        x, y = args[0], args[-1]
        bits = x.dtype.itemsize * 8
        match name:
            case "neg":
                return self._binary("sub", _like(x, 0), x)
            case "abs":
                return self.select(self.test("lt", x, 0), self._integer("neg", args), x)
            case "not":
                return self._binary("xor", x, -1)
            case "div" | "rem":
                return self._divide(name, x, y)
            case "shl" | "shr":
                how = "shl" if name == "shl" else "ashr" if x.dtype.kind == "i" else "lshr"
                if y.number is not None and 0 <= y.number < bits:
                    return self._binary(how, x, y)
                emptied = self._binary(how, x, bits - 1) if how == "ashr" else _like(x, 0)
                return self.select(self._binary("icmp ult", y, bits, BOOL), self._binary(how, x, y), emptied)
        return self._binary(name, x, y)

    def _divide(self, name: str, x: Operand, y: Operand) -> Operand:
        """The processor traps on a divisor of 0, and on the least integer divided by -1."""
        if y.number is not None and y.number > 0:
            return self._binary(_sign(x) + name, x, y)
        special, result = self.test("eq", y, 0), _like(x, 0)
        if x.dtype.kind == "i":
            negates = self.test("eq", y, -1)
            special = self._binary("or", special, negates)
            result = self.select(negates, self._integer("neg", [x]), result) if name == "div" else result
        return self.select(special, result, self._binary(_sign(x) + name, x, self.select(special, _like(x, 1), y)))


def _like(x: Operand, number: float) -> Operand:
    return literal(number, x.dtype, x.width)


def _sign(x: Operand) -> str:
    return "s" if x.dtype.kind == "i" else "u"
