"""Saving figures. They are drawn without pyplot, so no display or global state is involved."""

import io
import warnings
from pathlib import Path

from matplotlib.figure import Figure

from cambium.errors import CambiumError, printable
from cambium.store.files import write_atomically

FORMATS = (".png", ".svg", ".pdf")


def require_plot_name(path: Path) -> None:
    if path.suffix.lower() not in FORMATS:
        raise CambiumError(f"A plot's name ends in {', '.join(FORMATS)}, unlike {path}.")


def shortened(name: str) -> str:
    return printable(name if len(name) <= 30 else f"{name[:19]}…{name[-10:]}")


def save(figure: Figure, path: Path, dpi: int = 150) -> None:
    content = io.BytesIO()  # on a full disk, the PDF writer hides the cause behind its own error
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # a box stands for it
        figure.savefig(content, format=path.suffix[1:].lower(), dpi=dpi)
    write_atomically(path, content.getvalue())
