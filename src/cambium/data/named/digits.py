"""The handwritten digits that ship with scikit-learn (Alpaydin and Kaynak, UCI, 1998)."""

from pathlib import Path

from cambium.data.objects import read_pair
from cambium.data.splits import Splits


class Digits:
    summary = "10 classes, 1,797 grey 8x8 images, unsplit; ships with scikit-learn"

    def load(self, data_dir: Path | None = None) -> Splits:
        from sklearn.datasets import load_digits

        digits = load_digits()
        return Splits(read_pair(digits.images / 16, digits.target))
