"""Intercepting the operations of PyTorch's dispatcher, for a recording.

This sits below autograd, so it sees the backward pass that PyTorch itself builds, with every custom function and hook.
"""

from typing import Any

import torch

from wholestep._array.standins import peek, plain
from wholestep._base.observing import unobserved
from wholestep.torch import _private
from wholestep.torch._numbers import leaves, mapped, unwrapped
from wholestep.torch._recording import Recorded, Recording
from wholestep.torch._rules.registry import UNMARKED_WRITES, rule_name
from wholestep.torch._tensors import Geometry, whole_storage


class DispatchMode(_private.TorchDispatchMode):
    supports_higher_order_operators = True  # so that it can name them

    def __init__(self, recording: Recording) -> None:
        super().__init__()
        self._recording = recording
        self._decomposing: str | None = None  # the operation that the step itself called

    @unobserved
    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if isinstance(operation, _private.HigherOrderOperator):
            self._recording.abandon(f"calls {operation.name()}, which wholestep cannot translate")
        with _private.without_function_modes():
            given = mapped(unwrapped, (args, kwargs or {}))
            args, kwargs = mapped(peek, given)
            name, recording = _private.name_of(operation), self._recording
            if recording.paused or name.startswith("profiler::"):
                return operation(*args, **kwargs)
            if not recording.accepts(leaves(given)):
                if any(parameter.is_written for parameter in _private.parameters_of(operation)):
                    recording.note_lasting_change()
                return operation(*args, **kwargs)
            recording.note_backward()
            if _private.is_composite(operation):
                with self:
                    return operation.decompose(*mapped(plain, given[0]), **mapped(plain, given[1]))
            if name.startswith("lift_fresh."):
                contents = whole_storage(args[0].untyped_storage(), args[0].dtype).clone()
                recording.storages[recording.ref(args[0], is_new=True).storage].constant = contents
            is_known = rule_name(name) or _is_view(operation, name) or operation is _private.READ_SCALAR
            if not is_known and _private.decomposition_of(operation):
                results = self._decompose(operation, name, given)
                if results is not NotImplemented:
                    return results
            return self._record(operation, name, given, args, kwargs)

    def _decompose(self, operation: Any, name: str, given: Any) -> Any:
        outer, self._decomposing = self._decomposing, self._decomposing or name
        try:
            with self:
                return _decomposed(operation, *given)
        finally:
            self._decomposing = outer

    def _record(self, operation: Any, name: str, given: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """`given` has the arguments with their stand-ins, and `args` and `kwargs` have them without."""
        recording, entry, is_view = self._recording, rule_name(name), _is_view(operation, name)
        named = dict(zip((p.name for p in _private.parameters_of(operation)), args, strict=False)) | kwargs
        written = [p.name for p in _private.parameters_of(operation) if p.is_written and not is_view]
        recording.save([named.get(parameter) for parameter in (*written, *UNMARKED_WRITES.get(entry or "", ()))])
        refs = recording.refs(given)
        with recording.refusing_errors(name):
            if torch.Tag.nondeterministic_seeded in operation.tags:
                results, draw = recording.draws.run(lambda: operation(*args, **kwargs), named.get("generator"))
            else:
                results, draw = operation(*args, **kwargs), None
        if operation is _private.READ_SCALAR:
            return recording.read_out(refs[0][0], results)
        if not recording.accepts(leaves(results)):
            return results
        if is_view and not name.startswith(("set_.", "resize_.", "resize_as_.")):
            if any(recording.position_of(x) is None for x in leaves(results) if isinstance(x, torch.Tensor)):
                recording.refuse(f"calls aten.{name} where that makes a copy")
        elif entry is None:
            name = self._decomposing or name
            recording.refuse(f"calls {name if '::' in name else 'aten.' + name}, which wholestep cannot translate")
        else:
            outputs = results if results is not None else named[written[0]] if written else ()
            keywords = {key: value for key, value in refs[1].items() if key not in written}
            made = recording.refs(outputs, is_new=True)
            recording.operations.append(Recorded(name, refs[0], keywords, made, recording.origin(), draw=draw))
        return results


def _is_view(operation: Any, name: str) -> bool:
    return bool(operation.is_view or torch.Tag.inplace_view in operation.tags or name.startswith("_unsafe_view."))


def _decomposed(operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """PyTorch's decompositions are Python that expects plain numbers."""
    decomposition = _private.decomposition_of(operation)
    assert decomposition is not None
    args, kwargs = mapped(plain, (args, kwargs))
    results = decomposition(*args, **kwargs)
    # An operation that is no view gives memory of its own, but its decomposition may hand back an argument.
    if results is NotImplemented or any(parameter.is_written for parameter in _private.parameters_of(operation)):
        return results
    taken = {x.untyped_storage() for x in leaves((args, kwargs)) if isinstance(x, torch.Tensor)}

    def own(x: Any) -> Any:
        is_shared = isinstance(x, torch.Tensor) and (x.untyped_storage() in taken or not Geometry.of(x).is_dense)
        return x.clone() if is_shared else x

    return mapped(own, tuple(results) if isinstance(results, tuple) else results)
