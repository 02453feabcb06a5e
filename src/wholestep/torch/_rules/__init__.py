"""The rules that translate PyTorch's operations. Importing a module enters its rules in the registry."""

from wholestep.torch._rules import basic

__all__ = ["basic"]
