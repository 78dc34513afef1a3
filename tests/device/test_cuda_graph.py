from contextlib import closing

import numpy as np
import pytest

from onnx2cudnn import DeviceError
from onnx2cudnn._device import memory
from onnx2cudnn._device.cuda_graph import Copy, CudaGraph, LibraryLaunch
from onnx2cudnn._device.driver import check, cu
from onnx2cudnn._device.gpu import Stream, open_gpu
from onnx2cudnn._ir.types import UINT8, TensorType

pytestmark = pytest.mark.gpu


@pytest.fixture
def stream():
    with (gpu := open_gpu(0)), closing(Stream(gpu)) as stream:
        yield stream


def test_captured_and_explicit_nodes_run_in_order_and_only_when_launched(stream):
    block = memory.upload(stream, np.zeros(8, np.uint8))
    at, whole = block.address, TensorType(UINT8, (8,))
    commands = [
        LibraryLaunch(stream, lambda on: lambda: check(cu.cuMemsetD8Async(at, 7, 2, on))),
        Copy(stream, at + 2, at + 1, 1),
        Copy(stream, at, at, 0),
        LibraryLaunch(stream, lambda on: lambda: None),
        LibraryLaunch(stream, lambda on: lambda: check(cu.cuMemcpyAsync(at + 4, at, 4, on))),
    ]
    with closing(CudaGraph(stream, commands)) as graph:
        assert not memory.download(stream, at, whole).any()
        graph()
        assert memory.download(stream, at, whole).tolist() == [7, 7, 7, 0] * 2


def test_a_library_that_fails_leaves_no_capture_open(stream):
    def refuse():
        raise DeviceError("no")

    with pytest.raises(DeviceError, match="no"):
        CudaGraph(stream, [LibraryLaunch(stream, lambda on: refuse)])
    test_captured_and_explicit_nodes_run_in_order_and_only_when_launched(stream)
