"""The closing summaries of the pipeline and its steps."""

from shardline.pipelines.cli.output import line, near
from shardline.storage.documents import Document

_SKIPPED = 6


def dataset(result: Document) -> None:
    counts = result["counts"]
    parts = " + ".join(f"{count:,} {name}" for name, count in counts.items() if name != "found")
    splits = ", ".join(f"{count:,} {name}" for name, count in result["splits"].items())
    line("Dataset", f"{result['id']}: {len(result['classes']):,} classes; {splits}")
    line("", f"{counts['found']:,} files = {parts}; {result['decoded']:,} decoded now")
    for file in result["skipped"][:_SKIPPED]:
        line("", f"{file['outcome']} {file['path']}: {file['reason']}")
    if (more := counts["rejected"] + counts["duplicate"] - _SKIPPED) > 0:
        line("", f"and {more:,} more, listed in {near(result['findings'])}")
    for note in result["notes"]:
        line("Note", note, "yellow")
    line("Data", near(result["report"]))


def shard(result: Document) -> None:
    dataset(result)
    line("Manifest", near(result["manifest"]))


def training(result: Document) -> None:
    if result["model"] is None:
        line("Training", f"{result['steps']:,} steps done; the chief saves the model.")
        return
    mode = {"frozen": "frozen backbone", "fine_tune": "fine-tuned", "scratch": "from scratch"}
    devices = f"{result['replicas']} × {result['accelerator'].upper()}"
    line(
        "Training",
        f"{result['name']} ({mode[result['mode']]}), {result['steps']:,} steps on {devices}; "
        f"kept epoch {result['best_epoch']} of {result['epochs']}",
    )
    if (share := result["input_bound"]) is not None and result["mode"] != "frozen":
        hint = "; `shardline profile` says what would help" if share >= 0.3 else ""
        line(
            "",
            f"{result['images_per_second']:,.0f} images/s, {share:.0%} of the time on input{hint}",
        )
    line("Model", near(result["saved_model"]))


def evaluation(result: Document) -> None:
    low, high = result["accuracy_interval"]
    interval = f"95% interval {low:.1%} to {high:.1%}"
    line("Accuracy", f"{result['accuracy']:.1%} of {result['count']:,} test images ({interval})")
    line("Report", near(result["report"]))


def evaluate(result: Document) -> None:
    evaluation(result)
    verdict = result["verdict"]
    line("Verdict", f"{'Passes' if verdict['promote'] else 'Does not pass'}. {verdict['reason']}")


def run(result: Document) -> None:
    if result["status"] == "dry-run":
        request = result["request"]
        line("Checked", f"{request['pipelineJobId']} would go to {request['parent']}.")
        line("", "Nothing was sent. --json prints the whole request.")
        return
    if result["status"] == "submitted":
        line("Submitted", result["console"])
        return
    if result["status"] != "unchanged":
        print()
        dataset(result["dataset"])
        training(result["training"])
        evaluation(result["evaluation"])
    headline, style = {
        "promoted": ("Promoted", "bold green"),
        "kept": ("Kept out", "bold yellow"),
        "unchanged": ("Unchanged", "bold"),
    }[result["status"]]
    hint = " --force trains anyway." if result["status"] == "unchanged" else ""
    line(headline, result["reason"] + hint, style)
