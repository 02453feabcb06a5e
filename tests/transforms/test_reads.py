"""A compiled function sees every change to what its Python read. Each case is compared with the plain function."""

import argparse
import collections
import contextlib
import contextvars
import cProfile
import dataclasses
import functools
import gc
import io
import itertools
import logging
import math
import os
import random
import subprocess
import sys
import threading
import types
import warnings
import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import wholestep as ws
from wholestep import nn, optim
from wholestep._backends import devices

X = np.arange(1, 4, dtype=np.float32)


@pytest.fixture(autouse=True)
def work(monkeypatch):
    """Counts the traces and the compiles on the interpreter, which is the default device here."""
    from wholestep._transforms import traces

    counts = collections.Counter()

    def counting(name, function):
        def counted(*args, **kwargs):
            counts[name] += 1
            return function(*args, **kwargs)

        return counted

    backend = devices.backend("interpreter")
    monkeypatch.setenv("WHOLESTEP_DEVICE", "interpreter")
    monkeypatch.setattr(traces, "trace_call", counting("traces", traces.trace_call))
    monkeypatch.setattr(backend, "compile", counting("compiles", backend.compile))
    return counts


def notebook(source, **variables):
    namespace = {**globals(), "__name__": "__notebook__", **variables}
    exec(source, namespace)
    return namespace


# Each has the code that defines `f(x)`, and a statement that changes what it reads to the number `v`.
NUMBERS = {
    "global": ("b = 1.5\nf = lambda x: x * b", "b = v"),
    "attribute": ("c = types.SimpleNamespace(b=1.5)\nf = lambda x: x * c.b", "c.b = v"),
    "item": ("s = {'b': 1.5}\nf = lambda x: x + s['b']", "s['b'] = v"),
    "get": ("s = {'b': 1.5}\nf = lambda x: x + s.get('b', 7)", "s['b'] = v"),
    "list item": ("s = [0, 1.5]\nf = lambda x: x + s[-1]", "s[1] = v"),
    "deep": ("c = argparse.Namespace(a={'k': [argparse.Namespace(b=1.5)]})\nf = lambda x: x * c.a['k'][0].b",
             "c.a['k'][0].b = v"),
    "called function": ("b = 1.5\ng = lambda x: x * b\nh = lambda x: g(x)\nf = lambda x: h(x)", "b = v"),
    "passed on": ("c = argparse.Namespace(b=1.5)\ng = lambda x, k: x * k.b\nf = lambda x: g(x, c)", "c.b = v"),
    "local alias": ("s = {'b': 1.5}\ndef f(x):\n t = s\n return x * t['b']", "s['b'] = v"),
    "computed key": ("s = {'ab': 1.5}\nk = 'a'\nf = lambda x: x * s[k + 'b']", "s['ab'] = v"),
    "loop": ("s = {'a': 1.0, 'b': 1.5}\nf = lambda x: x * sum(s.values())", "s['b'] = v"),
    "keywords": ("s = {'b': 1.5}\ng = lambda x, b: x * b\nf = lambda x: g(x, **s)", "s['b'] = v"),
    "either": ("c, d = argparse.Namespace(b=1.5), None\nf = lambda x: x * (c if d is None else d).b", "c.b = v"),
    "getattr": ("c = argparse.Namespace(b=1.5)\nf = lambda x: x * getattr(c, 'b', 0)", "c.b = v"),
    "computed attribute": ("c = argparse.Namespace(b=1.5)\nn = 'b'\nf = lambda x: x * getattr(c, n)", "c.b = v"),
    "of a parameter": ("c = argparse.Namespace(b=1.5)\ng = lambda o, n: getattr(o, n)\nf = lambda x: x * g(c, 'b')",
                            "c.b = v"),
    "vars": ("c = argparse.Namespace(b=1.5)\nf = lambda x: x * vars(c)['b']", "c.b = v"),
    "__dict__": ("c = argparse.Namespace(b=1.5)\nf = lambda x: x * c.__dict__['b']", "c.b = v"),
    "asdict": ("c = dataclasses.make_dataclass('C', ['b'])(1.5)\nf = lambda x: x * dataclasses.asdict(c)['b']",
               "c.b = v"),
    "slots": ("class C:\n __slots__ = ('b',)\nc = C()\nc.b = 1.5\nf = lambda x: x * c.b", "c.b = v"),
    "class attribute": ("class C:\n b = 1.5\nclass D(C): pass\nd = D()\nf = lambda x: x * d.b", "C.b = v"),
    "class method": ("class C:\n b = 1.5\n @classmethod\n def g(k): return k.b\nf = lambda x: x * C.g()", "C.b = v"),
    "method": ("class C:\n def g(self, x): return x * self.b\nc = C()\nc.b = 1.5\nf = c.g", "c.b = v"),
    "property": ("class C:\n b = property(lambda s: s._b * 2)\nc = C()\nc._b = 1.5\nf = lambda x: x * c.b", "c._b = v"),
    "__getattr__": ("class C:\n def __getattr__(s, n): return s.d[n]\nc = C()\nc.d = {'b': 1.5}\nf = lambda x: x * c.b",
                    "c.d['b'] = v"),
    "attribute dict": ("class C(dict):\n __getattr__ = dict.__getitem__\nc = C(b=1.5)\nf = lambda x: x * c.b",
                       "c['b'] = v"),
    "chain map": ("s = {'b': 1.5}\nc = collections.ChainMap({}, s)\nf = lambda x: x * c['b']", "s['b'] = v"),
    "mapping proxy": ("s = {'b': 1.5}\nc = types.MappingProxyType(s)\nf = lambda x: x * c['b']", "s['b'] = v"),
    "closure": ("def make(b):\n return lambda x: x * b\ng = make(1.5)\nf = lambda x: g(x)",
                "g.__closure__[0].cell_contents = v"),
    "default": ("s = {'b': 1.5}\ndef f(x, s=s): return x * s['b']", "s['b'] = v"),
    "partial": ("f = functools.partial(lambda x, b: x * b, b=1.5)", "f.keywords['b'] = v"),
    "function attribute": ("def f(x): return x * f.b\nf.b = 1.5", "f.b = v"),
    "cached getter": ("get = functools.cache(lambda: argparse.Namespace(b=1.5))\nget()\nf = lambda x: x * get().b",
                      "get().b = v"),
    "lazy singleton": ("c = None\ndef get():\n global c\n c = c or argparse.Namespace(b=1.5)\n return c\n"
                       "f = lambda x: x * get().b", "get().b = v"),
    "module": ("m = types.ModuleType('m')\nm.b = 1.5\nf = lambda x: x * m.b", "m.b = v"),
    "weak reference": ("c = argparse.Namespace(b=1.5)\nr = weakref.ref(c)\nf = lambda x: x * r().b", "c.b = v"),
    "thread local": ("c = threading.local()\nc.b = 1.5\nf = lambda x: x * c.b", "c.b = v"),
    "field of a layer": ("class L(nn.Module):\n def __init__(s, c): s.c = c\n def forward(s, x): return x * s.c.b\n"
                         "class C: b = 1.5\nc = C()\nc.b = 1.5\nf = nn.Sequential(L(c))", "c.b = v"),
    "under grad": ("b = 1.5\nf = ws.grad(lambda x: ws.sum(x * x * b))", "b = v"),
    "in a scan": ("b = 1.5\nf = lambda x: ws.scan(lambda c, y: (c * b + y, c), 1.0, x)[1]", "b = v"),
    "inner jit": ("b = 1.5\ng = ws.jit(lambda x: x * b)\nf = lambda x: g(x) + 1", "b = v"),
    "backward rule": ("b = 1.5\ng = ws.custom_vjp(lambda x: x)\ng.defvjp(lambda x: (x, None), lambda _, t: (t * b,))\n"
                      "f = ws.grad(lambda x: ws.sum(g(x)))", "b = v"),
    "rule for ws.round": ("b = 1.5\ng = ws.custom_jvp(ws.round)\ng.defjvps(lambda t, y, x: t * b)\n"
                          "f = ws.grad(lambda x: ws.sum(g(x)))", "b = v"),
    "layer with a rule": ("b = 1.5\nf = ws.custom_jvp(nn.Sequential(lambda x: x * b))", "b = v"),
    "tuple": ("t = (0.5, 1.5)\nf = lambda x: x * t[1]", "t = (0.5, v)"),
    "arithmetic": ("b = 1.5\nf = lambda x: x * (1 - 0.9 ** b / 3) + min(1e9, b)", "b = v"),
    "math": ("b = 1.5\nf = lambda x: x * math.cos(math.pi * b / 7)", "b = v"),
    "imported from math": ("from math import exp\nb = 1.5\nf = lambda x: x * exp(-b)", "b = v"),
    "np.clip": ("b = 1.5\nf = lambda x: x * np.clip(b / 5, 0, 1) * np.round(b, 1)", "b = v"),
    "np.interp": ("b = 1.5\nf = lambda x: x * np.interp(b, [0, 9], [1, 2])", "b = v"),
    "printed": ("b = 1.5\ndef f(x):\n print(b, f'{b:.1f}')\n logging.error('%s', b)\n return x * b", "b = v"),
    "name of a type": ("b = 1.5\nf = lambda x: x * b if type(x).__name__ else x", "b = v"),
    "length test": ("b = 1.5\nf = lambda x: x if hasattr(b, '__len__') else x * b", "b = v"),
    "metaclass": ("class M(type): b = 1.5\nclass C(metaclass=M): pass\nf = lambda x: x * C.b", "M.b = v"),
    "array of objects": ("t = np.array([argparse.Namespace(b=1.5)])\nf = lambda x: x * t[0].b", "t[0].b = v"),
    "int": ("n = 1\nf = lambda x: x * 10**-n", "n = int(v)"),
    "index": ("n = 1\nt = ws.arange(24.0).reshape(2, 12)\nf = lambda x: x * t[1, n] + t[:, -n][0]", "n = int(v)"),
    "NumPy scalar": ("b = np.float32(1.5)\nf = lambda x: x * np.exp(-b)", "b = np.float32(v)"),
    "Array": ("b = ws.asarray(1.5)\nf = lambda x: x * b", "b = ws.asarray(v)"),
    "weak Array": ("b = ws.exp(1.5)\nf = lambda x: x * b", "b = ws.exp(v)"),
    "array written to": ("t = np.ones(3, np.float32)\nf = lambda x: x * t", "t[1] = v"),
    "array rebound": ("t = np.ones(3)\nf = lambda x: t * x", "t = np.full(3, v)"),
    "array element": ("t = np.ones(3, np.float32)\nf = lambda x: x * t[2]", "t[2] = v"),
    "data set": ("t = np.ones((30000, 3)), np.ones(3)\nf = lambda x: x * t[0][9] + t[1]", "t[0][9] = t[1][0] = v"),
    "two names": ("t = u = np.ones(30000)\nf = lambda x: x * t[:3] if t is u else x", "t[1] = v"),
    "large array": ("t = np.ones((30000, 3), np.float32)\nf = lambda x: ws.sum(x @ t.T) + t[5:7]", "t[6] = v"),
}  # fmt: skip
# These are traced again for each value, since Python needs the value itself, but they compile the same graph.
READ_OUT = {
    "float": ("b = 1.5\nf = lambda x: x * float(b)", "b = v"),
    "printed to a buffer": (
        "b = 1.5\ndef f(x):\n o = io.StringIO()\n print(b, file=o)\n return x * float(o.getvalue())",
        "b = v",
    ),
    "call inside print": ("b = 1.5\ndef f(x):\n o = []\n print(o.append(b))\n return x * o[0]", "b = v"),
    "not a logger": (
        "class C:\n def info(s, k): s.k = k\nb = 1.5\ndef f(x):\n o = C()\n o.info(b)\n return x * o.k",
        "b = v",
    ),
    "getenv": ("f = lambda x: x * float(os.getenv('B') or 1)", "os.environ['B'] = str(v)"),
    "abstract class": ("b = 1.5\nf = lambda x: x if isinstance(b, collections.abc.Iterable) else x * b", "b = v"),
    "length": ("s = [1]\nf = lambda x: x * len(s)", "s.append(v)"),
    "worker thread": (
        "from concurrent.futures import ThreadPoolExecutor as Pool\nb = 1.5\nread = lambda: b\n"
        "def f(x):\n with Pool(1) as pool: return x * pool.submit(read).result()",
        "b = v",
    ),
    "new object": ("c = argparse.Namespace(b=1.5)\nf = lambda x: x * c.b", "c = argparse.Namespace(b=v)"),
    "NumPy on an array": ("t = np.ones(3, np.float32)\nf = lambda x: x * t.mean()", "t[0] = v"),
    "NumPy on a large array": ("t = np.ones(99999, np.float32)\nf = lambda x: x * np.max(t)", "t[-1] = v"),
    "array in a tuple": ("t = (np.ones(3, np.float32),)\nf = lambda x: x * t[0]", "t[0][0] = v"),
    "view": ("t = np.ones(6, np.float32)\nu = (t[::2],)\nf = lambda x: x * u[0]", "t[2] = v"),
    "format": ("c = argparse.Namespace(b=1.5)\nf = lambda x: x * float('{0.b}'.format(c))", "c.b = v"),
    "polynomial": ("p = np.poly1d([1.5, 1.0])\nf = lambda x: x * float(p(2))", "p[0] = v"),
    "NumPy on a data set": ("t = (np.ones(99999),)\nf = lambda x: x * np.max(t[0])", "t[0][-1] = v"),
    "long list": ("s = [1.0] * 999\nf = lambda x: x * max(s)", "s[500] = v"),
    "environment": ("os.environ['B'] = '1.5'\nf = lambda x: x * float(os.environ['B'])", "os.environ['B'] = str(v)"),
    "context variable": ("c = contextvars.ContextVar('c')\nc.set(1.5)\nf = lambda x: x * c.get()", "c.set(v)"),
    "type test": ("b = 1.5\nf = lambda x: x * b if type(b) is float else x", "b = v"),
    "model": ("m = nn.Linear(3, 3)\nf = lambda x: m(x)", "m = nn.Linear(3, 3)"),
    "eval": ("b = 1.5\nf = lambda x: x * float(eval('b'))", "b = v"),
    "globals": ("b = 1.5\nf = lambda x: x * globals()['b']", "b = v"),
}


def follow(source, change, values):
    namespace = notebook(source)
    compiled = ws.jit(namespace["f"])
    for value in [None, *values]:
        if value is not None:
            namespace["v"] = value
            exec(change, namespace)
        for _ in range(2):
            assert_allclose(compiled(X), namespace["f"](ws.asarray(X)), rtol=1e-6)


@pytest.mark.parametrize("case", NUMBERS)
def test_a_number_that_keeps_changing_is_seen_without_tracing_each_time(case, work):
    follow(*NUMBERS[case], [2.0 + i for i in range(10)])
    assert work["traces"] <= (4 if case == "inner jit" else 2)


@pytest.mark.filterwarnings("ignore:jit has now traced")
@pytest.mark.parametrize("case", READ_OUT)
def test_a_number_that_python_needs_is_seen_without_compiling_each_time(case, work, monkeypatch):
    monkeypatch.setenv("B", "")
    follow(*READ_OUT[case], [2.0 + i for i in range(6)])
    assert work["compiles"] <= 2


def test_changing_numbers_reach_every_device(device):
    cfg, table = types.SimpleNamespace(beta=0.0, step=0), np.zeros(3, np.float32)
    compiled = ws.jit(lambda x: x * cfg.beta + table + cfg.step % 3, device=device)
    for cfg.step in range(5):
        cfg.beta, table[1] = cfg.step / 8, cfg.step
        assert_array_equal(compiled(X), X * cfg.beta + table + cfg.step % 3)


LAYER = "class L(nn.Module):\n def forward(s, x): return s.act(x)\n def act(s, x): return x\n"
OBJECT = "class C:\n def g(s, x): return x\n def __getitem__(s, x): return x\nc = C()\n"
ACT = "def act(x, k=1): return x * k\nnet = lambda x: act(x)\nf = lambda x: net(x)"
CHANGES = {
    "redefined": (ACT, "def act(x): return -x"),
    "code swapped": (ACT, "act.__code__ = (lambda x, k=1: -x).__code__"),
    "defaults": (ACT, "act.__defaults__ = (5,)"),
    "own code": ("f = lambda x: x", "f.__code__ = (lambda x: -x).__code__"),
    "method patched": (OBJECT + "f = lambda x: c.g(x)", "C.g = lambda s, x: -x"),
    "method hidden": (OBJECT + "f = lambda x: c.g(x)", "c.g = lambda x: -x"),
    "method overridden": (OBJECT + "class D(C): pass\nc = D()\nf = lambda x: c.g(x)", "D.g = lambda s, x: -x"),
    "super": (OBJECT + "class D(C):\n def g(s, x): return super().g(x)\nc = D()\nf = c.g", "C.g = lambda s, x: -x"),
    "operator patched": (OBJECT + "f = lambda x: c[x]", "C.__getitem__ = lambda s, x: -x"),
    "class replaced": (OBJECT + "f = lambda x: c.g(x)", "c.__class__ = type('D', (), {'g': lambda s, x: -x})"),
    "made inside": (OBJECT + "f = lambda x: C().g(x)", "C.g = lambda s, x: -x"),
    "forward patched": (LAYER + "f = nn.Sequential(L())", "L.forward = lambda s, x: -x"),
    "layer's method": (LAYER + "f = nn.Sequential(L())", "L.act = lambda s, x: -x"),
    "call added": (LAYER + "f = nn.Sequential(L())", "L.__call__ = lambda s, x: -x"),
    "built-in hidden": ("f = lambda x: abs(x)", "abs = lambda x: -x"),
    "flag": ("c = argparse.Namespace(on=True)\nf = lambda x: x if c.on else -x", "c.on = False"),
    "name": ("c = {'act': 'sin'}\nf = lambda x: getattr(ws, c['act'])(x)", "c['act'] = 'cos'"),
    "attribute added": ("c = argparse.Namespace()\ng = lambda o: hasattr(o, 'b')\nf = lambda x: x + g(c)", "c.b = 1"),
    "key added": ("s = {}\nf = lambda x: -x if 'b' in s else x", "s['b'] = 1"),
    "key removed": ("s = {'b': 2}\nf = lambda x: x * s.get('b', 3)", "del s['b']"),
    "appended": ("s = [ws.sin]\nf = lambda x: sum(g(x) for g in s)", "s.append(ws.cos)"),
    "option added": ("c = argparse.Namespace()\nf = lambda x: x + ('b' in c)", "c.b = 1"),
    "event": ("e = threading.Event()\nf = lambda x: x + e.is_set()", "e.set()"),
    "set": ("s = {1}\nf = lambda x: x * len(s)", "s.add(2)"),
    "int to float": ("n = 1\nf = lambda x: x * isinstance(n, int)", "n = 1.0"),
    "sign of zero": ("z = 0.0\nf = lambda x: x / z", "z = -0.0"),
    "array reshaped": ("t = np.ones(6)\nf = lambda x: x * t.shape[0]", "t.shape = (2, 3)"),
    "mask": ("t = np.array([True, False, True])\nf = lambda x: ws.sum(x[t])", "t[1] = True"),
    "bytes": ("t = bytearray(b'abc')\nf = lambda x: x * t[0]", "t[0] = 1"),
    "imported inside": ("m = sys.modules['_settings'] = types.ModuleType('_settings')\nm.b = 1\n"
                        "def f(x):\n from _settings import b\n return x * b", "m.b = 2"),
}  # fmt: skip


@pytest.mark.parametrize("case", CHANGES)
def test_a_change_of_code_or_structure_is_seen(case, work):
    source, change = CHANGES[case]
    namespace = notebook(source)
    compiled = ws.jit(namespace["f"])
    before = [compiled(X) for _ in range(2)][-1]
    exec(change, namespace)
    for _ in range(2):
        assert_allclose(compiled(X), namespace["f"](ws.asarray(X)), rtol=1e-6)
    assert not np.array_equal(compiled(X), before)
    assert work["traces"] == 2


def test_a_patch_to_the_library_is_seen(monkeypatch):
    layer = nn.Linear(3, 3)
    compiled = ws.jit(lambda layer, x: nn.relu(layer(x)))
    compiled(layer, X)
    monkeypatch.setattr(nn.Linear, "__call__", lambda self, x: -x)
    assert_array_equal(compiled(layer, X), 0 * X)
    monkeypatch.setattr(nn, "relu", ws.abs, raising=False)
    assert_array_equal(compiled(layer, X), X)


def test_what_a_static_argument_holds_is_seen(work):
    class Settings:
        beta = 1.0

    settings = Settings()
    compiled = ws.jit(lambda x, s: x * s.beta, static="s")
    for settings.beta in (1.0, 2.0, 3.0, 4.0):
        assert_array_equal(compiled(X, settings), X * settings.beta)
    assert work["traces"] == 2


def test_static_arguments_that_compare_equal_are_told_apart_by_their_fields(work):
    @dataclasses.dataclass(frozen=True)
    class Settings:
        size: float
        scale: float = dataclasses.field(compare=False, default=1.0)

    compiled = ws.jit(lambda x, s: (x * s.scale, repr(s)), static="s")
    for settings in 2 * [Settings(1), Settings(1.0), Settings(1, 2.0)]:
        y, text = compiled(X, dataclasses.replace(settings))
        assert (y.tolist(), text) == ((X * settings.scale).tolist(), repr(settings))
    assert work["traces"] == 3


@pytest.mark.parametrize("frozen", [False, True])
def test_a_callback_can_change_what_the_trainers_loss_reads(frozen, work):
    weight = 0.0

    class Anneal(ws.train.Callback):
        def on_batch_end(self, loop):
            nonlocal weight
            losses.extend(loop.losses)
            weight += 1

    def loss_fn(model, x):
        return ws.sum(model(x) * 0) + weight

    losses, state = [], ws.TrainState.create(nn.Linear(3, 1), optim.sgd(0.1))
    with contextlib.ExitStack() as stack:
        if frozen:
            gc.freeze()
            stack.callback(gc.unfreeze)
        ws.Trainer(loss_fn, callbacks=[Anneal()], progress=False).fit(state, [(X[None],)] * 10, epochs=1)
    assert losses == list(range(10))
    assert work["compiles"] == 2


def test_a_branch_on_a_changing_number_is_traced_once_for_each_way(work):
    compiled = ws.jit(lambda x: x * step if step % 2 else -x * step)
    for step in range(20):
        assert_array_equal(compiled(X), X * step * (1 if step % 2 else -1))
    assert work["traces"] == 3


def test_a_flag_that_goes_back_and_forth_keeps_both_programs(work):
    compiled = ws.jit(lambda x: -x if flag is True else x)
    for flag in 5 * [True, False]:
        assert_array_equal(compiled(X), -X if flag else X)
    assert work["traces"] == 2


def test_a_changing_number_may_become_something_else():
    compiled = ws.jit(lambda x: x if limit is None else ws.minimum(x, limit))
    for limit in (1.0, 1.5, 2.0, None, 2, 2.5):
        assert_array_equal(compiled(X), np.minimum(X, limit or 9))


def test_variables_hold_their_own_values_after_a_trace_even_if_it_fails():
    cfg = types.SimpleNamespace(beta=1.0, table=np.ones(99999))
    table = cfg.table
    compiled = ws.jit(lambda x: x * (1 / cfg.beta) + cfg.table[:3])
    for cfg.beta in (1.0, 2.0):
        compiled(X)
    cfg.beta = 0.0
    with pytest.raises(ZeroDivisionError):
        compiled(X)
    assert type(cfg.beta) is float and cfg.table is table


def test_what_the_function_stores_is_a_plain_value():
    cfg, log, table = argparse.Namespace(beta=1.0), [], np.ones(99999)
    slotted = dataclasses.make_dataclass("Slotted", ["last"], slots=True)(0)
    halved = functools.cache(lambda beta: beta / 2)

    @ws.jit
    def f(x):
        log.extend([cfg.beta, {"twice": cfg.beta * 2}, ("half", halved(cfg.beta))])
        cfg.last, slotted.last, cfg.table = cfg.beta + 1, cfg.beta + 2, table
        return x * math.cos(cfg.beta)

    for cfg.beta in (1.0, 2.0):
        f(X)
    stored = [log[-3], log[-2]["twice"], log[-1][1], halved(2.0), cfg.last, slotted.last]
    assert stored == [2, 4, 1, 1, 3, 4] and set(map(type, stored)) == {float}
    assert cfg.table is table and isinstance(math.cos, types.BuiltinFunctionType)


def test_a_large_array_is_neither_copied_nor_compared_and_no_result_shares_it():
    table = np.zeros((20000, 3), np.float32)
    compiled = ws.jit(lambda: ws.asarray(table))
    first = compiled()
    table[0] = 1
    assert any(x is table for x in compiled._lower().inputs)
    assert (first[0].tolist(), compiled()[0].tolist()) == ([0, 0, 0], [1, 1, 1])


SIDE_EFFECTS = {
    "list": "log = []\ndef f(x):\n log.append(x)\n return x",
    "list passed on": "log = []\nnote = lambda to: to.append(1)\ndef f(x):\n note(log)\n return x",
    "global": "n = 0\ndef f(x):\n global n\n n += 1\n return x",
    "item": "n = {'a': 0}\ndef f(x):\n n['a'] += 1\n return x",
    "attribute": "c = argparse.Namespace(n=0)\ndef f(x):\n c.n += 1\n return x",
    "stash": "c = argparse.Namespace(y=None)\ndef f(x):\n c.y = x * 2\n return c.y",
    "cache": "t = {}\ndef f(x):\n if 'a' not in t:\n  t['a'] = np.ones(1)\n return x * t['a']",
    "print": "def f(x):\n print(x)\n sys.stdout.write('x')\n logging.getLogger().error('x')\n return x",
    "printed counter": "n = 0\ndef f(x):\n global n\n n += 1\n print(f'trace {n}', len(log), end='')\n return x",
    "rich": "import rich\ndef f(x):\n rich.print('traced')\n return x",
    "unread items": "s = [log]\nf = lambda x: x / len(s)",
    "unread neighbours": "s = {'b': 2, 'log': log}\nf = lambda x: x * s['b'] * s.get('b')",
    "unread attribute": "class C:\n def g(s, x): return x * s.b\nc = C()\nc.b, c.log = 2, log\nf = c.g",
    "seeded generator": "f = lambda x: x * np.random.default_rng(0).normal()",
    "draw not reached": "on = False\nf = lambda x: x * np.random.randn() if on else x",
}


@pytest.mark.parametrize("case", SIDE_EFFECTS)
def test_what_cannot_affect_the_result_causes_no_trace(case, work, monkeypatch):
    class Buffered(io.TextIOBase):
        text = ""

        def write(self, text):
            self.text = self.text[-5:] + text

    monkeypatch.setattr(sys, "stdout", Buffered())
    namespace = notebook(SIDE_EFFECTS[case], log=[])
    compiled = ws.jit(namespace["f"])
    for i in range(4):
        compiled(X), compiled(X[:1])
        print(i, np.random.rand())
        if "unread" in case:
            namespace["log"].append(i)
    assert work["traces"] == 2


USED_UP = {
    "counter": "n = 0\ndef f(x):\n global n\n n += 1\n return x * n",
    "attribute": "c = argparse.Namespace(b=1.0)\ndef f(x):\n c.b *= 0.5\n return x * c.b",
    "iterator": "c = itertools.count(2)\nf = lambda x: x * next(c)",
    "generator": "c = (i * i for i in range(2, 99))\nf = lambda x: x * next(c)",
    "loop": "c = itertools.count(2)\ndef f(x):\n for n in c: return x * n",
    "slice": "c = itertools.count(2)\nf = lambda x: x * sum(itertools.islice(c, 2))",
    "length": "s = []\ndef f(x):\n s.append(0)\n return x * len(s)",
    "synchronised queue": "import queue\nq = queue.Queue()\n[q.put(i) for i in range(9)]\nf = lambda x: x * q.get()",
    "queue": "q = list(range(20))\nf = lambda x: x * q.pop()",
    "array": "t = np.ones(3, np.float32)\ndef f(x):\n t[:] = t * 2\n return x * t",
}


@pytest.mark.parametrize("case", USED_UP)
def test_a_function_that_changes_what_it_reads_gives_the_plain_results(case, work):
    plain, compiled = notebook(USED_UP[case])["f"], ws.jit(notebook(USED_UP[case])["f"])
    assert [compiled(X).tolist() for _ in range(6)] == [plain(X).tolist() for _ in range(6)]
    assert work["compiles"] <= 2


def test_state_that_is_kept_in_an_object_between_calls_is_refused():
    cell = types.SimpleNamespace(h=ws.zeros(3))

    @ws.jit
    def step(x):
        cell.h = cell.h + x
        return cell.h

    assert_array_equal(step(X), X)
    with pytest.raises(ws.TraceError, match="pass it back as an argument"):
        step(X)


@pytest.mark.parametrize(
    "source",
    [
        "f = lambda x: x + np.random.randn()",
        "from numpy.random import rand\nf = lambda x: x + rand(3)",
        "def f(x):\n import numpy\n return x + numpy.random.normal()",
        "f = lambda x: x + random.random()",
        "f = lambda x: x + random.gauss(0, 1)",
        "f = lambda x: x + np.random.default_rng().normal()",
        "rng = np.random.default_rng(0)\nf = lambda x: x + rng.normal()",
        "class L(nn.Module):\n def __init__(s): s.rng = np.random.RandomState(0)\n"
        " def forward(s, x): return x[s.rng.permutation(3)]\nf = nn.Sequential(L())",
    ],
)
def test_a_draw_that_would_be_frozen_is_refused(source):
    with pytest.raises(ws.TraceError, match=r"nn\.next_key"):
        ws.jit(notebook(source)["f"])(X)


def test_a_callback_of_the_garbage_collector_is_no_part_of_the_function(work):
    times = types.SimpleNamespace(start=0, total=0)

    def measure(phase, info):
        times.start, times.total = times.start + 1, times.total + times.start

    gc.callbacks.append(measure)
    try:
        compiled = ws.jit(lambda x: x + 0 * gc.collect(0))
        for _ in range(4):
            compiled(X)
    finally:
        gc.callbacks.remove(measure)
    assert work["traces"] == 1 and times.start


def test_an_old_model_is_not_kept_in_memory():
    model = nn.Linear(3, 3)
    old, compiled = weakref.ref(model), ws.jit(lambda x: model(x))
    compiled(X)
    model = nn.Linear(3, 3)
    compiled(X)
    gc.collect()
    assert old() is None


def test_a_profiler_goes_on_after_a_trace():
    def later():
        pass

    with cProfile.Profile() as profile:
        ws.jit(lambda x: x)(X)
        later()
    assert later.__code__ in [entry.code for entry in profile.getstats()]


def test_tracing_on_every_call_warns_and_names_the_variable():
    cfg = types.SimpleNamespace(step=0)
    compiled = ws.jit(lambda x: x * float(cfg.step))
    with warnings.catch_warnings(record=True, action="always") as caught:
        for cfg.step in range(20):
            compiled(X)
    assert ["cfg.step" in str(warning.message) for warning in caught] == [True]


# The cases above name these in their source text.
_NAMED = (argparse, contextvars, functools, itertools, logging, os, random, threading)


def test_threads_trace_together_while_an_audit_hook_lets_them_switch():
    # An audit hook cannot be removed, so this needs a process of its own. filelock installs one.
    code = """
import concurrent.futures, sys, time
import wholestep as ws
sys.addaudithook(lambda event, _: event == "sys.setprofile" and time.sleep(0.001))
def run(n):
    return int(ws.jit(lambda x: ws.sum(x * n), device="interpreter")(ws.arange(3)))
print(list(concurrent.futures.ThreadPoolExecutor(4).map(run, range(8))))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == str([3 * n for n in range(8)])
