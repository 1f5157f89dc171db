"""The classic methods' losses against their papers' formulas, and what must not move."""

import copy

import numpy as np
import pytest
import torch
from helpers import SMALL, TINY, declared, digits
from torch.nn import functional as F
from torch.testing import assert_close

from cambium import CambiumError, Model
from cambium.data.stage import Stage
from cambium.engine.trainer import Trainer
from cambium.methods.agem import projected
from cambium.methods.base.finetune import NetMethod
from cambium.methods.lwm import grad_cam

STAGES = [digits(labels, slice(20)) for labels in ([0, 1], [2, 3], [4, 5])]
TEST = digits(range(6), slice(100, 130))
RESNET = "scratch:cifar-resnet8"


def learnt(method, stages=3, net=TINY, **settings):
    usual = declared(
        method, epochs=3, batch_size=10, lr=0.03, memory_per_class=5, balanced_epochs=1
    )
    model = Model(method, plan=(3, 6), settings=usual | settings, **net)
    for images in STAGES[:stages]:
        model.learn_stage(images)
    return model


@pytest.fixture
def steps(monkeypatch):
    """Each gradient's phase, batch and terms, with the logits of that moment."""
    found, original = [], Trainer.gradients

    def recording(trainer, loss, batch):
        gradients = original(trainer, loss, batch)
        with torch.no_grad():
            logits = trainer.module.logits(batch.pixels) if batch.pixels.ndim == 4 else None
        found.append((trainer.phase, batch, gradients.terms, logits))
        return gradients

    monkeypatch.setattr(Trainer, "gradients", recording)
    return found


def kd(student, teacher):
    return -((teacher / 2).softmax(1) * (student / 2).log_softmax(1)).sum(1).mean()


def third_stage(method, steps, **settings):
    """The method before the stage, and after it."""
    model = learnt(method, 2, **settings)
    teacher = model.method.teacher()
    steps.clear()
    model.learn_stage(STAGES[2])
    return teacher, model.method


@pytest.mark.parametrize(
    ("softmax", "classes"), [("current", [2, 4]), ("seen", [0, 4]), ("all", [0, 6])]
)
def test_the_softmax_covers_the_classes_asked_for(steps, softmax, classes):
    learnt("finetune", 2, softmax=softmax)
    _, batch, terms, logits = steps[-1]
    first, end = classes
    assert logits.shape[1] >= end
    assert_close(terms["ce"], F.cross_entropy(logits[:, first:end], batch.labels - first))


def test_replayed_images_compete_within_their_own_task(steps):
    learnt("naive-rehearsal", 2, softmax="current", batch_size=100)
    _, batch, terms, logits = steps[-1]
    own = logits.view(-1, 2, 2)[torch.arange(len(batch)), batch.labels // 2]
    assert batch.labels.bincount().tolist() == [20] * 4  # five exemplars, four times
    assert_close(terms["ce"], F.cross_entropy(own, batch.labels % 2))


@pytest.mark.parametrize("method", ["fixed-representation", "multiple-models"])
def test_what_gives_the_old_scores_stays_bit_for_bit(method):
    model = learnt(method, 1, TINY | {"backbone": RESNET}, weight_decay=0.01)
    before, state = model.scores(TEST)["head"], copy.deepcopy(model.method.state_dict())
    model.learn_stage(STAGES[1])
    after = model.method.state_dict()
    assert all(torch.equal(after[n][: len(t)] if t.ndim else after[n], t) for n, t in state.items())
    assert_close(model.scores(TEST)["head"][:, :2], before)  # a wider product may round otherwise


@pytest.mark.parametrize("method", ["ewc", "si", "mas", "lucir"])
def test_decay_and_momentum_leave_old_rows_alone(method):
    model = learnt(method, 1, weight_decay=0.01, keep_optimizer=True)
    before = model.method.head.weight.clone()
    model.learn_stage(STAGES[1])
    assert torch.equal(model.method.head.weight[:2], before)


@pytest.mark.parametrize(
    ("method", "strength"),
    [("ewc", 1e4), ("online-ewc", 1e4), ("si", 100), ("rwalk", 100), ("mas", 1)],
)
def test_a_penalty_keeps_the_first_tasks_scores(method, strength):
    def drift(strength):
        model = learnt(method, 1, strength=strength, optimizer="adam", lr=3e-3, epochs=30)
        before = model.scores(STAGES[0])["head"].diff()
        model.learn_stage(STAGES[1])
        return (model.scores(STAGES[0])["head"][:, :2].diff() - before).abs().mean()

    assert drift(strength) < 0.6 * drift(0)  # units that were dead have no importance


def test_rwalk_with_exemplars_says_that_it_stores_images():
    needs = [learnt("rwalk", 1, memory_per_class=count).method.needs for count in (0, 2)]
    assert ["stored-images" in each for each in needs] == [False, True]


@pytest.mark.parametrize("per_head", [False, True])
def test_lwf_distils_over_the_old_classes_alone(steps, per_head):
    teacher, _ = third_stage("lwf", steps, per_head=per_head, by_stage_count=per_head)
    _, batch, terms, z = steps[-1]
    old, ce = teacher(batch.pixels), F.cross_entropy(z[:, 4:], batch.labels - 4)
    heads = (kd(z[:, :2], old[:, :2]) + kd(z[:, 2:4], old[:, 2:4])) / 2
    expected = (ce / 3, 2 / 3 * 4 * heads) if per_head else (ce, kd(z[:, :4], old))
    assert_close((terms["ce"], terms["kd"]), expected)


def test_grad_cam_of_a_pooled_net_is_its_class_activation_map():
    method, pixels = learnt("lwm", 1, TINY | {"backbone": RESNET}).method, torch.randn(3, 3, 16, 16)
    features, maps, laid_out = method.net.with_map(pixels)
    expected = torch.einsum("k,bkhw->bhw", method.head.weight[1], maps).relu().flatten(1)
    assert_close(grad_cam(method.head(features)[:, 1], maps, laid_out), F.normalize(expected))


@pytest.mark.parametrize("backbone", [RESNET, SMALL["backbone"], "convnext_atto.d2_in1k"])
def test_lwms_attention_term_has_a_gradient(monkeypatch, backbone):
    model = learnt("lwm", 2, SMALL | {"backbone": backbone, "device": "cpu"}, epochs=0)
    method, batch = (
        model.method,
        model.engine.batch(STAGES[1].subset([0, 30]).with_view(model.engine.view)),
    )
    losses = []
    monkeypatch.setattr(Trainer, "fit", lambda trainer, loss, images: losses.append(loss))
    method.learn(Stage(1, 2, 4, images=STAGES[1]))
    (loss,) = losses
    assert loss(batch)["attention"] < 1e-3
    first = next(p for p in method.net.parameters() if p.ndim == 4)
    with torch.no_grad():
        first += 0.1 * first.std() * torch.randn_like(first)
    assert_close(
        method.net.with_map(batch.pixels)[0], method.net(batch.pixels), atol=1e-3, rtol=1e-3
    )
    assert torch.autograd.grad(loss(batch)["attention"], first)[0].norm() > 1e-3


def test_lwm_declines_an_mlp():
    with pytest.raises(CambiumError, match="spatial map"):
        learnt("lwm")


def test_er_takes_one_mean_over_stream_and_memory(steps):
    learnt("er", 2, replay_size=4)
    _, batch, terms, logits = steps[-1]
    assert len(batch) == 14
    assert_close(terms, {"ce": F.cross_entropy(logits, batch.labels)})


def test_er_ace_masks_the_stream_alone(steps):
    learnt("er-ace", 2)
    _, batch, terms, z = steps[-1]
    y = batch.labels
    expected = F.cross_entropy(z[:10, 2:], y[:10] - 2), F.cross_entropy(z[10:], y[10:])
    assert_close((terms["ce"], terms["replay"]), expected)


@pytest.mark.parametrize(("distance", "power"), [("mse", 2), ("l1", 1)])
@pytest.mark.parametrize("micro_batch", [None, 7])
def test_derpp_matches_the_logits_of_the_step_that_stored_each_image(
    steps, distance, power, micro_batch
):
    net = TINY | {"micro_batch": micro_batch}
    learnt("derpp", 2, net, epochs=1, softmax="seen", distance=distance, replay_size=6)
    past = {
        image.numpy().tobytes(): logits
        for _, batch, _, z in steps
        for image, logits in zip(batch.pixels[:10], z, strict=False)
    }
    _, batch, terms, z = steps[-1]
    stored = [past[image.numpy().tobytes()] for image in batch.pixels[10:16]]
    each = [
        ((now[: len(then)] - then).abs() ** power).mean()
        for now, then in zip(z[10:], stored, strict=False)
    ]
    assert {len(then) for then in stored} == {2, 4}
    expected = {
        "ce": F.cross_entropy(z[:10], batch.labels[:10]),
        "dark": 0.2 * torch.stack(each).mean(),
        "replay": 0.5 * F.cross_entropy(z[16:], batch.labels[16:]),
    }
    assert_close(terms, expected)


def test_a_reservoir_stores_images_unaugmented():
    model = learnt("er", 1, TINY | {"preprocess": "cifar", "view": {"jitter": True}}, epochs=1)
    clean = model.engine.batch(STAGES[0].with_view(model.engine.view)).decoded
    stored = model.method.memory.at(torch.arange(40))["pixels"]
    assert {i.numpy().tobytes() for i in stored} == {i.numpy().tobytes() for i in clean}


def test_agem_projects_all_layers_as_one_and_only_when_they_conflict():
    def named(a, b):
        return {"a": torch.tensor([a]), "b": torch.tensor([b])}

    assert_close(projected(named(3.0, -1.0), named(1.0, 1.0)), named(3.0, -1.0))
    assert_close(projected(named(1.0, -3.0), named(1.0, 1.0)), named(2.0, -2.0))


def test_the_papers_icarl_has_sigmoids_and_predicts_by_nearest_mean(steps):
    teacher, method = third_stage("icarl", steps, variant="paper")
    _, batch, terms, z = steps[-1]
    t = torch.cat([teacher(batch.pixels).sigmoid(), torch.eye(6)[batch.labels, 4:]], 1)
    assert_close(terms["bce"], -(t * F.logsigmoid(z) + (1 - t) * F.logsigmoid(-z)).mean())
    stored = method.memory.images(method.engine.view)
    features = F.normalize(method.encode(stored))
    means = F.normalize(features.view(6, 5, -1).mean(1))
    assert_close(next(iter(method({"features": features}).values())), features @ means.T)


def test_eeil_distils_each_head_and_then_the_new_one_on_a_balanced_set(steps):
    teacher, _ = third_stage("eeil", steps, batch_size=100, epochs=2)
    (_, batch, terms, z), (phase, balanced, last_terms, last) = steps[-2:]
    old = teacher(batch.pixels)
    assert_close(terms["kd"], kd(z[:, :2], old[:, :2]) + kd(z[:, 2:4], old[:, 2:]))
    assert (phase, balanced.labels.bincount().tolist()) == ("balance", [5] * 6)
    assert_close(last_terms["kd"], sum(kd(head, head) for head in last.split(2, 1)))


@pytest.mark.parametrize(
    ("budget", "each"), [({"memory_per_class": 4}, 4), ({"memory_size": 20}, 3)]
)
def test_eeils_dynamic_and_static_memories(budget, each):
    method = learnt("eeil", **{"memory_per_class": None} | budget).method
    assert np.bincount(method.memory.images(method.engine.view).labels).tolist() == [each] * 6


def test_bic_fits_one_pair_on_images_that_training_never_saw(steps):
    teacher, method = third_stage("bic", steps, held_out=0.4, epochs=1, batch_size=100)
    (_, trained, terms, z), (_, held, *_) = steps[:2]
    assert (trained.labels.bincount().tolist(), held.labels.bincount().tolist()) == (
        [3] * 4 + [18] * 2,
        [2] * 6,
    )
    ce = F.cross_entropy(z, trained.labels)
    assert_close(terms, {"ce": ce / 3, "kd": 2 / 3 * kd(z[:, :4], teacher(trained.pixels))})
    scale = method.head.scale
    assert torch.equal(scale[:4], teacher[1].scale)
    assert scale[0] == 1 != scale[4] == scale[5]
    assert steps[-1][2]["ce"] < steps[1][2]["ce"]


def test_wa_leaves_new_rows_as_long_as_the_old():
    norms = learnt("wa").method.head.weight.norm(dim=1)
    assert_close(norms[4:].mean(), norms[:4].mean())


def test_lucirs_three_terms(steps):
    teacher, method = third_stage(
        "lucir", steps, epochs=1, batch_size=100, lr=1e-9, first_lr=0.03, scale=4
    )
    _, batch, terms, z = steps[-1]
    cosines, old = z / method.head.scale.detach(), batch.labels < 4
    own = cosines[old, batch.labels[old]][:, None]
    assert_close(terms["margin"], (0.5 - own + cosines[old, 4:]).relu().sum(1).mean())
    assert teacher[0](batch.pixels).min() < 0  # no last ReLU
    model = learnt("lucir", 2)
    before = copy.deepcopy(model.method.net)
    model.learn_stage(STAGES[2])
    assert steps[-1][2]["features"] > 0
    assert F.cosine_similarity(before(batch.pixels), model.method.net(batch.pixels)).mean() > 0.9


def test_gdumb_starts_afresh_and_never_trains_on_the_stream(steps):
    model = learnt("gdumb", 2, memory_size=8, epochs=1, cutmix=0.5)
    assert [batch.labels.bincount().tolist() for _, batch, *_ in steps] == [[4, 4], [2] * 4]
    model.method.settings = model.method.settings.replace(epochs=0)
    model.learn_stage(STAGES[2])
    assert_close(model.method.net.state_dict(), model.engine.backbone.net.state_dict())


@pytest.mark.parametrize(
    "method",
    ["joint", "gdumb", "er", "er-ace", "derpp", "naive-rehearsal", "eeil", "bic", "wa", "lucir"],
)
def test_a_memory_beats_fine_tuning_by_a_wide_margin(method):
    def accuracy(method):
        model = learnt(
            method,
            epochs=20,
            momentum=0.9,
            softmax="seen",
            **declared(method, scale=8, balanced_epochs=5),
        )
        return (model.scores(TEST)["head"].argmax(1).numpy() == TEST.labels).mean()

    assert accuracy(method) > accuracy("finetune") + 0.2


def test_a_net_method_is_scored_online_only_if_it_says_that_it_can_be():
    class Peeking(NetMethod):
        name = "peeking"

        def learn(self, stage):
            self.start_rows(stage.images, stage.known)

    with pytest.raises(CambiumError, match="cannot be scored online"):
        Peeking.require_online(boundaries_given=True)
    Peeking.offers = frozenset({"online-scoring"})
    Peeking.require_online(boundaries_given=True)
