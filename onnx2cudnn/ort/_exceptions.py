"""Errors that handlers written for either ONNX Runtime or onnx2cudnn catch."""

import contextlib
from collections.abc import Iterator

from onnx2cudnn._util.errors import DeviceError, Error, InputError, ModelError, UnsupportedError


class Fail(Error, RuntimeError):
    """The base of the others."""


class InvalidArgument(Fail, InputError, ValueError):
    """ONNX Runtime raises this, `ValueError` or `RuntimeError`, by where it finds the mistake."""


class InvalidGraph(Fail, ModelError):
    """The model cannot be loaded."""


InvalidProtobuf = InvalidGraph


class NoSuchFile(Fail, ModelError):
    """There is no file at the model's path."""


class RuntimeException(Fail, ModelError):
    """The model breaks ONNX's rules on the inputs of this run."""


class NotImplemented(Fail, UnsupportedError):
    """The model or the call is valid, but onnx2cudnn cannot serve it."""


class EPFail(Fail, DeviceError):
    """The GPU or one of its libraries is missing or has failed."""


@contextlib.contextmanager
def translated(model_error: type[Fail] = RuntimeException) -> Iterator[None]:
    """Raises onnx2cudnn's errors under ONNX Runtime's names."""
    try:
        yield
    except Fail:
        raise
    except InputError as error:
        raise InvalidArgument(*error.args) from None
    except ModelError as error:
        raise model_error(*error.args) from None
    except UnsupportedError as error:
        raise NotImplemented(*error.args) from None  # noqa: F901
    except DeviceError as error:
        raise EPFail(*error.args) from None
