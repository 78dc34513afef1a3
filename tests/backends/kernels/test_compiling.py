"""NVRTC, and loading what it gives, in processes and on GPUs unlike this one."""

import dataclasses
import os
import sys
from pathlib import Path

import pytest

from onnx2cudnn import DeviceError
from onnx2cudnn._device import nvrtc
from onnx2cudnn._device.gpu import open_gpu
from onnx2cudnn._device.kernel import Function
from onnx2cudnn._device.target import CARDS, H100, POSE_AS, posing_as
from tests import compiling
from tests.support import DIGIT, DIGITS, call

SOURCE = 'extern "C" __global__ void __launch_bounds__(64) fill(int* x) { x[threadIdx.x] = 1; }'


@pytest.fixture
def in_new_process(tmp_path):
    def run(script):
        environment = os.environ | {"ONNX2CUDNN_CACHE_DIR": str(tmp_path)}
        return call(sys.executable, "-c", f"SOURCE = {SOURCE!r}\n{script}", env=environment)

    return run


@pytest.fixture
def cuda_12_nvrtc():
    for entry in sys.path:
        if (path := Path(entry, "nvidia/cuda_nvrtc/lib/libnvrtc.so.12")).exists():
            return path
    pytest.skip("needs nvidia-cuda-nvrtc-cu12")


def test_a_bad_kernel_in_a_batch_names_its_test():
    compiling.finish()
    for body in (SOURCE, SOURCE.replace("= 1;", '= 1; asm("no.such.op;");')):
        compiling.submit(f"using Index = int;\n{body}")
    with pytest.raises(DeviceError, match="test_a_bad_kernel_in_a_batch"):
        compiling.finish()


def test_a_known_gpu_gets_machine_code():
    assert nvrtc.compile_for(SOURCE, 86).startswith(b"\x7fELF")


def test_a_gpu_newer_than_nvrtc_gets_ptx():
    newest = max(nvrtc.known_architectures())
    ptx = nvrtc.compile_for(SOURCE, newest + 10)
    assert f".target sm_{newest}\n".encode() in ptx
    assert ptx.endswith(b"\0")


def test_ptx_is_never_for_a_later_gpu_nor_for_hopper_alone():
    assert b".target sm_90\n" in nvrtc.compile_for(SOURCE, 99)


@pytest.mark.parametrize(("card", "code"), [("t4", 75), ("A100", 80), ("l4", 89), ("rtx5090", 90)])
def test_a_posed_card_gets_its_own_limits_and_code_that_hopper_can_load(card, code):
    posed, real = posing_as(card, H100), CARDS[card.lower()]
    assert posed == dataclasses.replace(real, name=f"NVIDIA H100 posing as {card.lower()}")
    assert f".target sm_{code}\n".encode() in nvrtc.compile_for(SOURCE, 90, posed.architecture)


@pytest.mark.parametrize(
    ("card", "real", "message"),
    [
        ("v100", "h100", "is 'v100'; choose from t4, a100"),
        ("h100", "b200", "cannot run the kernels of NVIDIA H100"),
        ("a100", "l4", "cannot run the kernels of NVIDIA A100"),
    ],
)
def test_a_card_poses_only_as_one_whose_kernels_it_can_run(card, real, message):
    with pytest.raises(DeviceError, match=message):
        posing_as(card, CARDS[real])


@pytest.mark.gpu
@pytest.mark.parametrize("prefer", ["fastest", "cudnn"])
@pytest.mark.parametrize("card", ["t4", "a100", "rtx4090", "rtx5090"])
def test_the_sample_is_right_on_a_posed_card(card, prefer):
    command = sys.executable, "-m", "onnx2cudnn"
    options = DIGITS, "--device", "cuda", "--precision", "fp16", "--prefer", prefer
    posing = os.environ | {POSE_AS: card}
    assert f"posing as {card}" in call(*command, "report", *options, env=posing)
    call(*command, "verify", *options, "-i", DIGIT, env=posing)


def test_a_mistake_shows_the_log():
    with pytest.raises(DeviceError, match='identifier "y" is undefined'):
        nvrtc.compile_for(SOURCE.replace("= 1", "= y"), 90)


def test_threads_can_all_be_the_first(in_new_process):
    script = """
import threading
from concurrent.futures import ThreadPoolExecutor
from onnx2cudnn._device import nvrtc
from onnx2cudnn.cudnn import _library
start = threading.Barrier(8)
def work(number):
    start.wait()
    if number % 2:
        _library.version()
    return nvrtc.compile_for(f"{SOURCE} // {number}", 80)
print(len(set(ThreadPoolExecutor(8).map(work, range(8)))))"""
    assert in_new_process(script) == "1\n"


def test_cuda_13_is_used_although_12_was_loaded_first(in_new_process, cuda_12_nvrtc):
    script = f"""
import ctypes
ctypes.CDLL({str(cuda_12_nvrtc)!r}, ctypes.RTLD_GLOBAL)
from onnx2cudnn._device import nvrtc
print(nvrtc.nvrtc_version().split(".")[0], nvrtc.compile_for(SOURCE, 90)[1:4].decode())"""
    assert in_new_process(script) == "13 ELF\n"


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("threads", "shared_bytes", "message"),
    [(128, 0, "fill needs 128 threads"), (64, 1 << 20, "bytes of shared memory, and can have")],
)
def test_a_kernel_that_cannot_launch_does_not_load(threads, shared_bytes, message):
    assert Function(open_gpu(0), SOURCE, "fill", 64, 60 << 10).name == "fill"
    with pytest.raises(DeviceError, match=message):
        Function(open_gpu(0), SOURCE, "fill", threads, shared_bytes)
