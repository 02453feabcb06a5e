"""The part of printing a launch that is the same in CUDA C and WGSL: blocks, loops, names and index arithmetic."""

import abc
import contextlib
import itertools
from collections.abc import Iterator, Sequence

from wholestep._backends.gpu.program import Barrier, Define, Launch, Unrolled
from wholestep._compiler.expr import Buffer, Const, Expr, Op, walk
from wholestep._compiler.index import Affine, Clamp, Index, Load, Position, Quotient
from wholestep._compiler.loops import For, If, Let, Statement, Write
from wholestep._graph.core import DType


class Printer(abc.ABC):
    """Prints the body of one launch, a line for each operation, so that every operand is a name or a literal.

    A subclass declares the unsigned indices `group` and `thread`, leaves early as the launch asks, and calls
    `statements`. Wherever a method takes a dtype, None stands for the unsigned type of indices.
    """

    def __init__(self, launch: Launch) -> None:
        self.launch = launch
        self.lines: list[str] = []
        self._depth = 1
        self._numbers = itertools.count()
        self._names: dict[Expr, str] = {launch.group: "group", launch.thread: "thread"}
        self._until_barrier: set[Expr] = set()

    @abc.abstractmethod
    def declare(self, name: str, dtype: DType | None, value: str, *, mutable: bool = False) -> str:
        """A declaration, without its semicolon."""

    @abc.abstractmethod
    def constant(self, constant: Const) -> str:
        """A literal that is safe as the operand of any operator."""

    @abc.abstractmethod
    def operation(self, operation: Op, operands: Sequence[str]) -> str: ...

    @abc.abstractmethod
    def load(self, buffer: Buffer, index: str) -> str: ...

    @abc.abstractmethod
    def store(self, buffer: Buffer, index: str, value: str) -> str:
        """A statement, without its semicolon."""

    @abc.abstractmethod
    def clamp(self, value: str, dtype: DType, size: int) -> str:
        """A value of an integer dtype as an index from 0 to `size - 1`. The size may exceed the dtype's range."""

    @abc.abstractmethod
    def position(self, index: str, dtype: DType) -> str:
        """An index, which is never negative, as a value of an integer dtype."""

    @abc.abstractmethod
    def barrier(self) -> str:
        """A statement, without its semicolon."""

    def unroll_next_loop(self) -> None:  # noqa: B027
        """Ask for that, if the language has a way to."""

    def number(self, number: int) -> str:
        """A literal of the index type."""
        return f"{number % 2**32}u"

    def line(self, text: str) -> None:
        self.lines.append("    " * self._depth + text)

    def value(self, root: Expr) -> str:
        """The name of an expression, after the lines that compute whatever of it is not yet known."""
        for expr in walk([root], lambda expr: expr not in self._names):
            text = self.expression(expr, [self._names[arg] for arg in expr.args])
            literal = isinstance(expr, Const) or (isinstance(expr, Affine) and not expr.terms)
            self._names[expr] = text if literal else self._declared(expr, text)
            in_shared = isinstance(expr, Load) and expr.buffer in self.launch.shared
            if in_shared or not self._until_barrier.isdisjoint(expr.args):
                self._until_barrier.add(expr)
        return self._names[root]

    def statements(self, statements: Sequence[Statement]) -> None:
        for statement in statements:
            match statement:
                case Let(value):
                    self.value(value)
                case Define(name, value):
                    self._names[name] = self.value(value)
                case Write(buffer, index, value):
                    self.line(self.store(buffer, self.value(index), self.value(value)) + ";")
                case Barrier():
                    self.line(self.barrier() + ";")
                    self._forget_shared()
                case If(condition, then, otherwise):
                    with self.block(f"if ({self.value(condition)})"):
                        self.statements(then)
                    if otherwise:
                        with self.block("else"):
                            self.statements(otherwise)
                case For():
                    self._loop(statement)
                case _:
                    raise AssertionError(statement)

    @contextlib.contextmanager
    def block(self, head: str) -> Iterator[None]:
        """Braces, outside which nothing computed inside is known."""
        outer = dict(self._names)
        self.line(head + " {")
        self._depth += 1
        yield
        self._depth -= 1
        self.line("}")
        self._names = {expr: name for expr, name in outer.items() if self._names.get(expr) == name}

    def _forget_shared(self) -> None:
        for expr in self._until_barrier:
            self._names.pop(expr, None)
        self._until_barrier.clear()

    def _loop(self, loop: For) -> None:
        assert loop.span is None
        self._forget_shared()  # a barrier late in the body comes before the start of the next iteration
        for carry in loop.carries:
            self._names[carry.variable] = self._declared(carry.variable, self.value(carry.first), mutable=True)
        if isinstance(loop, Unrolled):
            self.unroll_next_loop()
        iteration = f"n{next(self._numbers)}"
        start = self.declare(iteration, None, self.number(0), mutable=True)
        with self.block(f"for ({start}; {iteration} < {self.number(loop.axis.size)}; {iteration}++)"):
            self._names[loop.axis] = iteration
            self.statements(loop.body)
            variables = [self._names[carry.variable] for carry in loop.carries]
            values = [self.value(carry.next) for carry in loop.carries]
            # One variable may take another's value, so it is copied before any is assigned.
            values = [
                self._declared(c.next, x) if x in variables else x for c, x in zip(loop.carries, values, strict=True)
            ]
            for variable, value in zip(variables, values, strict=True):
                self.line(f"{variable} = {value};")

    def _declared(self, expr: Expr, text: str, *, mutable: bool = False) -> str:
        is_index = isinstance(expr, Index)
        name = f"{'n' if is_index else 'v'}{next(self._numbers)}"
        self.line(self.declaration(name, expr, text, mutable=mutable) + ";")
        return name

    def declaration(self, name: str, expr: Expr, text: str, *, mutable: bool) -> str:
        return self.declare(name, None if isinstance(expr, Index) else expr.dtype, text, mutable=mutable)

    def expression(self, expr: Expr, args: Sequence[str]) -> str:
        """The text of an expression, given the names of its operands. A subclass adds what only its device has."""
        match expr:
            case Const():
                return self.constant(expr)
            case Op():
                return self.operation(expr, args)
            case Load():
                return self.load(expr.buffer, args[0])
            case Position():
                return self.position(args[0], expr.dtype)
            case Clamp():
                return self.clamp(args[0], expr.value.dtype, expr.size)
            case Quotient():
                return f"{args[0]} / {self.number(expr.divisor)}"
            case Affine():
                return self._sum(expr, args)
        raise AssertionError(f"{type(expr).__name__} is used where it has no value")

    def _sum(self, index: Affine, atoms: Sequence[str]) -> str:
        terms = [
            (factor < 0, atom if abs(factor) == 1 else f"{atom} * {self.number(abs(factor))}")
            for atom, (_, factor) in zip(atoms, index.terms, strict=True)
        ]
        if index.offset:
            terms.append((index.offset < 0, self.number(abs(index.offset))))
        added = " + ".join(text for negative, text in terms if not negative) or self.number(0)
        return (
            " - ".join([added, *(text for negative, text in terms if negative)]) if atoms else self.number(index.offset)
        )
