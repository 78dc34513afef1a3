"""Recurrent layers, which only cuDNN's older API has."""

from __future__ import annotations

import ctypes
import itertools
from collections.abc import Sequence
from ctypes import byref, c_int, c_size_t, c_void_p

from onnx2cudnn._device.cuda_graph import GpuCommand
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.ops.recurrent import GATES, Cell
from onnx2cudnn._ir.types import NARROW_FLOATS, TensorType, compute_dtype
from onnx2cudnn._util.errors import DeviceError
from onnx2cudnn.cudnn._library import DATA_TYPES, Handle, check, library

ALGORITHMS = {"standard": 0, "persistent": 1, "persistent for small states": 3}
_CELLS: dict[Cell, int] = {"relu": 0, "tanh": 1, "lstm": 2, "gru": 3}
_TF32_ALLOWED, _TENSOR_CORES, _FMA_ONLY = 0, 1, 3
_UNPACKED, _PACKED = 0, 1
_PADDED_IO_DISABLED, _PADDED_IO_ENABLED = 0, 1
_DOUBLE_BIAS = 2
_INFERENCE = 0


class _Legacy:
    def __init__(self, kind: str) -> None:
        self.pointer = c_void_p()
        self._destroy = getattr(library(), f"cudnnDestroy{kind}Descriptor")
        check(getattr(library(), f"cudnnCreate{kind}Descriptor")(byref(self.pointer)))

    def __del__(self) -> None:
        if self.pointer:
            self._destroy(self.pointer)


class RecurrentPlan:
    """Runs `ops.Recurrent` on dense operands of these types."""

    def __init__(
        self,
        handle: Handle,
        op: ops.Recurrent,
        x: TensorType,
        state: TensorType,
        *,
        exact: bool,
        algorithm: str = "standard",
    ) -> None:
        cudnn, dtype = library(), DATA_TYPES[x.dtype]
        (steps, batch, inputs), (directions, _, hidden) = x.shape, state.shape
        ragged = min(op.lengths) < steps
        math_type = (
            _TENSOR_CORES if x.dtype in NARROW_FLOATS else _FMA_ONLY if exact else _TF32_ALLOWED
        )
        self._dropout, self._layer, self._state = (
            _Legacy("Dropout"),
            _Legacy("RNN"),
            _Legacy("Tensor"),
        )
        check(
            cudnn.cudnnSetDropoutDescriptor(
                self._dropout.pointer,
                handle.handle,
                ctypes.c_float(0),
                None,
                c_size_t(0),
                ctypes.c_uint64(0),
            )
        )
        check(
            cudnn.cudnnSetRNNDescriptor_v8(
                self._layer.pointer,
                ALGORITHMS[algorithm],
                _CELLS[op.cell],
                _DOUBLE_BIAS,
                directions - 1,
                0,
                dtype,
                DATA_TYPES[compute_dtype(x.dtype)],
                math_type,
                inputs,
                hidden,
                hidden,
                1,
                self._dropout.pointer,
                _PADDED_IO_ENABLED if ragged else _PADDED_IO_DISABLED,
            )
        )
        sizes, strides = (c_int * 3)(*state.shape), (c_int * 3)(batch * hidden, hidden, 1)
        check(cudnn.cudnnSetTensorNdDescriptor(self._state.pointer, dtype, 3, sizes, strides))
        self._x, self._y = _Legacy("RNNData"), _Legacy("RNNData")
        self._host = lengths, zero = (c_int * batch)(*op.lengths), ctypes.c_double(0)
        for data, width in ((self._x, inputs), (self._y, directions * hidden)):
            check(
                cudnn.cudnnSetRNNDataDescriptor(
                    data.pointer,
                    dtype,
                    _UNPACKED if ragged else _PACKED,
                    steps,
                    batch,
                    width,
                    lengths,
                    byref(zero),
                )
            )

        self._weight_bytes, workspace, reserve = c_size_t(), c_size_t(), c_size_t()
        check(
            cudnn.cudnnGetRNNWeightSpaceSize(
                handle.handle, self._layer.pointer, byref(self._weight_bytes)
            )
        )
        check(
            cudnn.cudnnGetRNNTempSpaceSizes(
                handle.handle,
                self._layer.pointer,
                _INFERENCE,
                self._x.pointer,
                byref(workspace),
                byref(reserve),
            )
        )
        self.workspace_bytes = workspace.value
        self._check_packing(handle, GATES[op.cell], directions, inputs, hidden, x.dtype.itemsize)

    def _check_packing(
        self, handle: Handle, gates: int, directions: int, inputs: int, hidden: int, itemsize: int
    ) -> None:
        """cuDNN does not promise where each weight goes, so its answer is compared with ours."""
        base, found, described = 1 << 32, [], (_Legacy("Tensor"), _Legacy("Tensor"))
        for direction, index in itertools.product(range(directions), range(2 * gates)):
            matrix, bias = c_void_p(), c_void_p()
            check(
                library().cudnnGetRNNWeightParams(
                    handle.handle,
                    self._layer.pointer,
                    direction,
                    self._weight_bytes,
                    c_void_p(base),
                    index,
                    described[0].pointer,
                    byref(matrix),
                    described[1].pointer,
                    byref(bias),
                )
            )
            found.append((matrix.value, bias.value))
        sizes = ([hidden * inputs] * gates + [hidden * hidden] * gates) * directions + [
            hidden
        ] * len(found)
        starts = [base + itemsize * start for start in itertools.accumulate(sizes, initial=0)]
        if found != list(zip(starts, starts[len(found) : -1], strict=False)):
            raise DeviceError(
                "this cuDNN packs recurrent weights in an unknown way; install version 9.19"
            )

    def bind(
        self, handle: Handle, inputs: Sequence[int], outputs: Sequence[int], workspace: int
    ) -> GpuCommand:
        """The addresses of the op's inputs and results. A last state at address 0 is not stored."""
        (x, weights, h, c), (y, last_h, last_c) = (
            map(c_void_p, (*inputs, 0)[:4]),
            map(c_void_p, (*outputs, 0)[:3]),
        )
        state = self._state.pointer
        arguments = (
            self._layer.pointer,
            _INFERENCE,
            None,
            self._x.pointer,
            x,
            self._y.pointer,
            y,
            state,
            h,
            last_h,
            state,
            c,
            last_c,
            self._weight_bytes,
            weights,
            c_size_t(self.workspace_bytes),
            c_void_p(workspace),
            c_size_t(0),
            None,
        )
        return handle.command(library().cudnnRNNForward, arguments, self)
