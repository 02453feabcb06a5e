"""Reading the sizes of the data caches, and what the schedules make of them."""

import dataclasses
import shutil
import subprocess
import sys

import pytest

from tests.cpu.programs import AVX2, assert_exact, lowered, small_integers, with_gradients
from wholestep import nn
from wholestep._backends.cpu import backend, caches
from wholestep._backends.cpu.build import Build
from wholestep._backends.cpu.caches import Caches
from wholestep._backends.cpu.processor import host

KIB, MIB = 2**10, 2**20
TINY, APPLE = Caches(8 * KIB, 16 * KIB, 2), Caches(128 * KIB, 3 * MIB)


def sysfs(folder, l1="48K", l2="2048K", l1_map="00000003", l2_map="00000003", ways="12"):
    rows = [("1", "Data", l1, l1_map), ("1", "Instruction", "32K", l1_map), ("2", "Unified", l2, l2_map)]
    for number, row in enumerate([*rows, ("3", "Unified", "36864K", "ffffffff")]):
        (index := folder / f"index{number}").mkdir()
        for name, text in zip(
            ["level", "type", "size", "shared_cpu_map", "ways_of_associativity"], [*row, ways], strict=True
        ):
            if text is not None:
                (index / name).write_text(text + "\n")
    return folder


@pytest.mark.parametrize(
    "files, expected",
    [
        ({}, Caches(48 * KIB, 2 * MIB, 12)),  # two threads of one core do not halve its cache
        ({"l1_map": "00000000,00000001", "l2_map": "00000003,00000003"}, Caches(48 * KIB, 512 * KIB, 12)),
        ({"ways": None}, Caches(48 * KIB, 2 * MIB, 8)),
        ({"ways": "0"}, Caches(48 * KIB, 2 * MIB, 8)),
        ({"l2": None}, Caches()),
        ({"l1": "0K", "l2": "0K"}, Caches()),
    ],
)
def test_linux_gives_the_share_of_one_core_or_else_the_defaults(tmp_path, files, expected):
    assert caches.from_sysfs(sysfs(tmp_path, **files)) == expected


def test_a_system_that_lists_no_caches_gets_the_defaults(tmp_path):
    assert caches.from_sysfs(tmp_path / "absent") == caches.from_sysctl(lambda name: 0) == Caches()


def test_macos_gives_the_share_of_one_performance_core():
    m1 = {"l1dcachesize": 128 * KIB, "l2cachesize": 12 * MIB, "cpusperl2": 4, "logicalcpu": 4, "physicalcpu": 4}
    names = {"hw.l1dcachesize": 64 * KIB, "hw.l2cachesize": 4 * MIB}
    assert caches.from_sysctl(lambda name: names.get(name, 0)) == Caches(64 * KIB, 4 * MIB)
    names |= {f"hw.perflevel0.{name}": value for name, value in m1.items()}
    assert caches.from_sysctl(lambda name: names.get(name, 0)) == APPLE


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("lscpu"), reason="needs lscpu")
def test_the_host_agrees_with_lscpu():
    listed = subprocess.run(
        ["lscpu", "--bytes", "--caches=NAME,ONE-SIZE"], capture_output=True, text=True
    ).stdout.split()
    if "L1d" not in listed:
        pytest.skip("lscpu lists no caches")
    assert host().caches.l1_bytes == int(listed[listed.index("L1d") + 1])


def network(x, filters, weights):
    return nn.relu(nn.conv2d(x, filters, padding=1)).reshape(len(x), -1) @ weights.T


# The convolution is too small for Winograd's algorithm on any processor, so its results are exact.
ARGUMENTS = small_integers(64, 6, 12, 12), small_integers(16, 6, 3, 3), small_integers(40, 16 * 144)


def test_schedules_follow_the_sizes():
    program = lowered(with_gradients(network), *ARGUMENTS)
    processors = [dataclasses.replace(AVX2, caches=sizes) for sizes in (TINY, Caches(), APPLE)]
    assert len({Build(program.graph, program.donated, processor).module.source for processor in processors}) == 3


@pytest.mark.parametrize("sizes", [TINY, APPLE])
def test_results_are_right_for_any_sizes(sizes):
    assert_exact(with_gradients(network), *ARGUMENTS, processor=dataclasses.replace(host(), caches=sizes))


def test_code_for_other_sizes_is_not_taken_from_the_disk_cache(monkeypatch):
    built, image = [], Build.image
    monkeypatch.setattr(Build, "image", lambda self: built.append(self) or image(self))
    program = lowered(lambda x: x * 3 - 41, small_integers(7))
    for sizes in (TINY, APPLE, TINY):
        backend.CpuBackend(dataclasses.replace(host(), caches=sizes)).compile(program.graph, program.donated)
    assert len(built) == 2
