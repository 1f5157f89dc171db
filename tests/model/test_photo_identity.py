"""A model knows its photos by their pixels, and keeps one way of decoding them."""

import io
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    PROPHOTO,
    SMALL,
    TINY,
    digits,
    encoded,
    label_names,
    private_tags,
    small_model,
    snapshot,
)
from PIL import Image
from torch.testing import assert_close

import cambium
from cambium import CambiumError
from cambium.data.objects import read_unlabelled

FIXTURES = Path(__file__).parents[1] / "fixtures"
DIGITS = digits([0, 1], slice(6))
LABELS = label_names(DIGITS)
GREYS = [np.asarray(source.open().convert("L")) for source in DIGITS.sources]


def files(format="JPEG", **options):
    return [encoded(source.open(), format, **options) for source in DIGITS.sources]


def commented(jpeg):
    return jpeg[:2] + b"\xff\xfe\0\7hello" + jpeg[2:]


def scores(model, images):
    return model.scores(read_unlabelled(images))["head"]


def taught(images, **options):
    model = small_model(**options)
    model.learn(images, LABELS)
    return model


def test_retagged_photos_are_the_same_in_learning_removing_and_merging():
    plain, tagged = files(), files(exif=private_tags())
    model = taught(plain)
    assert model.learn(tagged, LABELS).already_learnt == 12
    assert cambium.evaluate(model, tagged, LABELS).already_learnt == 12
    assert cambium.merge([model, taught(tagged)]).photos == {"0": 6, "1": 6}
    model.remove(photos=tagged[0])
    assert model.learn([plain[0], commented(plain[0])], ["0", "0"]).images == 0
    update = model.learn([Image.open(io.BytesIO(plain[1]))], ["1"])
    assert (len(update.relabelled), model.photos) == (1, {"0": 4, "1": 7})


def test_a_stored_model_knows_its_photos_after_retagging():
    model = cambium.load(FIXTURES / "format-2/default", precision="fp32", progress=False)
    jpegs = [path.read_bytes() for path in sorted(FIXTURES.glob("photos/train/2/*.jpg"))]
    update = model.learn(list(map(commented, jpegs)), ["2"] * len(jpegs))
    assert (update.images, update.already_learnt) == (0, 3)
    assert model.remove(photos=commented(jpegs[0])).photos == 1
    assert model.learn(jpegs, ["2"] * len(jpegs)).images == 0


def test_ten_bit_photos_are_seen_as_their_eight_bit_originals(tmp_path):
    deep = [np.rint(grey * (1023 / 255)).astype(np.uint16) for grey in GREYS]
    deep = [encoded(Image.fromarray(values)) for values in deep]
    taught(deep).save(tmp_path)
    model = cambium.load(tmp_path, progress=False)
    assert model.engine.view.pixel_range == (0, 1023)
    assert_close(scores(model, deep), scores(taught(GREYS), GREYS))


def test_one_range_keeps_temperatures_apart_and_is_compared_on_merging():
    scenes = [29000 + grey.astype(np.uint16) for grey in GREYS[:6]]
    thermal = scenes + [scene + 800 for scene in scenes]
    model = taught(thermal)
    assert [prediction.label for prediction in model.predict(thermal)] == LABELS
    chosen = model.engine.view.pixel_range
    model.learn([scenes[0] + 1000], ["hotter"])
    assert model.engine.view.pixel_range == chosen
    other = taught(thermal, view={"pixel_range": [28000, 32000]})
    assert other.engine.view.pixel_range == (28000, 32000)
    with pytest.raises(CambiumError, match="pixel_range"):
        cambium.merge([taught(GREYS), model, other])
    assert cambium.merge([taught(GREYS), model]).engine.view.pixel_range == chosen


def test_a_failed_update_settles_nothing():
    model = taught(GREYS)
    with pytest.raises(CambiumError, match="to restore"):
        model.learn([GREYS[0].astype(np.uint16) * 4], ["2"], restore="3")
    assert model.engine.view.pixel_range is None


def test_a_stored_model_keeps_its_decoding(tmp_path):
    folder = shutil.copytree(FIXTURES / "format-2/default", tmp_path / "model")
    profiled = files("PNG", icc_profile=PROPHOTO)
    cambium.learn(folder, (profiled[:1], ["new"]), progress=False)
    cambium.rollback(folder)
    old, new = cambium.load(folder, precision="fp32", progress=False), taught(profiled)
    assert_close(scores(old, profiled), scores(old, files("PNG")), atol=1e-3, rtol=0)
    assert old.engine.view.pixel_range == (0, 65535)
    assert not scores(new, profiled).allclose(scores(new, files("PNG")), atol=0.1)
    with pytest.raises(CambiumError, match=r"colour_profiles \(False and True\)"):
        cambium.merge([old, new])
    assert cambium.merge([old, taught(profiled, view={"colour_profiles": False})]).photos["1"] >= 6


def test_a_run_chooses_the_range_from_its_training_photos():
    deep = [np.rint(grey * (4095 / 255)).astype(np.uint16) for grey in GREYS]
    result = cambium.run(data=(deep, LABELS), **SMALL)
    assert result.settings["view"]["pixel_range"] == [0, 4095]


@pytest.mark.parametrize("method", ["icarl", "gdumb"])
def test_stored_photos_lose_their_owner_and_place(method, tmp_path):
    model = cambium.Model(method, settings={"epochs": 1}, **TINY)
    model.learn(files(exif=private_tags()), LABELS)
    model.save(tmp_path)
    stored = b"".join(snapshot(tmp_path).values())
    assert (stored.count(b"JFIF"), b"PRIVATE" in stored, b"Exif" in stored) == (12, False, False)
