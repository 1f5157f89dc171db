"""Re-saved copies stay on one side of a split, and distinct photos stay distinct."""

from functools import cache

import numpy as np
import pytest
from helpers import TINY, digits, encoded
from PIL import Image, ImageDraw
from sklearn.datasets import load_sample_images

import cambium
from cambium.data import copies
from cambium.data.images import ImageSet
from cambium.data.sources import Source
from cambium.data.splits import stratified_split
from cambium.encoders.screening import ImageValidator
from cambium.experiments.copy_groups import copy_groups

RESAVED = {
    "recompressed.jpg": lambda photo: encoded(photo, "JPEG", quality=50),
    "smaller.jpg": lambda photo: encoded(photo.resize((93, 70)), "JPEG", quality=85),
    "larger.bmp": lambda photo: encoded(photo.resize((224, 224)), "BMP"),
    "format.webp": lambda photo: encoded(photo, "WEBP", method=0),
    "tagged.jpg": lambda photo: encoded(photo, "JPEG", quality=95, comment="holiday"),
}


@cache
def photos():
    """Two classes of twelve real views each."""
    return [
        [
            Image.fromarray(scene[top : top + 120, left : left + 160])
            for top in (60, 180, 300)
            for left in (90, 190, 290, 390)
        ]
        for scene in load_sample_images().images
    ]


def sources_of(contents):
    return [Source(str(row), lambda content=each: content) for row, each in enumerate(contents)]


def grouped(sources):
    return copies.group_copies(sources, np.stack(list(map(copies.thumbnail, sources))))


def groups_of(images, cached=False):
    return copy_groups(images, ImageValidator(1, False, False), cached)


def test_each_photo_is_grouped_with_its_copies_and_nothing_else():
    savers = [encoded, *RESAVED.values()]
    contents = [save(photo) for scene in photos() for photo in scene for save in savers]
    assert grouped(sources_of(contents)).tolist() == np.arange(0, 144, 6).repeat(6).tolist()


@pytest.mark.parametrize("options", [{}, {"validation": 0.3}])
def test_a_run_tests_on_no_copy_of_a_training_photo(options, tmp_path):
    for label, scene in enumerate(photos()):
        (tmp_path / f"data/{label}").mkdir(parents=True)
        for number, photo in enumerate(scene[:8]):
            for name, save in RESAVED.items():
                (tmp_path / f"data/{label}/{number}-{name}").write_bytes(save(photo))
    cambium.run(data=tmp_path / "data", out=tmp_path / "out", **TINY, **options)
    tested = (tmp_path / "out/predictions.csv").read_text().splitlines()[1:]
    originals = [row.split(",")[0].rpartition("-")[0] for row in tested]
    assert [originals.count(name) for name in set(originals)] == [len(RESAVED)] * 4


def test_the_split_does_not_depend_on_order_names_or_the_cache(empty_cache, monkeypatch):
    contents = [save(photo) for photo in photos()[0][:6] for save in RESAVED.values()]
    splits = set()
    for seed in range(3):
        order = np.random.default_rng(seed).permutation(len(contents))
        images = ImageSet.from_names(sources_of([contents[i] for i in order]), ["a"] * len(order))
        _, test = stratified_split(images, 0.3, 0, groups_of(images, cached=seed > 0))
        splits.add(frozenset(test.ids))
        if seed == 1:
            monkeypatch.delattr(copies, "thumbnail")  # the next answer comes from the cache
    assert [len(split) for split in splits] == [2 * len(RESAVED)]


def test_thermal_images_are_distinct_and_a_run_gives_them_one_range(tmp_path):
    for label, scene in enumerate(photos()):
        (tmp_path / f"data/{label}").mkdir(parents=True)
        for number, photo in enumerate(scene[:10]):
            values = 30_000 + np.asarray(photo.convert("L"), np.uint16)
            Image.fromarray(values).save(tmp_path / f"data/{label}/{number}.png")
    result = cambium.run(data=tmp_path / "data", out=tmp_path / "out", **TINY)
    assert result.settings["data"]["test_images"] == 4
    black, white = cambium.load(tmp_path / "out/model").engine.view.pixel_range
    assert 29_900 < black < white < 30_400
    assert result.settings["view"]["pixel_range"] == [black, white]


def test_digits_have_no_copies():
    assert groups_of(digits(range(10), slice(None))) == {}


def test_small_objects_on_a_plain_background_are_distinct():
    contents = []
    for letter in "ABCDEFGH":
        page = Image.new("RGB", (256, 256), "white")
        ImageDraw.Draw(page).text((120, 120), letter, "black", font_size=14)
        contents.append(encoded(page))
    assert grouped(sources_of(contents)).tolist() == list(range(8))


def test_a_slow_series_is_not_chained_into_one_group():
    """Each frame passes for a copy of the next, but the first and the last are far apart."""
    first, last = photos()[0][0], photos()[1][5]
    frames = [encoded(Image.blend(first, last, step / 200), "BMP") for step in range(200)]
    sizes = np.bincount(grouped(sources_of(frames)))
    assert 1 < sizes.max() <= len(frames) / 5


def test_more_copies_than_neighbours_form_one_group():
    contents = [encoded(photos()[1][5], "JPEG", quality=quality) for quality in range(50, 95)]
    assert not grouped(sources_of(contents)).any()
