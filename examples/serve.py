"""Serves a model over HTTP with Ray Serve, on every GPU of the cluster. Needs the `serve` extra.

python examples/serve.py models/digits.onnx
"""

from pathlib import Path

import click
import ray
from ray import serve

from onnx2cudnn.ray import deployment


@click.command(help=__doc__)
@click.argument("model", type=click.Path(exists=True, resolve_path=True, path_type=Path))
@click.option("--device", type=click.Choice(["cuda", "cpu"]), default="cuda", show_default=True)
@click.option("--precision", type=click.Choice(["fp32", "tf32", "fp16", "bf16"]))
@click.option("--host", default="127.0.0.1", show_default=True)
@click.option("--port", default=8000, show_default=True)
def main(model: Path, device: str, precision: str | None, host: str, port: int) -> None:
    ray.init(include_dashboard=False)  # joins a running cluster, or else starts one
    replicas = int(ray.cluster_resources().get("GPU", 0)) if device == "cuda" else 1
    if not replicas:
        raise click.ClickException("Ray finds no GPU; try it out with --device cpu")
    serve.start(http_options={"host": host, "port": port})
    options = {"num_replicas": replicas}
    app = deployment(model, device=device, precision=precision, serve_options=options)
    serve.run(app, blocking=True)


if __name__ == "__main__":
    main()
