"""Compiles CUDA source with NVRTC, which needs neither a GPU nor a driver.

It is called through ctypes, since cuda.bindings binds to whichever NVRTC the process loaded first.
"""

from __future__ import annotations

import ctypes
import functools
import hashlib
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from typing import Literal
from weakref import WeakValueDictionary

from onnx2cudnn._device import libraries
from onnx2cudnn._ir.types import Array
from onnx2cudnn._util import disk_cache
from onnx2cudnn._util.errors import DeviceError

# The last two save time: kernels use no texture or runtime functions, and are cached here.
_OPTIONS = b"-std=c++17", b"-default-device", b"-w", b"-minimal", b"-no-cache"
_OLDEST_VERSION = 12, 9  # the first with all those options
_HOPPER = 90

# The machine code that open compiled models hold, by `code_key`.
precompiled: WeakValueDictionary[str, Array] = WeakValueDictionary()


def code_key(source: str, architecture: int, posed: int) -> str:
    return hashlib.sha256(f"{architecture} {posed}\n{source}".encode()).hexdigest()


def _call(function: str, *arguments: object) -> None:
    library = libraries.load("nvrtc")
    if status := library[function](*arguments):
        describe = library["nvrtcGetErrorString"]
        describe.restype = c_char_p
        raise DeviceError(f"{function} reported {describe(status).decode()}")


@functools.cache
def nvrtc_version() -> str:
    """Raises, with the remedy, where there is no NVRTC that can compile the kernels."""
    major, minor = c_int(), c_int()
    _call("nvrtcVersion", byref(major), byref(minor))
    version = f"{major.value}.{minor.value}"
    if (major.value, minor.value) < _OLDEST_VERSION:
        raise DeviceError(
            f"NVRTC {version}, at {libraries.locate('nvrtc')}, is too old, "
            f"and CUDA 13's was not found; {libraries.INSTALL_HINT}"
        )
    return version


@functools.cache
def known_architectures() -> tuple[int, ...]:
    count = c_int()
    _call("nvrtcGetNumSupportedArchs", byref(count))
    architectures = (c_int * count.value)()
    _call("nvrtcGetSupportedArchs", architectures)
    return tuple(architectures)


def compile_for(source: str, architecture: int, posed: int | None = None) -> bytes:
    """What the driver loads: machine code, or else PTX, which it compiles for the GPU.

    PTX is for a GPU that is newer than NVRTC, or that runs the code of a `posed` architecture.
    """
    posed = posed or architecture
    if (image := precompiled.get(code_key(source, architecture, posed))) is not None:
        return image.tobytes()
    if posed == architecture and architecture in known_architectures():
        return compile_cubin(source, architecture)
    older = [known for known in known_architectures() if known <= min(architecture, posed)]
    if not older:
        raise DeviceError(f"NVRTC {nvrtc_version()} no longer compiles for sm_{architecture}")
    return _compile(source, f"compute_{max(older)}", "PTX")


def compile_cubin(source: str, architecture: int, *flags: str) -> bytes:
    # The suffix enables wgmma, which no later GPU has.
    name = "sm_90a" if architecture == _HOPPER else f"sm_{architecture}"
    return _compile(source, name, "CUBIN", *flags)


def _compile(source: str, architecture: str, form: Literal["CUBIN", "PTX"], *flags: str) -> bytes:
    key = f"{' '.join((form, architecture, *flags))} nvrtc {nvrtc_version()}\n{source}"
    if image := disk_cache.load(key):
        return image
    options = f"-arch={architecture}".encode(), *_OPTIONS, *map(str.encode, flags)
    program = c_void_p()
    _call("nvrtcCreateProgram", byref(program), source.encode(), b"kernel.cu", 0, None, None)
    try:
        _call("nvrtcCompileProgram", program, len(options), (c_char_p * len(options))(*options))
        image = _output(program, form)
    except DeviceError as error:
        log = _output(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
        raise DeviceError(f"NVRTC could not compile a kernel:\n{log or error}") from None
    finally:
        _call("nvrtcDestroyProgram", byref(program))
    disk_cache.store(key, image)
    return image


def _output(program: c_void_p, kind: Literal["CUBIN", "PTX", "ProgramLog"]) -> bytes:
    """Text keeps its closing zero, which the driver needs."""
    size = c_size_t()
    _call(f"nvrtcGet{kind}Size", program, byref(size))
    buffer = ctypes.create_string_buffer(size.value)
    _call(f"nvrtcGet{kind}", program, buffer)
    return buffer.raw
