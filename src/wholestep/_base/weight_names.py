"""The dotted names of a weight file's tensors: changing them, and saying how they differ from a model's."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import TypeAlias, TypeVar

from wholestep._base.errors import ArgumentError, NotFoundError

Rename: TypeAlias = Mapping[str, str] | Callable[[str], str]
_Tensor = TypeVar("_Tensor")

# torch.compile and the data-parallel wrappers keep the model that they wrap in these fields.
_WRAPPER_FIELDS = ("_orig_mod", "module")
# torch.nn.utils.parametrizations has longer names for the arrays of weight norm and spectral norm.
_PARAMETRIZED = re.compile(r"parametrizations\.(\w+)\.(original[01]?|0\._[uv])$")
_SUFFIXES = {"original0": "g", "original1": "v", "original": "orig", "0._u": "u", "0._v": "v"}
_MAX_NAMES_SHOWN = 6


def renamed(tensors: Mapping[str, _Tensor], rename: Rename | None) -> dict[str, _Tensor]:
    """The tensors under their new names. `ws.load` describes `rename`."""
    if rename is None:
        return dict(tensors)
    new_name = rename if callable(rename) else _replacing(rename, tensors)
    sources: dict[str, str] = {}
    for name in tensors:
        if not isinstance(new := new_name(name), str):
            raise ArgumentError(f"`rename` must return a name for each tensor, and gave {new!r} for {name!r}.")
        if sources.setdefault(new, name) != name:
            raise ArgumentError(f"`rename` gives both {sources[new]!r} and {name!r} the name {new!r}. Keep them apart.")
    return {new: tensors[name] for new, name in sources.items()}


def _replacing(table: Mapping[str, str], names: Collection[str]) -> Callable[[str], str]:
    if not isinstance(table, Mapping) or not all(isinstance(x, str) for x in (*table, *table.values())):
        raise ArgumentError(f"`rename` takes a dict of old and new parts of names, or a function, got {table!r}.")
    parts = {old.strip("."): new.strip(".") for old, new in table.items()}
    prefix = parts.pop("", "")
    for old in parts:
        if not any(f".{old}." in f".{name}." for name in names):
            raise NotFoundError(
                f"`rename` found no tensor with {old!r} as whole parts of its name. The file has {listed(names)}."
            )
    longest_first = "|".join(re.escape(old) for old in sorted(parts, key=len, reverse=True))
    pattern = re.compile(rf"(?<![^.])(?:{longest_first})(?![^.])")

    def new_name(name: str) -> str:
        name = pattern.sub(lambda found: parts[found[0]], name) if parts else name
        return ".".join(filter(None, [prefix, *name.split(".")]))

    return new_name


def without_wrappers(tensors: Mapping[str, _Tensor], wanted: Collection[str]) -> dict[str, _Tensor]:
    """The tensors under the model's names, where the parts that a wrapper adds are all that sets them apart."""
    tensors = dict(tensors)
    for name in [name for name in tensors if name not in wanted and _PARAMETRIZED.search(name)]:
        if (short := _PARAMETRIZED.sub(lambda found: f"{found[1]}_{_SUFFIXES[found[2]]}", name)) not in tensors:
            tensors[short] = tensors.pop(name)
    for field in _WRAPPER_FIELDS:  # The model may itself have a field of that name.
        if tensors.keys() == {f"{field}.{name}" for name in wanted}:
            return {name: tensors[f"{field}.{name}"] for name in wanted}

    def bare(name: str) -> str:
        return ".".join(part for part in name.split(".") if part not in _WRAPPER_FIELDS)

    absent, extra = [name for name in wanted if name not in tensors], [name for name in tensors if name not in wanted]
    uses = Counter(map(bare, [*absent, *extra]))
    targets = {bare(name): name for name in absent if uses[bare(name)] == 2}
    new_names = {name: target for name in extra if len(target := targets.get(bare(name), name)) < len(name)}
    for field in _WRAPPER_FIELDS:  # A wrapper round the whole file also covers the tensors that the model lacks.
        if new_names and all(name.startswith(f"{field}.") for name in tensors):
            taken = {*wanted, *tensors}
            inner = {name: name.removeprefix(f"{field}.") for name in extra if name not in new_names}
            new_names |= {name: new for name, new in inner.items() if new not in taken}
    return {new_names.get(name, name): tensor for name, tensor in tensors.items()}


def listed(names: Iterable[str]) -> str:
    """The names on one line. Many are grouped by their first parts, as in `encoder.* (96), head.weight`."""
    names = list(names)
    shown = names[:_MAX_NAMES_SHOWN]
    rest = len(names) - len(shown)
    for depth in range(1, max((name.count(".") for name in names), default=0) + 1 if rest else 0):
        groups: dict[str, list[str]] = {}
        for name in names:
            groups.setdefault(".".join(name.split(".")[:depth]), []).append(name)
        if len(groups) > _MAX_NAMES_SHOWN:
            break
        shown, rest = [f"{start}.* ({len(all_)})" if all_[1:] else all_[0] for start, all_ in groups.items()], 0
    return ", ".join(shown) + (f" and {rest} more" if rest else "") if names else "none"


def likely_rename(absent: Collection[str], extra: Collection[str]) -> dict[str, str] | None:
    """The change of one prefix that gives most of the file's `extra` names to the model's `absent` ones, if any."""
    if not (absent and extra):
        return None
    # The file's longest name is the least likely to share its ending with another layer by chance.
    sample = max(extra, key=len).split(".")
    best, best_count = None, min(len(absent), len(extra)) // 2
    for cut in range(len(sample)):
        old, ending = ".".join(sample[:cut]), ".".join(sample[cut:])
        rests = {name.removeprefix(f"{old}.") for name in extra if not old or name.startswith(f"{old}.")}
        starts = [name.removesuffix(ending) for name in absent if f".{name}".endswith(f".{ending}")]
        for new in starts[:_MAX_NAMES_SHOWN]:
            if (count := sum(new + rest in absent for rest in rests)) > best_count:
                best, best_count = {old: new.rstrip(".")}, count
    return best
