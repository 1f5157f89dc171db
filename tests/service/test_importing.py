import shlex
from importlib.resources import files
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torchvision
from helpers import TINY_VIT, digits, write_folders
from PIL import Image
from torch import nn
from torch.testing import assert_close
from torchvision import transforms

import cambium
from cambium import CambiumError

TEST = digits([0, 1], slice(20, 23))


def their_probabilities(net, transform, images=TEST):
    with torch.no_grad():
        logits = net.eval()(torch.stack([transform(source.open()) for source in images.sources]))
    return (
        torch.cat([1 - logits.sigmoid(), logits.sigmoid()], 1)
        if logits.shape[1] == 1
        else logits.softmax(1)
    )


def our_probabilities(model):
    found = model.predict(TEST, top_k=9)
    return torch.tensor([[dict(p.top)[name] for name in model.classes] for p in found])


@pytest.mark.parametrize("name", [TINY_VIT, "resnet18.a1_in1k"])
def test_a_timm_classifier_predicts_as_before(name, tmp_path):
    net = timm.create_model(name, pretrained=True, num_classes=3)
    nn.init.normal_(net.get_classifier().weight, std=0.1)
    expected = their_probabilities(
        net, timm.data.create_transform(**timm.data.resolve_data_config(model=net))
    )
    timm.models._hub.save_for_hf(
        net, tmp_path / "hub", {"label_names": list("cab")}, safe_serialization=True
    )
    torch.save(
        {"state_dict": {f"model.{k}": t for k, t in net.state_dict().items()}}, tmp_path / "l.ckpt"
    )
    cambium.learn(tmp_path / "model", classifier=tmp_path / "hub")
    for model in (
        cambium.load(tmp_path / "model"),
        cambium.from_classifier(net, {"a": 1, "b": 2, "c": 0}),
        cambium.from_classifier(tmp_path / "l.ckpt", list("cab"), backbone=name),
    ):
        assert model.classes == list("cab")
        assert_close(our_probabilities(model), expected, atol=1e-4, rtol=0)


def test_a_vit_that_was_trained_under_another_view(tmp_path):
    own = {"input_size": (3, 96, 96), "mean": (0.1, 0.2, 0.3), "crop_pct": 0.75}
    net = timm.create_model(TINY_VIT, pretrained=True, num_classes=2, pretrained_cfg_overlay=own)
    cambium.learn(tmp_path / "m", classifier=net, labels=["cat", "dog"])
    config = timm.data.resolve_data_config(model=net)
    expected = their_probabilities(net, timm.data.create_transform(**config))
    assert_close(our_probabilities(cambium.load(tmp_path / "m")), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("outputs", [1, 2])
def test_a_torchvision_classifier_predicts_as_before(outputs, tmp_path):
    net = torchvision.models.resnet18()
    net.fc = nn.Sequential(nn.Dropout(), nn.Linear(512, outputs))
    torch.save({"epoch": 3, "model_state_dict": net.state_dict()}, tmp_path / "net.pth")
    own = transforms.Compose([transforms.Resize((96, 96)), transforms.ToTensor()])
    options = {"image_size": 96, "whole_frame": True, "view": {"mean": [0] * 3, "std": [1] * 3}}
    model = cambium.from_classifier(
        tmp_path / "net.pth", ["cat", "dog"], backbone="torchvision:resnet18", **options
    )
    assert_close(our_probabilities(model), their_probabilities(net, own), atol=1e-4, rtol=0)


def test_old_and_new_classes_both_survive_a_graft(digit_classifier, cli, tmp_path):
    write_folders(tmp_path / "new", digits([4, 7], slice(20)))
    start = ["--from", digit_classifier, "--image-size", 64]
    assert "The effect on 0, 1" in cli("learn", "m", "new", *start)[1]
    assert "Nothing new" in cli("learn", "m", "new", *start)[1]
    (tmp_path / "swapped.txt").write_text("1\n0\n")
    assert "differ in the label '1'" in cli("learn", "m", *start, "--labels", "swapped.txt")[0]
    model = cambium.load(tmp_path / "m")
    sides = [digits(side, slice(40, 70)) for side in ([0, 1], [4, 7])]
    assert min(cambium.evaluate(model, side).accuracy for side in sides) > 55
    with pytest.raises(CambiumError, match="without a trace"):
        model.remove("0")
    model.remove(["4", "7"])
    untouched = cambium.from_classifier(digit_classifier, image_size=64)
    assert_close(model.scores(TEST), untouched.scores(TEST), atol=1e-4, rtol=0)


def test_grafts_of_one_classifier_merge(digit_classifier):
    *parts, together = (cambium.from_classifier(digit_classifier, image_size=64) for _ in range(3))
    for part, images in zip(parts, (digits([4]), digits([0, 7])), strict=True):
        part.learn(images)
        together.learn(images)
    assert_close(cambium.merge(parts).scores(TEST), together.scores(TEST), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("head", "labels", "backbone", "cause"),
    [
        (nn.Linear(512, 3), "ab", "torchvision:resnet18", "3 outputs, and there are 2 labels"),
        (nn.Linear(512, 2), "ab", None, "--backbone torchvision:resnet50"),
        (nn.Linear(512, 2), "ab", "torchvision:resnet34", "do not match"),
        (nn.Linear(512, 2), "aa", "torchvision:resnet18", "more than once"),
        (
            nn.Sequential(nn.Linear(512, 9), nn.Linear(9, 2)),
            "ab",
            "torchvision:resnet18",
            "one linear",
        ),
        (
            nn.Sequential(nn.Tanh(), nn.Linear(512, 2)),
            "ab",
            "torchvision:resnet18",
            "does not compute",
        ),
    ],
)
def test_a_classifier_that_would_not_be_reproduced_is_refused(head, labels, backbone, cause):
    net = torchvision.models.resnet18()
    net.fc = head
    with pytest.raises(CambiumError, match=cause):
        cambium.from_classifier(net, list(labels), **{"backbone": backbone} if backbone else {})


@pytest.mark.parametrize(
    ("geometry", "flags", "printed"),
    [
        (
            [transforms.Resize((128, 128))],
            "--image-size 128 --whole-frame --view interpolation=bilinear",
            "Resize((128, 128), bilinear), ToTensor()",
        ),
        (
            [transforms.Resize(256), transforms.CenterCrop(224)],
            "--image-size 224 --view resize=256 --view interpolation=bilinear",
            "Resize(256, bilinear), CenterCrop(224), ToTensor()",
        ),
        (
            [transforms.Resize((256, 256)), transforms.CenterCrop(224)],
            "--image-size 224 --whole-frame --view resize=256 --view interpolation=bilinear",
            "Resize((256, 256), bilinear), CenterCrop(224), ToTensor()",
        ),
    ],
)
def test_the_guides_recipes_equal_their_transforms(geometry, flags, printed, cli, tmp_path, caplog):
    unnormalised = "--view 'mean=[0,0,0]' --view 'std=[1,1,1]'"
    guide = (Path(__file__).parents[2] / "docs/guide-classifier.md").read_text()
    assert f"`{flags}`" in guide
    assert f"`{unnormalised}`" in guide
    net = timm.create_model("test_resnet", num_classes=2).eval()
    torch.save(net.state_dict(), tmp_path / "net.pth")
    (tmp_path / "labels.txt").write_text("a\nb\n")
    start = "learn m --from net.pth --backbone test_resnet --labels labels.txt"
    assert cli(*shlex.split(f"{start} {flags} {unnormalised}"))[0] == 0
    assert f"Assumed preprocessing: {printed}." in caplog.text

    model = cambium.load(tmp_path / "m")
    transform = transforms.Compose([*geometry, transforms.ToTensor()])
    for name in ("china.jpg", "flower.jpg"):  # Real photos that scikit-learn includes.
        file = files("sklearn.datasets.images") / name
        photo, view = Image.open(file), model.engine.view
        pixels = view.normalise(torch.tensor(np.asarray(view.centre(photo)))[None])
        assert_close(pixels[0], transform(photo))
        (prediction,) = model.predict(file)
        expected = net(transform(photo)[None]).softmax(1).max().item()
        assert prediction.confidence == pytest.approx(expected, abs=1e-4)
