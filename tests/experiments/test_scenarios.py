import csv
import json

import numpy as np
import pytest
import torch
from helpers import MLP, TINY, digits, noise, renamed, write_folders
from PIL import Image

import cambium
from cambium import CambiumError
from cambium.data import domains
from cambium.experiments import scenarios
from cambium.experiments.benchmark import Benchmark

TRAIN, TEST = digits(range(6), slice(20)), digits(range(6), slice(20, 30))
QUICK = {"epochs": 3, "batch_size": 10}


def run(method="finetune", settings=None, **options):
    data = {} if "data" in options else {"data": TRAIN, "test_data": TEST}
    settings = {} if method == "lda" else QUICK | (settings or {})
    return cambium.run(
        method=method, settings=settings, **{"shuffle": False} | TINY | data | options
    )


def test_the_task_scenario_masks_what_the_class_scenario_predicts(tmp_path):
    plain, task = run(), run(scenario="task", out=tmp_path)
    assert [s.top1 for s in task.stages] == [s.task_accuracy for s in plain.stages]
    assert (
        task.other_heads["task withheld"].final_accuracy
        == plain.final_accuracy
        < task.final_accuracy
    )
    with (tmp_path / "predictions.csv").open() as file:
        predicted = [row["predicted"] for row in csv.DictReader(file)]
    found = cambium.load(tmp_path / "model").predict(
        TEST.of_classes([2, 3]), among=["2", "3"], top_k=5
    )
    assert [p.label for p in found] == predicted[20:40]
    assert sum(share for _, share in found[0].top) == pytest.approx(1)


def test_split_domains_label_classes_by_their_position():
    result = run("joint", scenario="domain", domains="split", settings={"epochs": 20})
    assert [(s.domain, s.seen, s.test_images) for s in result.stages] == [
        ("0, 1", 2, 20),
        ("2, 3", 2, 40),
        ("4, 5", 2, 60),
    ]
    assert result.final_accuracy > 80
    assert result.inter_task_confusion is None


@pytest.mark.parametrize("kind", ["permuted", "rotated"])
def test_changed_domains_are_the_same_in_memory_and_on_demand(kind, monkeypatch):
    options = {"scenario": "domain", "domains": kind, "stages": 3}
    held = run("lda", **options)
    monkeypatch.setattr(scenarios, "RESIDENT_BYTES", 0)
    assert run("lda", **options).accuracy_matrix == held.accuracy_matrix
    assert [s.train_images for s in held.stages] == [120] * 3
    assert held.accuracy_matrix[0][0] > 70  # so training and test images are changed alike
    assert held.stages[1].forward_transfer < held.stages[1].new - 100 / 6 - 10


def test_a_rotation_equals_pillows_and_a_permutation_moves_whole_pixels():
    pixels = noise(shape=(9, 9, 3))
    turned = domains.rotation(30)(torch.tensor(pixels)[None])[0].numpy().astype(int)
    expected = np.array(Image.fromarray(pixels).rotate(30, Image.Resampling.BILINEAR))
    assert np.abs(turned - expected)[2:-2, 2:-2].max() <= 1
    moved = domains.permutation(9, np.random.default_rng(0))(torch.tensor(pixels)[None])
    before, after = pixels.reshape(-1, 3).tolist(), moved.view(-1, 3).tolist()
    assert before != after
    assert sorted(before) == sorted(after)


@pytest.mark.parametrize("layout", ["{domain}/{split}", "{split}/{domain}", "{domain}"])
def test_each_folder_is_a_domain(layout, tmp_path):
    classes = {"day": {"cat": 0, "dog": 1}, "night": {"Dog": 1, "owl": 4}}
    for index, (domain, named) in enumerate(classes.items()):
        for split, rows in (("train", slice(8)), ("test", slice(8, 10))):
            images = digits(
                named.values(), slice(20 * index + (rows.start or 0), 20 * index + rows.stop)
            )
            if split == "train" or "split" in layout:
                write_folders(
                    tmp_path / layout.format(domain=domain, split=split), renamed(images, *named)
                )
    result = run("lda", data=tmp_path, scenario="domain", domain_order=["night", "day"])
    assert [(s.domain, s.classes, s.test_images) for s in result.stages] == [
        ("night", ["Dog", "owl"], 4),
        ("day", ["cat"], 8),
    ]
    assert result.final_accuracy >= 75


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scenario": "domain"}, "one folder for each domain"),
        ({"domains": "permuted"}, "does not apply to the class scenario"),
        ({"scenario": "domain", "domains": "rotated", "increment": 2}, "increment does not apply"),
        ({"backbone": "scratch:mlp"}, "After scratch: comes"),
        ({"backbone": "scratch:cifar-resnet21"}, "6n \\+ 2"),
        ({"backbone": "scratch:mlp-99999-99999"}, "limit"),
        ({"backbone": "resnet18.a1_in1k", "preprocess": "mnist"}, "takes colour"),
    ],
)
def test_what_cannot_run_is_refused(options, message):
    with pytest.raises(CambiumError, match=message):
        run(**options)


def test_class_folders_are_not_taken_for_domains(digit_folders):
    with pytest.raises(CambiumError, match="<domain>/<class>/<image>"):
        run(data=digit_folders, scenario="domain")


def test_forward_transfer_is_against_the_untrained_net(tmp_path):
    def accuracy(epochs):
        """On the second task, after the first."""
        model = cambium.Model(
            "finetune", plan=(3, 6), settings=settings | {"epochs": epochs}, **TINY
        )
        model.learn_stage(TRAIN.of_classes([0, 1]))
        test = TEST.of_classes([2, 3]).with_view(model.engine.view)
        return (
            100 * (model.method.outputs(test)[:, 2:4].argmax(1).numpy() + 2 == test.labels).mean()
        )

    settings = QUICK | {"softmax": "all"}
    found = run(scenario="task", settings=settings)
    assert found.stages[1].forward_transfer == pytest.approx(accuracy(3) - accuracy(0))
    assert run().forward_transfer is None  # the outputs do not exist yet


def test_tests_during_training_change_nothing():
    plain, watched = run("er"), run("er", test_every=4)
    assert watched.accuracy_matrix == plain.accuracy_matrix
    probes = watched.stages[1].during
    assert [(p.epoch, p.update) for p in probes] == [(0, 4), (1, 8), (2, 12)]
    assert probes[-1].per_class == watched.stages[1].per_class != probes[0].per_class


def test_the_joint_reference_runs_once(tmp_path, monkeypatch):
    runs, original = [], Benchmark.run
    monkeypatch.setattr(
        Benchmark, "run", lambda b, f: runs.append(b.settings["method"]) or original(b, f)
    )
    result = run("fixed-representation", reference=tmp_path)
    run("er", reference=tmp_path)
    assert runs == ["joint", "fixed-representation", "er"]
    joint = json.loads((tmp_path / "results.json").read_text())
    gaps = np.diag(
        np.array(joint["accuracy_matrix"], float) - np.array(result.accuracy_matrix, float)
    )
    assert [stage.intransigence for stage in result.stages] == pytest.approx(gaps)
    assert result.intransigence == pytest.approx(gaps.mean())
    with pytest.raises(CambiumError, match="another class order"):
        run(reference=tmp_path, shuffle=True)


@pytest.mark.parametrize(
    "scenario", [[], ["--scenario", "domain", "--domains", "rotated", "--stages", 2]]
)
def test_a_run_is_diagnosed(cli, digit_folders, tmp_path, scenario):
    flags = ["--method", "er", "--backbone", MLP, "--test-every", 1, "--out", "run", *scenario]
    assert cli("run", "--data", digit_folders, *flags)[0] == 0
    status, output = cli("diagnose", "run")
    rows = [line.split() for line in output.splitlines() if line.split()[:1] in (["1"], ["2"])]
    assert (status, len(rows)) == (0, 2)
    for row in rows:
        assert sum(float(row[c].replace("-", "0")) for c in (4, 6, 7)) == pytest.approx(
            100, abs=0.02
        )
    assert Image.open(tmp_path / "run/diagnosis.png").width > 1000
    assert "no finished run" in cli("diagnose", "nowhere")[0]


def test_a_recipe_extends_another(tmp_path):
    (tmp_path / "base.toml").write_text('method = "er"\n[settings]\nlr = 0.5\nepochs = 0\n')
    (tmp_path / "own.toml").write_text('extends = "base.toml"\n[settings]\nlr = 0.2\n')
    found = cambium.run(tmp_path / "own.toml", data=TRAIN, **TINY).settings["hyperparameters"]
    assert (found["lr"], found["epochs"], found["momentum"]) == (0.2, 0, 0)
    (tmp_path / "base.toml").write_text('extends = "own.toml"')
    with pytest.raises(CambiumError, match="circle"):
        cambium.run(tmp_path / "own.toml")
