"""The notebook for Colab and Kaggle, in a real kernel, on CPU devices."""

from pathlib import Path

import nbclient
import nbformat
import pytest

from tests import helpers

NOTEBOOK = Path(__file__).parents[2] / "examples/free_tpu.ipynb"


@pytest.mark.slow
def test_it_fine_tunes_with_jax_and_shows_the_report(source, tmp_path, tiny_dinov2, monkeypatch):
    settings = {"train.accelerator": "cpu", "train.engine": "jax", "train.replicas": 2}
    settings |= {"model.weights": tiny_dinov2["model.weights"], "data.image_size": 28}
    settings |= {"train.epochs": 1, "train.batch_size": 8, "data.test": 0.25}
    monkeypatch.setenv("NOTEBOOK_SETTINGS", " ".join(helpers.flags(settings)))
    monkeypatch.setenv("NOTEBOOK_SOURCE", str(source))
    notebook = nbformat.read(NOTEBOOK, 4)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    nbclient.NotebookClient(notebook, timeout=600).execute(cwd=str(tmp_path))

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    printed = "".join(output.get("text", "") for output in outputs)
    assert "Passed" in printed
    assert "steps with jax, on 2 devices" in printed
    assert "the run ended promoted" in printed
    (frame,) = (output["data"]["text/html"] for output in outputs if "data" in output)
    assert "&lt;table" in frame
    assert (tmp_path / "model.tflite").exists()
