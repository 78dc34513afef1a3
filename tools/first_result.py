"""Times a new process from its start to its first result, with empty caches and then warm ones.

Each of MODELS is a path, or PATH:BATCH. Any other open size is `--length`. A decoder runs through a
state, and a compiled model in its own precision.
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
path, precision, batch, length = sys.argv[1:]
session = Session(path, device="cuda", precision=precision or None)
opened = time.time()
fed = [x for x in session.inputs if not x.name.startswith("past_key_values")]
runner = session.state() if len(fed) < len(session.inputs) else session
sizes = lambda x: [int(batch or 1), *(n if type(n) is int else int(length) for n in x.shape[1:])]
runner.run({x.name: numpy.ones(sizes(x), x.dtype) for x in fed})
print(imported, opened, time.time())
"""


@click.command(help=__doc__)
@click.argument("models", nargs=-1)
@click.option("--precision", "precisions", multiple=True, default=["tf32", "fp16"])
@click.option("--length", default="128")
def main(models: tuple[str, ...], precisions: tuple[str, ...], length: str) -> None:
    for model in models:
        path, _, batch = model.partition(":")
        for precision in [""] if path.endswith(".o2c") else precisions:
            with tempfile.TemporaryDirectory() as cache:
                caches = {"ONNX2CUDNN_CACHE_DIR": cache, "CUDA_CACHE_PATH": f"{cache}/cuda"}
                for title in ("empty", "warm"):
                    command = [sys.executable, "-c", PROGRAM, path, precision, batch, length]
                    start = time.time()
                    printed = subprocess.check_output(command, env=os.environ | caches)
                    imported, opened, done = map(float, printed.split())
                    click.echo(
                        f"{os.path.basename(model)}, {precision or 'compiled'}, {title} cache: "
                        f"{done - start:.2f} s (imports {imported - start:.2f}, "
                        f"opening {opened - imported:.2f}, first run {done - opened:.2f})"
                    )


if __name__ == "__main__":
    main()
