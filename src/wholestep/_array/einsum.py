"""Einstein summation, as a chain of matrix products."""

import dataclasses
import itertools
import math
import re
from collections.abc import Collection

from wholestep._array.array import Array, ArrayLike
from wholestep._array.manipulation import moved, sliced
from wholestep._array.products import contract, factors, multiplied
from wholestep._base.errors import ArgumentError, ShapeError
from wholestep._graph import build
from wholestep._graph.core import Shape, Value, Values

_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


@dataclasses.dataclass(frozen=True, eq=False)
class _Term:
    value: Value
    labels: list[str]  # one for each axis: a letter, or for an axis under "..." its number from the right

    def arranged(self, labels: list[str]) -> Value:
        return build.transpose(self.value, [self.labels.index(label) for label in labels])

    def summed(self, kept: Collection[str]) -> "_Term":
        axes = tuple(axis for axis, label in enumerate(self.labels) if label not in kept)
        return _Term(build.reduce("add", self.value, axes), [label for label in self.labels if label in kept])


def einsum(subscripts: str, /, *operands: ArrayLike) -> Array:
    """The sum of products that NumPy's notation describes, such as "bij,bjk->bik".

    A letter repeated in one operand takes a diagonal, "..." stands for axes that broadcast, and without "->" the result
    has the letters that occur once, in alphabetical order. Of several operands, the pair with the smallest product is
    taken first.
    """
    if not isinstance(subscripts, str) or not operands:
        raise ArgumentError('einsum needs subscripts and then arrays, as in einsum("ij,jk->ik", a, b).')
    values, dtype = factors("einsum", operands)
    inputs, output = _parse(subscripts, [value.shape for value in values])
    sizes = _sizes(subscripts, inputs, [value.shape for value in values])
    return multiplied("einsum", lambda *values: _evaluated(values, inputs, output, sizes), values, dtype)


def _evaluated(values: Values, inputs: list[list[str]], output: list[str], sizes: dict[str, int]) -> Value:
    terms = [_simplified(value, labels, sizes) for value, labels in zip(values, inputs, strict=True)]

    def needed_beyond(*pair: _Term) -> set[str]:
        return {*output, *(label for term in terms if term not in pair for label in term.labels)}

    def product_size(pair: tuple[_Term, _Term]) -> int:
        return math.prod(sizes[label] for label in {*pair[0].labels, *pair[1].labels} & needed_beyond(*pair))

    while len(terms) > 1:
        pair = min(itertools.combinations(terms, 2), key=product_size)
        terms = [*(term for term in terms if term not in pair), _product(*pair, needed_beyond(*pair))]
    return terms[0].summed(output).arranged(output)


def _parse(subscripts: str, shapes: list[Shape]) -> tuple[list[list[str]], list[str]]:
    left, arrow, right = subscripts.replace(" ", "").partition("->")
    texts = left.split(",")
    if len(texts) != len(shapes):
        raise ArgumentError(f"einsum got {len(shapes)} arrays, but {subscripts!r} describes {len(texts)}.")

    def split(text: str) -> tuple[str, bool, str]:
        if not (match := _TERM.fullmatch(text)):
            raise ArgumentError(f'einsum cannot read {text!r} in {subscripts!r}. Use letters and at most one "...".')
        return match[1], bool(match[2]), match[3]

    inputs, widest = [], 0
    for text, shape in zip(texts, shapes, strict=True):
        head, dots, tail = split(text)
        spare = len(shape) - len(head + tail)
        if spare < 0 or (spare and not dots):
            raise ShapeError(f"einsum got the shape {shape} for {text!r} in {subscripts!r}. Give each axis one letter.")
        inputs.append([*head, *map(str, range(-spare, 0)), *tail])
        widest = max(widest, spare)
    once = "".join(sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1))
    head, dots, tail = split(right if arrow else "..." + once)
    if len(set(head + tail)) < len(head + tail) or not set(head + tail) <= set(left):
        raise ArgumentError(f"einsum needs each letter of the result once, and in some operand; got {subscripts!r}.")
    if widest and not dots:
        raise ArgumentError(f'einsum needs "..." in the result of {subscripts!r}, for the shapes {shapes}.')
    return inputs, [*head, *map(str, range(-widest, 0)), *tail]


def _sizes(subscripts: str, inputs: list[list[str]], shapes: list[Shape]) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for labels, shape in zip(inputs, shapes, strict=True):
        for label, size in zip(labels, shape, strict=True):
            known = sizes.get(label, 1)
            if size != shape[labels.index(label)] or (size != known and 1 not in (size, known)):
                raise ShapeError(
                    f"einsum got the sizes {known} and {size} for {label if label.isalpha() else '...'!r} in "
                    f"{subscripts!r}, with the shapes {shapes}. They must be equal."
                )
            sizes[label] = known if size == 1 else size
    return sizes


def _simplified(x: Value, labels: list[str], sizes: dict[str, int]) -> _Term:
    """The operand with its diagonals taken, and without the axes along which it only broadcasts."""
    labels = [label for label, size in zip(labels, x.shape, strict=True) if size == sizes[label]]
    x = build.reshape(x, [sizes[label] for label in labels])
    while twice := next((label for label in labels if labels.count(label) > 1), None):
        axes, size = [axis for axis, label in enumerate(labels) if label == twice][:2], sizes[twice]
        square = moved(x, axes, [0, 1])
        x = sliced(build.reshape(square, (size * size, *square.shape[2:])), 0, 0, size, size + 1)
        labels = [twice, *(label for axis, label in enumerate(labels) if axis not in axes)]
    return _Term(x, labels)


def _product(a: _Term, b: _Term, needed: set[str]) -> _Term:
    a, b = a.summed({*needed, *b.labels}), b.summed({*needed, *a.labels})
    batch = [label for label in a.labels if label in b.labels and label in needed]
    inner = [label for label in a.labels if label in b.labels and label not in needed]
    rows, columns = [x for x in a.labels if x not in b.labels], [x for x in b.labels if x not in a.labels]
    left, right = a.arranged(batch + rows + inner), b.arranged(batch + inner + columns)
    count = len(batch)
    if inner and (rows or columns):
        value = contract(left, right, range(count + len(rows), left.ndim), range(count, count + len(inner)), count)
        return _Term(value, batch + rows + columns)
    # With nothing to sum, or nothing but sums, a plain product can fuse with its neighbours.
    shape = left.shape + right.shape[count + len(inner) :]
    left = build.reshape(left, left.shape + (1,) * len(columns))
    right = build.reshape(right, right.shape[:count] + (1,) * len(rows) + right.shape[count:])
    value = build.apply("mul", build.broadcast(left, shape), build.broadcast(right, shape))
    return _Term(value, batch + rows + inner + columns).summed(needed)
