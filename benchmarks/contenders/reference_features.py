"""The features that Transformers and timm compute for some pixels, and for some texts.

Usage: python -m ... PIXELS_NPY OUTPUT_NPZ MODEL..., in the environment of peers/pytorch.txt.
"""

import sys

import numpy as np
import timm
import torch
from transformers import AutoImageProcessor, AutoModel, AutoTokenizer

TEXTS = ["t-shirt", "a rusty bolt, seen from above!", "schraube mit rost"]

pixels, results = np.load(sys.argv[1]), {}
torch.set_grad_enabled(False)
for name in sys.argv[3:]:
    if name.startswith("timm/"):
        model = timm.create_model(f"hf_hub:{name}", pretrained=True).eval()
        scaled = (pixels / 255 - model.pretrained_cfg["mean"]) / model.pretrained_cfg["std"]
        tokens = model.forward_features(torch.tensor(scaled).float().permute(0, 3, 1, 2))
        pooled, prefix = tokens[:, 0], model.num_prefix_tokens
    else:
        model = AutoModel.from_pretrained(name).eval()
        options = {"do_resize": False, "do_center_crop": False, "return_tensors": "pt"}
        scaled = AutoImageProcessor.from_pretrained(name)(list(pixels), **options).pixel_values
        result = getattr(model, "vision_model", model)(scaled)
        tokens = result.last_hidden_state
        pooled, prefix = tokens[:, 0], 1 + getattr(model.config, "num_register_tokens", 0)
        if "siglip" in name:
            pooled, prefix = result.pooler_output, 0
            options = {"padding": "max_length", "max_length": 64, "return_tensors": "pt"}
            ids = AutoTokenizer.from_pretrained(name)(TEXTS, **options).input_ids
            results[f"{name} text"] = model.text_model(ids).pooler_output.numpy()
    results[f"{name} pooled"] = pooled.numpy()
    results[f"{name} mean"] = tokens[:, prefix:].mean(1).numpy()
np.savez(sys.argv[2], **results)
