"""Matrix products."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from onnx2cudnn._ir.dims import all_equal, equal
from onnx2cudnn._ir.ops.base import Op, sum_dtype, summable
from onnx2cudnn._ir.types import Array, TensorType
from onnx2cudnn._util.errors import ModelError


@dataclass(frozen=True)
class MatMul(Op):
    """`[..., M, K]` by either one matrix `[K, N]`, or by `[..., K, N]` with the same batch axes."""

    kind = "matmul"

    def infer(self, a: TensorType, b: TensorType) -> TensorType:
        same_batch = len(b.shape) == 2 or all_equal(a.shape[:-2], b.shape[:-2])
        if not (same_batch and equal(a.shape[-1], b.shape[-2])):
            raise ModelError(f"{a} and {b} cannot be multiplied")
        return TensorType(sum_dtype(a, b), (*a.shape[:-1], b.shape[-1]))

    def evaluate(self, a: Array, b: Array) -> Any:
        a, b = summable(a), summable(b)
        return np.tensordot(a, b, 1) if b.ndim == 2 else a @ b
