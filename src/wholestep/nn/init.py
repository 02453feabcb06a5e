"""Initialisers: functions `(key, shape, dtype) -> Array`, for the `weight_init` and `bias_init` of a layer.

`zeros` and `ones` are initialisers, and every other name here returns one. Weights are `[out, in, *filter]`, so the
fan-in is `in * prod(filter)` and the fan-out is `out * prod(filter)`.
"""

import functools as _functools
import math as _math
from collections.abc import Callable as _Callable, Sequence as _Sequence
from typing import Any as _Any, TypeAlias as _TypeAlias, TypeVar as _TypeVar

import wholestep as _ws
from wholestep._base import errors as _errors
from wholestep._base.spelling import MemberError as _MemberError
from wholestep.nn import _arguments
from wholestep.nn._module import Module as _Module

__all__ = [
    "Initializer",
    "constant",
    "glorot_normal",
    "glorot_uniform",
    "kaiming_normal",
    "kaiming_uniform",
    "lecun_normal",
    "lecun_uniform",
    "normal",
    "ones",
    "orthogonal",
    "trunc_normal",
    "uniform",
    "xavier_normal",
    "xavier_uniform",
    "zeros",
]

Initializer: _TypeAlias = _Callable[[_ws.Array, tuple[int, ...], _Any], _ws.Array]
_Function = _TypeVar("_Function", bound=_Callable[..., _Any])

# The first two parameters of the initialisers whose first is the scale in JAX.
_FIRST_TWO = {"normal": ("mean", "std"), "trunc_normal": ("mean", "std"), "uniform": ("a", "b")}
_REMEDY = (
    "Arrays never change. Give the layer an initialiser, as in nn.Linear(4, 2, weight_init=nn.init.{example}), or "
    "draw a new weight with nn.init.{example}(key, weight.shape, weight.dtype) and put it in with nn.replace."
)


def _remedy(name: str) -> str:
    return _REMEDY.format(example=name + {"zeros": "", "ones": "", "constant": "(value)"}.get(name, "()"))


def _not_in_place(function: _Function) -> _Function:
    """Refuse PyTorch's spelling, in which the first argument is a weight to fill."""

    @_functools.wraps(function)
    def checked(*args: _Any, **kwargs: _Any) -> _Any:
        name, first = function.__name__, args[0] if args else kwargs.get("tensor")
        is_weight = getattr(first, "ndim", 0) > 0 or isinstance(first, _Module)
        if name in ("zeros", "ones", "constant"):  # these do take an array first: a key with a shape, or a value alone
            is_weight &= (len(args) + len(kwargs) == 1) != (name == "constant")
        if is_weight:
            raise _errors.ArgumentError(f"nn.init.{name} does not fill a weight, as PyTorch's does. {_remedy(name)}")
        if len(args) == 1 and name in _FIRST_TWO and _FIRST_TWO[name][1] not in kwargs:
            ours, second = _FIRST_TWO[name]
            raise _errors.ArgumentError(
                f"nn.init.{name}({first!r}) is ambiguous: its first argument is `{ours}` here and in PyTorch, and the "
                f"scale in JAX. Write {name}({second}={first!r}) for the scale, or {name}({ours}={first!r})."
            )
        return function(*args, **kwargs)

    return checked  # type: ignore[return-value]


def __getattr__(name: str) -> _Any:
    if name.endswith("_") and name[:-1] in __all__:
        raise _MemberError(f"nn.init has no {name}, unlike PyTorch. {_remedy(name[:-1])}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


@_not_in_place
def zeros(key: _ws.Array, shape: _Sequence[int], dtype: _Any = _ws.float32) -> _ws.Array:
    """All zeros. The key is not used."""
    return _ws.zeros(tuple(shape), dtype=dtype)


@_not_in_place
def ones(key: _ws.Array, shape: _Sequence[int], dtype: _Any = _ws.float32) -> _ws.Array:
    """All ones. The key is not used."""
    return _ws.ones(tuple(shape), dtype=dtype)


@_not_in_place
def constant(value: float) -> Initializer:
    """One value everywhere."""
    return _in_float32(lambda key, shape, dtype: _ws.full(shape, value, dtype=dtype))


@_not_in_place
def uniform(a: float = 0.0, b: float = 1.0) -> Initializer:
    """Uniform from `a` to `b`."""
    _arguments.number("init.uniform", "b", b, low=a)
    return _in_float32(lambda key, shape, dtype: _ws.random.uniform(key, shape, dtype, a, b))


@_not_in_place
def normal(mean: float = 0.0, std: float = 1.0) -> Initializer:
    """Normal, with this mean and standard deviation."""
    _arguments.number("init.normal", "std", std)
    return _in_float32(lambda key, shape, dtype: _ws.random.normal(key, shape, dtype) * std + mean)


@_not_in_place
def trunc_normal(mean: float = 0.0, std: float = 1.0, a: float = -2.0, b: float = 2.0) -> Initializer:
    """Normal, kept between the values `a` and `b`. As in PyTorch, those are not multiples of `std`."""
    if not (std > 0 and a < b):
        raise _errors.ArgumentError(f"init.trunc_normal needs std > 0 and a < b, got std={std}, a={a}, b={b}.")

    def initialize(key: _ws.Array, shape: _Sequence[int], dtype: _Any = _ws.float32) -> _ws.Array:
        draw = _ws.random.truncated_normal(key, (a - mean) / std, (b - mean) / std, shape, dtype)
        return _ws.clip(draw * std + mean, a, b)

    return initialize


@_not_in_place
def glorot_uniform(gain: float = 1.0) -> Initializer:
    """Uniform, with variance `gain**2 * 2 / (fan_in + fan_out)`. Also named `xavier_uniform`."""
    return _scaled(gain, "fan_avg", is_uniform=True)


@_not_in_place
def glorot_normal(gain: float = 1.0) -> Initializer:
    """Normal, with variance `gain**2 * 2 / (fan_in + fan_out)`. Also named `xavier_normal`."""
    return _scaled(gain, "fan_avg", is_uniform=False)


xavier_uniform, xavier_normal = glorot_uniform, glorot_normal


@_not_in_place
def kaiming_uniform(a: float = 0.0, mode: str = "fan_in", nonlinearity: str = "leaky_relu") -> Initializer:
    """Uniform, with variance `2 / ((1 + a**2) * fan)`, or PyTorch's gain for another `nonlinearity`."""
    return _scaled(_kaiming_gain(a, mode, nonlinearity), mode, is_uniform=True)


@_not_in_place
def kaiming_normal(a: float = 0.0, mode: str = "fan_in", nonlinearity: str = "leaky_relu") -> Initializer:
    """Normal, with variance `2 / ((1 + a**2) * fan)`, or PyTorch's gain for another `nonlinearity`."""
    return _scaled(_kaiming_gain(a, mode, nonlinearity), mode, is_uniform=False)


@_not_in_place
def lecun_uniform() -> Initializer:
    """Uniform, with variance `1 / fan_in`."""
    return _scaled(1.0, "fan_in", is_uniform=True)


@_not_in_place
def lecun_normal() -> Initializer:
    """Normal, not truncated, with variance `1 / fan_in`."""
    return _scaled(1.0, "fan_in", is_uniform=False)


@_not_in_place
def orthogonal(gain: float = 1.0) -> Initializer:
    """`gain` times a matrix `[out, rest]` with orthonormal rows or columns."""

    def initialize(key: _ws.Array, shape: _Sequence[int], dtype: _Any = _ws.float32) -> _ws.Array:
        rows, (columns, _) = shape[0] if shape else 0, _fans(shape)
        draw = _ws.random.normal(key, (max(rows, columns), min(rows, columns)))
        q, r = _ws.linalg.qr(draw.astype(_ws.result_type(draw, dtype), copy=False))
        q = _ws.where(_ws.linalg.diagonal(r) < 0, -q, q) * gain  # without the signs, the draw would not be uniform
        return (q if rows >= columns else q.T).reshape(shape).astype(dtype, copy=False)

    return initialize


def _in_float32(draw: Initializer) -> Initializer:
    """The same initialiser, with a default dtype."""

    def initialize(key: _ws.Array, shape: _Sequence[int], dtype: _Any = _ws.float32) -> _ws.Array:
        return draw(key, tuple(shape), dtype)

    return initialize


def _kaiming_gain(a: float, mode: str, nonlinearity: str) -> float:
    squares = {"leaky_relu": 2 / (1 + a * a), "relu": 2, "tanh": 25 / 9, "selu": 9 / 16, "sigmoid": 1, "linear": 1}
    _arguments.choice("A Kaiming initialiser", "mode", mode, ("fan_in", "fan_out"))
    _arguments.choice("A Kaiming initialiser", "nonlinearity", nonlinearity, squares)
    return _math.sqrt(squares[nonlinearity])


def _scaled(gain: float, mode: str, *, is_uniform: bool) -> Initializer:
    def initialize(key: _ws.Array, shape: _Sequence[int], dtype: _Any = _ws.float32) -> _ws.Array:
        fan_in, fan_out = _fans(shape)
        std = gain / _math.sqrt({"fan_in": fan_in, "fan_out": fan_out, "fan_avg": (fan_in + fan_out) / 2}[mode] or 1)
        if is_uniform:
            return _ws.random.uniform(key, shape, dtype, -_math.sqrt(3) * std, _math.sqrt(3) * std)
        return _ws.random.normal(key, shape, dtype) * std

    return initialize


def _fans(shape: _Sequence[int]) -> tuple[int, int]:
    if len(shape) < 2:
        raise _errors.ShapeError(
            f"This initialiser is for weights of two or more axes, got shape {tuple(shape)}. "
            "For a bias use init.zeros, init.constant or init.uniform."
        )
    return _math.prod(shape[1:]), shape[0] * _math.prod(shape[2:])
