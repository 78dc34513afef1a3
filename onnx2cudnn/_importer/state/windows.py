"""A state keeps all of a windowed layer's tokens, where the model would evict the old ones.

An evicting cache finds its rows from the count of tokens alone. After a step back it would read the
wrong ones, and nothing could tell. Attention's window gives the same results from a whole cache.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Container, Iterator

from onnx2cudnn._importer.model import Block, OnnxNode

_EVICTS = "sliding_window_cache"
_PAST_KEY = slice(3, 4)  # among the inputs of GroupQueryAttention


def evicting_nodes(block: Block) -> Iterator[OnnxNode]:
    for node in block.nodes:
        if node.attributes.get(_EVICTS):
            yield node
        for inner in node.blocks:
            yield from evicting_nodes(inner)


def without_eviction(block: Block, growing: Container[str]) -> Block:
    """For the layers whose caches are among the `growing` inputs."""
    changed = {
        node: dataclasses.replace(node, attributes={**node.attributes, _EVICTS: 0})
        for node in block.nodes
        if node.attributes.get(_EVICTS) and any(x in growing for x in node.inputs[_PAST_KEY])
    }
    if not changed:
        return block
    return dataclasses.replace(block, nodes=tuple(changed.get(x, x) for x in block.nodes))
