"""The table of operations. Every public one needs a row here, and `check` turns each row into tests.

An operand is its shape, spelt with the letters of `SIZES`, or an `Operand`, `Mask`, `Indices` or `Key`. The axis "a" is
the one that is empty in the empty case.
"""

import math
import operator

import numpy as np
import scipy.special

import wholestep as ws
from tests.operations.linalg import LINALG
from tests.operations.networks import NETWORKS
from tests.operations.references import descending, floor_divide, lgamma, median, top, unique, updated
from tests.operations.row import (
    BITS,
    FLOAT,
    INTEGER,
    NUMERIC,
    Indices,
    Key,
    Mask,
    Operand,
    Row,
    floating,
    index,
    same,
    total,
    whole,
)

X, XY = ("ab",), ("ab", "ab")
POSITIVE, UNIT, DIVISOR = Operand("ab", 0.25, 4), Operand("ab", -0.9, 0.9), Operand("ab", 1, 3)
SMOOTH = {"kinds": FLOAT, "ulps": 4}
SUM = {"kinds": NUMERIC, "ulps": 4, "sums": True}
STATISTIC = {"result": floating, "ulps": 4, "sums": True}
# Either zero may win a tie between them.
FIELDS = {"add": SUM, "multiply": SUM, "max": {"ulps": 0.5}, "min": {"ulps": 0.5}}


def call(name, operands, *arguments, options=None, **fields):
    """A row that calls the function of this name on its operands, then `arguments` and `options`."""

    def function(xp, *arrays):
        return getattr(xp, name.split()[0])(*arrays, *arguments, **(options or {}))

    return Row(name, operands, function, **fields)


def method(name, operands, function, **fields):
    """A row for something that an array has. NumPy's arrays have it too, unless there is a `reference`."""
    return Row(f"Array.{name}", operands, lambda xp, *arrays: function(*arrays), **fields)


def draw(name, function, *operands, **fields):
    """A random draw, which every device must repeat as NumPy makes it. tests/array checks the distributions."""

    def at_once(*arrays):
        return function(*map(ws.asarray, arrays))

    return Row(f"random.{name}", (Key(), *operands), lambda xp, *arrays: function(*arrays), at_once, FLOAT, **fields)


def update(mode, name, operands, key, /, **options):
    def function(x, values, *indices):
        return getattr(x.at[key(*indices)], mode)(values, **options)

    return method(
        f"at {mode} {name}", operands, function, reference=updated(mode, key, "mode" in options), **FIELDS.get(mode, {})
    )


def infix(name, operands, **fields):
    """A row for an operator and for its reflection, with a Python number on the left."""
    function = getattr(operator, f"__{name}__")
    return method(f"__{name}__", operands, lambda x, y: (function(x, y), function(2, y)), **fields)


ARITHMETIC = [
    *(call(name, XY, kinds=NUMERIC) for name in ("add", "subtract")),
    call("add broadcast", ("a1c", "b1"), kinds=NUMERIC),
    call("multiply", XY),
    call("divide", ("ab", DIVISOR), result=floating, ulps=2),
    call("floor_divide", ("ab", DIVISOR), reference=floor_divide, kinds=NUMERIC, ulps=2),
    call("remainder", ("ab", DIVISOR), kinds=NUMERIC),
    call("remainder negative", ("ab", Operand("ab", -3, -1)), kinds="if"),
    call("pow", (POSITIVE, "ab"), kinds=FLOAT, ulps=8),
    call("pow integer", ("ab", Operand("ab", 0, 70, bounded=True)), kinds=INTEGER),
    call("pow cube", X, 3, kinds=NUMERIC, ulps=2),
    *(call(name, X, kinds=NUMERIC) for name in ("negative", "positive", "square", "real", "imag", "conj")),
    call("sign", X, kinds=NUMERIC),
    *(call(name, X, kinds=NUMERIC) for name in ("abs", "floor", "ceil", "trunc", "round")),
    call("reciprocal", (DIVISOR,), kinds=FLOAT, ulps=1),
    call("sqrt", (POSITIVE,), result=floating, ulps=1),
    call("rsqrt", (POSITIVE,), reference=lambda x: 1 / np.sqrt(x), result=floating, ulps=2),
    call("copysign", XY, kinds=FLOAT),
    call("nextafter", XY, kinds=FLOAT, differentiable=False),
]

TRANSCENDENTAL = [
    *(call(name, X, **SMOOTH) for name in ("exp", "expm1", "sin", "cos", "atan", "sinh", "cosh", "tanh", "asinh")),
    *(call(name, (POSITIVE,), **SMOOTH) for name in ("log", "log2", "log10")),
    *(call(name, (UNIT,), **SMOOTH) for name in ("log1p", "tan", "asin", "acos", "atanh")),
    call("acosh", (Operand("ab", 1.25, 5),), **SMOOTH),
    call("erf", X, reference=np.vectorize(math.erf, [float]), **SMOOTH),
    call("atan2", XY, **SMOOTH),
    call("hypot", XY, **SMOOTH),
    call("logaddexp", XY, sums=True, **SMOOTH),
    call("logaddexp large", (Operand("ab", 100, 110), Operand("ab", 100, 110)), sums=True, **SMOOTH),
]

SPECIAL = [
    call("lgamma", (Operand("ab", 0.05, 14),), reference=lgamma, kinds=FLOAT, ulps=16),
    call("lgamma negative", (Operand("ab", -2.9, -2.1, True),), reference=lgamma, sums=True, **SMOOTH),
    call("digamma", (Operand("ab", 1.7, 14, True),), reference=scipy.special.digamma, kinds=FLOAT, ulps=8),
    call("digamma small", (Operand("ab", -0.8, -0.2, True),), reference=scipy.special.digamma, sums=True, **SMOOTH),
    call("erfinv", (Operand("ab", -0.95, 0.95),), reference=scipy.special.erfinv, kinds=FLOAT, ulps=8),
    call("logsumexp", ("abc",), (0, 2), reference=lambda x: np.logaddexp.reduce(x, (0, 2)), sums=True, **SMOOTH),
]

LOGIC = [
    call("isclose", XY, options={"rtol": 0.3, "atol": 0.5, "equal_nan": True}, kinds=FLOAT),
    call("allclose", XY, options={"atol": 7}, kinds=FLOAT),
    call("nan_to_num", X, options={"nan": 2, "neginf": -7}),
    *(call(name, XY) for name in ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")),
    *(call(name, X) for name in ("isnan", "isinf", "isfinite", "logical_not")),
    Row("signbit", X, lambda xp, x: xp.signbit(x) & (x == x), kinds=FLOAT),
    *(call(f"logical_{name}", XY) for name in ("and", "or", "xor")),
    *(call(f"bitwise_{name}", XY, kinds=BITS) for name in ("and", "or", "xor")),
    call("bitwise_invert", X, kinds=BITS),
    *(call(f"bitwise_{side}_shift", ("ab", Operand("ab", 0, 7)), kinds=INTEGER) for side in ("left", "right")),
    *(call(name, XY, ulps=0.5) for name in ("maximum", "minimum")),  # either zero may win a tie between them
    call("where", (Mask("ab"), "b", "a1")),
    call("clip", ("ab", Operand("b", -2, 0, True), Operand("a1", 1, 2, True)), kinds=NUMERIC, ulps=0.5),
    call("clip numbers", X, 1, 2, kinds=NUMERIC),
]

CREATION = [
    *(Row(name, X, lambda xp, x, name=name: getattr(xp, name)(x.shape, dtype=x.dtype)) for name in ("zeros", "ones")),
    Row("empty", X, lambda xp, x: xp.empty(x.shape, dtype=x.dtype), np.zeros_like),
    Row("full", ("ab", ""), lambda xp, x, fill: xp.full(x.shape, fill)),
    *(call(name, X) for name in ("zeros_like", "ones_like")),
    call("empty_like", X, reference=np.zeros_like),
    call("full_like", ("ab", "")),
    Row("arange", X, lambda xp, x: xp.arange(2, 2 + 2 * x.size, 2, dtype=x.dtype), kinds=NUMERIC),
    Row("arange down", X, lambda xp, x: xp.arange(x.size, 0, -3), result=index),
    Row("linspace", X, lambda xp, x: xp.linspace(-1, 2, x.size, dtype=x.dtype, endpoint=False), **SMOOTH),
    call("linspace arrays", (Operand("a", 1, 2, True), Operand("", 3, 4, True)), 7, **SMOOTH),
    Row("eye", X, lambda xp, x: xp.eye(*x.shape, k=1, dtype=x.dtype)),
    call("tril", ("cab",), options={"k": 1}),
    call("triu", ("cab",), options={"k": -1}),
    *(call(f"diag of {shape}", (shape,), k) for shape, k in (("a", -2), ("ab", 1), ("ba", -1))),
    call("meshgrid", ("a", "b", "c")),
    call("meshgrid ij", ("a", "b"), options={"indexing": "ij"}),
    Row("asarray", ("a", "a"), lambda xp, x, y: xp.asarray([[x, y], [y, y]])),
    call("from_dlpack", X),
    Row("astype bool", X, lambda xp, x: xp.astype(x, xp.bool)),
    call("astype int32", (Operand("ab", -100, 100, True),), np.int32, result=index),
    call("astype float32", X, np.float32, kinds="biu", result=floating),
]

SHAPES = [
    Row("reshape", ("abc",), lambda xp, x: xp.reshape(x, (-1, x.shape[1]))),
    call("expand_dims", X, options={"axis": (0, -1)}),
    call("squeeze", ("1a1b",), options={"axis": (0, -2)}),
    call("permute_dims", ("abc",), (2, 0, 1)),
    call("moveaxis", ("abc",), (0, 1), (-1, 0)),
    call("matrix_transpose", ("abc",)),
    Row("broadcast_to", ("a1", "cab"), lambda xp, x, like: xp.broadcast_to(x, like.shape)),
    call("broadcast_arrays", ("a1", "c1b", "")),
    Row("concat", ("ba", "bc", "bb"), lambda xp, *parts: xp.concat(parts, axis=1)),
    Row("concat flat", ("ba", "c"), lambda xp, *parts: xp.concat(parts, axis=None)),
    Row("stack", XY, lambda xp, *parts: xp.stack(parts, axis=-1)),
    call("unstack", ("a2b",), options={"axis": 1}),
    call("split", ("a2b",), 2, 1),
    call("split at", X, [1, -3], -1),
    call("flip", ("abc",), options={"axis": (0, -1)}),
    call("roll", ("abc",), (1, -7), options={"axis": (0, 1)}),
    call("roll traced", ("ab", Indices("", "b"))),
    call("tile", X, (2, 1, 3)),
    call("repeat", X, 2, options={"axis": 1}),
    Row("repeat each", X, lambda xp, x: xp.repeat(x, np.arange(x.size) % 3)),
    call("pad", X, ((1, 2), (0, 3))),
    Row("pad value", ("ab", ""), lambda xp, x, fill: xp.pad(x, (2, 1), constant_values=fill)),
    *(call(f"pad {mode}", ("ac",), ((0, 0), (7, 2)), mode) for mode in ("edge", "reflect", "symmetric", "wrap")),
]

REDUCTIONS = [
    call("sum", ("abc",), options={"axis": (0, 2)}, **{**SUM, "kinds": "biuf"}, result=total),
    call("sum all", ("abc",), options={"keepdims": True}, result=total, **SUM),
    call("sum rows", X, options={"axis": -1}, result=total, **SUM),
    call("prod", (Operand("cab", -1.5, 1.5),), options={"axis": (0, 1)}, result=total, **SUM),
    call("mean", ("abc",), options={"axis": (0, 1)}, **STATISTIC),
    call("var", ("abc",), options={"axis": 1, "correction": 1}, **STATISTIC),
    call("std", ("abc",), options={"axis": (0, -1), "keepdims": True}, **STATISTIC),
    *(call(name, ("bac",), options={"axis": (0, 2)}, ulps=0.5) for name in ("max", "min")),
    *(call(name, X, options={"axis": 1}, result=index) for name in ("argmax", "argmin")),
    call("argmax flat", ("bc",), options={"keepdims": True}, result=index),
    *(call(name, ("abc",), options={"axis": 0}) for name in ("all", "any")),
    call("count_nonzero", ("abc",), options={"axis": (0, 2)}, result=index),
    call("cumulative_sum", X, options={"axis": 1}, result=total, **SUM),
    call("cumulative_sum initial", X, options={"axis": 0, "include_initial": True}, result=total, **SUM),
    call("cumulative_prod", (Operand("adc", -1.5, 1.5),), options={"axis": 1}, result=total, **SUM),
    call("diff", X, options={"n": 2}),
    Row("diff ends", ("ab", "cb", ""), lambda xp, x, y, z: xp.diff(x, axis=0, prepend=y, append=z)),
]

PRODUCTS = [
    call("matmul", ("cd", "db"), **SUM),
    call("matmul depth", ("ca", "ab"), **SUM),
    call("matmul stacks", ("a1cd", "2db"), **SUM),
    call("matmul rows", ("acd", "d"), **SUM),
    call("matmul vectors", ("b", "b"), **SUM),
    call("matmul columns", ("c", "acb"), **SUM),
    call("tensordot", ("acd", "dbc"), options={"axes": ((1, 2), (2, 0))}, **SUM),
    call("tensordot outer", ("a", "cb"), options={"axes": 0}, **SUM),
    call("outer", ("a2", "b"), kinds=NUMERIC),
    call("vecdot", ("1ba", "cb1"), options={"axis": -2}, **SUM),
    *(
        Row(f"einsum {text}", shapes, lambda xp, *x, text=text: xp.einsum(text, *x), **SUM)
        for text, shapes in {
            "bij,bkj->bik": ("acd", "abd"),
            "iij->ji": ("cca",),
            "ij,jk,kl": [Operand(shape, bounded=True) for shape in ("ac", "cd", "db")],  # inf depends on order
            "...i,...i->...": ("a1b", "cb"),
        }.items()
    ),
]

ORDER = [
    call("sort", X, options={"stable": True}, ulps=0.5),
    call("sort descending", X, options={"axis": 0, "descending": True}, reference=lambda x: top(x, len(x), 0)[0]),
    call("argsort", X, options={"stable": True}, result=index),
    call("argsort descending", X, options={"descending": True}, reference=lambda x: descending(x, -1), result=index),
    Row(
        "top_k",
        X,
        lambda xp, x: xp.top_k(x, -(-x.shape[1] // 4)),
        lambda x: top(x, -(-x.shape[1] // 4), 1),
        result=(same, index),
    ),
    call("median", (Operand("cad", bounded=True),), (0, 2), reference=lambda x: median(x, (0, 2)), **STATISTIC),
    call("median even", (Operand("ac2", bounded=True),), (1, 2), reference=lambda x: median(x, (1, 2)), **STATISTIC),
    call("quantile", (Operand("ad", bounded=True),), [0, 0.3, 1], -1, options={"keepdims": True}, **STATISTIC),
    Row(
        "interp",
        (Operand("ab", -4, 4, True), Operand("c", bounded=True), Operand("c", bounded=True)),
        lambda xp, x, knots, heights: xp.interp(x, xp.sort(knots), heights),
        sums=True,
        **SMOOTH,
    ),
    Row(
        "associative_scan",
        X,
        lambda xp, x: xp.associative_scan(xp.add, x, reverse=True, axis=1),
        lambda x: np.cumsum(x[:, ::-1], 1, x.dtype)[:, ::-1],
        **SUM,
    ),
    Row("searchsorted", ("b", "ab"), lambda xp, x, y: xp.searchsorted(xp.sort(x), y), result=index),
    Row(
        "searchsorted right",
        ("a", "b"),
        lambda xp, x, y: xp.searchsorted(x, y, side="right", sorter=xp.argsort(x)),
        result=index,
    ),
]

VALUE_DEPENDENT = [
    call("nonzero", X, result=index, traceable=False),
    call("unique_all", X, reference=unique, result=(same, index, index, index), traceable=False),
    call("unique_counts", X, reference=lambda x: unique(x)[::3], result=(same, index), traceable=False),
    call("unique_inverse", X, reference=lambda x: unique(x)[::2], result=(same, index), traceable=False),
    call("unique_values", X, reference=lambda x: unique(x)[0], traceable=False),
    method("__getitem__ mask", ("abc", Mask("ab")), operator.getitem, traceable=False),
]

INDEXING = [
    call("take", ("ab", Indices("c2", "b")), options={"axis": 1}),
    call("take_along_axis", ("ab", Indices("ac", "b")), options={"axis": 1}),
    method("__getitem__ slices", ("abc",), lambda x: x[::-1, 1::3, None, -1]),
    method("__getitem__ rows", ("cb", Indices("ad", "c")), operator.getitem),
    method("__getitem__ together", ("abc", Indices("d1", "b"), Indices("2", "c")), lambda x, i, j: x[:, i, j]),
    method("__getitem__ apart", ("bac", Indices("d", "b"), Indices("d", "c")), lambda x, i, j: x[i, ::-1, j]),
    update("multiply", "rows", ("cb", "adb", Indices("ad", "c")), lambda i: i),
    update("max", "apart", ("bac", "da", Indices("d", "b"), Indices("d", "c")), lambda i, j: np.s_[i, :, j]),
    *(
        update(mode, "dropping", ("cb", "adb", Indices("ad", "c")), lambda i: 2 * i, mode="drop")
        for mode in ("set", "min")
    ),
    method(
        "at get",
        ("ac", Indices("d", "c")),
        lambda x, i: x.at[:, 2 * i].get(mode="fill", fill_value=1),
        reference=lambda x, i: np.where(
            (2 * i >= -x.shape[1]) & (2 * i < x.shape[1]), x.take(2 * i, 1, mode="wrap"), 1
        ),
        kinds=NUMERIC,
    ),
    method("__iter__", ("2a",), list),
    *(
        row
        for mode in ("set", "add")
        for row in (
            update(mode, "slices", ("ab", "a1"), lambda: np.s_[:, ::-2]),
            update(mode, "rows", ("cb", "adb", Indices("ad", "c")), lambda i: i),
            update(mode, "apart", ("bac", "da", Indices("d", "b"), Indices("d", "c")), lambda i, j: np.s_[i, :, j]),
            update(mode, "mask", ("abc", "c", Mask("ab")), lambda mask: mask),
        )
    ),
]

OPERATORS = [
    *(
        infix(name, operands, **fields)
        for names, operands, fields in (
            ("add sub mul", ("ab", "b"), {"kinds": NUMERIC}),
            ("floordiv mod", (Operand("ab", bounded=True), Operand("b", 1, 3, True)), {"kinds": NUMERIC}),
            ("truediv", ("ab", DIVISOR), {"result": floating, "ulps": 2}),
            ("pow", (Operand("ab", 1, 3, True), Operand("b", 0, 3, True)), {"kinds": NUMERIC, "ulps": 8}),
            ("and or xor lshift rshift", ("ab", Operand("b", 0, 7)), {"kinds": INTEGER}),
            ("eq ne lt le gt ge", ("ab", "b"), {"kinds": NUMERIC}),
        )
        for name in names.split()
    ),
    method("__divmod__", (Operand("ab", bounded=True), Operand("b", 1, 3, True)), divmod, kinds=NUMERIC),
    method("__matmul__", ("ac", "cb"), operator.matmul, **SUM),
    *(method(f"__{name}__", X, getattr(operator, name), kinds=NUMERIC) for name in ("neg", "pos", "abs")),
    method(
        "__round__",
        (Operand("ab", -99, 99, True),),
        round,
        reference=np.rint,
        kinds=FLOAT,
        result=whole,
        differentiable=False,
    ),
    method("__invert__", X, operator.invert, kinds=BITS),
]

METHODS = [
    *(method(name, ("abc",), operator.attrgetter(name)) for name in ("T", "mT")),
    *(
        method(name, ("a1b",), operator.methodcaller(name, *arguments))
        for name, *arguments in (
            ("copy",),
            ("flatten",),
            ("ravel",),
            ("squeeze",),
            ("transpose", 2, 0, 1),
            ("swapaxes", 0, -1),
            ("reshape", -1, 1),
            ("repeat", 2),
            ("take", [0, -1, 0], 2),
            ("astype", bool),
            ("all", 0),
            ("any", 0),
        )
    ),
    method("dot", ("ac", "dcb", "c", ""), lambda x, *others: [x.dot(y) for y in others], **SUM),
    method("clip", X, lambda x: x.clip(max=1), kinds=NUMERIC),
    method("round", (Operand("ab", -100, 100, True),), lambda x: (x.round(1), x.round(-1)), kinds=NUMERIC, ulps=2),
    *(
        method(name, ("ac",), operator.methodcaller(name, 1), result=total, **SUM)
        for name in ("sum", "prod", "cumprod")
    ),
    method("cumsum", X, lambda x: x.cumsum(), result=total, **SUM),
    method("mean", X, lambda x: x.mean(1, keepdims=True), **STATISTIC),
    *(method(name, X, operator.methodcaller(name, 1, ddof=1), **STATISTIC) for name in ("var", "std")),
    *(method(name, X, operator.methodcaller(name, 1), ulps=0.5) for name in ("max", "min")),
    *(method(name, X, operator.methodcaller(name, 1), result=index) for name in ("argmax", "argmin")),
    method("argsort", X, lambda x: x.argsort(0), reference=lambda x: x.argsort(0, stable=True), result=index),
]

LIKE = Mask("ab")  # only lends its shape
WORDS, SINGLE = (lambda dtype: np.dtype(np.uint32)), (lambda dtype: np.dtype(np.float32))
REJECTED = {"result": SINGLE, "ulps": 32, "sums": True}
RANDOM = [
    draw("key", lambda key, seed: ws.random.key(seed), Indices("", "b"), result=WORDS),
    draw("split", lambda key, like: ws.random.split(key, len(like)), LIKE, result=WORDS),
    draw("fold_in", lambda key, step: ws.random.fold_in(key, step), Indices("", "b"), result=WORDS),
    draw("bits", lambda key, like: ws.random.bits(key, like.shape), LIKE, result=WORDS),
    draw("uniform", lambda key, like: ws.random.uniform(key, like.shape), LIKE, result=SINGLE),
    draw(
        "uniform limits",
        lambda key, like: ws.random.uniform(key, like.shape, minval=-0.3, maxval=1.7),
        LIKE,
        result=SINGLE,
    ),
    draw("normal", lambda key, like: ws.random.normal(key, like.shape), LIKE, result=SINGLE, ulps=8, sums=True),
    draw(
        "truncated_normal",
        lambda key, like: ws.random.truncated_normal(key, -1, 2, like.shape),
        LIKE,
        result=SINGLE,
        ulps=32,
        sums=True,
    ),
    draw("bernoulli", lambda key, like: ws.random.bernoulli(key, 0.3, like.shape), LIKE),
    draw("randint", lambda key, like: ws.random.randint(key, like.shape, -5, 1000), LIKE, result=index),
    draw("categorical", lambda key, mask: ws.random.categorical(key, mask * 2.0), Mask("ab"), result=index),
    draw("gumbel", lambda key, like: ws.random.gumbel(key, like.shape), LIKE, result=SINGLE, ulps=8, sums=True),
    draw("choice", lambda key, mask: ws.random.choice(key, len(mask), (7,), p=mask + 0.5), Mask("b"), result=index),
    draw("gamma", lambda key, mask: ws.random.gamma(key, mask * 3 + 0.5), Mask("ab"), **REJECTED),
    draw("beta", lambda key, mask: ws.random.beta(key, mask + 0.5, 2.0), Mask("ab"), **REJECTED),
    draw("dirichlet", lambda key, mask: ws.random.dirichlet(key, mask + 0.5), Mask("ab"), **REJECTED),
    draw("poisson", lambda key, mask: ws.random.poisson(key, mask * 30 + 2.5), Mask("ab"), result=index),
    draw("permutation", lambda key, like: ws.random.permutation(key, like.size), LIKE, result=index),
]

ROWS = [
    *ARITHMETIC,
    *TRANSCENDENTAL,
    *SPECIAL,
    *LOGIC,
    *CREATION,
    *SHAPES,
    *REDUCTIONS,
    *PRODUCTS,
    *ORDER,
    *VALUE_DEPENDENT,
    *INDEXING,
    *OPERATORS,
    *METHODS,
    *LINALG,
    *RANDOM,
    *NETWORKS,
]
