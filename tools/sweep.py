"""Times each kind of partition over the shapes that real networks have, against its floor.

The widest gaps come first. On the CPU, it lists the partitions that a GPU would run.
KINDS choose among the families of cases, such as norms.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import click
import numpy as np
import onnx

import onnx2cudnn
from tests.support import dims, parse

SIGNIFICANT_SECONDS, WIDEST_GAP = 20e-6, 3


class Case(NamedTuple):
    title: str
    shape: Sequence[int]
    body: str  # from x to y
    constants: dict[str, Any]
    channels_last: bool = False

    def model(self) -> onnx.ModelProto:
        """In half floats, and in the layout that its neighbours would have."""
        rank, body, shape = len(self.shape), self.body, list(self.shape)
        if self.channels_last:
            inwards, outwards = [0, rank - 1, *range(1, rank - 1)], [0, *range(2, rank), 1]
            shape = [shape[axis] for axis in outwards]
            body = f"x = Transpose<perm={inwards}>(given) {body} z = Transpose<perm={outwards}>(y)"
        names = ("given", "z") if self.channels_last else ("x", "y")
        return parse(
            f"float16[{dims(shape)}] {names[0]}", body, names[1], opset=23, **self.constants
        )


def noise(*shape: int) -> np.ndarray:
    return (np.random.default_rng(0).standard_normal(shape, np.float32) / 16).astype(np.float16)


def convolutions() -> Iterator[Case]:
    def conv(shape: Sequence[int], outputs: int, size: int, group: int = 1, **steps: int) -> Case:
        op = "ConvTranspose" if steps.pop("transposed", 0) else "Conv"
        rank, reach = len(shape) - 2, (size - 1) * steps.get("dilations", 1)
        listed = "".join(f", {name}={[step] * rank}" for name, step in steps.items())
        attributes = f"group={group}, pads={[reach // 2] * 2 * rank}{listed}"
        channels = (outputs, shape[1] // group) if op == "Conv" else (shape[1], outputs // group)
        constants = {"w": noise(*channels, *[size] * rank), "b": noise(outputs)}
        body = f"c = {op}<{attributes}>(x, w, b) y = Relu(c)"
        return Case(f"{op} {size} to {outputs}, {attributes}", shape, body, constants, True)

    for shape in ((8, 256, 8000), (16, 128, 80, 80), (1, 64, 48, 48, 48)):
        width = shape[1]
        yield from (conv(shape, width, size) for size in (1, 3, 5))
        yield from (conv(shape, width, 3, group) for group in (4, 32, width))
        yield conv(shape, width, 7, width)
        yield conv(shape, width, 3, dilations=4)
        yield conv(shape, 2 * width, 3, strides=2)
        yield from (conv(shape, width // 2, size, strides=2, transposed=1) for size in (2, 4))
        yield from (conv(shape, outputs, 3) for outputs in (1, 3, 85))
    yield conv((4, 1, 160_000), 512, 10, strides=5)
    yield conv((16, 1, 512, 512), 32, 3)
    yield conv((1, 1, 96, 96, 96), 32, 3)
    yield conv((32, 3, 224, 224), 768, 16, strides=16)
    yield conv((32, 58, 56, 56), 58, 3)
    yield conv((1, 64, 1024, 1024), 3, 9)
    yield from (conv((32, 576, 14, 14), 576, 3, 576 // width) for width in (8, 24))
    yield from (conv((4, 32, 102_400), 32, 11, dilations=step) for step in (1, 5))
    yield conv((64, 96, 56, 56), 96, 7, 96)
    for width, side, group in ((256, 28, 32), (512, 14, 32), (1024, 7, 32), (448, 28, 8)):
        yield conv((32, width, side, side), width, 3, group)
    yield from (conv((32, 216, 56, 56), 216, 3, 9, strides=step) for step in (1, 2))
    yield conv((64, 48, 25, 25), 64, 5)
    yield conv((32, 384, 14, 14), 384, 3, 384)
    yield conv((4, 768, 499), 768, 31, 768)


def products() -> Iterator[Case]:
    for rows, (terms, columns) in itertools.product(
        (16, 197, 4096, 65536), ((96, 384), (768, 768), (4096, 1024), (1000, 1001), (768, 2))
    ):
        yield Case(
            f"MatMul to {columns}", (rows, terms), "y = MatMul(x, w)", {"w": noise(terms, columns)}
        )
    body = """f = Cast<to=1>(x) o = MatMul(f, w) v = MatMul(f, u)
        p = Reshape(o, points) i = Reshape(v, image) y = GridSample(i, p)"""
    weights = {name: np.float32(noise(256, n)) for name, n in (("w", 192), ("u", 256))}
    shapes = {"points": [16, -1, 4, 2], "image": [16, 32, 80, 80]}
    yield Case("Values and the positions that sample them", (2, 6400, 256), body, weights | shapes)


def norms() -> Iterator[Case]:
    for shape in ((1 << 18, 48), (16384, 768), (2048, 8192), (32, 1 << 20)):
        gain = {"g": noise(shape[1])}
        for op in ("LayerNormalization", "RMSNormalization"):
            yield Case(op, shape, f"y = {op}(x, g)", gain)
        yield Case("Softmax", shape, "y = Softmax(x)", {})
        for axis in (0, 1):
            yield Case(f"ReduceMean {axis}", shape, "y = ReduceMean(x, axes)", {"axes": [axis]})
    for shape in ((1, 128, 512, 512), (2, 320, 64, 64), (1, 32, 96, 96, 96), (4, 512, 32000)):
        affine = {"g": noise(shape[1]), "b": noise(shape[1])}
        for op in ("InstanceNormalization", "GroupNormalization<num_groups=32>"):
            yield Case(op, shape, f"n = {op}(x, g, b) y = Relu(n)", affine, True)
        yield Case("GlobalAveragePool", shape, "y = GlobalAveragePool(x)", {}, True)


def attention() -> Iterator[Case]:
    for width, length in itertools.product((32, 40, 64, 80, 96, 128, 160, 256, 512), (512, 4096)):
        shape = 8192 // length, max(1024 // width, 1), length, width
        for causal in (0, 1):
            body = f"y = Attention<is_causal={causal}>(x, x, x)"
            yield Case(f"Attention, is_causal={causal}", shape, body, {})
    for shape in ((8, 16, 1024, 72), (1, 6, 1370, 64)):
        yield Case("Attention", shape, "y = Attention(x, x, x)", {})
    window = {"seen": abs(np.arange(4096) - np.arange(4096)[:, None]) <= 256}
    yield Case("Attention with a window", (4, 16, 4096, 64), "y = Attention(x, x, x, seen)", window)
    for shape in ((2048, 3, 49, 32), (32, 12, 197, 32), (4, 12, 1024, 32), (16, 8, 512, 64)):
        bias = {"bias": noise(1, shape[1], shape[2], shape[2])}
        yield Case("Attention with a bias", shape, "y = Attention(x, x, x, bias)", bias)


def movement() -> Iterator[Case]:
    image = 8, 128, 128, 128
    for mode in ("nearest", "linear", "cubic"):
        scales = {"scales": np.float32([1, 1, 2, 2])}
        yield Case(
            f"Resize, {mode}", image, f'y = Resize<mode="{mode}">(x, "", scales)', scales, True
        )
    for op in ('DepthToSpace<blocksize=2, mode="CRD">', "SpaceToDepth<blocksize=2>"):
        yield Case(op, image, f"y = {op}(x)", {}, True)
    for op in ("MaxPool<kernel_shape=[3,3], strides=[2,2]>", "AveragePool<kernel_shape=[5,5]>"):
        yield Case(op, image, f"y = {op}(x)", {}, True)
    yield Case("Concat", image, "r = Relu(x) n = Neg(x) y = Concat<axis=1>(r, n)", {}, True)
    grid = {"grid": noise(8, 128, 128, 2) * 8}
    yield Case("GridSample", image, "y = GridSample(x, grid)", grid, True)
    for shape, order in (
        ((64, 8, 7, 8, 7, 96), [0, 1, 3, 2, 4, 5]),
        ((64, 2, 58, 28, 28), [0, 2, 1, 3, 4]),
        ((32, 3136, 96), [0, 2, 1]),
        ((16, 640, 640, 3), [0, 3, 1, 2]),
    ):
        yield Case(f"Transpose {order}", shape, f"y = Transpose<perm={order}>(x)", {})
    for axis in (0, 1):
        indices = {"indices": np.random.default_rng(0).permutation(4096)}
        yield Case(f"Gather {axis}", (4096, 4096), f"y = Gather<axis={axis}>(x, indices)", indices)
    yield Case("TopK 300", (16, 672_000), "y, places = TopK(x, k)", {"k": [300]})


FAMILIES = {f.__name__: f for f in (convolutions, products, norms, attention, movement)}


def partitions_of(case: Case, device: str, prefer: str) -> list[dict[str, Any]]:
    with onnx2cudnn.Session(case.model(), device=device, prefer=prefer) as session:
        return session.report(profile=device != "cpu").to_dict()["partitions"]


@click.command(help=__doc__)
@click.argument("kinds", nargs=-1, type=click.Choice(FAMILIES))
@click.option("--device", default="cuda")
@click.option("--prefer", default="fastest")
def main(kinds: Sequence[str], device: str, prefer: str) -> None:
    gaps, cliffs = [], 0
    for case in (case for kind in kinds or FAMILIES for case in FAMILIES[kind]()):
        title, steps = f"{dims(case.shape)}  {case.title}", partitions_of(case, device, prefer)
        if device == "cpu":
            click.echo(f"{title}: {', '.join('{kind} on {backend}'.format(**x) for x in steps)}")
            continue
        for step in steps:
            seconds, floor = step["seconds"], step["floor_seconds"]
            line = f"{seconds * 1e6:8.1f} us {floor * 1e6:8.1f} us  {title}: {step['kind']}"
            gaps.append((floor > SIGNIFICANT_SECONDS, seconds / floor, line))
            cliffs += floor > SIGNIFICANT_SECONDS and seconds > WIDEST_GAP * floor
    for _, gap, line in sorted(gaps, reverse=True):
        click.echo(f"{gap:6.1f}x {line}")
    if cliffs:
        raise click.ClickException(f"{cliffs} partitions take over {WIDEST_GAP} times their floor")


if __name__ == "__main__":
    main()
