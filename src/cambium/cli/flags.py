"""The arguments and flags that several commands share."""

import json
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, BadParameter, Option

from cambium import defaults


class Format(StrEnum):
    TABLE = "table"
    JSON = "json"


def text(metavar: str, description: str, *names: str, **options: Any) -> Any:
    return Option(*names, metavar=metavar, help=description, show_default=False, **options)


def _method_names(incomplete: str) -> list[str]:
    from cambium.methods import registry

    return [name for name in registry.available() if name.startswith(incomplete)]


def flag(name: str, description: str) -> Any:
    return Option(name, help=description)


Folder = Annotated[Path, Argument(metavar="MODEL", help="The model's folder.")]
Output = Annotated[Format, Option("--format", help="What to print.")]
SkipUnreadable = Annotated[
    bool | None, flag("--skip-unreadable", "Leave out unreadable images and count them.")
]
Unknown = Annotated[
    float | None, text("RATE", "Answer 'unknown', wrongly for this share of photos, such as 0.05.")
]
SelfContained = Annotated[
    bool, flag("--self-contained", "Store the backbone's weights too, to load with no network.")
]

# What defines a model.
Method = Annotated[
    str | None,
    text(
        "NAME",
        f"A method, or file.py:Class.  [default: {defaults.METHOD}]",
        autocompletion=_method_names,
    ),
]
Backbone = Annotated[
    str | None,
    text("NAME|PATH", f"Any timm model, or scratch:NET.  [default: {defaults.BACKBONE}]"),
]
Weights = Annotated[Path | None, text("FILE", "Local weights for the backbone.")]
Preprocess = Annotated[
    str | None, text("backbone|uncropped|pilot|cifar|mnist", "How images are prepared.")
]
ImageSize = Annotated[int | None, text("N", "The side of the net's input.")]
WholeFrame = Annotated[bool | None, flag("--whole-frame", "Keep the whole image, uncropped.")]
View = Annotated[
    list[str] | None, text("KEY=VALUE", "A detail of preprocessing, such as mean=[0,0,0].")
]
Assignments = Annotated[
    list[str] | None, text("KEY=VALUE", "A hyperparameter; see `cambium methods`.", "--set")
]

# How data is read.
PathColumn = Annotated[str | None, text("NAME", "The table's column of images.")]
LabelColumn = Annotated[str | None, text("NAME", "The table's column of classes.")]
SplitColumn = Annotated[str | None, text("NAME", "The table's column that marks test rows.")]
ClassLevel = Annotated[
    str | None, text("N|last", "The level of nested folders that names the classes.")
]

# Of a benchmark.
Seeds = Annotated[list[str] | None, text("S,...", f"One run per seed.  [default: {defaults.SEED}]")]
Out = Annotated[Path | None, text("DIR", "[default: a new folder in runs/]")]
Overwrite = Annotated[bool | None, flag("--overwrite", "Replace another run's results in --out.")]
Plugins = Annotated[
    list[Path] | None, text("FILE", "Python that registers your own parts.", "--plugin")
]

# How it is opened and run.
OwnMethod = Annotated[str | None, text("FILE:CLASS", "The model's method, if it is not installed.")]
Precision = Annotated[str | None, text("auto|fp32|bf16", "[default: auto, or the model's]")]
Device = Annotated[
    str | None, text("D", "cpu, cuda, cuda:N or mps; in a run, A,B,... too.  [default: auto]")
]
MicroBatch = Annotated[int | None, text("N", "Images per pass in training.")]
Cache = Annotated[bool | None, Option(help="Keep features on disk (default).")]
Progress = Annotated[bool | None, Option(help="Show progress (default).")]


def given(**flags: Any) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if value is not None}


def assigned(assignments: list[str] | None) -> dict[str, Any] | None:
    return dict(map(_assignment, assignments)) if assignments else None


def _assignment(text: str) -> tuple[str, Any]:
    """A value is JSON if it can be, as in `milestones=[10,20]`, and text otherwise."""
    key, equals, value = text.partition("=")
    if not equals:
        raise BadParameter(f"give KEY=VALUE, not {text!r}.")
    key = key.strip().replace("-", "_")
    try:
        return key, json.loads(value)
    except ValueError:
        return key, value.strip()


def print_json(value: Any) -> None:
    """Dataclasses become objects, and times ISO 8601."""
    print(
        json.dumps(value, default=lambda part: getattr(part, "__dict__", None) or part.isoformat())
    )
