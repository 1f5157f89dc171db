"""Images to time with, cut from scikit-learn's two sample photos. A class is one place in them."""

from functools import cache

from timing import in_python

PHONE = (4032, 3024)
VIT_TINY = "vit_tiny_patch16_224.augreg_in21k_ft_in1k"
MINI_VIT = "test_vit"  # six blocks of width 64, with random weights
DINO = "vit_small_patch14_dinov2.lvd142m"
RESNET_18, RESNET_50 = "resnet18.a1_in1k", "resnet50.a1_in1k"


def arrays(classes, each, side, seed=0):
    """uint8 (classes × each, side, side, 3), and the labels."""
    import numpy as np

    photo, rng = _photos(), np.random.default_rng(seed)
    images = rng.integers(0, 32, (classes, each, side, side, 3), np.uint8)
    places = np.random.default_rng(0).integers(0, np.array(photo.shape[:2]) - side, (classes, 2))
    for own, (top, left) in zip(images, places, strict=True):
        own += photo[top : top + side, left : left + side]
    return images.reshape(-1, side, side, 3), np.arange(classes).repeat(each)


def folders(sheet, kind, classes, train, test):
    """`train/<class>/` and `test/<class>/` of `tiny` PNGs, `web` JPEGs or `phone` JPEGs."""
    root = sheet.out / "inputs" / f"{kind}-{classes}-{train}-{test}"
    if not (root / ".complete").exists():
        in_python(_write, root, kind, classes, {"train": train, "test": test})
    return root


def _write(root, kind, classes, counts):
    import numpy as np
    from PIL import Image

    grain = np.random.default_rng(0).integers(0, 16, (*PHONE[::-1], 3), np.uint8)
    for seed, (split, each) in enumerate(counts.items()):
        images, labels = arrays(classes, each, 16 if kind == "tiny" else 400, seed)
        for number, (pixels, label) in enumerate(zip(images, labels, strict=True)):
            folder, image = root / split / f"c{label:05d}", Image.fromarray(pixels)
            folder.mkdir(parents=True, exist_ok=True)
            if kind == "phone":
                larger = image.point(lambda value: min(value, 240)).resize(PHONE, Image.BILINEAR)
                image = Image.fromarray(np.asarray(larger) + grain)
            image.save(folder / f"{number}.{'png' if kind == 'tiny' else 'jpg'}", quality=90)
    (root / ".complete").touch()


@cache
def _photos():
    import numpy as np
    from sklearn.datasets import load_sample_images

    return (np.concatenate(load_sample_images().images) * (7 / 8)).astype(np.uint8)
