"""In random nests of transforms, `debug_print` gives the lines that plain Python gives, in the same order.

A program maps a number and a tag to a number. The tag tells the examples of each `vmap` apart: it gains a digit in
each. Examples take turns to print, so the order is compared along each example's own path.
"""

import random

import pytest

import wholestep as ws

_NESTS = ["jit", "remat", "grad", "jvp", "vmap", "cond", "switch", "scan", "fori_loop", "while_loop", "unused"]


def program(rng, depth, under_grad=False):
    """A list of steps. Each is a kind, a number, and the programs that it holds."""
    steps = []
    for _ in range(rng.randint(1, 3)):
        kinds = [kind for kind in _NESTS if not (under_grad and kind == "while_loop")]
        kind = rng.choice(kinds if depth and rng.random() < 0.6 else ["print", "print", "compute"])
        count = {"print": 0, "compute": 0, "cond": 2, "switch": 3}.get(kind, 1)
        inner = [program(rng, depth - 1, under_grad or kind == "grad") for _ in range(count)]
        steps.append((kind, rng.randrange(1000), inner))
    return steps


def in_python(steps, x, tag, lines):
    for kind, number, inner in steps:
        match kind:
            case "print":
                lines.append(f"{tag} {number} {x}")
            case "compute":
                x = (3 * x + number) % 7
            case "vmap":
                x = sum(in_python(inner[0], x + n, 10 * tag + n, lines) for n in (1, 2)) % 7
            case "cond" | "switch":
                x = in_python(inner[x % len(inner)], x, tag, lines)
            case "scan" | "fori_loop" | "while_loop":
                for _ in range(x % 3 if kind == "while_loop" else number % 3):
                    x = in_python(inner[0], x, tag, lines)
            case "unused":
                in_python(inner[0], x, tag, lines)
            case _:
                x = in_python(inner[0], x, tag, lines)
    return x


def in_wholestep(steps, x, tag):
    for step in steps:
        x = one_step(*step, x, tag)
    return x


def one_step(kind, number, inner, x, tag):
    bodies = [lambda x, tag=tag, steps=steps: in_wholestep(steps, x, tag) for steps in inner]
    match kind:
        case "print":
            ws.debug_print("{} {} {:.0f}", tag, number, x)
            return x
        case "compute":
            return (3 * x + number) % 7
        case "jit" | "remat":
            return getattr(ws, kind)(bodies[0])(x)
        case "grad" | "jvp":
            y, slope = ws.value_and_grad(bodies[0])(x) if kind == "grad" else ws.jvp(bodies[0], (x,), (x,))
            return y + 0 * slope
        case "vmap":
            return ws.vmap(bodies[0])(x + ws.asarray([1.0, 2.0]), 10 * tag + ws.asarray([1, 2])).sum() % 7
        case "cond":
            return ws.cond(x % 2 == 0, *bodies, x)
        case "switch":
            return ws.switch(x.astype(ws.int32) % 3, bodies, x)
        case "scan":
            return ws.scan(lambda x, _: (bodies[0](x), None), x, length=number % 3)[0]
        case "fori_loop":
            return ws.fori_loop(0, number % 3, lambda _, x: bodies[0](x), x)
        case "while_loop":
            return ws.while_loop(lambda c: c[0] > 0, lambda c: (c[0] - 1, bodies[0](c[1])), (x % 3, x))[1]
    bodies[0](x)
    return x


def along(path, lines):
    return [line for line in lines if path.startswith(line.split()[0])]


@pytest.mark.parametrize("device", ["plain", "interpreter", "cpu"])
@pytest.mark.parametrize("seed", [*range(12), *(pytest.param(n, marks=pytest.mark.slow) for n in range(12, 400))])
def test_each_print_comes_once_in_order_with_its_value(seed, device, capsys):
    steps = [*program(random.Random(seed), depth=3), ("print", 0, [])]

    def function(x, tag):
        return in_wholestep(steps, x, tag)

    run = function if device == "plain" else ws.jit(function, device=device)
    for x in (1, 2):
        expected = []
        assert run(ws.asarray(float(x)), ws.asarray(1)) == in_python(steps, x, 1, expected)
        found = capsys.readouterr().out.splitlines()
        assert sorted(found) == sorted(expected)
        for path in {line.split()[0] for line in expected}:
            assert along(path, found) == along(path, expected)
