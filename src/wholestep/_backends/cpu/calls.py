"""A program's calls of its kernels, as a table that one small loop runs through.

LLVM takes a tenth of a millisecond to compile a call, and a deep model has thousands. A row of a table costs it little.
"""

from collections.abc import Iterable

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


class Calls:
    """Each row has a function with `printer.PARAMETERS`, the slots of its buffers, and the number of its tasks."""

    def __init__(self) -> None:
        self._rows: list[str] = []
        self._slots: list[int] = []
        self._last_line, self._first_row = "", 0  # the last call of `@run`, and the row that it starts at

    def add(self, lines: list[str], function: str, slots: Iterable[int], tasks: int, *, in_stage: bool) -> None:
        """Make a function's `lines` end with this call. If they end with the row before, that call takes it in."""
        if lines and lines[-1] is self._last_line:
            lines.pop()
        else:
            self._first_row = len(self._rows)
        self._rows.append(f"  %Call {{ ptr {function}, i64 {len(self._slots)}, i64 {tasks} }}")
        self._slots += slots
        # A stage already runs on every thread, so its kernels are given no pool.
        pool, size, block = ("null", "0", "%row_block") if in_stage else ("%pool", "%bytes", "0")
        context = f"ptr %addresses, ptr {pool}, ptr %local, i64 {size}, i64 {block}"
        self._last_line = f"  call void @run({context}, i64 {self._first_row}, i64 {len(self._rows)})"
        lines.append(self._last_line)

    @property
    def source(self) -> str:
        rows, slots = ",\n".join(self._rows), ", ".join([f"i32 {slot}" for slot in self._slots])
        return "\n".join(
            [
                "%Call = type { ptr, i64, i64 }",
                f"@calls = private constant [{len(self._rows)} x %Call] [\n{rows}\n]",
                f"@slots = private constant [{len(self._slots)} x i32] [{slots}]",
                _RUN_SOURCE,
            ]
        )
