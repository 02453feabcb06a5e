"""A function over a session's memory, compiled by `jit`.

The compiled function takes just the slots that it reads and returns just those that it writes, so nodes that it does
not touch cannot make it compile again. Which it reads is learnt from a first trace, which is then thrown away.
"""

import inspect
from collections.abc import Callable
from typing import Any, TypeAlias

import wholestep as ws
from wholestep._base.errors import StateError
from wholestep._graph.core import tape
from wholestep._transforms.jit import Jitted
from wholestep.session._frame import Frame
from wholestep.session._memory import Memory
from wholestep.session._node import Handle

Load: TypeAlias = Callable[[str], Any]
Body: TypeAlias = Callable[..., tuple[dict[str, Any], Any]]  # from (load, *arguments) to (written slots, result)


class _LearntSlots(Exception):
    """Ends a trace that read slots which it had not been given."""


class Routine:
    """`function` is the user's part of `body`, if there is one: rebinding a variable that it names traces again."""

    def __init__(self, memory: Memory, name: str, body: Body, function: Callable[..., Any] | None) -> None:
        self.__name__ = name
        self._memory = memory
        self._body = body
        self._function = function
        self._generation = memory.generation
        self._reads: list[str] = []
        self._jitted: dict[str, Jitted[..., Any]] = {}  # by device

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        memory = self._memory
        if isinstance(memory.contents, Frame) and self._function:
            return self._function(*args, **kwargs)  # as part of the routine that is being traced
        with memory.running():
            written, result = self._attempt(lambda jitted, slots: jitted(slots, *args, **kwargs))
        memory.slots.update(written)
        return result

    def __repr__(self) -> str:
        return f"routine({self.__name__})"

    def _stage(self, /, *args: Any, **kwargs: Any) -> tuple[Jitted[..., Any], tuple[Any, ...], dict[str, Any]]:
        def traced(jitted: Jitted[..., Any], slots: dict[str, Any]) -> Any:
            jitted._lower(slots, *args, **kwargs)
            return jitted, (slots, *args), kwargs

        staged: tuple[Jitted[..., Any], tuple[Any, ...], dict[str, Any]] = self._attempt(traced)
        return staged

    def _attempt(self, action: Callable[[Jitted[..., Any], dict[str, Any]], Any]) -> Any:
        memory = self._memory
        require_outside(self.__name__)
        memory.prepare()
        if self._generation != memory.generation or not all(slot in memory.slots for slot in self._reads):
            self._generation, self._reads, self._jitted = memory.generation, [], {}
        if memory.device not in self._jitted:
            self._jitted[memory.device] = ws.jit(self._traceable(), device=memory.device)
        while True:
            try:
                return action(self._jitted[memory.device], {slot: memory.slots[slot] for slot in self._reads})
            except _LearntSlots as learnt:
                self._reads = [*self._reads, *learnt.args]

    def _traceable(self) -> Callable[..., Any]:
        def traceable(session: dict[str, Any], /, *args: Any, **kwargs: Any) -> Any:
            missed: dict[str, Any] = {}

            def load(slot: str) -> Any:
                return session[slot] if slot in session else missed.setdefault(slot, self._memory.slots[slot])

            result = self._body(load, *args, **kwargs)
            if missed:
                raise _LearntSlots(*missed)
            return result

        vars(traceable).update(__signature__=inspect.signature(traceable), __wrapped__=self._function)
        traceable.__name__ = self.__name__
        return traceable


def user_routine(memory: Memory, function: Callable[..., Any]) -> Routine:
    def body(load: Load, /, *args: Any, **kwargs: Any) -> tuple[dict[str, Any], Any]:
        frame = Frame(memory, load)
        with frame.exposed():
            result = as_arrays(function(*args, **kwargs))
        # A routine that evaluates the model on a batch must not replace the training data with that batch.
        temporary = set() if result is None else frame.fed
        return {slot: array for slot, array in frame.written.items() if slot not in temporary}, result

    return Routine(memory, getattr(function, "__name__", "routine"), body, function)


def as_arrays(result: Any) -> Any:
    """A function's result, with any tensor in it replaced by its value."""
    return ws.tree.map(lambda leaf: leaf.value if isinstance(leaf, Handle) else leaf, result)


def require_outside(action: str) -> None:
    if tape.nodes is not None:
        raise StateError(f"{action} cannot be called inside a routine or a transformed function. Call it outside.")
