import json

import huggingface_hub
import pytest
import safetensors.torch
import timm
import torch
from helpers import digits, noise
from PIL import Image

import cambium
from cambium import CambiumError

LABELS = ["cat", "dog", "eel"]
VIEW = {"mean": [0.1, 0.2, 0.3], "std": [0.4, 0.5, 0.6], "interpolation": "bilinear"}
FLAT = {"num_classes": 3, "labels": LABELS, "input_size": [3, 96, 96], "crop_pct": 0.8, **VIEW}
NESTED = {"num_classes": 3, "label_names": LABELS}
FIXED = {"input_size": [3, 160, 160], "fixed_input_size": True}


def write_folder(folder, architecture, config, **arguments):
    net = timm.create_model(architecture, num_classes=3, **arguments)
    torch.nn.init.normal_(net.get_classifier().weight, std=0.3)
    folder.mkdir(exist_ok=True)
    safetensors.torch.save_file(net.state_dict(), folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"architecture": architecture, **config}))
    return folder


@pytest.mark.parametrize(
    ("architecture", "config", "arguments"),
    [
        ("test_resnet", FLAT, {}),
        ("test_vit", FLAT | {"fixed_input_size": True}, {"img_size": 96}),
        (
            "test_vit",
            NESTED | {"pretrained_cfg": FIXED, "model_args": {"img_size": 64}},
            {"img_size": 64},
        ),
        ("test_vit", NESTED | {"pretrained_cfg": FIXED | {"crop_mode": "squash"}}, {}),
        ("test_resnet", NESTED | {"pretrained_cfg": {}, "global_pool": "max"}, {}),
        ("test_resnet", NESTED | {"pretrained_cfg": {}, "model_args": {"global_pool": "max"}}, {}),
    ],
)
def test_a_config_means_what_it_means_to_timm(architecture, config, arguments, tmp_path):
    folder = write_folder(tmp_path / "net", architecture, config, **arguments)
    theirs = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(theirs))
    image = Image.fromarray(noise(shape=(200, 301, 3)))
    expected = theirs(transform(image)[None])[0].softmax(0).tolist()

    cambium.from_classifier(folder).save(tmp_path / "model")
    model = cambium.load(tmp_path / "model")
    (prediction,) = model.predict(image, top_k=3)
    assert model.classes == LABELS
    assert [dict(prediction.top)[name] for name in LABELS] == pytest.approx(expected, abs=1e-5)


def test_a_transformers_pooling_in_an_earlier_timms_config(tmp_path):
    config = NESTED | {"pretrained_cfg": FIXED, "global_pool": "avg"}
    model = cambium.from_classifier(write_folder(tmp_path, "test_vit", config, global_pool="avg"))
    assert model.engine.backbone.net.model.global_pool == "avg"


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"input_size": [3, 64, 96]}, "96 by 64 pixels"),
        ({"crop_mode": "border"}, "pads images"),
        ({"input_size": [1, 96, 96]}, "1 channel"),
        ({"mean": []}, "not a timm model's config.json"),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused(change, cause, tmp_path):
    with pytest.raises(CambiumError, match=cause):
        cambium.from_classifier(write_folder(tmp_path, "test_resnet", FLAT | change))


def test_a_saved_model_remembers_its_pinned_revision(tmp_path, monkeypatch, empty_cache):
    folders = {name: write_folder(tmp_path / name, "test_resnet", FLAT) for name in ("main", "v1")}

    def download(repository, filename, revision=None):
        assert repository == "owner/net"
        return str(folders[revision or "main"] / filename)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    cambium.learn(tmp_path / "model", digits([0, 1]), method="lda", backbone="hf-hub:owner/net@v1")
    monkeypatch.setenv("CAMBIUM_CACHE", str(tmp_path / "another machine"))
    backbone = cambium.load(tmp_path / "model").engine.backbone
    assert backbone.description.hub_name == "hf-hub:owner/net@v1"
    pinned = safetensors.torch.load_file(folders["v1"] / "model.safetensors")
    torch.testing.assert_close(backbone.weights(), pinned)
    with pytest.raises(CambiumError, match="backbone weights"):
        cambium.learn(tmp_path / "model", digits([2]), backbone="hf-hub:owner/net")
