"""What a step does with a scheduler's fields. They change on every step, so only those that it really reads may count.

The walk therefore leaves them out. For the length of a recording, `LRScheduler` reports each access in its place.
"""

import contextlib
import dataclasses
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

from torch.optim.lr_scheduler import LRScheduler

from wholestep._array import standins
from wholestep._transforms.reads.ownership import is_ours
from wholestep.torch import _private
from wholestep.torch._recording import Recording


@dataclasses.dataclass
class Deferred:
    """A call of a scheduler's `step` inside the function. It is made again, in Python, after each compiled call."""

    scheduler: Any
    arguments: dict[str, Any]
    late: list[int] = dataclasses.field(default_factory=list)  # the steps that read the numbers as it has left them

    def __post_init__(self) -> None:
        self._saved = [(fields := vars(x), dict(fields)) for x in _private.schedulers_in(self.scheduler)]
        self.before = self._saved[0][1]  # the scheduler's fields

    def undo(self) -> None:
        for fields, before in self._saved:
            fields.update(before)


@contextlib.contextmanager
def reporting_fields(
    recording: Recording, deferred: list[Deferred], watch: Callable[[dict[str, Any], str], None]
) -> Iterator[None]:
    """Give a stand-in for each number that the step reads from a scheduler, and `watch` any other field."""

    def is_for_step() -> bool:
        caller = sys._getframe(2).f_globals.get("__name__")
        return standins.current.recorder is recording.numbers and not (is_ours(caller) or recording.has_failed)

    def stand_in(read: Callable[[], Any], calls: list[Deferred]) -> Any:
        number = recording.numbers.add(read, (), read())
        if calls:
            calls[-1].late.append(number._step)
        return number

    def get(scheduler: LRScheduler, name: str) -> Any:
        value, fields = object.__getattribute__(scheduler, name), object.__getattribute__(scheduler, "__dict__")
        if name == "optimizer" or not (name in fields or value is fields) or not is_for_step():
            return value
        calls = [call for call in deferred if call.scheduler.optimizer is fields.get("optimizer")]
        if _is_number(value):
            return stand_in(functools.partial(dict.get, fields, name), calls)
        if name == _private.LAST_RATES and all(map(_is_number, value)):
            return [stand_in(functools.partial(_item, fields, name, at), calls) for at in range(len(value))]
        if value is fields or any(c.scheduler is scheduler and c.before.get(name) is not value for c in calls):
            recording.refuse(f"reads a scheduler's {name}. Do that outside")
        else:
            watch(fields, name)
        return value

    def set_(scheduler: LRScheduler, name: str, value: Any) -> None:
        if is_for_step():
            recording.refuse(f"changes a scheduler's {name}, which a compiled step would not do")
        object.__setattr__(scheduler, name, standins.peek(value))

    patches = {"__getattribute__": get, "__setattr__": set_}
    for name, method in patches.items():
        setattr(LRScheduler, name, method)
    try:
        yield
    finally:
        for name in patches:
            delattr(LRScheduler, name)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _item(fields: dict[str, Any], name: str, position: int) -> Any:
    return fields[name][position]
