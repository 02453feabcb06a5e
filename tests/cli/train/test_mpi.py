import signal

import pytest
from numpy.testing import assert_allclose

import wholestep as ws
from tests.cli.train.commands import COMMAND, epochs_in
from tests.train import mpi
from wholestep import track


@pytest.fixture(scope="module", autouse=True)
def _mpi4py(optional_import):
    optional_import("mpi4py")


def test_two_ranks_give_the_one_rank_cnn_losses(train, digits):
    options = "--device cpu --batch-size 16 --epochs 3"
    alone = train(f"cnn {options} --name alone --save alone").out
    code, output = mpi.run(2, *COMMAND, "cnn", "--data", digits, *options.split(), "--name", "two", "--save", "two")
    assert code == 0, output
    assert output.count("parameters, on cpu, 2 ranks") == 1
    assert_allclose(epochs_in(output), epochs_in(alone), atol=2e-5)
    losses = {run.name: run.history("train/loss").values for run in track.runs()}
    assert (len(track.runs()), len(losses["two"])) == (2, 12)
    assert_allclose(losses["two"], losses["alone"], rtol=1e-5)
    for name, tensor in ws.load("two").items():
        assert_allclose(tensor, ws.load("alone")[name], atol=1e-5)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_killed_rank_ends_the_job(digits, tmp_path, number):
    options = ["--data", digits, "--device", "interpreter", "--epochs", 10**6, "--checkpoint-every", 10**6]
    with mpi.launched(2, *COMMAND, "linear", *options, "--checkpoint-dir", tmp_path) as job:
        assert any(line.startswith("   2 train loss") for line in job.stdout)
        (second,) = [p for p in job.children(recursive=True) if p.environ().get("PMI_RANK") == "1"]
        second.send_signal(number)
        job.communicate(timeout=600)
    assert job.returncode != 0
    assert len(ws.Checkpoints(tmp_path).steps()) == (number == signal.SIGTERM)
    assert [run.status for run in track.runs()] == ["killed" if number == signal.SIGTERM else "crashed"]


def test_a_mistake_that_only_rank_0_can_see_ends_the_job_with_its_message(digits, tmp_path):
    code, output = mpi.run(2, *COMMAND, "linear", "--data", digits, "--save", tmp_path / "absent" / "w")
    assert code != 0
    assert output.count("error: ") == output.count("error: Cannot write --save") == 1
    assert "Traceback" not in output


def test_a_mistake_that_every_rank_sees_is_printed_once(digits):
    code, output = mpi.run(2, *COMMAND, "linear", "--data", digits, "--checkpoint-every", 5)
    assert code != 0
    assert output.count("error: ") == output.count("error: --checkpoint-every needs") == 1
