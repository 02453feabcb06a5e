"""A fit's place in its source, and finding that place again after a resume.

A source with `state_dict` keeps its own place. Any other is replayed: a checkpoint holds a checksum of the batches that
the pass has given so far, and a resumed fit passes over that many only if they are the same ones. To make that likely,
it first puts back the random generators that the pass drew its order from. If the batches still differ, the whole pass
is trained on, so an example may be repeated but is never skipped.
"""

import copy
import itertools
import random
import sys
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

import wholestep as ws
from wholestep._base.errors import StateError
from wholestep.train._checksums import checksum
from wholestep.train._ranks import Ranks

_MAX_CHECKED_BYTES = 64 << 10  # of one array of a batch, which keeps the checksum's time far below a step's
_MAX_HELD_BYTES = 256 << 20  # of the batches that a replay keeps, in case they prove not to have been trained on
_SCALARS = frozenset({bool, int, float, str, type(None)})


def is_resumable(source: Any) -> bool:
    return hasattr(source, "state_dict") and hasattr(source, "load_state_dict")


def is_small(position: Any) -> bool:
    """Whether a cursor's position takes next to no time or memory to keep."""
    return position is None or isinstance(position, Mark) or _is_flat(position)


def _is_flat(state: Any) -> bool:
    return type(state) is dict and _SCALARS.issuperset(map(type, state.values()))


class Start(NamedTuple):
    """How a pass began."""

    generators: dict[str, Any]  # the states, before the pass, of the random generators that it drew from
    first_batch: int | None  # its checksum, or None before the pass has begun


class Mark(NamedTuple):
    """The position in a source that has no state_dict."""

    opening: Start | None = None  # of the first pass of all, which identifies the data
    start: Start = Start({}, None)
    batches: int = 0  # that this pass has given
    checksum: int = 0  # of those batches, in order

    def to_record(self) -> dict[str, Any]:
        return {**self._asdict(), "opening": self.opening and self.opening._asdict(), "start": self.start._asdict()}

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> "Mark":
        opening = record["opening"] and Start(**record["opening"])
        return cls(opening, Start(**record["start"]), record["batches"], record["checksum"])


class Cursor:
    """Opens the passes over a source. With `marks`, it keeps a position even for a source that has no state_dict."""

    def __init__(self, source: Any, *, marks: bool) -> None:
        self.source = source
        self.mark = Mark() if marks and not is_resumable(source) else None
        self._resumed_pass: Iterator[Any] | None = None
        self._list_checksums: dict[int, tuple[Any, int]] = {}  # by place: a batch, and its checksum

    def next_pass(self) -> Iterator[Any]:
        """The rest of the pass that `replay` began, or else a new one."""
        resumed, self._resumed_pass = self._resumed_pass, None
        return resumed or (iter(self.source) if self.mark is None else self._marked(self._begin()))

    def position(self) -> Any:
        """A copy of the source's state_dict, or else a Mark or None."""
        if not is_resumable(self.source):
            return self.mark
        state = self.source.state_dict()
        return dict(state) if _is_flat(state) else copy.deepcopy(state)

    def replay(self, saved: Mark, ranks: Ranks) -> bool:
        """Go on from `saved`, and say whether that was possible. If not, the next pass is a whole one."""
        self.mark = Mark(saved.opening)
        _restore_generators(self.source, saved.start.generators)
        if not saved.batches:
            return True
        stream, one_shot = self._begin(), isinstance(self.source, Iterator)
        passed_over: list[Any] = []  # kept only where the source cannot give them again
        passed_bytes = 0
        for item in itertools.islice(stream, saved.batches):
            self._advance(item)
            if one_shot and (self.mark.batches == 1 or passed_bytes <= _MAX_HELD_BYTES):
                passed_over.append(copy.deepcopy(item))
                passed_bytes += sum(getattr(leaf, "nbytes", 0) for leaf in ws.tree.leaves(item))
            if self.mark.start.first_batch != saved.start.first_batch:
                break
        if not ranks.highest(int((self.mark.batches, self.mark.checksum) != (saved.batches, saved.checksum))):
            self._resumed_pass = self._marked(stream)
            return True
        if one_shot:
            if len(passed_over) < self.mark.batches:
                raise StateError(
                    f"Cannot resume within this {type(self.source).__name__}: it begins as the checkpoint's source "
                    f"did, but its first {saved.batches:,} batches are not the same, and it cannot give them again. "
                    'Give it state_dict and load_state_dict, or start it afresh with Trainer(allow_changes="data").'
                )
            self.mark = self.mark._replace(batches=0, checksum=0)
            self._resumed_pass = self._marked(itertools.chain(passed_over, stream))
        return False

    def trial_mark(self, batches: int) -> Mark:
        """The mark after `batches` of a pass that is read only for that. A replay matches it if the order is fixed."""
        trial = Cursor(self.source, marks=True)
        for _ in itertools.islice(trial.next_pass(), batches):
            pass
        assert trial.mark is not None
        return trial.mark._replace(start=Start({}, trial.mark.start.first_batch), batches=batches)

    def opens_otherwise(self, opening: Start) -> bool:
        """Whether the source's first batch is not that of `opening`, and not just by chance. It reads the source."""
        present = {name: read() for name, (read, _) in _generators(self.source).items()}

        def first_batch() -> int | None:
            _restore_generators(self.source, opening.generators)
            return self.trial_mark(1).start.first_batch

        try:
            if (first := first_batch()) == opening.first_batch:
                return False
            return isinstance(self.source, Iterator) or first == first_batch()
        finally:
            _restore_generators(self.source, present)

    def _begin(self) -> Iterator[Any]:
        """A new pass, which records its start once it is asked for a batch."""
        assert self.mark is not None
        self.mark = Mark(self.mark.opening)
        generators = _generators(self.source)
        before = {name: read() for name, (read, _) in generators.items()}
        stream = iter(self.source)
        for item in itertools.islice(stream, 1):
            drawn = {name: state for name, state in before.items() if generators[name][0]() != state}
            start = Start(drawn, self._checksum(item, 0))
            self.mark = Mark(self.mark.opening or start, start)
            yield item
        for item in stream:  # `yield from` would close a generator that is the user's
            yield item

    def _marked(self, stream: Iterator[Any]) -> Iterator[Any]:
        for item in stream:
            self._advance(item)
            yield item
        assert self.mark is not None
        generators = _generators(self.source)
        self.mark = Mark(
            self.mark.opening, Start({name: generators[name][0]() for name in self.mark.start.generators}, None)
        )

    def _advance(self, item: Any) -> None:
        assert self.mark is not None
        opening, start, batches, total = self.mark
        self.mark = Mark(opening, start, batches + 1, zlib.crc32(self._checksum(item, batches).to_bytes(4), total))

    def _checksum(self, item: Any, place: int) -> int:
        if not isinstance(self.source, list | tuple):
            return checksum(item, _MAX_CHECKED_BYTES)
        # A list gives the same batches in every pass, and they may be on a GPU.
        if (known := self._list_checksums.get(place)) is None or known[0] is not item:
            known = self._list_checksums[place] = item, checksum(item, _MAX_CHECKED_BYTES)
        return known[1]


def _generators(source: Any) -> dict[str, tuple[Callable[[], Any], Callable[[Any], Any]]]:
    """The functions that read and set the state of each random generator that a source commonly shuffles with."""
    found: dict[str, tuple[Callable[[], Any], Callable[[Any], Any]]] = {}
    if isinstance(source, list | tuple):
        return found
    found["random"] = random.getstate, random.setstate
    found["numpy"] = lambda: _as_lists(np.random.get_state(legacy=False)), np.random.set_state
    if torch := sys.modules.get("torch"):
        owners = {"loader": source, "sampler": getattr(source, "sampler", None)}
        own = {name: getattr(owner, "generator", None) for name, owner in owners.items()}
        for name, generator in {"torch": torch.default_generator, **own}.items():
            if isinstance(generator, torch.Generator):
                found[name] = _torch_accessors(torch, generator)
    return found


def _torch_accessors(torch: Any, generator: Any) -> tuple[Callable[[], Any], Callable[[Any], Any]]:
    return (
        lambda: generator.get_state().numpy().tobytes(),
        lambda state: generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8)),
    )


def _as_lists(state: Any) -> Any:
    return ws.tree.map(lambda part: part.tolist() if isinstance(part, np.ndarray) else part, state)


def _restore_generators(source: Any, states: Mapping[str, Any]) -> None:
    for name, (_, write) in _generators(source).items():
        if name in states:
            write(states[name])
