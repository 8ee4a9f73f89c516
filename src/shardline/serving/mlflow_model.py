"""Lets `mlflow.pyfunc.load_model` run a model that Shardline has logged."""

from typing import Any

from shardline.serving.classifier import Classifier


class _Model:
    def __init__(self, classifier: Classifier) -> None:
        self._classifier = classifier

    def predict(self, model_input: Any) -> Any:
        """Returns a DataFrame of predictions. Of a DataFrame, the first column has the images."""
        images = model_input.iloc[:, 0] if hasattr(model_input, "columns") else model_input
        return self._classifier.predict(images).to_pandas()


def _load_pyfunc(path: str) -> _Model:
    """Loads the model's folder. MLflow looks for a function of this name."""
    return _Model(Classifier.load(path))
