"""What a long compile shows, and what it leaves of the cycle collector's settings."""

import gc
import io
import sys
import threading

import numpy as np
import pytest

import wholestep as ws
from wholestep._backends.cpu.build import Build
from wholestep._base import progress


class Stream(io.StringIO):
    def __init__(self, is_terminal):
        super().__init__()
        self.is_terminal, self.written = is_terminal, threading.Event()

    def isatty(self):
        return self.is_terminal

    def flush(self):
        self.written.set()


@pytest.fixture
def shown(monkeypatch, tmp_path):
    monkeypatch.setenv("WHOLESTEP_CACHE", str(tmp_path))
    monkeypatch.setenv("TERM", "xterm")

    def compile_(stream, threshold_seconds, wait_seconds):
        image = Build.image
        monkeypatch.setattr(sys, "stderr", stream)
        monkeypatch.setattr(progress, "_SECONDS_BEFORE_SHOWING", threshold_seconds)
        monkeypatch.setattr(Build, "image", lambda self: (stream.written.wait(wait_seconds), image(self))[1])
        assert ws.jit(lambda x: x.sum(), device="cpu")(np.ones(3, np.float32)) == 3
        return stream.getvalue()

    return compile_


def test_a_long_compile_shows_one_line_on_a_terminal_and_erases_it(shown):
    text = shown(Stream(True), 0, 60)
    assert text.startswith("\r\x1b[2KCompiling, ") and "s: planning" in text
    assert text.endswith("\r\x1b[2K") and "\n" not in text


def test_a_short_compile_shows_nothing(shown):
    assert shown(Stream(True), 600, 0) == ""


def test_nothing_is_written_to_a_file(shown):
    assert shown(Stream(False), 0, 0.1) == ""


def test_the_collector_keeps_its_settings_even_if_tracing_fails():
    before = gc.get_threshold()
    ws.jit(lambda x: x + 1, device="cpu")(1.0)
    with pytest.raises(ZeroDivisionError):
        ws.jit(lambda x: 1 // 0)(1.0)
    assert gc.get_threshold() == before
