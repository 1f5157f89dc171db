"""The speed of a classifier in service.

python benchmarks/service.py FOLDER_OF_CLASS_FOLDERS [--only add predict large many]

The model starts with the folder's classes. `large` and `many` use synthetic 768-wide features,
so they time an update's own work: loading, the sums, the report, calibration and saving.
"""

import statistics
import time
from unittest import mock

import numpy as np
from common import CAMBIUM, measure, run_parts
from PIL import Image

PHOTOS, PHONE, WIDTH = 20, (4032, 3024), 768


def phone_photos(data, folder):
    """Real photos enlarged to twelve megapixels, with a sensor's grain."""
    folder.mkdir(parents=True)
    grain = np.random.default_rng(0).integers(-8, 9, (*PHONE[::-1], 3), np.int16)
    for number, path in enumerate(sorted(data.glob("*/*"))[:PHOTOS]):
        large = np.asarray(Image.open(path).convert("RGB").resize(PHONE)) + grain
        Image.fromarray(large.clip(0, 255).astype(np.uint8)).save(
            folder / f"{number}.jpg", quality=92
        )
    return sum(path.stat().st_size for path in folder.iterdir()) / PHOTOS


def add(data, scratch):
    size = phone_photos(data, scratch / "new" / "product")
    measure(*CAMBIUM, "learn", scratch / "shop", data)
    for _ in range(3):
        found = measure(*CAMBIUM, "learn", scratch / "shop", scratch / "new", "--no-cache")
        print(f"adding {PHOTOS} photos of {size / 1e6:.1f} MB: {found}")
        measure(*CAMBIUM, "rollback", scratch / "shop")


def predict(data, scratch):
    import timm
    import torch

    import cambium

    model, files = cambium.Model(progress=False), sorted(data.glob("*/*"))[::5][:24]
    model.learn(data)
    net = timm.create_model(
        cambium.defaults.BACKBONE, pretrained=True, num_classes=len(model.classes)
    )
    net = net.eval().to(model.engine.device)
    transform = timm.data.create_transform(**timm.data.resolve_data_config(model=net))

    @torch.no_grad()
    def plain(path):
        pixels = transform(Image.open(path).convert("RGB"))[None].to(model.engine.device)
        return net(pixels).softmax(1).argmax().item()

    times = {"timm": [], "cambium": []}
    for path in files:
        for name, function in (("timm", plain), ("cambium", model.predict)):
            times[name].append(timed(function, path))
    theirs, ours = (1000 * statistics.median(found[3:]) for found in times.values())
    print(f"one prediction: timm {theirs:.0f} ms, cambium {ours:.0f} ms, {theirs / ours:.2f}x")


def timed(function, *arguments, **options):
    start = time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - start


def synthetic(classes):
    """Stand-ins for photos, which `synthetic_features` encodes."""
    numbers = [(label, photo) for label in classes for photo in range(PHOTOS)]
    return [b"P6 2 1 255\n" + bytes([*c.to_bytes(3), p, 0, 0]) for c, p in numbers], [
        f"c{c}" for c, _ in numbers
    ]


def synthetic_features():
    import torch

    from cambium.encoders.image import ImageFeatures

    def features(self, images, *_, **__):
        labels = torch.tensor([int(images.classes[label][1:]) for label in images.labels])
        generator = torch.Generator().manual_seed(int(labels[0]))
        present, rows = labels.unique(return_inverse=True)
        means = torch.randn(len(present), WIDTH, generator=generator) / 3
        return torch.randn(len(labels), WIDTH, generator=generator).add_(means[rows])

    return mock.patch.object(ImageFeatures, "__call__", features)


def megabytes(folder):
    return sum(path.stat().st_size for path in folder.rglob("*")) / 1e6


def large(data, scratch, classes=10_000):
    import cambium

    with synthetic_features():
        model = cambium.Model(progress=False, cache=False)
        model.learn(*synthetic(range(classes)))
        model.save(scratch / "large")
        del model
        times = [
            timed(cambium.learn, scratch / "large", synthetic([label]), progress=False, cache=False)
            for label in range(classes, classes + 7)
        ]
    print(
        f"{classes} classes: an update takes {statistics.median(times):.2f} s (at most "
        f"{max(times):.2f}); five versions take {megabytes(scratch / 'large'):.0f} MB"
    )


def many(data, scratch, updates=1000, classes=50):
    """Each update adds a class and removes the oldest, so the model's content stays as large."""
    import cambium

    folder, times = scratch / "many", []
    with synthetic_features():
        cambium.learn(folder, synthetic(range(classes)), progress=False)

        def update(label):
            with cambium.editing(folder, progress=False) as model:
                model.learn(*synthetic([classes + label]))
                model.remove(f"c{label}")

        for label in range(updates):
            times.append(timed(update, label))
            if label + 1 in (100, updates):
                print(
                    f"updates {label - 98}-{label + 1}: {statistics.median(times[-100:]):.2f} s "
                    f"each, {megabytes(folder):.1f} MB"
                )


PARTS = {"add": add, "predict": predict, "large": large, "many": many}

if __name__ == "__main__":
    run_parts(__doc__, PARTS)
