"""The same code, run against ONNX Runtime and against `onnx2cudnn.ort`."""

import functools
import inspect
import queue

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime.capi import onnxruntime_pybind11_state

import onnx2cudnn.ort
from tests.support import parse

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
X, BIAS = np.arange(6, dtype="f").reshape(2, 3), np.float32([1, 2, 3])


def make_model(inputs, body, outputs, **constants):
    """Unlike `parse`, it declares its outputs, as a published model does."""
    model = parse(inputs, body, outputs="", **constants)
    model.graph.output.extend(parse(outputs, "").graph.input)
    return model


def adder():
    body = "y = Add(x, bias) size = Shape(y)"
    return make_model("float[N,3] x, float[3] bias", body, "float[N,3] y, int64[2] size", bias=BIAS)


@pytest.fixture(params=["onnxruntime", "cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def runtime(request):
    return request.param


@pytest.fixture
def ort(runtime):
    return onnxruntime if runtime == "onnxruntime" else onnx2cudnn.ort


@pytest.fixture
def errors(runtime):
    return onnxruntime_pybind11_state if runtime == "onnxruntime" else onnx2cudnn.ort


@pytest.fixture
def memory(runtime):
    return "cuda" if runtime == "cuda" else "cpu"


@pytest.fixture
def load(ort, runtime):
    providers = [(CUDA, {"device_id": 0}), CPU] if runtime == "cuda" else [CPU]
    return lambda model, *options: ort.InferenceSession(
        model.SerializeToString(), *options, providers=providers
    )


def described(args):
    return [(arg.name, arg.type, arg.shape) for arg in args]


def test_run(load):
    session = load(adder())
    y, size = session.run(None, {"x": X})
    np.testing.assert_array_equal(y, X + BIAS, strict=True)
    assert size.tolist() == [2, 3]
    assert [x.shape for x in session.run(["size", "y", "size"], {"x": X})] == [(2,), (2, 3), (2,)]
    assert len(session.run([], {"x": X[:1].tolist()})) == 2
    np.testing.assert_array_equal(session.run(["y"], {"x": X, "bias": -BIAS})[0], X - BIAS)


def test_a_path_and_options(ort, tmp_path):
    onnx.save(adder(), tmp_path / "model.onnx")
    options = ort.SessionOptions()
    assert options.graph_optimization_level == ort.GraphOptimizationLevel(99)
    options.execution_mode = ort.ExecutionMode.ORT_PARALLEL
    options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
    options.intra_op_num_threads = 1
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_free_dimension_override_by_name("N", 2)
    assert options.get_session_config_entry("session.intra_op.allow_spinning") == "0"
    with pytest.raises(RuntimeError):
        options.get_session_config_entry("absent")
    with pytest.raises(AttributeError):
        options.intra_op_threads = 1
    for path in (tmp_path / "model.onnx", str(tmp_path / "model.onnx")):
        session = ort.InferenceSession(path, options, [CPU], [{}])
        assert session.get_session_options().intra_op_num_threads == 1
        assert session.get_inputs()[0].shape == session.get_outputs()[0].shape == [2, 3]
        assert session.get_provider_options() == {CPU: {}}


def test_the_private_names_that_packages_read(ort, load, tmp_path):
    session = load(adder())
    assert (session._model_path, session._model_bytes) == (None, adder().SerializeToString())
    assert session._providers == session.get_providers()
    assert session._provider_options == session.get_provider_options()
    assert described(session._inputs_meta) == described(session.get_inputs())
    assert described(session._outputs_meta) == described(session.get_outputs())
    assert (session._model_meta.graph_name, session._sess_options.logid) == ("g", "")
    session.set_providers([CPU])
    assert (session._providers, session._provider_options) == ([CPU], {CPU: {}})

    onnx.save(adder(), path := tmp_path / "model.onnx")
    session = ort.InferenceSession(path, providers=[CPU])
    assert (session._model_path, session._model_bytes) == (str(path), None)


def test_devices(ort):
    devices = ort.OrtDevice.make("cpu", 0), ort.OrtDevice.make("cuda", 3)
    assert [(x.device_type(), x.device_id()) for x in devices] == [(0, 0), (1, 3)]
    with pytest.raises(Exception, match="abacus"):
        ort.OrtDevice.make("abacus", 0)


def test_vendors(ort):
    named = ("cpu", 0), ("cuda", 0), ("gpu", 0), ("gpu", 0, ort.OrtDeviceVendorId.AMD)
    devices = [ort.OrtDevice.make(*arguments) for arguments in named]
    assert [x.device_vendor_id() for x in devices] == [0, 0x10DE, 0, 0x1002]
    assert {x.device_mem_type() for x in devices} == {0}
    assert ort.OrtValue.ortvalue_from_numpy(X, "cpu", 0, -1).numpy().tolist() == X.tolist()
    empty = ort.OrtValue.ortvalue_from_shape_and_type([2], np.int8, vendor_id=0, memory_info=None)
    assert (empty.device_name(), empty.shape()) == ("cpu", [2])
    with pytest.raises(Exception, match=r"(?i)vendor|device"):
        ort.OrtValue.ortvalue_from_numpy(X, "gpu", 0, ort.OrtDeviceVendorId.AMD)


@pytest.mark.parametrize("name", ["InferenceSession", "IOBinding", "OrtValue", "OrtDevice"])
def test_methods_have_the_same_parameters(name):
    ours, theirs = (getattr(module, name) for module in (onnx2cudnn.ort, onnxruntime))
    for method in (x for x in dir(ours) if x[0] != "_"):
        taken, needed = (
            [*inspect.signature(getattr(x, method)).parameters] for x in (ours, theirs)
        )
        assert taken[: len(needed)] == needed, method


@pytest.mark.parametrize("name", ["SessionOptions", "RunOptions"])
def test_options_have_the_same_defaults(name):
    ours, theirs = (getattr(module, name)() for module in (onnx2cudnn.ort, onnxruntime))
    fields = [x for x in dir(ours) if x[0] != "_" and not callable(getattr(ours, x))]
    assert "log_severity_level" in fields
    for field in fields:
        default = getattr(theirs, field)
        assert getattr(ours, field) == getattr(default, "value", default), field


@pytest.mark.parametrize("name", ["GraphOptimizationLevel", "ExecutionMode", "ExecutionOrder"])
def test_enums_have_the_same_members(name):
    members = getattr(onnxruntime, name).__members__
    assert getattr(onnx2cudnn.ort, name).__members__ == {k: v.value for k, v in members.items()}


def test_signature(load):
    session = load(adder())
    assert described(session.get_inputs()) == [("x", "tensor(float)", ["N", 3])]
    assert described(session.get_overridable_initializers()) == [("bias", "tensor(float)", [3])]
    assert described(session.get_outputs()) == [
        ("y", "tensor(float)", ["N", 3]),
        ("size", "tensor(int64)", [2]),
    ]


def test_signature_of_every_kind_of_input(load):
    inputs = "double[?,2] a, float16 b, bool[] c, seq(uint8[2]) d, optional(int32[4]) e"
    assert described(load(make_model(inputs, "y = Neg(a)", "double[?,2] y")).get_inputs()) == [
        ("a", "tensor(double)", [None, 2]),
        ("b", "tensor(float16)", []),
        ("c", "tensor(bool)", []),
        ("d", "seq(tensor(uint8))", []),
        ("e", "optional(tensor(int32))", [4]),
    ]


def test_metadata(load):
    model = adder()
    model.producer_name, model.domain, model.model_version = "maker", "org.example", 7
    model.doc_string, model.graph.doc_string = "of the model", "of the graph"
    onnx.helper.set_model_props(model, {"character": "a\né"})
    meta = load(model).get_modelmeta()
    assert (meta.producer_name, meta.domain, meta.version) == ("maker", "org.example", 7)
    assert (meta.description, meta.graph_description) == ("of the model", "of the graph")
    assert (meta.graph_name, meta.custom_metadata_map) == ("g", {"character": "a\né"})


def test_providers(ort, load, runtime):
    session = load(adder())
    assert session.get_providers() == ([CUDA, CPU] if runtime == "cuda" else [CPU])
    assert list(session.get_provider_options()) == session.get_providers()
    assert {*session.get_providers()} <= {*ort.get_available_providers()}
    assert (ort.get_device() == "GPU") == (CUDA in ort.get_available_providers())
    with pytest.warns(UserWarning, match="CoreML"):
        session.set_providers(["CoreMLExecutionProvider", CPU])
    assert session.get_providers() == [CPU]
    np.testing.assert_array_equal(session.run(None, {"x": X})[0], X + BIAS)
    for wrong in [([[CPU]], None), ([(CPU, "fast")], None), ([CPU], [{}, {}])]:
        with pytest.raises(ValueError, match="provider"):
            session.set_providers(*wrong)


def test_mistakes_in_a_run(ort, errors, load):
    run = load(adder()).run
    for names, feed in [
        (["z"], {"x": X}),
        (None, {"x": X, "z": X}),
        (None, {"x": X.T}),
        (None, {"x": X.astype(bool)}),
    ]:
        with pytest.raises(errors.InvalidArgument):
            run(names, feed)
    with pytest.raises(ValueError, match="missing"):
        run(None, {})
    options = ort.RunOptions()
    assert len(run(None, {"x": X}, options)) == 2
    options.terminate = True
    with pytest.raises(errors.Fail, match="terminate"):
        run(None, {"x": X}, options)


def test_mistakes_in_a_model(ort, errors, load, tmp_path):
    with pytest.raises(errors.NoSuchFile):
        ort.InferenceSession(tmp_path / "absent.onnx", providers=[CPU])
    with pytest.raises(errors.InvalidProtobuf):
        ort.InferenceSession(b"not a model", providers=[CPU])
    with pytest.raises(errors.Fail, match="Unheard"):
        load(make_model("float[1] x", "y = local.Unheard(x)", "float[1] y"))


def test_run_async(ort, load):
    options, results = ort.SessionOptions(), queue.Queue()
    options.intra_op_num_threads = 2
    session = load(adder(), options)
    session.run_async(["y"], {"x": X}, lambda *given: results.put(given), "tag")
    (y,), tag, error = results.get(timeout=60)
    assert (y.tolist(), tag, error) == ((X + BIAS).tolist(), "tag", "")
    session.run_async(["y"], {"x": X[:, :2].copy()}, lambda *given: results.put(given), None)
    outputs, _, error = results.get(timeout=60)
    assert outputs == [] and "x" in error


def test_values(ort, memory):
    array = X.copy()
    value = ort.OrtValue.ortvalue_from_numpy(array, memory, 0)
    assert (value.shape(), value.data_type(), value.element_type()) == ([2, 3], "tensor(float)", 1)
    assert (value.device_name(), value.tensor_size_in_bytes()) == (memory, 24)
    assert value.has_value() and value.is_tensor()
    assert not value.is_tensor_sequence() and not value.is_sparse_tensor()
    address = value.data_ptr()
    assert (address == array.ctypes.data) == (memory == "cpu")
    value.update_inplace(X[::-1])
    np.testing.assert_array_equal(value.numpy(), X[::-1], strict=True)
    assert value.data_ptr() == address == ort.OrtValue.from_dlpack(value).data_ptr()
    with pytest.raises(RuntimeError):
        value.update_inplace(BIAS)
    np.testing.assert_array_equal(ort.OrtValue.ortvalue_from_numpy(X.T, memory).numpy(), X.T)
    for element_type in (np.int16, onnx.TensorProto.INT16):
        empty = ort.OrtValue.ortvalue_from_shape_and_type([4, 0], element_type, memory)
        assert (empty.numpy().dtype, empty.numpy().shape) == (np.int16, (4, 0))


def test_a_value_of_a_type_that_numpy_lacks(ort):
    bits = np.uint16([0x3F80, 0x4000])
    value = ort.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, onnx.TensorProto.BFLOAT16)
    assert (value.data_type(), value.data_ptr()) == ("tensor(bfloat16)", bits.ctypes.data)


@pytest.mark.parametrize("kind", [onnx.TensorProto.UINT4, onnx.TensorProto.FLOAT4E2M1])
def test_packed_memory_is_refused_and_not_misread(kind):
    ort, packed = onnx2cudnn.ort, np.uint8([0x21, 0x43])
    binding = ort.InferenceSession(adder(), providers=[CPU]).io_binding()
    for use in (
        lambda: ort.OrtValue.ortvalue_from_numpy_with_onnx_type(packed, kind),
        lambda: binding.bind_input("x", "cpu", 0, kind, [4], packed.ctypes.data),
        lambda: binding.bind_output("y", "cpu", 0, kind, [4], packed.ctypes.data),
    ):
        with pytest.raises(ort.InvalidArgument, match="give an array of ml_dtypes"):
            use()


def test_runs_on_values(ort, load, memory):
    session, feed = load(adder()), {"x": ort.OrtValue.ortvalue_from_numpy(X, memory)}
    (value,) = session.run_with_ort_values(["y"], feed)
    np.testing.assert_array_equal(value.numpy(), X + BIAS)
    assert value.device_name() == memory
    np.testing.assert_array_equal(session.run(["y"], feed)[0], X + BIAS, strict=True)


def test_binding_with_outputs_that_the_run_makes(load, memory):
    session = load(adder())
    binding = session.io_binding()
    binding.bind_cpu_input("x", X)
    binding.bind_output("size")
    binding.bind_output("y", memory)
    assert not any(value.has_value() for value in binding.get_outputs())
    session.run_with_iobinding(binding)
    size, y = binding.get_outputs()
    assert (size.device_name(), y.device_name()) == ("cpu", memory)

    binding.bind_ortvalue_input("x", y)
    binding.clear_binding_outputs()
    binding.bind_output("y", memory)
    session.run_with_iobinding(binding)
    np.testing.assert_array_equal(binding.copy_outputs_to_cpu(), [X + 2 * BIAS])
    np.testing.assert_array_equal(y.numpy(), X + BIAS)


@pytest.mark.parametrize("by_address", [False, True])
@pytest.mark.parametrize("on_host", ["", "x", "y"])
def test_binding_with_the_callers_buffers(ort, load, memory, by_address, on_host):
    session = load(adder())
    binding = session.io_binding()
    x, y = (
        ort.OrtValue.ortvalue_from_numpy(0 * X, "cpu" if name == on_host else memory)
        for name in "xy"
    )
    if by_address:
        binding.bind_input("x", x.device_name(), 0, np.float32, x.shape(), x.data_ptr())
        binding.bind_output("y", y.device_name(), 0, onnx.TensorProto.FLOAT, (2, 3), y.data_ptr())
    else:
        binding.bind_ortvalue_input("x", x)
        binding.bind_ortvalue_output("y", y)
    copies = []
    for scale in range(5):  # past the run that is captured
        x.update_inplace(scale * X)
        binding.synchronize_inputs()
        session.run_with_iobinding(binding)
        binding.synchronize_outputs()
        np.testing.assert_array_equal(y.numpy(), scale * X + BIAS)
        copies += binding.copy_outputs_to_cpu()
    assert binding.get_outputs()[0].data_ptr() == y.data_ptr()
    np.testing.assert_array_equal(copies[0], 0 * X + BIAS)


def test_one_buffer_as_input_and_output(ort, load, memory):
    session, state = load(adder()), ort.OrtValue.ortvalue_from_numpy(X.copy(), memory)
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", state)
    binding.bind_ortvalue_output("y", state)
    for _ in range(5):
        session.run_with_iobinding(binding)
    np.testing.assert_array_equal(state.numpy(), X + 5 * BIAS)


def test_binding_an_empty_tensor_at_the_null_address(load, memory):
    session = load(adder())
    binding = session.io_binding()
    binding.bind_input("x", memory, 0, np.float32, (0, 3), 0)
    binding.bind_output("y", memory)
    session.run_with_iobinding(binding)
    assert binding.copy_outputs_to_cpu()[0].shape == (0, 3)


def test_binding_a_sequence(load):
    session = load(make_model("float[N,3] x", "y = SequenceConstruct(x, x)", "seq(float[N,3]) y"))
    binding = session.io_binding()
    binding.bind_cpu_input("x", X)
    binding.bind_output("y")
    session.run_with_iobinding(binding)
    (value,) = binding.get_outputs()
    assert value.is_tensor_sequence() and value.data_type() == "seq(tensor(float))"
    np.testing.assert_array_equal(binding.copy_outputs_to_cpu(), [[X, X]])


def test_mistakes_in_a_binding(ort, load, memory):
    session = load(adder())
    binding = session.io_binding()
    run = functools.partial(session.run_with_iobinding, binding)
    with pytest.raises(RuntimeError, match="z"):
        binding.bind_cpu_input("z", X)
    binding.bind_cpu_input("x", X)
    with pytest.raises(RuntimeError, match="output"):
        run()
    with pytest.raises(ValueError, match="shape"):
        binding.bind_output("y", buffer_ptr=X.ctypes.data)
    for wrong in (X[:1], X.T, X.astype(np.int32)):
        binding.bind_ortvalue_output("y", ort.OrtValue.ortvalue_from_numpy(wrong.copy(), memory))
        with pytest.raises(RuntimeError):
            run()
    binding.bind_output("y")
    binding.clear_binding_inputs()
    with pytest.raises(RuntimeError, match="x"):
        run()
