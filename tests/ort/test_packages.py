"""Packages that were written for ONNX Runtime, run on it and then on the drop-in."""

import importlib.util
import json
import textwrap

import numpy as np
import onnx
import pytest
from PIL import Image, ImageDraw

from tests.ort.scripts import python
from tests.ort.test_interface import make_model
from tests.support import ROOT, assert_close, real_model


def needs(package):
    return pytest.mark.skipif(not importlib.util.find_spec(package), reason=f"needs {package}")


@needs("rapidocr")
def test_rapidocr_reads_the_same_text(device, tmp_path):
    lines = ["Invoice 2048: 17 bolts", "Total due by Friday"]
    page = Image.new("RGB", (352, 128), "white")
    ImageDraw.Draw(page).multiline_text(
        (16, 16), "\n".join(lines), "black", spacing=24, font_size=28
    )
    page.save(tmp_path / "page.png")
    script = """
        import sys
        from rapidocr import RapidOCR

        reader = RapidOCR(params={"Det.limit_side_len": 128})
        print(*reader(sys.argv[1]).txts, sep="\\n")
        stages = reader.text_det, reader.text_cls, reader.text_rec
        print(*{stage.session.session.get_providers()[0] for stage in stages})
    """
    *expected, _ = python(script, tmp_path / "page.png")
    *got, provider = python(script, tmp_path / "page.png", install=f"device={device!r}, tune='off'")
    assert got == expected == lines
    assert provider == f"{device.upper()}ExecutionProvider"


@needs("piper")
def test_piper_speaks_the_same_audio(device, tmp_path):
    script = """
        import sys, numpy
        from piper import PiperVoice, SynthesisConfig

        voice = PiperVoice.load(sys.argv[1])
        chunks = voice.synthesize("Good morning.", SynthesisConfig(noise_scale=0, noise_w_scale=0))
        numpy.save(sys.argv[2], numpy.concatenate([chunk.audio_float_array for chunk in chunks]))
        print(voice.session.get_providers()[0])
    """
    voice, theirs, ours = real_model("piper.onnx"), tmp_path / "theirs.npy", tmp_path / "ours.npy"
    python(script, voice, theirs)
    printed = python(
        script, voice, ours, install=f"device={device!r}, precision='fp32', tune='off'"
    )
    assert printed == [f"{device.upper()}ExecutionProvider"]
    expected = np.load(theirs)
    assert expected.size > 10_000 and expected.std() > 0.01
    assert_close(np.load(ours), expected, 1e-4)


@needs("optimum")
@pytest.mark.parametrize("io_binding", [False, True])
def test_optimum_generates_the_same_tokens(device, io_binding, tmp_path):
    export = """
        import sys, transformers
        from optimum.exporters.onnx import onnx_export_from_model

        sizes = dict(vocab_size=99, hidden_size=32, intermediate_size=64, num_hidden_layers=2)
        config = transformers.LlamaConfig(num_attention_heads=4, num_key_value_heads=2, **sizes)
        transformers.set_seed(0)
        onnx_export_from_model(transformers.LlamaForCausalLM(config), sys.argv[1], task="text-generation-with-past")
    """
    generate = f"""
        import sys, torch
        from optimum.onnxruntime import ORTModelForCausalLM

        model = ORTModelForCausalLM.from_pretrained(sys.argv[1], use_io_binding={io_binding})
        ids = torch.tensor([[0, 0, 5, 6], [7, 8, 9, 10]])
        print(model.generate(ids, attention_mask=ids.clip(0, 1), max_new_tokens=12).tolist())
    """
    python(export, tmp_path)
    got = python(generate, tmp_path, install=f"device={device!r}, precision='fp32'")
    assert got == python(generate, tmp_path)


@pytest.fixture
def on_both(device, tmp_path):
    """Gives the arrays in a script's `results`: those of the drop-in, then ONNX Runtime's."""

    def results(script, *arguments):
        saved = tmp_path / "results.npz"
        script = (
            f"import sys, numpy\n{textwrap.dedent(script)}\nnumpy.savez({str(saved)!r}, *results)"
        )
        for install in f"device={device!r}, precision='fp32', tune='off'", None:
            python(script, *arguments, install=install)
            with np.load(saved) as arrays:
                yield list(arrays.values())

    return results


@pytest.fixture
def minilm(tmp_path):
    """A folder laid out as the hub's."""
    (folder := tmp_path / "minilm").mkdir()
    (folder / "model.onnx").write_bytes(real_model("minilm.onnx").read_bytes())
    (folder / "tokenizer.json").symlink_to(real_model("minilm.tokenizer.json").absolute())
    sizes = {"hidden_size": 384, "num_attention_heads": 12, "num_hidden_layers": 6}
    for name, content in {
        "config": {"model_type": "bert", "pad_token_id": 0, **sizes},
        "tokenizer_config": {"model_max_length": 128, "pad_token": "[PAD]"},
        "special_tokens_map": {"pad_token": "[PAD]"},
    }.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


SENTENCES = ["Let the dough rise.", "The night train to the coast leaves at ten."]


@needs("optimum")
@needs("sentence_transformers")
def test_sentence_transformers_embeds_and_saves(on_both, minilm, tmp_path):
    script = f"""
        from sentence_transformers import SentenceTransformer

        SentenceTransformer(sys.argv[1], backend="onnx").save_pretrained(sys.argv[2])
        results = [SentenceTransformer(sys.argv[2], backend="onnx").encode({SENTENCES})]
    """
    got, expected = on_both(script, minilm, tmp_path / "saved")
    assert expected[0].shape == (2, 384)
    assert_close(got, expected, 1e-5)


@needs("optimum")
def test_optimum_optimises_and_quantises(on_both, minilm, tmp_path):
    script = """
        import onnx, torch
        from optimum import onnxruntime as optimum

        model = optimum.ORTModelForFeatureExtraction.from_pretrained(sys.argv[1])
        optimum.ORTOptimizer.from_pretrained(model).optimize(optimum.AutoOptimizationConfig.O2(), sys.argv[2])
        # Unsigned weights: with signed ones, ONNX Runtime's sums saturate on some x86 processors.
        dynamic = optimum.AutoQuantizationConfig.avx2(is_static=False)
        optimum.ORTQuantizer.from_pretrained(model).quantize(dynamic, sys.argv[2])

        ids, results = torch.tensor([[101, 7592, 2088, 102]]), []
        for name, op in ("model_optimized.onnx", "Attention"), ("model_quantized.onnx", "MatMulInteger"):
            made = type(model).from_pretrained(sys.argv[2], file_name=name)
            assert op in {node.op_type for node in onnx.load(made.path).graph.node}
            results.append(made(ids, ids.clip(0, 1), token_type_ids=ids * 0).last_hidden_state.cpu())
    """
    got, expected = on_both(script, minilm, tmp_path / "made")
    assert_close(got[0], expected[0], 1e-5)
    assert_close(got[1], expected[1], 0.05)  # a rounding that falls the other way spreads


@needs("fastembed")
def test_fastembed_embeds(on_both, minilm):
    script = f"""
        from fastembed import TextEmbedding

        name = "sentence-transformers/all-MiniLM-L6-v2"
        model = TextEmbedding(name, sys.argv[1], specific_model_path=sys.argv[1], local_files_only=True)
        results = list(model.embed({SENTENCES}))
    """
    got, expected = on_both(script, minilm)
    assert len(expected) == 2
    assert_close(got, expected, 1e-5)


@needs("kokoro_onnx")
def test_kokoro_speaks_the_same_audio(on_both, tmp_path):
    # The model takes the phase of STFT bins that hold only rounding noise, on which no two runtimes
    # agree. Away from zero, the phase is well defined.
    model = onnx.load(real_model("kokoro.onnx"))
    ((index, stft),) = (x for x in enumerate(model.graph.node) if x[1].op_type == "STFT")
    model.graph.node.insert(
        index + 1, onnx.helper.make_node("Add", ["bins", "offset"], stft.output)
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(20), "offset"))
    stft.output[0] = "bins"
    onnx.save(model, tmp_path / "kokoro.onnx")
    np.savez(tmp_path / "voices.npz", plain=np.zeros((510, 1, 256), np.float32))
    script = """
        import onnxruntime
        from kokoro_onnx import Kokoro

        speaker = Kokoro.from_session(onnxruntime.InferenceSession(sys.argv[1]), sys.argv[2])
        audio, _ = speaker.create("Hello.", "plain", speed=1.5, trim=False)
        results = [audio]
    """
    got, expected = on_both(script, tmp_path / "kokoro.onnx", tmp_path / "voices.npz")
    assert expected[0].size > 10_000 and expected[0].std() > 0.01
    assert_close(got, expected, 2e-3)


def face_detector():
    """SCRFD's interface: scores, boxes and five landmarks, for two anchors at three strides."""
    random, body, outputs, constants = np.random.default_rng(0), "", [], {}
    for name, width in ("scores", 1), ("boxes", 4), ("landmarks", 10):
        constants[f"{name}_shape"] = [-1, width]
        constants[f"{name}_w"] = random.standard_normal((2 * width, 3, 1, 1), np.float32)
        for stride in 8, 16, 32:
            y = f"{name}{stride}"
            outputs.append(f"float[?,{width}] {y}")
            body += f"""
                {y}_a = Conv<strides=[{stride},{stride}]>(image, {name}_w)
                {y}_b = Transpose<perm=[0,2,3,1]>({y}_a)
                {y}_c = Reshape({y}_b, {name}_shape)
                {y} = Sigmoid({y}_c)"""
    return make_model("float[1,3,H,W] image", body, ", ".join(outputs), **constants)


def face_recogniser():
    """ArcFace's interface."""
    body = "a = Conv<strides=[28,28]>(face, w) embedding = Flatten(a)"
    w = np.random.default_rng(0).standard_normal((32, 3, 28, 28), np.float32)
    return make_model("float[N,3,112,112] face", body, "float[N,512] embedding", w=w)


@needs("insightface")
def test_insightface_finds_the_same_faces(on_both, tmp_path):
    onnx.save(face_detector(), tmp_path / "detector.onnx")
    onnx.save(face_recogniser(), tmp_path / "recogniser.onnx")
    script = """
        import pickle
        from insightface.app import FaceAnalysis

        app = FaceAnalysis(sys.argv[1])
        app.prepare(ctx_id=-1, det_size=(64, 64), det_thresh=0.8)
        recogniser = app.models["recognition"]
        recogniser.session = pickle.loads(pickle.dumps(recogniser.session))
        faces = app.get(numpy.random.default_rng(0).integers(0, 256, (64, 64, 3), "uint8"), max_num=3)
        results = [[face[key] for face in faces] for key in ("bbox", "kps", "embedding")]
    """
    got, expected = on_both(script, tmp_path)
    assert expected[2].shape == (3, 512)
    assert_close(got[:2], expected[:2], 1e-5)
    assert_close(got[2], expected[2], 1e-2)  # of a crop, whose pixels are rounded


@needs("rembg")
def test_rembg_cuts_the_same_mask(on_both, tmp_path, monkeypatch):
    monkeypatch.setenv("U2NET_HOME", str(tmp_path))  # the only folder that it loads from
    w = np.random.default_rng(0).standard_normal((1, 3, 3, 3), np.float32)
    body = "a = Conv<pads=[1,1,1,1]>(image, w) mask = Sigmoid(a)"
    model = make_model("float[1,3,320,320] image", body, "float[1,1,320,320] mask", w=w)
    onnx.save(model, tmp_path / "u2net.onnx")
    script = """
        import rembg

        session = rembg.new_session("u2net_custom", model_path=sys.argv[1])
        image = numpy.random.default_rng(0).integers(0, 256, (48, 64, 3), "uint8")
        results = [rembg.remove(image, session=session, only_mask=True) / 255]
    """
    got, expected = on_both(script, tmp_path / "u2net.onnx")
    assert expected[0].std() > 0.1
    assert_close(got, expected, 1e-3)


# A quarter of a second of silence, and then of a buzz like a voice's.
SOUND = """
        time = numpy.arange(4096, dtype="float32") / 16000
        buzz = sum(numpy.sin(2 * numpy.pi * 140 * n * time * (1 + time)) / n for n in range(1, 20))
        sound = numpy.concatenate([0 * buzz, 0.2 * buzz])
"""
VOICE_DETECTORS = {
    "faster_whisper": """
        from faster_whisper.vad import get_vad_model
        results = [get_vad_model()(sound)]
    """,
    "silero_vad": """
        import silero_vad, torch
        results = [silero_vad.load_silero_vad(onnx=True).audio_forward(torch.from_numpy(sound), 16000)]
    """,
}


@pytest.mark.parametrize("package", [pytest.param(x, marks=needs(x)) for x in VOICE_DETECTORS])
def test_voice_detectors_hear_the_same(on_both, package):
    got, expected = on_both(SOUND + VOICE_DETECTORS[package])
    assert np.ptp(expected[0]) > 0.1
    assert_close(got, expected, 1e-4)


@needs("magika")
def test_magika_names_the_same_type(on_both):
    script = """
        from magika import Magika

        found = Magika().identify_path(sys.argv[1])
        assert found.output.label == "python"
        results = [found.score]
    """
    assert_close(*on_both(script, ROOT / "examples" / "chat.py"), 1e-4)
