"""The persistent threads that share out a kernel's tasks.

The caller posts a job, works on it too, and then waits only for those workers that joined in. So a worker that is
asleep or has lost its core delays nobody. Each thread starts on its own contiguous range of the tasks, which keeps the
same rows on the same core from kernel to kernel, and then takes from the far end of the others' ranges.

The word `state` holds the job's number in its high half, a bit that says the job is open, and the count of workers
inside it. An idle worker spins on it, now and then offers its core to other processes, and soon sleeps.
"""

import ctypes
import functools
from collections.abc import Callable

import numpy as np

from wholestep._backends import cache
from wholestep._backends.cpu import native, system
from wholestep._backends.cpu.processor import Processor, host
from wholestep._base.forks import new_lock
from wholestep._base.system import at_fork, signals_blocked

# The offsets of a pool's fields, in bytes. Whatever different threads write lies on different cache lines.
_RUN, THREADS, _STARTED = 0, 8, 16
HAS_WORKERS, DISMISSED = 24, 32  # only a pool that borrows its workers sets these
_BUSY = 128
_SLEEPERS = 256
_STATE, _JOB = 384, 392
_MUTEX, _CONDITION = 512, 640
_RANGES = 768
_RANGE_BYTES = 128
_OPEN = 1 << 31
# A waiting thread offers its core to other processes after this many spins, which take a few microseconds. On macOS
# that lowers its priority for many milliseconds, so there it does so only once a wait has become long.
_SPINS_PER_YIELD = {"linux": 2**7, "windows": 2**7, "darwin": 2**15}
# A worker with nothing to do sleeps after this long. A millisecond covers the gap between two steps. On macOS it
# sleeps before it would first yield.
_IDLE_NANOSECONDS = {"linux": 1_000_000, "windows": 1_000_000, "darwin": 200_000}
_SPINS_PER_CLOCK_READ = 2**7
_ON_POOL = ctypes.CFUNCTYPE(None, ctypes.c_void_p)

_pools: dict[int, np.ndarray] = {}
_lock = new_lock()


def source(processor: Processor) -> str:
    """`@prepare`, `@add_worker` and `@run`. A job is (function, addresses, slots, local memory, its bytes a thread)."""
    spins, idle_nanoseconds = _SPINS_PER_YIELD[processor.system], _IDLE_NANOSECONDS[processor.system]
    return f"""{system.mode_functions(processor)}{system.clock_function(processor)}{system.thread_functions(processor)}
%Job = type {{ ptr, ptr, ptr, ptr, i64 }}

; Run tasks until none is left. A range is one word: its next task in the low half, and its end in the high half.
define internal void @work(ptr %pool, i64 %self) nounwind {{
entry:
  %threads.at = getelementptr i8, ptr %pool, i64 {THREADS}
  %threads = load i64, ptr %threads.at
  %job.at = getelementptr i8, ptr %pool, i64 {_JOB}
  %job = load %Job, ptr %job.at
  %function = extractvalue %Job %job, 0
  %addresses = extractvalue %Job %job, 1
  %slots = extractvalue %Job %job, 2
  %locals = extractvalue %Job %job, 3
  %local.bytes = extractvalue %Job %job, 4
  %local.offset = mul i64 %self, %local.bytes
  %local = getelementptr i8, ptr %locals, i64 %local.offset
  %ranges = getelementptr i8, ptr %pool, i64 {_RANGES}
  br label %visit
visit:
  %distance = phi i64 [0, %entry], [%farther, %emptied]
  %own = icmp eq i64 %distance, 0
  %sum = add i64 %self, %distance
  %owner = urem i64 %sum, %threads
  %range.at = getelementptr [{_RANGE_BYTES} x i8], ptr %ranges, i64 %owner
  br label %look
look:
  %range = load atomic i64, ptr %range.at monotonic, align 8
  %next = and i64 %range, 4294967295
  %end = lshr i64 %range, 32
  %left = sub i64 %end, %next
  %some = icmp sgt i64 %left, 0
  br i1 %some, label %claim, label %emptied
claim:
  %rounded = add i64 %left, 3
  %count = lshr i64 %rounded, 2
  %front = add i64 %range, %count
  %count.high = shl i64 %count, 32
  %back = sub i64 %range, %count.high
  %rest = select i1 %own, i64 %front, i64 %back
  %attempt = cmpxchg ptr %range.at, i64 %range, i64 %rest monotonic monotonic
  %claimed = extractvalue {{ i64, i1 }} %attempt, 1
  br i1 %claimed, label %perform, label %look
perform:
  %stolen = sub i64 %end, %count
  %first = select i1 %own, i64 %next, i64 %stolen
  %last = add i64 %first, %count
  call void %function(ptr %addresses, ptr %slots, i64 %first, i64 %last, i64 0, ptr %local)
  br label %look
emptied:
  %farther = add i64 %distance, 1
  %more = icmp ult i64 %farther, %threads
  br i1 %more, label %visit, label %done
done:
  ret void
}}

define internal void @pause(i64 %attempts) nounwind {{
entry:
  %phase = urem i64 %attempts, {spins}
  %due = icmp eq i64 %phase, {spins - 1}
  br i1 %due, label %yield, label %spin
spin:
  call void @relax()
  ret void
yield:
  call void @offer.core()
  ret void
}}

define void @prepare(ptr %pool) nounwind {{
  %mutex = getelementptr i8, ptr %pool, i64 {_MUTEX}
  %condition = getelementptr i8, ptr %pool, i64 {_CONDITION}
  call void @new.mutex(ptr %mutex)
  call void @new.condition(ptr %condition)
  ret void
}}

define void @add_worker(ptr %pool) nounwind {{
  %handle = alloca ptr
  call void @new.thread(ptr %handle, ptr @worker, ptr %pool)
  ret void
}}

define internal void @wake.sleepers(ptr %pool) nounwind {{
entry:
  %sleepers.at = getelementptr i8, ptr %pool, i64 {_SLEEPERS}
  %sleepers = load atomic i64, ptr %sleepers.at seq_cst, align 8
  %awake = icmp eq i64 %sleepers, 0
  br i1 %awake, label %done, label %wake
wake:
  %mutex = getelementptr i8, ptr %pool, i64 {_MUTEX}
  %condition = getelementptr i8, ptr %pool, i64 {_CONDITION}
  call void @lock(ptr %mutex)
  store atomic i64 0, ptr %sleepers.at seq_cst, align 8
  call void @unlock(ptr %mutex)
  call void @wake.all(ptr %condition)
  br label %done
done:
  ret void
}}

; Make the workers return from `@serve`. The job's number changes, so that none of them falls asleep first.
define internal void @dismiss(ptr %pool) nounwind {{
  %dismissed = getelementptr i8, ptr %pool, i64 {DISMISSED}
  store atomic i64 1, ptr %dismissed seq_cst, align 8
  %state = getelementptr i8, ptr %pool, i64 {_STATE}
  atomicrmw add ptr %state, i64 {2**32} seq_cst
  call void @wake.sleepers(ptr %pool)
  ret void
}}

define void @run(ptr %pool, ptr %function, ptr %addresses, ptr %slots, i64 %tasks, ptr %locals, i64 %bytes) nounwind {{
entry:
  %busy = getelementptr i8, ptr %pool, i64 {_BUSY}
  %taken = atomicrmw xchg ptr %busy, i64 1 acquire
  %free = icmp eq i64 %taken, 0
  br i1 %free, label %post, label %alone
alone: ; another caller has the workers
  call void %function(ptr %addresses, ptr %slots, i64 0, i64 %tasks, i64 0, ptr %locals)
  ret void
post:
  %threads.at = getelementptr i8, ptr %pool, i64 {THREADS}
  %threads = load i64, ptr %threads.at
  %ranges = getelementptr i8, ptr %pool, i64 {_RANGES}
  br label %deal
deal:
  %thread = phi i64 [0, %post], [%following, %deal]
  %first = phi i64 [0, %post], [%end, %deal]
  %following = add i64 %thread, 1
  %scaled = mul i64 %tasks, %following
  %rounding = sub i64 %threads, 1
  %rounded = add i64 %scaled, %rounding
  %end = udiv i64 %rounded, %threads
  %end.high = shl i64 %end, 32
  %range = or i64 %end.high, %first
  %range.at = getelementptr [{_RANGE_BYTES} x i8], ptr %ranges, i64 %thread
  store atomic i64 %range, ptr %range.at monotonic, align 8
  %more = icmp ult i64 %following, %threads
  br i1 %more, label %deal, label %open
open:
  %job.0 = insertvalue %Job poison, ptr %function, 0
  %job.1 = insertvalue %Job %job.0, ptr %addresses, 1
  %job.2 = insertvalue %Job %job.1, ptr %slots, 2
  %job.3 = insertvalue %Job %job.2, ptr %locals, 3
  %job = insertvalue %Job %job.3, i64 %bytes, 4
  %job.at = getelementptr i8, ptr %pool, i64 {_JOB}
  store %Job %job, ptr %job.at
  %state = getelementptr i8, ptr %pool, i64 {_STATE}
  atomicrmw add ptr %state, i64 {2**32 + _OPEN} seq_cst
  call void @wake.sleepers(ptr %pool)
  call void @work(ptr %pool, i64 0)
  atomicrmw sub ptr %state, i64 {_OPEN} seq_cst
  br label %check
check:
  %attempts = phi i64 [0, %open], [%later, %wait]
  %now = load atomic i64, ptr %state acquire, align 8
  %inside = and i64 %now, {_OPEN - 1}
  %finished = icmp eq i64 %inside, 0
  br i1 %finished, label %done, label %wait
wait:
  call void @pause(i64 %attempts)
  %later = add i64 %attempts, 1
  br label %check
done:
  store atomic i64 0, ptr %busy release, align 8
  ret void
}}

define internal ptr @worker(ptr %pool) nounwind {{
  call i64 @flush()
  %started = getelementptr i8, ptr %pool, i64 {_STARTED}
  %earlier = atomicrmw add ptr %started, i64 1 monotonic
  %self = add i64 %earlier, 1
  call void @serve(ptr %pool, i64 %self)
  ret ptr null
}}

define internal void @serve(ptr %pool, i64 %self) nounwind {{
entry:
  %idle.since = alloca i64
  %dismissed.at = getelementptr i8, ptr %pool, i64 {DISMISSED}
  %state = getelementptr i8, ptr %pool, i64 {_STATE}
  %sleepers = getelementptr i8, ptr %pool, i64 {_SLEEPERS}
  %mutex = getelementptr i8, ptr %pool, i64 {_MUTEX}
  %condition = getelementptr i8, ptr %pool, i64 {_CONDITION}
  br label %look
look:
  %seen = phi i64 [0, %entry], [%seen, %join], [%job, %perform], [%job, %missed], [%seen, %wait], [%seen, %woken]
  %attempts = phi i64 [0, %entry], [0, %join], [0, %perform], [0, %missed], [%later, %wait], [0, %woken]
  %now = load atomic i64, ptr %state monotonic, align 8
  %job = lshr i64 %now, 32
  %new = icmp ne i64 %job, %seen
  br i1 %new, label %posted, label %idle
posted:
  %open.bit = and i64 %now, {_OPEN}
  %open = icmp ne i64 %open.bit, 0
  br i1 %open, label %join, label %missed
missed:
  br label %look
join:
  %joined = add i64 %now, 1
  %attempt = cmpxchg ptr %state, i64 %now, i64 %joined acquire monotonic
  %inside = extractvalue {{ i64, i1 }} %attempt, 1
  br i1 %inside, label %perform, label %look
perform:
  call void @work(ptr %pool, i64 %self)
  atomicrmw sub ptr %state, i64 1 release
  br label %look
idle:
  %dismissed = load atomic i64, ptr %dismissed.at acquire, align 8
  %stays = icmp eq i64 %dismissed, 0
  br i1 %stays, label %stay, label %leave
leave:
  ret void
stay:
  %phase = urem i64 %attempts, {_SPINS_PER_CLOCK_READ}
  %due = icmp eq i64 %phase, {_SPINS_PER_CLOCK_READ - 1}
  br i1 %due, label %time, label %wait
time:
  %clock = call i64 @now()
  %first = icmp ult i64 %attempts, {_SPINS_PER_CLOCK_READ}
  %stored = load i64, ptr %idle.since
  %since = select i1 %first, i64 %clock, i64 %stored
  store i64 %since, ptr %idle.since
  %waited = sub i64 %clock, %since
  %patient = icmp ult i64 %waited, {idle_nanoseconds}
  br i1 %patient, label %wait, label %doze
wait:
  call void @pause(i64 %attempts)
  %later = add i64 %attempts, 1
  br label %look
doze: ; either this thread sees the new job, or the caller sees this thread among the sleepers
  call void @lock(ptr %mutex)
  atomicrmw add ptr %sleepers, i64 1 seq_cst
  %latest = load atomic i64, ptr %state seq_cst, align 8
  %latest.job = lshr i64 %latest, 32
  %same = icmp eq i64 %latest.job, %seen
  br i1 %same, label %sleep, label %woken
sleep:
  call void @wait(ptr %condition, ptr %mutex)
  br label %woken
woken:
  call void @unlock(ptr %mutex)
  br label %look
}}
"""


def pool_address(threads: int) -> int:
    """The pool of that many threads, the caller's included, or 0 for one. It lasts as long as the process."""
    if threads == 1:
        return 0
    with _lock:
        if threads not in _pools:
            _pools[threads] = _start(threads)
        return int(_pools[threads].ctypes.data)


def without_workers(threads: int, library: native.Library) -> np.ndarray:
    """A new pool. `library` has the functions of `source`."""
    words = np.zeros((_RANGES + (threads + 1) * _RANGE_BYTES) // 8, np.int64)
    words = words[-words.ctypes.data % _RANGE_BYTES // 8 :]
    # Workers may never stop, so this memory is never freed, not even when Python exits.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(words))
    words[_RUN // 8], words[THREADS // 8] = library["run"], threads
    _ON_POOL(library["prepare"])(words.ctypes.data)
    return words


def _start(threads: int) -> np.ndarray:
    words = without_workers(threads, _library())
    with signals_blocked():  # signals are for Python's threads
        for _ in range(threads - 1):
            _ON_POOL(_library()["add_worker"])(words.ctypes.data)
    return words


def load(name: str, source_for: Callable[[Processor], str], *symbols: str) -> native.Library:
    """A pool's code for this processor, which is cached under `name` and stays loaded for as long as the process."""
    processor = host()
    code = cache.fetch(
        [name, repr(processor), native.VERSION], lambda: native.object_code(source_for(processor), processor)
    )
    library = native.Library([code], *symbols)
    library.keep_for_ever()
    return library


@functools.cache
def _library() -> native.Library:
    return load("pool", source, "prepare", "add_worker", "run")


def _forget_workers() -> None:
    """A forked child has none of its parent's threads, so it starts pools of its own."""
    _pools.clear()


at_fork(after_in_child=_forget_workers)
