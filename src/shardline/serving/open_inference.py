"""The Open Inference Protocol over REST, which is KServe's v2 and Triton's."""

import json
from collections.abc import Collection
from typing import Any

import numpy as np
from starlette.responses import JSONResponse, Response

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
) -> Response:
    """Builds the reply, with the output tensors that the request names, or else with all.

    Those that it wants as binary data follow the JSON. For a multi-label model, each element of the
    output `labels` is a list in JSON.
    """
    offered = _outputs(classifier) | {"id": ("BYTES", "")}
    usual = [key for key in offered if key != "id" or any("id" in row for row in rows)]
    outputs, raw = [], []
    for key, is_binary in _wanted(asked, usual, offered):
        datatype, blank = offered[key]
        shape = [len(rows), len(classifier.classes)] if key == "probabilities" else [len(rows)]
        values = np.full(shape, blank, object)
        for at, row in enumerate(rows):
            if key in row:
                values[at] = json.dumps(row[key]) if key == "labels" else row[key]
        content: dict[str, object] = {"data": values.ravel().tolist()}
        if is_binary:
            raw.append(_as_binary(values.ravel().tolist(), datatype))
            content = {"parameters": {"binary_data_size": len(raw[-1])}}
        outputs.append({"name": key, "datatype": datatype, "shape": shape, **content})
    answered = {"model_name": name, "model_version": classifier.id, "outputs": outputs}
    head = JSONResponse(answered | ({"id": asked["id"]} if "id" in asked else {}))
    if not raw:
        return head
    length = {LENGTH_HEADER: str(len(head.body))}
    return Response(b"".join([head.body, *raw]), 200, length, "application/octet-stream")


def _wanted(
    asked: dict[str, Any], usual: list[str], offered: Collection[str]
) -> list[tuple[str, bool]]:
    """Returns the name of each output to send, and whether to send it as binary data."""
    try:
        by_default = asked.get("parameters", {}).get("binary_data_output", False)
        named = asked.get("outputs") or [{"name": key} for key in usual]
        wanted = [
            (o["name"], o.get("parameters", {}).get("binary_data", by_default)) for o in named
        ]
        if all(key in offered for key, _ in wanted):
            return wanted
    except (AttributeError, LookupError, TypeError):
        pass
    raise Refusal(400, f"Expected each of `outputs` to have one of the names {', '.join(usual)}.")


def _as_binary(values: list[Any], datatype: str) -> bytes:
    if datatype == "BYTES":
        return b"".join(len(data).to_bytes(4, "little") + data for data in map(str.encode, values))
    return np.array(values, "<f4" if datatype == "FP32" else bool).tobytes()


def config(name: str, classifier: Classifier) -> dict[str, object]:
    """Returns `metadata` as Triton's model configuration, which its clients and tools ask for."""

    def tensors(described: Any) -> list[dict[str, object]]:
        return [
            {
                "name": one["name"],
                "data_type": f"TYPE_{one['datatype']}".replace("BYTES", "STRING"),
                "dims": one["shape"],
            }
            for one in described
        ]

    about = metadata(name, classifier)
    inputs_and_outputs = {"input": tensors(about["inputs"]), "output": tensors(about["outputs"])}
    return {"name": name, "platform": about["platform"], "max_batch_size": 0, **inputs_and_outputs}


def metadata(name: str, classifier: Classifier) -> dict[str, object]:
    """Returns the model's metadata: the names, types and shapes of its inputs and outputs."""
    width = [len(classifier.classes)]
    outputs = [
        {"name": key, "datatype": kind, "shape": [-1, *(width if key == "probabilities" else [])]}
        for key, (kind, _) in _outputs(classifier).items()
    ]
    about = {"name": name, "versions": [classifier.id], "platform": "shardline"}
    return {**about, "inputs": [_INPUT], "outputs": outputs}


def _outputs(classifier: Classifier) -> dict[str, tuple[str, object]]:
    has_lists = classifier.runtime.task.is_multi_label
    outputs = _OUTPUTS | ({"labels": ("BYTES", "[]")} if has_lists else {})
    if classifier.runtime.description.inspection:  # An unreadable image must not look good.
        outputs["anomaly_score"] = "FP32", float(np.finfo(np.float32).max)
    return outputs
