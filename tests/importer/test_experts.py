"""Mixtures of experts, in ONNX Runtime's ops and as PyTorch's exporter spells them."""

import numpy as np
import onnx
import pytest

from onnx2cudnn import Batcher, InputError, ModelError, Session, UnsupportedError
from tests import inspection
from tests.support import TOLERANCES, assert_close, check, onnxruntime_session, parse

EXPERTS, WIDTH, INNER = 8, 32, 48
TOKENS = f"float[n,{WIDTH}] x, float[n,{EXPERTS}] router"
CLAMPED = "activation_alpha=1.702, activation_beta=1.0, swiglu_limit=0.5"
random = np.random.default_rng(0)


def normal(*shape, scale=1.0):
    return np.float32(scale * random.standard_normal(shape))


def tokens(count, favoured=()):
    router = normal(count, EXPERTS)
    router[:, favoured] += 10
    return {"x": normal(count, WIDTH), "router": router}


FIRST, THIRD = (normal(EXPERTS, INNER, WIDTH, scale=0.2) for _ in "13")
SECOND = normal(EXPERTS, WIDTH, INNER, scale=0.2)
IN_TURN = np.stack([FIRST, THIRD], 2).reshape(EXPERTS, -1, WIDTH)


def moe(attributes, operands="w1, , w2", **weights):
    body = f"y = com.microsoft.MoE<k=2, {attributes}>(x, router, {operands})"
    return parse(TOKENS, body, **{"w1": IN_TURN, "w2": SECOND} | weights)


SWIGLU = moe('activation_type="swiglu", swiglu_fusion=1, normalize_routing_weights=1')


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def silu(x):
    return x / (1 + np.exp(-x))


def gelu(x):
    return x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))


def top_two(router):
    return np.where(router >= np.sort(router)[:, -2:-1], softmax(router), 0)


def mixed(given, activation, weights=None):
    """Every expert on every token, in float64."""
    x, weights = np.float64(given["x"]), top_two(given["router"]) if weights is None else weights
    hidden = activation(*(np.einsum("tk,enk->ten", x, w) for w in (FIRST, THIRD)))
    return [np.float32(np.einsum("te,ten,ekn->tk", weights, hidden, SECOND))]


@pytest.mark.parametrize("precision", ["fp32", "tf32", "fp16"])
@pytest.mark.parametrize(("count", "favoured"), [(1, []), (6, []), (70, []), (70, [2, 5])])
def test_few_tokens_many_and_all_for_the_same_experts(device, precision, count, favoured):
    attributes = f'activation_type="swiglu", swiglu_fusion=1, {CLAMPED}'
    biases = {"b1": normal(EXPERTS, 2 * INNER), "b2": normal(EXPERTS, WIDTH)}
    check(moe(attributes, "w1, b1, w2, b2", **biases), device, precision, **tokens(count, favoured))


def test_a_series_of_shapes_and_loads_in_one_session(placement):
    oracle = onnxruntime_session(SWIGLU)
    with Session(SWIGLU, precision="fp32", **placement) as session:
        for count in 3, 1, 8, 9, 16, 17, 33, 0, 129, 600, 2:
            for favoured in [], [7], [0, 7]:
                given = tokens(count, favoured)
                expected = oracle.run(None, given)[0] if count else given["x"]
                assert_close(session.run(given)["y"], expected, TOLERANCES["fp32"])


def test_a_token_of_nan_spoils_no_other(placement):
    given = tokens(40)
    expected = onnxruntime_session(SWIGLU).run(None, given)[0]
    given["x"][0] = given["router"][0] = expected[0] = np.nan
    with Session(SWIGLU, precision="fp32", **placement) as session:
        assert_close(session.run(given)["y"], expected, TOLERANCES["fp32"])


HALVES = np.concatenate([FIRST, THIRD], 1)
SEPARATE = {"operands": "w1, , w2, , w3", "w1": FIRST, "w3": THIRD}
ACTIVATIONS = {
    "relu": ('activation_type="relu"', {"w1": FIRST}, lambda x, _: x.clip(0)),
    "relu2": ('activation_type="relu2"', {"w1": FIRST}, lambda x, _: x.clip(0) ** 2),
    "gelu": ('activation_type="gelu"', {"w1": FIRST}, lambda x, _: gelu(x)),
    "identity": ('activation_type="identity"', {"w1": FIRST}, lambda x, _: x),
    "declared as transposed": ('activation_type="silu"', {"w1": FIRST.reshape(EXPERTS, WIDTH, INNER)}, lambda x, _: silu(x)),
    "a third projection": ('activation_type="silu"', SEPARATE, lambda x, up: silu(x) * up),
    "swiglu apart": ('activation_type="swiglu"', SEPARATE, lambda x, up: silu(x) * up),
    "swiglu in halves": ('activation_type="swiglu", swiglu_fusion=2', {"w1": HALVES}, lambda x, up: silu(x) * up),
    "geglu": ('activation_type="geglu", swiglu_fusion=1', {}, lambda x, up: gelu(x) * up),
    "a limit on the result": (
        'activation_type="swiglu", swiglu_fusion=1, swiglu_limit=0.5, swiglu_limit_after_activation=1', {},
        lambda x, up: silu(x).clip(max=0.5) * up.clip(-0.5, 0.5),
    ),
}  # fmt: skip


@pytest.mark.parametrize("case", ACTIVATIONS)
def test_activations(device, case):
    (attributes, operands, activation), given = ACTIVATIONS[case], tokens(5)
    check(moe(attributes, **operands), device, expected=mixed(given, activation), **given)


def test_the_sparse_mixer_shares_a_weight_only_with_close_logits(device):
    given = tokens(2)
    given["router"] = np.float32([[5, 4.95, 0, 1, 0, 0, 0, 0], [0, 3, 1.99, 2, 0, 0, 0, 0]])
    weights = np.zeros((2, EXPERTS))
    weights[0, :2] = softmax(np.array([5, 4.95]))[0], 1
    weights[1, [1, 3]] = 1, softmax(np.array([2, 1.99]))[0]
    model = moe('activation_type="relu", use_sparse_mixer=1', w1=FIRST)
    check(model, device, expected=mixed(given, lambda x, _: x.clip(0), weights), **given)


def quantised(bits, block, has_zeros, attributes="", extra="", dtype="float"):
    weights = {}
    for n, (rows, terms) in enumerate([(2 * 64, WIDTH), (WIDTH, 64)], 1):
        shape = (EXPERTS, rows, terms // block) if block else (EXPERTS, rows)
        weights[f"w{n}"] = random.integers(256, size=(EXPERTS, rows, terms * bits // 8), dtype="B")
        weights[f"s{n}"] = np.float32(random.uniform(0.2, 0.4, shape) / 2**bits)
        if has_zeros:
            size = (*shape[:-1], -(-shape[-1] * bits // 8))
            weights[f"z{n}"] = random.integers(256, size=size, dtype="B")
    attributes += f", block_size={block}" if block else ""
    body = f"""y = com.microsoft.QMoE<k=2, activation_type="swiglu", swiglu_fusion=1, normalize_routing_weights=1,
        expert_weight_bits={bits}{attributes}>(x, router, w1, s1, , w2, s2, , , , , {"z1, z2" if has_zeros else '"", ""'}{extra})"""
    inputs = TOKENS + (f", float[n,{EXPERTS}] mix" if extra else "")
    return parse(inputs.replace("float", dtype), body, **weights)


@pytest.mark.parametrize("count", [1, 40])
@pytest.mark.parametrize(
    ("bits", "block", "has_zeros"),
    [(4, 0, False), (4, 0, True), (4, 16, False), (4, 32, True), (8, 0, True), (2, 16, False)],
)
def test_quantised_experts(device, count, bits, block, has_zeros):
    check(quantised(bits, block, has_zeros), device, **tokens(count, [3]))


def test_weights_apart_from_the_choice(device):
    check(quantised(4, 0, False, extra=", , mix"), device, **tokens(5), mix=abs(normal(5, EXPERTS)))


@pytest.mark.parametrize(
    ("model", "error", "message"),
    [
        (moe('activation_type="swiglu"'), ModelError, "needs swiglu_fusion"),
        (moe('activation_type="relu"'), ModelError, r"must be \[8, 48, 32\]"),
        (quantised(4, 0, False, ', quant_type="fp4"'), UnsupportedError, "moe_quant_type=int4"),
    ],
)
def test_refusals(model, error, message):
    with pytest.raises(error, match=message), Session(model, device="cpu") as session:
        session.run(tokens(2))


def test_square_experts_must_say_whether_they_are_prepacked():
    weights = {
        "w": np.zeros((EXPERTS, WIDTH, WIDTH // 2), "B"),
        "s": np.ones((EXPERTS, WIDTH), "e"),
    }
    model = parse(
        TOKENS.replace("float", "float16"),
        "y = com.microsoft.QMoE(x, router, w, s, , w, s)",
        **weights,
    )
    with (
        Session(model, device="cpu") as session,
        pytest.raises(UnsupportedError, match="weights_prepacked"),
    ):
        session.run(tokens(2))


SPELLINGS = {
    "on the left": "i = Unsqueeze(e, last) g = GatherND(w, i) c = Unsqueeze(x, last) y = MatMul(g, c)",
    "on the right": "t = Transpose<perm=[0,2,1]>(w) g = Gather(t, e) r = Unsqueeze(x, second) y = MatMul(r, g)",
}  # fmt: skip


LARGE = normal(16, 136, 1160, scale=0.03)


def gathering(spelling, w=FIRST):
    inputs = f"float[n,{w.shape[2]}] x, int64[n] e"
    return parse(inputs, SPELLINGS[spelling], w=w, last=[-1], second=[1])


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_gathered_matrices_are_read_in_place(device, spelling):
    given = {"x": normal(200, WIDTH), "e": random.integers(-EXPERTS, EXPERTS, 200)}
    steps = check(gathering(spelling), device, "fp16", **given)
    assert sum("transpose" in step and "matmul" in step for step in steps) == 1


@pytest.mark.parametrize("precision", ["fp32", "tf32", "fp16", "bf16"])
@pytest.mark.parametrize(("rows", "favoured"), [(3, 16), (40, 16), (700, 16), (700, 2)])
def test_large_experts_with_any_loads(device, precision, rows, favoured):
    model = gathering("on the left", LARGE)
    check(model, device, precision, x=normal(rows, 1160), e=random.integers(favoured, size=rows))


@pytest.mark.parametrize("rows", [3, 200])
def test_tuning_meets_no_bad_index_of_its_own(placement, rows):
    model = gathering("on the left", LARGE)
    given = {"x": normal(rows, 1160), "e": random.integers(16, size=rows)}
    with Session(model, precision="fp16", **placement) as session:
        assert_close(session.run(given)["y"], onnxruntime_session(model).run(None, given)[0], 4e-3)


def test_an_expert_out_of_range(placement):
    refusal = pytest.raises(InputError, match="out of range")
    with Session(gathering("on the left"), **placement) as session, refusal:
        session.run({"x": normal(20, WIDTH), "e": np.arange(20)})


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_few_rows_and_many_share_their_weights(spelling):
    with Session(gathering(spelling), device="cpu", precision="fp16") as session:
        for count in 2, 200:
            session.run({"x": normal(count, WIDTH), "e": np.zeros(count, int)})
        assert inspection.weight_bytes(session).count(FIRST.size * 2) == 1
        assert FIRST.size * 4 not in inspection.weight_bytes(session)


@pytest.mark.skipif(not onnx.defs.has("GroupedMatMul"), reason="needs onnx 1.24")
def test_grouped_matmul(device):
    given = {"x": normal(30, WIDTH), "e": random.integers(EXPERTS, size=(30, 2))}
    model = parse(
        f"float[n,{WIDTH}] x, int64[n,2] e",
        "y = GroupedMatMul<transB=1>(x, w, e)",
        w=FIRST,
        opset=29,
    )
    expected = np.einsum("tk,tsnk->tsn", given["x"], FIRST[given["e"]])
    assert any("scatter" in step for step in check(model, device, expected=[expected], **given))


def test_a_batcher_joins_their_requests(placement):
    requests = [tokens(3) for _ in range(8)]
    with (
        Session(SWIGLU, precision="fp32", **placement) as session,
        Batcher(session, max_batch=32) as batcher,
    ):
        for given, future in zip(requests, [*map(batcher.submit, requests)], strict=True):
            expected = onnxruntime_session(SWIGLU).run(None, given)[0]
            assert_close(future.result()["y"], expected, TOLERANCES["fp32"])
