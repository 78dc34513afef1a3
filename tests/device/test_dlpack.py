"""Capsules of host memory, against NumPy's and PyTorch's own."""

import gc
import weakref

import numpy as np
import pytest

from onnx2cudnn._device import dlpack
from onnx2cudnn._ir.types import TensorType

HOST = 1, 0
NARROW = "bfloat16 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu".split()


class Exported:
    def __init__(self, array):
        self.array = array

    def __dlpack_device__(self):
        return HOST

    def __dlpack__(self, max_version=None, **_):
        x = self.array
        return dlpack.export(x.ctypes.data, TensorType(x.dtype, x.shape), HOST, x, max_version)


class BeforeVersionOne(Exported):
    def __dlpack__(self, stream=None):
        return super().__dlpack__()


@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3)])
@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16", "int64", "float16", "float64"])
@pytest.mark.parametrize("exporter", [Exported, BeforeVersionOne])
def test_numpy_takes_what_is_exported(exporter, dtype, shape):
    x = np.random.default_rng(0).integers(0, 3, shape).astype(dtype)
    np.testing.assert_array_equal(np.from_dlpack(exporter(x)), x, strict=True)
    assert dlpack.take(exporter(x), None)[:2] == (x.ctypes.data, (x.dtype, shape))


def test_a_view_is_taken_with_its_strides_and_its_protection():
    x = np.zeros((4, 6), np.float32)[1:, ::-2]
    assert dlpack.take(x, None)[:4] == (x.ctypes.data, (x.dtype, (3, 3)), (6, -2), False)
    x.flags.writeable = False
    assert dlpack.take(x, None).read_only


@pytest.mark.parametrize("dtype", NARROW)
def test_narrow_floats_are_pytorchs(dtype):
    x = np.float32([1, 2, 0.5]).astype(dtype)
    assert dlpack.take(Exported(x), None).type == (x.dtype, (3,))
    torch = pytest.importorskip("torch")
    theirs = torch.from_dlpack(Exported(x))
    assert (theirs.dtype, theirs.float().tolist()) == (getattr(torch, dtype), [1, 2, 0.5])
    assert dlpack.take(theirs, None).type == (x.dtype, (3,))


def test_a_capsule_keeps_its_tensor_alive_and_no_longer():
    x = np.zeros(3)
    shared, alive = dlpack.take(Exported(x), None), weakref.ref(x)
    del x
    gc.collect()
    assert alive() is not None
    del shared
    assert alive() is None


def test_types_that_cannot_be_shared():
    with pytest.raises(BufferError, match="64 bits of DLPack's code 5, is not supported"):
        dlpack.take(np.zeros(3, np.complex64), None)
    with pytest.raises(BufferError, match="no int4"):
        Exported(np.zeros(3, "int4")).__dlpack__()
