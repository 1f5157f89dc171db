import io
import struct
from functools import cache

import numpy as np
from PIL import Image
from torch.testing import assert_close

from cambium import Model, defaults
from cambium.data.images import ImageSet
from cambium.data.named.mnist import Digits
from cambium.methods.base import registry
from cambium.methods.base.alignment import AlignedMethod
from cambium.methods.base.finetune import NetMethod
from cambium.methods.base.replay import ReplayMethod
from cambium.methods.multiple_models import MultipleModels

TINY_VIT = "vit_tiny_patch16_224.augreg_in21k_ft_in1k"
SMALL = {"backbone": TINY_VIT, "image_size": 64, "precision": "fp32", "progress": False}
MINI_VIT = "scratch:test_vit"  # six blocks of width 64
MLP = "scratch:mlp-64"
TINY = {"backbone": MLP, "image_size": 8, "precision": "fp32", "progress": False, "device": "cpu"}
SMALL_FLAGS = ["--backbone", TINY_VIT, "--image-size", "64", "--precision", "fp32"]

PILOT = {
    **{"model_name": "icarl", "dataset": "cifar224", "backbone_type": "vit_base_patch16_224"},
    **{"init_cls": 10, "increment": 10, "seed": [1], "shuffle": True, "device": ["-1"]},
    **{"epochs": 3, "lrate": 0.2, "batch_size": 9, "milestones": [2], "lrate_decay": 0.5},
    **{"init_epoch": 4, "init_lr": 0.3, "init_weight_decay": 0.01, "weight_decay": 0.02},
    **{"init_milestones": [1], "init_lr_decay": 0.25, "T": 2},
    **{"memory_size": 2000, "memory_per_class": 20, "fixed_memory": False},
}
RECENT = {
    **{name: {"epochs": 1} for name in ("ranpac", "fecam", "anacp", "adapted", "layered-adapted")},
    "slca": {"net_lr_scale": 0.001, "lr": 0.01, "align_epochs": 8},
    "slca-pp": {"net_lr_scale": 0.003, "first_lora_lr_scale": 0.01, "lr": 0.01, "align_epochs": 8},
    "cofima": {"net_lr_scale": 0.01},
    "sd-lora": {"lora_scale": 0.05, "lr": 0.01, "epochs": 8, "align_epochs": 8},
    "e2-lora": {"optimizer": "sgd", "lr": 0.01, "net_lr_scale": 0.01},
    "duct": {"lr": 0.03, "first_lr": None, "net_lr_scale": 0.002, "transport": 0.05},
}


def small_model(method=defaults.METHOD, **options):
    return Model(method, **SMALL | options)


def declared(method, **settings):
    """Those of the settings that the method has."""
    fields = registry.by_name(method).Settings.model_fields
    return {key: value for key, value in settings.items() if key in fields}


def brief_settings(method):
    """A few steps in every phase, for tests that do not ask what was learnt."""
    fields = registry.by_name(method).Settings.model_fields
    epochs = {key: 1 for key in fields if key.endswith("epochs")}
    sizes = {"batch_size": 4, "memory_per_class": 4, "width": 50, "align_samples": 4}
    return epochs | declared(method, **sizes, lr=1e-4, components=4, replay_size=4)


def quick_contract(method):
    """Arguments of `check_method`. Methods that are at home on small nets get one, for speed."""
    kind = registry.by_name(method)
    at_home = NetMethod | ReplayMethod | MultipleModels
    if not issubclass(kind, at_home) or method in ("finetune", "icarl", "er"):
        return {"settings": quick_settings(method)}
    wanted = {"epochs": 8, "batch_size": 12, "optimizer": "adam", "lr": 2e-3, "memory_per_class": 6}
    wanted |= {"balanced_epochs": 2, "correction_epochs": 20, "scale": 8}
    wanted |= {
        "fixed-representation": {"lr": 0.02},
        "der-dark": {"lr": 0.01, "alpha": 1},
        "er-ace": {"lr": 0.01, "epochs": 16},
    }.get(method, {})
    backbone = "scratch:cifar-resnet8" if method == "lwm" else MLP
    return {"settings": declared(method, **wanted), "backbone": backbone, "image_size": 8}


def quick_settings(method):
    """Enough for ViT-Tiny to learn a few digits in a dozen steps."""
    rates = {"l2p": 5e-3, "dualprompt": 5e-3, "coda-prompt": 2e-3, "memo": 2e-3}
    wanted = {"optimizer": "adam", "schedule": "cosine", "lr": rates.get(method, 1e-4)}
    wanted |= {"epochs": 8 if method in rates else 5, "batch_size": 12}
    wanted |= {"first_epochs": 5, "first_lr": 1e-4, "memory_per_class": 6, "components": 6}
    wanted |= {"width": 500, "align_epochs": 5, "align_samples": 32, "align_lr": 0.01}
    if issubclass(registry.by_name(method), AlignedMethod):
        wanted |= {"head_lr_scale": 1, "first_lr": None, "lr": 5e-3, "net_lr_scale": 0.2}
    return declared(method, **wanted | RECENT.get(method, {}))


@cache
def _all_digits():
    return Digits().load().train


def digits(labels, rows=slice(10)):
    images = _all_digits()
    return images.subset(np.concatenate([np.flatnonzero(images.labels == c)[rows] for c in labels]))


def write_folders(root, images):
    for row, (source, label) in enumerate(zip(images.sources, images.labels, strict=True)):
        folder = root / images.classes[label]
        folder.mkdir(parents=True, exist_ok=True)
        source.open().save(folder / f"{row:03d}.png")
    return root


def learnt(*sets, method=defaults.METHOD, **options):
    model = small_model(method, **options)
    for images in sets:
        model.learn(images)
    return model


def assert_same_model(found, expected):
    """Equal in their photos, their scores and their calibration, whatever their class order."""
    assert found.photos == expected.photos
    test, columns = digits(range(6), slice(40, 44)), [*map(found.classes.index, expected.classes)]
    ours, theirs = (model.scores(test)["head"] for model in (found, expected))
    assert_close(ours[:, columns], theirs, atol=1e-4 * float(theirs.abs().max()), rtol=0)
    if len(found.ledger):
        ours, theirs = found.calibration, expected.calibration
        assert_close(
            (ours.temperature, ours.tops), (theirs.temperature, theirs.tops), atol=1e-3, rtol=2e-3
        )


def renamed(images, *classes):
    """The same images with these names for their classes, in order."""
    names = dict(zip(images.present, classes, strict=True))
    return ImageSet.from_names(images.sources, [names[label] for label in images.labels])


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}


def noise(seed=0, shape=(12, 16, 3)):
    return np.random.default_rng(seed).integers(0, 256, shape, dtype=np.uint8)


def encoded(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def write_images(root, *names):
    for seed, name in enumerate(names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(encoded(Image.fromarray(noise(seed))))
    return root


def label_names(images):
    return [images.classes[label] for label in images.labels]


def forgeries(content, values):
    """Copies of JSON with one value, at any depth, replaced by one of these or left out."""
    keys = content if isinstance(content, dict) else range(min(1, len(content)))
    for key in keys:
        below = forgeries(content[key], values) if isinstance(content[key], dict | list) else []
        for value in [*values, *below]:
            forged = content.copy()
            forged[key] = value
            yield forged
        shorter = content.copy()
        del shorter[key]
        yield shorter


def private_tags(orientation=1):
    """EXIF with an owner and a place."""
    exif = Image.Exif()
    exif[0x0112], exif[0x013B] = orientation, "PRIVATE"
    exif[0x8825] = {1: "N", 2: (59.0, 20.0, 0.0)}
    return exif.tobytes()


# Linear RGB to XYZ under D50, from Lindbloom's tables.
SRGB_TO_XYZ = [[0.4361, 0.3851, 0.1431], [0.2225, 0.7169, 0.0606], [0.0139, 0.0971, 0.7142]]
PROPHOTO_TO_XYZ = [[0.7977, 0.1352, 0.0313], [0.2880, 0.7119, 0.0001], [0.0, 0.0, 0.8252]]


def in_prophoto(pixels):
    """The uint8 values that ProPhoto RGB has for these sRGB colours."""
    x = pixels / 255
    linear = np.where(x <= 0.04045, x / 12.92, ((x + 0.055) / 1.055) ** 2.4)
    wide = linear @ np.linalg.solve(PROPHOTO_TO_XYZ, SRGB_TO_XYZ).T
    return np.rint(255 * wide.clip(0, 1) ** (1 / 1.8)).astype(np.uint8)


def _prophoto_profile():
    def xyz(values):
        return b"XYZ " + bytes(4) + struct.pack(">3i", *(round(65536 * v) for v in values))

    white, gamma = xyz([0.9642, 1, 0.8249]), b"curv" + struct.pack(">IIHH", 0, 1, 461, 0)
    tags = {b"wtpt": white}
    for channel, column in zip(b"rgb", np.transpose(PROPHOTO_TO_XYZ), strict=True):
        tags |= {b"%cXYZ" % channel: xyz(column), b"%cTRC" % channel: gamma}
    table, data = struct.pack(">I", len(tags)), b""
    for name, content in tags.items():
        table += name + struct.pack(">II", 132 + 12 * len(tags) + len(data), len(content))
        data += content
    header = struct.pack(">I4xI", 128 + len(table + data), 0x02100000) + b"mntrRGB XYZ "
    header = (header.ljust(36, b"\0") + b"acsp").ljust(68, b"\0") + white[8:]
    return header.ljust(128, b"\0") + table + data


PROPHOTO = _prophoto_profile()
