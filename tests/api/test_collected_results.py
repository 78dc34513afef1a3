"""Results on the device that Python's cycle collector frees."""

import gc

import numpy as np
import pytest

from onnx2cudnn import Session
from tests.support import parse


@pytest.mark.gpu
@pytest.mark.parametrize("prefer", ["fastest", "cudnn"])
def test_a_result_that_dies_in_a_cycle_leaves_its_block_usable(prefer):
    torch = pytest.importorskip("torch")
    with Session(parse("float[64] x", "y = Neg(x)"), device="cuda", prefer=prefer) as session:
        for value in range(4):
            cycle = [session.run({"x": torch.full([64], float(value), device="cuda")})["y"]]
            np.testing.assert_array_equal(cycle[0].numpy(), -value)
            cycle.append(cycle)
            del cycle
            gc.collect()
            idle = [x for blocks in session._device.pool._idle.values() for x in blocks]
            assert idle and all(x.handle is not None for x in idle)
