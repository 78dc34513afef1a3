"""`onnx2cudnn doctor`"""

import functools
import importlib.metadata
import platform
from collections.abc import Callable

import click

from onnx2cudnn._cli import flags
from onnx2cudnn._cli.console import print_json
from onnx2cudnn._util.errors import DeviceError


@click.command()
@flags.json_option
def doctor(as_json: bool) -> None:
    """Show the GPUs and libraries that are found, and how to mend what is missing."""
    findings = []
    for name, check in _checks().items():
        try:
            findings.append({"name": name, "ok": True, "detail": check()})
        except DeviceError as error:
            findings.append({"name": name, "ok": False, "detail": str(error)})
    ready = all(finding["ok"] for finding in findings)
    if as_json:
        print_json({"ready": ready, "checks": findings})
        return
    for finding in findings:
        click.echo(
            f"{'ok' if finding['ok'] else 'MISSING':8}{finding['name']:10}{finding['detail']}"
        )
    click.echo(
        "Models will run on the GPU."
        if ready
        else "Models will run on the CPU until this is mended."
    )


def _checks() -> dict[str, Callable[[], str]]:
    from onnx2cudnn._device import cublaslt as cublas
    from onnx2cudnn._device import driver, libraries, nvrtc
    from onnx2cudnn._device.gpu import open_gpu
    from onnx2cudnn._util import disk_cache
    from onnx2cudnn.cudnn import _library

    def python() -> str:
        packages = (
            f"{name} {importlib.metadata.version(name)}" for name in ("onnx", "cuda-bindings")
        )
        return ", ".join((platform.python_version(), *packages))

    def gpus() -> str:
        found = [open_gpu(ordinal) for ordinal in range(driver.device_count())]
        cuda = driver.check(driver.cu.cuDriverGetVersion())
        each = (
            f"cuda:{g.ordinal} {g.name}, sm_{g.architecture}, {g.memory_bytes / 2**30:.0f} GiB"
            for g in found
        )
        return "; ".join((*each, f"driver for CUDA {cuda // 1000}.{cuda % 1000 // 10}"))

    def library(name: str, version: Callable[[], str]) -> str:
        path = libraries.locate(name)
        return f"{version()} at {path}"

    versions: dict[str, Callable[[], str]] = {
        "cudnn": _library.version,
        "cublasLt": cublas.version,
        "nvrtc": nvrtc.nvrtc_version,
    }
    return {
        "Python": python,
        "GPU": gpus,
        **{
            libraries.TITLES[name]: functools.partial(library, name, version)
            for name, version in versions.items()
        },
        "cache": lambda: str(disk_cache.directory()),
    }
