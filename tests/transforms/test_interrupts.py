"""Signals during a compiled call. Timers and limits are in processor time, so a busy machine changes nothing."""

import contextlib
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

import wholestep as ws
from tests.collector import collector_paused
from wholestep import nn, optim

ENDLESS = 2**31 - 1


@contextlib.contextmanager
def signal_after(seconds, handler=signal.default_int_handler, every=0):
    # Python discards an exception that a handler raises inside a finalizer or a callback of the collector.
    with collector_paused():
        earlier = signal.signal(signal.SIGVTALRM, handler)
        signal.setitimer(signal.ITIMER_VIRTUAL, seconds, every)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            signal.signal(signal.SIGVTALRM, earlier)


def advance(state):
    return {"a": state["a"] + 1, "b": ws.sin(state["b"]) + 1}


def start(device):
    return ws.device_put({"a": ws.zeros(64), "b": ws.zeros(64)}, device)


def readable(state):
    with contextlib.suppress(ws.DonatedError):
        return {name: x.tolist() for name, x in state.items()}


LOOPS = {
    "scan": lambda state: ws.scan(lambda state, _: (advance(state), None), state, None, length=ENDLESS)[0],
    "while_loop": lambda state: ws.while_loop(lambda state: state["a"][0] >= 0, advance, state),
    "nested": lambda state: ws.fori_loop(
        0, ENDLESS, lambda _, x: ws.fori_loop(0, 3, lambda _, y: advance(y), x), state
    ),
}


@pytest.mark.parametrize("loop", LOOPS)
def test_ctrl_c_stops_a_loop_and_nothing_ever_sees_half_of_an_update(device, loop):
    function, state, seen = ws.jit(LOOPS[loop], device=device, donate=0), start(device), []
    function._precompile(state)

    def interrupt(*_):
        seen.append(readable(state))
        raise KeyboardInterrupt

    began = time.process_time()
    with pytest.raises(KeyboardInterrupt), signal_after(0.2, interrupt):
        function(state)
    assert time.process_time() - began < 1.2
    assert all(found in (None, {"a": [0] * 64, "b": [0] * 64}) for found in (*seen, readable(state)))
    assert ws.jit(advance, device=device)(start(device))["a"][0] == 1


def test_a_loop_that_checks_an_index_leaves_its_donated_state_readable(device):
    def function(state, i):
        return ws.fori_loop(0, ENDLESS, lambda _, x: {**advance(x), "a": x["a"].at[i].add(1)}, state)

    compiled, state = ws.jit(function, device=device, donate=0), start(device)
    compiled._precompile(state, np.int32(1))
    with pytest.raises(KeyboardInterrupt), signal_after(0.2):
        compiled(state, np.int32(1))
    assert readable(state) == {"a": [0] * 64, "b": [0] * 64}


def test_ctrl_c_stops_a_long_program_that_has_no_loop():
    def chain(x):
        for _ in range(150):
            x = ws.tanh(x @ x)
        return x

    function, x = ws.jit(chain, device="cpu"), np.ones((1024, 1024), np.float32)
    function._precompile(x)
    began = time.process_time()
    with pytest.raises(KeyboardInterrupt), signal_after(0.05):
        function(x)
    assert time.process_time() - began < 0.05 + ws.get_num_threads()


def test_a_handler_that_returns_lets_the_call_go_on_and_may_call_compiled_functions():
    def step(_, carry):
        count, x = carry
        return count + 1, (x @ x) / 8

    # It runs until the handler has been called twice, and so for a different number of iterations each time.
    def function(x):
        keep_going = lambda _: ws.pure_callback(lambda: len(answers) < 2, ws.ShapeDtypeStruct((), bool))  # noqa: E731
        return ws.while_loop(keep_going, lambda carry: ws.fori_loop(0, 10**7, step, carry), (0, x))

    other, x, answers = ws.jit(lambda x: (x @ x @ x).sum(), device="cpu"), np.ones((8, 8), np.float32), []
    compiled = ws.jit(function, device="cpu")
    other(2 * x), compiled._precompile(x)
    with signal_after(0.05, lambda *_: answers.append(other(2 * x).item()), every=0.05):
        count, result = compiled(x)
    assert count.item() % 10**7 == 0 < count.item() and (result == 1).all()
    assert set(answers) == {8 * 8**4}


@pytest.mark.parametrize("unpacks", [False, True])
def test_ctrl_c_in_a_loop_of_steps_leaves_a_whole_state(unpacks):
    @ws.jit(device="cpu", donate=0)
    def step(state, x):
        grads = ws.tree.map(lambda p: ws.ones_like(p) * ((x @ x).max() > 0), state.model)
        return state.apply_gradients(grads)

    x, kept = np.ones((300, 300), np.float32), 0
    for _ in range(10):
        state = ws.TrainState.create(ws.tree.map(ws.zeros_like, nn.Linear(2, 2)), optim.sgd(1.0))
        state = step(state, x)
        with pytest.raises(KeyboardInterrupt), signal_after(0.02):
            while True:
                state = step(state, x)
                unpacks and state.step  # noqa: B018
        with contextlib.suppress(ws.DonatedError):
            assert (state.model.weight == -state.step).all()
            assert (state.model.bias == -state.step).all()
            kept += 1
    assert kept >= 5  # it is lost only if the signal comes in the microseconds between two steps


def test_an_argument_that_its_result_does_not_replace_is_not_left_holding_that_result():
    function, x = ws.jit(lambda y, x: y + (x @ x).max(), device="cpu", donate=0), np.ones((300, 300), np.float32)
    function(ws.zeros(3), x)
    with pytest.raises(KeyboardInterrupt), signal_after(0.02):
        while True:
            function(y := ws.zeros(3), x)
    assert readable({"y": y}) in (None, {"y": [0, 0, 0]})


def test_sigterm_ends_a_tracked_run_that_is_inside_a_loop():
    script = """
import wholestep as ws
from wholestep import track
def spin(x):
    ws.debug_print("running")
    return ws.while_loop(lambda x: x >= 0, lambda x: ws.sin(x) + 1, x)
track.start("loops")
ws.jit(spin, device="cpu")(1.0)
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, text=True) as process:
        try:
            assert "running\n" in iter(process.stdout.readline, "")
            time.sleep(0.3)
            process.terminate()
            assert process.wait(60) == -signal.SIGTERM
        finally:
            process.kill()
    assert [run.status for run in ws.track.runs()] == ["killed"]
