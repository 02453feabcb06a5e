"""What makes a compiled function pass for the function that it wraps: its name, its use as a method, and pickling."""

import abc
import functools
import types
from collections.abc import Callable
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar, overload

from wholestep._transforms.parts import name_of, require_callable

P = ParamSpec("P")
R = TypeVar("R")


class Wrapper(Generic[P, R]):
    __name__: str
    __wrapped__: Callable[P, R]

    def __init__(self, fn: Callable[P, R], transform: str) -> None:
        """`transform` is the name by which users know what made it."""
        require_callable(fn, transform)
        self.__name__, self._transform = name_of(fn), transform
        functools.update_wrapper(self, fn, updated=())

    @abc.abstractmethod
    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R: ...

    @abc.abstractmethod
    def _options(self) -> tuple[Any, ...]:
        """The arguments of the constructor that follow the function."""

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(
        self: "Wrapper[Concatenate[Any, ...], R]", instance: object, owner: type | None = None
    ) -> Callable[..., R]: ...
    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __repr__(self) -> str:
        return f"{self._transform}({self.__name__})"

    def __reduce__(self) -> str | tuple[Any, ...]:
        # Used as a decorator, it has taken the name under which pickle would look for the function.
        if getattr(self.__wrapped__, "__globals__", {}).get(self.__name__) is self:
            return str(self.__name__)
        return type(self), (self.__wrapped__, *self._options())
