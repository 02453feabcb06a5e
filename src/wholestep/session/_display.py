"""Tensors, formulas and sessions, as text for a terminal and HTML for a notebook."""

import dataclasses
import html
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

import wholestep as ws
from wholestep._base.errors import ArgumentError, Error, ShapeError, StateError
from wholestep._base.options import check_bools
from wholestep._transforms.inspection.columns import aligned
from wholestep.session import _grid
from wholestep.session._axes import Axes
from wholestep.session._frame import Frame
from wholestep.session._inference import infer
from wholestep.session._memory import Memory
from wholestep.session._node import HOSTED, Node, beneath
from wholestep.session._routine import Load, Routine
from wholestep.session._step import gradients


class Block(NamedTuple):
    text: str
    html: str


@dataclasses.dataclass(frozen=True, repr=False)
class Display:
    """Something to `print`, or to end a notebook's cell with."""

    _blocks: tuple[Block, ...]

    def __repr__(self) -> str:
        return "\n".join(block.text for block in self._blocks)

    def _repr_html_(self) -> str:
        return f"<div>{''.join(block.html for block in self._blocks)}</div>"


def tensors(
    memory: Memory,
    nodes: Sequence[Node],
    *,
    layout: _grid.Layout | None = None,
    inline: bool = False,
    grad: bool = False,
    code: bool = False,
    low_level: bool = False,
) -> Display:
    """What cannot be read is shown as the reason why, so that looking at a tensor never fails or settles its axes."""
    check_bools("render", inline=inline, grad=grad, code=code, low_level=low_level)
    if inline and layout is not None:
        raise ArgumentError("render got both inline=True and a layout, which is for the grid. Choose one.")
    blocks, found = list[Block](), _known_axes(memory)
    for node in nodes:
        if blocks and not inline:
            blocks.append(Block("", "<br/>"))
        heading = _heading(node, found.get(node))
        for title, is_grad in [(heading, False), *[("gradient", True)] * grad]:
            shown = _contents(memory, node, found.get(node), is_grad)
            if isinstance(shown, str):
                blocks += [_title(title), _plain(shown)]
            elif inline or not shown.ndim or (layout is None and shown.ndim > _grid.MOST_AXES):
                blocks.append(_title(title, _grid.inline(shown, memory.decimals)))
            else:
                pages = _grid.grids(shown, found[node], layout, memory.decimals)
                blocks += [_title(title), *(Block(page.text(), page.html()) for page in pages)]
        if code or low_level:
            blocks += _code(memory, node, grad, code, low_level)
    return Display(tuple(blocks or [_plain("Nothing to show: no nodes were listed, or there are no roots.")]))


def tree(memory: Memory, top: Node, depth: int | None) -> Display:
    if depth is not None and (not isinstance(depth, int | np.integer) or depth < 0):
        raise ArgumentError(f"tree needs a depth of 0 or more, or None for all. Got {depth!r}.")
    found, lines, expanded = _known_axes(memory), [], set[Node]()
    waiting = [(top, 0, "", "")]
    while waiting:
        node, level, branch, indent = waiting.pop()
        line = branch + _heading(node, found.get(node))
        if found.get(node) and not (
            found[node].flat or isinstance(shown := _contents(memory, node, found[node], False), str)
        ):
            line += f" = {_grid.inline(shown, memory.decimals)}"
        if node.operands and (node in expanded or level == depth):
            line += "  (as above)" if node in expanded else "  …"
        else:
            expanded.add(node)
            for n, operand in enumerate(reversed(node.operands)):
                waiting.append((operand, level + 1, indent + ("├─ " if n else "└─ "), indent + ("│  " if n else "   ")))
        lines.append(line)
    return Display((_plain("\n".join(lines)),))


def table(memory: Memory, title: str) -> Display:
    found = _known_axes(memory)
    rows = [("id", "label", "definition", "axes", "dtype", "storage", "")]
    for x in memory.registry.live.values():
        note = "root" if x.is_root else "" if not x.is_closed else "frozen" if x.kind == "parameter" else "closed"
        rows.append((f"#{x.id}", x.label or "", x.definition, str(found[x]), x.dtype.name, x.storage, note))
    cells = (_cells("td" if n else "th", row) for n, row in enumerate(rows))
    listing = Block("\n".join(aligned(rows, right=[0])), f"<table><tr>{'</tr><tr>'.join(cells)}</tr></table>")
    return Display((_title(title), listing))


def _known_axes(memory: Memory) -> dict[Node, Axes]:
    nodes = memory.registry.live.values()
    try:
        return infer(nodes)
    except ShapeError:
        return {node: node.settled or node.declared for node in nodes}


def _heading(node: Node, axes: Axes | None) -> str:
    if axes is None:
        return str(node)
    name = " ".join(filter(None, [f"#{node.id}", node.label]))
    return f"{name}{' = ' if node.operation else ': '}{node.definition}  [{axes}]"


def _contents(memory: Memory, node: Node, axes: Axes | None, grad: bool) -> Any:
    """The array, or why there is none. A tensor that is not yet initialised shows what it would now start as."""
    if axes and not (grad or node.operation or node.settled) and node.storage == HOSTED:
        return np.asarray(memory.initial(node, axes)) if axes.is_complete else "Nothing determines its size yet."
    try:
        return np.asarray(memory.contents.read(node, grad=grad))
    except Error as error:
        return str(error).replace(str(node), "It", 1)


def _code(memory: Memory, node: Node, with_grad: bool, code: bool, low_level: bool) -> list[Block]:
    if node.is_dropped:
        raise StateError(f"{node} is from a part of the session that was dropped, so it has no code.")

    def body(load: Load) -> tuple[dict[str, Any], Any]:
        frame = Frame(memory, load)
        grads = gradients(frame, (node,), tuple(x for x in beneath([node]) if not x.operation)) if with_grad else {}
        return {}, [frame.read(node, grad=False), *grads.values()]

    jitted, args, _ = Routine(memory, node.label or f"#{node.id}", body, None)._stage()
    blocks = [_title("code"), _plain(ws.explain(jitted, *args).graph)] if code else []
    if low_level:
        device = "cpu" if memory.device == "interpreter" else memory.device  # the interpreter has no lower level
        loops = ws.explain(ws.jit(jitted.__wrapped__, device=device), *args).loops
        blocks += [_title(f"low-level code for {device}"), _plain(loops)]
    return blocks


def _title(text: str, contents: str = "") -> Block:
    rest = contents and f" = {contents}"
    return Block(text + rest, f"<div><code><b>{html.escape(text)}</b>{html.escape(rest)}</code></div>")


def _plain(text: str) -> Block:
    return Block(text, f"<pre>{html.escape(text)}</pre>")


def _cells(tag: str, texts: Iterable[str]) -> str:
    return "".join(f'<{tag} style="text-align:left">{html.escape(text)}</{tag}>' for text in texts)
