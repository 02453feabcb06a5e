"""Growing a program one statement at a time. Each statement is traced as it is added, which gives its type."""

import contextlib
import math

import numpy as np

import wholestep as ws
from tests.fuzz.program import IMPORTS, Statement, Var, drawn
from wholestep._graph.core import Value

# Sizes lie on both sides of the vector lengths and tile heights, and many are prime.
SIZES = {
    "small": (1, 1, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8, 9),
    "odd": (1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 12, 13, 15, 16, 17, 23, 24, 31, 32, 33, 37, 48, 65),
    "large": (1, 3, 10, 16, 31, 32, 48, 50, 64, 67, 96, 100, 128, 131),
}
MOST_ELEMENTS = {"small": 600, "odd": 6000, "large": 60_000}


class Builder:
    def __init__(self, rng, scale, dtype):
        self.rng, self.scale, self.dtype = rng, scale, dtype
        self.choice, self.between = rng.choice, rng.randint
        self.limit = MOST_ELEMENTS[scale]
        self.inputs, self.statements = [], []
        self.pool = []  # the values that later moves may take up, oldest first
        self.depth = 0
        self.needs_reverse_mode = False
        self._count = 0
        self._namespace = {}
        exec(IMPORTS, self._namespace)

    def chance(self, probability):
        return self.rng.random() < probability

    def size(self, beside=1):
        """The length of a new axis, to go beside so many elements."""
        return self.choice([n for n in SIZES[self.scale] if n * beside <= self.limit] or [1])

    def shape(self, ndim):
        sizes = []
        for _ in range(ndim):
            sizes.append(self.size(math.prod(sizes)))
        self.rng.shuffle(sizes)
        return tuple(sizes)

    def axis(self, x):
        return self.rng.randrange(x.ndim)

    def name(self, prefix):
        self._count += 1
        return f"{prefix}{self._count}"

    def placeholder(self, shape, dtype, prefix="v"):
        var = Var(self.name(prefix), tuple(shape), dtype)
        self._namespace[var.name] = ws.Array(Value(var.shape, np.dtype(dtype)))
        return var

    def input(self, shape, dtype=None, contents=None):
        var = self.placeholder(shape, dtype or self.dtype, "x")
        self.inputs.append(drawn(var, self.rng.randrange(1000), contents))
        return var

    def weights(self, shape, fan_in, dtype):
        return self.input(shape, dtype, f"normal(0, {max(fan_in, 1) ** -0.5:.2g}, {{shape}})")

    def indices(self, shape, length, *, wrap=True):
        """Positions along an axis, with repeats. Now and then some are out of range, which must raise."""
        low, high = -length if wrap else 0, length + 3 * self.chance(0.06)
        return self.input(shape, self.choice(["int32", "int32", "int64"]), f"integers({low}, {high}, {{shape}})")

    def let(self, expression, *, before=""):
        """Add `name = expression`, after any definitions that it needs. A tuple is returned as its name."""
        exec(f"{before}result = {expression}", self._namespace)
        result = self._namespace["result"]
        name = self.name("t" if isinstance(result, tuple) else "v")
        var = None if isinstance(result, tuple) else Var(name, result.shape, result.dtype.name)
        self._namespace[name] = result
        self.statements.append(Statement(name, f"{before}{name} = {expression}", var))
        return var or name

    def pick(self, wanted=lambda x: True):
        """A value from the pool, most often the latest, or None."""
        found = [x for x in self.pool if wanted(x)]
        return found and (found[-1] if self.chance(0.95 if self.scale == "large" else 0.7) else self.choice(found))

    def floating(self, ndims=range(6)):
        """A value of float32 or float64 with elements, and one of these ranks. A near miss is made to fit."""
        x = self.pick(lambda x: x.size and (x.ndim or 0 in ndims))
        if not x or (x.ndim not in ndims and x.size < 4):
            return self.input(self.shape(self.choice([n for n in ndims if n <= 4])))
        if x.dtype not in ("float32", "float64"):
            x = self.let(f"{x}.astype({self.dtype!r})" if x.is_float else f"({x} % 7).astype({self.dtype!r})")
        if x.ndim not in ndims:
            ndim = self.choice(ndims)
            shape = (x.shape[0], *self.factors(x.size // x.shape[0], ndim - 1)) if ndim > 1 else (x.size,)
            x = self.let(f"{x}.reshape({shape})")
        return x

    def like(self, x):
        """An operand to broadcast against `x`: an earlier value, or an input of its shape or less."""
        twins = [y for y in self.pool if (y.shape, y.dtype) == (x.shape, x.dtype) and y != x]
        if twins and self.chance(0.6):
            return self.choice(twins)
        shape = [1 if self.chance(0.3) else n for n in x.shape][self.between(0, x.ndim) * self.chance(0.4) :]
        return self.input(shape, x.dtype, None if x.is_float or x.dtype == "bool" else "integers(-9, 10, {shape})")

    def factors(self, size, count):
        """`count` lengths whose product is `size`."""
        lengths = []
        for _ in range(count - 1):
            lengths.append(self.choice([n for n in range(1, min(size, 64) + 1) if size % n == 0]))
            size //= lengths[-1]
        return (*lengths, size)

    @contextlib.contextmanager
    def block(self, *parameters):
        """Collect the statements of a nested function. It sees the pool, and adds nothing to it."""
        outer = self.statements, self.pool, self.limit
        self.statements, self.pool, self.limit = [], [*self.pool, *parameters], self.limit // 4
        self.depth += 1
        yield self.statements
        self.depth -= 1
        self.statements, self.pool, self.limit = outer
