"""Turning a recording into wholestep's operations. It runs under a trace, and keeps the contents of each storage."""

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch

import wholestep as ws
from wholestep._array.standins import StandIn, peek
from wholestep._graph import build
from wholestep._graph.core import Host, Type, Value, tape
from wholestep._graph.indexing import Check
from wholestep._graph.scalar import Bitcast
from wholestep.torch import _views
from wholestep.torch._draws import BRANCHES_BY_CHANCE
from wholestep.torch._numbers import float_max, float_min, leaves, mapped
from wholestep.torch._recording import Recorded, Recording, Ref
from wholestep.torch._rules.registry import RULES, Operation, rule_name
from wholestep.torch._tensors import DTYPES, Geometry, Unsupported, reader_for, whole_storage

_NAMES = "add sub mul truediv floordiv mod pow neg pos abs lt le gt ge eq ne"
_ON_ARRAYS: dict[Callable[..., Any], Callable[..., Any]] = {
    **{getattr(operator, name): getattr(operator, name) for name in _NAMES.split()},
    float: operator.pos,
    float_min: ws.minimum,
    float_max: ws.maximum,
    round: ws.round,
    math.floor: ws.floor,
    math.ceil: ws.ceil,
    math.trunc: ws.trunc,
    **{getattr(math, name): getattr(ws, name) for name in ("cos", "sin", "tanh", "exp", "sqrt")},
    operator.not_: ws.logical_not,
}


@dataclasses.dataclass
class _Contents:
    """A storage, as a tensor that covers it. `start` is where that lies in the real storage."""

    value: ws.Array
    geometry: Geometry
    start: int = 0
    views: dict[tuple[Geometry, torch.dtype], ws.Array] = dataclasses.field(default_factory=dict)

    @property
    def memory(self) -> ws.Array:
        return ws.permute_dims(self.value, self.geometry.order)


class Translation:
    def __init__(
        self, recording: Recording, outside: Callable[[int], Ref], is_fixed: Callable[[int], bool] = lambda _: False
    ) -> None:
        """`outside` gives the dense tensor as which a storage from outside will be passed.

        `is_fixed` says whether that is the same tensor on every call.
        """
        self._recording, self._outside, self._is_fixed = recording, outside, is_fixed
        # What the graph takes from outside, each under the placeholder that stands for it.
        self.storage_inputs: dict[Value, int] = {}
        self.number_inputs: dict[Value, int] = {}  # from the step of the prologue
        self.key_inputs: dict[Value, torch.Generator | None] = {}
        self.written: set[int] = set()
        self._contents: dict[int, _Contents] = {}
        self._numbers: dict[int, ws.Array] = {}
        self._pullbacks: dict[int, tuple[Any, list[int]]] = {}
        self._required: list[ws.Array] = []  # what PyTorch would have checked
        self._draws: dict[Hashable, int] = {}  # what each key is folded with

    def run(self) -> None:
        for recorded in self._recording.operations:
            tape.origin = recorded.origin
            try:
                self._translate(recorded)
            except (Unsupported, ws.Error, TypeError, NotImplementedError) as error:
                name = recorded.name if recorded.name.startswith("torch.") else f"aten.{recorded.name}"
                reason = f"calls {name} in a way that wholestep cannot translate ({error})"
                problem = Unsupported(reason) if not isinstance(error, Unsupported) else error
                problem.place = recorded.origin[:2]
                raise problem from error

    def assumptions(self) -> list[Value]:
        """The checks that each value which Python read out of a tensor, or each test of one, is what it was."""
        numbers = self._recording.numbers
        pinned = {step: value for step, value in numbers.pinned.items() if step in numbers.from_tensors}
        random = self._recording.numbers_from_draws() if pinned and self.key_inputs else set()
        by_chance = [self.number(step) == value for step, value in pinned.items() if step in random]
        by_data = [self.number(step) == value for step, value in pinned.items() if step not in random]
        groups = {"A value that Python reads has changed.": by_data + self._required, BRANCHES_BY_CHANCE: by_chance}
        return [
            Check(1, 2, message)(functools.reduce(operator.and_, tests).astype(ws.int32)._value)
            for message, tests in groups.items()
            if tests
        ]

    # Tensors.

    def read(self, ref: Ref) -> ws.Array:
        if ref.geometry.size == 0:
            return ws.zeros(ref.geometry.shape, dtype=DTYPES[ref.dtype])
        contents = self._storage(ref)
        view = ref.geometry._replace(offset=ref.geometry.offset - contents.start)
        if (view, ref.dtype) not in contents.views:
            value = contents.value if view == contents.geometry else _views.read(contents.memory, view)
            contents.views[view, ref.dtype] = _as_bits(value, DTYPES[ref.dtype])
        return contents.views[view, ref.dtype]

    def memory_of(self, storage: int) -> ws.Array:
        """All of a storage from outside, in the form in which it is passed."""
        ref = self._outside(storage)
        return ws.permute_dims(self.read(ref), ref.geometry.order)

    def write(self, ref: Ref, value: Any) -> None:
        view, entry = ref.geometry, self._recording.storages[ref.storage]
        value = ws.broadcast_to(ws.astype(value, DTYPES[ref.dtype], copy=False), view.shape)
        if view.size == 0:
            return
        self.written.add(ref.storage)
        if entry.outside is None and view.is_dense and view.size * ref.dtype.itemsize == entry.nbytes:
            self._contents[ref.storage] = _Contents(value, view)
            return
        old = self._storage(ref)
        view = view._replace(offset=view.offset - old.start)
        value = _as_bits(value, old.value.dtype)
        if view != old.geometry:
            value = _views.read(_views.write(old.memory, view, value), old.geometry)
        self._contents[ref.storage] = _Contents(value, old.geometry, old.start)

    def _known(self, ref: Ref) -> Host | None:
        """The contents of a constant, or of a fixed tensor that the step only reads."""
        entry = self._recording.storages[ref.storage]
        if entry.outside is not None and entry.before is None and self._is_fixed(ref.storage):
            memory = whole_storage(entry.outside, ref.dtype)
        elif entry.constant is not None and ref.storage not in self.written:
            memory = entry.constant.view(ref.dtype)
        else:
            return None
        contents = memory.as_strided(*ref.geometry).clone(memory_format=torch.contiguous_format)
        return reader_for(contents)(contents)

    def _storage(self, ref: Ref) -> _Contents:
        if ref.storage not in self._contents:
            entry, start = self._recording.storages[ref.storage], 0
            if entry.outside is not None:
                given = self._outside(ref.storage)
                geometry, start = given.geometry._replace(offset=0), given.geometry.offset
                placeholder = Value(geometry.memory_shape, DTYPES[given.dtype])
                self.storage_inputs[placeholder] = ref.storage
                value = _views.read(ws.Array(placeholder), geometry)
            else:
                size = entry.nbytes // ref.dtype.itemsize
                geometry, value = Geometry((size,), (int(size > 1),), 0), _initial(entry.constant, size, ref.dtype)
            self._contents[ref.storage] = _Contents(value, geometry, start)
        return self._contents[ref.storage]

    # Numbers.

    def number(self, step: int) -> ws.Array:
        """The result of a step of the recorder, in 64 bits."""
        if step not in self._numbers:
            numbers = self._recording.numbers
            function, operands = numbers.steps[step]
            dtype = _dtype_of(numbers.results[step])
            if step in numbers.constants:
                self._numbers[step] = ws.asarray(numbers.results[step], dtype=dtype)
            elif step not in numbers.from_tensors:
                self.number_inputs[placeholder := Value((), dtype)] = step
                self._numbers[step] = ws.Array(placeholder)
            elif function in _ON_ARRAYS and (function is not round or len(operands) == 1):
                values = [self.number(operand) for operand in operands]
                values = [x.astype(dtype) for x in values] if dtype == ws.float64 else values
                self._numbers[step] = _ON_ARRAYS[function](*values).astype(dtype)
            else:
                raise Unsupported(f"applies {function.__name__} to a number that it read from a tensor")
        return self._numbers[step]

    def _argument(self, x: Any) -> Any:
        if type(x) is StandIn:
            return ws.Array(self.number(x._step)._value, weak=True)
        return self.read(x) if isinstance(x, Ref) else x

    def _key(self, recorded: Recorded, counter: Iterator[int], generator: torch.Generator | None) -> ws.Array:
        """One key comes from each generator on each call. An operation that repeats a draw gets the same keys again."""
        same = (key for key, known in self.key_inputs.items() if known is generator)
        placeholder = next(same, None) or Value((2,), ws.uint32)
        self.key_inputs[placeholder] = generator
        draw = len(self._draws) if recorded.draw is None else (recorded.draw, next(counter))
        return ws.random.fold_in(ws.Array(placeholder), self._draws.setdefault(draw, len(self._draws) + 1))

    # Operations.

    def _translate(self, recorded: Recorded) -> None:
        if recorded.name == "item":
            value = self.read(recorded.args[0]).reshape(())
            self._numbers[recorded.results._step] = value.astype(_dtype_of(peek(recorded.results)))
        elif recorded.forward is not None:
            self._backward(recorded, *self._pullbacks[id(recorded.forward)])
        elif recorded.name.startswith("_foreach_") and recorded.name.partition(".")[0] not in RULES:
            for position, result in enumerate(recorded.results):
                args = tuple(x[position] if type(x) in (list, tuple) else x for x in recorded.args)
                self._apply(dataclasses.replace(recorded, args=args, results=result))
        else:
            self._apply(recorded)

    def _apply(self, recorded: Recorded) -> None:
        results = leaves(recorded.results)
        refs = [x for x in leaves((recorded.args, recorded.kwargs)) if isinstance(x, Ref)]
        arrays = [ws.Array(self.read(ref)._value) for ref in refs]  # each has an identity of its own, for `write`
        types = [Type(x.geometry.shape, DTYPES[x.dtype]) if isinstance(x, Ref) else None for x in results]

        def ref_of(argument: ws.Array) -> Ref:
            return next(ref for ref, x in zip(refs, arrays, strict=True) if x is argument)

        def compute(arrays: Sequence[ws.Array]) -> list[Any]:
            rest = iter(arrays)
            given = recorded.args, recorded.kwargs
            args, kwargs = mapped(lambda x: next(rest) if isinstance(x, Ref) else self._argument(x), given)
            operation = Operation(
                recorded.name,
                types,
                key=functools.partial(self._key, recorded, itertools.count(), kwargs.pop("generator", None)),
                write=lambda argument, value: self.write(ref_of(argument), value),
                require=lambda holds: self._required.append(holds.all()),
                known=lambda argument: self._known(ref_of(argument)),
            )
            values = RULES[rule_name(recorded.name) or ""](operation, *args, **kwargs)
            return [] if values is None else leaves(values)

        if recorded.differentiated:
            values, pullback = ws.vjp(compute, arrays)
            self._pullbacks[id(recorded)] = pullback, [x.dtype for x in values]
        else:
            values = compute(arrays)
        for ref, value in zip(results, values, strict=bool(values)):
            if isinstance(ref, Ref):
                self.write(ref, value)

    def _backward(self, recorded: Recorded, pullback: Any, dtypes: list[Any]) -> None:
        cotangents = [self.read(ref).astype(dtype) for ref, dtype in zip(recorded.args, dtypes, strict=True)]
        for ref, gradient in zip(recorded.results, pullback(cotangents)[0], strict=True):
            if ref is not None:
                self.write(ref, gradient)


def _initial(constant: torch.Tensor | None, size: int, dtype: torch.dtype) -> ws.Array:
    if constant is None:
        return ws.zeros(size, dtype=DTYPES[dtype])
    if size == 1:  # a literal costs no input
        return ws.full(1, constant.item(), dtype=DTYPES[constant.dtype])
    return ws.asarray(reader_for(constant)(constant))


def _as_bits(x: ws.Array, dtype: Any) -> ws.Array:
    if x.dtype == dtype:
        return x
    if x.dtype.itemsize != dtype.itemsize or ws.bool in (x.dtype, dtype):
        raise Unsupported(f"views a tensor of {x.dtype} as one of {dtype}")
    return ws.Array(Bitcast(dtype)(build.cast(x._value, x.dtype)))


def _dtype_of(number: Any) -> Any:
    return ws.bool if isinstance(number, bool) else ws.int64 if hasattr(number, "__index__") else ws.float64
