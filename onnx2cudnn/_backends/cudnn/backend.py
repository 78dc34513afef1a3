"""Builds cuDNN's execution plans for partitions."""

from __future__ import annotations

import threading
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from onnx2cudnn._backends.base import Declined, Effort, Plan, numbered
from onnx2cudnn._backends.cudnn import recurrent
from onnx2cudnn._backends.cudnn.translation import Translation
from onnx2cudnn._backends.kernels.attention import empty_row_filler
from onnx2cudnn._backends.kernels.backend import KernelBackend
from onnx2cudnn._device.gpu import Launch, Stream
from onnx2cudnn._ir import ops
from onnx2cudnn._options import Options
from onnx2cudnn._partition.partition import Partition
from onnx2cudnn.cudnn._engines import Engine, ExecutionPlan, engines
from onnx2cudnn.cudnn._library import Descriptor, Handle, StatusError, is_oldest_version, library
from onnx2cudnn.cudnn._refusal import Refusal


class CudnnBackend:
    def __init__(self, stream: Stream, options: Options, kernels: KernelBackend) -> None:
        library()
        self._stream, self._kernels = stream, kernels
        self._exact = options.precision == "fp32"
        self._idle_handles: list[Handle] = []
        self._kernel_caches: dict[Hashable, Descriptor] = {}
        self._kernel_cache_lock = threading.Lock()

    @cached_property
    def _handle(self) -> Handle:
        """The one that runs plans. Builders borrow their own, as a handle serves one thread."""
        return Handle(self._stream)

    @contextmanager
    def _borrowed_handle(self) -> Iterator[Handle]:
        try:
            handle = self._idle_handles.pop()
        except IndexError:
            handle = Handle(self._stream)
        try:
            yield handle
        finally:
            self._idle_handles.append(handle)

    def build(self, partition: Partition, effort: Effort) -> list[Plan]:
        with self._borrowed_handle() as handle:
            if isinstance(partition.nodes[0].op, ops.Recurrent):
                return recurrent.plans(partition, effort, self._exact, handle, lambda: self._handle)
            translations = [Translation(partition)]
            if effort.candidates > 1 and partition.stores_narrow:
                if any(node.op.name == "gelu" for node in partition.nodes):
                    translations.append(Translation(partition, quick_gelu=True))
            plans: list[Plan] = []
            for translation in translations:
                try:
                    for engine, plan in self._build(translation, handle, effort):
                        label = f"{engine}{', quick GELU' * translation.quick_gelu}"
                        plans.append(self._plan(partition, effort, translation, plan, label))
                except Refusal as refusal:
                    if not plans:
                        raise Declined(f"cuDNN refused it: {refusal._summary}") from None
            # With 9.29, runs on deserialised plans have given wrong results and faults.
            return plans if is_oldest_version() else numbered(plans)

    def restore(self, partition: Partition, effort: Effort, recipe: Any) -> Plan:
        if isinstance(recipe, int):
            return self.build(partition, effort)[recipe]
        translation = Translation(partition, recipe["quick_gelu"])
        if recipe["graph"] != str(translation.graph):
            raise Declined("the plan is for another graph")
        with self._borrowed_handle() as handle:
            try:
                plan = ExecutionPlan.deserialised(handle, recipe["plan"])
            except StatusError as error:
                raise Declined(str(error)) from None
        return self._plan(partition, effort, translation, plan, recipe["label"])

    def _plan(
        self,
        partition: Partition,
        effort: Effort,
        translation: Translation,
        built: ExecutionPlan,
        label: str,
    ) -> Plan:
        def bind(addresses: Sequence[int], workspace: int) -> Launch:
            by_tensor = {tensor: addresses[i] for tensor, i in translation.positions.items()}
            return built.bind(self._handle, translation.graph, by_tensor, workspace)

        def recipe() -> dict[str, Any]:
            graph, quick_gelu = str(translation.graph), translation.quick_gelu
            return {
                "label": label,
                "graph": graph,
                "quick_gelu": quick_gelu,
                "plan": built.serialised(),
            }

        plan, op = (
            Plan(label, bind, built.workspace_bytes, translation.restaged, recipe),
            partition.nodes[0].op,
        )
        if isinstance(op, ops.Attention) and op.empty_rows:
            return plan.followed_by(
                self._kernels.plan(empty_row_filler(partition, effort.specialise))
            )
        return plan

    def _build(
        self, translation: Translation, handle: Handle, effort: Effort
    ) -> list[tuple[Engine, ExecutionPlan]]:
        graph = translation.graph
        built: list[tuple[Engine, ExecutionPlan]] = []
        failures: list[str] = []
        compiled, most = 0, 4 * effort.candidates
        for engine in engines(graph, handle, exact=self._exact, most=64 if self._exact else most):
            if engine.compiles and not effort.specialise and not failures:
                if shared := self._from_kernel_cache(translation, handle):
                    return [shared]
            # Behind a precompiled engine, a compiled one is not worth its second.
            if built and engine.compiles and (compiled == effort.compilations or not compiled):
                continue
            try:
                built.append((engine, engine.build(handle)))
            except StatusError as error:
                failures.append(error.detail or error.status)
                continue
            compiled += engine.compiles
            if len(built) == effort.candidates or compiled == len(built) == effort.compilations:
                break
        if not built:
            raise Refusal(graph, "\n\n".join(failures))
        return built

    def _from_kernel_cache(
        self, translation: Translation, handle: Handle
    ) -> tuple[Engine, ExecutionPlan] | None:
        """A plan on a kernel that other shapes share, if cuDNN has such kernels for this graph."""
        graph = translation.graph
        topology = (
            tuple((op.name, *(x._uid for x in op.operands)) for op in graph._operations),
            tuple((x.dtype, x._order, tuple(n == 1 for n in x.shape)) for x in graph._tensors),
            tuple(
                repr(s)
                for op in graph._operations
                for s in op.settings.values()
                if isinstance(s, tuple)
            ),
        )
        try:
            engine = next(engines(graph, handle, exact=self._exact, dynamic=True, most=1))
            with self._kernel_cache_lock:
                if topology not in self._kernel_caches:
                    self._kernel_caches[topology] = engine.new_kernel_cache()
            return engine, engine.build(handle, self._kernel_caches[topology])
        except (Refusal, StatusError):
            return None

    def close(self) -> None:
        self._kernel_caches.clear()
        for handle in (*self._idle_handles, vars(self).get("_handle")):
            if handle:
                handle.close()
