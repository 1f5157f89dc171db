"""What a run keeps beside the authors' files, to be resumed, extended and analysed."""

import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.torch

from cambium.engine.loss_output import Named
from cambium.errors import CambiumError
from cambium.experiments.ultrametric import outputs
from cambium.experiments.ultrametric.examples import Examples
from cambium.experiments.ultrametric.records import FORMAT, OWN_LABELS, RUN
from cambium.store.documents import read_array, read_bytes
from cambium.store.files import write_atomically

UNTESTED = -1


class Folder:
    def __init__(self, path: Path) -> None:
        self.path, self.examples = path, path / "examples.npz"

    @property
    def is_ours(self) -> bool:
        return (self.path / RUN).is_file()

    @contextmanager
    def reading(self) -> Iterator[None]:
        try:
            yield
        except (
            ValueError,
            KeyError,
            EOFError,
            zipfile.BadZipFile,
            safetensors.SafetensorError,
        ) as error:
            raise CambiumError(f"The run in {self.path} is damaged ({error}).") from error

    def start(
        self, facts: dict[str, Any], labels: np.ndarray, examples: Examples, initial: Named
    ) -> None:
        outputs.save(self.path / OWN_LABELS, labels.astype(np.int16))
        if examples.drawn:
            write_atomically(self.examples, examples.as_file())
        self._save_tensors("initial", initial)
        outputs.save(self.path / RUN, {"format": FORMAT, **facts})

    def tensors(self, name: str) -> Named | None:
        path = self.path / f"{name}.safetensors"
        with self.reading():
            return safetensors.torch.load(read_bytes(path)) if path.exists() else None

    def predictions(self, block: int, shape: tuple[int, int]) -> np.ndarray:
        """(evaluations + 1, test examples)."""
        path = self.path / f"predictions_{block}.npy"
        with self.reading():
            return (
                read_array(path).reshape(shape)
                if path.exists()
                else np.full(shape, UNTESTED, np.int16)
            )

    def save_progress(self, predictions: dict[int, np.ndarray], checkpoint: Named) -> None:
        """The predictions go first, so the checkpoint is never ahead of them."""
        for block, table in predictions.items():
            outputs.save(self.path / f"predictions_{block}.npy", table)
        self._save_tensors("checkpoint", checkpoint)

    def _save_tensors(self, name: str, tensors: Named) -> None:
        path = self.path / f"{name}.safetensors"
        if tensors:
            plain = {key: t.detach().cpu().contiguous() for key, t in tensors.items()}
            write_atomically(path, safetensors.torch.save(plain))
        else:
            path.unlink(missing_ok=True)
