"""What Python may read out of a function that is being differentiated outside jit."""

import concurrent.futures
import copy
import io
import logging
import math
import pdb
import pickle

import numpy as np
import pytest

import wholestep as ws

READERS = {
    "np.exp": np.exp,
    "np.asarray": np.asarray,
    "a NumPy list": lambda x: np.array([x, x])[0],
    "np.float64": np.float64,
    "float": float,
    "float beside %": lambda x: float(x) % 5,
    "complex": lambda x: complex(x).real,
    "item": lambda x: x.item(),
    "tolist": lambda x: x.tolist(),
    "math": math.exp,
    "dlpack": np.from_dlpack,
    "pickle": lambda x: pickle.loads(pickle.dumps(x)),
    "arange": lambda x: ws.arange(x, 5).sum(),
    "a derived value": lambda x: float(ws.stack([x, 2 * x]).astype(ws.bfloat16).sum()),
    "a jitted result": lambda x: float(ws.jit(ws.sin)(x)),
    "a mapped result": lambda x: float(ws.vmap(ws.sin)(x[None])[0]),
    "inside vmap": lambda x: ws.vmap(lambda y: y * float(x))(ws.ones(2)).sum(),
    "inside scan": lambda x: ws.scan(lambda carry, _: (carry * float(carry), None), x, length=2)[0],
    "inside cond": lambda x: ws.cond(x > 0, lambda y: float(y), lambda y: y, x),
    "inside an inner grad": lambda x: ws.grad(lambda y: y * float(2 * x))(1.0),
    "an inner gradient": lambda x: float(ws.grad(lambda y: y * y * x)(1.0)),
    "an inner aux": lambda x: float(ws.grad(lambda y: (y, y * x), has_aux=True)(1.0)[1]),
    "a custom function's closure": lambda x: ws.custom_jvp(lambda y: y * float(2 * x))(1.0),
}
TRANSFORMS = {
    "grad": lambda f: ws.grad(f)(2.0),
    "jvp": lambda f: ws.jvp(f, (2.0,), (1.0,))[1],
    "vjp": lambda f: ws.vjp(f, ws.asarray(2.0))[1](1.0)[0],
    "jacfwd": lambda f: ws.jacfwd(f)(ws.asarray(2.0)),
    "jacrev": lambda f: ws.jacrev(f)(np.float64(2)),
}


def each(table):
    return pytest.mark.parametrize("case", table.values(), ids=table)


@each(READERS)
@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_a_read_that_would_lose_the_derivative_is_refused(case, transform):
    with pytest.raises(ws.DTypeError, match=r"ws\.stop_gradient"):
        transform(lambda x: x * case(x))


@each(TRANSFORMS)
def test_what_has_no_slope_may_be_read(case):
    other = ws.asarray(3.0)

    def function(x):
        constants = float(ws.stop_gradient(x)), float(other * 2), int(x), (x > 0).mean().item(), x.argmax().item()
        assert constants == (2, 6, 2, 1, 0)
        return x * float(np.exp(ws.stop_gradient(x))) if x > 0 else x

    assert float(case(function)) == pytest.approx(math.exp(2))


@pytest.mark.parametrize(
    "keep", [copy.copy, copy.deepcopy, ws.from_dlpack, ws.device_put, lambda x: ws.asarray([x, x])[1], ws.unique_values]
)
def test_a_copy_keeps_the_derivative(keep):
    assert ws.grad(lambda x: (x * keep(x)).sum())(ws.asarray(3.0)) == 6


def test_printing_formatting_and_pdb_work(capsys, caplog):
    shown = io.StringIO()

    def function(x):
        print(x, repr(x), f"{x:.2f}", "%.2f" % x, "%g %d" % (x, x))  # noqa: UP031
        logging.getLogger("reading").warning("loss %.1f", x)
        pdb.Pdb(stdin=io.StringIO("p x * 2\nc\n"), stdout=shown, nosigint=True, readrc=False).set_trace()
        return x * x

    assert ws.grad(function)(1.5) == 3
    assert capsys.readouterr().out == "1.5 Array(1.5, dtype=float32) 1.50 1.50 1.5 1\n"
    assert caplog.messages == ["loss 1.5"] and "Array(3., dtype=float32)" in shown.getvalue()


def test_everything_may_be_read_once_the_transform_has_returned_or_raised():
    kept = []

    def function(x):
        kept.append(x * 2)
        return x, kept[-1]

    assert float(ws.grad(function, has_aux=True)(2.0)[1]) == 4
    with pytest.raises(ZeroDivisionError):
        ws.grad(lambda x: function(x)[0] * (1 / 0))(3.0)
    assert [x.item() for x in kept] == [4, 6]
    assert ws.grad(lambda x: x * float(ws.grad(function, has_aux=True)(5.0)[1]))(1.0) == 10


def test_a_custom_rule_may_use_numpy_for_the_order_that_it_defines():
    @ws.custom_jvp
    def sine(x):
        return np.sin(x)

    sine.defjvp(lambda primals, tangents: (sine(*primals), tangents[0] * np.cos(primals[0])))
    assert float(ws.grad(sine)(1.0)) == pytest.approx(math.cos(1))
    with pytest.raises(ws.DTypeError, match=r"ws\.stop_gradient"):
        ws.grad(ws.grad(sine))(1.0)


def test_a_rule_that_reads_its_tangent_cannot_be_transposed():
    double = ws.custom_jvp(lambda x: 2 * x)
    double.defjvp(lambda primals, tangents: (double(*primals), 2 * np.asarray(tangents[0])))
    assert ws.jvp(double, (1.0,), (3.0,))[1] == 6
    with pytest.raises(ws.DTypeError, match=r"ws\.stop_gradient"):
        ws.grad(double)(1.0)


def test_another_thread_cannot_take_part_in_a_derivative():
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        with pytest.raises(ws.DTypeError, match=r"another thread.*ws\.stop_gradient"):
            ws.grad(lambda x: x * pool.submit(ws.exp, x).result())(0.0)
        assert ws.grad(lambda x: x * pool.submit(ws.exp, ws.stop_gradient(x)).result())(0.0) == 1
