import os
import re
import sys
from pathlib import Path

import numpy as np
import pytest

import wholestep as ws
from tests.data.reference_chess import as_text, is_valid, random_records
from wholestep import track
from wholestep._cli.app import main
from wholestep._cli.train import example
from wholestep.data import chess
from wholestep.recipes import nnue as recipe

SMALL = "--hidden 4 --batch-size 32 --batches-per-superbatch 3 --device interpreter"
LINE = re.compile(r"^superbatch (\d+)/\d+  loss: (\S+)(?:  val loss: (\S+))?  [\d,]+ positions/s  \S+ left$", re.M)


@pytest.fixture
def nnue(monkeypatch, capsys, tmp_path):
    """Runs the command in a folder with a.bf, b.bf and c.txt, and returns its exit status and all that it printed."""
    monkeypatch.chdir(tmp_path)
    records = random_records(120)
    Path("a.bf").write_bytes(b"".join(records[:50]))
    Path("b.bf").write_bytes(b"".join(records[50:80]))
    Path("c.txt").write_text("".join(as_text(record, i % 2) for i, record in enumerate(records[80:])))

    def run(line, *, defaults=SMALL):
        monkeypatch.setattr(sys, "argv", ["wholestep", "train", "nnue", *defaults.split(), *line.split()])
        with pytest.raises(SystemExit) as exit:
            main()
        return exit.value.code, "".join(capsys.readouterr())

    return run


def test_it_reports_tracks_and_exports(nnue):
    code, out = nnue("--data b.bf c.txt --validation a.bf --superbatches 2 --lr-step 1 --buckets 2 --export n --save w")
    assert code == 0
    assert "70 positions in 2 files, and 50 for validation" in out  # in uneven batches, of 32 and 18
    numbers, losses, validation = np.array(LINE.findall(out), float).T
    assert numbers.tolist() == [1, 2]
    model = ws.load("w", like=recipe.NNUE(4, buckets=2))
    assert validation[-1] == pytest.approx(float(recipe.loss_fn()(model, chess.load("a.bf").read())), abs=1e-6)
    recipe.export("again", model)
    assert Path("n").read_bytes() == Path("again").read_bytes()
    (run,) = track.runs()
    assert (run.status, run.params["data"], run.params["buckets"]) == ("finished", ["b.bf", "c.txt"], 2)
    assert run.history("train/loss_avg").values == pytest.approx(losses, abs=1e-6)
    assert run.summary["train/learning_rate"] == pytest.approx(1e-4)
    assert run.summary["perf/positions_per_sec"] > 0
    assert track.get_artifact("nnue:latest").file().read_bytes() == Path("w").read_bytes()


@pytest.mark.parametrize("files", ["--data a.bf --data b.bf", "--data=a.bf b.bf", "--data a.bf b.bf"])
def test_each_option_takes_the_files_that_follow_it(nnue, files):
    out = nnue(f"--validation c.txt a.bf {files} --superbatches 1")[1]
    assert "80 positions in 2 files, and 90 for validation" in out


def test_resuming_gives_the_bits_of_an_unbroken_run_even_if_the_files_have_moved(nnue):
    nnue("--data a.bf b.bf --lr-step 2 --superbatches 3 --save unbroken --no-track")
    nnue("--data a.bf b.bf --lr-step 2 --superbatches 1 --checkpoint-dir ckpt")
    os.rename("a.bf", "moved.bf")
    out = nnue("--data moved.bf b.bf --lr-step 2 --superbatches 3 --checkpoint-dir ckpt --save resumed")[1]
    assert [number for number, *_ in LINE.findall(out)] == ["2", "3"]
    assert Path("resumed").read_bytes() == Path("unbroken").read_bytes()
    (run,) = track.runs()
    assert run.history("train/loss").steps.tolist() == list(range(1, 10))


def test_a_file_mended_as_the_error_advises_lets_training_resume(nnue):
    sound = Path("a.bf").read_bytes() * 200
    line = "--data big.bf --checkpoint-dir ckpt --no-track --superbatches"
    Path("big.bf").write_bytes(sound)
    nnue(f"{line} 1")
    Path("big.bf").write_bytes(sound[:-32] + bytes(32))
    assert re.search("record 9999 .* write a valid record over that one", nnue(f"{line} 2")[1])
    Path("big.bf").write_bytes(sound[:-32] + sound[:32])
    assert [number for number, *_ in LINE.findall(nnue(f"{line} 2 --export net")[1])] == ["2"]
    recipe.export("again", ws.Checkpoints("ckpt").load_weights(like=recipe.NNUE(4)))
    assert Path("again").read_bytes() == Path("net").read_bytes()


def test_a_finished_checkpoint_can_be_exported_and_other_settings_are_refused(nnue):
    nnue("--data a.bf --superbatches 1 --checkpoint-dir ckpt --export first")
    assert nnue("--data a.bf --superbatches 1 --checkpoint-dir ckpt --export second")[0] == 0
    assert Path("first").read_bytes() == Path("second").read_bytes()
    code, out = nnue("--data b.bf --wdl 0.5 --superbatches 2 --checkpoint-dir ckpt")
    assert code == 1 and "--data was a.bf" in out and "--wdl was 0.75, and is now 0.5" in out


def test_an_export_that_overflows_names_the_tensor_and_loses_no_training(nnue):
    ws.save("large", ws.nn.replace(recipe.NNUE(4), "output.bias", ws.asarray([2.5])))
    Path("net.safetensors").write_text("mine")
    line = "--data a.bf --superbatches 1 --load large --clamp 3 --no-track"
    code, out = nnue(f"{line} --export net")
    assert code == 1 and "output.bias[0]" in out and "net.2.safetensors" in out
    nnue(f"{line} --save expected")
    assert Path("net.2.safetensors").read_bytes() == Path("expected").read_bytes()
    assert Path("net.safetensors").read_text() == "mine" and not Path("net").exists()


@pytest.mark.parametrize(
    "line, message",
    [
        ("--data missing.bf", "missing.bf"),
        ("--data cut.bf", "cut.bf, record 1 "),
        ("--data a.bf --validation bad.txt", "bad.txt, line 2"),
        ("--data a.bf --export no/net.bin", "there is no folder"),
        ("--data a.bf --superbatches 1 --lr-schedule linear", "would learn nothing"),
        ("--data a.bf --export a.bf", "would replace a file of positions"),
        ("--data a.bf --validation b.bf --save ./b.bf", "--save b.bf would replace a file of positions"),
        ("--data a.bf --save net --export net", "--export net would replace the weights"),
        ("--data a.bf --load cut.bf --export cut.bf", "would replace the weights in cut.bf"),
        ("--data a.bf --validation deep.bf", "deep.bf, record 10000 "),
        ("--data a.bf --lr-gamma inf", "gamma=inf"),
        ("--data a.bf --wdl 2", "--wdl"),
        ("--data a.bf --hidden 4 b.bf", "b.bf"),
    ],
)
def test_bad_input_is_refused_before_training(nnue, line, message):
    Path("cut.bf").write_bytes(Path("a.bf").read_bytes()[:40])
    Path("deep.bf").write_bytes(Path("a.bf").read_bytes() * 200 + bytes(32))
    Path("bad.txt").write_text("\n8/8 w | 1 | 1.0\n")
    code, out = nnue(f"{line} --superbatches 1")
    assert code != 0 and message in out
    assert track.runs() == []


def test_the_example_for_explain_holds_valid_records():
    _, (_, records) = example("nnue", "interpreter")
    assert records.shape == (16_384, 8) and is_valid(records[0].tobytes())


def test_real_positions_are_learnt(nnue, real_data):
    content = (real_data / "chess/positions.bf").read_bytes()
    Path("first.bf").write_bytes(content[: 14_000 * 32])
    Path("rest.bf").write_bytes(content[14_000 * 32 :])
    sizes = "--hidden 32 --batch-size 1024 --batches-per-superbatch 400 --device cpu"
    out = nnue("--data first.bf --validation rest.bf --wdl 0 --superbatches 1", defaults=sizes)[1]
    assert float(LINE.search(out)[3]) < 0.065


def test_an_export_replaces_an_export_and_nothing_else(nnue):
    for hidden in (4, 8):
        assert nnue(f"--data a.bf --superbatches 1 --hidden {hidden} --export net")[0] == 0
    before = Path("b.bf").read_bytes()
    code, out = nnue("--data a.bf --superbatches 1 --export b.bf")
    assert (code, Path("b.bf").read_bytes()) == (1, before)
    assert "would replace a file that is not an exported network" in out
