"""The exit handler's component."""

from kfp.dsl import PipelineTaskFinalStatus

from shardline.components.image import component


@component
def record_ending(
    root: str, status: PipelineTaskFinalStatus, run_id: str = "", job: str = "", job_name: str = ""
) -> None:
    """Puts a failure in the history when the step that failed could not.

    Args:
        root: Where Shardline keeps datasets, models and history.
        status: How the pipeline ended; KFP supplies it.
        run_id: As given to the scan step.
        job: As given to the scan step.
        job_name: As given to the scan step.
    """
    from shardline import component_api

    component_api.record_ending(root, status, run_id, job, job_name)
