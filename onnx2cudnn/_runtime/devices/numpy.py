"""Carries out launches in NumPy, with the GPU's layouts, storage types and arena offsets.

The slack behind a tensor that does not fill its buffer is made NaN, so that any read of it shows.
So are the rows that are not live.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np

from onnx2cudnn._compile.partition.partition import Partition
from onnx2cudnn._device.budget import Budget
from onnx2cudnn._device.driver import OutOfMemory
from onnx2cudnn._device.gpu import Command
from onnx2cudnn._device.target import H100, Target
from onnx2cudnn._device.tensor_map import TensorMap
from onnx2cudnn._ir.constants import Constant
from onnx2cudnn._ir.dims import Dim, Sizes
from onnx2cudnn._ir.graph import Value
from onnx2cudnn._ir.types import FLOATS, INT32, INT64, Array, TensorType, compute_dtype
from onnx2cudnn._program.launch import WHOLE, Launch, Span
from onnx2cudnn._runtime.devices.addresses import AddressSpace
from onnx2cudnn._runtime.devices.base import Memory, Tensor


class NumpyDevice:
    name, tuning_device = "cpu", None

    def __init__(self, budget: Budget, target: Target = H100) -> None:
        self.budget, self.target = budget, target
        self._memory: AddressSpace[Array] = AddressSpace(budget)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        pass

    def reserve(self, nbytes: int) -> Memory:
        try:
            return self._memory.add(nbytes, np.empty(nbytes, np.uint8))
        except (MemoryError, ValueError):
            raise OutOfMemory(f"out of memory: {nbytes:,} bytes are needed") from None

    def upload(self, array: Array) -> Memory:
        return self._memory.add(array.nbytes, array.reshape(-1).view(np.uint8))

    def encode(self, launch: Launch) -> Command:
        (partition,) = launch.plan.routines
        assert isinstance(partition, Partition)
        if partition.bucket:
            return functools.partial(self._evaluate_sized, partition, launch)
        views = self._views(partition, launch, launch.addresses)
        return functools.partial(self._evaluate, partition, views, launch)

    def _evaluate(self, partition: Partition, views: dict[Value, Array], launch: Launch) -> None:
        _evaluate(partition, views)
        if partition.live and launch.live:
            count = int(np.ndarray((), INT32, *self._memory.find(launch.live.address)))
            for y in (y for y in partition.outputs if y.dtype in FLOATS):
                in_order = views[y].transpose(y.layout.order)
                in_order.flat[y.size // partition.live.total * count :] = np.nan

    def _views(
        self, partition: Partition, launch: Launch, addresses: Sequence[int]
    ) -> dict[Value, Array]:
        """NumPy refuses a view that would reach outside its operand's buffer."""
        views, spans = {}, (*launch.reads, *launch.writes)
        for x, span, address in zip(partition.operands, spans, addresses, strict=True):
            dtype, (content, start) = x.layout.dtype, self._memory.find(span.start)
            strides = [stride * dtype.itemsize for stride in x.layout.strides]
            # A KV cache has a block to itself, and its span has no length.
            buffer = content[start : None if span.tensor == WHOLE else start + span.nbytes]
            views[x] = np.ndarray(x.shape, dtype, buffer, address - span.start, strides)
        return views

    def _evaluate_sized(self, partition: Partition, launch: Launch) -> None:
        assert partition.bucket and launch.sizes
        scope = partition.bucket.scope
        table = np.ndarray(len(scope.symbols), INT64, *self._memory.find(launch.sizes.address))
        sizes = Sizes(scope, table.tolist())
        addresses = [
            address + sizes.of(offset) * x.layout.dtype.itemsize
            if isinstance(offset := x.layout.offset, Dim)
            else address
            for x, address in zip(partition.operands, launch.addresses, strict=True)
        ]
        true = partition.with_sizes(sizes.of)
        self._evaluate(true, self._views(true, launch, addresses), launch)
        for y, span in zip(partition.outputs, launch.writes, strict=True):
            self._spoil_slack(span, sizes.of(y.buffer.size) * y.layout.dtype.itemsize)

    def _spoil_slack(self, span: Span, used_bytes: int) -> None:
        content, start = self._memory.find(span.start, span.nbytes)
        content[start + used_bytes : start + span.nbytes] = 0xFF

    def encode_map(self, map: TensorMap, address: int) -> bytes:
        raise AssertionError("a plan for NumPy has no tensor maps")

    def graph(self, commands: Sequence[Command]) -> None:
        return None

    def allocate(self, type: TensorType) -> Tensor:
        return np.empty(type.shape, type.dtype)

    def write(self, span: Span, tensor: Tensor) -> None:
        self._row_major(span, tensor)[...] = tensor
        self._spoil_slack(span, np.asarray(tensor).nbytes)

    def write_adjacent(self, transfers: Sequence[tuple[Span, Array]]) -> None:
        for span, array in transfers:
            self.write(span, array)

    def clear(self, span: Span) -> None:
        content, start = self._memory.find(span.start, span.nbytes)
        content[start : start + span.nbytes] = 0

    def read(self, transfers: Sequence[tuple[Span, Tensor]]) -> None:
        for span, tensor in transfers:
            np.asarray(tensor)[...] = self._row_major(span, tensor)

    def _row_major(self, span: Span, like: Tensor) -> Array:
        return np.ndarray(like.shape, like.dtype, *self._memory.find(span.address))

    def to_host(self, tensor: Tensor) -> Array:
        return np.asarray(tensor)

    def to_host_later(self, tensor: Tensor) -> Callable[[], Array]:
        return self.to_host(tensor).copy

    def stack(self, tensors: Sequence[Tensor]) -> Tensor:
        return np.stack([*map(self.to_host, tensors)])

    def finish(self) -> None:
        pass

    abandon = await_idle = trim = close = finish


def _evaluate(partition: Partition, views: dict[Value, Array]) -> None:
    """As in a kernel, only what is stored is rounded to its storage type."""
    known = {x: views[x] for x in partition.inputs}
    for node in partition.nodes:
        operands = [x.array if isinstance(x, Constant) else known[x] for x in node.inputs]
        dtypes = [compute_dtype(y.dtype) for y in node.outputs]
        known.update(zip(node.outputs, node.op.run(operands, dtypes), strict=True))
    with np.errstate(over="ignore", invalid="ignore"):
        for y in partition.outputs:
            views[y][...] = known[y]
