"""Which outputs are fed to which inputs of the next run, and the graph that keeps them."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from onnx2cudnn._importer.model import Block, Item, Model, OnnxNode
from onnx2cudnn._importer.state.axes import Axes
from onnx2cudnn._importer.state.axis_flow import AxisFlow, Place
from onnx2cudnn._importer.state.windows import without_eviction
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.builder import Builder
from onnx2cudnn._ir.caches import Cache
from onnx2cudnn._ir.graph import Value
from onnx2cudnn._ir.interface import TensorInfo

KEEP = "Keep"  # the op type of the nodes that a state adds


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


@dataclasses.dataclass(eq=False)
class CacheSpec:
    """A block that keeps caches. `results` names what it gives for each, and `given` the rest."""

    block: Block
    results: Mapping[str, str]
    given: Sequence[str]
    lengths: Lengths


class StateSpec(CacheSpec):
    """`pairs` gives inputs by outputs. The `constant` inputs have none, and stay as they are fed.

    Where something grows, all that is carried is a cache: `block` is the model with a `Keep` after
    each carried output.
    """

    def __init__(self, model: Model, pairs: Mapping[str, str], constant: Sequence[str]) -> None:
        inputs = {x.name: x for x in (*model.inputs, *model.defaulted)}
        outputs = {y.name: y for y in model.outputs}
        self.constant = constant
        self.fed = [x for x in model.inputs if x.name not in {*pairs.values(), *constant}]
        flow = AxisFlow(model)
        self.axes = {
            x: Axes(inputs[x], outputs[y], self.fed, flow, model.main) for y, x in pairs.items()
        }
        self.lengths = _lengths(self.fed, self.axes)
        self.growing = dict(self.lengths.past)
        self.given = [name for name in model.main.outputs if name not in pairs]
        self.results = self.outputs = {x: y for y, x in pairs.items()}
        self.block = main = without_eviction(model.main, self.growing)
        # A loop's driver and the caller take tensors in row-major order.
        is_read_whole = any(x in main.outputs for x in self.results)
        if (
            self.growing
            and not is_read_whole
            and not any(node.is_host_driven for node in main.nodes)
        ):
            sources = self.results | {x: x for x in constant}
            self.results = {x: f"\0{x}" for x in sources}
            self.block = self._with_keeps(main, sources)

    def _with_keeps(self, main: Block, sources: Mapping[str, str]) -> Block:
        """Each follows its producer at once, so that both are in one segment."""
        following: dict[OnnxNode | None, list[OnnxNode]] = defaultdict(list)
        for x, y in sources.items():
            readers = (node for node in reversed(main.readers(x)) if node.op_type != "Shape")
            attributes = {
                "axis": self.growing.get(x, 0),
                "axes": self.axes.get(x),
                "is_last_reader": next(readers, None) is main.producer(y),
            }
            keep = OnnxNode(y, KEEP, (y, x), (self.results[x],), attributes, _keep)
            following[main.producer(y)].append(keep)
        nodes = [each for node in main.nodes for each in (node, *following[node])]
        return dataclasses.replace(
            main,
            nodes=(*nodes, *following[None]),
            outputs=(*self.given, *self.results.values()),
            caches={name: x for x, result in self.results.items() for name in (x, result)},
        )


class StateSpecs:
    """Those of one model. Equal pairs share a block, and so its templates and programs."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._known: dict[frozenset[tuple[str, str]], StateSpec] = {}
        self._pruned: dict[tuple[CacheSpec, frozenset[str]], CacheSpec] = {}
        self._lengths: dict[Block, Lengths] = {}
        pairs = _usual_pairs(model)
        self.usual = self.of(pairs) if pairs else None

    def of(self, pairs: Mapping[str, str]) -> StateSpec:
        if (key := frozenset(pairs.items())) not in self._known:
            # An unmerged decoder takes its cross-attention cache, and does not give it back.
            needed = (x.name for x in self._model.inputs if x.kind == "tensor" and not x.optional)
            pasts = (x for x in needed if x.startswith("past_key_values"))
            constant = [x for x in pasts if x not in pairs.values()]
            self._known[key] = StateSpec(self._model, dict(pairs), constant)
            self.add(self._known[key])
        return self._known[key]

    def giving(self, spec: CacheSpec, only: frozenset[str]) -> CacheSpec:
        """The same with only these outputs, beside those that it carries."""
        if only.issuperset(spec.given):
            return spec
        if (spec, only) not in self._pruned:
            block = spec.block.pruned({*only, *spec.results.values()})
            given = [name for name in spec.given if name in only]
            self._pruned[spec, only] = CacheSpec(block, spec.results, given, spec.lengths)
            self.add(self._pruned[spec, only])
        return self._pruned[spec, only]

    def add(self, spec: CacheSpec) -> None:
        """Records which axes of its block are cache lengths, for the compiler to look up."""
        if spec.block is not self._model.main:
            self._lengths[spec.block] = spec.lengths

    def lengths(self, block: Block) -> Lengths:
        usual = self.usual if block.whole is self._model.main else None
        return self._lengths.get(block, usual.lengths if usual else Lengths())


def _keep(b: Builder, node: OnnxNode, items: list[Any]) -> Sequence[Item]:
    (present, past), axes = items, node.attributes["axes"]
    x: Value = past if past and axes and axes.is_placeholder(present.shape) else present
    if not x.size or not x.rank or (x is past and isinstance(x, Cache)):
        return [x]
    # An append may write over rows of the past, which a later segment must still find.
    may_replace = node.attributes["is_last_reader"] or not isinstance(x.op, ops.Append)
    replaced = [past] if isinstance(past, Cache) and may_replace else []
    return [b.emit(ops.Keep(min(node.attributes["axis"], x.rank - 1)), x, *replaced)]
