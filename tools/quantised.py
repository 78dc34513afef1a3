"""Times quantised models beside their float originals, in fp16, with their inputs on the device.

    python -m tools.quantised make FOLDER    # needs PyTorch, timm and transformers, and no GPU
    python -m tools.quantised race FOLDER [ROW...]

FOLDER is where `fetch_models.py` put both MiniLMs. Each quantised model is compared with ONNX
Runtime on the CPU, and so is that runtime's own optimised run.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import click
import numpy as np
import onnx
import onnxruntime

import onnx2cudnn
from onnx2cudnn._api.internals import to_device
from tests.quantising import quantised
from tests.support import onnxruntime_session, relative_error
from tools.clock import median_seconds

Feeds = dict[str, np.ndarray]
CHECKED_BATCH = 4


def images(batch: int) -> Feeds:
    """Smooth, as photographs are."""
    coarse = np.random.default_rng(0).standard_normal((batch, 3, 14, 14), np.float32)
    return {"input": coarse.repeat(16, 2).repeat(16, 3)}


def tokens(batch: int) -> Feeds:
    ids = np.random.default_rng(0).integers(1000, 20000, (batch, 128))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids)}


def tokens_and_types(batch: int) -> Feeds:
    return tokens(batch) | {"token_type_ids": np.zeros((batch, 128), np.int64)}


class Row(NamedTuple):
    original: str
    inputs: Callable[[int], Feeds]
    batch: int


ROWS = {
    "resnet50-qdq": Row("resnet50", images, 64),
    "resnet50-qoperator": Row("resnet50", images, 64),
    "minilm-quantized": Row("minilm", tokens_and_types, 32),
    "bert-fp8": Row("bert", tokens, 32),
}


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.argument("folder", type=click.Path(exists=True, path_type=Path))
def make(folder: Path) -> None:
    sys.path.append(str(Path(__file__).parent))
    import zoo

    for name in ("resnet50", "bert"):
        zoo.load(name, trained=True).export(folder / f"{name}.onnx", opset=21)
    resnet, bert = (onnx.load(folder / f"{name}.onnx") for name in ("resnet50", "bert"))
    weights = {x.name for x in bert.graph.initializer}
    products = {
        "op_types_to_quantize": ["MatMul"],
        "nodes_to_quantize": [
            n.name for n in bert.graph.node if n.op_type == "MatMul" and n.input[1] in weights
        ],
        "extra_options": {"OpTypesToExcludeOutputQuantization": ["MatMul"]},
    }
    models = {
        "resnet50-qdq": quantised(resnet, "QDQ", [images(8)], symmetric=True, per_channel=True),
        "resnet50-qoperator": quantised(
            resnet,
            "QOperator",
            [images(8)],
            per_channel=True,
            reduce_range=True,
            activation_type="QUInt8",
        ),
        "bert-fp8": quantised(bert, "FP8", [tokens(2)], **products),
    }
    for name, model in models.items():
        onnx.save(model, folder / f"{name}.onnx")


def milliseconds(path: Path, inputs: Feeds, prefer: str) -> float:
    with onnx2cudnn.Session(path, device="cuda", precision="fp16", prefer=prefer) as session:
        resident = to_device(session, inputs)
        return median_seconds(lambda: session.run(resident)) * 1e3


def agreement(path: Path, inputs: Feeds, device: str = "cuda", prefer: str = "fastest") -> str:
    expected = onnxruntime_session(path).run(None, inputs)[0]
    errors = {}
    if "fp8" not in path.name:  # ONNX Runtime's optimiser takes FP8 codes for integers, and fails
        optimised = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        errors["ONNX Runtime optimised"] = relative_error(optimised.run(None, inputs)[0], expected)
    for precision in ("fp32", "fp16"):
        options = {"device": device, "precision": precision, "prefer": prefer, "tune": "off"}
        with onnx2cudnn.Session(path, **options) as session:
            errors[precision] = relative_error(next(iter(session.run(inputs).values())), expected)
    return ", ".join(f"{name} {error:.1e}" for name, error in errors.items())


def steps_apart(path: Path, inputs: Feeds, **options: Any) -> str:
    """How far each layer's codes are from ONNX Runtime's, when it starts from that runtime's."""
    model = onnx.load(path)
    graph, constants = model.graph, {x.name for x in model.graph.initializer}
    quantisers = [
        node
        for node in graph.node
        if node.op_type.startswith(("Q", "DynamicQuantizeLinear"))
        and node.input[0] not in constants
    ]
    names = [name for node in quantisers for name in node.output]
    del graph.output[:], graph.value_info[:]
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    expected = dict(zip(names, onnxruntime_session(model).run(None, inputs), strict=True))
    for node in graph.node:
        node.input[:] = [f"given {name}" if name in expected else name for name in node.input]
    given = {f"given {name}": codes for name, codes in expected.items()}
    for name, x in given.items():
        element = onnx.helper.np_dtype_to_tensor_dtype(x.dtype)
        graph.input.append(onnx.helper.make_tensor_value_info(name, element, x.shape))
    with onnx2cudnn.Session(model, tune="off", **options) as session:
        got = session.run(inputs | given)

    def steps(results: Feeds, node: onnx.NodeProto) -> np.ndarray:
        zero = results[node.output[2]] if len(node.output) == 3 else 0
        return results[node.output[0]].astype(int) - zero

    apart = [np.abs(steps(got, node) - steps(expected, node)) for node in quantisers]
    most, share = max(x.max() for x in apart), max((x > 0).mean() for x in apart)
    return f"{len(apart)} layers, at most {most} steps apart, in at most {share:.2%} of one's codes"


@main.command()
@click.argument("folder", type=click.Path(exists=True, path_type=Path))
@click.argument("rows", nargs=-1, type=click.Choice(ROWS))
@click.option("--prefer", default="fastest")
def race(folder: Path, rows: Sequence[str], prefer: str) -> None:
    for name in rows or ROWS:
        original, inputs, batch = ROWS[name]
        paths = [folder / f"{each}.onnx" for each in (name, original)]
        ours, floats = (milliseconds(path, inputs(batch), prefer) for path in paths)
        click.echo(f"{name}: {ours:.3f} ms against {floats:.3f}, {floats / ours:.2f}x")
        click.echo(f"{name}: errors {agreement(paths[0], inputs(CHECKED_BATCH), prefer=prefer)}")
        if "fp8" not in name:
            options = {"device": "cuda", "precision": "fp16", "prefer": prefer}
            click.echo(f"{name}: {steps_apart(paths[0], inputs(CHECKED_BATCH), **options)}")


if __name__ == "__main__":
    main()
