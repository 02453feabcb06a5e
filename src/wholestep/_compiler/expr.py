"""Scalar expressions: what a kernel computes at one point of its loops.

Expressions are immutable and interned, so equal ones are the same object and common subexpressions cost nothing.
They form a DAG that may be deep and heavily shared: walk it with `walk` and `substitute`, never by recursion.
"""

import dataclasses
import itertools
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from wholestep._graph.core import DType, evaluate
from wholestep._graph.scalar import BOOL, SCALAR_OPS, Bitcast, Cast, Literal, Map

_serials = itertools.count()
_NO_AXES: frozenset[Any] = frozenset()


@dataclasses.dataclass(frozen=True, eq=False)
class Buffer:
    """A flat run of elements, known by its identity. A boolean takes one byte, 0 or 1."""

    dtype: DType
    size: int

    @property
    def bytes(self) -> int:
        return self.size * self.dtype.itemsize


class _Entry(weakref.ref[Any]):
    """An entry of the table of expressions. A `WeakValueDictionary` would double the time to make an expression."""

    __slots__ = ("key",)
    key: tuple[Any, ...]


_interned: dict[tuple[Any, ...], _Entry] = {}


def _forget(entry: _Entry, table: dict[tuple[Any, ...], _Entry] = _interned) -> None:
    if table.get(entry.key) is entry:
        table.pop(entry.key, None)


class _Interning(type):
    def __call__(*key: Any) -> Any:
        """`key` is the class followed by the fields. Taken whole, it spares the collector a tuple for each entry."""
        if (entry := _interned.get(key)) is None or (expr := entry()) is None:
            expr = type.__call__(*key)
            entry = _interned[key] = _Entry(expr, _forget)
            entry.key = key
        return expr


class Expr(metaclass=_Interning):
    """`args` are the subexpressions, and `axes` the loop axes that the value depends on."""

    dtype: DType
    args: tuple["Expr", ...]
    axes: frozenset[Any]

    def __init__(self, dtype: DType, args: tuple["Expr", ...]) -> None:
        self.dtype = dtype
        self.args = args
        axes = _NO_AXES
        for arg in args:
            if not arg.axes <= axes:
                axes = axes | arg.axes if axes else arg.axes
        self.axes = axes
        self.serial = next(_serials)  # gives sets of expressions an order that does not depend on addresses

    def rebuild(self, args: Sequence[Any]) -> "Expr":
        """The same operation on other subexpressions, simplified."""
        raise NotImplementedError


class Const(Expr):
    def __init__(self, literal: Literal) -> None:
        super().__init__(literal.dtype, ())
        self.literal = literal
        self.number = literal.number


class Op(Expr):
    """An entry of `SCALAR_OPS`, or "cast" or "bitcast" to `dtype`, or "fma", which is `a * b + c` fused or not.

    "pair_dot" multiplies the two bfloat16 halves of `a` by those of `b`, and adds both products to `c` if there is one.
    """

    def __init__(self, name: str, dtype: DType, args: tuple[Expr, ...]) -> None:
        super().__init__(dtype, args)
        self.name = name

    def rebuild(self, args: Sequence[Expr]) -> Expr:
        return _folded(self.name, self.dtype, tuple(args))


def const(number: Any, dtype: DType) -> Const:
    return Const(Literal.of(number, dtype))


def op(name: str, *operands: Expr | float) -> Expr:
    """A scalar operation. A Python number takes the dtype of the last operand that is an expression."""
    dtype = [x for x in operands if isinstance(x, Expr)][-1].dtype
    args = tuple([x if isinstance(x, Expr) else const(x, dtype) for x in operands])
    return _folded(name, BOOL if name in SCALAR_OPS and SCALAR_OPS[name].compares else dtype, args)


def cast(x: Expr, dtype: DType) -> Expr:
    return _folded("cast", np.dtype(dtype), (x,))


def bitcast(x: Expr, dtype: DType) -> Expr:
    return _folded("bitcast", np.dtype(dtype), (x,))


def _folded(name: str, dtype: DType, args: tuple[Expr, ...]) -> Expr:
    """Only rewrites that keep every bit are made: `x + 0.0` stays, because it turns -0.0 into 0.0."""
    first, last = args[0], args[-1]
    if name in ("cast", "bitcast") and first.dtype == dtype:
        return first
    if isinstance(first, Const) and name != "fma" and all(isinstance(arg, Const) for arg in args):
        constants = [arg.literal.evaluate() for arg in args if isinstance(arg, Const)]
        primitive = Cast(dtype) if name == "cast" else Bitcast(dtype) if name == "bitcast" else Map(name)
        return Const(Literal(evaluate(primitive, constants)[0].tobytes(), dtype))
    if name == "select" and isinstance(first, Const):
        return args[1] if first.number else last
    if name == "select" and args[1] is last:
        return last
    if name in ("mul", "div") and isinstance(last, Const) and last.number == 1:
        return first
    if name == "mul" and isinstance(first, Const) and first.number == 1:
        return last
    return Op(name, dtype, args)


def walk(roots: Iterable[Expr], enter: Callable[[Expr], bool] | None = None) -> list[Expr]:
    """Each expression under `roots` once, after its subexpressions, leaving out those that `enter` turns down."""
    return _walk(roots, set(), enter)


def _walk(roots: Iterable[Expr], seen: set[Expr], enter: Callable[[Expr], bool] | None) -> list[Expr]:
    order: list[Expr] = []
    parents: list[Expr] = []
    unvisited = [iter(roots)]  # the rest of the roots, and then the rest of each parent's subexpressions
    while unvisited:
        for expr in unvisited[-1]:
            if expr not in seen:
                seen.add(expr)
                if enter is None or enter(expr):
                    if expr.args:
                        parents.append(expr)
                        unvisited.append(iter(expr.args))
                        break
                    order.append(expr)
        else:
            unvisited.pop()
            if parents:
                order.append(parents.pop())
    return order


_Key = TypeVar("_Key", bound=Expr)


def substitute(
    roots: Sequence[Expr], replacements: Mapping[_Key, Expr], then: Callable[[Expr], Expr] | None = None
) -> list[Any]:
    """Put replacements in place, all at once. `then` may rewrite each other expression, from the leaves up."""
    if not (replacements or then):
        return list(roots)
    new: dict[Expr, Expr] = dict(replacements.items())
    for expr in _walk(roots, set(new), None):
        args = tuple(map(new.__getitem__, expr.args))
        rebuilt = expr if args == expr.args else expr.rebuild(args)
        new[expr] = then(rebuilt) if then else rebuilt
    return [new[root] for root in roots]
