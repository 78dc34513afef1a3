"""The command line. Commands import the rest of the package only when they run."""

import warnings
from typing import Any

import click

from onnx2cudnn import __version__
from onnx2cudnn._cli.bench import bench
from onnx2cudnn._cli.compile import compile_model
from onnx2cudnn._cli.console import notice
from onnx2cudnn._cli.doctor import doctor
from onnx2cudnn._cli.report import report
from onnx2cudnn._cli.run import run
from onnx2cudnn._cli.serve import serve
from onnx2cudnn._cli.verify import verify
from onnx2cudnn._util.errors import Error


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: notice(f"warning: {message}")
            try:
                return super().invoke(ctx)
            except Error as error:
                notice(f"error: {error}")
            except MemoryError as error:
                notice(f"error: out of host memory: {error}".removesuffix(": "))
        ctx.exit(1)


@click.group(
    cls=_Commands,
    commands=[run, report, bench, verify, compile_model, serve, doctor],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(__version__)
def main() -> None:
    """Runs ONNX models on NVIDIA GPUs, with cuDNN, cuBLASLt and generated kernels."""
