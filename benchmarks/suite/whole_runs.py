"""Whole runs on unusual inputs, and at scale."""

import contextlib
import sys
import tempfile
from pathlib import Path

from common import CAMBIUM
from inputs import DINO, RESNET_18, RESNET_50, arrays, folders
from timing import HERE, in_python, ratio, seconds_of, short, whole_process

PLAIN = [sys.executable, HERE / "plain.py"]
# The kind of files, the backbone and its size; then classes, training and test images of each, and
# stages, for the small size and for ten times the usual one.
INPUTS = {
    "12-megapixel JPEGs": ("phone", RESNET_18, 224, (2, 4, 1, 2), (10, 16, 4, 5)),
    "Tiny PNGs": ("tiny", RESNET_18, 32, (10, 20, 5, 2), (100, 200, 50, 10)),
    "ResNet-50": ("web", RESNET_50, 224, (4, 8, 2, 2), (20, 40, 10, 5)),
    "DINOv2-S": ("web", DINO, 224, (4, 8, 2, 2), (20, 40, 10, 5)),
    "Many classes": ("tiny", RESNET_18, 32, (200, 2, 1, 10), (10_000, 2, 1, 10)),
    "Many stages": ("tiny", RESNET_18, 32, (20, 5, 2, 20), (1000, 20, 5, 1000)),
}
SCALE = {"small": 50_000, "large": 500_000}
AT_SCALE = {"whitened-cosine": {}, "er": {"batch_size": 128, "head_start": "random"}}


def inputs(sheet):
    """`cambium run` on an empty cache, beside `plain.run`."""
    sheet.heading("Input", "Images", "Classes", "Stages", "Seconds", "GB", "Ratio", "Plain GB")
    for name, (kind, backbone, side, *cases) in INPUTS.items():
        for size, (classes, train, test, stages) in zip(("small", "large"), cases, strict=True):
            if size not in sheet.sizes or not sheet.wants(name):
                continue
            root, title = folders(sheet, kind, classes, train, test), f"{name}-{size}"
            run = [*CAMBIUM, "run", "--data", root, "--increment", classes // stages, "--no-cache"]
            run += ["--backbone", backbone, "--image-size", side, "--no-progress"]
            with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
                ours = sheet.once(title, whole_process, *run)
                plain = [*PLAIN, "run", root, backbone, side, stages]
                theirs = sheet.once(f"{title}-plain", whole_process, *plain)
            counts = map(short_count, (classes * (train + test), classes, stages))
            costs = short(ours["seconds"]), short(ours["gb"])
            faster = ratio(theirs["seconds"], ours["seconds"])
            sheet.row(name, *counts, *costs, faster, short(theirs["gb"]))


def short_count(count):
    return f"{count:,}"


def scale(sheet):
    """1,000 classes in 100 stages, with a tenth as many test images, as 8-pixel arrays."""
    sheet.heading("Method", "Images", "Seconds", "µs an image", "MB beyond the input", "State MB")
    for method in filter(sheet.wants, AT_SCALE):
        for images in map(SCALE.get, sheet.sizes):
            found = sheet.once(f"{method}-{images}", in_python, _at_scale, method, images)
            each, sizes = 1e6 * found["run"] / images, (found["added"], found["state"])
            sheet.row(f"`{method}`", f"{images:,}", *map(short, (found["run"], each, *sizes)))


def _at_scale(method, images):
    import cambium
    from cambium.experiments.machine import peak_memory_mb

    data = {
        "data": arrays(1000, images // 1000, 8),
        "test_data": arrays(1000, images // 10_000, 8, 1),
    }
    net = {"backbone": "scratch:mlp-128", "preprocess": "cifar", "image_size": 8}
    before = peak_memory_mb()
    with tempfile.TemporaryDirectory() as out:
        options = {"increment": 10, "settings": AT_SCALE[method], "cache": False, "progress": False}
        seconds = seconds_of(cambium.run, method=method, out=out, **data, **net, **options)
        added = peak_memory_mb() - before
        state = cambium.info(Path(out) / "model")["bytes"] / 1e6
    return {"run": seconds, "added": added, "state": state}
