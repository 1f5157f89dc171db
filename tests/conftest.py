import os
import sys

import pytest
import safetensors.torch
import timm
import torch
from helpers import TINY_VIT, digits, small_model, write_folders
from sklearn.linear_model import LogisticRegression

from cambium import Model
from cambium.cli.main import main


def pytest_xdist_setupnodes():
    """Each worker, and what it starts, keeps to one core."""
    os.environ["OMP_NUM_THREADS"] = "1"


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    os.environ["CAMBIUM_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CAMBIUM_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def digit_folders(tmp_path_factory):
    """Six digits as `train/<digit>/` and `test/<digit>/`, 10 and 5 images each."""
    root = tmp_path_factory.mktemp("digits")
    write_folders(root / "train", digits(range(6), slice(10)))
    write_folders(root / "test", digits(range(6), slice(10, 15)))
    return root


@pytest.fixture(scope="session")
def tiny_weights():
    return dict(Model(backbone=TINY_VIT, image_size=64).engine.backbone.weights())


@pytest.fixture
def weights_file(tiny_weights, tmp_path):
    path = tmp_path / "weights.safetensors"
    safetensors.torch.save_file(tiny_weights, path)
    return path


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def cli(monkeypatch, capsys, tmp_path):
    """Runs the command in this process; gives its exit status or message, and its output."""
    monkeypatch.chdir(tmp_path)

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["cambium", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, capsys.readouterr().out

    return call


@pytest.fixture(scope="session")
def digit_classifier(tmp_path_factory):
    """A folder as timm saves it: ViT-Tiny with a head trained on 0 and 1 at 64 pixels."""
    engine, images = small_model().engine, digits([0, 1], slice(30))
    features = engine.features(images.with_view(engine.view))
    fitted = LogisticRegression().fit(features, images.labels)
    net = timm.create_model(TINY_VIT, pretrained=True, num_classes=1)
    net.head.load_state_dict(
        {"weight": torch.tensor(fitted.coef_), "bias": torch.tensor(fitted.intercept_)}
    )
    folder = tmp_path_factory.mktemp("classifier")
    timm.models._hub.save_for_hf(net, folder, {"label_names": ["0", "1"]}, safe_serialization=True)
    return folder
