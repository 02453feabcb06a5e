"""Where a run came from: the command, the code, the packages and the machine."""

import contextlib
import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from wholestep.track._secrets import redact_here

_PARTS = {"git": {"commit", "branch", "dirty"}, "hardware": {"cpu", "cores", "memory_bytes", "gpus"}}
_FIELDS = {"command", "cwd", "host", "pid", "python", "system", "packages", "env", *_PARTS}


def provenance(env: Iterable[str]) -> dict[str, Any]:
    """The facts about this process. Of the environment, only the variables named in `env` are read."""
    import psutil

    try:
        folder = os.getcwd()
    except OSError:
        folder = None
    return {
        "command": redact_here(sys.orig_argv),
        "cwd": folder,
        "host": platform.node(),
        "pid": os.getpid(),
        "git": _git(),
        "python": platform.python_version(),
        "system": f"{platform.system()} {platform.release()} {platform.machine()}",
        "hardware": {
            "cpu": _cpu_name(),
            "cores": os.cpu_count(),
            "memory_bytes": psutil.virtual_memory().total,
            "gpus": [],
        },
        "packages": _packages(),
        "env": redact_here({name: os.environ.get(name) for name in env}),
    }


def is_whole(facts: dict[str, Any]) -> bool:
    """Whether stored facts have every field that `provenance` gives."""
    return facts.keys() >= _FIELDS and all(facts[part].keys() >= keys for part, keys in _PARTS.items() if facts[part])


def output_of(*command: str) -> str | None:
    """What a command prints, or None if it is absent, fails or hangs."""
    if not shutil.which(command[0]):
        return None  # Trying to run it would make a child process, which the program's own `os.wait` could find.
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=5, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout.decode(errors="replace")


def _git() -> dict[str, Any] | None:
    """The working folder's repository. It is dirty if a tracked file differs from the commit."""
    status = output_of("git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "--untracked-files=no")
    if status is None:
        return None
    lines = status.splitlines()
    headers = dict(line[2:].split(" ", 1) for line in lines if line.startswith("# "))
    commit, branch = headers.get("branch.oid"), headers.get("branch.head")
    return {
        "commit": None if commit == "(initial)" else commit,
        "branch": None if branch == "(detached)" else branch,
        "dirty": len(lines) > len(headers),
    }


def _cpu_name() -> str:
    if sys.platform == "darwin":
        return (output_of("sysctl", "-n", "machdep.cpu.brand_string") or platform.machine()).strip()
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as lines:
        for line in lines:
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def _packages() -> dict[str, str]:
    """Every installed package's version, from the names of the metadata folders: opening each would slow start-up."""
    versions: dict[str, str] = {}
    for folder in sys.path:
        with contextlib.suppress(OSError):
            for entry in os.listdir(folder or "."):
                if entry.endswith((".dist-info", ".egg-info")) and "-" in entry:
                    name, version, *_ = Path(entry).stem.split("-")
                    versions.setdefault(name.lower().replace("_", "-"), version)
    return dict(sorted(versions.items()))
