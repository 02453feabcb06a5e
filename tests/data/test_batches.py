import collections
import itertools
import json
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import wholestep as ws
from wholestep import data
from wholestep.data import _order

X, Y = np.arange(46, dtype=np.float32).reshape(23, 2), np.arange(23, dtype=np.int32)


def rows(batches):
    return [batch.tolist() for batch in batches]


@pytest.mark.parametrize("drop_last, sizes", [(False, [5, 5, 5, 5, 3]), (True, [5, 5, 5, 5])])
def test_unshuffled_batches_come_in_order(drop_last, sizes):
    batches = data.batches((X, Y), 5, drop_last=drop_last)
    assert [len(y) for _, y in batches] == sizes and len(batches) == len(sizes)
    assert_array_equal(np.concatenate([x for x, _ in batches]), X[: sum(sizes)], strict=True)


def test_a_batch_has_the_form_of_the_arrays():
    Pair = collections.namedtuple("Pair", "x y")
    assert next(iter(data.batches({"x": X, "y": Y}, 2)))["y"].tolist() == [0, 1]
    assert next(iter(data.batches(Pair(X, Y), 2))).y.tolist() == [0, 1]
    assert type(next(iter(data.batches([X, Y], 2)))) is tuple


@pytest.mark.parametrize("x", [X, np.asfortranarray(X), X.astype(">f4")])
def test_each_pass_is_a_new_order_of_every_row_and_rows_stay_paired(x):
    batches = data.batches((x, Y), 4, shuffle=True, seed=3)
    orders = set()
    for _ in range(5):
        xs, ys = map(np.concatenate, zip(*batches, strict=True))
        assert sorted(ys) == list(Y)
        assert_array_equal(xs, X[ys])
        orders.add(tuple(ys))
    assert len(orders) == 5


def test_the_seed_fixes_the_order():
    first, again, other = (rows(data.batches(Y, 4, shuffle=True, seed=seed)) for seed in (1, 1, 2))
    assert first == again != other


def test_a_batch_cannot_be_used_to_change_the_data():
    with pytest.raises(ValueError, match="read-only"):
        next(iter(data.batches(Y, 4)))[0] = 9
    assert Y.flags.writeable


def test_resuming_after_any_batch_gives_the_rest_of_that_pass_and_then_the_next():
    unbroken = data.batches(Y, 5, shuffle=True)
    passes = [[(batch.tolist(), json.dumps(unbroken.state_dict())) for batch in unbroken] for _ in range(3)]
    for epoch, place in itertools.product(range(2), range(5)):
        resumed = data.batches(Y, 5, shuffle=True)
        resumed.load_state_dict(state := json.loads(passes[epoch][place][1]))
        assert resumed.state_dict() == state
        assert rows(resumed) == [batch for batch, _ in passes[epoch][place + 1 :]]
        assert rows(resumed) == [batch for batch, _ in passes[epoch + 1]]


def test_a_state_taken_between_passes_resumes_at_the_next():
    unbroken, resumed = (data.batches(Y, 5, shuffle=True) for _ in range(2))
    rows(unbroken)
    resumed.load_state_dict(unbroken.state_dict())
    assert rows(resumed) == rows(unbroken)


def test_a_state_of_version_1_keeps_its_meaning():
    batches = data.batches(Y, 5, shuffle=True, seed=7)
    settings = {"size": 23, "batch_size": 5, "shuffle": True, "drop_last": False, "seed": 7}
    batches.load_state_dict({"version": 1, "epoch": 2, "batch": 3, **settings})
    assert rows(batches) == [[21, 15, 16, 14, 18], [11, 12, 9]]
    assert _order.shuffled(10**10, 7, 2)(0, 3).tolist() == [7215499754, 89549516, 6872192295]


def test_a_state_from_other_batches_is_refused():
    batches, state = data.batches(Y[:20], 4), data.batches(Y, 5).state_dict()
    with pytest.raises(ws.ArgumentError, match="size was 23, now 20; batch_size was 5, now 4"):
        batches.load_state_dict(state)
    with pytest.raises(ws.FormatError, match="version 2"):
        batches.load_state_dict(state | {"version": 2})
    del state["epoch"]
    with pytest.raises(ws.FormatError, match="lacks epoch"):
        batches.load_state_dict(state)


@pytest.mark.parametrize("size", [1000, 1024, 1025, 50_001])
def test_the_order_that_is_not_stored_is_a_well_mixed_permutation(size, monkeypatch):
    monkeypatch.setattr(_order, "_MAX_STORED", 0)
    order = np.concatenate(list(data.batches(np.arange(size), 300, shuffle=True)))
    assert_array_equal(np.sort(order), np.arange(size))
    assert abs(np.corrcoef(order, np.arange(size))[0, 1]) < 4 / size**0.5
    assert abs(np.corrcoef(order[1:], order[:-1])[0, 1]) < 4 / size**0.5


def test_a_mapped_file_is_shuffled_without_memory_that_grows_with_it(tmp_path):
    mapped = np.memmap(tmp_path / "sparse", np.uint8, "w+", shape=(100_000_000, 3))
    tracemalloc.start()
    x, y = next(iter(data.batches((mapped, mapped[:, 0]), 16, shuffle=True)))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (x.shape, y.shape, type(x)) == ((16, 3), (16,), np.ndarray)
    assert peak < 5_000_000


@pytest.mark.parametrize(
    "arrays, options, error, message",
    [
        ((X, Y[:5]), {}, ws.ShapeError, r"0 has shape \(23, 2\), 1 has shape \(5,\)"),
        (([[[1]], [[1, 2]]],), {}, ws.ShapeError, "differ only in their first axis"),
        ((X, 3), {}, ws.DTypeError, "item 1 is a int"),
        (iter([X]), {}, ws.DTypeError, "no rows"),
        ((), {}, ws.ArgumentError, "no arrays"),
        (Y[:0], {}, ws.ArgumentError, "no rows"),
        (Y, {"batch_size": 24, "drop_last": True}, ws.ArgumentError, "23 examples do not fill one batch of 24"),
        (Y, {"batch_size": 0}, ws.ArgumentError, "batch_size .* got 0"),
        (Y, {"batch_size": 2.0}, ws.ArgumentError, "batch_size .* got 2.0"),
        (Y, {"seed": -1}, ws.ArgumentError, "seed .* got -1"),
    ],
)
def test_bad_arguments_are_refused_at_once(arrays, options, error, message):
    with pytest.raises(error, match=message):
        data.batches(arrays, **{"batch_size": 4} | options)


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_stack_holds_the_next_full_batches_and_moves_the_position(shuffle):
    source, twin = (data.batches(np.arange(22).reshape(11, 2), 3, shuffle=shuffle) for _ in range(2))
    loop, expected = iter(source), [batch.tolist() for batch in twin]
    assert next(loop).tolist() == expected[0]
    stack, count = loop.stack(5)
    assert (stack.tolist(), count, source.state_dict()["batch"]) == (expected[1:3], 2, 3)
    assert loop.stack(5)[1] == 0
    assert [batch.tolist() for batch in loop] == expected[3:]
