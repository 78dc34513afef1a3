"""Calls into the attention kernel for one query."""

from __future__ import annotations

from onnx2cudnn._backends.kernel import Kernel
from onnx2cudnn._backends.kernels.attention.heads import HEADERS, heads_of, score_mod, sizes_of
from onnx2cudnn._backends.kernels.codegen.source import Source
from onnx2cudnn._compile.partition.partition import Partition
from onnx2cudnn._device.target import Target
from onnx2cudnn._ir import ops

_WARPS, _KEYS_IN_FLIGHT = 8, 4
_MOST_ACCUMULATORS = 512  # of one block, which passes them through shared memory


def generate(partition: Partition, specialised: bool, target: Target) -> Kernel:
    headers = *HEADERS, "attention/decode/decode_attention"
    node, source = partition.nodes[0], Source(partition, specialised, *headers)
    op, (q, k, v) = node.op, node.inputs[:3]
    assert isinstance(op, ops.Attention)
    (batch, heads, _, key_width), (_, key_heads, keys, value_width) = q.shape, v.shape
    keys, heads_per_key = 1 if op.causal else keys, heads // key_heads
    team = 1 << (max(key_width, value_width) // 8 - 1).bit_length()

    # Blocks are spent on more keys at once, until the GPU is full. Then on reading each key once.
    rounds = partition.most(keys) * team // (32 * _WARPS * _KEYS_IN_FLIGHT)
    all_heads, enough = partition.most(batch * heads), 2 * target.multiprocessors
    most = min(target.largest_cluster, 2 * rounds, enough // all_heads)
    split = 1 << (max(most, 1).bit_length() - 1)
    together = max(
        count
        for count in (1, 2, 3, 4)
        if count == 1
        or (
            type(heads_per_key) is int
            and heads_per_key % count == 0
            and all_heads >= count * target.multiprocessors
            and count * value_width <= _MOST_ACCUMULATORS
        )
    )

    form = {"key_width": key_width, "value_width": value_width}
    tiling = {"team": team, "warps": _WARPS, "depth": _KEYS_IN_FLIGHT}
    source.constants("Form", form | tiling | {"heads": together, "split": split})
    tensors = (heads_of(source, x) for x in (q, k, v, node.output))
    arguments = *tensors, sizes_of(source, keys), score_mod(source)
    source.line(f"attend_one_query<Form>({', '.join(arguments)});")
    blocks = batch * (heads // together) * split
    variant = f"decode_split{split}"
    return source.finish("attention, one query", variant, blocks, 32 * _WARPS, 0, split, False)
