"""Reading a source, and cutting its batches into the calls that the trainer will make.

The cuts depend only on the step count, so they can be made ahead of time. Each call carries the source's position
after its own last batch, which is how a checkpoint counts batches consumed and not batches prefetched.
"""

import dataclasses
import functools
import inspect
import itertools
from collections.abc import Iterator, Mapping, Sequence, Sized
from typing import Any, NamedTuple

import numpy as np

import wholestep as ws
from wholestep._base.errors import ArgumentError, DTypeError, Error
from wholestep.data._batches import Batches, Pass
from wholestep.train._agreement import Checksum
from wholestep.train._batch import Batch, as_batch, as_stack, stacked
from wholestep.train._cursor import Cursor, is_resumable, is_small
from wholestep.train._ranks import Ranks
from wholestep.train._schedule import Place, Schedule

_END = object()
# A nested state_dict may hold a buffer of examples, so it is not copied after every batch of a call.
_STEPS_BETWEEN_LARGE_POSITIONS = 64


class OutOfDataError(Error, RuntimeError):
    """A source gave no batches, or a stream ended before the last superbatch."""


@dataclasses.dataclass
class Waypoints:
    """The cursor's positions inside one call, at which a signal may cut it short."""

    stacked: int = 0  # the steps that `data.batches` gave at once
    recorded: dict[int, Any] = dataclasses.field(default_factory=dict)  # by the number of steps before each

    def has(self, steps: int) -> bool:
        return steps < self.stacked or steps in self.recorded

    def position(self, steps: int) -> Any:
        if steps >= self.stacked:
            return self.recorded[steps]
        later = self.recorded[self.stacked]
        return {**later, "batch": later["batch"] - (self.stacked - steps)}


class Call(NamedTuple):
    """The steps between two chances for callbacks. One that only ends an epoch may have none."""

    batches: list[Batch]
    position: Any  # the cursor's, after them
    ends_epoch: bool
    checksum: int  # of the batches, where there are other ranks to compare them with
    waypoints: Waypoints

    @property
    def nbytes(self) -> int:
        return sum(batch.nbytes for batch in self.batches)


def check_source(source: Any, name: str, *, passes: int | None) -> None:
    """Refuse what is not an iterable of batches, or cannot give `passes` passes (None for any number)."""
    arrays = isinstance(source, tuple) and source and all(hasattr(item, "shape") for item in source)
    if arrays or isinstance(source, np.ndarray | ws.Array | Mapping):
        raise DTypeError(f"{name} takes batches, but got whole arrays. Pass data.batches(arrays, batch_size).")
    if isinstance(source, str | bytes) or not (hasattr(source, "__iter__") or hasattr(source, "__getitem__")):
        raise DTypeError(f"{name} takes an iterable of batches, got a {type(source).__name__}.")
    if inspect.isgenerator(source) and passes != 1:
        raise OutOfDataError(
            f"{name} is a generator, which would give no batches after its first pass. Pass something that can be "
            "looped over again, such as a list or data.batches, or count a stream in superbatches."
        )


@dataclasses.dataclass(frozen=True)
class Feed:
    cursor: Cursor
    schedule: Schedule
    steps_per_call: int
    intervals: Sequence[int]  # a call ends at every multiple of each of these steps
    ranks: Ranks
    gpu: str | None  # where batches are sent ahead of their step

    @property
    def source(self) -> Any:
        return self.cursor.source

    def calls(self, place: Place) -> Iterator[Call]:
        """Every call from `place` to the end of the schedule."""
        schedule, stream, start = self.schedule, self.cursor.next_pass(), place
        no_waypoints = Waypoints()
        while not schedule.is_over(place):
            wanted = self._call_length(place)
            if wanted == 1:  # kept short, since it is the usual case and a step may take only microseconds
                item, waypoints = next(stream, _END), no_waypoints
                batches = [] if item is _END else [as_batch(item, copy=self._may_reuse_memory)]
                steps = len(batches)
            else:
                batches = self._take(stream, wanted, waypoints := Waypoints())
                steps = sum([batch.steps for batch in batches])
            # A source that an earlier fit left after the last batch of a pass has only the empty rest of it to give.
            if place is start and not (steps or place.batch or schedule.batches) and is_resumable(self.source):
                stream, place = self.cursor.next_pass(), Place(*place)
                continue
            place = Place(place.step + steps, place.epoch, place.batch + steps)
            ran_out, position, ends_epoch = steps < wanted, self.cursor.position(), False
            if schedule.batches is not None:
                ends_epoch = place.batch == schedule.batches
            elif ran_out:
                ends_epoch = place.batch > 0
            elif schedule.is_over(place) and self._may_look_ahead and next(stream, _END) is _END:
                ends_epoch, position = True, self.cursor.position()
            if batches or ends_epoch:
                yield Call(self._prepare(batches), position, ends_epoch, self._checksum(batches), waypoints)
            if ends_epoch:
                place = Place(place.step, place.epoch + 1, 0)
                if schedule.batches is None and not schedule.is_over(place):
                    stream = self.cursor.next_pass()
            elif ran_out:
                raise self._out_of_data(place)

    def _call_length(self, place: Place) -> int:
        if self.steps_per_call == 1:
            return 1
        limits = [self.steps_per_call, *(every - place.step % every for every in self.intervals)]
        if self.schedule.max_steps is not None:
            limits.append(self.schedule.max_steps - place.step)
        if self.schedule.batches is not None:
            limits.append(self.schedule.batches - place.batch)
        return min(limits)

    def _take(self, stream: Iterator[Any], count: int, waypoints: Waypoints) -> list[Batch]:
        """The next `count` batches, or as many as there are. Those that one call can take come as stacks."""
        # The host runs the all-reduce of each step, so ranks cannot take several steps in one native call.
        stacks = self.ranks.size == 1
        batches, steps = [], 0
        if stacks and isinstance(stream, Pass):
            arrays, steps = stream.stack(count)
            batches = [as_stack(arrays, steps)] if steps else []
            if isinstance(self.source, Batches):
                waypoints.stacked, waypoints.recorded[steps] = steps, self.cursor.position()
        rest, due = [], 0
        for number, item in enumerate(itertools.islice(stream, count - steps), steps + 1):
            rest.append(as_batch(item, copy=self._may_reuse_memory))
            if due <= number < count:
                waypoints.recorded[number] = position = self.cursor.position()
                due = number + (1 if is_small(position) else _STEPS_BETWEEN_LARGE_POSITIONS)
        return batches + (stacked(rest) if stacks else rest)

    @functools.cached_property
    def _may_reuse_memory(self) -> bool:
        return not (isinstance(self.source, list | tuple) or getattr(self.source, "_fresh_batches", False))

    @property
    def _may_look_ahead(self) -> bool:
        """Whether to read a batch past the last step, to see if the epoch ends there. An iterator would lose it."""
        return isinstance(self.source, Sized) or not isinstance(self.source, Iterator)

    def _checksum(self, batches: list[Batch]) -> int:
        return Checksum().add(leaf for batch in batches for leaf in batch.leaves).value if self.ranks.size > 1 else 0

    def _prepare(self, batches: list[Batch]) -> list[Batch]:
        for batch in batches:
            if not batch.length:
                raise ArgumentError("The data gave a batch of 0 examples, which has no mean loss. Leave it out.")
        return batches if self.gpu is None else [batch._replace(leaves=self._upload(batch)) for batch in batches]

    def _upload(self, batch: Batch) -> list[Any]:
        # A 64-bit array stays on the host for `jit`, which knows whether a device that lacks its dtype may narrow it.
        return [
            ws.device_put(leaf, self.gpu) if isinstance(leaf, np.ndarray) and leaf.itemsize <= 4 else leaf
            for leaf in batch.leaves
        ]

    def _out_of_data(self, place: Place) -> OutOfDataError:
        if self.schedule.batches is not None:
            return OutOfDataError(
                f"The stream ended early, after {place.batch:,} of the {self.schedule.batches:,} batches of superbatch "
                f"{place.epoch}. Superbatches need an endless stream; for data that ends, count in epochs."
            )
        remedy = "Check that it is not empty" if place.epoch == 1 else "An iterator is used up after one pass"
        return OutOfDataError(f"The data gave no batches for epoch {place.epoch}. {remedy}.")
