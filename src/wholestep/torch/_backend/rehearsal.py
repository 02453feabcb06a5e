"""Recording one of Dynamo's graphs with its backward pass. It runs on copies of the inputs, and so changes nothing."""

import contextlib
import dataclasses
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from wholestep._array import standins
from wholestep._graph.core import Origin
from wholestep.torch import _private
from wholestep.torch._arguments import autocast_state
from wholestep.torch._backend.aliases import HOOKED, Results
from wholestep.torch._functions import intercepting
from wholestep.torch._recording import Recording, Ref, problem_with
from wholestep.torch._tensors import Geometry, Unsupported, span_of

_FRAME = re.compile(r'File "(.+)", line (\d+)')
_NOWHERE = ("<torch.compile>", 0)
_PYTORCH = os.path.dirname(torch.__file__) + os.sep


class _GraphRecording(Recording):
    """The user's frames are gone, so a line comes from the node of the graph that is running."""

    place = _NOWHERE

    def origin(self) -> Origin:
        if (node := _private.running_backward_node()) is not None:
            return Origin(*self._forward_origins.get(_private.serial_number(node), self.place)[:2], "backward")
        origin = Origin(self.place[0], self.place[1], "forward")
        self._forward_origins.setdefault(_private.serial_number(), origin)
        return origin


class _Interpreter(torch.fx.Interpreter):
    def __init__(self, module: torch.fx.GraphModule, recording: _GraphRecording) -> None:
        super().__init__(module)
        self._recording, self.extra_traceback = recording, False

    def run_node(self, n: torch.fx.Node) -> Any:
        self._recording.place = _place_of(n) or self._recording.place
        try:
            result = super().run_node(n)
        except NotImplementedError as error:  # as torch.cond raises under a recording
            self._recording.refuse(f"calls {getattr(n.target, '__name__', n.target)}, which wholestep cannot translate")
            raise self._recording.problems[0] from error
        for x in map(self.env.get, n.all_input_nodes):
            if isinstance(x, torch.Tensor) and x.grad_fn is not None and any(_private.hooks_of(x)):
                x.grad_fn.metadata[HOOKED] = True
        return result


def first_place(module: torch.fx.GraphModule) -> tuple[str, int]:
    return next(filter(None, map(_place_of, module.graph.nodes)), _NOWHERE)


def _place_of(node: torch.fx.Node) -> tuple[str, int] | None:
    """The innermost line outside PyTorch."""
    frames = [(file, int(line)) for file, line in _FRAME.findall(node.stack_trace or "")]
    return next((frame for frame in reversed(frames) if not frame[0].startswith(_PYTORCH)), None)


@dataclasses.dataclass
class Rehearsal:
    recording: Recording
    inputs: dict[int, Ref]  # the memory of each tensor among the arguments, by its position
    results: Results
    cotangents: dict[int, Ref]  # by the position of a source of the results
    gradients: dict[int, Ref]  # by the position of an argument
    leaves_grad_enabled: bool


def rehearse(module: torch.fx.GraphModule, args: Sequence[Any]) -> Rehearsal:
    """Raises `Unsupported`, or whatever the graph raises."""
    with _restoring_state():
        return _rehearse(module, args)


def _rehearse(module: torch.fx.GraphModule, args: Sequence[Any]) -> Rehearsal:
    recording = _GraphRecording()
    memory = {at: _copied_memory(x) for at, x in enumerate(args) if isinstance(x, torch.Tensor)}
    leaves = {at: x.as_strided(args[at].shape, args[at].stride()).detach() for at, x in memory.items()}
    with torch.enable_grad():
        given = {at: _Interior.apply(x.requires_grad_()) if args[at].requires_grad else x for at, x in leaves.items()}
    inputs = {at: recording.ref(x) for at, x in memory.items()}
    before = {at: (_placement(x), x.grad_fn) for at, x in given.items()}
    with standins.recording(recording.numbers):
        autocast = autocast_state()
        with intercepting(recording):
            returned = _Interpreter(module, recording).run(*(given.get(at, x) for at, x in enumerate(args)))
        leaves_grad_enabled = torch.is_grad_enabled()
        _raise_problem(recording)
        if autocast != autocast_state():
            raise Unsupported("turns autocast on or off, and leaves it so")
        for at, x in given.items():
            if _placement(x) != before[at][0] or (x.grad_fn is None and (x.requires_grad or args[at].requires_grad)):
                raise Unsupported("changes the shape, the memory or the requires_grad of a tensor that it is given")
        rewritten = [at for at, x in given.items() if x.grad_fn is not before[at][1]]
        results = Results(recording, returned, given, rewritten)
        wanted = {at: x for at, x in leaves.items() if x.requires_grad}
        cotangents, gradients = _backward(recording, results, wanted)
    return Rehearsal(recording, inputs, results, cotangents, gradients, leaves_grad_enabled)


def _backward(
    recording: Recording, results: Results, leaves: dict[int, torch.Tensor]
) -> tuple[dict[int, Ref], dict[int, Ref]]:
    if not (outputs := results.differentiable):
        return {}, {}
    if not leaves:
        raise Unsupported("returns a tensor whose gradient leads to none of its inputs")
    cotangents = {}
    for at, x in outputs.items():
        shape, strides, _ = Geometry.of(x).without_gaps
        cotangents[at] = torch.empty_strided(shape, strides, dtype=x.dtype).fill_(1)
    refs = {at: recording.ref(x) for at, x in cotangents.items()}
    with torch.autocast("cpu", enabled=False), intercepting(recording):
        found = torch.autograd.grad([*outputs.values()], [*leaves.values()], [*cotangents.values()], allow_unused=True)
    _raise_problem(recording)
    return refs, {at: recording.ref(x) for at, x in zip(leaves, found, strict=True) if x is not None}


class _Interior(torch.autograd.Function):
    """A tensor with a leaf's memory that is not a leaf itself, so that the graph may change it in place."""

    @staticmethod
    def forward(context: Any, leaf: torch.Tensor) -> torch.Tensor:
        return leaf.detach()

    @staticmethod
    def backward(context: Any, cotangent: torch.Tensor) -> torch.Tensor:
        return cotangent


def _copied_memory(tensor: torch.Tensor) -> torch.Tensor:
    if problem := problem_with(tensor):
        raise Unsupported(f"is given {problem}")
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        raise Unsupported(f"is given a {type(tensor).__name__}")
    return (tensor.detach() if Geometry.of(tensor).is_dense else span_of(tensor)).clone()


@contextlib.contextmanager
def _restoring_state() -> Iterator[None]:
    """The user's hooks on saved tensors, as those of checkpointing, must not see the rehearsal either."""
    enabled, dtype = autocast_state()
    with (
        torch.random.fork_rng(devices=[]),
        torch.set_grad_enabled(torch.is_grad_enabled()),
        _private.without_saved_tensor_hooks(),
    ):
        try:
            yield
        finally:
            torch.set_autocast_enabled("cpu", enabled)
            torch.set_autocast_dtype("cpu", dtype)


def _placement(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride()


def _raise_problem(recording: Recording) -> None:
    if recording.problems:
        raise recording.problems[0]
