import ctypes

import numpy as np
import pytest

from onnx2cudnn import InputError
from onnx2cudnn._device import nan_screen, staging, strided
from onnx2cudnn._device.borrowing import stream_handle
from onnx2cudnn._device.nvrtc import compile_cubin

BASE = np.arange(2 * 3 * 4 * 5).reshape(2, 3, 4, 5)


@pytest.mark.parametrize(
    ("view", "rank"),
    [
        (BASE.transpose(0, 3, 1, 2), 3),
        (BASE[:, :1, ::-1, 1:4], 3),
        (BASE[::-1, ::-1, ::-1, ::-1], 1),
        (np.broadcast_to(BASE[0, 0, 0], BASE.shape), 2),
    ],
)
def test_merged_axes_walk_the_same_elements(view, rank):
    axes = strided.merged_axes(view.shape, tuple(s // view.itemsize for s in view.strides))
    sizes, strides = zip(*axes[::-1], strict=True)
    walked = view.flat[0] + np.tensordot(strides, np.indices(sizes), 1)
    assert (walked.ravel().tolist(), len(axes)) == (view.ravel().tolist(), rank)


@pytest.mark.parametrize(("itemsize", "rank", "wide"), [(1, 1, False), (8, 4, True)])
def test_the_strided_copy_compiles(itemsize, rank, wide):
    assert compile_cubin(strided.source(itemsize, rank, wide), 90)


@pytest.mark.parametrize("architecture", [75, 90])
def test_the_nan_screen_compiles(architecture):
    assert compile_cubin(nan_screen.SOURCE, architecture)


@pytest.mark.parametrize("order", ["C", "F"])
def test_chunks_lie_at_their_offsets(order):
    array = np.asarray(np.random.default_rng(0).random((1, 701, 997)), order=order)
    staged, end = np.empty(array.shape), 0
    parts = list(staging.chunks(array, staged))
    for offset, part, twin in parts:
        assert offset == end == twin.ctypes.data - staged.ctypes.data
        twin[...], end = part, end + twin.nbytes
    assert len(parts) == 5 and np.array_equal(staged, array)


@pytest.mark.parametrize("stream", [-1, 7, True, "default", ctypes.c_void_p(1 << 20)])
def test_what_is_not_a_stream(stream):
    with pytest.raises(InputError, match="give a PyTorch, CuPy or cuda"):
        stream_handle(stream)
