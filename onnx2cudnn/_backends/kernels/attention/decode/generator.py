"""Calls into the attention kernel for one query."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from onnx2cudnn._backends.kernels.attention.decode.pages import paged
from onnx2cudnn._backends.kernels.attention.heads import HEADERS, heads_of, score_mod, sizes_of
from onnx2cudnn._backends.kernels.codegen.lanes import Lanes, element
from onnx2cudnn._backends.kernels.codegen.source import Source, c_type
from onnx2cudnn._compile.partition.partition import Partition
from onnx2cudnn._device.target import Target
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.graph import Value
from onnx2cudnn._program.kernel import Kernel

_WARPS, _KEYS_IN_FLIGHT, _MERGING_THREADS = 8, 4, 128
_MOST_PARTS, _ROUNDS_WORTH_A_LAUNCH = 32, 4  # where a second kernel merges the parts
_HEADERS = "codegen/cluster", *HEADERS, "attention/decode/rows", "attention/decode/decode_attention"
_MOST_ACCUMULATORS = 512  # of one block, which passes them through shared memory


def generate(partition: Partition, specialised: bool, target: Target) -> Kernel:
    node = partition.nodes[-1]
    op, (q, k, v) = node.op, node.inputs[:3]
    assert isinstance(op, ops.Attention)
    (batch, heads, _, key_width), (_, key_heads, keys, value_width) = q.shape, v.shape
    keys, heads_per_key = 1 if op.causal else keys, heads // key_heads
    team = 1 << (max(key_width, value_width) // 8 - 1).bit_length()

    # Blocks are spent on more keys at once, until the GPU is full. Then on reading each key once.
    rounds = partition.most(keys) * team // (32 * _WARPS * _KEYS_IN_FLIGHT)
    all_heads, enough = partition.most(batch * heads), 2 * target.multiprocessors
    if target.has_clusters:
        most = min(target.largest_cluster, 2 * rounds, enough // all_heads)
    else:
        most = min(_MOST_PARTS, rounds * (rounds >= _ROUNDS_WORTH_A_LAUNCH), enough // all_heads)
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

    cluster, groups = split if target.has_clusters else 1, batch * (heads // together)
    form = {"key_width": key_width, "value_width": value_width, "heads": together, "split": split}
    form |= {"team": team, "warps": _WARPS, "depth": _KEYS_IN_FLIGHT, "clustered": cluster > 1}

    def begin() -> tuple[Source, str, str]:
        """A kernel's source, its last arguments, and the parts that its blocks spill."""
        source = Source(partition, specialised, *_HEADERS)
        source.constants("Form", form)
        last = heads_of(source, node.output), sizes_of(source, keys), score_mod(source)
        nbytes = 4 * groups * split * together * (2 + value_width)
        workspace = source.workspace(nbytes) if split > cluster else "nullptr"
        return source, ", ".join(last), f"(BlockParts<Form>*){workspace}"

    source, last, spilled = begin()
    tensors = ", ".join((heads_of(source, q), _rows(source, k), _rows(source, v)))
    source.line(f"attend_one_query<Form>({tensors}, {last}, {spilled});")
    label, variant = "attention, one query", f"decode_split{split}"
    kernel = source.finish(label, variant, groups * split, 32 * _WARPS, 0, cluster, False)
    if split == cluster:
        return kernel
    source, last, spilled = begin()
    source.line(f"store_merged(({spilled})[blockIdx.x], blockIdx.x, {last});")
    merging = source.finish(label, "decode_merge", groups, _MERGING_THREADS)
    return dataclasses.replace(merging, earlier=(kernel,))


def _rows(source: Source, x: Value) -> str:
    """Keys or values, as `StoredRows` or `PagedRows`."""
    if not source.partition.group:
        return f"StoredRows<{c_type(x.layout.dtype)}>{{{heads_of(source, x)}}}"
    found = paged(x)
    assert found
    pool, slots, new, starts, _ = found
    (count, _, width), past = pool.shape, source.size(slots.shape[1])

    def function(returned: str, parameters: str, body: Callable[[Lanes], str]) -> str:
        with source.block(f"auto {(name := source.name('of'))} = [&]({parameters})", "};"):
            source.line(returned.format(body(Lanes(source, (), None, 8))))
        return name

    def start(_: Lanes) -> str:
        return element(source, starts, ["batch", *["0"] * (starts.rank - 1)]) if starts else past

    functions = (
        function("return int({});", "Index batch", start),
        function(
            "return u32({});",
            "Index batch, Index key",
            lambda _: element(source, slots, ["batch", "key"]),
        ),
        function(
            "store({}, row);",
            f"Index batch, Index head, Index column, {c_type(x.layout.dtype)}* row",
            lambda lanes: lanes.read(new, ["batch", "head", "0", "column"], 3),
        ),
    )
    sizes = source.size(count), past, source.size(pool.layout.strides[0]), width
    return f"paged_rows({', '.join((source.pointer(pool), *map(str, sizes), *functions))})"
