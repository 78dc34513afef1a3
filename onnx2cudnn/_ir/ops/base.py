"""What every primitive provides."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from onnx2cudnn._ir import limits
from onnx2cudnn._ir.types import (
    FLOAT8S,
    FLOAT32,
    FLOAT64,
    INT32,
    Array,
    DType,
    Shape,
    TensorType,
    widened,
)
from onnx2cudnn._util.errors import ModelError


@dataclass(frozen=True)
class Op:
    """A primitive and its attributes.

    `infer` maps input types to the result's type, and `evaluate` maps arrays to the result. An op
    with several results gives a list from both. `evaluate` sees 16-bit floats as float32.
    """

    kind: ClassVar[str]
    is_folded: ClassVar[bool] = True  # where its operands are constants

    if TYPE_CHECKING:
        infer: ClassVar[Callable[..., TensorType | list[TensorType]]]
        evaluate: ClassVar[Callable[..., Any]]

    @property
    def name(self) -> str:
        return self.kind

    @property
    def sizes(self) -> Shape:
        """The attributes that may be symbolic."""
        return ()

    def with_sizes(self, change: Callable[[int], int]) -> Op:
        return self

    def results(self, *inputs: TensorType) -> Sequence[TensorType]:
        inferred = self.infer(*inputs)
        results = inferred if isinstance(inferred, list) else (inferred,)
        for result in results:
            limits.check_tensor(result.shape)
        return results

    def run(self, inputs: Sequence[Array], dtypes: Sequence[DType]) -> list[Array]:
        """Evaluates the op, and rounds its results to `dtypes`."""
        with np.errstate(all="ignore"):
            evaluated = self.evaluate(*map(widened, inputs))
            results = evaluated if isinstance(evaluated, list) else [evaluated]
            return [
                np.asarray(result).astype(dtype, copy=False)
                for result, dtype in zip(results, dtypes, strict=True)
            ]


def common_dtype(*types: TensorType) -> DType:
    dtype = types[0].dtype
    for other in types:
        if other.dtype != dtype:
            raise ModelError(f"operands must have one element type, not {dtype} and {other.dtype}")
    return dtype


def sum_dtype(x: TensorType, w: TensorType) -> DType:
    """Of a product's result. Operands of 8 bits are summed in 32."""
    if x.dtype.itemsize == w.dtype.itemsize == 1:
        return FLOAT32 if x.dtype in FLOAT8S else INT32
    return common_dtype(x, w)


def summable(x: Array) -> Array:
    """NumPy would multiply 8-bit integers in their own type. Doubles are exact, and quick."""
    return x.astype(FLOAT64) if x.dtype.itemsize == 1 else x
