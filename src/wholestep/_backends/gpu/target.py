"""What CUDA and WebGPU tell the passes that all devices share."""

from wholestep._compiler.rewrites import halves, products, sorting
from wholestep._compiler.target import Target

# A contraction copies tiles of its operands to shared memory, whatever their strides are. Its result can therefore
# take the layout that its users want, which is what a plain `Target` chooses.
GPU_TARGET = Target(
    rewrites=(halves.compute_in_float32, sorting.as_selection, sorting.as_network, products.as_contraction)
)
