"""Compiling a function, and calling what was compiled."""

import contextlib
import threading
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, ParamSpec, TypeAlias, TypeVar, overload

import numpy as np

from wholestep._array import dtypes
from wholestep._backends import devices
from wholestep._backends.interface import Backend, DeviceArray, Executable, Storage
from wholestep._base.errors import DeviceError, DTypeError, TraceError
from wholestep._base.forks import new_lock
from wholestep._base.settings import default_device
from wholestep._graph.contraction import rounding_products
from wholestep._graph.core import Donated, Graph, Host, tape, transform
from wholestep._transforms.auditing import with_lineages
from wholestep._transforms.flat import Flat, Signature, UnknownLeaf, flatten
from wholestep._transforms.interruption import run_concealed, settle
from wholestep._transforms.parameters import Parameters, Place, Selection, static_key
from wholestep._transforms.parts import Parts
from wholestep._transforms.precision import as_product_dtype
from wholestep._transforms.retracing import TRACES_BEFORE_WARNING, TRIALS_BEFORE_WARNING, Static, difference
from wholestep._transforms.shortcut import MISSED, Shortcut, make_shortcut
from wholestep._transforms.traced import CallToTrace, Traced, call_with
from wholestep._transforms.traces import Traces
from wholestep._transforms.wrapping import Wrapper

P = ParamSpec("P")
R = TypeVar("R")
Evaluator: TypeAlias = Callable[["Jitted[..., Any]", tuple[Any, ...], dict[str, Any]], list[Storage] | None]

_MAX_SHORTCUTS = 6
_HOST_ONLY = frozenset([np.ndarray])


class Lowered(NamedTuple):
    """What one call would compile and run."""

    backend: Backend
    graph: Graph
    donated: Mapping[int, int]
    inputs: tuple[Storage, ...]


class _Prepared(NamedTuple):
    traced: Traced
    backend: Backend
    flats: dict[Place, Flat]  # the arguments that are not static
    inputs: list[Any]  # the contents of their arrays
    further: list[Host]  # the prologue's results, which follow the arguments among the program's inputs


class _Override(threading.local):
    evaluator: Evaluator | None = None


_override = _Override()


@contextlib.contextmanager
def evaluating(evaluator: Evaluator) -> Iterator[None]:
    """Show each compiled call of this thread to `evaluator(jitted, args, kwargs)`. Outputs from it replace the run."""
    outer, _override.evaluator = _override.evaluator, evaluator
    try:
        yield
    finally:
        _override.evaluator = outer


class Jitted(Wrapper[P, R]):
    """A function that `jit` made."""

    def __init__(
        self, fn: Callable[P, R], device: str | None, donate: Selection, static: Selection, product_dtype: Any = None
    ) -> None:
        super().__init__(fn, "jit")
        self._device = None if device is None else devices.canonical_name(device)
        self._product_dtype = as_product_dtype("jit", product_dtype)
        self._parameters = Parameters(fn, static, donate)
        self._marker = Donated(self.__name__)
        self._traces = Traces()
        self._shortcuts: list[Shortcut] = []  # the latest first
        self._times_traced = self._trials = 0
        self._has_warned = False
        self._last_traced: dict[str, Signature | Static] = {}
        self._lock = new_lock()

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        if tape.nodes is not None:
            return self._inline(args, kwargs)
        if (evaluator := _override.evaluator) is not None:
            return self._run(args, kwargs, evaluator(self, args, kwargs))
        if not (kwargs or tape.transforms):
            for shortcut in self._shortcuts:
                if (result := shortcut(args)) is not MISSED:
                    return result  # type: ignore[no-any-return]
        return self._run(args, kwargs, None)

    def _options(self) -> tuple[Any, ...]:
        return self._device, self._parameters.donated, self._parameters.static, self._product_dtype

    def _lower(self, /, *args: Any, **kwargs: Any) -> Lowered:
        """Trace, but compile, run and donate nothing."""
        traced, backend, _, inputs, further = self._prepare(args, kwargs)
        return Lowered(backend, traced.graph, traced.donated, (*traced.constants_on(backend), *inputs, *further))

    def _precompile(self, /, *args: Any, **kwargs: Any) -> None:
        """Trace and compile, but run and donate nothing."""
        prepared = self._prepare(args, kwargs)
        self._compile(prepared.traced, prepared.backend)

    def _run(self, args: Sequence[Any], kwargs: dict[str, Any], outputs: list[Storage] | None) -> R:
        """Make a call without a shortcut. If `outputs` are given, they are used and the program does not run."""
        traced, backend, flats, inputs, further = self._prepare(args, kwargs)
        donated = [flats[donation.place] for donation in traced.donations]
        if outputs is not None:
            followed = traced.audit.before_call(_by_place(args, kwargs), flats)
            for flat in donated:
                flat.mark_donated(self._marker)
            return with_lineages(traced.build(outputs, backend), followed)  # type: ignore[no-any-return]

        executable = traced.executables.get(backend) or self._compile(traced, backend)
        if not (kwargs or tape.transforms or _override.evaluator):
            self._add_shortcut(args, traced, backend, inputs)
        followed = traced.audit.before_call(_by_place(args, kwargs), flats)
        ids_before_copying = list(map(id, inputs))
        for donation, flat in zip(traced.donations, donated, strict=True):
            if flat.packed is None or [*flats.values()].count(flat) > 1:
                flat.isolate(inputs, donation.start, donation.reused, backend)
        given = (*traced.constants_on(backend), *inputs, *further)
        try:
            if executable.pauses_while_overwriting:
                outputs = run_concealed(executable, given, donated, self._marker)
            else:
                outputs = executable.run(given)
            for flat in donated:
                flat.mark_donated(self._marker)
        except BaseException as error:
            # An array that was copied, or that was uploaded from the host, still has its old contents.
            kinds = {type(inputs[donation.start + i]) for donation in traced.donations for i in donation.reused}
            none_copied = ids_before_copying == list(map(id, inputs))
            in_place = traced.replaces_donated and len(kinds) == 1 and none_copied
            settle(error, donated, self._marker, replaced_in_place=in_place)
            raise
        return with_lineages(traced.build(outputs, backend), followed)  # type: ignore[no-any-return]

    def _add_shortcut(self, args: Sequence[Any], traced: Traced, backend: Backend, inputs: list[Any]) -> None:
        follows_setting = self._device is None and _HOST_ONLY.issuperset(map(type, inputs))
        if shortcut := make_shortcut(args, self._parameters, traced, backend, self._marker, follows_setting):
            self._shortcuts = [shortcut, *self._shortcuts[: _MAX_SHORTCUTS - 1]]

    def _prepare(self, args: Sequence[Any], kwargs: dict[str, Any]) -> _Prepared:
        """Flatten the arguments, choose the device, and find or make a trace that holds for this call."""
        arguments, static = _by_place(args, kwargs), self._parameters.static
        key: list[Hashable] = [tape.transforms, tuple(kwargs)]
        flats: dict[Place, Flat] = {}
        inputs: list[Any] = []
        for place, argument in arguments.items():
            if place in static:
                key.append(self._static_key(place, argument))
                continue
            try:
                flats[place] = flat = flatten(argument)
            except UnknownLeaf as error:
                raise self._unknown_leaf(place, *error.args) from None
            key.append(flat.key)
            flat.read(inputs)
        if _HOST_ONLY.issuperset(map(type, inputs)):
            backend = devices.backend(self._device or default_device())
        else:
            backend = self._common_backend(inputs)
        traced, further = self._traces.find(tuple(key), inputs) or self._trace(tuple(key), arguments, flats, inputs)
        return _Prepared(traced, backend, flats, inputs, further)

    def _common_backend(self, inputs: list[Any]) -> Backend:
        """The device for a call of which not every input is a host array. Those on another device are fetched."""
        homes = set()
        for storage in inputs:
            if isinstance(storage, Donated):
                raise storage.error()
            if storage is None:
                raise TraceError(
                    f"jit: {self.__name__} was given a traced array that was left over from a transformed function. "
                    "Return such an array from the function that makes it, and do not keep it in a global or an object."
                )
            if type(storage) is not np.ndarray:
                homes.add(storage.backend)
        if len(homes) > 1:
            raise DeviceError(
                f"jit: the arguments of {self.__name__} are on {' and '.join(sorted(home.name for home in homes))}. "
                "Bring them to one device with ws.device_put."
            )
        home: Backend = homes.pop()
        backend = home if self._device is None else devices.backend(self._device)
        if backend is not home:
            inputs[:] = [x.to_host() if isinstance(x, DeviceArray) else x for x in inputs]
        return backend

    def _trace(
        self, key: Hashable, arguments: dict[Place, Any], flats: dict[Place, Flat], inputs: list[Any]
    ) -> tuple[Traced, list[Host]]:
        signatures = {place: flat.signature for place, flat in flats.items()}
        for signature in signatures.values():
            for _, dtype, _ in set(signature.specs):
                dtypes.as_dtype(f"jit({self.__name__})", dtype)  # refuses one that arrays cannot have
        names = {place: self._parameters.name(place) for place in arguments}
        call = CallToTrace(
            self.__name__, self.__wrapped__, arguments, names, signatures, inputs, self._parameters.donated
        )
        with self._lock:
            if found := self._traces.find(key, inputs):  # another thread has just made it
                return found
            with rounding_products(self._product_dtype):
                traced, further, reason, is_trial = self._traces.add(key, call)
            self._shortcuts = []
            self._count_trace(
                {names[place]: signatures.get(place) or Static(static_key(x), x) for place, x in arguments.items()},
                reason,
                is_trial,
            )
        return traced, further

    def _count_trace(self, arguments: dict[str, Signature | Static], reason: str | None, is_trial: bool) -> None:
        last, self._last_traced = self._last_traced, arguments
        self._times_traced += 1
        self._trials += is_trial
        is_due = self._times_traced - self._trials == TRACES_BEFORE_WARNING or self._trials == TRIALS_BEFORE_WARNING
        if is_due and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"jit has now traced {self.__name__} {self._times_traced} times. "
                f"This time {reason or difference(last, arguments)}.",
                stacklevel=6,
            )

    def _compile(self, traced: Traced, backend: Backend) -> Executable:
        with self._lock:
            return traced.compile(backend)

    def _inline(self, args: Sequence[Any], kwargs: dict[str, Any]) -> R:
        """Under another transform, the function is part of what that one records."""
        if self._device is not None:
            devices.backend(self._device)  # raises if it is absent
        arguments = _by_place(args, kwargs)
        for place in arguments.keys() - self._parameters.static:
            arguments[place] = Parts(arguments[place]).converted()
        with transform("jit"), rounding_products(self._product_dtype):
            return Parts(call_with(self.__wrapped__, arguments)).converted()  # type: ignore[no-any-return]

    def _static_key(self, place: Place, value: Any) -> Hashable:
        try:
            return static_key(value)
        except TypeError:
            raise DTypeError(
                f"jit: the static argument {self._parameters.name(place)} of {self.__name__} is a "
                f"{type(value).__name__}, which is not hashable. Use a tuple or a frozen dataclass, and leave arrays "
                "out of `static`."
            ) from None

    def _unknown_leaf(self, place: Place, path: str, leaf: Any) -> DTypeError:
        name = self._parameters.name(place)
        return DTypeError(
            f"jit: {name}{path and '.'}{path} of {self.__name__} is a {type(leaf).__name__}, which is not an array, "
            "a number or a string. Convert it with ws.asarray, admit its class with ws.tree.register_node, or compile "
            f"for each value of it with static={place!r}."
        )


def _by_place(args: Sequence[Any], kwargs: dict[str, Any]) -> dict[Place, Any]:
    return dict((*enumerate(args), *kwargs.items()))


@overload
def jit(
    fn: Callable[P, R],
    *,
    device: str | None = None,
    donate: Selection = (),
    static: Selection = (),
    product_dtype: Any = None,
) -> Jitted[P, R]: ...
@overload
def jit(
    fn: None = None,
    *,
    device: str | None = None,
    donate: Selection = (),
    static: Selection = (),
    product_dtype: Any = None,
) -> Callable[[Callable[P, R]], Jitted[P, R]]: ...
def jit(
    fn: Callable[..., Any] | None = None,
    *,
    device: str | None = None,
    donate: Selection = (),
    static: Selection = (),
    product_dtype: Any = None,
) -> Any:
    """Compile a function of arrays into one native program. Use it as a decorator, or call it.

    The first call traces `fn`: it runs `fn` once on placeholders, and compiles the array operations that it records.
    Later calls with the same shapes, dtypes and structure run that program and none of your Python. Arrays, ints and
    floats are run-time values. A bool, a string or None is structure, so another value traces `fn` again.

    `fn` may read variables, attributes, items and NumPy arrays from outside, and each call sees them as they are then.
    A number that keeps changing becomes a run-time value, and any other change traces `fn` again.

    Args:
        fn: The function. Its arguments and results may be any trees.
        device: Where the program runs, such as "cpu" or "cuda". By default it runs where its arguments are, else on
            `WHOLESTEP_DEVICE`, else on the CPU.
        donate: The positions or names of arguments whose memory is reused for the results. Those arguments cannot be
            read after the call.
        static: The positions or names of arguments to treat as structure, such as an int that sets a shape. They must
            be hashable.
        product_dtype: With `ws.bfloat16`, every float32 matrix product and convolution, and each of its derivatives,
            rounds its two operands to bfloat16. Sums, results and everything else stay float32.

    Returns:
        A function that takes the same arguments as `fn`.

    Raises:
        TraceError: In a call, `fn` needs the value of a traced array, as `if x > 0` does.
        BoundsError: In a call, an index or a label is out of range.
        DonatedError: An argument was donated to an earlier call.
        DeviceError: The device is absent, or cannot run the program.

    Example:
        >>> @ws.jit(donate=0)
        ... def step(weights, rate):
        ...     return weights - rate * ws.grad(lambda w: (w**2).sum())(weights)
        >>> step(ws.asarray([4.0, 8.0]), 0.25).tolist()
        [2.0, 4.0]
    """
    if fn is None:
        return lambda fn: Jitted(fn, device, donate, static, product_dtype)
    return Jitted(fn, device, donate, static, product_dtype)
