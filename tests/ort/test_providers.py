"""What providers and options mean here, where that differs from ONNX Runtime."""

import sys

import numpy as np
import pytest

import onnx2cudnn
import onnx2cudnn.ort as ort
from tests.inspection import options_of
from tests.ort.test_interface import BIAS, CPU, CUDA, X, adder
from tests.support import has_gpu, parse

pytestmark = pytest.mark.filterwarnings("ignore:running on the CPU")


def settings(**attributes):
    options = ort.SessionOptions()
    for name, value in attributes.items():
        setattr(options, name, value)
    return options


def outer_product():
    return parse("float[N,1] x", "row = Transpose(x) y = Mul(x, row)")


@pytest.mark.parametrize(
    ("provider", "options", "expected"),
    [
        (CUDA, {"cudnn_conv_algo_search": "HEURISTIC", "use_tf32": True}, "tf32 quick fastest"),
        (CUDA, {"use_tf32": False}, "fp32 quick fastest"),
        (CUDA, {"precision": "bf16", "tune": "off", "prefer": "cudnn"}, "bf16 off cudnn"),
        ("TensorrtExecutionProvider", {"trt_fp16_enable": 1}, "fp16 quick fastest"),
        ("TensorrtExecutionProvider", {"trt_bf16_enable": "True"}, "bf16 quick fastest"),
    ],
)
def test_provider_options_reach_the_session(provider, options, expected):
    for arguments in ([(provider, options), CPU], None), ([provider, CPU], [options, {}]):
        session = ort.InferenceSession(adder(), None, *arguments)
        chosen = options_of(session)
        assert f"{chosen.precision} {chosen.tune} {chosen.prefer}" == expected
        assert session.get_providers() == ort.get_available_providers()


@pytest.mark.parametrize("limit", [1 << 25, str(1 << 25), 0.5 * (1 << 26)])
def test_gpu_mem_limit_refuses_only_what_does_not_fit(limit):
    session = ort.InferenceSession(outer_product(), providers=[(CUDA, {"gpu_mem_limit": limit})])
    with pytest.raises(ort.EPFail, match="memory_limit is 33,554,432"):
        session.run(None, {"x": np.ones((4096, 1), "f")})
    assert session.run(None, {"x": np.ones((8, 1), "f")})[0].tolist() == [[1] * 8] * 8


@pytest.mark.parametrize(("provider", "limit"), [(CUDA, 0), (CUDA, 2**64 - 1), (CPU, 1000)])
def test_a_gpu_mem_limit_that_sets_none(provider, limit):
    session = ort.InferenceSession(outer_product(), None, [provider], [{"gpu_mem_limit": limit}])
    assert session.run(None, {"x": np.ones((512, 1), "f")})[0].all()


def test_only_the_named_outputs_are_computed(device):
    model = parse("float[2,3] x, int64[1] at", "y = Neg(x) row = Gather(x, at)", "y row")
    session = ort.InferenceSession(model, providers=[CUDA if device == "cuda" else CPU])
    feed = {"x": X, "at": np.array([5])}
    assert [y.tolist() for y in session.run(["y", "y"], feed)] == [(-X).tolist()] * 2

    binding = session.io_binding()
    for name, array in feed.items():
        binding.bind_cpu_input(name, array)
    binding.bind_output("y", device)
    session.run_with_iobinding(binding)
    assert [y.tolist() for y in binding.copy_outputs_to_cpu()] == [(-X).tolist()]

    for names in None, [], ["row"], ["row", "y"]:
        with pytest.raises(ort.InvalidArgument, match="out of range"):
            session.run(names, feed)


def test_deterministic_compute_does_not_tune():
    session = ort.InferenceSession(adder(), settings(use_deterministic_compute=True))
    assert options_of(session).tune == "off"
    assert session.get_providers() == ort.get_available_providers()


def test_what_is_left_undone_is_said():
    with pytest.warns(UserWarning, match="no option 'precison'") as caught:
        ort.InferenceSession(adder(), providers=[(CUDA, {"precison": "fp16"})])
    assert caught[0].filename == __file__
    with pytest.warns(UserWarning, match="no argument 'provider'"):
        ort.InferenceSession(adder(), provider=[CPU])
    for name, value in ("enable_profiling", True), ("optimized_model_filepath", "out.ort"):
        with pytest.warns(UserWarning, match=f"no file for {name}"):
            ort.InferenceSession(adder(), settings(**{name: value}), [CPU])
    with pytest.raises(onnx2cudnn.UnsupportedError, match="store them in the model"):
        ort.SessionOptions().add_initializer("bias", ort.OrtValue.ortvalue_from_numpy(BIAS))


@pytest.mark.parametrize(
    "options", [{"precision": "fp8"}, {"user_compute_stream": "mine"}, {"gpu_mem_limit": "2GB"}]
)
def test_a_wrong_option_is_an_input_error(options):
    with pytest.raises(onnx2cudnn.InputError, match=repr(*options.values())):
        ort.InferenceSession(adder(), providers=[(CUDA, options)])


def test_install_checks_its_options_before_it_changes_anything():
    with pytest.raises(ort.InvalidArgument, match="'fp8'"):
        ort.install(precision="fp8")
    assert sys.modules["onnxruntime"].InferenceSession is not ort.InferenceSession


@pytest.mark.skipif(has_gpu(), reason="needs a machine with no GPU")
def test_asking_for_a_gpu_that_is_not_there():
    with pytest.warns(RuntimeWarning, match="running on the CPU"):
        assert ort.InferenceSession(adder(), providers=[CUDA]).get_providers() == [CPU]
    strict = ort.SessionOptions()
    strict.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    with pytest.raises(ort.EPFail):
        ort.InferenceSession(adder(), strict, [CUDA])
    with pytest.raises(onnx2cudnn.DeviceError):
        ort.OrtValue.ortvalue_from_numpy(X, "cuda")


@pytest.mark.gpu
def test_a_device_id_past_the_last_gpu():
    with pytest.raises(ort.EPFail, match="cuda:99"):
        ort.InferenceSession(adder(), providers=[(CUDA, {"device_id": 99})])


@pytest.mark.gpu
@pytest.mark.parametrize("own_stream", [False, True])
def test_pytorch_tensors_bound_by_address(own_stream):
    torch = pytest.importorskip("torch")
    stream = torch.cuda.Stream() if own_stream else torch.cuda.default_stream()
    options = {"user_compute_stream": str(stream.cuda_stream)} if own_stream else {}
    session = ort.InferenceSession(adder(), providers=[(CUDA, options)])
    binding = session.io_binding()
    with torch.cuda.stream(stream):
        x, y = torch.zeros(2, 2, 3, device="cuda")
        binding.bind_input("x", "cuda", 0, np.float32, x.shape, x.data_ptr())
        binding.bind_output("y", "cuda", 0, np.float32, y.shape, y.data_ptr())
        for step in range(20):
            torch.cuda._sleep(2_000_000)  # a run that did not wait would read the last step's x
            x.fill_(step)
            session.run_with_iobinding(binding)
            assert y.tolist() == [(step + BIAS).tolist()] * 2

        (value,) = session.run_with_ort_values(["y"], {"x": ort.OrtValue.from_dlpack(y)})
        taken = torch.from_dlpack(value)
        assert taken.data_ptr() == value.data_ptr()
        assert taken.tolist() == [(19 + 2 * BIAS).tolist()] * 2
