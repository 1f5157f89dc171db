"""The entry point of the `cambium` command: its subcommands, and how errors end it."""

import atexit
import gc
import io
import logging
import os
import sys
import warnings
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

import cambium
from cambium.cli import catalogue, experiments, flags, learn, manage, predict, ultrametric
from cambium.errors import printable

INTERRUPTED = 130

PLAIN: dict[str, Any] = {
    "rich_markup_mode": None,  # rich's help doubles the time to answer
    "pretty_exceptions_enable": False,
}
COMMANDS: dict[str, flags.Command] = {
    command.__name__: command
    for command in (
        *(experiments.run, experiments.diagnose, experiments.sweep, experiments.report),
        *(experiments.rl, experiments.challenge),
        *(learn.learn, predict.predict, predict.evaluate, predict.calibrate),
        *(manage.remove, manage.rename, manage.info, manage.history, manage.rollback),
        *(manage.purge, manage.share, manage.merge, manage.export),
        *(catalogue.methods, catalogue.datasets, catalogue.recipes, catalogue.cache),
    )
}


class _LazyGroup(TyperGroup):
    """Builds the flags of only the command that is called, since that imports its settings."""

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        name, command, arguments = super().resolve_command(ctx, args)
        if name in COMMANDS:
            single = typer.Typer(add_completion=False, **PLAIN)
            single.command(name)(flags.add_derived_flags(COMMANDS[name]))
            command = typer.main.get_command(single)
        return name, command, arguments


app = typer.Typer(
    cls=_LazyGroup,
    no_args_is_help=True,
    context_settings={"help_option_names": ["-h", "--help"]},
    **PLAIN,
)
for name, command in COMMANDS.items():
    app.command(name, help=command.__doc__)(lambda: None)  # its line in the list of commands
app.command(context_settings=ultrametric.UNPARSED)(ultrametric.ultrametric)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"cambium {cambium.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Teach an image classifier new classes without forgetting the old."""


def main() -> None:
    """Run the command, and turn expected errors into one line and an exit status."""
    # Importing torch and listing images make a million lasting objects and no garbage.
    gc.set_threshold(200_000)
    atexit.register(_skip_the_last_collection)
    logging.getLogger("cambium").handlers = [_Notices()]
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name may not fit the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    warnings.filterwarnings("ignore", module=r"PIL\.")  # about metadata that nothing here reads
    try:
        try:
            app(prog_name="cambium")
        finally:
            _flush()
    except BrokenPipeError:  # as after `| head`
        sys.exit(1)
    except Exception as error:
        if _was_interrupted(error):
            sys.exit(INTERRUPTED)
        if (cause := _cause(error)) is None:
            raise
        sys.exit(f"Error: {printable(cause)}")


def _skip_the_last_collection() -> None:
    """Skip the collection at exit, which takes up to two seconds.

    Triton would then list its objects as leaked, so standard error is closed.
    """
    gc.freeze()
    sys.stderr.flush()
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


def _flush() -> None:
    """Flush standard output, so that a full disk fails here and not in Python's shutdown."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise


def _cause(error: Exception) -> str | None:
    """Return the message for the user, or None for a bug, whose traceback is worth having."""
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    if isinstance(error, MemoryError) or "DefaultCPUAllocator" in str(error):
        return "out of memory."
    if isinstance(error, RuntimeError) and "torch" in sys.modules:
        from cambium.engine.hardware import is_out_of_memory

        if is_out_of_memory(error):
            return "the GPU is out of memory. Free it, or give another --device."
    return str(error) if isinstance(error, cambium.CambiumError | OSError) else None


def _was_interrupted(error: BaseException | None) -> bool:
    """Return whether a Ctrl-C caused the error. Libraries wrap it, above all during imports."""
    return error is not None and (
        isinstance(error, KeyboardInterrupt) or _was_interrupted(error.__context__)
    )


class _Notices(logging.Handler):
    """A log handler that prints above any progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        from cambium.progress import console

        console.print(f"Note: {printable(record.getMessage())}", soft_wrap=True)
