import numpy as np

import wholestep as ws
from tests.compiler.graphs import graph_of
from tests.cpu.programs import AVX2
from wholestep._backends.cpu.target import cpu_target
from wholestep._backends.gpu.target import GPU_TARGET
from wholestep._compiler.pipeline import make_plan


def test_a_narrow_product_is_transposed_for_vectors_on_the_cpu_but_not_on_a_gpu():
    graph = graph_of(lambda x, w: ws.tanh(x.T @ w), np.zeros((512, 256), np.float32), np.zeros((512, 3), np.float32))
    on_cpu, on_gpu = (make_plan(graph, {}, target).kernels for target in (cpu_target(AVX2), GPU_TARGET))
    assert [axis.size for axis in on_cpu[0].axes] == [3, 256]
    assert [axis.size for axis in on_gpu[0].axes] == [256, 3]
