"""The sequences of a Loop that its body need not see whole.

A program is compiled for the types of all elements, so one that saw a long or growing sequence
would cost time in proportion to its length, in every iteration.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

from onnx2cudnn._importer.model import Block, OnnxNode

_FIRST_CARRIED_INPUT, _FIRST_CARRIED_OUTPUT = 2, 1


class LoopBody(NamedTuple):
    """`block` lacks the `lookups`, and captures their results instead."""

    block: Block
    lookups: Sequence[OnnxNode]  # each takes an outer sequence's element by the iteration's number
    appended: Collection[int]  # the carried values that nothing is done with, except to append


# An entry goes with its body, and so with the model's weights.
_known: WeakKeyDictionary[Block, LoopBody] = WeakKeyDictionary()


def loop_body(body: Block) -> LoopBody:
    if body not in _known:
        _known[body] = _analysed(body)
    return _known[body]


def _analysed(body: Block) -> LoopBody:
    lookups = [
        node
        for node in body.nodes
        if _is(node, "SequenceAt")
        and node.inputs[0] in body.captures
        and node.inputs[1:] == body.inputs[:1]
    ]
    rest = tuple(node for node in body.nodes if node not in lookups)
    block = dataclasses.replace(body, nodes=rest)  # always a copy: an entry must not hold its key
    return LoopBody(block, lookups, _appended(body))


def _is(node: OnnxNode, op_type: str) -> bool:
    return node.op_type == op_type and not node.blocks  # a model's function may have any name


def _appended(body: Block) -> list[int]:
    carried = enumerate(body.inputs[_FIRST_CARRIED_INPUT:])
    return [i for i, name in carried if _grows_into(body, name) == _FIRST_CARRIED_OUTPUT + i]


def _grows_into(block: Block, name: str | None) -> int | None:
    """The position of the output that `name` becomes, if it is only appended to on the way."""
    while name:
        readers = block.readers(name)
        if len(readers) + block.outputs.count(name) != 1:
            break
        if not readers:
            return block.outputs.index(name)
        name = _grown_by(readers[0], name)
    return None


def _grown_by(node: OnnxNode, name: str) -> str | None:
    """The result of `node` that is `name` with any elements appended."""
    position = None
    if _is(node, "Identity") or _is(node, "SequenceInsert"):
        position = 0 if node.inputs[0] == name and not any(node.inputs[2:]) else None
    elif node.op_type == "If":
        position, *others = {_grows_into(branch, name) for branch in node.blocks} or {None}
        position = None if others else position
    elif node.op_type == "Loop" and node.inputs.count(name) == 1:
        body, index = node.attributes["body"], node.inputs.index(name) - _FIRST_CARRIED_INPUT
        position = index if name not in body.captures and index in _appended(body) else None
    return None if position is None else dict(enumerate(node.outputs)).get(position)
