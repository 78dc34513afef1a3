"""Builds and times plans on a GPU."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from onnx2cudnn import __version__
from onnx2cudnn._backends.cublas.plans import Cublas
from onnx2cudnn._backends.cudnn.plans import Cudnn
from onnx2cudnn._backends.family import Backend, Library
from onnx2cudnn._device import nan_screen
from onnx2cudnn._device.budget import Budget
from onnx2cudnn._device.gpu import Stream
from onnx2cudnn._device.kernel import Barrier
from onnx2cudnn._device.nvrtc import code_key, compile_for, nvrtc_version
from onnx2cudnn._program.kernel import Kernel
from onnx2cudnn._program.libraries import VERSIONS
from onnx2cudnn._runtime.devices.encoding import Encoder
from onnx2cudnn._runtime.devices.stopwatch import CudaStopwatch
from onnx2cudnn._util.threads import COMPILING, thread_pool


class CudaTuningDevice:
    def __init__(self, stream: Stream, encoder: Encoder, budget: Budget) -> None:
        self._gpu, self._stream, self._encoder, self._budget = stream.gpu, stream, encoder, budget
        versions = (f"{title} {version()}" for title, version in VERSIONS.items())
        self.identity = ", ".join(
            (self._gpu.kind, f"onnx2cudnn {__version__}", *versions, f"NVRTC {nvrtc_version()}")
        )
        self._cudnn = Cudnn(stream, budget)
        self.libraries: Mapping[Backend, Library] = {
            "cublas": Cublas(encoder.handles),
            "cudnn": self._cudnn,
        }

    def __enter__(self) -> None:
        self._gpu.__enter__()

    def __exit__(self, *_: object) -> None:
        self._gpu.__exit__()

    def load(self, kernel: Kernel) -> None:
        self._encoder.load(kernel)

    def machine_code(self, sources: Collection[str]) -> dict[str, bytes]:
        gpu = self._gpu
        barrier = [Barrier.SOURCE] if gpu.target.has_dependent_launch else []

        def compiled(source: str) -> tuple[str, bytes]:
            request = source, gpu.architecture, gpu.target.architecture
            return code_key(*request), compile_for(*request)

        with thread_pool(COMPILING) as threads:
            return dict(threads.map(compiled, [*sources, *barrier, nan_screen.SOURCE]))

    def stopwatch(self) -> CudaStopwatch:
        return CudaStopwatch(self._stream, self._encoder, self._budget)

    def close(self) -> None:
        self._cudnn.close()
