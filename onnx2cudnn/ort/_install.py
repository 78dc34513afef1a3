"""Stands in for the `onnxruntime` package, for code that cannot be edited."""

from __future__ import annotations

import importlib.machinery
import importlib.metadata
import importlib.util
import sys
import warnings
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any, NoReturn

from onnx2cudnn._ir.options import Options, Precision, Prefer, Tune
from onnx2cudnn.ort import _providers
from onnx2cudnn.ort._exceptions import translated

_PACKAGE = "onnxruntime"
# Where ONNX Runtime defines what it exports, and where packages take its exceptions from.
_INNER_MODULES = ("_pybind_state", "onnxruntime_pybind11_state", "onnxruntime_inference_collection")


def install(
    *,
    device: str | None = None,
    precision: Precision | None = None,
    tune: Tune | None = None,
    prefer: Prefer | None = None,
) -> None:
    """Makes `import onnxruntime` give this interface, for the rest of the process.

    Call it before importing the packages that use ONNX Runtime. The arguments are those of
    `onnx2cudnn.Session`. Each one that is given overrides what later sessions ask for, so
    `device="cuda"` moves to the GPU a package that asks for the CPU. Another call replaces them.
    """
    given: dict[str, Any] = {"precision": precision, "tune": tune, "prefer": prefer}
    options = {name: value for name, value in given.items() if value is not None}
    with translated():
        Options(**options)
    _providers.forced = options if device is None else options | {"device": device}
    if _Finder not in map(type, sys.meta_path):
        _replace_package()
        sys.meta_path.insert(0, _Finder())


def _replace_package() -> None:
    if sys.modules.get(_PACKAGE) is not None:
        warnings.warn(
            "onnxruntime is already imported, and the modules that imported it keep using it; "
            "call onnx2cudnn.ort.install() before importing them",
            RuntimeWarning,
            stacklevel=3,
        )
    for name in [name for name in sys.modules if name.partition(".")[0] == _PACKAGE]:
        del sys.modules[name]
    # ONNX Runtime's tools, such as its quantiser, are plain Python and stay within reach.
    real = importlib.util.find_spec(_PACKAGE)
    _add_module(_PACKAGE, (real and real.submodule_search_locations) or ())
    _add_module(f"{_PACKAGE}.capi")
    for name in _INNER_MODULES:
        _add_module(f"{_PACKAGE}.capi.{name}")


def _add_module(name: str, folders: Sequence[str] = ()) -> None:
    interface = _interface()
    spec = importlib.machinery.ModuleSpec(name, None, origin=interface.__file__)
    spec.submodule_search_locations, spec.has_location = list(folders), True
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    names = *interface.__all__, "__version__", "__getattr__"
    vars(module).update({x: getattr(interface, x) for x in names})
    parent, _, child = name.rpartition(".")
    if parent:
        setattr(sys.modules[parent], child, module)


def _interface() -> ModuleType:
    return sys.modules[__name__.rpartition(".")[0]]


class _Distribution(importlib.metadata.Distribution):
    def __init__(self, name: str) -> None:
        version = _interface().__version__
        self._files = {"METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"}

    def read_text(self, filename: str) -> str | None:
        return self._files.get(filename)

    def locate_file(self, path: object) -> NoReturn:
        raise NotImplementedError("onnx2cudnn stands in for this distribution, which has no files")


class _Finder(importlib.metadata.DistributionFinder):
    """Answers those who ask `importlib.metadata` whether ONNX Runtime is installed."""

    def find_spec(self, *_: object, **__: object) -> None:
        return None

    def find_distributions(self, context: Any = None) -> Iterator[_Distribution]:
        name = (getattr(context, "name", None) or "").lower().replace("_", "-")
        if name in (_PACKAGE, f"{_PACKAGE}-gpu"):
            yield _Distribution(name)
