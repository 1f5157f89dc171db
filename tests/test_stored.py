"""What earlier releases stored opens whole and predicts the same. See fixtures/README.md."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import digits
from torch.testing import assert_close

import cambium
from cambium.data.objects import read_unlabelled
from cambium.experiments.results import Result

FIXTURES = Path(__file__).parent / "fixtures"
TRAIN = FIXTURES / "photos/train"
RUNTIME = {"precision": "fp32", "device": "cpu", "progress": False}
MODELS = sorted(f"{file.parent.name}/{file.stem}" for file in FIXTURES.glob("format-*/*.json"))
DEFAULT_MODELS = [name for name in MODELS if name.endswith("/default")]


@pytest.fixture
def stored(tmp_path):
    """A function that copies a fixture, so that no test can change the original."""
    return lambda name: shutil.copytree(FIXTURES / name, tmp_path / name)


def expected_of(name):
    return json.loads((FIXTURES / f"{name}.json").read_text())


def photos_of(*classes):
    files = [file for name in classes for file in sorted((TRAIN / name).iterdir())]
    return files, [file.parent.name for file in files]


def assert_predicts(model, expected):
    files = [FIXTURES / file for file in expected["images"]]
    predictions = model.predict(files)
    assert [prediction.label for prediction in predictions] == expected["labels"]
    scores = model.scores(read_unlabelled(files))
    for head, values in expected["scores"].items():
        values = torch.tensor(values)
        assert_close(scores[head], values, rtol=0, atol=1e-3 * float(values.abs().max()))
    # Confidences for images of unknown classes may change from one release to the next.
    for file, prediction, confidence in zip(
        files, predictions, expected["confidences"], strict=True
    ):
        if file.parent.name in ["0", *model.classes]:  # Some models call 0 "zero".
            assert prediction.confidence == pytest.approx(confidence, abs=0.05), file


def test_a_model_of_format_1_opens_whole(tmp_path):
    model = cambium.load(FIXTURES / "format-1", progress=False)
    assert model.photos == {"zero": 6, "1": 5}
    assert model.calibration.basis == "cross-validation"
    predicted = model.predict(digits([0, 1], slice(20, 22)))
    assert [p.label for p in predicted] == ["zero", "zero", "1", "1"]
    update = model.learn(digits(range(3), slice(6)))
    assert (update.images, update.already_learnt, len(update.notes)) == (0, 11, 3)
    model.remove("1")
    model.save(tmp_path / "model")
    assert cambium.load(tmp_path / "model").photos == {"zero": 6}


def test_a_stored_model_goes_on_training_as_it_did():
    settings = cambium.load(FIXTURES / "format-2/reservoir", **RUNTIME).method.settings
    assert (settings.head_start, settings.least_crop) == ("random", None)
    assert (settings.scale_batch_size, settings.scale_epochs) == (False, False)


def test_format_2_has_each_kind_of_model():
    kinds = ["default", "exemplars", "gaussians", "graft", "prompts", "reservoir", "share"]
    assert {f"format-2/{kind}" for kind in kinds} <= set(MODELS)


@pytest.mark.parametrize("name", MODELS)
def test_a_stored_model_predicts_the_same_and_goes_on_learning(name, stored):
    folder, expected = stored(name), expected_of(name)
    model = cambium.load(folder, **RUNTIME)
    assert model.photos == expected["photos"]
    assert_predicts(model, expected)

    model.save(folder)  # This rewrites it in the present format.
    model = cambium.load(folder, **RUNTIME)
    assert_predicts(model, expected)

    files, labels = photos_of("4")
    fives = [source.open() for source in digits([5], slice(6)).sources]
    model.learn(files + fives, labels + ["5"] * 6)
    model.save(folder)
    model = cambium.load(folder, **RUNTIME)
    assert model.photos == expected["photos"] | {"4": 6, "5": 6}
    on_fours, on_fives = (
        np.mean([dict(prediction.top)["4"] for prediction in model.predict(images, top_k=6)])
        for images in (files, fives)
    )
    assert on_fours > on_fives


@pytest.mark.parametrize("name", DEFAULT_MODELS)
def test_learning_recognises_the_stored_photos_removals_and_renames(name, stored):
    model = cambium.load(stored(name), **RUNTIME)
    update = model.learn(*photos_of("0", "1", "2", "3"))
    assert (update.images, update.already_learnt) == (0, 16)
    assert model.photos == {"zero": 6, "1": 4, "2": 6}
    update = model.learn([TRAIN / "2/0.png", TRAIN / "2/1.jpg"], ["1", "1"])
    assert [move.photos for move in update.relabelled] == [2]
    assert model.photos == {"zero": 6, "1": 6, "2": 4}


@pytest.mark.parametrize("name", DEFAULT_MODELS)
def test_removing_recognises_the_stored_photos(name, stored):
    model = cambium.load(stored(name), **RUNTIME)
    assert model.remove(photos=[TRAIN / "0/2.png", TRAIN / "2/3.jpg"]).photos == 2
    assert model.photos == {"zero": 5, "1": 4, "2": 5}


@pytest.mark.parametrize("name", DEFAULT_MODELS)
@pytest.mark.parametrize("stored_first", [True, False])
def test_merging_with_a_new_model_recognises_the_stored_photos(name, stored_first, stored):
    old = cambium.load(stored(name), **RUNTIME)
    backbone = old.engine.backbone.name
    new = cambium.Model(old.method.name, backbone, image_size=64, **RUNTIME)
    new.learn(*photos_of("1", "2", "4"))
    merged = cambium.merge([old, new] if stored_first else [new, old])
    assert merged.photos == {"zero": 6, "1": 4, "2": 6, "4": 6}


def test_a_stored_run_opens_whole_and_can_be_reported(stored, tmp_path):
    folder = stored("runs-1/run")
    written = json.loads((folder / "results.json").read_text())
    result = Result.read(folder / "results.json")
    assert [stage.top1 for stage in result.stages] == [stage["top1"] for stage in written["stages"]]
    for figure in ("final_accuracy", "forgetting", "accuracy_matrix", "per_class"):
        assert getattr(result, figure) == written[figure]
    cambium.write_report(folder, out=tmp_path / "report")
    (table,) = (tmp_path / "report").glob("*/table.md")
    assert f"{written['final_accuracy']:.1f}" in table.read_text()


def test_a_stored_agent_acts_the_same_and_goes_on_learning(stored):
    expected = expected_of("runs-1/agent")
    agent = cambium.load_agent(stored("runs-1/agent") / "agent.safetensors", "cpu")
    observations = np.float32(expected["observations"])
    assert [int(agent.act(observation)) for observation in observations] == expected["actions"]
    values = agent.policy.predict_values(torch.tensor(observations)).flatten()
    assert values.tolist() == pytest.approx(expected["values"], abs=1e-4)
    assert len(agent.method.memory) == 50
    agent.learn("CartPole-v1", 64)
    assert agent.definition.tasks_learnt == 3


def test_a_stored_ultrametric_run_gives_the_same_scores(stored):
    (report,) = cambium.plot_ultrametric(stored("runs-1/ultrametric"))
    (profile,) = json.loads((report.folder / "scores.json").read_text())
    (expected,) = expected_of("runs-1/ultrametric")
    for score in ("gap", "total"):
        assert list(profile[score]) == ["0", "1", "50"]
        for block_size, value in expected[score].items():
            assert profile[score][block_size] == pytest.approx(value)
