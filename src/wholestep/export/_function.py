"""A function that is traced for export: its graph, its weights, and names for its inputs and outputs."""

import contextlib
import dataclasses
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from wholestep import tree
from wholestep._array.array import Array, as_array
from wholestep._array.record import Record
from wholestep._base.errors import ArgumentError, DTypeError, StorageError, TraceError
from wholestep._graph.core import Graph, Host, Origin, Type, Value, Values, tape, trace, transform
from wholestep._graph.pruning import prune
from wholestep._transforms.flat import Constant, Flat, Signature, UnknownLeaf, flatten
from wholestep._transforms.jit import Jitted
from wholestep._transforms.parameters import Parameters
from wholestep._transforms.parts import require_callable


class Input(NamedTuple):
    """One array among the examples."""

    argument: int  # the position of the example that holds it
    name: str  # such as "x" or "state.model.weight"
    type: Type
    array: Array


@dataclasses.dataclass(frozen=True)
class Traced:
    graph: Graph  # its inputs are the weights, and then the function's own
    weights: Sequence[Host]  # the arrays that the function took from outside
    result: Any  # what the function returned, with the position among the graph's outputs in place of each array
    output_names: Sequence[str]


class Function:
    """A function with examples of its arguments. `operation` begins each error message."""

    def __init__(self, operation: str, function: Callable[..., Any], examples: Sequence[Any]) -> None:
        require_callable(function, operation)
        if any(kind.__module__.partition(".")[0] == "torch" for x in (function, *examples) for kind in type(x).__mro__):
            raise DTypeError(
                f"{operation} takes wholestep's models and arrays, not PyTorch's. "
                "Use torch.onnx.export, or load the weights into a model of wholestep.nn."
            )
        self.operation, self.function, self.examples = operation, function, examples
        if isinstance(function, Jitted):
            self.parameters = function._parameters
        else:
            self.parameters = Parameters(getattr(function, "forward", function), (), ())
        dynamic = (position for position in range(len(examples)) if position not in self.parameters.static)
        self._flats = {position: self._flatten(examples[position], self._name(position)) for position in dynamic}
        self.inputs = [found for position in self._flats for found in self._inputs(position)]

    def trace(self, types: Sequence[Type] | None = None) -> Traced:
        """Trace the function for the examples' own types, or for others."""
        if tape.nodes is not None:
            raise TraceError(f"{self.operation} cannot be called under jit or grad. Call it from outside.")
        signatures: list[Signature] = []

        def flat(*values: Value) -> Values:
            arrays = (Array(value, given.array._weak) for value, given in zip(values, self.inputs, strict=True))
            arguments = list(self.examples)
            for position, example in self._flats.items():
                arguments[position] = example.signature.tree(arrays)
            with transform("jit"):
                result = self._flatten(self.function(*arguments), "the result")
            signatures.append(result.signature)
            return [_strong(as_array(array)) for array in result.arrays]

        graph, captured = trace(flat, types or [given.type for given in self.inputs])
        if not graph.outputs:
            raise ArgumentError(f"{self.operation}: the function returns no array, so there is nothing to export.")
        (returned,) = signatures
        numbers: Iterable[Any] = range(len(graph.outputs))
        names = [f"output.{path}" if path else "output" for path in _array_paths(returned)]
        return Traced(prune(graph), [value.host() for value in captured], returned.tree(numbers), names)

    def weight_names(self) -> dict[int, str]:
        """The path of each of a model's arrays, by the identity of its contents."""
        model = getattr(self.function, "__self__", self.function)
        leaves = tree.leaves_with_path(model) if isinstance(model, Record) else []
        return {id(leaf._value.data): path for path, leaf in leaves if isinstance(leaf, Array)}

    def _name(self, position: int) -> str:
        return self.parameters.name(position).replace("argument ", "input")

    def _inputs(self, position: int) -> Iterable[Input]:
        signature, contents = self._flats[position].signature, list[Any]()
        self._flats[position].read(contents)
        for path, (shape, dtype, weak), data in zip(_array_paths(signature), signature.specs, contents, strict=True):
            name = f"{self._name(position)}.{path}" if path else self._name(position)
            yield Input(position, name, Type(shape, dtype), Array(Value(shape, dtype, data), weak))

    def _flatten(self, value: Any, name: str) -> Flat:
        try:
            return flatten(value)
        except UnknownLeaf as error:
            path, leaf = error.args
            raise DTypeError(
                f"{self.operation}: {name}{path and '.'}{path} is a {type(leaf).__name__}, which is not an array, a "
                "number or a string. Convert it with ws.asarray, or bind it to the function with functools.partial."
            ) from None


@contextlib.contextmanager
def saving(path: Path) -> Iterator[None]:
    """Make the folder of `path`. Within the block, an OSError becomes a StorageError about it."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise StorageError(f"Cannot write {path}: {error.strerror or error}.") from error


def checked_metadata(operation: str, metadata: Mapping[str, str] | None) -> dict[str, str]:
    entries = {} if metadata is None else metadata
    if not isinstance(entries, Mapping) or not all(isinstance(x, str) for pair in entries.items() for x in pair):
        raise DTypeError(f"{operation}: metadata must map strings to strings. Use json.dumps for other values.")
    return dict(entries)


def distinct(names: Iterable[str], *, taken: Iterable[str] = ()) -> list[str]:
    """The names, with a number after each that an earlier one or `taken` already has."""
    used, found = set(taken), []
    for name in names:
        candidate, number = name, 1
        while candidate in used:
            number += 1
            candidate = f"{name}_{number}"
        used.add(candidate)
        found.append(candidate)
    return found


def identifier(name: str) -> str:
    """A name with only the letters, digits and single underscores that C and ONNX tools accept."""
    return re.sub("[^A-Za-z0-9]+", "_", name).strip("_") or "input"


def line_of(origin: Origin) -> str:
    return f"{origin.file}:{origin.line}"


def _strong(array: Array) -> Value:
    """A result that stands for a Python float is float32, whatever width it was computed in."""
    return array.astype(array.dtype)._value if array._weak else array._value


def _array_paths(signature: Signature) -> list[str]:
    pairs = zip(signature.paths, signature.leaves, strict=True)
    return [path for path, leaf in pairs if not isinstance(leaf, Constant)]
