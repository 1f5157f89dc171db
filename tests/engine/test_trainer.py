import copy
import time

import pytest
import torch
from helpers import digits, small_model
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from cambium import CambiumError
from cambium.engine.optimising import Optimiser, Training
from cambium.engine.trainer import Trainer
from cambium.parts.heads import LinearHead


def setup(*middle, **options):
    engine = small_model(**options).engine
    net = nn.Sequential(nn.Conv2d(3, 4, 8, 8), *middle, nn.Flatten(), nn.Linear(256, 3))
    net[0].to(memory_format=torch.channels_last)
    return engine, net, digits(range(3), slice(4)).with_view(engine.view)


def loss_of(net):
    return lambda batch: {
        "ce": F.cross_entropy(net(batch.pixels), batch.labels),
        "penalty": 0.1 * net[-1].weight.square().sum(),
    }


@pytest.mark.parametrize("micro_batch", [None, 2])
@pytest.mark.parametrize(
    ("settings", "optimiser", "scheduler"),
    [
        (
            {"schedule": "cosine", "min_lr": 1e-4},
            lambda p: torch.optim.SGD(p, 1e-3, 0.9, weight_decay=0.1),
            lambda o: torch.optim.lr_scheduler.CosineAnnealingLR(o, 3, 1e-4),
        ),
        (
            {"optimizer": "adam", "schedule": "step", "milestones": [1, 2]},
            lambda p: torch.optim.Adam(p, 1e-3, weight_decay=0.1),
            lambda o: torch.optim.lr_scheduler.MultiStepLR(o, [1, 2]),
        ),
        (
            {"optimizer": "adamw"},
            lambda p: torch.optim.AdamW(p, 1e-3, weight_decay=0.1),
            lambda o: torch.optim.lr_scheduler.ConstantLR(o, 1),
        ),
    ],
)
def test_steps_equal_a_plain_torch_loop(settings, optimiser, scheduler, micro_batch):
    engine, net, images = setup(micro_batch=micro_batch)
    reference = copy.deepcopy(net)
    training = Training(epochs=3, batch_size=5, lr=1e-3, weight_decay=0.1, **settings)
    steps = list(Trainer(engine, net, training).steps(loss_of(net), images.augmented()))
    optimiser = optimiser(reference.parameters())
    scheduler = scheduler(optimiser)
    for epoch, row in enumerate(engine.history.of_stage(0)):
        batches = [step.batch for step in steps if step.epoch == epoch]
        assert sorted(i for batch in batches for i in batch.images.ids) == sorted(images.ids)
        total = 0
        for batch in batches:
            optimiser.zero_grad()
            terms = loss_of(reference)(batch)
            sum(terms.values()).backward()
            optimiser.step()
            total += terms["ce"].item() * len(batch)
        scheduler.step()
        assert row["losses"]["ce"] == pytest.approx(total / 12, rel=1e-4)
    assert epoch == 2
    assert_close(net.state_dict(), reference.state_dict(), atol=2e-5, rtol=1e-4)


def test_a_batch_that_runs_out_of_memory_is_split():
    engine, net, images = setup()
    batch, loss = engine.batch(images), loss_of(net)

    def limited(part):
        if len(part) > 3:
            raise torch.OutOfMemoryError
        return loss(part)

    trainer = Trainer(engine, net, Training())
    whole = trainer.gradients(loss, batch)
    assert_close(trainer.gradients(limited, batch).tensors, whole.tensors)


def test_batch_wide_choices_are_made_before_splitting():
    engine, net, images = setup(micro_batch=3)
    seen = []

    def loss(batch):
        seen.append(batch.extras["size"].tolist())
        return loss_of(net)(batch)

    Trainer(engine, net, Training(batch_size=6)).fit(
        loss, images, lambda batch: batch.with_extras(size=torch.full((6,), len(batch)))
    )
    assert max(map(len, seen)) <= 3
    assert [size for piece in seen for size in piece] == [6] * 12


def test_frozen_batch_norm_keeps_its_statistics_and_trained_sees_whole_batches():
    frozen, trained = nn.BatchNorm2d(4).requires_grad_(False), nn.BatchNorm2d(4)
    engine, net, _ = setup(frozen, trained)
    images = digits(range(3), slice(40)).with_view(engine.view)
    Trainer(engine, net.eval(), Training(batch_size=120)).fit(loss_of(net), images)
    assert (frozen.num_batches_tracked, trained.num_batches_tracked) == (0, 1)
    assert not trained.training


def test_batch_norm_copes_with_a_last_batch_of_one_image():
    engine, _, images = setup()
    net = nn.Sequential(nn.Conv2d(3, 4, 64), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(4, 3))
    trainer = Trainer(engine, net, Training(batch_size=11))
    trainer.fit(loss_of(net), images)
    assert (trainer.optimiser.steps, net[1].num_batches_tracked) == (2, 1)


def test_a_loss_that_is_not_finite_stops_before_the_step():
    engine, net, images = setup()
    before = copy.deepcopy(net.state_dict())
    with pytest.raises(CambiumError, match="'odd' became nan"):
        Trainer(engine, net, Training()).fit(
            lambda b: {"odd": net(b.pixels).sum() * torch.nan}, images
        )
    assert_close(net.state_dict(), before)


def test_the_seed_alone_decides_and_the_callers_generator_is_untouched():
    def trained(global_seed, **options):
        torch.manual_seed(0)
        engine, net, images = setup(nn.Dropout(), **options)
        state = torch.manual_seed(global_seed).get_state()
        Trainer(engine, net, Training(batch_size=4)).fit(loss_of(net), images.augmented())
        assert torch.equal(torch.get_rng_state(), state)
        return net[-1].weight

    assert torch.equal(trained(1, workers=1), trained(2, workers=4))
    assert not torch.equal(trained(1), trained(1, seed=5))


@pytest.mark.parametrize("threads", [2, 4])
def test_pieces_in_streams_draw_the_same_dropout_as_one_after_another(threads):
    engine, net, images = setup(nn.Dropout(), micro_batch=3)
    batch, before, found = engine.batch(images), torch.get_num_threads(), []

    def slow_first_piece(piece):
        time.sleep(0.05 * (piece.images.ids[0] == images.ids[0]))
        return loss_of(net)(piece)

    for count in (1, threads):
        torch.set_num_threads(count)
        found.append(Trainer(engine, net, Training()).gradients(slow_first_piece, batch).tensors)
    torch.set_num_threads(before)
    assert_close(*found)


def test_momentum_survives_saving_and_growth():
    head, training = LinearHead(2, 1), Training(momentum=0.5)
    first, second = Optimiser(training), Optimiser(training)
    first.step({"w": head.weight}, {"w": torch.ones(1, 2)}, lr=1)
    second.load_state_dict(first.state_dict())
    head.grow(2)
    before = head.weight.detach().clone()
    second.step({"w": head.weight}, {"w": torch.ones(2, 2)}, lr=1)
    assert_close(before - head.weight, torch.tensor([[1.5, 1.5], [1, 1]]))
    assert second.steps == 2


def test_a_trained_vit_predicts_with_its_new_weights():
    engine = small_model().engine
    net, images = engine.backbone.trainable_copy(), digits([0], slice(2)).with_view(engine.view)
    before = engine.features(images, net)
    Trainer(engine, net, Training()).fit(lambda b: {"norm": net(b.pixels).square().mean()}, images)
    after = engine.features(images, net)
    assert not torch.allclose(before, after, atol=1e-2)
    assert_close(after, net.model(engine.batch(images).pixels), atol=1e-3, rtol=1e-3)
    assert_close(engine.features(images), before, atol=1e-3, rtol=1e-3)


def test_restarts_double_their_length_and_never_end_on_one():
    def starts(epochs):
        training = Training(schedule="restarts", lr=1, epochs=epochs)
        return [epoch for epoch in range(epochs) if training.lr_at(epoch) == 1]

    assert [starts(epochs) for epochs in (1, 7, 8, 15)] == [[0], [0, 1, 3], [0, 1, 3], [0, 1, 3, 7]]


def test_a_long_gradient_is_clipped_as_a_whole():
    weights = {name: nn.Parameter(torch.zeros(1)) for name in "ab"}
    gradients = {"a": torch.tensor([3.0]), "b": torch.tensor([4.0])}
    Optimiser(Training(clip_norm=1)).step(weights, gradients, lr=1)
    assert [weight.item() for weight in weights.values()] == pytest.approx([-0.6, -0.8])
