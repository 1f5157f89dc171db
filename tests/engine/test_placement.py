"""What a GPU would refuse or wait for, found without one."""

from collections import defaultdict

import pretend_gpu
import pytest
import torch
from helpers import MINI_VIT, brief_settings, digits
from torch.testing import assert_close

import cambium
from cambium.engine.trainer import Trainer
from cambium.methods.base import registry

STAGES = [digits([0, 1], slice(8)), digits([2, 3, 4], slice(5))]
TEST = digits(range(5), slice(20, 22))
MUST_WAIT = {"real-deel"}  # it stops early by its loss, and evicts by the stored labels


def taught(method, device, folder):
    options = {"device": device, "precision": "fp32", "progress": False, "cache": False}
    settings = brief_settings(method)
    model = cambium.Model(
        method, MINI_VIT, image_size=32, plan=(2, 5), settings=settings, **options
    )
    model.learn(STAGES[0])
    model.save(folder / device)
    model = cambium.load(folder / device, **options)
    model.learn(STAGES[1])
    return model.scores(TEST), [found.label for found in model.predict(TEST)]


def test_the_pretence_keeps_a_gpus_rules():
    with pretend_gpu.pretending():
        there, before = torch.ones(2, device=pretend_gpu.DEVICE), len(pretend_gpu.waits)
        assert (there * torch.tensor(3.0)).sum().item() == 6
        assert len(pretend_gpu.waits) == before + 1
        with pytest.raises(RuntimeError, match="two devices"):
            there + torch.ones(2)


@pytest.mark.parametrize("method", registry.available())
def test_a_method_keeps_to_its_device_and_no_step_waits(method, tmp_path, monkeypatch):
    expected, apply, marks = taught(method, "cpu", tmp_path), Trainer.apply, defaultdict(list)

    def marked(trainer, gradients):
        apply(trainer, gradients)
        marks[trainer, trainer.epoch].append(len(pretend_gpu.waits))

    monkeypatch.setattr(Trainer, "apply", marked)
    with pretend_gpu.pretending():
        found = taught(method, "cuda", tmp_path)
    assert_close(found[0], expected[0], rtol=1e-2, atol=1e-2)
    waits = {wait for each in marks.values() for wait in pretend_gpu.waits[each[0] : each[-1]]}
    assert bool(waits) == (method in MUST_WAIT), " | ".join(waits)


@pytest.mark.parametrize(
    "options",
    [
        {"method": "derpp", "boundaries": "blurred", "test_every": 2},
        {"method": "real-deel", "boundaries": "given", "backbone": "scratch:cifar-resnet8"},
        {"method": "ewc", "scenario": "domain", "domains": "rotated", "stages": 2},
        {"method": "l2p", "scenario": "task", "backbone": MINI_VIT, "increment": 3},
    ],
)
def test_a_run_keeps_to_its_device(options, tmp_path):
    options = {"backbone": "scratch:mlp-16", "image_size": 16, "precision": "fp32"} | options
    options |= {"data": STAGES[0] + STAGES[1], "test_data": TEST, "progress": False}
    options["settings"] = brief_settings(options["method"])
    expected = cambium.run(**options, device="cpu")
    with pretend_gpu.pretending():
        found = cambium.run(**options, device="cuda", out=tmp_path)
    assert found.settings["machine"]["device"] == "meta"
    assert found.accuracy_matrix == expected.accuracy_matrix
