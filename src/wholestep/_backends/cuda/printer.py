"""Launches as CUDA C. The source includes no header, so NVRTC needs no toolkit beside it."""

import dataclasses
from collections.abc import Collection, Sequence

import numpy as np

from wholestep._backends.gpu.printer import Printer
from wholestep._backends.gpu.program import Component, GpuProgram, Launch, Shuffle, VectorLoad
from wholestep._compiler.expr import Buffer, Const, Expr, Op
from wholestep._compiler.text import kernel_name
from wholestep._graph.core import DType

# What C++ leaves undefined, or defines otherwise than NumPy does.
_PRELUDE = """\
typedef signed char i8; typedef short i16; typedef int i32; typedef long long i64;
typedef unsigned char u8; typedef unsigned short u16; typedef unsigned int u32; typedef unsigned long long u64;
#define GENERIC template <class T> static __device__ __forceinline__
template <class T, int count> struct alignas(count * sizeof(T)) Vector { T elements[count]; };

GENERIC T maximum(T a, T b) { return a > b || a != a ? a : b; }
GENERIC T minimum(T a, T b) { return a < b || a != a ? a : b; }
GENERIC T negated(T a) { return T(0ull - u64(a)); }
GENERIC T magnitude(T a) { return a < 0 ? negated(a) : a; }
GENERIC bool is_minus_one(T a) { return T(-1) < T(1) && a == T(-1); }
GENERIC T quotient(T a, T b) { return b == 0 ? T(0) : is_minus_one(b) ? negated(a) : T(a / b); }
GENERIC T modulo(T a, T b) { return b == 0 || is_minus_one(b) ? T(0) : T(a % b); }
GENERIC T shift_left(T a, T n) { return u64(n) < 8 * sizeof(T) ? T(u64(a) << n) : T(0); }
GENERIC T shift_right(T a, T n) { return u64(n) < 8 * sizeof(T) ? T(a >> n) : T(T(a >> (8 * sizeof(T) - 1)) >> 1); }
GENERIC T logistic(T x, T exp_of_minus_abs) { return (x < 0 ? exp_of_minus_abs : T(1)) / (1 + exp_of_minus_abs); }
template <class T, class F> static __device__ __forceinline__ T to_integer(F x, T least, T most) {
    return x != x ? T(0) : x <= F(least) ? least : x >= F(most) ? most : T(x);
}
"""
_SIGNS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^"}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<="}
_MATH_NAMES = {"abs": "fabs", "round": "rint", "rem": "fmod"}  # the other functions have C's names already
_INTEGER_FUNCTIONS = {
    "neg": "negated",
    "abs": "magnitude",
    "div": "quotient",
    "rem": "modulo",
    "shl": "shift_left",
    "shr": "shift_right",
}
_FROM_BITS = {4: "__int_as_float", 8: "__longlong_as_double"}
_TO_BITS = {4: "__float_as_int", 8: "__double_as_longlong"}


@dataclasses.dataclass(frozen=True)
class Source:
    text: str
    names: dict[Launch, str]  # of the kernel that each launch runs


def print_program(program: GpuProgram) -> Source:
    """One translation unit. Launches whose code is the same share a kernel.

    A kernel has a parameter for each of `launch.buffers`. It is the buffer's address, or for an input or an output of
    the program, the address of a table entry that holds that.
    """
    tabled = {*program.inputs, *program.outputs}
    by_code: dict[tuple[int, str], str] = {}
    names, kernels = {}, []
    for launch in program.launches:
        key = threads, code = launch.thread.size, _CudaPrinter(launch).kernel(tabled)
        if key not in by_code:
            title = kernel_name(launch.kernel)
            by_code[key] = name = f"{title.split()[0]}_{len(by_code)}"
            kernels.append(f'// {title}\nextern "C" __global__ void __launch_bounds__({threads}) {name}{code}\n')
        names[launch] = by_code[key]
    return Source("\n".join([_PRELUDE, *kernels]), names)


def _type(dtype: DType) -> str:
    if dtype.kind == "f":
        return "float" if dtype.itemsize == 4 else "double"
    return "bool" if dtype.kind == "b" else f"{dtype.kind}{8 * dtype.itemsize}"


def _integer(number: int, dtype: DType) -> str:
    if number == -(2**63):  # its magnitude is not a literal of any signed type
        return f"i64({number + 1} - 1)"
    suffix = {"i32": "", "u32": "u", "u64": "ull"}.get(_type(dtype))
    return f"{_type(dtype)}({number})" if suffix is None or number < 0 else f"{number}{suffix}"


class _CudaPrinter(Printer):
    def __init__(self, launch: Launch) -> None:
        super().__init__(launch)
        self._index = np.dtype(np.uint64 if launch.wide else np.uint32)
        self._buffers = {buffer: f"b{n}" for n, buffer in enumerate(launch.buffers)}
        self._buffers |= {buffer: f"s{n}" for n, buffer in enumerate(launch.shared)}

    def kernel(self, tabled: Collection[Buffer]) -> str:
        """The parameter list and the body."""
        launch, parameters = self.launch, []
        for buffer in launch.buffers:
            name = self._buffers[buffer]
            pointer = f"{'' if buffer in launch.writes else 'const '}{_type(buffer.dtype)}*"
            if buffer in tabled:
                parameters.append(f"{pointer} const* __restrict__ {name}_entry")
                self.line(f"{pointer} __restrict__ {name} = *{name}_entry;")
            else:
                parameters.append(f"{pointer} __restrict__ {name}")
        for buffer in launch.shared:
            self.line(f"__shared__ __align__(16) {_type(buffer.dtype)} {self._buffers[buffer]}[{buffer.size}];")
        width, height = launch.grid
        group = "blockIdx.x" if height == 1 else f"blockIdx.y * {self.number(width)} + blockIdx.x"
        self.line(f"const {_type(self._index)} group = {group}, thread = threadIdx.x;")
        if width * height > launch.group.size:
            self.line(f"if (group >= {self.number(launch.group.size)}) return;")
        if launch.condition is not None:
            self.line(f"if (!{self.value(launch.condition)}) return;")
        self.statements(launch.body)
        return "\n".join([f"({', '.join(parameters)}) {{", *self.lines, "}"])

    def number(self, number: int) -> str:
        return _integer(number % 2 ** (8 * self._index.itemsize), self._index)

    def declare(self, name: str, dtype: DType | None, value: str, *, mutable: bool = False) -> str:
        return f"{'' if mutable else 'const '}{_type(self._index if dtype is None else dtype)} {name} = {value}"

    def declaration(self, name: str, expr: Expr, text: str, *, mutable: bool) -> str:
        if isinstance(expr, VectorLoad):
            return f"const auto {name} = {text}"
        return super().declaration(name, expr, text, mutable=mutable)

    def expression(self, expr: Expr, args: Sequence[str]) -> str:
        match expr:
            case VectorLoad():
                return f"*(const Vector<{_type(expr.dtype)}, {expr.count}>*)&{self.load(expr.buffer, args[0])}"
            case Component():
                return f"{args[0]}.elements[{expr.number}]"
            case Shuffle():
                return f"__shfl_xor_sync(0xffffffffu, {args[0]}, {expr.distance})"
        return super().expression(expr, args)

    def unroll_next_loop(self) -> None:
        self.line("#pragma unroll")

    def constant(self, constant: Const) -> str:
        dtype, value = constant.dtype, constant.literal.evaluate().flat[0]
        if dtype.kind == "b":
            return "true" if value else "false"
        if dtype.kind != "f":
            return _integer(int(value), dtype)
        if not np.isfinite(value):
            return f"{_FROM_BITS[dtype.itemsize]}({value.view(f'u{dtype.itemsize}'):#x})"
        # Enough digits to give back every bit, whatever NumPy's print options are.
        text = np.format_float_scientific(value, trim="0") + ("f" if dtype.itemsize == 4 else "")
        return f"({text})" if np.signbit(value) else text

    def operation(self, operation: Op, operands: Sequence[str]) -> str:
        name, dtype, x = operation.name, operation.dtype, operands[0]
        if name == "select":
            return f"{x} ? {operands[1]} : {operands[2]}"
        if name in _COMPARISONS:
            return f" {_COMPARISONS[name]} ".join(operands)
        if name in ("max", "min"):
            return f"{name}imum({', '.join(operands)})"
        if name in ("cast", "bitcast"):
            return _conversion(name, x, operation.args[0].dtype, dtype)
        return (_float_operation if dtype.kind == "f" else _integer_operation)(name, operands, dtype)

    def load(self, buffer: Buffer, index: str) -> str:
        return f"{self._buffers[buffer]}[{index}]"

    def store(self, buffer: Buffer, index: str, value: str) -> str:
        return f"{self.load(buffer, index)} = {value}"

    def clamp(self, value: str, dtype: DType, size: int) -> str:
        if dtype.kind == "i":
            value = f"maximum({value}, {_integer(0, dtype)})"
        return f"minimum({value}, {_integer(min(size - 1, np.iinfo(dtype).max), dtype)})"

    def position(self, index: str, dtype: DType) -> str:
        return f"{_type(dtype)}({index})"

    def barrier(self) -> str:
        return "__syncthreads()"


def _conversion(name: str, x: str, source: DType, target: DType) -> str:
    if name == "bitcast" and target.kind == "f":
        return f"{_FROM_BITS[target.itemsize]}({x})"
    if name == "bitcast" and source.kind == "f":
        return f"{_TO_BITS[source.itemsize]}({x})"
    if source.kind == "f" and target.kind in "iu":
        limits = np.iinfo(target)
        return f"to_integer({x}, {_integer(limits.min, target)}, {_integer(limits.max, target)})"
    return f"{_type(target)}({x})"


def _float_operation(name: str, operands: Sequence[str], dtype: DType) -> str:
    x, suffix = operands[0], "f" if dtype.itemsize == 4 else ""
    if name in _SIGNS:
        return f" {_SIGNS[name]} ".join(operands)
    if name == "neg":
        return f"-{x}"
    if name == "logistic":
        return f"logistic({x}, exp{suffix}(-fabs{suffix}({x})))"
    return f"{_MATH_NAMES.get(name, name)}{suffix}({', '.join(operands)})"


def _integer_operation(name: str, operands: Sequence[str], dtype: DType) -> str:
    if name in _INTEGER_FUNCTIONS:
        return f"{_INTEGER_FUNCTIONS[name]}({', '.join(operands)})"
    if name == "not":
        return f"{'!' if dtype.kind == 'b' else '~'}{operands[0]}"
    # Signed overflow is undefined, and narrow unsigned types are promoted to a signed one.
    wrapping = "u64" if dtype.itemsize == 8 else "u32"
    if name in ("add", "sub", "mul", "fma") and _type(dtype) != wrapping:
        operands = [f"{wrapping}({x})" for x in operands]
    return "{} * {} + {}".format(*operands) if name == "fma" else f" {_SIGNS[name]} ".join(operands)
