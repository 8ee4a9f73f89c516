"""A two-block DINOv2 with random weights, in the files that the hub serves."""

import json

import numpy as np
from safetensors.numpy import save_file


def write_tiny_dinov2(folder, width=32):
    rng = np.random.default_rng(0)
    matrices = {"embeddings.patch_embeddings.projection": (width, 3, 14, 14)}
    norms, tokens = (
        ["layernorm"],
        {"cls_token": (1, 1), "mask_token": (1,), "position_embeddings": (1, 17)},
    )
    tensors = {f"embeddings.{n}": rng.normal(0, 0.5, (*s, width)) for n, s in tokens.items()}
    for block in ("encoder.layer.0", "encoder.layer.1"):
        square = ["attention.query", "attention.key", "attention.value", "output.dense"]
        matrices |= {f"{block}.attention.{name}": (width, width) for name in square}
        matrices |= {f"{block}.mlp.fc{n}": (width, width) for n in (1, 2)}
        norms += [f"{block}.norm{n}" for n in (1, 2)]
        tensors |= {f"{block}.layer_scale{n}.lambda1": np.ones(width) for n in (1, 2)}
    tensors |= {f"{name}.weight": rng.normal(0, 0.05, shape) for name, shape in matrices.items()}
    tensors |= {f"{name}.weight": np.ones(width) for name in norms}
    tensors |= {f"{name}.bias": np.zeros(width) for name in (*matrices, *norms)}
    save_file({name: np.float32(v) for name, v in tensors.items()}, folder / "model.safetensors")
    config = {"model_type": "dinov2", "image_size": 56, "patch_size": 14, "hidden_size": width}
    config |= {"num_hidden_layers": 2, "num_attention_heads": 2, "mlp_ratio": 1}
    config |= {"layerscale_value": 1.0, "use_swiglu_ffn": False}
    config |= {"hidden_dropout_prob": 0.0, "drop_path_rate": 0.0}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "preprocessor_config.json").write_text('{"image_mean": 0.5, "image_std": 0.25}')
