"""How values are put into words, for the commands and for `watch`."""

import json
import math
import re
import shlex
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from typing import Any

from wholestep._base.text import printable

STATUS_COLORS = {
    "running": "bold cyan",
    "finished": "green",
    "failed": "red",
    "killed": "yellow",
    "crashed": "red",
    "damaged": "magenta",
}

_MAIN_PACKAGES = ("wholestep", "numpy", "llvmlite", "torch", "jax", "tensorflow")


def shown(value: Any, *, digits: int | None = 4) -> str:
    """Any stored value on one safe line. A float gets at least `digits` significant digits, or with None all."""
    if value is None:
        return ""
    if isinstance(value, str):
        return printable(value)
    if isinstance(value, datetime):
        return value.astimezone().strftime("%Y-%m-%d %H:%M:%S")
    if isinstance(value, float):
        if digits is None or not math.isfinite(value):
            return repr(value)
        return f"{value:.0f}" if 10**digits <= abs(value) + 0.5 < 1e10 else f"{value:.{digits}g}"
    return printable(json.dumps(value, ensure_ascii=False))


def setting(value: Any) -> str:
    """A parameter's value, exactly."""
    return "null" if value is None else shown(value, digits=None)


def duration(seconds: float) -> str:
    minutes, second = divmod(int(seconds), 60)
    hours, minute = divmod(minutes, 60)
    if hours:
        return f"{hours}h {minute:02}m"
    return f"{minute}m {second:02}s" if minute else f"{second}s" if second >= 10 else f"{seconds:.1f}s"


def ago(moment: datetime) -> str:
    seconds = (datetime.now(UTC) - moment).total_seconds()
    if seconds >= 30 * 86400:
        return moment.astimezone().strftime("%Y-%m-%d")
    size, unit = next((pair for pair in ((86400, "d"), (3600, "h"), (60, "m")) if seconds >= pair[0]), (1, "s"))
    return f"{max(0, int(seconds // size))}{unit} ago"


def size(count: float) -> str:
    for unit, scale in (("TiB", 2**40), ("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count:.0f} B"


def flatten(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings by dotted path."""
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) and value else {prefix + key: value}
    return flat


def side_by_side(params: Iterable[Mapping[str, Any]]) -> dict[str, list[Any]]:
    """Each parameter's value in each run, or `...` where a run does not have it."""
    flat = [flatten(one) for one in params]
    return {key: [one.get(key, ...) for one in flat] for key in dict.fromkeys(key for one in flat for key in one)}


def differ(values: list[Any]) -> bool:
    # By their text, so that NaN equals NaN, and True is not 1.
    return len({repr(value) for value in values}) > 1


def by_interest(keys: Iterable[str]) -> list[str]:
    """Metric keys with results first and housekeeping last, otherwise in the order given."""

    def rank(key: str) -> int:
        if key.startswith("system/"):
            return 4
        if key in ("epoch", "step"):
            return 3
        if key.startswith("perf/"):
            return 2
        return 0 if is_result(key) else 1

    return sorted(dict.fromkeys(keys), key=rank)


def is_result(key: str) -> bool:
    return key.endswith(("loss", "loss_avg", "acc", "accuracy")) or is_held_out(key)


def is_held_out(key: str) -> bool:
    return re.match(r"(val|valid|validation|test|eval)[/_.]", key) is not None


def provenance_lines(facts: Mapping[str, Any], *, all_packages: bool = False) -> dict[str, str]:
    """A run's provenance as labelled lines."""
    if not facts:
        return {}
    git, hardware, packages = facts["git"], facts["hardware"], facts["packages"]
    chosen = [name for name in _MAIN_PACKAGES if name in packages]
    chosen += [name for name in packages if all_packages and name not in _MAIN_PACKAGES]
    lines = {
        "command": shlex.join(facts["command"]),
        "folder": facts["cwd"] or "",
        "host": f"{facts['host']} (pid {facts['pid']})",
        "git": git and f"{git['commit'] or 'no commit'} on {git['branch'] or 'no branch'}{', dirty' * git['dirty']}",
        "system": f"{facts['system']}, Python {facts['python']}",
        "cpu": f"{hardware['cpu']}, {hardware['cores']} cores, {size(hardware['memory_bytes'])}",
        "gpus": ", ".join(hardware["gpus"]),
        **{f"${name}": "(not set)" if value is None else value or '""' for name, value in facts["env"].items()},
        "packages": ", ".join(f"{name} {packages[name]}" for name in chosen),
    }
    return {printable(label): printable(line) for label, line in lines.items() if line}
