"""COCO's and YOLO's boxes, each of which is an example."""

import contextlib
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import forgeries, label_names, noise
from PIL import Image, ImageOps

from cambium import CambiumError
from cambium.data.layouts import boxes
from cambium.data.read_options import ReadOptions
from cambium.data.reading import read

PHOTO = noise(shape=(20, 40, 3))
CROPS = {"cat": PHOTO[2:12, 4:12], "no": PHOTO[10:20, 20:40]}
YOLO_LINES = "0 0.2 0.35 0.2 0.5\n\n1 0.5 0.5 1 0.5 1 1 0.5 1\n0 0.5 0.5 0 0.1\n"


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, np.ndarray):
            Image.fromarray(content).save(root / name)
        else:
            (root / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return root


def coco(file_name, width=40, height=20):
    annotations = [
        {"category_id": 3, "bbox": [4, 2, 8, 10]},
        {"category_id": 7, "bbox": [20, 10, 25.0, 15.0]},  # it overhangs
        {"category_id": 3, "bbox": [0, 0, 40, 20], "iscrowd": 1},
        {"category_id": 3, "bbox": [5, 5, 0, 3], "iscrowd": "0"},
    ]
    return {
        "images": [{"id": 0, "file_name": file_name, "width": width, "height": height}],
        "categories": [{"id": 0, "name": "all"}, {"id": 3, "name": "cat"}, {"id": 7, "name": "no"}],
        "annotations": [{"image_id": 0, **each} for each in annotations],
    }


def assert_cropped(images):
    assert label_names(images) == list(CROPS)
    for source, expected in zip(images.sources, CROPS.values(), strict=True):
        np.testing.assert_array_equal(source.open(), expected)


def yolo(train, test, description):
    texts = [name.replace("images", "labels").replace("png", "txt") for name in (train, test)]
    return {train: PHOTO, test: PHOTO, **dict.fromkeys(texts, YOLO_LINES), **description}


LAYOUTS = {
    "Roboflow's COCO": {
        **{f"{split}/1.png": PHOTO for split in ("train", "valid")},
        **{f"{split}/_annotations.coco.json": coco("1.png") for split in ("train", "valid")},
    },
    "the original COCO": {
        **{f"{split}2017/1.png": PHOTO for split in ("train", "val")},
        **{f"annotations/instances_{split}2017.json": coco("1.png") for split in ("train", "val")},
        "annotations/person_keypoints_train2017.json": coco("1.png") | {"annotations": []},
    },
    "Roboflow's YOLO": yolo(
        "train/images/1.png",
        "valid/images/1.png",
        {"data.yaml": "train: ../train/images\nval: ../valid/images\ntest: ../x\nnames: [cat, no]"},
    ),
    "Ultralytics": yolo(
        "images/up/1.png",
        "images/in/1.png",
        {"d.yaml": "path: /x\ntrain: images/up\nval: [/x/images/in]\nnames:\n 1: no\n 0: cat"},
    ),
    "classes.txt": yolo("images/train/1.png", "images/val/1.png", {"classes.txt": "cat\r\nno\r\n"}),
    "Darknet": yolo(
        "obj/1.png",
        "obj/2.png",
        {"obj.names": "cat\nno", "train.txt": "data/obj/1.png", "valid.txt": "data/obj/2.png"},
    ),
    "corners in a table": {
        **{f"{split}/1.png": PHOTO for split in ("train", "valid")},
        **dict.fromkeys(
            ["train/_annotations.csv", "valid/_annotations.csv"],
            "filename,class,xmin,ymin,xmax,ymax\n1.png,cat,4,2,12,12\n1.png,no,20,10,40,20",
        ),
    },
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_box_is_an_example(tmp_path, layout):
    train, test = read(write(tmp_path, LAYOUTS[layout]))
    assert_cropped(train)
    assert_cropped(test)
    assert train.sources[0].name != test.sources[0].name


@pytest.mark.parametrize(
    ("layout", "part"),
    [
        ("the original COCO", "annotations/instances_val2017.json"),
        ("Roboflow's COCO", "valid"),
        ("Roboflow's YOLO", "data.yaml"),
        ("Roboflow's YOLO", "valid"),
        ("classes.txt", "classes.txt"),
    ],
)
def test_a_file_or_one_split_may_be_given(tmp_path, layout, part):
    assert_cropped(read(write(tmp_path, LAYOUTS[layout]) / part, purpose="learn").train)


def test_the_line_counts_the_boxes_left_out(tmp_path, capsys):
    read(write(tmp_path, {"1.png": PHOTO, "result.json": coco("images/1.png")}), shown=True)
    assert "2 boxes. Left out: 1 box without area; 1 box around crowds." in capsys.readouterr().err


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_boxes_follow_the_frame_whose_size_the_file_states(tmp_path, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation

    def upright(pixels):
        image = Image.fromarray(pixels)
        image.info["exif"] = exif.tobytes()
        return np.asarray(ImageOps.exif_transpose(image))

    Image.fromarray(PHOTO).save(tmp_path / "1.png", exif=exif)
    stored = read(write(tmp_path, {"a.json": coco("1.png")})).train
    np.testing.assert_array_equal(stored.sources[0].open(), upright(CROPS["cat"]))
    turned = read(write(tmp_path, {"a.json": coco("1.png", 20, 40)})).train
    np.testing.assert_array_equal(turned.sources[0].open(), upright(PHOTO)[2:12, 4:12])


def test_boxes_scale_with_a_resized_photo_but_not_to_another_shape(tmp_path):
    write(tmp_path, {"1.png": PHOTO.repeat(2, 0).repeat(2, 1), "a.json": coco("1.png")})
    np.testing.assert_array_equal(
        np.asarray(read(tmp_path).train.sources[0].open())[::2, ::2], CROPS["cat"]
    )
    write(tmp_path, {"1.png": PHOTO.repeat(2, 0)})
    with pytest.raises(CambiumError, match="box 1: the photo has 40 by 40 pixels"):
        read(tmp_path).train.sources[0].open()


def test_a_photo_is_decoded_once_for_all_its_boxes(tmp_path, monkeypatch):
    decoded = []
    decode = boxes.Photo.read
    monkeypatch.setattr(boxes.Photo, "read", lambda content: decoded.append(1) or decode(content))
    train = read(write(tmp_path, LAYOUTS["classes.txt"])).train
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda source: source.read(), list(train.sources) * 10))
    assert len(decoded) == 1


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"1.txt": "0 0.5 0.5 0.1 0.1\n0 0.5 0.5"}, "line 2: a box is five numbers"),
        ({"1.txt": "0 20 10 8 8"}, "shares of the photo"),
        ({"1.txt": "2 0.5 0.5 0.1 0.1", "classes.txt": "a\nb"}, "no name for the class 2"),
        ({"1.txt": YOLO_LINES, "classes.txt": "a\nb", "data.yaml": "names: [b, a]"}, "differently"),
        ({"a.json": coco("1.png") | {"categories": []}}, "no category 3"),
        ({"a.json": coco("other.png")}, "1 photo not found"),
    ],
)
def test_faulty_boxes_name_the_cause(tmp_path, files, cause):
    with pytest.raises(CambiumError, match=cause):
        read(write(tmp_path, {"1.png": PHOTO, **files}))


def test_boxes_within_class_folders_need_a_choice(tmp_path):
    write(tmp_path, {"a/1.png": PHOTO, "a/1.txt": YOLO_LINES, "b/2.png": PHOTO})
    assert read(tmp_path).train.classes == ("a", "b")
    with pytest.raises(CambiumError, match="both boxes and class folders"):
        read(write(tmp_path, {"classes.txt": "cat\nno"}))
    assert read(tmp_path, None, ReadOptions(class_level=1)).train.classes == ("a", "b")
    assert_cropped(read(tmp_path / "classes.txt").train)


def test_a_box_outside_the_photo_is_left_out(tmp_path):
    content = coco("1.png")
    content["annotations"][3]["bbox"] = [2, 25, 5, 5]
    assert_cropped(read(write(tmp_path, {"1.png": PHOTO, "a.json": content})).train)


STUDIO_RESULT = {"from_name": "kind", "value": {"choices": ["cat"]}}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.json", coco("1.png")),
        ("a.json", [{"data": {"image": "1.png"}, "annotations": [{"result": [STUDIO_RESULT]}]}]),
        ("a.json", [{"file": "1.png", "label": "cat", "split": "train"}]),
        ("data.yaml", {"train": ["."], "val": "1.txt", "names": ["cat", "no"]}),
    ],
)
def test_odd_values_give_a_reading_or_a_message(tmp_path, name, content):
    write(tmp_path, {"1.png": PHOTO, "1.txt": YOLO_LINES})
    outcomes = set()
    for forged in forgeries(content, [None, -1, 1e308, "", "1.png", [], [[1]], {"a": 1}]):
        outcome = "refused"
        with contextlib.suppress(CambiumError):
            assert read(write(tmp_path, {name: forged}) / name).train.ids
            outcome = "read"
        outcomes.add(outcome)
    assert outcomes == {"read", "refused"}


def test_without_names_a_folder_of_labels_gives_numbered_classes(tmp_path):
    write(tmp_path, yolo("images/north/1.png", "images/south/1.png", {}))
    assert label_names(read(tmp_path).train) == ["0", "1", "0", "1"]
