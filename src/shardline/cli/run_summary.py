"""Prints the summary of a run: what was read, the score, the verdict and the next step."""

import shlex

from shardline.cli import summaries
from shardline.cli.options import DEFAULT_ROOT
from shardline.cli.output import line, short_path
from shardline.evaluation import weaknesses
from shardline.records.evaluations import Metrics
from shardline.records.runs import RunSummary, ShardResult

_VERDICTS = {"promoted": ("Promoted", "bold green"), "kept": ("Kept out", "bold yellow")}


def show(result: RunSummary, root: str, verbose: bool, image: str = "IMAGE") -> None:
    """Prints the summary of a finished run.

    `root`, as the user typed it, and `image` go into the suggested `shardline predict` command.
    """
    dataset, training, evaluation = result.dataset, result.training, result.evaluation
    if result.status == "unchanged" or not (dataset and training and evaluation):
        _print_verdict(result)
        return
    is_remote = result.job is not None  # A local run has already printed its notes.
    print()
    if verbose:
        summaries.dataset(dataset, notes=is_remote)
        summaries.training(training)
        summaries.evaluation(evaluation)
        _print_verdict(result)
    else:
        line("Read", _what_was_read(dataset))
        summaries.decisions(dataset)
        for note in dataset.notes if is_remote else ():
            line("Note", note, "yellow")
        if evaluation.inspection:
            _print_inspection(evaluation, training.name)
        else:
            line("Score", f"{summaries.headline(evaluation)}, by {training.name}")
            for text in _score_details(evaluation):
                line("", text)
        _print_verdict(result)
        line("Report", short_path(evaluation.report))
        for step in evaluation.next_steps[:1]:
            line("Try", f"{step.advice}:  {step.command}")
    if result.status == "promoted":
        at_root = ["--root", root] if root != DEFAULT_ROOT else []
        line("Next", shlex.join(["shardline", "predict", image, *at_root]))


def _what_was_read(dataset: ShardResult) -> str:
    counts = dataset.counts
    splits = ", ".join(f"{count:,} {name}" for name, count in dataset.splits.items())
    classes = "1 class" if len(dataset.classes) == 1 else f"{len(dataset.classes):,} classes"
    text = f"{counts.written:,} images in {classes}: {splits}"
    if left_out := counts.found - counts.written:
        text += f". Left out: {left_out:,} of {counts.found:,} files ({short_path(dataset.report)})"
    return text


def _print_inspection(metrics: Metrics, name: str) -> None:
    """Prints the escapes and false rejects, which say more than a mean over the classes does."""
    if score := summaries.auroc(metrics):
        line("Score", f"{score}, by {name}")
    details = weaknesses.lines(metrics)
    for title in ("Escapes", "Rejects", "Recall"):
        if title in details:
            line(title, details[title])
    if metrics.names_classes:
        line("Classes", summaries.headline(metrics))
        for text in filter(None, map(details.get, ("Untested", "Review"))):
            line("", text)


def _score_details(metrics: Metrics) -> list[str]:
    """Returns lines that explain the score in numbers of images, and say what it does not cover."""
    right = f"{round(metrics.accuracy * metrics.count):,} of {metrics.count:,} test images"
    right += " get every label right" if metrics.mean_recall is None else " are labelled correctly"
    if weakest := weaknesses.weakest_in_counts(metrics):
        right += f"; the weakest class is {weakest}"
    details = weaknesses.lines(metrics)
    more = (details.get(title) for title in ("Untested", "Review", "Recall"))
    return [right, *filter(None, more)]


def _print_verdict(result: RunSummary) -> None:
    title, style = _VERDICTS.get(result.status, (result.status.capitalize(), "bold"))
    hint = " --force trains anyway." if result.status == "unchanged" else ""
    line(title, result.reason + hint, style)
    if result.registered:
        line("Default", result.registered)
    for warning in result.warnings:
        line("Warning", warning, "yellow")
