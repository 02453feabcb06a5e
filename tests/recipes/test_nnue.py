import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import wholestep as ws
from tests.data.reference_chess import WORKED_BYTES, features, random_records, unpack
from wholestep import nn
from wholestep.data import chess
from wholestep.recipes import nnue

RECORDS = random_records(60)


def as_array(records):
    return np.frombuffer(b"".join(records), np.uint32).reshape(-1, 8)


def network(hidden, buckets):
    ws.random.seed(1)
    biases = np.random.default_rng(0).uniform(-0.4, 0.4, hidden + buckets).astype(np.float32)
    changes = {"bias": ws.asarray(biases[:hidden]), "output.bias": ws.asarray(biases[hidden:])}
    return nn.replace(nnue.NNUE(hidden, buckets=buckets), changes)


def engine(content, hidden, buckets, record):
    """Centipawns, from the exported bytes and in integers."""
    table, bias, weights, offsets, _ = np.split(
        np.frombuffer(content, "<i2").astype(np.int64), np.cumsum([768 * hidden, hidden, 2 * hidden * buckets, buckets])
    )
    board = unpack(record)[0]
    bucket = (len(board) - 2) // math.ceil(32 / buckets)
    sums = np.concatenate([bias + table.reshape(768, hidden)[view].sum(axis=0) for view in features(board)])
    total = int(sums.clip(0, 255) ** 2 @ weights.reshape(buckets, -1)[bucket])
    return math.trunc((math.trunc(total / 255) + offsets[bucket]) * 400 / 16_320)


def centipawns(model, device):
    evaluate = ws.jit(lambda model, records: 400 * model(chess.decode(records)), device=device)
    return np.asarray(evaluate(model, as_array(RECORDS)))


def test_the_worked_positions_give_the_stated_targets():
    assert_allclose(nnue.target(chess.decode(as_array([WORKED_BYTES])), 0.75), [0.946459, 0.896199], atol=1e-6)


@pytest.mark.parametrize("buckets", [1, 5])
def test_an_engine_agrees_with_the_float_network_to_within_the_quantisation_error(buckets, device, tmp_path):
    model = network(16, buckets)
    nnue.export(tmp_path / "net.bin", model)
    scores = np.array([engine((tmp_path / "net.bin").read_bytes(), 16, buckets, record) for record in RECORDS])
    scales = {"features.weight": 255, "bias": 255, "output.weight": 64, "output.bias": 16_320}
    rounded = ws.tree.map_with_path(lambda path, x: ws.round(x * scales[path]) / scales[path], model)
    # With the weights rounded alike, only the engine's two truncations are left.
    assert_allclose(scores, centipawns(rounded, device), atol=1.03, rtol=0)
    exact = centipawns(model, device)
    assert np.abs(scores - exact).max() < 10 < exact.std() / 3


def test_the_usual_network_exports_to_the_stated_size(tmp_path):
    nnue.export(tmp_path / "net.bin", nnue.NNUE())
    content = (tmp_path / "net.bin").read_bytes()
    assert len(content) == 197_440
    assert content[2 * (771 * 128 + 1) :] == (b"bullet" * 11)[:62]


def test_weights_start_normal_by_fan_in_and_biases_at_zero():
    model = nnue.NNUE(256, buckets=8)
    assert np.std(np.asarray(model.features.weight[:768])) == pytest.approx(math.sqrt(2 / 768), rel=0.02)
    assert np.std(np.asarray(model.output.weight)) == pytest.approx(math.sqrt(2 / 512), rel=0.05)
    assert not np.any(np.asarray(model.bias)) and not np.any(np.asarray(model.output.bias))


def test_steps_follow_adamw_without_bias_correction_and_then_the_clamp(device, torch):
    model, wdl, rate, clamp = network(8, 3), 0.3, 0.02, 0.45
    weights = {
        path: torch.tensor(np.array(x), dtype=torch.float64, requires_grad=True)
        for path, x in ws.tree.leaves_with_path(model)
    }
    boards, scores, results = zip(*map(unpack, RECORDS), strict=True)
    inputs = torch.zeros(len(boards), 2, 769, dtype=torch.float64)
    for row, board in enumerate(boards):
        for side, view in enumerate(features(board)):
            inputs[row, side, view] = 1
    buckets = torch.tensor([(len(board) - 2) // 11 for board in boards])
    targets = wdl * torch.tensor(results) / 2 + (1 - wdl) * torch.sigmoid(torch.tensor(scores) / 400)
    moments = dict.fromkeys(weights, (0, 0))

    state = ws.TrainState.create(model, nnue.optimizer(rate, clamp=clamp))
    step = ws.Trainer(nnue.loss_fn(wdl), device=device).step
    for _ in range(3):
        hidden = (inputs @ weights["features.weight"] + weights["bias"]).clamp(0, 1).square().flatten(1)
        outputs = (hidden @ weights["output.weight"].T + weights["output.bias"])[range(len(boards)), buckets]
        expected = (outputs.sigmoid() - targets).square().mean()
        for (path, weight), grad in zip(
            weights.items(), torch.autograd.grad(expected, [*weights.values()]), strict=True
        ):
            mu, nu = moments[path] = 0.9 * moments[path][0] + 0.1 * grad, 0.999 * moments[path][1] + 0.001 * grad**2
            weight.data = (weight.data * (1 - 0.01 * rate) - rate * mu / (nu.sqrt() + 1e-8)).clamp(-clamp, clamp)
        state, loss = step(state, as_array(RECORDS))
        assert float(loss) == pytest.approx(expected.item(), rel=1e-4)
    for path, x in ws.tree.leaves_with_path(state.model):
        assert_allclose(x, weights[path].detach().numpy(), atol=5e-4, err_msg=path)
    assert np.abs(np.asarray(state.model.output.weight)).max() == pytest.approx(clamp)
    assert_array_equal(state.model.features.weight[768], 0)


@pytest.mark.parametrize(
    "options, rates",
    [
        ({}, {1: 1e-3, 18: 1e-3, 19: 1e-4, 36: 1e-4, 37: 1e-5}),
        ({"kind": "linear", "final": 2e-4, "superbatches": 4}, {1: 8e-4, 2: 6e-4, 4: 2e-4, 9: 2e-4}),
        ({"kind": "cosine", "superbatches": 6}, {2: 7.5e-4, 3: 5e-4, 4: 2.5e-4, 6: 0, 7: 0}),
    ],
)
def test_schedules_count_superbatches_from_one(options, rates):
    assert {number: nnue.schedule(**options)(7, number) for number in rates} == pytest.approx(rates)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nnue.NNUE(buckets=33),
        lambda: nnue.loss_fn(1.5),
        lambda: nnue.schedule("steps"),
        lambda: nnue.schedule(step=0),
        lambda: nnue.schedule(gamma=math.nan),
        lambda: nnue.optimizer(clamp=0),
    ],
)
def test_bad_settings_are_refused(make):
    with pytest.raises(ws.ArgumentError):
        make()
