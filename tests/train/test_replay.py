"""Resuming within an epoch from sources that have no state_dict."""

import itertools
import json
import random

import numpy as np
import pytest

import wholestep as ws
from tests.train.problems import At, Recorder, echo_loss, number_state, numbers, quiet
from wholestep.train import _cursor, _folder

EXAMPLES = 16
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


class Drawn:
    """Each pass gives the numbers below EXAMPLES, one to a batch, in the order that `order()` returns."""

    def __init__(self, order):
        self.order = order

    def __iter__(self):
        yield from numbers(*self.order())


class SizedDrawn(Drawn):
    def __len__(self):
        return EXAMPLES


def seen(folder, source, stop=None, **length):
    callbacks = [recorder := Recorder(), *([At(stop, lambda loop: loop.stop())] if stop else [])]
    history = quiet(echo_loss, checkpoints=folder, callbacks=callbacks).fit(number_state(), source, **length)[1]
    return recorder.losses, history


def in_order():
    return range(EXAMPLES)


def by_numpy():
    return np.random.permutation(EXAMPLES)


def by_random():
    return random.sample(range(EXAMPLES), EXAMPLES)


@pytest.mark.parametrize("stop", [5, EXAMPLES, EXAMPLES + 5])
@pytest.mark.parametrize("order", [in_order, by_numpy, by_random])
def test_an_order_that_can_be_drawn_again_resumes_exactly(tmp_path, order, stop):
    def run(folder, seed, stop=None):
        random.seed(seed)
        np.random.seed(seed)
        return seen(folder, Drawn(order), stop, epochs=3)

    expected, history = run(None, 0)
    assert run(tmp_path, 0, stop)[0] == expected[:stop]
    assert run(tmp_path, 1) == (expected[stop:], history)


@pytest.mark.parametrize("own_generator", [False, True])
@pytest.mark.parametrize("stop", [5, EXAMPLES + 5])
def test_a_shuffling_pytorch_loader_resumes_exactly(tmp_path, torch, own_generator, stop):
    def run(folder, seed, stop=None):
        generator = torch.Generator().manual_seed(seed) if own_generator else None
        torch.manual_seed(seed)
        rows = torch.utils.data.TensorDataset(torch.arange(EXAMPLES, dtype=torch.float32))
        return seen(folder, torch.utils.data.DataLoader(rows, 1, shuffle=True, generator=generator), stop, epochs=3)[0]

    assert run(tmp_path, 0, stop) + run(tmp_path, 1) == run(None, 0)


FIRST_DIFFERS, LATER_DIFFERS = list(range(EXAMPLES))[::-1], [0, *range(EXAMPLES - 1, 0, -1)]


@pytest.mark.parametrize("order", [FIRST_DIFFERS, LATER_DIFFERS], ids=["the first batch differs", "a later one does"])
@pytest.mark.parametrize("form", [Drawn, SizedDrawn, lambda order: iter(Drawn(order)), lambda order: numbers(*order())])
def test_an_order_that_cannot_be_drawn_again_is_trained_on_whole(tmp_path, form, order):
    seen(tmp_path, form(in_order), 5, epochs=1)
    with pytest.warns(UserWarning, match="some examples may be repeated") as caught:
        assert seen(tmp_path, form(lambda: order), 8, epochs=1)[0] == order[:3]
    assert caught[0].filename == __file__
    assert seen(tmp_path, form(lambda: order), epochs=1)[0] == order[3:]


def test_an_epoch_that_starts_again_reports_the_mean_of_its_examples(tmp_path):
    seen(tmp_path, SizedDrawn(in_order), 5, epochs=1)
    with pytest.warns(UserWarning, match="repeated"):
        assert seen(tmp_path, SizedDrawn(lambda: FIRST_DIFFERS), epochs=1)[1][0]["train/loss"] == 7.5


def test_a_generator_that_goes_on_in_the_same_process_loses_no_batch(tmp_path):
    stream = iter(Drawn(in_order))
    first = seen(tmp_path, stream, max_steps=3)[0]
    with pytest.warns(UserWarning, match="cannot be brought back"):
        assert first + seen(tmp_path, stream, max_steps=6)[0] == list(range(6))


def test_an_endless_generator_goes_on_where_it_was(tmp_path):
    def run(superbatches):
        stream = (np.float32([number]) for number in itertools.count())
        return seen(tmp_path, stream, superbatches=superbatches, batches_per_superbatch=3)[0]

    assert run(2) + run(4) == list(range(12))


def test_a_generator_too_long_to_hold_is_refused_rather_than_skipped(tmp_path, monkeypatch):
    monkeypatch.setattr(_cursor, "_MAX_HELD_BYTES", 8)
    seen(tmp_path, iter(Drawn(in_order)), 9, epochs=1)
    with pytest.raises(ws.StateError, match='allow_changes="data"'):
        seen(tmp_path, iter(Drawn(lambda: LATER_DIFFERS)), epochs=1)
    trainer = quiet(echo_loss, checkpoints=tmp_path, callbacks=[recorder := Recorder()], allow_changes="data")
    trainer.fit(number_state(), iter(Drawn(lambda: LATER_DIFFERS)), epochs=1)
    assert recorder.losses == LATER_DIFFERS


def without_the_record_of_version_2(directory):
    [folder] = _folder.scan(directory)
    contents = _folder.read(folder)[1]
    position = {key: value for key, value in contents.trainer.items() if key not in ("replay", "experiment")}
    details = {"tags": [], "metrics": {}, "metadata": {}}
    _folder.supersede(_folder.write(directory, folder.step, contents._replace(trainer=position), details))
    assert "replay" not in json.loads((folder.path / "trainer.json").read_text())


@pytest.mark.parametrize("source", [Drawn(in_order), numbers(*in_order())], ids=["an iterable", "a list"])
def test_a_checkpoint_without_checksums_goes_on_in_a_fixed_order(tmp_path, source):
    seen(tmp_path, source, 5, epochs=1)
    without_the_record_of_version_2(tmp_path)
    assert seen(tmp_path, source, epochs=1)[0] == list(range(5, EXAMPLES))


def test_a_checkpoint_without_checksums_skips_nothing_of_a_shuffled_order(tmp_path):
    np.random.seed(0)
    seen(tmp_path, Drawn(by_numpy), 5, epochs=1)
    without_the_record_of_version_2(tmp_path)
    with pytest.warns(UserWarning, match="repeated"):
        assert sorted(seen(tmp_path, Drawn(by_numpy), epochs=1)[0]) == list(range(EXAMPLES))
