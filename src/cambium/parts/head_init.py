"""Starting a head's new rows: at their classes' mean features, or by optimal transport."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from cambium.data.images import ImageSet
from cambium.parts.exemplars import class_centres, rows_by_class
from cambium.parts.heads import CosineHead, LinearHead

LOGIT_SCALE = 16.0  # the first logits are about this times the cosine to each class's mean

ImprintableHead = LinearHead | CosineHead


def first_of_each_class(images: ImageSet, count: int, start: int = 0) -> ImageSet:
    """Return the first `count` images of each class whose label is at least `start`."""
    groups = [rows[:count] for rows in rows_by_class(images.labels)]
    chosen = np.concatenate(groups)
    return images.subset(chosen[images.labels[chosen] >= start])


@torch.no_grad()
def imprint(
    head: ImprintableHead, features: Tensor, labels: np.ndarray, old: Sequence[int]
) -> None:
    """Point the rows of the classes in `labels` at their mean features.

    This is weight imprinting (Qi, Brown and Lowe, arXiv 1712.07136). Training then starts from
    the nearest-mean classifier. A random row needs hundreds of updates to get that far, and its
    large early gradients damage a pre-trained net.

    Args:
        head: Changed in place.
        features: (N, D).
        labels: (N,).
        old: The rows whose mean length and bias the new ones get, so that neither side is
            favoured. If there are none, the head is scaled to `LOGIT_SCALE`, unless its scale
            is fixed.

    Example:
        ```python
        imprint(self.head, self.encode(images), images.labels, old=range(stage.known))
        ```
    """
    classes = np.unique(labels).tolist()
    old = list(old)
    if old:
        length = float(head.weight[old].norm(dim=1).mean())
    elif isinstance(head, LinearHead):
        length = LOGIT_SCALE / float(features.norm(dim=1).mean())
    else:
        length = 1.0
        if head.scale.requires_grad:
            head.scale.fill_(LOGIT_SCALE)
    centres = class_centres(features.float().cpu(), labels, len(head.weight))
    head.weight[classes] = length * centres[classes].to(head.weight)
    if isinstance(head, LinearHead):
        head.bias[classes] = head.bias[old].mean() if old else 0.0


def transport_plan(source: Tensor, target: Tensor, regularisation: float, norm: float) -> Tensor:
    """Return Sinkhorn's (sources, targets) plan with uniform marginals, for the ℓ_p distance."""
    import ot

    cost = torch.cdist(source.double(), target.double(), p=norm).numpy()
    masses = (np.full(count, 1 / count) for count in cost.shape)
    plan = ot.sinkhorn(*masses, cost, regularisation, method="sinkhorn_log", warn=False)
    return torch.from_numpy(plan)


def transport_rows(
    rows: Tensor, source: Tensor, target: Tensor, regularisation: float, norm: float
) -> Tensor:
    """Return rows for the centres `target`, as mixtures of the unit `rows` of `source`."""
    plan = transport_plan(source, target, regularisation, norm)
    return plan.to(rows).T @ F.normalize(rows.detach())
