"""The functions of a module that do not depend on its plan, among them the two that are called from outside.

    i64 program(ptr addresses, ptr pool, ptr locals, i64 local_bytes)
    i64 call(ptr arrays, ptr table)

Both return 0, or the number of a guard that failed, counted from 1. That guard leaves its least and greatest values in
the two words before `addresses`. `program` needs no Python, and cannot make host calls. `call` is for Python: it fills
in the addresses of a tuple of NumPy arrays, and takes everything else from a `CallTable`.
"""

from wholestep._backends.cpu.image import ARRAY_DATA, TUPLE_ITEMS

PARAMETERS = "ptr %addresses, ptr %pool, ptr %local, i64 %bytes"

TIMER_SOURCE = """
define internal void @clock(ptr %total, i64 %sign) nounwind {
  %now = call i64 @now()
  %signed = mul i64 %now, %sign
  atomicrmw add ptr %total, i64 %signed monotonic
  ret void
}
"""


def source(arrays: int) -> str:
    """The entry points of a program that has that many inputs and new outputs. `reentry` describes `%Host`."""
    return f"""
%Host = type {{ ptr, i64, i64, i64 }}
%Table = type {{ ptr, ptr, ptr, i64, ptr, i64 }}

define internal i64 @start({PARAMETERS}, ptr %python) nounwind {{
  %host = alloca %Host
  %mode = call i64 @flush()
  %with.python = insertvalue %Host zeroinitializer, ptr %python, 0
  %with.mode = insertvalue %Host %with.python, i64 %mode, 1
  store %Host %with.mode, ptr %host
  %status = call i64 @steps({PARAMETERS}, ptr %host)
  call void @restore(i64 %mode)
  ret i64 %status
}}

define i64 @program({PARAMETERS}) nounwind {{
  %status = call i64 @start({PARAMETERS}, ptr null)
  ret i64 %status
}}

define i64 @call(ptr %arrays, ptr %table) nounwind {{
entry:
  %arguments = load %Table, ptr %table
  %addresses = extractvalue %Table %arguments, 0
  %pool = extractvalue %Table %arguments, 1
  %local = extractvalue %Table %arguments, 2
  %bytes = extractvalue %Table %arguments, 3
  %python = extractvalue %Table %arguments, 4
  %items = getelementptr i8, ptr %arrays, i64 {TUPLE_ITEMS}
  br label %test
test:
  %n = phi i64 [0, %entry], [%following, %fill]
  %more = icmp ult i64 %n, {arrays}
  br i1 %more, label %fill, label %run
fill:
  %item = getelementptr ptr, ptr %items, i64 %n
  %array = load ptr, ptr %item
  %data.at = getelementptr i8, ptr %array, i64 {ARRAY_DATA}
  %data = load ptr, ptr %data.at
  %slot = getelementptr ptr, ptr %addresses, i64 %n
  store ptr %data, ptr %slot
  %following = add i64 %n, 1
  br label %test
run:
  %status = call i64 @start({PARAMETERS}, ptr %python)
  %status.at = getelementptr %Table, ptr %table, i64 0, i32 5
  store i64 %status, ptr %status.at
  ret i64 %status
}}
"""
