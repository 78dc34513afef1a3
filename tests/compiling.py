"""Checks that kernels compile. NVRTC takes longer to start than to compile most of them, so a
test only submits its kernels, and they are compiled many to a program."""

import os
import re
from collections import defaultdict

from onnx2cudnn import DeviceError
from onnx2cudnn._device.nvrtc import compile_cubin
from onnx2cudnn._device.target import H100
from onnx2cudnn._util import disk_cache

_BATCH = 40
# A size, a scalar's bits, and the bytes of a prefetch. No such number can be an error.
_NUMBERS = re.compile(r"(?<=Index\()-?\d+(?=\))|0x[0-9a-f]+(?=ull\))|(?<=  prefetch\(p\d, )\d+")

# By the headers that they share: each kernel's key in the cache, its own code, and its test.
_pending = defaultdict(dict)


def submit(source):
    if not disk_cache.load(key := f"compiles: {_NUMBERS.sub('', source)}"):
        headers = source[: source.index("using Index =")]
        _pending[headers][key] = source.removeprefix(headers), os.environ.get("PYTEST_CURRENT_TEST")
        if len(_pending[headers]) == _BATCH:
            _compile(headers, _pending.pop(headers))


def finish():
    while _pending:
        _compile(*_pending.popitem())


def _compile(headers, kernels):
    bodies = (body.replace('extern "C" ', "") for body, _ in kernels.values())
    code = headers + "".join(f"namespace k{i} {{\n{body}\n}}\n" for i, body in enumerate(bodies))
    # Only wgmma's accumulators cannot spill, so no other kernel needs the whole optimiser to fail.
    flags = [] if "wgmma.mma_async" in code else ["--Ofast-compile=mid"]
    try:
        assert compile_cubin(code, H100.architecture, *flags).startswith(b"\x7fELF")
    except DeviceError as error:
        if len(kernels) == 1:
            error.add_note(f"the kernel is from {next(iter(kernels.values()))[1]}")
            raise
        for key, kernel in kernels.items():
            _compile(headers, {key: kernel})
    for key in kernels:
        disk_cache.store(key, b"yes")
