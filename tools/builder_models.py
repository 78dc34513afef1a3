"""Makes tiny random decoders with ONNX Runtime's model builder, and the logits that they must give.

    pip install torch transformers onnxruntime-genai onnxruntime onnx-ir tqdm
    python tools/builder_models.py

PyTorch can bring a cuDNN of its own, so give this an environment apart from the tests'.
"""

import contextlib
import io
import runpy
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
import onnxruntime_genai.models
import safetensors.torch
import tokenizers
import torch
import transformers

FOLDER = Path(__file__).parent.parent / "models" / "real" / "builder"
# The builder takes any layer of WORDS outputs for the last one.
WORDS, WIDTH, INNER, EXPERTS = 320, 128, 192, 4
TOKENS = np.random.default_rng(0).integers(3, WORDS, (2, 24))

SIZES = {
    "vocab_size": WORDS,
    "hidden_size": WIDTH,
    "intermediate_size": INNER,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "initializer_range": 0.05,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
WINDOWED = {"head_dim": 32, "sliding_window": 8}
HYBRID = {"layer_types": ["conv", "full_attention"]}
DELTA_NET = {
    "head_dim": 32,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.5,
        "mrope_section": [3, 3, 2],
        "mrope_interleaved": True,
    },
}
VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
CONFIGS = {
    "gemma2": transformers.Gemma2Config(**SIZES, **WINDOWED, query_pre_attn_scalar=32),
    "gpt-oss": transformers.GptOssConfig(
        **SIZES, **WINDOWED, num_local_experts=EXPERTS, num_experts_per_tok=2
    ),
    "lfm2": transformers.Lfm2Config(**SIZES, **HYBRID, block_auto_adjust_ff_dim=False),
    "lfm2-moe": transformers.Lfm2MoeConfig(
        **SIZES,
        **HYBRID,
        num_dense_layers=1,
        num_experts=EXPERTS,
        num_experts_per_tok=2,
        moe_intermediate_size=64,
    ),
    "qwen3": transformers.Qwen3Config(**SIZES, head_dim=32),
    "qwen3.5": transformers.Qwen3_5Config(text_config=SIZES | DELTA_NET, vision_config=VISION),
}
# By a file's name: the builder's precision, device and options.
FORMS = {
    "fp32-cpu": ["fp32", "cpu"],
    "int4-cpu": ["int4", "cpu", "accuracy_level=1"],
    "fp16-cuda": ["fp16", "cuda"],
    "int4-cuda": ["int4", "cuda"],
}
MORE_FORMS = {
    "qwen3": {
        "fp16-paged": ["fp16", "cuda", "use_paged_attention=true"],
        "int4-paged": ["int4", "cuda", "use_paged_attention=true"],
        "int4-ampere": ["int4", "cuda", "matmulnbits_weights_prepacked=1"],
        "int8-raw": ["int8", "cuda"],
        "int8-ampere": ["int8", "cuda", "matmulnbits_weights_prepacked=1"],
        "int4-hopper": ["int4", "cuda", "matmulnbits_weights_prepacked=2"],
    },
    "lfm2-moe": {"int4-raw": ["int4", "cuda", "qmoe_weights_prepacked=0"]},
}


def checkpoint(name: str, folder: Path) -> np.ndarray:
    """Saves a random model, and gives its logits. Its weights are the same in float16."""
    torch.manual_seed(0)
    config = CONFIGS[name]
    has_vision = hasattr(config, "vision_config")
    kind = "AutoModelForImageTextToText" if has_vision else "AutoModelForCausalLM"
    model = getattr(transformers, kind).from_config(config, attn_implementation="eager")
    for parameter in model.parameters():  # with noise, since gains start as ones
        parameter.data = (parameter + 0.02 * torch.randn_like(parameter)).half().float()
    model.eval().save_pretrained(folder)
    words = tokenizers.models.WordLevel({str(i): i for i in range(WORDS)}, "0")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words))
    tokenizer.save_pretrained(folder)
    if name == "gpt-oss":
        add_mxfp4_experts(folder / "model.safetensors")
    with torch.no_grad():
        return model(torch.from_numpy(TOKENS)).logits.numpy()


def add_mxfp4_experts(path: Path) -> None:
    """The builder quantises gpt-oss's experts only from the form that they were published in."""
    tensors = safetensors.torch.load_file(path)
    for layer in range(SIZES["num_hidden_layers"]):
        for name, rows, terms in ("gate_up", 2 * INNER, WIDTH), ("down", WIDTH, INNER):
            prefix, blocks = f"model.layers.{layer}.mlp.experts.{name}_proj", terms // 32
            codes = torch.randint(256, (EXPERTS, rows, blocks, 16), dtype=torch.uint8)
            tensors[f"{prefix}_blocks"] = codes
            tensors[f"{prefix}_scales"] = torch.full_like(codes[..., 0], 121)
    safetensors.torch.save_file(tensors, path, {"format": "pt"})


def build(source: Path, target: Path, precision: str, device: str, *options: str) -> None:
    script = Path(onnxruntime_genai.models.__file__).with_name("builder.py")
    sys.path.insert(0, str(script.parent))
    places = ["-i", source, "-o", target, "-c", source / "cache"]
    options = ("hf_token=false", "exclude_embeds=false", "block_size=64", *options)
    sys.argv = [*map(str, (script, *places, "-p", precision, "-e", device))]
    sys.argv += ["--extra_options", *options]
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        runpy.run_path(str(script), run_name="__main__")


def onnxruntime_logits(path: Path) -> np.ndarray:
    session, (batch, length) = onnxruntime.InferenceSession(path), TOKENS.shape
    given = {
        "input_ids": TOKENS,
        "attention_mask": np.ones_like(TOKENS),
        "position_ids": np.tile(np.arange(length), (3, batch, 1)),
    }
    sizes = {"batch_size": batch, "kv_cache_dim": 32}
    feeds = {
        x.name: given[x.name]
        if x.name in given
        else np.zeros([sizes.get(n, length) if isinstance(n, str) else n for n in x.shape], "f")
        for x in session.get_inputs()
    }
    return session.run(["logits"], feeds)[0]


def main() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for name in CONFIGS:
        with tempfile.TemporaryDirectory() as source:
            logits = checkpoint(name, Path(source))
            for form, settings in (FORMS | MORE_FORMS.get(name, {})).items():
                build(Path(source), FOLDER / name / form, *settings)
        # The builder rounds some constants, so the exact oracle of its CPU files is ONNX Runtime.
        theirs = {
            precision: onnxruntime_logits(FOLDER / name / f"{precision}-cpu" / "model.onnx")
            for precision in ("fp32", "int4")
        }
        np.savez(FOLDER / name / "logits.npz", tokens=TOKENS, fp16=logits, **theirs)
        print(FOLDER / name)


if __name__ == "__main__":
    main()
