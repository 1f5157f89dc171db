"""Classes as Gaussians in feature space, to draw features from once their images are gone."""

from typing import Literal

import numpy as np
import torch
from torch import Tensor

from cambium.engine.state import VariableState
from cambium.nets import onednn
from cambium.parts.exemplars import rows_by_class

Spread = Literal["covariance", "variance", "centroids"]


class ClassGaussians(VariableState):
    """One component for each class and stage that it came in, or with `centroids` several.

    A component keeps a root R of its covariance RᵀR, or only its deviations. R has no more rows
    than the class had images, and never needs factorising.
    """

    def __init__(self, width: int, spread: Spread = "covariance", centroids: int = 1) -> None:
        whole = {name: torch.zeros(0, dtype=torch.int64) for name in ("labels", "counts", "stages")}
        super().__init__(means=torch.zeros(0, width), **whole)
        self.spread, self.centroids = spread, centroids

    @property
    def means(self) -> Tensor:
        """Of the components."""
        return self.tensors["means"]

    def add(self, features: Tensor, labels: np.ndarray, stage: int) -> None:
        groups = [
            (label, x)
            for label, rows in enumerate(rows_by_class(labels))
            if len(rows)
            for x in self._clusters(features[rows])
        ]
        for index, (_, x) in enumerate(groups, len(self.means)):
            centred = (x - x.mean(0)) / max(1, len(x) - 1) ** 0.5
            full = self.spread == "covariance"
            root = torch.linalg.qr(centred, "r").R.contiguous() if full else centred.norm(dim=0)
            self.tensors[f"root{index}"] = root
        new = {
            "means": torch.stack([x.mean(0) for _, x in groups]),
            "labels": torch.tensor([label for label, _ in groups]),
            "counts": torch.tensor([len(x) for _, x in groups]),
            "stages": torch.full((len(groups),), stage),
        }
        self.tensors |= {name: torch.cat([self.tensors[name], more]) for name, more in new.items()}

    def moments(self, label: int) -> tuple[Tensor, Tensor]:
        """A class's mean and unbiased covariance, over all its stages."""
        own = (self.tensors["labels"] == label).nonzero()[:, 0]
        counts, means = self.tensors["counts"][own, None], self.means[own]
        mean = (counts * means).sum(0) / counts.sum()
        within = [
            (n - 1).sqrt() * self.tensors[f"root{i}"]
            for i, n in zip(own.tolist(), counts, strict=True)
        ]
        root = torch.cat([*within, counts.sqrt() * (means - mean)])
        return mean, root.T @ root / max(1, int(counts.sum()) - 1)

    def draw(self, each: int, jitter: float) -> tuple[Tensor, Tensor]:
        """`each` deviations from a component's mean for every class in turn, and their components.

        `jitter` is added to the diagonal of every covariance.
        """
        labels, counts = self.tensors["labels"], self.tensors["counts"].float()
        shares = counts * (labels == torch.arange(int(labels.max()) + 1)[:, None])
        components = torch.multinomial(shares, each, replacement=True).flatten()
        deviations = jitter**0.5 * torch.randn(len(components), self.means.shape[1])
        for index, rows in enumerate(rows_by_class(components.numpy())):
            root = self.tensors[f"root{index}"]
            noise = torch.randn(len(rows), len(root))
            deviations[rows] += onednn.product(noise, root) if root.ndim == 2 else noise * root
        return deviations, components

    def follow(self, before: Tensor, after: Tensor, radius: float) -> None:
        """Moves each mean as the features near it have moved (Yu et al., 2020).

        Row i of `before` and `after` is the same image, under the net as it was and as it is.
        """
        weights = (-torch.cdist(self.means, before).square() / (2 * radius**2)).exp() + 1e-5
        self.tensors["means"] = self.means + weights @ (after - before) / weights.sum(1)[:, None]

    def _clusters(self, x: Tensor) -> list[Tensor]:
        if self.spread != "centroids":
            return [x]
        from sklearn.cluster import KMeans

        count, seed = min(self.centroids, len(x.unique(dim=0))), int(torch.randint(2**31, ()))
        found = KMeans(count, random_state=seed).fit_predict(x.numpy())
        return [x[rows] for rows in rows_by_class(found) if len(rows)]
