import os

import pytest
import safetensors.torch
import torch
from helpers import TINY_VIT, digits, write_folders

from cambium import Model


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
