"""One function for each ONNX op. Importing a module registers its lowerings."""

from onnx2cudnn._importer.lowerings import (  # noqa: F401
    activations,
    arithmetic,
    attention,
    constants,
    convolution,
    gradients,
    indexing,
    normalization,
    pooling,
    products,
    recurrent,
    reductions,
    resize,
    shapes,
)
