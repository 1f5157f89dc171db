"""The examples behind the labels: drawn down a tree, a named dataset, or nested folders."""

import io
import math
import os
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from cambium.data.images import ImageSet
from cambium.data.layouts.tree import split_roots
from cambium.data.listing import Folder
from cambium.data.named import NAMED_PREFIX
from cambium.data.objects import read_pair
from cambium.data.reading import read
from cambium.data.splits import Splits
from cambium.data.view import View
from cambium.encoders.screening import ImageValidator
from cambium.engine import randomness
from cambium.errors import CambiumError
from cambium.experiments import benchmark_data
from cambium.experiments.options import RunOptions
from cambium.experiments.ultrametric.options import UltrametricOptions
from cambium.experiments.ultrametric.streams import Tree

ARTIFICIAL = "artificial"
TRAIN_PER_CLASS, NOISY_POSITIONS = 1000, 3
MOST_CLASSES, MOST_VALUES = 4096, 2**30
HALF = (0.5, 0.5, 0.5)
PLAIN = View(size=32, resize=32, mean=HALF, std=HALF, shift=0, flip=False, reduce_jpegs=True)
# Depth, test images a class, and view.
NAMED = {
    "MNIST": (3, 892, PLAIN.at_size(28).replace(grey=True, mean=[0.1307] * 3, std=[0.3081] * 3)),
    "CIFAR10": (3, 1000, PLAIN),
    "CIFAR100": (6, 100, PLAIN),
}


@dataclass(frozen=True)
class Examples:
    """The training and test examples, with the tree over their classes."""

    name: str
    tree: Tree
    train: ImageSet
    """The images with their view. The net has all their `classes`, even those without a leaf."""
    test: ImageSet
    drawn: dict[str, np.ndarray] = field(default_factory=dict)
    """Of artificial data: true for +1, in `train`, `test` and each `level` of templates."""

    @property
    def positions(self) -> int | None:
        """The length of an artificial example. As an image, it is padded to a square with grey."""
        return self.drawn["train"].shape[-1] if self.drawn else None

    def as_file(self) -> bytes:
        """Return the artificial examples as an .npz file of bits."""
        file = io.BytesIO()
        np.savez(file, **{name: np.packbits(bits, -1) for name, bits in self.drawn.items()})  # type: ignore[arg-type]
        return file.getvalue()


def canonical_name(dataset: str) -> str | None:
    """Return a known dataset's name as the authors spell it, or None for a folder."""
    plain = dataset.lower().replace("-", "")
    return next((name for name in (ARTIFICIAL, *NAMED) if name.lower() == plain), None)


def load_examples(options: UltrametricOptions, saved: Path | None = None) -> Examples:
    """Draw or read the examples. `saved` is a file that `as_file` wrote."""
    name = canonical_name(options.dataset)
    if name == ARTIFICIAL:
        return _artificial(options, saved)
    return (
        _named(name, options)
        if name
        else _nested_folders(Path(options.dataset).expanduser(), options)
    )


def _artificial(options: UltrametricOptions, saved: Path | None) -> Examples:
    leaves = options.branching**options.data_tree_depth
    size = options.data_seq_size
    _require_room(leaves, leaves * TRAIN_PER_CLASS * size)
    if saved:
        with np.load(saved) as file:
            drawn = {name: np.unpackbits(file[name], -1, size).astype(bool) for name in file}
    else:
        drawn = _draw(options, randomness.generator(options.seed, "examples"))
    side = math.isqrt(size - 1) + 1

    def as_images(bits: np.ndarray) -> ImageSet:
        pixels = np.full((leaves * bits.shape[1], side * side), 128, np.uint8)
        pixels[:, :size] = bits.reshape(-1, size) * np.uint8(255)
        images = read_pair(pixels.reshape(-1, side, side), np.arange(leaves).repeat(bits.shape[1]))
        return images.with_view(PLAIN.at_size(side).replace(grey=True))

    tree = Tree.regular(options.data_tree_depth, options.branching)
    return Examples(ARTIFICIAL, tree, as_images(drawn["train"]), as_images(drawn["test"]), drawn)


def _draw(options: UltrametricOptions, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """Draw templates down the tree, and noisy examples of each leaf."""
    size = options.data_seq_size
    flipped = np.arange(size) < int(options.data_flips_rate * size)
    levels = [rng.random((1, size)) < 0.5]
    for _ in range(options.data_tree_depth):
        children = levels[-1].repeat(options.branching, 0)
        levels.append(children ^ rng.permuted(np.tile(flipped, (len(children), 1)), axis=1))
    leaves = len(levels[-1])
    templates = rng.permutation(levels[-1]) if options.shuffle_classes else levels[-1]
    tests = 300 if leaves <= 100 else (5000 if leaves <= 500 else 20_000) // leaves
    drawn = {f"level{level}": nodes for level, nodes in enumerate([*levels[:-1], templates])}
    for split, count in (("train", TRAIN_PER_CLASS), ("test", tests)):
        noisy = templates.repeat(count, 0)
        for positions in rng.integers(size, size=(NOISY_POSITIONS, len(noisy))):
            noisy[np.arange(len(noisy)), positions] ^= True
        drawn[split] = noisy.reshape(leaves, count, size)
    return drawn


def _named(name: str, options: UltrametricOptions) -> Examples:
    depth, tests, view = NAMED[name]
    train, test = read(NAMED_PREFIX + name, options.data_dir)
    assert test is not None
    leaves = range(2**depth)
    tested = np.concatenate([np.flatnonzero(test.labels == leaf)[:tests] for leaf in leaves])
    train, test = train.of_classes(leaves), test.subset(tested)
    return Examples(name, Tree.regular(depth, 2), train.with_view(view), test.with_view(view))


def _nested_folders(root: Path, options: UltrametricOptions) -> Examples:
    if not root.is_dir():
        raise CambiumError(
            f"{str(root)!r} is no folder, nor one of {ARTIFICIAL}, {', '.join(NAMED)}."
        )
    splits = {split: Path(folder.path) for split, folder in split_roots(Folder(root)).items()}
    test = splits.get("test") or splits.get("val")
    listed = Splits(_leaves(splits.get("train", root)), _leaves(test) if test else None)
    view = PLAIN.at_size(options.image_size or PLAIN.size)
    values = 0 if options.method else len(listed.train) * 3 * view.size**2
    _require_room(len(listed.train.classes), values)
    checks = RunOptions.parse({"data": root, "skip_unreadable": options.skip_unreadable}, "A run")
    data = benchmark_data.prepare(
        listed, checks, ImageValidator(os.cpu_count() or 1, True, options.progress)
    )
    if len(data.train.classes) < 2:
        raise CambiumError(f"{root} needs at least two folders with images.")
    tree = Tree.of_paths([name.split("/") for name in data.train.classes])
    return Examples(
        root.resolve().name, tree, data.train.with_view(view), data.test.with_view(view)
    )


def _leaves(root: Path) -> ImageSet:
    """List the images. Each folder that holds some itself is a class, named by its path."""
    files = Folder(root).all_image_paths()
    paths = [Path(file).parent.relative_to(root).parts for file in files]
    if not files or not all(paths):
        raise CambiumError(f"{root} must hold folders of images, and no images of its own.")
    order = sorted(set(paths))
    return read_pair(
        files,
        list(map({p: row for row, p in enumerate(order)}.get, paths)),
        list(map("/".join, order)),
    )


def _require_room(classes: int, values: int) -> None:
    if classes > MOST_CLASSES or values > MOST_VALUES:
        raise CambiumError(
            f"The examples are held in memory, up to {MOST_CLASSES} classes and {MOST_VALUES:,} "
            f"values; these are {classes:,} and {values:,}."
        )
