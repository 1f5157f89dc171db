"""The engine of each stage, and the callbacks that watch training."""

import numpy as np
import pytest
import torch
from helpers import TINY, digits
from torch.nn import functional as F

import cambium
from cambium.engine.core import Callback
from cambium.parts.heads import LinearHead

STAGES = [digits([0, 1], slice(4)), digits([2, 3], slice(4))]


class KeepsItsTrainer(cambium.StreamMethod):
    """A plug-in that makes its one trainer before any stage."""

    def __init__(self, settings, engine):
        super().__init__(settings, engine)
        self.net = engine.backbone.trainable_copy()
        self.head = LinearHead(engine.backbone.width)
        self.trainer = cambium.Trainer(engine, self, settings)

    def grow(self, layout):
        self.head.grow(layout.total)

    def observe(self, batch):
        self.trainer.apply(self.trainer.gradients(self.loss, batch))

    def loss(self, batch):
        return F.cross_entropy(self.head(self.net(batch.pixels)), batch.labels)

    def encoders(self):
        return {"features": self.net}

    def forward(self, inputs):
        logits = self.head(inputs["features"])
        return {"mine": logits, "head": -logits}


class Recorder(Callback):
    def __init__(self):
        self.events = []

    def on_batch_begin(self, batch):
        self.events.append("batch")

    def on_step_end(self, phase, epoch, values):
        self.events.append("step")


def new_model():
    return cambium.Model(KeepsItsTrainer, settings={"batch_size": 4, "epochs": 2}, **TINY)


def test_a_trainer_that_the_method_keeps_follows_the_stage_and_its_callbacks():
    model, recorder = new_model(), Recorder()
    model.learn_stage(STAGES[0])
    first = model.engine
    model.learn_stage(STAGES[1], [recorder])
    assert recorder.events == ["batch", "step", "batch", "step", "step", "step"]
    assert (first.stage, model.method.trainer.engine.stage) == (0, 1)
    assert model.engine.history.of_stage(1)


def test_a_stream_has_the_same_events_as_a_stage():
    model, recorder = new_model(), Recorder()
    rows = np.split(np.arange(8), 2)
    epochs = list(model.learn_stream(model.stream_loader(STAGES[0]), [rows, rows], [recorder]))
    assert epochs == [0, 0, 1, 1]
    assert recorder.events == ["batch", "step", "batch", "step", "step", "step"]


def test_callbacks_end_with_their_stage_even_if_it_fails():
    model, failing = new_model(), Recorder()
    failing.on_step_end = lambda *_: 1 / 0
    with pytest.raises(ZeroDivisionError):
        model.learn_stage(STAGES[0], [failing])
    assert model.engine.callbacks == model.method.trainer.engine.callbacks == ()


def test_a_copy_of_a_model_leaves_its_draws_alone():
    model = new_model()
    for images in STAGES:
        model.learn_stage(images)
    before = model.engine.rng("key").random()
    twin = model.empty_copy()
    assert model.engine.rng("key").random() == before != twin.engine.rng("key").random()


def test_the_first_scores_predict_whatever_their_name():
    model = new_model()
    model.learn_stage(STAGES[0])
    scores = model.scores(STAGES[0])
    assert torch.equal(scores.prediction, scores["mine"])
    assert list(scores.others) == ["head"]
