import unicodedata

import numpy as np
import pytest
import torch
from helpers import digits, label_names, noise, write_images
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import Subset, TensorDataset
from torchvision import datasets, transforms

from cambium import CambiumError
from cambium.data.objects import read_unlabelled
from cambium.data.reading import read
from cambium.data.splits import stratified_split


def test_class_folders_skip_what_is_hidden_or_no_image(tmp_path):
    write_images(tmp_path, "cat/a.PNG", "cat/old/b.Jpeg", "dog/c.png", "dog/._c.png", "dog/a.txt")
    write_images(tmp_path, ".cache/d.png", "__MACOSX/cat/e.png", "dog/.trash/f.png")
    (tmp_path / "empty").mkdir()
    (tmp_path / "cat/old/loop").symlink_to(tmp_path)
    (tmp_path / "cat/itself").symlink_to(tmp_path / "cat/itself")
    train, test = read(tmp_path)
    assert (label_names(train), train.classes, test) == (
        ["cat", "cat", "dog"],
        ("cat", "dog"),
        None,
    )


@pytest.mark.parametrize(("train", "test"), [("train", "test"), ("Train", "VAL")])
def test_labels_are_matched_by_name_across_splits(tmp_path, train, test):
    decomposed = unicodedata.normalize("NFD", "Café ")
    write_images(tmp_path, f"{train}/ant/1.png", f"{train}/café/1.png", f"{train}/dog/1.png")
    write_images(tmp_path, f"{test}/{decomposed}/1.png", f"{test}/dog/1.png")
    found = read(tmp_path)
    assert found.test.numbered_as(found.train.classes).labels.tolist() == [1, 2]


def test_a_class_may_be_called_train(tmp_path):
    write_images(tmp_path, "bus/1.png", "train/1.png", "test tube/1.png")
    assert read(tmp_path).train.classes == ("bus", "test tube", "train")


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (["a.png"], "no class folders"),
        (["test/cat/a.png"], "no train/"),
        (["train/cat/a.png", "bus/a.png"], "also images in bus"),
        (["cat/a.png", "Cat/b.png"], "differ only in letter case"),
    ],
)
def test_unclear_folders_name_the_cause(tmp_path, files, cause):
    with pytest.raises(CambiumError, match=cause):
        read(write_images(tmp_path, *files))


@pytest.mark.parametrize(
    "text",
    [
        'path,label\nx/1.png,"red, big"\nx/2.png,007\n',
        "\ufeffPhotos;;\r\n\r\n#;Class;File Name\r\n1;red, big;x\\1.png\r\n;;\r\n2; 007 ;x\\2.png",
        "IMAGE_PATH\tLabel\nx/1.png\tred, big\n\nx/2.png\t007\n\n",
        'x/1.png, "red, big"\nx/2.png, 007\n',
        'path,label\nx/1.png,"red, big"\nx/2.png,007\0\0\n',
        'path,label\rx/1.png,"red, big"\rpath,label\rx/2.png,007\r',
    ],
)
def test_tables_as_people_save_them(tmp_path, text):
    write_images(tmp_path, "x/1.png", "x/2.png")
    (tmp_path / "labels.csv").write_bytes(text.encode())
    train = read(tmp_path / "labels.csv").train
    assert label_names(train) == ["red, big", "007"]
    assert train.ids == read(tmp_path).train.ids


def test_a_table_may_hold_the_split(tmp_path):
    (tmp_path / "t.csv").write_text("path,label,split\n1.png,a,Train\n2.png,b,test\n3.png,a,val")
    assert [label_names(part) for part in read(tmp_path / "t.csv")] == [["a"], ["b"]]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"path,label\n1.png,a\n2.png,\n", "line 3: the label is empty"),
        (b"path,label\n1.png,red, big\n", "line 2: more than 2 cells"),
        (b'path,label\n1.png,"a\n2.png,b\n', "line 3"),
        (b"path,label,split\n1.png,a,spare\n", "not 'spare'"),
        (b"path,label,label\n1.png,a,b\n", "two columns"),
        (b"one,two\n3,4\n", "needs a header"),
        (b"path,label\n", "no training images"),
        (b"path,label\n1.png,caf\xe9\n", "not UTF-8"),
    ],
)
def test_faulty_tables_name_the_cause(tmp_path, content, cause):
    (tmp_path / "t.csv").write_bytes(content)
    with pytest.raises(CambiumError, match=cause):
        read(tmp_path / "t.csv")


def test_arrays_and_torch_datasets_give_the_same_images():
    pixels, labels = noise(shape=(4, 8, 8, 3)), [10, 2, 2, 1]
    arrays = read((pixels, np.array(labels))).train
    tensors = torch.tensor(pixels).permute(0, 3, 1, 2) / 255
    dataset = read(TensorDataset(tensors, torch.tensor(labels))).train
    assert arrays.ids == dataset.ids
    assert arrays.classes == dataset.classes == ("1", "2", "10")
    assert label_names(dataset) == ["10", "2", "2", "1"]


def test_an_image_folder_dataset_keeps_its_class_names(tmp_path):
    write_images(tmp_path, "cat/1.png", "dog/2.png", "eel/3.png")
    plain = read(Subset(datasets.ImageFolder(tmp_path), [2, 0])).train
    assert (label_names(plain), plain.ids) == (["eel", "cat"], read(tmp_path).train.ids[::-2])
    transformed = read(datasets.ImageFolder(tmp_path, transforms.ToTensor())).train
    assert label_names(transformed) == ["cat", "dog", "eel"]


def test_an_image_that_changes_in_use_is_refused(tmp_path):
    source = read(write_images(tmp_path, "cat/1.png")).train.sources[0]
    source.open()
    write_images(tmp_path, "other.png", "cat/1.png")
    with pytest.raises(CambiumError, match=r"1\.png: changed while in use"):
        source.open()


@pytest.mark.parametrize(
    ("labels", "cause"),
    [([0], "2 images and 1 labels"), ([0.5, 1], "whole number"), (["a", " "], "empty")],
)
def test_faulty_labels_name_the_cause(labels, cause):
    with pytest.raises(CambiumError, match=cause):
        read((noise(shape=(2, 8, 8)), labels))


@pytest.mark.parametrize(
    ("inputs", "count"),
    [
        (noise(shape=(8, 8)), 1),
        (noise(shape=(8, 8, 3)), 1),
        (noise(shape=(3, 8, 8)), 3),
        (torch.zeros(3, 8, 8), 1),
        (torch.zeros(2, 3, 8, 8), 2),
    ],
)
def test_one_image_is_told_from_several(inputs, count):
    assert len(read_unlabelled(inputs)) == count


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.integers(0, 1000), st.integers(2, 30))
def test_the_split_is_stratified_and_ignores_order_and_copies(seed, count):
    distinct = digits([0, 1], slice(count)) + digits([2], slice(1))
    train, test = stratified_split(distinct, 0.2, seed)
    assert np.bincount(test.labels).tolist() == [max(1, round(count / 5))] * 2
    assert sorted(train.ids + test.ids) == sorted(distinct.ids)
    doubled = (distinct + distinct).subset(slice(None, None, -1))
    assert set(stratified_split(doubled, 0.2, seed)[1].ids) == set(test.ids)


def test_another_seed_gives_another_split():
    images = digits([0], slice(50))
    assert stratified_split(images, 0.2, 0)[1].ids != stratified_split(images, 0.2, 1)[1].ids


def test_splits_are_not_taken_for_labels(tmp_path):
    (tmp_path / "t.csv").write_text("path,split\na.png,train\nb.png,test\n")
    with pytest.raises(CambiumError, match="no column 'label'"):
        read(tmp_path / "t.csv")
