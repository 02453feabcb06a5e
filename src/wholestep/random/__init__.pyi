from ._continuous import gumbel as gumbel, normal as normal, truncated_normal as truncated_normal, uniform as uniform
from ._discrete import (
    bernoulli as bernoulli,
    categorical as categorical,
    choice as choice,
    permutation as permutation,
    randint as randint,
)
from ._gamma import beta as beta, dirichlet as dirichlet, gamma as gamma
from ._keys import bits as bits, fold_in as fold_in, key as key, next_key as next_key, seed as seed, split as split
from ._poisson import poisson as poisson
