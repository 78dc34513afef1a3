"""Loads a compiled kernel onto a GPU, and launches it."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from contextlib import closing
from typing import Any

import numpy as np

from onnx2cudnn._device.cuda_graph import GpuCommand, GraphBuilder
from onnx2cudnn._device.driver import check, cu
from onnx2cudnn._device.gpu import Gpu, Resource, Stream
from onnx2cudnn._device.nvrtc import compile_for
from onnx2cudnn._util.errors import DeviceError


class Function(Resource):
    """A kernel on a GPU. It must call `await_predecessor` before it uses memory.

    Raises `DeviceError` unless a block can have `threads`, and `shared_bytes` of dynamic memory.
    """

    def __init__(self, gpu: Gpu, source: str, name: str, threads: int, shared_bytes: int) -> None:
        image = compile_for(source, gpu.architecture, gpu.target.architecture)
        self.name, self.threads, self.shared_bytes = name, threads, shared_bytes
        with gpu:
            super().__init__(gpu, check(cu.cuModuleLoadData(image)), cu.cuModuleUnload)
            self.function = check(cu.cuModuleGetFunction(self.handle, name.encode()))
            self._check_limits()
            if shared_bytes:
                limit = _attribute("MAX_DYNAMIC_SHARED_SIZE_BYTES")
                check(cu.cuFuncSetAttribute(self.function, limit, shared_bytes))

    def _check_limits(self) -> None:
        most_threads, static_bytes = (
            check(cu.cuFuncGetAttribute(_attribute(name), self.function))
            for name in ("MAX_THREADS_PER_BLOCK", "SHARED_SIZE_BYTES")
        )
        if self.threads > most_threads:
            raise DeviceError(
                f"{self.name} needs {self.threads} threads in a block, "
                f"and can have {most_threads} on {self.gpu.name}"
            )
        needed = static_bytes + self.shared_bytes
        if needed > (most_bytes := self.gpu.target.shared_bytes):
            raise DeviceError(
                f"{self.name} needs {needed:,} bytes of shared memory, "
                f"and can have {most_bytes:,} on {self.gpu.name}"
            )

    def bind(self, stream: Stream, blocks: int, arguments: Sequence[int | bytes]) -> KernelLaunch:
        """A launch with these arguments. An integer is the bits of a parameter of up to 8 bytes."""
        return KernelLaunch(self, stream, blocks, arguments)


class KernelLaunch(GpuCommand):
    def __init__(
        self, function: Function, stream: Stream, blocks: int, arguments: Sequence[int | bytes]
    ) -> None:
        parts = [
            x if isinstance(x, bytes) else (x % (1 << 64)).to_bytes(8, "little") for x in arguments
        ]
        self._slots = np.frombuffer(b"".join(parts), np.uint8)
        starts = itertools.accumulate(map(len, parts), initial=self._slots.ctypes.data)
        self._table = np.fromiter(starts, np.uint64)
        self._function, self._blocks, self._address = function, blocks, self._table.ctypes.data
        self._starts_early = function.gpu.target.has_dependent_launch
        self._config = config = _with_grid(cu.CUlaunchConfig(), function, blocks)
        config.hStream = stream.handle
        if self._starts_early:
            config.attrs, config.numAttrs = [_early_launch()], 1

    def __call__(self) -> None:
        check(cu.cuLaunchKernelEx(self._config, self._function.function, self._address, 0))

    def add_to(self, graph: GraphBuilder) -> None:
        parameters = _with_grid(cu.CUDA_KERNEL_NODE_PARAMS(), self._function, self._blocks)
        parameters.func, parameters.kernelParams = self._function.function, self._address
        graph.add_kernel(parameters, self._starts_early)


class Barrier(GpuCommand):
    """Keeps the next kernel from starting until all before it have ended."""

    SOURCE = 'extern "C" __global__ void barrier() { asm volatile("griddepcontrol.wait;"); }'

    def __init__(self, stream: Stream) -> None:
        self._wait = load_function(stream.gpu, self.SOURCE, "barrier", 1, 0).bind(stream, 1, [])

    def __call__(self) -> None:
        self._wait()

    def add_to(self, graph: GraphBuilder) -> None:
        graph.add_barrier()


def _with_grid(launch: Any, function: Function, blocks: int) -> Any:
    """Fills the fields that a launch's configuration and a kernel node's parameters share."""
    launch.gridDimX, launch.gridDimY, launch.gridDimZ = blocks, 1, 1
    launch.blockDimX, launch.blockDimY, launch.blockDimZ = function.threads, 1, 1
    launch.sharedMemBytes = function.shared_bytes
    return launch


@functools.cache
def largest_cluster(gpu: Gpu) -> int:
    """How many blocks can form a cluster, if each fills a multiprocessor.

    It is 8 wherever there are clusters, except on a small MIG slice.
    """
    if not gpu.target.has_clusters:
        return 1
    source = 'extern "C" __global__ void fills_a_multiprocessor() {}'
    probe = Function(gpu, source, "fills_a_multiprocessor", 32, gpu.target.shared_bytes)
    with gpu, closing(probe):
        config = _with_grid(cu.CUlaunchConfig(), probe, gpu.target.largest_cluster)
        most: int = check(cu.cuOccupancyMaxPotentialClusterSize(probe.function, config))
    return max(min(most, gpu.target.largest_cluster), 1)


def _attribute(name: str) -> Any:
    return getattr(cu.CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}")


@functools.cache
def _early_launch() -> Any:
    """Programmatic dependent launch: a kernel starts while the one before it drains."""
    attribute = cu.CUlaunchAttribute()
    attribute.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    attribute.value.programmaticStreamSerializationAllowed = 1
    return attribute


load_function = functools.lru_cache(1024)(Function)
