import collections
import contextlib
import itertools
import threading
import traceback
import weakref

import numpy as np
import pytest

import wholestep as ws
from tests.collector import collector_paused
from tests.train.problems import (
    At,
    Counting,
    Recorder,
    bits,
    echo_loss,
    number_state,
    numbers,
    plain_state,
    points,
    quiet,
)
from wholestep import data
from wholestep.train import OutOfDataError, _prefetch


def losses_of(source, loss=echo_loss, trainer=None, **options):
    quiet(loss, callbacks=[recorder := Recorder()], **(trainer or {})).fit(number_state(), source, **options)
    return recorder.losses


def trained_on(source):
    return bits(quiet().fit(plain_state(), source, epochs=2)[0])


def test_a_memory_mapped_file_trains_as_its_arrays_do(tmp_path):
    x, y = points(22)
    np.save(tmp_path / "x.npy", x)
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r")
    assert trained_on(data.batches((mapped, y), 4, shuffle=True)) == trained_on(data.batches((x, y), 4, shuffle=True))


def test_a_pytorch_loader_trains_as_its_arrays_do(torch):
    rows = torch.utils.data.TensorDataset(*map(torch.from_numpy, points(22)))
    assert trained_on(torch.utils.data.DataLoader(rows, 4)) == trained_on(data.batches(points(22), 4))


Pair = collections.namedtuple("Pair", "a b")


@pytest.mark.parametrize("steps_per_call", [1, 2])
@pytest.mark.parametrize(
    "source, loss",
    [
        (data.batches({"a": np.float32([1, 2, 3])}, 1), lambda model, batch: echo_loss(model, batch["a"])),
        (data.batches(Pair(np.float32([0, 1, 2]), np.ones(3, np.float32)), 1), lambda m, a, b: echo_loss(m, a + b)),
        ([(ws.ones(2), 1), (ws.ones(2), 2), (ws.ones(2), 3)], lambda model, x, n: echo_loss(model, x * n)),
        ([np.array([n, n], ">f4")[::-1] for n in (1, 2, 3)], echo_loss),
    ],
    ids=["a dict", "a named tuple", "arrays and numbers", "strided and big-endian"],
)
def test_a_batch_may_be_any_tree(source, loss, steps_per_call):
    assert losses_of(source, loss, {"steps_per_call": steps_per_call}, epochs=1) == [1, 2, 3]


def test_a_source_may_write_each_batch_into_the_same_memory():
    def reusing():
        batch = np.zeros(1, np.float32)
        for batch[0] in range(50):
            yield batch

    assert losses_of(reusing(), epochs=1) == list(range(50))


@pytest.mark.parametrize("prefetch", [0, 32])
def test_the_source_is_read_on_a_thread_unless_that_is_turned_off(prefetch):
    threads = (np.float32([threading.current_thread() is threading.main_thread()]) for _ in range(2))
    assert losses_of(threads, trainer={"prefetch": prefetch}, epochs=1) == [prefetch == 0] * 2


@pytest.mark.parametrize("max_bytes, bound", [(_prefetch.MAX_BYTES, 32), (20, 5)], ids=["in batches", "in bytes"])
def test_the_queue_is_bounded(monkeypatch, max_bytes, bound):
    """The source goes at least as far ahead as the queue allows, and never further."""
    monkeypatch.setattr(_prefetch, "MAX_BYTES", max_bytes)
    recorder, leads, filled = Recorder(), [], threading.Event()

    def source():
        for number in range(200):
            leads.append(number + 1 - len(recorder.losses))
            if number + 1 == bound:
                filled.set()
            yield np.zeros(1, np.float32)

    waited = []
    callbacks = [At(1, lambda loop: waited.append(filled.wait(60))), recorder]
    quiet(echo_loss, callbacks=callbacks).fit(number_state(), source(), epochs=1)
    assert waited == [True]
    assert bound <= max(leads) <= bound + 1  # and the one in the step


def test_a_loaders_exception_surfaces_with_its_traceback_after_the_good_batches():
    def broken_source():
        yield from numbers(1, 2)
        raise KeyError("row 3")

    trainer = quiet(echo_loss)
    with pytest.raises(KeyError, match="row 3") as caught:
        trainer.fit(number_state(), broken_source(), epochs=1)
    assert traceback.extract_tb(caught.tb)[-1].name == "broken_source"
    assert int(trainer.state.step) == 2


def test_a_callbacks_exception_stops_the_loader_of_an_endless_stream():
    with pytest.raises(ZeroDivisionError):
        quiet(echo_loss, callbacks=[At(2, lambda loop: 1 / 0)]).fit(number_state(), Counting(), max_steps=10**9)


def test_a_source_that_is_stuck_does_not_hang_the_fit(monkeypatch):
    monkeypatch.setattr(_prefetch, "_SECONDS_TO_STOP", 0.01)
    stuck, release, loaders = threading.Event(), threading.Event(), []

    def source():
        loaders.append(threading.current_thread())
        yield from numbers(1)
        stuck.set()
        release.wait()

    trainer = quiet(echo_loss, callbacks=[At(1, lambda loop: stuck.wait() and loop.stop())])
    with pytest.warns(UserWarning, match="has not returned"):
        trainer.fit(number_state(), source(), epochs=1)
    release.set()
    loaders[0].join()


def test_a_second_fit_goes_on_from_the_batch_after_the_last_one_used():
    stream = Counting()
    quiet(echo_loss, callbacks=[At(3, lambda loop: loop.stop())]).fit(number_state(), stream, max_steps=1000)
    assert losses_of(stream, max_steps=2) == [3, 4]


def test_two_fits_of_one_epoch_see_the_orders_of_two_epochs():
    def source():
        return data.batches(np.arange(6, dtype=np.float32), 1, shuffle=True)

    shared, stopped = source(), source()
    both = losses_of(source(), epochs=2)
    assert losses_of(shared, epochs=1) + losses_of(shared, epochs=1) == both
    quiet(echo_loss, callbacks=[At(6, lambda loop: loop.stop())]).fit(number_state(), stopped, epochs=1)
    assert losses_of(stopped, epochs=1) == both[6:] != both[:6]


@pytest.mark.parametrize(
    "source, options, message",
    [
        ([], {"epochs": 1}, "no batches for epoch 1"),
        ([], {"max_steps": 5}, "no batches for epoch 1"),
        (iter(numbers(1)), {"epochs": 2}, "no batches for epoch 2. An iterator is used up"),
        ((batch for batch in numbers(1)), {"epochs": 2}, "is a generator"),
        (
            numbers(1, 2, 3),
            {"superbatches": 2, "batches_per_superbatch": 2},
            "after 1 of the 2 batches of superbatch 2",
        ),
        (numbers(1), {"epochs": 1, "validation": []}, "to evaluate gave no batches"),
    ],
)
def test_running_out_of_data_is_a_named_error(source, options, message):
    with pytest.raises(OutOfDataError, match=message):
        losses_of(source, **options)


@pytest.mark.parametrize(
    "source, message",
    [
        (points(), "Pass data.batches"),
        (None, "an iterable of batches"),
        ([("name", np.ones(1))], "has a str"),
        (numbers([]), "0 examples"),
        (itertools.repeat(object()), "has a object"),
    ],
)
def test_what_is_not_batches_is_refused(source, message):
    with pytest.raises(ws.Error, match=message):
        losses_of(source, epochs=1)


def test_an_iterator_is_not_read_past_the_last_step():
    stream = iter(Counting())
    assert losses_of(stream, max_steps=2) + losses_of(stream, max_steps=2) == [0, 1, 2, 3]


def test_evaluating_the_training_batches_counts_them_all_and_leaves_their_position():
    def batches():
        return data.batches(np.arange(8, dtype=np.float32), 1, shuffle=True)

    source, scores, recorder = batches(), [], Recorder()
    trainer = quiet(echo_loss, callbacks=[At(2, lambda loop: scores.append(loop.evaluate(source))), recorder])
    state, history = trainer.fit(number_state(), source, max_steps=11, validation=source)
    scores.append(trainer.evaluate(state, source))
    assert (scores, history[0]["val/loss"]) == ([{"loss": 3.5}] * 2, 3.5)
    assert recorder.losses + losses_of(source, epochs=1) == losses_of(batches(), epochs=2)


def test_a_source_with_one_position_is_not_both_trained_on_and_evaluated():
    source = Counting()
    with pytest.raises(ws.ArgumentError, match="Make a second one"):
        quiet(echo_loss).fit(number_state(), source, max_steps=2, validation=source)
    with pytest.raises(ws.ArgumentError, match="Make a second one"):
        quiet(echo_loss, callbacks=[At(1, lambda loop: loop.evaluate(source))]).fit(number_state(), source, max_steps=2)


def test_a_failed_sources_iterator_is_released_with_the_exception():
    """That is when a PyTorch loader ends its workers."""
    iterators = weakref.WeakSet()

    class Failing:
        def __iter__(self):
            iterators.add(iterator := Failing())
            return iterator

        def __next__(self):
            raise ZeroDivisionError

    with collector_paused():
        with contextlib.suppress(ZeroDivisionError):
            losses_of(Failing(), epochs=1)
        assert not iterators
