import argparse
import contextlib
import json
import shlex
import shutil
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest

from wholestep import track
from wholestep.track._secrets import redact_command, redact_settings

RANDOM = "9f8e7d6c5b4a39281706f5e4d3c2b1a0"


def stored_bytes(run):
    return b"".join(path.read_bytes() for path in run.dir.rglob("*") if path.is_file())


@pytest.mark.parametrize(
    "template",
    [
        *("--hf-token {}", "--hf_token={}", "--hfToken {}", "-token {}", "--HF-TOKEN {}", "--hf-tok {}"),
        *("--password {}", "--db.passwd={}", "--pass {}", "--passphrase {}", "--client-secret {}", "--credentials {}"),
        *("--api-key {}", "--apikey={}", "--wandb_key {}", "--aws-secret-access-key {}", "--use_auth_token {}"),
        *("hub.token={}", "+wandb.api_key={}", "PGPASSWORD={}", "--set DATA.API_KEY {}", "--env=HF_TOKEN={}"),
        *("postgres://user:{}@host:5432/db", "--db=redis://:{}@host", "https://{}@host/repo.git", "-u me:{}"),
        *("'https://host/a?x=1&access_token={}&y=2'", "'https://host/a?X-Amz-Signature={}'", "'s3://a?sv=1&sig={}'"),
        *("--db user:{}@db.example:5432", "'host=db password={} user=me'", "'Server=db;Pwd={};Uid=me'"),
        *("-H 'Authorization: Bearer {}'", "-H 'X-Api-Key: {}'", """--config '{{"a": 1, "token": "{}"}}'"""),
        *("-c 'login(token=\"{}\")'", "--run 'tool --password {} --fast'", "https://hooks.slack.com/services/{}"),
    ],
)
def test_a_secret_is_redacted_in_every_spelling_and_the_rest_is_kept(template):
    def command(secret):
        return ["python", "train.py", *shlex.split(template.format(secret)), "--lr", "0.1"]

    assert redact_command(command("swordfish")) == command("[redacted]")
    assert redact_command(command("[redacted]")) == command("[redacted]")


@pytest.mark.parametrize(
    "arguments",
    [
        ["--password", "123456"],
        ["--password", "-p@ss word"],
        ["--password=a b&c;d=e"],
        ["postgres://me:p@ss/w#rd@host/db"],
        [f"https://{RANDOM}:x-oauth-basic@host/repo"],
        ["--api-keys", "ss word", "123456"],
        [f"https://host/file?Signature={RANDOM}"],
        ["--key", RANDOM],
        ["--groq-key", RANDOM],
        [f"HF_TOKEN_WRITE={RANDOM}"],
        ["-t", f"hf_{RANDOM}"],
        [f"sk-proj-{RANDOM}"],
    ],
)
def test_no_part_of_an_awkward_secret_is_left(arguments):
    text = " ".join(redact_command(arguments))
    assert not any(part in text for part in ("123456", "ss word", "b&c", "d=e", "ss/w", "#rd", RANDOM)), text


@pytest.mark.parametrize(
    "options",
    [
        "--max-tokens 512 --max_new_tokens=64 --tokenizer gpt2 --tokens-per-batch 4096 --max-token 8 --token 50256",
        "--pad-token '<pad>' --eos_token=END --mask-token MASK --token-file /run/token --token-dropout 0.1",
        "--key val/loss --sort-key length --num-keys 4 --key-dim 64 --keypoints 17 --monkey yes --bypass all",
        "--pass 2 --two-pass data.csv --no-password data.csv --use-auth-token --epochs 3 --auth false --author me",
        f"--revision {RANDOM} --resume runs/{RANDOM}/last.ckpt --model sk-learn-forest-with-a-long-name-v2",
        "https://host:8080/@me/data?rev=3 ssh://git@host/repo git@host:me/repo.git image:v1@sha256:ab12 me@a.example",
        "--signature serving_default --sig 1e-3 --low-pass butterworth --space-token '|'",
        "token data.txt --prompt 'The next token: a word' --secret-sharing shamir",
    ],
)
def test_ordinary_options_are_left_alone(options):
    assert redact_command(shlex.split(options)) == shlex.split(options)


def test_settings_are_redacted_by_their_keys_at_any_depth():
    plain = {"max_tokens": 512, "eos_token": "</s>", "hf_token": None, "use_auth_token": True, "key": "loss"}
    assert redact_settings(plain) == plain

    def settings(secret):
        hub = {"token": secret, "url": f"https://me:{secret}@host"}
        return {"hub": hub, "api_keys": [secret], "credentials": {"x": secret}, "extra": ["--password", secret]}

    assert redact_settings(settings("swordfish")) == settings("[redacted]")


def test_a_run_stores_no_secret_from_its_command_environment_parameters_or_error(tmp_path, monkeypatch):
    monkeypatch.setenv("SERVICE_TOKEN", "from-env-1")
    monkeypatch.setenv("DATABASE_URL", "postgres://me:in-url-2@host/db")
    (tmp_path / "train.py").write_text("""
import argparse, os, subprocess, sys
from wholestep import track
parser = argparse.ArgumentParser()
for option in ("--hf-token", "--max-tokens", "-k"):
    parser.add_argument(option)
args = parser.parse_args()
with track.start("test", params=args, env=["SERVICE_TOKEN", "DATABASE_URL"]):
    try:
        subprocess.run([sys.executable, "-c", "1 / 0", "--password", "in-" + "child-4"], check=True)
    except subprocess.CalledProcessError:
        raise ValueError(f"{args.hf_token} and {os.environ['SERVICE_TOKEN']} were refused")
""")
    options = ["--hf-token", "on-line-3", "--max-tokens", "512", "-k", "from-env-1"]
    subprocess.run([sys.executable, tmp_path / "train.py", *options], capture_output=True)
    record = track.get_run("latest")
    assert record.provenance["command"][2:] == ["--hf-token", "[redacted]", "--max-tokens", "512", "-k", "[redacted]"]
    assert record.params == {"hf_token": "[redacted]", "max_tokens": "512", "k": "[redacted]"}
    assert record.error.endswith("ValueError: [redacted] and [redacted] were refused")
    for secret in (b"from-env-1", b"in-url-2", b"on-line-3", b"in-child-4"):
        assert secret not in stored_bytes(record)


def test_the_callers_own_values_are_not_changed():
    args = argparse.Namespace(hub={"token": "swordfish"})
    with track.start("test", monitor=False) as run:
        run.set_params(args)
    assert (args.hub["token"], b"swordfish" in stored_bytes(run)) == ("swordfish", False)


def test_a_version_1_runs_secrets_are_not_shown_and_resuming_erases_them(tmp_path, monkeypatch):
    home = shutil.copytree(Path(__file__).parent / "format_v1", tmp_path / "home")
    monkeypatch.setenv("WHOLESTEP_HOME", str(home))
    facts = track.get_run("base").provenance
    facts |= {"command": ["train.py", "--hf-token", "sword4fish"], "env": {"API_KEY": "sword4fish"}}
    error = "ValueError: sword4fish is not valid for https://me:sword4fish@host"
    info = {"provenance": [facts], "params": {"password": "sword4fish", "lr": 1}, "error": error}
    with contextlib.closing(sqlite3.connect(home / "runs/base0001/run.db", isolation_level=None)) as db:
        db.executemany("REPLACE INTO info VALUES (?, ?)", [(key, json.dumps(value)) for key, value in info.items()])
    record = track.get_run("base")
    assert "sword4fish" not in repr(vars(record)) and b"sword4fish" in stored_bytes(record)
    assert record.params == {"password": "[redacted]", "lr": 1}
    track.resume("base", monitor=False).finish()
    assert b"sword4fish" not in stored_bytes(record)
    if sys.platform != "win32":  # where access follows the folder's own list, not these bits
        assert [path.stat().st_mode & 0o077 for path in (home / "runs", record.dir, record.dir / "run.db")] == [0, 0, 0]
