import argparse
import collections
import io
import re
import zipfile
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torchvision
from torch import nn
from torch.testing import assert_close

import cambium
from cambium import CambiumError
from cambium.nets.backbone import Backbone
from cambium.nets.checkpoints import read_weights

NET = "test_resnet"
PIXELS = torch.randn(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))


class AttributeDict(dict):
    """Lightning keeps hyperparameters in such a class."""


class Touch:
    """Unpickling it would create a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return io.FileIO, (str(self.path), "w")


def classifier():
    return timm.create_model(NET, num_classes=3).eval()


def under(prefix, state):
    return {prefix + name: tensor for name, tensor in state.items()}


def assert_imports(file, net, name=NET):
    model = cambium.from_classifier(file, list("abc"), backbone=name, image_size=32)
    features = model.engine.backbone.net(PIXELS)
    assert_close(model.method({"features": features})["head"], net(PIXELS), atol=1e-4, rtol=1e-4)
    assert_close(Backbone.open(name, file, 32).net(PIXELS), features)


def renamed_head(state, head):
    return {
        (head + name.removeprefix("fc.") if name.startswith("fc.") else "backbone." + name): tensor
        for name, tensor in state.items()
    }


LAYOUTS = {
    "numpy": lambda own, other: {
        "model_state_dict": own,
        "best": np.mean([0, 1]),
        "history": [np.float32(1), np.int64(2), np.arange(3), np.array(["a"]), np.bool_(True)],
        "random": np.random.RandomState(0),
    },
    "lightning": lambda own, other: {
        "state_dict": under("net.", own) | {"criterion.weight": torch.ones(3)},
        "hyper_parameters": AttributeDict(lr=0.1, data=Path("photos"), loss=nn.CrossEntropyLoss()),
    },
    "loss by another name": lambda own, other: under("net.", own) | {"ce.weight": torch.ones(3)},
    "any key": lambda own, other: {
        "model": "test_resnet",
        "net": under("module.", own),
        "args": argparse.Namespace(out=Path("out")),
        "log": collections.defaultdict(list, loss=[1.0]),
        "optimizer": {"state": {0: {"exp_avg": torch.ones(3, 3)}}},
    },
    "compiled": lambda own, other: {"state_dict": under("model._orig_mod.", own)},
    "parallel part": lambda own, other: {
        name.replace("layer1.", "layer1.module."): tensor for name, tensor in own.items()
    },
    "timm ema": lambda own, other: {"state_dict": other, "state_dict_ema": own},
    "torchvision ema": lambda own, other: {
        "model": other,
        "model_ema": under("module.", own) | {"n_averaged": torch.tensor(9)},
    },
    "lightning ema": lambda own, other: under("model.", other) | under("model_ema.module.", own),
    "nested ema": lambda own, other: (
        under("net.", renamed_head(other, "head.")) | under("ema.", renamed_head(own, "head."))
    ),
    "head beside": lambda own, other: renamed_head(own, "classifier.1."),
    "head in a sequential": lambda own, other: renamed_head(own, "backbone.fc.1."),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_training_checkpoint_serves_as_classifier_and_as_weights(layout, tmp_path, caplog):
    net = classifier()
    torch.save(LAYOUTS[layout](net.state_dict(), classifier().state_dict()), tmp_path / "n.ckpt")
    assert_imports(tmp_path / "n.ckpt", net)
    assert ("(EMA)" in caplog.text) == layout.endswith("ema")


def test_a_wrapped_net_is_the_same_backbone_and_is_saved_with_the_model(tmp_path):
    state = classifier().state_dict()
    torch.save(state, tmp_path / "plain.pth")
    torch.save(LAYOUTS["lightning"](state, None), tmp_path / "n.ckpt")
    plain = Backbone.open(NET, tmp_path / "plain.pth").description
    for folder in ("first", "again"):
        cambium.Model("lda", NET, weights=tmp_path / "n.ckpt").save(tmp_path / folder)
        assert cambium.load(tmp_path / folder).engine.backbone.description == plain


def test_files_of_earlier_numpy_and_torch_versions(tmp_path):
    shared = torch.randn(4, 5)
    state = {"whole": nn.Parameter(shared), "part": shared.T[1:, 2:], "count": torch.tensor(7)}
    state |= {"half": shared.half(), "empty": torch.ones(0), "mask": shared > 0}
    content = {"state_dict": state, "best": np.float64(1), "all": np.ones(2)}
    torch.save(content, tmp_path / "legacy.pth.tar", _use_new_zipfile_serialization=False)
    torch.save(content, tmp_path / "numpy-2.pth")
    with (
        zipfile.ZipFile(tmp_path / "numpy-2.pth") as new,
        zipfile.ZipFile(tmp_path / "numpy-1.pth", "w") as old,
    ):
        for name in new.namelist():
            old.writestr(name, new.read(name).replace(b"numpy._core", b"numpy.core"))
    for file in ("legacy.pth.tar", "numpy-1.pth"):
        assert_close(read_weights(tmp_path / file), content["state_dict"])


def test_a_damaged_or_whole_model_of_an_earlier_torch_is_refused(tmp_path):
    file, layer = tmp_path / "old.pth", nn.Linear(2, 2)
    torch.save(layer, file, _use_new_zipfile_serialization=False)
    with pytest.raises(CambiumError, match="whole pickled model"):
        read_weights(file)
    torch.save(layer.state_dict(), file, _use_new_zipfile_serialization=False)
    content = file.read_bytes()
    for length in range(0, len(content), 7):
        file.write_bytes(content[:length])
        with pytest.raises(CambiumError, match="not a safetensors file or a torch state dict"):
            read_weights(file)


def test_nothing_that_a_checkpoint_names_is_run_or_stays_allowed(tmp_path):
    allowed = set(torch.serialization.get_safe_globals())
    content = {"weight": torch.ones(2), "extra": Touch(tmp_path / "ran")}
    torch.save(content, tmp_path / "new.pth")
    torch.save(content, tmp_path / "old.pth", _use_new_zipfile_serialization=False)
    assert list(read_weights(tmp_path / "new.pth")) == ["weight"]
    assert list(read_weights(tmp_path / "old.pth")) == ["weight"]
    assert not (tmp_path / "ran").exists()
    assert set(torch.serialization.get_safe_globals()) == allowed


@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        (lambda state: under("teacher.", state), "several times: under 'net.', 'teacher.'"),
        (lambda state: {"mean": torch.zeros(3), "std": torch.ones(3)}, "mean, std"),
        (lambda state: {"temperature": torch.ones(1)}, "temperature"),
        (lambda state: under("last.", nn.Linear(3, 3).state_dict()), "last.weight"),
    ],
)
def test_tensors_that_could_change_predictions_are_not_skipped(extra, cause, tmp_path):
    state = classifier().state_dict()
    torch.save(under("net.", state) | extra(state), tmp_path / "n.ckpt")
    with pytest.raises(CambiumError, match=cause):
        cambium.from_classifier(tmp_path / "n.ckpt", list("abc"), backbone=NET)


SMALL_TORCHVISION = {
    "densenet121": lambda classes: torchvision.models.DenseNet(4, (2, 2), 8, num_classes=classes),
    "vit_b_16": lambda classes: torchvision.models.VisionTransformer(
        224, 16, 2, 2, 8, 16, num_classes=classes
    ),
    "mnasnet0_5": lambda classes: torchvision.models.MNASNet(0.5, num_classes=classes),
}


@pytest.mark.parametrize("name", SMALL_TORCHVISION)
def test_torchvisions_published_key_names(name, tmp_path, monkeypatch):
    create = SMALL_TORCHVISION[name]
    monkeypatch.setattr(torchvision.models, "get_model", lambda *_, **__: create(1000))
    net, state = create(3).eval(), {}
    for key, tensor in net.state_dict().items():
        key = re.sub(r"(denselayer\d+\.[a-z]+)(\d)", r"\1.\2", key)
        state[key.replace("mlp.0", "mlp.linear_1").replace("mlp.3", "mlp.linear_2")] = tensor
    state = {key: tensor for key, tensor in state.items() if "num_batches" not in key}
    torch.save(state, tmp_path / "old.pth", _use_new_zipfile_serialization=False)
    model = cambium.from_classifier(
        tmp_path / "old.pth", ["a", "b", "c"], backbone=f"torchvision:{name}"
    )
    backbone = Backbone.open(f"torchvision:{name}", tmp_path / "old.pth")
    for loaded in (model.engine.backbone, backbone):
        ours = dict(loaded.net.model.named_parameters())
        assert_close(list(ours.values()), list(net.parameters())[:-2], check_stride=False)
