"""Rewrites, each of which replaces one node of a graph with others that compute the same results.

A rewrite takes a primitive and its inputs. It applies other primitives and returns their results, or it applies nothing
and returns None to decline. `simplify` offers the new nodes to every rewrite in turn, so a rewrite may use any
primitive, provided that it does not accept its own output again. What it does may depend only on the primitive
and the types of the inputs, because its answer also serves each later node that has the same.
"""

from collections.abc import Callable
from typing import TypeAlias

from wholestep._graph.core import Primitive, Values

Rewrite: TypeAlias = Callable[[Primitive, Values], Values | None]
