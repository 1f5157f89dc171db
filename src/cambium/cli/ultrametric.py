"""The command of the ultrametric benchmark.

Its authors' flags take lists and may be shortened, so they are parsed by argparse.
"""

import argparse
from typing import Any, Literal, get_args, get_origin

from typer import Context

import cambium
from cambium.cli import flags

UNPARSED = {"allow_extra_args": True, "ignore_unknown_options": True, "help_option_names": []}
SPELLINGS = {
    "temperature": ["-T", "--temperature"],
    "ewc_lambda": ["--lambda"],
    "emp_fi": ["--emp-fi"],
    "settings": ["--set"],
}
# Not the authors'. They are parsed first and in full, so that no shortened flag becomes ambiguous.
ADDED = {"seed", "repeats", "out", "branching", "nonlin_logits", "image_size", "labels", "data_dir"}
ADDED |= {"method", "backbone", "settings", "skip_unreadable", "score", "relative_to", "dry_run"}


def ultrametric(context: Context) -> None:
    """Find which timescales of a stream cause forgetting."""
    added, authors = _parsers()
    given, rest = added.parse_known_args(context.args)
    options = vars(authors.parse_args(rest, given))
    if "settings" in options:
        options["settings"] = flags.parse_assignments(options["settings"])

    from rich.console import Console

    from cambium.errors import counted
    from cambium.report.tables import profile_table

    if "plot" in options:
        reports = cambium.plot_ultrametric(options.pop("plot"), **options)
    else:
        reports = list(filter(None, [cambium.ultrametric(**options)]))
    for report in reports:
        for profile in report.profiles:
            repeats = counted(len(profile.runs), "repeat")
            print(f"{profile.stream}, {repeats} in {profile.runs[0].path.parent}\n")
            Console().print(profile_table(profile))
            print()
        print(f"Plots and scores: {report.folder}")


def _parsers() -> tuple[argparse.ArgumentParser, argparse.ArgumentParser]:
    """Return the parsers of Cambium's own flags and of the authors', made from the options."""
    from cambium.experiments.ultrametric.options import UltrametricOptions

    common: dict[str, Any] = {"prog": "cambium ultrametric", "argument_default": argparse.SUPPRESS}
    common |= {"usage": "%(prog)s [flags]", "description": ultrametric.__doc__}
    added = argparse.ArgumentParser(add_help=False, allow_abbrev=False, **common)
    authors = argparse.ArgumentParser(add_help=False, **common)
    added.add_argument("--plot", metavar="DIR", help="Only plot the runs below this folder.")
    added.add_argument("--no-progress", dest="progress", action="store_false", help="Be quiet.")
    for name, field in UltrametricOptions.model_fields.items():
        if name == "progress":
            continue
        spellings = SPELLINGS.get(name, [f"--{name}"])
        if name in ADDED and "_" in name:
            spellings = [f"--{name}", f"--{name.replace('_', '-')}"]
        shown = (
            " ".join(map(str, field.default)) if isinstance(field.default, tuple) else field.default
        )
        usual = f" [{shown}]" if shown and name != "settings" else ""
        text = f"{field.description}{usual}".replace("%", "%%")
        (added if name in ADDED else authors).add_argument(
            *spellings, dest=name, help=text, **_form(name, field)
        )
    both = argparse.ArgumentParser(add_help=False, parents=[authors, added], **common)
    authors.add_argument("-h", "--help", action="help")
    authors.format_help = both.format_help  # type: ignore[method-assign]
    return added, authors


def _form(name: str, field: Any) -> dict[str, Any]:
    """Return how a field is typed as a flag. Its value is checked with the others'."""
    if name == "settings":
        return {"action": "append", "metavar": "KEY=VALUE"}
    if field.default is False:
        return {"action": "store_true"}
    if get_origin(field.annotation) is Literal:
        choices = get_args(field.annotation)
        return {"choices": choices, "type": type(choices[0])}
    return {"metavar": "X", "nargs": "*" if isinstance(field.default, tuple) else None}
