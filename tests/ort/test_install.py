"""Standing in for `onnxruntime`."""

import textwrap

from tests.ort.scripts import python

PROBES = """
    import importlib.metadata, importlib.util, os
    import onnxruntime
    import onnxruntime.capi._pybind_state as state
    from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession
    from onnxruntime.capi.onnxruntime_pybind11_state import NoSuchFile

    assert InferenceSession is onnxruntime.InferenceSession
    assert state.get_device() == onnxruntime.capi._pybind_state.get_device()
    assert importlib.util.find_spec("onnxruntime").name == onnxruntime.__name__ == "onnxruntime"
    assert importlib.util.find_spec("onnxruntime.training") is None
    assert importlib.metadata.version("onnxruntime") == onnxruntime.__version__
    assert os.path.exists(onnxruntime.__file__)
    onnxruntime.set_default_logger_severity(3)
    try:
        InferenceSession("absent.onnx")
    except NoSuchFile:
        print(InferenceSession.__module__.partition(".")[0])
"""


def test_what_packages_import_and_probe():
    assert python(PROBES) == ["onnxruntime"]
    assert python(PROBES, install="") == ["onnx2cudnn"]


def test_with_no_onnx_runtime_installed():
    script = """
        import importlib.util, sys, onnx2cudnn.ort
        sys.path[:] = [x for x in sys.path if not importlib.machinery.PathFinder.find_spec("onnxruntime", [x])]
        assert importlib.util.find_spec("onnxruntime") is None
        onnx2cudnn.ort.install()
    """
    assert python(textwrap.dedent(script) + textwrap.dedent(PROBES)) == ["onnx2cudnn"]


def test_onnx_runtimes_own_tools_still_work(tmp_path):
    script = """
        import numpy, onnxruntime
        from onnxruntime.quantization import quantize_dynamic

        quantize_dynamic("models/digits.onnx", sys.argv[1])
        session = onnxruntime.InferenceSession(sys.argv[1], providers=["CPUExecutionProvider"])
        print(session.run(None, {"image": numpy.load("models/digit.npy")})[0].argmax())
    """
    assert python(script, tmp_path / "quantized.onnx", install="") == ["8"]


def test_settings_override_what_a_package_asks_for(device):
    script = """
        import onnxruntime
        from tests.inspection import options_of

        def show(provider):
            session = onnxruntime.InferenceSession("models/digits.onnx", providers=[provider])
            options = options_of(session)
            print(session.get_providers()[0], options.precision, options.tune)

        show("CPUExecutionProvider")
        show(("CUDAExecutionProvider", {"use_tf32": 0, "tune": "full"}))
        onnx2cudnn.ort.install()
        show("CPUExecutionProvider")
    """
    forced = f"{device.upper()}ExecutionProvider fp16 off"
    printed = python(script, install=f"device={device!r}, precision='fp16', tune='off'")
    assert printed == [forced, forced, "CPUExecutionProvider tf32 quick"]


def test_a_late_call_warns():
    script = """
        import warnings, onnxruntime, onnx2cudnn.ort
        with warnings.catch_warnings(record=True) as caught:
            onnx2cudnn.ort.install()
            onnx2cudnn.ort.install()
        from onnxruntime import InferenceSession
        assert InferenceSession is onnx2cudnn.ort.InferenceSession
        print(*(warning.message for warning in caught), sep="\\n")
    """
    (warning,) = python(script)
    assert "already imported" in warning


def test_a_name_that_is_lacking_says_who_stands_in():
    script = """
        import onnxruntime
        try:
            onnxruntime.SparseTensor
        except AttributeError as error:
            print(error)
    """
    (message,) = python(script, install="")
    assert "stands in for onnxruntime, has no 'SparseTensor'" in message
