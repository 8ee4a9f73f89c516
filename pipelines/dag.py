"""The pipeline: scan, and if anything changed, shard, train, evaluate and promote."""

from pathlib import Path
from typing import Any

from kfp import compiler, dsl

from shardline import components, config_input, storage
from shardline.config import Settings

NAME = "shardline"
STEPS = ("scan", "shard", "train", "evaluate", "promote")


def build(configured: Settings, source: str = "", root: str = "") -> Any:
    """The pipeline, with these values as the defaults of its parameters."""
    typed, others = config_input.to_parameters(configured)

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
        scan = components.scan(
            source=source,
            root=root,
            settings=settings,
            run_id=run_id,
            job_name=dsl.PIPELINE_JOB_NAME_PLACEHOLDER,
            force=force,
            model_name=model_name,
            image_size=image_size,
            epochs=epochs,
            batch_size=batch_size,
            learning_rate=learning_rate,
        )
        # kfp.local silently skips a branch on a named output, so this is scan's return value.
        with dsl.If(scan.output != "", name="changed"):
            run = {"root": root, "run_id": scan.output}
            shard = components.shard(**run)
            dataset = shard.outputs["dataset"]
            train = components.train(**run, dataset=dataset)
            evaluate = components.evaluate(**run, dataset=dataset, model=train.outputs["model"])
            promote = components.promote(**run, evaluation=evaluate.outputs["evaluation"])
        # KFP's cache keys on URIs: it would see neither new images nor a new champion.
        for task in (scan, shard, train, evaluate, promote):
            task.set_caching_options(False)

    return dsl.pipeline(pipeline, name=NAME)


def write(compilable: Any, path: str) -> None:
    """Compiles a pipeline or a component."""
    folder, _, name = path.rpartition("/")
    with storage.staging(folder) as scratch:
        staged = Path(scratch, "spec.json" if name.endswith(".json") else "spec.yaml")
        compiler.Compiler().compile(compilable, str(staged))
        storage.publish(staged, path)


def write_components(folder: str) -> list[str]:
    paths = [storage.join(folder, f"{name}.yaml") for name in STEPS]
    for name, path in zip(STEPS, paths, strict=True):
        write(getattr(components, name), path)
    return paths
