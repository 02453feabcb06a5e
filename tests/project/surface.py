"""The public names and signatures. After a deliberate change, store them: python -m tests.project.surface"""

import dataclasses
import importlib
import inspect
import pkgutil
from pathlib import Path

import wholestep

SNAPSHOT = Path(__file__).with_name("surface.txt")


def public_modules(package=wholestep):
    yield package
    for found in pkgutil.iter_modules(getattr(package, "__path__", [])):
        if not found.name.startswith("_") and found.name != "torch":  # that extra has a test of its own
            yield from public_modules(importlib.import_module(f"{package.__name__}.{found.name}"))


def public_names():
    """Each dotted name, with its signature. A class that has two names lists its members under the first."""
    names, classes = {}, set()
    for module in public_modules():
        only_holds_modules = hasattr(module, "__path__") and not hasattr(module, "__all__")
        for name in [] if only_holds_modules else sorted(module.__all__):
            path, thing = f"{module.__name__}.{name}", getattr(module, name)
            names[path] = _describe(thing)
            if inspect.isclass(thing) and thing not in classes:
                classes.add(thing)
                names.update({f"{path}.{member}": text for member, text in sorted(_members(thing).items())})
    return names


def snapshot():
    return "".join(f"{name}{text}\n" for name, text in public_names().items())


def _is_ours(thing):
    return getattr(thing, "__module__", "").partition(".")[0] == "wholestep"


def _members(cls):
    found = {}
    for base in filter(_is_ours, reversed(cls.__mro__)):
        found.update(dict.fromkeys(inspect.get_annotations(base), ""))
        found.update({name: _describe(getattr(cls, name, None)) for name in vars(base)})
    return {name: text for name, text in found.items() if not name.startswith("_") or name == "__call__"}


def _describe(thing):
    if inspect.isclass(thing) and issubclass(thing, BaseException):
        return f" is a {', '.join(base.__name__ for base in thing.__bases__)}"
    if not (callable(thing) and _is_ours(thing)):
        return ""
    # Annotations are left out, since they print differently from one version of Python or NumPy to the next.
    parameters = list(inspect.signature(thing).parameters.values())
    if inspect.isclass(thing) and inspect.isfunction(thing.__init__):  # a metaclass may hide these
        parameters = list(inspect.signature(thing.__init__).parameters.values())[1:]
    return str(inspect.Signature([p.replace(annotation=p.empty, default=_default(p.default)) for p in parameters]))


@dataclasses.dataclass
class _Text:
    text: str

    def __repr__(self):
        return self.text


def _default(value):
    """A default that prints with no address in it."""
    return _Text(getattr(value, "__name__", "...")) if " at 0x" in repr(value) else value


if __name__ == "__main__":
    SNAPSHOT.write_text(snapshot())
