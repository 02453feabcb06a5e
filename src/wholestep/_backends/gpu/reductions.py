"""Reductions as loops, run by one thread or shared among a team of threads."""

import dataclasses
import itertools
from collections.abc import Collection, Sequence

from wholestep._backends.gpu.program import Barrier, Define, Shuffle
from wholestep._backends.gpu.threads import (
    WARP,
    below,
    ceil_div,
    define_point,
    in_memory_order,
    only_if,
    variable,
)
from wholestep._compiler.expr import Buffer, Expr, const, op, substitute, walk
from wholestep._compiler.index import Axis, Index, Load, Reduction, constant, new_axis, volume
from wholestep._compiler.loops import Carry, For, Statement, Write
from wholestep._graph.core import DType
from wholestep._graph.reduction import identity

# A reduction this short, such as a 3 x 3 pooling window, is written out with no loop.
MAX_UNROLLED_TERMS = 9
# One thread combines this many values between two barriers.
_FAN_IN = 8


@dataclasses.dataclass(frozen=True)
class Team:
    """`size` threads of a workgroup that work on one point. They are `spacing` apart, and this one is `member`."""

    size: int
    member: Index
    spacing: int
    thread: Axis
    has_shuffles: bool
    memory: dict[DType, Buffer] = dataclasses.field(default_factory=dict)  # a slot for each thread, made on demand


def ready(roots: Sequence[Expr], known: Collection[Axis]) -> list[Reduction]:
    """Some reductions that one loop can compute: they have one shape, use only known axes, and wait for no other."""
    waiting: set[Expr] = set()
    found: list[Reduction] = []
    for expr in walk(roots):
        if not waiting.isdisjoint(expr.args):
            waiting.add(expr)
        elif isinstance(expr, Reduction) and expr.axes.issubset(known):
            waiting.add(expr)
            found.append(expr)
    shapes = [[axis.size for axis in loop_order(reduction)] for reduction in found]
    return [reduction for reduction, shape in zip(found, shapes, strict=True) if shape == shapes[0]]


def main_load(reduction: Reduction) -> Load | None:
    """The load that reads the most along the reduction, and so decides how threads should be laid over it."""
    loads = [x for x in walk([reduction.body]) if isinstance(x, Load) and not x.axes.isdisjoint(reduction.over)]
    return max(loads, key=lambda load: volume(load.axes), default=None)


def loop_order(reduction: Reduction) -> tuple[Axis, ...]:
    return in_memory_order(reduction.over, main_load(reduction))


def bodies_at(reductions: Sequence[Reduction], point: Sequence[Index]) -> list[Expr]:
    """The term of each reduction at one point of their common loop."""
    return [substitute([x.body], dict(zip(loop_order(x), point, strict=True)))[0] for x in reductions]


def resolve(
    roots: Sequence[Expr], known: Collection[Axis], statements: list[Statement], team: Team | None = None
) -> list[Expr]:
    """Append statements that compute each reduction that uses only known axes, and return the roots without them.

    With a team, every thread of the workgroup must run the statements, and every member gets the results.
    """
    while reductions := ready(roots, known):
        if reductions[0].count <= MAX_UNROLLED_TERMS:
            totals = unrolled(reductions)
        else:
            totals = _looped(reductions, known, statements, team)
        roots = substitute(roots, dict(zip(reductions, totals, strict=True)))
    return list(roots)


def unrolled(reductions: Sequence[Reduction]) -> list[Expr]:
    """Reductions of one shape, each with its terms written out."""
    points = itertools.product(*(map(constant, range(axis.size)) for axis in loop_order(reductions[0])))
    terms = zip(*(bodies_at(reductions, point) for point in points), strict=True)
    return [
        _tree(x.op, [const(0, x.dtype), *each] if x.op == "add" else each)
        for x, each in zip(reductions, terms, strict=True)
    ]


def _looped(
    reductions: Sequence[Reduction], known: Collection[Axis], statements: list[Statement], team: Team | None
) -> list[Expr]:
    over = [new_axis(axis.size) for axis in loop_order(reductions[0])]
    iteration = new_axis(ceil_div(volume(over), team.size if team else 1))
    flat = iteration * team.size + team.member if team else iteration
    body = define_point(over, flat)
    terms = resolve(bodies_at(reductions, over), {*known, *over}, body)
    inside = below(flat, volume(over))
    carries = []
    for reduction, term in zip(reductions, terms, strict=True):
        total = variable(reduction.dtype)
        combined = op(reduction.op, total, term)
        first = const(identity(reduction.op, reduction.dtype), reduction.dtype)
        carries.append(Carry(total, first, combined if inside is None else op("select", inside, combined, total)))
    statements.append(For(iteration, body, carries))
    if team is None:
        return [carry.variable for carry in carries]
    return [_across(team, x.op, carry.variable, statements) for x, carry in zip(reductions, carries, strict=True)]


def _across(team: Team, name: str, value: Expr, statements: list[Statement]) -> Expr:
    """The members' values combined in a fixed tree: within each warp by shuffles, if the device has them."""
    while team.has_shuffles and team.size > 1 and team.spacing < WARP <= team.thread.size:
        pair = variable(value.dtype)
        statements.append(Define(pair, op(name, value, Shuffle(value, team.spacing))))
        value = pair
        team = dataclasses.replace(team, size=team.size // 2, member=team.member // 2, spacing=2 * team.spacing)
    return _through_memory(team, name, value, statements) if team.size > 1 else value


def _through_memory(team: Team, name: str, value: Expr, statements: list[Statement]) -> Expr:
    """Neighbours use neighbouring slots of workgroup memory, so no bank is shared."""
    slots = team.memory.setdefault(value.dtype, Buffer(value.dtype, team.thread.size))
    statements += [Write(slots, team.thread, value), Barrier()]
    width = team.size
    while width > _FAN_IN:
        width //= _FAN_IN
        parts = [Load(slots, team.thread + i * width * team.spacing) for i in range(_FAN_IN)]
        statements += [
            *only_if([below(team.member, width)], [Write(slots, team.thread, _tree(name, parts))]),
            Barrier(),
        ]
    leader = team.thread - team.member * team.spacing
    total = variable(value.dtype)
    statements += [
        Define(total, _tree(name, [Load(slots, leader + i * team.spacing) for i in range(width)])),
        Barrier(),
    ]
    return total


def _tree(name: str, terms: Sequence[Expr]) -> Expr:
    half = len(terms) // 2
    return op(name, _tree(name, terms[:half]), _tree(name, terms[half:])) if half else terms[0]
