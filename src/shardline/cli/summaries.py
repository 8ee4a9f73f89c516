"""Prints the summary of each step. `run --verbose` prints these too."""

from shardline.cli.output import line, short_path
from shardline.evaluation import weaknesses
from shardline.pipelines.request import Submission
from shardline.records.answers import Overview
from shardline.records.datasets import Counts
from shardline.records.evaluations import AuditResult, Metrics
from shardline.records.runs import (
    EvaluateResult,
    ShardResult,
    SourceImages,
    TrainResult,
)

_FILES_SHOWN = 6


def dataset(result: ShardResult, notes: bool = True) -> None:
    """Prints a dataset's classes and splits, and how many files were written or left out."""
    counts = result.counts
    splits = ", ".join(f"{count:,} {name}" for name, count in result.splits.items())
    line("Dataset", f"{result.id}: {len(result.classes):,} classes; {splits}")
    line("", f"{_format_counts(counts)}; {result.decoded:,} decoded now")
    if result.unlabelled:
        line("", f"Unlabelled: {_format_counts(result.unlabelled)}")
    for file in result.skipped[:_FILES_SHOWN]:
        line("", f"{file.outcome} {file.path}: {file.reason}")
    if (more := counts.rejected + counts.duplicate - _FILES_SHOWN) > 0:
        line("", f"and {more:,} more, listed in {short_path(result.findings)}")
    decisions(result)
    for note in result.notes if notes else ():
        line("Note", note, "yellow")
    line("Data", short_path(result.report))


def _format_counts(counts: Counts) -> str:
    parts = " + ".join(f"{count:,} {name}" for name, count in counts if name != "found")
    return f"{counts.found:,} files = {parts}"


def decisions(result: ShardResult) -> None:
    """Prints how many images the review decisions added, relabelled or left out."""
    if result.decisions:
        kinds = (f"{n:,} {kind.replace('_', ' ')}" for kind, n in result.decisions if n)
        line("Decisions", ", ".join(kinds))


def dry_run(result: Overview) -> None:
    """Prints what `run --dry-run` found in the source."""
    from shardline.datasets import listing as listings

    for title, text in listings.overview_lines(result):
        line(title, text)
    for note in result.notes:
        line("Note", note, "yellow")
    line("Dry run", "Nothing was written. Unreadable images are found only when sharding.")


def shard(result: ShardResult) -> None:
    """Prints the result of `shardline shard`."""
    dataset(result)
    line("Manifest", short_path(result.manifest))


def training(result: TrainResult) -> None:
    """Prints what was trained, and where the model is stored."""
    if result.folder is None:
        line("Training", f"{result.steps:,} steps done; the chief saves the model.")
        return
    mode = {"frozen": "frozen backbone", "fine_tune": "fine-tuned", "scratch": "from scratch"}
    if distillation := result.distillation:
        mode["taught"] = f"distilled from {distillation.teacher}"
    devices = f"{result.replicas} × {result.accelerator.upper()}"
    devices += " with JAX" if result.engine == "jax" else ""
    title = f"{result.name} ({mode[result.mode]})"
    solved = result.solved_head
    tuning = result.fine_tuning
    if solved and result.mode == "frozen":
        accuracy = solved.held_out_accuracy
        held_out = (
            ""
            if accuracy is None
            else f"; {accuracy:.1%} of {solved.held_out:,} held-out images, which helped to tune it"
        )
        line("Training", f"{title}, head solved on {devices}{held_out}")
    elif result.mode == "frozen" and not result.steps:
        line("Training", f"{title}, with a memory of the good parts")
    else:
        line(
            "Training",
            f"{title}, {result.steps:,} steps on {devices}; "
            f"kept epoch {result.best_epoch} of {result.epochs}",
        )
    if distillation and distillation.unlabelled + distillation.look_alikes:
        line(
            "",
            f"With {distillation.unlabelled:,} unlabelled images; "
            f"{distillation.look_alikes:,} more look like held-out ones, and were left out",
        )
    if solved and solved.names_share is not None:
        line("Names", f"the class names make up {solved.names_share:.0%} of the logits")
    if solved and solved.tried:
        used = " and ".join(head.name for head in solved.tried if head.is_used)
        losses = ", ".join(f"{head.name} {head.loss:.2f}" for head in solved.tried)
        line("Head", f"{used}{', averaged' if ' ' in used else ''}; held-out losses: {losses}")
    if tuning:
        line(
            "",
            f"Fine-tuning was {'kept' if tuning.kept else 'dropped'}: "
            f"{tuning.accuracy:.1%} on validation, "
            f"against {tuning.frozen_accuracy:.1%} frozen",
        )
    if solved and not solved.converged:
        line(
            "Note", f"The head had not converged after {solved.iterations:,} iterations.", "yellow"
        )
    if (share := result.input_bound) is not None and result.mode != "frozen":
        hint = "; `shardline profile` says what would help" if share >= 0.2 else ""
        line(
            "",
            f"{result.images_per_second:,.0f} images/s, {share:.0%} of the time on input{hint}",
        )
    line("Model", short_path(result.folder))


def headline(result: Metrics) -> str:
    """Formats the headline score, which weighs all classes equally, with its 95% interval."""
    interval = "95% interval {:.1%} to {:.1%}".format(*result.headline_interval)
    if result.mean_recall is None:
        return f"{result.headline:.1%} mean average precision ({interval})"
    rows = result.per_class.values()
    scored = sum(row.count > 0 for row in rows) + len(result.scored_on_held_out)
    classes = f"{scored:,}" if scored == len(rows) else f"only {scored:,} of {len(rows):,}"
    return f"{result.headline:.1%} mean recall over {classes} classes ({interval})"


def auroc(result: Metrics) -> str:
    """Formats how well the anomaly score tells defects from good parts; empty if unknown."""
    found = result.inspection.auroc if result.inspection else None
    return "" if found is None else f"{found:.3f} AUROC for telling defects from good parts"


def evaluation(result: EvaluateResult) -> None:
    """Prints the scores, and where the model fails."""
    guessing = "" if result.guessing is None else f"; guessing scores {result.guessing:.1%}"
    accuracy = "95% interval {:.1%} to {:.1%}".format(*result.accuracy_interval)
    accuracy += f", over {result.groups:,} groups" if result.groups else ""
    tested = f"{result.accuracy:.1%} of {result.count:,} test images"
    if result.mean_recall is None:
        line("Score", headline(result) + guessing)
        line("Accuracy", f"{tested} with every label right ({accuracy})")
    elif result.names_classes:
        line("Score", headline(result))
        line("Accuracy", f"{tested} ({accuracy}){guessing}")
    if auroc(result):
        line("Anomaly", auroc(result))
    for title, one in zip(("Full", "Small"), result.teacher_and_student or (), strict=False):
        line(
            title,
            f"{one.name}: score {one.headline:.1%}, accuracy {one.accuracy:.1%}, "
            f"{one.size_bytes / 1e6:,.0f} MB in float32, {one.latency_ms:,.0f} ms an image",
        )
    for title, text in weaknesses.lines(result).items():
        line(title, text)
    for served in (compared.overall for compared in result.production[:1]):
        line(
            "Served",
            f"It overturns {served.overturned:,} of the champion's answers on {served.count:,} "
            "images from production",
        )
    for step in result.next_steps:
        line("Try", f"{step.advice}:  {step.command}")
    line("Report", short_path(result.report))


def evaluate(result: EvaluateResult) -> None:
    """Prints the result of `shardline evaluate`."""
    if result.source:
        _print_source_evaluation(result, result.source)
        return
    evaluation(result)
    verdict = result.verdict
    line("Verdict", f"{'Passes' if verdict.promote else 'Does not pass'}. {verdict.reason}")
    if verdict.warning:
        line("Warning", verdict.warning, "yellow")


def _print_source_evaluation(result: EvaluateResult, source: SourceImages) -> None:
    counts, left_out = source.counts, source.left_out
    line("Model", result.model)
    line(
        "Images",
        f"{counts.found:,} files = {result.count:,} scored + {left_out.seen:,} seen in training + "
        f"{left_out.similar:,} copies of such + {counts.found - counts.written:,} others",
    )
    if counts.found > counts.written:
        line("", f"The others are listed in {short_path(result.findings or '')}")
    for note in source.notes:
        line("Note", note, "yellow")
    evaluation(result)


def audit(result: AuditResult) -> None:
    """Prints an audit's counts, and the first few images whose labels are likely wrong."""
    line("Labels", f"{result.likely_wrong:,} of {result.images:,} may be wrong")
    for suspect in [suspect for suspect in result.suspects if suspect.likely][:_FILES_SHOWN]:
        line("", f"{suspect.path}: {suspect.label} → {suspect.suggested}")
    line("Outliers", f"{result.outlier_count:,} unlike the rest")
    line("Copies", f"{result.copy_count:,} held out, but with a near-duplicate in another split")
    line("Gallery", short_path(result.report))
    line("Table", short_path(result.table))


def submission(result: Submission) -> None:
    """Prints a remote job that was only checked or submitted, or whose result cannot be read."""
    if request := result.request:
        place = request.get("parent", "the cluster")
        line("Checked", f"{request.get('pipelineJobId', result.id)} would go to {place}.")
        line("", "Nothing was sent. --json prints the whole request.")
    elif result.status == "succeeded":
        line("Ended", f"No step failed. The root is out of reach from here; see {result.console}")
    else:
        line("Submitted", str(result.console))
