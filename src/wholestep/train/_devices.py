"""Which device a trainer runs on."""

from typing import Any

import wholestep as ws
from wholestep._backends import devices
from wholestep._base.settings import default_device
from wholestep.train._ranks import Ranks


def training_device(asked: str | None, ranks: Ranks, state: Any = None) -> str:
    """The exact name of the device `asked` for, else of the one that `state` is on, else of the default.

    Where the choice of CUDA device is left open, the ranks of a host take them in turn. Raises DeviceError if the
    device is absent.
    """
    if asked is None:
        homes = (leaf.device for leaf in ws.tree.leaves(state) if isinstance(leaf, ws.Array))
        asked = next(filter(is_gpu, homes), default_device())
    if ranks.local_rank and devices.canonical_name(asked) in ("auto", "cuda:0") and ":" not in asked:
        from wholestep._backends.cuda.backend import device_count

        ordinal = ranks.local_rank % (device_count() or 1)
        if devices.canonical_name(asked) == "auto":
            # The host's first rank explains a GPU that is passed over, unless this rank has one of its own.
            chosen, remark = devices.choose_automatically(ordinal)
            devices.explain_choice(remark if ordinal else "")
            return chosen.name
        asked = f"cuda:{ordinal}"
    return devices.backend(asked).name


def is_gpu(device: str) -> bool:
    return device not in ("cpu", "interpreter")
