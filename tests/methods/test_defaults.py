"""The defaults that fit a method to few images, and the places where they must be off."""

import numpy as np
import pytest
import torch
from helpers import MINI_VIT, PILOT, SMALL, TINY, digits, small_model
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import cambium
from cambium import Model
from cambium.engine.batches import Batch
from cambium.engine.optimising import Training
from cambium.engine.trainer import Trainer
from cambium.errors import UnsuitableError
from cambium.experiments import configs, pilot, recipes
from cambium.methods.base import registry
from cambium.methods.base.tuning import AS_PUBLISHED, Tuning
from cambium.model.options import ModelOptions
from cambium.parts.head_init import imprint
from cambium.parts.heads import CosineHead, LinearHead

TUNED = [name for name, kind in registry.available().items() if issubclass(kind.Settings, Tuning)]
# Their softmax covers one stage's classes, and no later step compares the stages.
STAGE_SOFTMAX = [
    *("finetune", "lwf", "lwm", "ewc", "online-ewc", "si", "mas", "rwalk"),
    *("fixed-representation", "multiple-models", "l2p", "dualprompt", "coda-prompt"),
    *("lae", "inflora", "sd-lora", "duct", "er-ace"),
]


def switches(settings):
    return {name: getattr(settings, name) for name in AS_PUBLISHED}


@pytest.mark.parametrize("method", TUNED)
def test_they_are_on_for_pretrained_nets_and_off_from_scratch(method):
    kind = registry.by_name(method)
    on = {"head_start": "means", "scale_batch_size": True, "scale_epochs": True}
    assert switches(ModelOptions().settings_for(kind)) == on
    assert switches(ModelOptions(backbone=MINI_VIT).settings_for(kind)) == AS_PUBLISHED


def test_recipes_and_pilot_configs_stay_as_published():
    names = [name for name in recipes.recipe_names() if "cartpole" not in name]
    runs = [configs.one_per_seed(name, {})[0] for name in names]
    runs += configs.one_per_seed(None, pilot.translate(PILOT))
    settings = [run.settings_for(run.method_class()) for run in runs]
    tuned = [switches(each) for each in settings if isinstance(each, Tuning)]
    assert len(tuned) > 100
    assert all(each == AS_PUBLISHED for each in tuned)


@pytest.mark.parametrize(
    ("given", "images", "expected"),
    [
        ({}, 20, (10, 4)),
        ({}, 2560, (66, 10)),
        ({}, 5000, (128, 20)),
        ({}, 10**6, (128, 20)),
        ({"batch_size": 128}, 20, (128, 4)),
        ({"epochs": 20}, 32, (16, 20)),
        ({"first_epochs": 30}, 32, (16, 20)),
        ({"epochs": 30, "scale_epochs": True}, 1024, (26, 6)),
        ({"epochs": 2, "scale_epochs": True}, 32, (16, 2)),
    ],
)
def test_small_stages_scale_only_the_numbers_that_were_not_given(given, images, expected):
    kind = registry.by_name("icarl").Settings
    settings = kind.parse(kind.parse(given, "icarl").model_dump(), "icarl")  # as when it is loaded
    assert (settings.batch_size_for(images), settings.epochs_for(images)) == expected


def test_the_schedule_is_compressed_to_the_scaled_epochs():
    scaled = {"scale_epochs": True, "scale_batch_size": True}
    training = Training(
        epochs=20, batch_size=128, lr=1, momentum=0, schedule="step", milestones=[10], **scaled
    )
    layer = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(layer.weight)
    data = Batch(torch.ones(48, 1), torch.zeros(48, dtype=torch.int64))
    trainer = Trainer(Model("finetune", **TINY).engine, layer, training)
    trainer.fit(lambda batch: {"rise": -layer(batch.pixels).mean()}, data)
    assert layer.weight.item() == pytest.approx(3 * (1 + 1 + 0.1 + 0.1))


@pytest.mark.parametrize("kind", [LinearHead, CosineHead])
@pytest.mark.parametrize("seed", range(3))
def test_imprinted_rows_are_the_nearest_mean_classifier_in_any_grouping(kind, seed):
    features = torch.randn(30, 8, generator=torch.Generator().manual_seed(seed)) + 1
    features = 5 * F.normalize(features)
    labels = np.arange(30) % 5
    head = kind(8, 5)
    imprint(head, features[labels < 2], labels[labels < 2], old=[])
    imprint(head, features[labels >= 2], labels[labels >= 2], old=[0, 1])
    means = torch.stack([features[labels == label].mean(0) for label in range(5)])
    assert_close(head(features), 16 * F.cosine_similarity(features[:, None], means, dim=2))


def recall(model, label):
    """The share of unseen images of a digit that the model names rightly."""
    scores = next(iter(model.scores(digits([label], slice(20, 40))).values()))
    return float((scores.argmax(1) == model.classes.index(str(label))).float().mean())


@pytest.mark.parametrize("method", ["finetune", "l2p", "coda-prompt", "lae", "ease", "duct"])
def test_a_class_that_comes_alone_is_learnt_first_or_last(method):
    model = small_model(method, image_size=32, plan=(3, 4), settings={"epochs": 1})
    for labels in ([0], [1, 4], [7]):
        model.learn(digits(labels, slice(8)))
    assert recall(model, 0) >= 0.5
    assert recall(model, 7) >= 0.5


@pytest.mark.parametrize("method", STAGE_SOFTMAX)
def test_a_stage_that_would_teach_nothing_is_declined(method):
    settings = {"head_start": "random"}
    model = Model(
        method, settings=settings, plan=(2, 4), **TINY | {"backbone": MINI_VIT, "image_size": 32}
    )
    with pytest.raises(UnsuitableError, match=r"only the class '0'.* whitened-cosine"):
        model.learn(digits([0]))
    assert not model.classes


def test_more_photos_of_one_known_class_are_declined_by_a_stage_softmax():
    model = Model("finetune", settings={"head_start": "means", "epochs": 1}, **TINY)
    model.learn(digits([0, 1]))
    with pytest.raises(UnsuitableError, match="only the class '1'"):
        model.learn(digits([1], slice(10, 20)))


@pytest.mark.parametrize("method", ["er", "er-ace", "derpp"])
def test_a_stream_starts_each_row_once_from_the_first_batch_of_its_class(method, tmp_path):
    def feed(model, images):
        list(model.learn_stream(model.stream_loader(images), [[np.arange(len(images))]]))

    model = Model(method, settings={"head_start": "means", "lr": 1e-12}, **TINY)
    first, later = digits([0, 1]), digits([0, 1, 2], slice(10, 20))
    feed(model, first)
    model.save(tmp_path)
    model = cambium.load(tmp_path, progress=False)
    feed(model, later)
    images = (first + later.of_classes([2])).with_view(model.engine.view)
    means = F.normalize(model.method.encode(images)).view(3, 10, -1).mean(1)
    assert_close(F.normalize(model.method.head.weight), F.normalize(means))


def test_dark_replay_renews_the_stored_logits_of_a_row_that_it_replaces():
    model = Model("der-dark", settings={"head_start": "means", "lr": 1e-12}, plan=(2, 4), **TINY)
    model.learn(digits([0, 1]))
    model.learn(digits([2, 3]))
    (epoch,) = model.engine.history.of_stage(1)
    assert epoch["losses"]["dark"] < 1e-8


@pytest.mark.parametrize("method", ["finetune", "er"])
def test_online_scores_see_no_label_before_its_batch(method):
    data = {"data": digits(range(4)), "test_data": digits(range(4), slice(10, 12)), "init_cls": 4}
    options = SMALL | data | {"method": method, "image_size": 32, "boundaries": "given"}
    means, random = (
        cambium.run(settings={"head_start": start, "epochs": 1, "batch_size": 40}, **options)
        for start in ("means", "random")
    )
    assert means.stages[0].online.accuracy == random.stages[0].online.accuracy
