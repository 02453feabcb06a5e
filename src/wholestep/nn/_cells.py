"""One step of a recurrent layer, for loops of your own."""

from collections.abc import Sequence
from typing import Any, ClassVar

import wholestep as ws
from wholestep._array.array import ArrayLike
from wholestep._base.errors import ShapeError
from wholestep._base.options import check_bools
from wholestep.nn import _arguments, init
from wholestep.nn._module import Module, Shapes
from wholestep.nn._parameters import Source
from wholestep.nn._recurrent import (
    PLAIN_ADVANCES,
    Advance,
    State,
    advance_gru,
    advance_lstm,
    as_features,
    create_weights,
    gate_inputs,
    require_pair,
)


class _Cell(Module):
    _gates: ClassVar[int]
    _state_names: ClassVar[tuple[str, ...]] = ("hx",)
    input_size: int | None
    weight_ih: ws.Array
    weight_hh: ws.Array

    def __init__(
        self,
        input_size: int | None,
        hidden_size: int,
        bias: bool = True,
        *,
        weight_init: init.Initializer | None = None,
        bias_init: init.Initializer | None = None,
        dtype: Any = None,
        key: ws.Array | None = None,
    ) -> None:
        name = type(self).__name__
        check_bools(name, bias=bias)
        self.input_size, self.bias = input_size, bias
        self.hidden_size = _arguments.count(name, "hidden_size", hidden_size)
        create_weights(self, Source(name, key, dtype), weight_init, bias_init)

    def _shapes(self) -> Shapes:
        rows = self._gates * self.hidden_size
        biases: Shapes = {"bias_ih": (rows,), "bias_hh": (rows,)} if self.bias else {}
        return {"weight_ih": (rows, self.input_size), "weight_hh": (rows, self.hidden_size), **biases}

    def _step(self, advance: Advance, input: ArrayLike, state: Sequence[ArrayLike] | None) -> State:
        name, x, hidden = type(self).__name__, ws.asarray(input), self.hidden_size
        if x.ndim not in (1, 2):
            raise ShapeError(
                f"{name} takes input [batch, features] or [features], got shape {x.shape}. "
                f"For a whole sequence, use nn.{name.removesuffix('Cell')}."
            )
        x = as_features(self, x, "weight_ih")
        shape, batch = (*x.shape[:-1], hidden), len(x) if x.ndim == 2 else 1
        given = [ws.zeros(shape) for _ in self._state_names] if state is None else state
        before = tuple(
            _arguments.shaped(name, *pair, shape, x.dtype).reshape(batch, hidden)
            for pair in zip(self._state_names, given, strict=True)
        )
        from_input = gate_inputs(x.reshape(batch, x.shape[-1]), self.weight_ih, getattr(self, "bias_ih", None), hidden)
        from_hidden = gate_inputs(before[0], self.weight_hh, getattr(self, "bias_hh", None), hidden)
        after = advance(before, from_input, from_hidden)
        return tuple(_arguments.cast(part, self.weight_ih.dtype).reshape(shape) for part in after)


class RNNCell(_Cell):
    """One step of `RNN`: from input `[batch, features]` and a state, zeros by default, to the next state.

    >>> nn.RNNCell(3, 4)(ws.ones((2, 3))).shape
    (2, 4)
    """

    _gates = 1

    def __init__(
        self,
        input_size: int | None,
        hidden_size: int,
        bias: bool = True,
        nonlinearity: str = "tanh",
        *,
        weight_init: init.Initializer | None = None,
        bias_init: init.Initializer | None = None,
        dtype: Any = None,
        key: ws.Array | None = None,
    ) -> None:
        _arguments.choice("RNNCell", "nonlinearity", nonlinearity, PLAIN_ADVANCES)
        self.nonlinearity = nonlinearity
        super().__init__(
            input_size, hidden_size, bias, weight_init=weight_init, bias_init=bias_init, dtype=dtype, key=key
        )

    def __call__(self, input: ArrayLike, hx: ArrayLike | None = None) -> ws.Array:
        return self._step(PLAIN_ADVANCES[self.nonlinearity], input, None if hx is None else (hx,))[0]


class GRUCell(_Cell):
    """One step of `GRU`: from input `[batch, features]` and a state, zeros by default, to the next state.

    >>> nn.GRUCell(3, 4)(ws.ones((2, 3)), ws.zeros((2, 4))).shape
    (2, 4)
    """

    _gates = 3

    def __call__(self, input: ArrayLike, hx: ArrayLike | None = None) -> ws.Array:
        return self._step(advance_gru, input, None if hx is None else (hx,))[0]


class LSTMCell(_Cell):
    """One step of `LSTM`: from input `[batch, features]` and a pair `(h, c)`, zeros by default, to the next pair.

    >>> h, c = nn.LSTMCell(3, 4)(ws.ones((2, 3)))
    >>> h.shape
    (2, 4)
    """

    _gates, _state_names = 4, ("h_0", "c_0")

    def __call__(self, input: ArrayLike, hx: tuple[ArrayLike, ArrayLike] | None = None) -> tuple[ws.Array, ws.Array]:
        require_pair("LSTMCell", hx)
        hidden, cell = self._step(advance_lstm, input, hx)
        return hidden, cell
