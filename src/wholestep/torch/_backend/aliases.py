"""How each result of a graph is made from the program's outputs, so that results share memory as they would have.

A result that is a view of an input, or that shares memory with another result, is made by `as_strided` outside the
program's autograd node. A later change in place then reaches the other tensors, and their gradients.
"""

import collections
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch

from wholestep._array.standins import StandIn
from wholestep.torch import _private
from wholestep.torch._recording import Recording, Ref, problem_with
from wholestep.torch._tensors import Geometry, Unsupported

Fetch: TypeAlias = Callable[[Sequence[Any], Sequence[Any]], Any]  # from the arguments and the program's outputs
HOOKED = "wholestep.hooked"  # in the metadata of an autograd node whose gradient passes through a hook


class Results:
    def __init__(
        self, recording: Recording, returned: Sequence[Any], given: dict[int, torch.Tensor], rewritten: list[int]
    ) -> None:
        """`rewritten` are the arguments that the graph changed in place, with autograd following the change."""
        self._recording = recording
        self.sources: list[Ref | StandIn] = []  # of the program's outputs
        self.differentiable: dict[int, torch.Tensor] = {}  # by position in `sources`
        self.finders: dict[int, Fetch] = {}  # for each of those, from the arguments and what the graph returns
        self._returned = returned
        self._known: dict[int, Fetch] = {id(x): _argument(at) for at, x in given.items()}
        self.rewritten = {at: self._source(given[at], _argument(at)) for at in rewritten}
        anchors = {recording.position_of(x): x for x in given.values() if x.numel()}
        groups: dict[int, list[torch.Tensor]] = collections.defaultdict(list)
        for x in {id(x): x for x in returned if isinstance(x, torch.Tensor)}.values():
            if problem := problem_with(x):
                raise Unsupported(f"returns {problem}")
            if x.requires_grad and x.is_leaf and _private.base_of(x) is x:
                raise Unsupported("makes a new tensor that requires a gradient")
            groups[recording.ref(x).storage].append(x)
        for storage, group in groups.items():
            anchor = anchors.get(storage)
            if anchor is None and len(group) > 1:
                anchor = _private.base_of(max(group, key=lambda x: (x.grad_fn is not None, x.numel())))
                if not Geometry.of(anchor).is_dense or anchor.nbytes != recording.storages[storage].nbytes:
                    raise Unsupported("returns several detached parts of one tensor")
                self._known[id(anchor)] = self._source(anchor)
            for x in group:
                if id(x) not in self._known:
                    is_view = anchor is not None and _is_plain_view(x, anchor)
                    self._known[id(x)] = self._view(x, anchor) if is_view and anchor is not None else self._source(x)
        self.fetches = [self._fetch(x) for x in returned]

    def _fetch(self, thing: Any) -> Fetch:
        if isinstance(thing, torch.Tensor):
            return self._known[id(thing)]
        if type(thing) is StandIn:
            return self._source(thing)
        if not isinstance(thing, bool | int | float | torch.Size | None):
            raise Unsupported(f"returns a {type(thing).__name__}")
        return lambda args, made: thing

    def _source(self, thing: Any, finder: Fetch | None = None) -> Fetch:
        position = len(self.sources)
        self.sources.append(thing if type(thing) is StandIn else self._recording.ref(thing))
        if type(thing) is not StandIn and thing.grad_fn is not None:
            self.differentiable[position] = thing
            self.finders[position] = finder or self._finder(thing)
        return lambda args, made: made[position]

    def _finder(self, tensor: torch.Tensor) -> Fetch:
        """The tensor is a result, or else the base of one."""
        if (at := next((at for at, x in enumerate(self._returned) if x is tensor), None)) is not None:
            return lambda args, returned: returned[at]
        views = (at for at, x in enumerate(self._returned) if isinstance(x, torch.Tensor))
        view = next(at for at in views if _private.base_of(self._returned[at]) is tensor)
        return lambda args, returned: _private.base_of(returned[view])

    def _view(self, view: torch.Tensor, anchor: torch.Tensor) -> Fetch:
        if view.dtype != anchor.dtype:
            raise Unsupported(f"returns a tensor of {anchor.dtype} viewed as one of {view.dtype}")
        find, shape, strides = self._known[id(anchor)], view.shape, view.stride()
        offset = view.storage_offset() - anchor.storage_offset()
        is_detached = view.grad_fn is None and (anchor.requires_grad or _private.base_of(view) is not anchor)

        def fetch(args: Sequence[Any], made: Sequence[Any]) -> torch.Tensor:
            base: torch.Tensor = find(args, made).detach() if is_detached else find(args, made)
            return base.as_strided(shape, strides, base.storage_offset() + offset)

        return fetch


def _is_plain_view(view: torch.Tensor, anchor: torch.Tensor) -> bool:
    """Whether its gradient, if any, only moves to the anchor. A custom function may return a view and do more."""
    node = view.grad_fn
    if node is not None and _private.base_of(view) is not _private.base_of(anchor):
        return False
    while node is not None and node is not anchor.grad_fn:
        if isinstance(node, torch.autograd.function.BackwardCFunction):
            return False
        if HOOKED in node.metadata:
            raise Unsupported("returns a view that has a hook. Register the hook on a clone")
        node = node.next_functions[0][0]
    return True


def _argument(position: int) -> Fetch:
    return lambda args, made: args[position]
