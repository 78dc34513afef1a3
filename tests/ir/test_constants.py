import numpy as np
import pytest

from onnx2cudnn._ir.constants import magnitude
from onnx2cudnn._ir.types import BFLOAT16


@pytest.mark.parametrize("dtype", [np.float16, BFLOAT16, np.float32])
@pytest.mark.parametrize(
    ("numbers", "largest"),
    [([], 0), ([-0.0], 0), ([3, -2], 3), ([2, -3], 3), ([1, 5], 5), ([7, -np.inf], np.inf)],
)
def test_magnitude(dtype, numbers, largest):
    assert magnitude(np.array(numbers, dtype)) == largest
    assert np.isnan(magnitude(np.array([*numbers, np.nan], dtype)[::-1]))
