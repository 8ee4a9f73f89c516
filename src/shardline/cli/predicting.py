"""The command `predict`, in all its forms."""

import sys
import threading
from collections.abc import Sequence
from typing import Annotated

import typer

from shardline import storage
from shardline.base import signals
from shardline.base.errors import InputError
from shardline.cli import output, session
from shardline.cli.options import DEFAULT_ROOT, Classes, Config, Images, Json, OtherModel, Root, Set
from shardline.records import outputs
from shardline.records.answers import BulkResult, Guess, Prediction
from shardline.settings import Settings, parsing

_RESUME_HINT = "Finished work is kept, and the same command goes on from there."


def predict(
    paths: Images,
    root: Root = DEFAULT_ROOT,
    model: OtherModel = None,
    classes: Classes = None,
    top: Annotated[int, typer.Option("--top-k", min=1, help="How many labels per image.")] = 1,
    csv: Annotated[
        str | None, typer.Option(metavar="FILE", help="Write to a CSV file; this can be resumed.")
    ] = None,
    parquet: Annotated[
        str | None, typer.Option(metavar="FILE", help="Write to a Parquet file instead.")
    ] = None,
    pick: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help="List the N images most worth labelling instead."),
    ] = None,
    fps: Annotated[
        float | None, typer.Option(help="How many frames of a video's each second; 1 by default.")
    ] = None,
    watch: Annotated[
        bool, typer.Option("--watch", help="Keep labelling the files that arrive in the folders.")
    ] = False,
    config: Config = None,
    assignments: Set = None,
    as_json: Json = False,
) -> None:
    """Label images or videos with the champion or from class names, or pick images to label."""
    from shardline.serving import video

    root, settings = storage.absolute(root), parsing.from_command_line(config, assignments)
    if parquet and (csv or pick):
        raise InputError("--parquet goes with neither --csv nor --pick.")
    has_video, rate = any(map(video.is_video, paths)), video.USUAL_FPS if fps is None else fps
    if fps is not None and not (has_video or watch):
        raise InputError("--fps is for video files, and none of the paths is one.")
    if watch or has_video:
        if classes is not None or pick or config or assignments or (watch and parquet):
            raise InputError(
                "--watch and videos go with none of --classes, --pick, --config and --set. "
                "--watch writes no Parquet either, but --csv."
            )
        video.require_rate(rate)
        if watch:
            _watch(root, paths, model, top, rate, csv, as_json)
        else:
            _predict_videos(root, paths, model, top, rate, (csv or parquet, bool(parquet)), as_json)
        return
    if classes is not None:
        if model or pick:
            raise InputError(
                "--classes goes with neither --model nor --pick. `shardline review PATH --classes "
                "A,B --export FILE` lists the images most worth labelling first."
            )
        _predict_from_names(paths, classes, top, (csv or parquet, bool(parquet)), settings, as_json)
        return
    if (config or assignments) and (pick or not (csv or parquet)):
        raise InputError("Settings say where a job with --csv or --parquet runs; this is none.")
    if pick:
        _pick(root, paths, model, pick, csv, as_json)
    elif file := csv or parquet:
        _predict_to_table(root, paths, model, top, (file, bool(parquet)), settings, as_json)
    else:
        with session.quiet(after_interrupt="With --csv or --parquet, finished work is kept."):
            from shardline.steps import predicting

            results = predicting.predict(root, paths, model, top)
        output.show(results, as_json, _print_predictions)


def _predict_to_table(
    root: str,
    paths: list[str],
    model: str | None,
    top: int,
    file: tuple[str, bool],
    settings: Settings,
    as_json: bool,
) -> None:
    with session.quiet(after_interrupt=_RESUME_HINT):
        from shardline.serving.bulk import Table
        from shardline.steps import predicting

        table = Table(storage.absolute(file[0]), file[1])
        with predicting.to_table(root, paths, model, top, table, settings) as (result, answers):
            shown = list(answers) if as_json else []
    output.show(shown, as_json, lambda _: _print_written(file[0], result))


def _print_written(file: str, result: BulkResult) -> None:
    counts = f"{result.labelled:,} labelled, {result.unreadable:,} unreadable"
    output.line("Wrote", f"{file}: {counts}; {result.needs_review:,} need review")


def _predict_from_names(
    paths: list[str],
    classes: str,
    top: int,
    file: tuple[str | None, bool],
    settings: Settings,
    as_json: bool,
) -> None:
    name, is_parquet = file
    with session.quiet():
        from shardline.serving.bulk import Table
        from shardline.steps import predicting

        table = Table(storage.absolute(name), is_parquet) if name else None
        results, written = predicting.from_names(paths, classes, top, table, settings)
    _show(results, name, written, as_json)


def _show(
    results: list[Prediction], name: str | None, written: BulkResult | None, as_json: bool
) -> None:
    if name and written:
        output.show(results, as_json, lambda _: _print_written(name, written))
    else:
        output.show(results, as_json, _print_predictions)


def _predict_videos(
    root: str,
    paths: list[str],
    model: str | None,
    top: int,
    fps: float,
    file: tuple[str | None, bool],
    as_json: bool,
) -> None:
    name, is_parquet = file
    with session.quiet():
        from shardline.serving.bulk import Table
        from shardline.steps import predicting

        table = Table(storage.absolute(name), is_parquet) if name else None
        results, written = predicting.on_videos(root, paths, model, top, fps, table)
    _show(results, name, written, as_json)


def _watch(
    root: str,
    folders: list[str],
    model: str | None,
    top: int,
    fps: float,
    csv: str | None,
    as_json: bool,
) -> None:
    """Prints a line for each prediction as it is made; with `as_json`, a line of JSON."""
    from shardline.steps import watching

    def show(result: Prediction) -> None:
        text = output.escape_controls("  ".join(filter(None, _cells(result))))
        print(result.model_dump_json() if as_json else text, flush=True)

    stop = threading.Event()
    with signals.on_stop(stop.set):
        watching.watch(root, folders, model, top, fps, csv, show, stop)


def _pick(
    root: str, paths: list[str], model: str | None, count: int, csv: str | None, as_json: bool
) -> None:
    if csv:
        outputs.require_free(storage.absolute(csv), "predict --pick")
    with session.quiet():
        from shardline.steps import predicting

        picked = predicting.pick(root, paths, model, count)
    if csv:
        outputs.write(storage.absolute(csv), predicting.label_file(picked), "predict --pick")
        text = (
            f"{csv}: {len(picked):,} images. Fill in the labels, and add the rows to your source."
        )
        output.show(picked, as_json, lambda _: output.line("Wrote", text))
    else:
        output.show(picked, as_json, _print_label_file)


def _print_label_file(picked: list[Prediction]) -> None:
    from shardline.steps import predicting

    text = predicting.label_file(picked).decode()
    is_shown = sys.stdout.isatty()
    sys.stdout.write(output.escape_controls(text.replace("\r\n", "\n")) if is_shown else text)


def _cells(result: Prediction) -> tuple[str, str, str]:
    """Formats a prediction's labels, its anomaly score if any, and its image."""
    if result.error:
        return "(unreadable)", "", f"{result.source}: {result.error}"
    guesses: Sequence[Guess | Prediction] = result.top or [result]
    texts = {guess.label: f"{guess.label} {guess.probability:.1%}" for guess in guesses}
    applying = texts if result.labels is None else result.labels
    shown = (text if name in applying else f"(not {text})" for name, text in texts.items())
    labels = ", ".join(shown) + (f" [review: {result.reason}]" if result.reason else "")
    score = "" if result.anomaly_score is None else f"{result.anomaly_score:.2f}"
    return labels, score, result.source


def _print_predictions(results: list[Prediction]) -> None:
    rows = list(map(_cells, results))
    if any(score for _, score, _ in rows):
        output.table(["Label", "Anomaly score", "Image"], rows)
    else:
        output.table(["Label", "Image"], ((labels, image) for labels, _, image in rows))
