"""Has Transformers and timm save a tiny model of each family, with the features that they compute.

It needs PyTorch, so the tests read what it once wrote to `references/`. To write that again:

    pip install -r benchmarks/peers/pytorch.txt sentencepiece
    python tests/backbones/make_references.py
"""

import io
import json
import shutil
from pathlib import Path

import numpy as np
import sentencepiece
import timm
import torch
import transformers
from timm.models import _hub

FOLDER = Path(__file__).parent / "references"
MEAN, STD = [0.5, 0.4, 0.3], [0.2, 0.3, 0.25]
TEXTS = ["a photo of a red bolt", "blue"]
SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
TOWER = SIZES | {"intermediate_size": 24}
VISION = TOWER | {"image_size": 32, "patch_size": 8}
TEXT = TOWER | {"vocab_size": 40, "max_position_embeddings": 24, "projection_size": 16}
DINOV2 = SIZES | {"image_size": 32, "patch_size": 8, "mlp_ratio": 2}
FROM_TRANSFORMERS = {
    "siglip": ("SiglipModel", {"vision_config": VISION, "text_config": TEXT}),
    "siglip2_naflex": ("Siglip2VisionModel", TOWER | {"patch_size": 8, "num_patches": 16}),
    "clip": ("CLIPModel", {"vision_config": VISION, "text_config": TEXT, "projection_dim": 8}),
    "vit": ("ViTForImageClassification", VISION),
    "dinov2": ("Dinov2Model", DINOV2),
    "dinov2_registers": ("Dinov2WithRegistersModel", DINOV2),
    "dinov3": ("DINOv3ViTModel", VISION | {"num_register_tokens": 4}),
    "dinov3_gated": ("DINOv3ViTModel", VISION | {"use_gated_mlp": True, "hidden_act": "silu"}),
}
FROM_TIMM = {
    "timm_vit": "vit_tiny_patch16_224",
    "timm_clip": "vit_base_patch32_clip_quickgelu_224",
    "timm_siglip": "vit_base_patch16_siglip_224",
    "timm_dinov2": "vit_giant_patch14_dinov2",
    "timm_dinov2_registers": "vit_small_patch14_reg4_dinov2",
    "timm_dinov3": "vit_small_plus_patch16_dinov3_qkvb",
}


def randomised(model):
    """Leaves no bias at 0 and no scale at 1, where leaving it out would go unnoticed."""
    torch.manual_seed(0)
    for weights in model.parameters():
        weights.data += 0.15 * torch.randn_like(weights)
    return model.eval()


def from_transformers(folder, class_name, config, scaled):
    kind = getattr(transformers, class_name)
    model = randomised(kind(kind.config_class(**config)))
    model.save_pretrained(folder)
    scaling = {"image_mean": MEAN, "image_std": STD}
    (folder / "preprocessor_config.json").write_text(json.dumps(scaling))
    tower = getattr(model, "vision_model", None) or getattr(model, "vit", model)
    if class_name == "Siglip2VisionModel":  # It takes the patches, and their grid.
        patches = scaled.reshape(2, 3, 4, 8, 4, 8).permute(0, 2, 4, 3, 5, 1).reshape(2, 16, -1)
        result = tower(patches, torch.ones(2, 16), torch.tensor([[4, 4]] * 2))
    else:
        result = tower(scaled)
    tokens, summary = result.last_hidden_state, result.pooler_output
    if class_name == "CLIPModel":  # It leaves its last norm out of the patches.
        tokens = tower.post_layernorm(tokens)
    expected = {"summary": tokens[:, 0] if summary is None else summary, "patches": tokens[:, -16:]}
    return expected | (text_embeddings(folder, model) if class_name == "SiglipModel" else {})


def text_embeddings(folder, model):
    words = ["a photo of red green blue bolt rusty", "this is an image, with some other words."]
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(words * 5), model_writer=(file := io.BytesIO()),
        vocab_size=40, model_type="bpe", pad_id=0, eos_id=1, bos_id=2, unk_id=3, minloglevel=2,
    )  # fmt: skip
    (folder / "tokenizer.model").write_bytes(file.getvalue())
    tokenizer = sentencepiece.SentencePieceProcessor(model_proto=file.getvalue())
    ids = [[*tokenizer.encode(text, add_eos=True), *[0] * 24][:24] for text in TEXTS]
    return {"texts": model.text_model(torch.tensor(ids)).pooler_output}


def from_timm(folder, architecture, scaled):
    arguments = {"img_size": 32, "patch_size": 8, "embed_dim": 16, "depth": 2, "num_heads": 2}
    arguments["mlp_ratio"] = 2
    model = randomised(timm.create_model(architecture, num_classes=3, **arguments))
    model.pretrained_cfg |= {"input_size": [3, 32, 32], "mean": MEAN, "std": STD}
    _hub.save_for_hf(model, folder, model_args=arguments, safe_serialization=True)
    tokens = model.forward_features(scaled)
    summary = model.attn_pool(tokens) if "siglip" in architecture else tokens[:, 0]
    return {"summary": summary, "patches": tokens[:, -16:]}


def main():
    shutil.rmtree(FOLDER, ignore_errors=True)
    pixels = np.random.default_rng(0).integers(0, 256, (2, 32, 32, 3))
    scaled = torch.tensor((pixels / 255 - MEAN) / STD).float().permute(0, 3, 1, 2)
    for name in FROM_TRANSFORMERS | FROM_TIMM:
        (folder := FOLDER / name).mkdir(parents=True)
        if name in FROM_TIMM:
            expected = from_timm(folder, FROM_TIMM[name], scaled)
        else:
            expected = from_transformers(folder, *FROM_TRANSFORMERS[name], scaled)
        arrays = {key: value.detach().numpy() for key, value in expected.items()}
        np.savez(folder / "expected.npz", **arrays)


if __name__ == "__main__":
    main()
