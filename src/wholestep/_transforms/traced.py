"""A function traced for one signature, with all that decides whether a later call can use that trace."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from wholestep._array.array import Array, as_array
from wholestep._array.conversion import range_error
from wholestep._array.standins import Readable, Recorder, StandIn, derive, recording
from wholestep._backends.interface import Backend, Executable, Storage, compile_graph
from wholestep._base.collecting import collecting_rarely
from wholestep._base.errors import DTypeError, TraceError
from wholestep._graph.core import Donated, Graph, Host, Type, Value, Values, tape, trace, transform
from wholestep._graph.pruning import prune
from wholestep._transforms.auditing import CallAudit
from wholestep._transforms.flat import Builder, Constant, Signature, UnknownLeaf, builder, flatten, is_number
from wholestep._transforms.parameters import Place
from wholestep._transforms.placement import dense, moved
from wholestep._transforms.prologue import Prologue
from wholestep._transforms.reads.leaks import replace_leaked
from wholestep._transforms.reads.observer import Observer
from wholestep._transforms.reads.substitutes import Substitutes
from wholestep._transforms.reads.walk import Walk
from wholestep._transforms.reads.watch import Location, Watch


@dataclasses.dataclass(frozen=True, slots=True)
class Donation:
    """A donated argument."""

    place: Place
    start: int  # where its arrays begin among those of all the arguments
    reused: list[int]  # those of its arrays whose memory an output takes
    is_replaced: bool  # whether it is a tree whose every array is replaced by its counterpart in one returned tree


@dataclasses.dataclass(frozen=True, slots=True, eq=False)
class Traced:
    graph: Graph  # its inputs are the constants, the arrays of the arguments, and the results of the prologue
    constants: Values
    donated: dict[int, int]  # from an output to the input whose memory it takes
    donations: list[Donation]
    build: Builder
    watch: Watch
    prologue: Prologue
    substituted: list[Location]  # the locations that the prologue reads
    numbers: list[Any]  # see `Recorder`
    audit: CallAudit
    executables: dict[Backend, Executable] = dataclasses.field(default_factory=dict)
    _constants: dict[Backend, list[Storage]] = dataclasses.field(default_factory=dict)

    @property
    def replaces_donated(self) -> bool:
        return all(donation.is_replaced for donation in self.donations)

    def further_inputs(self, inputs: Sequence[Storage]) -> list[Host] | None:
        """The inputs that follow the arguments, or None if this trace does not hold for a call with these."""
        return self.prologue(inputs) if self.watch.holds() else None

    def constants_on(self, backend: Backend) -> list[Storage]:
        if backend not in self._constants:
            self._constants[backend] = [moved(value, backend) for value in self.constants]
        return self._constants[backend]

    def compile(self, backend: Backend) -> Executable:
        if backend not in self.executables:
            self.executables[backend] = compile_graph(backend, self.graph, self.donated)
        return self.executables[backend]


class CallToTrace(NamedTuple):
    """The call that a function is traced for."""

    name: str
    function: Callable[..., Any]
    arguments: Mapping[Place, Any]
    names: Mapping[Place, str]
    signatures: Mapping[Place, Signature]  # of the arguments that are not static
    inputs: Sequence[Storage]  # the contents of their arrays
    donate: frozenset[Place]


class TraceHistory(NamedTuple):
    """What earlier traces of the function have shown."""

    known: Collection[Location]  # the locations that were read
    varying: Collection[Location]  # the locations that have changed
    numbers: list[Any]


def call_with(function: Callable[..., Any], arguments: Mapping[Place, Any]) -> Any:
    keywords = {place: x for place, x in arguments.items() if isinstance(place, str)}
    return function(*(x for place, x in arguments.items() if isinstance(place, int)), **keywords)


class StandInsRefused(Exception):
    """The function may have told a stand-in from its value, so it has to be traced without any."""


@collecting_rarely()
def trace_call(call: CallToTrace, history: TraceHistory, *, stand_ins: bool) -> tuple[Traced, list[Host]]:
    """The trace, and the further inputs of this call. Raises `StandInsRefused` only if `stand_ins` is true."""
    recorder = Recorder(earlier_numbers=history.numbers)
    substitutes = Substitutes(recorder, enabled=stand_ins)
    try:
        return _trace_call(call, history, recorder, substitutes)
    finally:
        recorder.is_reporting = Recorder().is_reporting  # the observer's would keep all that it has seen alive
        if substitutes.locations:
            substitutes.forget()
            replace_leaked(recorder)


def _trace_call(
    call: CallToTrace, history: TraceHistory, recorder: Recorder, substitutes: Substitutes
) -> tuple[Traced, list[Host]]:
    contents = recorder.add(list, (), call.inputs)  # the prologue's first step, `prologue.ARGUMENTS`
    observer = Observer(call.name, substitutes, history.known, Walk(substitutes.offer))
    recorder.is_reporting = observer.is_reporting
    specs = [spec for signature in call.signatures.values() for spec in signature.specs]
    results = []

    def flat(*values: Value) -> Values:
        arrays = (
            Array(value, spec[2], exact=_number(contents, position) if is_number(spec) else None)
            for position, (value, spec) in enumerate(zip(values, specs, strict=True))
        )
        arguments = {**call.arguments, **{place: form.tree(arrays) for place, form in call.signatures.items()}}
        observer.add_argument(call.function, call.name)
        for place, argument in arguments.items():
            observer.add_argument(argument, call.names[place])
        with transform("jit"), observer.observing():
            result = call_with(call.function, arguments)
        found = _flatten_result(call.name, result)
        outputs = [as_array(array)._value for array in found.arrays]
        results.append((found.signature, builder(result), CallAudit(tape.audit, values, outputs, call.donate)))
        return outputs

    with recording(recorder):
        try:
            substitutes.place(history.varying)
            graph, captured = trace(flat, [Type(shape, dtype) for shape, dtype, _ in specs])
        except Exception as error:
            if substitutes.locations:
                raise StandInsRefused from error
            raise
        finally:
            substitutes.restore()
            for value in recorder.inputs:
                value.data = value.data.contents if isinstance(value.data, Readable) else value.data
    if substitutes.locations and observer.defeats_stand_ins:
        raise StandInsRefused
    watch = observer.watch()

    constants = [value for value in captured if value not in recorder.inputs]
    further = [value for value in captured if value in recorder.inputs]
    for value in constants:
        _require_contents(call.name, value)
    named = dict(zip(captured, graph.inputs, strict=False))
    inputs = (*map(named.__getitem__, constants), *graph.inputs[len(captured) :], *map(named.__getitem__, further))
    graph = Graph(inputs, graph.nodes, graph.outputs)
    ((returned, build, audit),) = results
    donated, donations = _donations(graph, len(constants), call, returned)
    traced = Traced(
        prune(graph),
        # Each constant gets a value of its own. That counts as a reference, so its storage is never donated.
        [Value(x.shape, x.dtype, x.data) for x in constants],
        donated,
        donations,
        build,
        watch,
        Prologue(recorder, [recorder.inputs[value] for value in further]),
        substitutes.locations,
        recorder.numbers,
        audit,
    )
    return traced, [_first_contents(call.name, value, recorder) for value in further]


def _number(contents: StandIn, position: int) -> Any:
    """The Python number that one of the call's arrays holds."""
    return derive(functools.partial(_item, position), contents)


def _item(position: int, inputs: Sequence[Storage]) -> Any:
    return np.asarray(inputs[position]).item()


def _flatten_result(name: str, result: Any) -> Any:
    try:
        return flatten(result)
    except UnknownLeaf as error:
        path, leaf = error.args
        raise DTypeError(
            f"jit: {name} returned a {type(leaf).__name__}{path and f' at {path}'}. Return arrays, numbers, "
            "strings and None, in tuples, lists, dicts or modules; ws.tree.register_node admits another container."
        ) from None


def _require_contents(name: str, constant: Value) -> None:
    if isinstance(constant.data, Donated):
        raise constant.data.error()
    if constant.data is None:
        raise TraceError(
            f"jit: {name} uses a traced {constant.type} that was left over from another transformed function, or from "
            "an earlier call. Return such an array from the function that makes it and pass it back as an argument; "
            "do not keep it in a global or an object."
        )


def _first_contents(name: str, value: Value, recorder: Recorder) -> Host:
    """An input as the trace saw it. The function may since have changed the variable that it comes from."""
    contents = recorder.results[recorder.inputs[value]] if value.data is None else value.data
    if contents.dtype == object:
        raise range_error(f"jit({name})", contents.item(), value.dtype)
    return dense(contents)


def _donations(
    graph: Graph, constants: int, call: CallToTrace, returned: Signature
) -> tuple[dict[int, int], list[Donation]]:
    start = 0
    sources: dict[int, tuple[Any, ...]] = {}
    spans: dict[Place, range] = {}
    for place, signature in call.signatures.items():
        if place in call.donate:
            spans[place] = range(start, start + len(signature.specs))
            sources.update(enumerate(_array_paths(signature), constants + start))
        start += len(signature.specs)
    paths = _array_paths(returned) if sources else []
    donated = _pair_donations_with_outputs(graph, sources, paths) if sources else {}
    taken = {source - constants: paths[output] for output, source in donated.items()}

    def is_replaced(span: range) -> bool:
        pairs = [(sources[constants + i], taken.get(i, ())) for i in span]
        trees = {new[: -len(old)] for old, new in pairs}
        return len(trees) == 1 and all(old and new[-len(old) :] == old for old, new in pairs)

    return donated, [
        Donation(place, span.start, [i - span.start for i in span if i in taken], is_replaced(span))
        for place, span in spans.items()
    ]


def _array_paths(signature: Signature) -> list[tuple[Any, ...]]:
    pairs = zip(signature.structure.paths(), signature.leaves, strict=True)
    return [path for path, leaf in pairs if not isinstance(leaf, Constant)]


def _pair_donations_with_outputs(
    graph: Graph, sources: dict[int, tuple[Any, ...]], paths: list[tuple[Any, ...]]
) -> dict[int, int]:
    """Give each donated input an output of its type, while any is left.

    The best is one at the same place in a returned tree, since that is nearly always its own updated value, and can
    be written as the input is read. Next comes the input itself, returned unchanged, and then the first that is free.
    """
    offers: dict[Hashable, collections.deque[int]] = collections.defaultdict(collections.deque)
    for output, (value, path) in enumerate(zip(graph.outputs, paths, strict=True)):
        for offer in (*((value.type, path[i:]) for i in range(len(path))), value, value.type):
            offers[offer].append(output)
    pairs: dict[int, int] = {}
    waiting = dict(sources)
    for preference in range(3):
        for source, path in list(waiting.items()):
            value = graph.inputs[source]
            queue = offers[((value.type, path), value, value.type)[preference]]
            while queue and queue[0] in pairs:
                queue.popleft()
            if queue:
                pairs[queue.popleft()] = source
                del waiting[source]
    return dict(sorted(pairs.items()))
