"""Reverse-mode derivatives."""

from collections.abc import Callable, Sequence
from typing import Any, Concatenate, Literal, ParamSpec, TypeVar, overload

import numpy as np

from wholestep._array.array import Array
from wholestep._base.errors import DTypeError, ShapeError
from wholestep._graph import build, derivatives
from wholestep._graph.scalar import is_float
from wholestep._transforms.arguments import Differentiated, describe, wraps
from wholestep._transforms.parts import name_of

P = ParamSpec("P")
T = TypeVar("T")
Aux = TypeVar("Aux")


# A gradient in the first argument has that argument's type. No call fits two of these overloads, since mypy
# would then take the result for an untyped function.
@overload
def grad(
    fun: Callable[Concatenate[T, P], Any], *, has_aux: Literal[False] = False
) -> Callable[Concatenate[T, P], T]: ...
@overload
def grad(
    fun: Callable[Concatenate[T, P], tuple[Any, Aux]], *, has_aux: Literal[True]
) -> Callable[Concatenate[T, P], tuple[T, Aux]]: ...
@overload
def grad(fun: Callable[P, Any], argnums: int | Sequence[int], has_aux: bool = False) -> Callable[P, Any]: ...
def grad(fun: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Callable[..., Any]:
    """Make the function that gives the gradient of `fun`, by reverse mode.

    Args:
        fun: A function that returns a floating scalar.
        argnums: The position of the argument to differentiate by, or a sequence of positions.
        has_aux: Whether `fun` returns `(scalar, aux)`. Only the scalar is differentiated.

    Returns:
        A function with the arguments of `fun`. It returns the gradient, or `(gradient, aux)` with `has_aux`. The
        gradient has the structure of its argument, with None for buffers, frozen leaves and leaves that are not
        floating. If `argnums` is a sequence, there is a tuple of gradients.

    Raises:
        ShapeError: In a call, the result of `fun` is not a scalar.
        DTypeError: In a call, `fun` reads out a value that is being differentiated, as `float(x)` does.

    Example:
        >>> ws.grad(lambda x: (x**2).sum())(ws.asarray([1.0, 3.0])).tolist()
        [2.0, 6.0]
    """

    @wraps(fun, "grad")
    def gradient(*args: Any, **kwargs: Any) -> Any:
        call = Differentiated("grad", fun, args, kwargs, argnums, has_aux)
        found = _gradient(call)
        return (found, call.aux) if has_aux else found

    return gradient


@overload
def value_and_grad(
    fun: Callable[Concatenate[T, P], Any], *, has_aux: Literal[False] = False
) -> Callable[Concatenate[T, P], tuple[Array, T]]: ...
@overload
def value_and_grad(
    fun: Callable[Concatenate[T, P], tuple[Any, Aux]], *, has_aux: Literal[True]
) -> Callable[Concatenate[T, P], tuple[tuple[Array, Aux], T]]: ...
@overload
def value_and_grad(
    fun: Callable[P, Any], argnums: int | Sequence[int], has_aux: bool = False
) -> Callable[P, tuple[Any, Any]]: ...
def value_and_grad(
    fun: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., tuple[Any, Any]]:
    """Make the function that gives both the value of `fun` and its gradient, from one forward pass.

    Args:
        fun: A function that returns a floating scalar, such as a loss.
        argnums: The position of the argument to differentiate by, or a sequence of positions.
        has_aux: Whether `fun` returns `(scalar, aux)`. Only the scalar is differentiated.

    Returns:
        A function with the arguments of `fun`. It returns `(value, gradient)`, or `((value, aux), gradient)` with
        `has_aux`. The gradient is as for `ws.grad`.

    Raises:
        ShapeError: In a call, the result of `fun` is not a scalar.
        DTypeError: In a call, `fun` reads out a value that is being differentiated, as `float(x)` does.

    Example:
        >>> def loss_fn(model, x, y):
        ...     return nn.mse_loss(model(x), y)
        >>> loss, grads = ws.value_and_grad(loss_fn)(nn.Linear(3, 1), ws.zeros((4, 3)), ws.ones((4, 1)))
        >>> float(loss), grads.weight.shape, grads.bias.tolist()
        (1.0, (1, 3), [-2.0])
    """

    @wraps(fun, "value_and_grad")
    def value_and_gradient(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        call = Differentiated("value_and_grad", fun, args, kwargs, argnums, has_aux)
        found, value = _gradient(call), call.result.arrays[0]
        return ((value, call.aux) if has_aux else value), found

    return value_and_gradient


def vjp(fun: Callable[..., Any], *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """`(fun(*primals), pullback)`, followed by the auxiliary result with `has_aux`.

    `pullback(cotangent)` takes a tree like the result, and returns a tuple with a cotangent for each primal. It may
    be called any number of times.
    """
    call = Differentiated("vjp", fun, primals, {}, range(len(primals)), has_aux)
    inputs = call.arguments.values
    outputs, flat_pullback = derivatives.vjp(call, inputs, [True] * len(inputs))

    def pullback(cotangent: Any) -> Any:
        return call.arguments.tangent_tree(flat_pullback(call.result.tangents(cotangent, "vjp: the cotangent")))

    result = call.result.rebuild(outputs)
    return (result, pullback, call.aux) if has_aux else (result, pullback)


def _gradient(call: Differentiated) -> Any:
    inputs = call.arguments.values
    outputs, pullback = derivatives.vjp(call, inputs, [True] * len(inputs))
    problem = f"{call.operation} needs a floating scalar, but {name_of(call.function)} returned"
    if not call.result.structure.is_leaf():
        raise DTypeError(f"{problem} {describe(call.result.tree)}. To return more, use has_aux=True and (scalar, aux).")
    if isinstance(call.result.tree, np.ndarray | np.generic):
        raise DTypeError(
            f"{problem} a NumPy value, and no derivative passes through NumPy. Use wholestep's functions, such as "
            "ws.sin for np.sin; if the result is a constant, wrap it in ws.asarray."
        )
    (output,) = outputs
    if output.shape:
        raise ShapeError(f"{problem} shape {output.shape}. Take its sum or mean, or use jacobian or vjp.")
    if not is_float(output.dtype):
        raise DTypeError(f"{problem} {output.dtype.name}, which has no slope. Compute the result in a floating dtype.")
    return call.arguments.tangent_tree(pullback([build.full((), 1, output.dtype)]))
