"""Giving a function a derivative of your own, or none."""

import functools
import inspect
import threading
import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Self, TypeVar, cast

from wholestep._array.array import Array
from wholestep._base.errors import DTypeError, ShapeError, StateError
from wholestep._base.observing import PLAIN_TYPES, unobserved
from wholestep._graph import build, custom
from wholestep._graph.call import apply_call
from wholestep._graph.core import Graph, StopGradient, Value, Values, bind, caller, replay, tape, trace, transform
from wholestep._graph.kinds import merge
from wholestep._transforms.arguments import describe, positions
from wholestep._transforms.parts import Parts, is_array, name_of, require_callable
from wholestep._transforms.reads.ownership import is_ours

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])


def stop_gradient(x: T) -> T:
    """A tree with the same values, which every derivative treats as constant."""
    parts = Parts(x)
    arrays = (Array(StopGradient()(x._value), x._weak, wide=x._wide and StopGradient()(x._wide)) for x in parts.arrays)
    return cast(T, parts.structure.unflatten(merge(arrays, parts.flags, parts.leaves)))


class _Invocation:
    """One call of a function with a custom derivative. Its flat inputs are (*captured, *fixed, *varying)."""

    result: Parts
    body: Graph
    captured: Values

    def __init__(self, owner: "_Custom", args: tuple[Any, ...]) -> None:
        self.owner, self.name = owner, name_of(owner.__wrapped__)
        self.positions = sorted(positions(owner._nondiff_argnums, len(args), f"The nondiff_argnums of {self.name}"))
        self.fixed = Parts([args[position] for position in self.positions], is_array)
        self.varying = Parts(tuple(arg for position, arg in enumerate(args) if position not in self.positions))

    def run(self) -> Any:
        if tape.nodes is None:
            outputs = self._body(*self.fixed.values, *self.varying.values)
            return self.result.rebuild(outputs)
        inputs = [*map(StopGradient(), self.fixed.values), *self.varying.values]
        bodies = tape.bodies if tape.tracing else None
        if bodies is None or (key := self._key()) is None:
            outputs = apply_call(self._body, inputs, self._make)
        elif key in bodies:
            self.result, body, captured = bodies[key]
            outputs = bind(self._make(body, captured), [*captured, *inputs])
        else:
            outputs = apply_call(self._body, inputs, self._make)
            bodies[key] = self.result, self.body, self.captured
        return self.result.rebuild(outputs)

    def _key(self) -> Hashable | None:
        """All that the body depends on, if that is known. It is for the library's functions, which read no state."""
        if not (isinstance(self.owner, custom_jvp) and self.owner._is_ours):
            return None
        key: list[Hashable] = [self.owner, tape.origin or caller(), tape.transforms, tape.product_dtype]
        for parts in (self.fixed, self.varying):
            settings = [leaf for leaf, is_chosen in zip(parts.leaves, parts.flags, strict=True) if not is_chosen]
            if not PLAIN_TYPES.issuperset(map(type, settings)):
                return None
            key += parts.structure, *parts.flags, repr(settings), *[(x._value.type, x._weak) for x in parts.arrays]
        return tuple(key)

    def parts(self, inputs: Values) -> tuple[Values, Values, Values]:
        first = len(self.captured)
        second = first + len(self.fixed.values)
        return inputs[:first], inputs[first:second], inputs[second:]

    def closed(self, rule: Callable[[], Values], captured: Values) -> Values:
        """Run a rule. Since the call, `vmap` or `scan` may have put other values in the place of the captured ones."""
        moved = {
            old: new for old, new in zip(self.captured, captured, strict=True) if old is not new and old.data is None
        }
        if not moved:
            return rule()
        graph, used = trace(rule, [])
        return replay(graph, [moved.get(value, value) for value in used])

    def outputs(self, result: Any, rule: str) -> Values:
        """The values of a rule's own result, which must be like the function's."""
        found = Parts.all(result, f"The result of the {rule} rule of {self.name}")
        if found.structure != self.result.structure or [x.shape for x in found.values] != [
            x.shape for x in self.result.values
        ]:
            raise ShapeError(
                f"The {rule} rule of {self.name} gives a result of {found.structure} with shapes "
                f"{[x.shape for x in found.values]}, but {self.name} gives {self.result.structure} with shapes "
                f"{[x.shape for x in self.result.values]}. Make them the same."
            )
        return [build.cast(x, like.dtype) for x, like in zip(found.values, self.result.values, strict=True)]

    def pair(self, result: Any, rule: str, expected: str) -> tuple[Any, Any]:
        if not (isinstance(result, tuple | list) and len(result) == 2):
            raise DTypeError(f"The {rule} rule of {self.name} returned {describe(result)}. Return a pair, {expected}.")
        return result[0], result[1]

    def arguments(self, values: Values) -> list[Any]:
        """The function's arguments in their order, from (*fixed, *varying)."""
        count = len(self.fixed.values)
        args = list(self.varying.rebuild(values[count:]))
        for position, arg in zip(self.positions, self.fixed.rebuild(values[:count]), strict=True):
            args.insert(position, arg)
        return args

    def _body(self, *values: Value) -> Values:
        with transform("custom"):
            self.result = Parts.all(self.owner.__wrapped__(*self.arguments(values)), f"The result of {self.name}")
        return self.result.values

    def _make(self, body: Graph, captured: Values) -> custom.Custom:
        self.body, self.captured = body, captured
        return self.owner._primitive(self, body)


class _Custom:
    __wrapped__: Callable[..., Any]

    def __init__(self, fun: Callable[..., Any], nondiff_argnums: Sequence[int] = ()) -> None:
        require_callable(fun, type(self).__name__)
        functools.update_wrapper(self, fun, updated=())
        self._nondiff_argnums = nondiff_argnums

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._signature is not None and (kwargs or len(args) < len(self._signature.parameters)):
            bound = self._signature.bind(*args, **kwargs)
            bound.apply_defaults()
            args, kwargs = bound.args, bound.kwargs
        if kwargs:
            raise DTypeError(
                f"{name_of(self)} has a custom derivative, whose rule takes arguments by position, "
                f"but {next(iter(kwargs))} is keyword-only. Make it positional, and list it in nondiff_argnums."
            )
        return self._unobserved_if_ours(_Invocation(self, args).run)()

    def __get__(self, instance: Any, owner: type | None = None) -> Self | types.MethodType:
        return self if instance is None else types.MethodType(self, instance)

    @functools.cached_property
    def _signature(self) -> inspect.Signature | None:
        try:
            signature = inspect.signature(self.__wrapped__)
        except ValueError:
            return None
        # A keyword-only parameter that has a default needs no place among the arguments.
        kept = [p for p in signature.parameters.values() if p.kind != p.KEYWORD_ONLY or p.default is p.empty]
        return signature.replace(parameters=kept)

    @functools.cached_property
    def _is_ours(self) -> bool:
        """Whether one of the library's modules defines it. A user may give a library function a rule of their own."""
        names = getattr(self.__wrapped__, "__globals__", {})
        return is_ours(names.get("__name__")) and names.get(name_of(self.__wrapped__)) is self

    def _unobserved_if_ours(self, function: F) -> F:
        """The library's own functions with custom derivatives take only arrays and numbers."""
        return unobserved(function) if self._is_ours else function  # type: ignore[return-value]

    def _primitive(self, call: _Invocation, body: Graph) -> custom.Custom:
        raise NotImplementedError


class custom_jvp(_Custom):
    """A function whose derivative, in both modes and to any order, comes from the rule given to `defjvp`.

    The arguments at `nondiff_argnums` are not differentiated, and need not be arrays.
    """

    _rule: Callable[..., Any] | None = None

    def defjvp(self, jvp: F) -> F:
        """Set the rule `jvp(*nondiff_args, primals, tangents) -> (result, tangent)`. It may be used as a decorator.

        The tangent must be linear in `tangents`. That of a leaf which is not floating is None.
        """
        require_callable(jvp, "defjvp")
        self._rule = jvp
        return jvp

    def defjvps(self, *jvps: Callable[..., Any] | None) -> None:
        """Set the rule from one term for each argument, `term(tangent, result, *primals)`, or None for no term."""
        if self._nondiff_argnums:
            raise StateError(f"{name_of(self)} has nondiff_argnums, which defjvps cannot pass on. Use defjvp.")

        def rule(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Any, Any]:
            result = self(*primals)
            like = Parts(result)
            terms = [
                like.tangents(term(tangent, result, *primals), f"A term of the tangent of {name_of(self)}")
                for term, tangent in zip(jvps, tangents, strict=True)
                if term is not None
            ]
            return result, like.tangent_tree([build.total(term[i] for term in terms) for i in range(len(like.values))])

        self._rule = rule

    def _primitive(self, call: _Invocation, body: Graph) -> custom.Custom:
        def rule(inputs: Values, tangents: Values) -> tuple[Values, Values]:
            captured, fixed, varying = call.parts(inputs)

            def flat() -> Values:
                if self._rule is None:
                    raise StateError(f"{call.name} is a custom_jvp function with no rule. Give it one with defjvp.")
                dots = call.varying.tangent_tree(call.parts(tangents)[2])
                returned = self._rule(*call.fixed.rebuild(fixed), call.varying.rebuild(varying), dots)
                result, dot = call.pair(returned, "jvp", "(result, tangent)")
                outputs = call.outputs(result, "jvp")
                found = call.result.tangents(dot, f"The tangent from the jvp rule of {call.name}")
                return [*outputs, *map(build.or_zeros, found, outputs)]

            results = call.closed(flat, captured)
            return results[: len(body.outputs)], results[len(body.outputs) :]

        return custom.CustomJvp(call.name, body, len(call.captured), self._unobserved_if_ours(rule))


class _ForwardRules(threading.local):
    running: tuple["custom_vjp", ...] = ()


_forward_rules = _ForwardRules()


class custom_vjp(_Custom):
    """A function whose reverse derivative comes from the rules given to `defvjp`. It has no forward mode.

    The arguments at `nondiff_argnums` are not differentiated, and need not be arrays.
    """

    _rules: tuple[Callable[..., Any], Callable[..., Any]] | None = None

    def defvjp(self, fwd: Callable[..., Any], bwd: Callable[..., Any]) -> None:
        """Set `fwd(*args) -> (result, residuals)` and `bwd(*nondiff_args, residuals, cotangent) -> cotangents`.

        `bwd` returns a tuple with an entry for each other argument; None stands for zeros.
        """
        require_callable(fwd, "defvjp")
        require_callable(bwd, "defvjp")
        self._rules = fwd, bwd

    def _primitive(self, call: _Invocation, body: Graph) -> custom.Custom:
        def rule(inputs: Values) -> tuple[Values, Values, custom.Backward]:
            if self._rules is None:
                raise StateError(f"{call.name} is a custom_vjp function with no rules. Give it them with defvjp.")
            (fwd, bwd), (captured, fixed, varying) = self._rules, call.parts(inputs)
            saved: list[Parts] = []

            def forward() -> Values:
                outer, _forward_rules.running = _forward_rules.running, (*_forward_rules.running, self)
                try:
                    returned = fwd(*call.arguments([*fixed, *varying]))
                finally:
                    _forward_rules.running = outer
                result, residuals = call.pair(returned, "fwd", "(result, residuals)")
                saved.append(Parts(residuals, is_array))
                return [*call.outputs(result, "fwd"), *saved[0].values]

            def backward(kept: Values, cotangents: Values) -> Values:
                captured, fixed, residuals = call.parts(kept)

                def flat() -> Values:
                    found = bwd(
                        *call.fixed.rebuild(fixed), saved[0].rebuild(residuals), call.result.tangent_tree(cotangents)
                    )
                    if not (isinstance(found, tuple | list) and len(found) == len(call.varying.tree)):
                        raise DTypeError(
                            f"The bwd rule of {call.name} returned {describe(found)}. "
                            f"Return a tuple of {len(call.varying.tree)}, with a cotangent for each argument."
                        )
                    given = call.varying.tangents(tuple(found), f"The cotangent from the bwd rule of {call.name}")
                    return list(map(build.or_zeros, given, varying))

                return [*map(build.zeros, (*captured, *fixed)), *call.closed(flat, captured)]

            results, count = call.closed(forward, captured), len(body.outputs)
            return results[:count], [*captured, *fixed, *results[count:]], backward

        return custom.CustomVjp(call.name, body, len(call.captured), rule, self in _forward_rules.running)
