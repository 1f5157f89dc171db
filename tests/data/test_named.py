"""Small files in the real formats, served from a folder of this test's own."""

import dataclasses
import gzip
import os
import pickle
import shutil
import struct
import tarfile

import numpy as np
import pytest
from helpers import label_names, noise

from cambium import CambiumError
from cambium.data import named
from cambium.data.named import cifar, mnist
from cambium.data.named.downloads import checksum_of
from cambium.data.reading import read

PIXELS = noise(shape=(5, 32, 32, 3))
GREY = noise(shape=(5, 28, 28))


def make_cifar(tmp_path, meta=None):
    rows = PIXELS.transpose(0, 3, 1, 2).reshape(5, 3072)
    contents = {
        "train": {"data": rows[:3], "fine_labels": [1, 0, 1]},
        "test": {"data": rows[3:], "fine_labels": [0, 1]},
        "meta": meta or {"fine_label_names": ["zebra", "apple"]},
    }
    folder = tmp_path / "server" / "cifar-100-python"
    folder.mkdir(parents=True)
    for name, content in contents.items():
        (folder / name).write_bytes(pickle.dumps(content, protocol=2))
    archive = folder.with_suffix(".tar.gz")
    with tarfile.open(archive, "w:gz") as tar:
        tar.add(folder, folder.name)
    return dataclasses.replace(
        cifar.CIFAR100, url=archive.as_uri(), md5=checksum_of(archive), counts=(2, 3, 2)
    )


def make_mnist(tmp_path):
    folder = tmp_path / "server"
    folder.mkdir()
    arrays = (GREY[:3], np.uint8([5, 0, 4]), GREY[3:], np.uint8([4, 5]))
    paths = [folder / f"{name}.gz" for name in mnist.FILES]
    for path, array in zip(paths, arrays, strict=True):
        header = struct.pack(f">{array.ndim + 1}I", 2048 + array.ndim, *array.shape)
        path.write_bytes(gzip.compress(header + array.tobytes()))
    return dataclasses.replace(
        mnist.MNIST,
        mirrors=(f"{tmp_path.as_uri()}/gone/", f"{folder.as_uri()}/"),
        md5s=tuple(map(checksum_of, paths)),
        first_labels=(5, 0, 4),
        counts=(3, 2),
    )


@pytest.mark.parametrize("place", ["downloads", "server", "server/cifar-100-python"])
def test_cifar_is_downloaded_or_found(tmp_path, place):
    train, test = make_cifar(tmp_path).load(tmp_path / place)
    assert (train.classes, label_names(train)) == (("zebra", "apple"), ["apple", "zebra", "apple"])
    assert np.array_equal(test.sources[1].open(), PIXELS[4])


def test_a_download_with_the_wrong_checksum_is_not_kept(tmp_path):
    dataset = dataclasses.replace(make_cifar(tmp_path), md5="0" * 32)
    with pytest.raises(CambiumError, match=r"its MD5 is .* put it in"):
        dataset.load(tmp_path / "downloads")
    assert not list((tmp_path / "downloads").iterdir())


def test_a_damaged_cifar_file_is_named(tmp_path):
    dataset = make_cifar(tmp_path)
    (tmp_path / "server/cifar-100-python/test").write_bytes(b"x")
    with pytest.raises(CambiumError, match="test is missing or damaged"):
        dataset.load(tmp_path / "server")


def test_a_cifar_pickle_builds_nothing_but_arrays(tmp_path):
    with pytest.raises(CambiumError, match="getcwd"):
        make_cifar(tmp_path, meta={"code": os.getcwd}).load(tmp_path / "server")


@pytest.mark.parametrize("place", ["downloads", "server"])
def test_mnist_is_downloaded_or_found(tmp_path, place):
    train, test = make_mnist(tmp_path).load(tmp_path / place)
    assert (label_names(train), label_names(test)) == (["5", "0", "4"], ["4", "5"])
    assert np.array_equal(test.sources[0].open().convert("L"), GREY[3])


def test_torchvisions_unzipped_files_in_data_are_used(tmp_path, monkeypatch, empty_cache):
    dataset = dataclasses.replace(make_mnist(tmp_path), mirrors=())
    (raw := tmp_path / "data/MNIST/raw").mkdir(parents=True)
    for path in (tmp_path / "server").iterdir():
        (raw / path.stem).write_bytes(gzip.decompress(path.read_bytes()))
    monkeypatch.chdir(tmp_path)
    assert len(dataset.load(None).train) == 3


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"first_labels": (9, 0, 0)}, "another dataset"), ({"counts": (4, 2)}, "damaged")],
)
def test_other_idx_files_are_refused(tmp_path, change, cause):
    with pytest.raises(CambiumError, match=cause):
        dataclasses.replace(make_mnist(tmp_path), **change).load(tmp_path / "server")


def test_names_are_forgiving_and_never_shadow_a_folder(tmp_path, monkeypatch):
    assert named.find_dataset("CIFAR-100") is cifar.CIFAR100
    assert named.find_dataset("FashionMNIST") is mnist.FASHION_MNIST
    with pytest.raises(CambiumError, match="Did you mean 'digits'"):
        read("digts")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "digits").mkdir()
    with pytest.raises(CambiumError, match=r"\./digits"):
        read("digits")
    assert len(read("named:digits").train) == 1797


def test_imagenet100_is_the_first_classes_of_pilots_order(tmp_path):
    with pytest.raises(CambiumError, match=r"image-net\.org"):
        read("imagenet100", tmp_path)
    for number in range(1000):
        (tmp_path / f"imagenet/train/n{number:03}").mkdir(parents=True)
        (tmp_path / f"imagenet/train/n{number:03}/a.JPEG").touch()
    with pytest.raises(CambiumError, match="sort each split into class folders"):
        read("imagenet100", tmp_path)
    shutil.copytree(tmp_path / "imagenet/train", tmp_path / "imagenet/val")
    train, test = read("imagenet100", tmp_path)
    assert {"n054", "n007", "n894", "n512"} < set(train.classes)
    assert (len(train), test.classes) == (100, train.classes)
    assert len(read("imagenet1000", tmp_path).train.classes) == 1000
