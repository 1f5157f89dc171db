"""The `cambium` command."""

import atexit
import gc
import io
import logging
import os
import sys
import warnings
from typing import Annotated

import typer

import cambium
from cambium.cli import catalogue, learn, maintain, rl, run, ship, study, ultrametric, use
from cambium.errors import printable

INTERRUPTED = 130

app = typer.Typer(
    no_args_is_help=True,
    rich_markup_mode=None,  # rich's help doubles the time to answer
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    *(run.run, run.diagnose, study.sweep, study.report, rl.rl, rl.challenge),
    *(learn.learn, use.predict, use.evaluate, use.calibrate),
    *(maintain.remove, maintain.rename, maintain.info, maintain.history, maintain.rollback),
    *(maintain.purge, ship.share, ship.merge, ship.export),
    *(catalogue.methods, catalogue.datasets, catalogue.recipes, catalogue.cache),
):
    app.command()(command)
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
    """It takes up to two seconds. Triton would then list its objects as leaked, so we go quiet."""
    gc.freeze()
    sys.stderr.flush()
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


def _flush() -> None:
    """A full disk must fail here, and not once more in Python's own shutdown."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise


def _cause(error: Exception) -> str | None:
    """None for a fault in the code, ours or a user's, whose traceback is worth having."""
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
    """Libraries wrap a Ctrl-C in errors of their own, above all while they are being imported."""
    return error is not None and (
        isinstance(error, KeyboardInterrupt) or _was_interrupted(error.__context__)
    )


class _Notices(logging.Handler):
    """Prints above any progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        from cambium.progress import console

        console.print(f"Note: {printable(record.getMessage())}", soft_wrap=True)
