"""Recurrent layers. They are kept whole, as loops, where PyTorch would unroll every step."""

from typing import Any

import torch

import wholestep as ws
from wholestep import nn
from wholestep.nn._recurrent import PLAIN_ADVANCES, Advance, Direction, advance_gru, advance_lstm, run_layers
from wholestep.torch._rules.operands import widened
from wholestep.torch._rules.registry import Operation, function_rule
from wholestep.torch._tensors import Unsupported

_CELLS: dict[str, Advance] = {
    "torch.lstm": advance_lstm,
    "torch.gru": advance_gru,
    "torch.rnn_tanh": PLAIN_ADVANCES["tanh"],
    "torch.rnn_relu": PLAIN_ADVANCES["relu"],
}


@function_rule(torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)
@widened
def recurrent(op: Operation, x: ws.Array, starts: Any, weights: Any, has_biases: Any, *settings: Any) -> Any:
    if not isinstance(has_biases, bool):  # that form has the batch sizes as one more argument before this
        raise Unsupported("gives a recurrent layer a packed sequence. Give it the padded tensor")
    depth, dropout, is_training, is_bidirectional, is_batch_first = settings
    directions = 1 + is_bidirectional
    count = len(weights) // (depth * directions)

    def direction(position: int) -> Direction:
        own = weights[position * count : (position + 1) * count]
        projection = own[-1] if count % 2 else None
        return Direction(_CELLS[op.name], *own[: count - count % 2])._replace(weight_hr=projection)

    def between(x: ws.Array) -> ws.Array:
        return nn.dropout(x, dropout, key=op.key()) if is_training and dropout else x

    layers = [[direction(layer * directions + side) for side in range(directions)] for layer in range(depth)]
    starts = [starts] if isinstance(starts, ws.Array) else starts
    y, finals = run_layers(layers, x.swapaxes(0, 1) if is_batch_first else x, starts, between)
    return y.swapaxes(0, 1) if is_batch_first else y, *finals
