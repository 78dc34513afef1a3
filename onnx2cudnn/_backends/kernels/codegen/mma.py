"""The types that the `mma_sync` of mma.cuh multiplies, and on which GPUs."""

from __future__ import annotations

from onnx2cudnn._backends.kernels.codegen.source import c_type
from onnx2cudnn._device.target import Target
from onnx2cudnn._ir.declined import Declined
from onnx2cudnn._ir.types import BFLOAT16, FLOAT8S, FLOAT32, DType

PTX_TYPES = {"int8": "s8", "uint8": "u8", "float8_e4m3fn": "e4m3", "float8_e5m2": "e5m2"}
PTX_TYPES["float32"] = "tf32"


def arithmetic(x: DType, w: DType) -> str:
    """The tag that selects the instruction for factors of these types."""
    if x.itemsize > 1:
        return "tf32" if x == FLOAT32 else c_type(x)
    names = (PTX_TYPES[each.name] if each in FLOAT8S else c_type(each) for each in (x, w))
    return f"Codes<{', '.join(names)}>"


def why_not_on_mma(dtype: DType, target: Target) -> Declined | None:
    if dtype in FLOAT8S and not target.has_fp8:
        return Declined(f"FP8 tensor cores need Ada or newer, and this is {target}")
    if dtype == BFLOAT16 and not target.has_bfloat16:
        return Declined(f"bfloat16 tensor cores need Ampere or newer, and this is {target}")
    if dtype == FLOAT32 and not target.has_tf32:
        return Declined(f"TF32 needs Ampere or newer, and this is {target}; use precision 'fp16'")
    return None
