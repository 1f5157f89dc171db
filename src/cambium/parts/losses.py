"""Loss terms that several methods use. Each is a mean over the batch."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F


def local_cross_entropy(logits: Tensor, labels: Tensor, classes: Sequence[int]) -> Tensor:
    """A softmax over `classes` alone, so that absent classes are not pushed down."""
    mask = torch.full((logits.shape[1],), -torch.inf)
    mask[list(classes)] = 0
    return F.cross_entropy(logits + mask.to(logits.device, non_blocking=True), labels)


def distillation(student: Tensor, teacher: Tensor, temperature: float) -> Tensor:
    """-Σ_c softmax(teacher / τ)_c log softmax(student / τ)_c, without the factor τ²."""
    return F.cross_entropy(student / temperature, (teacher / temperature).softmax(1))


def old_or_which_new(labels: Tensor, known: int) -> Tensor:
    """The targets of an auxiliary head: 0 for every old class, then 1, 2, ... for the new."""
    return (labels - known + 1).clamp(min=0)


def class_balance(counts: Tensor, beta: float) -> Tensor:
    """Weights ∝ (1 - β) / (1 - β^n), with mean 1 (Cui et al., 2019)."""
    weights = (1 - beta) / (1 - beta ** counts.clamp(min=1).double())
    return (weights / weights.mean()).float()
