"""Loops whose iterations are independent, as stages in which each thread runs whole iterations."""

import collections
import dataclasses
from collections.abc import Mapping, Sequence

from wholestep._backends.cpu.steps import Local, Stage, block_counter
from wholestep._compiler.expr import Buffer
from wholestep._compiler.index import constant, position
from wholestep._compiler.order import renamed
from wholestep._compiler.plan import MapReduce, ParallelRepeat, Plan, Step, Store, all_steps

# Iterations may differ in cost, as they do when some skip work, so threads take them in small chunks.
_MAX_CHUNKS = 512


def share_loops(plan: Plan) -> Plan:
    """Every buffer that only the loop uses becomes local, so that each thread has its own."""
    users = _users(plan.steps) + collections.Counter(plan.outputs)
    return dataclasses.replace(plan, steps=tuple(_shared(plan.steps, users)))


def _shared(steps: Sequence[Step], users: Mapping[Buffer, int]) -> list[Step]:
    return [
        _stage(step, users)
        if isinstance(step, ParallelRepeat)
        else step.with_bodies([_shared(body, users) for body in step.bodies])
        for step in steps
    ]


def _stage(loop: ParallelRepeat, users: Mapping[Buffer, int]) -> Stage:
    inside = _users([loop])
    local = {
        buffer: Local(buffer.dtype, buffer.size) for buffer in loop.writes if inside[buffer] == users.get(buffer, 0)
    }
    block = block_counter(loop.count)
    counting = MapReduce((), (Store(loop.counter, constant(0), position(block, loop.counter.dtype)),), ())
    return Stage(block, -(-loop.count // _MAX_CHUNKS), tuple(renamed([counting, *loop.body], local)))


def _users(steps: Sequence[Step]) -> collections.Counter[Buffer]:
    """For each buffer, the number of steps that touch it, not counting the loops and branches around them."""
    return collections.Counter(b for step in all_steps(steps) if not step.bodies for b in {*step.reads, *step.writes})
