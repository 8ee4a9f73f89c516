"""The examples and notes that `--help` prints below a command's options."""

_LAYOUTS = """SOURCE is a folder with one folder per class, a table of paths and labels (CSV, Excel,
JSON), an archive, Parquet, WebDataset or TFRecords."""

_DATA_SETTINGS = """
\b
Settings for the data:
  data.image_size=auto        The side of the model's input
  data.test=0.1               The share of images kept for the test
  data.label_column=NAME      If a table's labels are not found by themselves
  data.group_column=NAME      Keeps one patient's or sender's images together
  data.exclude=old/,*.gif     Files to leave out
"""

_MODEL_SETTINGS = """
\b
Settings for the model (docs/settings.md has them all):
  model.name=auto             Or siglip2_base, dinov2_small, hf://OWNER/MODEL
  model.size=small            A network for phones and production lines
  train.fine_tune=true        Train the backbone too; slow on a CPU
  train.epochs=30             Of a model from scratch, or of fine-tuning
  train.accelerator=auto      Or cpu, gpu, or a TPU such as v5e-4
"""

_CLOUD = """Vertex AI needs gs:// paths and the settings vertex.project, vertex.region and
images.cpu; a cluster needs kubeflow.host and images.cpu."""

_SCHEDULE_NOTE = "Give the settings that `schedule apply` got."

EXAMPLES = {
    "demo": ["demo", "predict shardline-demo/digits/7 --root shardline-demo"],
    "run": [
        "run photos/ --dry-run",
        "run photos/ --set gate.min_accuracy=0.9",
        "run gs://BUCKET/photos --root gs://BUCKET/root --on vertex --config cloud.yaml",
    ],
    "shard": ["shard photos/", "shard labels.csv --set data.image_size=160"],
    "train": ["train", "train --set model.name=resnet18 --set train.fine_tune=true"],
    "evaluate": ["evaluate", "evaluate this-week/"],
    "audit": ["audit --csv audit.csv"],
    "compare": ["compare", "compare --try model.name=dinov2_small,resnet18 -o best.yaml"],
    "predict": [
        "predict photo.jpg more-photos/ --top-k 3",
        "predict photos/ --classes cat,dog,horse",
        "predict gs://BUCKET/photos --parquet labels.parquet",
        "predict unlabelled/ --pick 200 --csv to-label.csv",
    ],
    "explain": ["explain photo.jpg more-photos/ -o heat-maps/"],
    "export": [
        "export -o model.tflite",
        "export -o edge.tflite --integer",
        "export -o model/ --format saved_model",
        "export",
    ],
    "serve": ["serve", "serve --capture", "serve model.tflite --host 0.0.0.0 --port 9000"],
    "forget": ["forget photos/cats/17.jpg --dry-run", "forget --where patient=P0421"],
    "pin": ["pin 3f2a --reason 'Shipped to the plant in March'"],
    "unpin": ["unpin 3f2a"],
    "ui": ["ui", "ui --root gs://BUCKET/root --port 9000"],
    "drift": ["drift this-week/ --fail"],
    "review": [
        "review",
        "review photos/ --classes cat,dog,horse",
        "review --export q.csv",
        "review --apply q.csv",
    ],
    "similar": [
        "similar crack1.jpg crack2.jpg --in new-photos/ --top-k 50",
        "similar --text 'a rusty bolt' --in photos/",
    ],
    "status": ["status", "status --max-age 26h", "status 3f9a --csv images.csv"],
    "promote": ["promote 3f9a --reason 'Ten times as fast'"],
    "rollback": ["rollback"],
    "verify": ["verify", "verify --repair"],
    "prune": ["prune --dry-run", "prune --set retention.days=30"],
    "compile": [
        "compile photos/ -o pipeline.yaml",
        "compile --on vertex --config cloud.yaml -o pipeline.yaml",
    ],
    "doctor": ["doctor gs://BUCKET/photos --root gs://BUCKET/root --config cloud.yaml"],
    "preflight": ["preflight --install --set train.accelerator=v5e-4 --set train.batch_size=512"],
    "selftest": ["selftest", "selftest --set train.accelerator=cpu --set train.replicas=4"],
    "profile": ["profile --set model.name=convnet"],
    "schedule apply": [
        "schedule apply gs://BUCKET/photos --root gs://BUCKET/root --cron '0 2 * * *' "
        "--config cloud.yaml"
    ],
    **{
        f"schedule {action}": [f"schedule {action} --config cloud.yaml"]
        for action in ("list", "pause", "resume", "delete")
    },
}

_NOTES = {
    "demo": ["It takes under a minute, and downloads nothing."],
    "run": [
        _LAYOUTS,
        "A run ends promoted, kept (the champion stays) or unchanged, all with exit status 0. "
        "After a kill, the same command goes on where it was. A suspicious change in the data "
        "stops it, with the command that accepts that change.",
        _CLOUD,
        _DATA_SETTINGS,
        _MODEL_SETTINGS,
    ],
    "shard": [_LAYOUTS, "`shardline train` comes next.", _DATA_SETTINGS],
    "train": [
        "It follows `shardline shard`, and `shardline evaluate` follows it.",
        _MODEL_SETTINGS,
    ],
    "evaluate": ["`shardline promote ID` then makes a model the champion."],
    "audit": ["It needs a trained model, and writes a gallery of the suspects."],
    "compare": ["Trials train on the newest dataset. `run --config best.yaml` reuses the winner."],
    "predict": [
        "A file that cannot be read gets an error, and stops no other. An answer that is unsure, "
        "or for an unfamiliar image, is marked for review."
    ],
    "explain": ["The ring marks the strongest evidence. Its x and y are in the upright image."],
    "export": [
        "ONNX needs the extra `onnx`. `shardline serve` takes any of the three. Without -o, it "
        "writes saved_model/1 and model.keras into the model's own folder."
    ],
    "serve": [
        "\b\nThen:\n  curl -F file=@photo.jpg localhost:8080/predict\n  curl localhost:8080/health",
        "It has no TLS, so put a proxy before it. --token makes every route need a bearer token.",
    ],
    "drift": ["The images need no labels."],
    "review": [
        "Decisions go into a log in the root. The source is never edited.",
        "To start with no labels, give a folder and the class names. After about "
        " 150 labels, `shardline run` on that folder trains and tests the first model.",
    ],
    "similar": ["`shardline review` does the same in the page, with the key S."],
    "status": ["The ids that it prints are what `promote`, `--model` and `--dataset` take."],
    "promote": ["The first four characters of an id will do. `shardline rollback` undoes it."],
    "rollback": ["The model that it removes is not promoted again, except by `shardline promote`."],
    "verify": ["It exits with 1 if it finds damage. Do not repair while a job uses the root."],
    "prune": [
        "These stay: your own files, the champion and retention.predecessors=2 earlier ones, "
        "the newest dataset and model, and all that is younger than retention.days=7."
    ],
    "forget": [
        "It never changes the source. On a terminal it asks first. If it is stopped, the same "
        "command finishes the work."
    ],
    "compile": [_CLOUD],
    "doctor": [_CLOUD, "Each failed check comes with its fix, and makes the exit status 1."],
    "preflight": ["It exits with 2 if the step does not fit, and names a batch that does."],
    "selftest": ["It needs no images and no cloud project, and exits with 1 if the losses differ."],
    "profile": ["It needs a dataset, and takes the settings that `shardline train` does."],
    "schedule apply": [_CLOUD, "On one machine, put `shardline run` in a crontab instead."],
}


def epilog(command: str) -> str:
    """Returns the text below a command's options in `--help`: its examples, then its notes.

    Click keeps the line breaks of a paragraph that starts with a backspace character.
    """
    examples = "".join(f"\n  shardline {example}" for example in EXAMPLES[command])
    notes = _NOTES.get(command, [_SCHEDULE_NOTE])
    return "\n\n".join(part.strip("\n") for part in (f"\b\nExamples:{examples}", *notes))
