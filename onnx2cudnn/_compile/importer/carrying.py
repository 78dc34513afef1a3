"""Which outputs are fed to which inputs of the next run, and what their axes are."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from onnx2cudnn._compile.importer.model import Block, Item, Model, OnnxNode, TensorInfo
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.builder import Builder
from onnx2cudnn._ir.caches import Cache
from onnx2cudnn._ir.graph import Value


def _usual_pairs(model: Model) -> dict[str, str]:
    """Inputs by outputs: `present.*` goes to `past_key_values.*`, and `present_*` to `past_*`."""
    tensors = {x.name for x in (*model.inputs, *model.defaulted) if x.kind == "tensor"}
    return {
        y.name: name
        for y in model.outputs
        for past in ("past", "past_key_values")
        if y.name.startswith("present")
        and y.kind == "tensor"
        and (name := past + y.name.removeprefix("present")) in tensors
    }


class Axes:
    """What the open axes of a carried input are.

    One that a fed input names has that input's size. Failing that, the first is the batch, if the
    fed inputs have one. Of the others, those grow that the output names differently, or else all.
    """

    def __init__(self, info: TensorInfo, output: TensorInfo, fed: Collection[TensorInfo]) -> None:
        places = [
            (size, (x.name, axis))
            for x in fed
            for axis, size in enumerate(x.shape or ())
            if not isinstance(size, int)
        ]
        named = {size: place for size, place in places if size}
        sizes = {i: size for i, size in enumerate(info.shape or ()) if not isinstance(size, int)}
        self.info = info
        self.shared = {axis: named[size] for axis, size in sizes.items() if size in named}
        self.growing = [axis for axis in sizes if axis not in self.shared]
        batch = next((place for _, place in places if place[1] == 0), None)
        if batch and self.growing and all(axis for _, axis in self.shared.values()):
            self.shared[self.growing.pop(0)] = batch
        later = dict(enumerate(output.shape or ()))
        self.growing = [i for i in self.growing if sizes[i] != later.get(i)] or self.growing


Place: TypeAlias = tuple[str, int]  # an input, and one of its axes


class Lengths(NamedTuple):
    """Where a decoder's inputs count tokens. Names suggest it, so only speed may rest on it."""

    past: Sequence[Place] = ()
    new: Place | None = None
    total: Sequence[Place] = ()


def _lengths(fed: Sequence[TensorInfo], axes: Mapping[str, Axes]) -> Lengths:
    shared = {place for each in axes.values() for place in each.shared.values()}
    own = [(x.name, len(x.shape) - 1) for x in fed if x.shape and "encoder" not in x.name]
    return Lengths(
        [(name, each.growing[0]) for name, each in axes.items() if each.growing],
        next(((name, 1) for name, last in own if last and "mask" not in name), None),
        [place for place in own if place[1] and "mask" in place[0] and place not in shared],
    )


class Carrying:
    """`pairs` gives inputs by outputs. The `constant` inputs have none, and stay as they are fed.

    Where something grows, all that is carried is a cache: `block` is the model with a `Keep` after
    each carried output. `results` names what it gives for each carried input.
    """

    def __init__(self, model: Model, pairs: Mapping[str, str], constant: Sequence[str]) -> None:
        inputs = {x.name: x for x in (*model.inputs, *model.defaulted)}
        outputs = {y.name: y for y in model.outputs}
        self.constant = constant
        self.fed = [x for x in model.inputs if x.name not in {*pairs.values(), *constant}]
        self.axes = {x: Axes(inputs[x], outputs[y], self.fed) for y, x in pairs.items()}
        self.lengths = _lengths(self.fed, self.axes)
        self.growing = dict(self.lengths.past)
        self.given = [name for name in model.main.outputs if name not in pairs]
        self.results = {x: y for y, x in pairs.items()}
        self.block = main = model.main
        # A loop's driver and the caller take tensors in row-major order.
        is_read_whole = any(x in main.outputs for x in self.results)
        if self.growing and not is_read_whole and not any(node.stepwise for node in main.nodes):
            sources = self.results | {x: x for x in constant}
            self.results = {x: f"\0{x}" for x in sources}
            self.block = self._with_keeps(main, sources)

    def _with_keeps(self, main: Block, sources: Mapping[str, str]) -> Block:
        """Each follows its producer at once, so that both are in one segment."""
        producers = {name: node for node in main.nodes for name in node.outputs}
        following: dict[OnnxNode | None, list[OnnxNode]] = defaultdict(list)
        for x, y in sources.items():
            attributes = {"axis": self.growing.get(x, 0)}
            keep = OnnxNode(y, "Keep", (y, x), (self.results[x],), attributes, _keep)
            following[producers.get(y)].append(keep)
        nodes = [each for node in main.nodes for each in (node, *following[node])]
        return dataclasses.replace(
            main,
            nodes=(*nodes, *following[None]),
            outputs=(*self.given, *self.results.values()),
            caches={name: x for x, result in self.results.items() for name in (x, result)},
        )


class Carryings:
    """Those of one model. Equal pairs share a block, and so its templates and programs."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._known: dict[frozenset[tuple[str, str]], Carrying] = {}
        pairs = _usual_pairs(model)
        self.usual = self.of(pairs) if pairs else None

    def of(self, pairs: Mapping[str, str]) -> Carrying:
        if (key := frozenset(pairs.items())) not in self._known:
            # An unmerged decoder takes its cross-attention cache, and does not give it back.
            needed = (x.name for x in self._model.inputs if x.kind == "tensor" and not x.optional)
            pasts = (x for x in needed if x.startswith("past_key_values"))
            constant = [x for x in pasts if x not in pairs.values()]
            self._known[key] = Carrying(self._model, dict(pairs), constant)
        return self._known[key]

    def lengths(self, block: Block) -> Lengths:
        if block.whole is self._model.main:
            return self.usual.lengths if self.usual else Lengths()
        return next((x.lengths for x in self._known.values() if x.block is block), Lengths())


def _keep(b: Builder, node: OnnxNode, items: list[Any]) -> Sequence[Item]:
    present, past = items
    # A merged decoder gives an empty tensor for a cache that it has left as it was.
    x: Value = present if present.size or not past else past
    if not x.size or not x.rank or (x is past and isinstance(x, Cache)):
        return [x]
    replaced = [past] if isinstance(past, Cache) else []
    return [b.emit(ops.Keep(min(node.attributes["axis"], x.rank - 1)), x, *replaced)]
