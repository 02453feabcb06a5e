"""Where a compiled step finds the tensors that existed before it began.

A tensor is *fixed* if it is the same one on every call, as a parameter is, and the program then keeps its memory. It is
*movable* if another may take its place, as with an argument or a gradient, and is then looked up on each call.
"""

import collections
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch

from wholestep._graph.core import Host
from wholestep._transforms.reads.watch import Location
from wholestep.torch._capture import Capture
from wholestep.torch._recording import Ref, problem_with
from wholestep.torch._step import Movable
from wholestep.torch._surroundings import Before
from wholestep.torch._tensors import Geometry, Unsupported, borrower_for, whole_storage

Finder: TypeAlias = Callable[[Sequence[torch.Tensor]], Any]  # from the arguments' tensors to some tensor


class Holder(NamedTuple):
    """An argument or a fixed tensor, whose attributes the step may change."""

    before: Before
    find: Finder


class Inputs:
    def __init__(self, captured: Capture) -> None:
        self._recording = recording = captured.recording
        walked, given = captured.observer.walk.tensors, {id(b.tensor): i for i, b in enumerate(captured.given)}
        # The locations whose tensor, or tuple of tensors, the step replaces, as it may a recurrent state.
        self.replaced = {place: old for place, old, new in captured.assignments if _are_alike(old, new)}
        # With them go those that get another tensor between calls, as when a batch is kept in an attribute.
        keys, values = {place.key for place in captured.varying}, captured.observer.walk.values.values()
        self.varying = {
            place: x for place, x in values if place.key in keys and type(x) is torch.Tensor and not x.requires_grad
        }
        self.replaced |= self.varying
        held = collections.Counter(id(x) for _, value in captured.observer.walk.values.values() for x in _items(value))
        olds = [x for old in self.replaced.values() for x in _items(old)]
        held.subtract(map(id, olds))
        gone = {id(old) for old in olds if not held[id(old)]}
        self.fixed = [before for key, before in walked.items() if key not in gone and key not in given]
        self.same_arguments = [(given[key], before.tensor) for key, before in walked.items() if key in given]
        self.holders = [
            *(Holder(before, operator.itemgetter(position)) for position, before in enumerate(captured.given)),
            *(Holder(before, _always(before.tensor)) for before in self.fixed),
        ]
        self.movables: list[Movable] = []
        self.movable_of: dict[int, int] = {}  # by the id of the tensor that it was in the recording
        self._examples: list[torch.Tensor] = []
        self._names: dict[int | None, str] = {recording.position_of(b.data): b.name for b in self.fixed}
        self._by_storage: dict[int | None, list[int]] = collections.defaultdict(list)
        self._fixed_storages = {recording.position_of(b.data) for b in self.fixed if not b.has_moved}
        for before, find in self.holders:
            is_argument = id(before.tensor) in given
            if is_argument or before.has_moved:
                self._add(before.name, before.tensor, before.data, find, is_checked=not is_argument)
            if before.grad is not None:
                self._add(f"{before.name}.grad", before.grad, before.grad, _gradient(find))
        for place, old in self.replaced.items():
            for position, tensor in enumerate(_items(old)):
                self._add(place.name, tensor, tensor, _contents(place, old, position))

    def _add(self, name: str, tensor: Any, memory: torch.Tensor, find: Finder, *, is_checked: bool = True) -> None:
        if problem := problem_with(memory):
            raise Unsupported(f"uses {problem}")
        storage = self._recording.position_of(memory)
        self._by_storage[storage].append(len(self.movables))
        self.movable_of.setdefault(id(tensor), len(self.movables))
        self.movables.append(Movable.like(memory, find, is_checked=is_checked))
        self._examples.append(memory)
        self._names[storage] = name

    def movable_at(self, storage: int) -> int | None:
        """The movable tensor whose storage this is, if any is."""
        if not (found := self._by_storage.get(storage)):
            return None
        if len(found) > 1 or storage in self._fixed_storages:
            raise Unsupported(f"replaces {self.name_of(storage)}, which shares its memory", may_pass=True)
        if not Geometry.of(self._examples[found[0]]).is_dense:
            raise Unsupported(f"keeps {self.name_of(storage)}, a tensor with gaps. Make that contiguous")
        return found[0]

    def is_fixed(self, storage: int) -> bool:
        return self._recording.storages[storage].outside is not None and storage not in self._by_storage

    @property
    def unnamed(self) -> list[torch.UntypedStorage]:
        """The fixed storages that no variable leads to, such as those that an earlier autograd graph has saved."""
        found = (
            x.outside for at, x in enumerate(self._recording.storages) if self.is_fixed(at) and at not in self._names
        )
        return [storage for storage in found if storage is not None]

    def name_of(self, storage: int) -> str:
        return self._names.get(storage, "a tensor")

    def ref(self, storage: int) -> Ref:
        """The dense tensor as which a storage is passed to the program."""
        if (position := self.movable_at(storage)) is not None:
            return Ref(storage, Geometry.of(example := self._examples[position]), example.dtype)
        entry = self._recording.storages[storage]
        size = entry.nbytes // entry.dtype.itemsize
        return entry.dense or Ref(storage, Geometry((size,), (int(size > 1),), 0), entry.dtype)

    def memory(self, storage: int) -> Host:
        """A fixed storage, as NumPy sees it. The array is valid only while the storage keeps its address."""
        _, geometry, dtype = self.ref(storage)
        whole = whole_storage(self._recording.storages[storage].outside, dtype)
        tensor = whole.as_strided(geometry.shape, geometry.strides)
        return borrower_for(tensor)(tensor)


def _always(tensor: torch.Tensor) -> Finder:
    return lambda arguments: tensor


def _gradient(find: Finder) -> Finder:
    return lambda arguments: find(arguments).grad


def _items(value: Any) -> tuple[Any, ...]:
    return tuple(x for item in value for x in _items(item)) if isinstance(value, tuple) else (value,)


def _structure(value: Any) -> Any:
    return (type(value), *map(_structure, value)) if isinstance(value, tuple) else isinstance(value, torch.Tensor)


def _are_alike(old: Any, new: Any) -> bool:
    """Whether both are tensors, or tuples of only tensors that nest in one way."""
    return all(isinstance(x, torch.Tensor) for x in _items(old) or [None]) and _structure(old) == _structure(new)


def _contents(place: Location, example: Any, position: int) -> Finder:
    """It finds None if the location's tuples have changed, or if gradients have begun to flow into the tensor."""
    structure, may_require_grad = _structure(example), _items(example)[position].requires_grad

    def find(arguments: Sequence[torch.Tensor]) -> Any:
        tensor = _items(value)[position] if _structure(value := place.read()) == structure else None
        return None if tensor is None or (tensor.requires_grad and not may_require_grad) else tensor

    return find
