"""The ways to extend a program. Each takes a `Builder`, adds statements that are valid, and returns their result.

Nothing depends on the sign of a zero or of a NaN, which devices are free to choose.
"""

import math

ACTIVATIONS = ["nn.relu({x})", "nn.relu({x})", "ws.tanh({x})", "nn.sigmoid({x})", "nn.gelu({x})", "nn.leaky_relu({x})"]
UNARY = [
    *ACTIVATIONS,
    *("-{x}", "abs({x})", "{x} * {x}", "{x} * 0.7 + 1", "{x} / 3", "{x} ** 3", "ws.sin({x})", "ws.cos({x})"),
    *("ws.exp(-abs({x}))", "ws.expm1(ws.minimum({x}, 2))", "ws.log({x} * {x} + 0.5)", "ws.log1p(abs({x}))"),
    *("ws.sqrt({x} * {x} + 1)", "1 / (abs({x}) + 0.5)", "ws.erf({x})", "ws.floor({x} * 2)", "ws.round({x})"),
    *("ws.clip({x}, -0.5, 1)", "nn.softplus({x})", "nn.silu({x})", "nn.elu({x})", "{x} * ws.stop_gradient({x})"),
]
BINARY = [
    *("{x} + {y}", "{x} + {y}", "{x} - {y}", "{x} * {y}", "{x} * {y}", "{x} / ({y} * {y} + 0.5)", "{x} * {y} - {x}"),
    *("ws.maximum({x}, {y})", "ws.minimum({x}, {y})", "ws.where({x} > {y}, {x}, {y} * 2)", "ws.logaddexp({x}, {y})"),
    *("ws.where({y} < 0, 0, {x})", "(abs({x}) + 0.5) ** ws.tanh({y})", "ws.atan2({x}, abs({y}) + 0.5)"),
    "{x} % (abs({y}) + 0.5)",
]
INTEGER = [
    *("{x} + {y}", "{x} - {y}", "{x} * {y}", "{x} // {y}", "{x} % {y}", "{x} & {y}", "{x} | {y}", "{x} ^ {y}", "~{x}"),
    *("{x} << ({y} & 7)", "{x} >> ({y} & 7)", "ws.maximum({x}, {y})", "{x} < {y}", "{x} // 3", "abs({x})"),
]
INTEGERS = ["int8", "int16", "int32", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]


def unary(b):
    return b.let(b.choice(UNARY).format(x=b.floating()))


def activation(b):
    return b.let(b.choice(ACTIVATIONS).format(x=b.floating()))


def binary(b):
    x = b.floating()
    return b.let(b.choice(BINARY).format(x=x, y=b.like(x)))


def integer(b):
    x = b.pick(lambda x: "int" in x.dtype) or b.input(b.shape(2), b.choice(INTEGERS), "integers(-200, 200, {shape})")
    return b.let(b.choice(INTEGER).format(x=x, y=b.like(x)))


def cast(b):
    x = b.floating()
    halves = [f"{x}.astype(ws.{half}).astype({x.dtype!r})" for half in ("float16", "bfloat16")]
    wider = f"{x}.astype({b.choice(['float32', b.dtype, 'float64'])!r})"
    return b.let(b.choice([f"({x} * 40).astype({b.choice(INTEGERS)!r})", f"{x} > 0.25", b.choice(halves), wider]))


def noise(b):
    x, key = b.floating(), f"ws.random.key({b.input((), 'int32', 'integers(0, 999, {shape})')})"
    dropout = f"ws.where(ws.random.bernoulli({key}, 0.75, {x.shape}), {x}, 0)"
    return b.let(b.choice([dropout, f"{x} + ws.random.uniform({key}, {x.shape})"]))


def position(b):
    x = b.floating(range(2, 6))
    ramp = f"{x} * ws.arange({x.shape[-1]}) / {x.shape[-1]}"
    return b.let(b.choice([f"ws.tril({x})", f"ws.triu({x}, k=1)", ramp]))


def _any(b):
    return b.pick(lambda x: x.ndim and x.size) or b.floating(range(1, 4))


def transpose(b):
    x = _any(b)
    return b.let(f"{x}.transpose({b.rng.sample(range(x.ndim), x.ndim)})")


def reshape(b):
    x = _any(b)
    return b.let(f"{x}.reshape({b.factors(x.size, b.between(1, 4))})")


def slices(b):
    x, parts = _any(b), []
    for n in x.shape:
        first, step = b.rng.randrange(n), b.choice([1, 1, 1, 2, 3, -1, -2])
        stop = b.between(first + (not b.chance(0.03)), n) if step > 0 else ""
        parts.append(b.choice([":", ":", f"{first}:{stop}:{step}", f"::{step}", str(first)]))
    return b.let(f"{x}[{', '.join(parts)}]")


def pad(b):
    x = _any(b)
    widths = [(b.between(0, 2), b.between(0, 3)) if b.chance(0.6) else (0, 0) for _ in x.shape]
    options = ["", "", ", constant_values=1", ", 'edge'", ", 'reflect'", ", 'wrap'"]
    return b.let(f"ws.pad({x}, {widths}{b.choice(options)})")


def concat(b):
    x = _any(b)
    axis = b.axis(x)
    other = b.input((*x.shape[:axis], b.size(x.size // x.shape[axis]), *x.shape[axis + 1 :]), x.dtype)
    parts = b.choice([[x, other], [other, x], [x, other, f"ws.flip({x})"]])
    joined = f"ws.concat([{', '.join(map(str, parts))}], axis={axis})"
    return b.let(b.choice([joined, joined, f"ws.stack([{x}, {x}[::-1]], axis={axis})"]))


def repeat(b):
    x = _any(b)
    axis, wider = b.axis(x), (b.between(1, 3), *x.shape)
    rolled = f"ws.roll({x}, {b.between(-3, 3)}, axis={axis})"
    return b.let(b.choice([rolled, f"ws.repeat({x}, 2, axis={axis})", f"ws.broadcast_to({x}, {wider})"]))


def reduce(b):
    x = _any(b)
    axes = tuple(sorted(b.rng.sample(range(x.ndim), b.choice([1, 1, b.between(1, x.ndim)]))))
    names = ["sum", "sum", "mean", "max", "min", "var"] if x.is_float else ["sum", "max", "min"]
    name = b.choice(["any", "all", "sum"] if x.dtype == "bool" else names)
    if x.dtype != "bool" and b.chance(0.15):
        return b.let(f"ws.{b.choice(['argmax', 'argmin'])}({x}, axis={axes[0]})")
    if x.is_float and b.chance(0.1):
        return b.let(f"ws.prod(1 + ws.tanh({x}) / 4, axis={axes[0]})")
    return b.let(f"ws.{name}({x}, axis={axes}, keepdims={b.chance(0.4)})")


def normalise(b):
    x = b.floating(range(1, 6))
    axis, others = b.choice([-1, -1, b.axis(x)]), (0, *range(2, x.ndim))
    forms = [
        *(f"nn.softmax({x}, {axis})", f"nn.log_softmax({x}, {axis})", f"nn.layer_norm({x}, {x.shape[-1]})"),
        f"{x} - {x}.max({axis}, keepdims=True)",
        f"({x} - {x}.mean({others}, keepdims=True)) / ws.sqrt({x}.var({others}, keepdims=True) + 0.01)",
    ]
    return b.let(b.choice(forms))


def cross_entropy(b):
    x = b.floating([2])
    labels = b.indices(x.shape[:1], x.shape[1], wrap=False)
    return b.let(f"nn.cross_entropy({x}, {labels}, reduction={b.choice(['mean', 'mean', 'none'])!r})")


def cumulate(b):
    x = _any(b)
    if x.is_float and x.size < 300 and b.chance(0.25):
        return b.let(f"ws.cumulative_prod(1 + ws.tanh({x}) / 4, axis={b.axis(x)})")
    return b.let(f"ws.cumulative_sum({x}, axis={b.axis(x)})")


def sort(b):
    x = b.pick(lambda x: x.ndim and x.size and x.dtype != "bool") or b.floating([1, 2])
    axis = b.axis(x)
    whole = f"ws.{b.choice(['sort', 'argsort'])}({x}, axis={axis}, descending={b.chance(0.3)})"
    return b.let(b.choice([whole, whole, f"ws.top_k({x}, {b.between(1, x.shape[axis])}, axis={axis})[0]"]))


def dense(b):
    x = b.floating([2] if b.scale == "large" else [1, 2, 2, 3])
    k, n = x.shape[-1], b.size(max(x.size // x.shape[-1], x.shape[-1]))
    if b.chance(0.5):
        return b.let(f"{x} @ {b.weights((k, n), k, x.dtype)}")
    return b.let(f"nn.linear({x}, {b.weights((n, k), k, x.dtype)}, {b.input((n,), x.dtype)})")


def matmul(b):
    x = b.floating([2, 2, 3, 4])
    *batch, m, k = x.shape
    n = b.size(math.prod(batch) * max(m, k))
    if b.chance(0.1):
        return b.let(f"({x} * 3).astype('int32') @ {b.input((k, n), 'int32', 'integers(-9, 9, {shape})')}")
    if b.chance(0.3):
        return b.let(f"{x} @ {x}.mT / {k}" if m < k else f"{x}.mT @ {x} / {m}")
    if b.chance(0.5):
        return b.let(f"{b.weights((*batch[b.chance(0.3) :], n, m), m, x.dtype)} @ {x}")
    return b.let(f"{x} @ {b.weights((*batch, n, k), k, x.dtype)}.mT")


def rounded_product(b):
    """A product with bfloat16 operands. A processor that has instructions for them takes another route."""
    x = b.floating([2, 3])
    if x.ndim == 3 and b.chance(0.5):
        product, shape = "lambda x, w: nn.conv1d(x, w, padding=1)", (b.size(x.size // x.shape[1]), x.shape[1], 3)
    else:
        product, shape = "ws.matmul", (x.shape[-1], b.size(max(x.size // x.shape[-1], x.shape[-1])))
    return b.let(f"ws.jit({product}, product_dtype=ws.bfloat16)({x}, {b.weights(shape, x.shape[1], x.dtype)})")


def attention(b):
    """The pool gives the queries, which are repeated until there are enough to be cut into blocks."""
    x = b.floating([2, 3, 3, 4])
    *batch, rows, width = x.shape
    if math.prod(batch) > 6 or rows > 300:
        return matmul(b)
    repeats, keys = -(-b.choice([32, 64, 140]) // rows), b.choice([256, 257, 300, 384])
    q, scores = f"ws.concat([{x}] * {repeats}, axis=-2)", (*batch, rows * repeats, keys)
    shared = [1 if b.chance(0.3) else n for n in batch]
    k, v = b.weights((*shared, keys, width), width, x.dtype), b.input((*shared, keys, b.between(1, 20)), x.dtype)
    shape = [n if b.chance(0.6) else 1 for n in scores]
    band = f"abs(ws.arange({scores[-2]})[:, None] - ws.arange({keys})) < {b.between(0, 200)}"
    masks = ["None", band, f"ws.where({band}, 0.0, {b.choice(['-ws.inf', -1e4, -2.0])})"]
    mask = b.input(shape, b.choice(["bool", "bool", x.dtype])) if b.chance(0.4) else b.choice(masks)
    dropout = f"dropout_p={b.choice([0, 0, 0.25])}, dropout_key=ws.random.key({b.between(0, 99)})"
    mixed = f"nn.scaled_dot_product_attention({q}, {k}, {v}, {mask}, is_causal={b.chance(0.5)}, {dropout})"
    return b.let(f"{mixed}[..., :: {repeats}, :]")


def _image(b):
    """A value with one or two spatial axes."""
    x = b.pick(lambda x: x.ndim in (3, 4) and x.size and x.dtype == b.dtype and x.shape[-1] > 2)
    if x:
        return x
    space = [b.between(2, 13) for _ in range(b.choice([1, 2, 2, 2]))]
    channels = min(b.size(math.prod(space)), 33)
    return b.input((min(b.size(channels * math.prod(space)), 48), channels, *space))


def convolve(b):
    x = _image(b)
    channels, space, plain = x.shape[1], x.shape[2:], b.chance(0.7 if b.scale == "large" else 0.3)
    groups = 1 if plain or b.chance(0.5) else b.choice([n for n in range(1, channels + 1) if channels % n == 0])
    outputs = groups * min(b.size(x.size // channels * groups), 33)
    stride = [1 if plain else b.choice([1, 1, 2, 2, 3]) for _ in space]
    dilation = [1 if plain else b.choice([1, 1, 1, 2, 3]) for _ in space]
    padding = [b.choice([0, 1, 1, 2]) for _ in space]
    room = [(n + 2 * p - 1) // d + 1 for n, p, d in zip(space, padding, dilation, strict=True)]
    taps = [min(3 if plain else b.choice([1, 2, 3, 3, 4, 5]), n) for n in room]
    fan_in, options = channels // groups * math.prod(taps), f"stride={stride}, dilation={dilation}, groups={groups}"
    bias = b.input((outputs,), x.dtype) if b.chance(0.5) else None
    if not plain and b.chance(0.2):
        w, padding = b.weights((channels, outputs // groups, *taps), fan_in, x.dtype), [(n - 1) // 2 for n in taps]
        return b.let(f"nn.conv_transpose{len(space)}d({x}, {w}, {bias}, padding={padding}, {options})")
    w = b.weights((outputs, channels // groups, *taps), fan_in, x.dtype)
    padding = "same" if max(stride) == 1 and b.chance(0.4) else padding
    return b.let(f"nn.conv{len(space)}d({x}, {w}, {bias}, padding={padding!r}, {options})")


def _convolve_own(b, images, taps, outputs, groups, stride, dilation, padding):
    """A convolution of a new input, or its transpose."""
    x, rank = b.input(images), len(taps)
    options = f"stride={stride}, padding={padding}, dilation={dilation}, groups={groups}"
    is_transposed = b.chance(0.2) and all(2 * p <= d * (k - 1) for p, d, k in zip(padding, dilation, taps, strict=True))
    channels = (images[1], outputs // groups) if is_transposed else (outputs, images[1] // groups)
    w = b.weights((*channels, *taps), images[1] // groups * math.prod(taps), x.dtype)
    y = b.let(f"nn.conv{'_transpose' * is_transposed}{rank}d({x}, {w}, None, {options})")
    return _thinned(b, y)


def _thinned(b, y):
    """Only as many examples and channels as the pool of values has room for."""
    step, channels = -(-y.size // b.limit), y.shape[1]
    return b.let(f"{y}[:: {-(-step // channels)}, :: {min(step, channels)}]")


def wide_convolution(b):
    """It has channels and products enough for Winograd's algorithm, in whole blocks or not."""
    space = b.choice([[b.between(3, 20), b.between(3, 20)]] * 3 + [[b.between(20, 300)]])
    stride, dilation = b.choice([(1, 1)] * 4 + [(2, 1), (2, 1), (1, 2)])
    taps = [b.choice([3, 3, 3, 4, 5]) + (stride > 1) for _ in space]
    groups, ins, outs = b.choice([1, 1, 1, 2]), b.choice([16, 24, 32, 33, 64]), b.choice([16, 20, 32, 48, 128])
    batch = -(-(2**23) * stride ** len(space) // (groups * ins * outs * math.prod([*space, *taps]))) + 1
    if batch > 64:
        return convolve(b)
    batch = b.choice([batch, batch, 32 * -(-batch // 32)]) if batch > 12 else batch
    geometry = [stride] * len(space), [dilation] * len(space), [dilation * (k - 1) // 2 for k in taps]
    return _convolve_own(b, (batch, groups * ins, *space), taps, groups * outs, groups, *geometry)


def padded_convolution(b):
    """Its filter is so large beside the image that most taps fall in the padding."""
    space = [b.between(1, 4) for _ in range(b.choice([1, 2, 2]))]
    taps, channels = [b.choice([3, 4, 5, 7]) for _ in space], b.between(2, 19)
    stride, dilation = ([b.choice([1, 1, 1, 2, 3]) for _ in space] for _ in range(2))
    padding = [d * k // 2 for d, k in zip(dilation, taps, strict=True)]
    images = (b.choice([3, 9, 33, 48]), channels, *space)
    return _convolve_own(b, images, taps, channels, b.choice([1, channels]), stride, dilation, padding)


def pooled_convolution(b):
    """Max pooling follows it, and its gradients have products enough to leave out those of the losers."""
    space = b.choice([[b.between(6, 14), b.between(6, 14)], [b.between(40, 150)]])
    window = [b.choice([2, 3, size // 2]) for size in space]
    taps, ins, outs, stride = (
        [b.choice([2, 3, 3]) for _ in space],
        b.choice([8, 16, 19, 32]),
        b.between(9, 24),
        b.choice([1, 1, 2]),
    )
    batch = 2**20 * stride ** len(space) // (ins * outs * math.prod([*space, *taps])) + 2
    x = b.input((batch, ins, *space))
    w = b.weights((outs, ins, *taps), ins * math.prod(taps), x.dtype)
    activation = b.choice(["", "nn.relu", "nn.leaky_relu", "ws.tanh"])
    y = f"{activation}(nn.conv{len(space)}d({x}, {w}, None, {stride}, 1))"
    y = b.let(f"nn.max_pool{len(space)}d({y}, {window})")
    return _thinned(b, y)


def pool(b):
    x = _image(b)
    space, kind = x.shape[2:], b.choice(["max", "max", "avg"])
    if b.chance(0.1):
        return b.let(f"nn.adaptive_{kind}_pool{len(space)}d({x}, {[b.between(1, min(n, 3)) for n in space]})")
    if b.chance(0.5):
        return b.let(f"nn.{kind}_pool{len(space)}d({x}, {[min(2, n) for n in space]})")
    window = [b.between(1, min(3, n)) for n in space]
    stride, padding = [b.between(1, 3) for _ in space], [b.between(0, n // 2) for n in window]
    return b.let(f"nn.{kind}_pool{len(space)}d({x}, {window}, {stride}, {padding}, ceil_mode={b.chance(0.3)})")


def convolution_block(b):
    b.pool.append(convolve(b))
    b.pool.append(activation(b))
    return pool(b)


def dense_block(b):
    b.pool.append(dense(b))
    return activation(b)


def _places(b, x):
    """An index into `x` that has integer arrays in it."""
    axis = b.axis(x)
    count = b.size(x.size // x.shape[axis])
    shape = b.choice([(count,), (count,), (), b.factors(count, 2)])
    arrays = [b.indices(shape, n) for n in x.shape[axis : axis + b.choice([1, 1, 2])]]
    return ", ".join([":"] * axis + list(map(str, arrays)))


def gather(b):
    x = _any(b)
    if b.chance(0.2):
        axis = b.axis(x)
        return b.let(f"ws.take_along_axis({x}, {b.indices(x.shape, x.shape[axis])}, axis={axis})")
    return b.let(f"{x}[{_places(b, x)}]")


def embed(b):
    rows, width = b.size(), b.size(8)
    bags = b.indices((b.size(width * 4), b.between(1, 6)), rows, wrap=False)
    table = b.input((rows, width))
    return b.let(b.choice([f"nn.embedding({bags}, {table})", f"nn.embedding_bag({bags}, {table}, mode='sum')"]))


def scatter(b):
    x = b.pick(lambda x: x.ndim and x.size and x.dtype != "bool") or b.floating([1, 2])
    places = _places(b, x) if b.chance(0.85) else b.choice(["::2", "0", "1:"])
    old = b.let(f"{x}[{places}]")
    new = b.choice([b.like(old), b.input(old.shape, x.dtype), f"ws.flip({old}) * 2"])
    return b.let(f"{x}.at[{places}].{b.choice(['set', 'add', 'add'])}({new})")


def blend(b, x, y):
    """An expression of the type of `x` that depends on `y` too."""
    if not y.size:
        return f"{x} * 0.5"
    y_text = f"{y}.astype({x.dtype!r})" if y.dtype != x.dtype else y
    return f"ws.tanh({x} * 0.5 + {y_text}{'' if y.shape == x.shape else '.mean()'})"


def overwrite(b, x):
    """A result of the type of a donated input, which is wrong if it is computed in place without care."""
    forms = [f"{x}"]
    if x.ndim:
        forms += [f"ws.roll({x}, 1, axis={b.axis(x)})", f"ws.flip({x})", f"{x}.T.reshape({x.shape})"]
    if x.is_float and x.ndim and x.size:
        forms += [f"{x} - {x}.mean({b.axis(x)}, keepdims=True)", f"{x} + {x}[0]", blend(b, x, b.pool[-1])]
        forms += [f"{x}.at[{_places(b, x)}].add(1.5)", f"ws.cumulative_sum({x}, axis={b.axis(x)})"]
    if x.is_float and x.ndim == 2 and 0 < x.shape[1] < 70:
        forms.append(f"{x} @ ({x}.T @ {x}) / {x.size}")
    return b.let(b.choice(forms))


def extend(b, move):
    result = move(b)
    if result.ndim <= 5 and result.size <= 3 * b.limit:
        b.pool.append(result)


# A move that is listed twice is twice as likely. Those that hold a function are in `nested`.
MOVES = [
    *(dense, unary, binary, reduce, convolve, transpose, matmul, slices, gather, scatter, normalise, reshape, pad),
    *(concat, pool, binary, convolve, reduce, unary, repeat, cumulate, sort, cast, integer, convolution_block),
    *(dense_block, cross_entropy, embed, position, noise, binary, attention, rounded_product),
    *(wide_convolution, padded_convolution, pooled_convolution),
]
# Large programs are mostly layers, which keep the batch on the first axis.
LAYERS = [dense_block, dense_block, dense_block, dense, activation, normalise, binary, binary]
