"""The usual first chess evaluation network, (768 -> N) x 2 -> 1, trained and exported as the bullet trainer does.

This file uses only the public API: copy it to change the network.
"""

import math
import os
from collections.abc import Callable
from typing import Literal

import wholestep as ws
from wholestep import nn, optim
from wholestep.data import chess

__all__ = ["NNUE", "export", "loss_fn", "optimizer", "schedule", "target"]

_CENTIPAWNS = 400  # for one unit of the network's output
_HIDDEN_SCALE = 255
_OUTPUT_SCALE = 64


class NNUE(nn.Module):
    """One sparse layer that both sides' views share, a squared clipped ReLU, and an output layer for each bucket."""

    def __init__(self, hidden: int = 128, *, buckets: int = 1) -> None:
        if not 1 <= buckets <= 32:
            raise ws.ArgumentError(f"NNUE takes 1 to 32 output buckets, got {buckets}.")
        # The last row stands for "no piece". It is neither trained nor exported.
        self.features = nn.EmbeddingBag(
            chess.FEATURES + 1,
            hidden,
            mode="sum",
            padding_idx=chess.FEATURES,
            weight_init=nn.init.normal(std=math.sqrt(2 / chess.FEATURES)),
        )
        self.bias = ws.zeros(hidden)
        self.output = nn.Linear(2 * hidden, buckets, weight_init=nn.init.kaiming_normal())

    def __call__(self, positions: chess.Decoded) -> ws.Array:
        """Each position's value for the mover, in units of 400 centipawns."""
        views = ws.stack([positions.mover, positions.opponent], axis=1)  # (batch, 2, 32)
        sums = self.features(views.reshape(-1, views.shape[-1])) + self.bias  # (batch * 2, hidden)
        outputs = self.output(ws.square(ws.clip(sums, 0, 1)).reshape(len(views), -1))  # (batch, buckets)
        buckets = outputs.shape[1]
        bucket = (positions.pieces - 2) // math.ceil(32 / buckets)
        return ws.where(bucket[:, None] == ws.arange(buckets), outputs, 0).sum(axis=1)


def target(positions: chess.Decoded, wdl: float) -> ws.Array:
    """The mover's expected share of the point: `wdl` parts the game's result, and the rest from the score."""
    return wdl * positions.result + (1 - wdl) * nn.sigmoid(positions.score / _CENTIPAWNS)


def loss_fn(wdl: float = 0.75) -> Callable[[NNUE, ws.Array], ws.Array]:
    """The function for `ws.Trainer`: from a model and raw records to the mean squared error against `target`."""
    if not 0 <= wdl <= 1:
        raise ws.ArgumentError(f"wdl is the result's share of the target, from 0 to 1, got {wdl}.")

    def loss(model: NNUE, records: ws.Array) -> ws.Array:
        positions = chess.decode(records)
        return nn.mse_loss(nn.sigmoid(model(positions)), target(positions, wdl))

    return loss


def optimizer(learning_rate: float = 0.001, *, clamp: float = 1.98) -> optim.Optimizer:
    """AdamW without bias correction, then every parameter kept within ±`clamp`, so that the export fits."""
    if not clamp > 0:
        raise ws.ArgumentError(f"The clamp on the parameters must be above 0, got {clamp}. The usual one is 1.98.")
    adamw = optim.adamw(learning_rate, weight_decay=0.01, bias_correction=False)
    return optim.chain(adamw, optim.clamp_params(-clamp, clamp))


def schedule(
    kind: Literal["step", "linear", "cosine"] = "step",
    *,
    start: float = 0.001,
    gamma: float = 0.1,
    step: int = 18,
    final: float = 0.0,
    superbatches: int = 40,
) -> Callable[[int, int], float]:
    """The `learning_rate` for `Trainer.fit`: a function of (batch, superbatch), with superbatches counted from 1.

    "step" multiplies `start` by `gamma` every `step` superbatches. In superbatch n, "linear" and "cosine" are
    n / `superbatches` of the way along their curve from `start` to `final`, so the last one trains at `final`.
    """
    if min(step, superbatches) < 1 or not all(0 <= number < math.inf for number in (start, gamma, final)):
        raise ws.ArgumentError(
            "The schedule needs counts of 1 or more, and finite rates and factors of 0 or more, got "
            f"{start=}, {gamma=}, {step=}, {final=} and {superbatches=}."
        )

    def decayed(share: float) -> float:
        return start * (1 - share) + final * share  # exact at both ends

    match kind:
        case "step":
            return lambda batch, superbatch: start * gamma ** ((superbatch - 1) // step)
        case "linear":
            return lambda batch, superbatch: decayed(min(1, superbatch / superbatches))
        case "cosine":
            return lambda batch, superbatch: decayed(math.sin(math.pi / 2 * min(1, superbatch / superbatches)) ** 2)
    raise ws.ArgumentError(f"The schedule is 'step', 'linear' or 'cosine', got {kind!r}.")


def export(path: str | os.PathLike[str], model: NNUE) -> None:
    """Write the quantised network that an engine loads. An overflow is an error that names the tensor."""
    chess.export(
        path,
        {
            "features.weight": (model.features.weight[: chess.FEATURES], _HIDDEN_SCALE),
            "bias": (model.bias, _HIDDEN_SCALE),
            "output.weight": (model.output.weight, _OUTPUT_SCALE),
            "output.bias": (model.output.bias, _HIDDEN_SCALE * _OUTPUT_SCALE),
        },
    )
