"""The rules that translate PyTorch's operations. Importing a module enters its rules in the registry."""

from wholestep.torch._rules import (
    activations,
    arrangement,
    attention,
    creation,
    embeddings,
    indexing,
    losses,
    norms,
    optimisers,
    pointwise,
    pooling,
    products,
    recurrent,
    reductions,
    resizing,
    sampling,
)

__all__ = [
    "activations",
    "arrangement",
    "attention",
    "creation",
    "embeddings",
    "indexing",
    "losses",
    "norms",
    "optimisers",
    "pointwise",
    "pooling",
    "products",
    "recurrent",
    "reductions",
    "resizing",
    "sampling",
]
