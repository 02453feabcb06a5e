"""What CUDA and WebGPU tell the passes that all devices share."""

from wholestep._compiler.rewrites import borders, halves, products, sorting
from wholestep._compiler.target import Target


def gpu_target(unstored_borders: borders.UnstoredBorders) -> Target:
    """A contraction copies tiles of its operands to shared memory, whatever their strides are.

    Its result can therefore take the layout that its users want, which is what a plain `Target` chooses.
    """
    sorts = sorting.as_selection, sorting.as_network
    return Target(rewrites=(halves.compute_in_float32, *sorts, products.as_contraction, unstored_borders))


GPU_TARGET = gpu_target(borders.UnstoredBorders())
