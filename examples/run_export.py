"""Runs an export with neither TensorFlow nor Shardline.

pip install pillow ai-edge-litert  # or onnxruntime
python examples/run_export.py model.tflite photo.jpg...
"""

import json
import os
import sys
import zipfile

import numpy as np
from PIL import Image, ImageOps


def load(path):
    """The description, and a function from a batch of one image to the outputs by name."""
    if path.endswith(".onnx"):
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # Or the import reports to Microsoft.
        import onnxruntime

        session = onnxruntime.InferenceSession(path)
        names = [output.name for output in session.get_outputs()]
        described = session.get_modelmeta().custom_metadata_map["shardline"]
        return json.loads(described), lambda pixels: dict(
            zip(names, session.run(names, {"pixels": pixels}), strict=True)
        )

    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(path)
    interpreter.allocate_tensors()

    def network(pixels):
        (given,) = interpreter.get_input_details()
        interpreter.set_tensor(given["index"], pixels.astype(given["dtype"]))
        interpreter.invoke()
        return {
            o["name"]: interpreter.get_tensor(o["index"]) for o in interpreter.get_output_details()
        }

    return json.loads(zipfile.ZipFile(path).read("description.json")), network


def pixels_of(path, description):
    """For ordinary 8-bit files. Shardline also applies colour profiles, and compresses again."""
    preprocessing, resize_mode = description["preprocessing"], description["framing"]
    upright = ImageOps.exif_transpose(Image.open(path)).convert("RGBA")
    behind = Image.new("RGBA", upright.size, (preprocessing["background"],) * 3)
    image = Image.alpha_composite(behind, upright).convert("RGB")
    scale = min(1, preprocessing["short_side"] / min(image.size))
    image = image.resize([round(length * scale) for length in image.size], Image.BILINEAR)
    if resize_mode["view"] == "centre":
        kept = min(resize_mode["side"], *image.size)
        left, top = ((length - kept) // 2 for length in image.size)
        image = image.crop((left, top, left + kept, top + kept))
    method = Image.BICUBIC if resize_mode.get("is_sharp") else Image.BILINEAR
    return np.float32(image.resize((resize_mode["side"],) * 2, method))[None]


def answer(outputs, description):
    probabilities, classes = outputs["probabilities"][0], np.array(description["classes"])
    if description["task"] == "multi_label":
        applies = probabilities >= np.array(description["thresholds"] or 0.5)
        confidence = np.where(applies, probabilities, 1 - probabilities).prod()
    else:
        applies, confidence = [probabilities.argmax()], probabilities.max()
    least, most = description["least_confidence"], description["most_distance"] or np.inf
    is_unsure = least is None or confidence < least
    needs_review, more = is_unsure or outputs["distance"][0] > most, {}
    if rule := description.get("inspection"):  # The model has a normal class.
        more["anomaly_score"] = score = outputs["anomaly_score"].item()
        if classes[applies][0] == rule["normal"]:
            needs_review = score > rule["threshold"] or (rule["needs_confidence"] and is_unsure)
        elif not rule["knows_defects"]:
            needs_review = True
    for target in description.get("watches", ()):
        if "least_score" in target:
            is_likely = score > min(target["least_score"], rule["threshold"])
        else:
            summed = probabilities[np.isin(classes, target["classes"])].sum()
            is_likely = summed >= target["least_probability"]
        needs_review |= is_likely and not np.isin(classes[applies], target["classes"]).any()
    return {"labels": classes[applies].tolist(), "needs_review": bool(needs_review), **more}


if __name__ == "__main__":
    description, network = load(sys.argv[1])
    for path in sys.argv[2:]:
        outputs = network(pixels_of(path, description))
        print(json.dumps({"source": path, **answer(outputs, description)}))
