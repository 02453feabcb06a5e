"""Whether a signature has come often enough to repay compiling. It goes by counts, so a run repeats.

The estimates are rough, and only their ratios matter.
"""

import math
from typing import Any

import torch

from wholestep.torch import _private
from wholestep.torch._numbers import leaves

_EAGER_SECONDS_PER_OPERATION = 5e-6
_EAGER_SECONDS_PER_ELEMENT = 5e-10
_EAGER_SECONDS_PER_MULTIPLY_ADD = 2e-11
_COMPILE_SECONDS = 0.3
_COMPILE_SECONDS_PER_OPERATION = 3e-3
_SHARE_SAVED = 0.3  # of an eager step's time, by running it compiled
_SHARE_AT_RISK = 0.05  # of the time so far, that may go to compiles which have not yet been repaid
# A signature that makes up this share of the calls, after this many, is taken to be how the loop will go on.
_STEADY = ((3, 0.75), (12, 0.4))


class Work(_private.TorchDispatchMode):
    """Counts what a step does while PyTorch runs it."""

    def __init__(self) -> None:
        super().__init__()
        self.eager_seconds, self.compile_seconds = 0.0, _COMPILE_SECONDS

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        results = operation(*args, **(kwargs or {}))
        self.eager_seconds += _EAGER_SECONDS_PER_OPERATION
        if not operation.is_view:
            sizes = [x.numel() for x in leaves((args, results)) if isinstance(x, torch.Tensor)]
            self.eager_seconds += sum(sizes) * _EAGER_SECONDS_PER_ELEMENT
            self.compile_seconds += _COMPILE_SECONDS_PER_OPERATION * max(1, len(sizes) // 3)
            if any(word in _private.name_of(operation) for word in ("mm.", "convolution", "attention", "rnn")):
                # An m x k by k x n product has operands and a result whose sizes multiply to (m k n) squared.
                self.eager_seconds += math.sqrt(math.prod(sorted(sizes)[-3:])) * _EAGER_SECONDS_PER_MULTIPLY_ADD
        return results


class Economy:
    def __init__(self) -> None:
        self.calls = self.compiled_calls = self.compiles = 0
        self.work: Work | None = None

    def is_steady(self, calls: int) -> bool:
        """`calls` is the number that have had one signature."""
        return any(calls >= least and calls >= share * self.calls for least, share in _STEADY)

    def repays(self, missed: int) -> bool:
        """`missed` is the number of calls that PyTorch has run, and that one more program would have served."""
        if self.work is None:
            return False
        step, compile_ = self.work.eager_seconds, self.work.compile_seconds
        earned = step * (self.calls * _SHARE_AT_RISK + self.compiled_calls * _SHARE_SAVED)
        return missed * step * _SHARE_SAVED >= compile_ and earned >= (self.compiles + 1) * compile_
