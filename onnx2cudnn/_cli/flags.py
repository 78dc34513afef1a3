"""The flags that commands share."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias, TypeVar, get_args

import click

from onnx2cudnn._ir.options import Padding, Precision, Prefer, Tune

F = TypeVar("F", bound=Callable[..., Any])
# Each --shape in turn: the input's name, which may be empty, and its sizes or ranges of them.
GivenShape: TypeAlias = tuple[int | tuple[int, int], ...]
Shapes: TypeAlias = Sequence[tuple[str, GivenShape]]
Dims: TypeAlias = Mapping[str, int | tuple[int, int]]

_SIZE = r"([0-9]+)(?:\s*\.\.\s*([0-9]+))?"


def single_option(*names: str, **settings: Any) -> Callable[[F], F]:
    """An option with one value. Left to itself, click keeps the last of several in silence."""

    def only_value(_: click.Context, __: click.Parameter, values: Sequence[Any]) -> Any:
        if len(distinct := dict.fromkeys(values)) > 1:
            raise click.BadParameter(f"it is given as {' and '.join(map(str, distinct))}; keep one")
        return next(iter(distinct), None)

    return click.option(*names, multiple=True, callback=only_value, **settings)


def defaulted_option(name: str, default: Any, text: str, type: Any = str) -> Callable[[F], F]:
    return single_option(name, default=[default], show_default=True, type=type, help=text)


def output_option(*names: str, **settings: Any) -> Callable[[F], F]:
    return single_option(*names, type=click.Path(dir_okay=False, path_type=Path), **settings)


def _shape(text: str) -> tuple[str, GivenShape]:
    name, _equals, sizes = text.rpartition("=")
    sizes = sizes.strip().strip("()[]").strip().rstrip(",")
    if not re.fullmatch(rf"({_SIZE}\s*([xX\u00d7,]\s*{_SIZE}\s*)*)?", sizes):
        raise ValueError(f"{text!r} is not of the form NAME=1x3x224x224, or NAME=1..32x4..256")
    found = re.findall(_SIZE, sizes)
    return name.strip(), tuple((int(low), int(high)) if high else int(low) for low, high in found)


def _dim(text: str) -> tuple[str, int | tuple[int, int]]:
    name, _equals, size = text.rpartition("=")
    if not (name.strip() and (found := re.fullmatch(_SIZE, size.strip()))):
        raise ValueError(f"{text!r} is not of the form NAME=8, or NAME=4..256")
    return name.strip(), (int(found[1]), int(found[2])) if found[2] else int(found[1])


def _distinct_dims(_: click.Context, __: click.Parameter, given: Sequence[Any]) -> Dims:
    dims = dict(given)
    for name in (name for name, size in given if dims[name] != size):
        raise click.BadParameter(f"{name!r} is given more than once; keep one")
    return dims


def byte_count(text: str) -> int:
    found = re.fullmatch(r"([0-9]{1,20}(?:\.[0-9]+)?)\s*(?:([kmgt])(i?))?b?", text.strip().lower())
    if not found:
        raise ValueError(f"{text!r} is not a size such as 4GiB, 500MB or 1048576")
    number, prefix, is_binary = found.groups()
    return int(float(number) * (1024 if is_binary else 1000) ** " kmgt".index(prefix or " "))


def _device(text: str) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", text):
        raise ValueError(f"{text!r} is not one of auto, cuda, cuda:N, cpu")
    return text


json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
input_option = click.option(
    "-i",
    "--input",
    "files",
    multiple=True,
    metavar="[NAME=]FILE",
    help="An input, as .npy or ONNX .pb; or several by name, as .npz.",
)


def model_options(command: F) -> F:
    return click.argument("model")(session_options(json_option(command)))


def session_options(command: F) -> F:
    """An option that is not given is None, so that a compiled model's own applies."""

    def choice(name: str, kind: Any, default: str, text: str) -> Callable[[F], F]:
        return single_option(
            name, type=click.Choice(get_args(kind)), help=f"{text}  [default: {default}]"
        )

    for decorate in (
        single_option(
            "--memory-limit",
            type=byte_count,
            metavar="SIZE",
            help="The most device memory to hold, as in 4GiB.",
        ),
        choice("--padding", Padding, "exact", "With skip, hidden tokens are zeros in the outputs."),
        choice("--prefer", Prefer, "fastest", "With cudnn, all that cuDNN accepts runs on it."),
        choice("--tune", Tune, "quick", "How many candidates to time."),
        click.option(
            "--keep-fp32",
            multiple=True,
            callback=lambda _, __, names: names or None,
            metavar="NODE",
            help="A node that stays in float32 under fp16 and bf16.",
        ),
        choice("--precision", Precision, "tf32", "How a float32 model computes."),
        single_option(
            "--device",
            type=_device,
            default=["auto"],
            show_default=True,
            metavar="DEVICE",
            help="auto, cuda, cuda:N or cpu.",
        ),
        click.option(
            "--dim",
            "dims",
            type=_dim,
            multiple=True,
            callback=_distinct_dims,
            metavar="NAME=8",
            help="The size of a named dimension, in every input. It may be a range too.",
        ),
        click.option(
            "--shape",
            "shapes",
            type=_shape,
            multiple=True,
            metavar="NAME=1x3x224x224",
            help="The shape of an input. A size may be a range, as in 1..32.",
        ),
    ):
        command = decorate(command)
    return command
