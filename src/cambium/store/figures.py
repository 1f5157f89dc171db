"""Saving figures. They are drawn without pyplot, so no display or global state is involved."""

import io
import warnings
from pathlib import Path
from typing import TYPE_CHECKING

from cambium.errors import CambiumError
from cambium.store.files import write_atomically

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FORMATS = (".png", ".svg", ".pdf")


def require_plot_name(path: Path) -> None:
    """Refuse a name whose suffix is none of the formats."""
    if path.suffix.lower() not in FORMATS:
        raise CambiumError(f"A plot's name ends in {', '.join(FORMATS)}, unlike {path}.")


def save_figure(figure: "Figure", path: Path, dpi: int = 150) -> None:
    """Write a figure atomically, in the format that the suffix names."""
    content = io.BytesIO()  # on a full disk, the PDF writer hides the cause behind its own error
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # a box stands for it
        figure.savefig(content, format=path.suffix[1:].lower(), dpi=dpi)
    write_atomically(path, content.getvalue())
