"""From a graph to engines, and from an engine to an execution plan."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from onnx2cudnn._device.cuda_graph import GpuCommand
from onnx2cudnn._ir.types import FLOAT32, Array
from onnx2cudnn.cudnn._core import GraphCore
from onnx2cudnn.cudnn._enums import Attr, Heuristics, Kind, Knob, Note, Type
from onnx2cudnn.cudnn._library import (
    Descriptor,
    Handle,
    StatusError,
    last_error,
    library,
)
from onnx2cudnn.cudnn._refusal import Refusal, known_fault, wrong_engines
from onnx2cudnn.cudnn._tensor import Tensor

_RUNTIME_COMPILATION = 0
_MOST_KNOBS = 20
# Every plan accumulates in full precision, and gives the same bits on every run.
_NEVER = frozenset(
    {
        Note.DOWN_CONVERT_INPUTS,
        Note.REDUCED_PRECISION_REDUCTION,
        Note.NONDETERMINISTIC,
        Note.FFT,
        Note.WINOGRAD,
    }
)


def described_device(description: str) -> Descriptor:
    """A GPU that is not there, from cuDNN's JSON form of it. It can be asked for engines."""
    json = (Type.CHAR, description.encode() + b"\0")
    return Descriptor(Kind.DEVICEPROP, {Attr.DEVICEPROP_JSON_REPRESENTATION: json})


@dataclass(frozen=True, eq=False)
class Engine:
    """An engine with its knobs set, as the heuristics offer it."""

    config: Descriptor
    index: int
    compiles: bool  # at run time, which takes about a second
    graph: Descriptor

    def __str__(self) -> str:
        return f"engine {self.index}, {'compiled at run time' if self.compiles else 'precompiled'}"

    @property
    def knobs(self) -> dict[int, int]:
        settings = {}
        for choice in self.config.children(
            Attr.ENGINECFG_KNOB_CHOICES, Kind.KNOB_CHOICE, _MOST_KNOBS
        ):
            (knob,) = choice.values(Attr.KNOB_CHOICE_KNOB_TYPE, Type.KNOB_TYPE, 1)
            (settings[knob],) = choice.values(Attr.KNOB_CHOICE_KNOB_VALUE, Type.INT64, 1)
        return settings

    def turned(self, knob: Knob, value: int) -> Engine | None:
        """With another setting of one knob, if cuDNN accepts that."""
        if (knobs := self.knobs).get(knob, value) == value:
            return None
        (engine,) = self.config.children(Attr.ENGINECFG_ENGINE, Kind.ENGINE, 1)
        try:
            choices = [
                Descriptor(
                    Kind.KNOB_CHOICE,
                    {
                        Attr.KNOB_CHOICE_KNOB_TYPE: (Type.KNOB_TYPE, each),
                        Attr.KNOB_CHOICE_KNOB_VALUE: setting,
                    },
                )
                for each, setting in (knobs | {knob: value}).items()
            ]
            config = Descriptor(
                Kind.ENGINECFG,
                {Attr.ENGINECFG_ENGINE: engine, Attr.ENGINECFG_KNOB_CHOICES: choices},
            )
        except StatusError:
            return None
        return replace(self, config=config)

    def build(self, handle: Handle) -> ExecutionPlan:
        """A plan for these very sizes. cuDNN's kernel cache would share kernels between shapes,
        but with it attention gives wrong numbers or hangs, and pooling faults the GPU."""
        return ExecutionPlan(
            {
                Attr.EXECUTION_PLAN_HANDLE: (Type.HANDLE, handle.handle),
                Attr.EXECUTION_PLAN_ENGINE_CONFIG: self.config,
            },
            self,
        )


def engines(
    graph: GraphCore, target: Handle | Descriptor, *, exact: bool, most: int = 64
) -> Iterator[Engine]:
    """cuDNN's engines for `graph`, likeliest first. Raises `Refusal` if there is none.

    `exact` rules out TF32.
    """
    if fault := known_fault(graph):
        raise Refusal(graph, fault)
    float32 = graph._operations[0].operands[0].dtype == FLOAT32
    multiplies = any(op.name.startswith(("conv", "matmul")) for op in graph._operations)
    unwanted = _NEVER | {Note.TENSOR_CORE} if exact and float32 and multiplies else _NEVER
    exact_gelu = {"matmul", "gelu"} <= {op.name for op in graph._operations}
    found, complaints = False, ""
    last_error()
    try:
        operations = Descriptor(
            Kind.OPERATIONGRAPH,
            {
                Attr.OPERATIONGRAPH_OPS: graph._describe(),
                Attr.OPERATIONGRAPH_HANDLE: (Type.HANDLE, target.handle)
                if isinstance(target, Handle)
                else None,
            },
        )
    except StatusError as error:
        raise Refusal(graph, error.detail or error.status) from None
    for mode in (Heuristics.A, Heuristics.FALLBACK):
        try:
            heuristics = Descriptor(
                Kind.ENGINEHEUR,
                {
                    Attr.ENGINEHEUR_OPERATION_GRAPH: operations,
                    Attr.ENGINEHEUR_MODE: (Type.HEUR_MODE, mode),
                    Attr.ENGINEHEUR_DEVICEPROP: None if isinstance(target, Handle) else target,
                },
            )
            count = min(most, heuristics.count(Attr.ENGINEHEUR_RESULTS))
            configs = heuristics.children(Attr.ENGINEHEUR_RESULTS, Kind.ENGINECFG, count)
        except StatusError as error:
            complaints += f"{error.detail or error.status}\n"
            continue
        if not configs:
            complaints += f"{last_error()}\n"
        for config in configs:
            (engine,) = config.children(Attr.ENGINECFG_ENGINE, Kind.ENGINE, 1)
            if notes := unwanted.intersection(
                engine.values(Attr.ENGINE_NUMERICAL_NOTE, Type.NUMERICAL_NOTE)
            ):
                inexact = "computes in TF32" if Note.TENSOR_CORE in notes else "gives up precision"
                complaints = f"an engine that {inexact} was passed over\n{complaints}"
                continue
            (index,) = engine.values(Attr.ENGINE_GLOBAL_INDEX, Type.INT64, 1)
            behaviour = engine.values(Attr.ENGINE_BEHAVIOR_NOTE, Type.BEHAVIOR_NOTE)
            compiles = _RUNTIME_COMPILATION in behaviour
            if exact_gelu and not compiles:
                continue  # this engine hands over to cuBLASLt, whose only GELU is the tanh one
            if index in wrong_engines(graph):
                continue
            found = True
            yield Engine(config, index, compiles, operations)
    if not found:
        raise Refusal(graph, complaints)


class ExecutionPlan:
    def __init__(self, settings: Mapping[Attr, Any], engine: object = None) -> None:
        self._descriptor = Descriptor(Kind.EXECUTION_PLAN, settings)
        self._engine = engine  # owns the operation graph, which the plan may refer to
        (self.workspace_bytes,) = self._descriptor.values(
            Attr.EXECUTION_PLAN_WORKSPACE_SIZE, Type.INT64, 1
        )

    def serialised(self) -> str | None:
        """Valid for this kind of GPU and this version of cuDNN only. Some engines offer none."""
        name, plan = Attr.EXECUTION_PLAN_JSON_REPRESENTATION, self._descriptor
        try:
            text: bytes = plan.values(name, Type.CHAR, plan.count(name, Type.CHAR))
        except StatusError:
            return None
        return text.rstrip(b"\0").decode()

    @staticmethod
    def deserialised(handle: Handle, text: str) -> ExecutionPlan:
        return ExecutionPlan(
            {
                Attr.EXECUTION_PLAN_HANDLE: (Type.HANDLE, handle.handle),
                Attr.EXECUTION_PLAN_JSON_REPRESENTATION: (Type.CHAR, text.encode() + b"\0"),
            }
        )

    def bind(
        self, handle: Handle, graph: GraphCore, addresses: Mapping[Tensor, int], workspace: int
    ) -> GpuCommand:
        return self.bind_by_uid(handle, graph._by_uid(addresses), graph._scalars(), workspace)

    def bind_by_uid(
        self,
        handle: Handle,
        addresses: Mapping[int, int],
        scalars: Mapping[int, Array],
        workspace: int,
    ) -> GpuCommand:
        by_uid = {uid: x.ctypes.data for uid, x in scalars.items()} | dict(addresses)
        pack = Descriptor(
            Kind.VARIANT_PACK,
            {
                Attr.VARIANT_PACK_UNIQUE_IDS: list(by_uid),
                Attr.VARIANT_PACK_DATA_POINTERS: (Type.VOID_PTR, list(by_uid.values())),
                Attr.VARIANT_PACK_WORKSPACE: (Type.VOID_PTR, workspace),
            },
        )
        execute = library().cudnnBackendExecute
        return handle.command(
            execute, (self._descriptor.pointer, pack.pointer), (self, pack, scalars)
        )
