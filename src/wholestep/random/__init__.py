"""Random numbers from keys, with JAX's names.

A key is a uint32 Array of shape (2,). A draw depends only on its key and arguments, so it works inside a compiled step,
and the same key gives the same draw again: get new keys from `split` or `fold_in`.
"""

from wholestep.random._continuous import gumbel, normal, truncated_normal, uniform
from wholestep.random._discrete import (
    _as_chance as _as_chance,
    _bernoulli_at as _bernoulli_at,
    bernoulli,
    categorical,
    choice,
    permutation,
    randint,
)
from wholestep.random._gamma import beta, dirichlet, gamma
from wholestep.random._keys import bits, fold_in, key, next_key, seed, split
from wholestep.random._poisson import poisson

__all__ = [
    "bernoulli",
    "beta",
    "bits",
    "categorical",
    "choice",
    "dirichlet",
    "fold_in",
    "gamma",
    "gumbel",
    "key",
    "next_key",
    "normal",
    "permutation",
    "poisson",
    "randint",
    "seed",
    "split",
    "truncated_normal",
    "uniform",
]
