"""Says which of a model's inputs each --shape is for. An only input need not be named."""

from __future__ import annotations

from collections import defaultdict

import click

from onnx2cudnn._cli.flags import GivenShape, Shapes
from onnx2cudnn._ir.interface import Interface
from onnx2cudnn._util.errors import InputError


def shapes_by_input(model: Interface, shapes: Shapes) -> dict[str, list[GivenShape]]:
    given = defaultdict(list)
    for name, shape in shapes:
        given[name or only_input(model, "--shape NAME=...")].append(shape)
    return given


def one_shape_each(model: Interface, shapes: Shapes) -> dict[str, GivenShape]:
    given = shapes_by_input(model, shapes)
    for name, each in given.items():
        if len(set(each)) > 1:
            raise click.UsageError(
                f"--shape is given more than once for {name!r}; keep one, "
                "as only `compile` takes several"
            )
    return {name: each[0] for name, each in given.items()}


def only_input(model: Interface, form: str) -> str:
    if len(model.inputs) != 1:
        names = ", ".join(repr(x.name) for x in model.inputs) or "none"
        raise InputError(f"name the input, as in {form}; the model takes {names}")
    return model.inputs[0].name
