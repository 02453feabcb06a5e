"""The back end of one wgpu adapter."""

from collections.abc import Mapping
from typing import Any

from wholestep._backends.gpu.counters import GpuBackend
from wholestep._backends.gpu.profiling import Timings, profile_launches
from wholestep._backends.gpu.target import gpu_target
from wholestep._backends.gpu.text import program_text
from wholestep._backends.interface import KernelProfile, Storage
from wholestep._backends.webgpu.adapters import driver_of, is_software, memory_of
from wholestep._backends.webgpu.array import WebGpuArray
from wholestep._backends.webgpu.compiler import compile_plan
from wholestep._backends.webgpu.device import Device
from wholestep._backends.webgpu.executable import WebGpuExecutable
from wholestep._backends.webgpu.limits import AdapterLimits
from wholestep._backends.webgpu.pipelines import Pipelines
from wholestep._backends.webgpu.workspace import Workspaces
from wholestep._base.errors import DeviceError
from wholestep._compiler import arena
from wholestep._compiler.pipeline import make_plan
from wholestep._compiler.rewrites.borders import UnstoredBorders
from wholestep._compiler.text import kernel_name, plan_text
from wholestep._graph.core import Graph, Host


class WebGpuBackend(GpuBackend):
    def __init__(self, name: str, adapter: Any, limits: AdapterLimits) -> None:
        super().__init__(name)
        self.description: str = adapter.info["device"] + (", software adapter" if is_software(adapter) else "")
        self.driver = driver_of(adapter)
        try:
            native = adapter.request_device_sync(required_limits=limits.named())
        except RuntimeError as error:
            raise DeviceError(f"{name} is not available: {self.description} cannot be opened. {error}") from None
        self.device = Device(name, native, limits, memory_of(adapter))
        # A read through a border jumps about its example, and so must stay within what a kernel can bind.
        self._target = gpu_target(UnstoredBorders(limits.shuffled_bytes // 2))
        self._pipelines = Pipelines(native)
        self._workspaces = Workspaces(self.device)

    def compile(self, graph: Graph, donated: Mapping[int, int]) -> WebGpuExecutable:
        plan = make_plan(graph, donated, self._target)
        scratch = arena.place(plan.steps, arena.scratch(plan))[1]
        results = sum(buffer.bytes for buffer in set(plan.outputs) - set(plan.inputs))
        with self.device.using():
            purpose = f"a program's results ({results:,}) and intermediate values ({scratch:,})"
            self.device.require(results + scratch, purpose)
        compiled = compile_plan(plan, self.device.limits, self.name)
        with self.device.using():
            return WebGpuExecutable(
                self, self.device, self._workspaces, self._pipelines, compiled, [y.type for y in graph.outputs]
            )

    def upload(self, host: Host) -> WebGpuArray:
        with self.device.using():
            memory = self.device.allocate(host.nbytes, f"an array of shape {host.shape}")
            self.device.write(memory, host)
        self.count(uploads=int(host.size > 0), uploaded_bytes=host.nbytes)
        return WebGpuArray(self, self.device, host.shape, host.dtype, memory)

    def copy(self, storage: Storage) -> WebGpuArray:
        assert isinstance(storage, WebGpuArray)
        with self.device.using():
            memory = self.device.allocate(sum(page.size for page in storage.memory.pages), "a copy of an array")
            encoder = self.device.encoder()
            self.device.copy(encoder, storage.memory, memory)
            self.device.submit([encoder])
        return WebGpuArray(self, self.device, storage.shape, storage.dtype, memory)

    def describe(self, graph: Graph, donated: Mapping[int, int]) -> dict[str, str]:
        plan = make_plan(graph, donated, self._target)
        compiled = compile_plan(plan, self.device.limits, self.name)
        names = {shader.source: kernel_name(launch.kernel) for launch, shader in compiled.shaders.items()}
        source = "\n".join(f"// {name}\n{text}" for text, name in names.items())
        return {"plan": plan_text(plan), "loops": program_text(compiled.program), "source": source}

    def profile(
        self, graph: Graph, donated: Mapping[int, int], inputs: tuple[Storage, ...], repeats: int
    ) -> list[KernelProfile]:
        executable = self.compile(graph, donated)
        written = set(donated.values())

        def time_one_call() -> Timings:
            own = (self.copy(x) if i in written and isinstance(x, WebGpuArray) else x for i, x in enumerate(inputs))
            return executable.time_launches(tuple(own))

        return profile_launches(time_one_call, repeats)
