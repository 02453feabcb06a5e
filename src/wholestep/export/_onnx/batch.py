"""Making the batch axis free, although a graph has only fixed shapes.

The function is translated at several batch sizes. The programs must be the same but for some constants, such as the
sizes of a reshape or the divisor of a mean. Each of those is replaced by a formula in the size of the input that gives
its value at all of the sizes. A function that depends on the size in any other way is refused.
"""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from wholestep._base.errors import ShapeError
from wholestep._graph.core import Host, Origin
from wholestep._graph.scalar import is_float
from wholestep.export._function import line_of
from wholestep.export._onnx.program import INT64, Builder, Node, Program, Tensor, constant

# These are odd and even, far apart, and unlike the usual sizes of other axes. A formula has at most three terms, so at
# least one size checks it.
SIZES = (3, 14, 37, 1031)
_REMEDY = "Pass batch_axis=None to export it for the example's size alone"
# At a size of 1, or one that equals another axis's, the library leaves out some of these.
_MAY_BE_SKIPPED = ("Reshape", "Expand", "Slice", "Transpose", "ReduceSum", "Identity")


class Formula(NamedTuple):
    """`(a + b * size + c * size**2) ** power` for each element of a constant. `power` is 1 or -1."""

    coefficients: Host  # a, b and c along the first axis
    power: int

    def at(self, size: int) -> Host:
        a, b, c = self.coefficients
        return np.asarray((a + b * size + c * size**2) ** self.power)

    def build(self, add: Builder, size: Tensor) -> Tensor:
        size = add.cast(size, self.coefficients.dtype)
        a, b, c = (constant(term, size.dtype) for term in self.coefficients)
        slope = add("Add", b, add("Mul", c, size)) if self.coefficients[2].any() else b
        total = add("Add", a, add("Mul", slope, size))
        return total if self.power == 1 else add("Reciprocal", total)


def with_free_batch(programs: Sequence[Program], example: Program, size: int, source: tuple[int, int]) -> Program:
    """One program for any size, from those for `SIZES`. It is checked against `example`, the program for `size`.

    `source` gives the position of an input and its batch axis.
    """
    first, formulas = programs[0], dict[Tensor, Formula]()
    for nodes in _corresponding(programs):
        for tensors in zip(*(node.inputs for node in nodes), strict=True):
            values = [x.data for x in tensors if x is not None and x.data is not None]
            if tensors[0] and values and not all(_is_same(values[0], other) for other in values[1:]):
                formulas[tensors[0]] = _fit(values, nodes[0].origin)
    _check_example(first, formulas, example, size)

    add, (position, axis) = Builder(), source
    batch = add("Gather", add("Shape", first.inputs[position].tensor, dtype=INT64), constant(axis))
    computed: dict[Tensor, Tensor] = {}
    for node in first.all_nodes():
        for place, x in enumerate(node.inputs):
            if x is not None and x.data is not None and x in formulas:
                varies = formulas[x].coefficients[1:].any(axis=0)
                if (node.op, place) == ("Reshape", 1) and varies.sum() == 1 and x.data.all():
                    computed[x] = constant(np.where(varies, -1, x.data))
                elif x not in computed:
                    computed[x] = add.cast(formulas[x].build(add, batch), x.dtype)
    result = _replaced(first, computed)
    return dataclasses.replace(result, nodes=[*add.nodes, *result.nodes])


def _corresponding(programs: Sequence[Program]) -> Iterator[tuple[Node, ...]]:
    """The nodes that stand at each place in the programs. They must be the same operation, wired the same way."""
    for found in itertools.zip_longest(*map(_described, programs)):
        if None in found or any(description != found[0][1] for _, description in found):
            raise _refusal(next(filter(None, found))[0].origin, "runs other operations when the batch size changes")
        yield tuple(node for node, _ in found)


def _described(program: Program) -> Iterator[tuple[Node, object]]:
    numbers = {port.tensor: n for n, port in enumerate(program.inputs)}
    for node in program.all_nodes():
        inputs = [x and (x.dtype, numbers.setdefault(x, len(numbers)) if x.data is None else None) for x in node.inputs]
        outputs = [numbers.setdefault(y, len(numbers)) for y in node.outputs]
        attributes = {name: x for name, x in node.attributes.items() if not isinstance(x, Program)}
        yield node, (node.op, inputs, outputs, attributes)


def _is_same(a: Host, b: Host) -> bool:
    return a.__array_interface__ == b.__array_interface__ or (a.shape == b.shape and a.tobytes() == b.tobytes())


def _fit(values: Sequence[Host], origin: Origin) -> Formula:
    if len({x.shape for x in values}) > 1:
        raise _refusal(
            origin, "uses a constant whose shape depends on the batch size. Make it with wholestep, not NumPy"
        )
    samples = np.stack(values)
    for formula in _float_formulas(samples) if is_float(samples.dtype) else [_integer_formula(samples)]:
        if all(_matches(formula, size, value) for size, value in zip(SIZES, values, strict=True)):
            return formula
    raise _refusal(origin, "uses a number that is no simple formula in the batch size")


def _integer_formula(samples: Host) -> Formula:
    """The polynomial through the first three samples, by divided differences."""
    (x, y, z), (p, q, r) = SIZES[:3], samples[:3].astype(np.int64)
    c = ((r - q) // (z - y) - (q - p) // (y - x)) // (z - x)
    b = (q - p) // (y - x) - c * (x + y)
    return Formula(np.stack([p - b * x - c * x * x, b, c]), 1)


@np.errstate(all="ignore")
def _float_formulas(samples: Host) -> list[Formula]:
    """The samples are rounded, so the formulas with the fewest terms come first."""
    formulas, least, most = [], SIZES[0], SIZES[-1]
    for power in (1, -1):
        first, *_, last = samples.astype(np.float64) ** power
        zero, slope = np.zeros_like(first), (last - first) / (most - least)
        terms = [(zero, first / least, zero), (zero, zero, first / least**2), (first - slope * least, slope, zero)]
        formulas += [Formula(np.stack(coefficients), power) for coefficients in terms]
    return formulas


@np.errstate(all="ignore")
def _matches(formula: Formula, size: int, value: Host) -> bool:
    if not is_float(value.dtype):
        return bool(np.array_equal(formula.at(size), value))
    spacing = float(np.spacing(np.ones((), value.dtype)))
    return bool(np.allclose(formula.at(size), value.astype(np.float64), rtol=4 * spacing, atol=0))


def _check_example(program: Program, formulas: dict[Tensor, Formula], example: Program, size: int) -> None:
    """Refuse a function that treats the example's own size specially, as one with `if len(x) == 1` does."""

    def is_same(ours: Tensor | None, theirs: Tensor | None) -> bool:
        if ours is None or theirs is None or ours.data is None or theirs.data is None:
            return True
        return _matches(formulas[ours], size, theirs.data) if ours in formulas else _is_same(ours.data, theirs.data)

    arithmetic = ([node for node in p.all_nodes() if node.op not in _MAY_BE_SKIPPED] for p in (program, example))
    for ours, theirs in itertools.zip_longest(*arithmetic):
        if not (ours and theirs and ours.op == theirs.op and all(map(is_same, ours.inputs, theirs.inputs))):
            raise _refusal((theirs or ours).origin, f"treats a batch of {size} differently from other sizes")


def _replaced(program: Program, new: dict[Tensor, Tensor]) -> Program:
    nodes = [
        dataclasses.replace(
            node,
            inputs=[x and new.get(x, x) for x in node.inputs],
            attributes={key: _replaced(x, new) if isinstance(x, Program) else x for key, x in node.attributes.items()},
        )
        for node in program.nodes
    ]
    return dataclasses.replace(program, nodes=nodes)


def _refusal(origin: Origin, cause: str) -> ShapeError:
    return ShapeError(
        f"export.onnx cannot leave the batch axis free: at {line_of(origin)} the function {cause}. {_REMEDY}."
    )
