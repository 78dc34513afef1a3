"""Collects a kernel's code and its arguments. Nothing that a model names reaches the code."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib import resources
from typing import Any, Literal

import numpy as np

from onnx2cudnn._backends.kernels.codegen.naming import kernel_name
from onnx2cudnn._compile.partition.partition import Partition
from onnx2cudnn._device.tensor_map import TensorMap
from onnx2cudnn._ir import ops
from onnx2cudnn._ir.constants import Weight
from onnx2cudnn._ir.dims import Dim
from onnx2cudnn._ir.graph import Value
from onnx2cudnn._ir.layout import Layout
from onnx2cudnn._ir.products import PRODUCTS
from onnx2cudnn._ir.types import (
    BFLOAT16,
    BOOL,
    FLOAT32,
    FLOAT64,
    SMALL_INTEGERS,
    SMALL_TYPES,
    DType,
    compute_dtype,
)
from onnx2cudnn._program.kernel import Argument, Kernel, Operand

_MOST_PREFETCHED = 8 << 20


def c_type(dtype: DType) -> str:
    if dtype in SMALL_TYPES:
        return f"{dtype.name}_t" if dtype in SMALL_INTEGERS else dtype.name
    return {BOOL: "bool", BFLOAT16: "bf16"}.get(dtype) or f"{dtype.kind}{dtype.itemsize * 8}"


def register_type(value: Value) -> str:
    return c_type(compute_dtype(value.dtype))


@functools.cache
def _header(path: str) -> str:
    return resources.files("onnx2cudnn._backends.kernels").joinpath(f"{path}.cuh").read_text()


def _uses_codes(partition: Partition) -> bool:
    quantising = ops.Quantize, ops.Dequantize, ops.DynamicQuantize, ops.Unpack
    return any(
        isinstance(node.op, quantising)
        or (isinstance(node.op, ops.Pool) and node.output.dtype.itemsize == 1)
        for node in partition.nodes
    ) or any(x.dtype in SMALL_TYPES for x in partition.values)


def _admits_early(partition: Partition) -> bool:
    """Whether the next kernel may start even before the one ahead of this has ended.

    Behind a product it would only take that product's room. A dynamic quantiser's second kernel
    counts on its input being there when it starts.
    """
    late = (*PRODUCTS, ops.Recurrent, ops.DynamicQuantize)
    return not any(isinstance(node.op, late) for node in partition.anchors)


class Source:
    """Unless `specialised`, sizes and scalars are arguments, so that shapes share the code.
    Symbolic sizes come from a table on the device, and the grid is for the largest of them. In a
    prepared bucket all other numbers are built in.

    `headers` are CUDA files of this package, as in "conv/stem/stem".
    """

    def __init__(self, partition: Partition, specialised: bool, *headers: str) -> None:
        self.partition, self.specialised = partition, specialised
        self._builds_in = specialised or partition.is_prepared
        self.is_in_order = False  # whether its blocks take the outermost rows first, evenly
        self.restaged: dict[int, Layout] = {}
        self.workspace_bytes = 0
        self.turned = False  # whether its blocks run against the direction of its step
        codes = ["codegen/codes"] if _uses_codes(partition) else []
        self._headers = ("codegen/memory", "codegen/functions", *codes, *headers)
        self._parameters: dict[str, Argument] = {}
        self._declarations: list[str] = []
        self._lines: list[str] = []
        self._names = itertools.count()
        self._depth = 1
        self._table_reads: dict[int, tuple[str, str]] = {}  # by symbolic size, its type and name
        self._sized_maps: dict[tuple[int, TensorMap], int] = {}
        if partition.bucket:
            spans = [
                partition.most(size) for x in partition.values for size in (x.size, x.buffer.size)
            ]
        else:
            spans = [max(x.size, *map(abs, x.layout.reach(x.shape))) for x in partition.operands]
            spans += [node.output.size for node in partition.nodes]
        self._index_bits = 32 if max(spans) < 1 << 30 else 64

    def name(self, stem: str = "v") -> str:
        return f"{stem}{next(self._names)}"

    def declare(self, text: str) -> None:
        """Adds code before the kernel."""
        self._declarations.append(text)

    def constants(
        self, title: str, numbers: Mapping[str, int], more: str = "", passed: Collection[str] = ()
    ) -> str:
        """Declares a struct, and gives an instance of it.

        Only symbolic sizes take room there, and those that are `passed` as arguments.
        """
        varying = {
            name: self._argument(n) if name in passed else self.size(n)
            for name, n in numbers.items()
            if isinstance(n, Dim) or name in passed
        }
        fixed = (f"{name.upper()} = {n:d}" for name, n in numbers.items() if name not in varying)
        members = "".join(f"int {name.upper()}; " for name in varying)
        self.declare(
            f"struct {title} {{ static constexpr int {', '.join(fixed)}; {members}{more}}};"
        )
        return f"{title}{{{', '.join(f'int({n})' for n in varying.values())}}}"

    def line(self, text: str) -> None:
        self._lines.append("  " * self._depth + text)

    def let(self, expression: str, kind: str = "Index") -> str:
        self.line(f"const {kind} {(name := self.name('k'))} = {expression};")
        return name

    @contextmanager
    def block(self, opening: str, closing: str = "}") -> Iterator[None]:
        self.line(f"{opening} {{")
        self._depth += 1
        yield
        self._depth -= 1
        self.line(closing)

    def knows(self, size: int) -> bool:
        """Whether the code is for just this value of `size`."""
        return self._builds_in and not isinstance(size, Dim)

    def size(self, number: int) -> str:
        if self.knows(number):
            return f"Index({number})"
        if isinstance(number, Dim):
            return self._from_table(number, "Index")
        return self._argument(number)

    def _argument(self, number: int) -> str:
        self._parameters[f"Index {(name := self.name('n'))}"] = number
        return name

    def _from_table(self, size: Dim, kind: str) -> str:
        if size not in self._table_reads:
            self._table_reads[size] = kind, (name := self.name("n"))
            self._parameters["const i64* sizes"] = "sizes"
            self._parameters[f"int {name}_slot"] = size.slot()
        return self._table_reads[size][1]

    def number(self, value: Any, dtype: DType) -> str:
        """A scalar of the type that `dtype` computes in, exact to the bit."""
        dtype = compute_dtype(dtype)
        bits = int.from_bytes(np.asarray(value).astype(dtype).tobytes(), "little")
        if not self._builds_in:
            self._parameters[f"{c_type(dtype)} {(name := self.name('s'))}"] = bits
            return name
        reinterpret = {FLOAT32: "__uint_as_float", FLOAT64: "__longlong_as_double"}
        return f"{reinterpret.get(dtype, c_type(dtype))}({bits:#x}ull)"

    def pointer(self, value: Value) -> str:
        position = self.partition.operands.index(value)
        qualifier = "const " if position < len(self.partition.inputs) else ""
        # Not __restrict__: the compiler could then hoist a load above `await_predecessor`.
        self._parameters[f"{qualifier}{c_type(value.layout.dtype)}* p{position}"] = Operand(
            position
        )
        if isinstance(offset := value.layout.offset, Dim):  # the address leaves it out
            return f"(p{position} + {self.size(offset)})"
        return f"p{position}"

    def tensor_map(self, value: Value, map: TensorMap) -> str:
        operand = Operand(self.partition.operands.index(value), map)
        if map.is_symbolic:
            self._parameters["const TensorMap* tensor_maps"] = "tensor_maps"
            place = self._sized_maps.setdefault((operand.position, map), len(self._sized_maps))
            return f"tensor_maps[{place}]"
        self._parameters[f"const __grid_constant__ TensorMap {(name := self.name('t'))}"] = operand
        return name

    def fault(self) -> str:
        self._parameters["i64* fault_report"] = "fault"
        return "fault"

    def setting(self, name: Literal["repetition", "backwards"]) -> str:
        self._parameters[f"int {name}"] = name
        return name

    def live_rows(self) -> str:
        """The address of their count. It is null while plans are timed, and then all are live."""
        self._parameters["const int* live_rows"] = "live_rows"
        return "live_rows"

    @property
    def _stops_early(self) -> bool:
        return self.is_in_order and self.partition.live is not None

    def workspace(self, nbytes: int) -> str:
        self.workspace_bytes = self.partition.most(nbytes)
        self._parameters["char* workspace"] = "workspace"
        return "workspace"

    @property
    def block_index(self) -> str:
        count = "true_blocks" if self.partition.bucket or self._stops_early else "gridDim.x"
        backwards = f"{'!' if self.turned else ''}{self.setting('backwards')}"
        return f"Index({backwards} ? {count} - 1 - blockIdx.x : blockIdx.x)"

    def thread_index(self, threads: int) -> str:
        return self.let(f"{self.block_index} * {threads} + threadIdx.x")

    def unravel(self, index: str, sizes: Sequence[int]) -> list[str]:
        """The coordinates of a flat index, the last of which changes fastest."""
        coordinates = []
        for size in reversed(sizes[1:]):
            divisor = f"Count({self.size(size)})"
            if isinstance(size, Dim) and self._index_bits == 32:
                # The host has divided once, and a product takes a fifth of a division's time.
                reciprocal = self._from_table(size.reciprocal(62), "u64")
                quotient = self.let(f"__umul64hi(u64(Count({index})) << 2, {reciprocal})")
                coordinates.append(self.let(f"Count({index}) - {quotient} * {divisor}"))
                index = quotient
            else:
                coordinates.append(self.let(f"Count({index}) % {divisor}"))
                index = self.let(f"Count({index}) / {divisor}")
        return [index, *reversed(coordinates)][: len(sizes)]

    def finish(
        self,
        label: str,
        variant: str,
        blocks: int,
        threads: int,
        shared_bytes: int = 0,
        cluster: int = 1,
        awaits: bool = True,
        blocks_at_once: int | None = None,
        prefetches: bool = True,
    ) -> Kernel:
        """The tuning cache and the report name a kernel by its `label`.

        `variant` ends the function's name. Unless the kernel `awaits` its predecessor at the start,
        its own code must. A multiprocessor's registers are shared out among `blocks_at_once`.
        """
        name = kernel_name(self.partition, variant)
        admits_early = _admits_early(self.partition)
        opening = ["  admit_successor();"] if admits_early else []
        opening += self._prefetches() if prefetches else ()
        if self.partition.bucket or self._stops_early:
            opening += self._true_sizes(blocks)
        if "fault" in self._parameters.values():
            opening.append("  Fault fault{fault_report};")
        if awaits:
            opening.append("  await_predecessor();")
        attributes = f"__launch_bounds__({threads}, {blocks_at_once or 0})"
        if cluster > 1:
            attributes += f" __cluster_dims__({cluster})"
        parameters = ", ".join(self._parameters)
        code = "\n".join(
            [
                *map(_header, self._headers),
                f"using Index = i{self._index_bits};",
                f"using Count = u{self._index_bits};",
                *self._declarations,
                f'extern "C" __global__ void {attributes} {name}({parameters}) {{',
                *opening,
                *self._lines,
                "}",
            ]
        )
        arguments = tuple(self._parameters.values())
        return Kernel(
            name,
            label,
            code,
            self.partition.most(blocks),
            threads,
            shared_bytes,
            arguments,
            self.restaged,
            self.workspace_bytes,
            turned=self.turned,
            admits_early=admits_early,
            sized_maps=tuple(self._sized_maps),
        )

    def _true_sizes(self, blocks: int) -> list[str]:
        """A copy writes the table before the first kernel starts, so reading it needs no wait."""
        count, live = self.size(blocks), self.partition.live
        if live and self.is_in_order:
            count = f"live_blocks({count}, {self.live_rows()}, {self.size(live.total)})"
        maps = len(self._sized_maps)
        return [
            *(f"  const {kind} {x} = sizes[{x}_slot];" for kind, x in self._table_reads.values()),
            f"  const u32 true_blocks = {count};",
            "  if (blockIdx.x >= true_blocks) return;",
            # The barrier that follows in every kernel with TMA passes this on to all threads.
            *([f"  if (threadIdx.x < {maps}) tensor_maps[threadIdx.x].acquire();"] if maps else ()),
        ]

    def _prefetches(self) -> Iterator[str]:
        tables = {node.inputs[0] for node in self.partition.anchors if node.op.kind == "gather"}
        for x in self.partition.inputs if self._builds_in else ():
            if isinstance(x, Weight) and x not in tables:
                if (nbytes := x.nbytes) <= _MOST_PREFETCHED:
                    yield f"  prefetch({self.pointer(x)}, {nbytes});"
