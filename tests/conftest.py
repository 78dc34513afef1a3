import os
import tempfile

import pytest

pytest.register_assert_rewrite("tests.support", "tests.offline")
os.environ.setdefault(
    "ONNX2CUDNN_CACHE_DIR", os.path.join(tempfile.gettempdir(), f"onnx2cudnn-tests-{os.getuid()}")
)

from tests.support import has_gpu  # noqa: E402


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("needs a GPU")
