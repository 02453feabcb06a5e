"""Results that the caller may differentiate, although a program builds no autograd graph."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch

from wholestep.torch import _private
from wholestep.torch._arguments import autocast_state, fields_of_batch

LEAVES_BACKWARD = "leaves the backward pass to its caller. Compile the whole step, or call it under torch.no_grad()"


def can_be_differentiated(tensors: Sequence[torch.Tensor], first_node: int) -> bool:
    """Whether PyTorch could still run a backward pass from one of a step's results.

    It cannot once a node on the way has freed its saved tensors, or one of those has been changed in place. Nodes whose
    serial numbers are below `first_node` come from before the step, and may be others in the next call.
    """

    def is_intact(root: Any) -> bool:
        waiting, seen = [root], {root}
        while waiting:
            node = waiting.pop()
            if node in spent or _private.has_lost_saved_tensors(node):
                spent.add(node)
                return False
            following = {x for x, _ in node.next_functions if x and _private.serial_number(x) >= first_node} - seen
            seen |= following
            waiting += following
        return True

    spent: set[Any] = set()
    return any(is_intact(tensor.grad_fn) for tensor in tensors)


class Recomputed(torch.autograd.Function):
    """The results of a function that only infers, outside `no_grad`. A backward pass runs it again in PyTorch."""

    @staticmethod
    def forward(
        context: Any, recompute: Callable[[], Any], results: list[torch.Tensor], saved: Any, *sources: torch.Tensor
    ) -> Any:
        context.recompute, context.sources, context.autocast = recompute, sources, autocast_state()
        context.save_for_backward(*saved)
        context.set_materialize_grads(False)  # what only an unused result depends on must get no gradient
        return tuple(results)

    @staticmethod
    def backward(context: Any, *cotangents: torch.Tensor | None) -> Any:
        context.saved_tensors  # noqa: B018  It raises if one has been changed in place
        again, (enabled, dtype) = torch.is_grad_enabled(), context.autocast
        with torch.enable_grad(), torch.autocast("cpu", dtype, enabled):
            results = _with_graphs(context.recompute())
        used, seeds = zip(*(pair for pair in zip(results, cotangents, strict=True) if pair[1] is not None), strict=True)
        gradients = torch.autograd.grad(used, context.sources, seeds, create_graph=again, allow_unused=True)
        return None, None, None, *gradients


def _with_graphs(result: Any) -> list[torch.Tensor]:
    """The distinct tensors of a result that have a `grad_fn`, in the order in which the builder meets them."""
    if isinstance(result, torch.Tensor):
        return [result] if result.grad_fn is not None else []
    children = (_private.split_container(result) or [[]])[0]
    if dataclasses.is_dataclass(result) and not children:
        children = list(fields_of_batch(result).values())
    return list({id(x): x for child in children for x in _with_graphs(child)}.values())
