"""COCO's JSON files of images, categories and annotations (https://cocodataset.org/#format-data)."""

import os
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from cambium.data import vocabulary
from cambium.data.layouts.base import Choices, Reading
from cambium.data.layouts.boxes import BoxedPhoto, LabelledBox, add_boxes
from cambium.data.layouts.tree import FolderTree
from cambium.data.listing import Document
from cambium.data.splits import Split
from cambium.data.tables.files import parse_json
from cambium.data.tables.locating import Locator
from cambium.data.tables.table import as_cell
from cambium.errors import CambiumError, some

# The original download has these beside `instances_*.json`, for the same images.
OTHER_TASKS = vocabulary.word_set("captions keypoints stuff panoptic info")


def is_coco(content: Any) -> bool:
    """Tell whether parsed JSON has COCO's three lists."""
    keys = ("images", "annotations", "categories")
    return isinstance(content, dict) and all(isinstance(content.get(key), list) for key in keys)


def read_coco(tree: FolderTree, choices: Choices) -> Reading | None:
    """Read the COCO files in a folder, if it has any."""
    documents = [each for each in tree.documents if each.suffix == ".json"]
    if any("instances" in vocabulary.words(each.stem) for each in documents):
        documents = [
            each for each in documents if OTHER_TASKS.isdisjoint(vocabulary.words(each.stem))
        ]
    files = []
    for document in documents:
        try:
            content = parse_json(document)
        except CambiumError:
            if {"coco", "instances"}.isdisjoint(vocabulary.words(document.stem)):
                continue
            raise
        if is_coco(content):
            files.append((document, content, tree.split_of_document(document)))
    if not files:
        return None
    if any(split == "train" for _, _, split in files):  # the others hold all splits together
        files = [each for each in files if each[2]]
    reading = _join_files(files, Locator(tree.top, tree.split_of))
    reading.layout += f" in {some([tree.name(document) for document, _, _ in files], 3)}"
    document, _, split = files[0]
    return None if tree.prefers_class_folders(document, choices, bool(split)) else reading


def read_coco_file(document: Document, content: Any, locator: Locator) -> Reading:
    """Read the one file that a user gave. Its name helps to find the images, and holds none out."""
    split = vocabulary.mentioned_split(document.stem)
    reading = _join_files([(document, content, split)], locator)
    if len(reading.splits) == 1:
        reading.splits = {"train": next(iter(reading.splits.values()))}
    return reading


def _join_files(files: Sequence[tuple[Document, Any, Split | None]], locator: Locator) -> Reading:
    """Join parsed COCO files, each of which comes with its split."""
    reading = Reading("COCO")
    photos: dict[str, tuple[BoxedPhoto, Document]] = {}
    crowds = 0
    # Held-out files come first, so that a photo which is in two splits is not learnt.
    for document, content, split in sorted(files, key=lambda file: file[2] in (None, "train")):
        try:
            listed = _photos(document, content, split, locator, reading)
            crowds += sum(map(_is_crowd, content["annotations"]))
        except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
            fault = f"{error} is missing" if isinstance(error, KeyError) else error
            raise CambiumError(f"{document} is not valid COCO: {fault}.") from None
        for photo in listed:
            path = os.path.normpath(photo.source.name)
            first, origin = photos.setdefault(path, (photo, document))
            if first is not photo and origin is document:
                first.boxes.extend(photo.boxes)
            elif first.split == photo.split and first.boxes != photo.boxes:
                raise CambiumError(
                    f"Both {origin} and {document} annotate {path}. Give one of them."
                )
    if not reading.splits or any(photo.boxes for photo, _ in photos.values()):
        add_boxes(reading, (photo for photo, _ in photos.values()))
    reading.leave_out(crowds, "box", "around crowds")
    return reading


def _photos(
    document: Document, content: Any, split: Split | None, locator: Locator, reading: Reading
) -> list[BoxedPhoto]:
    """Return a file's photos with their boxes. A file without boxes labels whole photos."""
    categories = {str(each["id"]): str(as_cell(each["name"])) for each in content["categories"]}
    has_regions = any(
        each.get("bbox") or each.get("segmentation") for each in content["annotations"]
    )
    boxes = defaultdict(list)
    for annotation in content["annotations"]:
        label = categories.get(str(annotation["category_id"]))
        if label is None:
            raise ValueError(f"it has no category {annotation['category_id']!r}")
        if not _is_crowd(annotation):
            boxes[str(annotation["image_id"])].append(_box(label, annotation))
    # Label Studio draws on the upright photo, but states the size without the EXIF orientation.
    is_upright = "Label Studio" in str(content.get("info"))

    photos = []
    missing = 0
    for image in content["images"]:
        name = image["file_name"] if "file_name" in image else image["coco_url"]
        path = locator.find(name, document.folder, split)
        missing += path is None
        path = path or locator.as_written(name, document.folder)
        size = (float(image.get("width") or 0), float(image.get("height") or 0))
        photo = BoxedPhoto(
            split or locator.split_of(os.path.dirname(path)) or "train",
            document.folder.storage.source(path),
            boxes.pop(str(image["id"]), []),
            size if min(size) > 0 and not is_upright else None,
        )
        if has_regions or not photo.boxes:
            photos.append(photo)
            continue
        labels = sorted({box.label for box in photo.boxes})
        if len(labels) > 1:
            raise CambiumError(
                f"{document}: {name} has several labels, {some(labels)}, and no boxes."
            )
        reading.add(photo.split, photo.source, labels[0])
    if boxes:
        raise ValueError(f"it annotates the image {next(iter(boxes))}, which it does not list")
    if missing and missing == len(content["images"]):  # often only one split is downloaded
        reading.leave_out(missing, "photo", "not found", [document.name])
        reading.splits.pop(split or "train", None)
        return []
    return photos


def _is_crowd(annotation: dict[str, Any]) -> bool:
    return bool(int(annotation.get("iscrowd") or 0))


def _box(label: str, annotation: dict[str, Any]) -> LabelledBox:
    """Return an annotation's box, or the one around its polygons. It may be empty."""
    if annotation.get("bbox"):
        left, top, width, height = map(float, annotation["bbox"])
        return LabelledBox(label, left, top, left + width, top + height)
    polygons = annotation.get("segmentation")
    if polygons and isinstance(polygons, list):
        return LabelledBox.around(
            label, [float(value) for polygon in polygons for value in polygon]
        )
    return LabelledBox(label, 0, 0, 0, 0)
