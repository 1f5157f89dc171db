import json
import shutil

import numpy as np
import pytest
import torch
from helpers import digits, small_model, write_folders
from PIL import Image
from torch.testing import assert_close

import cambium
from cambium import CambiumError
from cambium.methods.lda import LDA
from cambium.store import fingerprints

TEST = digits(range(4), slice(20, 25))


def edit_record(folder, **changes):
    path = folder / "versions/000001.json"
    manifest = json.loads(path.read_text())
    manifest["record"] |= changes
    del manifest["checksum"]
    path.write_text(json.dumps(manifest | {"checksum": fingerprints.of_json(manifest)}))


@pytest.fixture
def saved(tmp_path):
    model = small_model()
    model.learn(digits([0, 1]))
    model.save(tmp_path / "model")
    return tmp_path / "model"


def test_new_classes_are_learnt_after_the_old_photos_are_gone(tmp_path):
    model = small_model()
    model.learn(write_folders(tmp_path / "old", digits([2, 3])))
    model.save(tmp_path / "model")
    shutil.rmtree(tmp_path / "old")
    model = cambium.load(tmp_path / "model")
    update = model.learn(write_folders(tmp_path / "new", digits([0, 1])))
    assert (update.new_classes, update.images) == (["0", "1"], 20)
    assert model.classes == ["2", "3", "0", "1"]
    predicted = model.predict(write_folders(tmp_path / "test", TEST))
    assert np.mean([int(p.label) for p in predicted] == TEST.labels) >= 0.7
    assert all(0.25 <= p.confidence <= 1 for p in predicted)


def test_all_kinds_of_input_get_the_same_prediction(saved, digit_folders):
    model, path = cambium.load(saved), digit_folders / "test/1/005.png"
    with Image.open(path) as image:
        forms = [path, str(path), image, np.array(image), path.read_bytes()]
        alone = [model.predict(form) for form in forms]
    assert alone == [alone[0]] * 5
    assert [p.label for p in model.predict(forms)] == ["1"] * 5
    assert model.predict([]) == []


def test_only_the_training_split_is_learnt(digit_folders):
    assert small_model().learn(digit_folders).images == 60


def test_a_known_name_in_another_spelling_adds_to_its_class():
    model, pixels = small_model(), [source.open() for source in digits([0]).sources]
    model.learn(pixels[:4], ["Red wine", "Red wine", "A", "a"])
    assert model.learn(pixels[4:5], ["red  WINE"]).new_classes == []
    assert model.classes == ["A", "Red wine", "a"]
    assert model.method.head.statistics.counts.tolist() == [1, 3, 1]


def test_a_failed_update_leaves_the_model_as_it_was():
    class Diverges(LDA):
        def learn(self, stage):
            super().learn(stage)
            if stage.index:
                self.head.statistics.sums[0, 0] = torch.nan

    model = small_model(Diverges)
    model.learn(digits([0, 1]))
    before = model.scores(TEST)
    with pytest.raises(CambiumError, match="not finite"):
        model.learn(digits([2]))
    assert (model.photos, len(model.ledger)) == ({"0": 10, "1": 10}, 20)
    assert_close(model.scores(TEST), before, atol=0, rtol=0)


def test_local_weights_are_copied_in_and_hub_weights_are_not(saved, weights_file, tmp_path):
    model = small_model(weights=weights_file)
    model.learn(digits([0, 1]))
    weights_file.write_bytes(b"")
    model.save(tmp_path / "own")
    loaded = cambium.load(tmp_path / "own", cache=False)
    assert_close(loaded.scores(TEST), model.scores(TEST), atol=1e-2, rtol=1e-3)
    assert sum(path.stat().st_size for path in saved.rglob("*")) < 1e6


def test_a_copy_stands_in_for_the_hub_but_other_weights_do_not(saved, tiny_weights, tmp_path):
    torch.save(tiny_weights, tmp_path / "copy.pth")
    assert cambium.load(saved, weights=tmp_path / "copy.pth").classes == ["0", "1"]
    torch.save(tiny_weights | {"norm.bias": torch.zeros(192)}, tmp_path / "other.pth")
    with pytest.raises(CambiumError, match="not those that the model was learnt on"):
        cambium.load(saved, weights=tmp_path / "other.pth")


def test_loading_never_imports_a_file_that_the_model_names(saved, tmp_path):
    (tmp_path / "mine.py").write_text("raise SystemExit('imported')")
    edit_record(saved, method=f"{tmp_path / 'mine.py'}:Mine")
    with pytest.raises(CambiumError, match="not installed"):
        cambium.load(saved)


@pytest.mark.parametrize(
    "change",
    [
        {"classes": ["0"]},
        {"view": 3},
        {"classes": list("012"), "photos": [10, 10, 1], "totals": [3]},
    ],
)
def test_a_record_that_does_not_fit_is_refused(saved, change):
    edit_record(saved, **change)
    with pytest.raises(CambiumError, match=r"damaged|does not fit"):
        cambium.load(saved)


def test_saving_never_supersedes_a_version_that_it_has_not_seen(saved):
    first, second = cambium.load(saved), cambium.load(saved)
    first.learn(digits([2]))
    assert [first.save(saved), first.save(saved)] == [2, 3]
    for model in (second, small_model(), cambium.load(saved, ledger=False)):
        with pytest.raises(CambiumError, match="another model, or has changed"):
            model.save(saved)
    assert second.save(saved, overwrite=True) == 4


def test_top_k_is_ranked_and_sums_to_one_over_all_classes(saved):
    (found,) = cambium.load(saved).predict(TEST.sources[0].open(), top_k=5)
    assert [name for name, _ in found.top] == ["0", "1"]
    assert (found.confidence, sum(dict(found.top).values())) == (found.top[0][1], pytest.approx(1))


def test_the_whole_frame_reaches_the_net():
    wide = np.zeros((40, 200, 3), np.uint8)
    wide[:, :20] = 255
    for whole_frame, brightest in ((False, 0), (True, 255)):
        view = small_model(whole_frame=whole_frame).engine.view
        assert np.asarray(view.centre(Image.fromarray(wide))).max() == brightest


def test_a_model_without_classes_says_so():
    with pytest.raises(CambiumError, match="not learnt any class"):
        small_model().predict(np.zeros((8, 8)))
