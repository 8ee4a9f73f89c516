"""profile: is training waiting for data, and which setting would help?"""

import math
import statistics
from typing import Any

from shardline import machine, progress, storage
from shardline.datasets import dataset as datasets
from shardline.errors import InputError
from shardline.profiling import diagnosis
from shardline.records.answers import Profile, TrialRate
from shardline.settings import Settings
from shardline.training import choosing, hardware, recipe


def profile(
    root: str,
    settings: Settings,
    dataset_id: str | None = None,
    seconds: float = 2.0,
    trace: str | None = None,
) -> Profile:
    """Times the feed and the step, for `seconds` at a time. It stores no model."""
    dataset, train = datasets.load(root, dataset_id), settings.train
    if hardware.cluster().hosts > 1:
        raise InputError("profile measures one host. Unset TF_CONFIG.")
    progress.begin("profile")
    hardware.prepare_environment(train)
    from shardline.feed import caching, images
    from shardline.profiling.bench import Bench, Trial
    from shardline.training import strategies
    from shardline.training.failures import explaining_errors
    from shardline.training.trainer import Trainer

    devices = strategies.connect(train)
    choice = choosing.choose(dataset, settings, devices.hardware, afresh=False)
    planned = recipe.for_dataset(dataset, settings, devices.hardware, choice)
    recipe.check_batch(planned.batch_size, devices.hardware.replicas, dataset.count("train"))
    sizes, frozen, cores = (
        images.sizes(dataset, 1, planned.side),
        planned.mode == "frozen",
        machine.cores(),
    )
    measured: dict[Trial, list[float]] = {}

    def measure(trial: Trial) -> float:
        measured.setdefault(trial, []).append(bench.training(trial))
        progress.say(f"Tried {', '.join(f'{k}={v}' for k, v in trial._asdict().items())}.")
        return measured[trial][-1]

    with explaining_errors(root):
        bench = Bench(Trainer(dataset, settings, planned, devices, "profile"), seconds)
        cache = "none" if frozen else caching.resolve(train.cache, sizes)
        threads = 2 * cores if train.parallelism == "auto" else train.parallelism
        steps = train.steps_per_execution
        automatic = bench.automatic_steps(Trial(cache, threads, 1))
        current = Trial(cache, threads, automatic if steps == "auto" else steps)
        read, decoded = bench.reading(), bench.feeding("none", threads, augment=False)
        uncached = bench.feeding("none", threads)
        feed = uncached if cache == "none" else bench.feeding(cache, threads)
        step, together = bench.stepping(current), measure(current)

        # A frozen backbone sees each image once, so no cache can help it.
        choices: dict[str, list[Any]] = {
            "cache": [] if frozen else caching.fitting(sizes),
            "parallelism": [2 * cores, cores, 4 * cores],
            "steps_per_execution": [automatic, min(4 * automatic, bench.steps_per_epoch), 1],
        }
        best, rate = current, together
        for key, values in choices.items():
            others = [
                best._replace(**{key: v}) for v in dict.fromkeys(values) if v != getattr(best, key)
            ]
            # No feed can make training faster than the step alone.
            ceiling = math.inf if key == "steps_per_execution" else step
            best, rate = diagnosis.better(best, rate, others, measure, ceiling)
        if trace:
            with storage.staging(trace) as scratch:
                bench.trace(current, str(scratch))
                storage.publish(scratch, trace)

    share = diagnosis.input_share(feed, step, together)
    stages = diagnosis.stage_shares(read, decoded, feed, uncached, cache)
    input_bound = share >= diagnosis.INPUT_BOUND
    return Profile(
        dataset=dataset.id,
        model=planned.model,
        mode=planned.mode,
        batch_size=planned.batch_size,
        verdict="input-bound" if input_bound else "compute-bound",
        input_bound=round(share, 2),
        bottleneck=max(stages, key=stages.__getitem__) if input_bound else None,
        stages=stages,
        images_per_second={
            "read": read,
            "read and decode": decoded,
            "read, decode and augment": uncached,
            "feed alone": feed,
            "step alone": step,
            "together": together,
        },
        trials=[
            TrialRate(**t._asdict(), images_per_second=statistics.median(r))
            for t, r in measured.items()
        ],
        recommended={
            f"train.{k}": v for k, v in best._asdict().items() if v != getattr(current, k)
        },
        speedup=1.0 if best == current else rate / statistics.median(measured[current]),
        trace=trace,
    )
