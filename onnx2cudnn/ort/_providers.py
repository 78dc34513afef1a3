"""Turns execution providers and their options into the arguments of a `Session`."""

from __future__ import annotations

import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from onnx2cudnn._device.borrowing import stream_handle
from onnx2cudnn._device.driver import device_count
from onnx2cudnn._util.errors import DeviceError
from onnx2cudnn.ort._exceptions import InvalidArgument
from onnx2cudnn.ort._settings import SessionOptions

Providers: TypeAlias = Sequence[str | tuple[str, Mapping[str, Any]]]
ProviderOptions: TypeAlias = Sequence[Mapping[str, Any]]

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_ON_GPU = (CUDA, "TensorrtExecutionProvider", "NvTensorRTRTXExecutionProvider")
_LARGEST_SIZE = 2**64 - 1
_OWN_OPTIONS = ("precision", "tune", "prefer", "padding")
# How the names of ONNX Runtime's options for those providers start.
_KNOWN_OPTIONS = tuple(
    "arena_extend_strategy cudnn_ device_id do_copy_in_default_stream enable_ fuse_conv_bias gpu_ "
    "has_user_compute_stream nv_ prefer_nhwc sdpa_kernel trt_ tunable_op_ "
    "use_ep_level_unified_stream use_tf32 user_compute_stream".split()
)

# The arguments that `install` imposes on every session.
forced: dict[str, Any] = {}


def get_device() -> str:
    """ "GPU" where there is one to use, and otherwise "CPU"."""
    try:
        return "GPU" if device_count() else "CPU"
    except DeviceError:
        return "CPU"


def get_available_providers() -> list[str]:
    return [CUDA, CPU] if get_device() == "GPU" else [CPU]


def get_all_providers() -> list[str]:
    return [CUDA, CPU]


def requested(
    providers: Providers | None, options: ProviderOptions | None
) -> dict[str, dict[str, str]]:
    """Each provider's options as text, in the order of preference."""
    entries: Sequence[Any] = [providers] if isinstance(providers, str) else providers or ()
    if entries and options is not None:
        if len(options) != len(entries):
            raise InvalidArgument("provider_options must hold one dict for each of the providers")
        entries = list(zip(entries, options, strict=True))
    named: dict[str, dict[str, str]] = {}
    for entry in entries:
        match (entry, {}) if isinstance(entry, str) else entry:
            case (str(name), Mapping() as given):
                named.setdefault(name, {str(key): str(value) for key, value in given.items()})
            case _:
                raise InvalidArgument(
                    f"a provider is a name or a (name, options) pair, and {entry!r} is neither"
                )
    return named


def choose(named: Mapping[str, dict[str, str]]) -> tuple[str, dict[str, str]]:
    """The device of the first provider that exists here, and that provider's options."""
    for name, options in named.items():
        if name == CPU:
            return "cpu", options
        if name in _ON_GPU:
            for key in options:
                if key not in _OWN_OPTIONS and not key.startswith(_KNOWN_OPTIONS):
                    warnings.warn(f"{name} has no option {key!r}; it is ignored", stacklevel=3)
            # With no GPU at all, "auto" warns and takes the CPU, as ONNX Runtime does.
            on_gpu = get_device() == "GPU"
            return f"cuda:{options.get('device_id', 0)}" if on_gpu else "auto", options
        warnings.warn(f"there is no provider {name!r}; it is passed over", stacklevel=3)
    return "auto", {}


def compute_stream(options: Mapping[str, str]) -> int:
    """The caller's stream, or else the default one."""
    given = options.get("user_compute_stream", "0")
    return stream_handle(int(given) if given.isdecimal() else given)


def session_arguments(
    device: str, options: Mapping[str, str], settings: SessionOptions
) -> dict[str, Any]:
    def is_on(key: str, default: str = "0") -> bool:
        return options.get(key, default).lower() not in ("0", "false")

    arguments: dict[str, Any] = {"device": device}
    if device == "auto" and settings._entries.get("session.disable_cpu_ep_fallback") == "1":
        arguments["device"] = "cuda"
    if settings.use_deterministic_compute:
        arguments["tune"] = "off"
    if device != "cpu":
        arguments["memory_limit"] = _memory_limit(options.get("gpu_mem_limit", "0"))
    if is_on("trt_fp16_enable"):
        arguments["precision"] = "fp16"
    elif is_on("trt_bf16_enable"):
        arguments["precision"] = "bf16"
    elif not is_on("use_tf32", default="1"):
        arguments["precision"] = "fp32"
    return arguments | {key: options[key] for key in _OWN_OPTIONS if key in options} | forced


def _memory_limit(given: str) -> int | None:
    """Callers often compute it as a float. 0 and the largest `size_t` mean no limit."""
    if not re.fullmatch(r"\d+(\.\d*)?", given):
        raise InvalidArgument(f"gpu_mem_limit is {given!r}; give a number of bytes")
    limit = int(given.partition(".")[0])
    return limit if 0 < limit < _LARGEST_SIZE else None
