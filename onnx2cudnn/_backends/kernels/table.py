"""Every family of generated kernels."""

from importlib import import_module

from onnx2cudnn._backends.candidate import Family

# Folders of this package. Among candidates of equal standing, the earlier family is preferred.
_FOLDERS = (
    "depthwise",
    "stem",
    "gemm_wgmma",
    "gemm_mma",
    "matvec",
    "append",
    "decode_attention",
    "short_attention",
    "long_attention",
    "attention",
    "key_spans",
    "lstm",
    "rows",
    "standalone",
    "pointwise",
)

FAMILIES: tuple[Family, ...] = tuple(
    import_module(f"{__package__}.{folder}").FAMILY for folder in _FOLDERS
)
