import pytest
import torch
from helpers import SMALL, digits, quick_contract, small_model
from torch.testing import assert_close
from toy_methods import GrowingAdapters, ReplayStream

import cambium
from cambium.methods.base import registry
from cambium.methods.simplecil import SimpleCIL
from cambium.testing import check_method


@pytest.mark.parametrize("method", registry.available())
def test_every_method_keeps_the_contract(method):
    check_method(method, **quick_contract(method))


@pytest.mark.parametrize("method", [GrowingAdapters, ReplayStream])
def test_the_engine_carries_growing_and_streaming_methods(method):
    check_method(method)


def test_a_stream_saved_in_the_middle_of_a_stage_continues_the_same(tmp_path):
    model = small_model(ReplayStream, settings={"capacity": 10, "epochs": 1})
    model.learn(digits([0, 1], slice(4)))
    stream = digits([0, 1], slice(4, 24)).with_view(model.engine.view)
    batches = list(model.engine.batches(stream, model.engine.shuffled(40, 8)))
    for batch in batches[:2]:
        model.method.observe(batch)
    model.save(tmp_path / "model")
    loaded = cambium.load(tmp_path / "model", method=ReplayStream, progress=False)
    for batch in batches[2:]:
        model.method.observe(batch)
        loaded.method.observe(batch)
    assert (loaded.method.memory.offered, loaded.method.optimiser.steps) == (48, 6)
    assert_close(loaded.method.state_dict(), model.method.state_dict(), atol=0, rtol=0)


def test_growing_adapters_leave_old_ones_and_their_features_alone():
    data = {"data": digits(range(4)), "test_data": digits(range(4), slice(10, 13))}
    result = cambium.run(method=GrowingAdapters, increment=2, **data, **SMALL)
    # 40 training images under their own adapter, and 12 test images under each of two.
    assert result.images_encoded == 40 + 2 * 12


class NormalisesOverTheBatch(SimpleCIL):
    def forward(self, inputs):
        return super().forward({"features": inputs["features"] + 0.1 * inputs["features"].mean(0)})


class CountsPredictions(SimpleCIL):
    def forward(self, inputs):
        self.head.statistics.tensors["sums"] *= 1.001
        return super().forward(inputs)


class KeepsStateOutside(SimpleCIL):
    stages = 1

    def learn(self, stage):
        super().learn(stage)
        self.stages += 1

    def forward(self, inputs):
        return {"head": self.stages * super().forward(inputs)["head"]}


class Forgets(SimpleCIL):
    def learn(self, stage):
        self.head.statistics.tensors["sums"].zero_()
        super().learn(stage)


class LearnsNothing(SimpleCIL):
    def encode(self, images):
        return torch.ones_like(super().encode(images))


class RereadsOldImages(SimpleCIL):
    def learn(self, stage):
        self.first = getattr(self, "first", stage.images)
        self.engine.batch(self.first)
        super().learn(stage)


class LearnsFromTestImages(SimpleCIL):
    seen = 0

    def forward(self, inputs):
        self.seen = inputs["features"].mean(0)
        return super().forward(inputs)

    def learn(self, stage):
        super().learn(stage)
        if stage.known == 3:
            self.head.statistics.tensors["sums"] += self.seen


class FailsOnOneImage(SimpleCIL):
    def forward(self, inputs):
        return {"head": super().forward(inputs)["head"] / torch.log(self.head.statistics.counts)}


class IgnoresALoneClass(SimpleCIL):
    def encode(self, images):
        features = super().encode(images)
        return -features if len(images.present) == 1 else features


@pytest.mark.parametrize(
    ("method", "fault"),
    [
        (NormalisesOverTheBatch, "depend on its batch"),
        (CountsPredictions, "predicting changes"),
        (KeepsStateOutside, "uninterrupted"),
        (Forgets, "of old classes"),
        (LearnsNothing, "first stage"),
        (RereadsOldImages, "did not store"),
        (LearnsFromTestImages, "test images"),
        (FailsOnOneImage, "tiny stage"),
        (IgnoresALoneClass, "never names"),
    ],
)
def test_the_contract_catches_faulty_methods(method, fault):
    with pytest.raises(AssertionError, match=fault):
        check_method(method)
