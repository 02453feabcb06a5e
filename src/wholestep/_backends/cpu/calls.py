"""A program's calls of its kernels, as a table that one small loop runs through.

LLVM takes a tenth of a millisecond to compile a call, and a deep model has thousands. A row of a table costs it little.
"""

from collections.abc import Sequence
from typing import NamedTuple

_RUN_SOURCE = """
define internal void @run(
  ptr %addresses, ptr %pool, ptr %local, i64 %bytes, i64 %block, i64 %first, i64 %stop
) nounwind noinline {
entry:
  %has.pool = icmp ne ptr %pool, null
  br label %top
top:
  %n = phi i64 [%first, %entry], [%following, %bottom]
  %row.at = getelementptr %Call, ptr @calls, i64 %n
  %row = load %Call, ptr %row.at
  %function = extractvalue %Call %row, 0
  %first.slot = extractvalue %Call %row, 1
  %tasks = extractvalue %Call %row, 2
  %slots = getelementptr i32, ptr @slots, i64 %first.slot
  %has.many = icmp ugt i64 %tasks, 1
  %is.shared = and i1 %has.pool, %has.many
  br i1 %is.shared, label %everywhere, label %here
here:
  call void %function(ptr %addresses, ptr %slots, i64 0, i64 %tasks, i64 %block, ptr %local)
  br label %bottom
everywhere:
  %share = load ptr, ptr %pool
  call void %share(ptr %pool, ptr %function, ptr %addresses, ptr %slots, i64 %tasks, ptr %local, i64 %bytes)
  br label %bottom
bottom:
  %following = add i64 %n, 1
  %again = icmp ult i64 %following, %stop
  br i1 %again, label %top, label %done
done:
  ret void
}
"""

# A group is one call, whose slots hold the range of its members' rows and the number of its tasks. Each of its tasks
# runs the same fraction of every member, so a thread keeps the rows that it had in the kernels before. The members
# round their fractions at different points, which spreads those with a single task over the threads.
_GROUP_SOURCE = """
define internal void @group(ptr %addresses, ptr %header, i64 %begin, i64 %end, i64 %block, ptr %local) nounwind {
entry:
  %fields = load <3 x i32>, ptr %header, align 4
  %wide = zext <3 x i32> %fields to <3 x i64>
  %first = extractelement <3 x i64> %wide, i32 0
  %members = extractelement <3 x i64> %wide, i32 1
  %whole = extractelement <3 x i64> %wide, i32 2
  br label %top
top:
  %member = phi i64 [0, %entry], [%following, %bottom]
  %n = add i64 %first, %member
  %row.at = getelementptr %Call, ptr @calls, i64 %n
  %row = load %Call, ptr %row.at
  %tasks = extractvalue %Call %row, 2
  %spread = mul i64 %member, %whole
  %rounding = udiv i64 %spread, %members
  %begin.scaled = mul i64 %begin, %tasks
  %begin.rounded = add i64 %begin.scaled, %rounding
  %from = udiv i64 %begin.rounded, %whole
  %end.scaled = mul i64 %end, %tasks
  %end.rounded = add i64 %end.scaled, %rounding
  %to = udiv i64 %end.rounded, %whole
  %some = icmp ult i64 %from, %to
  br i1 %some, label %perform, label %bottom
perform:
  %function = extractvalue %Call %row, 0
  %first.slot = extractvalue %Call %row, 1
  %slots = getelementptr i32, ptr @slots, i64 %first.slot
  call void %function(ptr %addresses, ptr %slots, i64 %from, i64 %to, i64 0, ptr %local)
  br label %bottom
bottom:
  %following = add i64 %member, 1
  %again = icmp ult i64 %following, %members
  br i1 %again, label %top, label %done
done:
  ret void
}
"""


class Call(NamedTuple):
    function: str  # it has `printer.PARAMETERS`
    slots: Sequence[int]  # of its buffers
    tasks: int


class Calls:
    """A table with a row for each `Call`."""

    def __init__(self) -> None:
        self._rows: list[str] = []
        self._slots: list[int] = []
        self._has_groups = False
        self._last_line, self._first_row = "", 0  # the last call of `@run`, and the row that it starts at

    def add(self, lines: list[str], call: Call, *, in_stage: bool) -> None:
        """Make a function's `lines` end with this call. If they end with the row before, that call takes it in."""
        if lines and lines[-1] is self._last_line:
            lines.pop()
        else:
            self._first_row = len(self._rows)
        self._add_row(call)
        # A stage already runs on every thread, so its kernels are given no pool.
        pool, size, block = ("null", "0", "%row_block") if in_stage else ("%pool", "%bytes", "0")
        context = f"ptr %addresses, ptr {pool}, ptr %local, i64 {size}, i64 {block}"
        self._last_line = f"  call void @run({context}, i64 {self._first_row}, i64 {len(self._rows)})"
        lines.append(self._last_line)

    def group(self, members: Sequence[Call]) -> Call:
        """One call that makes all of these."""
        first, tasks = len(self._rows), max(len(members), *(member.tasks for member in members))
        for member in members:
            self._add_row(member)
        self._has_groups, self._last_line = True, ""  # no earlier call of `@run` may reach across these rows
        return Call("@group", (first, len(members), tasks), tasks)

    def _add_row(self, call: Call) -> None:
        self._rows.append(f"  %Call {{ ptr {call.function}, i64 {len(self._slots)}, i64 {call.tasks} }}")
        self._slots += call.slots

    @property
    def source(self) -> str:
        rows, slots = ",\n".join(self._rows), ", ".join([f"i32 {slot}" for slot in self._slots])
        return "\n".join(
            [
                "%Call = type { ptr, i64, i64 }",
                f"@calls = private constant [{len(self._rows)} x %Call] [\n{rows}\n]",
                f"@slots = private constant [{len(self._slots)} x i32] [{slots}]",
                _RUN_SOURCE,
                _GROUP_SOURCE * self._has_groups,
            ]
        )
