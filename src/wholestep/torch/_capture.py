"""Running a step once in PyTorch, with everything that it does and reads recorded."""

import contextlib
import dataclasses
import functools
import operator
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch

from wholestep._array import standins
from wholestep._array.standins import derive, peek, plain, scrubbed
from wholestep._transforms.reads.substitutes import Substitutes
from wholestep._transforms.reads.watch import MISSING, Location, current_value, is_same
from wholestep.torch._arguments import Arguments, autocast_state, containers_in, is_number, modes
from wholestep.torch._frames import call_user
from wholestep.torch._functions import intercepting
from wholestep.torch._numbers import recording_min_and_max, without_stand_ins
from wholestep.torch._observers import TorchObserver
from wholestep.torch._private import without_dynamo
from wholestep.torch._recording import BRANCHES, Recording, problem_with
from wholestep.torch._surroundings import Before, items_of, refill
from wholestep.torch._tensors import Geometry, Unsupported


@dataclasses.dataclass
class Capture:
    recording: Recording
    observer: TorchObserver
    substitutes: Substitutes
    arguments: Arguments
    given: list[Before]  # the arguments' tensors, each in memory of its own
    varying: Collection[Location]  # those whose numbers or tensors have been seen to change
    result: Any = None  # it may hold stand-ins
    error: Exception | None = None  # what ended the call, if it has no result
    # Each of an optimiser's numbers that the step has set, as a warm-up does, with its new value.
    settings: list[tuple[Location, Any]] = dataclasses.field(default_factory=list)
    _grad_mode: bool = dataclasses.field(default_factory=torch.is_grad_enabled)
    _default_dtype: torch.dtype = dataclasses.field(default_factory=torch.get_default_dtype)
    _memory: list[torch.Tensor] = dataclasses.field(default_factory=list)  # what the arguments had before that

    def __post_init__(self) -> None:
        found = containers_in((*self.arguments.args, *self.arguments.kwargs.values()))
        self._containers = [(container, items_of(container)) for container in found]

    def changed_containers(self) -> list[tuple[Any, tuple[Any, ...]]]:
        """Those among the arguments that the step has changed, each with the entries that it had."""
        return [(x, entries) for x, entries in self._containers if not is_same(items_of(x), entries)]

    @functools.cached_property
    def assignments(self) -> list[tuple[Location, Any, Any]]:
        """Each location that the step has changed, with its old and its new value."""
        self.observer.walk.add_changed_fields()
        found = [(place, old, current_value(place)) for place, old in self.observer.walk.values.values()]
        changed = [(place, old, new) for place, old, new in found if not is_same(old, new)]
        return [change for change in changed if not self.substitutes.covers(change[0], None)]

    @functools.cached_property
    def late(self) -> set[int]:
        """The steps of the recorder that follow from what a scheduler has set. A program runs before that is known."""
        return self.recording.numbers.following({step for call in self.observer.deferred for step in call.late})

    def finish(self) -> None:
        """Give the arguments their own memory back, and leave no stand-in in the user's variables."""
        for before, memory in zip(self.given, self._memory, strict=True):
            if before.tensor.data_ptr() == before.data.data_ptr() and before.tensor.shape == memory.shape:
                position = self.recording.position_of(before.data)
                if position is not None and self.recording.storages[position].before is not None:
                    memory.copy_(before.data)
                before.tensor.data = memory
        for place, _, new in self.assignments:
            if place.write and new is not MISSING:
                place.write(without_stand_ins(new))
        for check in self.observer.walk.contents.values():
            if not check.holds():
                without_stand_ins(check.subject)

    def can_undo(self) -> bool:
        """Whether `undo` would leave no trace of the call. A backward pass frees the graph that it goes through."""
        has_new_attribute = any(old is MISSING for _, old, _ in self.assignments)
        if has_new_attribute or self.recording.enters_earlier_graph or self.observer.lasting_effect():
            return False
        return self.recording.can_undo

    def undo(self) -> None:
        """Put back all that the step has changed. `finish` must follow."""
        self.recording.undo()
        torch.set_grad_enabled(self._grad_mode)
        torch.set_default_dtype(self._default_dtype)
        for before in (*self.given, *self.observer.walk.tensors.values()):
            before.restore()
        for container, entries in self.changed_containers():
            refill(container, entries)
        for deferred in reversed(self.observer.deferred):
            deferred.undo()
        self.observer.walk.restore_containers()
        self.substitutes.undo()
        for place, old, _ in self.assignments:
            if place.write and old is not MISSING:
                place.write(old)
        del self.assignments


def capture(
    name: str,
    function: Callable[..., Any],
    arguments: Arguments,
    varying: Collection[Location] = (),
    fixed: Collection[int] = (),
) -> Capture:
    """Run the step, and keep its result or its error. The caller must call `finish` on what this returns.

    `fixed` has the positions of the numbers that get no stand-ins. The recording holds only for their values.
    """
    for tensor in arguments.tensors:
        if problem := problem_with(tensor):
            raise Unsupported(f"is given {problem}")
    recording = Recording()
    substitutes = Substitutes(recording.numbers, enabled=True)
    memory = [tensor.detach() for tensor in arguments.tensors]
    for tensor in arguments.tensors:
        # Arguments may overlap, as a text and the same text shifted do. In later calls they need not.
        tensor.data = tensor.detach().clone() if Geometry.of(tensor).is_dense else tensor.detach().contiguous()
    given = [Before.of(tensor, "an argument") for tensor in arguments.tensors]
    captured = Capture(recording, TorchObserver(name, recording, substitutes), substitutes, arguments, given, varying)
    captured._memory, settings = memory, (modes(), autocast_state())
    try:
        with _substituting(captured, fixed) as (args, kwargs):
            captured.observer.add_roots(function, arguments.objects)
            with without_dynamo(), _guarding_graphs(captured), intercepting(recording), captured.observer.observing():
                captured.result = call_user(function, args, kwargs)
            captured.settings = [] if captured.observer.deferred else captured.observer.walk.take_settings()
        for place, value in captured.settings:
            assert place.write is not None
            place.write(scrubbed(value))
        try:
            for path, number in recording.returned.items():
                captured.result = _placed(captured.result, path, number)
        except Unsupported as problem:
            recording.problems.append(problem)
        if settings != (modes(), autocast_state()):
            recording.problems.append(Unsupported("changes a setting such as PyTorch's grad mode, and leaves it so"))
        _require_apart(captured)
    except Exception as error:
        captured.error = error
    except BaseException:
        captured.finish()
        raise
    return captured


def _placed(result: Any, path: tuple[int, ...], item: Any) -> Any:
    """Nested tuples, lists and dicts, with a stand-in in the place of its value."""
    if not path:
        if result is not peek(item):  # it was not `float` that asked for the value, but something like `math.exp`
            raise Unsupported(BRANCHES)
        return item
    children = list(result.values() if type(result) is dict else result)
    children[path[0]] = _placed(children[path[0]], path[1:], item)
    return dict(zip(result, children, strict=True)) if type(result) is dict else type(result)(children)


def _require_apart(captured: Capture) -> None:
    """The arguments were copied, so the call went wrong if it wrote to memory that one of them shares."""
    recording = captured.recording
    own = [recording.position_of(before.data) for before in captured.given]
    addresses = [memory.untyped_storage().data_ptr() for memory in captured._memory]
    for position, storage in enumerate(recording.storages):
        if storage.before is not None:
            is_argument = position in own
            address = addresses[own.index(position)] if is_argument else recording.address_of(position)
            if addresses.count(address) > is_argument:
                raise Unsupported("changes a tensor that shares its memory with an argument", may_pass=True)


@contextlib.contextmanager
def _guarding_graphs(captured: Capture) -> Iterator[None]:
    """Notice a backward pass that goes on into an argument's own graph, even by nodes that compute nothing."""
    with contextlib.ExitStack() as hooks:
        for node in filter(None, (before.node for before in captured.given)):
            hooks.enter_context(node.register_prehook(captured.recording.note_earlier_graph))
        yield


@contextlib.contextmanager
def _substituting(captured: Capture, fixed: Collection[int]) -> Iterator[tuple[list[Any], dict[str, Any]]]:
    """The arguments, with a stand-in for each number."""
    recorder, arguments = captured.recording.numbers, captured.arguments
    numbers = recorder.add(list, (), arguments.numbers)  # the step `ARGUMENTS` of the prologue
    with standins.recording(recorder), recording_min_and_max():
        given = [derive(operator.itemgetter(position), numbers) for position in range(len(arguments.numbers))]
        rest = (plain(number) if position in fixed else number for position, number in enumerate(given))
        args = [next(rest) if is_number(x) else x for x in arguments.args]
        kwargs = {key: next(rest) if is_number(x) else x for key, x in arguments.kwargs.items()}
        try:
            captured.substitutes.place(captured.varying)
            yield args, kwargs
        finally:
            captured.substitutes.restore()
