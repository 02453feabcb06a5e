"""Whether a command may go on from the checkpoint in its folder."""

import dataclasses
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from wholestep._base.errors import ArgumentError
from wholestep.train import CheckpointInfo, ResumePoint
from wholestep.train._changes import Change, changed, require_unchanged, shortened, shown


@dataclasses.dataclass(frozen=True)
class Request:
    """What a command was asked to train. Checkpoints hold it in their metadata, under "command"."""

    model: str
    settings: dict[str, Any]  # by the name of their option
    unit: str  # "epochs", "superbatches" or "steps"
    length: int
    data_checksum: str | None  # stands for the setting "data", so that the files may move

    def metadata(self) -> dict[str, Any]:
        return {"command": dataclasses.asdict(self)}


def checksum(arrays: Sequence[Any]) -> str:
    total = 0
    for array in map(np.ascontiguousarray, arrays):
        total = zlib.crc32(array.data, zlib.crc32(repr(array.shape).encode(), total))
    return f"{total:08x}"


def recorded_request(info: CheckpointInfo) -> Request | None:
    return Request(**info.metadata["command"]) if "command" in info.metadata else None


def earlier_request(now: Request, point: ResumePoint) -> Request:
    """The request that made a checkpoint. Raises ArgumentError, listing every way in which `now` contradicts it."""
    info = point.info
    if (before := recorded_request(info)) is None:
        raise ArgumentError(
            f"The checkpoints in {info.path.parent} are not from `wholestep train`. Use another --checkpoint-dir."
        )
    if not (changes := changed({"the model": before.model}, {"the model": now.model})):
        reached = info.step if now.unit == "steps" or point.epochs_begun is None else point.epochs_begun
        changes = _changed_settings(before, now) + shortened(now.unit, now.length, reached, _option)
    require_unchanged("The command", info, changes, "Use the same settings to resume, or another --checkpoint-dir.")
    return before


def _changed_settings(before: Request, now: Request) -> list[Change]:
    changes = changed(dict.fromkeys(now.settings) | before.settings, now.settings, _option)
    if now.data_checksum is None:
        return changes
    if before.data_checksum == now.data_checksum:
        return [change for change in changes if change.setting != "data"]
    if any(change.setting == "data" for change in changes):
        return changes
    return [Change("data", f"--data is still {shown(now.settings['data'])}, but its contents have changed"), *changes]


def _option(setting: str) -> str:
    return f"--{setting.replace('_', '-')}"
