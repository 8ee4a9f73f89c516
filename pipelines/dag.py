"""The pipeline: scan, and if anything changed, shard, train, evaluate and promote."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from kfp import compiler, dsl

from shardline import components, storage
from shardline.base import placeholders
from shardline.recipes import hardware
from shardline.records import outputs
from shardline.registry.journal import STEPS
from shardline.settings import Settings, parsing


class Platform:
    """Turns steps into KFP tasks. This base class suits kfp.local; other platforms subclass it."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    def component(self, step: str) -> Any:
        """Returns a step's component, on the container image that the settings give it."""
        images, kind = self.settings.images, hardware.image_kind(self.settings.train)
        image = getattr(images, kind) if step == "train" else ""
        return components.on_image(
            getattr(components, step), image or images.cpu or components.DEFAULT_IMAGE
        )

    def task(self, step: str, **arguments: Any) -> Any:
        """Adds a step to the pipeline that is being built, and returns its task."""
        # KFP's cache keys on URIs: it would see neither new images nor a new champion.
        return self.component(step)(**arguments).set_caching_options(False)

    def exit_handler(self, **run: Any) -> contextlib.AbstractContextManager[Any]:
        """Returns a context that surrounds all tasks. A subclass may return an exit handler."""
        return contextlib.nullcontext()

    def pipeline(self, function: Callable[..., None]) -> Any:
        """Turns the function that makes the tasks into the pipeline."""
        return dsl.pipeline(function, name=self.settings.vertex.name)


def build(platform: Platform, source: str = "", root: str = "") -> Any:
    """Returns the pipeline, with the settings, `source` and `root` as its parameters' defaults."""
    defaults: list[dict[str, Any]] = list(parsing.to_parameters(platform.settings))
    typed, others = placeholders.quote(defaults)
    source, root = placeholders.quote(source), placeholders.quote(root)

    def pipeline(
        source: str = source,
        root: str = root,
        force: bool = False,
        model_name: str = typed["model_name"],
        image_size: int = typed["image_size"],
        epochs: int = typed["epochs"],
        batch_size: int = typed["batch_size"],
        learning_rate: float = typed["learning_rate"],
        settings: dict[str, Any] = others,
        run_id: str = "",
    ) -> None:
        """Turns labelled images into a tested classifier, if anything has changed.

        Args:
            source: The labelled images.
            root: Where datasets, models and history are kept.
            force: Train even if nothing has changed.
            model_name: Overrides model.name, unless empty.
            image_size: Overrides data.image_size, unless 0.
            epochs: Overrides train.epochs, unless 0.
            batch_size: Overrides train.batch_size, unless 0.
            learning_rate: Overrides train.learning_rate, unless 0.
            settings: All other settings.
            run_id: A name for the run; the job's name by default.
        """
        job = {
            "job": dsl.PIPELINE_JOB_ID_PLACEHOLDER,
            "job_name": dsl.PIPELINE_JOB_NAME_PLACEHOLDER,
        }
        with platform.exit_handler(root=root, run_id=run_id, **job):
            scan = platform.task(
                "scan",
                source=source,
                root=root,
                settings=settings,
                run_id=run_id,
                force=force,
                model_name=model_name,
                image_size=image_size,
                epochs=epochs,
                batch_size=batch_size,
                learning_rate=learning_rate,
                **job,
            )
            # kfp.local silently skips a branch on a named output, so this is scan's return value.
            run = {"root": root, "run_id": scan.outputs["Output"]}
            with dsl.If(run["run_id"] != "", name="changed"):
                dataset = platform.task("shard", **run).outputs["dataset"]
                train = platform.task("train", **run, dataset=dataset, saved_model=False)
                model = train.outputs["model"]
                evaluate = platform.task("evaluate", **run, dataset=dataset, model=model)
                platform.task("promote", **run, evaluation=evaluate.outputs["evaluation"])

    return platform.pipeline(pipeline)


def write(compilable: Any, path: str) -> None:
    """Compiles a pipeline or a component to `path`: JSON if it ends in .json, otherwise YAML."""
    folder, _, name = path.rpartition("/")
    with storage.staging(folder) as scratch:
        staged = Path(scratch, "spec.json" if name.endswith(".json") else "spec.yaml")
        compiler.Compiler().compile(compilable, str(staged))
        outputs.publish(staged, path, "compile")


def component_files(folder: str) -> dict[str, str]:
    """Returns by name the path in `folder` to which each component is compiled on its own."""
    return {name: storage.join(folder, f"{name}.yaml") for name in (*STEPS, "predict", "drift")}
