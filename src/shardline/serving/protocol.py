"""TensorFlow Serving's REST protocol, which KServe's v1 and Vertex AI's containers share."""

import base64
import json
from typing import Any, NamedTuple

from shardline.inference.runtimes import Output
from shardline.serving import heat_maps
from shardline.serving.classifier import Classifier
from shardline.serving.inputs import from_base64
from shardline.table import filenames

MOST_IMAGES = 256
_PICTURE_SIDE = 512

_IMAGE_KEYS = ("image_bytes", "image", "content")
"""TensorFlow Serving's key for an image, the usual one, and AutoML's."""
_EXPECTED = 'expected {"image_bytes": {"b64": "..."}}; paths and URLs are never fetched'


class Refusal(Exception):
    """An error that rejects a whole request, with an HTTP status."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Upload(NamedTuple):
    """One image of a request."""

    data: bytes
    problem: str = ""
    name: str = ""


class Question(NamedTuple):
    """The images of a request, and whether it used the columnar form."""

    images: list[Upload]
    is_columnar: bool = False


def require_count(images: int) -> None:
    """Raises Refusal if a request has no images, or more than `MOST_IMAGES`."""
    if not images:
        raise Refusal(400, "The request holds no image.")
    if images > MOST_IMAGES:
        raise Refusal(413, f"{images:,} images are over the limit of {MOST_IMAGES} per request.")


def from_json(body: bytes) -> Question:
    """Parses a JSON request in the row form, `instances`, or the columnar form, `inputs`."""
    try:
        document = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise Refusal(400, f"The body is not JSON: {error}") from None
    if not isinstance(document, dict) or ("instances" in document) == ("inputs" in document):
        raise Refusal(400, 'The body needs either "instances" or "inputs".')
    if document.get("signature_name") not in (None, "", "serving_default"):
        raise Refusal(400, 'The only signature is "serving_default".')
    items = _unwrap(document.get("instances", document.get("inputs")))
    if not isinstance(items, list):
        raise Refusal(400, f"The images must be a list, and of each is {_EXPECTED}.")
    require_count(len(items))
    return Question([upload(_unwrap(item)) for item in items], "inputs" in document)


def _unwrap(value: Any) -> Any:
    keys = [key for key in _IMAGE_KEYS if key in value] if isinstance(value, dict) else []
    return value[keys[0]] if keys else value


def upload(item: Any) -> Upload:
    """Decodes one image of a JSON request. An invalid one gets a `problem` instead of data."""
    text = item.get("b64") if isinstance(item, dict) else item
    if not isinstance(text, str):
        return Upload(b"", _EXPECTED)
    if data := from_base64(text.encode(errors="replace")):
        return Upload(data)
    if not isinstance(item, dict):
        return Upload(b"", _EXPECTED)
    try:
        return Upload(base64.urlsafe_b64decode(text + "=="))  # It takes the standard alphabet too.
    except ValueError:
        return Upload(b"", "not base64")


def feedback(body: bytes, classifier: Classifier) -> tuple[str, list[str], str]:
    """Parses a feedback request into an earlier answer's id, its true labels, and the sender."""
    has_lists = classifier.runtime.task.is_multi_label
    try:
        given = json.loads(body)
        labels = given["labels"] if has_lists and "labels" in given else [given["label"]]
        id, who = given["id"], given.get("who", "feedback")
        if isinstance(labels, list) and all(isinstance(text, str) for text in (id, who, *labels)):
            return id, labels, filenames.printable(who)[:200]
    except (ValueError, LookupError, TypeError, RecursionError):
        pass
    example = '"labels": ["..."]' if has_lists else '"label": "..."'
    raise Refusal(400, f'Expected JSON such as {{"id": "...", {example}}}.')


def row(classifier: Classifier, image: Upload, output: Output | str) -> dict[str, object]:
    """Returns one image's row of a reply: the same outputs as the SavedModel's, or an `error`."""
    named = {"source": image.name} if image.name else {}
    answer = classifier.prediction("", output)
    if isinstance(output, str):
        return named | answer.model_dump(include={"error", "needs_review", "reason"})
    probabilities = output.probabilities
    return {
        **named,
        **answer.model_dump(
            include={"label", "probability", "labels", "needs_review", "anomaly_score"}
        ),
        "reason": output.review,
        "confidence": float(classifier.runtime.task.confidence(probabilities[None])[0]),
        "probabilities": probabilities.tolist(),
        "classes": classifier.classes,
        "model": classifier.id,
    }


def explained_row(classifier: Classifier, image: Upload) -> dict[str, object]:
    """Returns an image's `row`, plus a JPEG with the heat map drawn on it, and the map's peak."""
    output, why = classifier.explained(image.name, image.data, _PICTURE_SIDE)
    if not why.picture:
        return row(classifier, image, output)
    picture = {"b64": base64.b64encode(heat_maps.as_jpeg(why.picture)).decode()}
    return row(classifier, image, output) | {"peak": why.peak, "picture": picture}


def reply(asked: Question, rows: list[dict[str, object]]) -> dict[str, object]:
    """Builds the reply from the rows, in the request's form: rows or columns."""
    if not asked.is_columnar:
        return {"predictions": rows}
    names = dict.fromkeys(name for one in rows for name in one)
    return {"outputs": {name: [one.get(name) for one in rows] for name in names}}


def status(name: str, classifier: Classifier) -> dict[str, object]:
    """Returns the model's status, with the keys of both TensorFlow Serving and KServe."""
    version = {
        "version": "1",
        "state": "AVAILABLE",
        "status": {"error_code": "OK", "error_message": ""},
    }
    return {"name": name, "ready": True, "model": classifier.id, "model_version_status": [version]}


def metadata(name: str, classifier: Classifier) -> dict[str, object]:
    """Returns the model's metadata, including its classes, preprocessing and thresholds."""
    spec = {"name": name, "signature_name": "", "version": "1"}
    return {"model_spec": spec, "metadata": classifier.runtime.description.model_dump()}
