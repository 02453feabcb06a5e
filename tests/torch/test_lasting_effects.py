"""A call that fails while it is being recorded never repeats or skips what cannot be undone."""

import concurrent.futures
import contextlib
import datetime
import io
import json
import random
import sqlite3
import statistics
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import wholestep as ws
import wholestep.torch
from tests.torch.test_jit import run, training
from tests.torch.twins import Twins

pytestmark = pytest.mark.filterwarnings("ignore:wholestep.torch.jit cannot compile")


def outcomes(step, calls):
    """What each call returns, or the class of what it raises. Each is given its number."""
    found = []
    for number in range(calls):
        try:
            found.append(step(number))
        except Exception as error:
            found.append(type(error))
    return found


def assert_as_eager(make, calls=8):
    """`make()` returns a step, and a function that gives what the step has left."""
    (eager, expected), (step, actual) = make(), make()
    assert outcomes(wholestep.torch.jit(step, device="interpreter"), calls) == outcomes(eager, calls)
    assert actual() == expected()


@pytest.mark.parametrize("bad", range(6))
def test_a_bad_batch_from_an_iterator_raises_whichever_call_takes_it(bad):
    def make():
        labels = iter([torch.tensor([9 if number == bad else number % 3]) for number in range(20)])
        return lambda _: F.nll_loss(torch.arange(3.0)[None], next(labels)).item(), lambda: len(list(labels))

    assert_as_eager(make)


@pytest.mark.parametrize("bad", range(1, 6))
@pytest.mark.parametrize("generator", [random.Random, np.random.default_rng])
def test_an_error_draws_no_second_random_number(generator, bad):
    def make():
        source = generator(0)
        return lambda number: source.random() / (number - bad), source.random

    assert_as_eager(make)


@pytest.mark.parametrize("period", [1, 2, 3, 4])
def test_a_log_file_that_takes_no_stand_in_is_written_once_and_whole(period):
    def make():
        file, weight = io.StringIO(), torch.zeros(())

        def step(number):
            loss = weight.add_(1).item()
            if number % period == 0:
                json.dump({"loss": loss, "step": number}, file)

        return step, lambda: (file.getvalue(), weight.item())

    assert_as_eager(make, 16)


def test_a_numpy_array_is_not_added_to_twice():
    def make():
        counts = np.zeros(1)
        return lambda number: (np.add(counts, 1, out=counts), int.bit_length(number))[1], counts.tolist

    assert_as_eager(make)


@pytest.mark.parametrize(
    "update",
    [lambda weight: weight.add_(torch.ones(3).to_sparse()), lambda weight: np.add.at(weight.numpy(), 0, 1)],
    ids=["sparse", "through NumPy"],
)
def test_an_update_that_no_recording_follows_is_not_applied_twice(update):
    def make():
        weight = torch.zeros(3)
        return lambda number: (update(weight), 1 / (number - 2))[1], weight.tolist

    assert_as_eager(make)


def test_an_error_leaves_inner_schedulers_and_generators_as_eager_does():
    def make():
        optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)], 0.1)
        parts = [torch.optim.lr_scheduler.StepLR(optimizer, period, 0.5) for period in (2, 3)]
        scheduler, generator = torch.optim.lr_scheduler.ChainedScheduler(parts), torch.Generator().manual_seed(0)

        def step(number):
            optimizer.step(), scheduler.step(), torch.rand(3, generator=generator)
            return 1 / (number - 2)

        return step, lambda: ([part.last_epoch for part in parts], generator.get_state().tolist())

    assert_as_eager(make, 3)


USES = {
    "size": lambda number, loss: torch.zeros(number, 2).shape,
    "time": lambda number, loss: datetime.timedelta(seconds=number),
    "mean": lambda number, loss: statistics.mean([loss, loss]),
    "constructor": lambda number, loss: torch.Tensor([loss]).tolist(),
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("effect", ["print", "numpy", "sparse", "earlier graph"])
def test_once_a_call_cannot_be_undone_it_meets_no_stand_in(effect, use):
    def make():
        weight, file = torch.ones(3, requires_grad=True), io.StringIO()

        def report(number, x):
            if effect == "print" and number == 2:
                print("seen", file=file)
            elif effect == "numpy":
                x.detach().numpy()
            elif effect == "sparse":
                weight.data.add_(torch.ones(3).to_sparse())
            elif effect == "earlier graph":
                x.sum().backward()

        def step(number, x):
            record = {"loss": x.sum().item()}
            report(number, x)
            return USES[use](number, record["loss"])

        return step, weight, lambda: (file.getvalue(), weight.tolist(), str(weight.grad))

    (eager, first, expected), (step, second, actual) = make(), make()
    step = wholestep.torch.jit(step, device="interpreter")
    assert [step(n, second.exp()) for n in range(6)] == [eager(n, first.exp()) for n in range(6)]
    assert actual() == expected()


def test_an_effect_that_refuses_a_stand_in_is_made_with_a_plain_number():
    def make():
        database = sqlite3.connect(":memory:")
        database.execute("create table steps (number)")

        def step(number):
            if number % 2 == 0:
                database.execute("insert into steps values (?)", (number,))

        return step, lambda: database.execute("select * from steps").fetchall()

    assert_as_eager(make)


def test_a_size_that_never_changes_needs_one_recording():
    twins = Twins(lambda: (lambda x, rows: x + torch.ones(rows, 3),))
    for _ in range(4):
        twins(torch.randn(3), 2)
    assert (twins.compiled._economy.recordings, twins.compiled_calls) == (1, 2)


def test_a_checkpoint_that_the_recorded_call_saves_has_plain_numbers(tmp_path):
    optimizer = torch.optim.Adam([weight := torch.ones(1, requires_grad=True)], 0.25)

    @wholestep.torch.jit(device="interpreter")
    def step(number):
        weight.sum().backward(), optimizer.step()
        if number == 2:
            torch.save({"optimizer": optimizer.state_dict(), "step": number}, tmp_path / "saved.pt")

    assert outcomes(step, 3) == [None] * 3 and step._economy.recordings == 1
    saved = torch.load(tmp_path / "saved.pt", weights_only=True)
    assert (saved["step"], saved["optimizer"]["param_groups"]) == (2, optimizer.state_dict()["param_groups"])


@pytest.mark.parametrize(
    "use",
    [
        lambda number: json.dumps({"step": [number]}),
        lambda number: torch.arange(5).roll(number, 0).tolist(),
        lambda number: torch.distributions.Normal(torch.zeros(()), 2.0**number).variance.item(),
    ],
    ids=["json", "roll", "distribution"],
)
def test_a_steps_own_handler_sees_no_error_from_a_stand_in(use, capsys):
    def step(number):
        try:
            return use(number)
        except Exception as error:
            print("skipping", error)

    assert_as_eager(lambda: (step, lambda: None))
    assert not capsys.readouterr().out


def test_a_distributions_changing_number_is_compiled_for_once():
    twins = Twins(lambda: (lambda x, scale: torch.distributions.Normal(x, scale).log_prob(x * 2),))
    for number in range(6):
        twins(torch.randn(3), 1 + number / 10)
    assert (twins.compiles, twins.compiled_calls) == (1, 4)


def test_messages_on_the_first_steps_do_not_keep_a_step_from_compiling(capsys):
    step = wholestep.torch.jit(lambda number: print("starting") if number < 2 else None, device="interpreter")
    outcomes(step, 8)
    assert (capsys.readouterr().out.count("starting"), step._economy.compiled_calls) == (2, 4)


def test_a_step_waits_for_pytorchs_profiler_to_end_before_it_is_recorded():
    twins = Twins(training(), strict=False)
    with torch.profiler.profile(with_stack=True):
        assert run(twins, 4).compiled_calls == 0
    assert run(twins, 4).compiled_calls == 2


def test_a_native_function_stays_right_under_pytorchs_profiler():
    settings = {"scale": 2.0}
    scaled = ws.jit(lambda x: x * settings["scale"], device="interpreter")
    with torch.profiler.profile(with_stack=True):
        assert [float(scaled(1.0)) for settings["scale"] in (2.0, 3.0)] == [2, 3]


@pytest.mark.parametrize("is_argument", [False, True])
def test_a_view_that_autograd_would_refuse_can_still_be_read(is_argument):
    def make():
        weight = torch.ones(3, requires_grad=True)
        with torch.no_grad():
            view = weight[:2]
            weight.add_(1)
        return view, torch.no_grad()(lambda x: x.sum().item() if is_argument else view.sum().item())

    view, step = make()
    step = wholestep.torch.jit(step, device="interpreter")
    assert [step(view if is_argument else 0) for _ in range(6)] == [4] * 6


def test_a_step_may_wait_for_a_thread_that_calls_another():
    prepare = wholestep.torch.jit(lambda x: x + 1, device="interpreter")
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        step = wholestep.torch.jit(lambda x: pool.submit(prepare, x).result(timeout=60), device="interpreter")
        assert [step(torch.ones(())).item() for _ in range(6)] == [2] * 6


@pytest.mark.parametrize("is_guarded", [False, True])
@pytest.mark.parametrize("raises", [False, True])
def test_an_effect_that_first_comes_in_the_recorded_call_is_not_repeated(raises, is_guarded):
    def make():
        file, weight = io.StringIO(), torch.ones((), requires_grad=True)

        def report():
            try:
                file.write("a rare message")
            finally:
                file.write("\n")

        def step(number):
            weight.square().backward()
            torch.set_grad_enabled(False)
            if number == 2:
                report() if is_guarded else file.write("a rare message")
            torch.set_grad_enabled(True)
            if number == 2 and raises:
                raise KeyError(number)

        return step, lambda: (file.getvalue(), weight.grad.item())

    assert_as_eager(make)


def test_under_strict_too_an_error_skips_no_item():
    sizes = iter([3, 4, 3])
    step = wholestep.torch.jit(lambda x: x + torch.ones(next(sizes)), strict=True)
    step(torch.ones(3))
    with pytest.raises(RuntimeError, match="size of tensor"):
        step(torch.ones(3))
    assert list(sizes) == [3]


def test_a_second_derivative_through_a_whole_function_is_pytorchs():
    def make():
        lstm = nn.LSTM(2, 2)

        def step(x):
            (slope,) = torch.autograd.grad(lstm(x := x * 2)[0].sum(), x, create_graph=True)
            slope.square().sum().backward()

        return lambda x: step(x.detach().requires_grad_()), lstm

    twins = Twins(make, strict=False)
    with pytest.warns(UserWarning, match="second derivative"):
        for _ in range(5):
            twins(torch.randn(3, 2))


@pytest.mark.slow
@pytest.mark.parametrize("shapes", [1, 20])
def test_torch_cond_keeps_working(shapes):
    def make():
        weight = torch.ones(4, requires_grad=True)

        def step(x):
            with contextlib.suppress(Exception):  # as a guard against running out of memory might
                y = torch.cond(x.sum() > 0, lambda y: (y * weight).sin(), lambda y: (y * weight).cos(), (x,))
                y.sum().backward()

        return step, weight

    twins = Twins(make, strict=False)
    for number in range(20):
        twins(torch.randn(2 + number % shapes, 4))


def with_cond(file, uses_cond):
    def step(number):
        if number == 2:
            file.write("once")
        x = torch.ones(2)
        return torch.cond(x.sum() > 0, lambda y: y + 1, lambda y: y - 1, (x,)).tolist() if uses_cond(number) else None

    return wholestep.torch.jit(step, device="interpreter")


@pytest.mark.slow
def test_torch_cond_makes_no_rare_effect_happen_twice():
    always, rarely = io.StringIO(), io.StringIO()
    assert outcomes(with_cond(always, lambda number: True), 6) == [[2, 2]] * 6
    assert outcomes(with_cond(rarely, lambda number: number == 2), 4) == [None, None, ws.TraceError, None]
    assert always.getvalue() == rarely.getvalue() == "once"


@pytest.mark.slow
def test_a_part_under_torch_compile_is_recorded_and_stays_compiled_for_other_callers():
    runs = []

    def backend(graph, examples):
        return lambda *args: (runs.append(print(file=io.StringIO())), graph(*args))[1]

    part = torch.compile(lambda x: x.sin(), backend=backend)
    step = wholestep.torch.jit(lambda x: part(x) + 1, device="interpreter")
    for _ in range(5):
        torch.testing.assert_close(step(x := torch.randn(3)), x.sin() + 1)
    runs.clear()
    part(x)
    assert (step._economy.compiled_calls, len(runs)) == (2, 1)


def test_a_compiled_function_inside_a_step_is_no_effect():
    inner = wholestep.torch.jit(lambda x: x.sin() + 1)
    twins = Twins(lambda: (lambda x: inner(inner(x)),), strict=False)
    with warnings.catch_warnings(action="error"):
        for _ in range(5):
            twins.compiled(torch.ones(3))
    assert twins.compiled_calls == 2


@pytest.mark.parametrize(
    "context",
    [
        lambda: sdpa_kernel(SDPBackend.MATH),
        lambda: torch.backends.cudnn.flags(enabled=False),
        lambda: torch.autocast("cpu", enabled=False),
        contextlib.nullcontext,
    ],
)
def test_a_setting_that_a_context_manager_restores_is_compiled(context):
    def loss(model, x, y):
        with context():
            return F.cross_entropy(model(x), y)

    assert run(Twins(training(loss), strict=False), 5).compiled_calls == 2
