"""A model as one LiteRT or ONNX file, which holds its description too."""

import io
import zipfile
from collections.abc import Callable
from typing import Any

import numpy as np
from typing_extensions import override

from shardline.errors import require_extra
from shardline.imaging import framing
from shardline.imaging.colour import Pixels
from shardline.models.interpreters import Interpreters
from shardline.records.exports import Description
from shardline.registry.features import Vectors
from shardline.registry.models import DESCRIPTION_FILE
from shardline.serving.runtime import Output, Runtime

_ONNX_KEY = "shardline"


class SingleFile(Runtime):
    """`network` gives the outputs for one image's pixels."""

    def __init__(
        self, description: Description, network: Callable[[Pixels], dict[str, Vectors]]
    ) -> None:
        super().__init__(description)
        self._network = network

    @override
    def answer(self, stored: bytes) -> Output:
        return self._output(self._outputs(stored))

    @override
    def features(self, stored: bytes) -> Vectors:
        return self._outputs(stored)["features"]

    def _outputs(self, stored: bytes) -> dict[str, Vectors]:
        return self._network(framing.model_input(stored, self.description.framing))


def described_litert(content: bytes, description: Description) -> bytes:
    """LiteRT's own way to attach files is a zip archive at the end."""
    file = io.BytesIO(content)
    with zipfile.ZipFile(file, "a") as archive:
        archive.writestr(zipfile.ZipInfo(DESCRIPTION_FILE), description.model_dump_json(indent=1))
        archive.writestr(zipfile.ZipInfo("labels.txt"), "\n".join(description.classes) + "\n")
    return file.getvalue()


def described_onnx(model: Any, description: Description) -> bytes:
    """`model` is an `onnx.ModelProto`."""
    model.metadata_props.add(key=_ONNX_KEY, value=description.model_dump_json())
    return bytes(model.SerializeToString())


def load(content: bytes) -> SingleFile:
    """Either format, told by the content."""
    if content[4:8] == b"TFL3":
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            description = Description.model_validate_json(archive.read(DESCRIPTION_FILE))
        return SingleFile(description, Interpreters(content))
    if _ONNX_KEY.encode() not in content:
        raise ValueError("it is neither a LiteRT nor an ONNX file that `shardline export` wrote")
    require_extra("onnx", "onnxruntime")
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]

    def network(pixels: Pixels) -> dict[str, Vectors]:
        results = session.run(names, {"pixels": pixels[None].astype(np.float32)})
        return {name: result[0] for name, result in zip(names, results, strict=True)}

    described = session.get_modelmeta().custom_metadata_map[_ONNX_KEY]
    return SingleFile(Description.model_validate_json(described), network)
