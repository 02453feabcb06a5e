"""The hooks on the autograd node that stores a leaf's gradient, which PyTorch has no way to list.

That node lives only while someone holds it. To hold it here would make a backward pass fail once the leaf's shape had
changed. So the node is looked up afresh, and only when a hook has been registered somewhere since the last look.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from wholestep._base.forks import new_lock
from wholestep.torch import _private

_lock = new_lock()
_own_handles = 0  # those that were made only to look at a node


def next_handle() -> int:
    """The number that the handle of the next hook will have."""
    return RemovableHandle.next_id


def is_handle_from_before(thing: Any, first_handle: int) -> bool:
    return isinstance(thing, RemovableHandle) and thing.id < first_handle


def on_accumulator(leaf: torch.Tensor) -> list[Any]:
    """The hooks that run before the leaf's gradient is stored, then those that run after."""
    global _own_handles
    if _private.owners_of_tensor(leaf) == 1 or leaf.is_inference():  # a node would be one more owner
        return []
    was_trained, hooks = leaf.requires_grad, []
    with _lock, torch.inference_mode(False), torch.enable_grad():
        view = leaf.requires_grad_().view_as(leaf)  # a step may thaw it for a while
        leaf.requires_grad = was_trained
        node = view.grad_fn and view.grad_fn.next_functions[0][0]  # a view that was made under `no_grad` has none
        for register in (node.register_prehook, node.register_hook) if node else ():
            with register(lambda *gradients: None) as handle:  # its handle leads to the table of all such hooks
                table = handle.hooks_dict_ref()
            _own_handles += 1
            hooks += table.values()
    return hooks


class AccumulatorWatch:
    """The check that the nodes of some leaves have the hooks that they had."""

    def __init__(self, leaves: Sequence[torch.Tensor]) -> None:
        self._leaves, self._registered = leaves, _registered()
        self._hooks = [*map(on_accumulator, leaves)]
        self._has_hooks = any(self._hooks)  # if so, it looks on every call, since no count shows that one has gone

    def holds(self) -> bool:
        if (registered := _registered()) != self._registered or self._has_hooks:
            if [*map(on_accumulator, self._leaves)] != self._hooks:
                return False
            self._registered = registered
        return True


def _registered() -> int:
    with _lock:
        return RemovableHandle.next_id - _own_handles
