"""The moves that hold a function: loops, branches, `remat` and callbacks, and the updates that a loop does in place."""

from tests.fuzz import moves
from tests.fuzz.moves import blend, extend
from tests.fuzz.program import define

MOST_DEPTH = 3  # of functions inside functions


def _function(b, parameters, returns):
    """The name and text of a nested function. `returns()` adds its statements, and gives what it returns."""
    with b.block(*parameters) as statements:
        result = returns()
        lines = [*(statement.text for statement in statements), f"return {result}"]
    name = b.name("f")
    return name, define(name, parameters, lines) + "\n"


def _random_function(b, parameters, returns):
    """A nested function of a few random moves. `returns(last value)` gives what it returns."""

    def body():
        for _ in range(b.choice([0, 0, 1, 1, 2])):
            extend(b, b.choice(MOVES if b.depth < 2 else moves.MOVES))
        return returns(b.pool[-1])

    return _function(b, parameters, body)


def _integer(b, shape=(), low=0, high=4):
    return b.input(shape, "int32", f"integers({low}, {high}, {{shape}})")


def scan(b):
    xs = b.floating([1, 2, 3, 3])
    xs = b.let(f"{xs}[:{b.between(1, 9)}]") if xs.shape[0] > 9 else xs
    first, second = (b.input(xs.shape[1:], xs.dtype) for _ in range(2))
    x, old, carry = (b.placeholder(xs.shape[1:], xs.dtype) for _ in range(3))
    # The second carry lags the first by a step, so a loop that updates its carries one at a time gets it wrong.
    name, text = _random_function(b, [old, carry, x], lambda y: f"({blend(b, carry, y)} - {old} / 4, {carry}), {y}")
    step = f"lambda carry, x: {name}(carry[1], carry[0], x)"
    both = b.let(f"ws.scan({step}, ({first}, {second}), {xs}, reverse={b.chance(0.3)})", before=text)
    results = [b.let(f"{both}[0][0]"), b.let(f"{both}[1]")]
    b.rng.shuffle(results)
    b.pool.append(results[0])
    return results[1]


def _branches(b, x, count):
    """Functions from the type of `x` to itself, as their names and their text."""
    made = [_random_function(b, [x], lambda y: b.choice([blend(b, x, y)] * 3 + [x])) for _ in range(count)]
    return ", ".join(name for name, _ in made), "".join(text for _, text in made)


def cond(b):
    x = b.floating()
    mapped = x.ndim > 0 and b.chance(0.3)
    names, text = _branches(b, b.placeholder(x.shape[mapped:], x.dtype), 2)
    return b.let(f"{'ws.vmap' * mapped}(lambda x: ws.cond(x.sum() > 0.3, {names}, x))({x})", before=text)


def switch(b):
    x = b.floating()
    mapped = x.ndim > 0 and b.chance(0.3)
    names, text = _branches(b, b.placeholder(x.shape[mapped:], x.dtype), b.between(1, 4))
    index = _integer(b, x.shape[:mapped], -1, 5)
    return b.let(f"{'ws.vmap' * mapped}(lambda i, x: ws.switch(i, [{names}], x))({index}, {x})", before=text)


def _looped(b, body, start, count):
    """A loop of `body(i, carry)`. `count` is a small run-time integer, which a loop with a gradient cannot use."""
    if b.needs_reverse_mode or b.chance(0.3):
        return f"ws.fori_loop({b.between(0, 1)}, {b.between(1, 4)}, {body}, {start})"
    if b.chance(0.4):
        return f"ws.fori_loop({b.between(0, 1)}, {count}, {body}, {start})"
    return f"ws.while_loop(lambda s: s[0] < {count}, lambda s: (s[0] + 1, {body}(*s)), (0, {start}))[1]"


def iterate(b):
    x = b.floating()
    mapped = x.ndim > 0 and b.chance(0.3)
    i, carry = b.placeholder((), "int32"), b.placeholder(x.shape[mapped:], x.dtype)
    name, text = _random_function(b, [i, carry], lambda y: f"{blend(b, carry, y)} + {i}")
    if b.chance(0.3):
        # The condition reads the carry, and no derivative passes through the loop.
        going = "lambda s: (s[0] < n) & (s[1].mean() < 1.5)"
        loop = f"ws.stop_gradient(ws.while_loop({going}, lambda s: (s[0] + 1, {name}(*s)), (0, x))[1])"
    else:
        loop = _looped(b, name, "x", "n")
    return b.let(f"{'ws.vmap' * mapped}(lambda n, x: {loop})({_integer(b, x.shape[:mapped])}, {x})", before=text)


def remat(b):
    x = b.floating()
    inner = b.placeholder(x.shape, x.dtype)
    name, text = _random_function(b, [inner], lambda y: b.choice([y, blend(b, inner, y)]))
    return b.let(f"ws.remat({name})({x})", before=text)


def callback(b):
    """The callback is exact, so it needs no tolerance of its own. No derivative enters it."""
    x = b.floating([1, 2, 3])
    function, shape = b.choice([("np.flip", x.shape), ("np.transpose", x.shape[::-1]), ("np.negative", x.shape)])
    result = f"ws.ShapeDtypeStruct({shape}, {x.dtype!r})"
    return b.let(f"ws.pure_callback({function}, {result}, ws.stop_gradient({x}))")


def _counted(b, i, size):
    """An index along an axis of that size, which depends on the counter. Now and then it is out of range."""
    if b.chance(0.02):
        return f"{i} + {size - 2}"
    return b.choice([f"({i} + {b.between(0, 3)}) % {size}", f"({i} * 3) % {size} - {size}", f"-({i} % {size})"])


def _two_places(b, shape, i):
    """Two indices into an array that pick parts of one shape."""
    pairs = []
    for size in shape[: b.between(1, len(shape))]:
        kind, length = b.choice(["counted"] * 3 + ["fixed", "all", "slice", "moving"]), b.between(1, min(size, 3))
        starts = [b.between(0, size - length) for _ in range(2)]
        step = b.choice([0, 1, 1, 2])  # With a step of 0, the indices repeat.
        forms = {
            "counted": [_counted(b, i, size) for _ in starts],
            "fixed": starts,
            "all": [":", b.choice([":", "::-1"])],
            "slice": [f"{start}:{start + length}" for start in starts],
            "moving": [f"({i} + {start} + ws.arange(2) * {step}) % {size}" for start in starts],
        }
        pairs.append(forms[kind])
    return [", ".join(map(str, side)) for side in zip(*pairs, strict=True)]


def _write(b, x, i):
    """`x` with a part changed. What is written may come from any array of its type, such as an older version."""
    source = x if b.chance(0.5) else b.choice([x, *(y for y in b.pool if (y.shape, y.dtype) == (x.shape, x.dtype))])
    here, there = _two_places(b, x.shape, i)
    read = f"{source}[{there}]"
    if b.chance(0.04):
        read = b.let(f"ws.stop_gradient({read})")
        read = f"ws.pure_callback(np.negative, {read}, {read})"
    value = b.choice([read, f"{read} * 0.5 + 1", f"ws.tanh({read} * {x}[{here}])", f"{read}.mean()", f"{i}", "2.0"])
    return b.let(f"{x}.at[{here}].{b.choice(['set', 'set', 'add'])}({value})")


def _edit(b, x, i):
    """A later version of `x`, made in a way that a loop can do in place, or now and then in one that it cannot."""
    kind = b.choice(["write"] * 6 + ["view", "part", "whole"] + ["branch", "branch", "loop"] * (b.depth < MOST_DEPTH))
    if kind == "view":
        order = b.rng.sample(range(x.ndim), x.ndim)
        there, back = b.choice(
            [
                (f"transpose({order})", f"transpose({[order.index(axis) for axis in range(x.ndim)]})"),
                (f"reshape({b.factors(x.size, b.between(1, 3))})", f"reshape({x.shape})"),
            ]
        )
        return b.let(f"{_write(b, b.let(f'{x}.{there}'), i)}.{back}")
    if kind == "part":
        here, there = (b.choice([f":{x.shape[0] // 2 + 1}", f"{x.shape[0] // 2}::-1"]) for _ in range(2))
        return b.let(f"{x}.at[{here}].set({_edits(b, b.let(f'{x}[{there}]'), i)})")
    if kind == "whole":
        mask, sides = b.choice([f"{i} % 2 == 0", f"{x} > 0"]), b.rng.sample([_edit(b, x, i), x], 2)
        return b.let(b.choice([f"ws.where({mask}, {sides[0]}, {sides[1]})"] * 3 + [f"ws.flip({x})", f"{x} * 0.9"]))
    if kind == "branch":
        inner = b.placeholder(x.shape, x.dtype)
        closes_over = b.chance(0.3)
        made = [
            _function(b, [inner], lambda: _edits(b, x if closes_over else inner, i, 0)) for _ in range(b.between(2, 3))
        ]
        names, text = ", ".join(name for name, _ in made), "".join(text for _, text in made)
        test = b.choice([f"{i} % 2 == 0", f"{x}[{_counted(b, i, x.shape[0])}].sum() > 0.1"])
        choice = f"ws.cond({test}, {names}, {x})" if len(made) == 2 else f"ws.switch({i} % 3, [{names}], {x})"
        return b.let(choice, before=text)
    if kind == "loop":
        j, inner = b.placeholder((), "int32"), b.placeholder(x.shape, x.dtype)
        name, text = _function(b, [j, inner], lambda: _edits(b, inner, b.let(f"{i} + {j}")))
        return b.let(_looped(b, name, x, f"{i} % 3"), before=text)
    return _write(b, x, i)


def _edits(b, x, i, fewest=1):
    for _ in range(b.between(fewest, 3 - b.depth // 2)):
        b.pool.append(x := _edit(b, x, i))
    return x


def update(b):
    """Updates outside a loop, which a donated input has done in place."""
    return _edits(b, b.floating([1, 2, 2, 3]), _integer(b))


def update_in_loop(b):
    x = b.floating([1, 2, 2, 3, 3])
    mapped = x.ndim > 1 and b.chance(0.3)
    shape, other = x.shape[mapped:], b.choice([x, b.input(x.shape, x.dtype)])
    start, i = b.placeholder((), "int32"), b.placeholder((), "int32")
    first, second, total = b.placeholder(shape, x.dtype), b.placeholder(shape, x.dtype), b.placeholder((), x.dtype)

    def body():
        index = b.let(f"{i} + {start}")
        carries = [_edits(b, first, index), _edits(b, second, index, 0) if b.chance(0.4) else second]
        versions = [y for y in b.pool if (y.shape, y.dtype) == (shape, x.dtype)]
        reads = " * ".join(f"{b.choice(versions)}[{_two_places(b, shape, index)[0]}].mean()" for _ in range(2))
        return f"{', '.join(map(str, carries[:: b.choice([1] * 9 + [-1])]))}, {total} + {reads}"

    name, text = _function(b, [start, i, total, second, first], body)
    loop = _looped(b, f"(lambda i, carry: {name}(n, i, *carry[::-1]))", "(x, y, 0.0)", "n")
    count = _integer(b, x.shape[:mapped])
    ends = b.let(f"{'ws.vmap' * mapped}(lambda n, x, y: {loop})({count}, {x}, {other})", before=text)
    results = [b.let(f"{ends}[{position}].astype({x.dtype!r})") for position in (2, 1, 0)]
    b.pool += [y for y in results[:2] if b.chance(0.7)]
    return results[2]


MOVES = [*moves.MOVES, scan, update_in_loop, cond, iterate, update, switch, update_in_loop, remat, callback]
