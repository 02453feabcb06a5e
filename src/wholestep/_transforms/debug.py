"""`ws.debug`: a block in which compiled functions show their work."""

import contextlib
import dataclasses
import io
import os
import re
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from wholestep._backends.interface import Storage
from wholestep._base.errors import ArgumentError, StorageError
from wholestep._base.options import check_bools
from wholestep._graph.text import graph_text
from wholestep._transforms.inspection.calls import TracedCall, traced_call
from wholestep._transforms.inspection.explanation import Explanation
from wholestep._transforms.inspection.stepping import Intermediate, Stepper
from wholestep._transforms.jit import Jitted, evaluating

_SUFFIXES = {
    "cpu": {"source": "ll", "assembly": "s"},
    "cuda": {"source": "cu", "assembly": "ptx"},
    "metal": {"source": "wgsl"},
    "vulkan": {"source": "wgsl"},
}


@dataclasses.dataclass(frozen=True)
class Findings:
    """What a `debug` block has gathered so far."""

    values: list[Intermediate]  # with `keep`, the result of every operation, in order
    files: list[Path]  # with `folder`, what was written


@contextlib.contextmanager
def debug(
    *,
    nans: bool = False,
    trace: bool | TextIO = False,
    keep: bool = False,
    folder: str | os.PathLike[str] | None = None,
) -> Iterator[Findings]:
    """Look inside every jitted function that this thread calls in a `with` block.

    `nans`, `trace` and `keep` run the functions in the interpreter, whatever their device, so they are slow. Code
    outside `jit` is not watched, and a block that calls no jitted function ends with a warning.

    Args:
        nans: Whether to stop at the first NaN or infinity. Donated arguments are then left as they were.
        trace: True to print each operation and its result, or an open text file to write them to.
        keep: Whether to gather the result of each operation.
        folder: A folder that gets the text of each level of each program.

    Returns:
        A context manager. The object that it gives has the gathered results in `values`, and the written paths in
        `files`.

    Raises:
        NonFiniteError: With `nans`, a value is not finite. The message names the operation, the pass and your line.

    Example:
        >>> with ws.debug(nans=True):
        ...     ws.jit(ws.log)(ws.asarray([1.0, -1.0]))
        Traceback (most recent call last):
        wholestep.NonFiniteError: ...
    """
    check_bools("debug", nans=nans, keep=keep)
    if not (nans or trace or keep or folder is not None):
        raise ArgumentError("debug has nothing to do. Pass nans=True, trace=True, keep=True or a folder.")
    if not (isinstance(trace, bool) or hasattr(trace, "write")) or isinstance(trace, io.RawIOBase | io.BufferedIOBase):
        raise ArgumentError(f"debug takes True or an open text file for `trace`, got {trace!r}.")
    if not (folder is None or isinstance(folder, str | os.PathLike)):
        raise ArgumentError(f'debug takes a path for `folder`, such as "generated". Got {folder!r}.')
    findings, was_called = Findings([], []), False
    files = None if folder is None else _Files(Path(folder), findings.files)

    def say(text: object) -> None:
        if trace:
            print(text, file=sys.stdout if isinstance(trace, bool) else trace)

    def report(result: Intermediate) -> None:
        say(f"  {result}")
        if keep:  # it may be a view of an argument, which a later call could overwrite
            findings.values.append(dataclasses.replace(result, value=result.value.copy()))

    def evaluator(function: Jitted[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Storage] | None:
        nonlocal was_called
        was_called = True
        call = traced_call("debug", function, args, kwargs)
        if files:
            files.write(call)
        if not (nans or trace or keep):
            return None
        say(f"{call.name}({', '.join(f'v{n}: {name}' for n, name in enumerate(call.input_names))}):")
        results = Stepper(call, report if trace or keep else None, nans=nans).run()
        return [call.backend.upload(np.array(result, order="C")) for result in results]

    with evaluating(evaluator):
        yield findings
    if not was_called:
        warnings.warn(
            "debug saw nothing, since this thread called no jitted function in the block. "
            "Put ws.jit round the whole computation, outside any grad or vmap.",
            stacklevel=3,
        )


class _Files:
    """Writes each program once, as NAME.LEVEL.SUFFIX. A later one of the same name is NAME-2, and so on."""

    def __init__(self, folder: Path, written: list[Path]) -> None:
        self._folder = folder
        self._written = written
        self._programs: dict[str, set[tuple[str, str]]] = {}
        with self._errors():
            folder.mkdir(parents=True, exist_ok=True)

    def write(self, call: TracedCall) -> None:
        stem = re.sub(r"\W", "", call.name)[:100] or "function"
        seen = self._programs.setdefault(stem, set())
        if (program := (call.backend.name, graph_text(call.graph, origins=True))) in seen:
            return
        seen.add(program)
        explanation, suffixes = Explanation(call), _SUFFIXES.get(call.backend.name.partition(":")[0], {})
        for level in explanation.levels:
            path = self._folder / f"{stem}{f'-{len(seen)}' * (len(seen) > 1)}.{level}.{suffixes.get(level, 'txt')}"
            text = getattr(explanation, level)
            with self._errors():
                path.write_text(text + "\n", encoding="utf-8")
            self._written.append(path)

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StorageError(
                f"debug cannot write to {self._folder}: {error.strerror}. Choose another folder."
            ) from None
