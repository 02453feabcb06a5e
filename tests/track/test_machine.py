import gc
import importlib.metadata
import os
import plistlib
import shutil
import socket
import subprocess
import sys
import types

import psutil
import pytest

from tests.track.scripts import eventually
from wholestep import track
from wholestep.track import _gpus


def provenance(**options):
    track.start("test", monitor=False, **options).finish()
    return track.get_run("latest").provenance


def test_provenance_describes_this_process(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    facts = provenance()
    assert (facts["command"], facts["cwd"], facts["host"]) == (sys.orig_argv, os.getcwd(), socket.gethostname())
    assert facts["hardware"]["cores"] == psutil.cpu_count()
    for package in ("numpy", "ml-dtypes"):
        assert facts["packages"][package] == importlib.metadata.version(package)


def test_only_named_environment_variables_are_stored(monkeypatch):
    monkeypatch.setenv("NAMED", "yes")
    monkeypatch.setenv("UNNAMED", "not-for-the-record")
    assert provenance(env=["NAMED", "UNSET"])["env"] == {"NAMED": "yes", "UNSET": None}
    assert b"not-for-the-record" not in (track.get_run("latest").dir / "run.db").read_bytes()


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_the_commit_and_its_dirtiness_are_recorded(tmp_path, monkeypatch):
    def git(*words):
        options = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
        return subprocess.check_output(["git", *options, *words], text=True).strip()

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path.parent))
    assert provenance()["git"] is None
    git("init", "--initial-branch=trunk")
    (tmp_path / "train.py").write_text("one")
    git("add", "train.py")
    git("commit", "-m", "One")
    assert provenance()["git"] == {"commit": git("rev-parse", "HEAD"), "branch": "trunk", "dirty": False}
    (tmp_path / "train.py").write_text("changed")
    assert provenance()["git"]["dirty"]
    monkeypatch.setenv("PATH", "")
    assert provenance()["git"] is None


def sample(run, key):
    return eventually(lambda: track.get_run(run.id).metrics.get(f"system/{key}"))


def test_the_monitor_samples_the_machine_apart_from_the_training_steps():
    gc.collect()  # Freeing the garbage of earlier tests would change the memory between the two readings.
    with track.start("test", monitor=0.02) as run:
        assert sample(run, "process_memory_mb").last == pytest.approx(psutil.Process().memory_info().rss / 2**20, 0.2)
        for key in ("cpu_percent", "process_cpu_percent", "memory_percent", "disk_percent"):
            assert 0 <= sample(run, key).min <= sample(run, key).max <= 100
    record = track.get_run(run.id)
    assert (record.step, record.summary) == (None, {})
    earlier = record.history("system/cpu_percent").times
    with track.resume(run.id, monitor=0.02):
        eventually(lambda: sample(run, "cpu_percent").count > len(earlier))
    assert record.history("system/cpu_percent").times[: len(earlier)].tolist() == earlier.tolist()


def test_an_nvidia_gpu_is_sampled_for_what_it_offers(monkeypatch):
    def unsupported(*_):
        raise nvml.NVMLError

    nvml = types.SimpleNamespace(
        NVMLError=LookupError,
        NVML_TEMPERATURE_GPU=0,
        nvmlInit=lambda: None,
        nvmlShutdown=lambda: None,
        nvmlDeviceGetCount=lambda: 2,
        nvmlDeviceGetHandleByIndex=lambda index: index,
        nvmlDeviceGetName=lambda device: f"Card {device}",
        nvmlDeviceGetUtilizationRates=lambda device: types.SimpleNamespace(gpu=40 + device),
        nvmlDeviceGetMemoryInfo=lambda device: types.SimpleNamespace(used=3 << 20),
        nvmlDeviceGetPowerUsage=lambda device: 70_500,
        nvmlDeviceGetTemperature=unsupported,
    )
    monkeypatch.setitem(sys.modules, "pynvml", nvml)
    monkeypatch.setattr(_gpus, "sys", types.SimpleNamespace(platform="linux"))
    with track.start("test", monitor=0.02) as run:
        assert [sample(run, f"gpu1_{key}").last for key in ("percent", "memory_mb", "watts")] == [41, 3, 70.5]
    record = track.get_run(run.id)
    assert record.provenance["hardware"]["gpus"] == ["Card 0", "Card 1"]
    assert "system/gpu0_celsius" not in record.metrics


def test_the_other_sources_of_gpu_load_are_parsed(monkeypatch, tmp_path):
    load = {"Device Utilization %": 12, "In use system memory": 2 << 20}
    outputs = {
        "nvidia-smi": "NVIDIA T4, 93, 1024, [N/A], 61\n",
        "ioreg": plistlib.dumps([{"model": "Apple M2", "PerformanceStatistics": load}]).decode(),
    }
    monkeypatch.setattr(_gpus, "output_of", lambda program, *_: outputs.get(program))
    monkeypatch.setattr(_gpus, "_DRM", tmp_path)
    (card := tmp_path / "card0/device").mkdir(parents=True)
    (card / "gpu_busy_percent").write_text("55\n")
    (card / "mem_info_vram_used").write_text("1048576\n")
    assert _gpus._nvidia_smi() == [("NVIDIA T4", {"percent": 93, "memory_mb": 1024, "celsius": 61})]
    assert _gpus._apple() == [("Apple M2", {"percent": 12, "memory_mb": 2})]
    assert _gpus._amd() == [("AMD GPU", {"percent": 55, "memory_mb": 1})]
    outputs.clear()
    assert _gpus._nvidia_smi() == _gpus._apple() == []
