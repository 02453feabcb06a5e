"""A compiled function as text, at each level."""

import functools
import re
from typing import Any

from wholestep._backends.interface import Backend, DeviceArray
from wholestep._base.errors import StateError
from wholestep._graph.core import Value
from wholestep._graph.text import graph_text
from wholestep._transforms.inspection.calls import CAPTURED, TracedCall, traced_call
from wholestep._transforms.inspection.columns import aligned

LEVELS = ("graph", "plan", "loops", "source", "assembly")


class Listing(str):
    """Text that a notebook or a prompt shows as it is, without quotes."""

    def __repr__(self) -> str:
        return str(self)


class Explanation:
    """The levels of one compiled function. Printing it gives the plan, or on the interpreter the graph."""

    def __init__(self, call: TracedCall) -> None:
        self._call = call

    @property
    def device(self) -> str:
        return self._call.backend.name

    @property
    def levels(self) -> tuple[str, ...]:
        """The names of the levels that this device has, from the highest."""
        return tuple(level for level in LEVELS if level == "graph" or level in self._described)

    @property
    def graph(self) -> Listing:
        """Each operation on whole arrays, as traced."""
        return Listing(f"{_inputs_text(self._call, 'v')}\n\n{graph_text(self._call.graph, origins=True)}")

    @property
    def plan(self) -> Listing:
        """The kernels in order, with the lines behind each and the memory that they use."""
        plan = self._level("plan")
        return Listing("\n\n".join([_inputs_text(self._call, "input"), _memory_text(self._call, plan), plan]))

    @property
    def loops(self) -> Listing:
        """Each kernel as it was scheduled for the device."""
        return self._level("loops")

    @property
    def source(self) -> Listing:
        """The generated LLVM, CUDA C or WGSL."""
        return self._level("source")

    @property
    def assembly(self) -> Listing:
        """The machine code or PTX."""
        return self._level("assembly")

    def __repr__(self) -> str:
        return str(self.plan if "plan" in self.levels else self.graph)

    @functools.cached_property
    def _described(self) -> dict[str, str]:
        return self._call.backend.describe(self._call.graph, self._call.donated)

    def _level(self, level: str) -> Listing:
        if level not in self._described:
            raise StateError(
                f"explain: the device {self.device} has no {level}, only: {', '.join(self.levels)}. "
                "Choose one of those, or the device cpu, which has every level."
            )
        return Listing(self._described[level])


def explain(fn: Any, /, *args: Any, **kwargs: Any) -> Explanation:
    """Show what a call compiles to. Nothing is run or donated.

    Args:
        fn: A jitted function, a plain one, a step from `wholestep.torch.jit`, or a `ws.Session`.
        args, kwargs: The arguments of the call. For a session, they are the options of `refresh`.

    Returns:
        An object with the attributes `graph`, `plan`, `loops`, `source` and `assembly`, each of which is text. Printing
        the object shows the plan. The text is for people, and may change between releases.

    Raises:
        StateError: You read a level that the device lacks. The attribute `levels` names those that it has.

    Example:
        >>> "tanh" in ws.explain(lambda x: ws.tanh(2 * x), ws.ones(8)).graph
        True
    """
    return Explanation(traced_call("explain", fn, args, kwargs))


def _inputs_text(call: TracedCall, prefix: str) -> str:
    overwritten = set(call.donated.values())
    rows = [
        (f"  {prefix}{n}", name, str(value.type), "updated in place" if n in overwritten else "")
        for n, (name, value) in enumerate(zip(call.input_names, call.graph.inputs, strict=True))
    ]
    return "\n".join([f"{call.name} on {call.backend.name}", *aligned(rows)])


def _memory_text(call: TracedCall, plan: str) -> str:
    """The scratch depends on how the back end scheduled the kernels, and its plan is where it tells."""
    scratch = sum(int(size.replace(",", "")) for size in re.findall(r"^scratch: +([\d,]+)", plan, re.MULTILINE))
    inputs = sum(map(_bytes, call.graph.inputs))
    outputs = sum(_bytes(value) for n, value in enumerate(call.graph.outputs) if n not in call.donated)
    held = f"{inputs + outputs + scratch:,} bytes of inputs, outputs and scratch"
    if type(call.backend).upload is Backend.upload:
        return f"host:   {held}\ndevice: 0 bytes, since {call.backend.name} computes in the host's memory"
    sent = zip(call.graph.inputs, call.inputs, call.input_names, strict=True)
    uploaded = sum(_bytes(x) for x, data, name in sent if not isinstance(data, DeviceArray) and name != CAPTURED)
    return f"host:   {uploaded:,} bytes of inputs, which each call uploads\ndevice: {held}"


def _bytes(value: Value) -> int:
    return value.size * value.dtype.itemsize
