"""Recurrent layers on padded sequences, against PyTorch's packed sequences."""

import numpy as np
import pytest

import wholestep as ws
from wholestep import nn


@pytest.mark.parametrize("kind", ["GRU", "LSTM"])
@pytest.mark.parametrize(("depth", "batch_first", "both_ways"), [(1, False, False), (2, True, True)])
def test_values_and_gradients_are_those_of_packed_sequences(kind, depth, batch_first, both_ways):
    torch = pytest.importorskip("torch")
    options = {"num_layers": depth, "batch_first": batch_first, "bidirectional": both_ways}
    layer, reference = getattr(nn, kind)(3, 4, **options), getattr(torch.nn, kind)(3, 4, **options)
    reference.load_state_dict({path: torch.tensor(np.array(x)) for path, x in ws.tree.leaves_with_path(layer)})
    rng, lengths = np.random.default_rng(0), np.array([2, 5, 1, 6])
    x = rng.normal(size=(4, 6, 3)).astype(np.float32)
    x[np.arange(6) >= lengths[:, None]] = [np.nan, np.inf, 1e30]
    x = x if batch_first else x.swapaxes(0, 1)
    starts = [rng.normal(size=(depth * (1 + both_ways), 4, 4)).astype(np.float32) for _ in range(1 + (kind == "LSTM"))]

    def loss(inputs, lengths):
        layer, x, starts = inputs
        results = ws.tree.leaves(layer(x, starts if kind == "LSTM" else starts[0], lengths=lengths))
        return sum(ws.sin(part + 1).sum() for part in results), results

    (_, results), grads = ws.jit(ws.value_and_grad(loss, has_aux=True))((layer, x, starts), lengths)

    inputs = [torch.tensor(part, requires_grad=True) for part in (x, *starts)]
    packed = torch.nn.utils.rnn.pack_padded_sequence(inputs[0], lengths, batch_first, enforce_sorted=False)
    output, final = reference(packed, tuple(inputs[1:]) if kind == "LSTM" else inputs[1])
    expected = [torch.nn.utils.rnn.pad_packed_sequence(output, batch_first)[0], *ws.tree.leaves(final)]
    sum(torch.sin(part + 1).sum() for part in expected).backward()
    expected += [getattr(reference, path).grad for path, _ in ws.tree.leaves_with_path(layer)]
    expected += [part.grad for part in inputs]
    for ours, theirs in zip([*results, *ws.tree.leaves(grads)], expected, strict=True):
        np.testing.assert_allclose(ours, theirs.detach(), rtol=1e-4, atol=1e-5, equal_nan=False)


def test_one_sequence_takes_one_length_and_an_empty_one_keeps_its_state():
    layer, x, start = nn.GRU(2, 3, bidirectional=True), ws.random.normal(ws.random.key(0), (5, 2)), ws.ones((2, 3))
    (output, final), (short, expected) = layer(x, start, lengths=3), layer(x[:3], start)
    np.testing.assert_allclose(output, np.pad(short, ((0, 2), (0, 0))), atol=1e-6)
    np.testing.assert_allclose(final, expected, atol=1e-6)
    output, final = layer(x, start, lengths=0)
    assert not output.any() and (final == 1).all()


@pytest.mark.parametrize("transform", [lambda f: f, ws.jit])
def test_bad_lengths_are_errors(transform):
    layer, x = nn.LSTM(2, 3), ws.ones((5, 2, 2))
    run = transform(lambda lengths: layer(x, lengths=lengths))
    for length in (6, -1, 2**32 + 1):
        with pytest.raises(ws.BoundsError, match=f"length {length}, but its input has 5 steps"):
            run(np.array([3, length]))
    with pytest.raises(ws.ShapeError, match="batch_first"):
        run(np.ones(5, int))
    with pytest.raises(ws.DTypeError, match="integer lengths"):
        run(np.ones(2))
