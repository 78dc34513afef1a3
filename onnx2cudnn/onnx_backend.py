"""ONNX's standard backend interface. Models run in `fp32`, untuned, unless options say otherwise.

outputs = onnx2cudnn.onnx_backend.prepare(model, "CUDA").run([x])
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import onnx
from onnx.backend import base

from onnx2cudnn._api.session import Session
from onnx2cudnn._device.driver import device_count
from onnx2cudnn._importer.loading.loader import load_model
from onnx2cudnn._importer.loading.schemas import NEWEST_OPSET
from onnx2cudnn._util.errors import DeviceError, InputError, UnsupportedError

__all__ = [
    "Backend",
    "BackendRep",
    "is_compatible",
    "prepare",
    "run_model",
    "run_node",
    "supports_device",
]


class BackendRep(base.BackendRep):
    """A prepared model. Closing its `session` frees it."""

    def __init__(self, session: Session) -> None:
        self.session = session

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Takes a mapping, a list in the model's order, or one array.

        The outputs can be indexed by position or by name.
        """
        if kwargs:
            raise InputError(f"run takes no option {next(iter(kwargs))!r}; give it to prepare")
        if not isinstance(inputs, Mapping):
            given = inputs if isinstance(inputs, list | tuple) else [inputs]
            names = [info.name for info in self.session.inputs]
            if len(given) > len(names):
                raise InputError(f"{len(given)} inputs were given; the model takes {names}")
            inputs = dict(zip(names, given, strict=False))
        outputs, names = self.session.run(inputs), [info.name for info in self.session.outputs]
        return base.namedtupledict("Outputs", names)(*(outputs[name] for name in names))


class Backend(base.Backend):
    """A device is "CPU", "CUDA" or "CUDA:N". Other keyword arguments go to `Session`."""

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CUDA", **kwargs: Any) -> bool:
        try:
            load_model(model)
        except UnsupportedError:
            return False
        return True

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CUDA", **kwargs: Any) -> BackendRep:
        # ONNX's test runner passes each test's tolerances along with the options.
        options: dict[str, Any] = {"precision": "fp32", "tune": "off"}
        options |= {name: value for name, value in kwargs.items() if name not in ("rtol", "atol")}
        return BackendRep(Session(model, device=device.lower(), **options))

    @classmethod
    def run_model(
        cls, model: onnx.ModelProto, inputs: Any, device: str = "CUDA", **kwargs: Any
    ) -> tuple[Any, ...]:
        prepared = cls.prepare(model, device, **kwargs)
        with prepared.session:
            return prepared.run(inputs)

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CUDA",
        outputs_info: Sequence[Any] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """Runs one node on tensors, at `opset_version` or the newest. Output types are inferred."""
        newest = min(NEWEST_OPSET, onnx.defs.onnx_opset_version()) if not node.domain else 1
        opset = onnx.helper.make_opsetid(node.domain, kwargs.pop("opset_version", newest))
        if not isinstance(inputs, Mapping):
            inputs = dict(zip(filter(None, node.input), inputs, strict=False))
        taken, given = (
            [onnx.ValueInfoProto(name=name) for name in dict.fromkeys(names) if name]
            for names in (node.input, node.output)
        )
        graph = onnx.helper.make_graph([node], node.op_type, taken, given)
        return cls.run_model(
            onnx.helper.make_model(graph, opset_imports=[opset]), inputs, device, **kwargs
        )

    @classmethod
    def supports_device(cls, device: str) -> bool:
        kind, _, ordinal = device.upper().partition(":")
        if kind != "CUDA" or not (ordinal or "0").isdecimal():
            return device.upper() == "CPU"
        try:
            return int(ordinal or 0) < device_count()
        except DeviceError:
            return False


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
