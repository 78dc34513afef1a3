"""Commands for a GPU, and the CUDA graphs that are built from them node by node.

While an ordinary stream is being captured, `cudaDeviceSynchronize` fails in every thread of the
process, or crashes it. So kernels and copies become explicit nodes. cuBLASLt, and most of cuDNN,
show their kernels only to a capture. That is made on a stream of a green context, which a wait for
the whole device passes by.
"""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from onnx2cudnn._device import memory, nvtx
from onnx2cudnn._device.driver import check, cu
from onnx2cudnn._device.gpu import Command, Gpu, Resource, Stream

_KERNEL_NODE = cu.CUgraphNodeType.CU_GRAPH_NODE_TYPE_KERNEL
_MEMCPY_NODE = cu.CUgraphNodeType.CU_GRAPH_NODE_TYPE_MEMCPY
_MEMSET_NODE = cu.CUgraphNodeType.CU_GRAPH_NODE_TYPE_MEMSET


class GpuCommand(ABC):
    """Work that can be queued on its stream, or be made part of a CUDA graph."""

    @abstractmethod
    def __call__(self) -> None: ...

    @abstractmethod
    def add_to(self, graph: GraphBuilder) -> None: ...


class Series(GpuCommand):
    """Commands that run in turn. Outside a graph, Nsight Systems shows them under `title`."""

    def __init__(self, commands: Sequence[GpuCommand], title: str | None = None) -> None:
        def in_turn() -> None:
            for command in commands:
                command()

        self._commands, self._in_turn = commands, nvtx.ranged(title)(in_turn) if title else in_turn

    @staticmethod
    def of(commands: Sequence[GpuCommand], title: str | None = None) -> GpuCommand:
        """A lone command stands for itself: Python's collector pauses for each object kept."""
        is_lone = len(commands) == 1 and not (title and nvtx.ENABLED)
        return commands[0] if is_lone else Series(commands, title)

    def __call__(self) -> None:
        self._in_turn()

    def add_to(self, graph: GraphBuilder) -> None:
        for command in self._commands:
            command.add_to(graph)


class Copy(GpuCommand):
    """A copy within device memory."""

    def __init__(self, stream: Stream, target: int, source: int, nbytes: int) -> None:
        self._stream, self._places = stream, (target, source, nbytes)

    def __call__(self) -> None:
        memory.copy(self._stream, *self._places)

    def add_to(self, graph: GraphBuilder) -> None:
        graph.add_copy(*self._places)


class LibraryLaunch(GpuCommand):
    """A call of cuDNN or cuBLASLt.

    `bind` takes a stream's address while that stream's context is current, and gives the call.
    """

    def __init__(self, stream: Stream, bind: Callable[[int], Command]) -> None:
        self._bind, self._call = bind, bind(stream.address)

    def __call__(self) -> None:
        self._call()

    def add_to(self, graph: GraphBuilder) -> None:
        graph.add_captured(self._bind)


class _CaptureStream(NamedTuple):
    """A stream of a green context that has the whole GPU. Nothing ever runs on it."""

    context: Any
    handle: Any


_capture_streams: dict[Gpu, _CaptureStream] = {}
_capturing = threading.Lock()


def _capture_stream(gpu: Gpu) -> _CaptureStream:
    """It lasts as long as the process, and takes 6 MiB on an H200."""
    if gpu not in _capture_streams:
        kind = cu.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM
        multiprocessors = check(cu.cuDeviceGetDevResource(gpu.device, kind))
        resources = check(cu.cuDevResourceGenerateDesc([multiprocessors], 1))
        required = cu.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM
        green = check(cu.cuGreenCtxCreate(resources, gpu.device, required))
        stream = check(
            cu.cuGreenCtxStreamCreate(green, cu.CUstream_flags.CU_STREAM_NON_BLOCKING, 0)
        )
        _capture_streams[gpu] = _CaptureStream(check(cu.cuCtxFromGreenCtx(green)), stream)
    return _capture_streams[gpu]


class GraphBuilder(Resource):
    """A CUDA graph that grows at its end: each addition follows the one before."""

    def __init__(self, gpu: Gpu) -> None:
        super().__init__(gpu, check(cu.cuGraphCreate(0)), cu.cuGraphDestroy)
        self._tail: list[Any] = []
        self._explicit: set[int] = set()

    def add_kernel(self, parameters: Any, starts_early: bool) -> None:
        """A kernel that `starts_early` may begin while a kernel before it drains."""
        edges = [
            _programmatic_edge() if starts_early and _is_kernel(node) else cu.CUgraphEdgeData()
            for node in self._tail
        ]
        node = check(cu.cuGraphAddKernelNode(self.handle, None, 0, parameters))
        if count := len(edges):
            check(cu.cuGraphAddDependencies(self.handle, self._tail, [node] * count, edges, count))
        self._end_with(node)

    def add_copy(self, target: int, source: int, nbytes: int) -> None:
        if not nbytes:
            return
        copy = cu.CUDA_MEMCPY3D()
        copy.dstMemoryType = copy.srcMemoryType = cu.CUmemorytype.CU_MEMORYTYPE_UNIFIED
        copy.dstDevice, copy.srcDevice = target, source
        copy.WidthInBytes, copy.Height, copy.Depth = nbytes, 1, 1
        after = self._tail, len(self._tail)
        self._end_with(check(cu.cuGraphAddMemcpyNode(self.handle, *after, copy, self.gpu.context)))

    def add_barrier(self) -> None:
        """Nothing that follows starts early, since a programmatic edge needs a kernel before it."""
        self._end_with(check(cu.cuGraphAddEmptyNode(self.handle, self._tail, len(self._tail))))

    def add_captured(self, bind: Callable[[int], Command]) -> None:
        """Adds whatever the call that `bind` gives queues on a stream."""
        # Relaxed, so that another thread or a finaliser may allocate and free meanwhile.
        relaxed = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        after = self._tail, None, len(self._tail)
        with _capturing:
            context, stream = _capture_stream(self.gpu)
            check(cu.cuCtxPushCurrent(context))
            try:
                call = bind(int(stream))
                try:
                    check(cu.cuStreamBeginCaptureToGraph(stream, self.handle, *after, relaxed))
                    call()
                    self._tail = list(cu.cuStreamGetCaptureInfo(stream)[4])
                finally:
                    ended = cu.cuStreamEndCapture(stream)
                check(ended)
            finally:
                cu.cuCtxPopCurrent()

    def instantiate(self) -> Any:
        count = cu.cuGraphGetNodes(self.handle)[2]
        if count > len(self._explicit):
            for node in cu.cuGraphGetNodes(self.handle, count)[1]:
                if int(node) not in self._explicit:
                    self._adopt(node)
        return check(cu.cuGraphInstantiate(self.handle, 0))

    def _adopt(self, node: Any) -> None:
        """Moves a captured node to the primary context. An edge between contexts costs 2 us."""
        kind, context = check(cu.cuGraphNodeGetType(node)), self.gpu.context
        if kind == _KERNEL_NODE:
            kernel = check(cu.cuGraphKernelNodeGetParams(node))
            kernel.ctx = context
            check(cu.cuGraphKernelNodeSetParams(node, kernel))
            return
        moved = cu.CUgraphNodeParams()
        moved.type = kind
        if kind == _MEMCPY_NODE:
            copy = check(cu.cuGraphMemcpyNodeGetParams(node))
            moved.memcpy.copyParams, moved.memcpy.copyCtx = copy, context
        elif kind == _MEMSET_NODE:
            fill, moved.memset.ctx = check(cu.cuGraphMemsetNodeGetParams(node)), context
            for field in ("dst", "pitch", "value", "elementSize", "width", "height"):
                setattr(moved.memset, field, getattr(fill, field))
        else:
            return
        check(cu.cuGraphNodeSetParams(node, moved))

    def _end_with(self, node: Any) -> None:
        self._tail = [node]
        self._explicit.add(int(node))


def _is_kernel(node: Any) -> bool:
    return bool(check(cu.cuGraphNodeGetType(node)) == _KERNEL_NODE)


def _programmatic_edge() -> Any:
    edge = cu.CUgraphEdgeData()
    edge.type = cu.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC
    edge.from_port = cu.CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC
    return edge


class CudaGraph(Resource):
    """`commands` as one launch on `stream`. Making it runs none of them."""

    @nvtx.ranged("build a CUDA graph")
    def __init__(self, stream: Stream, commands: Iterable[GpuCommand]) -> None:
        self._stream = stream
        self._commands = list(commands)  # they hold the modules and plans that the graph refers to
        builder = GraphBuilder(stream.gpu)
        try:
            for command in self._commands:
                command.add_to(builder)
            super().__init__(stream.gpu, builder.instantiate(), cu.cuGraphExecDestroy)
        finally:
            builder.close()

    def __call__(self) -> None:
        check(cu.cuGraphLaunch(self.handle, self._stream.handle))
