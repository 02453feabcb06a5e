"""Errors that answer another library's spelling with ours. Their table, `habits`, is imported on first need."""

import collections
import functools
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any, NoReturn, ParamSpec, TypeVar

import lazy_loader

from wholestep._base.collecting import collecting_rarely
from wholestep._base.errors import DTypeError, Error

P = ParamSpec("P")
R = TypeVar("R")

# A public function is wrapped by `explained` if it has one of these parameters, which other libraries spell otherwise.
_SPELT_OTHERWISE = frozenset(
    ["axis", "axes", "dtype", "in_axes", "learning_rate", "lower", "ord", "rtol", "static", "upper"]
)


class MemberError(Error, AttributeError):
    """A namespace or an object was asked for a member that only another library's has."""


class Size(int):
    """An array's number of elements. In PyTorch, `size` is a method."""

    __slots__ = ()

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        from wholestep._base import habits

        raise DTypeError(habits.SIZE_CALL)

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)


def attach(package: str, file: str) -> tuple[Callable[[str], Any], Callable[[], list[str]], list[str]]:
    """`__getattr__`, `__dir__` and `__all__` for a package whose stub lists names to import on first use."""
    load, listing, names = lazy_loader.attach_stub(package, file)

    def find(name: str) -> Any:
        if name not in names:
            raise missing(package, name) or AttributeError(f"module {package!r} has no attribute {name!r}")
        with collecting_rarely():
            found = load(name)
        if isinstance(found, types.FunctionType) and not _SPELT_OTHERWISE.isdisjoint(_parameters(found)):
            found = explained(found)
            found.__module__, found.__qualname__ = package, name  # where pickle looks for it
        vars(sys.modules[package])[name] = found
        return found

    return find, listing, names


def missing(owner: str, name: str, shown: str | None = None) -> MemberError | None:
    """The error for a member that the table lists for this namespace or class."""
    if name.startswith("_"):
        return None
    from wholestep._base.habits import MISSING

    remedy = MISSING.get(owner, {}).get(name)
    if remedy is None and owner == "Array":  # PyTorch has most of its functions as methods too.
        top = sys.modules["wholestep"]
        is_function = name in top.__all__ and isinstance(getattr(top, name), types.FunctionType)
        remedy = f"Write ws.{name}(x, ...)" if is_function else MISSING["wholestep"].get(name)
    return None if remedy is None else MemberError(f"{shown or owner} has no {name!r}. {remedy}.")


def explained(function: Callable[P, R]) -> Callable[P, R]:
    """The function, with our spelling in the error for arguments that do not fit its signature."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            return function(*args, **kwargs)
        except TypeError:
            explain_call(function.__name__, function, args, kwargs)
            raise

    return call


def explain_call(name: str, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Raise if the call has a keyword that the table lists, or gives an option by position."""
    import inspect

    from wholestep._base import habits

    parameters = inspect.signature(function).parameters if function is not object.__init__ else {}
    kinds: dict[object, list[str]] = collections.defaultdict(list)
    for parameter in parameters.values():
        kinds[parameter.kind].append(parameter.name)
    for keyword in () if kinds[inspect.Parameter.VAR_KEYWORD] else [x for x in kwargs if x not in parameters]:
        for row in (rows[keyword] for rows in habits.KEYWORDS if keyword in rows):
            if not row.parameter or row.parameter in parameters:
                raise DTypeError(f"{name} takes no {keyword}=. {row.remedy}.") from None
    count = len(kinds[inspect.Parameter.POSITIONAL_ONLY] + kinds[inspect.Parameter.POSITIONAL_OR_KEYWORD])
    if len(args) <= count or kinds[inspect.Parameter.VAR_POSITIONAL]:
        return
    pairs = zip(kinds[inspect.Parameter.KEYWORD_ONLY], args[count:], strict=False)
    options = ", ".join(f"{option}={'...' if hasattr(value, 'shape') else repr(value)}" for option, value in pairs)
    if remedy := habits.SURPLUS.get(name) or (options and f"Options go by name: write {name}(..., {options})"):
        raise DTypeError(f"{name} got too many positional arguments. {remedy}.") from None


def refuse_torch_modules(operation: str, leaves: Iterable[Any]) -> None:
    """Raise if a leaf is a `torch.nn.Module`. There can be none unless PyTorch has been imported."""
    module = getattr(sys.modules.get("torch.nn"), "Module", ())
    for leaf in leaves:
        if isinstance(leaf, module):
            from wholestep._base.habits import TORCH_MODULE

            remedy = TORCH_MODULE.format(operation=operation)
            raise DTypeError(f"{operation} got a {type(leaf).__name__}, which is a torch.nn.Module. {remedy}.")


def _parameters(function: Any) -> tuple[str, ...]:
    code = getattr(function, "__wrapped__", function).__code__
    names: tuple[str, ...] = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return names
