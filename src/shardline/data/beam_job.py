"""The Beam pipeline. Its graph is the same for ten images and for ten million."""

import dataclasses
import math
from collections.abc import Iterable

import apache_beam as beam
from apache_beam.options.pipeline_options import PipelineOptions

from shardline import machine
from shardline.config import Settings
from shardline.data import worker

_THREADS_PER_PROCESS = 8
"""The codecs release the GIL, but the Python between them does not."""


def _numbers(count: int) -> Iterable[int]:
    return range(count)


def expand(pipeline: beam.Pipeline, job: worker.Job) -> None:
    _ = (
        pipeline
        | "Count tasks" >> beam.Create([job.tasks])
        | "List tasks" >> beam.FlatMap(_numbers)
        | "Spread tasks" >> beam.Reshuffle()
        | "Write shards" >> beam.Map(worker.run_task, job)
    )


def run(job: worker.Job, settings: Settings) -> None:
    processes = min(job.tasks, math.ceil(machine.cores() / _THREADS_PER_PROCESS))
    job = dataclasses.replace(job, threads=math.ceil(machine.cores() / processes))
    # DirectRunner would try to download the Prism binary.
    flags = ["--runner=FnApiRunner"]
    if processes > 1:
        flags += [f"--direct_num_workers={processes}", "--direct_running_mode=multi_processing"]
    pipeline = beam.Pipeline(options=PipelineOptions([*flags, *settings.beam.options]))
    expand(pipeline, job)
    pipeline.run().wait_until_finish()
