"""PyTorch models to export and to race against, with trained or seeded random weights."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import zoo_modules
from torch import Tensor, nn

# Hugging Face repository and revision of each model that has pinned trained weights.
CHECKPOINTS = {
    "resnet18": ("timm/resnet18.a1_in1k", "491b427b45c94c7fb0e78b5474cc919aff584bbf"),
    "resnet50": ("timm/resnet50.a1_in1k", "767268603ca0cb0bfe326fa87277f19c419566ef"),
    "convnext_tiny": ("timm/convnext_tiny.fb_in1k", "4777b92d1fd3c6255d23a46213deb842f66cbcb6"),
    "vit": ("google/vit-base-patch16-224", "3f49326eb077187dfe1c2a2bb15fbd74e6ab91e3"),
    "bert": ("google-bert/bert-base-uncased", "86b5e0934494bd15c9632b12f734a8a67f723594"),
    "distilgpt2": ("distilbert/distilgpt2", "2290a62682d06624634c1f46a6ad5be0f47f38aa"),
    "whisper": ("openai/whisper-tiny", "169d4a4341b33bc18d8881c4b69c2e104e1cc0af"),
}
TORCHVISION = ("mobilenet_v2", "mobilenet_v3_large", "efficientnet_b0", "densenet121")
# The last two need diffusers.
LONG_OR_LARGE = ("unet3d", "yolo", "llama", "wav2vec", "bert512", "vae", "sdunet")
# Each has something that a plain CNN or transformer lacks, such as a computed bias or many tables.
UNUSUAL = ("sam", "deberta", "dlrm", "dit", "modernbert", "depth", "deformable")
FURTHER = ("t5", "segformer", "qwen3", "conformer")
NAMES = (*CHECKPOINTS, *TORCHVISION, *LONG_OR_LARGE, *UNUSUAL, *FURTHER, "unet", "lstm")


@dataclass(frozen=True)
class Specimen:
    """A module, a maker of named inputs for a batch size, and the axes that may vary."""

    module: nn.Module
    inputs: Callable[[int], dict[str, Tensor]]
    outputs: tuple[str, ...] = ("output",)
    open_axes: dict[str, dict[int, str]] = field(default_factory=dict)
    needs_dynamo: bool = False

    def export(self, path: Path, *, dynamo: bool = False, opset: int = 17, batch: int = 2) -> None:
        if self.needs_dynamo:
            dynamo, opset = True, max(opset, 18)
        example = self.inputs(batch)
        axes = {name: {0: "batch"} | self.open_axes.get(name, {}) for name in example}
        options: dict[str, Any] = {"dynamic_axes": axes}
        if dynamo:
            dynamic = torch.export.Dim.DYNAMIC
            shapes = tuple(dict.fromkeys(named, dynamic) for named in axes.values())
            variadic = isinstance(self.module, _Decoder)
            options = {
                "dynamic_shapes": (*shapes[:3], shapes[3:]) if variadic else shapes,
                "external_data": False,
                "verbose": False,
            }
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            torch.onnx.export(
                self.module,
                tuple(example.values()),
                str(path),
                input_names=list(example),
                output_names=list(self.outputs),
                opset_version=opset,
                dynamo=dynamo,
                **options,
            )


def load(name: str, *, trained: bool, attention: str = "sdpa", **config: Any) -> Specimen:
    """Builds one of `NAMES`, or else of timm's. `config` overrides a transformer's sizes."""
    torch.manual_seed(0)
    if name in ("vit", "bert", "distilgpt2", "whisper"):
        specimen = _transformer(name, trained, attention, config)
    elif name in LONG_OR_LARGE:
        specimen = _long_or_large(name, attention)
    elif name in UNUSUAL:
        specimen = _unusual(name)
        _jitter(specimen.module)
    elif name in FURTHER:
        specimen = _further(name)
        _jitter(specimen.module)
    elif name == "lstm":
        specimen = Specimen(zoo_modules.Recurrent(), lambda n: {"input": torch.randn(n, 100, 512)})
    else:
        specimen = Specimen(_convolutional(name, trained), _images)
    specimen.module.eval().requires_grad_(False)
    return specimen


def _images(batch: int) -> dict[str, Tensor]:
    return {"input": torch.randn(batch, 3, 224, 224)}


def _tokens(batch: int, length: int = 128) -> dict[str, Tensor]:
    lengths = torch.randint(length // 2, length, (batch, 1))
    return {
        "input_ids": torch.randint(1000, 20000, (batch, length)),
        "attention_mask": (torch.arange(length) < lengths).long(),
    }


def _convolutional(name: str, trained: bool) -> nn.Module:
    if trained and name in CHECKPOINTS:
        import timm

        return timm.create_model("hf-hub:{}@{}".format(*CHECKPOINTS[name]), pretrained=True)
    if name == "unet":
        return _enlivened(zoo_modules.UNet())
    if name in (*TORCHVISION, "convnext_tiny"):
        import torchvision

        return _enlivened(torchvision.models.get_model(name))
    import timm

    options = {"zero_init_last": False} if name.startswith("resnet") else {}
    return _enlivened(timm.create_model(name, **options))


@torch.no_grad()
def _enlivened(module: nn.Module) -> nn.Module:
    """Makes every layer of an untrained network matter to its output.

    Default statistics let activations fade to nothing. Positive shifts keep most units in their
    linear range, as training does; without them, the network amplifies any rounding error.
    """
    _jitter(module)
    for layer in module.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = None
            layer.weight.uniform_(0.5, 1.0)
            layer.bias.uniform_(0.5, 1.5)
        if hasattr(layer, "layer_scale"):
            layer.layer_scale.uniform_(0.1, 0.5)
    module.train()(torch.randn(8, 3, 224, 224) * torch.linspace(0.5, 2, 8).view(8, 1, 1, 1))
    return module


@torch.no_grad()
def _jitter(module: nn.Module) -> None:
    """Fresh biases are all 0 and fresh scales all 1, which a compiler would fold away."""
    for parameter in module.parameters():
        if parameter.min() == parameter.max():
            parameter += torch.randn_like(parameter) * 0.02


def _transformer(name: str, trained: bool, attention: str, config: dict[str, Any]) -> Specimen:
    import transformers as hf

    model_class, config_class, sizes = {
        "vit": (hf.ViTForImageClassification, hf.ViTConfig, {"num_labels": 1000}),
        "bert": (hf.BertModel, hf.BertConfig, {}),
        "distilgpt2": (hf.GPT2LMHeadModel, hf.GPT2Config, {"n_layer": 6}),
        "whisper": (hf.WhisperModel, hf.WhisperConfig, {}),
    }[name]
    if trained:
        repository, revision = CHECKPOINTS[name]
        model = model_class.from_pretrained(
            repository, revision=revision, attn_implementation=attention
        )
    else:
        model = model_class(config_class(**sizes | config, attn_implementation=attention))
        _jitter(model)
    if name == "vit":
        return Specimen(_FirstOutput(model), _images)
    if name == "whisper":
        return Specimen(_FirstOutput(model.encoder), lambda n: {"input": torch.randn(n, 80, 3000)})
    if name == "bert":
        axes = {"input_ids": {1: "length"}, "attention_mask": {1: "length"}}
        return Specimen(_Masked(model), _tokens, open_axes=axes)
    return _decoder(model)


def _noise(**shapes: tuple[int, ...]) -> Callable[[int], dict[str, Tensor]]:
    return lambda batch: {name: torch.randn(batch, *shape) for name, shape in shapes.items()}


def _long_or_large(name: str, attention: str) -> Specimen:
    if name == "yolo":
        return Specimen(_enlivened(zoo_modules.Yolo()), _noise(input=(3, 640, 640)))
    if name == "unet3d":
        specimen = Specimen(zoo_modules.UNet3d(), _noise(input=(1, 96, 96, 96)))
    elif name in ("vae", "sdunet"):
        specimen = _diffusion(name)
    else:
        specimen = _long_transformer(name, attention)
    _jitter(specimen.module)
    return specimen


def _long_transformer(name: str, attention: str) -> Specimen:
    import transformers as hf

    if name == "bert512":
        model = hf.BertModel(hf.BertConfig(attn_implementation=attention))
        return Specimen(_Masked(model), lambda n: _tokens(n, 512))
    if name == "wav2vec":
        config = hf.Wav2Vec2Config(num_hidden_layers=6, attn_implementation=attention)
        return Specimen(_FirstOutput(hf.Wav2Vec2Model(config)), _noise(input=(160_000,)))
    config = hf.LlamaConfig(
        num_hidden_layers=4,
        hidden_size=2048,
        intermediate_size=8192,
        num_attention_heads=32,
        num_key_value_heads=8,
        use_cache=False,
        attn_implementation=attention,
    )
    return Specimen(_Unpadded(hf.LlamaModel(config)), _prompts)


def _unusual(name: str) -> Specimen:
    if name == "dit":
        dit = zoo_modules.Dit()
        return Specimen(dit, _noise(input=(4, 64, 64), condition=(dit.WIDTH,)), needs_dynamo=True)
    if name == "deformable":
        encoder = zoo_modules.DeformableEncoder()
        return Specimen(encoder, _noise(input=(encoder.TOKENS, encoder.WIDTH)))
    if name == "dlrm":
        dlrm = zoo_modules.Dlrm()

        def features(batch: int) -> dict[str, Tensor]:
            ids = torch.randint(dlrm.ROWS, (batch, dlrm.TABLES, dlrm.BAG))
            return {"dense": torch.randn(batch, dlrm.DENSE), "ids": ids}

        return Specimen(dlrm, features)
    return _unusual_transformer(name)


def _unusual_transformer(name: str) -> Specimen:
    import transformers as hf

    if name == "sam":
        layers = {"num_hidden_layers": 6, "global_attn_indexes": [2, 5]}
        model = hf.SamVisionModel(hf.SamVisionConfig(**layers, initializer_range=0.02))
        return Specimen(_FirstOutput(model), _noise(input=(3, 1024, 1024)))
    if name == "depth":
        model = hf.DepthAnythingForDepthEstimation(hf.DepthAnythingConfig(initializer_range=0.05))
        return Specimen(_FirstOutput(model), _noise(input=(3, 518, 518)))
    if name == "modernbert":
        model = hf.ModernBertModel(hf.ModernBertConfig(num_hidden_layers=9))
        return Specimen(_Masked(model), lambda n: _tokens(n, 512), needs_dynamo=True)
    config = hf.DebertaV2Config(
        vocab_size=20000,
        num_hidden_layers=6,
        hidden_size=768,
        intermediate_size=3072,
        num_attention_heads=12,
        relative_attention=True,
        position_buckets=256,
        position_biased_input=False,
        pos_att_type=["p2c", "c2p"],
        norm_rel_ebd="layer_norm",
        share_att_key=True,
    )
    return Specimen(_Masked(hf.DebertaV2Model(config)), lambda n: _tokens(n, 256))


def _further(name: str) -> Specimen:
    import transformers as hf

    if name == "t5":
        return Specimen(_Masked(hf.T5EncoderModel(hf.T5Config())), lambda n: _tokens(n, 512))
    if name == "segformer":
        config = hf.SegformerConfig(hidden_sizes=[64, 128, 320, 512], num_labels=150)
        model = hf.SegformerForSemanticSegmentation(config)
        return Specimen(_FirstOutput(model), _noise(input=(3, 512, 512)))
    if name == "conformer":
        config = hf.Wav2Vec2ConformerConfig(num_hidden_layers=4, max_source_positions=512)
        return Specimen(_FirstOutput(hf.Wav2Vec2ConformerModel(config)), _noise(input=(160_000,)))
    config = hf.Qwen3Config(
        vocab_size=20000,
        num_hidden_layers=6,
        hidden_size=1024,
        intermediate_size=3072,
        num_attention_heads=16,
        num_key_value_heads=8,
        use_cache=False,
    )
    return Specimen(_Unpadded(hf.Qwen3Model(config)), _prompts)


def _prompts(batch: int) -> dict[str, Tensor]:
    return {"input_ids": torch.randint(1000, 20000, (batch, 2048))}


def _diffusion(name: str) -> Specimen:
    import diffusers

    if name == "vae":
        decoder = diffusers.AutoencoderKL(
            down_block_types=("DownEncoderBlock2D",) * 4,
            up_block_types=("UpDecoderBlock2D",) * 4,
            block_out_channels=(128, 256, 512, 512),
            layers_per_block=2,
        ).decoder
        return Specimen(decoder, _noise(input=(4, 64, 64)))
    model = diffusers.UNet2DConditionModel(
        down_block_types=("CrossAttnDownBlock2D", "CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D", "CrossAttnUpBlock2D"),
        block_out_channels=(320, 640, 640),
        layers_per_block=1,
        cross_attention_dim=768,
    )
    return Specimen(_Denoiser(model), _noise(input=(4, 64, 64), time=(), text=(77, 768)))


def _decoder(model: Any) -> Specimen:
    heads, width = model.config.n_head, model.config.n_embd
    slots = [f"{kind}_{i}" for i in range(model.config.n_layer) for kind in ("key", "value")]

    def inputs(batch: int) -> dict[str, Tensor]:
        return {
            "input_ids": torch.randint(0, 1000, (batch, 3)),
            "attention_mask": torch.ones(batch, 8, dtype=torch.long),
            "position_ids": torch.arange(5, 8).repeat(batch, 1),
        } | {f"past_{slot}": torch.randn(batch, heads, 5, width // heads) for slot in slots}

    axes = {
        "input_ids": {1: "length"},
        "attention_mask": {1: "total"},
        "position_ids": {1: "length"},
    } | {f"past_{slot}": {2: "past"} for slot in slots}
    return Specimen(_Decoder(model), inputs, ("logits", *(f"present_{s}" for s in slots)), axes)


class _FirstOutput(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x)[0]


class _Masked(_FirstOutput):
    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        return self.model(input_ids, attention_mask)[0]


class _Unpadded(_FirstOutput):
    def forward(self, input_ids: Tensor) -> Tensor:
        # With no mask, transformers looks for packed sequences, by an op that does not export.
        mask = torch.ones_like(input_ids) if torch.onnx.is_in_onnx_export() else None
        return self.model(input_ids, mask)[0]


class _Denoiser(_FirstOutput):
    def forward(self, x: Tensor, time: Tensor, text: Tensor) -> Tensor:
        return self.model(x, time, text)[0]


class _Decoder(_FirstOutput):
    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, position_ids: Tensor, *past: Tensor
    ) -> tuple[Tensor, ...]:
        from transformers import DynamicCache

        cache = DynamicCache()
        for layer, (key, value) in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(key, value, layer)
        logits = self.model(
            input_ids,
            attention_mask=attention_mask,
            position_ids=position_ids,
            past_key_values=cache,
        ).logits
        return logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))
