"""From LLVM text to machine code, and from machine code to addresses that can be called."""

import ctypes
import functools
import itertools
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from wholestep._backends.cpu.processor import Processor, host
from wholestep._base.forks import delay_forks

VERSION = f"llvmlite {llvmlite.__version__}, LLVM {llvm.llvm_version_info}"
_serials = itertools.count()

# A child that is forked while another thread is inside LLVM would find LLVM's own locks taken for ever.
delay_forks(llvm.ffi.lib._lock._lock)


def object_code(source: str, processor: Processor) -> bytes:
    """The text is already vectorised and in SSA form, so only code generation runs, in a quarter of the time."""
    with _parsed(source, processor) as module:
        code = bytes(_machine(processor).emit_object(module))
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)  # glibc would keep the megabytes that LLVM has just freed
    return code


def assembly(source: str, processor: Processor) -> str:
    with _parsed(source, processor) as module:
        return str(_machine(processor).emit_assembly(module))


class Library:
    """Object code in this process's memory, for as long as this object lives."""

    def __init__(self, code: bytes, *symbols: str) -> None:
        builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
        for symbol in symbols:
            builder.export_symbol(symbol)
        self._tracker = builder.link(_linker(), f"wholestep{next(_serials)}")

    def __getitem__(self, symbol: str) -> int:
        return int(self._tracker[symbol])

    def keep_for_ever(self) -> None:
        """For code that threads are still running when Python exits."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))


def _parsed(source: str, processor: Processor) -> Any:
    header = f'target triple = "{processor.triple}"\ntarget datalayout = "{_machine(processor).target_data}"\n'
    module = llvm.parse_assembly(header + source, llvm.create_context())  # a shared context would never shrink
    module.verify()
    return module


@functools.cache
def _machine(processor: Processor) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()
    return llvm.Target.from_triple(processor.triple).create_target_machine(
        cpu=processor.cpu, features=processor.features, opt=2, reloc="pic", codemodel="small"
    )


@functools.cache
def _linker() -> Any:
    linker = llvm.create_lljit_compiler(_machine(host()), use_jit_link=True)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(linker))  # it must outlive every library
    return linker
