"""The exit handler's component."""

from kfp.dsl import PipelineTaskFinalStatus

from shardline.components.image import component


@component
def record_ending(
    root: str, status: PipelineTaskFinalStatus, run_id: str = "", job: str = ""
) -> None:
    """Puts a failure in the history when the step that failed could not.

    Args:
        root: Where Shardline keeps datasets, models and history.
        status: How the pipeline ended; KFP supplies it.
        run_id: As given to the scan step.
        job: As given to the scan step.
    """
    from shardline import storage
    from shardline.registry import history, runs

    message = f"The pipeline ended {status.state} with no result. {status.error_message or ''}"
    history.record_failure(storage.absolute(root), run_id or runs.id_for(job), message.strip())
