"""Loss terms that several methods use. Each is a mean over the batch, unless it says."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from cambium.data.transfers import to_device

Distance = Literal["mse", "l1"]


def mask_logits(logits: Tensor, classes: Sequence[int]) -> Tensor:
    """The logits, with all other classes ruled out."""
    mask = torch.full((logits.shape[1],), -torch.inf)
    mask[list(classes)] = 0
    return logits + to_device(mask, logits.device)


def local_cross_entropy(logits: Tensor, labels: Tensor, classes: Sequence[int]) -> Tensor:
    """A softmax over `classes` alone, so that absent classes are not pushed down."""
    return F.cross_entropy(mask_logits(logits, classes), labels)


def distillation(student: Tensor, teacher: Tensor, temperature: float) -> Tensor:
    """-Σ_c softmax(teacher / τ)_c log softmax(student / τ)_c, without the factor τ²."""
    return F.cross_entropy(student / temperature, (teacher / temperature).softmax(1))


def distillation_by_head(
    student: Tensor, teacher: Tensor, totals: Sequence[int], temperature: float
) -> Tensor:
    """The sum of `distillation` over the stages whose classes end at `totals`, each on its own."""
    heads = [slice(start, end) for start, end in pairwise([0, *totals]) if end > start]
    terms = [distillation(student[:, head], teacher[:, head], temperature) for head in heads]
    return torch.stack(terms).sum()


def dark_distance(
    outputs: Tensor, stored: Tensor, distance: Distance, widths: Tensor | None = None
) -> Tensor:
    """(B,): the mean difference from the outputs of the past, over the first `widths` of each."""
    difference = (F.mse_loss if distance == "mse" else F.l1_loss)(outputs, stored, reduction="none")
    if widths is None:
        return difference.mean(1)
    existed = torch.arange(outputs.shape[1], device=outputs.device) < widths[:, None]
    return (difference * (existed / widths.clamp(min=1)[:, None])).sum(1)


def old_or_which_new(labels: Tensor, known: int) -> Tensor:
    """The targets of an auxiliary head: 0 for every old class, then 1, 2, ... for the new."""
    return (labels - known + 1).clamp(min=0)


def class_balance(counts: Tensor, beta: float) -> Tensor:
    """Weights ∝ (1 - β) / (1 - β^n), with mean 1 (Cui et al., 2019)."""
    weights = (1 - beta) / (1 - beta ** counts.clamp(min=1).double())
    return (weights / weights.mean()).float()
