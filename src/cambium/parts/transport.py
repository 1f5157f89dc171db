"""Moving classifier rows between classes by optimal transport."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F


def transport_plan(source: Tensor, target: Tensor, regularisation: float, norm: float) -> Tensor:
    """(sources, targets): Sinkhorn's plan with uniform marginals, for the ℓ_p distance."""
    import ot

    cost = torch.cdist(source.double(), target.double(), p=norm).numpy()
    masses = (np.full(count, 1 / count) for count in cost.shape)
    plan = ot.sinkhorn(*masses, cost, regularisation, method="sinkhorn_log", warn=False)
    return torch.from_numpy(plan)


def transport_rows(
    rows: Tensor, source: Tensor, target: Tensor, regularisation: float, norm: float
) -> Tensor:
    """Rows for the classes with centres `target`, as mixtures of the unit `rows` of `source`."""
    plan = transport_plan(source, target, regularisation, norm)
    return plan.to(rows).T @ F.normalize(rows.detach())
