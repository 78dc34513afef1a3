import numpy as np
import pytest

from onnx2cudnn import DeviceError, Session
from onnx2cudnn._backends.effort import EFFORTS
from onnx2cudnn._plan.choice import Step
from onnx2cudnn._program.plan import Plan
from tests import inspection, offline
from tests.cudnn.references import ACTIVATIONS
from tests.support import TOLERANCES, assert_close, onnxruntime_session, parse, random_inputs

pytestmark = pytest.mark.gpu


def test_a_gpu_that_is_not_there():
    with pytest.raises(DeviceError, match="there is no cuda:99"):
        Session(parse("float[3] x", "y = Neg(x)"), device="cuda:99")


def test_running_out_of_memory_leaves_the_session_working():
    model = parse("float[n,1] x", "t = Transpose(x) y = Add(x, t)")
    with Session(model, device="cuda") as session:
        with pytest.raises(DeviceError, match=r"out of device memory: [\d,]+ bytes are needed"):
            session.run({"x": np.zeros((500_000, 1), np.float32)})
        assert session.run({"x": [[1.0]]})["y"].item() == 2


DEPTHWISE = (
    "c = Conv<group=32, pads=[{0},{0},{0},{0}], strides=[{1},{1}]>(x, w, b) y = HardSwish(c)"
)
ATTENTION = "t = Transpose<perm=[0,1,3,2]>(k) s = MatMul(q, t) m = Add(s, mask) p = Softmax(m) y = MatMul(p, v)"


@pytest.mark.parametrize(
    "model",
    [
        parse(
            "float[2,32,14,14] x", DEPTHWISE.format(1, 1), weights="float[32,1,3,3] w, float[32] b"
        ),
        parse(
            "float[2,32,19,17] x", DEPTHWISE.format(2, 2), weights="float[32,1,5,5] w, float[32] b"
        ),
        parse(
            "float[2,3,70,16] q, float[2,3,90,16] k, float[2,3,90,24] v, float[90] mask", ATTENTION
        ),
        parse(
            "float[2,72,9,7] x",
            "c = Conv<pads=[1,0,1,2], strides=[1,2]>(x, w, b) y = Elu(c)",
            weights="float[40,72,3,3] w, float[40] b",
        ),
        parse(
            "float[1,4,33,20] x",
            "y = Conv<pads=[3,3,3,3], strides=[2,2]>(x, w)",
            weights="float[24,4,7,7] w",
        ),
        parse(
            "float[3,24,300] x, float[3,48,1] s",
            "c = Conv(x, w) y = Mul(c, s)",
            weights="float[48,24,1] w",
        ),
        parse("float[1,1000] x", "y = MatMul(x, w)", weights="float[1000,136] w"),
        parse(
            "float[2,99,520] x, float[2,99,264] r",
            "m = MatMul(x, w) y = Add(m, r)",
            weights="float[520,264] w",
        ),
        parse("float[8,64,33,33] x", "c = Transpose<perm=[0,3,1,2]>(x) y = GlobalAveragePool(c)"),
        parse("float[6000,96] x", "y = LayerNormalization(x, s)", weights="float[96] s"),
    ],
    ids=[
        "depthwise",
        "strided",
        "attention",
        "conv",
        "stem",
        "pointwise",
        "vector",
        "matmul",
        "mean",
        "norm",
    ],
)
def test_every_variant_that_tuning_may_pick_is_right(model):
    inputs = random_inputs(model)
    (expected,) = onnxruntime_session(model).run(None, inputs)
    with Session(model, device="cuda", precision="fp16", tune="off") as session:
        session.report()
        own = inspection.steps(session)
        *_, tuned = (step for step in own if step.partition.anchor)
        kernels = offline.variants(tuned.partition, EFFORTS["full"])
        assert len(kernels) > 1
        for kernel in kernels:
            changed = Step(tuned.partition, "kernel", Plan.of_kernel(kernel))
            steps = [changed if step is tuned else step for step in own]
            (got,) = inspection.run_steps(session, steps, inputs)
            assert_close(got, expected, TOLERANCES["fp16"])


@pytest.mark.parametrize("prefer", ["fastest", "cudnn"])
@pytest.mark.parametrize("tune", ["off", "full"])
def test_exact_gelu_is_never_the_tanh_one(prefer, tune):
    """The two differ by 5% around -3, far more than float16 hides."""
    body = "m = MatMul(x, w) s = Add(m, b) y = Gelu(s)"
    model = parse(
        "float16[4096,256] x", body, w=np.eye(256, dtype=np.float16), b=np.full(256, -2, np.float16)
    )
    x = np.random.default_rng(0).uniform(-1.5, -0.5, (4096, 256)).astype(np.float16)
    expected = ACTIVATIONS["gelu"](x.astype(np.float64) - 2).astype(np.float16)
    with Session(model, device="cuda", prefer=prefer, tune=tune) as session:
        assert_close(session.run({"x": x})["y"], expected, 3e-3)


@pytest.mark.parametrize("prefer", ["fastest", "cudnn"])
def test_a_later_session_builds_nothing(prefer, tmp_path, monkeypatch):
    monkeypatch.setenv("ONNX2CUDNN_CACHE_DIR", str(tmp_path))
    body = "c = Conv(x, w, b) r = Relu(c) d = Conv(r, w) e = Elu(d) f = Flatten(e) y = MatMul(f, m)"
    model = parse(
        "float[2,16,4,4] x", body, weights="float[16,16,1,1] w, float[16] b, float[256,8] m"
    )
    runs = []
    for _ in range(2):
        builds = []
        options = {
            "precision": "fp16",
            "prefer": prefer,
            "progress": lambda *n, builds=builds: builds.append(n),
        }
        with Session(model, device="cuda", **options) as session:
            runs.append(
                (
                    session.run(random_inputs(model))["y"].tobytes(),
                    session.report().to_dict(),
                    bool(builds),
                )
            )
    assert runs[0][:2] == runs[1][:2]
    assert (runs[0][2], runs[1][2]) == (True, False)
