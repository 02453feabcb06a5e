"""The arguments and results of a compiled function, as a signature and a flat list of arrays.

Walking a tree and wrapping its leaves would cost more than a small training step does. So a `Record`, which cannot
change, remembers its flat form. One that a compiled function returns starts out *packed*: it has only the flat form,
with bare storage for leaves, and builds its fields when something first looks at it. A train state that goes straight
back into the step never does.
"""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import optree

from wholestep import tree as trees
from wholestep._array import nodes, record
from wholestep._array.array import Array, as_array
from wholestep._array.record import Record
from wholestep._array.standins import StandIn
from wholestep._backends.interface import Backend, Storage
from wholestep._base import memory
from wholestep._base.forks import new_lock
from wholestep._graph.core import Donated, DType, Shape, Value, tape
from wholestep._transforms.parts import STRUCTURAL, is_numeric
from wholestep._transforms.placement import DENSE, dense
from wholestep._transforms.sharing import is_unshared

Spec = tuple[Shape, DType, bool]  # of an array: its shape, its dtype, and whether it is weak
Builder: TypeAlias = Callable[[list[Storage], Backend], Any]  # from a program's outputs, and the device that ran it
_RecordType = type(Record)
_FLOAT, _INT = ((), np.dtype(np.float64), True), ((), np.dtype(np.int32), True)
_LEAF = optree.treespec_leaf()
_IMMUTABLE = (Record, tuple, record.FrozenList, record.FrozenDict)
_remember = Record._flat.__set__
_unpacking = new_lock()


class Constant(NamedTuple):
    """A leaf that is part of the structure. Its type is kept because True equals 1."""

    kind: type
    value: Any


class UnknownLeaf(Exception):
    """Holds the path and the value of a leaf that is neither an array nor structure."""


@dataclasses.dataclass(frozen=True, eq=False)
class Signature:
    """A tree without the contents of its arrays. Signatures are interned, so equal ones are the same object."""

    structure: optree.PyTreeSpec
    leaves: tuple[Spec | Constant, ...]
    immutable: bool  # no branch is a list, a dict or another container that could change

    @functools.cached_property
    def specs(self) -> list[Spec]:
        return [leaf for leaf in self.leaves if not isinstance(leaf, Constant)]

    @property
    def paths(self) -> list[str]:
        """The path of each leaf."""
        return [path for path, _ in trees.leaves_with_path(self.structure.unflatten(range(len(self.leaves))))]

    def tree(self, arrays: Iterable[Array]) -> Any:
        """The tree with these arrays as its leaves. It takes only as many from the iterable as it needs."""
        rest = iter(arrays)
        return self.structure.unflatten([x.value if isinstance(x, Constant) else next(rest) for x in self.leaves])


_signatures: weakref.WeakValueDictionary[Hashable, Signature] = weakref.WeakValueDictionary()


def is_number(spec: Spec) -> bool:
    """Whether an array holds a Python number exactly. A weak float32 does not: an operation has rounded it."""
    shape, dtype, weak = spec
    return weak and not shape and dtype != np.float32


def signature_of(structure: optree.PyTreeSpec, leaves: tuple[Spec | Constant, ...], orders: Hashable = ()) -> Signature:
    """`orders` has the keys of each dict. Structures are equal in any order, but a function can tell the difference."""
    key = structure, leaves, orders
    return _signatures.get(key) or _signatures.setdefault(key, Signature(structure, leaves, _is_immutable(structure)))


class Flat:
    """A tree's arrays: `packed` storage that nothing else can reach, or else `arrays`, ours or NumPy's."""

    __slots__ = ("arrays", "home", "key", "packed")

    def __init__(
        self, key: Signature | Spec, arrays: Sequence[Any], packed: list[Any] | None = None, home: Backend | None = None
    ) -> None:
        self.key = key  # a lone array needs no more than its spec
        self.arrays = arrays
        self.packed = packed
        self.home = home  # the back end that made `packed`, until that is donated

    @property
    def signature(self) -> Signature:
        return self.key if isinstance(self.key, Signature) else signature_of(_LEAF, (self.key,))

    def read(self, inputs: list[Any]) -> None:
        """Append the contents of each array. Those of a traced or donated one are None or a `Donated`."""
        if (packed := self.packed) is not None:
            inputs += packed
            return
        for array in self.arrays:
            if type(array) is np.ndarray:
                inputs.append(array)
                continue
            value = array._value
            if type(value.data) is np.ndarray and value.data.flags.num & DENSE != DENSE:
                value.data = dense(value.data)
            inputs.append(value.data)

    def unpack(self, into: Record) -> None:
        """Give a packed record its fields."""
        with _unpacking:
            if self.packed is not None:
                self.arrays = _wrap(self.signature.specs, self.packed)
                whole = self.signature.tree(self.arrays)
                record._set_fields(into, vars(whole))
                record._set_children(into, whole._children)
                record._set_layout(into, whole._layout)
                self.packed = None

    def isolate(self, inputs: list[Any], start: int, reused: Iterable[int], backend: Backend) -> None:
        """Make `inputs[start + i]` safe to overwrite for each i of `reused`, by copying it if anything can see it.

        A misaligned one is copied too, since every later step would update it where it lies.
        """
        for i in reused:
            array = None if self.packed is not None else self.arrays[i]
            is_own = isinstance(array, Array) and is_unshared(array, inputs, start + i)
            if type(inputs[start + i]) is not np.ndarray:
                inputs[start + i] = inputs[start + i] if is_own else backend.copy(inputs[start + i])
            elif not is_own or memory.is_misaligned(inputs[start + i]):
                inputs[start + i] = memory.copy(inputs[start + i])

    def restorer(self) -> Callable[[], None]:
        """A function that undoes `mark_donated`. A packed record that has been unpacked in between stays donated."""
        packed, home = self.packed, self.home
        arrays = [(x, x._value, x._wide, x._exact) for x in self.arrays if isinstance(x, Array)]

        def restore() -> None:
            if self.packed is not None:
                self.packed, self.home = packed, home
            for array, value, wide, exact in arrays:
                array._value, array._wide, array._exact = value, wide, exact

        return restore

    def mark_donated(self, marker: Donated) -> None:
        """Make every array unreadable. Other arrays that share a value with one keep theirs."""
        if self.packed is not None:
            self.packed, self.home = [marker] * len(self.packed), None
        for array in self.arrays:
            if isinstance(array, Array):
                array._value = Value(array._value.shape, array._value.dtype, marker)
                array._wide = array._exact = None


def flatten(tree: Any) -> Flat:
    """The flat form of a tree. Raises `UnknownLeaf` for a leaf that is neither an array nor structure."""
    is_record = isinstance(type(tree), _RecordType)
    if is_record and (remembered := getattr(tree, "_flat", None)):
        return remembered  # type: ignore[no-any-return]
    if type(tree) is np.ndarray:
        tree = dense(tree)
    if found := lone(tree):
        return Flat(found[0], (tree if type(tree) is Array else found[1],))
    return _walk(tree, is_record)


def lone(x: Any) -> tuple[Spec, Any] | None:
    """The spec and the contents of an array or an ordinary number, which need no walk."""
    if (kind := type(x)) is Array:
        return ((value := x._value).shape, value.dtype, x._weak), value.data
    if kind is np.ndarray:
        return (x.shape, x.dtype, False), x
    if kind is float:
        return _FLOAT, np.array(x)
    return (_INT, np.array(x, np.int32)) if kind is int and -(2**31) <= x < 2**31 else None


def _walk(tree: Any, is_record: bool) -> Flat:
    orders: list[tuple[Any, ...]] = []

    def note_order(node: Any) -> bool:
        if isinstance(node, dict):
            orders.append(tuple(node))
        return False

    leaves, structure = nodes.flatten(tree, note_order)
    arrays: list[Any] = []
    specs: list[Spec | Constant] = []
    own = True
    for position, leaf in enumerate(leaves):
        if type(leaf) is StandIn:
            leaf = as_array(leaf)
        if type(leaf) is not Array:
            if isinstance(leaf, STRUCTURAL):
                specs.append(Constant(type(leaf), leaf))
                continue
            own = False
            if isinstance(leaf, np.ndarray):
                arrays.append(host := dense(np.asarray(leaf)))
                specs.append((host.shape, host.dtype, False))
                continue
            if not is_numeric(leaf):
                raise UnknownLeaf(trees.leaves_with_path(tree)[position][0], leaf)
            leaf = as_array(leaf)
        arrays.append(leaf)
        specs.append((leaf._value.shape, leaf._value.dtype, leaf._weak))
    if structure.is_leaf() and arrays:
        return Flat(specs[0], arrays)  # type: ignore[arg-type]
    flat = Flat(signature := signature_of(structure, tuple(specs), tuple(orders)), arrays)
    # Inside nn.apply, layers change in place.
    if is_record and own and signature.immutable and not tape.transforms:
        _remember(tree, flat)
    return flat


def builder(tree: Any) -> Builder:
    """The function that makes a tree like this one from storage for its arrays."""
    parts, outer = nodes.flatten(tree, lambda node: isinstance(node, Record))
    makers, start = [], 0
    for part in parts:
        signature = flatten(part).signature
        makers.append(_maker(signature, start, isinstance(part, Record) and _can_stay_packed(part)))
        start += len(signature.specs)
    if outer.is_leaf():
        return makers[0]
    if outer == optree.treespec_tuple([_LEAF, _LEAF]):  # as a step's state and loss are
        first, second = makers
        return lambda outputs, home: (first(outputs, home), second(outputs, home))
    unflatten = outer.unflatten
    return lambda outputs, home: unflatten([make(outputs, home) for make in makers])


def _maker(signature: Signature, start: int, can_stay_packed: bool) -> Builder:
    specs, kind = signature.specs, signature.structure.type
    stop = start + len(specs)
    if kind is None and specs:
        ((shape, dtype, weak),) = specs
        if is_number(specs[0]):
            return lambda outputs, home: _wrap(specs, outputs[start:stop])[0]
        return lambda outputs, home: Array(Value(shape, dtype, outputs[start]), weak)
    if kind is None:  # a string, or another leaf that is structure
        constant = signature.tree([])
        return lambda outputs, home: constant
    if not (can_stay_packed and signature.immutable):
        return lambda outputs, home: signature.tree(_wrap(specs, outputs[start:stop]))

    def packed(outputs: list[Storage], home: Backend) -> Any:
        made = object.__new__(kind)  # type: ignore[var-annotated]
        _remember(made, Flat(signature, (), outputs[start:stop], home))
        return made

    return packed


def _can_stay_packed(node: Record) -> bool:
    """Whether reading any field of a packed record like this one would reach `Record.__getattr__`."""
    kind = type(node)
    inherited = getattr(kind, "__getattr__", None) is vars(Record)["__getattr__"]
    return inherited and not any(hasattr(kind, name) for name in vars(node))


def _wrap(specs: Sequence[Spec], storages: Sequence[Any]) -> list[Array]:
    arrays = []
    for spec, storage in zip(specs, storages, strict=True):
        shape, dtype, weak = spec
        exact = storage.item() if weak and is_number(spec) and type(storage) is np.ndarray else None
        arrays.append(Array(Value(shape, dtype, storage), weak, exact=exact))
    return arrays


def _is_immutable(structure: optree.PyTreeSpec) -> bool:
    if structure.type is None or structure.type is type(None):
        return True
    return issubclass(structure.type, _IMMUTABLE) and all(map(_is_immutable, structure.children()))
