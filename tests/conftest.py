import gc
import os
import tempfile

import pytest

pytest.register_assert_rewrite("tests.support", "tests.offline")
os.environ.setdefault(
    "ONNX2CUDNN_CACHE_DIR", os.path.join(tempfile.gettempdir(), f"onnx2cudnn-tests-{os.getuid()}")
)

from onnx2cudnn import DeviceError  # noqa: E402
from onnx2cudnn._device.target import H100  # noqa: E402
from tests import compiling, offline  # noqa: E402
from tests.support import gpu_target, has_gpu, is_for_want_of_bfloat16  # noqa: E402


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(
    params=[
        pytest.param({"device": "cpu", "prefer": "fastest"}, id="cpu"),
        pytest.param({"device": "cuda", "prefer": "fastest"}, id="cuda", marks=pytest.mark.gpu),
        pytest.param({"device": "cuda", "prefer": "cudnn"}, id="cudnn", marks=pytest.mark.gpu),
    ]
)
def placement(request):
    """A session's arguments, for a scenario that must hold on cuDNN as on generated kernels."""
    return request.param


@pytest.fixture(scope="session", autouse=True)
def _every_kernel_compiles():
    yield
    compiling.finish()


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not has_gpu():
            item.add_marker(pytest.mark.skip("needs a GPU"))
        elif item.get_closest_marker("gpu") and (suited := item.get_closest_marker("architecture")):
            oldest, newest = suited.args
            if not oldest <= gpu_target().architecture <= newest:
                item.add_marker(pytest.mark.skip(f"needs sm_{oldest} to sm_{newest}"))


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk over all the tests and their models


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """A test that could not ask cuDNN runs to its end, but does not count as passed. Nor does
    one that asks for a precision that its GPU lacks."""
    offline.unasked.clear()
    offline.card = gpu_target() if item.get_closest_marker("gpu") else H100
    try:
        result = yield
    except DeviceError as error:
        if is_for_want_of_bfloat16(error):
            pytest.skip(str(error))
        raise
    if offline.unasked:
        outcome = pytest.fail if os.environ.get("CI") else pytest.skip
        outcome(f"cuDNN was not asked: {offline.unasked[0]}")
    return result
