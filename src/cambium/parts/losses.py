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
    """Rule out all classes but some, so that a softmax ignores the others.

    Args:
        logits: (B, C).
        classes: The labels that stay.

    Returns:
        (B, C), with -inf in every other column.

    Example:
        ```python
        probabilities = mask_logits(logits, stage.present).softmax(1)
        ```
    """
    mask = torch.full((logits.shape[1],), -torch.inf)
    mask[list(classes)] = 0
    return logits + to_device(mask, logits.device)


def local_cross_entropy(logits: Tensor, labels: Tensor, classes: Sequence[int]) -> Tensor:
    """Return the cross-entropy among `classes` alone, so that absent ones are not pushed down.

    Args:
        logits: (B, C).
        labels: (B,), each one of `classes`.
        classes: The labels that the softmax covers.

    Returns:
        The mean over the batch.

    Example:
        ```python
        ce = local_cross_entropy(logits, batch.labels, stage.present)
        ```
    """
    return F.cross_entropy(mask_logits(logits, classes), labels)


def distillation(student: Tensor, teacher: Tensor, temperature: float) -> Tensor:
    """Return the distillation loss -Σ_c softmax(teacher / τ)_c log softmax(student / τ)_c.

    Args:
        student: The logits in training, (B, C).
        teacher: The logits to imitate, (B, C).
        temperature: τ.

    Returns:
        The mean over the batch, without the factor τ².

    Example:
        ```python
        old = slice(stage.known)
        kd = distillation(logits[:, old], teacher(batch.pixels)[:, old], temperature=2.0)
        ```
    """
    return F.cross_entropy(student / temperature, (teacher / temperature).softmax(1))


def distillation_by_head(
    student: Tensor, teacher: Tensor, totals: Sequence[int], temperature: float
) -> Tensor:
    """Sum `distillation` over the stages whose classes end at `totals`, each with its softmax."""
    heads = [slice(start, end) for start, end in pairwise([0, *totals]) if end > start]
    terms = [distillation(student[:, head], teacher[:, head], temperature) for head in heads]
    return torch.stack(terms).sum()


def dark_distance(
    outputs: Tensor, stored: Tensor, distance: Distance, widths: Tensor | None = None
) -> Tensor:
    """Return each row's mean distance from its stored outputs, over its first `widths` columns."""
    difference = (F.mse_loss if distance == "mse" else F.l1_loss)(outputs, stored, reduction="none")
    if widths is None:
        return difference.mean(1)
    existed = torch.arange(outputs.shape[1], device=outputs.device) < widths[:, None]
    return (difference * (existed / widths.clamp(min=1)[:, None])).sum(1)


def old_or_which_new(labels: Tensor, known: int) -> Tensor:
    """Return an auxiliary head's targets: 0 for every old class, then 1, 2, ... for the new."""
    return (labels - known + 1).clamp(min=0)


def class_balance(counts: Tensor, beta: float) -> Tensor:
    """Return class weights ∝ (1 - β) / (1 - β^n), with mean 1 (Cui et al., 2019)."""
    weights = (1 - beta) / (1 - beta ** counts.clamp(min=1).double())
    return (weights / weights.mean()).float()
