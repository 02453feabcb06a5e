import re
from pathlib import Path

import pytest

from wholestep import track
from wholestep._cli.train import example

VERSE = "the quick brown fox\njumps over the lazy dog\n"
BRIEF = "gpt --data text.txt --batch-size 1 --sample 0"


@pytest.fixture(autouse=True)
def _text(tmp_path):
    (tmp_path / "text.txt").write_text(VERSE * 4)


def validation_loss(output):
    (found,) = re.findall(r"^val loss: (\S+)$", output, re.MULTILINE)
    return float(found)


def test_it_prints_and_tracks_the_validation_loss_and_writes_a_sample(train):
    code, out, err = train(f"{BRIEF} --steps 1 --sample 3")
    assert (code, err) == (0, "")
    assert "176 characters of 28 kinds" in out and 2 < validation_loss(out) < 5
    assert re.search(r"^sample:\nt[a-z \n]{3}\n\Z", out, re.MULTILINE)
    run = track.get_run(re.search(r"^run: (\w+)", out, re.MULTILINE)[1])
    assert run.summary["val/loss"] == pytest.approx(validation_loss(out), abs=1e-4)


def test_a_resumed_run_ends_with_the_weights_of_an_unbroken_one(train):
    train(f"{BRIEF} --steps 2 --save whole.safetensors")
    train(f"{BRIEF} --steps 1 --checkpoint-dir saved")
    resumed = train(f"{BRIEF} --steps 2 --checkpoint-dir saved --eval-every 2 --save resumed.safetensors")
    assert "resuming from step 1" in resumed.out and "step 2  val loss" in resumed.out
    assert Path("whole.safetensors").read_bytes() == Path("resumed.safetensors").read_bytes()


def test_loaded_weights_go_on_with_their_own_characters_only(train):
    first = train(f"{BRIEF} --steps 1 --save gpt.safetensors")
    again = train(f"{BRIEF} --steps 1 --lr 0 --seed 1 --load gpt.safetensors")
    assert validation_loss(again.out) == validation_loss(first.out)
    Path("text.txt").write_text(VERSE.upper() * 4)
    code, _, err = train(f"{BRIEF} --steps 1 --load gpt.safetensors")
    assert code == 1 and "no token for 'T'" in err


@pytest.mark.parametrize(
    "options, message",
    [
        ("--data missing.txt", "no such file"),
        ("--data .", "Name a text file"),
        ("--data empty.txt", "has no text"),
        ("--save ./text.txt", "would replace the text"),
        ("--batch-size 100", "176 characters is too short"),
    ],
)
def test_bad_input_gets_one_message_before_training(train, options, message):
    Path("empty.txt").touch()
    code, out, err = train(f"{BRIEF} {options}")
    assert (code, out, err.count("\n")) == (1, "", 1) and message in err


def test_the_step_to_explain_has_the_default_sizes():
    _, (state, tokens, following) = example("gpt", "interpreter")
    assert tokens.shape == following.shape == (12, 64)
    assert (len(state.model.blocks), state.model.head.weight.shape) == (4, (65, 128))


@pytest.mark.slow
def test_it_learns_shakespeare_as_well_as_nanogpt(train, real_data):
    code, out, _ = train("gpt --device cpu --data", real_data / "text" / "tinyshakespeare.txt")
    assert code == 0 and validation_loss(out) <= 1.88
