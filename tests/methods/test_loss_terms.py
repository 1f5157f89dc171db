"""Loss terms against the papers' formulas, written out here in plain torch."""

import copy
import math
from dataclasses import dataclass

import pytest
import torch
from helpers import MINI_VIT, TINY, digits
from torch import Tensor, nn
from torch.nn import functional as F
from torch.testing import assert_close

from cambium import Model
from cambium.engine.batches import Batch
from cambium.engine.trainer import Trainer

STAGES = [digits(labels, slice(6)) for labels in ([0, 1], [2, 3, 4], [5, 6])]
VIT = TINY | {"backbone": MINI_VIT, "image_size": 32}


@dataclass
class Update:
    batch: Batch
    before: nn.Sequential
    after: nn.Sequential
    terms: dict[str, Tensor]
    gradients: dict[str, Tensor]


def snapshot(model):
    """A copy of the model's function from pixels to logits."""
    return copy.deepcopy(nn.Sequential(model.method.net, model.method.head)).eval()


def train(monkeypatch, model, images):
    """Learn a stage, and return the updates of its main phase."""
    updates, batches = [], []
    gradients_of, apply = Trainer.gradients, Trainer.apply

    def record_batch(trainer, loss, batch):
        batches.append(batch)
        return gradients_of(trainer, loss, batch)

    def record_update(trainer, gradients):
        before = snapshot(model)
        tensors = {name: tensor.clone() for name, tensor in gradients.tensors.items()}
        apply(trainer, gradients)
        if trainer.phase == "train":
            updates.append(Update(batches[-1], before, snapshot(model), gradients.terms, tensors))

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "gradients", record_batch)
        patch.setattr(Trainer, "apply", record_update)
        model.learn_stage(images)
    return updates


def clean_batch(model, images):
    return model.engine.batch(images.numbered_as(model.classes).with_view(model.engine.view))


def assert_term(update, name, expected):
    expected = float(expected.detach())
    assert expected > 1e-4, "the term is too small to be told from rounding"
    assert float(update.terms[name]) == pytest.approx(expected, rel=2e-3)


def soft_cross_entropy(student, teacher):
    return -((teacher / 2).softmax(1) * (student / 2).log_softmax(1)).sum(1).mean()


def slopes(net, pixels, labels):
    loss = F.cross_entropy(net(pixels), labels)
    return torch.autograd.grad(loss, list(net.parameters()))


def fisher(net, batch):
    """The mean over single images of the squared gradient of the true class's log-likelihood."""
    each = [slopes(net, batch.pixels[[row]], batch.labels[[row]]) for row in range(len(batch))]
    return [torch.stack(column).square().mean(0) for column in zip(*each, strict=True)]


def moves(start, end):
    """Each parameter's change. Rows that the head has gained since the start are left out."""
    pairs = zip(start.parameters(), end.parameters(), strict=True)
    return [after[: len(before)] - before.detach() for before, after in pairs]


def quadratic(importances, anchor, net):
    pairs = zip(importances, moves(anchor, net), strict=True)
    return sum((importance.detach() * move.square()).sum() for importance, move in pairs)


def assert_penalty(update, penalty):
    """The penalty is reported, and its gradient is added to that of the cross-entropy."""
    assert_term(update, "penalty", penalty)
    net, batch = update.before, update.batch
    total = penalty + F.cross_entropy(net(batch.pixels), batch.labels)
    expected = torch.autograd.grad(total, list(net.parameters()))
    for (name, _), slope in zip(net.named_parameters(), expected, strict=True):
        own_name = name.replace("0.", "net.", 1) if name[0] == "0" else f"head.{name[2:]}"
        assert_close(update.gradients[own_name], slope, atol=1e-5, rtol=1e-3)


def penalised(method, **settings):
    usual = {"epochs": 2, "batch_size": 6, "lr": 0.03, "softmax": "seen"}
    return Model(method, settings=usual | settings, **TINY)


@pytest.mark.parametrize("method", ["ewc", "online-ewc"])
def test_ewc_penalises_by_the_fisher_information_of_earlier_stages(monkeypatch, method):
    decay = {"decay": 0.5} if method == "online-ewc" else {}
    model = penalised(method, strength=3, fisher_label="true", **decay)
    anchors, informations = [], []
    for images in STAGES[:2]:
        model.learn_stage(images)
        anchors.append(snapshot(model))
        informations.append(fisher(anchors[-1], clean_batch(model, images)))
    update = train(monkeypatch, model, STAGES[2])[-1]
    latest = quadratic(informations[1], anchors[1], update.before)
    if method == "ewc":
        earlier = quadratic(informations[0], anchors[0], update.before)
    else:
        pairs = zip(informations[0], moves(anchors[1], update.before), strict=True)
        earlier = 0.5 * sum((old * move[: len(old)].square()).sum() for old, move in pairs)
    assert_penalty(update, 3 / 2 * (earlier + latest))


def gains(update):
    """Each weight's part in the fall of the loss, -g Δθ."""
    gradient = slopes(update.before, update.batch.pixels, update.batch.labels)
    pairs = zip(gradient, moves(update.before, update.after), strict=True)
    return [-slope * move for slope, move in pairs]


def summed(lists):
    return [sum(column) for column in zip(*lists, strict=True)]


def test_si_penalises_by_the_path_integral(monkeypatch):
    model = penalised("si", strength=0.7, damping=0.01)
    first = train(monkeypatch, model, STAGES[0])
    anchor = snapshot(model)
    pairs = zip(summed(map(gains, first)), moves(first[0].before, anchor), strict=True)
    importances = [gain.relu() / (move.square() + 0.01) for gain, move in pairs]
    update = train(monkeypatch, model, STAGES[1])[-1]
    assert_penalty(update, 0.7 * quadratic(importances, anchor, update.before))


def test_rwalk_penalises_by_the_fisher_information_and_the_scored_path(monkeypatch):
    model = penalised("rwalk", strength=2, recency=0.6, interval=2, damping=1e-4)
    first = train(monkeypatch, model, STAGES[0])
    anchor = snapshot(model)
    running = [torch.zeros_like(weight) for weight in anchor.parameters()]
    scores = []
    for interval in (first[:2], first[2:]):
        for update in interval:
            pairs = zip(running, fisher(update.after, update.batch), strict=True)
            running = [0.4 * old + 0.6 * new for old, new in pairs]
        moved = moves(interval[0].before, interval[-1].after)
        triples = zip(summed(map(gains, interval)), running, moved, strict=True)
        scores.append([gain / (f * move.square() / 2 + 1e-4) for gain, f, move in triples])

    def normalised(tensors):
        largest = max(tensor.max() for tensor in tensors)
        return [tensor.relu() / largest for tensor in tensors]

    importances = summed([normalised(running), normalised(summed(scores))])
    update = train(monkeypatch, model, STAGES[1])[-1]
    assert_penalty(update, 2 * quadratic(importances, anchor, update.before))


def test_e2_lora_distils_the_old_logits_from_the_net_without_the_new_update(monkeypatch):
    settings = {"epochs": 2, "batch_size": 9, "lr": 0.001, "net_lr_scale": 20000, "align_epochs": 0}
    model = Model("e2-lora", settings=settings, **VIT)
    model.learn_stage(STAGES[0])
    with torch.no_grad():
        model.method.head.weight *= 20  # so that the old logits notice a change of the features
    updates = train(monkeypatch, model, STAGES[1])
    start, update = updates[0].before, updates[-1]
    pixels, labels = update.batch.pixels, update.batch.labels
    teacher = (start(pixels)[:, :2] / 2).softmax(1)
    student = (start[1](update.before[0](pixels))[:, :2] / 2).softmax(1)
    divergence = (teacher * (teacher / student).log()).sum(1).mean()
    assert_term(update, "kd", 0.25 * 2**2 * divergence)
    assert_term(update, "ce", F.cross_entropy(update.before(pixels)[:, 2:], labels - 2))


def transported(net, batch, sources, targets):
    """The rows of `sources` mixed into rows for `targets` by Sinkhorn's iteration."""
    features = F.normalize(net[0](batch.pixels))
    centres = F.normalize(F.one_hot(batch.labels).T.float() @ features)
    cost = (centres[sources, None] - centres[targets]).abs().pow(3).sum(2).pow(1 / 3)
    plan = (-cost / 0.464).exp()
    for _ in range(200):
        plan = plan / (plan.sum(1, keepdim=True) * len(sources))
        plan = plan / (plan.sum(0) * len(targets))
    return plan.T @ F.normalize(net[1].weight[sources])


def test_coil_transports_rows_to_the_new_classes_and_then_back(monkeypatch):
    settings = {"epochs": 3, "batch_size": 100, "lr": 0.3, "prospective": 0.5, "retrospective": 2}
    model = Model("coil", settings=settings, **TINY)
    model.learn_stage(STAGES[0])
    teacher = snapshot(model)
    updates = train(monkeypatch, model, STAGES[1])
    everything = clean_batch(model, STAGES[0] + STAGES[1])
    old, new = [0, 1], [2, 3, 4]
    for epoch, update in enumerate(updates):
        net, pixels = update.before, update.batch.pixels
        logits, old_logits = net(pixels), teacher(pixels)
        assert_term(update, "ce", 3 / 5 * F.cross_entropy(logits, update.batch.labels))
        assert_term(update, "kd", 2 / 5 * soft_cross_entropy(logits[:, old], old_logits))
        rows = transported(net, everything, *((new, old) if epoch else (old, new)))
        cosines = F.normalize(net[0](pixels)) @ F.normalize(rows).T
        if epoch:
            expected = 2 * (epoch / 3) ** 2 * soft_cross_entropy(cosines, old_logits)
        else:
            expected = 0.5 * soft_cross_entropy(logits[:, new], cosines)
            assert_close(F.normalize(net[1].weight[new]), F.normalize(rows))
        assert_term(update, "transport", expected)


def test_dgr_adjusts_the_logits_by_the_prior_and_reweights_the_heads_gradient(monkeypatch):
    settings = {"epochs": 2, "batch_size": 11, "memory_per_class": 2, "distillation": 0.6}
    model = Model("dgr", settings=settings, **TINY)
    model.learn_stage(STAGES[0])
    teacher = snapshot(model)
    prior = torch.tensor([2, 2, 6, 6, 6]) / 22
    lengths = torch.zeros(5)
    for step, update in enumerate(train(monkeypatch, model, STAGES[1])):
        net, batch = update.before, update.batch
        logits = net(batch.pixels)
        ce = F.cross_entropy(logits + prior.log(), batch.labels)
        kd = soft_cross_entropy(logits[:, :2], teacher(batch.pixels))
        assert_term(update, "ce", ce)
        assert_term(update, "kd", 0.6 * 2 / 3 * kd)

        (ce_slope,) = torch.autograd.grad(ce, net[1].weight, retain_graph=True)
        (kd_slope,) = torch.autograd.grad(kd, net[1].weight)
        lengths += ce_slope.norm(dim=1)
        old, new = lengths[:2], lengths[2:]
        ratio = float(new.mean() / old.mean())
        old_weights = min(1, ratio) * old.min() / old
        new_weights = min(1, ratio * math.exp(-2 / 5)) * new.min() / new
        expected = torch.cat([old_weights, new_weights])[:, None] * ce_slope
        if step:
            expected = expected + expected.norm() * kd_slope / kd_slope.norm()
        assert_close(update.gradients["head.weight"], expected, atol=1e-4, rtol=1e-3)


def test_ssiat_has_a_margin_among_the_stages_classes_and_moves_the_old_means(monkeypatch):
    settings = {"epochs": 2, "first_epochs": 1, "lr": 0.3, "margin": 0.2, "dropout": 0}
    model = Model("ssiat", settings=settings | {"align_epochs": 1, "align_samples": 4}, **VIT)
    model.learn_stage(STAGES[0])
    before = snapshot(model)[0]
    update = train(monkeypatch, model, STAGES[1])[-1]
    net, head = update.before
    labels = update.batch.labels - 2
    cosines = F.normalize(net(update.batch.pixels)) @ F.normalize(head.weight[2:]).T
    assert_term(update, "ce", F.cross_entropy(20 * (cosines - 0.2 * F.one_hot(labels)), labels))

    old, new = (clean_batch(model, images) for images in STAGES[:2])
    drifts = update.after[0](new.pixels) - before(new.pixels)
    for label in (0, 1):
        mean = before(old.pixels[old.labels == label]).mean(0)
        weights = (-(before(new.pixels) - mean).square().sum(1) / (2 * 4**2)).exp() + 1e-5
        shift = weights @ drifts / weights.sum()
        assert shift.norm() > 0.01
        assert_close(model.method.classes.means[label], mean + shift, atol=1e-4, rtol=1e-4)
