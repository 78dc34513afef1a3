"""The errors that users see."""


class Error(Exception):
    """The base of every error that onnx2cudnn raises on purpose."""

    __module__ = "onnx2cudnn"


class ModelError(Error):
    """The model cannot be read, or breaks ONNX's rules."""

    __module__ = "onnx2cudnn"


class UnsupportedError(Error):
    """The model is valid, but uses something that onnx2cudnn cannot run."""

    __module__ = "onnx2cudnn"


class InputError(Error):
    """An input or an option does not suit the model."""

    __module__ = "onnx2cudnn"


class IndexFault(InputError):
    def __init__(self, index: int, size: int) -> None:
        super().__init__(f"index {index} is out of range for an axis of size {size}")
        self.index, self.size = index, size

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return InputError, self.args


class DeviceError(Error):
    """The GPU, its driver or one of NVIDIA's libraries is missing or has failed."""

    __module__ = "onnx2cudnn"
