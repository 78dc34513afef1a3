"""ONNX Runtime's contributed ops, of the domain com.microsoft."""

from onnx2cudnn._importer.lowerings.microsoft import (  # noqa: F401
    attention,
    decoder,
    diffusion,
    experts,
    gemm,
    general,
    hybrid,
    nbits,
    packing,
    paged,
    qoperators,
    rotary,
)
