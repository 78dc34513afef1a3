"""Turns a plan and its addresses into calls of the CUDA driver and the libraries."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from onnx2cudnn._device.cuda_graph import GpuCommand, Series
from onnx2cudnn._device.gpu import Stream
from onnx2cudnn._device.kernel import Function, load_function
from onnx2cudnn._device.memory import PinnedMemory
from onnx2cudnn._ir.types import INT64, TensorType
from onnx2cudnn._program.kernel import Argument, Kernel, Operand, Setting
from onnx2cudnn._program.libraries import Handles, LibraryCall
from onnx2cudnn._program.plan import Plan
from onnx2cudnn._util.errors import IndexFault

# What `checked_index` writes: a flag, the index, and the size of its axis.
_FAULT = TensorType(INT64, (3,))


class Encoder:
    """Makes commands of plans. It owns the host flag on which kernels report a bad index."""

    def __init__(self, stream: Stream) -> None:
        self._stream, self.handles = stream, Handles(stream)
        self._fault_memory = PinnedMemory(stream.gpu, 2 * _FAULT.nbytes)
        self._fault = self._fault_memory.view(_FAULT)
        self._fault[:] = 0

    def load(self, kernel: Kernel) -> Function:
        gpu = self._stream.gpu
        return load_function(gpu, kernel.code, kernel.name, kernel.threads, kernel.shared_bytes)

    def encode(
        self,
        plan: Plan,
        addresses: Sequence[int],
        workspace: int,
        backwards: bool = False,
        size_table: int = 0,
        live_rows: int = 0,
        tensor_maps: int = 0,
        *,
        is_trial: bool = False,
    ) -> GpuCommand:
        """A trial runs on made-up data, so it reports a bad index where nobody looks."""
        settings: dict[Setting, int] = {
            "fault": self._fault_memory.address + is_trial * _FAULT.nbytes,
            "workspace": workspace,
            "sizes": size_table,
            "tensor_maps": tensor_maps,
            "live_rows": live_rows,
            "backwards": int(backwards),
        }
        commands: list[GpuCommand] = []
        for routine in plan.routines:
            if isinstance(routine, Kernel):
                commands += self._kernel_launches(routine, addresses, settings)
            else:
                assert isinstance(routine, LibraryCall)
                commands.append(routine.bind(self.handles, addresses, workspace))
        return Series.of(commands)

    def _kernel_launches(
        self, kernel: Kernel, addresses: Sequence[int], settings: dict[Setting, int]
    ) -> Iterator[GpuCommand]:
        def resolved(argument: Argument) -> int | bytes:
            if isinstance(argument, Operand):
                address = addresses[argument.position]
                return argument.map.encoded(address) if argument.map else address
            return settings[argument] if isinstance(argument, str) else argument

        function = self.load(kernel)
        for repetition in range(kernel.repetitions):
            settings["repetition"] = repetition
            yield function.bind(self._stream, kernel.blocks, [*map(resolved, kernel.arguments)])

    def take_fault(self) -> IndexFault | None:
        """What a kernel has reported since the last call."""
        if not self._fault[0]:
            return None
        _, index, size = self._fault.tolist()
        self._fault[0] = 0
        return IndexFault(index, size)

    def close(self) -> None:
        self._fault_memory.close()
        self.handles.close()
