"""A pool that borrows the threads of another library's OpenMP, for a program that alternates with that library's code.

Idle workers spin, in OpenMP as in `pool.py`. With two sets of them, each takes the cores that the other needs.
"""

import ctypes
import functools

import numpy as np

from wholestep._backends import cache
from wholestep._backends.cpu import native, system
from wholestep._backends.cpu.processor import Processor, host

FUNCTIONS = ("GOMP_parallel", "omp_get_thread_num", "omp_get_max_threads")  # GCC's, LLVM's and Intel's all have these
# Threads take tasks in this many bites each, on average. More would balance them better, but contend for the counter.
_BITES_PER_THREAD = 4


def source(processor: Processor) -> str:
    """`@run` is that of `pool.py`. A pool holds it, the most threads to use, and the addresses of `FUNCTIONS`."""
    return f"""{system.mode_functions(processor)}
%Pool = type {{ ptr, i64, ptr, ptr, ptr }}
; The function, its addresses and slots, the local memory and its bytes a thread, the count of tasks, the tasks in a
; bite, omp_get_thread_num, and the next task.
%Job = type {{ ptr, ptr, ptr, ptr, i64, i64, i64, ptr, i64 }}

define internal void @work(ptr %job.at) nounwind {{
entry:
  %mode = call i64 @flush()
  %job = load %Job, ptr %job.at
  %function = extractvalue %Job %job, 0
  %addresses = extractvalue %Job %job, 1
  %slots = extractvalue %Job %job, 2
  %locals = extractvalue %Job %job, 3
  %bytes = extractvalue %Job %job, 4
  %tasks = extractvalue %Job %job, 5
  %bite = extractvalue %Job %job, 6
  %thread.number = extractvalue %Job %job, 7
  %next = getelementptr %Job, ptr %job.at, i64 0, i32 8
  %self.narrow = call i32 %thread.number()
  %self = zext i32 %self.narrow to i64
  %offset = mul i64 %self, %bytes
  %local = getelementptr i8, ptr %locals, i64 %offset
  br label %take
take:
  %first = atomicrmw add ptr %next, i64 %bite monotonic
  %any = icmp ult i64 %first, %tasks
  br i1 %any, label %perform, label %done
perform:
  %whole = add i64 %first, %bite
  %last = call i64 @llvm.umin.i64(i64 %whole, i64 %tasks)
  call void %function(ptr %addresses, ptr %slots, i64 %first, i64 %last, i64 0, ptr %local)
  br label %take
done:
  call void @restore(i64 %mode)
  ret void
}}

define void @run(ptr %at, ptr %function, ptr %addresses, ptr %slots, i64 %tasks, ptr %locals, i64 %bytes) nounwind {{
  %job.at = alloca %Job
  %pool = load %Pool, ptr %at
  %most = extractvalue %Pool %pool, 1
  %parallel = extractvalue %Pool %pool, 2
  %thread.number = extractvalue %Pool %pool, 3
  %max.threads = extractvalue %Pool %pool, 4
  %allowed.narrow = call i32 %max.threads()
  %allowed = zext i32 %allowed.narrow to i64
  %threads = call i64 @llvm.umin.i64(i64 %most, i64 %allowed)
  %bites = mul i64 %threads, {_BITES_PER_THREAD}
  %share = udiv i64 %tasks, %bites
  %bite = call i64 @llvm.umax.i64(i64 %share, i64 1)
  %job.0 = insertvalue %Job zeroinitializer, ptr %function, 0
  %job.1 = insertvalue %Job %job.0, ptr %addresses, 1
  %job.2 = insertvalue %Job %job.1, ptr %slots, 2
  %job.3 = insertvalue %Job %job.2, ptr %locals, 3
  %job.4 = insertvalue %Job %job.3, i64 %bytes, 4
  %job.5 = insertvalue %Job %job.4, i64 %tasks, 5
  %job.6 = insertvalue %Job %job.5, i64 %bite, 6
  %job = insertvalue %Job %job.6, ptr %thread.number, 7
  store %Job %job, ptr %job.at
  %threads.narrow = trunc i64 %threads to i32
  call void %parallel(ptr @work, ptr %job.at, i32 %threads.narrow, i32 0)
  ret void
}}

declare i64 @llvm.umin.i64(i64, i64)
declare i64 @llvm.umax.i64(i64, i64)
"""


def pool_address(library: ctypes.CDLL, threads: int) -> int:
    """A pool of at most that many threads, or 0 for one. `library`, or one that it links to, must have `FUNCTIONS`."""
    return 0 if threads == 1 else int(_pool(library, threads).ctypes.data)


@functools.cache
def _pool(library: ctypes.CDLL, threads: int) -> np.ndarray:
    addresses = [ctypes.cast(library[name], ctypes.c_void_p).value for name in FUNCTIONS]
    words = np.array([_code()["run"], threads, *addresses], np.int64)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(words))  # two threads may each make one, and only one is cached
    return words


@functools.cache
def _code() -> native.Library:
    processor = host()
    key = ["openmp pool", repr(processor), native.VERSION]
    library = native.Library([cache.fetch(key, lambda: native.object_code(source(processor), processor))], "run")
    library.keep_for_ever()
    return library
