"""Photos and their folders as phones, macOS and Windows leave them."""

import os
import sys
import unicodedata
from pathlib import Path

import numpy as np
import pillow_heif
import pytest
from helpers import TINY, digits, encoded, label_names, noise, write_folders, write_images
from PIL import Image

import cambium
from cambium.data.decoding import decode
from cambium.data.listing import DISK, Folder
from cambium.data.reading import read

pillow_heif.register_heif_opener()
NAMES = ["Crème brûlée", "red, big", "007", "8"]


def savers():
    lossless_heic = {"quality": -1, "chroma": 444, "matrix_coefficients": 0}
    second = [Image.new("RGB", (8, 8), "red")]
    yield "HEIC", "HEIF", lossless_heic
    yield "webp", "WEBP", {"lossless": True}
    yield "TIF", "TIFF", {"compression": "tiff_lzw", "save_all": True, "append_images": second}
    yield "gif", "GIF", {"save_all": True, "append_images": second}
    yield "jpg", "PNG", {}
    yield "JPG", "HEIF", lossless_heic


def test_a_messy_folder_gives_the_clean_ones_result(tmp_path):
    messy = tmp_path / "my photos" / "my photos"  # as Windows unpacks an archive
    for label, name in enumerate(NAMES):
        for split, theirs, rows in (("train", "Train", slice(6)), ("test", "val", slice(6, 12))):
            folder = messy / theirs / unicodedata.normalize("NFD", name)
            (folder / "2019").mkdir(parents=True)
            (clean := tmp_path / "clean" / split / name).mkdir(parents=True)
            pairs = zip(digits([label], rows).sources, savers(), strict=True)
            for number, (source, (suffix, format, options)) in enumerate(pairs):
                source.open().save(clean / f"{number}.png")
                source.open().save(folder / f"2019/IMG {number}.{suffix}", format, **options)
            for junk in (".DS_Store", "Thumbs.db", "._IMG 0.HEIC", "desktop.ini", "IMG 0.AAE"):
                (folder / junk).write_bytes(b"\0\5\26\7")
    write_images(messy, "__MACOSX/Train/7/._IMG 1.webp")
    (messy / "Train/new folder").mkdir()
    order = {"class_order": NAMES, "method": "simplecil", **TINY}
    for name, root in (("expected", tmp_path / "clean"), ("found", messy.parent)):
        cambium.run(data=root, out=tmp_path / name, **order)
    expected, found = (cambium.load(tmp_path / name / "model") for name in ("expected", "found"))
    assert found.photos == dict.fromkeys(NAMES, 6)
    assert found.method.head.statistics.sums.equal(expected.method.head.statistics.sums)
    assert len(read(messy).test) == 24


def test_a_heic_photo_is_turned_upright_once_and_is_not_its_thumbnail():
    exif, stored = Image.Exif(), Image.new("RGB", (640, 320), "red")
    stored.paste("blue", (0, 0, 320, 320))
    exif[0x0112] = 6  # its left edge is the top
    found = np.asarray(decode(encoded(stored, "HEIF", exif=exif.tobytes(), thumbnails=[128]), 16))
    assert found.shape == (640, 320, 3)
    assert (found[50, 160].argmax(), found[600, 160].argmax()) == (2, 0)


def test_without_its_extra_a_heic_photo_names_the_install_command(monkeypatch):
    content = encoded(Image.fromarray(noise()), "HEIF")
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(cambium.CambiumError, match=r"pip install 'cambium\[heic\]'"):
        decode(content)


@pytest.mark.filterwarnings("ignore:Image size")  # pytest resets the decoder's own filter
def test_a_photo_of_200_megapixels_is_read():
    assert decode(encoded(Image.new("L", (16320, 12240)), "JPEG"), 256).size == (2040, 1530)


@pytest.mark.skipif(os.name != "posix", reason="makes links and pipes")
def test_links_bring_in_no_other_split_and_no_folder_twice(tmp_path):
    write_images(tmp_path, "train/cat/1.png", "train/dog/2.png", "test/cat/3.png")
    (tmp_path / "train/cat/all").symlink_to(tmp_path)
    os.mkfifo(tmp_path / "train/cat/pipe.png")
    rooms = [tmp_path / f"train/dog/{number}" for number in range(12)]
    for room in rooms:  # 12! paths without a loop
        room.mkdir()
        for other in rooms:
            (room / other.name).symlink_to(other)
    write_images(rooms[5], "4.png")
    assert label_names(read(tmp_path).train) == ["cat", "dog", "dog"]


def test_the_root_of_a_drive_is_searched_like_any_folder(tmp_path, monkeypatch):
    write_images(tmp_path, "1.png")
    listed = DISK.entries(str(tmp_path))
    monkeypatch.setattr(DISK, "entries", lambda folder: listed)
    assert Folder(tmp_path.anchor).all_image_paths() == [tmp_path.anchor + "1.png"]


def test_domains_pass_through_an_archives_level_too(tmp_path):
    write_images(tmp_path, "pacs/pacs/art/dog/1.png", "pacs/pacs/photo/dog/2.png")
    assert read(tmp_path / "pacs", by_domain=True).train.classes == ("art/dog", "photo/dog")


def test_what_is_passed_over_is_named(tmp_path, capsys):
    write_images(tmp_path, "fruit/2023/1.png", "fruit/2024/2.png", "milk/3.png", "milk/4.dng")
    assert label_names(read(tmp_path, shown=True).train) == ["fruit", "fruit", "milk"]
    assert f"1 file without an image's extension ({Path('milk/4.dng')})" in capsys.readouterr().err


def test_one_class_with_folders_of_its_own_is_not_taken_for_an_archives_level(tmp_path):
    write_images(tmp_path, "oat milk/front/1.png", "oat milk/side/2.png")
    assert read(tmp_path).train.classes == ("oat milk",)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems allow only Unicode names")
def test_a_name_in_another_encoding_is_refused_for_a_class_and_fine_for_a_file(cli):
    write_images(Path("photos"), os.fsdecode(b"a/caf\xe9.png"), "a/1.png", "b/2.png", "b/3.png")
    net = ["--backbone", "scratch:mlp-8"]
    assert (cli("learn", "m", "photos", *net)[0], cli("predict", "m", "photos")[0]) == (0, 0)
    Path("photos/b").rename(os.fsdecode(b"photos/caf\xe9"))
    assert "is not valid Unicode" in cli("learn", "m", "photos")[0]


def test_copies_across_labels_and_splits_are_named(tmp_path, caplog):
    write_folders(tmp_path / "train", digits([0, 1], slice(3)))
    write_folders(tmp_path / "test", digits([0, 1], slice(3, 5)))
    (tmp_path / "test/0/leak.png").write_bytes((tmp_path / "train/0/001.png").read_bytes())
    (tmp_path / "test/1/twin.png").write_bytes((tmp_path / "test/0/000.png").read_bytes())
    data = cambium.run(data=tmp_path, out=tmp_path / ".out", **TINY).settings["data"]
    assert (data["in_both_splits"], data["under_several_labels"]) == (1, 1)
    assert f"{tmp_path / 'train/0/001.png'} = {tmp_path / 'test/0/leak.png'}" in caplog.text
    caplog.clear()
    assert cambium.evaluate(cambium.load(tmp_path / ".out/model"), tmp_path).already_learnt == 1
    assert "twin.png" in caplog.text
    write_folders(tmp_path / "test", digits([2], slice(1)))
    with pytest.raises(cambium.CambiumError, match="No training image has the class '2'"):
        cambium.run(data=tmp_path, **TINY)
