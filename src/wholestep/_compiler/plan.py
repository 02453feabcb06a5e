"""The second level: kernels in order, over flat buffers.

A value of the graph is *inlined* (a subexpression, with no storage), *scratch* (in a buffer that only the plan sees)
or an *output*. Every load and store is in bounds by construction, so kernels have no masks.
"""

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from wholestep._compiler.expr import Buffer, Expr, Op, const, substitute, walk
from wholestep._compiler.index import Axis, Index, Load, Parameter, Reduction, loop_axes, volume
from wholestep._graph.core import Origin, Type
from wholestep._graph.host import HostCall
from wholestep._graph.indexing import Check
from wholestep._graph.text import primitive_text


@dataclasses.dataclass(frozen=True)
class Store:
    """`buffer[index] = value`, at each point of the kernel's axes and of the store's own `inner` ones."""

    buffer: Buffer
    index: Index
    value: Expr
    inner: tuple[Axis, ...] = ()


@dataclasses.dataclass(frozen=True, eq=False)
class Step:
    """Something that a plan runs. Steps may be reordered as far as the buffers that they touch allow."""

    @property
    def reads(self) -> tuple[Buffer, ...]:
        raise NotImplementedError

    @property
    def writes(self) -> tuple[Buffer, ...]:
        raise NotImplementedError

    @property
    def bodies(self) -> tuple[tuple["Step", ...], ...]:
        """The lists of steps nested in this one."""
        return ()

    def with_bodies(self, bodies: Sequence[Sequence["Step"]]) -> Self:
        return self


@dataclasses.dataclass(frozen=True, eq=False)
class Kernel(Step):
    """Stores made at every point of `axes` (outermost first), in any order or in parallel.

    Loads see memory as it was before the kernel. A kernel that updates a buffer in place loads it only at the index
    that it stores to, outside any reduction. So it is enough to run the inner loops before the stores that have none,
    and to compute all the values at a point before storing any of them.
    """

    axes: tuple[Axis, ...]
    stores: tuple[Store, ...]
    origins: tuple[Origin, ...]
    # The calls with a barrier whose inputs it reads. No merge moves it ahead of the steps before one of those calls.
    barriers: frozenset[object] = dataclasses.field(default=frozenset(), kw_only=True)

    if not TYPE_CHECKING:  # A type checker would take this to allow every attribute.

        def __getattr__(self, name):
            """A deferred kernel builds its expressions from those of its form on first use. See `forms`."""
            state = vars(self)
            if name not in self.__dataclass_fields__ or "form" not in state:
                raise AttributeError(name)
            whole = self.form.substitute({}, dict(zip(self.form.buffers, self.buffers, strict=True)))
            state.update({field: getattr(whole, field) for field in self.__dataclass_fields__ if field not in state})
            return state[name]

    @functools.cached_property
    def expressions(self) -> list[Expr]:
        return walk(expr for store in self.stores for expr in (store.index, store.value))

    @functools.cached_property
    def loads(self) -> list[Load]:
        return [expr for expr in self.expressions if isinstance(expr, Load)]

    @property
    def accesses(self) -> list[Load | Store]:
        return [*self.loads, *self.stores]

    @functools.cached_property
    def reads(self) -> tuple[Buffer, ...]:
        return unique([load.buffer for load in self.loads])

    @functools.cached_property
    def writes(self) -> tuple[Buffer, ...]:
        return unique([store.buffer for store in self.stores])

    @functools.cached_property
    def buffers(self) -> tuple[Buffer, ...]:
        return unique([*self.reads, *self.writes])

    @functools.cached_property
    def flops(self) -> int:
        """The scalar operations, each counted once for every point of the axes that it depends on."""
        return sum(
            _points(expr) * (expr.count if isinstance(expr, Reduction) else 1)
            for expr in self.expressions
            if isinstance(expr, Op | Reduction)
        )

    @functools.cached_property
    def bytes(self) -> int:
        """The memory that it touches, counting each element once."""
        touched: dict[tuple[Buffer, bool], int] = {}
        for access in self.accesses:
            key = access.buffer, isinstance(access, Store)
            touched[key] = min(access.buffer.size, touched.get(key, 0) + _points(access.index))
        return sum(count * buffer.dtype.itemsize for (buffer, _), count in touched.items())

    def substitute(self, replacements: Mapping[Any, Expr], buffers: Mapping[Buffer, Buffer] | None = None) -> Self:
        """Replace expressions or buffers throughout. The loops over a replaced axis follow, as in `loop_axes`."""
        if not (replacements or buffers):
            return self
        renamed = buffers or {}

        def rename(expr: Expr) -> Expr:
            return Load(renamed[expr.buffer], expr.index) if isinstance(expr, Load) and expr.buffer in renamed else expr

        roots = [*self._roots(), *(x for store in self.stores for x in (store.index, store.value, *store.inner))]
        new = dict(zip(roots, substitute(roots, replacements, rename if renamed else None), strict=True))
        stores = tuple(
            Store(renamed.get(s.buffer, s.buffer), new[s.index], new[s.value], loop_axes(new[x] for x in s.inner))
            for s in self.stores
        )
        return dataclasses.replace(self, stores=stores, **self._fields(new))

    def _roots(self) -> Sequence[Expr]:
        return self.axes

    def _fields(self, new: Mapping[Expr, Any]) -> dict[str, Any]:
        return {"axes": loop_axes(new[axis] for axis in self.axes)}


@dataclasses.dataclass(frozen=True, eq=False)
class MapReduce(Kernel):
    """Maps, gathers and reductions. With inner axes, it is a row kernel such as a softmax."""


@dataclasses.dataclass(frozen=True, eq=False)
class Contraction(Kernel):
    """A matrix product or a convolution in any role, with an elementwise epilogue.

    `total` sums the product of two float loads, each with a constant stride along every axis. The stores use it, and
    have no inner axes and no other reduction. The last of `axes` is the one to run vectors along. Treating it as
    plain `MapReduce` gives the same result, slowly.

    On a target that uses `Border`, a factor may be zero outside an array, and its load then has clamped indices.
    So has the load of a `Lookup`.
    """

    total: Reduction

    @property
    def operands(self) -> tuple[Load, Load]:
        a, b = map(bordered_load, self.total.body.args)
        assert isinstance(a, Load) and isinstance(b, Load)
        return a, b

    @property
    def looks_up(self) -> bool:
        """Whether an operand has no constant stride along the sum."""
        return any(x.index.stride(axis) is None for x in self.operands for axis in self.total.over)

    def _roots(self) -> Sequence[Expr]:
        return (*self.axes, self.total)

    def _fields(self, new: Mapping[Expr, Any]) -> dict[str, Any]:
        return {**super()._fields(new), "total": new[self.total]}


def bordered_load(factor: Expr) -> Load | None:
    """The load of a factor that is a load, or that is `select(inside, load, 0)`."""
    if isinstance(factor, Op) and factor.name == "select" and factor.args[2] is const(0, factor.dtype):
        factor = factor.args[1]
    return factor if isinstance(factor, Load) else None


@dataclasses.dataclass(frozen=True, eq=False)
class Scatter(Kernel):
    """One store that updates its buffer in order: `buffer[index] = op(buffer[index], value)`, or a set if op is None.

    Different points of `axes` never touch the same element. Points of the store's inner axes may, so they run in
    order. For a running total the value loads the buffer itself, and sees what earlier inner points stored.

    It is the kernel for the graph's `indexing.Scatter` and `Cumulate` primitives, and for `Tally`, which alone has two
    stores.
    """

    op: str | None

    @functools.cached_property
    def reads(self) -> tuple[Buffer, ...]:
        return unique([*(load.buffer for load in self.loads), *self.writes])


class HostArray(NamedTuple):
    """A whole buffer, seen as a row-major array."""

    buffer: Buffer
    type: Type


@dataclasses.dataclass(frozen=True, eq=False)
class CallHost(Step):
    """Fill `outputs` with the results of a host call on `inputs`. An empty array's buffer is not touched.

    It may raise, so donated inputs wait for it as they do for a guard. It keeps its order with the other host calls and
    with the guards.
    """

    call: HostCall
    inputs: tuple[HostArray, ...]
    outputs: tuple[HostArray, ...]

    @property
    def reads(self) -> tuple[Buffer, ...]:
        return unique(array.buffer for array in self.inputs if array.buffer.size)

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return unique(array.buffer for array in self.outputs if array.buffer.size)

    def renamed(self, names: Mapping[Buffer, Buffer]) -> "CallHost":
        inputs, outputs = (
            tuple(HostArray(names.get(buffer, buffer), type_) for buffer, type_ in arrays)
            for arrays in (self.inputs, self.outputs)
        )
        return CallHost(self.call, inputs, outputs)

    def __str__(self) -> str:
        return f"call {primitive_text(self.call)} on the host"


@dataclasses.dataclass(frozen=True, eq=False)
class Guard(Step):
    """Fail with `check.error(least, greatest)` unless both are in its range. Each buffer holds one integer.

    Every top-level step that writes a donated input comes after every step that is or holds a guard.
    """

    check: Check
    least: Buffer
    greatest: Buffer

    @property
    def reads(self) -> tuple[Buffer, ...]:
        return self.least, self.greatest

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return ()


class Compound(Step):
    """A step that holds one list of others."""

    body: tuple[Step, ...]

    @functools.cached_property
    def reads(self) -> tuple[Buffer, ...]:
        return unique(buffer for step in self.body for buffer in step.reads)

    @functools.cached_property
    def writes(self) -> tuple[Buffer, ...]:
        return unique(buffer for step in self.body for buffer in step.writes)

    @property
    def bodies(self) -> tuple[tuple[Step, ...], ...]:
        return (self.body,)

    def with_bodies(self, bodies: Sequence[Sequence[Step]]) -> Self:
        changes: dict[str, Any] = {"body": tuple(bodies[0])}
        return dataclasses.replace(self, **changes)


class Repetition(Compound):
    """A loop. It runs `body` at least once, so a kernel may move from the body to the place before the loop."""

    @property
    def control(self) -> Buffer:
        """The one number that decides when the loop ends."""
        raise NotImplementedError

    @functools.cached_property
    def writes(self) -> tuple[Buffer, ...]:
        return unique([self.control, *(buffer for step in self.body for buffer in step.writes)])


@dataclasses.dataclass(frozen=True, eq=False)
class Repeat(Repetition):
    """Run `body` `count` times, with 0, 1, ... in the one int32 of `counter`."""

    count: int
    counter: Buffer
    body: tuple[Step, ...]

    @property
    def control(self) -> Buffer:
        return self.counter


@dataclasses.dataclass(frozen=True, eq=False)
class ParallelRepeat(Repeat):
    """Its iterations pass nothing on, and store to separate places of any buffer that outlives the loop."""


@dataclasses.dataclass(frozen=True, eq=False)
class RepeatWhile(Repetition):
    """Run `body` for as long as the one boolean in `flag` is true. It is true at first, and the body writes it.

    A loop that may not run at all lies inside a `Branch`.
    """

    flag: Buffer
    body: tuple[Step, ...]

    @property
    def control(self) -> Buffer:
        return self.flag

    @functools.cached_property
    def reads(self) -> tuple[Buffer, ...]:
        return unique([self.flag, *(buffer for step in self.body for buffer in step.reads)])


@dataclasses.dataclass(frozen=True, eq=False)
class Branch(Step):
    """Run one list of steps or the other, by the one boolean in `flag`, which neither list writes."""

    flag: Buffer
    if_true: tuple[Step, ...]
    if_false: tuple[Step, ...]

    @functools.cached_property
    def reads(self) -> tuple[Buffer, ...]:
        return unique([self.flag, *(buffer for step in (*self.if_true, *self.if_false) for buffer in step.reads)])

    @functools.cached_property
    def writes(self) -> tuple[Buffer, ...]:
        return unique(buffer for step in (*self.if_true, *self.if_false) for buffer in step.writes)

    @property
    def bodies(self) -> tuple[tuple[Step, ...], ...]:
        return self.if_true, self.if_false

    def with_bodies(self, bodies: Sequence[Sequence[Step]]) -> Self:
        return dataclasses.replace(self, if_true=tuple(bodies[0]), if_false=tuple(bodies[1]))


@dataclasses.dataclass(frozen=True, eq=False)
class Plan:
    """Inputs and outputs are row-major. An output's buffer is an input's exactly when it was donated.

    No buffer is float16 or bfloat16: those are held as their uint16 bits. A buffer may be empty, and is then unused.
    """

    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    steps: tuple[Step, ...]

    @property
    def kernels(self) -> list[Kernel]:
        return [step for step in all_steps(self.steps) if isinstance(step, Kernel)]


def _points(expr: Expr) -> int:
    """At how many points of one run of its kernel an expression is needed."""
    return volume(axis for axis in expr.axes if not isinstance(axis, Parameter))


def all_steps(steps: Iterable[Step]) -> Iterator[Step]:
    """Each step, followed by those nested in it."""
    for step in steps:
        yield step
        for body in step.bodies:
            yield from all_steps(body)


def holds(step: Step, kinds: type[Step] | tuple[type[Step], ...]) -> bool:
    """Whether the step, or one that is nested in it, is of one of these kinds."""
    return isinstance(step, kinds) or any(holds(inner, kinds) for body in step.bodies for inner in body)


def unique(items: Iterable[Any]) -> tuple[Any, ...]:
    return tuple(dict.fromkeys(items))
