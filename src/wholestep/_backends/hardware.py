"""Which makers' GPUs a Linux machine has, found without any driver or optional package."""

import contextlib
from pathlib import Path

_ROOT = Path("/")
_MAKERS = {0x10DE: "NVIDIA", 0x1002: "AMD", 0x8086: "Intel"}  # by PCI vendor id
_DISPLAY_CONTROLLER = 0x03  # a PCI base class, which compute-only GPUs have too
# A sandbox may hide the PCI bus, and Windows Subsystem for Linux has none.
_NVIDIA_FILES = ("dev/nvidia[0-9]*", "usr/lib/wsl/lib/libcuda.so*")


def gpu_makers() -> set[str]:
    """Those of "NVIDIA", "AMD" and "Intel" that made a GPU in this machine."""
    makers = {"NVIDIA" for pattern in _NVIDIA_FILES for _ in _ROOT.glob(pattern)}
    for device in _ROOT.glob("sys/bus/pci/devices/*"):
        with contextlib.suppress(OSError, ValueError, KeyError):
            if int((device / "class").read_text(), 16) >> 16 == _DISPLAY_CONTROLLER:
                makers.add(_MAKERS[int((device / "vendor").read_text(), 16)])
    return makers
