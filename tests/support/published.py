"""Tiny checkpoints whose files are laid out as each architecture's published ones are."""

import json
import re

import torch
from safetensors.torch import load_file, save_file

from tests.support.models import tiny_model, tiny_tokenizer

ARCHITECTURES = [
    *("qwen3_5", "qwen3_5_moe", "qwen3_next", "gemma3_text", "gemma3"),
    *("gpt_oss", "glm4_moe", "qwen3_moe", "llama"),
]

_GEMMA3_NAMES = {
    r"^model\.language_model\.": "language_model.model.",
    r"^model\.vision_tower\.(vision_model\.)?": "vision_tower.vision_model.",
    r"^model\.multi_modal": "multi_modal",
}
_FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def save_published(folder, model_type, **changes):
    """Saves a tiny model with its tokenizer, and returns the model."""
    model = tiny_model(model_type, **changes)
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    tensors = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    if model_type == "gemma3":
        del tensors["lm_head.weight"]
        for pattern, name in _GEMMA3_NAMES.items():
            tensors = {re.sub(pattern, name, key): tensor for key, tensor in tensors.items()}
        _write(folder, tensors)
    elif model_type.startswith("qwen3_5"):  # its experts are fused, and it has a layer for speculative decoding
        _write(folder, tensors | {"mtp.norm.weight": torch.ones(model.config.text_config.hidden_size)})
    if hasattr(model.config, "vision_config"):
        kind = "Gemma3ImageProcessor" if model_type == "gemma3" else "Qwen2VLImageProcessor"
        (folder / "preprocessor_config.json").write_text(json.dumps({"image_processor_type": kind}))
    return model


def save_mxfp4(folder, **changes):
    """Saves a gpt-oss whose experts are in MXFP4, and returns the model that the files stand for."""
    model = save_published(folder, "gpt_oss", **{"intermediate_size": 32} | changes).requires_grad_(False)
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = tensors.pop(name).shape
        codes = torch.randint(16, (experts, outputs, inputs // 32, 32))
        exponents = torch.randint(-5, -3, codes.shape[:3])
        model.get_parameter(name).copy_((_FP4[codes] * 2.0 ** exponents[..., None]).flatten(2).mT)
        tensors[f"{name}_blocks"] = (codes[..., ::2] + 16 * codes[..., 1::2]).to(torch.uint8)
        tensors[f"{name}_scales"] = (exponents + 127).to(torch.uint8)
    _write(folder, tensors)
    declare_quantized(folder, quant_method="mxfp4", modules_to_not_convert=["lm_head"])
    return model


def save_fp8(folder, model_type="qwen3_moe", *, per_tensor=False, **changes):
    """Saves a model whose projections are in FP8, and returns the one that it stands for.

    A scale covers a block of 16 by 16, or is `per_tensor` and named as in the checkpoints that are made for vLLM.
    """
    model = save_published(folder, model_type, **changes)
    plain = load_file(folder / "model.safetensors")
    packed = dict(plain)
    for name in [name for name in plain if name.endswith("_proj.weight")]:
        scales = 2.0 ** torch.randint(-8, -5, [] if per_tensor else [size // 16 for size in plain[name].shape])
        by_weight = scales if per_tensor else scales.repeat_interleave(16, 0).repeat_interleave(16, 1)
        packed[name] = (plain[name] / by_weight).to(torch.float8_e4m3fn)
        packed[f"{name}_scale" if per_tensor else f"{name}_scale_inv"] = scales
        plain[name] = packed[name].float() * by_weight
    _write(folder, plain)
    model = type(model).from_pretrained(folder).requires_grad_(False)
    (folder / "model.safetensors").unlink()  # the model may still read it
    _write(folder, packed)
    blocks = {} if per_tensor else {"weight_block_size": [16, 16]}
    declare_quantized(folder, quant_method="fp8", activation_scheme="dynamic", **blocks)
    return model


def declare_quantized(folder, **settings):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"quantization_config": settings}))


def _write(folder, tensors):
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
