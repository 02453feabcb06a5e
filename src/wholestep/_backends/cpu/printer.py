"""The loops of one kernel as an LLVM function.

Every function has the parameters `PARAMETERS`. It runs its tasks from `begin` up to `end`. Its n-th buffer lies at
`addresses[slots[n]]`, so kernels that differ only in their buffers share one function. Within a stage, `block` numbers
the block of rows, and the address of a local buffer counts from `local`, which is the thread's own.

An innermost loop steps a pointer through each array that it reads or writes. LLVM's own strength reduction would have
to discover those strides again, which took over a third of its time, so `native` turns that pass off.
"""

import collections
import contextlib
import hashlib
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from wholestep._backends.cpu.routines import ElementaryInstructions
from wholestep._backends.cpu.scalars import I64, Operand, literal, nan_literal, scalar_type, vector_type
from wholestep._backends.cpu.steps import Local, Prefetch, ScheduledKernel
from wholestep._backends.cpu.vectors import Shuffle
from wholestep._compiler.expr import Buffer, Const, Expr, Op, walk
from wholestep._compiler.index import Affine, Axis, Clamp, Index, Load, Position, Quotient, combine
from wholestep._compiler.loops import For, Horizontal, If, Lane, Let, Statement, Write, lane_of
from wholestep._graph.scalar import BOOL

PARAMETERS = "ptr %addresses, ptr %slots, i64 %begin, i64 %end, i64 %block, ptr %local"
_NAME_HEX_DIGITS = 24
_BYTES_WITH_MASK_REGISTERS = 64  # A processor with vectors this long has registers for booleans too.
_BYTE, _MASK = np.dtype(np.uint8), np.dtype(np.int32)
_Terms = tuple[tuple[Index, int], ...]


class Function(NamedTuple):
    """A kernel's function. Its name is a digest of its body, and so means the same code in every program."""

    name: str
    body: str  # the text between the braces
    lines: int
    declarations: Collection[str]  # those that the body needs


def function(scheduled: ScheduledKernel) -> Function:
    printer = _Printer(scheduled)
    printer.statements(scheduled.statements)
    body = "\n".join(["entry:", *printer.stack, *printer.lines, "  ret void"])
    name = f"@kernel.{hashlib.sha256(body.encode()).hexdigest()[:_NAME_HEX_DIGITS]}"
    return Function(name, body, len(printer.lines), printer.declarations)


def module_text(
    *, internal: Sequence[Function] = (), exported: Sequence[Function] = (), imported: Sequence[Function] = ()
) -> str:
    """Kernels for one module: those that only it calls, those that others call, and those that others define."""
    definitions = [
        f"define {linkage}void {kernel.name}({PARAMETERS}) nounwind {{\n{kernel.body}\n}}\n"
        for linkage, kernels in (("internal ", internal), ("", exported))
        for kernel in kernels
    ]
    declarations = {line for kernel in (*internal, *exported) for line in kernel.declarations}
    declarations.update(f"declare void {kernel.name}({PARAMETERS}) nounwind" for kernel in imported)
    return "\n".join([*definitions, *sorted(declarations), ""])


class _InnermostLoop(NamedTuple):
    """The loop that is being printed, if it holds no other."""

    axis: Axis
    name: str
    invariants: Collection[object]  # what was computed before the loop
    pointers: dict[tuple[Buffer, _Terms], str]  # for each index that is made only of the axis and of invariants


class _Induction(NamedTuple):
    """A pointer or an offset in bytes that a loop steps from `initial` to `final`, by the instruction `advance`."""

    name: str
    type: str
    initial: str | int
    advance: str
    final: str | int


class _Printer(ElementaryInstructions):
    def __init__(self, scheduled: ScheduledKernel) -> None:
        super().__init__(scheduled.processor)
        self.stack: list[str] = []
        self._pointers: dict[Buffer, str] = {}
        self._innermost: _InnermostLoop | None = None
        # What has been computed in this block and those around it. A scalar spread to n lanes has the key (expr, n).
        self._known: dict[object, Operand] = {axis: Operand(f"%{name}", I64) for name, axis in scheduled.given.items()}
        for number, buffer in enumerate(scheduled.buffers):
            slot = self.emit(f"getelementptr i32, ptr %slots, i64 {number}", I64)
            slot = self.emit(f"load i32, ptr {slot.name}", I64)
            entry = self.emit(f"getelementptr ptr, ptr %addresses, i32 {slot.name}", I64)
            if isinstance(buffer, Local):
                offset = self.emit(f"load i64, ptr {entry.name}", I64)
                self._pointers[buffer] = self.emit(f"getelementptr i8, ptr %local, {offset}", I64).name
            else:
                self._pointers[buffer] = self.emit(f"load ptr, ptr {entry.name}", I64).name

    def statements(self, statements: Sequence[Statement]) -> None:
        for statement in statements:
            match statement:
                case Let(value):
                    self._value(value)
                case Write(buffer, index, value):
                    self._write(buffer, index, value)
                case Prefetch(buffer, index):
                    self.declarations.add("declare void @llvm.prefetch.p0(ptr, i32, i32, i32)")
                    place = self._address(buffer, index.terms, index.offset)
                    self.lines.append(f"  call void @llvm.prefetch.p0(ptr {place}, i32 0, i32 2, i32 1)")
                case For():
                    self._loop(statement)
                case If(condition, then, otherwise):
                    test = self._value(condition)
                    name = f"if{len(self.lines)}"
                    self.lines.append(f"  br {test}, label %{name}.then, label %{name}.else")
                    for suffix, body in (("then", then), ("else", otherwise)):
                        self.start(f"{name}.{suffix}")
                        with self._block():
                            self.statements(body)
                        self.lines.append(f"  br label %{name}.end")
                    self.start(f"{name}.end")

    @contextlib.contextmanager
    def _block(self) -> Iterator[None]:
        outer = len(self._known)
        yield
        while len(self._known) > outer:
            self._known.popitem()

    def _loop(self, loop: For) -> None:
        start, stop = map(self._value, loop.span) if loop.span else (literal(0, I64), literal(loop.axis.size, I64))
        if _runs_once(loop):
            with self._block():
                self._known[loop.axis] = start
                self.statements(loop.body)
            return
        firsts = [start, *(self._as_wide(carry.first, _width(carry.variable)) for carry in loop.carries)]
        before, name, top = self.label, f"for{len(self.lines)}", len(self.lines)
        pointers: dict[tuple[Buffer, _Terms], str] = {}
        self._innermost = None if _has_loop(loop.body) else _InnermostLoop(loop.axis, name, set(self._known), pointers)
        self.lines.append(f"  br label %{name}")
        self.start(name)
        phis = [self.emit("", first.dtype, first.width) for first in firsts]
        with self._block():
            self._known.update(zip([loop.axis, *(carry.variable for carry in loop.carries)], phis, strict=True))
            self.statements(loop.body)
            lasts = [self._as_wide(carry.next, _width(carry.variable)) for carry in loop.carries]
        following = self.emit(f"add nuw nsw {phis[0]}, 1", I64)
        for line, (first, last) in enumerate(zip(firsts, [following, *lasts], strict=True), top + 2):
            self.lines[line] += f"phi {first.type} [{first.name}, %{before}], [{last.name}, %{self.label}]"

        # Only now is it known which pointers the body uses. The lines that start them are moved in front of the loop.
        self._innermost, end = None, len(self.lines)
        places, inductions = self._inductions(pointers, loop.axis, start, stop)
        test = f"{following}, {stop.name}"
        inside, advances = [], []
        for variable, kind, initial, advance, final in inductions:
            inside.append(f"  {variable} = phi {kind} [{initial}, %{before}], [{variable}.next, %{self.label}]")
            advances.append(f"  {variable}.next = {advance}")
            test = f"{kind} {variable}.next, {final}"  # This spares the counter, unless the body needs that too.
        header, body = self.lines[top : top + 2 + len(phis)], self.lines[top + 2 + len(phis) : end]
        self.lines[top:] = [*self.lines[end:], *header, *inside, *places, *body, *advances]
        self.lines.append(f"  br {self.emit(f'icmp ne {test}', BOOL)}, label %{name}, label %{name}.end")
        self.start(f"{name}.end")
        self._known.update(zip((carry.variable for carry in loop.carries), lasts, strict=True))

    def _inductions(
        self, pointers: Mapping[tuple[Buffer, _Terms], str], axis: Axis, start: Operand, stop: Operand
    ) -> tuple[list[str], list[_Induction]]:
        """Print what a loop's pointers start from. Returns the lines that define them inside it, and what it steps.

        Pointers with the same stride share one offset. A pointer with a stride of its own is stepped itself.
        """
        by_stride = collections.defaultdict(list)
        for (buffer, terms), pointer in pointers.items():
            base = self._address(buffer, tuple([term for term in terms if term[0] is not axis]))
            by_stride[dict(terms).get(axis, 0) * buffer.dtype.itemsize].append((pointer, base))
        places = [f"  {pointer} = {_beyond(base, 0)}" for pointer, base in by_stride.pop(0, ())]
        inductions = []
        for stride, group in by_stride.items():
            initial, final = (
                self.emit(f"mul nsw {end}, {stride}", I64).name if end.number is None else int(end.number) * stride
                for end in (start, stop)
            )
            name, base = group[0]
            if len(group) == 1:
                first, last = (self.emit(_beyond(base, x), I64).name if x else base for x in (initial, final))
                inductions.append(_Induction(name, "ptr", first, _beyond(name, stride), last))
            else:
                name += ".offset"
                inductions.append(_Induction(name, "i64", initial, f"add nsw i64 {name}, {stride}", final))
                places += [f"  {pointer} = {_beyond(base, name)}" for pointer, base in group]
        # The loop tests the last one, and an offset is usually tested against a constant.
        return places, sorted(inductions, key=lambda induction: induction.type == "i64")

    # Expressions.

    def _value(self, root: Expr) -> Operand:
        known = self._known
        if root not in known:
            # An index is printed by whatever uses it, since an address needs only a part of it.
            if waiting := [arg for arg in root.args if arg not in known and not isinstance(arg, Index)]:
                for expr in walk(waiting, lambda e: e not in known and not isinstance(e, Index)):
                    if expr not in known:
                        known[expr] = self._compute(expr)
            known[root] = self._compute(root)
        return known[root]

    def _as_wide(self, expr: Expr, width: int) -> Operand:
        value = self._value(expr)
        if value.width == width:
            return value
        if (expr, width) not in self._known:
            self._known[expr, width] = self.spread(value, width)
        return self._known[expr, width]

    def _compute(self, expr: Expr) -> Operand:
        width = _width(expr)
        match expr:
            case Const() if math.isnan(expr.number):
                return nan_literal(expr.literal)
            case Const():
                return literal(expr.number, expr.dtype)
            case Op():
                return self.apply(expr.name, expr.dtype, [self._as_wide(arg, width) for arg in expr.args])
            case Load():
                return self._load(expr.buffer, expr.index)
            case Lane():
                return Operand(f"<{', '.join(f'i64 {lane}' for lane in range(width))}>", I64, width)
            case Affine():
                return self._affine(expr, width)
            case Quotient():
                return self.emit(
                    f"udiv {self._value(expr.dividend)}, {literal(expr.divisor, I64, width).name}", I64, width
                )
            case Clamp():
                return self._clamp(self._value(expr.value), expr.size)
            case Position():
                return self._position(expr, width)
            case Horizontal():
                return self._horizontal(expr.op, self._as_wide(expr.vector, expr.lane.size))
            case Shuffle() if expr.dtype == BOOL and self.processor.vector_bytes < _BYTES_WITH_MASK_REGISTERS:
                return self.test("lt", self._as_mask(expr, width), 0)
            case Shuffle():
                return self._shuffled(expr, self._as_wide)
        raise AssertionError(f"{type(expr).__name__} is used outside its loop")

    def _shuffled(self, expr: Shuffle, operand: Callable[[Expr, int], Operand]) -> Operand:
        wide = max(map(_width, expr.args))
        moved = self.shuffle(operand(expr.args[0], wide), operand(expr.args[1], wide), expr.picks)
        return moved if _width(expr) else self.lane(moved, 0)

    def _as_mask(self, expr: Expr, width: int) -> Operand:
        """Booleans as 32-bit lanes of zeros or ones. Without mask registers, a shuffle of bits is slow to compile."""
        if (key := (expr, width, _MASK)) not in self._known:
            if isinstance(expr, Shuffle) and _width(expr) == width:
                self._known[key] = self._shuffled(expr, self._as_mask)
            else:
                self._known[key] = self._convert("sext", self._as_wide(expr, width), _MASK)
        return self._known[key]

    def _affine(self, index: Affine, width: int) -> Operand:
        """A sum is built up a term at a time, so that indices with the same leading terms share them."""
        if not index.terms:
            return literal(index.offset, I64)
        if index.offset:
            first, second = self._value(index - index.offset), literal(index.offset, I64, width)
        elif len(index.terms) == 1:
            atom, factor = index.terms[0]
            return self.emit(f"mul nsw {self._value(atom)}, {literal(factor, I64, width).name}", I64, width)
        else:
            *leading, last = sorted(index.terms, key=lambda term: (_width(term[0]), -abs(term[1])))
            first, second = self._as_wide(combine(leading), width), self._as_wide(combine([last]), width)
        return self.emit(f"add nsw {first}, {second.name}", I64, width)

    def _position(self, expr: Position, width: int) -> Operand:
        lane = lane_of(expr)
        if lane is None or (stride := expr.index.stride(lane)) is None:
            return self.cast(self._value(expr.index), expr.dtype)
        # Counting across the lanes in the narrow dtype spares a vector of 64-bit integers.
        first = self.spread(self.cast(self._value(expr.index - lane * stride), expr.dtype), width)
        steps = (np.arange(width) * stride).astype(expr.dtype)
        return self.emit(f"add {first}, <{', '.join(str(literal(n, expr.dtype)) for n in steps)}>", expr.dtype, width)

    def _clamp(self, x: Operand, size: int) -> Operand:
        if x.dtype.kind == "i":
            x = self.apply("max", x.dtype, [x, literal(0, x.dtype, x.width)])
        if size - 1 < np.iinfo(x.dtype).max:
            x = self.apply("min", x.dtype, [x, literal(size - 1, x.dtype, x.width)])
        return self.cast(x._replace(dtype=np.dtype(f"u{x.dtype.itemsize}")), I64)

    def _horizontal(self, op: str, vector: Operand) -> Operand:
        odd = []
        while vector.width > 1:
            half = vector.width // 2
            if vector.width % 2:
                odd.append(self.lane(vector, vector.width - 1))
            halves = [self.shuffle(vector, None, range(start, start + half)) for start in (0, half)]
            vector = self.apply(op, vector.dtype, halves)
        total = self.lane(vector, 0)
        for extra in odd:
            total = self.apply(op, total.dtype, [total, extra])
        return total

    # Memory. A boolean is a byte there, and a bit in a register.

    def _load(self, buffer: Buffer, index: Index) -> Operand:
        dtype = _BYTE if buffer.dtype == BOOL else buffer.dtype
        places, span, picks = self._places(buffer, index)
        kind = vector_type(scalar_type(dtype), span)
        parts = [self.emit(f"load {kind}, ptr {place}, align {dtype.itemsize}", dtype, span) for place in places]
        if picks:
            value = self.shuffle(parts[0], None, picks)
        else:
            value = parts[0] if span == _width(index) else self.joined(parts)
        return self.cast(value, BOOL) if buffer.dtype == BOOL else value

    def _write(self, buffer: Buffer, index: Index, expr: Expr) -> None:
        value = self._as_wide(expr, _width(index))
        value = self.cast(value, _BYTE) if buffer.dtype == BOOL else value
        places, span, picks = self._places(buffer, index)
        value = self.shuffle(value, None, picks) if picks else value
        for lane, place in enumerate(places):
            part = value if span else self.lane(value, lane)
            self.lines.append(f"  store {part}, ptr {place}, align {value.dtype.itemsize}")

    def _places(self, buffer: Buffer, index: Index) -> tuple[list[str], int, Sequence[int]]:
        """The addresses to access, the lanes at each (0 for a scalar), and their order if it is reversed."""
        lane = lane_of(index)
        if lane is None:
            return [self._address(buffer, index.terms, index.offset)], 0, ()
        stride = index.stride(lane)
        scalar = tuple([term for term in index.terms if lane not in term[0].axes])
        if stride is None:
            varying = combine(term for term in index.terms if lane in term[0].axes)
            base, offsets = self._address(buffer, scalar, index.offset), self._value(varying)
            return [self._offset(buffer, base, self.lane(offsets, n).name) for n in range(lane.size)], 0, ()
        if stride == 1:
            return [self._address(buffer, scalar, index.offset)], lane.size, ()
        if stride == -1:
            return [self._address(buffer, scalar, index.offset - (lane.size - 1))], lane.size, range(lane.size)[::-1]
        return [self._address(buffer, scalar, index.offset + n * stride) for n in range(lane.size)], 0, ()

    def _address(self, buffer: Buffer, terms: _Terms, offset: int = 0) -> str:
        """The constant part is added last, where it becomes the displacement of an instruction."""
        if (place := self._known.get((buffer, terms))) is None:
            place = self._known[buffer, terms] = Operand(self._pointer(buffer, terms), I64)
        return self._offset(buffer, place.name, offset) if offset else place.name

    def _pointer(self, buffer: Buffer, terms: _Terms) -> str:
        if buffer not in self._pointers:
            self._pointers[buffer] = f"%stack{len(self.stack)}"
            self.stack.append(f"  {self._pointers[buffer]} = alloca [{buffer.bytes} x i8], align 64")
        place = self._pointers[buffer]
        loop = self._innermost
        if loop and (even := tuple([term for term in terms if term[0] is loop.axis or term[0] in loop.invariants])):
            place = loop.pointers.setdefault((buffer, even), f"%{loop.name}.at{len(loop.pointers)}")
            terms = tuple([term for term in terms if term not in even])
        return self._offset(buffer, place, self._value(combine(terms)).name) if terms else place

    def _offset(self, buffer: Buffer, place: str, elements: str | int) -> str:
        return self.emit(f"getelementptr i{buffer.dtype.itemsize * 8}, ptr {place}, i64 {elements}", I64).name


def _beyond(place: str, offset_bytes: str | int) -> str:
    return f"getelementptr i8, ptr {place}, i64 {offset_bytes}"


def _runs_once(loop: For) -> bool:
    """Whether the loop only gives its axis a value, so that it is printed as a block."""
    return loop.span is not None and not loop.carries and loop.span[1] is loop.span[0] + 1


def _has_loop(statements: Sequence[Statement]) -> bool:
    for statement in statements:
        if isinstance(statement, For) and (not _runs_once(statement) or _has_loop(statement.body)):
            return True
        if isinstance(statement, If) and _has_loop([*statement.then, *statement.otherwise]):
            return True
    return False


def _width(expr: Expr | Axis) -> int:
    lane = lane_of(expr)
    return lane.size if lane else 0
