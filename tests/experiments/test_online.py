import copy
import json

import h5py
import numpy as np
import pytest
import torch
from helpers import TINY, digits, noise
from torch.testing import assert_close

import cambium
from cambium import CambiumError, Model, metrics
from cambium.data.reading import read
from cambium.experiments import benchmark
from cambium.experiments.benchmark import Benchmark
from cambium.methods import real_deel
from cambium.methods.er import ExperienceReplay

TRAIN, TEST = digits(range(6), slice(40)), digits(range(6), slice(40, 50))
QUICK = {"batch_size": 8, "lr": 0.1, "epochs": 1}


def run(method="er", settings=None, **options):
    settings = {} if method == "lda" else QUICK | (settings or {})
    usual = {"data": TRAIN, "test_data": TEST, "shuffle": False, "boundaries": "given"}
    return cambium.run(method=method, settings=settings, **TINY | usual | options)


def test_the_challenges_own_example():
    span = metrics.SUPERVISED_SECONDS
    assert metrics.challenge_score(0.80, 0.86, 482, span) == pytest.approx(0.8675, abs=5e-5)
    assert [metrics.challenge_score(0, 0, seconds, span) for seconds in (1, 9999)] == [0.3, 0]


@pytest.mark.parametrize("boundaries", ["given", "withheld", "blurred"])
def test_each_image_is_predicted_once_and_before_it_is_learnt(boundaries):
    right, told = [], []

    class Watched(ExperienceReplay):
        def learn(self, stage):
            told.append(stage.index)
            super().learn(stage)

        def observe(self, batch):
            known = self.memory.at(torch.arange(len(self.memory))).get("labels", torch.zeros(0))
            scores = self.logits(batch.pixels)
            if boundaries != "given":  # a class that has not come has no output yet
                scores[:, len(known.unique()) :] = -torch.inf
            for source, hit in zip(
                batch.images.ids, (scores.argmax(1) == batch.labels).tolist(), strict=True
            ):
                right.append((source, hit and (boundaries == "given" or len(known) > 0)))
            super().observe(batch)

    result = run(Watched, {"epochs": 2}, boundaries=boundaries)
    first = list(dict(reversed(right)).items())
    hits = [hit for _, hit in sorted(first, key=lambda pair: [s for s, _ in right].index(pair[0]))]
    ends = np.cumsum([stage.train_images for stage in result.stages])
    assert (len(right), ends[-1], told) == (480, 240, [0, 1, 2] if boundaries == "given" else [])
    expected = [100 * part.mean() for part in np.split(np.array(hits), ends[:-1])]
    assert [stage.online.accuracy for stage in result.stages] == pytest.approx(expected)
    assert result.challenge.online == pytest.approx(np.mean(expected))


@pytest.mark.parametrize("method", ["ewc", "icarl", "derpp"])
def test_scoring_changes_nothing_that_is_learnt(method):
    options = {"preprocess": "cifar", "backbone": "scratch:cifar-resnet8", "train_per_class": 8}
    scored, plain = run(method, **options), run(method, boundaries=None, **options)
    assert [s.history for s in scored.stages] == [s.history for s in plain.stages]
    assert [len(stage.online.curve) for stage in scored.stages] == [16] * 3
    assert plain.challenge is None


def test_blurred_stages_fade_into_each_other(monkeypatch):
    streams, train_stage = [], Benchmark.train_stage

    def record(self, index, images, *others):
        streams.append(images.labels // 2)
        return train_stage(self, index, images, *others)

    monkeypatch.setattr(Benchmark, "train_stage", record)
    result = run("lda", boundaries="blurred", blur=1, test_every=2)
    assert [set(stages) for stages in streams] == [{0, 1}, {0, 1, 2}, {1, 2}]
    assert np.flatnonzero(streams[1] == 0).max() < np.flatnonzero(streams[1] == 2).min()
    assert result.final_accuracy == run("lda", boundaries=None).final_accuracy
    assert [probe.update for probe in result.stages[1].during] == [2]


@pytest.mark.parametrize(
    ("method", "boundaries", "message"),
    [("ewc", "withheld", "where each stage ends"), ("lucir", "given", "cannot be scored online")],
)
def test_methods_decline_before_any_data_is_read(method, boundaries, message):
    with pytest.raises(CambiumError, match=message):
        run(method, boundaries=boundaries, data="nowhere")


def test_a_stream_resumes_to_the_same_result(tmp_path, monkeypatch):
    options = {"boundaries": "blurred", "settings": {"batch_size": 1}}
    train = Benchmark.train_stage
    whole = run(**options)
    monkeypatch.setattr(benchmark, "CHECKPOINT_SECONDS", 0)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):  # noqa: PT012
        patch.setattr(
            Benchmark, "train_stage", lambda b, i, *a: train(b, i, *a) if i < 2 else 1 / 0
        )
        run(out=tmp_path, **options)
    resumed = run(out=tmp_path, **options)
    assert resumed.accuracy_matrix == whole.accuracy_matrix
    assert [stage.online for stage in resumed.stages] == [stage.online for stage in whole.stages]


def batches():
    order = np.random.default_rng(0).permutation(len(TRAIN))
    pixels = np.stack([np.array(source.open()) for source in TRAIN.sources])
    return [(pixels[rows], TRAIN.labels[rows]) for rows in order.reshape(-1, 4)]


def test_partial_fit_gives_the_default_method_the_same_model_and_keeps_nothing_else(empty_cache):
    streamed, whole = (Model(**TINY | {"backbone": "scratch:cifar-resnet8"}) for _ in range(2))
    for batch in batches():
        streamed.partial_fit(*batch)
    assert (len(streamed.ledger), list(empty_cache.rglob("*.safetensors"))) == (0, [])
    whole.learn(TRAIN)
    assert streamed.photos == whole.photos
    assert [p.label for p in streamed.predict(TEST)] == [p.label for p in whole.predict(TEST)]
    before = copy.copy(streamed.classes)
    with pytest.raises(CambiumError, match="not an image"):
        streamed.partial_fit([b"junk"], ["new"])
    assert streamed.classes == before


def test_partial_fit_goes_on_alike_after_saving(tmp_path):
    model = Model("derpp", settings={"lr": 0.1, "memory_size": 20}, **TINY)
    for batch in batches()[:2]:
        model.partial_fit(*batch)
    model.save(tmp_path)
    loaded = cambium.load(tmp_path, device="cpu")
    for batch in 4 * batches()[2:]:
        model.partial_fit(*batch), loaded.partial_fit(*batch)
    assert_close(loaded.method.state_dict(), model.method.state_dict(), atol=0, rtol=0)
    assert cambium.evaluate(model, TEST).accuracy > 70
    cambium.calibrate(model, TEST)
    assert model.partial_fit(*batch).calibration.outdated
    with pytest.raises(CambiumError, match="where each stage ends"):
        Model("ewc", **TINY).partial_fit(*batch)


def test_a_streamed_model_does_not_merge_with_its_own_copy(tmp_path):
    model = Model(**TINY).partial_fit(*batches()[0])
    model.save(tmp_path / "a"), model.save(tmp_path / "b")
    with pytest.raises(CambiumError, match="descend from the same"):
        cambium.merge([tmp_path / "a", tmp_path / "b"])


def test_real_deel_stops_on_the_dark_loss_and_calibrates_last(monkeypatch):
    def update(method, settings, batch):
        """In the second stage, the loss falls until its 25th step."""
        steps.append(method.engine.stage)
        original(method, settings, batch)
        return {"dark": torch.tensor(1.0 + abs(steps.count(1) - 25))}

    steps, original = [], real_deel.dark_replay_step
    monkeypatch.setattr(real_deel, "dark_replay_step", update)
    settings = {"batch_size": 8, "patience": 3, "smoothing": 1, "epochs": 4, "memory_size": 60}
    model = Model("real-deel", plan=(3, 6), settings=settings, **TINY)
    for stage in range(3):
        assert not model.method.head.shift.any()
        model.learn_stage(TRAIN.of_classes([2 * stage, 2 * stage + 1]))
    assert np.bincount(steps).tolist() == [40, 25 + 4, 10 + 5]
    before, after = (row["losses"]["ce"] for row in model.engine.history.of_stage()[-2:])
    assert after < before
    assert len(model.method.head.scale.unique()) == 6


def test_a_synbols_file_is_split_as_continuum_does(tmp_path):
    with h5py.File(tmp_path / "s.h5py", "w") as file:
        file["x"] = noise(shape=(6, 32, 32, 3))
        file["y"] = [json.dumps({"char": char, "font": "F"}) for char in "ébaaéb"]
        file["split/random"] = np.eye(3, dtype=bool)[[0, 0, 0, 1, 1, 2]]
    train, test = read(tmp_path / "s.h5py")
    assert (train.classes, train.labels.tolist(), test.labels.tolist()) == (
        ("a", "b", "é"),
        [2, 1, 0],
        [0, 2],
    )
    assert np.array_equal(test.sources[1].open(), noise(shape=(6, 32, 32, 3))[4])
    with h5py.File(tmp_path / "linked.h5", "w") as file:
        file["x"], file["y"] = (h5py.ExternalLink("s.h5py", name) for name in "xy")
    (tmp_path / "text.h5").write_text("no")
    for name, message in (("linked.h5", "another file"), ("text.h5", "not a Synbols file")):
        with pytest.raises(CambiumError, match=message):
            read(tmp_path / name)
