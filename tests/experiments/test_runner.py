import csv
import shutil

import numpy as np
import pytest
from helpers import SMALL, digits, small_model, write_folders
from sklearn.metrics.pairwise import cosine_similarity
from toy_methods import GrowingAdapters

import cambium
from cambium import CambiumError, Model
from cambium.data.reading import read
from cambium.experiments.results import Result


def run(data, **options):
    return cambium.run(data=data, **SMALL | options)


def test_a_run_equals_a_direct_calculation(digit_folders, tmp_path):
    result = run(digit_folders, method="simplecil", init_cls=3, increment=2, out=tmp_path)
    order = np.random.RandomState(1993).permutation(6)
    engine, (train, test) = small_model().engine, read(digit_folders)
    x, test_x = (engine.features(s.with_view(engine.view)).numpy() for s in (train, test))
    scores = cosine_similarity(test_x, [x[train.labels == c].mean(0) for c in order])
    truth = np.argsort(order)[test.labels]
    curve = [100 * (scores[:, :n].argmax(1) == truth)[truth < n].mean() for n in (3, 5, 6)]
    assert [stage.top1 for stage in result.stages] == pytest.approx(curve)
    assert (result.average_accuracy, result.final_accuracy) == pytest.approx(
        (np.mean(curve), curve[2])
    )
    assert [name for stage in result.stages for name in stage.classes] == list(map(str, order))
    assert result.accuracy_matrix[0] == [result.stages[0].top1, None, None]
    assert Result.read(tmp_path / "results.json") == result
    rows = list(csv.DictReader((tmp_path / "predictions.csv").read_text().splitlines()))
    assert [row["predicted"] for row in rows] == list(map(str, order[scores.argmax(1)]))
    predictions = cambium.load(tmp_path / "model").predict([row["image"] for row in rows])
    assert [p.label for p in predictions] == [row["predicted"] for row in rows]


def test_each_image_is_encoded_once_and_never_again(digit_folders, empty_cache):
    assert run(digit_folders, cache=False).images_encoded == 90
    assert run(digit_folders, increment=1).images_encoded == 90
    assert run(digit_folders, method="simplecil", seed=3).images_encoded == 0


def test_lda_ends_the_same_for_any_order_and_stage_sizes(digit_folders):
    single = run(digit_folders, init_cls=6)
    assert single.forgetting is None
    for options in ({"increment": 1, "seed": 7}, {"stage_sizes": [1, 3, 2], "shuffle": False}):
        assert run(digit_folders, **options).per_class == single.per_class


def test_unsplit_data_has_one_test_set_for_all_seeds(digit_folders, tmp_path):
    results = cambium.run_seeds(data=digit_folders / "train", seed=[1, 2], out=tmp_path, **SMALL)
    first, second = (result.settings for result in results)
    assert first["data"] == second["data"]
    assert first["class_order"] != second["class_order"]
    assert (first["data"]["train_images"], first["data"]["test_images"]) == (48, 12)
    assert (tmp_path / "seed-2/results.json").is_file()


def test_identical_images_are_counted_and_kept():
    result = run(digits([0, 1]), test_data=digits([0, 1], slice(8, 12)))
    assert (result.settings["data"]["in_both_splits"], result.stages[0].test_images) == (4, 8)


def test_classes_missing_from_one_split():
    with pytest.raises(CambiumError, match="No training image has the class '2'"):
        run(digits([0, 1]), test_data=digits([1, 2]))
    result = run(digits([0, 1]), test_data=digits([1]), increment=1, shuffle=False)
    assert (result.stages[0].top1, result.per_class["0"]) == (None, None)


def test_skipped_images_are_counted(digit_folders, tmp_path):
    data = shutil.copytree(digit_folders, tmp_path / "data")
    for name in ("train/0/bad.png", "test/1/worse.jpg"):
        (data / name).write_text("<html>")
    with pytest.raises(CambiumError, match=r"(?s)bad\.png.*worse\.jpg"):
        run(data, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()
    result = run(data, skip_unreadable=True)
    assert len(result.settings["data"]["skipped"]) == 2
    assert result.per_class == run(digit_folders).per_class


def test_another_runs_results_are_not_overwritten_unasked(digit_folders, tmp_path):
    run(digit_folders, out=tmp_path)
    run(digit_folders, out=tmp_path)
    before = (tmp_path / "results.json").read_bytes()
    with pytest.raises(CambiumError, match="--overwrite"):
        run(digit_folders, out=tmp_path, seed=1)
    assert (tmp_path / "results.json").read_bytes() == before
    assert run(digit_folders, out=tmp_path, seed=1, overwrite=True).settings["seed"] == 1
    assert len(list((tmp_path / "model/versions").iterdir())) == 1


def test_an_interrupted_run_resumes_to_the_same_result(digit_folders, tmp_path, monkeypatch):
    options = {"method": GrowingAdapters, "increment": 2, "frozen_baseline": False}
    run(digit_folders, out=tmp_path / "whole", **options)
    learnt, learn = [], Model.learn_stage

    def interrupted_once(model, images, callbacks):
        learnt.append(len(model.totals))
        if learnt == [0, 1, 2]:
            raise KeyboardInterrupt
        learn(model, images, callbacks)

    monkeypatch.setattr(Model, "learn_stage", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        run(digit_folders, out=tmp_path / "broken", **options)
    with pytest.raises(CambiumError, match="the checkpoint"):
        run(digit_folders, out=tmp_path / "broken")
    resumed = run(f"{digit_folders}/.", out=tmp_path / "broken", **options)
    assert learnt == [0, 1, 2, 2]
    whole = Result.read(tmp_path / "whole/results.json")
    assert resumed.accuracy_matrix == whole.accuracy_matrix
    assert [s.history for s in resumed.stages] == [s.history for s in whole.stages]


def test_finished_seeds_are_kept_while_another_is_unfinished(digit_folders, tmp_path):
    options = {"data": digit_folders, "seed": [1, 2], "out": tmp_path, **SMALL}
    cambium.run_seeds(**options)
    (tmp_path / "seed-2/.checkpoint").mkdir()
    kept = Result.read(tmp_path / "seed-1/results.json")
    assert cambium.run_seeds(**options)[0] == kept


def test_class_names_stay_text_in_the_predictions(tmp_path):
    data = write_folders(tmp_path / "data", digits([0, 1]))
    (data / "0").rename(data / "=1+1")
    run(data, out=tmp_path / "out")
    rows = csv.DictReader((tmp_path / "out/predictions.csv").read_text().splitlines())
    assert {row["label"] for row in rows} == {"'=1+1", "1"}
