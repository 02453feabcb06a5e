import inspect
import io
import threading

import numpy as np
import pytest

import wholestep as ws
from wholestep import nn, optim


def fault(function, *args, device="interpreter"):
    with pytest.raises(ws.NonFiniteError) as caught, ws.debug(nans=True):
        ws.jit(function, device=device)(*args)
    return str(caught.value)


def place(function, text):
    lines, first = inspect.getsourcelines(function)
    n, line = next((n, line) for n, line in enumerate(lines) if text in line)
    return f'File "{__file__}", line {first + n}\n    {line.strip()}\n'


def planted(w, x):
    def loss(w):
        scaled = w * x
        logs = ws.log(scaled + 1)
        roots = ws.sqrt(logs)
        return roots.sum()

    return w - 0.1 * ws.grad(loss)(w)


def test_the_log_of_a_negative_number_is_traced_to_its_line(device):
    message = fault(planted, ws.ones(3), ws.asarray([1.0, 2.0, -3.0]), device=device)
    assert message.startswith("In the forward pass of planted, log gave NaN at [2] (1 of 3 elements).")
    assert place(planted, "ws.log") + "There, log(-2) = NaN." in message


def test_a_square_root_whose_gradient_alone_is_infinite_is_traced_to_its_line(device):
    message = fault(planted, ws.ones(3), ws.asarray([1.0, 0.0, 2.0]), device=device)
    assert message.startswith("In the backward pass of planted, the gradient of sqrt gave inf at [1]")
    assert place(planted, "ws.sqrt") in message


def test_a_fault_in_the_update_is_told_from_the_passes_and_leaves_the_state_readable(device):
    @ws.jit(donate=0, device=device)
    def step(state):
        return state.apply_gradients(ws.grad(lambda model: 0 * model["w"].sum())(state.model))

    state = ws.TrainState.create({"w": ws.ones(2)}, optim.adam(0.1, eps=0))
    with pytest.raises(FloatingPointError, match="In the update of step, div gave NaN") as caught, ws.debug(nans=True):
        step(state)
    assert "state.apply_gradients" in str(caught.value)
    assert state.model["w"].tolist() == [1, 1]


def test_an_update_written_by_hand_is_an_update():
    def normalised(w):
        grad = ws.grad(lambda w: (w**2).sum())(w)
        return w - grad / abs(grad)

    assert fault(normalised, ws.zeros(2)).startswith("In the update of normalised, div gave NaN")


def test_the_earliest_fault_is_named_though_a_later_one_is_summed_first():
    def two(x):
        early = ws.log(x)
        return ws.sqrt(x).sum() + early.sum()

    assert ", log gave NaN" in fault(two, -ws.ones(2))


@pytest.mark.parametrize(
    "function, expected",
    [
        (lambda x: ws.log(x - 2) > 0, "log gave NaN"),
        (lambda x: ws.where(ws.log(x - 2) > 0, x, 0), "log gave NaN"),
        (lambda x: ws.where((x > 0) & (ws.log(x - 2) > 0), x, 0), "log gave NaN"),
        (lambda x: ws.isfinite(ws.log(x - 2)).all(), "log gave NaN"),
        (lambda x: ws.tanh(ws.exp(100 * x)), "exp gave inf"),
        (lambda x: ws.log(x - 1).argmax(), "log gave -inf"),
        (lambda x: (3e38 * x).sum(), "sum gave inf"),
        (lambda x: (1e30 * x[None]) @ (1e30 * ws.ones((2, 2))), "matmul gave inf"),
        (lambda x: (1e5 * x).astype(ws.float16), "cast gave inf"),
        (lambda x: ws.log(-x.astype(ws.bfloat16)), "log gave NaN"),
        (lambda x: nn.softmax(ws.where(x > 5, x, -ws.inf)), "sub gave NaN"),
        (ws.grad(lambda x: ((x > 2) * ws.sqrt(x - 2)).sum()), "sqrt gave NaN"),
        (lambda x: ws.cond(x[0] > 0, lambda: ws.sqrt(-x), lambda: x), "sqrt gave NaN"),
        (lambda x: x[ws.log(x - 1).astype(ws.int32)], "log gave -inf"),
    ],
)
def test_a_fault_is_found_however_it_shows_or_hides(function, expected):
    assert expected in fault(function, ws.ones(2))


def test_a_fault_in_a_loop_gives_the_turn():
    def countdown(x):
        return ws.scan(lambda left, _: (left - 1, 1 / left), x, length=1000)

    assert "of countdown, at iteration 3 of a loop, div gave inf." in fault(countdown, ws.asarray(3.0))


def test_an_argument_that_is_not_finite_is_named():
    def add(state, x):
        return state["a"] + x

    assert "state.a already holds NaN at [1]" in fault(add, {"a": ws.asarray([0, ws.nan])}, 1.0)
    assert "given an infinity: x already holds inf" in fault(add, {"a": ws.ones(2)}, ws.inf)
    assert fault(add, {"a": ws.full(2, -ws.inf)}, ws.inf).endswith(
        "state.a already holds -inf at [0] (2 of 2 elements)."
    )


def test_an_infinite_argument_may_be_handed_back():
    with ws.debug(nans=True):
        state = ws.jit(lambda state: state | {"w": state["w"] + 1})({"best": ws.asarray(ws.inf), "w": ws.zeros(())})
    assert (float(state["best"]), float(state["w"])) == (np.inf, 1)


def test_a_block_that_saw_nothing_says_so():
    with pytest.warns(UserWarning, match="called no jitted function") as caught, ws.debug(nans=True):
        ws.grad(ws.jit(ws.sqrt))(0.0)
    assert caught[0].filename == __file__


MASK = np.array([0, -np.inf, 0, 0], np.float32)
SOUND = {
    "causal attention": lambda x, mask: nn.scaled_dot_product_attention(x, x, x, is_causal=True),
    "a mask as an argument": lambda x, mask: nn.softmax(x + mask, axis=-1),
    "padded pooling": lambda x, mask: nn.max_pool2d(x, 3, padding=1),
    "a discarded side": lambda x, mask: ws.where(x > 0, ws.log(x), 0),
    "a fault that is dealt with": lambda x, mask: (lambda y: ws.where(ws.isfinite(y), y, 0))(
        ws.exp(ws.stop_gradient(x))
    ),
    "a NaN that is dealt with": lambda x, mask: (lambda y: ws.where(ws.isnan(y) | (y > 9), 0, y))(
        ws.sqrt(ws.stop_gradient(x))
    ),
    "a guarded comparison": lambda x, mask: ws.where((x > 0) & (ws.log(x) > 1), x, 0),
    "a discarded kink": lambda x, mask: ws.where(x > 0, nn.relu(ws.log(x)), 0),
    "an untaken branch": lambda x, mask: ws.cond(x.sum() > 1e9, lambda: ws.sqrt(x), lambda: x),
    "cross-entropy": lambda x, mask: nn.cross_entropy(x[0, 0], ws.arange(4)),
    "a logistic loss": lambda x, mask: nn.binary_cross_entropy_with_logits(x, ws.ones_like(x)),
    "logaddexp": lambda x, mask: ws.logaddexp(x, -x),
    **{
        f.__name__: lambda x, mask, f=f: f(x)
        for f in (nn.elu, nn.selu, nn.gelu, nn.silu, nn.mish, nn.softplus, nn.sigmoid, nn.logsigmoid, ws.asinh)
    },
}


@pytest.mark.parametrize("name", SOUND)
def test_sound_code_raises_nothing_and_gives_the_same_result(name):
    x = np.linspace(-200, 200, 16, dtype=np.float32).reshape(1, 1, 4, 4)
    function = ws.jit(ws.value_and_grad(lambda x, mask: SOUND[name](x, mask).sum()), device="interpreter")
    with ws.debug(nans=True):
        watched = function(x, MASK)
    for found, expected in zip(watched, function(x, MASK), strict=True):
        assert np.isfinite(found).all()
        np.testing.assert_array_equal(found, expected)


def test_the_block_covers_its_own_thread_and_ends():
    log, results = ws.jit(ws.log, device="interpreter"), []
    with pytest.warns(UserWarning, match="saw nothing"), ws.debug(nans=True):
        thread = threading.Thread(target=lambda: results.append(log(-1.0)))
        thread.start()
        thread.join()
    assert np.isnan([float(results[0]), float(log(-1.0))]).all()


def test_trace_prints_every_operation_in_loops_too(device, capsys):
    def double(x):
        return ws.scan(lambda total, row: (total + row, total), ws.zeros(8), ws.sqrt(x))

    with ws.debug(trace=True):
        total, before = ws.jit(double, device=device)(ws.full((2, 8), 4.0))
    printed = capsys.readouterr().out
    assert printed.startswith("double(v0: x):") and "float32[2,8] = sqrt(v0) = [2, 2, 2, 2, 2, 2, ...]" in printed
    assert printed.count("= add(") == 2 and "test_debug.py:" in printed
    assert total.tolist() == [4] * 8 and before[:, 0].tolist() == [0, 2]

    with ws.debug(trace=(file := io.StringIO())):
        ws.jit(ws.exp)(ws.zeros(()))
    assert "= exp(v0) = 1  #" in file.getvalue() and not capsys.readouterr().out


def test_keep_holds_every_intermediate_value_safe_from_later_donation(device):
    step = ws.jit(lambda x: ws.exp(x.T).T + 1, device=device, donate=0)
    with ws.debug(keep=True) as found:
        result = step(ws.zeros((2, 3)))
    step(result)
    by_operation = {value.operation.partition("[")[0]: value for value in reversed(found.values)}
    assert by_operation["transpose"].value.tolist() == [[0, 0]] * 3
    assert by_operation["exp"].operands == (by_operation["transpose"].name,)
    assert found.values[-1].value.tolist() == [[2, 2, 2]] * 2
    assert {(value.file, value.phase) for value in found.values} == {(__file__, "forward")}


def test_a_folder_gets_each_program_once_and_the_device_still_runs(tmp_path):
    @ws.jit(device="cpu")
    def shift(x):
        return x + 1

    with ws.debug(folder=tmp_path / "a" / "b") as found:
        results = [shift(ws.zeros(size)).tolist() for size in (2, 2, 3)]
    assert results == [[1, 1], [1, 1], [1, 1, 1]]
    names = ["graph.txt", "plan.txt", "loops.txt", "source.ll", "assembly.s"]
    assert [path.name for path in found.files] == [f"{stem}.{name}" for stem in ("shift", "shift-2") for name in names]
    assert "float32[3]" in found.files[5].read_text() and "define " in found.files[3].read_text()


def test_on_a_gpu_faults_are_found_and_results_stay_there(webgpu, tmp_path):
    w = ws.device_put(ws.ones(3), webgpu)
    assert "gradient of sqrt" in fault(planted, w, ws.zeros(3), device=webgpu)
    with ws.debug(nans=True, folder=tmp_path):
        result = ws.jit(planted)(w, ws.ones(3))
    assert result.device == webgpu and "@compute" in (tmp_path / "planted.source.wgsl").read_text()
    np.testing.assert_allclose(result, 1 - 0.1 / (4 * np.sqrt(np.log(2))), rtol=1e-6)


def test_bad_options_are_explained(tmp_path):
    (tmp_path / "file").touch()
    for options, error, text in [
        ({}, ws.ArgumentError, "nothing to do"),
        ({"trace": "log.txt"}, ws.ArgumentError, "open text file"),
        ({"trace": io.BytesIO()}, ws.ArgumentError, "open text file"),
        ({"folder": True}, ws.ArgumentError, "takes a path"),
        ({"folder": tmp_path / "file"}, ws.StorageError, "cannot write to .*file"),
    ]:
        with pytest.raises(error, match=text), ws.debug(**options):
            pass


def test_a_trainer_s_steps_are_watched():
    def loss_fn(model, x):
        return ws.log(model["w"] * x).mean()

    state = ws.TrainState.create({"w": ws.ones(())}, optim.sgd(0.01))
    batches = [(np.full(2, sign, np.float32),) for sign in (1, 1, -1)]
    with pytest.raises(ws.NonFiniteError, match=r"log gave NaN[^$]*ws\.log\(model"), ws.debug(nans=True):
        ws.Trainer(loss_fn, device="interpreter").fit(state, batches, epochs=1)
