"""Refusing to resume a folder under other settings. The trainer and the command each name their own settings."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from wholestep._base.errors import ArgumentError, DTypeError
from wholestep.train._folder import CheckpointInfo
from wholestep.train._plain import to_json

_MAX_LISTED = 20
_MAX_SHOWN_CHARACTERS = 200


class Change(NamedTuple):
    setting: str  # a dotted name
    text: str  # a clause for the error

    @property
    def option(self) -> str:
        """The shortest name that `allow_changes` takes for it."""
        return "learning_rate" if self.setting.endswith("learning_rate") else self.setting.partition(".")[0]

    def is_among(self, names: Iterable[str]) -> bool:
        """Whether the setting is one of `names`, or has one among its dotted parts."""
        return any(f".{name}." in f".{self.setting}." for name in names)


def allowed_changes(value: Any, owner: str) -> tuple[str, ...] | bool:
    """The option `allow_changes` as True, or as the names that it gives."""
    if isinstance(value, bool):
        return value or ()
    names = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
    if not all(isinstance(name, str) for name in names):
        raise DTypeError(f'{owner}: allow_changes is True, or names such as ["learning_rate"], got {value!r}.')
    return names


def changed(before: Mapping[str, Any], now: Mapping[str, Any], spell: Callable[[str], str] = str) -> list[Change]:
    """A change for each setting that both have, with different values. `spell` gives a setting as the user types it."""
    return [
        Change(name, f"{spell(name)} was {shown(before[name])}, and is now {shown(value)}")
        for name, value in now.items()
        if name in before and to_json(before[name], name) != to_json(value, name)  # in JSON, NaN equals NaN
    ]


def shortened(setting: str, length: int, reached: int, spell: Callable[[str], str] = str) -> list[Change]:
    """A change if a run is asked to end before the point that its checkpoint has reached."""
    text = f"{spell(setting)} is {length:,}, but training has already reached {reached:,}"
    return [Change(setting, text)] if length < reached else []


def require_unchanged(subject: str, info: CheckpointInfo, changes: Sequence[Change], remedy: str) -> None:
    """Raise an ArgumentError that lists the changes, if there are any."""
    if changes:
        lines = [f"{subject} contradicts the checkpoint of step {info.step:,} in {info.path.parent}:"]
        lines += [f"  {change.text}" for change in changes[:_MAX_LISTED]]
        lines += [f"  and {len(changes) - _MAX_LISTED:,} more"] * (len(changes) > _MAX_LISTED)
        raise ArgumentError("\n".join([*lines, remedy]))


def shown(value: Any) -> str:
    text = "not given" if value is None else " ".join(map(str, value)) if isinstance(value, list) else str(value)
    return text if len(text) <= _MAX_SHOWN_CHARACTERS else f"{text[:_MAX_SHOWN_CHARACTERS]}..."
