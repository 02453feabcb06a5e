"""What a piece of code does with its variables, as far as its bytecode shows.

A *chain* is a variable followed by attributes and constant subscripts, such as `cfg.loss["beta"]`. Chains say exactly
what is read. The value at the end of a chain *escapes*: it may be called, looped over or passed on, so all of its items
count as read, and so does each of its attributes that any of the code names. An instruction that is not known here ends
a chain, which can only make more things count as read.
"""

import dataclasses
import dis
import functools
import itertools
import re
import types
from collections.abc import Container, Iterator
from typing import Any, NamedTuple


@dataclasses.dataclass(eq=False)
class Use:
    """What code does with one value."""

    attributes: dict[str, "Use"] = dataclasses.field(default_factory=dict)
    items: dict[Any, "Use"] = dataclasses.field(default_factory=dict)  # by constant subscripts
    gets: dict[Any, "Use"] = dataclasses.field(default_factory=dict)  # by `.get` with a constant
    escapes: bool = False
    reflected: bool = False  # any attribute may be read, as by `vars`, or by `getattr` with a computed name
    measured: bool = False  # it is given to `len`
    optional: bool = False  # it is an attribute that may be missing, as in `hasattr`


@dataclasses.dataclass(eq=False)
class CodeUses:
    globals: dict[str, Use] = dataclasses.field(default_factory=dict)
    cells: dict[str, Use] = dataclasses.field(default_factory=dict)
    unknown: Use = dataclasses.field(default_factory=Use)  # the chains that start at locals and at results of calls
    reflected_parameters: set[str] = dataclasses.field(default_factory=set)
    imports: set[tuple[int, str]] = dataclasses.field(default_factory=set)  # each with its number of leading dots
    compares_types: bool = False  # it calls `type` on something that may be a number
    nested: set[types.CodeType] = dataclasses.field(default_factory=set)


class _Token(NamedTuple):
    kind: str
    value: Any = None


_KINDS = {
    **dict.fromkeys(("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"), "global"),
    **dict.fromkeys(("LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF"), "cell"),
    **dict.fromkeys(("LOAD_FAST", "LOAD_FAST_CHECK", "LOAD_FAST_BORROW"), "local"),
    **dict.fromkeys(("LOAD_CONST", "LOAD_SMALL_INT"), "constant"),
    **dict.fromkeys(("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM"), "attribute"),
    **dict.fromkeys(("STORE_GLOBAL", "STORE_DEREF", "STORE_NAME"), "store"),
    "BINARY_SUBSCR": "subscript",
    "BINARY_OP": "arithmetic",
    "STORE_ATTR": "store attribute",
    "STORE_SUBSCR": "store item",
    "COPY": "copy",
    "CALL": "call",
    "IMPORT_NAME": "import",
    "MATCH_CLASS": "match",
}
_SILENT = frozenset(["EXTENDED_ARG", "NOP", "PRECALL", "PUSH_NULL"])
_VARIABLES = ("global", "cell", "local")
_LOADS = (*_VARIABLES, "constant")
_REFLECTORS = frozenset(["getattr", "hasattr", "vars"])
_ASSIGNERS = frozenset(["setattr", "delattr"])
_DICT = _Token("attribute", "__dict__")
_REPORTERS = frozenset(["print", "debug", "info", "warning", "warn"])
_LOGGERS = frozenset(["logging", "logger", "log", "warnings"])
_FORMATTERS = frozenset(["len", "str", "repr", "round", "format"])
_LOOKAHEAD = 4  # tokens


@functools.lru_cache(maxsize=4096)
def uses_of(code: types.CodeType, includes_writes: bool = False) -> CodeUses:
    """Those of the functions, classes and comprehensions inside it are included. With `includes_writes`, so is what it
    only assigns to.
    """
    uses = CodeUses()
    _add(uses, code, frozenset(code.co_freevars), includes_writes)
    return uses


@functools.lru_cache(maxsize=4096)
def report_offsets(code: types.CodeType) -> frozenset[int]:
    """The offsets of the instructions in statements such as `print(...)` and `log.info(...)`, which give no result."""
    if _REPORTERS.isdisjoint(code.co_names):
        return frozenset()
    instructions, offsets = list(dis.get_instructions(code)), set[int]()
    for end, (call, after) in enumerate(itertools.pairwise(instructions)):
        if call.opname in ("CALL", "CALL_KW") and after.opname == "POP_TOP":
            inside = list(itertools.takewhile(functools.partial(_lies_in, call), instructions[end::-1]))[::-1]
            if _only_reports([one for one in inside if one.opname not in _SILENT], code):
                offsets.update(range(inside[0].offset, after.offset))
    return frozenset(offsets)


def _only_reports(call: list[dis.Instruction], code: types.CodeType) -> bool:
    """Whether a call prints or logs, with arguments that call nothing but the likes of `len` and assign nothing."""
    rest = itertools.takewhile(lambda one: _KINDS.get(one.opname) == "attribute", call[1:])
    *owners, callee = [str(one.argval).strip("_").lower() for one in (*call[:1], *rest)] or [""]
    is_logging = bool(owners) and owners[-1] in _LOGGERS and callee in _REPORTERS
    may_redirect = any(type(names) is tuple and "file" in names for names in code.co_consts)
    is_printing = callee == "print" and not owners and (not may_redirect or any(x.argval == "stderr" for x in call))
    calls = sum(one.opname in ("CALL", "CALL_KW", "CALL_FUNCTION_EX") for one in call)
    harmless = sum(_KINDS.get(one.opname) in ("global", "attribute") and one.argval in _FORMATTERS for one in call)
    assigns = any(one.opname.startswith("STORE") for one in call)
    return (is_logging or is_printing) and calls == 1 + harmless and not assigns


def _lies_in(outer: dis.Instruction, inner: dis.Instruction) -> bool:
    """Whether one instruction's source text is part of another's."""
    a: Any = outer.positions
    b: Any = inner.positions
    if None in (*a, *b):
        return False
    starts_inside = (a.lineno, a.col_offset) <= (b.lineno, b.col_offset)
    return bool(starts_inside and (b.end_lineno, b.end_col_offset) <= (a.end_lineno, a.end_col_offset))


def parameters_of(code: types.CodeType) -> tuple[str, ...]:
    """The names of those that take one argument each."""
    return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]


def _add(uses: CodeUses, code: types.CodeType, free: frozenset[str], includes_writes: bool) -> None:
    """`free` names the variables that come from outside the outermost function."""
    tokens = [
        _Token("other"),
        *_tokens(code, () if includes_writes else report_offsets(code)),
        *[_Token("other")] * _LOOKAHEAD,
    ]
    if includes_writes:
        tokens = [part for token in tokens for part in _as_loads(token, code)]
    position = 0
    while position < len(tokens):
        kind, name = tokens[position]
        if kind == "import":
            uses.imports.add((tokens[position - 2].value, name))
        elif kind == "match" or (kind in ("global", "attribute") and name in ("attrgetter", "methodcaller")):
            uses.unknown.reflected = True
        elif kind == "constant" and isinstance(name, str) and tokens[position + 1] == _Token("attribute", "format"):
            for attribute in re.findall(r"\.(\w+)", name):  # as in "{0.beta}"
                uses.unknown.attributes.setdefault(attribute, Use()).escapes = True
        elif kind == "global" and name == "type" and not _is_harmless_type_call(tokens, position):
            uses.compares_types = True
        if kind not in (*_VARIABLES, "attribute") or _is_counting(tokens, position):
            position += 1
            continue
        start, before = position, tokens[position - 1]
        if kind == "global" or (kind == "cell" and name in free):
            root = (uses.globals if kind == "global" else uses.cells).setdefault(name, Use())
        else:
            root = uses.unknown
        use, position = _follow(root, tokens, start + (kind != "attribute"))
        if use is None:
            continue
        if before == _Token("global", "len") and tokens[position] == _Token("call", 1) and not includes_writes:
            use.measured = True
            continue
        use.escapes = True
        if before.kind == "global" and before.value in _REFLECTORS and _has_constant_argument(tokens, position):
            attribute = use.attributes.setdefault(tokens[position].value, Use())
            attribute.escapes = attribute.optional = True
        elif (before.kind == "global" and before.value in _REFLECTORS) or tokens[position] == _DICT:
            # A parameter's value is known when the function is called, so the other objects need not be reflected.
            if use is uses.unknown and kind != "attribute" and name in parameters_of(code) and code not in uses.nested:
                uses.reflected_parameters.add(name)
            else:
                use.reflected = True
        position += tokens[position] == _DICT
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            uses.nested.add(inner)
            _add(uses, inner, free.intersection(inner.co_freevars), includes_writes)


def _follow(use: Use, tokens: list[_Token], position: int) -> tuple[Use | None, int]:
    """Add a chain to `use`. Returns the use at its end, or None if that is only written, and the next position."""
    while True:
        token, kinds = tokens[position], [kind for kind, _ in tokens[position : position + _LOOKAHEAD]]
        if token == _Token("attribute", "get") and _has_constant_argument(tokens, position + 1):
            use.gets.setdefault(tokens[position + 1].value, Use()).escapes = True
            return None, position + 2
        if token.kind == "attribute" and token != _DICT:
            use, position = use.attributes.setdefault(token.value, Use()), position + 1
        elif kinds[:2] == ["constant", "subscript"] and isinstance(token.value, str | int):
            use, position = use.items.setdefault(token.value, Use()), position + 2
        elif kinds[0] in _LOADS and (kinds[1] == "store item" or kinds[1:3] == ["copy", "copy"]):  # x[i] = or +=
            use.attributes.setdefault("__setitem__", Use())
            return None, position
        elif token == _Token("copy", 1) and kinds[1:] == ["attribute", "constant", "arithmetic"]:  # x.count += 1
            return None, position + 2
        else:
            return None if token.kind == "store attribute" else use, position


def _as_loads(token: _Token, code: types.CodeType) -> list[_Token]:
    """An instruction that assigns, as one that reads the same place. `copy` is part of an assignment such as `+=`."""
    if token.kind == "store":
        is_cell = token.value in (*code.co_freevars, *code.co_cellvars)
        return [_Token("cell" if is_cell else "global", token.value), _Token("other")]
    if token.kind == "store attribute":
        return [_Token("attribute", token.value), _Token("other")]
    if token.kind == "global" and token.value in _ASSIGNERS:
        return [_Token("global", "getattr")]
    return [_Token("other")] if token.kind in ("store item", "copy") else [token]


def _is_counting(tokens: list[_Token], position: int) -> bool:
    """Whether a variable is loaded only to be stored again, as in `calls += 1`. That cannot affect a result."""
    load, step, operation, store = tokens[position : position + 4]
    return step.kind in _LOADS and operation.kind == "arithmetic" and store == _Token("store", load.value)


def _is_harmless_type_call(tokens: list[_Token], position: int) -> bool:
    """Whether `type` is applied to `self`, or only to get a name, as error messages do."""
    argument, call, after = tokens[position + 1 : position + 4]
    is_simple = argument.kind in _VARIABLES and call == _Token("call", 1)
    return is_simple and (argument.value == "self" or after == _Token("attribute", "__name__"))


def _has_constant_argument(tokens: list[_Token], position: int) -> bool:
    """Whether a call's remaining arguments are a string constant, and perhaps a default."""
    first, second, third = tokens[position : position + 3]
    ends = second.kind == "call" or (second.kind in _LOADS and third.kind == "call")
    return first.kind == "constant" and isinstance(first.value, str) and ends


def _tokens(code: types.CodeType, skipped: Container[int]) -> Iterator[_Token]:
    """The instructions, without the differences between versions of Python."""
    for instruction in dis.get_instructions(code):
        if instruction.is_jump_target:
            yield _Token("other")  # two paths meet here, each with a value of its own
        if instruction.offset in skipped:
            yield _Token("other")
        elif instruction.opname == "BINARY_OP" and instruction.argrepr == "[]":
            yield _Token("subscript")
        elif "LOAD_FAST" in instruction.opname and type(instruction.argval) is tuple:  # Python 3.13 merges two
            first, second = instruction.argval
            yield _Token("local", first) if instruction.opname.startswith("LOAD") else _Token("other")
            yield _Token("local", second)
        elif instruction.opname not in _SILENT:
            yield _Token(_KINDS.get(instruction.opname, "other"), instruction.argval)
