"""Every family of generated kernels."""

from importlib import import_module

from onnx2cudnn._backends.family import Family

# Folders of this package. Among candidates of equal standing, the earlier family is preferred.
_FOLDERS = (
    "conv.depthwise",
    "conv.stem",
    "gemm.wgmma",
    "gemm.mma",
    "gemm.matvec",
    "attention.append",
    "attention.decode",
    "attention.wgmma_short",
    "attention.wgmma_long",
    "attention.mma",
    "attention.key_spans",
    "lstm",
    "rows",
    "standalone",
    "pointwise",
)

FAMILIES: tuple[Family, ...] = tuple(
    import_module(f"{__package__}.{folder}").FAMILY for folder in _FOLDERS
)
