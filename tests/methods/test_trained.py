"""What is particular to each trained method. `test_contract.py` has what they share."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import SMALL, declared, digits, small_model
from torch.nn import functional as F
from torch.testing import assert_close

import cambium
from cambium import CambiumError
from cambium.engine.trainer import Trainer
from cambium.methods.base import registry
from cambium.methods.base.tuning import AS_PUBLISHED
from cambium.methods.coda_prompt import CodaPrompt
from cambium.nets.insertions import BlockInsertions, Insertions
from cambium.nets.splitting import split_last_block

PINNED = json.loads((Path(__file__).parent / "pinned_losses.json").read_text())
TRAINED = [
    name
    for name, kind in registry.available().items()
    if "epochs" in kind.Settings.model_fields and name not in ("acil", "loranpac")
]
ON_IMAGENET, RESNET = ("finetune", "memo", "aper-finetune", "lucir", "lwm"), "scratch:cifar-resnet8"
STAGES = [digits([0, 1], slice(4)), digits([2, 3, 4], slice(4))]
# The papers' values, where the defaults for a pre-trained net are others.
PUBLISHED = {
    "l2p": {"readout": "prompts"},
    "duct": {"transport": 0.25},
    "der-dark": {"optimizer": "sgd", "alpha": 0.3, "least_crop": None},
    "derpp": {"alpha": 0.2, "beta": 0.5, "least_crop": None},
    "real-deel": {"optimizer": "adam", "alpha": 1.2, "beta": 0, "least_crop": None},
}


def learnt(method, stages=2, backbone=SMALL["backbone"], **settings):
    short = {"epochs": 1, "first_epochs": 1, "lr": 1e-4, "memory_per_class": 2, "width": 50}
    short |= {"align_samples": 8, "head_epochs": 1}
    short |= AS_PUBLISHED | PUBLISHED.get(method, {})
    settings = declared(method, **short, balanced_epochs=1, correction_epochs=2) | settings
    model = small_model(method, backbone=backbone, settings=settings, plan=(2, 5), device="cpu")
    for images in STAGES[:stages]:
        model.learn_stage(images)
    return model


def losses_of(method):
    """The loss terms of every epoch of a tiny run, in order."""
    model, rows = learnt(method, stages=0, epochs=2), []
    for index, images in enumerate(STAGES):
        model.learn_stage(images)
        history = model.engine.history.of_stage(index)
        rows += [
            row["losses"] for row in history if row["phase"] != "alignment" or row["epoch"] < 2
        ]
    return rows


@pytest.mark.parametrize("method", PINNED)
def test_losses_are_as_pinned(method):
    """These move only when a formula, an initialisation or the order of the images does."""
    rel = 0.1 if method == "lwm" else 0.02  # 6% apart between releases of the libraries

    def approximately(value):
        """Only a term that is pinned at zero may pass at zero."""
        return pytest.approx(value, rel=rel, abs=0 if value else 1e-5)

    expected = [{name: approximately(row[name]) for name in row} for row in PINNED[method]]
    assert losses_of(method) == expected


def second_stage_loss(monkeypatch, model, phase="train"):
    """The second stage's loss as a function, instead of training with it; and a batch."""
    found = {}

    def capture(trainer, loss, images, prepare=None):
        found[trainer.phase] = loss, model.engine.batch(images)
        return iter(())

    monkeypatch.setattr(Trainer, "steps", capture)
    model.learn_stage(STAGES[1])
    return found[phase]


def test_icarl_distils_old_logits_on_every_image(monkeypatch):
    model = learnt("icarl", stages=1)
    loss, batch = second_stage_loss(monkeypatch, model)
    net, head = model.method.net, model.method.head
    with torch.no_grad():
        taught = head(net(batch.pixels))[:, :2]
        net.model.norm.bias += 0.5
        logits = head(net(batch.pixels))
        kd = -((taught / 2).softmax(1) * (logits[:, :2] / 2).log_softmax(1)).sum(1).mean()
        assert_close(loss(batch), {"ce": F.cross_entropy(logits, batch.labels), "kd": kd})
    assert np.bincount(batch.labels).tolist() == [2, 2, 4, 4, 4]


def test_foster_compresses_towards_class_balanced_probabilities(monkeypatch):
    model = learnt("foster", stages=1)
    loss, batch = second_stage_loss(monkeypatch, model, "compression")
    method, weights = model.method, 1 / (1 - 0.97 ** torch.tensor([2.0, 2, 4, 4, 4]))
    with torch.no_grad():
        boosted = method.head(torch.cat([net(batch.pixels) for net in method.branches], 1))
        targets = F.normalize(weights * (boosted / 2).softmax(1), p=1)
        student = method.compressed_head(method.compressed(batch.pixels))
        expected = -(targets * (student / 2).log_softmax(1)).sum(1).mean()
        assert_close(loss(batch)["kd"], expected, atol=1e-4, rtol=1e-4)


def test_fosters_options_isolate_and_align_the_new_rows():
    method = learnt("foster", isolate_new_rows=True, align_compressed=True).method
    assert not method.head.weight[2:, :192].any()
    norms = method.compressed_head.weight.norm(dim=1)
    assert_close(norms[2:].mean(), norms[:2].mean())


@pytest.mark.parametrize(
    ("method", "frozen", "trained"),
    [
        ("der-expandable", "branches.0", "head"),
        ("memo", "net.", "head"),
        ("coda-prompt", "prompts.stages.0", "head"),
        ("aper-ssf", "adapted", "head"),
    ],
)
def test_a_later_stage_leaves_the_frozen_parts_alone(method, frozen, trained):
    model = learnt(method, stages=1)
    before = {name: tensor.clone() for name, tensor in model.method.state_dict().items()}
    model.learn_stage(STAGES[1])
    after = model.method.state_dict()
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert any(name.startswith(frozen) for name in before)
    assert not any(name.startswith(frozen) for name in changed)
    assert any(name.startswith(trained) for name in changed)


def test_a_shared_budget_shrinks_to_a_prefix_and_small_classes_keep_what_they_have():
    model = learnt("icarl", stages=1, epochs=0, memory_size=10, memory_per_class=None)
    before = model.method.memory.images(model.engine.view)
    model.learn_stage(STAGES[1])
    after = model.method.memory.images(model.engine.view)
    assert (len(before), np.bincount(after.labels).tolist()) == (8, [2] * 5)
    assert after.ids[:4] == before.ids[:2] + before.ids[4:6]
    with pytest.raises(CambiumError, match="leaves no exemplar"):
        learnt("icarl", memory_size=4, memory_per_class=None)


def test_a_budget_that_is_given_replaces_the_default_kind():
    settings = registry.by_name("foster").Settings
    assert [settings(**given).quota(10) for given in ({}, {"memory_size": 50})] == [20, 5]
    with pytest.raises(CambiumError, match="one of memory_size and memory_per_class"):
        settings.parse({"memory_size": 50, "memory_per_class": 3}, "foster")


@pytest.mark.parametrize(
    "method", [name for name in TRAINED if "vit" not in registry.by_name(name).needs]
)
def test_methods_that_need_no_vit_run_on_a_resnet(method, tmp_path):
    backbone = "resnet18.a1_in1k" if method in ON_IMAGENET else RESNET
    model = learnt(method, backbone=backbone, **declared(method, adaptation="finetune"))
    model.save(tmp_path)
    scores = cambium.load(tmp_path).scores(STAGES[0])
    assert scores["head"].shape == (8, 5)
    assert_close(scores, model.scores(STAGES[0]), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("backbone", [SMALL["backbone"], "resnet18.a1_in1k", RESNET])
def test_trunk_and_tail_compose_to_the_net(backbone):
    backbone, pixels = small_model(backbone=backbone).engine.backbone, torch.randn(2, 3, 64, 64)
    trunk, tail = split_last_block(backbone)
    assert_close(tail(trunk(pixels)), backbone.net(pixels), atol=1e-3, rtol=1e-3)
    count = sum(p.numel() for part in (trunk, tail) for p in part.parameters())
    assert count == sum(p.numel() for p in backbone.net.parameters())


def test_dualprompt_pairs_each_images_own_keys_and_values():
    method = learnt("dualprompt").method
    pixels, pool = torch.randn(2, 3, 64, 64), method.pool
    with torch.no_grad():
        scores = method({"pixels": pixels, "queries": pool.keys[[1, 0]]})["head"]
        for image, expert in ((0, 1), (1, 0)):
            pairs = [*method.general, *pool.prompts[expert][:, :, None]]
            blocks = {i: BlockInsertions(prefix=tuple(pair)) for i, pair in enumerate(pairs)}
            features = method.engine.backbone.net(pixels[[image]], Insertions(blocks=blocks))
            assert_close(scores[[image]], method.head(features), atol=1e-4, rtol=1e-4)
    assert method._nearest(pool.keys).max() == 1  # never an untrained expert


def test_coda_weights_components_by_attended_cosines():
    method = learnt("coda-prompt", blocks=[1]).method
    pixels, query = torch.randn(1, 3, 64, 64), torch.randn(1, 192)
    with torch.no_grad():
        weights = F.cosine_similarity(query * method.attention()[0], method.keys()[0])
        prefix = (weights[:, None] * method.prompts()[0]).sum(0).view(1, 8, 192)
        inserted = Insertions(blocks={1: BlockInsertions(prefix=(prefix[:, :4], prefix[:, 4:]))})
        expected = method.head(method.engine.backbone.net(pixels, inserted))
        found = method({"pixels": pixels, "queries": query})["head"]
    assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_codas_schedule_and_its_need_of_a_plan():
    rates = [CodaPrompt.Settings(lr=1).lr_at(epoch) for epoch in (0, 1, 19)]
    assert rates == pytest.approx([1, 1, 0.097], abs=1e-3)
    with pytest.raises(CambiumError, match="in advance"):
        small_model("coda-prompt").learn(STAGES[0])


def test_the_batch_vote_is_only_a_labelled_extra():
    data = {"data": STAGES[1], "test_data": digits([2, 3, 4], slice(4, 8)), "init_cls": 3}
    honest, voting = (
        cambium.run(method="l2p", settings={"epochs": 0, "batch_vote": vote}, **data, **SMALL)
        for vote in (False, True)
    )
    assert voting.per_class == honest.per_class
    assert (list(honest.other_heads), list(voting.other_heads)) == (
        [],
        ["batch-vote (leaks labels)"],
    )
