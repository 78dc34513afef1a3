"""A CUDA error that cannot be recovered makes a served model dead, and one that can does not."""

import sys

import pytest

from tests.support import DIGIT, DIGITS, call

SCRIPT = """
import asyncio, sys
import numpy as np
from onnx2cudnn import Batcher, DeviceError, Session
from onnx2cudnn._device.kernel import load_function
from onnx2cudnn._http.model import ServedModel

session, model = Session(sys.argv[1], device="cuda", tune="off"), ServedModel("digits", 1, 4)
model.start(session, Batcher(session, 1))
inputs = {"image": np.load(sys.argv[2])}
print(asyncio.run(model.run(inputs))["logits"].argmax())
model.check_device()
print(model.is_live)
with (device := session._device):
    source = 'extern "C" __global__ void fails() { __trap(); }'
    load_function(device.gpu, source, "fails", 1, 0).bind(device.stream, 1, [])()
try:
    asyncio.run(model.run(inputs))
except DeviceError:
    print(model.is_live, flush=True)
__import__("os")._exit(0)
"""


@pytest.mark.gpu
def test_a_fault_on_the_gpu_ends_its_life():
    assert call(sys.executable, "-c", SCRIPT, DIGITS, DIGIT).split() == ["8", "True", "False"]
