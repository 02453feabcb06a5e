"""Whether a signature has come often enough to repay compiling. It goes by counts, so a run repeats.

The seconds are estimates, fitted to fine-tuning MiniLM (`benchmarks/lengths.py`). Only their ratios matter.
"""

import contextlib
import dataclasses
import functools
import math
import threading
from collections.abc import Iterable
from typing import Any, Self

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from wholestep.torch import _private
from wholestep.torch._numbers import leaves

_EAGER_SECONDS_PER_OPERATION = 5e-6
_EAGER_SECONDS_PER_ELEMENT = 3e-10  # on one thread, as is the next
_EAGER_SECONDS_PER_MULTIPLY_ADD = 2.5e-11
_COMPILE_SECONDS = 0.4
_COMPILE_SECONDS_PER_OPERATION = 3e-3
_SHARE_SAVED = 0.25  # of an eager step's time, by running it compiled
_SHARE_SAVED_IN_UPDATES = 0.6  # of an optimiser's, which makes about ten passes over memory where a program makes one
_SHARE_AT_RISK = 0.05  # of the time so far, that may go to compiles which have not yet been repaid
# A signature is taken to be how the loop will go on once it has come this often, and makes up this share of the calls.
_STEADY = ((3, 1.0), (12, 0.75))
# Less will do while there are few signatures, such as a full and a last batch in training and in evaluation.
_FEW_SIGNATURES, _STEADY_AMONG_FEW = 6, (*_STEADY, (12, 0.4))
_PRODUCTS = ("mm.", "convolution", "attention", "rnn")


@dataclasses.dataclass
class Cost:
    """What some operations take, in seconds."""

    fixed: float = 0.0  # in PyTorch, whatever the size of the batch
    scaled: float = 0.0  # in PyTorch, for each element of the arguments
    compile: float = _COMPILE_SECONDS

    def eager(self, calls: int, size: int) -> float:
        """`size` is the number of elements in the arguments of all those calls."""
        return calls * self.fixed + size * self.scaled


class Work(_private.TorchDispatchMode):
    """Counts what a call does while PyTorch runs it. Each optimiser's update is counted apart from the rest."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Any part of the step that is under `torch.compile` runs as it does in other calls."""
        return True

    def __init__(self, size: int) -> None:
        super().__init__()
        self.rest = self._current = Cost()
        self.updates: dict[torch.optim.Optimizer, Cost] = {}
        self._size, self._threads, self._thread = size, torch.get_num_threads(), threading.get_ident()
        self._parameter_sizes: set[int] = set()
        self._hooks = contextlib.ExitStack()

    def __enter__(self) -> Self:
        self._hooks.enter_context(register_optimizer_step_pre_hook(functools.partial(self._switch, True)))
        self._hooks.enter_context(register_optimizer_step_post_hook(functools.partial(self._switch, False)))
        super().__enter__()
        return self

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        self._hooks.close()

    def _switch(self, begins: bool, optimiser: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        """A fused optimiser has little to gain, and one that is given a closure runs the model too."""
        is_plain = type(optimiser).__module__.startswith("torch.optim") and not (any(args[1:]) or any(kwargs.values()))
        if threading.get_ident() == self._thread and is_plain and not optimiser.defaults.get("fused"):
            self._current = self.updates.setdefault(optimiser, Cost()) if begins else self.rest

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        results, cost = operation(*args, **(kwargs or {})), self._current
        tensors = [x for x in leaves((args, results)) if isinstance(x, torch.Tensor)]
        self._parameter_sizes.update(x.numel() for x in tensors if isinstance(x, torch.nn.Parameter))
        cost.fixed += _EAGER_SECONDS_PER_OPERATION
        if isinstance(operation, _private.HigherOrderOperator) or operation.is_view:
            return results
        sizes = [x.numel() for x in {id(x): x for x in tensors}.values()]
        cost.compile += _COMPILE_SECONDS_PER_OPERATION * max(1, len(sizes) // 3)
        like_weights = sum(size for size in sizes if size in self._parameter_sizes or cost is not self.rest)
        seconds = (sum(sizes) - like_weights) * _EAGER_SECONDS_PER_ELEMENT
        if any(word in _private.name_of(operation) for word in _PRODUCTS):
            # An m x k by k x n product has operands and a result whose sizes multiply to (m k n) squared.
            seconds += math.sqrt(math.prod(sorted(sizes)[-3:])) * _EAGER_SECONDS_PER_MULTIPLY_ADD
        cost.fixed += like_weights * _EAGER_SECONDS_PER_ELEMENT / self._threads
        cost.scaled += seconds / self._threads / self._size
        return results


def size_of(arguments: Iterable[Any]) -> int:
    """The number of elements in a call's batch, which is at least 1."""
    return sum(x.numel() for x in arguments if type(x) is torch.Tensor) or 1


class Economy:
    """The accounts of one function. A size is the total of `size_of` over some calls."""

    def __init__(self) -> None:
        self.calls = self.size = self.compiled_calls = self.compiled_size = 0
        self.signatures = self.recordings = self.compiles = 0
        self.calls_with_updates: int | None = None  # in PyTorch, since the optimisers' updates were compiled alone
        self.work: Work | None = None

    def is_steady(self, calls: int) -> bool:
        """`calls` is the number that have had one signature."""
        rules = _STEADY_AMONG_FEW if self.signatures <= _FEW_SIGNATURES else _STEADY
        return any(calls >= least and calls >= share * self.calls for least, share in rules)

    def repays(self, missed: int, size: int) -> bool:
        """PyTorch has run `missed` calls, each of `size`, that one more program would have served."""
        if self.work is None:
            return False
        saved = self.work.rest.eager(missed, missed * size) * _SHARE_SAVED
        saved += missed * self._update_seconds * _SHARE_SAVED_IN_UPDATES if self.calls_with_updates is None else 0
        cost = self.work.rest.compile + self._update_compile
        return saved >= cost and self._credit() >= cost

    def updates_repay(self) -> bool:
        """Whether to compile the optimisers' updates alone. They are the same for every signature."""
        saved = (self.calls - self.compiled_calls) * self._update_seconds * _SHARE_SAVED_IN_UPDATES
        return 0 < self._update_compile <= saved and self._credit() >= self._update_compile

    @property
    def _update_seconds(self) -> float:
        return sum(cost.fixed for cost in self.work.updates.values()) if self.work else 0.0

    @property
    def _update_compile(self) -> float:
        return sum(cost.compile for cost in self.work.updates.values()) if self.work else 0.0

    def _credit(self) -> float:
        """The seconds that may go to compiling: those saved so far and those at risk, less those spent."""
        assert self.work is not None
        rest, updates = self.work.rest, self._update_seconds
        at_risk = (rest.eager(self.calls, self.size) + self.calls * updates) * _SHARE_AT_RISK
        saved = rest.eager(self.compiled_calls, self.compiled_size) * _SHARE_SAVED
        saved += (self.compiled_calls + (self.calls_with_updates or 0)) * updates * _SHARE_SAVED_IN_UPDATES
        spent = self.recordings * rest.compile
        spent += (self.recordings + (self.calls_with_updates is not None)) * self._update_compile
        return at_risk + saved - spent
