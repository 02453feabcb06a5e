"""The ways to sum a table's rows, as functions of the table, the indices and a factor for each index."""

import wholestep as ws
from wholestep import nn
from wholestep._backends.cpu.processor import host
from wholestep._backends.cpu.target import cpu_target
from wholestep._compiler.pipeline import make_plan

BAGS = {
    "indexing": lambda table, i, factors: table[i].sum(axis=1),
    "weighted indexing": lambda table, i, factors: (table[i] * factors[..., None]).sum(axis=1),
    "sum": lambda table, i, factors: nn.embedding_bag(i, table, mode="sum"),
    "padded mean": lambda table, i, factors: nn.embedding_bag(i, table, padding_idx=3),
    "weighted": lambda table, i, factors: nn.embedding_bag(i, table, mode="sum", per_sample_weights=factors),
    "padded and weighted": lambda table, i, factors: nn.embedding_bag(
        i, table, mode="sum", per_sample_weights=factors, padding_idx=3
    ),
    "weights from the table": lambda table, i, factors: nn.embedding_bag(
        i, table, mode="sum", per_sample_weights=table[i, 0]
    ),
    "two of the same rows": lambda table, i, factors: nn.embedding_bag(i, table, padding_idx=3) + table[i].sum(axis=1),
    "two of one table": lambda table, i, factors: table[i].sum(axis=1) - table[i // 2].sum(axis=1),
}


def gradients(bag):
    return ws.grad(lambda *arrays: ws.square(bag(*arrays)).sum(), argnums=(0, 2))


def tangent(bag):
    return lambda table, i, factors: ws.jvp(lambda t, f: bag(t, i, f), (table, factors), (table + 1, factors + 1))


def plan_of(function, *arguments, **options):
    _, graph, donated, _ = ws.jit(function, device="interpreter", **options)._lower(*arguments)
    return make_plan(graph, donated, cpu_target(host()))
