"""Compiles CUDA source with NVRTC, and launches the result."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from cuda.bindings import nvrtc

from onnx2cudnn import _cache
from onnx2cudnn._device import libraries
from onnx2cudnn._device.driver import check, cu
from onnx2cudnn._device.gpu import Gpu, Launch, Resource, Stream
from onnx2cudnn._errors import DeviceError

# The last two save time: kernels use no texture or runtime functions, and are cached here.
_OPTIONS = b"-std=c++17", b"-default-device", b"-w", b"-minimal", b"-no-cache"


@functools.cache
def nvrtc_version() -> str:
    libraries.locate("nvrtc")
    return "{1}.{2}".format(*nvrtc.nvrtcVersion())


def compile_cubin(source: str, architecture: int) -> bytes:
    """Needs neither a GPU nor a driver."""
    key = f"cubin sm_{architecture} nvrtc {nvrtc_version()}\n{source}"
    if cubin := _cache.load(key):
        return cubin
    target = "sm_90a" if architecture == 90 else f"sm_{architecture}"  # wgmma is Hopper's alone
    options = [f"-arch={target}".encode(), *_OPTIONS]
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])
    try:
        if nvrtc.nvrtcCompileProgram(program, len(options), options)[0]:
            log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
            nvrtc.nvrtcGetProgramLog(program, log)
            raise DeviceError(f"NVRTC could not compile a kernel:\n{log.decode(errors='replace')}")
        result = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, result)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    _cache.store(key, bytes(result))
    return bytes(result)


class Kernel(Resource):
    """The function `run` of a source file. It must call `await_predecessor` before using memory."""

    def __init__(self, gpu: Gpu, source: str, shared_bytes: int) -> None:
        cubin = compile_cubin(source, gpu.architecture)
        with gpu:
            super().__init__(gpu, check(cu.cuModuleLoadData(cubin)), cu.cuModuleUnload)
            self._function = check(cu.cuModuleGetFunction(self.handle, b"run"))
            self._shared_bytes = shared_bytes
            if shared_bytes:
                limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                check(cu.cuFuncSetAttribute(self._function, limit, shared_bytes))

    def bind(
        self, stream: Stream, blocks: int, threads: int, arguments: Sequence[int | bytes]
    ) -> Launch:
        """An integer is the bits of a parameter of at most 8 bytes."""
        parts = [
            x if isinstance(x, bytes) else (x % (1 << 64)).to_bytes(8, "little") for x in arguments
        ]
        slots = np.frombuffer(b"".join(parts), np.uint8)
        starts = itertools.accumulate(map(len, parts), initial=slots.ctypes.data)
        table = np.fromiter(starts, np.uint64)
        config = cu.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = blocks, 1, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
        config.hStream, config.sharedMemBytes = stream.handle, self._shared_bytes
        if self.gpu.architecture >= 90:
            config.attrs, config.numAttrs = [_early_launch()], 1
        address = table.ctypes.data

        def launch(_keep_alive: object = (slots, table)) -> None:
            check(cu.cuLaunchKernelEx(config, self._function, address, 0))

        return launch


@functools.cache
def _early_launch() -> Any:
    """Lets a kernel start while the one before it drains, which hides its launch."""
    attribute = cu.CUlaunchAttribute()
    attribute.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    attribute.value.programmaticStreamSerializationAllowed = 1
    return attribute


load_kernel = functools.lru_cache(1024)(Kernel)
