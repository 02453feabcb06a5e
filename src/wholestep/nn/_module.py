"""The base class of layers and models."""

import contextlib
import functools
import textwrap
import types
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias

import wholestep as ws
from wholestep._array import record
from wholestep._array.record import Buffer, Record
from wholestep._base.errors import ArgumentError
from wholestep._base.observing import unobserved
from wholestep._base.spelling import missing

__all__ = ["Buffer", "Module", "Shapes", "walk"]

Shapes: TypeAlias = dict[str, tuple[Any, ...]]  # by the name of a field


class Module(Record):
    """A layer or a model. Set its fields in `__init__`, and compute in `__call__` or `forward`.

    A module is a tree, and is frozen once `__init__` returns. Arrays, modules and containers of them are its children.
    Every other field is structure, and must be hashable.

    Raises:
        ArgumentError: One array is stored at two paths, or a function in a field holds on to the model's arrays.

    Example:
        >>> class MLP(nn.Module):
        ...     def __init__(self, width):
        ...         self.hidden, self.output = nn.Linear(4, width), nn.Linear(width, 2)
        ...
        ...     def __call__(self, x):
        ...         return self.output(nn.relu(self.hidden(x)))
        >>> MLP(16)(ws.ones((5, 4))).shape
        (5, 2)
    """

    # The fields of a built-in layer that hold a number from 0 to 1, and are buffers if that number is traced.
    _fractions: ClassVar[tuple[str, ...]] = ()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Subclasses define this, or `forward` as in PyTorch."""
        if (forward := getattr(self, "forward", None)) is None:
            raise ArgumentError(f"{type(self).__name__} cannot be called: give it a __call__ method.")
        return forward(*args, **kwargs)

    if not TYPE_CHECKING:  # or a type checker would accept any misspelt field

        def __getattr__(self, name):
            try:
                return Record.__getattr__(self, name)
            except AttributeError:
                error = missing("Module", name, type(self).__name__)
                if error is None or hasattr(type(self), name):  # or it came from inside a property
                    raise
            raise error

    def __repr__(self) -> str:
        return _shown(self)

    def _shapes(self) -> Shapes:
        """The shape that a built-in layer's sizes give each of its arrays. `nn.replace` holds the arrays to them."""
        return {}

    @unobserved
    def _validate(self) -> None:
        first_path: dict[int, str] = {}
        for path, leaf in ws.tree.flatten_with_path(self)[0]:
            if isinstance(leaf, ws.Array) and first_path.setdefault(id(leaf), path) != path:
                raise ArgumentError(
                    f"{type(self).__name__} holds one array at both {first_path[id(leaf)]!r} and {path!r}, where the "
                    "two would be trained apart. Store a tied weight once and pass it to its second use, as in "
                    "nn.linear(x, self.embed.weight). For two arrays, make two."
                )
        functions = list(_functions(self))
        members = {id(layer): path for path, layer in walk(self)} | first_path if functions else {}
        for path, function in functions:
            for held in _held_by(function):
                if id(held) in members and ws.tree.leaves(held):
                    raise ArgumentError(
                        f"{type(self).__name__}.{path} is a function that holds on to the first value of "
                        f"{members[id(held)] or 'the model'!r}, so it would miss all training and give no gradient. "
                        "Make it a method, or a layer that has those weights as its own."
                    )


def _functions(node: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Every function in the structure of a node, with its path."""
    for name, value in record.entries(node).items():
        if isinstance(value, Record | list | tuple | dict):
            yield from _functions(value, f"{prefix}{name}.")
        elif callable(value):
            yield f"{prefix}{name}", value


def _held_by(function: Any) -> Iterator[Any]:
    """What a function computes with, as far as its own code shows. Of a record, that is the fields that it names."""
    if isinstance(function, functools.partial):
        yield from (function.func, *function.args, *function.keywords.values(), *_held_by(function.func))
    elif isinstance(function, types.FunctionType | types.MethodType):
        captured = [function.__self__] if isinstance(function, types.MethodType) else []
        for cell in getattr(function, "__closure__", None) or ():
            with contextlib.suppress(ValueError):  # a variable that has no value yet
                captured.append(cell.cell_contents)
        names = getattr(getattr(function, "__code__", None), "co_names", ())
        for value in captured:
            named = [name for name in names if hasattr(value, name)] if isinstance(value, Record) else []
            if named or isinstance(function, types.MethodType):
                yield from ws.tree.leaves([vars(value).get(name) for name in named], is_leaf=_is_record)
            else:
                yield value


def _is_record(node: Any) -> bool:
    return isinstance(node, Record)


@unobserved
def walk(tree: Any, prefix: str = "") -> list[tuple[str, Record]]:
    """Every record in a tree with its dotted path, each before those inside it."""
    found = []
    if isinstance(tree, Record):
        found.append((prefix, tree))
        children = zip(tree._layout.names, tree._children, strict=True)
        parts = [(str(name), child) for name, child in children if type(child) is not ws.Array]
    else:
        nodes = ws.tree.flatten_with_path(tree, is_leaf=_is_record)[0]
        parts = [(path, node) for path, node in nodes if isinstance(node, Record)]
    for name, part in parts:
        found += walk(part, f"{prefix}.{name}" if prefix else name)
    return found


def _shown(value: Any) -> str:
    """Like `repr`, with an array's type in the place of its contents and a line for each layer."""
    if isinstance(value, ws.Array):
        return f"{value.dtype.name}[{','.join(map(str, value.shape))}]"
    if record.layout(value) is None:
        return getattr(value, "__name__", None) or repr(value)
    entries = record.entries(value)
    if isinstance(value, Record):
        parts = [f"{name}={_shown(x)}" for name, x in entries.items() if not name.startswith("_")]
        opening, closing = f"{type(value).__name__}(", ")"
    elif isinstance(value, dict):
        parts, opening, closing = [f"{name!r}: {_shown(x)}" for name, x in entries.items()], "{", "}"
    else:
        parts, opening, closing = list(map(_shown, value)), "[", "]"
    if not any(map(walk, entries.values())):
        return opening + ", ".join(parts) + closing
    return opening + "\n" + textwrap.indent("".join(f"{part},\n" for part in parts), "  ") + closing
