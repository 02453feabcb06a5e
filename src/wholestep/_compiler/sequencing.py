"""Turning the order of host calls into data flow, so that no later pass needs to know of it.

A *token* is an empty array, which costs nothing once compiled. Each host call takes the token of the one before and
gives a new one. A loop that holds host calls carries the token, and a branch passes it through.
"""

import dataclasses

import numpy as np

from wholestep._compiler.primitives import new_axes, window
from wholestep._graph import build
from wholestep._graph.control import Cond, Loop
from wholestep._graph.core import Graph, Primitive, Type, Value, Values, all_nodes, bind, replay, trace
from wholestep._graph.host import HostCall

_TOKEN = Type((0,), np.dtype(bool))


@dataclasses.dataclass(frozen=True)
class Sequenced(Primitive):
    """A host call with a token before its inputs, and another before its results."""

    call: HostCall

    def infer(self, token: Value, *inputs: Value) -> list[Type]:
        results = self.call.infer(*inputs)
        return [_TOKEN, *([results] if isinstance(results, Type) else results)]

    @property
    def has_effects(self) -> bool:
        return True


def sequence_host_calls(graph: Graph) -> Graph:
    """The graph with each host call `Sequenced`. Its only nested graphs must be those of loops and branches."""
    if not _calls_host(graph):
        return graph

    def run(*inputs: Value) -> Values:
        first = window(build.full((), 0, _TOKEN.dtype), new_axes(_TOKEN.shape), [])
        return _replay_after(first, graph, inputs)[1]

    return trace(run, [x.type for x in graph.inputs])[0]


def _replay_after(token: Value, graph: Graph, inputs: Values) -> tuple[Value, Values]:
    """The last token, and the graph's outputs."""

    def rule(primitive: Primitive, operands: Values) -> Values:
        nonlocal token
        sequenced: Primitive
        if isinstance(primitive, HostCall):
            sequenced, taken_at, given_at = Sequenced(primitive), 0, 0
        elif not any(map(_calls_host, primitive.graphs)):
            return bind(primitive, operands)
        elif isinstance(primitive, Loop):
            taken_at, given_at = primitive.constants + primitive.carries, primitive.carries
            body = _with_token(primitive.body, taken_at, given_at)
            sequenced = dataclasses.replace(primitive, body=body, carries=primitive.carries + 1)
        else:
            assert isinstance(primitive, Cond), primitive
            sequenced, taken_at, given_at = primitive.map_graphs(lambda branch: _with_token(branch, 0, 0)), 1, 0
        results = list(bind(sequenced, [*operands[:taken_at], token, *operands[taken_at:]]))
        token = results.pop(given_at)
        return results

    outputs = replay(graph, inputs, rule)
    return token, outputs


def _with_token(graph: Graph, taken_at: int, given_at: int) -> Graph:
    """A nested graph with a token at one position among its inputs, and at one among its outputs."""

    def run(*inputs: Value) -> Values:
        token, outputs = _replay_after(inputs[taken_at], graph, [*inputs[:taken_at], *inputs[taken_at + 1 :]])
        return [*outputs[:given_at], token, *outputs[given_at:]]

    types = [x.type for x in graph.inputs]
    return trace(run, [*types[:taken_at], _TOKEN, *types[taken_at:]])[0]


def _calls_host(graph: Graph) -> bool:
    return any(isinstance(node.primitive, HostCall) for node in all_nodes(graph))
