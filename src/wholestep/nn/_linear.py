"""The fully connected layer."""

import math
from typing import Any

import wholestep as ws
from wholestep._array.array import ArrayLike
from wholestep._base.errors import ShapeError
from wholestep._base.observing import unobserved_if_plain
from wholestep._base.options import check_bools
from wholestep.nn import _arguments, init
from wholestep.nn._module import Module, Shapes
from wholestep.nn._parameters import Source
from wholestep.nn._scope import create_or_defer, require_built
from wholestep.nn._whole import kept_whole


@unobserved_if_plain
@kept_whole
def linear(input: ArrayLike, weight: ArrayLike, bias: ArrayLike | None = None) -> ws.Array:
    """`input @ weight.T + bias`, from `[..., in]` to `[..., out]`, for a weight `[out, in]` and in its dtype."""
    weight = _arguments.floating(weight)
    x = _arguments.as_weights("linear", input, weight)
    if weight.ndim != 2 or x.shape[-1:] != weight.shape[1:]:
        raise ShapeError(f"linear takes input [..., in] and a weight [out, in], got {x.shape} and {weight.shape}.")
    y = x.reshape(math.prod(x.shape[:-1]), x.shape[-1]) @ _arguments.widened(weight).T
    if bias is not None:
        y = y + _arguments.shaped("linear", "a bias", bias, weight.shape[:1], y.dtype)
    return _arguments.cast(y, weight.dtype).reshape(*x.shape[:-1], weight.shape[0])


class Linear(Module):
    """A layer that computes `x @ weight.T + bias`, from `[..., in_features]` to `[..., out_features]`.

    Args:
        in_features: The size of the input's last axis, or None for `nn.build` to infer.
        out_features: The size of the output's last axis.
        bias: Whether the layer has a bias.
        weight_init: An initialiser from `nn.init`. The default is Glorot uniform.
        bias_init: The same for the bias. The default is zeros.
        dtype: The dtype of the weights and of the output. The default is float32.
        key: The random key for the weights. By default it comes from the stream that `ws.random.seed` sets.

    Raises:
        ShapeError: In a call, the input's last axis has another size.
        DTypeError: In a call, the input holds integers.

    Example:
        >>> layer = nn.Linear(3, 2)
        >>> layer.weight.shape, layer(ws.ones((5, 3))).shape
        ((2, 3), (5, 2))
    """

    weight: ws.Array
    bias: ws.Array | None

    def __init__(
        self,
        in_features: int | None,
        out_features: int,
        bias: bool = True,
        *,
        weight_init: init.Initializer | None = None,
        bias_init: init.Initializer | None = None,
        dtype: Any = None,
        key: ws.Array | None = None,
    ) -> None:
        check_bools("Linear", bias=bias)
        self.in_features = in_features
        self.out_features = _arguments.count("Linear", "out_features", out_features)
        source = Source("Linear", key, dtype)

        def create(layer: Linear, size: int) -> None:
            layer.in_features = _arguments.count("Linear", "in_features", size)
            layer.weight = source.make(0, weight_init or init.glorot_uniform(), (layer.out_features, layer.in_features))
            layer.bias = source.make(1, bias_init or init.zeros, (layer.out_features,)) if bias else None

        create_or_defer(self, in_features, create)

    def _shapes(self) -> Shapes:
        return {"weight": (self.out_features, self.in_features), "bias": (self.out_features,)}

    def __call__(self, input: ArrayLike) -> ws.Array:
        x = ws.asarray(input)
        if x.ndim == 0:
            raise ShapeError("Linear takes input with its features on the last axis, got a scalar.")
        require_built(self, x.shape[-1])
        if x.shape[-1] != self.weight.shape[-1]:
            raise ShapeError(
                f"Linear expects {self.weight.shape[-1]} input features, got {x.shape[-1]} (input shape {x.shape}). "
                "Change in_features, or pass None and let nn.build infer it."
            )
        return linear(_arguments.as_weights("Linear", x, self.weight), self.weight, self.bias)
