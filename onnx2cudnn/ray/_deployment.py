"""Tells Ray Serve how to place and load the replicas of a model."""

from __future__ import annotations

import inspect
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onnx2cudnn._api.inputs import check_count
from onnx2cudnn._api.session import Session
from onnx2cudnn._importer.reading.files import ModelSource
from onnx2cudnn._util.errors import Error, InputError
from onnx2cudnn.ray._opening import device_for

if TYPE_CHECKING:
    from ray.serve import Application


def deployment(
    model: Session | ModelSource,
    *,
    name: str | None = None,
    max_batch: int = 64,
    max_wait_ms: float = 1.0,
    assume_independent: bool = False,
    max_request_bytes: int = 1 << 26,
    serve_options: Mapping[str, Any] | None = None,
    **options: Any,
) -> Application:
    """What `ray.serve.run` takes. Each replica holds a GPU, and a `Batcher` on it.

    Args:
        model: A `Session`, or what one opens. A path must exist on every machine.
        name: The model's in KServe's routes. The default is its file's stem, or else "model".
        max_batch: As for `Batcher`.
        max_wait_ms: As for `Batcher`.
        assume_independent: As for `Batcher`.
        max_request_bytes: The largest HTTP body, both as it is sent and unpacked.
        serve_options: Those of `ray.serve.deployment`, such as `num_replicas`.
        options: Those of `Session`. `device` defaults to "cuda"; "cpu" asks Ray for no GPU.
    """
    try:
        from ray import serve

        from onnx2cudnn._http.model import check_name
        from onnx2cudnn.ray._replica import Replica
    except ImportError as error:
        raise Error("serving needs Ray Serve: pip install 'ray[serve]'") from error

    # What is only found in a replica comes back late, and inside Ray's traceback.
    if unknown := options.keys() - inspect.signature(Session).parameters.keys():
        raise InputError(f"there is no option {min(unknown)!r}; Ray Serve's go in serve_options")
    max_batch = check_count("max_batch", max_batch, "rows")
    max_request_bytes = check_count("max_request_bytes", max_request_bytes, "bytes")
    name = name or (Path(model).stem if isinstance(model, str | os.PathLike) else "model")
    check_name(name)

    settings: dict[str, Any] = {
        "name": "onnx2cudnn",
        # One batch fills while another runs. Serve's own default, 5, would cap every batch.
        "max_ongoing_requests": 2 * max_batch,
        "max_queued_requests": 1024,
        **(serve_options or {}),
    }
    if settings.get("num_replicas") == "auto" or isinstance(
        settings.get("autoscaling_config"), dict
    ):
        # Serve's own target, 2, would ask for a GPU for every two requests.
        given = settings.get("autoscaling_config") or {}
        settings["autoscaling_config"] = {"target_ongoing_requests": max_batch, **given}
    gpus = 0 if device_for(model, options) == "cpu" else 1
    settings["ray_actor_options"] = {"num_gpus": gpus, **settings.get("ray_actor_options", {})}
    replicas = serve.deployment(**settings)(Replica)
    batching = {
        "max_batch": max_batch,
        "max_wait_ms": max_wait_ms,
        "assume_independent": assume_independent,
    }
    return replicas.bind(model, options, batching, max_request_bytes, name)
