"""A compiled program in the form that the disk cache keeps. Running one imports nothing of the compiler."""

import dataclasses
import itertools
import json
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

# Where CPython keeps a tuple's items and NumPy an array's data: each just after the object's header.
TUPLE_ITEMS = tuple.__basicsize__
ARRAY_DATA = object.__basicsize__

# A program returns 0, or the number of the guard that failed, or one of these if Python has told it to stop.
STOPPED, STOPPED_AFTER_OVERWRITING = -1, -2


class ScratchSpan(NamedTuple):
    """Where a scratch buffer lies, in the arena's shared part or else in each thread's local part."""

    offset: int
    bytes: int
    is_local: bool


class Failure(NamedTuple):
    """The number of a guard's check among the graph's `Sites`, and whether the values that it reports are signed."""

    site: int
    is_signed: bool


# An array that a host call takes or gives: its slot in the table of addresses, its shape, and the name of its dtype.
Operand: TypeAlias = tuple[int, Sequence[int], str]


class Request(NamedTuple):
    """The number of a host call among the graph's `Sites`, and its arrays."""

    site: int
    inputs: Sequence[Operand]
    outputs: Sequence[Operand]


@dataclasses.dataclass(frozen=True)
class Image:
    objects: list[bytes]  # object files, to be linked together
    places: list[ScratchSpan]
    failures: list[Failure]
    requests: list[Request]
    uses_pool: bool  # whether any step is shared among threads
    is_brief: bool  # whether it is quicker on one thread all the same
    reenters: bool  # whether it ever gets back to Python before it returns
    pauses_while_overwriting: bool  # whether it does so after it has written a donated input

    def to_bytes(self) -> bytes:
        flags = self.uses_pool, self.is_brief, self.reenters, self.pauses_while_overwriting
        header = [len(code) for code in self.objects], self.places, self.failures, self.requests, *flags
        return b"".join([json.dumps(header).encode(), b"\n", *self.objects])

    @classmethod
    def from_bytes(cls, contents: bytes) -> "Image":
        header, _, code = contents.partition(b"\n")
        sizes, places, failures, requests, *flags = json.loads(header)
        return cls(
            [code[start:end] for start, end in itertools.pairwise([0, *itertools.accumulate(sizes)])],
            [ScratchSpan(*place) for place in places],
            [Failure(*failure) for failure in failures],
            [Request(*request) for request in requests],
            *flags,
        )
