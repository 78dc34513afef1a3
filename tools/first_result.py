"""Times a new process from its start to its first result, with empty caches and then warm ones.

Each of MODELS is a path, or PATH:BATCH. Any other open size is 128.
"""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import time

import click

PROGRAM = """
import sys, time, numpy, onnx2cudnn
from onnx2cudnn import Session
imported = time.time()
session = Session(sys.argv[1], device="cuda", precision=sys.argv[2])
opened = time.time()
batch = int(sys.argv[3] or 1)
session.run({
    x.name: numpy.ones([batch, *(n if isinstance(n, int) else 128 for n in x.shape[1:])], x.dtype)
    for x in session.inputs
})
print(imported, opened, time.time())
"""


@click.command(help=__doc__)
@click.argument("models", nargs=-1)
@click.option("--precision", "precisions", multiple=True, default=["tf32", "fp16"])
def main(models: tuple[str, ...], precisions: tuple[str, ...]) -> None:
    for model in models:
        path, _, batch = model.partition(":")
        for precision in precisions:
            with tempfile.TemporaryDirectory() as cache:
                caches = {"ONNX2CUDNN_CACHE_DIR": cache, "CUDA_CACHE_PATH": f"{cache}/cuda"}
                for title in ("empty", "warm"):
                    command = [sys.executable, "-c", PROGRAM, path, precision, batch]
                    start = time.time()
                    printed = subprocess.check_output(command, env=os.environ | caches)
                    imported, opened, done = map(float, printed.split())
                    click.echo(
                        f"{os.path.basename(model)}, {precision}, {title} cache: "
                        f"{done - start:.2f} s (imports {imported - start:.2f}, "
                        f"opening {opened - imported:.2f}, first run {done - opened:.2f})"
                    )


if __name__ == "__main__":
    main()
