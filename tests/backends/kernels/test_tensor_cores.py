"""Every form of the tensor core kernels, whether or not tuning would pick it."""

import dataclasses
import itertools

import numpy as np
import pytest

from onnx2cudnn import Session
from onnx2cudnn._backends.effort import EFFORTS
from onnx2cudnn._backends.family import Request
from onnx2cudnn._backends.kernels.attention import mma, wgmma_long
from onnx2cudnn._backends.kernels.conv import grouped
from onnx2cudnn._backends.kernels.gemm import wgmma
from onnx2cudnn._backends.kernels.gemm.wgmma.tiling import band, tilings
from onnx2cudnn._compile.partition.dataflow import Dataflow
from onnx2cudnn._compile.partition.live_rows import packed_values, with_live_rows
from onnx2cudnn._compile.partition.partitioner import grow_partitions
from onnx2cudnn._device.nvrtc import compile_cubin
from onnx2cudnn._device.target import H100
from onnx2cudnn._ir.graph import Graph
from onnx2cudnn._ir.options import Options
from onnx2cudnn._plan.choice import Step
from onnx2cudnn._program.plan import Plan
from tests import inspection, offline
from tests.support import (
    TOLERANCES,
    WITH_TF32,
    assert_close,
    dims,
    needs_ampere,
    needs_hopper,
    onnxruntime_session,
    parse,
    random_inputs,
)

TUNED_KINDS = "conv", "conv_transpose", "matmul", "gated_matmul", "rnn", "attention"


def conv(x, w, attributes="", epilogue="y = Relu(c)", more=""):
    """The result stays narrow, as the kernels need, since two ops read it."""
    body = f"c = Conv{attributes and f'<{attributes}>'}(x, w, b) {epilogue} z = GlobalMaxPool(y) t = Tanh(y)"
    weights = f"float[{w}] w, float[{w.split(',')[0]}] b"
    return parse(f"float[{x}] x{more}", body, "z t", weights=weights)


def transposed(x, w, attributes, epilogue="y = Relu(c)", more="", weights=""):
    body = f"c = ConvTranspose<{attributes}>(x, w, b) {epilogue} z = GlobalMaxPool(y) t = Tanh(y)"
    weights = f"float[{w}] w, float[{w.split(',')[1]}] b{weights}"
    return parse(f"float[{x}] x{more}", body, "z t", weights=weights)


def matmul(x, k, n, epilogue="y = Add(m, b)", more=""):
    body = f"m = MatMul(x, w) {epilogue} z = ReduceMax(y) t = Tanh(y)"
    return parse(f"float[{x},{k}] x{more}", body, "z t", weights=f"float[{k},{n}] w, float[{n}] b")


def attention(q, k, attributes=""):
    body = f"y = Attention{attributes and f'<{attributes}>'}(q, k, v)"
    inputs = f"float[{q}] q, float[{k}] k, float[{k}] v"
    return parse(inputs, body, opset=23)


PIPELINED = {
    "gelu": matmul("3,333", 384, 576, "s = Add(m, b) y = Gelu(s)"),
    "ragged": matmul("2,499", 200, 264, "y = Mul(m, r)", ", float[2,499,1] r"),
    "gated": parse(
        "float[3,333,200] x, float[3,333,1] r",
        "g = MatMul(x, v) u = MatMul(x, w) s = Add(u, b) t = Tanh(g) p = Mul(s, t) y = Mul(p, r) z = ReduceMax(y) e = Tanh(y)",
        "z e",
        weights="float[200,328] v, float[200,328] w, float[328] b",
    ),
    "gated, with a residual": parse(
        "float[40,1024] x",
        "r = MatMul(x, v) m = MatMul(x, w) s = Add(m, b) u, g = Split<axis=1, num_outputs=2>(s) a = Gelu(g) "
        "p = Mul(u, a) y = Add(p, r) z = ReduceMax(y) e = Tanh(y) f = Tanh(r)",
        "z e f",
        weights="float[1024,128] v, float[1024,256] w, float[256] b",
    ),
    "few rows": matmul("1,5", 1536, 200),
    "residual": conv("3,96,20,19", "96,96,1,1", "", "d = Conv(x, w) y = Add(d, c)"),
    "thin": conv("4,16,31,30", "24,16,1,1"),
    "padded": conv("5,128,14,13", "144,128,3,3", "pads=[1,1,1,1]"),
    "strided": conv("3,72,29,22", "64,72,3,2", "pads=[2,0,1,3], strides=[2,3], dilations=[1,2]"),
    "shortcut": conv("9,64,14,14", "256,64,1,1", "strides=[2,2]"),
    "line": conv("2,40,700", "48,40,5", "pads=[4,3], dilations=[2]"),
    "small image": conv("1,64,7,7", "64,64,3,3", "pads=[1,1,1,1]"),
    "patches": parse(
        "float[3,40,37,21] x, float[3,1,37,21] gate",
        "a = Conv(x, v) c = Conv<pads=[2,0,2,1], dilations=[2,1]>(a, w) g = Mul(c, gate) "
        "y = Add(g, a) z = GlobalMaxPool(y) t = Tanh(y)",
        "z t",
        weights="float[40,40,1,1] v, float[40,40,3,2] w",
    ),
    "among other channels": parse(
        "float[3,16,20,19] x",
        "a = Conv(x, v) b, h = Split<axis=1, num_outputs=2>(a) c = Conv<pads=[1,1,1,1]>(h, w) "
        "s = Add(c, h) y = Concat<axis=1>(b, h, s) z = GlobalMaxPool(y) t = Tanh(y)",
        "z t",
        weights="float[64,16,1,1] v, float[32,32,3,3] w",
    ),
    "volume": conv("2,32,7,18,11", "24,32,3,3,2", "pads=[1,1,0,2,1,1], dilations=[2,1,1]"),
    "strided volume": conv("2,72,7,9,11", "40,72,2,3,3", "pads=[1,0,1,0,1,1], strides=[2,1,3]"),
    "groups": conv("3,144,13,10", "120,48,3,3", "group=3, pads=[1,1,1,0], strides=[1,2]"),
    "grouped line": conv("2,96,150", "320,48,128", "group=2, pads=[64,64]"),
    "small groups": conv(
        "3,72,14,19",
        "48,24,3,3",
        "group=3, pads=[1,1,1,1]",
        "y = Add(c, r)",
        ", float[3,48,14,19] r",
    ),
    "gated convolution": parse(
        "float[3,40,19,21] x",
        "c = Conv<pads=[1,1,1,1]>(x, w, b) u, g = Split<axis=1, num_outputs=2>(c) a = Sigmoid(g) "
        "y = Mul(u, a) z = GlobalMaxPool(y) t = Tanh(y)",
        "z t",
        weights="float[192,40,3,3] w, float[192] b",
    ),
    "transposed": transposed("3,96,19,21", "96,136,4,4", "strides=[2,2], pads=[1,1,1,1]"),
    "transposed, with missing taps": transposed(
        "2,40,13,10",
        "40,24,3,5",
        "strides=[2,3], pads=[1,4,1,2], output_padding=[1,1]",
        "r = Conv(s, v) g = Mul(c, gate) y = Add(g, r)",
        ", float[2,8,26,27] s, float[2,1,26,27] gate",
        ", float[24,8,1,1] v",
    ),
    "transposed volume": transposed("2,64,5,9,11", "64,32,2,2,2", "strides=[2,2,2]"),
    "transposed, overlapping volume": transposed(
        "2,32,4,9,7", "32,16,3,3,4", "strides=[2,1,2], pads=[1,1,1,0,1,1]"
    ),
    "transposed line": transposed(
        "3,72,150",
        "72,40,16",
        "strides=[8], pads=[4,4]",
        "y = Mul(c, gate)",
        ", float[3,1,1200] gate",
    ),
    "transposed line, with missing taps": transposed(
        "3,256,90", "256,64,7", "strides=[2], pads=[3,3], output_padding=[1]"
    ),
    "transposed, into a concatenation": transposed(
        "2,64,9,12",
        "64,24,2,2",
        "strides=[2,2]",
        "r = Conv(s, v) y = Concat<axis=1>(c, r)",
        ", float[2,8,18,24] s",
        ", float[40,8,1,1] v",
    ),
}
OTHERS = {
    "attention": attention("2,3,197,64", "2,3,197,64"),
    "masked": parse(
        "float[2,3,300,40] q, float[2,3,250,40] k, float[2,3,250,40] v, float[2,1,1,250] mask",
        "t = Transpose<perm=[0,1,3,2]>(k) s = MatMul(q, t) m = Add(s, mask) p = Softmax(m) y = MatMul(p, v)",
    ),
    "causal": attention("1,4,70,32", "1,2,70,32", "is_causal=1"),
    "long": attention("2,3,333,64", "2,3,590,64"),
    "long and causal": attention("2,4,700,128", "2,2,700,128", "is_causal=1"),
    "narrow heads": attention("1,2,200,24", "1,2,300,24", "is_causal=1"),
    "heads of 80": attention("1,2,130,80", "1,2,77,80"),
    "wide heads": attention("1,2,150,256", "1,1,270,256"),
    "odd heads": attention("1,2,150,36", "1,1,270,36"),
    "biased": parse(
        "float[2,3,150,40] q, float[2,3,301,40] k, float[2,3,301,72] v, float[1,3,150,301] bias",
        "y = Attention(q, k, v, bias)",
        opset=23,
    ),
    "one query": attention("3,1,1,8", "3,1,5,8"),
    "stem": conv("2,3,61,270", "72,3,7,7", "pads=[3,3,3,3], strides=[2,2]"),
    "dilated stem": conv("3,1,9,11", "24,1,3,2", "pads=[0,1,2,0], dilations=[2,3]"),
    "groups of 8": conv("2,88,19,37", "88,8,3,3", "group=11, pads=[1,1,1,1]"),
    "groups of 24, strided": conv(
        "3,120,29,22", "80,24,3,2", "group=5, pads=[2,0,1,3], strides=[2,3], dilations=[1,2]"
    ),
    "groups along a line": conv("3,48,300", "120,16,11", "group=3, pads=[7,3], dilations=[2]"),
    "groups among other channels": parse(
        "float[3,16,13,9] x",
        "a = Conv(x, v) b, h = Split<axis=1, num_outputs=2>(a) c = Conv<group=2, pads=[1,1,1,1]>(h, w) "
        "s = Add(c, h) y = Concat<axis=1>(b, s) z = GlobalMaxPool(y) t = Tanh(y)",
        "z t",
        weights="float[224,16,1,1] v, float[112,56,3,3] w",
    ),
    "lstm": parse(
        "float[7,19,40] x, float[2,19,136] h, float[2,19,136] c",
        'y, p, q = LSTM<hidden_size=136, direction="bidirectional">(x, w, r, b, , h, c)',
        "y p q",
        weights="float[2,544,40] w, float[2,544,136] r, float[2,1088] b",
    ),
    "one step": parse(
        "float[1,3,8] x",
        "y = LSTM<hidden_size=8>(x, w, r)",
        weights="float[1,32,8] w, float[1,32,8] r",
    ),
}


def every_form(tuned):
    """Tilings that differ in one feature or more. Few multiprocessors make blocks walk far."""
    chosen, seen = [], set()
    for count in (132, 4):
        target = dataclasses.replace(H100, multiprocessors=count)
        work = wgmma.generator.work_of(Request(tuned, target, Options(), EFFORTS["full"]))
        for t in tilings(work):
            walks = t.tiles(work.problem) > t.clusters
            features = {
                (t[:3], t.multicast, walks),
                (t.tile_n,),
                (t.split_k, t.consumers, t.resident, 0),
            }
            if t.patch:
                features = {("patch", t[:2]), ("patch", t.tile_k, t.resident, t.multicast, walks)}
                features.add(("patch", t.split_k > 1, t.consumers > 1))
            if features - seen:
                seen |= features
                chosen.append(wgmma.generator.generate(tuned, work, t))
    return chosen


def is_transposed(tuned):
    return tuned.kind == "conv_transpose"


def check_each(
    model, device, kernels_of, precision="fp16", kinds=TUNED_KINDS, answer=None, **options
):
    """`answer` gives the inputs, the outputs and a tolerance, in place of ONNX Runtime's."""
    if not answer:
        inputs = random_inputs(model)
        answer = inputs, onnxruntime_session(model).run(None, inputs), TOLERANCES[precision]
    inputs, expected, tolerance = answer
    with Session(model, device=device, precision=precision, tune="off", **options) as session:
        session.report()
        (program,) = inspection.programs(session)
        graph = Graph(program.inputs, program.outputs)
        whole = [with_live_rows(p, packed_values(graph)) for p in grow_partitions(Dataflow(graph))]
        whole += [step.partition for step in program.steps if step.partition.group]
        tuned = max((p for p in whole[::-1] if p.kind in kinds), key=is_transposed)
        kernels = kernels_of(tuned)
        if device == "cpu":
            assert compile_cubin(kernels[0].code, H100.architecture)
            return
        others = [step for step in program.steps if step.partition.nodes[0] not in tuned.nodes]
        for number, kernel in enumerate(kernels):
            steps = [*others, Step(tuned, "kernel", Plan.of_kernel(kernel))]
            got = inspection.run_steps(session, steps, inputs, backwards=number % 2 == 1)
            print(kernel.label)
            assert_close(list(got), expected, tolerance)


@needs_hopper
@pytest.mark.parametrize("name", PIPELINED)
def test_every_wgmma_tiling_is_right(device, name):
    check_each(PIPELINED[name], device, every_form, "bf16" if name == "shortcut" else "fp16")


@needs_hopper
@pytest.mark.parametrize(
    "name",
    [
        "ragged",
        "strided",
        "line",
        "patches",
        "volume",
        "groups",
        "small groups",
        "transposed",
        "transposed line",
    ],
)
def test_wgmma_in_tf32(device, name):
    check_each(PIPELINED[name], device, lambda tuned: every_form(tuned)[::2], "tf32")


@needs_hopper
@pytest.mark.parametrize("seed", range(24))
def test_transposed_convolutions_of_any_geometry(device, seed):
    random, rank = np.random.default_rng(seed), seed % 3 + 1
    strides = [*random.integers(1, 4, rank - 1), random.integers(2, 5)]
    sizes, window = random.integers(3, 12, rank), random.integers(1, 6, rank)
    before = random.integers(0, window)
    after = random.integers(0, window - before)
    extra = (before + after - window) % strides  # which makes each size a multiple of its stride
    geometry = {"strides": strides, "pads": [*before, *after], "output_padding": extra}
    attributes = ", ".join(f"{name}=[{dims(numbers)}]" for name, numbers in geometry.items())
    model = transposed(f"2,24,{dims(sizes)}", f"24,16,{dims(window)}", attributes)
    check_each(model, device, lambda tuned: offline.variants(tuned, EFFORTS["off"]))


@pytest.mark.parametrize(
    "name",
    [
        "strided",
        "volume",
        "groups",
        "line",
        "transposed, with missing taps",
        "transposed, overlapping volume",
        "transposed line, with missing taps",
        "dilated stem",
        "groups of 8",
    ],
)
def test_an_infinity_reaches_only_the_windows_that_hold_it(device, name):
    model = (PIPELINED | OTHERS)[name]
    inputs = random_inputs(model)
    inputs["x"][0, 0].flat[inputs["x"][0, 0].size // 2 + 3] = np.inf
    expected = onnxruntime_session(model).run(None, inputs)
    assert np.isinf(expected[0]).any() and not np.isnan(expected[1]).any()
    answer = inputs, expected, TOLERANCES["fp16"]
    check_each(model, device, lambda x: offline.variants(x, EFFORTS["quick"]), answer=answer)


@needs_hopper
def test_tiles_are_walked_in_bands_where_weights_overflow_the_cache(device):
    def kernels_of(tuned):
        target = dataclasses.replace(H100, multiprocessors=6, l2_bytes=1 << 20)
        work = wgmma.generator.work_of(Request(tuned, target, Options(), EFFORTS["full"]))
        banded = {(band(work, t), t.multicast): t for t in tilings(work) if band(work, t) > 1}
        assert len(banded) > 2
        return [wgmma.generator.generate(tuned, work, t) for t in banded.values()]

    check_each(PIPELINED["gelu"], device, kernels_of)


def test_only_the_largest_models_leave_out_tilings_that_seldom_win():
    def kernels_of(tuned):
        few, many, most = (
            [x.label for x in offline.variants(tuned, EFFORTS["quick"].among(count))]
            for count in (5, 40, 200)
        )
        assert set(few) > set(many) > set(most) and few[0] == most[0]
        return offline.variants(tuned, EFFORTS["off"])

    check_each(PIPELINED["padded"], "cpu", kernels_of)


@pytest.mark.parametrize("name", OTHERS)
def test_every_variant_is_right(device, name):
    check_each(OTHERS[name], device, lambda tuned: offline.variants(tuned, EFFORTS["full"]))


@pytest.mark.parametrize("precision", ["fp16", WITH_TF32, pytest.param("bf16", marks=needs_ampere)])
@pytest.mark.parametrize("name", ["groups of 8", "groups of 24, strided", "groups along a line"])
def test_narrow_groups_have_a_kernel_of_their_own(device, name, precision):
    def kernels_of(tuned):
        request = Request(tuned, offline.card, Options(precision=precision), EFFORTS["quick"])
        assert grouped.supports(request) is None
        return grouped.variants(request)

    check_each(OTHERS[name], device, kernels_of, precision)


def hiding(kind, queries=300, keys=700):
    """A mask of booleans, for a batch of two."""
    row, key = np.indices((queries, keys), sparse=True)
    lengths = np.reshape([keys - 5, 130], (2, 1, 1, 1))
    return {
        "padding": key < lengths,
        "left padding": key >= keys - lengths,
        "causal and padding": (key <= row + keys - queries) & (key < lengths),
        "window": (abs(key - 2 * row) < 90) & (lengths > 0),
        "window and padding": (abs(key - 2 * row) < 90) & (key < lengths),
        "holes": (key % 50 > 3) & (key < 2 * row + 9) & (lengths > 0),
        "empty rows": (key < 3 * row - 100) & (key < lengths),
    }[kind]


@pytest.mark.parametrize("precision", ["fp16", WITH_TF32])
@pytest.mark.parametrize(
    "kind",
    [
        "padding",
        "left padding",
        "causal and padding",
        "window",
        "window and padding",
        "holes",
        "empty rows",
    ],
)
def test_attention_skips_only_what_its_mask_hides(device, kind, precision):
    visible = hiding(kind)
    model = parse(
        f"float[2,2,300,64] q, float[2,2,700,64] k, float[2,2,700,64] v, float[{dims(visible.shape)}] mask",
        "t = Transpose<perm=[0,1,3,2]>(k) s = MatMul(q, t) c = Mul(s, scale) m = Add(c, mask) "
        "p = Softmax(m) y = MatMul(p, v)",
        scale=0.125,
    )
    hidden = -np.inf if kind == "empty rows" else np.finfo(np.float32).min
    inputs = random_inputs(model, mask=np.where(visible, 0, hidden).astype(np.float32))
    answer = inputs, onnxruntime_session(model).run(None, inputs), TOLERANCES[precision]

    def kernels_of(tuned):
        assert tuned.nodes[0].inputs[4].op.name == "key_spans"
        return offline.variants(tuned, EFFORTS["quick"])

    check_each(model, device, kernels_of, precision, answer=answer)


@needs_hopper
@pytest.mark.parametrize("name", ["long", "long and causal", "biased"])
def test_a_block_splits_the_keys_of_few_heads(device, name):
    def kernels_of(tuned):
        split = [t for t in wgmma_long.tilings(tuned, H100) if t.splits > 1]
        assert split
        return [wgmma_long.generate(tuned, True, t, H100) for t in split]

    check_each(OTHERS[name], device, kernels_of)


@pytest.mark.parametrize("name", ["attention", "masked", "narrow heads", "heads of 80", "biased"])
def test_every_tiling_of_attention_on_mma(device, name):
    def kernels_of(tuned):
        target = dataclasses.replace(offline.card, multiprocessors=1)
        kernels = mma.variants(Request(tuned, target, Options(), EFFORTS["full"]))
        assert any("of 32x" in kernel.label for kernel in kernels)
        return kernels

    check_each(OTHERS[name], device, kernels_of)


def test_attention_takes_scores_too_large_for_one_rounding(device):
    model, random = OTHERS["long"], np.random.default_rng(0)
    sizes = {"q": 333, "k": 590}
    given = {x: np.float32(random.integers(-9, 10, (2, 3, n, 64)) * 4096) for x, n in sizes.items()}
    inputs = random_inputs(model, **given)
    answer = inputs, onnxruntime_session(model).run(None, inputs), TOLERANCES["fp16"]
    check_each(model, device, lambda x: offline.variants(x, EFFORTS["quick"]), answer=answer)


@needs_ampere
@pytest.mark.parametrize("name", ["attention", "long and causal", "odd heads", "biased"])
def test_attention_in_tf32(device, name):
    check_each(OTHERS[name], device, lambda x: offline.variants(x, EFFORTS["full"]), "tf32")


@needs_hopper
@pytest.mark.gpu
@pytest.mark.parametrize(
    ("ending", "overwritten"),
    [
        ("d = Conv(r, w) s = Add(d, a)", True),
        ("d = Conv(a, w) e = Add(d, a) s = Conv(e, w)", False),
        ("d = Conv(r, w) e = Add(d, a) f = Conv(e, w) s = Concat<axis=1>(f, a)", False),
    ],
    ids=["spent", "also convolved", "read later"],
)
def test_a_result_is_written_over_its_residual_only_when_that_is_spent(ending, overwritten):
    body = f"a = Conv(x, w) c = Conv(a, w) r = Relu(c) {ending} y = Conv(s, v)"
    weights = f"float[96,96,1,1] w, float[8,{192 if 'Concat' in ending else 96},1,1] v"
    model = parse("float[8,96,61,59] x", body, weights=weights)
    inputs = random_inputs(model)
    with Session(model, device="cuda", precision="fp16", tune="off") as session:
        got = list(session.run(inputs).values())
        assert_close(got, onnxruntime_session(model).run(None, inputs), TOLERANCES["fp16"])
        (program,) = inspection.programs(session)
    offsets = program.memory.offsets
    shared = [
        offsets[x.buffer] == offsets[y.buffer]
        for step in program.steps
        for x, y in itertools.product(step.partition.inputs, step.partition.outputs)
        if x.buffer in offsets and x.buffer is not y.buffer
    ]
    assert sum(shared) == overwritten
