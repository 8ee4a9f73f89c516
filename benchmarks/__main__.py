"""Runs the benchmarks, and prints their tables as Markdown."""

import argparse
import os
from pathlib import Path

from benchmarks import (
    accuracy,
    application,
    auditing,
    checks,
    commands,
    confidence,
    erasing,
    feedback,
    feeding,
    first_day,
    hard_images,
    inspection,
    installing,
    labelling,
    promotions,
    serving,
    sharding,
    short_runs,
    small_model,
)
from benchmarks.harness import TRAINING_FLAGS, Setup

SECTIONS = {
    section.__name__: section
    for section in (
        *(
            short_runs.start_up,
            short_runs.bucket_scan,
            short_runs.unchanged_run,
            installing.installs,
        ),
        *(sharding.flowers, sharding.phone, sharding.incremental),
        *(feeding.feed, feeding.remote, feeding.stores, feeding.steps),
        *(sharding.scale, sharding.planning, checks.verdicts, checks.memory_cap),
        *(accuracy.five_folds, accuracy.agreement, accuracy.peers, accuracy.fastai),
        *(serving.routes, serving.server, serving.bulk, serving.drift, accuracy.backbone),
        *(first_day.names_alone, first_day.five_labels, first_day.unlabelled, first_day.parity),
        *(
            commands.every_command,
            commands.without_images,
            commands.against_last_release,
            commands.beside_predict,
            commands.onnx_export,
            commands.fewer_tokens,
        ),
        *(accuracy.top_up, accuracy.top_up_of_last_release),
        *(accuracy.solver, auditing.wrong_labels, auditing.audit_cost, auditing.review),
        *(hard_images.tiles, hard_images.tiles_fine_tuned, hard_images.tiles_timm),
        *(hard_images.heat_maps, hard_images.scratch, hard_images.engines),
        *(
            inspection.more_defects,
            inspection.unseen_defects,
            inspection.unclean,
            inspection.lighting,
        ),
        *(inspection.anomalib, inspection.new_kinds),
        *(small_model.small_flowers, small_model.small_clothing, small_model.small_timm),
        *(small_model.small_unlabelled, labelling.queue, labelling.similar, labelling.long_queue),
        *(application.application, application.words, erasing.forget_one, erasing.daily_runs),
        *(feedback.feedback_digits, feedback.feedback_photos, feedback.feedback_cost),
        *(auditing.audit_scale, promotions.a_year, confidence.confidence),
    )
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("sections", nargs="*", help=f"some of {', '.join(SECTIONS)}; all by default")
parser.add_argument("--rounds", type=int, default=5)
parser.add_argument("--work", type=Path, default=Path("build/benchmarks"), help="needs 12 GB")
parser.add_argument("--backbone", help="a model.name, in place of the automatic choice")
arguments = parser.parse_args()
if arguments.backbone:
    TRAINING_FLAGS.append(f"--set=model.name={arguments.backbone}")
if unknown := set(arguments.sections) - SECTIONS.keys():
    parser.error(f"unknown sections: {', '.join(unknown)}")
if not (data := os.environ.get("SHARDLINE_TEST_DATA")):
    parser.error("set SHARDLINE_TEST_DATA to the folder of real images; see docs/development.md")
arguments.work.mkdir(parents=True, exist_ok=True)
for name in arguments.sections or SECTIONS:
    SECTIONS[name](Setup(Path(data).resolve(), arguments.work.resolve(), arguments.rounds))
