import copy
from dataclasses import replace
from types import SimpleNamespace
from typing import Literal

import pytest
import torch
from helpers import digits, small_model
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from cambium import CambiumError, LossOutput, Method
from cambium.engine.optimising import Training
from cambium.engine.trainer import Trainer


def setup(**options):
    engine = small_model(**options).engine
    net = nn.Sequential(nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Linear(48, 3))
    return engine, net, engine.batch(digits(range(3), slice(4)).with_view(engine.view))


@pytest.mark.parametrize("micro_batch", [None, 5])
def test_logged_values_are_recorded_and_outputs_returned_but_neither_is_optimised(micro_batch):
    engine, net, batch = setup(micro_batch=micro_batch)
    reference, shown = copy.deepcopy(net), {}
    watcher = SimpleNamespace(on_step_end=lambda phase, epoch, values: shown.update(values))
    engine = replace(engine, callbacks=(watcher,))

    def loss(part):
        logits = net(part.pixels)
        logged = {"size": logits.square().mean(), "zeros": (part.labels == 0).float().mean().item()}
        terms = {"ce": F.cross_entropy(logits, part.labels), "off": 0}
        return LossOutput(terms, logged, {"logits": logits})

    trainer = Trainer(engine, net, Training())
    gradients = trainer.gradients(loss, batch)
    logits = reference(batch.pixels)
    ce = F.cross_entropy(logits, batch.labels)
    ce.backward()
    assert_close(gradients.tensors, {n: p.grad for n, p in reference.named_parameters()})
    assert_close(gradients.outputs, {"logits": logits})
    trainer.apply(gradients)
    (row,) = engine.history.of_stage()
    assert row["losses"] == pytest.approx({"ce": ce.item(), "off": 0})
    assert row["logged"] == pytest.approx({"size": logits.square().mean().item(), "zeros": 1 / 3})
    assert set(shown) == {"ce", "off", "size", "zeros"}


def test_a_bare_tensor_is_the_only_term():
    engine, net, batch = setup()
    trainer = Trainer(engine, net, Training())
    bare = trainer.gradients(lambda part: net(part.pixels).mean(), batch)
    named = trainer.gradients(lambda part: {"loss": net(part.pixels).mean()}, batch)
    assert_close((bare.tensors, bare.terms), (named.tensors, named.terms))


@pytest.mark.parametrize("optimizer", ["sgd", "adam", "adagrad"])
def test_a_step_whose_terms_are_all_switched_off_moves_nothing(optimizer):
    engine, net, batch = setup()
    before = copy.deepcopy(net.state_dict())
    training = Training(optimizer=optimizer, clip_norm=1)
    Trainer(engine, net, training).fit(lambda part: {"kd": torch.zeros(())}, batch)
    assert_close(net.state_dict(), before)


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (lambda each: {"ce": each.mean(), "kd": each}, r"'kd' has the shape \(12,\).*\.mean\(\)"),
        (lambda each: each, "has the shape"),
        (lambda each: {"ce": each.mean(), "top": each.detach().max()}, "'top' has no gradient"),
        (lambda each: {"ce": each.mean(), "count": (each > 0).sum()}, "logged={'count'"),
        (lambda each: each.mean().item(), r"no gradient.*\.item\(\)"),
        (lambda each: None, "returned NoneType"),
        (lambda each: (each.mean(), {}), "returned tuple"),
        (lambda each: {}, "no term"),
        (lambda each: {"ce": None}, "must be a scalar tensor"),
        (lambda each: LossOutput(each.mean()), "terms must be a dict"),
        (lambda each: LossOutput({"ce": each.mean()}, {"ce": 1.0}), "names both"),
        (lambda each: LossOutput({"ce": each.mean()}, {"each": each}), "only scalars are logged"),
        (lambda each: LossOutput({"ce": each.mean()}, outputs={"x": each[:2]}), "a row for each"),
        (lambda each: nn.Linear(1, 1).bias.sum(), "depends on no trained parameter"),
    ],
)
def test_a_result_that_would_not_train_as_meant_is_refused(result, message):
    engine, net, batch = setup()

    def loss(part):
        return result(F.cross_entropy(net(part.pixels), part.labels, reduction="none"))

    with pytest.raises(CambiumError, match=message):
        Trainer(engine, net, Training()).fit(loss, batch)


@pytest.mark.parametrize("setting", [{"optimizer": "rmsprop"}, {"schedule": "linear"}])
def test_a_widened_setting_never_runs_something_else(setting):
    class Widened(Training):
        optimizer: Literal["sgd", "rmsprop"] = "sgd"
        schedule: Literal["constant", "linear"] = "constant"

    engine, net, batch = setup()
    ((name, value),) = setting.items()
    with pytest.raises(CambiumError, match=f"no {name} '{value}'"):
        Trainer(engine, net, Widened(**setting)).fit(lambda part: net(part.pixels).mean(), batch)


def test_a_torch_optimiser_is_refused_in_any_place():
    engine, net, _ = setup()
    adam = torch.optim.Adam(net.parameters())
    for arguments in ([adam], [Training(), adam], [Training(), "train", adam]):
        with pytest.raises(CambiumError, match="Adam"):
            Trainer(engine, net, *arguments)


def test_forward_may_return_a_bare_tensor():
    class Bare(Method):
        def grow(self, layout):
            self.register_buffer("means", torch.zeros(layout.total, self.engine.backbone.width))

        def learn(self, stage):
            features = self.encode(stage.images)
            for label in stage.new:
                self.means[label] = features[stage.images.labels == label].mean(0)

        def forward(self, inputs):
            return -torch.cdist(inputs["features"], self.means)

    model, images = small_model(Bare), digits(range(3), slice(1))
    model.learn_stage(images)
    assert model.scores(images)["head"].argmax(1).tolist() == images.labels.tolist()
