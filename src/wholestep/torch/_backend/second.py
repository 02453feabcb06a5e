"""A backward pass that is itself differentiated, as for a gradient penalty. PyTorch runs the graph again for it."""

import dataclasses
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from wholestep._base.errors import StateError
from wholestep.torch import _private
from wholestep.torch._backend.aliases import Fetch

_REMEDY = "Leave this model uncompiled, or compile the whole step with wholestep.torch.jit."


@dataclasses.dataclass(frozen=True)
class Rerun:
    """How to run a graph as one call ran it."""

    module: torch.fx.GraphModule
    is_random: bool
    grad_enabled: bool
    autocast: tuple[bool, torch.dtype]
    finders: Mapping[int, Fetch]  # from the arguments and the results to each differentiable output of the program

    def gradients(
        self,
        remembered: Sequence[Any],
        saved: Mapping[int, torch.Tensor],
        wanted: Sequence[int],
        cotangents: Sequence[torch.Tensor | None],
    ) -> dict[int, torch.Tensor]:
        """`saved` has the arguments that autograd kept, and copies of those that the graph overwrote."""
        if self.is_random:
            raise StateError(f"torch.compile cannot take a second derivative through random numbers. {_REMEDY}")
        args = [saved[at] if at in saved else _recalled(*entry) for at, entry in enumerate(remembered)]
        # One argument may be computed from another. A view of each separates their gradients.
        sources = {at: args[at].view_as(args[at]) for at in wanted}
        args = [sources.get(at, x) for at, x in enumerate(args)]
        args = [x.clone() if at in saved else x for at, x in enumerate(args)]
        enabled, dtype = self.autocast
        with torch.set_grad_enabled(self.grad_enabled), torch.autocast("cpu", dtype, enabled):
            returned = self.module(*args)
        pairs = [(find(args, returned), x) for at, find in self.finders.items() if (x := cotangents[at]) is not None]
        outputs, seeds = zip(*pairs, strict=True)
        found = torch.autograd.grad(outputs, [*sources.values()], seeds, create_graph=True, allow_unused=True)
        return dict(zip(sources, found, strict=True))


def remember(x: Any) -> tuple[Any, int | None]:
    """An argument and its version. A strong reference would be a cycle, once the caller wrote `x += f(x)`."""
    if not isinstance(x, torch.Tensor):
        return x, None
    return weakref.ref(x) if x.requires_grad else x.detach(), _private.version_of(x)


def _recalled(x: Any, version: int | None) -> Any:
    if version is not None:
        x = x() if isinstance(x, weakref.ref) else x
        if x is None or _private.version_of(x) != version:
            reason = "an input of the compiled graph has been freed, or changed in place"
            raise StateError(f"torch.compile cannot take this second derivative, because {reason}. {_REMEDY}")
    return x
