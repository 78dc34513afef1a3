"""Every variant that tuning could try, compiled for each generation of GPU and held to its limits."""

import dataclasses
import functools
import io
import itertools
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from elftools.elf.elffile import ELFFile

from onnx2cudnn._backends.candidates import rank
from onnx2cudnn._backends.capabilities import RankedBackends
from onnx2cudnn._backends.effort import GENERIC, Effort
from onnx2cudnn._backends.family import Request
from onnx2cudnn._backends.kernels.attention.mma import empty_row_filler
from onnx2cudnn._backends.ranking import table_for
from onnx2cudnn._compile.pipeline import compile_segment
from onnx2cudnn._device.nvrtc import compile_cubin
from onnx2cudnn._device.target import H100, Target
from onnx2cudnn._importer.loading.loader import load_model
from onnx2cudnn._ir.options import Options
from onnx2cudnn._runtime.devices.recording import RecordingDevice
from onnx2cudnn._runtime.executor import entry_of
from tests.backends.kernels.test_decoding import step
from tests.backends.kernels.test_mlp import mlp
from tests.backends.kernels.test_quantised import E4M3, few_bits, product
from tests.backends.kernels.test_tensor_cores import OTHERS, PIPELINED, attention, conv, matmul
from tests.decoders import LLAMAS, feeds
from tests.runtime.recording import Recorder
from tests.support import parse, random_inputs

# Shared memory is from the CUDA programming guide's table of compute capabilities.
TARGETS = [
    Target("T4", 75, 40, 64 << 10, 4 << 20),
    Target("A100", 80, 108, 163 << 10, 40 << 20),
    Target("A10", 86, 72, 99 << 10, 6 << 20),
    Target("L4", 89, 58, 99 << 10, 48 << 20),
    H100,
    Target("B200", 100, 148, 227 << 10, 126 << 20),
    Target("RTX 5090", 120, 170, 99 << 10, 96 << 20),
]
MOST_STATIC_BYTES, REGISTERS_IN_A_BLOCK = 48 << 10, 65536
FAMILIES = [family for family in table_for(H100.architecture) if family.variants]
OPTIONS = Options(precision="fp16")


def rows(body, weights=""):
    return parse(
        "float16[4,64,96,96] x", f"c = Conv(x, w) {body}", weights=f"float16[64,64,1,1] w{weights}"
    )


# By family: models whose partitions of that family ask the most of a GPU.
MODELS = {
    "depthwise": [conv("8,96,56,56", "96,1,7,7", "group=96, pads=[3,3,3,3]")],
    "stem": [conv("8,3,224,224", "64,3,7,7", "pads=[3,3,3,3], strides=[2,2]")],
    "grouped": [
        conv("8,216,56,56", "216,24,3,3", "group=9, pads=[1,1,1,1], strides=[2,2]"),
        conv("8,224,28,28", "224,56,3,3", "group=4, pads=[1,1,1,1]"),
    ],
    "gemm_wgmma": [
        matmul("32,128", 768, 3072),
        conv("1,32,48,48,48", "32,32,3,3,3"),
        PIPELINED["transposed"],
        product((64, 64, 28, 28), (256, 64, 1, 1), "group=1", "residual")[0],
        product((4096, 768), (768, 768), dtype=E4M3)[0],
    ],
    "mlp": [mlp("50000", 128, 384), mlp("50000", 96, 384)],
    "gemm_mma": [
        conv("1,512,7,7", "512,512,3,3", "pads=[1,1,1,1]"),
        product((8, 16384), (16384, 64), dtype=np.uint8)[0],
    ],
    "short_attention": [attention("2,3,256,64", "2,3,256,64")],
    "long_attention": [OTHERS["wide heads"], OTHERS["biased"]],
    "attention": [attention("2,4,300,256", "2,4,300,256", "is_causal=1"), OTHERS["masked"]],
    "matvec": [
        step(8, 4096, 512),
        step(1, 64, 8192, "float"),
        few_bits(8, 4096, 512),
        few_bits(64, 4096, 512),
    ],
    "decode_attention": [
        attention("1,4,1,256", "1,4,4096,256"),
        attention("64,32,1,128", "64,8,300,128"),
    ],
    "append": [LLAMAS["builder"]],
    "key_spans": [LLAMAS["plain"]],
    "lstm": [OTHERS["lstm"]],
    "rows": [
        rows("y = InstanceNormalization(c, s, b)", ", float16[64] s, float16[64] b"),
        rows("y = GroupNormalization<num_groups=16>(c, s, b)", ", float16[64] s, float16[64] b"),
        parse("float16[512,2048] x", "y = Softmax<axis=0>(x)"),
        parse("double[4,200000] x", "y = Softmax(x)"),
        parse("double[512,2048] x", "y = ReduceSum(x, zero)", zero=[0]),
    ],
    "standalone": [
        parse(
            "float16[8,3000] x, int64[8,3000] i",
            'y, n = TopK(x, k) c = CumSum(x, one) s = ScatterElements<reduction="add">(x, i, x)',
            "y n c s",
            k=[100],
            one=1,
        ),
        parse("float[2,400000] x", "y, n = TopK(x, k)", "y n", k=[1024]),
        parse(
            "float[2,5000,4] boxes, float[2,3,5000] scores",
            "y = NonMaxSuppression(boxes, scores, most)",
            most=[100],
        ),
    ],
    "siblings": [parse("float16[8,64] x", "a = Neg(x) b = Softsign(x)", "a b")],
    "pointwise": [conv("1,8,9,9", "8,8,3,3", epilogue="y = Gelu(c)")],
}


def partitions_for(model, target):
    if model in LLAMAS.values():
        return partitions_of_a_generation(model, target)
    loaded = load_model(model)
    entry = entry_of(loaded.main, random_inputs(model))
    template = compile_segment(entry, loaded.pool, OPTIONS, RankedBackends(target, OPTIONS))
    return [*template.partitions, *template.proposals]


def partitions_of_a_generation(model, target):
    recorder = Recorder(model, RecordingDevice(target), precision="fp16", tune="off")
    runner = recorder.runner()
    for seen, count in ((0, 5), (5, 1)):
        recorder.advance(runner, feeds(model, np.ones((1, count), np.int64), seen))
    steps = [(x.program.bucket, step) for x in recorder.engine.variants for step in x.program.steps]
    return [dataclasses.replace(step.partition, bucket=bucket) for bucket, step in steps]


@functools.cache
def kernels_of(family, target):
    found = []
    for model, effort in itertools.product(MODELS[family.name], (Effort(12, 1), GENERIC)):
        for partition in partitions_for(model, target):
            request = Request(partition, target, OPTIONS, GENERIC if partition.bucket else effort)
            for candidate in (x for x in rank(request).candidates if x.family is family):
                found += candidate.row.variants(request)
                if partition.kind == "attention" and len(partition.inputs) == 4:
                    found.append(empty_row_filler(partition, effort.specialise))
    return list({each.code: each for last in found for each in (*last.earlier, last)}.values())


def oldest_alike(kernel, architecture):
    """The oldest architecture whose preprocessor gives the same code. A later one takes its PTX."""
    if architecture == H100.architecture:  # whose own instructions no later one has
        return architecture
    steps = {int(n) // 10 for n in re.findall(r"__CUDA_ARCH__ >= (\d+)", kernel.code)}
    oldest = max(n for n in (75, *steps) if n <= architecture)
    return 100 if oldest == H100.architecture else oldest


def resources(kernel, architecture):
    """Its static shared memory in bytes, and its registers for each thread."""
    cubin = ELFFile(io.BytesIO(compile_cubin(kernel.code, architecture)))
    shared = cubin.get_section_by_name(f".nv.shared.{kernel.name}")
    info = cubin.get_section_by_name(".nv.info").data()
    count = info.index(b"\x04\x2f\x08\x00") + 8  # past EIATTR_REGCOUNT and the function's symbol
    return shared["sh_size"] if shared else 0, int.from_bytes(info[count : count + 4], "little")


@pytest.mark.parametrize("target", TARGETS, ids=str)
@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.name)
def test_every_variant_compiles_and_fits(family, target):
    kernels = kernels_of(family, target)
    needs_hopper = family.name in ("gemm_wgmma", "mlp", "short_attention", "long_attention")
    assert bool(kernels) == (target.has_wgmma or not needs_hopper)
    # The likeliest is compiled for this very GPU.
    others = (oldest_alike(kernel, target.architecture) for kernel in kernels[1:])
    with ThreadPoolExecutor(2) as threads:
        used = threads.map(resources, kernels, (target.architecture, *others))
    # From Hopper on, the driver's own kilobyte counts in the static size.
    reserved = 1 << 10 if target.has_clusters else 0
    for kernel, (static_bytes, registers) in zip(kernels, used, strict=True):
        assert static_bytes <= MOST_STATIC_BYTES + reserved, kernel.label
        assert static_bytes + kernel.shared_bytes <= target.shared_bytes + reserved, kernel.label
        assert 0 < registers * kernel.threads <= REGISTERS_IN_A_BLOCK, kernel.label
        assert kernel.threads <= 1024, kernel.label
        assert target.has_clusters or "__cluster_dims__" not in kernel.code, kernel.label


@pytest.mark.parametrize("most", [1, 2, 4])
@pytest.mark.parametrize("family", ["gemm_wgmma", "gemm_mma", "decode_attention"])
def test_clusters_fit_a_small_mig_slice(family, most):
    (family,) = (each for each in FAMILIES if each.name == family)
    code = "".join(
        x.code for x in kernels_of(family, dataclasses.replace(H100, most_clustered=most))
    )
    sizes = {*map(int, re.findall(r"__cluster_dims__\((\d+)", code))}
    assert sizes <= {*range(2, most + 1)} and bool(sizes) == (most > 1)


def test_a_kernel_is_named_after_its_ops_and_its_tile():
    by_name = {family.name: family for family in FAMILIES}
    assert kernels_of(by_name["stem"], H100)[0].name.startswith("conv7x7_bias_relu_stem_")
    assert "matmul_bias_128x192" in [
        kernel.name for kernel in kernels_of(by_name["gemm_wgmma"], H100)
    ]
