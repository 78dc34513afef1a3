"""Loads a session's model and starts its engine. This is where the compiler is first imported."""

from __future__ import annotations

from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from onnx2cudnn._api.archive import Archive
from onnx2cudnn._ir.options import Options
from onnx2cudnn._runtime.devices.base import Device
from onnx2cudnn._runtime.stored.programs import StoredPrograms
from onnx2cudnn._util.late_import import importing

if TYPE_CHECKING:
    from onnx2cudnn._api.compiled_model import Origin
    from onnx2cudnn._importer.model import Model
    from onnx2cudnn._importer.reading.files import ModelSource
    from onnx2cudnn._plan.selection import Progress
    from onnx2cudnn._runtime.programs.engine import Engine


class Loader:
    """`compiled` is what `source` holds, if that is a compiled model."""

    origin: Origin  # once the model is loaded

    def __init__(self, source: ModelSource, compiled: Archive | None, options: Options) -> None:
        self._source: ModelSource | None = source
        self._compiled, self._options = compiled, options
        self._choices = compiled.settings.choices if compiled else {}

    def defer(self) -> None:
        """Keeps only what loading needs, in a form that outlasts a change of working directory."""
        assert self._compiled and self._source is not None
        self._compiled = self._compiled.without_programs()
        is_content = isinstance(self._source, bytes | bytearray | memoryview)
        self._source = b"" if is_content else Path(self._source).absolute()  # type: ignore[arg-type]

    @cached_property
    def loaded(self) -> tuple[Model, Options]:
        """The model, and the options with its nodes' names checked."""
        with importing:
            from onnx2cudnn._api.compiled_model import Origin
            from onnx2cudnn._compile.analysis.precision import resolve_kept_nodes
            from onnx2cudnn._importer.loading.loader import load_model
        assert self._source is not None
        self.origin = Origin(self._source)
        model = load_model(self.origin.open(self._compiled))
        options = resolve_kept_nodes(self._options, model.main)
        self._source = self._compiled = None
        return model, options

    def start_engine(
        self, device: Device, progress: Progress | None, stored: StoredPrograms | None
    ) -> Engine:
        with importing:
            from onnx2cudnn._runtime.programs.engine import Engine
        with device:
            return Engine(*self.loaded, device, self._choices, progress, stored)
