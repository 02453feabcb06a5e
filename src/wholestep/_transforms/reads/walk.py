"""Following what code does with its variables through the objects that exist, to the locations that it can read.

The walk runs none of the user's code. It looks attributes up in dicts and slots, and leaves a property to be seen as
code of its own if it runs. It has a queue in the place of recursion, since objects may be linked to any depth.
"""

import array
import collections
import contextlib
import contextvars
import importlib.util
import io
import itertools
import operator
import sys
import types
import weakref
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import Any

import numpy as np

from wholestep._array.array import Array
from wholestep._array.record import Record, entries, layout
from wholestep._array.standins import SCALARS, StandIn, peek
from wholestep._transforms.reads import draws
from wholestep._transforms.reads.objects import (
    class_member,
    code_of,
    fields_of,
    held_by,
    intercepts,
    is_python_class,
    is_users_class,
    is_users_function,
    module_of_builtin,
    owner_of,
)
from wholestep._transforms.reads.ownership import is_installed, is_ours, is_users, package_of
from wholestep._transforms.reads.uses import Use, uses_of
from wholestep._transforms.reads.watch import (
    MISSING,
    Contents,
    Location,
    array_contents,
    current_value,
    keys,
    length,
    members,
)

ESCAPES, REFLECTED = Use(escapes=True), Use(escapes=True, reflected=True)
# It may replace what a location holds by a stand-in, and says whether it did.
Substitute = Callable[[Location, Any], bool]

_INERT = (*SCALARS, str, bytes, type(None), Array, np.dtype, range, types.CodeType, io.IOBase)
_CONTAINERS = (dict, list, tuple, set, frozenset, collections.deque)
_ALIKE = (dict, collections.OrderedDict, list, tuple, set, frozenset)
_WRITERS = frozenset(["append", "appendleft", "extend", "insert", "add", "update", "clear", "__setitem__"])
_ARRAY_FORM = frozenset(["shape", "dtype", "ndim", "size"])
_STORED_BY_C = (types.MemberDescriptorType, types.GetSetDescriptorType)
# A container up to this length has a location for each item, so that an item that keeps changing can get a stand-in.
_MAX_SEPARATE_ITEMS = 256


class Walk:
    includes_writes = False  # whether a location that code only assigns to counts too

    def __init__(self, substitute: Substitute) -> None:
        self.values: dict[Hashable, tuple[Location, Any]] = {}
        self.contents: dict[Hashable, Contents] = {}
        self.generators: dict[int, tuple[str, Callable[[], Any], Any]] = {}  # each with its name and its state
        self.iterators: dict[str, Iterator[Any]] = {}
        self.named_iterators: set[str] = set()  # those that code names and passes on, as to `for` or `zip`
        self.functions: dict[types.CodeType, list[types.FunctionType]] = collections.defaultdict(list)
        self.escaped: dict[int, tuple[Any, str]] = {}
        self._substitute = substitute
        self._ran: set[types.CodeType] = set()
        self._instances: dict[type, list[tuple[Any, str]]] = {}  # of each class that has escaped
        self._methods: dict[types.CodeType, list[tuple[type, type, str]]] = collections.defaultdict(list)
        self._methods_run: dict[type, set[str]] = collections.defaultdict(set)
        self._unknown: dict[Use, None] = {}  # these apply to every object that has escaped
        # Those objects. Containers with no fields answer every guess alike, so one of each type stands for them all.
        self._guessed: dict[int | type, tuple[Any, str]] = {}
        self._visited: dict[tuple[int, Use, bool], Any] = {}  # the values keep each id from being reused
        self._lacking: dict[tuple[type, Use], set[str]] = {}  # the attributes of a use that a class does not have
        self._queue: collections.deque[tuple[Any, Use, str, bool]] = collections.deque()

    def add_root(self, thing: Any, name: str, use: Use = ESCAPES) -> None:
        self._reach(thing, use, name)
        self._finish()

    def add_code(self, code: types.CodeType, namespace: dict[str, Any] | None) -> None:
        """Take in code that ran. Without its global `namespace`, only the attributes that it names count."""
        uses = uses_of(code, self.includes_writes)
        # An installed package reflects on its own objects. To follow that through all objects would cost too much.
        is_limited = uses.unknown.reflected and is_installed(code.co_filename)
        self._add_unknown(Use(uses.unknown.attributes) if is_limited else uses.unknown)
        if namespace is not None:
            self._ran.add(code)
            for name, use in uses.globals.items():
                self._item(namespace, name, use, name)
                if name not in namespace and is_users(module_of_builtin(namespace["__builtins__"], name)):
                    self._item(sys.modules["builtins"].__dict__, name, use, name)
            if "globals" in uses.globals:
                self._reach(namespace, ESCAPES, "globals()")
            for dots, name in uses.imports:
                with contextlib.suppress(ImportError):
                    name = importlib.util.resolve_name("." * dots + name, namespace.get("__package__"))
                    for imported in (name, name.partition(".")[0]):
                        self._reach(sys.modules.get(imported), ESCAPES, imported)
            for method in self._methods[code]:
                self._method_that_ran(*method)
            for function in self.functions[code]:
                self._function_that_ran(function)
        self._finish()

    def add_reachable_code(self) -> None:
        """Take each function that has been reached to have run, as it may have on a thread that is not observed."""
        while waiting := [found[0] for code, found in self.functions.items() if found and code not in self._ran]:
            for function in waiting:
                self.add_code(function.__code__, function.__globals__)

    def _index_methods(self, thing: Any, name: str) -> None:
        """Prepare to watch each method once it runs, whether or not code names it, as none names `__getitem__`."""
        kind = thing if isinstance(thing, type) else type(thing)
        if kind not in self._instances:
            self._instances[kind] = []
            for base in filter(is_users_class, kind.__mro__):
                for attribute, member in list(vars(base).items()):
                    for code in code_of(member):
                        self._methods[code].append((kind, base, attribute))
                        if code in self._ran:
                            self._method_that_ran(kind, base, attribute)
        if thing is not kind and kind.__dictoffset__ and not isinstance(thing, Record):
            self._instances[kind].append((thing, name))
            for attribute in self._methods_run[kind]:
                self._item(fields_of(thing), attribute, ESCAPES, f"{name}.{attribute}")

    def _method_that_ran(self, kind: type, base: type, attribute: str) -> None:
        self._class_attribute(kind, attribute, ESCAPES, kind.__name__)
        self._class_attribute(base, attribute, ESCAPES, base.__name__)
        if not attribute.startswith("__"):  # an attribute of an instance would hide it
            self._methods_run[kind].add(attribute)
            for thing, name in self._instances[kind]:
                self._item(fields_of(thing), attribute, ESCAPES, f"{name}.{attribute}")

    def _add_unknown(self, use: Use) -> None:
        if (use.attributes or use.reflected) and use not in self._unknown:
            self._unknown[use] = None
            self._queue += [(thing, use, name, True) for thing, name in self._guessed.values()]

    def _reach(self, thing: Any, use: Use, name: str) -> None:
        if type(thing) in weakref.ProxyTypes:  # it passes on every attribute, so a method leads to its object
            thing = getattr(thing.__getattribute__, "__self__", None)
        if not isinstance(thing, _INERT) and thing is not MISSING and type(thing) is not StandIn:
            self._queue.append((thing, use, name, False))

    def _finish(self) -> None:
        self._lacking.clear()  # the user's code has run since, and may have changed a class
        while self._queue:
            thing, use, name, is_guess = self._queue.popleft()
            if (id(thing), use, is_guess) not in self._visited:
                self._visited[id(thing), use, is_guess] = thing
                self._visit(thing, use, name, is_guess)

    def _read(self, location: Location, use: Use) -> None:
        if location.key not in self.values:
            self.values[location.key] = location, peek(current_value(location))
        value = self.values[location.key][1]
        if not self._substitute(location, value):
            self._reach(value, use, location.name)

    def _visit(self, thing: Any, use: Use, name: str, is_guess: bool) -> None:
        """`is_guess` means that code names the attributes of `use`, but perhaps on another object."""
        if not is_guess and id(thing) not in self.generators and (state := draws.state_reader(thing)):
            self.generators[id(thing)] = name, state, state()
        if isinstance(thing, np.ndarray):
            return self._array(thing, use, name)
        is_instance = not isinstance(thing, type | types.ModuleType)
        attributes = self._possible(thing, use) if is_guess and is_instance else use.attributes
        for attribute, inner in attributes.items():
            if is_guess:
                self._guess(thing, attribute, inner, name)
            elif self.includes_writes or not (isinstance(thing, _CONTAINERS) and attribute in _WRITERS):
                self._attribute(thing, attribute, inner, name)
        if use.reflected and not isinstance(thing, types.ModuleType if is_guess else ()):
            self._every_attribute(thing, name)
        if not is_guess:
            self._subscripts(thing, use, name)
            if use.measured and type(thing) in _CONTAINERS:
                self.contents[id(thing), "length"] = length(name, thing)._replace(is_exact=True)
            if use.escapes or (use.measured and type(thing) not in _CONTAINERS):
                self._escape(thing, name)
            if use.escapes and use is not ESCAPES and self.iterators.get(name) is thing:
                self.named_iterators.add(name)
        return None

    def _possible(self, thing: Any, use: Use) -> dict[str, Use]:
        """The guesses that are worth making about an instance. A model has many, and most guesses fit none of them.

        Of the attributes that it lacks, all that matters is that the use of each is noted once, for `__getattr__`,
        unless code tests for one that the instance could gain.
        """
        kind, can_gain = type(thing), not isinstance(thing, Record)
        own, lacking = fields_of(thing), self._lacking.setdefault((kind, use), set())
        possible = {key: inner for key, inner in use.attributes.items() if key in own or key not in lacking}
        for key, inner in possible.items():
            if key not in own and not (can_gain and inner.optional) and owner_of(kind, key) is None:
                lacking.add(key)
        return possible

    def _subscripts(self, thing: Any, use: Use, name: str) -> None:
        for key, inner in (*use.items.items(), *use.gets.items()):
            if type(thing) in (dict, collections.OrderedDict) or (type(thing) is list and key in use.items):
                self._item(thing, key, inner, f"{name}[{key!r}]")
            elif type(thing) is tuple and isinstance(key, int) and -len(thing) <= key < len(thing):
                self._reach(thing[key], inner, f"{name}[{key}]")
            else:
                self._guess(thing, "get", ESCAPES, name)
                self._escape(thing, name)
                self._add_unknown(inner)

    def _item(self, container: Any, key: Any, use: Use, name: str) -> None:
        if isinstance(container, dict) or isinstance(key, int):
            self._read(item_location(container, key, name), use)

    def _array(self, thing: Any, use: Use, name: str) -> None:
        if _reads_contents(use) and id(thing) not in self.contents:
            self.contents[id(thing)] = array_contents(name, thing)
            if thing.dtype == object:
                for item, inner in itertools.product(thing.flat, [ESCAPES, *use.items.values()]):
                    self._reach(item, inner, f"an item of {name}")
        elif (id(thing), "form") not in self.contents:
            form = operator.attrgetter("shape", "dtype")
            was = form(thing)
            self.contents[id(thing), "form"] = Contents(name, lambda: form(thing) == was)

    # Attributes.

    def _guess(self, thing: Any, attribute: str, use: Use, name: str) -> None:
        """As `_attribute`, for one that code may never ask of this object. A method is watched only if it runs."""
        kind = thing if isinstance(thing, type) else type(thing)
        if attribute in fields_of(thing) or (thing is np and attribute == "random"):
            self._attribute(thing, attribute, use, name)
        elif (owner := owner_of(kind, attribute)) is None:
            if use.optional and kind.__dictoffset__ and not isinstance(thing, Record | type | types.FunctionType):
                self._missing(thing, attribute, name)
            if hasattr(kind, "__getattr__"):
                self._add_unknown(use)
        elif not attribute.startswith("__"):
            member = vars(owner)[attribute]
            is_code = hasattr(type(member), "__get__") and not isinstance(member, _STORED_BY_C)
            is_seen_running = is_users_function(member.fget if isinstance(member, property) else member)
            if not is_code or is_ours(owner.__module__) or (is_users_class(owner) and not is_seen_running):
                self._attribute(thing, attribute, use, name)
            else:
                self._add_unknown(use)

    def _missing(self, thing: Any, attribute: str, name: str) -> None:
        self._item(fields_of(thing), attribute, ESCAPES, f"{name}.{attribute}")

    def _attribute(self, thing: Any, attribute: str, use: Use, name: str) -> None:
        path = f"{name}.{attribute}"
        if thing is np and attribute == "random":
            importlib.import_module("numpy.random")  # NumPy loads it on first use, too late to note its state
        if isinstance(thing, type):
            self._class_attribute(thing, attribute, use, name)
            if not owner_of(thing, attribute):
                self._class_attribute(type(thing), attribute, use, name)
            if not isinstance(class_member(thing, attribute), _INERT):
                self._escape(thing, name)  # as the `cls` of a class method
            return
        own, inherited = fields_of(thing), class_member(type(thing), attribute)
        if isinstance(inherited, _STORED_BY_C) and attribute != "__class__":
            self._slot(thing, inherited, use, path)
        elif attribute in own and not hasattr(type(inherited), "__set__"):
            self._field(thing, attribute, use, path)
        else:
            if not isinstance(thing, Record) and type(thing).__dictoffset__:
                self._item(own, attribute, use, path)  # which would hide the class's
            self._class_attribute(type(thing), attribute, use, name)
            if isinstance(inherited, property) and isinstance(inherited.fget, types.FunctionType):
                self._own_property(thing, inherited.fget)
            if isinstance(thing, types.ModuleType):
                self._lazy_member(thing, attribute, use, path)
            elif inherited is MISSING or hasattr(type(inherited), "__get__"):
                self._escape(thing, name)  # as the `self` of a method, a property or `__getattr__`
                self._add_unknown(use)

    def _field(self, thing: Any, attribute: str, use: Use, path: str) -> None:
        own = fields_of(thing)
        if isinstance(thing, Record):  # it cannot change
            self._reach(own[attribute], use, path)
        elif isinstance(thing, types.ModuleType) or intercepts(thing):
            self._item(own, attribute, use, path)
        else:  # unlike the dict, getattr also sees a new `__dict__`, and the values of another thread
            read, write = partial(getattr, thing, attribute, MISSING), partial(dict.__setitem__, own, attribute)
            self._read(Location((id(own), attribute), path, read, write), use)

    def _slot(self, thing: Any, descriptor: Any, use: Use, path: str) -> None:
        location = Location((id(thing), descriptor.__name__), path, partial(descriptor.__get__, thing))
        if isinstance(descriptor, types.MemberDescriptorType) and is_python_class(type(thing)):
            self._read(Location(location.key, path, location.read, partial(descriptor.__set__, thing)), use)
        elif (value := current_value(location)) is current_value(location) or isinstance(value, SCALARS):
            self._read(location, use)  # not one that makes a new object each time

    def _class_attribute(self, kind: type, attribute: str, use: Use, name: str) -> None:
        owner = owner_of(kind, attribute)
        for base in kind.__mro__:
            if is_users_class(base) or (base in (kind, owner) and issubclass(base, Record)):
                read, write = partial(vars(base).get, attribute, MISSING), partial(type.__setattr__, base, attribute)
                self._read(Location((id(base), attribute), f"{name}.{attribute}", read, write), use)
            if base is owner:
                break

    def _every_attribute(self, thing: Any, name: str) -> None:
        kind = thing if isinstance(thing, type) else type(thing)
        if is_ours(kind.__module__) and not isinstance(thing, Record):
            return
        inherited = [key for base in filter(is_users_class, kind.__mro__) for key in vars(base)]
        for attribute in {*inherited, *fields_of(thing)}:
            if isinstance(attribute, str) and not attribute.startswith("__"):
                self._guess(thing, attribute, ESCAPES, name)
        if kind.__dictoffset__ and not isinstance(thing, Record | type):
            self.contents[id(thing), "attributes"] = keys(name, fields_of(thing))

    def _own_property(self, thing: Any, getter: types.FunctionType) -> None:
        """Our own code is not observed, so what one of our properties reads is taken from its bytecode."""
        if is_ours(getter.__module__) and not isinstance(thing, Record):
            for attribute, inner in uses_of(getter.__code__).unknown.attributes.items():
                if attribute in fields_of(thing):
                    self._field(thing, attribute, inner, attribute)

    def _lazy_member(self, module: types.ModuleType, attribute: str, use: Use, path: str) -> None:
        """A submodule that its package has loaded on first use."""
        self._reach(sys.modules.get(f"{module.__name__}.{attribute}"), use, path)

    # Values that escape.

    def _escape(self, thing: Any, name: str) -> None:
        if id(thing) in self.escaped or package_of(type(thing).__module__) == "logging":  # whose code is muted
            return
        self.escaped[id(thing)] = thing, name
        self._index_methods(thing, name)
        key = type(thing) if type(thing) in _ALIKE and not fields_of(thing) else id(thing)
        if key not in self._guessed:
            self._guessed[key] = thing, name
            self._queue += [(thing, use, name, True) for use in self._unknown]
        if layout(thing) is not None:  # a record, or a frozen container
            for key, value in entries(thing).items():
                self._reach(value, ESCAPES, f"{name}.{key}")
        elif isinstance(thing, _CONTAINERS):
            self._container(thing, name)
        elif isinstance(thing, bytearray | array.array | memoryview):
            was = bytes(thing)
            self.contents[id(thing)] = Contents(name, lambda: bytes(thing) == was)
        elif isinstance(thing, contextvars.ContextVar):
            self._read(Location((id(thing), "value"), name, partial(thing.get, MISSING)), ESCAPES)
        elif isinstance(thing, operator.attrgetter | operator.methodcaller):
            self._add_unknown(Use(reflected=True))
        elif package_of(type(thing).__module__) == "numpy" and callable(thing) and is_python_class(type(thing)):
            self._reach(fields_of(thing), ESCAPES, name)  # such as a polynomial, whose own code is not observed
        elif isinstance(thing, Iterator):
            self.iterators[name] = thing
        elif is_users_function(thing):
            self.functions[thing.__code__].append(thing)
            if thing.__code__ in self._ran:
                self._function_that_ran(thing)
        for inner in held_by(thing):
            self._reach(inner, ESCAPES, name)
        if is_users_class(type(thing)) or isinstance(thing, Record):
            if callable(thing):
                self._class_attribute(type(thing), "__call__", ESCAPES, type(thing).__name__)
            if not isinstance(thing, Record):
                self._read(Location((id(thing), "__class__"), name, partial(type, thing)), Use())

    def _container(self, thing: Any, name: str) -> None:
        is_dict = isinstance(thing, dict)
        if not isinstance(thing, tuple | frozenset):
            if isinstance(thing, dict | list) and len(thing) <= _MAX_SEPARATE_ITEMS:
                for key in list(thing if is_dict else range(len(thing))):
                    self._item(thing, key, ESCAPES, f"{name}[{key!r:.40}]" if isinstance(key, str | int) else name)
                self.contents[id(thing)] = keys(name, thing) if isinstance(thing, dict) else length(name, thing)
                return
            self.contents[id(thing)] = members(name, thing)
        if is_dict:
            self.contents[id(thing), "values"] = members(name, dict.values(thing))
        for value in list(dict.values(thing) if is_dict else thing):
            self._reach(value, ESCAPES, f"an item of {name}")

    def _function_that_ran(self, function: types.FunctionType) -> None:
        code, name = function.__code__, function.__name__
        for attribute in ("__code__", "__defaults__", "__kwdefaults__"):
            if getattr(function, attribute) is not None:
                read = partial(getattr, function, attribute)
                self._read(Location((id(function), attribute), f"{name}.{attribute}", read), ESCAPES)
        for variable, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            read, write = partial(getattr, cell, "cell_contents"), partial(setattr, cell, "cell_contents")
            location = Location((id(cell), "cell"), variable, read, write)
            if (use := uses_of(code, self.includes_writes).cells.get(variable)) and current_value(
                location
            ) is not MISSING:
                self._read(location, use)


def item_location(container: Any, key: Any, name: str) -> Location:
    if isinstance(container, dict):
        read, write = partial(dict.get, container, key, MISSING), partial(dict.__setitem__, container, key)
        return Location((id(container), id(key) if hasattr(key, "shape") else key), name, read, write)
    read, write = partial(list.__getitem__, container, key), partial(list.__setitem__, container, key)
    return Location((id(container), key % max(len(container), 1)), name, read, write)


def _reads_contents(use: Use) -> bool:
    return bool(use.escapes or use.items or not _ARRAY_FORM.issuperset(use.attributes.keys() - {"__setitem__"}))
