"""Checking that the ranks are one job: the same settings, batches, program and state.

Each check is made by all ranks together, and raises the same error on all of them.
"""

import re
import sys
import warnings
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

import wholestep as ws
from wholestep._base.errors import StateError
from wholestep._base.launcher import INDEPENDENCE
from wholestep._graph.collective import AllReduce
from wholestep._graph.core import Graph, Host, Values
from wholestep._graph.scalar import Bitcast, is_float
from wholestep._graph.text import graph_text
from wholestep.train._ranks import Ranks
from wholestep.train._state import TrainState, restore

_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")  # in the repr of a function, and different in every process
# A constant with no more elements than this is summed at every step, since it may be a variable that changes.
_MAX_WATCHED_ELEMENTS = 4096
# Hosts with different processors round differently, so their states agree only this closely.
_STATE_TOLERANCE = 1e-3
# A loss in half precision, or one whose terms nearly cancel, shows the order in which they were added.
_LOSS_RTOL, _LOSS_ATOL = 2e-2, 1e-3


class Checksum:
    def __init__(self) -> None:
        self.value = 0

    def add(self, leaves: Iterable[Any]) -> "Checksum":
        for leaf in leaves:
            array = np.ascontiguousarray(leaf)
            self.value = zlib.crc32(repr((array.shape, array.dtype.name)).encode(), self.value)
            self.value = zlib.crc32(array.reshape(-1).view(np.uint8).data, self.value)
        return self


def disagreement(ranks: Ranks, problem: str, remedy: str) -> StateError:
    ranks.stop_together()
    return StateError(f"{problem} {remedy} {INDEPENDENCE}")


def require_same_settings(ranks: Ranks, settings: Mapping[str, Any]) -> None:
    first, *others = ranks.gather({name: _ADDRESS.sub("", repr(value)) for name, value in settings.items()})
    for rank, theirs in enumerate(others, 1):
        if names := [name for name in first if theirs[name] != first[name]]:
            lines = "".join(f"\n  {name}: {first[name]} on rank 0, {theirs[name]} on rank {rank}" for name in names)
            problem = f"The {ranks.size} MPI ranks would train one model together, but their settings differ:{lines}."
            raise disagreement(ranks, problem, "Give every rank the same settings.")


def require_same_data(ranks: Ranks, checksum: int, when: str) -> None:
    if not ranks.agree([checksum]):
        raise different_data(ranks, f"{when}: their batches differ")


def different_data(ranks: Ranks, detail: str) -> StateError:
    return disagreement(
        ranks,
        f"The ranks have different data {detail}.",
        "The trainer gives each rank its share, so do not shard the source by rank, and seed its shuffling and "
        "augmentation alike on all ranks.",
    )


def leaders_state(state: TrainState, ranks: Ranks) -> TrainState:
    """Rank 0's state, on every rank. Ranks that were started with other arguments meant to have other weights."""
    if ranks.size == 1:
        return state
    if not ranks.agree([Checksum().add(_arrays(state.model)).value]):
        require_same_settings(ranks, {"the command line, and with it the weights": sys.argv[1:]})
        if ranks.leads:
            warnings.warn(
                f"The ranks began with different weights, and all take rank 0's. {INDEPENDENCE}", stacklevel=3
            )
    snapshot: Any = ranks.from_leader(state.to_snapshot() if ranks.leads else None)
    return state if ranks.leads else restore(snapshot, state, "The state of rank 0")


def require_same_state(ranks: Ranks, state: TrainState, when: str) -> None:
    if ranks.size == 1:
        return
    leaves = ws.tree.flatten_with_path({"model": state.model, "extra": state.extra})[0]
    sizes = {path: float(np.abs(np.asarray(x, np.float64)).sum()) for path, x in leaves if isinstance(x, ws.Array)}
    first, *others = ranks.gather(sizes)
    for rank, theirs in enumerate(others, 1):
        for path, size in first.items():
            if not np.isclose(theirs.get(path, np.nan), size, rtol=_STATE_TOLERANCE, equal_nan=True):
                problem = f"The state's {path} differs between ranks 0 and {rank} {when}."
                raise disagreement(ranks, problem, "Make each change to the state on every rank.")


def require_whole_loss(ranks: Ranks, shared: float, whole: float | None) -> None:
    """`shared` is what the ranks' shares of the first batch add up to. Rank 0 passes the loss of the whole batch."""
    shared, whole = ranks.from_leader((shared, whole))
    if whole is not None and not np.allclose(shared, whole, rtol=_LOSS_RTOL, atol=_LOSS_ATOL, equal_nan=True):
        problem = f"The ranks' shares of the first batch give a loss of {shared:.6g}, but the whole batch {whole:.6g}."
        raise disagreement(ranks, problem, "Let the loss depend on nothing but the state and the batch.")


def _arrays(tree: Any) -> list[ws.Array]:
    return [leaf for leaf in ws.tree.leaves(tree) if isinstance(leaf, ws.Array)]


def check_program(ranks: Ranks, graph: Graph, constants: Values) -> ws.Array:
    """Record a check that all ranks run this graph with these constants. The result is 0, and must be used.

    It is part of the program, since one rank may trace again when the others do not. It precedes every all-reduce,
    whose sizes would not match in different programs.
    """
    fixed = [x.data is not None and x.size > _MAX_WATCHED_ELEMENTS for x in constants]
    checksum = Checksum().add(x.host() for x, is_fixed in zip(constants, fixed, strict=True) if is_fixed).value
    digest = ws.asarray(zlib.crc32(_ADDRESS.sub("", graph_text(graph)).encode(), checksum), dtype=ws.uint32)
    for constant in (x for x, is_fixed in zip(constants, fixed, strict=True) if not is_fixed):
        digest = digest * 31 + _bits_sum(ws.Array(constant))

    def compare(own: Host) -> Host:
        if not ranks.agree([int(own)]):
            raise disagreement(
                ranks,
                "The ranks would take different steps: their loss functions, optimisers or learning rates differ, or "
                "a value that one of those reads.",
                "Give every rank the same, and let callbacks make each change on all of them.",
            )
        return np.zeros_like(own)

    return ws.Array(AllReduce(compare)(digest._value))


def _bits_sum(x: ws.Array) -> ws.Array:
    """An integer sum is exact on every device, and the odd factors make the order count."""
    flat = x.reshape(-1)
    bits = ws.Array(Bitcast(ws.uint32)(flat.astype(ws.float32)._value)) if is_float(x.dtype) else flat.astype(ws.uint32)
    return (bits * (2 * ws.arange(x.size, dtype=ws.uint32) + 1)).sum(dtype=ws.uint32)
