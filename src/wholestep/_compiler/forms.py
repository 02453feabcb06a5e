"""Doing each piece of planning once, however many layers or programs need it.

Kernels that differ only in their buffers and axes have the same *form*, as those of two equal layers do. What a pass
makes of some kernels depends only on their forms, and on which of their buffers are the same. So the first result is
kept as a *recipe*, which gives each later result by putting in other buffers.

A kernel from a recipe is *deferred*: it knows its form and its buffers, and builds its expressions only if some code
asks for them. That is never wrong, only slow. Its axes are those of its form, so two kernels may have axes in common.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, ParamSpec, TypeVar

from wholestep._compiler.expr import Buffer, Const, Expr, Op
from wholestep._compiler.index import Affine, Axis, Clamp, Load, Parameter, Position, Quotient, Reduction
from wholestep._compiler.plan import Kernel, Store

P = ParamSpec("P")
R = TypeVar("R")
_Kernel = TypeVar("_Kernel", bound=Kernel)
_Builder = Callable[[Sequence[Any]], Any]

# All is forgotten before a compile if there are more forms than this. Each takes about ten kilobytes.
_MAX_FORMS = 4096
# These are the fields of a kernel that say where it came from, and not what it computes.
_LABELS = ("origins", "barriers")
_PLAIN = frozenset([bool, int, float, str, type(None)])


class _Recipe(NamedTuple):
    """`build` takes the names that the work was given, followed by a new buffer like each of `new`."""

    build: _Builder
    new: Sequence[Buffer]


_forms: dict[Hashable, Kernel] = {}
_recipes: dict[Hashable, _Recipe] = {}


def form_of(kernel: _Kernel) -> _Kernel:
    """The one kernel that stands for all of this form. Its `buffers` correspond to theirs in order.

    Ask it, and not the kernel itself, whatever does not depend on the buffers.
    """
    state = vars(kernel)
    if "form" not in state:
        key = _structure(kernel)
        if key not in _forms:
            # An origin may hold a graph, and with it the user's arrays, which a form must not keep alive.
            _forms[key] = form = object.__new__(type(kernel))
            vars(form).update(state, origins=(), barriers=frozenset(), form=form)
        state["form"] = _forms[key]
    return state["form"]  # type: ignore[no-any-return]


def once_per_form(function: Callable[P, R]) -> Callable[P, R]:
    """Mark a function of kernels, buffers and hashable settings, all positional. `reusing` says what it may return."""

    @functools.wraps(function)
    def reusing_function(*arguments: P.args, **keywords: P.kwargs) -> R:
        key: list[Any] = [function]
        names: list[Any] = []
        for argument in arguments:
            if isinstance(argument, Kernel):
                key += form_of(argument), len(argument.origins), len(argument.barriers)
                names += *argument.buffers, *argument.origins, *argument.barriers
            elif isinstance(argument, Buffer):
                key += _kind(argument)
                names.append(argument)
            else:
                key.append(argument)
        assert not keywords, "the key has only the positional arguments"
        return reusing(tuple(key), names, lambda: function(*arguments, **keywords))

    return reusing_function


def reusing(key: Hashable, names: Iterable[Hashable], work: Callable[[], R]) -> R:
    """The result of `work`, which runs only the first time for one `key` and one pattern of repeats among `names`.

    `names` are all the buffers, origins and barriers that the work is given. `key` must fix all else that it depends
    on. The result may hold kernels, buffers and plain values, in containers and dataclasses. A buffer there that is not
    among the names is made afresh each time.
    """
    numbers: dict[Any, int] = {}
    key = key, tuple([numbers.setdefault(name, len(numbers)) for name in names])
    if recipe := _recipes.get(key):
        new = [type(buffer)(buffer.dtype, buffer.size) for buffer in recipe.new]
        return recipe.build([*numbers, *new])  # type: ignore[no-any-return]
    result, given = work(), len(numbers)
    build = _builder(result, numbers)
    _recipes[key] = _Recipe(build, tuple(numbers)[given:])
    return result


def forget_if_many() -> None:
    """Bound the memory that forms and recipes take. Call it between compiles."""
    if len(_forms) > _MAX_FORMS:
        _forms.clear()
        _recipes.clear()


def _builder(thing: Any, numbers: dict[Any, int]) -> _Builder:
    """A function that makes the like of `thing` from other names. New buffers are added to `numbers`.

    A deep model leaves thousands of these for the cycle collector to search, and closures would triple its work.
    """
    if isinstance(thing, Buffer):
        return operator.itemgetter(numbers.setdefault(thing, len(numbers)))
    if isinstance(thing, Kernel):
        buffers = tuple([numbers.setdefault(buffer, len(numbers)) for buffer in thing.buffers])
        others = thing.reads, thing.writes, thing.origins, thing.barriers
        positions = [tuple(map(numbers.__getitem__, part)) for part in others]
        return functools.partial(_deferred, form_of(thing), buffers, *positions)
    kind: Any = type(thing)
    is_plain = kind in _PLAIN or (kind is tuple and _PLAIN.issuperset(map(type, thing)))
    if isinstance(thing, (tuple, list, frozenset, dict)) and not is_plain:
        items = tuple([_builder(item, numbers) for item in (thing.items() if isinstance(thing, dict) else thing)])
        return functools.partial(_container, getattr(kind, "_make", kind), items)
    if not is_plain and dataclasses.is_dataclass(thing):
        fields = {field.name: _builder(getattr(thing, field.name), numbers) for field in dataclasses.fields(thing)}
        return functools.partial(_record, kind, fields)
    assert not isinstance(thing, Expr) or not (thing.args or thing.axes), "an expression outside a kernel"
    return functools.partial(_same, thing)


def _container(make: Callable[[list[Any]], Any], items: Sequence[_Builder], names: Sequence[Any]) -> Any:
    return make([item(names) for item in items])


def _record(kind: type, fields: dict[str, _Builder], names: Sequence[Any]) -> Any:
    return kind(**{name: field(names) for name, field in fields.items()})


def _same(thing: Any, _names: Sequence[Any]) -> Any:
    return thing


def _deferred(
    form: Kernel,
    buffers: Sequence[int],
    reads: Sequence[int],
    writes: Sequence[int],
    origins: Sequence[int],
    barriers: Sequence[int],
    names: Sequence[Any],
) -> Kernel:
    """`Kernel.__getattr__` supplies the other fields."""
    kernel, name = object.__new__(type(form)), names.__getitem__
    vars(kernel).update(
        form=form,
        axes=form.axes,
        buffers=tuple(map(name, buffers)),
        reads=tuple(map(name, reads)),
        writes=tuple(map(name, writes)),
        origins=tuple(map(name, origins)),
        barriers=frozenset(map(name, barriers)),
    )
    return kernel


def _kind(buffer: Buffer) -> tuple[object, ...]:
    return type(buffer), buffer.dtype, buffer.size


def _structure(kernel: Kernel) -> Hashable:
    """A key that is equal for kernels of one form."""
    inner = (axis for store in kernel.stores for axis in store.inner)
    exprs = dict.fromkeys([*kernel.axes, *inner, *kernel.expressions])
    numbers: dict[object, int] = {name: n for n, name in enumerate([*kernel.buffers, *exprs])}
    number = numbers.__getitem__
    fields = [getattr(kernel, field.name) for field in dataclasses.fields(kernel) if field.name not in _LABELS]
    key: list[Any] = [type(kernel), _spelt(tuple(fields), numbers)]
    for buffer in kernel.buffers:
        key += _kind(buffer)
    for expr in exprs:
        detail = numbers[expr.buffer] if isinstance(expr, Load) else _DETAILS[type(expr)](expr)
        key += type(expr), expr.dtype, detail, *map(number, expr.args)
    return tuple(key)


def _spelt(field: Any, numbers: dict[object, int]) -> Hashable:
    """A field of a kernel, with numbers in the place of its buffers and expressions."""
    if isinstance(field, (Expr, Buffer)):
        return numbers.get(field, field)
    if isinstance(field, Store):
        return tuple(map(numbers.__getitem__, (field.buffer, field.index, field.value, *field.inner)))
    return tuple([_spelt(part, numbers) for part in field]) if isinstance(field, tuple) else field


# What tells an expression from others of its type with the same dtype and subexpressions.
_DETAILS: dict[type[Expr], Callable[[Any], Hashable]] = {
    Const: operator.attrgetter("literal"),
    Op: operator.attrgetter("name"),
    Reduction: operator.attrgetter("op"),
    Axis: operator.attrgetter("size"),
    Parameter: lambda parameter: parameter,  # It belongs to a loop round the kernel, so no other can replace it.
    Affine: lambda index: (index.offset, *[coefficient for _, coefficient in index.terms]),
    Quotient: operator.attrgetter("divisor"),
    Clamp: operator.attrgetter("size"),
    Position: lambda _: None,
}
