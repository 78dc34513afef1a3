"""Races one causal GroupQueryAttention of 8 heads against ONNX Runtime, in fp16 on the device.

It also gives the arena for 32,768 tokens. The last 64 results are checked against PyTorch.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import click
import numpy as np
import onnx
import peers
import torch
from clock import median_seconds

import onnx2cudnn

HEADS, WIDTH, CHECKED, LARGEST_ERROR = 8, 64, 64, 5e-3
SINKS = np.linspace(-1, 4, HEADS).astype(np.float16)
FORMS = {"plain": (0.0, False), "sinks and a cap": (50.0, True)}


def model_of(tokens: int, cap: float, has_sinks: bool) -> onnx.ModelProto:
    heads = f"float16[1,{tokens},{HEADS * WIDTH}]"
    sinks = ', "", "", "", "", sinks' * has_sinks
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>
        attention ({heads} q, {heads} k, {heads} v, int32[1] last) => ({heads} output) {{
            output, keys, values = com.microsoft.GroupQueryAttention
                <num_heads={HEADS}, kv_num_heads={HEADS}, softcap={cap}>
                (q, k, v, "", "", last, total{sinks})
        }}""")
    constants = {"total": np.int32(tokens), "sinks": SINKS}
    for name, x in constants.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(x), name))
    return model


def last_results(inputs: dict[str, torch.Tensor], cap: float, has_sinks: bool) -> torch.Tensor:
    q, k, v = (x[0].float().unflatten(1, (HEADS, WIDTH)).transpose(0, 1) for x in inputs.values())
    scores = q[:, -CHECKED:] @ k.mT * WIDTH**-0.5
    scores = cap * torch.tanh(scores / cap) if cap else scores
    scores += torch.full_like(scores, -torch.inf).triu(k.shape[1] - CHECKED + 1)
    sinks = (
        torch.from_numpy(SINKS).to(scores) if has_sinks else scores.new_full([HEADS], -torch.inf)
    )
    weights = torch.cat([scores, sinks[:, None, None].expand(-1, CHECKED, 1)], 2).softmax(2)
    return (weights[..., :-1] @ v).transpose(0, 1).flatten(1)


def milliseconds(runner: peers.Runner, expected: torch.Tensor) -> str:
    runner.run()
    error = (torch.from_dlpack(runner.output())[0, -CHECKED:] - expected).norm() / expected.norm()
    if not error <= LARGEST_ERROR:
        raise click.ClickException(f"an output is off by {error:.1e}")
    return f"{median_seconds(runner.run, duration=0.1) * 1e3:.3f} ms"


@click.command(help=__doc__)
@click.option("--prefer", default="fastest")
def main(prefer: str) -> None:
    for title, form in FORMS.items():
        for tokens in 4096, 8192, 32768:
            inputs = {x: torch.randn(1, tokens, HEADS * WIDTH).half().cuda() for x in "qkv"}
            model, expected = model_of(tokens, *form), last_results(inputs, *form)
            inputs["last"] = torch.tensor([tokens - 1], dtype=torch.int32).cuda()
            with onnx2cudnn.Session(model, precision="fp16", prefer=prefer) as session:
                run: Callable[[], dict[str, object]] = functools.partial(session.run, inputs)
                ours = milliseconds(peers.Runner(run, lambda run=run: run()["output"]), expected)
                arena = session.report().to_dict()["memory"]["arena_bytes"]
            cells = [f"onnx2cudnn {ours}, an arena of {arena / 1e6:.0f} MB"]
            if peers.has_onnxruntime():
                content, shape = model.SerializeToString(), inputs["q"].shape
                with peers.onnxruntime_bound(content, {}, inputs, shape) as peer:
                    cells.append(f"ONNX Runtime {milliseconds(peer, expected)}")
            click.echo(f"{title}, {tokens:,} tokens: {' | '.join(cells)}")


if __name__ == "__main__":
    main()
