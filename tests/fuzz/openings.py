"""Beginnings for programs, with shapes that the CPU treats in a way of its own and that random sizes would not reach.

Each takes a `Builder`, and returns a value for later moves to take up. `OPENINGS` has the derivatives that suit each.
"""

from tests.fuzz import moves

_HARD_CONTENTS = [None, "integers(-2, 3, {shape})", "choice([np.nan, np.inf, -np.inf, *range(-99, 99)], {shape})"]


def _rows(b, lengths):
    """Rows to sort. They are inputs, so rounding cannot change their order."""
    dtype = b.choice([b.dtype, b.dtype, "int32", "int64"])
    contents = b.choice(_HARD_CONTENTS) if "float" in dtype else "integers(-99999, 99999, {shape})"
    return b.input((b.between(1, 3), b.choice(lengths)), dtype, contents)


def top_of_long_rows(b):
    x = _rows(b, [2048, 2051, 3001, 5000])
    return b.let(f"ws.top_k({x}, {b.between(1, 32)})[{b.between(0, 1)}]")


def sort_of_long_rows(b):
    x = _rows(b, [129, 300, 1021, 4099])
    return b.let(f"ws.{b.choice(['sort', 'argsort'])}({x}, descending={b.chance(0.5)})")


def running_total(b):
    x = b.input(b.choice([(5003,), (3, 1021), (17, 256), (300, 19)]))
    return b.let(f"ws.cumulative_sum({x}, axis={b.axis(x)})")


def few_rows_of_a_table(b):
    """Some rows are looked up twice."""
    rows = b.choice([2048, 2053, 3000])
    table, places = b.input((rows, b.between(8, 33))), b.indices(b.choice([(7,), (200,), (9, 13)]), rows, wrap=False)
    return b.let(f"nn.embedding({places} // 16 * 16, {table})")


def recurrent_layer(b):
    steps, batch, width = b.between(2, 9), b.between(2, 9), b.size(200)
    xs, first = b.input((steps, batch, width)), b.input((batch, width))
    w = b.weights((width, width), width, b.dtype)
    step = f"lambda h, x: (ws.tanh({b.choice([f'h @ {w}', f'nn.linear(h, {w})'])} + x),) * 2"
    return b.let(f"ws.scan({step}, {first}, {xs}, reverse={b.chance(0.3)})[1]")


def prime_batch(b):
    """No number of blocks divides the rows."""
    inputs, outputs = b.choice([96, 100, 131]), b.choice([96, 100, 131])
    x, w = b.input((b.choice([2053, 3001, 4099]), inputs)), b.weights((inputs, outputs), inputs, b.dtype)
    hidden = b.let(b.choice(moves.ACTIVATIONS).format(x=b.let(f"{x} @ {w}")))
    return b.let(f"{hidden} @ {b.weights((outputs, b.between(1, 3)), outputs, b.dtype)}")


def few_rows_times_a_large_matrix(b):
    terms, columns = b.choice([2048, 2053]), b.choice([2100, 2111])
    return b.let(f"{b.input((b.between(2, 7), terms))} @ {b.weights((terms, columns), terms, b.dtype)}")


def product_of_pairs(b):
    b.pool.append(b.input((b.size(), 2 * b.size(100)), "float32"))
    return moves.rounded_product(b)


OPENINGS = {
    top_of_long_rows: ["none"],
    sort_of_long_rows: ["none"],
    running_total: ["none", "grad"],
    few_rows_of_a_table: ["update"],
    recurrent_layer: ["grad", "update"],
    prime_batch: ["update", "grad"],
    few_rows_times_a_large_matrix: ["none"],
    product_of_pairs: ["none", "grad"],
    moves.attention: ["none", "grad"],
}
