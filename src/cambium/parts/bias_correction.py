"""A scale and a shift of the later classes' logits, fitted after training."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cambium.engine.batches import Batch
from cambium.engine.core import Engine
from cambium.engine.optimising import Training
from cambium.engine.trainer import Trainer
from cambium.parts.heads import CorrectedHead


def fit_bias_correction(
    engine: Engine,
    head: CorrectedHead,
    logits: Batch,
    training: Training,
    phase: str,
    *,
    start: int = 0,
    per_class: bool = False,
    shift_decay: float | None = None,
) -> None:
    """For the classes from `start` on: one pair for them all, or one for each."""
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
    head.scale[classes], head.shift[classes] = pair["scale"].detach(), pair["shift"].detach()
