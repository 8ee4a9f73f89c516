"""profile: measure whether training waits for data, and which setting would help."""

import math
import statistics
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from shardline import storage
from shardline.base import machine, progress
from shardline.base.errors import InputError
from shardline.datasets import dataset as datasets
from shardline.recipes import hardware
from shardline.recipes import recipe as recipes
from shardline.records.answers import Profile, Stage, TrialRate
from shardline.settings import Settings
from shardline.training import engines

Candidate = TypeVar("Candidate")

INPUT_BOUND = 0.2
"""Training counts as input-bound if at least this share of its time is spent on input."""
GAIN = 1.1
"""The speed-up that a setting needs to be recommended. A smaller one could be noise."""


def profile(
    root: str,
    settings: Settings,
    dataset_id: str | None = None,
    seconds: float = 2.0,
    trace: str | None = None,
) -> Profile:
    """Measures the input pipeline and the training step, and recommends faster settings.

    Each measurement takes `seconds`. With `trace`, a profiler trace is written to that
    folder. No model is stored.
    """
    dataset, train = datasets.load(root, dataset_id), settings.train
    if hardware.cluster().hosts > 1:
        raise InputError("profile measures one host. Unset TF_CONFIG.")
    progress.begin("profile")
    devices = engines.connect(train)
    from shardline.training import feed as feeds
    from shardline.training import streams
    from shardline.training.bench import ThroughputBench, Trial
    from shardline.training.fit import explaining_errors
    from shardline.training.trainer import Trainer

    choice = recipes.choose_model(dataset, settings, devices.hardware, afresh=False)
    planned = recipes.for_dataset(dataset, settings, devices.hardware, choice)
    recipes.check_batch(planned.batch_size, devices.hardware.replicas, dataset.count("train"))
    sizes = feeds.cache_sizes(dataset, 1, planned.side)
    frozen = planned.mode == "frozen"
    cores = machine.cores()
    measured: dict[Trial, list[float]] = {}

    def measure(trial: Trial) -> float:
        measured.setdefault(trial, []).append(bench.training(trial))
        progress.say(f"Tried {', '.join(f'{k}={v}' for k, v in trial._asdict().items())}.")
        return measured[trial][-1]

    with explaining_errors(root):
        bench = ThroughputBench(
            Trainer(dataset, settings, planned, "profile", devices=devices), seconds
        )
        cache = "none" if frozen else streams.resolve_cache(train.cache, sizes)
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
            "cache": [] if frozen else streams.fitting_caches(sizes),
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
            best, rate = pick_fastest(best, rate, others, measure, ceiling)
        if trace:
            with storage.staging(trace) as scratch:
                bench.trace(current, str(scratch))
                storage.publish(scratch, trace)

    share = input_share(feed, step, together)
    stages = stage_shares(read, decoded, feed, uncached, cache)
    input_bound = share >= INPUT_BOUND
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


def input_share(feed: float, step: float, together: float) -> float:
    """Returns the share of training time spent waiting for input.

    The arguments are images per second: of the input pipeline alone, the step alone, and both. The
    share is capped at what it would be if the two never overlapped, since more is noise.
    """
    return max(0.0, min(1 - together / step, step / (feed + step)))


def stage_shares(
    read: float, decoded: float, feed: float, uncached: float, cache: str
) -> dict[Stage, float]:
    """Returns the share of the input pipeline's time spent reading, decoding and augmenting.

    The rates are images per second. `read` is for reading alone, `decoded` adds decoding, and
    `uncached` adds augmentation. `feed` is for the whole input pipeline with `cache`.
    """
    if cache == "pixels":
        return {"read": 0.0, "decode": 0.0, "augment": 1.0}
    reading = min(1 / read, 1 / feed) if cache == "none" else 0.0
    augmenting = max(0.0, 1 / uncached - 1 / decoded)
    seconds: dict[Stage, float] = {
        "read": reading,
        "decode": max(0.0, 1 / feed - reading - augmenting),
        "augment": augmenting,
    }
    return {stage: spent / sum(seconds.values()) for stage, spent in seconds.items()}


def pick_fastest(
    best: Candidate,
    rate: float,
    others: Iterable[Candidate],
    measure: Callable[[Candidate], float],
    ceiling: float = math.inf,
) -> tuple[Candidate, float]:
    """Returns the fastest of `best` and `others`, and its rate. `rate` is the rate of `best`.

    Another candidate takes over only if it wins clearly, and wins again when both are measured once
    more. A first measurement above `ceiling` counts as `ceiling`, since the excess is noise.
    """
    for other in others:
        if min(measure(other), ceiling) > GAIN * rate:
            rate, again = measure(best), measure(other)
            if again > GAIN * rate:
                best, rate = other, again
    return best, rate
