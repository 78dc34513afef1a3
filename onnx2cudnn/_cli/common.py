"""The flags and the output that commands share."""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, get_args

import click

from onnx2cudnn._errors import Error
from onnx2cudnn._options import Precision, Prefer, Tune
from onnx2cudnn._report.text import printable

if TYPE_CHECKING:
    from onnx2cudnn._ir.types import Shape
    from onnx2cudnn._session import Session

F = TypeVar("F", bound=Callable[..., Any])


def notice(text: str) -> None:
    """A message's own later lines are indented, so any other line break came with a name."""
    click.echo("\n".join(map(printable, re.split(r"\n(?=  )", text))), err=True)


def print_json(document: Any) -> None:
    click.echo(json.dumps(document, indent=2, allow_nan=False))


def _parse_shapes(
    _: click.Context, __: click.Parameter, texts: tuple[str, ...]
) -> dict[str, tuple[int, ...]]:
    shapes = {}
    for text in texts:
        name, _equals, sizes = text.rpartition("=")
        sizes = sizes.strip().strip("()[]").strip().rstrip(",")
        if not re.fullmatch(r"([0-9]+\s*([xX\u00d7,]\s*[0-9]+\s*)*)?", sizes):
            raise click.BadParameter(f"{text!r} is not of the form NAME=1x3x224x224")
        shapes[name.strip()] = tuple(map(int, re.findall("[0-9]+", sizes)))
    return shapes


def _check_device(_: click.Context, __: click.Parameter, device: str) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", device):
        raise click.BadParameter(f"{device!r} is not one of auto, cuda, cuda:N, cpu")
    return device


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
    """An option that is not given is None, so that a compiled model's own applies."""

    def choice(name: str, kind: Any, default: str, text: str) -> Callable[[F], F]:
        return click.option(
            name, type=click.Choice(get_args(kind)), help=f"{text}  [default: {default}]"
        )

    for decorate in (
        json_option,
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
        click.option(
            "--device",
            default="auto",
            show_default=True,
            callback=_check_device,
            help="auto, cuda, cuda:N or cpu.",
        ),
        click.option(
            "--shape",
            "shapes",
            multiple=True,
            callback=_parse_shapes,
            metavar="NAME=1x3x224x224",
            help="The shape of an input.",
        ),
        click.argument("model"),
    ):
        command = decorate(command)
    return command


@contextmanager
def open_session(model: str, **options: Any) -> Iterator[Session]:
    """A session that shows a progress bar, on a terminal, while its plans build."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    from onnx2cudnn._session import Session

    columns = *Progress.get_default_columns()[:2], MofNCompleteColumn()
    bar = Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
    task = bar.add_task("building plans")

    def show(built: int, total: int) -> None:
        bar.update(task, completed=built, total=total)
        if built < total:
            bar.start()
        else:
            bar.stop()

    try:
        with Session(model, progress=show if sys.stderr.isatty() else None, **options) as session:
            yield session
    finally:
        if bar.live.is_started:
            bar.stop()


def check_spares_model(output: Path | None, model: str, flag: str) -> None:
    if output and output.exists() and output.samefile(model):
        raise Error(f"'{output}' is the model itself; give {flag} another file")


def gather_inputs(
    session: Session, files: Sequence[str], shapes: Mapping[str, Shape]
) -> dict[str, Any]:
    """With no file and no shape given, a compiled model's first shapes apply."""
    from onnx2cudnn._cli import tensors

    stored = {} if files else session._default_shapes
    return tensors.gather_inputs(session._model, files, shapes or stored)


def describe_device(session: Session) -> str:
    from onnx2cudnn._device.gpu import open_gpu

    if session.device == "cpu":
        return "cpu"
    return f"{session.device} ({open_gpu(int(session.device.removeprefix('cuda:'))).name})"
