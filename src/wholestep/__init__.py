"""Train neural networks by compiling the whole step (forward, backward, update) into one native program."""

from wholestep._base import forks as _forks, launcher as _launcher, spelling as _spelling

__version__ = "0.2.0"

# The public names are listed in __init__.pyi. Each is imported on first use, which keeps start-up short
# and lets `wholestep.track` run without the compiler.
__getattr__, __dir__, __all__ = _spelling.attach(__name__, __file__)

_forks.watch()
_launcher.watch()
