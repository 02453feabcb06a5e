"""Stand-ins for the Python numbers and NumPy arrays that may differ at each call of a compiled function.

A stand-in wraps the value that a variable has during a trace, and behaves like that value. Arithmetic on it is done by
Python, and is also appended to a *prologue*, which `jit` runs again before each call. So `10**-n` means what it means
in Python, and a result that meets an array becomes an input of the graph.

Any other use, such as `float(x)` or `if x > 0`, lets the value leak into the trace. That *pins* the stand-in: the
trace then holds only for calls in which it has the same value. In `if x > 0` it is the comparison that is pinned.
"""

import collections
import contextlib
import dataclasses
import math
import operator
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from wholestep._graph.core import Host, Value

SCALARS = (int, float, np.number, np.bool_)


class Step(NamedTuple):
    """`function`, applied to the results of earlier steps."""

    function: Callable[..., Any]
    operands: tuple[int, ...]


@dataclasses.dataclass
class Recorder:
    """The prologue of the trace that is under way. A result is known by the position of its step."""

    steps: list[Step] = dataclasses.field(default_factory=list)
    results: list[Any] = dataclasses.field(default_factory=list)
    pinned: dict[int, Any] = dataclasses.field(default_factory=dict)  # each with a copy of its result
    inputs: dict[Value, int] = dataclasses.field(default_factory=dict)  # the step that gives each its contents
    # The Python numbers that met an array, in order, in this trace and in the one before. A number that differs
    # between the two becomes an input and not a literal, so that later traces give the same graph.
    numbers: list[Any] = dataclasses.field(default_factory=list)
    earlier_numbers: list[Any] = dataclasses.field(default_factory=list)

    constants: set[int] = dataclasses.field(default_factory=set)
    _made: dict[Any, "StandIn"] = dataclasses.field(default_factory=dict)  # so that equal steps run once
    _issued: list[weakref.ref["StandIn"]] = dataclasses.field(default_factory=list)
    # Whether a frame is building a message to print or log. Text that is made for that pins nothing.
    is_reporting: Callable[[types.FrameType], bool] = lambda frame: False

    def add(self, function: Callable[..., Any], operands: tuple[int, ...], result: Any) -> "StandIn":
        self.steps.append(Step(function, operands))
        self.results.append(result)
        stand_in = StandIn(self, len(self.steps) - 1, result)
        self._issued.append(weakref.ref(stand_in))
        return stand_in

    def survivors(self) -> list["StandIn"]:
        """The stand-ins that something else still holds, once the trace has ended."""
        self._made.clear()
        return [stand_in for reference in self._issued if (stand_in := reference()) is not None]

    def apply(self, function: Callable[..., Any], *operands: Any) -> "StandIn":
        result = function(*map(peek, operands))
        step = Step(function, tuple((x if is_stand_in(x) else self._constant(peek(x)))._step for x in operands))
        if step not in self._made or not isinstance(result, SCALARS):
            self._made[step] = self.add(*step, result)
        return self._made[step]

    def derived(self, function: Callable[[Any], Any], step: int) -> int:
        """Add a step that applies a function to the result of another."""
        self.add(function, (step,), function(self.results[step]))
        return len(self.steps) - 1

    def _constant(self, value: Any) -> "StandIn":
        if (key := (type(value), repr(value))) not in self._made:
            self.constants.add(len(self.steps))
            self._made[key] = self.add(lambda: value, (), value)
        return self._made[key]

    def pin(self, step: int) -> None:
        if step not in self.pinned:
            result = self.results[step]
            self.pinned[step] = result.copy() if isinstance(result, np.ndarray) else result

    def is_used(self, step: int) -> bool:
        """Whether a result, or one that follows from it, is pinned or has met an array."""
        following = {step}
        for position, (_, operands) in enumerate(self.steps):
            following.update([] if following.isdisjoint(operands) else [position])
        return not following.isdisjoint([*self.pinned, *self.inputs.values()])

    def varies(self, number: Any) -> bool:
        """Note the next number that meets an array, and say whether it has differed between traces."""
        position, earlier = len(self.numbers), self.earlier_numbers
        differs = position < len(earlier) and earlier[position] != number
        self.numbers.append(None if differs else number)
        return differs


class _Current(threading.local):
    recorder: Recorder | None = None


current = _Current()


@contextlib.contextmanager
def recording(recorder: Recorder) -> Iterator[None]:
    outer, current.recorder = current.recorder, recorder
    try:
        yield
    finally:
        current.recorder = outer


class StandIn:
    """Outside its own trace, as in another thread, it passes everything on to its value and records nothing."""

    __slots__ = ("__weakref__", "_recorder", "_result", "_step")
    __array_priority__ = 50  # above NumPy's arrays, and below ours

    def __init__(self, recorder: Recorder, step: int, result: Any) -> None:
        for name, value in (("_recorder", recorder), ("_step", step), ("_result", result)):
            object.__setattr__(self, name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._result)  # so that isinstance accepts it

    def __getattr__(self, name: str) -> Any:
        if name in ("shape", "dtype", "ndim", "size"):  # every call checks these
            return getattr(self._result, name)
        if name.startswith("_") and not hasattr(self._result, name):
            raise AttributeError(name)
        if name == "T" and not is_pinned(self):
            return derive(operator.attrgetter(name), self)
        if name in ("item", "reshape") and not is_pinned(self):
            return lambda *args, **options: derive(operator.methodcaller(name, *map(plain, args), **options), self)
        return getattr(plain(self), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(plain(self), name, value)

    def __len__(self) -> int:
        return len(self._result)

    def __getitem__(self, key: Any) -> Any:
        parts = key if type(key) is tuple else (key,)
        if (all(map(_is_fixed_index, parts)) or is_stand_in(key)) and not is_pinned(self):
            return derive(operator.getitem, self, key)
        return plain(self)[key]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Host:
        return np.array(plain(self), dtype, copy=copy)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if method == "__call__" and ufunc.nout == 1 and not options and _are_scalars(inputs):
            return derive(ufunc, *inputs)
        if "out" in options:
            options["out"] = tuple(map(plain, options["out"]))
        return getattr(ufunc, method)(*map(plain, inputs), **options)

    def __deepcopy__(self, memo: Any = None) -> Any:
        return self if _are_scalars((self,)) else plain(self).copy()

    __copy__ = __deepcopy__

    def __reduce_ex__(self, protocol: Any) -> Any:
        return operator.getitem, ([plain(self)], 0)


def is_stand_in(x: Any) -> bool:
    """Whether `x` is a stand-in of the trace that is under way on this thread."""
    return type(x) is StandIn and x._recorder is current.recorder


def is_pinned(x: StandIn) -> bool:
    return x._step in x._recorder.pinned


def peek(x: Any) -> Any:
    """What `x` stands for, without pinning it. The caller must not let that change the trace."""
    return x._result if type(x) is StandIn else x


def plain(x: Any) -> Any:
    """What `x` stands for, to use in any way."""
    if is_stand_in(x):
        x._recorder.pin(x._step)
    return peek(x)


def scrubbed(thing: Any, depth: int = 4) -> Any:
    """`thing` with values in the place of its stand-ins. Lists and dicts are changed in place."""
    if depth and type(thing) is tuple:
        items = tuple(scrubbed(item, depth - 1) for item in thing)
        return thing if all(map(operator.is_, items, thing)) else items
    if depth and isinstance(thing, list | dict | collections.deque):
        for key, item in list(thing.items() if isinstance(thing, dict) else enumerate(thing)):
            if (clean := scrubbed(item, depth - 1)) is not item:
                thing[key] = clean
    return peek(thing)


def derive(function: Callable[..., Any], *operands: Any) -> Any:
    """`function(*operands)`, which is a stand-in if an operand is. The function must have no side effects."""
    if not any(map(is_stand_in, operands)):
        return function(*map(peek, operands))
    assert current.recorder is not None
    try:
        return current.recorder.apply(function, *operands)
    except Exception:
        # The caller may catch this, and the trace then holds only as long as it is raised.
        plain(current.recorder.apply(lambda *values: _raises(function, values), *operands))
        raise


def as_input(contents: Any, data: Any = None) -> Value:
    """The graph value for a stand-in whose result is an array."""
    value = Value(contents._result.shape, contents._result.dtype, data)
    contents._recorder.inputs[value] = contents._step
    return value


@dataclasses.dataclass(frozen=True, slots=True)
class Readable:
    """The contents of an input that the traced function may read, as it may read any array from outside."""

    source: StandIn
    contents: Any

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Host:
        plain(self.source)
        return np.array(self.contents, dtype, copy=copy)


def kind_of(result: Any) -> Any:
    """What a step's result must have in common with the traced one."""
    if type(result) is tuple:
        return tuple, len(result)
    return (type(result), result.shape, result.dtype) if hasattr(result, "shape") else type(result)


def _are_scalars(operands: tuple[Any, ...]) -> bool:
    return all(isinstance(peek(x), SCALARS) for x in operands)


def _is_fixed_index(part: Any) -> bool:
    limits = (part.start, part.stop, part.step) if type(part) is slice else (part,)
    return all(x is None or x is Ellipsis or type(x) is int for x in limits)


def _raises(function: Callable[..., Any], operands: tuple[Any, ...]) -> type | None:
    try:
        function(*operands)
    except Exception as error:
        return type(error)
    return None


def _arithmetic(function: Callable[..., Any], *, reflected: bool = False) -> Callable[..., Any]:
    def method(self: StandIn, *others: Any) -> Any:
        operands = (*others, self) if reflected else (self, *others)
        if _are_scalars(operands):
            result = derive(function, *operands)
            return plain(result) if isinstance(result, bool) else result  # code may test a bool with `is`
        if any(getattr(other, "__array_priority__", 0) > StandIn.__array_priority__ for other in others):
            return NotImplemented
        return function(*map(plain, operands))

    return method


def _in_place(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, other: function(plain(self), other) if isinstance(self, np.ndarray) else NotImplemented


def _pinning(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *args: function(plain(self), *args)


def _formatting(function: Callable[..., str]) -> Callable[..., str]:
    def method(self: StandIn, *args: Any) -> str:
        return function(peek(self) if self._recorder.is_reporting(sys._getframe(1)) else plain(self), *args)

    return method


class _IfSupported:
    """A method that `hasattr` finds on a stand-in only if its value has it. Code tells numbers from lists that way."""

    def __init__(self, name: str, method: Callable[..., Any]) -> None:
        self._name, self._method = name, method

    def __get__(self, instance: StandIn | None, owner: type | None = None) -> Any:
        if instance is None:
            return self._method
        getattr(instance._result, self._name)
        return types.MethodType(self._method, instance)


def _define_operators() -> None:
    methods: dict[str, Callable[..., Any]] = {}
    for name in "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift".split():  # noqa: SIM905
        function = getattr(operator, f"__{name}__")
        methods[name], methods[f"r{name}"] = _arithmetic(function), _arithmetic(function, reflected=True)
        methods[f"i{name}"] = _in_place(getattr(operator, f"__i{name}__"))
    for name in ("lt", "le", "gt", "ge", "eq", "ne", "neg", "pos", "abs", "invert"):
        methods[name] = _arithmetic(getattr(operator, name))
    for function in (round, math.floor, math.ceil, math.trunc):
        methods[function.__name__] = _arithmetic(function)
    for function in (bool, int, float, complex, hash, iter, divmod):
        methods[function.__name__] = _pinning(function)
    for function in (str, repr, format):
        methods[function.__name__] = _formatting(function)
    for function in (operator.index, operator.contains, operator.setitem):
        methods[function.__name__] = _pinning(function)
    methods["rdivmod"] = _pinning(lambda self, other: divmod(other, self))
    for name, method in methods.items():
        setattr(StandIn, f"__{name}__", method)
    for name in ("__len__", "__iter__", "__getitem__", "__contains__"):
        setattr(StandIn, name, _IfSupported(name, vars(StandIn)[name]))


_define_operators()
