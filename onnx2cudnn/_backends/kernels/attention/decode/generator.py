"""Calls into the attention kernel for one query."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

from onnx2cudnn._backends.kernels.attention.decode.pages import paged
from onnx2cudnn._backends.kernels.attention.heads import HEADERS, heads_of, score_mod, sizes_of
from onnx2cudnn._backends.kernels.codegen.lanes import Lanes, element
from onnx2cudnn._backends.kernels.codegen.source import Source, c_type
from onnx2cudnn._compile.partition.partition import Partition
from onnx2cudnn._device.target import Target
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.dims import known_factor
from onnx2cudnn._ir.graph import Value
from onnx2cudnn._ir.types import NARROW_FLOATS
from onnx2cudnn._program.kernel import Kernel

_MERGING_THREADS = 128
_MOST_PARTS, _ROUNDS_WORTH_A_LAUNCH = 32, 4  # where a second kernel merges the parts
_MOST_ACCUMULATORS = 512  # of one block, which passes them through shared memory
_WIDEST_ON_MMA = 128  # beyond which a tile's keys and values overflow the registers
_MOST_WARPS, _WARPS_AT_ONCE = 8, 16  # in a block, and on a multiprocessor
_KEYS_OF_A_TEAM = 4


class Walk(NamedTuple):
    """How a block goes through its keys."""

    header: str
    heads: int  # that it takes together
    tile: int  # the keys that a warp takes at a time
    constants: dict[str, int]


def _walk(partition: Partition, target: Target) -> Walk:
    q, k, v = partition.nodes[-1].inputs[:3]
    widest, heads_per_key = max(k.shape[3], v.shape[3]), q.shape[1] // k.shape[1]

    def together(most: int) -> int:
        counts = range(1, min(most, _MOST_ACCUMULATORS // v.shape[3]) + 1)
        return max((n for n in counts if known_factor(heads_per_key) % n == 0), default=1)

    if q.layout.dtype in NARROW_FLOATS and widest <= _WIDEST_ON_MMA:
        return Walk("by_mma", together(8), 32 if widest <= 64 else 16, {})
    # Each head adds to a team's arithmetic, so they are joined only once the GPU is full.
    fillings = partition.most(q.shape[0] * q.shape[1]) // target.multiprocessors
    team = 1 << (widest // 8 - 1).bit_length()
    constants = {"team": team, "depth": _KEYS_OF_A_TEAM}
    return Walk("by_teams", together(min(fillings, 4)), 32 // team * _KEYS_OF_A_TEAM, constants)


def _warps_and_split(groups: int, tiles: int, target: Target) -> tuple[int, int]:
    """For so many groups of heads. Each gets as many warps as fill the GPU, or as it has tiles."""
    wanted = min(2 * _WARPS_AT_ONCE * target.multiprocessors // groups, tiles)
    warps = min(1 << (max(wanted, 2).bit_length() - 1), _MOST_WARPS)
    most = wanted // warps
    if target.has_clusters:
        most = min(most, target.largest_cluster)
    else:
        most = min(most, _MOST_PARTS) if tiles >= _ROUNDS_WORTH_A_LAUNCH * warps else 1
    return warps, 1 << (max(most, 1).bit_length() - 1)


def generate(partition: Partition, specialised: bool, target: Target) -> Kernel:
    node, walk = partition.nodes[-1], _walk(partition, target)
    op, (q, k, v) = node.op, node.inputs[:3]
    assert isinstance(op, ops.Attention)
    (batch, heads, _, key_width), (*_, keys, value_width) = q.shape, v.shape
    keys, groups = 1 if op.causal else keys, batch * (heads // walk.heads)
    tiles = -(-partition.most(keys) // walk.tile)
    warps, split = _warps_and_split(partition.most(groups), tiles, target)
    cluster = split if target.has_clusters else 1
    form = {"key_width": key_width, "value_width": value_width, "heads": walk.heads}
    form |= {"tile": walk.tile, "warps": warps, "split": split, "clustered": cluster > 1}
    own = (f"attention/decode/{x}" for x in ("rows", "partials", walk.header, "decode_attention"))
    headers = "codegen/mma", "codegen/cluster", *HEADERS, *own

    def begin() -> tuple[Source, str, str]:
        """A kernel's source, its last arguments, and the parts that its blocks spill."""
        source = Source(partition, specialised, *headers)
        source.constants("Form", form | walk.constants)
        last = heads_of(source, node.output), sizes_of(source, keys), score_mod(source)
        nbytes = 4 * groups * split * walk.heads * (2 + value_width)
        workspace = source.workspace(nbytes) if split > cluster else "nullptr"
        return source, ", ".join(last), f"(BlockParts<Form>*){workspace}"

    source, last, spilled = begin()
    tensors = ", ".join((heads_of(source, q), _rows(source, k), _rows(source, v)))
    source.line(f"attend_one_query<Form>({tensors}, {last}, {spilled});")
    label, variant = "attention, one query", f"decode_split{split}"
    kernel = source.finish(label, variant, groups * split, 32 * warps, 0, cluster, False)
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
            "store({}, row);",
            f"Index batch, Index head, Index column, {c_type(x.layout.dtype)}* row",
            lambda lanes: lanes.read(new, ["batch", "head", "0", "column"], 3),
        ),
    )

    def ints(*sizes: int) -> str:
        return ", ".join(f"int({source.size(size)})" for size in sizes)

    pages = (
        f"{source.pointer(pool)}, {ints(count, pool.layout.strides[0], width)}, "
        f"(const u32*){source.pointer(slots)}, {ints(slots.shape[1], *slots.layout.strides)}"
    )
    return f"paged_rows(Pages<{c_type(x.layout.dtype)}>{{{pages}}}, {', '.join(functions)})"
