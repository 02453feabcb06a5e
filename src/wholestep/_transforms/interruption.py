"""What becomes of donated arguments when a call does not return, as after Ctrl-C or an exception in a callback.

No argument is ever readable half updated. It is as it was, or it raises DonatedError, or else the program had finished
and the argument holds the whole of the state that replaces it.
"""

from collections.abc import Iterable, Sequence

from wholestep._backends.interface import Executable, Progress, Storage, progress_of
from wholestep._graph.core import Donated
from wholestep._transforms.flat import Flat


def settle(error: BaseException, flats: Iterable[Flat], marker: Donated, *, replaced_in_place: bool) -> None:
    """Mark the donated arguments of the call that raised `error`, unless they are still whole.

    `replaced_in_place` says that a finished call leaves a whole new state in their own memory. Ctrl-C nearly always
    arrives as a step finishes, and the loop `state = step(state)` should not lose its state to that.
    """
    progress = progress_of(error)
    if progress is Progress.PARTWAY or (progress is Progress.FINISHED and not replaced_in_place):
        for flat in flats:
            flat.mark_donated(marker)


def run_concealed(
    executable: Executable, inputs: tuple[Storage, ...], flats: Sequence[Flat], marker: Donated
) -> list[Storage]:
    """Run with the donated arguments marked throughout, so that a signal handler cannot read them half updated."""
    restorers = [flat.restorer() for flat in flats]
    try:
        for flat in flats:
            flat.mark_donated(marker)
        return executable.run(inputs)
    except BaseException:
        for restore in restorers:
            restore()  # `settle` marks them again if it must
        raise
