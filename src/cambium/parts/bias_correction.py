"""Bias correction: a scale and a shift of the logits, which are fitted after training."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cambium.engine.batches import Batch
from cambium.engine.core import Engine
from cambium.engine.optimising import Training
from cambium.engine.trainer import Trainer
from cambium.parts.heads import LinearHead


class CorrectedHead(LinearHead):
    """A linear head whose logits have a scale and a shift that training leaves alone."""

    scale: Tensor
    shift: Tensor

    def grow(self, classes: int, width: int | None = None) -> None:
        super().grow(classes, width)
        for name, neutral in (("scale", 1), ("shift", 0)):
            old = getattr(self, name, torch.empty(0))
            self.register_buffer(name, F.pad(old, (0, classes - len(old)), value=neutral))

    def forward(self, features: Tensor) -> Tensor:
        return self.scale * super().forward(features) + self.shift


def fit_bias_correction(
    engine: Engine,
    head: CorrectedHead,
    logits: Batch,
    training: Training,
    phase: str,
    start: int = 0,
    *,
    per_class: bool = False,
    shift_decay: float | None = None,
) -> None:
    """Fit the head's scale and shift by cross-entropy on logits that are already computed.

    Args:
        engine: The method's engine.
        head: Receives the result.
        logits: A batch with the head's logits in the place of its pixels.
        training: The settings of the fit.
        phase: Its name in the history.
        start: The first class to correct.
        per_class: Whether each class gets its own scale and shift, rather than one pair for all.
        shift_decay: Adds this times shift² / 2 to the loss.
    """
    classes = slice(start, logits.pixels.shape[1])
    ones = torch.ones([classes.stop - start] if per_class else [], device=engine.device)
    pair = nn.ParameterDict({"scale": ones, "shift": torch.zeros_like(ones)})

    def loss(batch: Batch) -> dict[str, Tensor]:
        kept, changed = batch.pixels.tensor_split([start], 1)
        corrected = torch.cat([kept, pair["scale"] * changed + pair["shift"]], 1)
        terms = {"ce": F.cross_entropy(corrected, batch.labels)}
        if shift_decay is not None:
            terms["decay"] = shift_decay * pair["shift"].square().sum() / 2
        return terms

    Trainer(engine, pair, training, phase).fit(loss, logits)
    head.scale[classes] = pair["scale"].detach()
    head.shift[classes] = pair["shift"].detach()
