"""Flags: those that are derived from typed settings, and the few that commands share besides."""

import csv
import inspect
import json
import pkgutil
import re
from collections.abc import Callable, Iterator
from enum import StrEnum
from pathlib import Path
from types import NoneType, UnionType
from typing import TYPE_CHECKING, Annotated, Any, Literal, Union, get_args, get_origin

from typer import Argument, BadParameter, Option

from cambium import defaults

if TYPE_CHECKING:
    from cambium.settings import Settings

Command = Callable[..., None]

# They are named, and imported only for the command that is called: pydantic doubles the start.
RUN_OPTIONS = "cambium.experiments.options:RunOptions"
RL_OPTIONS = "cambium.experiments.rl.options:RLOptions"
MODEL_OPTIONS = "cambium.model.options:ModelOptions"
READ_OPTIONS = "cambium.data.read_options:ReadOptions"

# Flags that are given once for each item. Other lists are separated by commas.
REPEATED = {"settings": "set", "plugins": "plugin", "tasks": "env", "attributes": "attribute"}
# How the help shows a value whose type does not say it.
METAVARS = {
    "backbone": "NAME|PATH",
    "class_level": "N|last",
    "data": "NAME|PATH",
    "device": "D",
    "plugins": "FILE",
    "preprocess": "backbone|uncropped|pilot|cifar|mnist",
    "tasks": "ID",
    "test_data": "PATH",
    "vary": "ID",
    "weights": "FILE",
}


class Format(StrEnum):
    """What a command prints."""

    TABLE = "table"
    JSON = "json"


def option(metavar: str, description: str, *names: str, **details: Any) -> Any:
    """Declare a flag that takes a value."""
    return Option(*names, metavar=metavar, help=description, show_default=False, **details)


def switch(name: str, description: str) -> Any:
    """Declare a flag that takes no value."""
    return Option(name, help=description)


Folder = Annotated[Path, Argument(metavar="MODEL", help="The model's folder.")]
Output = Annotated[Format, Option("--format", help="What to print.")]
Unknown = Annotated[
    float | None,
    option("RATE", "Answer 'unknown', wrongly for this share of photos, such as 0.05."),
]
SelfContained = Annotated[
    bool, switch("--self-contained", "Store the backbone's weights too, to load with no network.")
]
SavedMethod = Annotated[
    str | None, option("FILE:CLASS", "The model's method, if it is not installed.")
]


def with_flags(settings: str, *names: str) -> Callable[[Command], Command]:
    """Give a command a flag for each of these fields of a `Settings` class, or for all of them.

    The command gets those that the user gave as `**options`. A parameter that it declares itself
    replaces the field of that name.
    """

    def decorate(command: Command) -> Command:
        vars(command).setdefault("flag_sources", []).insert(0, (settings, names))
        return command

    return decorate


def add_derived_flags(command: Command) -> Command:
    """Return the command with all its flags in its signature, where typer looks for them."""
    declared = inspect.signature(command).parameters
    parameters = {name: p for name, p in declared.items() if p.kind is not p.VAR_KEYWORD}
    converters = {}
    for path, names in vars(command).get("flag_sources", ()):
        settings = pkgutil.resolve_name(path)
        for name in names or _field_names(settings):
            if name not in parameters:
                annotation, converters[name] = _derive_flag(settings, name)
                parameters[name] = inspect.Parameter(
                    name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
                )

    def call(**values: Any) -> None:
        for name, convert in converters.items():
            if (value := values.pop(name)) is not None:
                values[name] = convert(value) if convert else value
        command(**values)

    call.__doc__ = command.__doc__
    call.__annotations__ = {name: p.annotation for name, p in parameters.items()}
    vars(call)["__signature__"] = inspect.Signature(list(parameters.values()))
    return call


def _field_names(settings: "type[Settings]") -> Iterator[str]:
    """Yield a class's own fields, and then the inherited ones."""
    for parent in settings.__mro__:
        yield from filter(settings.model_fields.__contains__, inspect.get_annotations(parent))


def _derive_flag(settings: "type[Settings]", name: str) -> tuple[Any, Callable[[Any], Any] | None]:
    """Return a field's annotation for typer, and what turns typer's value into the field's."""
    field = settings.model_fields[name]
    kind = _bare_type(field.annotation)
    flag = _spell(name)
    description = _describe(settings, name)
    if kind is bool:
        names = f"{flag}/--no-{flag[2:]}" if field.default else flag
        return Annotated[bool | None, Option(names, help=description, show_default=False)], None

    parsed_as: Any = str
    metavar = "NAME"
    convert: Callable[[Any], Any] | None = None
    if get_origin(kind) is dict:
        parsed_as, metavar, convert = list[str], "KEY=VALUE", parse_assignments
    elif name in REPEATED:
        parsed_as = list[str]
    elif get_origin(kind) is tuple:
        metavar = "N,N,..." if _bare_type(get_args(kind)[0]) is int else "A,B,..."
        convert = parse_list
    elif get_origin(kind) is Literal:
        metavar = "|".join(get_args(kind))
    elif kind in (int, float, Path):
        parsed_as = kind
        metavar = {int: "N", float: "X", Path: "DIR"}[kind]
    complete = _complete_method if field.default == defaults.METHOD else None
    details = option(METAVARS.get(name, metavar), description, flag, autocompletion=complete)
    return Annotated[parsed_as | None, details], convert


def _bare_type(annotation: Any) -> Any:
    """Strip None and constraints from a type. A choice between types is given as text."""
    if get_origin(annotation) is Annotated:
        return _bare_type(get_args(annotation)[0])
    if get_origin(annotation) in (Union, UnionType):
        choices = [choice for choice in get_args(annotation) if choice is not NoneType]
        return _bare_type(choices[0]) if len(choices) == 1 else str
    return annotation


def _spell(name: str) -> str:
    return "--" + REPEATED.get(name, name).replace("_", "-")


def _describe(settings: "type[Settings]", name: str) -> str:
    """Return a field's documentation and default, with other fields named by their flags."""
    description = re.sub(
        r"`(\w+)`",
        lambda quoted: _spell(quoted[1]) if quoted[1] in settings.model_fields else quoted[1],
        settings.describe(name),
    )
    default = settings.model_fields[name].default
    if default is True:
        return f"{description}  [default: on]"
    if isinstance(default, str | int | float) and default is not False:
        return f"{description}  [default: {default}]"
    return description


def _complete_method(incomplete: str) -> list[str]:
    from cambium.methods.base import registry

    return [name for name in registry.available() if name.startswith(incomplete)]


def parse_list(text: str) -> list[str]:
    """Split at commas. An item with a comma in it is quoted, as in a CSV file."""
    return next(csv.reader([" ".join(text.split())], skipinitialspace=True))


def parse_assignments(assignments: list[str]) -> dict[str, Any]:
    """Read KEY=VALUE pairs. A value is JSON if it can be, as in `milestones=[10,20]`, or text."""
    values = {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not equals:
            raise BadParameter(f"give KEY=VALUE, not {assignment!r}.")
        key = key.strip().replace("-", "_")
        try:
            values[key] = json.loads(value)
        except ValueError:
            values[key] = value.strip()
    return values


def given(**values: Any) -> dict[str, Any]:
    """Drop the flags that the user did not give."""
    return {name: value for name, value in values.items() if value is not None}


def print_json(value: Any) -> None:
    """Print one line of JSON, with dataclasses as objects and times in ISO 8601."""
    print(
        json.dumps(value, default=lambda part: getattr(part, "__dict__", None) or part.isoformat())
    )
