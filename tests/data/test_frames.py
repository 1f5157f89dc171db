"""Data frames, Hugging Face datasets, their files, and images that arrive as open files."""

import io
import sys
from types import SimpleNamespace

import datasets
import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from helpers import label_names, write_images
from PIL import Image
from torch.utils.data import TensorDataset

from cambium import CambiumError
from cambium.data.objects import read_unlabelled
from cambium.data.read_options import ReadOptions
from cambium.data.reading import read


@pytest.fixture
def paths(tmp_path):
    write_images(tmp_path, "0.png", "1.png", "2.png")
    return [tmp_path / f"{number}.png" for number in range(3)]


def contents(images):
    return [source.read() for source in images.sources]


def files(paths):
    return [path.read_bytes() for path in paths]


@pytest.mark.parametrize(
    "frame",
    [
        lambda columns: pd.DataFrame(columns, index=[9, 4, 4]),
        lambda columns: pd.DataFrame(columns).set_index("file"),
        lambda columns: pd.DataFrame(columns).astype({"grade": "category", "is_valid": "boolean"}),
        pl.DataFrame,
        pl.LazyFrame,
        lambda columns: pl.DataFrame(columns).to_arrow(),
    ],
)
def test_a_frame_is_a_table(paths, frame):
    data = frame(
        {"file": list(map(str, paths)), "grade": [1.0, 2.0, 1.0], "is_valid": [False, False, True]}
    )
    train, test = read(data)
    assert (label_names(train), label_names(test)) == (["1", "2"], ["1"])
    assert contents(train) + contents(test) == contents(read_unlabelled(data)) == files(paths)


def test_a_missing_label_is_no_class(paths):
    frame = pd.DataFrame({"path": paths, "label": ["a", None, "b"]})
    with pytest.raises(CambiumError, match="row 2: the label is empty"):
        read(frame)
    with pytest.raises(CambiumError, match="label of image 1 is None"):
        read((frame.path, frame.label))


def test_columns_are_paired_by_position(paths):
    shuffled = pd.DataFrame({"path": list(map(str, paths)), "label": [5, 10, 5]}).iloc[[2, 0, 1]]
    polars = pl.DataFrame(shuffled.to_dict("list"))
    for pair in [
        (shuffled.path, shuffled.label),
        (shuffled.path.to_numpy(), shuffled[["label"]]),
        (polars["path"], polars["label"]),
    ]:
        train = read(pair).train
        assert label_names(train) == ["5", "5", "10"]
        assert contents(train) == contents(read_unlabelled(pair[0])) == files(paths[2:] + paths[:2])


@pytest.fixture
def hub(paths):
    label = datasets.ClassLabel(names=["zebra", "ant"])
    features = datasets.Features({"img": datasets.Image(), "kind": label})

    def split(rows, labels):
        images = [{"bytes": paths[row].read_bytes(), "path": None} for row in rows]
        return datasets.Dataset.from_dict({"img": images, "kind": labels}, features)

    return datasets.DatasetDict(
        train=split([0, 1], [1, 0]), validation=split([2], [0]), test=split([2], [-1])
    )


@pytest.mark.parametrize("form", ["object", "parquet", "disk"])
def test_hugging_face_datasets_keep_their_files_names_and_splits(tmp_path, paths, hub, form):
    folder = tmp_path / "hub"
    if form == "disk":
        hub.save_to_disk(folder)
    elif form == "parquet":
        for name, split in hub.items():
            for shard in range(len(split)):
                split.select([shard]).to_parquet(
                    folder / f"data/{name}-0000{shard}-of-00002.parquet"
                )
    train, test = read(hub if form == "object" else folder)
    assert (train.classes, label_names(train)) == (("zebra", "ant"), ["ant", "zebra"])
    assert (contents(train), contents(test)) == (files(paths[:2]), files(paths[2:]))


def test_one_split_is_read_in_its_own_order_and_without_its_transform(paths, hub):
    dataset = hub["train"].select([1, 0]).with_transform(lambda batch: 1 / 0)
    assert label_names(read(dataset).train) == ["zebra", "ant"]
    assert contents(read_unlabelled(dataset)) == files(paths[1::-1])
    with pytest.raises(CambiumError, match="No labels were found"):
        read(hub["test"])
    with pytest.raises(CambiumError, match="streamed"):
        read(hub["train"].to_iterable_dataset())


def test_a_dataset_with_two_kinds_of_label_needs_a_choice(hub):
    dataset = hub["train"].add_column("size", [1, 0], feature=datasets.ClassLabel(names=["s", "l"]))
    with pytest.raises(CambiumError, match="--label-column kind"):
        read(dataset)
    assert label_names(read(dataset, None, ReadOptions(label_column="size")).train) == ["l", "s"]


def test_a_faulty_parquet_file_or_a_missing_extra_is_named(tmp_path, monkeypatch):
    (tmp_path / "train.parquet").write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(CambiumError, match="damaged or incomplete"):
        read(tmp_path)
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(CambiumError, match=r"cambium\[parquet\]"):
        read(tmp_path / "train.parquet")


def test_uploads_are_read_whole_wherever_their_position_is(paths):
    moved = io.BytesIO(paths[0].read_bytes())
    moved.seek(9)
    once = SimpleNamespace(read=io.BytesIO(paths[1].read_bytes()).read, filename="upload.png")
    with paths[2].open("rb") as file:
        images = read_unlabelled([moved, once, file])
        assert (
            contents(read_unlabelled(file))
            == contents(read(([file], ["a"])).train)
            == files(paths[2:])
        )
    assert contents(images) == contents(images) == files(paths)
    assert [source.name for source in images.sources] == ["image 0", "upload.png", str(paths[2])]
    assert moved.tell() == 9
    with pytest.raises(CambiumError, match="closed file"):
        read_unlabelled(file)
    with paths[0].open() as text, pytest.raises(CambiumError, match="mode 'rb'"):
        read_unlabelled(text)


def test_image_columns_and_torch_datasets_can_be_predicted(paths, hub):
    pixels = [np.asarray(Image.open(path)) for path in paths[:2]]
    pairs = TensorDataset(torch.tensor(np.stack(pixels)), torch.tensor([0, 1]))
    column = hub["train"]["img"]
    for images in (
        *map(read_unlabelled, (pairs, column)),
        read((column, hub["train"]["kind"])).train,
    ):
        np.testing.assert_array_equal([source.open() for source in images.sources], pixels)
