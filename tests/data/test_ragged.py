"""Batches of sequences that differ in length."""

import itertools
import json
import re

import numpy as np
import pytest

import wholestep as ws
from wholestep import data, nn, optim


def sequences(count, seed=0, longest=70):
    """Each starts with its own number."""
    lengths = np.random.default_rng(seed).integers(1, longest, count)
    return [[number, *range(1, length)] for number, length in enumerate(lengths)]


def plain(batches):
    return [[leaf.tolist() for leaf in ws.tree.leaves(batch)] for batch in batches]


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("buckets", [None, 1, 2, [16, 100, 40]])
def test_every_row_comes_once_with_its_length_and_padding(shuffle, buckets):
    rows, seen = sequences(203), []
    for x, numbers in data.batches((data.Ragged(rows, pad_value=-7), range(203)), 16, shuffle=shuffle, buckets=buckets):
        assert x.values.dtype == x.lengths.dtype == np.int32 and (x.values[~x.mask] == -7).all()
        assert not isinstance(buckets, list) or x.values.shape[1] in buckets
        assert [row[real].tolist() for row, real in zip(x.values, x.mask, strict=True)] == [rows[n] for n in numbers]
        seen += numbers.tolist()
    assert sorted(seen) == list(range(203))


def test_natural_sentences_need_five_programs_and_little_padding(real_data):
    path = real_data / "text" / "tinyshakespeare.txt"
    sentences = [list(text.encode()) for text in re.split(r"(?<=[.!?])\s+", path.read_text())[: 50 * 32 - 9]]
    batches = data.batches(data.Ragged(sentences), 32, shuffle=True)
    total, traces = ws.jit(lambda x: traces.append(1) or ws.where(x.mask, x.values, 0).sum(), device="interpreter"), []
    assert len(batches) == 50 and len(set(map(len, sentences))) > 200
    for _ in range(3):
        assert sum(int(total(x)) for x in batches) == sum(map(sum, sentences))
    assert len(traces) <= 5
    assert sum(x.values.size for x in batches) < 2 * sum(map(len, sentences))


def test_the_chosen_sizes_need_the_least_padding():
    rows = sequences(300, longest=90)
    lengths = np.array(list(map(len, rows)))

    def elements(sizes):
        return np.array(sizes)[np.searchsorted(sizes, lengths)].sum()

    best = min(elements([*smaller, lengths.max()]) for smaller in itertools.combinations(range(8, 88, 8), 3))
    assert sum(x.values.size for x in data.batches(data.Ragged(rows), 1)) == best


def test_several_ragged_columns_share_their_buckets():
    source, target = sequences(500, 1), [np.ones((len(row) // 3, 2), np.float16) for row in sequences(500, 2)]
    batches = data.batches({"source": source, "target": target}, 16, shuffle=True)
    found = [batch for _ in range(3) for batch in batches]
    assert len({(batch["source"].values.shape, batch["target"].values.shape) for batch in found}) <= 5
    for batch in found:
        assert batch["target"].values.dtype == np.float16
        assert batch["target"].values.sum((1, 2)).tolist() == [target[n].size for n in batch["source"].values[:, 0]]


def test_passes_differ_and_dropping_favours_no_length():
    batches = data.batches(data.Ragged(sequences(100)), 16, shuffle=True, drop_last=True)
    passes = [list(batches) for _ in range(6)]
    assert all(len(x.values) == 16 for one in passes for x in one)
    assert len({tuple(x.values.shape[1] for x in one) for one in passes}) > 1
    assert {n for one in passes for x in one for n in x.values[:, 0]} == set(range(100))


@pytest.mark.parametrize("taken", [0, 3, 7])
def test_a_saved_position_resumes_exactly(taken):
    first, second = (data.batches((sequences(100), range(100)), 16, shuffle=True, seed=5) for _ in range(2))
    list(first)
    loop = iter(first)
    list(itertools.islice(loop, taken))
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert plain(second) == plain(loop) and plain(second) == plain(first)
    with pytest.raises(ws.ArgumentError, match="buckets was"):
        data.batches((sequences(100),), 16, shuffle=True, seed=5, buckets=2).load_state_dict(first.state_dict())


def test_empty_and_equal_sequences():
    (x,) = data.batches(data.Ragged([[], [1, 2]]), 2)
    assert x.values.tolist() == [[0, 0], [1, 2]] and x.values.dtype == np.int32 and x.lengths.tolist() == [0, 2]
    (x,) = data.batches(data.Ragged([[1.5], [2]]), 2)
    assert x.values.tolist() == [[1.5], [2]] and x.mask.all()


@pytest.mark.parametrize(
    ("make", "error", "text"),
    [
        (lambda: data.Ragged(["a cat", "a dog"]), ws.DTypeError, "token numbers"),
        (lambda: data.Ragged([np.ones((2, 3)), np.ones((2, 4))]), ws.ShapeError, r"sequence 1 has shape \(2, 4\)"),
        (lambda: data.Ragged([np.ones(2, np.uint8)], pad_value=-100), ws.ArgumentError, "uint8.*-100"),
        (lambda: data.batches(data.Ragged([]), 2), ws.ArgumentError, "no rows"),
        (lambda: data.batches(data.Ragged([[1], [1] * 9]), 2, buckets=[8]), ws.ShapeError, "row 1 has length 9"),
        (lambda: data.batches(data.Ragged([[1]]), 2, buckets=0), ws.ArgumentError, "at least 1"),
        (lambda: data.batches(np.ones((4, 2)), 2, buckets=2), ws.ArgumentError, "data.Ragged"),
        (lambda: data.batches(sequences(1000), 2), ws.ShapeError, r"^.{,400}data.Ragged"),
    ],
)
def test_bad_input_names_its_cause(make, error, text):
    with pytest.raises(error, match=text):
        make()


def test_the_trainer_weights_by_token_and_resumes_to_the_same_bits(tmp_path):
    rows = [[n % 5 for n in row] for row in sequences(22, longest=14)]
    labels = [[(n + 1) % 5 for n in row] for row in rows]

    def batches(rows=rows):
        return data.batches((rows, data.Ragged(labels, pad_value=-100)), 4, shuffle=True)

    def trainer(**options):
        return ws.Trainer(
            lambda model, x, y: nn.cross_entropy(model(x.values), y.values, axis=-1),
            device="interpreter",
            progress=False,
            **options,
        )

    start = ws.TrainState.create(nn.Embedding(5, 5), optim.adam(0.1))
    whole = nn.cross_entropy(start.model(np.concatenate(rows)), np.concatenate(labels))
    assert trainer().evaluate(start, batches())["loss"] == pytest.approx(float(whole), rel=1e-6)

    unbroken, _ = trainer().fit(start, batches(), max_steps=14)
    trainer(checkpoints=tmp_path, steps_per_call=3).fit(start, batches(), max_steps=8)
    with pytest.raises(ws.Error, match="contents"):
        trainer(checkpoints=tmp_path).fit(start, batches([row[::-1] for row in rows]), max_steps=14)
    resumed, _ = trainer(checkpoints=tmp_path).fit(start, batches(), max_steps=14)
    np.testing.assert_array_equal(resumed.model.weight, unbroken.model.weight)
