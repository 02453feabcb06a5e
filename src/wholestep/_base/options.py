"""The check on options that are switches. Every package uses it, so it imports none of them."""

from typing import Any

from wholestep._base.errors import DTypeError


def as_bool(operation: str, name: str, option: Any) -> bool:
    """The value of an option that must be True or False. A boolean scalar of NumPy's, or ours, counts as one.

    Numbers are refused, 0 and 1 included: a number in the place of a switch was usually meant for another parameter.
    """
    if isinstance(option, bool):
        return option
    if getattr(option, "shape", None) == () and getattr(getattr(option, "dtype", None), "kind", None) == "b":
        return bool(option)
    raise DTypeError(
        f"{operation} needs `{name}` to be True or False, got {option!r}. Write {name}=True or {name}=False. "
        "If the value was meant for another parameter, pass it by that parameter's name."
    )


def check_bools(operation: str, /, **options: Any) -> None:
    """Refuses any of the named options that is not True or False."""
    for name, option in options.items():
        as_bool(operation, name, option)
