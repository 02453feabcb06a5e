"""Saying why a function is being traced once more."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from wholestep._graph.core import Type
from wholestep._transforms.flat import Constant, Signature, Spec

TRACES_BEFORE_WARNING = 8  # a few are normal: training and evaluation, each with a short last batch
# A trial of a sweep is traced but not compiled. This many suggest a loop that makes a new optimiser for each step.
TRIALS_BEFORE_WARNING = 256


@dataclasses.dataclass(frozen=True)
class Static:
    key: Any
    value: Any = dataclasses.field(compare=False)


def difference(old: Mapping[str, Signature | Static], new: Mapping[str, Signature | Static]) -> str:
    """How one call's arguments, by name, differ from another's, and what to do about it."""
    if list(old) != list(new):
        return f"its arguments went from ({', '.join(old)}) to ({', '.join(new)}). Pass the same ones each time"
    for name, after in new.items():
        before = old[name]
        if before == after:
            continue
        if isinstance(before, Static) and isinstance(after, Static):
            return (
                f"the static argument {name} went from {before.value!r} to {after.value!r}. "
                "If it is a number that no shape depends on, leave it out of `static`"
            )
        assert isinstance(before, Signature) and isinstance(after, Signature)
        if before.structure != after.structure:
            return f"the structure of {name} changed{_branch(before, after)}. Keep in arrays whatever varies"
        for path, a, b in zip(after.paths, before.leaves, after.leaves, strict=True):
            if a != b:
                return f"{name}{path and '.'}{path} went from {_text(a)} to {_text(b)}. {_remedy(a, b)}"
        return f"a dict in {name} has its keys in another order. Build it the same way each time"
    return "it was called in another scope"


def _remedy(before: Spec | Constant, after: Spec | Constant) -> str:
    if isinstance(before, Constant) or isinstance(after, Constant) or before[0] == after[0]:
        return "Keep shapes and dtypes fixed; a bool or a string is structure"
    return "Keep shapes to a few by padding: data.pad_to_bucket pads any tree, and data.batches pads sequences"


def _branch(before: Signature, after: Signature) -> str:
    """The innermost branch that holds the first difference."""
    a, b, path = before.structure, after.structure, []
    while not a.is_leaf() and not b.is_leaf() and a.one_level() == b.one_level():
        entry, a, b = next(x for x in zip(a.entries(), a.children(), b.children(), strict=True) if x[1] != x[2])
        path.append(str(entry))
    return f"{' at ' + '.'.join(path) if path else ''}, from {a.one_level() or a} to {b.one_level() or b}"


def _text(leaf: Spec | Constant) -> str:
    if isinstance(leaf, Constant):
        return repr(leaf.value)
    shape, dtype, weak = leaf
    return f"a Python {'float' if dtype.kind == 'f' else 'int'}" if weak and not shape else str(Type(shape, dtype))
