"""The `cambium` command."""

import atexit
import gc
import io
import logging
import sys
from typing import Annotated

import typer

import cambium
from cambium.cli import catalogue, learn, maintain, rl, run, ship, study, ultrametric, use

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,  # rich's help doubles the time to answer
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    *(
        run.run,
        run.diagnose,
        study.sweep,
        study.report,
        rl.rl,
        rl.challenge,
        learn.learn,
        use.predict,
        use.evaluate,
        use.calibrate,
    ),
    *(maintain.remove, maintain.rename, maintain.info, maintain.history, maintain.rollback),
    *(maintain.purge, ship.share, ship.merge, ship.export),
    *(catalogue.methods, catalogue.datasets, catalogue.cache),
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
    atexit.register(gc.freeze)
    logging.getLogger("cambium").handlers = [_Notices()]
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name may not fit the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="cambium")
    except cambium.CambiumError as error:
        sys.exit(f"Error: {error}")
    except OSError as error:
        sys.exit(
            f"Error: {error.filename}: {error.strerror}" if error.filename else f"Error: {error}"
        )
    except MemoryError:
        sys.exit("Error: out of memory.")


class _Notices(logging.Handler):
    """Prints above any progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        from cambium.progress import console

        console.print(f"Note: {record.getMessage()}", soft_wrap=True)
