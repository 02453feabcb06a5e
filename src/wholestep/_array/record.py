"""`Record`, the base of every frozen tree node, and the frozen containers that live inside one.

A node is split once, when it is built: entries that hold arrays or records are its children, and the rest goes into
its `Layout`. Unflattening reuses the layout and never looks at the children, so they may be anything. Layouts are
interned, so comparing two tree structures compares pointers.

`jit` keeps a record's flat form in it. One that `jit` returns has nothing else until somebody reads a field.
"""

import abc
import contextlib
import dataclasses
import functools
import warnings
import weakref
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

import numpy as np
import optree

from wholestep._array import dtypes
from wholestep._array.array import Array, as_array
from wholestep._array.nodes import NAMESPACE as NAMESPACE, flatten, is_hashable
from wholestep._array.standins import plain
from wholestep._base.errors import ArgumentError, DTypeError, StateError
from wholestep._base.observing import PLAIN_TYPES, unobserved
from wholestep._base.spelling import Size, explain_call

_Node = TypeVar("_Node")
_PENDING_BUFFERS = "<buffers>"  # a key of `__dict__` that only exists during `__init__`


class Buffer:
    """Marks a field as state that is saved but not trained: `self.mean = nn.Buffer(ws.zeros(3))`.

    The field then holds the array itself. Its gradient is None, and `nn.update_buffer` changes it. One of half
    precision becomes float32, since a running total would soon stop moving.
    """

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        value = value if _holds_children(value) else as_array(value)
        self.value = optree.tree_map(_widened, value, is_leaf=lambda x: isinstance(x, Record), namespace=NAMESPACE)


def _widened(leaf: Any) -> Any:
    is_half = isinstance(leaf, Array | np.ndarray) and dtypes.working(leaf.dtype) != leaf.dtype
    return leaf.astype(dtypes.float32) if is_half else leaf


@dataclasses.dataclass(frozen=True, slots=True, weakref_slot=True, eq=False, repr=False)
class Layout:
    """All of a node but its children."""

    kind: type
    template: dict[Any, Any]  # every entry in order, with None in the place of each child
    names: tuple[Any, ...]  # the keys of the children
    buffers: frozenset[Any]
    frozen: frozenset[Any]

    def __repr__(self) -> str:
        marks = dict.fromkeys(self.frozen, "frozen") | dict.fromkeys(self.buffers, "buffer")
        shown = {key: marks.get(key, "*") if key in self.names else repr(x) for key, x in self.template.items()}
        return ", ".join(f"{key}={text}" for key, text in shown.items())

    def __reduce__(self) -> tuple[Any, ...]:
        kind = self.kind._plain if issubclass(self.kind, _FrozenNamedTuple) else self.kind
        return _layout_of, (kind, self.template, self.names, self.buffers, self.frozen)

    def fill(self, children: Iterable[Any]) -> dict[Any, Any]:
        entries = self.template.copy()
        entries.update(zip(self.names, children, strict=False))
        return entries


_layouts: weakref.WeakValueDictionary[Hashable, Layout] = weakref.WeakValueDictionary()


def _layout_of(
    kind: Any, template: dict[Any, Any], names: tuple[Any, ...], buffers: frozenset[Any], frozen: frozenset[Any]
) -> Layout:
    kind = kind if issubclass(kind, _Frozen) else _frozen_subclass(kind)
    key = (kind, tuple((name, _typed(value)) for name, value in template.items()), names, buffers, frozen)
    return _layouts.setdefault(key, Layout(kind, template, names, buffers, frozen))


def _typed(value: Any) -> Any:
    """A key that tells 1 from 1.0 and True, which are equal in Python but trace to different programs."""
    if isinstance(value, _Frozen):
        return value._layout
    return (type(value), tuple(map(_typed, value)) if isinstance(value, tuple) else value)


class _Frozen:
    """A node with a layout."""

    __slots__ = ()
    _layout: Layout
    _children: tuple[Any, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return _unflatten, (self._layout, self._children)


def _flatten(node: Any) -> tuple[tuple[Any, ...], Layout, tuple[Any, ...]]:
    layout = node._layout
    return node._children, layout, layout.names


def _unflatten(layout: Any, children: Iterable[Any]) -> Any:
    return layout.kind._assemble(layout, tuple(children))


class _Fields(_Frozen):
    """Holds a record's real `__dict__`, which the record hides behind a property."""

    __slots__ = ("__dict__", "__weakref__", "_children", "_flat", "_layout")


_get_fields, _set_fields = vars(_Fields)["__dict__"].__get__, vars(_Fields)["__dict__"].__set__
_set_layout, _set_children, _set_flat = (vars(_Fields)[slot].__set__ for slot in ("_layout", "_children", "_flat"))


class _RecordType(abc.ABCMeta):
    def __call__(cls: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            record = super().__call__(*args, **kwargs)
        except TypeError:
            explain_call(cls.__name__, cls.__init__, (None, *args), kwargs)
            raise
        _seal(record, (), ())
        return record


def _seal(record: "Record", buffers: Iterable[str], frozen: Iterable[str]) -> None:
    fields = vars(record)
    layout, children = _split(type(record), fields, {*buffers, *fields.pop(_PENDING_BUFFERS, ())}, frozen)
    _set_fields(record, layout.fill(children))
    _set_layout(record, layout)
    _set_children(record, children)
    record._validate()


@contextlib.contextmanager
def reopened(record: "Record") -> Iterator[None]:
    """Allow assignment to a record for the length of the block. Only for a copy that nobody else holds yet."""
    was = record._layout
    object.__delattr__(record, "_layout")
    try:
        yield
    finally:
        _seal(record, was.buffers, was.frozen)


class Record(_Fields, metaclass=_RecordType):
    """A tree node whose fields are set in `__init__` and never again. A subclass may be a dataclass.

    Fields that hold arrays, records or containers of them are children. All others are structure, and must be
    hashable. NumPy arrays are copied into `Array`s, NumPy scalars become Python's, and lists and dicts are frozen.
    """

    __slots__ = ()
    _flat: Any

    if not TYPE_CHECKING:  # or a type checker would accept any misspelt field

        def __getattr__(self, name):
            if name != "_flat":
                _unpack(self)
            return object.__getattribute__(self, name)

        @property
        def __dict__(self):
            _unpack(self)
            return _get_fields(self)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        _register(cls, optree.GetAttrEntry)

    def __setattr__(self, name: str, value: Any) -> None:
        self._require_open(name)
        if isinstance(value, Buffer):
            vars(self).setdefault(_PENDING_BUFFERS, set()).add(name)
            value = value.value
        object.__setattr__(self, name, value)

    def __delattr__(self, name: str) -> None:
        self._require_open(name)
        object.__delattr__(self, name)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in vars(self).items())})"

    def _require_open(self, name: str) -> None:
        if hasattr(self, "_layout"):
            raise StateError(
                f"Cannot change {type(self).__name__}.{name}: the object is frozen after __init__. Make a changed copy "
                "with its replace method or nn.replace; a layer changes a buffer with nn.update_buffer."
            )

    def _validate(self) -> None:
        """Raise if the finished record is not sound. It runs after `__init__` and `rebuild`, not on unflattening."""

    @classmethod
    def _assemble(cls, layout: Layout, children: tuple[Any, ...]) -> Any:
        record = object.__new__(cls)
        _set_fields(record, layout.fill(children))
        _set_layout(record, layout)
        _set_children(record, children)
        _set_flat(record, None)  # Each look at an empty slot would raise and catch an exception.
        return record


def _unpack(record: Record) -> None:
    try:
        flat = object.__getattribute__(record, "_flat")  # `getattr` would fail slowly, through each `__getattr__`
    except AttributeError:
        return
    if flat is not None:
        flat.unpack(record)


class _Container(_Frozen):
    """Reads and compares as the built-in container that it subclasses."""

    __slots__ = ()

    @classmethod
    def _assemble(cls: Any, layout: Layout, children: tuple[Any, ...]) -> Any:
        entries = layout.fill(children)
        items = entries if cls is FrozenDict else entries.values()
        node = tuple.__new__(cls, items) if issubclass(cls, tuple) else cls(items)
        node._layout, node._children = layout, children
        return node

    def __hash__(self) -> int:
        return hash((self._layout, self._children))

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        kind = "dict" if isinstance(self, dict) else "list"
        raise StateError(
            f"Cannot change this {kind}: it is part of a frozen object. "
            f"Change a copy, {kind}(...), and put that in with the object's replace method or nn.replace."
        )


class FrozenTuple(_Container, tuple[Any, ...]):
    """Stands in for a tuple only where that has both children and structure."""


class _FrozenNamedTuple(_Container):
    """The same for a named tuple, whose class is `_plain`."""

    __slots__ = ()
    _plain: Any


@functools.cache
def _frozen_subclass(plain: Any) -> type:
    kind = type(plain.__name__, (_FrozenNamedTuple, plain), {"_plain": plain, "_make": plain._make})
    with warnings.catch_warnings(action="ignore"):  # optree warns that it already has a rule for named tuples
        _register(kind, optree.GetAttrEntry)
    return kind


class FrozenList(_Container, list[Any]):  # type: ignore[misc]
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _Container._refuse
    append = clear = extend = insert = pop = remove = reverse = sort = _Container._refuse


class FrozenDict(_Container, dict[Any, Any]):  # type: ignore[misc]
    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _Container._refuse


def _register(kind: type, entry: type[optree.PyTreeEntry]) -> None:
    optree.register_pytree_node(kind, _flatten, _unflatten, path_entry_type=entry, namespace=NAMESPACE)


_register(FrozenTuple, optree.SequenceEntry)
_register(FrozenList, optree.SequenceEntry)
_register(FrozenDict, optree.MappingEntry)


def _holds_children(value: Any) -> bool:
    if type(value) in PLAIN_TYPES:
        return type(value) is Array
    leaves, _ = flatten(value, lambda x: isinstance(x, Record))
    return any(isinstance(leaf, Array | np.ndarray | Record | Buffer) for leaf in leaves)


@unobserved
def _split(
    kind: type, entries: Mapping[Any, Any], buffers: Iterable[Any], frozen: Iterable[Any], kept: Iterable[Any] = ()
) -> tuple[Layout, tuple[Any, ...]]:
    """Freeze the entries and sort them into structure and children. Those named in `kept` stay children as they are."""
    template, children, buffers, kept = dict.fromkeys(entries), {}, set(buffers), set(kept)
    for name, value in entries.items():
        if isinstance(value, Buffer):
            buffers.add(name)
            value = value.value
        if name not in kept:
            value = _freeze(value)
        # In a container None keeps its place as a child, so that a list of gradients matches its list of weights.
        if name in kept or _holds_children(value) or (value is None and not issubclass(kind, Record)):
            children[name] = value
        elif is_hashable(value):
            template[name] = value
        else:
            place = f"{kind.__name__}.{name}" if issubclass(kind, Record) else f"The entry {name!r}"
            raise DTypeError(
                f"{place} is a {type(value).__name__}, which holds no arrays and is not hashable. "
                "What is not an array is part of the structure: use a tuple, a dict or a frozen dataclass."
            )
    marks = (frozenset(children.keys() & names) for names in (buffers, frozen))
    return _layout_of(kind, template, tuple(children), *marks), tuple(children.values())


def _freeze(value: Any) -> Any:
    value = plain(value)  # a record may outlive the trace that makes it
    if isinstance(value, Array | _Frozen):
        return value
    if isinstance(value, np.ndarray):
        return as_array(value)
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, Size):
        return int(value)
    if isinstance(value, set):
        return frozenset(value)
    return rebuild(value, {}) if isinstance(value, list | tuple | dict) else value


def entries(node: Any) -> dict[Any, Any]:
    """The fields of a record, or the items of a list, tuple or dict: children and structure alike."""
    if isinstance(node, _Frozen):
        return node._layout.fill(node._children)
    if optree.is_namedtuple_instance(node):
        return dict(node._asdict())
    return dict(node) if isinstance(node, dict) else dict(enumerate(node))


def layout(node: Any) -> Layout | None:
    """The layout of a record or a frozen container. None for anything else, or a record still in its `__init__`."""
    return getattr(node, "_layout", None) if isinstance(node, _Frozen) else None


def rebuild(node: _Node, changes: Mapping[Any, Any], *, frozen: Iterable[Any] | None = None) -> _Node:
    """A frozen copy of a record, list, tuple or dict with some entries changed. No `__init__` runs.

    `frozen` names the children that are not to be trained; by default they stay the same.
    """
    old = entries(node)
    if unknown := [name for name in changes if name not in old]:
        raise ArgumentError(f"{type(node).__name__} has no field {unknown[0]!r}. It has {', '.join(map(str, old))}.")
    if isinstance(node, _Frozen):
        was = node._layout
        kept = (name for name in was.names if name not in changes)
        parts = _split(was.kind, {**old, **changes}, was.buffers, was.frozen if frozen is None else frozen, kept)
    else:
        kind: type = FrozenDict if isinstance(node, dict) else FrozenList if isinstance(node, list) else FrozenTuple
        kind = type(node) if optree.is_namedtuple_instance(node) else kind
        parts = _split(kind, {**old, **changes}, (), frozen or ())
    new, made = parts[0], _unflatten(*parts)
    if isinstance(made, Record):
        made._validate()
    elif isinstance(made, tuple) and not (new.buffers or new.frozen):
        mixed = len(new.names) < len(made) and _holds_children(made)
        made = made if mixed else getattr(made, "_make", tuple)(made)
    return made  # type: ignore[no-any-return]


def replace(record: _Node, /, **changes: Any) -> _Node:
    """A copy of a record with some fields changed. Raises `ArgumentError` for a field that it does not have."""
    return rebuild(record, changes)


def trainable(tree: Any) -> list[bool]:
    """For each leaf in the order of flattening, False if it is a buffer or frozen. Its dtype plays no part."""
    return [role == "parameter" for role in roles(tree)]


@unobserved
def roles(tree: Any) -> list[str]:
    """For each leaf in the order of flattening, "parameter", "buffer" or "frozen"."""
    found: list[str] = []

    def visit(subtree: Any, role: str) -> None:
        is_node = isinstance(subtree, (Array, _Frozen))
        for node in [subtree] if is_node else flatten(subtree, lambda x: isinstance(x, _Frozen))[0]:
            if not isinstance(node, _Frozen):
                found.append(role)
                continue
            marks = node._layout
            for name, child in zip(marks.names, node._children, strict=True):
                is_buffer = role == "buffer" or name in marks.buffers
                visit(child, "buffer" if is_buffer else "frozen" if name in marks.frozen else role)

    visit(tree, "parameter")
    return found
