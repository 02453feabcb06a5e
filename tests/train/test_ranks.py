import pickle
import re
import sys
import types

import pytest
from numpy.testing import assert_allclose, assert_equal

import wholestep as ws
from tests.train import mpi, on_each_rank
from tests.train.problems import quiet
from wholestep._base.cores import usable_cores
from wholestep.train import _devices, _ranks

SCRIPT = [sys.executable, "-m", on_each_rank.__name__]
RANKS = 3


@pytest.fixture(scope="module", autouse=True)
def _mpi4py(optional_import):
    optional_import("mpi4py")


def assert_close(outcome, expected, first_step=0):
    assert_allclose(outcome["losses"], expected["losses"][first_step:], rtol=1e-5)
    for part in ("history", "snapshot"):
        ours, theirs = (dict(ws.tree.flatten_with_path(o[part])[0]) for o in (outcome, expected))
        assert ours.keys() == theirs.keys()
        for path in ours.keys() - {"schema"}:
            assert_allclose(ours[path], theirs[path], rtol=1e-4, atol=1e-6, err_msg=path)


def test_ranks_train_together_as_one_process_does_alone(tmp_path):
    """One job runs every case, since starting it is most of the cost."""
    on_each_rank.uneven(tmp_path / "from-one", max_steps=4)
    code, output = mpi.run(RANKS, *SCRIPT, "everything", tmp_path)
    assert code == 0, output
    ranks = [pickle.loads((tmp_path / f"{rank}.pickle").read_bytes()) for rank in range(RANKS)]

    alone = on_each_rank.uneven()
    assert_close(ranks[0]["uneven"], alone)
    assert_close(ranks[0]["own_step"], on_each_rank.own_step())
    assert_close(ranks[0]["resumed"], alone, first_step=4)
    assert_close(on_each_rank.uneven(tmp_path / "to-one"), alone, first_step=4)

    assert_close(ranks[0]["batch_norm"], on_each_rank.batch_norm(tmp_path / "batch-norm-alone"))
    for rank in ranks[1:]:
        assert_equal(rank, ranks[0])

    assert [line.split()[:2] for line in output.splitlines()] == [["epoch", "1/2"], ["epoch", "2/2"], ["2", "steps"]]
    assert [list(run.history("train/loss").steps) for run in ws.track.runs()] == [[1, 2]]
    assert ranks[0]["threads"] <= usable_cores(RANKS)


@pytest.mark.parametrize(
    "case, error",
    [
        ("bad_label", "BoundsError: .*77"),
        ("fails_before_the_trainer", "FileNotFoundError: no data on this host"),
        ("more_batches_on_one_rank", "different data after step 1.* 0 on rank 0, 24 on rank 1"),
        ("fails_on_all", "ShapeError: .*must be a scalar"),
        ("fails_on_all_before_the_trainer", "FileNotFoundError: no data anywhere"),
        ("sweep", r"0\.3.* on rank 0, .*0\.001.* on rank 1.*WHOLESTEP_INDEPENDENT=1"),
        ("leaves_early", "Rank 1 has exited while the others need it"),
        ("exits_before_the_trainer", "A rank has exited without making a Trainer"),
        ("exits_after_starting_mpi", "Rank 1 has exited without making a Trainer"),
        ("exits_between_fits", "Rank 0 is about to fit, but rank 1 is about to exit"),
    ],
)
def test_a_rank_that_fails_or_exits_ends_the_job_with_one_message(tmp_path, case, error):
    code, output = mpi.run(2, *SCRIPT, case, tmp_path)
    assert code != 0
    assert len(re.findall(error, output)) == 1, output
    assert not list(tmp_path.glob("*.pickle"))


def test_independent_processes_train_and_record_their_own_experiments(tmp_path):
    assert mpi.run(2, *SCRIPT, "sweep", tmp_path, WHOLESTEP_INDEPENDENT="1") == (0, "")
    losses = {run.params["rate"]: list(run.history("train/loss").values) for run in ws.track.runs()}
    assert losses[0.3][0] == losses[0.001][0]
    assert losses[0.3][1] < losses[0.001][1]


def test_a_setting_for_independence_that_could_mean_either_is_refused(monkeypatch):
    monkeypatch.setenv("PMI_SIZE", "2")
    monkeypatch.setenv("WHOLESTEP_INDEPENDENT", "ranks")
    monkeypatch.setattr(_ranks, "_joined", None)
    with pytest.raises(ws.ArgumentError, match="WHOLESTEP_INDEPENDENT is 1 for"):
        quiet()


@pytest.mark.parametrize("variable", ["PMI_SIZE", "OMPI_COMM_WORLD_SIZE"])
@pytest.mark.parametrize(
    "mpi4py, message",
    [
        (None, r"one of 4 MPI ranks.*pip install 'wholestep\[mpi\]'"),
        (types.SimpleNamespace(MPI=types.SimpleNamespace(COMM_WORLD=types.SimpleNamespace(size=1))), "MPI sees 1"),
    ],
    ids=["no mpi4py", "another library's launcher"],
)
def test_ranks_that_cannot_talk_refuse_to_train_copies(monkeypatch, variable, mpi4py, message):
    monkeypatch.setenv(variable, "4")
    monkeypatch.setitem(sys.modules, "mpi4py", mpi4py)
    monkeypatch.setattr(_ranks, "_joined", None)
    with pytest.raises(ws.DeviceError, match=f"{message}.*WHOLESTEP_INDEPENDENT=1"):
        quiet()


@pytest.mark.parametrize("asked, chosen", [("auto", [0, 1, 0]), ("CUDA", [0, 1, 0]), ("cuda:0", [0, 0, 0])])
def test_the_ranks_of_a_host_take_its_gpus_in_turn(monkeypatch, asked, chosen):
    def backend(name):
        return types.SimpleNamespace(name=_devices.devices.canonical_name(name).replace("auto", "cuda:0"))

    monkeypatch.setattr("wholestep._backends.cuda.backend.device_count", lambda: 2)
    monkeypatch.setattr(_devices.devices, "backend", backend)
    names = [_devices.training_device(asked, types.SimpleNamespace(local_rank=rank)) for rank in range(3)]
    assert names == [f"cuda:{number}" for number in chosen]
