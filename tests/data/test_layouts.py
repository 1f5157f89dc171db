"""Folders and tables as Roboflow, Hugging Face, Kaggle, Label Studio and drives lay them out."""

import json
import shutil
from pathlib import Path

import pytest
from helpers import label_names

from cambium import CambiumError
from cambium.data import names
from cambium.data.read_options import ReadOptions
from cambium.data.reading import read


def make(root, images, documents=None):
    """Write files. Listing never decodes an image, so each one just holds its own path."""
    files = {name: name for name in images.split("|" if "|" in images else None)}
    for name, content in (files | (documents or {})).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        text = content if isinstance(content, str) else json.dumps(content)
        (root / name).write_text(text, encoding="utf-8")
    return root


def listing(images):
    """Return `path=label` for each image, in order."""
    if images is None:
        return None
    pairs = zip(images.sources, label_names(images), strict=True)
    return " ".join(f"{source.read().decode()}={label}" for source, label in pairs)


def task(image, *choices, **annotation):
    result = [{"from_name": "kind", "type": "choices", "value": {"choices": list(choices)}}]
    annotations = [{"id": 1, "result": result, **annotation}] if choices else []
    return {"data": {"image": image}, "annotations": annotations, "predictions": [{"result": []}]}


# Each case has its images, its documents, and the training and test images that it must give.
READINGS = {
    "split names": (
        "seg_train/seg_train/a/1.jpg seg_test/seg_test/a/2.jpg seg_pred/seg_pred/3.jpg",
        {},
        "seg_train/seg_train/a/1.jpg=a",
        "seg_test/seg_test/a/2.jpg=a",
    ),
    "paired split names": (
        "d/cars_train/a/1.jpg d/cars_test/a/2.jpg",
        {},
        "d/cars_train/a/1.jpg=a",
        "d/cars_test/a/2.jpg=a",
    ),
    "an unlabelled test folder": (
        "Training Set/a/1.jpg|val_images/a/2.jpg|test/unknown/3.jpg",
        {},
        "Training Set/a/1.jpg=a",
        "val_images/a/2.jpg=a",
    ),
    "splits within classes": (
        "a/train/1.jpg a/test/2.jpg b/train/3.jpg",
        {},
        "a/train/1.jpg=a b/train/3.jpg=b",
        "a/test/2.jpg=a",
    ),
    "batches": (
        "a/2024-01-05/1.jpg|a/batch_2/2.jpg|b/2023/07/3.jpg|c/1/4.jpg|c/2/5.jpg|d/100APPLE/6.jpg",
        {},
        "a/2024-01-05/1.jpg=a a/batch_2/2.jpg=a b/2023/07/3.jpg=b c/1/4.jpg=c c/2/5.jpg=c "
        "d/100APPLE/6.jpg=d",
        None,
    ),
    "trains": (
        "bullet_train/1.jpg test_tube/2.jpg train/2024-05/3.jpg",
        {},
        "bullet_train/1.jpg=bullet_train test_tube/2.jpg=test_tube train/2024-05/3.jpg=train",
        None,
    ),
    "a train in each split": (
        "train/train/1.jpg train/bus/2.jpg test/train/3.jpg",
        {},
        "train/bus/2.jpg=bus train/train/1.jpg=train",
        "test/train/3.jpg=train",
    ),
    "valid and invalid": (
        "valid/1.jpg invalid/2.jpg",
        {},
        "invalid/2.jpg=invalid valid/1.jpg=valid",
        None,
    ),
    "a drive": (
        "a/1.jpg a/@eaDir/2.jpg #recycle/3.jpg $Recycle.Bin/4.jpg @Recycle/5.jpg lost+found/6.jpg",
        {},
        "a/1.jpg=a",
        None,
    ),
    "a repository": (
        "dataset/train/a/1.jpg dataset/test/a/2.jpg dataset/icons/a/3.jpg sample_images/x/4.jpg",
        {},
        "dataset/train/a/1.jpg=a",
        "dataset/test/a/2.jpg=a",
    ),
    "Roboflow": (
        "train/1.jpg train/2.jpg train/3.jpg valid/4.jpg",
        {
            "README.roboflow.txt": "Exported via roboflow.com, on May 1, 2024",
            "train/_classes.csv": "filename, bus, train, Unlabeled\n1.jpg, 1, 0, 0\n"
            "2.jpg, 0, 1, 0\n3.jpg, 0, 0, 1\n",
            "valid/_classes.csv": "filename, bus, train, Unlabeled\n4.jpg, 0, 1, 0\n",
        },
        "train/1.jpg=bus train/2.jpg=train",
        "valid/4.jpg=train",
    ),
    "Roboflow with one class": (
        "train/1.jpg valid/2.jpg",
        {
            "train/_classes.csv": "filename, bus\n1.jpg, 1",
            "valid/_classes.csv": "filename, bus\n2.jpg, 1",
        },
        "train/1.jpg=bus",
        "valid/2.jpg=bus",
    ),
    "Hugging Face": (
        "data/train/north/1.jpg data/train/south/2.jpg data/test/3.jpg",
        {
            "data/train/metadata.csv": "file_name,label\nnorth/1.jpg,a\nsouth/2.jpg,b",
            "data/test/metadata.jsonl": '{"file_name": "3.jpg", "label": "a"}\n',
        },
        "data/train/north/1.jpg=a data/train/south/2.jpg=b",
        "data/test/3.jpg=a",
    ),
    "captions beside class folders": (
        "a/1.jpg b/2.jpg",
        {"metadata.csv": "file_name,text\na/1.jpg,A cat\nb/2.jpg,A dog", "a/1.txt": "A cat"},
        "a/1.jpg=a b/2.jpg=b",
        None,
    ),
    "Kaggle": (
        "train_images/001.png train_images/002.png test_images/001.png train_masks/001.png",
        {
            "train.csv": "id_code,site,diagnosis_x,target\n1,x,u,a\n2,y,v,b",
            "test.csv": "id_code,site\n1,x",
            "sample_submission.csv": "id_code,target\n1,a",
        },
        "train_images/001.png=a train_images/002.png=b",
        None,
    ),
    "Kaggle's breeds": (
        "train/ab.jpg train/cd.jpg test/ef.jpg",
        {
            "labels.csv": "id,breed\nab,pug\ncd,boxer",
            "sample_submission.csv": "id,pug,boxer\nef,0,1",
        },
        "train/ab.jpg=pug train/cd.jpg=boxer",
        None,
    ),
    "Kaggle's one-hot columns": (
        "images/Train_0.jpg images/Train_1.jpg images/Test_0.jpg",
        {
            "train.csv": "image_id,rust,scab\nTrain_0,0.0,1.0\nTrain_1,1.0,0.0",
            "test.csv": "image_id\nTest_0",
        },
        "images/Train_0.jpg=scab images/Train_1.jpg=rust",
        None,
    ),
    "a table that holds out part of class folders": (
        "train/a/1.jpg train/a/2.jpg train/b/3.jpg",
        {"noisy.csv": "path,n0,n5,is_valid\ntrain/a/1.jpg,a,b,False\ntrain/a/2.jpg,a,a,True"},
        "train/a/1.jpg=a train/b/3.jpg=b",
        "train/a/2.jpg=a",
    ),
    "lists without labels": (
        "images/a/1.jpg images/a/2.jpg images/b/3.jpg",
        {"meta/train.txt": "a/1\nb/3\n", "meta/test.txt": "a/2\n", "meta/labels.txt": "A\nB\n"},
        "images/a/1.jpg=a images/b/3.jpg=b",
        "images/a/2.jpg=a",
    ),
    "labels and splits in two tables": (
        "images/1.jpg images/2.jpg",
        {
            "labels.csv": "file,label\n1.jpg,a\n2.jpg,a",
            "parts.csv": "file,split\n1.jpg,train\n2.jpg,val",
        },
        "images/1.jpg=a",
        "images/2.jpg=a",
    ),
    "rows in split folders": (
        "train/1.jpg test/2.jpg",
        {"labels.csv": "path,label\ntrain/1.jpg,a\ntest/2.jpg,a"},
        "train/1.jpg=a",
        "test/2.jpg=a",
    ),
    "class folders for training and a table for testing": (
        "Train/0/1.png Train/1/2.png Test/3.png",
        {"Test.csv": "Width,Roi.X1,ClassId,Path\n27,5,1,Test/3.png"},
        "Train/0/1.png=0 Train/1/2.png=1",
        "Test/3.png=1",
    ),
    "Roboflow's folder of unlabelled images": ("a/1.jpg Unlabeled/2.jpg", {}, "a/1.jpg=a", None),
    "Caffe": (
        "my photos/1 a.jpg|my photos/2.jpg|my photos/3.jpg",
        {
            "train.txt": "my photos/1 a.jpg 0\nmy photos/2.jpg 1\n",
            "val.txt": "/old/my photos/3.jpg 1",
        },
        "my photos/1 a.jpg=0 my photos/2.jpg=1",
        "my photos/3.jpg=1",
    ),
    "names in a list": (
        "x/1.jpg x/2.jpg",
        {"list.txt": "x/1.jpg Milk, 1L\nx/2.jpg hot dog\n"},
        "x/1.jpg=Milk, 1L x/2.jpg=hot dog",
        None,
    ),
    "paths from Windows": (
        "photos/x/1.JPG photos/y/1.jpg",
        {"labels.csv": "path,label\nC:\\me\\photos\\x\\1.jpg,a\nC:\\me\\photos\\y\\1.jpg,b"},
        "photos/x/1.JPG=a photos/y/1.jpg=b",
        None,
    ),
    "a table in each batch": (
        "north/1.jpg south/1.jpg",
        {"north/labels.csv": "file,label\n1.jpg,a", "south/labels.csv": "file,label\n1.jpg,b"},
        "north/1.jpg=a south/1.jpg=b",
        None,
    ),
    "Label Studio's JSON": (
        "shop/my cat (1).jpg|shop/d g.jpg|shop/3.jpg|shop/4.jpg",
        {
            "project-1-at-2024.json": [
                task("/data/upload/1/0a1b2c3d-my_cat_1.jpg", "cat"),
                task("/data/local-files/?d=home/shop/d%20g.jpg", "dog"),
                task("/data/upload/1/0a1b2c3d-3.jpg"),
                task("/data/upload/1/0a1b2c3d-4.jpg", "cat", was_cancelled=True),
            ]
        },
        "shop/my cat (1).jpg=cat shop/d g.jpg=dog",
        None,
    ),
    "Label Studio's JSON-MIN": (
        "1.jpg 2.jpg",
        {
            "export.json": [
                {
                    "image": "s3://b/1.jpg?x=1",
                    "id": 2,
                    "choice": "cat",
                    "annotation_id": 1,
                    "lead_time": 2.5,
                },
                {"image": "s3://b/2.jpg", "id": 1},
            ]
        },
        "1.jpg=cat",
        None,
    ),
    "Label Studio's CSV": (
        "images/0a1b2c3d-1.jpg images/2.jpg",
        {
            "export.csv": "annotation_id,annotator,animal,created_at,id,image,lead_time\n"
            "1,1,cat,2024,2,/data/upload/1/0a1b2c3d-1.jpg,1.5\n,,,,1,/data/upload/1/9a1b2c3d-2.jpg,\n"
        },
        "images/0a1b2c3d-1.jpg=cat",
        None,
    ),
    "numbers with and without a fraction": (
        "train/1/1.jpg train/1.0/2.jpg test/1.0/3.jpg",
        {},
        "train/1/1.jpg=1 train/1.0/2.jpg=1",
        "test/1.0/3.jpg=1",
    ),
}


@pytest.mark.parametrize("case", READINGS)
def test_pointing_at_the_folder_is_enough(tmp_path, monkeypatch, capsys, case):
    images, documents, *expected = READINGS[case]
    make(tmp_path, images, documents)
    assert list(map(listing, read(tmp_path, shown=True))) == expected
    assert len(capsys.readouterr().err.splitlines()) == 1
    monkeypatch.chdir(tmp_path)
    stale = ReadOptions(path_column="x", label_column="y", split_column="z", class_level=2)
    assert list(map(listing, read(".", remembered=stale))) == expected


REFUSALS = {
    "no labels": ("train/1.jpg test/2.jpg", {}, "No labels were found"),
    "no labels, wrapped": ("pets/train/1.jpg pets/test1/2.jpg", {}, "No labels were found"),
    "only containers": ("images/1.jpg masks/1.png", {}, "No labels were found"),
    "a split beside classes": ("a/1.jpg b/2.jpg test/3.jpg", {}, "test may hold a split"),
    "nested": (
        "x/a/1.jpg x/b/2.jpg y/c/3.jpg",
        {},
        r"(?s)level=1\): 2 classes.*level=2\): 3 classes",
    ),
    "numbered classes": ("p1/0/1.jpg p1/1/2.jpg p2/0/3.jpg", {}, "more than one level"),
    "only test data": ("test/a/1.jpg", {}, "only test or validation data"),
    "leading zeros": ("train/007/1.jpg test/7/2.jpg", {}, "same number.*--literal-labels"),
    "two label columns": (
        "1.jpg 2.jpg",
        {"train.txt": "1.jpg, 0, 0\n2.jpg, 1, 0"},
        "(?s)column 2.*column 3",
    ),
    "folders against a table": (
        "a/1.jpg b/2.jpg",
        {"labels.csv": "path,label\na/1.jpg,b\nb/2.jpg,a"},
        "(?s)--label-column label.*--class-level 1",
    ),
    "two tables": (
        "1.jpg",
        {"old.csv": "path,label\n1.jpg,a", "new.csv": "path,label\n1.jpg,b"},
        "'b' in .*new.csv and 'a' in .*old.csv",
    ),
    "an id that fits two files": (
        "images/x/1.jpg images/y/1.jpg",
        {"train.csv": "id,label\n1,a"},
        "could be",
    ),
    "numbered partitions": (
        "1.jpg 2.jpg",
        {"t.csv": "file,label,partition\n1.jpg,a,0\n2.jpg,a,2"},
        "column none",
    ),
    "a spreadsheet": ("scans/1.jpg", {"scans.xlsx": "PK"}, "unsupported format"),
    "a damaged table": ("scans/1.jpg", {"metadata.jsonl": '{"a": 1}\n{"a"'}, "line 2"),
    "addresses": (
        "scans/1.jpg",
        {"t.csv": "image,label\nhttps://example.invalid/2.jpg,a"},
        "not fetch",
    ),
    "a missing value": ("1.jpg", {"t.csv": "file,label\n1.jpg,#N/A"}, "line 2: the label is empty"),
    "a faulty flag": ("1.jpg", {"t.csv": "file,label,is_test\n1.jpg,a,?"}, "true or false"),
    "sound rows": ("1.jpg", {"t.csv": "file,label,valid\n1.jpg,a,True"}, "or sound ones"),
    "boxes in a list": ("1.jpg", {"train.txt": "1.jpg 1,2,30,40,0"}, "boxes in an unsupported"),
    "boxes by one point": ("1.jpg", {"t.csv": "id,x,label\n1,3,a\n1,9,b"}, "a box in each row"),
    "measurements": (
        "1.jpg",
        {"t.csv": "file,target\n" + "".join(f"1.jpg,{n}.5\n" for n in range(20))},
        "measurements",
    ),
    "no mark": (
        "1.jpg 2.jpg",
        {"t.csv": "id,a,b\n1,0,1\n2,0,0\n1,1,0"},
        "line 3: no class is marked",
    ),
    "two marks": ("1.jpg", {"_classes.csv": "filename,a,b\n1.jpg,1,1"}, "several labels, 'a', 'b'"),
    "two choices": ("1.jpg", {"e.json": [task("1.jpg", "a", "b")]}, "several labels, 'a', 'b'"),
}


@pytest.mark.parametrize("case", REFUSALS)
def test_doubtful_data_is_refused(tmp_path, case):
    images, documents, cause = REFUSALS[case]
    with pytest.raises(CambiumError, match=cause):
        read(make(tmp_path, images, documents), purpose="learn")


def table_of(root, heading, cells):
    rows = [f'{row}.jpg,"{cell}"' for row, cell in enumerate(cells)]
    return make(root, "", {"t.csv": "\n".join([f"path,{heading}", *rows])}) / "t.csv"


@pytest.mark.parametrize(
    ("heading", "cells"),
    [
        ("label", ["cat", "cat;dog"]),
        ("label", ["cat|dog", "dog|eel"]),
        ("label", ["cat", "dog", "cat, dog"]),
        ("labels", ["scab", "rust", "scab rust"]),
        ("tags", ["clear primary", "cloudy"]),
        ("target", ["16 0", "7 1 2"]),
        ("label", ["['cat', 'dog']", "['cat']"]),
    ],
)
def test_several_labels_in_a_cell_are_refused(tmp_path, heading, cells):
    table = table_of(tmp_path, heading, cells)
    with pytest.raises(CambiumError, match="several labels"):
        read(table)
    literal = ReadOptions(literal_labels=True)
    assert label_names(read(table, None, literal).train) == cells
    assert label_names(read(table, remembered=literal, known_classes=cells).train) == cells
    with pytest.raises(CambiumError, match="several labels"):
        read(table, remembered=literal, known_classes=["007", "7"])


@pytest.mark.parametrize(
    "cells",
    [
        ["Milk, 1L", "Milk, 2L", "Juice, 1L", "Milk"],
        ["Orange", "Juice", "Orange Juice", "Apple Juice", "Oat Milk"],
        ["1,5", "2,5", "salt & pepper", "C++"],
        ["-1", "1"],
    ],
)
def test_a_separator_alone_does_not_make_several_labels(tmp_path, cells):
    assert label_names(read(table_of(tmp_path, "label", cells)).train) == cells


@pytest.mark.parametrize(
    ("heading", "train", "test"),
    [
        ("is_valid", "False", "True"),
        ("is_training_image", "1", "0"),
        ("test", "no", "yes"),
        ("partition", "train", "dev"),
        ("phase", "TRAIN", "val"),
        ("Usage", "Training", "PublicTest"),
        ("anything", "train", "holdout"),
    ],
)
def test_rows_marked_as_test_data_are_not_learnt(tmp_path, heading, train, test):
    make(
        tmp_path, "1.jpg 2.jpg", {"t.csv": f"path,breed,{heading}\n1.jpg,a,{train}\n2.jpg,a,{test}"}
    )
    assert list(map(listing, read(tmp_path))) == ["1.jpg=a", "2.jpg=a"]
    assert len(read(tmp_path, None, ReadOptions(split_column="none")).train) == 2


def test_a_column_about_something_else_marks_no_split(tmp_path):
    make(
        tmp_path,
        "1.jpg 2.jpg",
        {"t.csv": "path,label,usage,vehicle\n1.jpg,a,Casual,train\n2.jpg,b,Sports,train"},
    )
    assert list(map(listing, read(tmp_path))) == ["1.jpg=a 2.jpg=b", None]


def test_a_missing_image_is_not_replaced_by_its_namesake(tmp_path):
    make(tmp_path, "train/1.jpg test/2.jpg x/3.jpg", {"train.csv": "id,label\n1,a\n2,b\ny/3.jpg,c"})
    sources = read(tmp_path).train.sources
    assert [Path(source.name).exists() for source in sources] == [True, False, False]


@pytest.mark.parametrize(
    ("level", "labels"),
    [(1, "Fruit Fruit Fruit Veg"), (2, "Apple Apple Kiwi Leek"), ("last", "Gala Smith Kiwi Leek")],
)
def test_a_level_chooses_among_ragged_folders(tmp_path, level, labels):
    make(
        tmp_path,
        "Fruit/Apple/Gala/1.jpg Fruit/Apple/Smith/2.jpg Fruit/Kiwi/2024/3.jpg Veg/Leek/4.jpg",
    )
    options = ReadOptions(class_level=level)
    assert label_names(read(tmp_path, None, options).train) == labels.split()
    assert label_names(read(tmp_path, remembered=options).train) == labels.split()


def test_a_remembered_level_yields_to_the_models_classes(tmp_path):
    make(tmp_path, "cat/indoors/1.jpg cat/garden/2.jpg dog/garden/3.jpg")
    with pytest.raises(CambiumError, match="more than one level"):
        read(tmp_path, remembered=ReadOptions(class_level=2), known_classes=["cat", "eel"])


@pytest.mark.parametrize(
    ("data", "options", "cause"),
    [
        ("plain", {"class_level": 2}, "no folders at level 2"),
        ("plain", {"label_column": "kind"}, "does not apply"),
        ("kaggle", {"class_level": 1}, "does not apply"),
        ("kaggle", {"label_column": "kind"}, "no column 'kind'.*'id', 'breed'"),
        ("kaggle/train.csv", {"split_column": "fold"}, "no column 'fold'"),
    ],
)
def test_an_option_that_does_not_fit_is_an_error(tmp_path, data, options, cause):
    make(
        tmp_path,
        "plain/a/1.jpg kaggle/train/x.jpg kaggle/test/y.jpg",
        {"kaggle/train.csv": "id,breed\nx,a"},
    )
    with pytest.raises(CambiumError, match=cause):
        read(tmp_path / data, None, ReadOptions(**options))


def test_columns_are_chosen_by_heading_or_number(tmp_path):
    make(
        tmp_path,
        "1.jpg 2.jpg",
        {"a.csv": "left,right,kind,hue\n1.jpg,2.jpg,a,red", "b.txt": "1.jpg 4 9"},
    )
    options = ReadOptions(path_column="Right", label_column="hue")
    assert listing(read(tmp_path / "a.csv", None, options).train) == "2.jpg=red"
    assert listing(read(tmp_path / "b.txt", None, ReadOptions(label_column=3)).train) == "1.jpg=9"


def test_the_line_says_what_each_purpose_uses(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(
        make(tmp_path, "d/train/a\x1b/1.jpg d/train/b/2.jpg d/val/b/3.jpg d/test/4.jpg")
    )
    read("d", purpose="learn", shown=True)
    assert capsys.readouterr().err == (
        "Read d as class folders: 2 classes (a\\x1b, b), 2 photos. "
        "Left out: 1 photo without labels (test); 1 photo for validation.\n"
    )
    make(tmp_path, "only/test/b/5.jpg")
    assert listing(read("only", purpose="test").test) == "only/test/b/5.jpg=b"
    assert capsys.readouterr().err == ""


def test_a_new_spelling_of_a_known_number_is_refused():
    names.require_one_spelling(["7", "007", "8", "1.5"], known=["007", "7", "1.50"])
    for new in ("7.0", "07"):
        with pytest.raises(CambiumError, match="same number"):
            names.require_one_spelling([new], known=["7"])


def cub(root, marks="1 1\n2 0\n3 1\n", name="train_test_split.txt"):
    index = {
        "images.txt": "1 001.Auk/x.jpg\n2 001.Auk/y.jpg\n3 002.Jay/z.jpg\n",
        "image_class_labels.txt": "1 1\n2 1\n3 2\n",
        "classes.txt": "1 001.Auk\n2 002.Jay\n",
        name: marks,
    }
    return make(root, "images/001.Auk/x.jpg images/001.Auk/y.jpg images/002.Jay/z.jpg", index)


@pytest.mark.parametrize(
    ("name", "marks"),
    [
        ("train_test_split.txt", "3 1\n2 0\n1 1\n"),
        ("splits.txt", "1 train\n2 test\n3 train\n"),
        ("split.csv", "id,is_test\n1,0\n2,1\n3,0\n"),
    ],
)
def test_a_file_of_splits_is_joined_to_the_images_by_id(tmp_path, name, marks):
    train, test = read(cub(tmp_path, marks, name))
    assert listing(train) == "images/001.Auk/x.jpg=001.Auk images/002.Jay/z.jpg=002.Jay"
    assert listing(test) == "images/001.Auk/y.jpg=001.Auk"


def test_cub_reads_as_it_is_downloaded_and_not_without_its_marks(tmp_path):
    root = cub(tmp_path / "download" / "CUB_200_2011")
    train, test = read(shutil.make_archive(tmp_path / "cub", "gztar", root.parent))
    assert (train.classes, len(train), len(test)) == (("001.Auk", "002.Jay"), 2, 1)
    with pytest.raises(CambiumError, match="the test photos are unknown"):
        read(cub(root, marks=""))


def test_numbers_in_an_unknown_file_of_splits_are_refused(tmp_path):
    cub(tmp_path, name="partition.txt")
    with pytest.raises(CambiumError, match="--split-column none"):
        read(tmp_path)
    assert len(read(tmp_path, options=ReadOptions(split_column="none")).train) == 3


def test_domains_take_the_reading_options(tmp_path, capsys):
    make(tmp_path, "art/pet/cat/1.jpg art/pet/dog/2.jpg toy/pet/cat/3.jpg toy/wild/owl/4.jpg 5.jpg")
    with pytest.raises(CambiumError, match="--class-level 2"):
        read(tmp_path, by_domain=True)
    with pytest.raises(CambiumError, match=r"--label-column .* does not apply"):
        read(tmp_path, options=ReadOptions(class_level=2, label_column="kind"), by_domain=True)
    splits = read(tmp_path, options=ReadOptions(class_level=2), by_domain=True, shown=True)
    assert splits.train.classes == ("art/cat", "art/dog", "toy/cat", "toy/owl")
    assert (
        "as 2 domains (art, toy) of class folders at level 2: 3 classes (cat, dog, owl), 4 photos. "
        "Left out: 1 photo outside any domain"
    ) in capsys.readouterr().err


def test_tables_within_or_beside_domains_hold_out_test_images(tmp_path):
    tables = {
        "art/labels.csv": "path,label,split\n1.jpg,cat,train\n2.jpg,cat,val\n",
        "toy_test.txt": "toy/cat/4.jpg 0\n",
    }
    make(tmp_path, "art/1.jpg art/2.jpg toy/cat/3.jpg toy/cat/4.jpg", tables)
    train, test = read(tmp_path, by_domain=True)
    assert listing(train) == "art/1.jpg=art/cat toy/cat/3.jpg=toy/cat"
    assert listing(test) == "art/2.jpg=art/cat toy/cat/4.jpg=toy/cat"
    (tmp_path / "toy_test.txt").unlink()
    with pytest.raises(CambiumError, match="some domains have test images, but not toy"):
        read(tmp_path, by_domain=True)
