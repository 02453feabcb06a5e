"""A random program. It is held as source text, so that what is run and what is printed for a fault are the same."""

import dataclasses
import functools
import math
import re
import textwrap

import wholestep as ws

IMPORTS = "import numpy as np\nimport wholestep as ws\nfrom wholestep import nn\n"
_NAME = re.compile(r"\b[tvx]\d+\b")

# What `function` does with `forward`. `FLOATS` are the floating inputs, and `loss` weighs each floating output.
DERIVATIVES = {
    "none": "return forward(*xs)",
    "grad": "(_, ys), grads = ws.value_and_grad(loss, FLOATS, has_aux=True)(*xs)\nreturn ys, grads",
    "update": (
        "(value, _), grads = ws.value_and_grad(loss, FLOATS, has_aux=True)(*xs)\n"
        "return [xs[i] - 0.5 * g for i, g in zip(FLOATS, grads)], value"
    ),
    "jvp": "return ws.jvp(forward, xs, [ws.flip(x) if i in FLOATS else None for i, x in enumerate(xs)])",
    "second": (
        "slopes = lambda *xs: sum(ws.sum(g * g) for g in ws.grad(loss, FLOATS, has_aux=True)(*xs)[0])\n"
        "return ws.grad(slopes, FLOATS)(*xs)"
    ),
    "vmap": (
        "each = lambda x: ws.grad(loss, FLOATS, has_aux=True)(x, *xs[1:])\n"
        "return vmap(each)(ws.stack([xs[0], ws.flip(xs[0]), xs[0]]))"
    ),
    "mapped": "return vmap(forward)(*(ws.stack([x, ws.flip(x), x // 2 if 'int' in x.dtype.name else x]) for x in xs))",
}


def example_by_example(function):
    """What `ws.vmap` must equal. The reference uses it, so that the batching rules are checked too."""
    return lambda *xs: ws.tree.map(lambda *ys: ws.stack(ys), *(function(*one) for one in zip(*xs, strict=True)))


@dataclasses.dataclass(frozen=True)
class Var:
    name: str
    shape: tuple
    dtype: str

    def __str__(self):
        return self.name

    @property
    def ndim(self):
        return len(self.shape)

    @property
    def size(self):
        return math.prod(self.shape)

    @property
    def is_float(self):
        return "float" in self.dtype


@dataclasses.dataclass(frozen=True)
class Statement:
    """Text that defines `name`. That of an input is an expression for its contents. A tuple has no `var`."""

    name: str
    text: str
    var: Var | None

    @property
    def uses(self):
        return set(_NAME.findall(self.text)) - {self.name}


def drawn(var, seed, contents=None):
    """An input. `contents` is a method of a NumPy generator, called with `{shape}`."""
    contents = contents or ("normal(0, 1, {shape})" if var.is_float else "integers(0, 2, {shape})")
    values = f"np.random.default_rng({seed}).{contents.format(shape=var.shape)}"
    return Statement(var.name, f"np.asarray({values}).astype({var.dtype!r})", var)


@dataclasses.dataclass(frozen=True)
class Program:
    inputs: tuple
    statements: tuple
    outputs: tuple
    derivative: str
    donated: frozenset  # the names of inputs
    constant: frozenset  # those that get no gradient, as a batch does not

    def changed(self, **changes):
        """A copy with some changes, and without what its outputs do not need."""
        program = dataclasses.replace(self, **changes)
        needed, kept = {y.name for y in program.outputs}, []
        for statement in reversed(program.statements):
            if statement.name in needed:
                needed.update(statement.uses)
                kept.insert(0, statement)
        inputs = tuple(x for x in program.inputs if x.name in needed)
        return dataclasses.replace(program, inputs=inputs, statements=tuple(kept))

    @functools.cached_property
    def source(self):
        """A module that defines `function`, its `inputs`, and the positions of those to `donate`."""
        names = [x.name for x in self.inputs]
        floats = tuple(i for i, x in enumerate(self.inputs) if x.var.is_float and x.name not in self.constant)
        weighed = {i: y for i, y in enumerate(self.outputs) if y.dtype in ("float32", "float64")}
        derivative = self.derivative if floats and weighed else "none"
        body = [*(statement.text for statement in self.statements), f"return [{', '.join(map(str, self.outputs))}]"]
        parts = [IMPORTS, "vmap = ws.vmap", "inputs = [", *(f"    {x.text},  # {x.name}" for x in self.inputs), "]"]
        parts.append(f"donate = {[i for i, name in enumerate(names) if name in self.donated]}")
        parts.append(define("forward", names, body))
        if derivative != "none":
            weights = {i: drawn(y, i).text for i, y in weighed.items()}
            parts += [f"FLOATS = {floats}", "weights = {", *(f"    {i}: {w}," for i, w in weights.items()), "}"]
            total = "return sum(ws.sum(ys[i] * w) for i, w in weights.items()), ys"
            parts.append(define("loss", ["*xs"], ["ys = forward(*xs)", total]))
        parts.append(define("function", ["*xs"], [DERIVATIVES[derivative]]))
        return "\n".join(parts)

    @property
    def is_mapped(self):
        return self.derivative in ("vmap", "mapped")

    def load(self, vmap=ws.vmap):
        """(function, inputs, donate)"""
        namespace = {}
        exec(self.source, namespace)
        namespace["vmap"] = vmap
        return namespace["function"], namespace["inputs"], namespace["donate"]

    def reproduction(self, device):
        return (
            f"{self.source}\n"
            f"for device in ('interpreter', {device!r}):\n"
            "    print(device, ws.jit(function, device=device, donate=donate)(*inputs))\n"
        )


def define(name, parameters, lines):
    return f"def {name}({', '.join(map(str, parameters))}):\n" + textwrap.indent("\n".join(lines), "    ")
