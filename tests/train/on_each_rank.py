"""Fits that test_ranks.py runs both alone and as an MPI job. None of them knows of ranks."""

import os
import pickle
import sys
from pathlib import Path

import numpy as np

import wholestep as ws
from tests.train.problems import At, Net, Recorder, loss_fn, points, quiet, shuffled
from wholestep import data, metrics, nn, optim


def outcome(trainer_options, state, batches, **options):
    trainer = quiet(callbacks=[recorder := Recorder()], **trainer_options)
    state, history = trainer.fit(state, batches, **options)
    return {"snapshot": state.to_snapshot(), "history": history, "losses": recorder.losses}


def clipped_state():
    optimizer = optim.chain(optim.clip_by_global_norm(0.3), optim.sgd(0.2, momentum=0.9))
    scores = {"accuracy": metrics.Accuracy(), "matrix": metrics.ConfusionMatrix(4)}
    return ws.TrainState.create(Net(), optimizer, metrics=scores)


def uneven(folder=None, **options):
    """Batches of 5, 5 and 1, so that shares differ and then some ranks have none."""
    options = options or {"epochs": 3}
    validation = data.batches(points(7, seed=1), 2)
    return outcome(
        {"checkpoints": folder, "device": "cpu"}, clipped_state(), shuffled(11, 5), validation=validation, **options
    )


def own_step():
    def step(state, x, y):
        loss, grads = ws.value_and_grad(lambda model: nn.cross_entropy(model(x), y))(state.model)
        return state.apply_gradients(grads), loss

    return outcome({"step": step, "steps_per_call": 2}, clipped_state(), shuffled(11, 5), epochs=1)


def batch_norm(folder):
    return outcome(
        {"checkpoints": folder},
        ws.TrainState.create(Net(dropout=0.25, norm=True), optim.sgd(0.1)),
        [points(6)],
        epochs=1,
    )


def half_precision():
    state = ws.TrainState.create(Net(norm=True), optim.sgd(0.1), dtype=ws.bfloat16)
    snapshot = outcome({}, state, [points(7)], epochs=1)["snapshot"]
    return {name: tensor.astype(np.float32) for name, tensor in snapshot["model"].items()}


def everything(folder):
    with ws.track.start("ranks", monitor=False) as run:
        ws.Trainer(loss_fn, run=run).fit(clipped_state(), [points()], epochs=2)
    return {
        "uneven": uneven(),
        "resumed": uneven(folder / "from-one"),
        "stopped": uneven(folder / "to-one", max_steps=4),
        "own_step": own_step(),
        "batch_norm": batch_norm(folder / "batch-norm"),
        "half_precision": half_precision(),
        "threads": ws.get_num_threads(),
    }


def bad_label(folder):
    x, y = points(8)
    quiet().fit(clipped_state(), [(x, y), (x, np.append(y[:-1], 77))], epochs=1)


def is_second():
    return os.environ.get("PMI_RANK", os.environ.get("PMIX_RANK")) == "1"


def fails_before_the_trainer(folder):
    if is_second():
        raise FileNotFoundError("no data on this host")
    quiet().fit(clipped_state(), [points()], epochs=1)


def more_batches_on_one_rank(folder):
    quiet().fit(clipped_state(), [points()] * (1 + is_second()), epochs=2)


def leaves_early(folder):
    def leave(loop):
        if is_second():
            sys.exit(0)

    quiet(callbacks=[At(1, leave)]).fit(clipped_state(), [points()], epochs=2)


def fails_on_all(folder):
    quiet(lambda model, x, y: model(x)).fit(clipped_state(), [points()], epochs=1)


def fails_on_all_before_the_trainer(folder):
    from mpi4py import MPI

    MPI.COMM_WORLD.Barrier()
    raise FileNotFoundError("no data anywhere")


def exits_before_the_trainer(folder):
    if is_second():
        sys.exit(0)
    quiet().fit(clipped_state(), [points()], epochs=1)


def exits_after_starting_mpi(folder):
    from mpi4py import MPI

    if MPI.COMM_WORLD.rank == 1:
        sys.exit("no data on this host")
    quiet().fit(clipped_state(), [points()], epochs=1)


def exits_between_fits(folder):
    for _ in range(2):
        quiet().fit(clipped_state(), [points()], epochs=1)
        if is_second():
            sys.exit(0)


def sweep(folder):
    rate = 0.001 if is_second() else 0.3
    with ws.track.start("sweep", params={"rate": rate}, monitor=False) as run:
        quiet(run=run).fit(ws.TrainState.create(Net(), optim.sgd(rate)), [points()], epochs=2)
    sys.exit(0)


if __name__ == "__main__":
    result = globals()[sys.argv[1]](folder := Path(sys.argv[2]))
    from mpi4py import MPI

    (folder / f"{MPI.COMM_WORLD.rank}.pickle").write_bytes(pickle.dumps(result))
