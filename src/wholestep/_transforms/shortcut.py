"""Making a call that is like an earlier one, without working out its signature again.

Each argument has a guard, which accepts only what has the same form as that argument had. If any guard rejects its
argument, the call goes through `Jitted._run`. So a shortcut need not cover every case, and reports no error of its own.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from wholestep._backends.interface import Backend, DeviceArray, Storage
from wholestep._base.settings import stored_device
from wholestep._graph.core import Donated
from wholestep._transforms.flat import Flat, lone
from wholestep._transforms.interruption import run_concealed, settle
from wholestep._transforms.parameters import Parameters, static_key
from wholestep._transforms.placement import DENSE
from wholestep._transforms.traced import Traced

ArgumentGuard: TypeAlias = Callable[[Any], Sequence[Storage] | None]  # from an argument to its contents
Shortcut: TypeAlias = Callable[[Sequence[Any]], Any]  # from the arguments to the result, or to `MISSED`

MISSED = object()


def make_shortcut(
    args: Sequence[Any],
    parameters: Parameters,
    traced: Traced,
    backend: Backend,
    marker: Donated,
    follows_setting: bool,
) -> Shortcut | None:
    """The shortcut for a call that is about to run, if there can be one. Only packed records may be donated.

    `follows_setting` says that WHOLESTEP_DEVICE is what chose `backend`.
    """
    guards = []
    for place, argument in enumerate(args):
        if place in parameters.static:
            guard: ArgumentGuard | None = _static(argument)
        elif isinstance(flat := getattr(argument, "_flat", None), Flat):
            guard = _packed(argument, flat, backend)
        else:
            guard = None if place in parameters.donated else _lone(argument, backend)
        if guard is None or guard(argument) is None:
            return None
        guards.append(guard)
    donated = [place for place in range(len(args)) if place in parameters.donated]
    # One object may be passed in both places of such a pair. It must then be copied, which only `Jitted._run` does.
    may_alias = [(a, b) for a in donated for b in range(len(args)) if a != b and type(args[a]) is type(args[b])]
    if any(args[a] is args[b] for a, b in may_alias):
        return None
    executable = traced.executables[backend]
    run, conceals = executable.run, executable.pauses_while_overwriting
    constants, build = traced.constants_on(backend), traced.build
    holds, prologue = traced.watch.holds, traced.prologue or None
    count, places, setting = len(args), list(enumerate(guards)), stored_device()

    def shortcut(args: Sequence[Any]) -> Any:
        if len(args) != count:
            return MISSED
        inputs = [*constants]
        for place, guard in places:
            if (contents := guard(args[place])) is None:
                return MISSED
            inputs += contents
        for a, b in may_alias:
            if args[a] is args[b]:
                return MISSED
        if not holds() or (follows_setting and stored_device() != setting):
            return MISSED
        if prologue is not None:
            if (further := prologue(inputs[len(constants) :])) is None:
                return MISSED
            inputs += further
        try:
            if conceals:
                outputs = run_concealed(executable, tuple(inputs), [args[place]._flat for place in donated], marker)
            else:
                outputs = run(tuple(inputs))
            for place in donated:
                args[place]._flat.mark_donated(marker)
        except BaseException as error:
            settle(error, [args[place]._flat for place in donated], marker, replaced_in_place=traced.replaces_donated)
            raise
        return build(outputs, backend)

    return shortcut


def _static(example: Any) -> ArgumentGuard:
    kind, key = type(example), static_key(example)

    def guard(x: Any) -> tuple[()] | None:
        try:
            return () if x is example or (type(x) is kind and static_key(x) == key) else None
        except TypeError:  # it is not hashable
            return None

    return guard


def _packed(example: Any, flat: Flat, backend: Backend) -> ArgumentGuard:
    kind, signature = type(example), flat.key

    def guard(x: Any) -> list[Storage] | None:
        if type(x) is kind and (flat := getattr(x, "_flat", None)) and flat.key is signature and flat.home is backend:
            return flat.packed  # type: ignore[no-any-return]
        return None

    return guard


def _lone(example: Any, backend: Backend) -> ArgumentGuard | None:
    """The guard for an argument that is a single leaf. It is None for a tree."""
    if type(example) in (bool, str, type(None)):
        return _static(example)
    if (found := lone(example)) is None:
        return None
    spec, kind = found[0], type(found[1])
    if not spec[1].isnative or not (kind is np.ndarray or issubclass(kind, DeviceArray)):
        return None

    def guard(x: Any) -> tuple[Storage] | None:
        if (found := lone(x)) is None or found[0] != spec or type(storage := found[1]) is not kind:
            return None
        is_ready = storage.flags.num & DENSE == DENSE if kind is np.ndarray else storage.backend is backend
        return (storage,) if is_ready else None

    return guard
