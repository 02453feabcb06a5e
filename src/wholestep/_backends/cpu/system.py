"""LLVM text for what native code needs from the processor and the operating system, under one set of names."""

import re

from wholestep._backends.cpu.processor import Processor

_CLOCK_MONOTONIC = {"linux": 1, "darwin": 6}


def mode_functions(processor: Processor) -> str:
    """`@flush()` makes subnormal numbers count as zero, and returns the mode for `@restore` to bring back."""
    if processor.is_x86:
        return """
declare void @llvm.x86.sse.stmxcsr(ptr)
declare void @llvm.x86.sse.ldmxcsr(ptr)
define internal void @restore(i64 %mode) nounwind {
  %cell = alloca i64
  store i64 %mode, ptr %cell
  call void @llvm.x86.sse.ldmxcsr(ptr %cell)
  ret void
}
define internal i64 @flush() nounwind {
  %cell = alloca i64
  store i64 0, ptr %cell
  call void @llvm.x86.sse.stmxcsr(ptr %cell)
  %mode = load i64, ptr %cell
  call void @restore(i64 40896) ; 0x9FC0: flush to zero, round to nearest, no traps
  ret i64 %mode
}
define internal void @relax() nounwind {
  call void @llvm.x86.sse2.pause()
  ret void
}
declare void @llvm.x86.sse2.pause()
"""
    return """
declare i64 @llvm.aarch64.get.fpcr()
declare void @llvm.aarch64.set.fpcr(i64)
declare void @llvm.aarch64.isb(i32)
define internal void @restore(i64 %mode) nounwind {
  call void @llvm.aarch64.set.fpcr(i64 %mode)
  ret void
}
define internal i64 @flush() nounwind {
  %mode = call i64 @llvm.aarch64.get.fpcr()
  call void @restore(i64 16777216) ; bit 24: flush to zero, round to nearest, no traps
  ret i64 %mode
}
define internal void @relax() nounwind {
  call void @llvm.aarch64.isb(i32 15)
  ret void
}
"""


def clock_function(processor: Processor) -> str:
    """`@now()` reads a clock that never goes back, in nanoseconds."""
    if processor.system == "windows":
        return """
declare i32 @QueryPerformanceCounter(ptr)
declare i32 @QueryPerformanceFrequency(ptr)
define internal i64 @now() nounwind {
  %cell = alloca i64
  call i32 @QueryPerformanceCounter(ptr %cell)
  %ticks = load i64, ptr %cell
  call i32 @QueryPerformanceFrequency(ptr %cell)
  %rate = load i64, ptr %cell
  %seconds = udiv i64 %ticks, %rate
  %rest = urem i64 %ticks, %rate
  %scaled = mul i64 %rest, 1000000000
  %nanoseconds = udiv i64 %scaled, %rate
  %whole = mul i64 %seconds, 1000000000
  %now = add i64 %whole, %nanoseconds
  ret i64 %now
}
"""
    return f"""
declare i32 @clock_gettime(i32, ptr)
define internal i64 @now() nounwind {{
  %time = alloca [2 x i64]
  call i32 @clock_gettime(i32 {_CLOCK_MONOTONIC[processor.system]}, ptr %time)
  %seconds = load i64, ptr %time
  %nanoseconds.at = getelementptr i64, ptr %time, i64 1
  %nanoseconds = load i64, ptr %nanoseconds.at
  %whole = mul i64 %seconds, 1000000000
  %now = add i64 %whole, %nanoseconds
  ret i64 %now
}}
"""


# For each of our functions on threads: its parameters, and the call that it makes on POSIX and on Windows.
_THREADS = {
    "new.mutex": ("ptr %mutex", "pthread_mutex_init(ptr %mutex, ptr null)", "InitializeSRWLock(ptr %mutex)"),
    "lock": ("ptr %mutex", "pthread_mutex_lock(ptr %mutex)", "AcquireSRWLockExclusive(ptr %mutex)"),
    "unlock": ("ptr %mutex", "pthread_mutex_unlock(ptr %mutex)", "ReleaseSRWLockExclusive(ptr %mutex)"),
    "new.condition": (
        "ptr %signal",
        "pthread_cond_init(ptr %signal, ptr null)",
        "InitializeConditionVariable(ptr %signal)",
    ),
    "wait": (
        "ptr %signal, ptr %mutex",
        "pthread_cond_wait(ptr %signal, ptr %mutex)",
        "SleepConditionVariableSRW(ptr %signal, ptr %mutex, i32 -1, i32 0)",
    ),
    "wake.all": ("ptr %signal", "pthread_cond_broadcast(ptr %signal)", "WakeAllConditionVariable(ptr %signal)"),
    "offer.core": ("", "sched_yield()", "SwitchToThread()"),
    "new.thread": (
        "ptr %handle, ptr %function, ptr %argument",
        "pthread_create(ptr %handle, ptr null, ptr %function, ptr %argument)",
        "CreateThread(ptr null, i64 0, ptr %function, ptr %argument, i32 0, ptr null)",
    ),
}


def thread_functions(processor: Processor) -> str:
    """The functions in `_THREADS`. They report no failure: if a worker does not start, the others do its tasks."""
    parts = []
    for name, (parameters, on_posix, on_windows) in _THREADS.items():
        call = on_windows if processor.system == "windows" else on_posix
        types = re.sub(r"(ptr|i32|i64) [^,)]+", r"\1", call)
        parts.append(f"declare void @{types}")
        parts.append(f"define internal void @{name}({parameters}) nounwind {{\n  call void @{call}\n  ret void\n}}")
    return "\n".join(parts)
