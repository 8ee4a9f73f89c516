"""The Open Inference Protocol over REST, which is KServe's v2 and Triton's."""

import json
from typing import Any

import numpy as np

from shardline.serving import protocol
from shardline.serving.classifier import Classifier
from shardline.serving.protocol import Refusal, Upload

LENGTH_HEADER = "inference-header-content-length"
"""The header that gives the length of the body's JSON part. The raw images follow that part."""

_INPUT = {"name": "image_bytes", "datatype": "BYTES", "shape": [-1]}
# Each output's datatype, and its value for an image that could not be read.
_OUTPUTS: dict[str, tuple[str, object]] = {
    "label": ("BYTES", ""),
    "probability": ("FP32", 0.0),
    "probabilities": ("FP32", 0.0),
    "needs_review": ("BOOL", True),
    "reason": ("BYTES", ""),
    "error": ("BYTES", ""),
}


def question(body: bytes, json_length: str | None) -> tuple[list[Upload], dict[str, Any]]:
    """Parses an inference request. Returns the images of its one input, and its JSON."""
    try:
        end = int(json_length or len(body))
        document = json.loads(body[:end])
        (given,) = document["inputs"]
        if given["datatype"] != "BYTES":
            raise ValueError(f"its datatype is {given['datatype']}")
        if "data" in given:
            images = [
                protocol.upload({"b64": item}) for item in np.ravel(np.array(given["data"], object))
            ]
        else:
            images = _each_after_its_length(body[end:])
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        expected = "one input of BYTES, each a whole image file, in base64 if it is in JSON"
        raise Refusal(400, f"Expected {expected}: {error}") from None
    protocol.require_count(len(images))
    return images, document


def _each_after_its_length(data: bytes) -> list[Upload]:
    images: list[Upload] = []
    at = 0
    while at < len(data) and len(images) <= protocol.MOST_IMAGES:
        size = int.from_bytes(data[at : at + 4], "little")
        images.append(Upload(data[at + 4 : at + 4 + size]))
        at += 4 + size
    return images


def reply(
    name: str, classifier: Classifier, asked: dict[str, Any], rows: list[dict[str, object]]
) -> dict[str, object]:
    """Builds the reply, with an output tensor for each of the protocol's keys of the rows.

    For a multi-label model, each element of the output `labels` is a list in JSON.
    """
    outputs = []
    captured = {"id": ("BYTES", "")} if any("id" in row for row in rows) else {}
    for key, (datatype, blank) in (_outputs(classifier) | captured).items():
        shape = [len(rows), len(classifier.classes)] if key == "probabilities" else [len(rows)]
        values = np.full(shape, blank, object)
        for at, row in enumerate(rows):
            if key in row:
                values[at] = json.dumps(row[key]) if key == "labels" else row[key]
        data = values.ravel().tolist()
        outputs.append({"name": key, "datatype": datatype, "shape": shape, "data": data})
    answered = {"model_name": name, "model_version": classifier.id, "outputs": outputs}
    return answered | ({"id": asked["id"]} if "id" in asked else {})


def metadata(name: str, classifier: Classifier) -> dict[str, object]:
    """Returns the model's metadata: the names, types and shapes of its inputs and outputs."""
    width = [len(classifier.classes)]
    outputs = [
        {"name": key, "datatype": kind, "shape": [-1, *(width if key == "probabilities" else [])]}
        for key, (kind, _) in _outputs(classifier).items()
    ]
    return {"name": name, "platform": "shardline", "inputs": [_INPUT], "outputs": outputs}


def _outputs(classifier: Classifier) -> dict[str, tuple[str, object]]:
    has_lists = classifier.runtime.task.is_multi_label
    outputs = _OUTPUTS | ({"labels": ("BYTES", "[]")} if has_lists else {})
    if classifier.runtime.description.inspection:  # An unreadable image must not look good.
        outputs["anomaly_score"] = "FP32", float(np.finfo(np.float32).max)
    return outputs
