"""`onnx2cudnn bench`"""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

import click

from onnx2cudnn._cli import common, flags
from onnx2cudnn._cli.console import print_json
from onnx2cudnn._report.phrases import format_bytes

_WARM_UP_RUNS = 3
_MEASURES = "seconds", "flops", "bytes", "floor_seconds"


@click.command()
@flags.input_option
@flags.single_option(
    "--runs", type=click.IntRange(1), help="How many runs to time.  [default: a second's worth]"
)
@click.option("--profile", is_flag=True, help="Time each partition against the roofline.")
@flags.model_options
def bench(
    model: str,
    files: tuple[str, ...],
    runs: int | None,
    profile: bool,
    shapes: flags.Shapes,
    dims: flags.Dims,
    as_json: bool,
    **options: Any,
) -> None:
    """Measure MODEL's latency, throughput, build time and memory."""
    from onnx2cudnn._api.internals import to_device
    from onnx2cudnn._cli import arguments

    start = time.perf_counter()
    with common.open_session(model, **options) as session:
        inputs = arguments.gather_inputs(session, files, shapes, dims)
        session.run(inputs)
        result: dict[str, Any] = {
            "device": common.describe_device(session),
            "precision": session._options.precision,
            "build_seconds": time.perf_counter() - start,
            "host_inputs": _measure(lambda: session.run(inputs), runs),
        }
        if session.device != "cpu":
            resident = to_device(session, inputs)
            result["device_inputs"] = _measure(lambda: session.run(resident), runs)
        report = session.report(inputs=inputs, profile=profile).to_dict()
    result["memory"] = report["memory"]
    if profile:
        timed = [entry for entry in report["partitions"] if "seconds" in entry]
        totals = {key: sum(entry[key] for entry in timed) for key in _MEASURES}
        result["profile"] = {
            **totals,
            "overhead_seconds": report["overhead_seconds"],
            "partitions": timed,
        }
    if as_json:
        print_json(result)
        return
    click.echo(f"{result['device']}, {result['precision']}")
    click.echo(f"first result   {result['build_seconds']:.2f} s")
    for key, title in (("host_inputs", "NumPy in, out"), ("device_inputs", "on the device")):
        if timing := result.get(key):
            percentiles = "  ".join(f"{name} {ms:.3f}" for name, ms in timing["latency_ms"].items())
            rate = f"{timing['runs_per_second']:,.1f} runs/s over {timing['runs']} runs"
            click.echo(f"{title}  {percentiles} ms  {rate}")
    weights, arena = (
        format_bytes(result["memory"][f"{name}_bytes"]) for name in ("weights", "arena")
    )
    click.echo(f"memory         weights {weights}, arena {arena}")
    if profile:
        click.echo("\n" + _profile_table(result["profile"]))


def _profile_table(profile: dict[str, Any]) -> str:
    def figures(entry: dict[str, Any]) -> str:
        seconds, flops, nbytes, floor = (entry[key] for key in _MEASURES)
        return (
            f"{seconds * 1e6:9.1f} {floor * 1e6:9.1f} {seconds / floor if floor else 0:8.1f} "
            f"{flops / 1e9:9.3f} {nbytes / 1e6:9.2f}"
        )

    lines = ["   id   time us  floor us  x floor     GFLOP        MB  backend  ops and result"]
    lines += [
        f"{x['id']:5} {figures(x)}  {x['backend']:7}  {'+'.join(x['ops'])} {x['shape']}"
        for x in profile["partitions"]
    ]
    overhead = f"{'':5} {profile['overhead_seconds'] * 1e6:9.1f} more to copy, launch and wait"
    return "\n".join([*lines, f"total {figures(profile)}", overhead])


def _measure(run: Callable[[], object], runs: int | None) -> dict[str, Any]:
    import numpy as np

    for _ in range(_WARM_UP_RUNS):
        run()
    times: list[float] = []
    deadline = time.perf_counter() + 1
    while len(times) < (runs or 5) or (runs is None and time.perf_counter() < deadline):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return {
        "runs": len(times),
        "runs_per_second": len(times) / sum(times),
        "latency_ms": {f"p{rank}": np.percentile(times, rank) * 1e3 for rank in (50, 90, 99)},
    }
