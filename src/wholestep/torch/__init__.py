"""Compiling a training step that is written in PyTorch. This is the `torch` extra."""

from wholestep.torch._jit import jit

__all__ = ["jit"]
