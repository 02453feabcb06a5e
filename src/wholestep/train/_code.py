"""What a fit's loss function and model compute, in a form that a checkpoint can hold.

The loss is traced, and nothing runs. So a change that leaves its graph alone, such as a new name, is no change.
"""

import functools
import itertools
import math
import warnings
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import wholestep as ws
from wholestep._graph.core import Graph, StopGradient, Type, Value, Values, all_nodes, trace, without_effects
from wholestep._graph.scalar import Literal
from wholestep._transforms.parts import Parts
from wholestep.data._batches import Batches
from wholestep.train._batch import Batch, as_batch
from wholestep.train._changes import Change
from wholestep.train._plain import from_json, to_json
from wholestep.train._state import TrainState

_TRACING_PACKAGES = ("_array", "_graph", "_transforms", "nn", "recipes", "torch", "train")
_MAX_NUMBERS = 256  # the last that the graph uses, which are the nearest to the loss
_MAX_CONSTANT_ELEMENTS = 4096  # enough for class weights
_NUMBER_TOLERANCE = 1e-4  # a number that the script computes may round differently on another machine


class Code(NamedTuple):
    batch: Any  # the arguments that it was traced on, with a string such as "float32 32 2" for each array
    library: int  # a checksum of wholestep's own source, since another release traces the same loss to another graph
    operations: int  # a checksum of the graph without its numbers
    numbers: Sequence[float]

    @classmethod
    def of(cls, loss: Callable[..., ws.Array], state: TrainState, batch: Any) -> "Code | None":
        """Trace `loss(state, *batch)`. If that fails there is nothing to compare, and the step reports any fault."""
        try:
            with warnings.catch_warnings(action="ignore"):
                graph, constants = _traced(loss, state, batch := from_json(to_json(batch, "The batch")))
        except Exception:
            return None
        numbers = [*map(_summary, constants), *_literals(graph)][-_MAX_NUMBERS:]
        return cls(batch, _library(), zlib.crc32(repr(list(_operations(graph))).encode()), numbers)

    def change_from(self, before: "Code", *, with_numbers: bool) -> str | None:
        if self.library != before.library:
            return None
        if self.operations != before.operations:
            return "the loss function or the model computes something else"
        for old, new in zip(reversed(before.numbers), reversed(self.numbers), strict=False):
            if with_numbers and abs(new - old) > 0 and not math.isclose(old, new, rel_tol=_NUMBER_TOLERANCE):
                return f"a constant in the loss function or the model was {old:.6g}, and is now {new:.6g}"
        return None


class CodeCheck:
    """The code of one fit. It is traced as early as a batch is known, before any callback can have changed it."""

    def __init__(self, loss: Callable[..., ws.Array], *, may_anneal: bool, sees_step: bool) -> None:
        self.code: Code | None = None
        self._loss, self._may_anneal, self._sees_step = loss, may_anneal, sees_step
        self._before: Code | None = None

    def start(self, state: TrainState, source: Any, record: Mapping[str, Any] | None) -> None:
        """Trace on the batch of a checkpoint's `record`, or else on one that can be read without moving the source."""
        if record:
            self._before = Code(**record)
            self.code = Code.of(self._loss, state, self._before.batch)
        if self.code is None and isinstance(source, Batches | list | tuple):
            for item in itertools.islice(source._from_the_start() if isinstance(source, Batches) else source, 1):
                self.code = Code.of(self._loss, state, _types_of(as_batch(item, copy=False)))
            self._before = None

    def note_first_batch(self, state: TrainState, batch: Batch) -> None:
        if self.code is None and not self._may_anneal:
            self.code = Code.of(self._loss, state, _types_of(batch))

    def changes(self, *, stretched: bool) -> list[Change]:
        """A callback or a source may anneal a number, and in a step of the user's own one may follow the length."""
        if self.code is None or self._before is None:
            return []
        with_numbers = not self._may_anneal and not (stretched and self._sees_step)
        text = self.code.change_from(self._before, with_numbers=with_numbers)
        return [Change("loss", text)] if text else []


def _types_of(batch: Batch) -> Any:
    """The arguments of one step, as `Code.batch` has them."""
    first = batch.part(0, 1)
    texts = [" ".join([x.dtype.name, *map(str, x.shape)]) if hasattr(x, "dtype") else x for x in first.leaves]
    return ws.tree.unflatten(first.structure, texts)


def _traced(loss: Callable[..., ws.Array], state: TrainState, batch: Any) -> tuple[Graph, Values]:
    """The loss's graph, and the small arrays that it takes from outside the state and the batch."""
    leaves, structure = ws.tree.flatten(batch)
    words = [leaf.split() for leaf in leaves if isinstance(leaf, str)]
    given = Parts(state)

    def flat(*values: Value) -> Values:
        arrays = map(ws.Array, values[len(given.values) :])
        arguments = ws.tree.unflatten(structure, [next(arrays) if isinstance(x, str) else x for x in leaves])
        return [loss(given.rebuild(values[: len(given.values)]), *arguments)._value]

    types = [Type(tuple(map(int, shape)), np.dtype(name)) for name, *shape in words]
    graph, captured = trace(flat, [*(x.type for x in given.values), *types])
    return without_effects(graph), [x for x in captured if 0 < x.size <= _MAX_CONSTANT_ELEMENTS]


def _operations(graph: Graph) -> Iterator[Any]:
    """Each node's kind, options and inputs. Stopped gradients are left out, since a callback may freeze a layer."""
    sources: dict[Value, object] = {}
    places = iter(range(len(graph.nodes)))
    for node in graph.nodes:
        inputs = [sources.get(x, x.shape) for x in node.inputs]
        if isinstance(node.primitive, StopGradient):
            sources[node.outputs[0]] = inputs[0]
            continue
        options = [item for name, item in vars(node.primitive).items() if name != "name" and _is_plain(item)]
        yield type(node.primitive).__name__, options, inputs, [list(_operations(g)) for g in node.primitive.graphs]
        place = next(places)
        sources.update((y, f"{place}.{number}") for number, y in enumerate(node.outputs))


def _is_plain(option: Any) -> bool:
    return all(map(_is_plain, option)) if isinstance(option, tuple) else isinstance(option, int | str)


def _literals(graph: Graph) -> Iterator[float]:
    return (float(node.primitive.number) for node in all_nodes(graph) if isinstance(node.primitive, Literal))


def _summary(constant: Value) -> float:
    """One number for an array, in which each element counts differently."""
    return float(np.average(np.abs(constant.host().astype(np.float64)).ravel(), weights=np.arange(constant.size) + 1))


@functools.cache
def _library() -> int:
    root = Path(ws.__file__).parent
    files = sorted(file for package in _TRACING_PACKAGES for file in (root / package).rglob("*.py"))
    return functools.reduce(lambda total, file: zlib.crc32(file.read_bytes(), total), files, 0)
