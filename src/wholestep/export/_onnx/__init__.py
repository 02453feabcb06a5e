"""Export to ONNX.

`translation` turns a graph into a `program`, with the rules in `scalars`, `arrays` and `layers`. `batch` merges the
programs for several batch sizes into one, and `writing` saves it.
"""

import importlib.util
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from wholestep._array.record import Record
from wholestep._base.errors import ArgumentError, ShapeError, StateError
from wholestep._graph.core import Type, transform
from wholestep.export._function import Function, Input, checked_metadata, distinct, saving
from wholestep.export._onnx.batch import SIZES, with_free_batch
from wholestep.export._onnx.program import Program, Tensor
from wholestep.export._onnx.translation import Translator
from wholestep.nn._whole import KEEPING_LAYERS


def onnx(
    path: str | os.PathLike[str],
    fn: Callable[..., Any],
    *examples: Any,
    batch_axis: int | Sequence[int | None] | None = 0,
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Write a model or a function as an ONNX file, with its weights inside. It needs the `onnx` extra.

    Args:
        path: The file to write. Weights of about 2 GiB or more go in a second file, whose name adds `.data`.
        fn: A model, or a function of arrays. The arrays that it takes from outside are stored as they are now.
        examples: Its arguments. Each array in them becomes an input, and only its shape and dtype matter.
        batch_axis: The axis whose size is left free, in each array that has the same size there as the first one. A
            sequence gives an axis or None for each example, and None keeps every shape fixed.
        metadata: Text to store in the file's `metadata_props`.

    Raises:
        TraceError: An operation has no ONNX form. The message names its line.
        ShapeError: The function depends on the batch size in a way that ONNX cannot follow.

    Example:
        >>> ws.export.onnx("linear.onnx", nn.Linear(4, 2), np.zeros((1, 4), np.float32))
    """
    if importlib.util.find_spec("onnx") is None:
        raise StateError('export.onnx needs the onnx package. Install it with: pip install "wholestep[onnx]"')
    from wholestep.export._onnx.writing import write

    metadata = checked_metadata("export.onnx", metadata)
    function = Function("export.onnx", fn, examples)
    axes = _batch_axes(function, batch_axis)
    program, opset = _translate(function, [given.type for given in function.inputs])
    samples = [program]
    if axes:
        samples, opsets = zip(*(_translate_at(function, axes, size) for size in SIZES), strict=True)  # type: ignore[assignment]
        position, axis = next(iter(axes.items()))
        size = function.inputs[position].type.shape[axis]
        program, opset = with_free_batch(samples, program, size, (position, axis)), opsets[0]
    shapes = {
        ports[0].tensor: [_dimension(sizes) for sizes in zip(*(port.shape for port in ports), strict=True)]
        for ports in zip(*([*sample.inputs, *sample.outputs] for sample in samples), strict=True)
    }
    with saving(Path(path)):
        write(Path(path), program, shapes, opset, metadata)


def _batch_axes(function: Function, option: int | Sequence[int | None] | None) -> dict[int, int]:
    """The batch axis of each input that has one, by the input's position."""
    examples, is_listed = function.examples, isinstance(option, Sequence)
    listed = list(option) if isinstance(option, Sequence) else [option] * len(examples)
    if len(listed) != len(examples) or any(type(axis) not in (int, type(None)) for axis in listed):
        raise ArgumentError(
            f"export.onnx: batch_axis is {option!r}. Give an integer, None, or one of those for each of the "
            f"{len(examples)} examples."
        )

    def axis_of(given: Input) -> int | None:
        axis, rank = listed[given.argument], len(given.type.shape)
        is_model = isinstance(examples[given.argument], Record) and not is_listed
        return None if axis is None or is_model or not -rank <= axis < rank else axis % rank

    axes = {position: axis for position, axis in enumerate(map(axis_of, function.inputs)) if axis is not None}
    sizes = {position: function.inputs[position].type.shape[axis] for position, axis in axes.items()}
    if is_listed and len(set(sizes.values())) > 1:
        raise ShapeError(
            f"export.onnx: the axes in batch_axis have the sizes {sorted(set(sizes.values()))}. Make them equal."
        )
    # A tree may be a dict of weights, so an array that is an argument by itself is the better guide to the size.
    guides = sorted(axes, key=lambda position: not hasattr(examples[function.inputs[position].argument], "shape"))
    return {position: axis for position, axis in axes.items() if sizes[position] == sizes[guides[0]]}


def _translate_at(function: Function, axes: Mapping[int, int], size: int) -> tuple[Program, int]:
    types = [given.type for given in function.inputs]
    for position, axis in axes.items():
        shape, dtype = types[position]
        types[position] = Type((*shape[:axis], size, *shape[axis + 1 :]), dtype)
    try:
        return _translate(function, types)
    except Exception as error:
        names = ", ".join(function.inputs[position].name for position in axes)
        raise ShapeError(
            f"export.onnx cannot leave the batch axis of {names} free, because the function fails at a size of {size}. "
            f"Give batch_axis an axis or None for each example, or pass batch_axis=None. The failure was: {error}"
        ) from error


def _translate(function: Function, types: Sequence[Type]) -> tuple[Program, int]:
    """The program for inputs of these types, and the version of the operator set that it needs."""
    with transform(KEEPING_LAYERS):
        traced = function.trace(types)
    paths, translator = function.weight_names(), Translator()
    weights = [Tensor(data.dtype, data, paths.get(id(data), "")) for data in traced.weights]
    program = translator.program(traced.graph, [*weights, *(Tensor(dtype) for _, dtype in types)])
    names = distinct([*(given.name for given in function.inputs), *traced.output_names])
    for port, name in zip([*program.inputs, *program.outputs], names, strict=True):
        port.tensor.name = name
    return program, translator.add.opset


def _dimension(sizes: tuple[int, ...]) -> int | str | None:
    """How to declare an axis, given its size in each of the programs."""
    return sizes[0] if len(set(sizes)) == 1 else "batch" if sizes == SIZES else None
