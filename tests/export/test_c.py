import inspect
import platform

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import wholestep as ws
from wholestep import nn, optim

STRICT = ["-Wall", "-Wextra", "-Werror", "-pedantic"]
on_x86_linux = pytest.mark.skipif(
    (platform.system(), platform.machine()) != ("Linux", "x86_64"), reason="uses the emulators of x86-64 Linux"
)


def draw(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def literal(array):
    return "{" + ", ".join(map(repr, np.ravel(array).tolist())) + "}"


def write_main(folder, body, *headers):
    includes = "".join(f'#include "{name}.h"\n' for name in headers)
    (folder / "main.c").write_text(
        f"#include <stdio.h>\n#include <stdlib.h>\n{includes}int main(void) {{\n{body}\n}}\n"
    )


def numbers(text):
    return np.array(text.split(), np.float32)


@pytest.fixture(scope="module")
def network():
    ws.random.seed(0)
    layers = [nn.Conv2d(2, 5, 3, padding=1), nn.BatchNorm2d(5), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()]
    return nn.Sequential(*layers, nn.Linear(45, 7), nn.Softmax(1))


def export_prediction(folder, network, **options):
    """Exports the network, with a program that prints its output. The scratch memory is misaligned, and guarded."""
    ws.export.c(folder, network, draw(3, 2, 6, 6), name="net", **options)
    body = f"""
        float input[NET_INPUT_SIZE] = {literal(draw(3, 2, 6, 6))}, output[NET_OUTPUT_SIZE];
        char *memory = (char *)calloc(NET_SCRATCH_BYTES + 4097, 1);
        if (net(input, output, memory + 1) || memory[0]) return 1;
        for (int i = 0; i < 4096; i++) if (memory[1 + NET_SCRATCH_BYTES + i]) return 2;
        for (int i = 0; i < NET_OUTPUT_SIZE; i++) printf("%.9g\\n", output[i]);
    """
    write_main(folder, body, "net")
    return np.asarray(network(draw(3, 2, 6, 6))).ravel()


def test_a_model_links_with_nothing_but_the_c_library(tmp_path, run_tool, network):
    expected = export_prediction(tmp_path, network)
    run_tool("cc", *STRICT, "-std=c99", "main.c", "net.o", "-lm")
    assert_allclose(numbers(run_tool(tmp_path / "a.out")), expected, rtol=1e-5)
    symbols = {line.split()[-1].removeprefix("_") for line in run_tool("nm", "-g", "net.o").splitlines()}
    assert "net" in symbols and symbols <= {"net", "memcpy", "memset", "floorf", "rintf", "roundevenf"}


def test_a_single_row_agrees_in_each_layout_of_the_weights(tmp_path, run_tool):
    model = nn.Sequential(nn.Linear(5, 64), nn.Linear(64, 7), nn.Linear(7, 9))
    ws.export.c(tmp_path, model, draw(1, 5))
    body = f"""
        static char scratch[MODEL_SCRATCH_BYTES];
        float input[] = {literal(draw(1, 5))}, output[MODEL_OUTPUT_SIZE];
        if (model(input, output, scratch)) return 1;
        for (int i = 0; i < MODEL_OUTPUT_SIZE; i++) printf("%.9g\\n", output[i]);
    """
    write_main(tmp_path, body, "model")
    run_tool("cc", "main.c", "model.o", "-lm")
    assert_allclose(numbers(run_tool(tmp_path / "a.out")), model(draw(1, 5))[0], atol=1e-6)


@on_x86_linux
def test_the_default_target_runs_on_processors_with_narrower_vectors(tmp_path, run_tool, network):
    expected = export_prediction(tmp_path, network)
    assert "%zmm" in run_tool("objdump", "-d", "net.o")
    run_tool("cc", "main.c", "net.o", "-lm")
    for processor in ("core2duo", "SandyBridge", "Haswell"):
        assert_allclose(numbers(run_tool("qemu-x86_64", "-cpu", processor, "a.out")), expected, rtol=1e-5)


@on_x86_linux
def test_arm64_under_emulation(tmp_path, run_tool, network):
    expected = export_prediction(tmp_path, network, target="arm64")
    run_tool("aarch64-linux-gnu-gcc", "-static", "main.c", "net.o", "-lm")
    assert_allclose(numbers(run_tool("qemu-aarch64", "a.out")), expected, rtol=1e-5)


def test_a_triple_chooses_the_object_format(tmp_path):
    ws.export.c(tmp_path, lambda x: 2 * x, draw(4), target="arm64-apple-macosx12.0")
    assert (tmp_path / "model.o").read_bytes().startswith(b"\xcf\xfa\xed\xfe")


def test_a_training_step_has_the_losses_of_python_and_survives_a_bad_label(tmp_path, run_tool):
    def train(state, x, y):
        def loss_fn(model):
            logits, model = nn.apply(model, x, train=True, key=ws.random.fold_in(ws.random.key(0), state.step))
            return nn.cross_entropy(logits, y), model

        (loss, model), grads = ws.value_and_grad(loss_fn, has_aux=True)(state.model)
        return state.replace(model=model).apply_gradients(grads), loss

    model = nn.Sequential(nn.Linear(4, 9), nn.BatchNorm1d(9), nn.ReLU(), nn.Dropout(0.1), nn.Linear(9, 3))
    state, x, y = ws.TrainState.create(model, optim.adamw(0.03)), draw(8, 4), np.arange(8, dtype=np.int32) % 3
    ws.export.c(tmp_path, train, state, x, y, target="native")
    body = f"""
        static char scratch[TRAIN_SCRATCH_BYTES];
        train_state state = train_initial_state;
        float x[] = {literal(x)}, loss;
        int32_t y[] = {literal(y)}, bad[8] = {{0, 3}};
        for (int step = 0; step < 20; step++) {{
            if (train_update(&state, x, y, &loss, scratch)) return 1;
            printf("%.9g\\n", loss);
            if (!train_update(&state, x, bad, &loss, scratch)) return 2;
        }}
    """
    write_main(tmp_path, body, "train")
    run_tool("cc", *STRICT, "main.c", "train.o", "-lm")
    step, expected = ws.jit(train, donate=0), []
    for _ in range(20):
        state, loss = step(state, x, y)
        expected.append(loss.item())
    assert expected[-1] < expected[0] / 2
    assert_array_equal(numbers(run_tool(tmp_path / "a.out")), np.float32(expected))


def test_several_exports_with_loops_state_and_other_dtypes_share_a_cpp_program(tmp_path, run_tool):
    table = ws.asarray([10.0, 20.0, 30.0])

    def steps(x, index, scale):
        return ws.fori_loop(0, 3, lambda _, x: x * scale, x), table[index], x, x > 0

    ws.export.c(tmp_path, steps, draw(2), np.int64(0), 0.5)
    ws.export.c(tmp_path, ws.jit(lambda total, n: total + n, donate=0, static=1), np.uint8([1, 2]), 5, name="count")
    body = """
        static char scratch[STEPS_SCRATCH_BYTES + COUNT_SCRATCH_BYTES];
        float x[] = {1, -2}, scaled[2], picked, same[2];
        int64_t index = 2;
        double scale = 3;
        bool positive[2];
        uint8_t next[2];
        if (steps(x, &index, &scale, scaled, &picked, same, positive, scratch)) return 1;
        if (count(count_initial_state.total, next, scratch)) return 2;
        printf("%g %g %g %d %d %d ", scaled[1], picked, same[1], positive[0], positive[1], next[1]);
        index = 3;
        printf("%d", steps(x, &index, &scale, scaled, &picked, same, positive, scratch));
    """
    write_main(tmp_path, body, "steps", "count")
    run_tool("c++", *STRICT, "-x", "c++", "main.c", "-x", "none", "steps.o", "count.o")
    assert run_tool(tmp_path / "a.out") == "-54 30 -2 1 0 7 1"
    assert f"1 if an index at test_c.py:{inspect.getsourcelines(steps)[1] + 1}" in (tmp_path / "steps.h").read_text()


def test_names_and_metadata_stay_text_in_the_header(tmp_path, run_tool):
    hostile = ["*/ #error", "/* a", "a\n#error", "b ??/", "ü\\", "int", "9", "A", "a", "\u202e"]
    arrays = {name: draw(1) for name in hostile}
    ws.export.c(
        tmp_path, lambda float, int32_t, x: float, draw(1), draw(1), arrays, metadata=dict.fromkeys(hostile, "*/")
    )
    write_main(tmp_path, "return 0;", "model")
    run_tool("cc", *STRICT, "-std=c99", "-c", "main.c")


@pytest.mark.parametrize(
    "name", ["", "2fast", "a-b", "a b", "../a", "é", "a\n", "int", "class", "main", "expf", "_A", 3]
)
def test_a_name_that_c_does_not_allow_is_refused(tmp_path, name):
    with pytest.raises(ws.ArgumentError, match="the name"):
        ws.export.c(tmp_path, ws.tanh, draw(2), name=name)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("target", ["riscv64", "wasm32-unknown-unknown", 'x86_64-a-b"\n', 64])
def test_an_unknown_target_is_refused(tmp_path, target):
    with pytest.raises(ws.ArgumentError, match='"native"'):
        ws.export.c(tmp_path, ws.tanh, draw(2), target=target)


def test_a_call_into_python_is_an_error_that_names_the_line(tmp_path):
    def function(x):
        ws.debug_print("{}", x)
        return x

    with pytest.raises(ws.TraceError, match=f"test_c.py:{inspect.getsourcelines(function)[1] + 1}: .*Python"):
        ws.export.c(tmp_path, function, draw(2))
