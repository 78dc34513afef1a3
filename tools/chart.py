"""Draws the results of `benchmark.py --json`. Needs matplotlib."""

from __future__ import annotations

import json
from pathlib import Path

import click
import numpy as np
from matplotlib.figure import Figure

RUNNERS = {
    "onnx2cudnn": ("onnx2cudnn", "#1f6feb"),
    "torch.compile": ("torch.compile + CUDA graph", "#d97706"),
    "onnxruntime": ("ONNX Runtime, tuned", "#9ca3af"),
}
BAR = 0.27


@click.command(help=__doc__)
@click.argument("results_path", type=Path)
@click.argument("picture", type=Path)
def main(results_path: Path, picture: Path) -> None:
    results = [x for x in json.loads(results_path.read_text()) if not x["row"].endswith("tf32")]
    runners = {key: x for key, x in RUNNERS.items() if any(key in r["runners"] for r in results)}
    times = {
        key: np.array([result["runners"].get(key, {"ms": np.nan})["ms"] for result in results])
        for key in runners
    }
    figure, rows = (
        Figure((8, 1 + 0.42 * len(results)), layout="constrained"),
        np.arange(len(results)),
    )
    axes = figure.subplots()
    for place, (key, (title, colour)) in enumerate(runners.items()):
        lengths = times[key] / times["onnx2cudnn"]
        bars = axes.barh(
            rows + (place - (len(runners) - 1) / 2) * BAR, lengths, BAR, color=colour, label=title
        )
        axes.bar_label(bars, [f"{ms:.3g} ms" for ms in times[key]], padding=3, fontsize=7)
    axes.set_yticks(rows, [result["row"].replace(":", ", batch ") for result in results])
    axes.set_ylim(len(results) - 0.5, -0.5)
    axes.set_xlabel(f"Time as a multiple of onnx2cudnn's, in fp16 on an {results[0]['gpu']}")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(runners), frameon=False)
    figure.savefig(picture, dpi=130)


if __name__ == "__main__":
    main()
