"""Times the layers that only some models have, in fp16, with tensors on the device.

    python -m tools.layers [ROW...]

Weights are random. Each result is compared with that of the CPU executor in float32.
"""

from __future__ import annotations

import io
from collections.abc import Callable
from functools import partial

import click
import numpy as np
import onnx

import onnx2cudnn
from onnx2cudnn._api.internals import to_device
from tests.support import parse, relative_error
from tools.clock import median_seconds

Case = tuple[onnx.ModelProto, dict[str, np.ndarray]]
LARGEST_ERROR = 1e-2
random = np.random.default_rng(0)


def normal(*shape: int, scale: float = 1) -> np.ndarray:
    """It repeats after an odd number of elements, since a billion would take long to draw."""
    return np.resize((scale * random.standard_normal(1 << 20 | 1, "f")).astype("e"), shape)


def experts(tokens: int) -> Case:
    """128 experts, whose first matrix is 2,048 x 1,536, with eight for each token."""
    attributes = 'k=8, activation_type="swiglu", swiglu_fusion=1, normalize_routing_weights=1'
    model = parse(
        "float16[n,2048] x, float16[n,128] router",
        f"y = com.microsoft.MoE<{attributes}>(x, router, first, , second)",
        first=normal(128, 1536, 2048, scale=0.02),
        second=normal(128, 2048, 768, scale=0.03),
    )
    return model, {"x": normal(tokens, 2048), "router": normal(tokens, 128)}


def linear_attention() -> Case:
    """The gated delta rule on 1,024 tokens, with 16 heads of 128."""
    inputs = {name: normal(1, 1024, 2048, scale=128**-0.5) for name in "qkv"}
    inputs["past"] = normal(1, 16, 128, 128, scale=0.1)
    inputs |= {
        "g": -abs(normal(1, 1024, 16, scale=0.05)),
        "beta": random.random((1, 1024, 16)).astype("e"),
    }
    declared = ", ".join(f"float16{[*x.shape]} {name}" for name, x in inputs.items())
    attributes = 'q_num_heads=16, kv_num_heads=16, update_rule="gated_delta"'
    body = f"y, present = com.microsoft.LinearAttention<{attributes}>({', '.join(inputs)})"
    return parse(declared, body, "y present"), inputs


def bags() -> Case:
    """Four of PyTorch's `EmbeddingBag`, each exported as a loop, on 256 bags of up to 20 rows."""
    import torch

    class Tables(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.tables = torch.nn.ModuleList(torch.nn.EmbeddingBag(10_000, 64) for _ in range(4))

        def forward(self, ids: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
            return torch.cat([table(ids, offsets) for table in self.tables], 1)

    lengths, file = random.integers(1, 21, 256), io.BytesIO()
    inputs = {
        "ids": random.integers(10_000, size=lengths.sum()),
        "offsets": lengths.cumsum() - lengths,
    }
    example, axes = tuple(map(torch.from_numpy, inputs.values())), {x: {0: x} for x in inputs}
    torch.onnx.export(
        Tables(), example, file, input_names=[*inputs], dynamic_axes=axes, dynamo=False
    )
    return onnx.load_from_string(file.getvalue()), inputs


ROWS: dict[str, Callable[[], Case]] = {
    "experts:1": partial(experts, 1),
    "experts:512": partial(experts, 512),
    "linear-attention": linear_attention,
    "bags": bags,
}


@click.command(help=__doc__)
@click.argument("rows", nargs=-1, type=click.Choice(ROWS))
@click.option("--prefer", default="fastest")
def main(rows: tuple[str, ...], prefer: str) -> None:
    for row in rows or ROWS:
        model, inputs = ROWS[row]()
        with onnx2cudnn.Session(model, device="cpu", precision="fp32") as session:
            expected, *_ = session.run(inputs).values()
        with onnx2cudnn.Session(model, device="cuda", precision="fp16", prefer=prefer) as session:
            error = relative_error(next(iter(session.run(inputs).values())), expected)
            seconds = median_seconds(partial(session.run, to_device(session, inputs)))
        click.echo(f"{row}: {seconds * 1e3:.3f} ms, error {error:.1e}")
        if not error <= LARGEST_ERROR:
            raise click.ClickException("the result is wrong")


if __name__ == "__main__":
    main()
