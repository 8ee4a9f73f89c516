"""The arguments and options that commands share."""

from typing import Annotated

import typer

DEFAULT_ROOT = "./shardline-root"

SourceArgument = Annotated[
    str,
    typer.Argument(metavar="SOURCE", help="The labelled images: a path, or a gs:// or s3:// URI."),
]
Root = Annotated[
    str, typer.Option(metavar="PATH", help="Where datasets, models and history are kept.")
]
Config = Annotated[
    str | None,
    typer.Option(
        metavar="FILE", help="A YAML file of settings, with lines such as `train.epochs: 5`."
    ),
]
Set = Annotated[
    list[str] | None,
    typer.Option(
        "--set", metavar="KEY=VALUE", help="A setting, such as train.epochs=5. Repeatable."
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print the result as one JSON document.")]
Verbose = Annotated[
    bool, typer.Option("--verbose", "-v", help="Print every step's details at the end.")
]
Force = Annotated[bool, typer.Option("--force", help="Train afresh even if nothing has changed.")]
DatasetId = Annotated[
    str | None, typer.Option(metavar="ID", help="A dataset other than the newest.")
]
DryRun = Annotated[
    bool, typer.Option("--dry-run", help="Check and show what would be done, and do nothing.")
]


Images = Annotated[
    list[str],
    typer.Argument(metavar="PATH...", help="Image files or folders, local or in a bucket."),
]
OtherModel = Annotated[
    str | None, typer.Option("--model", metavar="ID", help="A model other than the champion.")
]
Classes = Annotated[
    str | None,
    typer.Option(metavar="A,B,C", help="The class names, for images that have no model yet."),
]
