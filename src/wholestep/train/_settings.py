"""What makes a fit one experiment and not another, as plain values that a checkpoint can hold.

Only the settings that two fits both have are compared. So a later release may describe more, and a checkpoint that
describes less still resumes.
"""

import contextlib
import dataclasses
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

import wholestep as ws
from wholestep._array import record
from wholestep.data._batches import Batches
from wholestep.nn import Module
from wholestep.optim._chain import Chain
from wholestep.optim._partition import Partition
from wholestep.train import _rates
from wholestep.train._changes import Change, changed
from wholestep.train._checksums import checksum
from wholestep.train._plain import from_json, to_json
from wholestep.train._schedule import Schedule
from wholestep.train._state import TrainState

_MAX_CHECKED_BYTES = 256 << 20  # of the data, beyond which its checksum is that of a sample
_CONTENTS = "data.contents"
_COUNT_OF_STEPS = re.compile(r"metadata\..*(epoch|step|superbatch|iter)[^.]*", re.IGNORECASE)

Entries = Iterator[tuple[str, Any]]


@dataclasses.dataclass
class Settings:
    values: dict[str, Any]  # by dotted name
    schedules: dict[str, list[float]] = dataclasses.field(default_factory=dict)  # the optimiser's, sampled
    length: list[int | None] | None = None  # the last epoch or superbatch, and max_steps

    @classmethod
    def of(
        cls, state: TrainState, source: Any, schedule: Schedule, metadata: Mapping[str, Any], has_function: bool
    ) -> "Settings":
        """The settings of a fit. `has_function` says that a `learning_rate` function replaces the optimiser's rate."""
        values, schedules = {"learning_rate": "a function" if has_function else "the optimiser's"}, {}
        for name, value in _optimizer(state.optimizer, "optimizer"):
            if has_function and name.endswith(".learning_rate"):
                continue
            if callable(value):
                schedules[name], value = _rates.sample(value), "a schedule"
            values[name] = value
        values |= dict(_model(state.model, "model")) | dict(_data(source)) | metadata_values(metadata)
        if int(state.step) == 0:
            values["seed"] = f"{checksum(state.key, _MAX_CHECKED_BYTES):08x}"
        return cls(values, schedules, [schedule.last, schedule.max_steps])

    def changes_from(self, before: "Settings", *, stretched: bool) -> list[Change]:
        """How these differ from `before`. With `stretched`, the fit's length has changed, and what follows it may."""
        values = before.values
        if before.length is not None:  # the record is complete, so metadata that it lacks was not given
            values = dict.fromkeys(name for name in self.values if name.startswith("metadata.")) | values
        plainer = {_CONTENTS: "the data's contents have changed", "seed": "the state's seed has changed"}
        changes = [
            Change(name, plainer.get(name, text))
            for name, text in changed(values, self.values)
            if not (stretched and _COUNT_OF_STEPS.fullmatch(name))
        ]
        for name, rates in self.schedules.items():
            if text := _rates.schedule_change(before.schedules.get(name, []), rates, stretched=stretched):
                changes.append(Change(name, f"{name} {text}"))
        return changes


def metadata_values(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """The metadata by dotted name, as it comes back from a checkpoint."""

    def entries(value: Any, name: str) -> Entries:
        if isinstance(value, Mapping):
            for key, item in value.items():
                yield from entries(item, f"{name}.{key}")
        else:
            yield name, sorted(value, key=repr) if isinstance(value, set) else value

    return dict(entries(from_json(to_json(metadata, "metadata")), "metadata"))


def _optimizer(optimizer: Any, name: str) -> Entries:
    """The kind of each optimiser and its numbers. A schedule is given as it is."""
    if isinstance(optimizer, Chain):
        yield name, f"a chain of {len(optimizer.links)}"
        for number, link in enumerate(optimizer.links):
            yield from _optimizer(link, f"{name}.{number}")
    elif isinstance(optimizer, Partition):
        yield name, f"a partition into {', '.join(map(repr, optimizer.labels))}"
        for number, group in enumerate(optimizer.groups):
            yield from _optimizer(group, f"{name}.{number}")
    elif dataclasses.is_dataclass(optimizer) and _is_built_in(optimizer):
        yield name, getattr(optimizer, "name", type(optimizer).__name__)
        for field in dataclasses.fields(optimizer):
            value = getattr(optimizer, field.name)
            if field.name == "inner":
                yield from _optimizer(value, f"{name}.inner")
            elif isinstance(value, ws.Array):  # the optimiser was made under a transform
                yield f"{name}.{field.name}", value.item()
            elif isinstance(value, int | float | str) or (field.name == "learning_rate" and callable(value)):
                yield f"{name}.{field.name}", value
    else:
        # The whole numbers of a user's optimiser may count calls or follow the fit's length, so they are left out.
        yield name, "your own"
        variables = {**getattr(optimizer, "__dict__", {}), **_closure(optimizer.update)}
        yield from ((f"{name}.{key}", value) for key, value in variables.items() if isinstance(value, float))


def _closure(function: Callable[..., Any]) -> dict[str, Any]:
    variables = {}
    for number, cell in enumerate(getattr(function, "__closure__", None) or ()):
        with contextlib.suppress(ValueError):  # the cell is empty
            variables[function.__code__.co_freevars[number]] = cell.cell_contents
    return variables


def _model(node: Any, name: str) -> Entries:
    """What the arrays' shapes do not show: the kinds of the built-in layers, and numbers such as a dropout rate."""
    if isinstance(node, record.Record | list | tuple | dict):
        if isinstance(node, record.Record) and _is_built_in(node):
            yield name, type(node).__name__
        for key, child in record.entries(node).items():
            if isinstance(node, Module) and key in node._fractions and isinstance(child, ws.Array):
                yield f"{name}.{key}", child.tolist()
            elif not str(key).startswith("_"):
                yield from _model(child, f"{name}.{key}")
    elif type(node) in (int, float):
        yield name, node


def _is_built_in(value: Any) -> bool:
    module = type(value).__module__
    return module.startswith(("wholestep.nn.", "wholestep.optim.")) and not isinstance(value, tuple)


def _data(source: Any) -> Entries:
    """What can be told of a source without reading from it. One with a state_dict checks the rest when it loads it."""
    if isinstance(source, Batches):
        yield _CONTENTS, checksum(source._contents(), _MAX_CHECKED_BYTES)
    elif isinstance(source, list | tuple):
        yield "data.batches", len(source)
        # A sum, since the order may be shuffled between epochs.
        yield _CONTENTS, sum(checksum(batch, _MAX_CHECKED_BYTES // len(source)) for batch in source)
    elif hasattr(source, "dataset") and hasattr(source, "batch_sampler"):  # PyTorch's DataLoader
        dataset = source.dataset
        yield "data.batch_size", source.batch_size
        with contextlib.suppress(TypeError):
            yield "data.examples", len(dataset)
        held: list[Any] = []
        while hasattr(dataset, "indices") and hasattr(dataset, "dataset"):  # a Subset
            held, dataset = [*held, np.sort(np.asarray(dataset.indices))], dataset.dataset
        with contextlib.suppress(TypeError, RuntimeError):  # NumPy cannot view every tensor
            if held := [*held, *getattr(dataset, "tensors", ())]:
                yield _CONTENTS, checksum(held, _MAX_CHECKED_BYTES)
