"""Recurrent layers. Each direction of each layer is one matmul over all the inputs, then one `scan`."""

import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, TypeAlias

import wholestep as ws
from wholestep._array.array import ArrayLike
from wholestep._base.errors import ArgumentError, ShapeError
from wholestep._base.options import check_bools
from wholestep.nn import _arguments, init
from wholestep.nn._activations import relu, sigmoid
from wholestep.nn._dropout import dropout as drop, key_if_dropping
from wholestep.nn._hyperparameters import Real, as_field, real
from wholestep.nn._labels import checked
from wholestep.nn._linear import linear
from wholestep.nn._module import Module, Shapes
from wholestep.nn._parameters import Source
from wholestep.nn._scope import create_or_defer, require_built

State: TypeAlias = tuple[ws.Array, ...]  # the hidden state first
Advance: TypeAlias = Callable[[State, ws.Array, ws.Array], State]  # given two projections, each [batch, gates, hidden]


class Direction(NamedTuple):
    """One direction of one layer."""

    advance: Advance
    weight_ih: ws.Array
    weight_hh: ws.Array
    bias_ih: ws.Array | None = None
    bias_hh: ws.Array | None = None
    weight_hr: ws.Array | None = None  # projects the hidden state, in an LSTM with a `proj_size`

    def sweep(self, x: ws.Array, start: State, reverse: bool, mask: ws.Array | None = None) -> tuple[State, ws.Array]:
        # Widened outside the loop, so that the gradients of all times add up in float32.
        weight_ih, weight_hh, bias_ih, bias_hh, weight_hr = ws.tree.map(_arguments.widened, self[1:])
        hidden = start[-1].shape[-1]

        def step(state: State, from_input: ws.Array) -> tuple[State, ws.Array]:
            state = self.advance(state, from_input, gate_inputs(state[0], weight_hh, bias_hh, hidden))
            if weight_hr is not None:
                state = (linear(state[0], weight_hr), *state[1:])
            return state, state[0]

        def masked_step(state: State, inputs: tuple[ws.Array, ws.Array]) -> tuple[State, ws.Array]:
            # Padding leaves the state as it is, so a reverse sweep starts at each sequence's own end.
            from_input, is_real = inputs
            advanced, output = step(state, from_input)
            kept = tuple(ws.where(is_real, new, old) for new, old in zip(advanced, state, strict=True))
            return kept, ws.where(is_real, output, 0)

        from_inputs = gate_inputs(x, weight_ih, bias_ih, hidden)
        if mask is None:
            return ws.scan(step, start, from_inputs, reverse=reverse)
        return ws.scan(masked_step, start, (from_inputs, mask), reverse=reverse)


def gate_inputs(values: ws.Array, weight: ws.Array, bias: ws.Array | None, hidden: int) -> ws.Array:
    """A projection to `[..., gates, hidden]`, which is not rounded to half precision."""
    projected = linear(values, _arguments.widened(weight), bias)
    return projected.reshape(*values.shape[:-1], len(weight) // hidden, hidden)


def run_layers(
    layers: Sequence[Sequence[Direction]],
    x: ws.Array,
    starts: Sequence[ws.Array],
    between: Callable[[ws.Array], ws.Array],
    mask: ws.Array | None = None,
) -> tuple[ws.Array, State]:
    """The outputs and the final states for `[time, batch, features]`. `between` is applied between layers.

    `mask` is `[time, batch, 1]`, and False at padding.
    """
    if mask is not None:
        x = ws.where(mask, x, 0)  # or a NaN in the padding would reach the gradients of the weights
    finals: list[State] = []
    for depth, directions in enumerate(layers):
        x = between(x) if depth else x
        outputs: list[ws.Array] = []
        for direction in directions:
            start = tuple(part[len(finals)] for part in starts)
            final, output = direction.sweep(x, start, reverse=bool(outputs), mask=mask)
            finals.append(final)
            outputs.append(output)
        x = ws.concat(outputs, axis=-1) if len(outputs) > 1 else outputs[0]
    return x, tuple(ws.stack(parts) for parts in zip(*finals, strict=True))


def advance_gru(state: State, from_input: ws.Array, from_hidden: ws.Array) -> State:
    reset, keep = ws.unstack(sigmoid(from_input[:, :2] + from_hidden[:, :2]), axis=1)
    new = ws.tanh(from_input[:, 2] + reset * from_hidden[:, 2])
    return (new + keep * (state[0] - new),)


def advance_lstm(state: State, from_input: ws.Array, from_hidden: ws.Array) -> State:
    admit, keep, new, emit = ws.unstack(from_input + from_hidden, axis=1)
    cell = sigmoid(keep) * state[1] + sigmoid(admit) * ws.tanh(new)
    return sigmoid(emit) * ws.tanh(cell), cell


def _plain(activation: Callable[[ws.Array], ws.Array]) -> Advance:
    return lambda state, from_input, from_hidden: (activation(from_input + from_hidden)[:, 0],)


PLAIN_ADVANCES = {"tanh": _plain(ws.tanh), "relu": _plain(relu)}  # by `nonlinearity`


def create_weights(
    layer: Any, source: Source, weight_init: init.Initializer | None, bias_init: init.Initializer | None
) -> None:
    """In the `__init__` of a layer or a cell: make the arrays that its `_shapes` lists, or leave them to `nn.build`."""
    default = init.uniform(-1 / math.sqrt(layer.hidden_size), 1 / math.sqrt(layer.hidden_size))

    def create(layer: Any, size: int) -> None:
        layer.input_size = _arguments.count(source.layer, "input_size", size)
        for index, (field, shape) in enumerate(layer._shapes().items()):
            setattr(layer, field, source.make(index, (weight_init if len(shape) == 2 else bias_init) or default, shape))

    create_or_defer(layer, layer.input_size, create)


def as_features(layer: Any, x: ws.Array, weight: str) -> ws.Array:
    """The input of a layer or a cell, checked, in the dtype that its field `weight` computes in."""
    name = type(layer).__name__
    require_built(layer, x.shape[-1])
    if x.shape[-1] != layer.input_size:
        raise ShapeError(
            f"{name} expects {layer.input_size} input features, got {x.shape[-1]} (input shape {x.shape}). "
            "Change input_size, or pass None and let nn.build infer it."
        )
    return _arguments.as_weights(name, x, getattr(layer, weight))


def require_pair(name: str, state: Any) -> None:
    if state is not None and not (isinstance(state, tuple | list) and len(state) == 2):
        raise ArgumentError(f"{name} takes its state as a pair (h_0, c_0), got a {type(state).__name__}.")


class _Recurrent(Module):
    _gates: ClassVar[int]
    _advance: Any  # an `Advance`
    _state_names: ClassVar[tuple[str, ...]]
    _fractions = ("dropout",)
    proj_size = 0
    weight_ih_l0: ws.Array

    def __init__(
        self,
        input_size: int | None,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: Real = 0.0,
        bidirectional: bool = False,
        *,
        weight_init: init.Initializer | None = None,
        bias_init: init.Initializer | None = None,
        dtype: Any = None,
        key: ws.Array | None = None,
    ) -> None:
        name = type(self).__name__
        check_bools(name, bias=bias, batch_first=batch_first, bidirectional=bidirectional)
        self.input_size = input_size
        self.hidden_size = _arguments.count(name, "hidden_size", hidden_size)
        self.num_layers = _arguments.count(name, "num_layers", num_layers)
        self.bias, self.batch_first, self.bidirectional = bias, batch_first, bidirectional
        self.dropout = as_field(real(name, "dropout", dropout, high=1))
        create_weights(self, Source(name, key, dtype), weight_init, bias_init)

    def _shapes(self) -> Shapes:
        shapes: Shapes = {}
        rows, width = self._gates * self.hidden_size, self.proj_size or self.hidden_size
        for depth in range(self.num_layers):
            suffixes = self._suffixes(depth)
            for suffix in suffixes:
                shapes[f"weight_ih{suffix}"] = (rows, width * len(suffixes) if depth else self.input_size)
                shapes[f"weight_hh{suffix}"] = (rows, width)
                shapes |= {f"bias_ih{suffix}": (rows,), f"bias_hh{suffix}": (rows,)} if self.bias else {}
                shapes |= {f"weight_hr{suffix}": (width, self.hidden_size)} if self.proj_size else {}
        return shapes

    def _suffixes(self, depth: int) -> list[str]:
        return [f"_l{depth}", f"_l{depth}_reverse"] if self.bidirectional else [f"_l{depth}"]

    def _run(
        self, input: ArrayLike, initial: Sequence[ArrayLike] | None, lengths: ArrayLike | None
    ) -> tuple[ws.Array, State]:
        x = self._checked(input)
        is_batched = x.ndim == 3
        x = x[:, None] if not is_batched else x.swapaxes(0, 1) if self.batch_first else x  # [time, batch, features]
        leading = (self.num_layers * (1 + self.bidirectional), x.shape[1])  # of each part of the state
        outer, widths = leading if is_batched else leading[:1], (self.proj_size or self.hidden_size, self.hidden_size)
        starts = [ws.zeros((*leading, width), dtype=x.dtype) for width in widths[: len(self._state_names)]]
        if initial is not None:
            starts = [
                _arguments.shaped(type(self).__name__, name, part, (*outer, like.shape[-1]), x.dtype).reshape(
                    like.shape
                )
                for name, part, like in zip(self._state_names, initial, starts, strict=True)
            ]
        layers = [[self._direction(suffix) for suffix in self._suffixes(depth)] for depth in range(self.num_layers)]
        mask = None if lengths is None else self._mask(lengths, len(x), outer[1:])
        x, states = run_layers(layers, x, starts, self._dropped, mask)
        x = x[:, 0] if not is_batched else x.swapaxes(0, 1) if self.batch_first else x
        dtype = self.weight_ih_l0.dtype
        finals = (_arguments.cast(state, dtype).reshape(*outer, state.shape[-1]) for state in states)
        return _arguments.cast(x, dtype), tuple(finals)

    def _mask(self, lengths: ArrayLike, steps: int, batch_shape: tuple[int, ...]) -> ws.Array:
        """`[time, batch, 1]`, and True within each sequence's length."""
        name = type(self).__name__
        lengths = _arguments.integers(name, "lengths", lengths)
        if lengths.shape != batch_shape:
            raise ShapeError(
                f"{name} needs one length for each sequence, of shape {batch_shape}, got shape {lengths.shape}. "
                f"Check that batch_first={self.batch_first} fits the input."
            )
        message = (
            f"{name} got the length {{value}}, but its input has {steps} steps, so a length must be from 0 to {steps}. "
            f"Check the lengths, and that batch_first={self.batch_first} fits the input."
        )
        lengths = _arguments.cast(checked(lengths, steps + 1, message), ws.int32)
        return ws.arange(steps, dtype=ws.int32)[:, None, None] < lengths.reshape(1, lengths.size, 1)

    def _direction(self, suffix: str) -> Direction:
        weights: list[Any] = [getattr(self, name + suffix, None) for name in Direction._fields[1:]]
        return Direction(self._advance, *weights)

    def _dropped(self, x: ws.Array) -> ws.Array:
        return x if (key := key_if_dropping(self, self.dropout)) is None else drop(x, self.dropout, key=key)

    def _checked(self, input: ArrayLike) -> ws.Array:
        name, x = type(self).__name__, ws.asarray(input)
        if x.ndim not in (2, 3):
            form = "batch, time" if self.batch_first else "time, batch"
            raise ShapeError(f"{name} takes input [{form}, features] or [time, features], got shape {x.shape}.")
        return as_features(self, x, "weight_ih_l0")


class _OneState(_Recurrent):
    _state_names = ("h_0",)

    def __call__(
        self, input: ArrayLike, hx: ArrayLike | None = None, *, lengths: ArrayLike | None = None
    ) -> tuple[ws.Array, ws.Array]:
        """The last layer's output at each time, and the final state `[layers * directions, batch, hidden]`.

        With `lengths`, of shape `[batch]`, each sequence ends at its own length, as in PyTorch's packed sequences. Its
        later inputs are ignored, and its later outputs are 0.
        """
        output, (hidden,) = self._run(input, None if hx is None else (hx,), lengths)
        return output, hidden


class RNN(_OneState):
    """Elman's network over `[time, batch, features]`: `h = f(W_ih x + b_ih + W_hh h + b_hh)`, with "tanh" or "relu".

    `dropout` applies between layers. `input_size` may be None, for `nn.build` to infer.

    >>> outputs, last = nn.RNN(3, 4, 2)(ws.ones((5, 1, 3)))
    >>> outputs.shape, last.shape
    ((5, 1, 4), (2, 1, 4))
    """

    _gates = 1

    def __init__(
        self,
        input_size: int | None,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        bias: bool = True,
        batch_first: bool = False,
        dropout: Real = 0.0,
        bidirectional: bool = False,
        *,
        weight_init: init.Initializer | None = None,
        bias_init: init.Initializer | None = None,
        dtype: Any = None,
        key: ws.Array | None = None,
    ) -> None:
        _arguments.choice("RNN", "nonlinearity", nonlinearity, PLAIN_ADVANCES)
        self.nonlinearity = nonlinearity
        settings = (input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional)
        super().__init__(*settings, weight_init=weight_init, bias_init=bias_init, dtype=dtype, key=key)

    @property
    def _advance(self) -> Advance:
        return PLAIN_ADVANCES[self.nonlinearity]


class GRU(_OneState):
    """Gated recurrent units over `[time, batch, features]`, with PyTorch's equations and fields.

    `dropout` applies between layers. `input_size` may be None, for `nn.build` to infer.
    """

    _gates, _advance = 3, staticmethod(advance_gru)


class LSTM(_Recurrent):
    """Long short-term memory over `[time, batch, features]`, with PyTorch's equations and fields.

    `dropout` applies between layers. `input_size` may be None, for `nn.build` to infer. A `proj_size` above 0
    projects the hidden state, and so the output, to that width.
    """

    _gates, _state_names, _advance = 4, ("h_0", "c_0"), staticmethod(advance_lstm)

    def __init__(
        self,
        input_size: int | None,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: Real = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        *,
        weight_init: init.Initializer | None = None,
        bias_init: init.Initializer | None = None,
        dtype: Any = None,
        key: ws.Array | None = None,
    ) -> None:
        self.proj_size = _arguments.count("LSTM", "proj_size", proj_size, least=0)
        settings = (input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional)
        super().__init__(*settings, weight_init=weight_init, bias_init=bias_init, dtype=dtype, key=key)

    def __call__(
        self, input: ArrayLike, hx: tuple[ArrayLike, ArrayLike] | None = None, *, lengths: ArrayLike | None = None
    ) -> tuple[ws.Array, tuple[ws.Array, ws.Array]]:
        """The last layer's output at each time, and the final `(h, c)`, each `[layers * directions, batch, hidden]`.

        `lengths` is as for `GRU`.
        """
        require_pair("LSTM", hx)
        output, (hidden, cell) = self._run(input, hx, lengths)
        return output, (hidden, cell)
