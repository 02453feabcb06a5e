"""From LLVM text to machine code, and from machine code to addresses that can be called."""

import contextlib
import ctypes
import functools
import itertools
import weakref
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import llvmlite
import llvmlite.binding as llvm
from llvmlite.binding import ffi

from wholestep._backends.cpu.processor import Processor, host
from wholestep._base.forks import delay_forks

VERSION = f"llvmlite {llvmlite.__version__}, LLVM {llvm.llvm_version_info}"
_serials = itertools.count()
# These passes take half of LLVM's time. The printer reduces the strength of addresses itself, a processor that runs
# instructions out of order gains nothing from a second scheduling, and the others find nothing to do in our text.
_SKIPPED_PASSES = ("lsr", "post-ra", "constant-hoisting", "mergeicmps", "partial-libcall-inlining")
# This holds an entry for each block of `skipping_passes` that is running.
_skipping: list[None] = []
# A machine takes a millisecond to make, and serves one thread at a time.
_idle_machines: dict[Processor, list[Any]] = {}

# A child that is forked while another thread is inside LLVM would find LLVM's own locks taken for ever.
delay_forks(ffi.lib._lock._lock)


def object_code(source: str, processor: Processor, *, concurrent: bool = False) -> bytes:
    """The text is already vectorised and in SSA form, so only code generation runs, in a quarter of the time.

    If `concurrent`, other threads can use LLVM meanwhile, and it is for the caller to keep the process from forking.
    """
    with _parsed(source, processor) as module, skipping_passes():
        if not concurrent:
            return bytes(_machine(processor).emit_object(module))
        # llvmlite holds one lock over every call. LLVM needs none between threads with their own contexts and machines.
        emit = ffi.lib.LLVMPY_TargetMachineEmitToMemory._cfn
        with _own_machine(processor) as machine, ffi.OutputString() as error:
            if not (buffer := emit(machine, module, True, error)):
                raise RuntimeError(str(error))
    try:
        return ctypes.string_at(ffi.lib.LLVMPY_GetBufferStart(buffer), ffi.lib.LLVMPY_GetBufferSize(buffer))
    finally:
        ffi.lib.LLVMPY_DisposeMemoryBuffer(buffer)


def linked_object_code(sources: Sequence[str], processor: Processor, exported: Collection[str]) -> bytes:
    """One object file from several modules, with no global symbol but those in `exported`."""
    context = _new_context()
    with _parsed(sources[0], processor, context) as module, skipping_passes():
        for source in sources[1:]:
            module.link_in(_parsed(source, processor, context))
        for symbol in (*module.functions, *module.global_variables):
            if symbol.name not in exported and not symbol.is_declaration:
                symbol.linkage = "internal"
        return bytes(_machine(processor).emit_object(module))


def assembly(source: str, processor: Processor) -> str:
    with _parsed(source, processor) as module, skipping_passes():
        return str(_machine(processor).emit_assembly(module))


class Library:
    """Object files, linked together in this process's memory, for as long as this object lives."""

    def __init__(self, objects: Sequence[bytes], *symbols: str) -> None:
        link = _link_with_mcjit if host().uses_mcjit else _link_with_orc
        self._owner, self._addresses = link(objects, symbols)
        # In a reference cycle, Python could otherwise free an engine's LLVM context before the engine.
        weakref.finalize(self, self._owner.close).atexit = False

    def __getitem__(self, symbol: str) -> int:
        return self._addresses[symbol]

    def keep_for_ever(self) -> None:
        """For code that threads are still running when Python exits."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))


def _link_with_orc(objects: Sequence[bytes], symbols: Sequence[str]) -> tuple[Any, dict[str, int]]:
    """The object that owns the linked code, and the address of each symbol."""
    builder = llvm.JITLibraryBuilder().add_current_process()
    for code in objects:
        builder.add_object_img(code)
    for symbol in symbols:
        builder.export_symbol(symbol)
    tracker = builder.link(_orc(), f"wholestep{next(_serials)}")
    return tracker, {symbol: int(tracker[symbol]) for symbol in symbols}


@functools.cache
def _orc() -> Any:
    linker = llvm.create_lljit_compiler(_machine(host()), use_jit_link=True)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(linker))  # it must outlive every library
    return linker


def _link_with_mcjit(objects: Sequence[bytes], symbols: Sequence[str]) -> tuple[Any, dict[str, int]]:
    engine = llvm.create_mcjit_compiler(_parsed("", host()), _new_machine(host()))  # it owns both of these
    for code in objects:
        engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return engine, {symbol: int(engine.get_global_value_address(symbol)) for symbol in symbols}


@contextlib.contextmanager
def skipping_passes() -> Iterator[None]:
    """LLVM's options belong to the process, which may use Numba too. So the last thread to leave puts them back."""

    def set_options(value: int) -> None:
        for name in _SKIPPED_PASSES if not _skipping else ():
            llvm.set_option("wholestep", f"-disable-{name}={value}")

    with ffi.lib._lock:
        set_options(1)
        _skipping.append(None)
    try:
        yield
    finally:
        with ffi.lib._lock:
            _skipping.pop()
            set_options(0)


@contextlib.contextmanager
def _own_machine(processor: Processor) -> Iterator[Any]:
    with ffi.lib._lock:
        idle = _idle_machines.setdefault(processor, [])
        machine = idle.pop() if idle else _new_machine(processor)
    yield machine
    idle.append(machine)


def _parsed(source: str, processor: Processor, context: Any = None) -> Any:
    header = f'target triple = "{processor.triple}"\ntarget datalayout = "{_machine(processor).target_data}"\n'
    # A context that every module shared would never shrink.
    module = llvm.parse_assembly(header + source, context or _new_context())
    module.verify()
    return module


def _new_context() -> Any:
    """Our text has opaque pointers. llvmlite 0.44 makes them optional, and Numba needs them off in its own contexts."""
    if llvm.llvm_version_info[0] == 15:
        return llvm.ContextRef(ffi.lib.LLVMPY_ContextCreate(True))
    return llvm.create_context()


@functools.cache
def _machine(processor: Processor) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()
    return _new_machine(processor)


def _new_machine(processor: Processor) -> Any:
    # MCJIT may place the sections of a program too far apart for relative addresses.
    reloc, codemodel = ("static", "large") if processor.uses_mcjit else ("pic", "small")
    return llvm.Target.from_triple(processor.triple).create_target_machine(
        cpu=processor.cpu, features=processor.features, opt=2, reloc=reloc, codemodel=codemodel
    )
