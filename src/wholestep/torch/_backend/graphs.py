"""`torch.compile(model, backend="wholestep")`: deciding for each call whether a program runs it, or PyTorch does."""

import dataclasses
import operator
import warnings
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from wholestep._backends import devices
from wholestep._base.collecting import collecting_rarely
from wholestep._base.errors import ArgumentError, DeviceError, TraceError
from wholestep._base.options import as_bool
from wholestep._base.settings import default_device
from wholestep.torch import _private, _rules  # noqa: F401
from wholestep.torch._backend.building import build_program
from wholestep.torch._backend.rehearsal import first_place, rehearse
from wholestep.torch._backend.running import Program
from wholestep.torch._economy import Economy, Work, size_of
from wholestep.torch._jit import recording_lock
from wholestep.torch._step import MISSED
from wholestep.torch._tensors import Unsupported

_MAX_SIGNATURES = 256  # the oldest goes first
_FORM = operator.attrgetter("__class__", "shape", "dtype", "is_cpu", "requires_grad")
_warned: set[str] = set()  # Dynamo may hand over the same lines many times


@dataclasses.dataclass
class _Signature:
    size: int
    program: Program | None = None
    calls: int = 0


class CompiledGraph:
    def __init__(self, module: torch.fx.GraphModule, is_static: bool, device: str | None, strict: bool) -> None:
        self._module, self._device, self._strict = module, device, strict
        self._is_static, self._is_refused = is_static, False
        self._signatures: dict[Hashable, _Signature] = {}
        self.economy = Economy()

    def __call__(self, *args: Any) -> Any:
        if self._is_refused or _private.is_intercepted() or _private.differentiates_forward():
            return self._module(*args)
        try:
            key: Hashable = tuple([(_FORM(x), x.stride()) if isinstance(x, torch.Tensor) else repr(x) for x in args])
        except RuntimeError:  # a sparse or nested tensor has no strides, and the rehearsal will say so
            key = None
        signature = self._signatures.get(key) or self._add_signature(key, args)
        signature.calls += 1
        self.economy.calls += 1
        self.economy.size += signature.size
        if signature.program is None and self._is_due(signature):
            try:
                with recording_lock, collecting_rarely():
                    signature.program = self._build(args)
            except Exception as error:
                results = self._module(*args)  # an error of the graph's own comes again here
                self._refuse(error)
                return results
            self.economy.compiles += 1
            self.economy.recordings += 1
        if signature.program is not None and (results := signature.program(args)) is not MISSED:
            self.economy.compiled_calls += 1
            self.economy.compiled_size += signature.size
            return results
        # Operations with graphs of their own, such as torch.cond, refuse to be counted.
        if self.economy.work is None and signature.program is None and not any(self._module.children()):
            with Work(signature.size) as self.economy.work:
                return self._module(*args)
        return self._module(*args)

    def _add_signature(self, key: Hashable, args: Sequence[Any]) -> _Signature:
        if len(self._signatures) >= _MAX_SIGNATURES:
            self._signatures.pop(next(iter(self._signatures)), None)
        self.economy.signatures += 1
        return self._signatures.setdefault(key, _Signature(size_of(args)))

    def _is_due(self, signature: _Signature) -> bool:
        """Dynamo makes sizes symbolic once it has seen them change. Each signature must then repay compiling."""
        # Checkpointing repeats a call, and needs the same saved tensors and random bits both times.
        if self._strict or self._is_static or _private.may_be_checkpointed():
            return True
        return self.economy.is_steady(signature.calls) or self.economy.repays(signature.calls, signature.size)

    def _build(self, args: Sequence[Any]) -> Program:
        backend = devices.backend(self._device or default_device())
        rehearsal = rehearse(self._module, args)
        try:
            return build_program(self._module, args, rehearsal, backend)
        except DeviceError as error:
            raise Unsupported(f"cannot run on {backend.name} ({error})") from error

    def _refuse(self, error: Exception) -> None:
        reason = f"raised {type(error).__name__} while it was being recorded ({error})"
        problem = error if isinstance(error, Unsupported) else Unsupported(reason)
        place = problem.place or first_place(self._module)
        message = f"wholestep cannot compile a graph of torch.compile ({place[0]}:{place[1]}): it {problem}."
        if self._strict:
            raise TraceError(message) from error
        self._is_refused = True
        if message not in _warned:
            _warned.add(message)
            warnings.warn_explicit(f"{message} It runs in PyTorch as written.", UserWarning, *place)


def _keep_random_state_in_checkpoints(module: torch.fx.GraphModule) -> None:
    """Dynamo's form of `checkpoint` leaves it to the back end to repeat dropout's masks. PyTorch's own form does so."""
    for inner in module.modules():
        if isinstance(inner, torch.fx.GraphModule):
            for node in inner.graph.nodes:
                if node.op == "call_function" and _private.is_checkpoint(node.target):
                    node.target = _checkpointed
                    inner.recompile()


def _checkpointed(function: torch.fx.GraphModule, *args: Any, **options: Any) -> Any:
    """The options are those of `checkpoint`, which only trade time for memory."""
    return checkpoint(function, *args, use_reentrant=False)


def compile_graph(
    module: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Any:
    """The back end that `torch.compile` finds under the name "wholestep". `mode` is Inductor's, and changes nothing."""
    options = dict(options or {})
    device, strict = options.pop("device", None), as_bool("torch.compile", "strict", options.pop("strict", False))
    if options:
        raise ArgumentError(f"The wholestep back end has the options device and strict, but got {', '.join(options)}.")
    _keep_random_state_in_checkpoints(module)
    is_static = not any(isinstance(x, torch.SymInt) for x in example_inputs)
    return CompiledGraph(module, is_static, None if device is None else devices.canonical_name(device), strict).__call__
