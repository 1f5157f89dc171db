"""The default: the nearest class mean by cosine, in the space that LDA whitens.

A mean of n photos carries noise of its own, which lengthens it and so lowers its cosine with
every photo. Dividing by the length that it would have without that noise puts a class of three
photos on a level with one of five hundred.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from cambium.methods.base import Inputs, Scores
from cambium.methods.lda import LDA
from cambium.methods.registry import register
from cambium.methods.simplecil import SimpleCIL
from cambium.methods.statistical import StatisticalMethod
from cambium.nets.onednn import growing_product
from cambium.parts.statistics import whitening

LEAST_SIGNAL = 0.25  # of a mean's squared length: the noise's share is only an estimate


@register("whitened-cosine")
class WhitenedCosine(StatisticalMethod):
    """The nearest whitened class mean by cosine, fair to classes with few photos."""

    class Settings(SimpleCIL.Settings, LDA.Settings):
        pass

    kept_as = torch.float16
    settings: Settings

    def derive(self) -> dict[str, Tensor]:
        statistics = self.statistics
        means = statistics.sums.float().div_(statistics.counts[:, None])
        matrix, variance = whitening(statistics, self.settings.shrinkage)
        # The origin counts as one more class, so that a lone class has a direction too.
        centre = means.sum(0) / (len(means) + 1)
        rows = growing_product(means.sub_(centre), matrix)
        squared = rows.norm(dim=1) ** 2
        signal = torch.maximum(squared - variance / statistics.counts, LEAST_SIGNAL * squared)
        rows /= signal.sqrt().clamp(min=1e-12)[:, None]
        return {"centre": centre, "whitening": matrix, "rows": rows}

    def forward(self, inputs: Inputs) -> Scores:
        head = self.derived
        whitened = growing_product(inputs["features"] - head["centre"], head["whitening"])
        directions = self.settings.scale * F.normalize(whitened)
        return {"head": growing_product(directions, head["rows"].T)}
