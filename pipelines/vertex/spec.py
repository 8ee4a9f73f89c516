"""The pipeline for Vertex AI, with retries, exit handlers, and a CustomJob for training."""

import contextlib
import dataclasses
import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

from google_cloud_pipeline_components.v1.custom_job import create_custom_training_job_from_component
from google_cloud_pipeline_components.v1.vertex_notification_email import VertexNotificationEmailOp
from kfp import dsl
from typing_extensions import override

from shardline.pipelines import dag
from shardline.pipelines.request import Request
from shardline.pipelines.vertex import checks
from shardline.recipes import recipe as recipes
from shardline.settings import parsing

_PIPELINE_ACCOUNT = "{{$.pipeline_service_account}}"


class Platform(dag.Platform):
    """Turns steps into tasks on Vertex AI."""

    @override
    def task(self, step: str, **arguments: Any) -> Any:
        size = self.settings.resources.for_step(step)
        if step == "train":
            task = self._custom_job(step, **arguments, fail_later=True)
        elif size.disk_gb != "auto":  # Only a CustomJob can set its disk size.
            task = self._custom_job(step, **arguments)
        else:
            task = super().task(step, **arguments)
            if size.cpu != "auto":  # Vertex AI chooses a machine by the limits alone.
                task.set_cpu_limit(str(math.ceil(size.cpu)))
            if size.memory_gb != "auto":
                task.set_memory_limit(f"{math.ceil(size.memory_gb)}G")
        # Steps reuse what an earlier attempt committed, so a retry costs only what was lost.
        return task.set_retry(self.settings.vertex.retries, "60s").set_display_name(step)

    def _custom_job(self, step: str, **arguments: Any) -> Any:
        vertex, machine = self.settings.vertex, checks.machine_for(step, self.settings)
        disk = self.settings.resources.for_step(step).disk_gb
        wrapped = create_custom_training_job_from_component(
            self.component(step),
            display_name=f"{vertex.name}-{step}",
            timeout=f"{round(vertex.timeout_hours * 3600)}s",
            strategy="SPOT" if vertex.spot and step == "train" else "STANDARD",
            boot_disk_size_gb=100 if disk == "auto" else disk,
            network=vertex.network,
            encryption_spec_key_name=vertex.encryption_key,
            labels=vertex.labels,
            reserved_ip_ranges=[],
            psc_interface_config={},
        )
        # The wrapper has no argument for a topology, which v5e requires.
        # Edit the default instead of passing the pool: a constant's placeholders may stay unfilled.
        (pool,) = wrapped.component_spec.inputs["worker_pool_specs"].default
        pool["machine_spec"] = machine
        task = wrapped(
            # Without an account it would run as a service agent, which cannot read the root.
            service_account=vertex.service_account or _PIPELINE_ACCOUNT,
            project=vertex.project,
            location=vertex.region,
            **arguments,
        )
        return task.set_caching_options(False)

    @override
    def exit_handler(self, **run: Any) -> contextlib.AbstractContextManager[Any]:
        handler: contextlib.AbstractContextManager[Any] = dsl.ExitHandler(
            super().task("record_ending", **run), name="recorded"
        )
        return handler

    @override
    def pipeline(self, function: Callable[..., None]) -> Any:
        steps, emails = super().pipeline(function), self.settings.vertex.emails
        if not emails:
            return steps

        # Exit handlers do not nest within one pipeline, so the second gets one of its own.
        @functools.wraps(function)
        def mailing(*values: Any) -> None:
            mail = VertexNotificationEmailOp(recipients=emails).set_caching_options(False)
            with dsl.ExitHandler(mail, name="mailed"):
                arguments = dict(zip(inspect.signature(function).parameters, values, strict=True))
                steps(**arguments).set_caching_options(False)

        return dsl.pipeline(mailing, name=f"{self.settings.vertex.name}-with-mail")


def build(request: Request) -> Any:
    """Checks the request, and returns the pipeline for Vertex AI."""
    settings = parsing.build(request.settings.changed(), {"vertex.enabled": True})
    settings = recipes.without_idle_accelerator(settings)
    checks.check(dataclasses.replace(request, settings=settings))
    return dag.build(Platform(settings), request.source, request.root)
