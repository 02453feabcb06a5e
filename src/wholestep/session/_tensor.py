"""The user's handle on a node."""

from __future__ import annotations

import dataclasses
import numbers
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn, Self, TypeAlias

import numpy as np

import wholestep as ws
from wholestep import nn
from wholestep._array.array import ArrayLike
from wholestep._base.errors import ArgumentError, BoundsError, DTypeError
from wholestep._base.options import as_bool
from wholestep._graph.core import DType, Host
from wholestep.session import _display
from wholestep.session._axes import KINDS, Axes, Spec, fitted, parse
from wholestep.session._grid import Layout
from wholestep.session._memory import Memory, converted
from wholestep.session._node import DEVICE_ONLY, HOSTED, VIRTUAL, Handle, Node, Operation
from wholestep.session._operations import Along, Compose, Pointwise, over_flattened
from wholestep.session._registry import as_label, require_live

Operand: TypeAlias = "Tensor | ArrayLike"
_Operator: TypeAlias = Callable[["Tensor", Operand], "Tensor"]


def _operators(
    sign: str, function: Callable[[Any, Any], ws.Array], *, compares: bool = False
) -> tuple[_Operator, _Operator]:
    """A pointwise operator and its reflection. A number is part of the operation, and not a node."""

    def forward(self: Tensor, other: Operand, /) -> Tensor:
        if isinstance(other, numbers.Real):
            number = float(other)
            return self._unary(f"{{0}} {sign} {number:g}", lambda x: function(x, number), is_detached=compares)
        return formula(self._memory, Pointwise(f"{{0}} {sign} {{1}}", function), self, other, is_detached=compares)

    def reflected(self: Tensor, other: Operand, /) -> Tensor:
        if isinstance(other, numbers.Real):
            number = float(other)
            return self._unary(f"{number:g} {sign} {{0}}", lambda x: function(number, x))
        return formula(self._memory, Pointwise(f"{{0}} {sign} {{1}}", function), other, self)

    return forward, reflected


def _power(base: Any, exponent: Any) -> ws.Array:
    """A whole exponent stays one, so that a square is a product."""
    return ws.pow(base, int(exponent) if isinstance(exponent, float) and exponent in range(-8, 9) else exponent)


def _elementwise(name: str, function: Callable[[ws.Array], ws.Array]) -> Callable[[Tensor], Tensor]:
    def method(self: Tensor) -> Tensor:
        return self._unary(f"{name}({{0}})", function)

    method.__name__, method.__doc__ = name, f"The formula `{name}` of each element."
    return method


class Tensor(Handle):
    """A node of a `Session`: a parameter, an input, a constant, or a formula made of those with operators."""

    __slots__ = ("_memory", "_node")
    __array_ufunc__ = None  # so that NumPy's operators defer to ours

    def __init__(self, memory: Memory, node: Node, /) -> None:
        self._memory = memory
        self._node = node

    @property
    def id(self) -> int:
        return self._node.id

    @property
    def label(self) -> str | None:
        return self._node.label

    def named(self, label: str) -> Self:
        """Give it a label, by which the session finds and prints it. Returns the same tensor."""
        require_live(self._node).label = as_label(label)
        return self

    @property
    def axes(self) -> str:
        """As `batch|input->output`, with `?` for a size and `...` for axes that nothing determines yet."""
        return str(self._memory.axes(self._node))

    @property
    def shape(self) -> tuple[int, ...]:
        """That of its array: the batch axes, then the output axes, then the input axes."""
        return self._memory.complete_axes(self._node).shape

    @property
    def dtype(self) -> DType:
        return self._node.dtype

    @property
    def storage(self) -> str:
        """ "virtual" (inlined, not kept), "device-only" (kept for compiled code) or "hosted" (kept, and readable)."""
        return self._node.storage

    @storage.setter
    def storage(self, storage: str) -> None:
        node = require_live(self._node)
        if storage not in (VIRTUAL, DEVICE_ONLY, HOSTED):
            raise ArgumentError(f"The storage is {VIRTUAL!r}, {DEVICE_ONLY!r} or {HOSTED!r}. Got {storage!r}.")
        if storage != HOSTED and (node.is_root or node.kind in ("parameter", "step")):
            raise ArgumentError(f"{node} cannot be {storage}: roots, parameters and the step are always hosted.")
        if storage == VIRTUAL and node.operation is None:
            raise ArgumentError(f"{node} cannot be virtual, since no formula computes it. Make it {DEVICE_ONLY!r}.")
        self._memory.generation += node.storage == VIRTUAL != storage  # routines left out what they assigned to it
        node.chosen_storage = storage
        self._memory.registry.revision += 1

    @property
    def value(self) -> ws.Array:
        """The contents, which for a formula are those of the last step. Assign an array, or a number for all."""
        return self._memory.contents.read(self._node, grad=False)

    @value.setter
    def value(self, value: ArrayLike) -> None:
        self._memory.contents.write(self._node, value, grad=False)

    @property
    def grad(self) -> ws.Array:
        """The gradient, from the last backward pass, of the sum of all the roots' elements."""
        return self._memory.contents.read(self._node, grad=True)

    @grad.setter
    def grad(self, grad: ArrayLike) -> None:
        self._memory.contents.write(self._node, grad, grad=True)

    @property
    def value_at(self) -> _Elements:
        """`t.value_at[index]` reads part of the value, and assigning to it writes that part."""
        return _Elements(self, grad=False)

    @property
    def grad_at(self) -> _Elements:
        """As `value_at`, for the gradient."""
        return _Elements(self, grad=True)

    def points(self, x: int = 0, y: int | None = None, *, grad: bool = False) -> Host:
        """For plots: component `x` of every example, of shape (n,), or with `y` the pairs, of shape (n, 2).

        The examples run along the batch axes, or without any along the first axis. The other axes are the components.
        """
        array = np.asarray(self.grad if as_bool("points", "grad", grad) else self.value)
        table = array.reshape(int(np.prod(array.shape[: self._node.axes.ranks[0] or 1])), -1)
        for component in (x,) if y is None else (x, y):
            if not (isinstance(component, int | np.integer) and -table.shape[1] <= component < table.shape[1]):
                raise BoundsError(
                    f"points got the component {component!r}, but {self._node} has 0 to {table.shape[1] - 1}."
                )
        return np.array(table[:, x if y is None else [x, y]])

    def render(
        self,
        *,
        layout: Layout | None = None,
        inline: bool = False,
        grad: bool = False,
        code: bool = False,
        low_level: bool = False,
    ) -> _display.Display:
        """The value as a grid of grids, or `inline`, to print or to show in a notebook.

        `layout` lists the axes by position or label, ending with those for the rows and the columns. `grad` adds the
        gradient, `code` the graph that computes the tensor, and `low_level` its loops.
        """
        options = {"inline": inline, "grad": grad, "code": code, "low_level": low_level}
        return _display.tensors(self._memory, [self._node], layout=layout, **options)

    def tree(self, depth: int | None = None) -> _display.Display:
        """The expression, down to `depth` levels below this one."""
        return _display.tree(self._memory, require_live(self._node), depth)

    def sum(self, *axes: str) -> Tensor:
        """The sum over the axes with these labels or kinds ("batch", "input", "output"), or over all."""
        return self._along("sum", lambda x, at: x.sum(axis=at), axes or KINDS, reduces=True)

    def mean(self, *axes: str) -> Tensor:
        """As `sum`, the mean."""
        return self._along("mean", lambda x, at: x.mean(axis=at), axes or KINDS, reduces=True)

    def softmax(self, *axes: str) -> Tensor:
        """The softmax over the axes with these labels or kinds, or over the output axes."""
        return self._along("softmax", over_flattened(nn.softmax), axes or ("output",), reduces=False)

    def log_softmax(self, *axes: str) -> Tensor:
        """The logarithm of `softmax`, without overflow."""
        return self._along("log_softmax", over_flattened(nn.log_softmax), axes or ("output",), reduces=False)

    def apply(self, function: Callable[[ws.Array], ws.Array]) -> Tensor:
        """The formula of any function of an array that keeps its shape, such as `nn.elu` or `ws.sin`."""
        if not callable(function):
            raise DTypeError(f"apply takes a function of an array, such as nn.elu. Got {function!r}.")
        name = getattr(function, "__name__", type(function).__name__).strip("<>")
        return self._unary(f"{name}({{0}})", function)

    def detach(self) -> Tensor:
        """The same value, through which no gradient flows. A root that is only to be looked at should end in it."""
        return self._unary("detach({0})", ws.stop_gradient, is_detached=True)

    relu = _elementwise("relu", nn.relu)
    gelu = _elementwise("gelu", nn.gelu)
    silu = _elementwise("silu", nn.silu)
    sigmoid = _elementwise("sigmoid", nn.sigmoid)
    softplus = _elementwise("softplus", nn.softplus)
    tanh = _elementwise("tanh", ws.tanh)
    exp = _elementwise("exp", ws.exp)
    log = _elementwise("log", ws.log)
    sqrt = _elementwise("sqrt", ws.sqrt)
    __abs__ = _elementwise("abs", ws.abs)

    __add__, __radd__ = _operators("+", operator.add)
    __sub__, __rsub__ = _operators("-", operator.sub)
    __mul__, __rmul__ = _operators("*", operator.mul)
    __truediv__, __rtruediv__ = _operators("/", operator.truediv)
    __pow__, __rpow__ = _operators("**", _power)
    __lt__ = _operators("<", operator.lt, compares=True)[0]
    __le__ = _operators("<=", operator.le, compares=True)[0]
    __gt__ = _operators(">", operator.gt, compares=True)[0]
    __ge__ = _operators(">=", operator.ge, compares=True)[0]

    def __eq__(self, other: object, /) -> bool:
        """Whether it is the same node, so that lists of tensors can be searched."""
        if isinstance(other, numbers.Number | np.ndarray | ws.Array):
            raise DTypeError(
                f"== and != tell whether two tensors are one node, and cannot compare {self._node} with numbers. "
                "Compare its `value`, or for a formula write tensor.apply(lambda x: x == 0)."
            )
        return self is other

    __hash__ = Handle.__hash__

    def __neg__(self) -> Tensor:
        return self._unary("-{0}", operator.neg)

    def __matmul__(self, other: Operand, /) -> Tensor:
        return formula(self._memory, Compose(), self, other)

    def __rmatmul__(self, other: Operand, /) -> Tensor:
        return formula(self._memory, Compose(), other, self)

    def __float__(self) -> float:
        return float(self.value)

    def __int__(self) -> int:
        return int(self.value)

    def __format__(self, spec: str) -> str:
        return format(self.value, spec) if spec else str(self)

    def __bool__(self) -> NoReturn:
        raise DTypeError(f"{self._node} is a formula, which is neither true nor false. Test its `value`.")

    def __getitem__(self, index: Any) -> NoReturn:
        raise DTypeError(f"{self._node} cannot be indexed. Read or write part of it with `value_at[index]`.")

    def __setitem__(self, index: Any, values: Any) -> NoReturn:
        self.__getitem__(index)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NoReturn:
        raise DTypeError(
            f"{self._node} is a session's tensor, not an array. Take its `value`, or to build a formula with a "
            "function of arrays, write tensor.apply(function)."
        )

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> NoReturn:
            hint = " Its `value` is an array, which has. A formula for the rate goes in session.rate."
            is_public = not name.startswith("_")
            raise AttributeError(f"A session's tensor has no {name!r}.{hint * (is_public and hasattr(ws.Array, name))}")

    def __repr__(self) -> str:
        return repr(self.render())

    def _repr_html_(self) -> str:
        return self.render()._repr_html_()

    def _unary(self, template: str, function: Callable[[ws.Array], ws.Array], *, is_detached: bool = False) -> Tensor:
        return formula(self._memory, Pointwise(template, function), self, is_detached=is_detached)

    def _along(self, name: str, function: Callable[..., ws.Array], axes: tuple[str, ...], *, reduces: bool) -> Tensor:
        if not all(isinstance(axis, str) and axis.isidentifier() for axis in axes):
            raise ArgumentError(f"{name} takes the labels or kinds of axes, such as 'batch'. Got {axes!r}.")
        return formula(self._memory, Along(name, function, axes, reduces), self)


@dataclasses.dataclass(frozen=True)
class _Elements:
    tensor: Tensor
    grad: bool

    def __getitem__(self, index: Any) -> ws.Array:
        return self.tensor._memory.contents.read(self.tensor._node, grad=self.grad)[index]

    def __setitem__(self, index: Any, values: ArrayLike) -> None:
        contents, node = self.tensor._memory.contents, self.tensor._node
        contents.write(node, contents.read(node, grad=self.grad).at[index].set(values), grad=self.grad)


def handle(memory: Memory, node: Node) -> Tensor:
    if not isinstance(node.handle, Tensor):
        node.handle = Tensor(memory, node)
    return node.handle


def node_of(memory: Memory, tensor: Tensor) -> Node:
    if tensor._memory is not memory:
        raise ArgumentError(f"{tensor._node} belongs to another session. Copy it with session.constant(tensor.value).")
    return require_live(tensor._node)


def constant(memory: Memory, values: ArrayLike, axes: Spec | None, label: str | None, varies: bool) -> Node:
    owner = f"The constant {label}" if label else "A constant"
    array = converted(values, memory.registry.dtype, owner)
    declared = fitted(Axes() if axes is None else parse(axes, Axes((), (), ())), array.shape, owner)
    return memory.registry.add("constant", label, declared=declared, initial=array, varies=varies)


def formula(memory: Memory, operation: Operation, *operands: Operand, is_detached: bool = False) -> Tensor:
    """An array among the operands becomes a constant, which goes again if the formula is refused."""
    nodes, lifted = [], []
    try:
        for operand in operands:
            if isinstance(operand, Tensor):
                nodes.append(node_of(memory, operand))
            else:
                nodes.append(constant(memory, operand, None, None, False))
                lifted.append(nodes[-1])
        node = memory.registry.add("formula", None, operation=operation, operands=tuple(nodes), is_detached=is_detached)
    except BaseException:
        memory.registry.drop(lifted)
        raise
    return handle(memory, node)
