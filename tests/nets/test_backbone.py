import huggingface_hub
import pytest
import safetensors.torch
import timm
import torch
from helpers import TINY_VIT, digits, small_model
from timm.models._hub import save_for_hf
from torch.testing import assert_close

import cambium
from cambium import CambiumError
from cambium.nets.backbone import Backbone


@pytest.mark.parametrize(
    "name",
    [TINY_VIT, "vit_small_patch14_dinov2.lvd142m", "resnet18.a1_in1k", "convnext_atto.d2_in1k"],
)
def test_hub_features_equal_timms_with_its_own_preprocessing(name):
    engine = small_model(backbone=name, image_size=None).engine
    reference = timm.create_model(name, pretrained=True, num_classes=0).eval()
    transform = timm.data.create_transform(**timm.data.resolve_data_config(model=reference))
    images = digits([3], slice(1)).with_view(engine.view)
    with torch.no_grad():
        expected = reference(transform(images.sources[0].open())[None])
    assert_close(engine.features(images), expected, atol=1e-3, rtol=1e-3)
    assert engine.backbone.width == expected.shape[1]


@pytest.mark.parametrize(
    "name", ["resnet10t", "deit_tiny_distilled_patch16_224", "test_efficientnet"]
)
def test_a_folder_saved_by_timm_is_a_backbone(tmp_path, name):
    reference = timm.create_model(name, num_classes=7).eval()
    save_for_hf(reference, tmp_path, safe_serialization=True)
    pixels = torch.randn(1, 3, 224, 224)
    expected = reference.forward_head(reference.forward_features(pixels), pre_logits=True)
    assert_close(Backbone.open(str(tmp_path)).net(pixels), expected, atol=1e-4, rtol=1e-4)


def test_convolutional_nets_have_taps_and_readouts():
    net, pixels = Backbone.open("resnet18.a1_in1k", size=64).net, torch.randn(2, 3, 64, 64)
    maps = timm.create_model("resnet18.a1_in1k", pretrained=True, features_only=True).eval()(pixels)
    expected = torch.cat([maps[-2].mean((2, 3)), maps[-1].mean((2, 3))], 1)
    assert_close(net(pixels, taps=[-2]), expected, atol=1e-4, rtol=1e-4)
    assert net(pixels, readout="tokens").shape == (2, 4, 512)


def test_local_and_downloaded_weights_need_no_network(
    tiny_weights, tmp_path, monkeypatch, empty_cache
):
    def refuse(*args, **kwargs):
        raise OSError("no network")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", refuse)
    wrapped = {"state_dict": {f"module.{name}": value for name, value in tiny_weights.items()}}
    torch.save(wrapped, tmp_path / "own.pth")
    local, hub = Backbone.open(TINY_VIT, tmp_path / "own.pth"), Backbone.open(TINY_VIT)
    assert local.description.fingerprint == hub.description.fingerprint
    assert (local.description.hub_name, hub.description.hub_name) == (None, TINY_VIT)
    with pytest.raises(CambiumError, match="--weights"):
        Backbone.open("resnet200d.ra2_in1k")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda w: {k: v for k, v in w.items() if "blocks.11" not in k}, "missing: blocks.11"),
        (lambda w: w | {"blocks.12.norm1.bias": torch.zeros(1)}, "unexpected: blocks.12"),
        (lambda w: w | {"patch_embed.proj.weight": torch.zeros(192, 3, 32, 32)}, "wrong shape"),
        (lambda w: timm.create_model("resnet10t").state_dict(), "missing"),
    ],
)
def test_weights_that_do_not_match_are_an_error(tiny_weights, weights_file, change, cause):
    Backbone.open(TINY_VIT, weights_file)
    safetensors.torch.save_file(change(tiny_weights), weights_file)
    with pytest.raises(CambiumError, match=f"do not match {TINY_VIT}.*{cause}"):
        Backbone.open(TINY_VIT, weights_file)


def test_a_classifier_added_to_self_supervised_weights_is_ignored(tmp_path):
    name = "vit_small_patch16_224.dino"
    torch.save(timm.create_model(name, num_classes=3).state_dict(), tmp_path / "tuned.pth")
    assert Backbone.open(name, tmp_path / "tuned.pth").width == 384


def test_an_image_smaller_than_a_patch_is_refused():
    with pytest.raises(CambiumError, match="images of 8 pixels"):
        Backbone.open(TINY_VIT, size=8)


def test_a_pickled_object_is_not_loaded(tmp_path):
    torch.save(torch.nn.Linear(1, 1), tmp_path / "whole.pth")
    with pytest.raises(CambiumError, match="not a safetensors file or a torch state dict"):
        Backbone.open(TINY_VIT, tmp_path / "whole.pth")


def test_unknown_backbones_say_what_to_do(weights_file):
    with pytest.raises(CambiumError, match=f"Did you mean '{TINY_VIT}'"):
        Backbone.open(TINY_VIT[:-1])
    with pytest.raises(CambiumError, match="--backbone NAME --weights"):
        Backbone.open(str(weights_file))


def test_a_bare_name_is_recorded_with_its_tag():
    assert Backbone.open("resnet18").description.hub_name == "resnet18.a1_in1k"


@pytest.mark.parametrize(
    ("name", "count"),
    [  # the usual counts, less the classifier
        ("mlp-100-100", 88_600),
        ("cifar-resnet18", 11_168_832),
        ("cifar-resnet32", 466_256),
    ],
)
def test_nets_from_scratch_have_their_usual_size_and_follow_the_seed(name, count):
    backbones = [
        cambium.Model(backbone=f"scratch:{name}", seed=seed).engine.backbone for seed in (1, 1, 2)
    ]
    assert sum(p.numel() for p in backbones[0].net.parameters()) == count
    first, same, other = (backbone.description.fingerprint for backbone in backbones)
    assert first == same != other
