"""Defaults that must not harm a model, lose its history or give its photos away."""

import copy
import json
import multiprocessing
import pickle
import shutil
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from operator import methodcaller
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    SMALL,
    TINY,
    assert_same_model,
    digits,
    learnt,
    noise,
    renamed,
    snapshot,
    write_folders,
)
from scipy.stats import binom

import cambium
from cambium import CambiumError, RejectedError
from cambium.encoders import cache, cache_files
from cambium.encoders.cache import FeatureTable
from cambium.service.check import class_losses
from cambium.store import versions

FIXTURES = Path(__file__).parents[1] / "fixtures"
HELD_OUT = digits(range(4), slice(30, 40))


@pytest.fixture
def folder(tmp_path):
    cambium.learn(tmp_path / "model", digits(range(4)), **SMALL)
    return tmp_path / "model"


def test_dropping_classes_by_relabelling_most_photos_takes_a_flag(cli, folder, tmp_path):
    write_folders(tmp_path / "data", renamed(digits(range(4)), *["fruit"] * 4))
    before = snapshot(folder)
    message, _ = cli("learn", folder, "data")
    assert "40 of the model's 40 photos as 'fruit'" in message
    assert "--relabel" in message
    assert snapshot(folder) == before
    assert cli("learn", folder, "data", "--relabel")[0] == 0
    assert cambium.info(folder)["classes"] == {"fruit": 40}


def test_joining_two_classes_takes_no_flag_but_pouring_many_into_one_does():
    model = learnt(digits(range(8), slice(3)))
    with pytest.raises(CambiumError, match="drop '0', '1', '2'"):
        model.learn(renamed(digits(range(3), slice(3)), *["delivery"] * 3))
    assert model.learn(renamed(digits([0, 1], slice(3)), "low", "low")).emptied == ["0", "1"]


def test_the_check_stops_and_names_a_class_that_the_average_hides(folder):
    rival = renamed(digits([1], slice(10, 30)), "also one")
    with pytest.raises(RejectedError, match=r"1 from \d+% to \d+% of 10") as rejected:
        cambium.learn(folder, rival, check=HELD_OUT, max_drop=20)
    check = rejected.value.report.check
    assert check.before - check.after < 20
    assert [loss.name for loss in check.losses if not loss.passed] == ["1"]


@pytest.mark.parametrize(
    ("photos", "lost"), [(12, 3), (12, 2), (6, 1), (6, 2), (100, 9), (100, 11)]
)
def test_a_class_fails_if_it_loses_too_much_and_more_than_by_chance(photos, lost):
    labels, after = np.arange(12).repeat(photos), np.ones(12 * photos, bool)
    after[:lost] = False
    (loss,) = class_losses(list("abcdefghijkl"), labels, np.ones_like(after), after, max_drop=10)
    chance = binom.sf(lost - 1, photos, max(0.01, 1 / len(labels)))
    fails = lost > 0.1 * photos and chance < 0.05 / 12
    assert (loss.name, loss.passed) == ("a", not fails)


@pytest.mark.parametrize(("classes", "photos", "flips"), [(12, 6, 0.01), (80, 12, 0.03)])
def test_few_harmless_updates_are_stopped_by_a_class(classes, photos, flips):
    rng, labels, stopped = np.random.default_rng(0), np.arange(classes).repeat(photos), 0
    for _ in range(400):
        chance = rng.random(len(labels))
        before, after = chance > flips, chance < 1 - flips
        losses = class_losses(list(map(str, range(classes))), labels, before, after, 10)
        stopped += not all(loss.passed for loss in losses)
    assert stopped < 20


def test_the_number_of_versions_stays_with_the_model(folder):
    model = cambium.load(folder)
    for _ in range(8):
        model.save(folder, keep=100)
    cambium.rollback(folder, 1)
    cambium.learn(folder, digits([4]))
    assert len(cambium.history(folder)) == 11
    cambium.learn(folder, digits([4]), keep=2)
    cambium.learn(folder, digits([5]))
    assert [entry.version for entry in cambium.history(folder)] == [12, 13]


@pytest.mark.parametrize(("saves", "kept"), [(5, 5), (9, 10)])
def test_an_earlier_format_that_kept_more_versions_loses_none(saves, kept, tmp_path):
    folder = shutil.copytree(FIXTURES / "format-2/default", tmp_path / "model")
    content = json.loads((folder / "versions/000001.json").read_text())
    del content["checksum"]
    for number in range(2, saves + 1):
        content["parent"] = number - 1
        checksum = {"checksum": versions.fingerprints.of_json(content)}
        (folder / f"versions/{number:06}.json").write_text(json.dumps(content | checksum))
    cambium.learn(folder, digits([5]), progress=False)
    assert len(cambium.history(folder)) == kept


def test_a_calibration_is_refitted_after_a_change_and_forgets_a_removed_class(folder):
    with cambium.editing(folder) as model:
        cambium.calibrate(model, HELD_OUT)
    feature = model.holdout.features(np.array([0])).numpy().tobytes()
    with cambium.editing(folder) as model:
        model.remove("0")
    expected = learnt(digits([1, 2, 3]))
    cambium.calibrate(expected, HELD_OUT)
    assert_same_model(cambium.load(folder), expected)
    cambium.purge(folder)
    assert not any(feature in content for content in snapshot(folder).values())

    cambium.learn(folder, digits([4]) + digits([1], slice(30, 32)))
    model = cambium.load(folder)
    assert (model.calibration.basis, len(model.holdout)) == ("holdout", 28)
    assert len(model.calibration.tops) == 28 + 10  # the new class is cross-validated


def test_a_share_leaves_the_calibration_photos_behind(folder, tmp_path):
    with cambium.editing(folder) as model:
        cambium.calibrate(model, HELD_OUT)
    cambium.share(folder, tmp_path / "share")
    feature = model.holdout.features(np.array([0])).numpy().tobytes()
    assert not any(feature in content for content in snapshot(tmp_path / "share").values())
    assert cambium.load(tmp_path / "share").calibration == model.calibration


def test_an_imported_classifier_stays_calibrated(digit_classifier):
    model = cambium.from_classifier(digit_classifier, image_size=64, progress=False)
    cambium.calibrate(model, HELD_OUT)
    model.learn(digits([2]))
    assert (model.calibration.basis, model.calibration.outdated) == ("holdout", False)
    assert model.predict(digits([0], slice(1)), unknown=0.05)[0].unknown is not None


def test_a_calibration_that_cannot_be_refitted_is_kept_and_called_older(cli, tmp_path):
    write_folders(tmp_path / "photos", digits([0], slice(2)))
    cambium.learn("model", digits([0, 1]), method="er", **TINY)
    with cambium.editing("model") as model:
        cambium.calibrate(model, HELD_OUT)
    cambium.learn("model", digits([1], slice(10, 12)))
    kept = cambium.load("model").calibration
    assert (kept.tops, kept.outdated) == (model.calibration.tops, True)
    assert cli("predict", "model", "photos", "--unknown", 0.05)[0] == 0
    assert "older than the last change" in cli("info", "model")[1]


def test_a_photo_unlike_every_class_is_unknown_and_has_a_low_confidence(folder):
    model = cambium.load(folder)
    strange = model.predict([noise(seed, (64, 64, 3)) for seed in range(3)])
    assert all(p.label in model.classes and p.unknown and p.confidence < 0.2 for p in strange)
    known = model.predict(HELD_OUT)
    softmax = (model.scores(HELD_OUT)["head"] / model.calibration.temperature).softmax(1)
    assert [p.confidence for p in known] == pytest.approx(softmax.amax(1).tolist(), abs=0.05)
    rejected = [p.label is None for p in model.predict(HELD_OUT, unknown=0.05)]
    assert [p.unknown for p in known] == rejected


def test_evaluating_replaces_no_file_unasked(cli, folder, digit_folders, tmp_path):
    (tmp_path / "plot.png").write_text("mine")
    assert "plot.png exists" in cli("evaluate", folder, digit_folders, "--plot", "plot.png")[0]
    assert (tmp_path / "plot.png").read_text() == "mine"
    assert cli("evaluate", folder, digit_folders, "--plot", "plot.png", "--overwrite")[0] == 0
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("method", "settings"), [("whitened-cosine", {}), ("fecam", {"epochs": 1})]
)
def test_a_small_class_stops_a_share(method, settings, cli):
    images = digits([0], slice(3)) + digits([1], slice(1)) + digits([2], slice(2))
    cambium.learn("model", images, method=method, settings=settings, **SMALL)
    message, _ = cli("share", "model", "out")
    assert "'1' (1), '2' (2)," in message
    assert "--allow-small-classes" in message
    assert not Path("out").exists()
    assert cli("share", "model", "out", "--allow-small-classes")[0] == 0
    assert cambium.load("out").classes == ["0", "1", "2"]


def test_purged_features_are_not_written_back(empty_cache):
    table, secret = FeatureTable("key"), torch.full((1, 4), 1234.5)
    table.add([bytes(16)], secret)
    table.flush()
    cache_files.clear()
    for number in range(1, 2 * cache.MOST_SMALL_CHUNKS):
        table.add([number.to_bytes(16)], torch.zeros(1, 4))
        table.flush()
        assert not any(secret.numpy().tobytes() in c for c in snapshot(empty_cache).values())
    assert len(cache_files.chunk_files()) <= cache.MOST_SMALL_CHUNKS


def test_threads_that_share_a_table_get_their_own_rows():
    table = FeatureTable()

    def add(number):
        table.add([number.to_bytes(16)], torch.tensor([[float(number)]]))
        table.flush()
        return table.find([number.to_bytes(16)])[0][1].item()

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(add, range(2000))) == list(range(2000))


def test_a_pickled_model_goes_on_as_the_original_and_can_save_over_it(folder):
    model = cambium.load(folder)
    for twin in (pickle.loads(pickle.dumps(model)), copy.deepcopy(model)):
        assert_same_model(twin, model)
        twin.learn(digits([4]))
    assert (twin.save(folder), len(model.classes)) == (2, 4)


def test_a_worker_process_predicts_with_a_plugins_model(tmp_path):
    source = "from cambium.methods.simplecil import SimpleCIL\nclass Mine(SimpleCIL): pass"
    (tmp_path / "mine.py").write_text(source)
    model = cambium.Model(f"{tmp_path}/mine.py:Mine", **TINY)
    model.learn(digits([0, 1]))
    images = [np.asarray(source.open()) for source in HELD_OUT.sources[:3]]
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert pool.submit(methodcaller("predict", images), model).result() == model.predict(images)
