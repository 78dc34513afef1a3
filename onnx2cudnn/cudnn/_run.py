"""Runs graphs and recurrent layers on NumPy arrays."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from contextlib import closing

import numpy as np
from numpy.typing import ArrayLike

from onnx2cudnn._device import memory
from onnx2cudnn._device.gpu import Command, Stream, open_gpu
from onnx2cudnn._device.memory import DeviceMemory
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.layout import Layout
from onnx2cudnn._ir.ops.recurrent import GATE_ORDER, GATES, Cell
from onnx2cudnn._ir.types import (
    FLOAT16,
    FLOAT32,
    FLOAT64,
    INTEGERS,
    Array,
    DType,
    Shape,
    TensorType,
)
from onnx2cudnn._util.errors import Error, InputError
from onnx2cudnn.cudnn._core import GraphCore
from onnx2cudnn.cudnn._engines import engines
from onnx2cudnn.cudnn._library import Handle, StatusError
from onnx2cudnn.cudnn._refusal import Refusal
from onnx2cudnn.cudnn._rnn import RecurrentPlan
from onnx2cudnn.cudnn._settings import STORED_TYPES
from onnx2cudnn.cudnn._tensor import Tensor


def _span(tensor: Tensor) -> TensorType:
    return TensorType(
        tensor.dtype, (Layout(tensor.dtype, tensor.strides).reach(tensor.shape)[1] + 1,)
    )


def _arranged(flat: Array, tensor: Tensor) -> Array:
    return np.ndarray(
        tensor.shape,
        tensor.dtype,
        flat.view(np.uint8),
        0,
        [s * flat.itemsize for s in tensor.strides],
    )


def _holds(dtype: DType, array: Array) -> bool:
    with np.errstate(invalid="ignore"):
        return array.dtype == dtype or np.array_equal(array.astype(dtype), array)


class Plan:
    """A built graph, with device memory for its tensors and its workspace."""

    __module__ = "onnx2cudnn.cudnn"

    def __init__(self, graph: GraphCore, device: int, tf32: bool) -> None:
        self._inputs = [x for x in graph._tensors if x._role == "input"]
        self._outputs = list(graph._outputs)
        self._lock = threading.Lock()
        self._stream = Stream(open_gpu(device))
        self._handle = Handle(self._stream)
        stored = [x for x in graph._tensors if x._is_stored]
        self._memory = {x: DeviceMemory(self._stream.gpu, _span(x).nbytes) for x in stored}
        self._workspaces: list[DeviceMemory] = []
        if graph._accumulated:
            onto, y = graph._accumulated
            self._memory[y] = self._memory[onto]
        addresses = {x: block.address for x, block in self._memory.items()}
        self._launches: list[Command] = []
        with self._stream.gpu:
            self.engine = self._append(graph, addresses, tf32)
            for sequel, shared in graph._sequels:
                if all(x in addresses for x in shared.values()):
                    self._append(sequel, {own: addresses[x] for own, x in shared.items()}, tf32)

    def _append(self, graph: GraphCore, addresses: Mapping[Tensor, int], tf32: bool) -> str:
        failures = []
        for engine in engines(graph, self._handle, exact=not tf32):
            try:
                plan = engine.build(self._handle)
            except StatusError as error:
                failures.append(error.detail or error.status)
                continue
            self._workspaces.append(
                workspace := DeviceMemory(self._stream.gpu, plan.workspace_bytes)
            )
            self._launches.append(plan.bind(self._handle, graph, addresses, workspace.address))
            return str(engine)
        raise Refusal(graph, "\n\n".join(failures))

    def run(self, inputs: Mapping[Tensor, ArrayLike]) -> list[Array]:
        """Takes an array of any layout for each input. Gives the outputs, in the order declared."""
        if stray := set(inputs).symmetric_difference(self._inputs):
            raise InputError(f"{next(iter(stray))!r} is missing, or is not an input of this graph")
        with self._lock, self._stream.gpu:
            if self._stream.handle is None:
                raise Error("the plan is closed; build it again")
            for tensor in self._inputs:
                array = np.asarray(inputs[tensor])
                if array.shape != tensor.shape or (
                    array.dtype.kind not in "biuf" and array.dtype not in STORED_TYPES
                ):
                    raise InputError(f"{tensor!r} was given {array.dtype}{list(array.shape)}")
                if tensor.dtype in INTEGERS and not _holds(tensor.dtype, array):
                    raise InputError(f"{tensor!r} was given numbers that it cannot hold")
                flat = np.zeros(_span(tensor).shape, tensor.dtype)
                _arranged(flat, tensor)[...] = array
                memory.copy(
                    self._stream, self._memory[tensor].address, flat.ctypes.data, flat.nbytes
                )
            for launch in self._launches:
                launch()
            return [
                _arranged(memory.download(self._stream, self._memory[y].address, _span(y)), y)
                for y in self._outputs
            ]

    def close(self) -> None:
        with self._lock:
            self._launches.clear()
            for resource in (*self._memory.values(), *self._workspaces, self._handle, self._stream):
                resource.close()

    def __enter__(self) -> Plan:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def rnn(
    cell: Cell,
    x: ArrayLike,
    w: ArrayLike,
    r: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    states: Sequence[ArrayLike] = (),
    lengths: Sequence[int] | None = None,
    batch_first: bool = False,
    device: int = 0,
    tf32: bool = False,
) -> list[Array]:
    """Runs one "lstm", "gru", "tanh" or "relu" layer. Gives every step, then the last states.

    `x` is `[steps, batch, inputs]`, or `[batch, steps, inputs]` with `batch_first`, and so is the
    first result, with `directions * hidden` features. States are `[directions, batch, hidden]`.
    `w`, `r` and `bias` are as ONNX has them. The GRU is ONNX's `linear_before_reset=1`.
    """
    x = np.asarray(x)
    w, r = np.asarray(w, x.dtype), np.asarray(r, x.dtype)
    if (
        cell not in GATES
        or x.dtype not in (FLOAT16, FLOAT32, FLOAT64)
        or not x.ndim == w.ndim == r.ndim == 3
        or not x.size
    ):
        raise InputError(f"rnn takes a cell from {list(GATES)}, and float arrays of rank 3")
    x = x.swapaxes(0, 1) if batch_first else x
    (steps, batch, inputs), directions, hidden, gates = x.shape, len(w), r.shape[2], GATES[cell]
    state = TensorType(x.dtype, (directions, batch, hidden))
    bias = (
        np.zeros((directions, 2 * gates * hidden), x.dtype)
        if bias is None
        else np.asarray(bias, x.dtype)
    )
    state_count = 2 if cell == "lstm" else 1
    zeros = [np.zeros(state.shape, x.dtype)] * state_count
    initial = [np.asarray(s, x.dtype) for s in states] or zeros
    wanted: list[Shape] = [(directions, gates * hidden, n) for n in (inputs, hidden)] + [
        (directions, 2 * gates * hidden)
    ]
    wanted += [state.shape] * state_count
    if directions > 2 or [a.shape for a in (w, r, bias, *initial)] != wanted:
        raise InputError(
            f"w, r, bias and the states must have the shapes {wanted}, in one or two directions"
        )
    op = ops.Recurrent(cell, (steps,) * batch if lengths is None else tuple(map(int, lengths)))
    if len(op.lengths) != batch or not all(1 <= n <= steps for n in op.lengths):
        raise InputError(f"lengths must be {batch} numbers between 1 and {steps}")

    def reordered(parameter: Array, groups: int = 1) -> Array:
        return parameter.reshape(directions * groups, gates, -1)[:, GATE_ORDER[cell]].reshape(
            directions, -1
        )

    weights = np.concatenate(
        [np.hstack([reordered(w), reordered(r)]).ravel(), reordered(bias, 2).ravel()]
    )
    types = [TensorType(x.dtype, (steps, batch, directions * hidden)), *[state] * len(initial)]
    stream = Stream(gpu := open_gpu(device))
    with gpu, closing(stream), closing(Handle(stream)) as handle:
        plan = RecurrentPlan(handle, op, TensorType(x.dtype, x.shape), state, exact=not tf32)
        given = [memory.upload(stream, array) for array in (x, weights, *initial)]
        *results, workspace = (
            DeviceMemory(gpu, n) for n in (*(t.nbytes for t in types), plan.workspace_bytes)
        )
        plan.bind(
            handle, [m.address for m in given], [m.address for m in results], workspace.address
        )()
        y, *last = (
            memory.download(stream, m.address, t) for m, t in zip(results, types, strict=True)
        )
    return [y.swapaxes(0, 1) if batch_first else y, *last]
