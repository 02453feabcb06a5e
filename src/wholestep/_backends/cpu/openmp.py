"""A pool whose workers are the threads of another library's OpenMP, for a program that alternates with that library.

Idle workers spin, in OpenMP as in `pool.py`. With two sets of them, each takes the cores that the other needs. So a
call of the program is one parallel region, in which the first thread runs the program and the others serve the pool.
"""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from wholestep._backends.cpu import native, pool
from wholestep._backends.cpu.processor import Processor

FUNCTIONS = ("GOMP_parallel", "omp_get_thread_num", "omp_get_max_threads")  # GCC's, LLVM's and Intel's all have these
_CALL = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * 4, ctypes.py_object, ctypes.c_void_p)


def source(processor: Processor) -> str:
    """`@borrow` takes `FUNCTIONS`, and then a program's `@call` with its arguments. Word 1 of a table is its pool."""
    return f"""{pool.source(processor)}
; The pool, omp_get_thread_num, the program's `@call`, its two arguments, and its result.
%Region = type {{ ptr, ptr, ptr, ptr, ptr, i64 }}

define internal void @member(ptr %region.at) nounwind {{
entry:
  %region = load %Region, ptr %region.at
  %pool = extractvalue %Region %region, 0
  %thread.number = extractvalue %Region %region, 1
  %self.narrow = call i32 %thread.number()
  %self = zext i32 %self.narrow to i64
  %is.caller = icmp eq i64 %self, 0
  br i1 %is.caller, label %caller, label %worker
caller:
  %call = extractvalue %Region %region, 2
  %arrays = extractvalue %Region %region, 3
  %table = extractvalue %Region %region, 4
  %status = call i64 %call(ptr %arrays, ptr %table)
  %status.at = getelementptr %Region, ptr %region.at, i64 0, i32 5
  store i64 %status, ptr %status.at
  call void @dismiss(ptr %pool)
  ret void
worker:
  %mode = call i64 @flush()
  call void @serve(ptr %pool, i64 %self)
  call void @restore(i64 %mode)
  ret void
}}

define i64 @borrow(ptr %parallel, ptr %thread.number, ptr %max.threads, ptr %call, ptr %arrays, ptr %table) nounwind {{
entry:
  %region.at = alloca %Region
  %pool.at = getelementptr ptr, ptr %table, i64 1
  %pool = load ptr, ptr %pool.at
  %allowed = call i32 %max.threads()
  %has.pool = icmp ne ptr %pool, null
  %has.threads = icmp sgt i32 %allowed, 1
  %is.parallel = and i1 %has.pool, %has.threads
  br i1 %is.parallel, label %claim, label %alone
claim: ; a pool has one set of workers, which also serves any other caller
  %lent = getelementptr i8, ptr %pool, i64 {pool.HAS_WORKERS}
  %taken = atomicrmw xchg ptr %lent, i64 1 acquire
  %free = icmp eq i64 %taken, 0
  br i1 %free, label %together, label %alone
alone:
  %status.alone = call i64 %call(ptr %arrays, ptr %table)
  ret i64 %status.alone
together:
  %region.0 = insertvalue %Region zeroinitializer, ptr %pool, 0
  %region.1 = insertvalue %Region %region.0, ptr %thread.number, 1
  %region.2 = insertvalue %Region %region.1, ptr %call, 2
  %region.3 = insertvalue %Region %region.2, ptr %arrays, 3
  %region = insertvalue %Region %region.3, ptr %table, 4
  store %Region %region, ptr %region.at
  %most.at = getelementptr i8, ptr %pool, i64 {pool.THREADS}
  %most.wide = load i64, ptr %most.at
  %most = trunc i64 %most.wide to i32
  %threads = call i32 @llvm.umin.i32(i32 %most, i32 %allowed)
  %dismissed = getelementptr i8, ptr %pool, i64 {pool.DISMISSED}
  store atomic i64 0, ptr %dismissed seq_cst, align 8
  call void %parallel(ptr @member, ptr %region.at, i32 %threads, i32 0)
  store atomic i64 0, ptr %lent release, align 8
  %status.at = getelementptr %Region, ptr %region.at, i64 0, i32 5
  %status = load i64, ptr %status.at
  ret i64 %status
}}

declare i32 @llvm.umin.i32(i32, i32)
"""


def borrowing(library: ctypes.CDLL, call: int) -> Callable[[Any, int], int]:
    """A program's `@call`, for tables with these pools. `library`, or one that it links to, must have `FUNCTIONS`."""
    addresses = [ctypes.cast(library[name], ctypes.c_void_p).value for name in FUNCTIONS]
    return functools.partial(_CALL(_code()["borrow"]), *addresses, call)


def pool_address(threads: int) -> int:
    """A pool for at most that many threads, or 0 for one. It has workers only during a call of `@borrow`."""
    return 0 if threads == 1 else int(_pool(threads).ctypes.data)


@functools.cache
def _pool(threads: int) -> np.ndarray:
    return pool.without_workers(threads, _code())


@functools.cache
def _code() -> native.Library:
    return pool.load("openmp pool", source, "prepare", "run", "borrow")
