"""The contract that every method is checked against, on real handwritten digits."""

import tempfile
from collections.abc import Mapping
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cambium.data.images import ImageSet
from cambium.data.named.mnist import Digits
from cambium.data.sources import Source
from cambium.data.view import View
from cambium.errors import UnsuitableError
from cambium.methods.base import registry
from cambium.methods.base.method import Method
from cambium.model.io import load
from cambium.model.model import Model

BACKBONE = "vit_tiny_patch16_224.augreg_in21k_ft_in1k"
# A digit does not survive small crops or mirroring.
VIEW = View(resize=224, mean=(0.5,) * 3, std=(0.5,) * 3, crop_area=(0.9, 1.0), flip=False)
STAGES = ((0, 1, 7), (2, 4), (3, 6))
TRAIN_PER_CLASS, TEST_PER_CLASS = 12, 12

LEAST_FIRST_STAGE = 0.6  # accuracy on three classes
LEAST_LAST_STAGE = 0.7  # between the last two classes
LEAST_KEPT = 0.3  # on the five old classes among all seven; a method that forgets ends near 0
FP32_TOLERANCE = 1e-3  # of the largest score
BF16_TOLERANCE = 0.1  # mean difference, of the scores' spread


def check_method(
    method: str | type[Method],
    settings: Mapping[str, Any] | None = None,
    backbone: str = BACKBONE,
    image_size: int = 32,
    **options: Any,
) -> None:
    """Test a method against the contract that all methods keep, on handwritten digits.

    Args:
        method: A method's name, `file.py:Class` or a class.
        settings: Hyperparameters with which it learns 12 images a class in a few steps.
        backbone: The backbone to test it on.
        image_size: The side of the net's input.
        **options: Other options of `Model`, such as `device`.

    Raises:
        AssertionError: Names the first part of the contract that the method breaks.

    Example:
        ```python
        def test_my_method():
            cambium.check_method("my_method.py:MyMethod", {"epochs": 2})
        ```
    """
    view = VIEW.at_size(image_size)
    defined = {"backbone": backbone, "preprocess": view, "settings": dict(settings or {})}
    _Contract(registry.resolve(method), defined | options).check()


class _Contract:
    def __init__(self, method: type[Method], options: dict[str, Any]) -> None:
        self.method = method
        self.runtime: dict[str, Any] = {
            "precision": "fp32",
            "cache": False,
            "progress": False,
            "workers": 1,
        }
        self.runtime |= {name: options[name] for name in ("device",) if name in options}
        self.options = self.runtime | options
        self.test = _digits(range(8), slice(TRAIN_PER_CLASS, TRAIN_PER_CLASS + TEST_PER_CLASS))
        self.test = self.test.of_classes([label for stage in STAGES for label in stage])

    def check(self) -> None:
        with tempfile.TemporaryDirectory() as folder:
            model = self.learns(folder)
            self.predicts_each_image_alone(model)
            self.continues_after_loading(model, folder)
            self.learns_a_lone_class(folder)
            self.agrees_across_precisions(model, folder)
        self.repeats(model)
        self.copes_with_odd_stages()
        if "order-independence" in self.method.offers:
            self.ignores_order(model)

    def learns(self, folder: str) -> Model:
        """Learn and predict every stage, and save after the second."""
        model = self._new()
        for index, stage in enumerate(STAGES):
            _learn_and_discard(model, _digits(stage))
            before = _state(model)
            accuracy = self._accuracy(model, stage, among=stage)
            _require(_same(before, _state(model), 0), "predicting changes its state")
            if index == 0:
                _require(
                    accuracy >= LEAST_FIRST_STAGE, f"it learns its first stage to {accuracy:.0%}"
                )
            if index == 1:
                model.save(folder)
        _require(accuracy >= LEAST_LAST_STAGE, f"it learns its last stage to {accuracy:.0%}")
        kept = self._accuracy(model, STAGES[0] + STAGES[1], among=sum(STAGES, ()))
        _require(self.method.forgets or kept >= LEAST_KEPT, f"it keeps {kept:.0%} of old classes")
        return model

    def predicts_each_image_alone(self, model: Model) -> None:
        together = model.scores(self.test, remember=False)
        shuffled = np.random.default_rng(0).permutation(len(self.test))
        for rows in (shuffled, shuffled[:1], shuffled[1:4]):
            apart = model.scores(self.test.subset(rows), remember=False)
            expected = {name: scores[rows] for name, scores in together.items()}
            _require(_same(expected, apart), "an image's scores depend on its batch")

    def continues_after_loading(self, model: Model, folder: str) -> None:
        loaded = load(folder, method=self.method, **self.runtime)
        loaded.learn(_digits(STAGES[2]))
        same = _same(model.scores(self.test), loaded.scores(self.test))
        _require(same, "saving, loading and continuing differs from an uninterrupted run")

    def learns_a_lone_class(self, folder: str) -> None:
        """Require that a lone class, whose softmax has no gradient, is learnt or declined."""
        model = load(folder, method=self.method, **self.runtime)
        images = _digits(STAGES[2][-1:])
        try:
            model.learn(images)
        except UnsuitableError:
            return
        scores = model.scores(images).prediction
        named = bool((scores.argmax(1) == len(model.classes) - 1).any())
        _require(named, "it accepts a stage of one new class, but never names that class")

    def agrees_across_precisions(self, model: Model, folder: str) -> None:
        model.save(folder)
        full = model.scores(self.test)
        loaded = load(folder, method=self.method, **self.runtime)
        _require(_same(full, loaded.scores(self.test)), "a loaded model predicts differently")
        in_bf16: dict[str, Any] = self.runtime | {"precision": "bf16"}
        half = load(folder, method=self.method, **in_bf16)
        for name, scores in half.scores(self.test).items():
            error = (scores - full[name]).abs().mean() / full[name].std()
            _require(
                bool(error < BF16_TOLERANCE), f"bf16 moves {name!r} by {error:.0%} of its spread"
            )

    def repeats(self, model: Model) -> None:
        """Require the same result from a run that has other workers and never sees a test image."""
        again = self._new(workers=3)
        for stage in STAGES:
            again.learn(_digits(stage))
        _require(
            _same(model.scores(self.test), again.scores(self.test)),
            "its result depends on the workers, on unseeded randomness or on the test images",
        )

    def copes_with_odd_stages(self) -> None:
        few, one = slice(0, 3), slice(0, 1)
        stages = [
            _digits([0], few),
            _digits([1], one) + _digits([2, 3], few),
            _digits([0, 2], slice(3, 5)),  # no new class
            _digits([4], one) + _digits([1], slice(1, 2)),
        ]
        model = self._new(plan=(len(stages), 5))
        for images in stages:
            before = _state(model)
            try:
                model.learn_stage(images)
            except UnsuitableError:
                _require(_same(before, _state(model), 0), "it declines a stage after changing")
                continue
            for scores in model.scores(self.test.subset(slice(0, 2))).values():
                _require(scores.shape == (2, len(model.classes)), "its scores miss a class")
                _require(bool(scores.isfinite().all()), "a tiny stage leaves scores not finite")

    def ignores_order(self, model: Model) -> None:
        backwards = self._new()
        for stage in reversed(STAGES):
            backwards.learn(_digits(stage))
        columns = [backwards.classes.index(name) for name in model.classes]
        scores = {name: s[:, columns] for name, s in backwards.scores(self.test).items()}
        _require(_same(model.scores(self.test), scores), "its result depends on the class order")

    def _new(self, **changes: Any) -> Model:
        planned: dict[str, Any] = {"plan": (len(STAGES), sum(map(len, STAGES)))}
        return Model(self.method, **planned | self.options | changes)

    def _accuracy(self, model: Model, digits: tuple[int, ...], among: tuple[int, ...]) -> float:
        images = self.test.of_classes(digits)
        scores = model.scores(images).prediction
        columns = [model.classes.index(str(digit)) for digit in among]
        return float((np.array(among)[scores[:, columns].argmax(1)] == images.labels).mean())


@cache
def _all_digits() -> ImageSet:
    return Digits().load().train


def _digits(labels: Any, rows: slice = slice(TRAIN_PER_CLASS)) -> ImageSet:
    images = _all_digits()
    return images.subset(np.concatenate([np.flatnonzero(images.labels == c)[rows] for c in labels]))


def _learn_and_discard(model: Model, images: ImageSet) -> None:
    """Learn a stage whose images are gone afterwards, unless the method has stored them."""
    files = dict(enumerate(source.read() for source in images.sources))

    def fetch(row: int) -> bytes:
        _require(row in files, "it reads an earlier stage's image that it did not store")
        return files[row]

    sources = [Source(f"digit {row}", partial(fetch, row)) for row in files]
    model.learn(ImageSet(sources, images.labels, images.classes))
    files.clear()


def _state(model: Model) -> dict[str, Tensor]:
    return {name: tensor.clone() for name, tensor in model.method.state_dict().items()}


def _same(
    expected: Mapping[str, Tensor], actual: Mapping[str, Tensor], tolerance: float = FP32_TOLERANCE
) -> bool:
    def close(a: Tensor, b: Tensor) -> bool:
        if torch.equal(a, b) or not tolerance or a.shape != b.shape:
            return torch.equal(a, b)
        return bool((a - b).abs().max() <= tolerance * a.abs().max())

    return set(expected) == set(actual) and all(close(expected[k], actual[k]) for k in expected)


def _require(condition: bool, fault: str) -> None:
    if not condition:
        raise AssertionError(f"The method breaks the contract: {fault}.")
