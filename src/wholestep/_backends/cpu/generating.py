"""Generating a program's machine code in parts, on every core, while its later kernels are still being printed.

Each part is one object file. A kernel is named after its text, so a part that an earlier program of this process
generated serves every later program that has one of its kernels. Parts also go to the disk cache, where they
serve a script that is run again after an edit. A small program has just one part.
"""

import collections
import contextlib
import functools
import sys
import threading
import zlib
from collections.abc import Iterator, Sequence

from wholestep._backends import cache
from wholestep._backends.cpu import native
from wholestep._backends.cpu.printer import Function, module_text
from wholestep._backends.cpu.processor import Processor
from wholestep._base import progress
from wholestep._base.forks import delay_forks, new_lock
from wholestep._base.settings import get_num_threads
from wholestep._base.system import return_freed_memory

# A part has about this many lines. LLVM takes a tenth of a second for them, and a few milliseconds to begin a part.
_LINES_PER_PART = 1000
# Python cannot print parts fast enough for more threads than this.
_MAX_THREADS = 8
# A thread needs the GIL dozens of times for one part. Python's usual 5 ms would keep it waiting more than it works.
_SWITCH_INTERVAL_SECONDS = 0.0002
# `_generated` is cleared when it has more kernels than this. Each takes a few kilobytes.
_MAX_REMEMBERED_KERNELS = 4096

# The object file that defines each kernel. No kernel is in two, so any of these files can be linked together.
_generated: dict[tuple[Processor, str], bytes] = {}
# Its holder may have threads inside LLVM, whose own locks a forked child would find taken for ever.
_generating = new_lock()
delay_forks(_generating)


class _Part:
    def __init__(self, source: str, kernels: Sequence[str]) -> None:
        self.source, self.kernels = source, kernels
        self.code = b""


class Generator:
    """Takes a program's kernels one at a time, and then the rest of its text. Get one from `generating`."""

    def __init__(self, processor: Processor) -> None:
        self._processor = processor
        self._reused: dict[bytes, None] = {}
        self._elsewhere: list[Function] = []  # the kernels that the last part only declares
        self._collected: list[Function] = []
        self._parts: list[_Part] = []
        self._waiting: collections.deque[_Part] = collections.deque()
        self._helpers: list[threading.Thread] = []
        self._errors: list[Exception] = []

    def add(self, kernel: Function) -> None:
        if code := _generated.get((self._processor, kernel.name)):
            self._reused[code] = None
            self._elsewhere.append(kernel)
            return
        self._collected.append(kernel)
        if _ends_part(self._collected):
            self._end_part()

    def finish(self, callers: str) -> list[bytes]:
        """The program's object files, given the text of the functions that call its kernels."""
        if self._collected and self._elsewhere:  # In the last part, they could serve no other program.
            self._end_part()
        self._begin(_Part(callers + module_text(internal=self._collected, imported=self._elsewhere), ()))
        self._work()
        self.stop()
        if self._errors:
            raise self._errors[0]
        _generated.update({(self._processor, name): part.code for part in self._parts for name in part.kernels})
        return [*self._reused, *(part.code for part in self._parts)]

    def stop(self) -> None:
        """Drop the parts that have not been begun, and wait for the others."""
        self._waiting.clear()
        for helper in self._helpers:
            helper.join()

    def _end_part(self) -> None:
        self._begin(_Part(module_text(exported=self._collected), [function.name for function in self._collected]))
        self._elsewhere += self._collected
        self._collected = []
        self._start_helper()

    def _begin(self, part: _Part) -> None:
        self._parts.append(part)
        self._waiting.append(part)

    def _start_helper(self) -> None:
        self._helpers = [helper for helper in self._helpers if helper.is_alive()]
        if len(self._helpers) + 1 < min(get_num_threads(), _MAX_THREADS):
            helper = threading.Thread(target=self._work, name="wholestep-llvm", daemon=False)
            with contextlib.suppress(RuntimeError):  # no more threads can be started, so the caller does the work
                helper.start()
                self._helpers.append(helper)

    def _work(self) -> None:
        while not self._errors:
            try:
                part = self._waiting.popleft()
            except IndexError:
                return
            progress.report(f"machine code, part {len(self._parts) - len(self._waiting)} of {len(self._parts)}")
            try:
                part.code, part.source = self._object_code(part), ""
            except Exception as error:
                self._errors.append(error)

    def _object_code(self, part: _Part) -> bytes:
        generate = functools.partial(native.object_code, part.source, self._processor, concurrent=True)
        if not part.kernels:  # it is the last part, which serves no other program
            return generate()
        return cache.fetch(["cpu part", repr(self._processor), native.VERSION, part.source], generate)


def _ends_part(kernels: Sequence[Function]) -> bool:
    """Whether to end a part after these. The last one's digest decides, so an edit moves only the ends close to it."""
    lines = sum(kernel.lines for kernel in kernels)
    is_drawn = zlib.crc32(kernels[-1].name.encode()) % _LINES_PER_PART < 2 * kernels[-1].lines
    return lines >= (_LINES_PER_PART // 2 if is_drawn else 2 * _LINES_PER_PART)


@contextlib.contextmanager
def generating(processor: Processor) -> Iterator[Generator]:
    with _generating, native.skipping_passes():
        if len(_generated) > _MAX_REMEMBERED_KERNELS:
            _generated.clear()
        generator, usual_interval = Generator(processor), sys.getswitchinterval()
        sys.setswitchinterval(min(usual_interval, _SWITCH_INTERVAL_SECONDS))
        try:
            yield generator
        finally:
            sys.setswitchinterval(usual_interval)
            generator.stop()
    return_freed_memory()  # LLVM has freed megabytes
